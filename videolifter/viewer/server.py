"""Serves the viewer on the loopback interface, to clients that send its random token."""

from __future__ import annotations

import json
import secrets
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from time import monotonic
from typing import Any, BinaryIO, cast

import numpy as np
import torch

from videolifter.errors import VideoLifterError
from videolifter.formats.splats.ply import write_ply
from videolifter.progress import (
    Advance,
    Event,
    Note,
    NoteCallback,
    Preview,
    ignore_event,
    issue_warning,
)
from videolifter.scene.orientation import find_subject
from videolifter.scene.reconstruction import Observations, SparseReconstruction
from videolifter.scene.result import Result, TrackResult
from videolifter.splatting import Gaussians
from videolifter.splatting.gaussians import SH_C0
from videolifter.viewer.libraries import load_libraries
from videolifter.viewer.page import describe_cameras, render_viewer_page

_LOOPBACK_HOST_NAMES = ("127.0.0.1", "localhost")
_MIN_PREVIEW_INTERVAL_SECONDS = 1.0
_MAX_PREVIEW_POINTS = 500
_RELATIVE_POINT_RADIUS = 0.002  # as a fraction of the viewing distance


@dataclass(frozen=True, eq=False)
class _SceneVersion:
    version: int
    gaussians: Gaussians
    reconstruction: SparseReconstruction
    is_final: bool
    input_boundaries: Sequence[int]

    @cached_property
    def description(self) -> dict[str, Any]:
        return describe_cameras(self.reconstruction, self.input_boundaries)


class Viewer:
    """Shows a result at `url` until closed. As `lift`'s `progress`, it shows previews.

    `url` holds a random token, and is the only credential that a client needs.
    """

    def __init__(self, port: int = 0, on_note: NoteCallback = ignore_event) -> None:
        self._page = render_viewer_page(load_libraries(on_note))
        self._scene_version: _SceneVersion | None = None
        self._status, self._last_preview_time = "starting", -np.inf
        self._preview_requested = threading.Event()
        try:
            self._server = _ViewerServer(port, self)
        except (OSError, OverflowError) as error:
            raise VideoLifterError(
                f"Cannot listen on port {port} ({error}). Specify another port, or omit it.",
                "os_error",
            ) from error
        self.url = f"http://127.0.0.1:{self._server.server_port}{self._server.path_prefix}"
        threading.Thread(target=self._server.serve_forever, args=[0.1], daemon=True).start()

    def show(self, result: TrackResult) -> None:
        """Display `result`: its Gaussians, or its sparse points if it has none."""
        gaussians = (
            result.gaussians
            if isinstance(result, Result)
            else _convert_points_to_gaussians(result.path)
        )
        self._publish_scene(
            gaussians,
            result.get_cropped_reconstruction(),
            is_final=True,
            input_boundaries=result.input_boundaries,
        )

    def __call__(self, event: Event) -> None:
        if isinstance(event, Note):
            issue_warning(event)  # the page shows no notes
        elif isinstance(event, Advance):
            percentage = f" {event.done / event.total:.0%}" if event.total else ""
            self._status = event.stage + percentage
        # Copying the scene slows the run, so it is done only if a page is polling.
        elif (
            isinstance(event, Preview)
            and self._preview_requested.is_set()
            and len(event.cameras) > 1
        ):
            if monotonic() - self._last_preview_time < _MIN_PREVIEW_INTERVAL_SECONDS:
                return
            gaussians = event.gaussians().convert_to_degree(0)
            if len(gaussians):
                self._preview_requested.clear()
                self._last_preview_time = monotonic()
                self._publish_scene(
                    gaussians, _create_preview_reconstruction(gaussians, event), is_final=False
                )

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    def __enter__(self) -> Viewer:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def _publish_scene(
        self,
        gaussians: Gaussians,
        reconstruction: SparseReconstruction,
        is_final: bool,
        input_boundaries: Sequence[int] = (),
    ) -> None:
        version = self._scene_version.version + 1 if self._scene_version else 1
        self._scene_version = _SceneVersion(
            version, gaussians, reconstruction, is_final, input_boundaries
        )

    def _get_response(self, route: str) -> tuple[str, bytes | Gaussians] | None:
        scene_version = self._scene_version
        if route == "":
            return "text/html; charset=utf-8", self._page
        if route == "state.json":
            self._preview_requested.set()
            state = {"version": 0, "final": False, "status": self._status}
            state |= (
                {"version": scene_version.version, "final": scene_version.is_final}
                if scene_version
                else {}
            )
            return "application/json", json.dumps(state).encode()
        if scene_version and route == "description.json":
            return "application/json", json.dumps(scene_version.description).encode()
        if scene_version and route == "scene.ply":
            return "application/octet-stream", scene_version.gaussians
        return None


