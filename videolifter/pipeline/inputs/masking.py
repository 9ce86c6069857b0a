"""Finds the masks that a run's settings name, and pairs them with the frames."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from videolifter.capture.core.frame_listing import FrameLabel, FrameListing, list_frames
from videolifter.capture.core.frame_source import FrameSource, get_masks
from videolifter.capture.images.reader import (
    ImageFrameSource,
    read_orientation,
    report_assumed_orientation,
)
from videolifter.capture.masks.masked_source import MaskedFrameSource, MaskSet
from videolifter.capture.pairing.files import pair_files
from videolifter.config import Config
from videolifter.errors import VideoLifterError
from videolifter.geometry import format_frame_name
from videolifter.pipeline.inputs.data_set_masks import (
    MASK_DIRECTORY,
    find_data_set_root,
    locate_masks,
)
from videolifter.pipeline.inputs.input_files import MASK_SUFFIXES, digest_setting_path
from videolifter.pipeline.inputs.pose_import import (
    read_mask_paths,
    uses_stored_orientation,
)
from videolifter.progress import Note, NoteCallback
from videolifter.support.digests import digest_files, digest_text

_MAX_UNDECODED_TAIL = 2
"""A video may list frames at its end that cannot be decoded, and so need no mask."""


def apply_masks(
    frame_source: FrameSource, config: Config, record_note: NoteCallback
) -> FrameSource:
    """Return `frame_source` with `config.masks`, or else the masks of its or its poses' data set.

    It is returned unchanged if there are no masks, or if they are already applied.
    """
    if get_masks(frame_source) is not None:
        return frame_source
    source: Path | None
    if config.masks is not None:
        source = Path(config.masks).expanduser()
    else:
        source = next(
            filter(None, map(locate_masks, _list_data_set_paths(frame_source, config))), None
        )
    if source is None:
        return frame_source
    listing = list_frames(frame_source)
    if config.masks is None and source.is_file():
        masks = _open_declared_masks(source, listing, frame_source.size, config.numbered_from)
    else:
        masks = _pair_masks(source, listing, frame_source.size, config.numbered_from, record_note)
    if not masks.paths:
        return frame_source
    if masks.has_stored_layout is None:
        report_assumed_orientation(listing, masks.paths, "masks", record_note)
    record_note(masks.describe_coverage())
    return MaskedFrameSource(frame_source, masks)


def report_unused_masks(
    frame_source: FrameSource, config: Config, record_note: NoteCallback
) -> None:
    """Warn if an unmasked `frame_source` or its poses have a sibling mask directory."""
    roots = map(find_data_set_root, _list_data_set_paths(frame_source, config))
    if get_masks(frame_source) is None and any((root / MASK_DIRECTORY).is_dir() for root in roots):
        record_note(
            Note(
                f"The data set has a `{MASK_DIRECTORY}` directory that it does not declare. "
                "To hide the pixels that are black in it, pass it with --masks.",
                "masks_unused",
            )
        )


def reopen_masks(path: Path, frame_source: FrameSource, numbered_from: int | None) -> MaskSet:
    """Return the masks for `frame_source` at `path`, a directory or a `transforms.json`."""
    open_masks = _open_declared_masks if path.is_file() else _pair_masks
    return open_masks(path, list_frames(frame_source), frame_source.size, numbered_from)


def digest_masks(masks: MaskSet) -> str:
    if masks.source.is_dir():
        digest = digest_setting_path("masks", masks.source)
    else:
        digest = digest_files(masks.paths.values())
    return digest_text(digest, "stored layout") if masks.has_stored_layout else digest


class StreamMasking:
    """Applies `config.masks` to a stream, whose masks may be written while its frames arrive."""

    def __init__(self, config: Config, record_note: NoteCallback) -> None:
        self._config, self._record_note = config, record_note
        self._masks: MaskSet | None = None

    def apply_masks(self, frame_source: FrameSource) -> FrameSource:
        """Return `frame_source`, which has the frames received so far, with its masks."""
        if self._config.masks is None:
            return frame_source
        frame_count = frame_source.count or 0
        if self._masks is None or format_frame_name(frame_count - 1) not in self._masks.paths:
            directory = Path(self._config.masks).expanduser()
            # Future frames are paired too, or each frame would list the directory again.
            indices = range(max(frame_count, len(list(directory.glob("*")))))
            labels = [
                FrameLabel(index, format_frame_name(index), float(index)) for index in indices
            ]
            listing = FrameListing(labels, range(frame_count), is_complete=False)
            masks = _pair_masks(directory, listing, frame_source.size, self._config.numbered_from)
            if self._masks is None:
                self._record_note(masks.describe_coverage())
            self._masks = masks
        return MaskedFrameSource(frame_source, self._masks)


def _pair_masks(
    directory: Path,
    listing: FrameListing,
    frame_size: tuple[int, int],
    numbered_from: int | None,
    record_note: NoteCallback | None = None,
) -> MaskSet:
    paths = pair_files(directory, listing, "mask", MASK_SUFFIXES, numbered_from, record_note)
    masks = MaskSet(directory, paths, frame_size)
    names = [frame.name for frame in listing.frames if frame.index in listing.selected_indices]
    is_video = listing.has_generated_names
    for name in names[: max(1, len(names) - is_video * _MAX_UNDECODED_TAIL)]:
        masks.get_path(name)
    if listing.is_complete:
        paths = {name: paths[name] for name in names if name in paths}
    # The poses of a data set determine the layout of its own masks only.
    poses_path = directory.absolute().parent if directory.name == MASK_DIRECTORY else None
    orientations, has_stored_layout = _read_mask_layout(
        poses_path, listing, frame_size, numbered_from
    )
    return MaskSet(directory, paths, frame_size, False, orientations, has_stored_layout)


def _open_declared_masks(
    path: Path, listing: FrameListing, frame_size: tuple[int, int], numbered_from: int | None
) -> MaskSet:
    paths = read_mask_paths(path, listing, numbered_from)
    orientations, has_stored_layout = _read_mask_layout(path, listing, frame_size, numbered_from)
    # A frame that the file omits may show what the other frames' masks hide, so it is hidden.
    return MaskSet(path, paths, frame_size, True, orientations, has_stored_layout)


def _read_mask_layout(
    poses_path: Path | None,
    listing: FrameListing,
    frame_size: tuple[int, int],
    numbered_from: int | None,
) -> tuple[dict[str, int], bool | None]:
    """Return `orientations` and `has_stored_layout` for a `MaskSet`."""
    orientations = {
        frame.name: orientation
        for frame in listing.frames
        if frame.index in listing.selected_indices
        and (orientation := read_orientation(frame.path)) != 1
    }
    if not orientations:
        return {}, False
    if poses_path is not None:
        with suppress(VideoLifterError):  # there may be no poses, or those of other frames
            return orientations, uses_stored_orientation(
                poses_path, listing, frame_size, numbered_from
            )
    return orientations, None


def _list_data_set_paths(frame_source: FrameSource, config: Config) -> list[Path]:
    """Return `config.poses`, and the directory of `frame_source` if its frames share one."""
    paths = [] if config.poses is None else [Path(config.poses).expanduser()]
    if isinstance(frame_source, ImageFrameSource):
        directories = {
            frame.path.parent for frame in frame_source.list_frames().frames if frame.path
        }
        paths += directories if len(directories) == 1 else []
    return paths
