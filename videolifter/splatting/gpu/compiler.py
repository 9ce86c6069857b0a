"""Compilation of `cuda/gpu` with NVRTC, which comes with every CUDA build of torch."""

from __future__ import annotations

import ctypes
import hashlib
import os
import sys
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

import torch

from videolifter.errors import VideoLifterError

OPTIONS = ("--std=c++17", "--use_fast_math", "--device-as-default-execution-space")


class CompiledKernels(NamedTuple):
    binary: bytes
    log: str
    """Includes each kernel's registers, spills and shared memory."""


def get_source_directory() -> Path:
    """Return the checkout's `cuda` directory, or the copy of it that a wheel contains."""
    package_directory = Path(__file__).resolve().parent
    return (
        package_directory / "cuda"
        if (package_directory / "cuda").is_dir()
        else package_directory.parents[2] / "cuda"
    )


def compute_source_digest() -> str:
    source_paths = sorted(
        path for name in ("gpu", "maths") for path in (get_source_directory() / name).iterdir()
    )
    return hashlib.sha256(b"".join(path.read_bytes() for path in source_paths)).hexdigest()


def _load_nvrtc() -> ctypes.CDLL:
    """Load pip's NVRTC, else the system's, of torch's CUDA version, which the driver supports."""
    library_name = f"libnvrtc.so.{(torch.version.cuda or '*').split('.')[0]}"
    for directory in sys.path:
        for path in sorted(Path(directory).glob(f"nvidia/*/lib/{library_name}")):
            # NVRTC opens this by name, and the loader does not search pip's directories.
            for builtins_path in path.parent.glob("libnvrtc-builtins.so.*"):
                ctypes.CDLL(str(builtins_path))
            return ctypes.CDLL(str(path))
    return ctypes.CDLL(library_name)


class Compiler:
    def __init__(self) -> None:
        try:
            self._library = _load_nvrtc()
        except OSError as error:
            raise VideoLifterError(
                f"NVRTC cannot be loaded ({error}). Reinstall a CUDA build of torch.",
                "device_error",
            ) from error
        self._library.nvrtcGetErrorString.restype = c_char_p
        major, minor = c_int(), c_int()
        self._call_library("nvrtcVersion", byref(major), byref(minor))
        self.version = f"{major.value}.{minor.value}"

    def compile_kernels(self, architecture: int) -> CompiledKernels:
        """Compile for `architecture`, such as 86. A GPU newer than NVRTC gets PTX."""
        target_architecture = max(
            (candidate for candidate in self._list_architectures() if candidate <= architecture),
            default=0,
        )
        if not target_architecture:
            raise VideoLifterError(
                f"NVRTC {self.version} does not support sm_{architecture}.", "device_error"
            )
        target, output_kind = (
            ("sm", "CUBIN") if target_architecture == architecture else ("compute", "PTX")
        )
        options = [
            *OPTIONS,
            f"--gpu-architecture={target}_{target_architecture}",
            f"--include-path={get_source_directory()}",
            "--ptxas-options=--verbose",
        ]
        program = c_void_p()
        source = b'#include "gpu/kernels.cu"\n'
        self._call_library(
            "nvrtcCreateProgram", byref(program), source, b"videolifter.cu", 0, None, None
        )
        try:
            option_array = (c_char_p * len(options))(*map(os.fsencode, options))
            error_code = self._library.nvrtcCompileProgram(program, len(options), option_array)
            log = self._get_output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            if error_code:
                raise VideoLifterError(
                    f"NVRTC {self.version} cannot compile the kernels:\n{log}", "device_error"
                )
            return CompiledKernels(self._get_output(program, output_kind), log)
        finally:
            self._call_library("nvrtcDestroyProgram", byref(program))

    def _list_architectures(self) -> list[int]:
        architecture_count = c_int()
        self._call_library("nvrtcGetNumSupportedArchs", byref(architecture_count))
        architectures = (c_int * architecture_count.value)()
        self._call_library("nvrtcGetSupportedArchs", architectures)
        return list(architectures)

    def _get_output(self, program: c_void_p, output_kind: str) -> bytes:
        output_size = c_size_t()
        self._call_library(f"nvrtcGet{output_kind}Size", program, byref(output_size))
        output = ctypes.create_string_buffer(output_size.value)
        self._call_library(f"nvrtcGet{output_kind}", program, output)
        return output.raw

    def _call_library(self, function_name: str, *arguments: Any) -> None:
        if error_code := getattr(self._library, function_name)(*arguments):
            error_string = self._library.nvrtcGetErrorString(error_code).decode()
            raise VideoLifterError(f"{function_name} failed with {error_string}.", "device_error")
