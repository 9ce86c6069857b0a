"""A digest of a user's object, such as a custom prior, that covers its code and its weights."""

from __future__ import annotations

import hashlib
import os
import site
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from videolifter.pipeline.inputs.input_files import digest_model_directory
from videolifter.support.digests import digest_file

_SCALAR_TYPES = (type(None), bool, int, float, complex, str)


def digest_object(root: object) -> str:
    """Return a digest of all the data and code that `root` refers to, equal in each process.

    State that a compiled extension does not expose to `pickle` is not covered.
    """
    digest, pending_objects = hashlib.sha256(), [root]
    # Each object stays referenced, so that its id is not reused.
    visited_objects: dict[int, tuple[int, object]] = {}
    while pending_objects:
        value = pending_objects.pop()
        if isinstance(value, bytes | bytearray):
            digest.update(b"%d:" % len(value))
            digest.update(value)
        elif type(value) in _SCALAR_TYPES:
            digest.update(ascii((value, _digest_named_file(value))).encode())
        elif type(value) is tuple:  # the interpreter may or may not share equal tuples
            pending_objects += [*value, len(value)]
        elif id(value) in visited_objects:
            digest.update(b"@%d" % visited_objects[id(value)][0])
        else:
            visited_objects[id(value)] = len(visited_objects), value
            pending_objects.append(tuple(_iter_components(value)))
    return digest.hexdigest()[:16]


def _iter_components(value: Any) -> Iterator[Any]:
    if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_meta:
        tensor = value.detach().dequantize() if value.is_quantized else value.detach()
        data = tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
        yield from (str(value.dtype), tuple(value.shape), hashlib.sha256(data.data).digest())
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield from (str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).digest())
    elif isinstance(value, torch.jit.ScriptModule):
        yield from (value.state_dict(), getattr(value, "code", None))
    elif isinstance(value, os.PathLike):
        yield os.fspath(value)
    elif isinstance(value, dict):
        yield from value.items()
    elif isinstance(value, list):
        yield from value
    elif isinstance(value, set | frozenset):  # iteration order differs between processes
        yield from sorted(map(digest_object, value))
    elif isinstance(value, CodeType):
        yield from (value.co_code, value.co_consts, value.co_names)
    elif isinstance(value, ModuleType):
        yield from (value.__name__, _digest_module(value.__name__))
    elif isinstance(value, type):
        yield from _iter_class_components(value)
    elif isinstance(value, FunctionType):
        yield from _iter_function_components(value)
    elif isinstance(value, staticmethod | classmethod):
        yield value.__func__
    elif isinstance(value, property):
        yield value.fget
    else:
        yield type(value)
        yield from _iter_pickle_state(value)


def _iter_class_components(cls: type) -> Iterator[Any]:
    yield from (cls.__qualname__, _digest_module(cls.__module__), cls.__bases__)
    if not _is_library_module(cls.__module__):
        # The interpreter and `dataclasses` add special attributes, some of them lazily.
        yield {
            name: member
            for name, member in vars(cls).items()
            if not name.startswith("__") or isinstance(member, FunctionType)
        }


def _iter_function_components(function: FunctionType) -> Iterator[Any]:
    yield from (function.__qualname__, _digest_module(function.__module__))
    yield getattr(function, "__wrapped__", None)
    if _is_library_module(function.__globals__.get("__name__", "")):
        return
    yield from (function.__code__, function.__defaults__, function.__kwdefaults__)
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # the variable is not assigned yet
            continue
    names = sorted(set(_iter_referenced_names(function.__code__)))
    used_globals = _select_names(function.__globals__, names)
    yield used_globals
    for value in used_globals.values():
        if isinstance(value, ModuleType) and not _is_library_module(value.__name__):
            yield _select_names(vars(value), names)


def _select_names(namespace: dict[str, Any], names: list[str]) -> dict[str, Any]:
    return {name: namespace[name] for name in names if name in namespace}


def _iter_referenced_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_referenced_names(constant)


def _iter_pickle_state(value: Any) -> Iterator[Any]:
    try:
        reduce_value = value.__reduce_ex__(4)
    except Exception:  # locks, open files and inference sessions raise arbitrary types
        yield getattr(value, "__dict__", None)
        return
    if isinstance(reduce_value, str):
        yield from (reduce_value, getattr(value, "__wrapped__", None))
    else:
        yield from (
            tuple(component) if isinstance(component, Iterator) else component
            for component in reduce_value
        )


def _digest_named_file(value: object) -> str | None:
    """Return the digest of the file or directory at path `value`, such as lazily loaded weights."""
    if not isinstance(value, str) or not value:
        return None
    try:
        path = Path(os.path.expanduser(value))
        if path.is_dir():
            return digest_model_directory(path)
        return digest_file(path) if path.is_file() else None
    except (OSError, ValueError):
        return None


def _digest_module(name: str | None) -> str | None:
    file_path = _get_module_file(name)
    return digest_file(Path(file_path)) if file_path and os.path.isfile(file_path) else None


def _get_module_file(name: str | None) -> str | None:
    return getattr(sys.modules.get(name or ""), "__file__", None)


def _is_library_module(module_name: str) -> bool:
    """Return whether `module_name` is the standard library, VideoLifter or an installed package.

    Their globals hold caches that differ between runs, so only their files are hashed.
    """
    if module_name == "__main__":
        return False
    if module_name.partition(".")[0] in {*sys.stdlib_module_names, "videolifter"}:
        return True
    return (_get_module_file(module_name) or "").startswith(_get_library_directories())


@cache
def _get_library_directories() -> tuple[str, ...]:
    return (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("purelib"))
