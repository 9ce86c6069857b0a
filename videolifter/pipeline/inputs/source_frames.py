"""Reopens the inputs of a result, and verifies that they have not changed."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from videolifter.capture import Frame, FrameInput, FrameSource, open_frame_source
from videolifter.capture.bars import CroppedFrameSource
from videolifter.capture.core.frame_ops import resample_image
from videolifter.capture.core.frame_source import get_masks
from videolifter.capture.masks.inpainting import inpaint_hidden_pixels
from videolifter.capture.masks.masked_source import MaskedFrameSource
from videolifter.capture.thumbnails import decode_jpeg
from videolifter.errors import VideoLifterError
from videolifter.pipeline.inputs.input_files import digest_source
from videolifter.pipeline.inputs.masking import digest_masks, reopen_masks
from videolifter.progress import NoteCallback
from videolifter.scene.inputs import InputFiles, ResultInput
from videolifter.scene.result import TrackResult
from videolifter.support.sampling import sample_bilinear
from videolifter.tracking.frontend.feature_tracker import create_thumbnail
from videolifter.tracking.sfm.assembly import sample_thumbnail

_MAX_THUMBNAIL_ERROR = 8  # grey levels, well above the error of re-encoding a video
_MIN_COLOUR_CORRELATION = 0.6
_COLOUR_CHECK_FRAME_COUNT, _MIN_COLOUR_CHECK_POINTS = 8, 20


class ResultFrameSource:
    """One input's posed frames, cropped, with the indices and names that they have in `result`."""

    def __init__(self, result: TrackResult, record: ResultInput, frame_source: FrameSource) -> None:
        self._result, self._record, self._frame_source = result, record, frame_source
        self._rows = range(len(result.cameras))[record.rows]
        self.size, self.masks = (
            (record.picture.width, record.picture.height),
            get_masks(frame_source),
        )
        self.count: int | None = len(self._rows)

    def iter_frames(
        self, size: tuple[int, int] | None = None, indices: Collection[int] | None = None
    ) -> Iterator[Frame]:
        cameras, index_set = self._result.cameras, set(() if indices is None else indices)
        rows = {row for row in self._rows if indices is None or cameras[row].index in index_set}
        frames = iter_cropped_frames(self._result, self._record, self._frame_source, rows, size)
        return (frame for _, frame in frames)


def resolve_sources(result: TrackResult, new_sources: Sequence[FrameInput]) -> list[FrameInput]:
    """Return each input's `Path` or frames. `new_sources` replace all, or the missing ones."""
    recorded_paths = [record.source for record in result.inputs]
    return _resolve_paths(recorded_paths, new_sources, "frames", "--input")


def reopen_inputs(
    result: TrackResult,
    new_sources: Sequence[FrameInput],
    record_note: NoteCallback,
    new_mask_paths: Sequence[str] = (),
) -> list[FrameSource]:
    """Return each input's frames, with its masks applied and its content verified.

    `new_sources` and `new_mask_paths` replace all recorded paths, or the missing ones.
    """
    inputs, sources = result.inputs, resolve_sources(result, new_sources)
    mask_paths = [record.files.paths.get("masks") for record in inputs if record.settings.has_masks]
    resolved_mask_paths = iter(_resolve_paths(mask_paths, new_mask_paths, "masks", "--masks"))
    frame_sources = []
    for record, source in zip(inputs, sources, strict=True):
        frame_source = open_frame_source(
            source, record_note, record.settings.start, record.settings.end
        )
        if frame_source.size != (size := (record.lens.width, record.lens.height)):
            raise _build_mismatch_error("is {}x{}, not {}x{}".format(*frame_source.size, *size))
        digests = record.files.digests
        is_unchanged = (
            isinstance(source, Path)
            and "source" in digests
            and digests["source"] == digest_source(source)
        )
        if record.settings.has_masks:
            masks = reopen_masks(
                next(resolved_mask_paths), frame_source, record.settings.numbered_from
            )
            has_same_masks = digests.get("masks") == digest_masks(masks)
            if not (has_same_masks or new_mask_paths):
                raise VideoLifterError(
                    f"The masks in {masks.source} have changed since the result was computed. "
                    "Pass --masks with the original masks, or with these to use them anyway.",
                    "input_changed",
                )
            frame_source, is_unchanged = (
                MaskedFrameSource(frame_source, masks),
                is_unchanged and has_same_masks,
            )
        if not is_unchanged:
            _check_content(result, record, apply_crop_box(frame_source, record))
        frame_sources.append(frame_source)
    return frame_sources


