"""`VideoLifterError`, the stable codes of errors and notes, and messages for system failures.

docs/codes.md describes each code.
"""

from __future__ import annotations

import errno
import re
import resource
from typing import Literal, get_args

Severity = Literal["info", "warning", "error"]

ErrorCode = Literal[
    # Arguments and inputs
    "invalid_argument",
    "input_not_found",
    "input_damaged",
    "input_changed",
    "unsupported_format",
    "size_mismatch",
    "limit_exceeded",
    "too_few_frames",
    "invalid_mask",
    "invalid_depth",
    "invalid_poses",
    "pairing_failed",
    # The content of the frames
    "too_little_texture",
    "too_little_overlap",
    "too_little_parallax",
    "lens_zooms",
    "scale_undetermined",
    # Results and output directories
    "output_exists",
    "output_locked",
    "result_not_found",
    "result_damaged",
    "scene_missing",
    "checkpoint_damaged",
    "version_mismatch",
    # The environment
    "os_error",
    "out_of_memory",
    "timeout",
    "dependency_missing",
    "download_failed",
    "invalid_model",
    "device_error",
    "cluster_unavailable",
    "worker_failed",
    "items_failed",
    "unexpected_error",
]

WarningCode = Literal[
    "masks_unused",
    "orientation_assumed",
    "colour_profile_ignored",
    "video_damaged",
    "bit_depth_guessed",
    "paired_in_order",
    "frames_not_posed",
    "focal_length_guessed",
    "focal_length_varies",
    "distortion_dropped",
    "time_limit_exceeded",
    "memory_limited",
    "refinement_discarded",
    "scale_uncertain",
    "result_modified",
    "camera_path_distant",
    "rotation_only",
    "measurement_unreliable",
    "scale_approximate",
    "stale_checkpoints",
]

InfoCode = Literal[
    "step_started",
    "step_done",
    "step_skipped",
    "resumed",
    "checkpoint_ignored",
    "input_adjusted",
    "training_setup",
    "time_estimate",
    "gap_bridged",
    "scale_applied",
    "scale_not_metric",
    "scene_not_ready",
    "unspecified",
]

Code = ErrorCode | WarningCode | InfoCode

_OUT_OF_MEMORY_ADVICE = "Free some memory, or raise the limit if one is set (`ulimit -v`)."
_ADVICE_BY_ERRNO = {
    errno.EACCES: "Check its permissions.",
    errno.EPERM: "Check its permissions.",
    errno.ENOENT: "Check the path, and that the file was not moved or deleted.",
    errno.ENOSPC: "Free some disk space, or choose another disk.",
    errno.EDQUOT: "Free some disk space, or choose another disk.",
    errno.EFBIG: "Raise the file size limit (`ulimit -f`), or choose another file system.",
    errno.EROFS: "Choose a writable file system.",
    errno.EIO: "Check the disk and its connection.",
    errno.EMFILE: "Raise the limit on open files (`ulimit -n`).",
    errno.ENOMEM: _OUT_OF_MEMORY_ADVICE,
    errno.EAGAIN: _OUT_OF_MEMORY_ADVICE,  # a thread's stack could not be allocated
}
# The dynamic loader, torch, OpenCV and C++ have no exception type for a failed allocation.
_ALLOCATION_FAILURE_PATTERN = re.compile(
    r"can(no|')t allocate memory|failed to map segment|cannot map zero-fill pages|bad_alloc"
    r"|insufficient memory|can't start new thread",
    re.IGNORECASE,
)


class VideoLifterError(Exception):
    """An expected failure, whose message names the cause and the remedy.

    Programs read `code`, since the message may change.
    """

    severity: Severity = "error"

    def __init__(self, message: str = "", code: ErrorCode = "unexpected_error") -> None:
        super().__init__(message)
        self.code = code  # pickled with the instance's `__dict__`


def get_severity(code: str) -> Severity:
    """Return the severity of `code`, or `warning` for an unknown one from a later release."""
    if code in get_args(ErrorCode):
        return "error"
    return "info" if code in get_args(InfoCode) else "warning"


def get_read_error_code(error: OSError) -> ErrorCode:
    return "input_not_found" if isinstance(error, FileNotFoundError) else "os_error"


def explain_os_error(error: OSError) -> str:
    """Return one sentence of advice for `error.errno`."""
    return _ADVICE_BY_ERRNO.get(error.errno or 0, "Check the path.")


def explain_error(error: BaseException) -> VideoLifterError | None:
    """Return an expected failure as a `VideoLifterError`, or None if `error` is probably a bug."""
    if isinstance(error, VideoLifterError):
        return error
    if isinstance(error, RuntimeError) and type(error).__name__ == "OutOfMemoryError":
        return VideoLifterError(
            "The GPU is out of memory. Free some, or try --preset fast or --device cpu.",
            "out_of_memory",
        )
    if is_out_of_memory(error):
        return VideoLifterError(
            f"Out of memory. {_OUT_OF_MEMORY_ADVICE} A smaller input or preset needs less.",
            "out_of_memory",
        )
    if isinstance(error, OSError) and error.strerror:
        if error.filename:
            return VideoLifterError(
                f"Cannot use {error.filename}: {error.strerror}. {explain_os_error(error)}",
                "os_error",
            )
        if error.errno in _ADVICE_BY_ERRNO:
            return VideoLifterError(f"{error.strerror}. {explain_os_error(error)}", "os_error")
    return None


def describe_unexpected_error(error: BaseException) -> str:
    """Return a message for `error`, which names `RLIMIT_AS` as the likely cause if it is set.

    Under that limit, libraries report a failed allocation as any exception type.
    """
    summary = f"Unexpected {type(error).__name__}: {' '.join(str(error).split())}."
    limit_bytes = resource.getrlimit(resource.RLIMIT_AS)[0]
    if limit_bytes == resource.RLIM_INFINITY:
        return f"{summary} This is probably a bug."
    return (
        f"{summary} The likely cause is the memory limit of {limit_bytes / 1e9:.1f} GB "
        "(`ulimit -v`), so raise that first."
    )


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error`, or an exception that caused it, is a failed allocation."""
    if isinstance(error, MemoryError) or _ALLOCATION_FAILURE_PATTERN.search(str(error)):
        return True
    return error.__cause__ is not None and is_out_of_memory(error.__cause__)
