"""Connects to a Ray cluster, or starts one on this machine."""

from __future__ import annotations

import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from videolifter.errors import VideoLifterError
from videolifter.support.optional_dependencies import require_packages
from videolifter.support.signals import preserve_signal_handlers

LOOPBACK = "127.0.0.1"

_CONNECT_TIMEOUT_SECONDS = 5
_CLIENT_PORT = 10001


class LocalCluster(NamedTuple):
    address: str
    pid: int
    """The supervisor process, which is the ancestor of all the others."""


@contextmanager
def connect_to_cluster(address: str) -> Iterator[None]:
    """Connect for the block. A connection from an earlier `ray.init` is reused and left open."""
    require_packages("ray", "Working on a Ray cluster", "ray")
    import ray

    if ray.is_initialized():
        yield
        return
    with ExitStack() as stack:
        if address == "local":
            address = stack.enter_context(start_local_cluster()).address
        stack.callback(ray.shutdown)
        _init_ray(address)
        yield


@contextmanager
def start_local_cluster(cpu_counts: Sequence[int] = (0,)) -> Iterator[LocalCluster]:
    """Start Ray on loopback with one node per entry of `cpu_counts`, where 0 means all CPUs."""
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log_file,
        subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.local_cluster", *map(str, cpu_counts)],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log_file,
            text=True,
            start_new_session=True,  # Ctrl-C must reach only this process, which stops the cluster
        ) as supervisor,
    ):
        assert supervisor.stdout
        for line in supervisor.stdout:
            if line.startswith(LOOPBACK):
                yield LocalCluster(line.strip(), supervisor.pid)
                return
        log_file.seek(0)
        reason = log_file.read().strip().rpartition("\n")[2]
        raise VideoLifterError(
            f"Ray did not start on this machine: {reason}", "cluster_unavailable"
        )


@contextmanager
def patch_attributes(module: Any, **values: Any) -> Iterator[None]:
    """Set `values`, which Ray has no options for, on `module`. Raise if one does not exist."""
    with ExitStack() as stack:
        for name, value in values.items():
            stack.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, value)
        yield


def _init_ray(address: str) -> None:
    import ray
    from ray._private import ray_constants, services

    if address == "auto":
        address = os.environ.get("RAY_ADDRESS") or address
    constant_overrides: dict[str, Any] = {"NUM_REDIS_GET_RETRIES": 1}
    if address != "auto" and _probe_address(address) in (LOOPBACK, "::1"):
        # Otherwise Ray replaces the loopback address by that of the default network interface.
        constant_overrides["ENABLE_RAY_CLUSTER"] = False
    if "://" not in address and not services.find_node_ids():
        raise VideoLifterError(
            f"This machine is not part of a Ray cluster, so it cannot use {address}. Join it with "
            "`ray start --address HOST:PORT --num-cpus 0`, or pass an address ray://HOST:PORT.",
            "cluster_unavailable",
        )
    with (
        patch_attributes(ray_constants, **constant_overrides),
        preserve_signal_handlers(),
        ExitStack() as stack,
    ):
        if threading.current_thread() is threading.main_thread():  # Ray replaces this handler
            handler = signal.getsignal(signal.SIGTERM) or signal.SIG_DFL
            stack.callback(signal.signal, signal.SIGTERM, handler)
        try:
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        except (OSError, RuntimeError, ValueError, ImportError, ray.exceptions.RayError) as error:
            raise VideoLifterError(
                f"Cannot use the Ray cluster at {address}: {error}", "cluster_unavailable"
            ) from error


def _probe_address(address: str) -> str:
    """Return the IP address of `address` or raise, since Ray itself retries for many minutes."""
    try:
        url_parts = urlsplit(address if "://" in address else f"//{address}")
        host = url_parts.hostname
        port = url_parts.port or (_CLIENT_PORT if url_parts.scheme else None)
        if not host or not port or url_parts.scheme not in ("", "ray"):
            raise ValueError
    except ValueError:
        raise VideoLifterError(
            f"A Ray address is local, auto, HOST:PORT or ray://HOST:PORT, not {address!r}.",
            "invalid_argument",
        ) from None
    try:
        with socket.create_connection((host, port), _CONNECT_TIMEOUT_SECONDS) as connection:
            return str(connection.getpeername()[0])
    except (OSError, UnicodeError) as error:
        raise VideoLifterError(
            f"No Ray cluster answers at {address} ({error}). Check the address, or pass `local` "
            "to start one on this machine.",
            "cluster_unavailable",
        ) from error