def record_reopened_inputs[AnyResult: TrackResult](
    result: AnyResult, sources: Sequence[FrameInput], frame_sources: Sequence[FrameSource]
) -> AnyResult:
    """Return `result` with the paths of `sources`, and with the masks that `frame_sources` apply.

    An input keeps any recorded digest of its frames, since a source may be another encoding.
    """
    paths, input_files = [], []
    for record, source, frame_source in zip(result.inputs, sources, frame_sources, strict=True):
        files = InputFiles(dict(record.files.paths), dict(record.files.digests))
        paths.append(source.absolute() if isinstance(source, Path) else record.source)
        if isinstance(source, Path) and "source" not in files.digests:
            files.digests["source"] = digest_source(source)
        if masks := get_masks(frame_source):
            files.paths["masks"] = masks.source.absolute()
            files.digests["masks"] = digest_masks(masks)
        input_files.append(files)
    return replace(
        result, source=paths[0], later_sources=tuple(paths[1:]), input_files=tuple(input_files)
    )


def iter_cropped_frames(
    result: TrackResult,
    record: ResultInput,
    frame_source: FrameSource,
    rows: Collection[int],
    size: tuple[int, int] | None = None,
) -> Iterator[tuple[int, Frame]]:
    """Yield each of the camera indices `rows` that belongs to `record`, with its cropped frame."""
    input_rows = (row for row in range(len(result.cameras))[record.rows] if row in rows)
    pending_rows = {result.cameras[row].index: row for row in input_rows}
    indices = [index - record.index_offset for index in pending_rows]
    for frame in apply_crop_box(frame_source, record).iter_frames(size, indices):
        index, name = frame.index + record.index_offset, record.name_prefix + frame.name
        if name == result.cameras[pending_rows[index]].name:
            yield pending_rows.pop(index), replace(frame, index=index, name=name)
    if pending_rows:
        camera = result.cameras[min(pending_rows.values())]
        name, index = (
            camera.name.removeprefix(record.name_prefix),
            camera.index - record.index_offset,
        )
        raise _build_mismatch_error(f"has no frame {name} at index {index}")


def _resolve_paths(
    recorded_paths: Sequence[Path | None],
    new_paths: Sequence[FrameInput],
    content_name: str,
    option_name: str,
) -> list[Any]:
    """Return `recorded_paths` with all entries, or the missing ones, replaced by `new_paths`.

    Each entry is a `Path`, unless it is replaced by frames in memory.
    """
    missing_indices = [
        index for index, path in enumerate(recorded_paths) if not (path and path.exists())
    ]
    indices = (
        range(len(recorded_paths)) if len(new_paths) == len(recorded_paths) else missing_indices
    )
    if len(new_paths) > len(indices):
        raise VideoLifterError(
            f"The result has {len(recorded_paths)} input(s) with {content_name}, of which "
            f"{len(missing_indices)} cannot be found. Pass {option_name} in input order, once for "
            "each input or once for each missing one.",
            "input_not_found",
        )
    if len(new_paths) < len(indices):
        path = recorded_paths[indices[len(new_paths)]]
        reason = f"are no longer at {path}" if path else "have no recorded path"
        raise VideoLifterError(
            f"This operation needs the {content_name}, which {reason}. "
            f"Specify them with {option_name}.",
            "input_not_found",
        )
    replacements = dict(zip(indices, new_paths, strict=True))
    entries = (replacements.get(index, path) for index, path in enumerate(recorded_paths))
    return [
        Path(entry).expanduser() if isinstance(entry, str | os.PathLike) else entry
        for entry in entries
    ]


