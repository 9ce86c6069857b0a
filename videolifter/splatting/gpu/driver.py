"""The subset of the CUDA driver API that loads kernels and launches them on torch's stream."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_ulonglong, c_void_p
from typing import Any, NamedTuple

import numpy as np
import torch

from videolifter.errors import VideoLifterError

_MULTIPROCESSOR_COUNT, _ARCHITECTURE_MAJOR, _ARCHITECTURE_MINOR = 16, 75, 76
_NON_BLOCKING = 1
_RELAXED_CAPTURE = 2


class Launch(NamedTuple):
    kernel: str
    block_count: int
    thread_count: int


class CudaDevice:
    """One GPU, in the context and on the stream that torch uses, so that they share memory."""

    def __init__(self, device: torch.device, library_path: str = "libcuda.so.1") -> None:
        self.device = device
        self._library = ctypes.CDLL(library_path)
        self._handle, self._context, self._module = c_int(), c_void_p(), c_void_p()
        self._kernels: dict[str, c_void_p] = {}
        self._call_library("cuInit", 0)
        self._call_library("cuDeviceGet", byref(self._handle), device.index or 0)
        self._call_library("cuDevicePrimaryCtxRetain", byref(self._context), self._handle)

        name, version = ctypes.create_string_buffer(256), c_int()
        self._call_library("cuDeviceGetName", name, len(name), self._handle)
        self._call_library("cuDriverGetVersion", byref(version))
        self.name = name.value.decode()
        self.driver_version = f"{version.value // 1000}.{version.value % 1000 // 10}"
        self.multiprocessor_count = self._get_attribute(_MULTIPROCESSOR_COUNT)
        major, minor = (
            self._get_attribute(_ARCHITECTURE_MAJOR),
            self._get_attribute(_ARCHITECTURE_MINOR),
        )
        self.architecture = 10 * major + minor

    def load_module(self, binary: bytes) -> None:
        with self._push_context():
            self._call_library("cuModuleLoadData", byref(self._module), binary)
        self._kernels.clear()

    def launch_kernels(self, launches: Sequence[Launch], argument: np.ndarray) -> None:
        """Enqueue kernels that all take the record `argument` by value."""
        with self._push_context():
            self._enqueue_launches(launches, argument, self._get_stream())

    @contextmanager
    def capture_graph(self, launches: Sequence[Launch], argument: np.ndarray) -> Iterator[c_void_p]:
        """Yield `launches` as a CUDA graph for `replay_graph`."""
        stream, graph, executable = c_void_p(), c_void_p(), c_void_p()
        with self._push_context():
            for launch in launches:
                self._get_kernel(launch.kernel)
            # Torch's default stream cannot be captured. With this flag and this mode, the capture
            # and other threads' CUDA calls do not interfere.
            self._call_library("cuStreamCreate", byref(stream), _NON_BLOCKING)
            self._call_library("cuStreamBeginCapture_v2", stream, _RELAXED_CAPTURE)
            try:
                self._enqueue_launches(launches, argument, stream)
            finally:
                self._call_library("cuStreamEndCapture", stream, byref(graph))
                self._call_library("cuStreamDestroy_v2", stream)
            self._call_library(
                "cuGraphInstantiateWithFlags", byref(executable), graph, c_ulonglong(0)
            )
            self._call_library("cuGraphDestroy", graph)
        try:
            yield executable
        finally:
            with self._push_context():
                self._call_library("cuGraphExecDestroy", executable)

    def replay_graph(self, graph: c_void_p, repeat_count: int) -> None:
        with self._push_context():
            stream = self._get_stream()
            for _ in range(repeat_count):
                self._call_library("cuGraphLaunch", graph, stream)

    def _get_stream(self) -> c_void_p:
        return c_void_p(torch.cuda.current_stream(self.device).cuda_stream)

    def _enqueue_launches(
        self, launches: Sequence[Launch], argument: np.ndarray, stream: c_void_p
    ) -> None:
        arguments = (c_void_p * 1)(argument.ctypes.data)
        for kernel, block_count, thread_count in launches:
            launch_dimensions = max(block_count, 1), 1, 1, thread_count, 1, 1
            self._call_library(
                "cuLaunchKernel",
                self._get_kernel(kernel),
                *launch_dimensions,
                0,
                stream,
                arguments,
                None,
            )

    def _get_kernel(self, name: str) -> c_void_p:
        if name not in self._kernels:
            kernel = c_void_p()
            self._call_library("cuModuleGetFunction", byref(kernel), self._module, name.encode())
            self._kernels[name] = kernel
        return self._kernels[name]

    def _get_attribute(self, attribute_id: int) -> int:
        value = c_int()
        self._call_library("cuDeviceGetAttribute", byref(value), attribute_id, self._handle)
        return value.value

    @contextmanager
    def _push_context(self) -> Iterator[None]:
        # Autograd's threads start with no context, and the caller's may be another GPU's.
        self._call_library("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            self._library.cuCtxPopCurrent_v2(byref(c_void_p()))

    def _call_library(self, function_name: str, *arguments: Any) -> None:
        if error_code := getattr(self._library, function_name)(*arguments):
            error_string = c_char_p()
            self._library.cuGetErrorString(error_code, byref(error_string))
            error_text = (error_string.value or b"unknown error").decode()
            raise VideoLifterError(
                f"CUDA failed in {function_name}: {error_text}. Try `videolifter doctor`.",
                "device_error",
            )