class _ViewerServer(ThreadingHTTPServer):
    def __init__(self, port: int, viewer: Viewer) -> None:
        super().__init__(("127.0.0.1", port), _ViewerRequestHandler)
        self.viewer = viewer
        # Relative URLs inherit a token in the path. A cookie would be sent to every port.
        self.path_prefix = f"/{secrets.token_hex(24)}/"


class _ViewerRequestHandler(BaseHTTPRequestHandler):
    server: _ViewerServer

    def handle(self) -> None:
        with suppress(ConnectionError):  # the client disconnected
            super().handle()

    def do_GET(self) -> None:
        # The Host check prevents DNS rebinding. Any port is accepted, for SSH tunnels.
        if self.headers.get("Host", "").partition(":")[0].lower() not in _LOOPBACK_HOST_NAMES:
            return self.send_error(HTTPStatus.FORBIDDEN, "Open the viewer as localhost")
        prefix, path = self.server.path_prefix, self.path.partition("?")[0]
        if not secrets.compare_digest(path[: len(prefix)].encode(), prefix.encode()):
            return self.send_error(HTTPStatus.FORBIDDEN, "Open the full URL, with its token")
        if not (response := self.server.viewer._get_response(path.removeprefix(prefix))):
            return self.send_error(HTTPStatus.NOT_FOUND)
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", response[0])
        self.send_header("Cache-Control", "no-store")
        self.send_header("Cross-Origin-Resource-Policy", "same-origin")
        self.send_header("Referrer-Policy", "no-referrer")
        self.send_header("X-Content-Type-Options", "nosniff")
        self.end_headers()
        if isinstance(response[1], bytes):
            self.wfile.write(response[1])
        else:
            write_ply(cast(BinaryIO, self.wfile), response[1])

    def log_message(self, format: str, *args: Any) -> None:
        """Discard the request log, which would interleave with the progress bars."""


def _create_preview_reconstruction(gaussians: Gaussians, preview: Preview) -> SparseReconstruction:
    """Return a reconstruction whose sparse points are a sample of the Gaussians' means."""
    points = gaussians.means[:: 1 + len(gaussians) // _MAX_PREVIEW_POINTS].double().numpy()
    camera_count, observations = (
        len(preview.cameras),
        Observations(np.arange(len(points)), points[:, :2]),
    )
    colours = np.zeros_like(points, np.uint8)
    return SparseReconstruction(
        list(preview.cameras),
        [observations] * camera_count,
        np.ones(camera_count),
        points,
        colours,
        [],
    )


def _convert_points_to_gaussians(reconstruction: SparseReconstruction) -> Gaussians:
    means, point_count = torch.from_numpy(reconstruction.points).float(), len(reconstruction.points)
    radius = _RELATIVE_POINT_RADIUS * find_subject(reconstruction)[1]
    return Gaussians(
        means,
        torch.full((point_count, 3), np.log(radius), dtype=torch.float32),
        torch.tensor([1.0, 0, 0, 0]).expand(point_count, 4),
        torch.full((point_count,), 5.0),
        (torch.from_numpy(reconstruction.colours)[:, None] / 255 - 0.5) / SH_C0,
    )
