"""SHA-256 digests of file contents and of this package's code, used as cache keys."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from videolifter.support.system_files import is_ignored_name

if TYPE_CHECKING:
    import numpy as np

_PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
_MAX_FULLY_HASHED_BYTES = 2**30
_SAMPLE_COUNT, _SAMPLE_BYTES = 256, 2**20


@cache
def digest_source_code() -> str:
    """Return the digest of the Python sources. It is equal on all machines with the same code."""
    return digest_files(sorted(_PACKAGE_DIRECTORY.rglob("*.py")), _PACKAGE_DIRECTORY)[:16]


@cache
def digest_code() -> str:
    """Return the digest of the Python sources, the built CPU kernels and the GPU kernel sources."""
    splatting_directory = _PACKAGE_DIRECTORY / "splatting"
    kernel_files = sorted(splatting_directory.glob("_kernels_*"))
    for directory in (splatting_directory / "gpu" / "cuda", _PACKAGE_DIRECTORY.parent / "cuda"):
        kernel_files += sorted([*directory.glob("gpu/*"), *directory.glob("maths/*")])
    return digest_text(digest_source_code(), digest_files(kernel_files))[:16]


def digest_text(*values: str) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()


def digest_arrays(*arrays: np.ndarray) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(array.tobytes())
    return digest.hexdigest()[:16]


def digest_file(path: Path) -> str:
    """Return the SHA-256 of `path`. An unchanged file is read only once in each process."""
    metadata = path.stat()
    version = metadata.st_ino, metadata.st_size, metadata.st_mtime_ns, metadata.st_ctime_ns
    return _digest_file_version(path.absolute(), version)


def digest_video(path: Path) -> str:
    """Return `digest_file(path)`, or above 1 GiB a digest of the size and of sampled blocks."""
    byte_count = path.stat().st_size
    if byte_count <= _MAX_FULLY_HASHED_BYTES:
        return digest_file(path)
    digest = hashlib.sha256(b"%d" % byte_count)
    with path.open("rb") as file:
        for sample_index in range(_SAMPLE_COUNT):
            file.seek(sample_index * (byte_count - _SAMPLE_BYTES) // (_SAMPLE_COUNT - 1))
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def digest_files(paths: Iterable[Path], root: Path | None = None) -> str:
    """Return a digest of the order, contents and `root`-relative names of `paths`."""
    return digest_text(
        *(
            f"{path.relative_to(root).as_posix() if root else path.name} {digest_file(path)}"
            for path in paths
        )
    )


def digest_path(path: Path, suffixes: tuple[str, ...] = ("",)) -> str:
    """Return the digest of the file `path`, or of the files below it with one of `suffixes`."""
    if path.is_file():
        return digest_file(path)
    files = (file for file in _walk_files(path) if file.name.lower().endswith(suffixes))
    return digest_files(sorted(files), path)


def compute_checksum(path: Path) -> str:
    """Return the SHA-256 of `path`, without caching."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@lru_cache(maxsize=2**16)
def _digest_file_version(path: Path, version: tuple[int, ...]) -> str:
    return compute_checksum(path)


def _walk_files(root: Path) -> Iterator[Path]:
    """Yield the files below `root`, except hidden entries, system files and saved results."""
    for parent, directories, names in os.walk(root):
        directories[:] = [
            name
            for name in directories
            if not is_ignored_name(name) and not os.path.exists(f"{parent}/{name}/report.json")
        ]
        paths = (Path(parent, name) for name in names if not is_ignored_name(name))
        yield from filter(Path.is_file, paths)