def list_paths(paths: str | os.PathLike[str] | Sequence[str]) -> Sequence[str]:
    return [os.fspath(paths)] if isinstance(paths, str | os.PathLike) else paths


def apply_crop_box(frame_source: FrameSource, record: ResultInput) -> FrameSource:
    return (
        frame_source
        if record.picture[2:] == frame_source.size
        else CroppedFrameSource(frame_source, record.picture)
    )


def _check_content(result: TrackResult, record: ResultInput, frame_source: FrameSource) -> None:
    """Raise unless `frame_source` matches the thumbnails, or else point colours, of `result`.

    Another encoding of the same input passes.
    """
    rows = range(len(result.cameras))[record.rows]
    row_by_index = {result.cameras[row].index - record.index_offset: row for row in rows}
    thumbnails = {
        index - record.index_offset: jpeg
        for index, jpeg in result.thumbnails.items()
        if index - record.index_offset in row_by_index
    }
    if thumbnails:
        for frame in frame_source.iter_frames(None, thumbnails):
            if (
                _measure_thumbnail_error(decode_jpeg(thumbnails[frame.index]), frame)
                > _MAX_THUMBNAIL_ERROR
            ):
                cause = "" if frame.mask is None else ", or its masks hide less"
                raise _build_mismatch_error(f"has different content in frame {frame.index}{cause}")
        return
    reconstruction, correlations = result.get_cropped_reconstruction(), []
    indices = list(row_by_index)[:: -(-len(rows) // _COLOUR_CHECK_FRAME_COUNT)]
    for frame in frame_source.iter_frames(None, indices):
        observations = reconstruction.observations[row_by_index[frame.index]]
        expected, positions = reconstruction.colours[observations.point_ids], observations.pixels
        if frame.mask is not None and len(positions):  # release 0.2.0 tracked hidden points too
            is_visible = sample_bilinear(frame.mask, positions) == 255
            expected, positions = expected[is_visible], positions[is_visible]
        if len(expected) >= _MIN_COLOUR_CHECK_POINTS and np.ptp(expected, axis=0).any():
            thumbnail = create_thumbnail(inpaint_hidden_pixels(frame))
            actual = sample_thumbnail(thumbnail, positions / frame_source.size)
            correlations.append(_correlate_colours(actual, expected))
    if correlations and np.median(correlations) < _MIN_COLOUR_CORRELATION:
        raise _build_mismatch_error("has other colours at the tracked points")


def _measure_thumbnail_error(thumbnail: np.ndarray, frame: Frame) -> float:
    """Return the mean difference in grey levels over the pixels that `frame` shows."""
    expected, visible_fraction = thumbnail, 1.0
    if frame.mask is not None:
        # Current masks may hide more than the thumbnail's did.
        is_visible = resample_image(frame.mask, (thumbnail.shape[1], thumbnail.shape[0])) > 0
        expected, visible_fraction = thumbnail * is_visible[..., None], is_visible.mean()
    if frame.alpha is not None:
        visible_fraction = min(visible_fraction, frame.alpha.mean() / 255)
    actual, expected = (resample_image(pixels, (32, 32)) for pixels in (frame.pixels, expected))
    return float(np.abs(actual.astype(float) - expected).mean() / max(visible_fraction, 0.05))


def _correlate_colours(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the correlation of (N, 3) `actual` and `expected`, which is exposure-invariant."""
    actual, expected = ((colours - colours.mean(0)).ravel() for colours in (actual, expected))
    return float(actual @ expected / (np.linalg.norm(actual) * np.linalg.norm(expected) + 1e-6))


def _build_mismatch_error(difference: str) -> VideoLifterError:
    return VideoLifterError(
        f"The input is not the one that the result was made from: it {difference}. "
        "Specify the original with --input.",
        "input_changed",
    )
