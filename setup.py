"""Builds the CPU kernels and ships the GPU's sources. The rest is in pyproject.toml."""

import os
import platform
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

AVX2_FLAGS = ["-mavx2", "-mfma", "-mbmi"]
INSTRUCTION_SETS = {"baseline": []}
if platform.machine().lower() in ("x86_64", "amd64"):
    INSTRUCTION_SETS |= {"avx2": AVX2_FLAGS, "avx512": [*AVX2_FLAGS, "-mavx512dq", "-mavx512vl"]}

COMMON_FLAGS = [
    "-std=c++17",
    "-O3",
    "-g0",
    "-ffp-contract=fast",
    "-fno-math-errno",
    "-fvisibility=hidden",
    "-Wno-uninitialized",
]


class BuildKernels(build_ext):
    """Builds libraries for ctypes, so their file names have no Python version."""

    def get_ext_filename(self, fullname):
        return os.path.join(*fullname.split(".")) + ".so"

    def build_extension(self, extension):
        # All extensions compile the same source file, and would otherwise share one object file.
        shared_build_temp = self.build_temp
        self.build_temp = os.path.join(shared_build_temp, extension.name)
        super().build_extension(extension)
        self.build_temp = shared_build_temp


class BuildPyWithGpuSources(build_py):
    """Copies the GPU sources for NVRTC. An editable install reads them from the checkout."""

    def run(self):
        super().run()
        if not self.editable_mode:
            for directory in ("gpu", "maths"):
                target_directory = Path(self.build_lib, "videolifter/splatting/gpu/cuda", directory)
                self.copy_tree(f"cuda/{directory}", str(target_directory))


class PythonIndependentWheel(bdist_wheel):
    def get_tag(self):
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[
        Extension(
            f"videolifter.splatting._kernels_{name}",
            sources=["cuda/cpu/engine.cpp"],
            depends=sorted(
                str(header_path)
                for directory in ("cpu", "maths")
                for header_path in Path("cuda", directory).glob("*.h")
            ),
            extra_compile_args=[*COMMON_FLAGS, *flags],
            extra_link_args=["-pthread"],
            language="c++",
        )
        for name, flags in INSTRUCTION_SETS.items()
    ],
    cmdclass={
        "build_ext": BuildKernels,
        "build_py": BuildPyWithGpuSources,
        "bdist_wheel": PythonIndependentWheel,
    },
)
