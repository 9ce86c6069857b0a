"""Applies a user's masks at the frame source, so that no later stage reads the hidden pixels."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np

from videolifter.capture.core.frame_listing import FrameListing, list_frames
from videolifter.capture.core.frame_ops import resample_frame, resample_image
from videolifter.capture.core.frame_source import Frame, FrameSource, has_same_aspect_ratio
from videolifter.capture.images.orientation import TRANSPOSED_ORIENTATIONS, apply_orientation
from videolifter.capture.images.reader import read_orientation
from videolifter.capture.masks.decoder import has_transparent_pixels, read_mask
from videolifter.errors import VideoLifterError
from videolifter.progress import Note

_SAMPLE_COUNT = 24


class MaskSet:
    """The mask files of one input, by frame name. `source` is their directory or index file.

    `orientations` has the EXIF orientation of each frame that is not stored upright.
    `has_stored_layout` is whether masks without a tag describe those frames' stored pixels, and
    is None where that is unknown.
    """

    def __init__(
        self,
        source: Path,
        paths: Mapping[str, Path],
        frame_size: tuple[int, int],
        hides_unlisted_frames: bool = False,
        orientations: Mapping[str, int] | None = None,
        has_stored_layout: bool | None = None,
    ) -> None:
        self.source, self.paths = source, paths
        self._orientations, self.has_stored_layout = orientations or {}, has_stored_layout
        self._frame_size, self._hides_unlisted_frames = frame_size, hides_unlisted_frames

    def get_path(self, frame_name: str) -> Path:
        if frame_name not in self.paths:
            raise VideoLifterError(
                f"{self.source} has no mask for the frame {frame_name}. "
                "Add one, all white if nothing is to be hidden.",
                "pairing_failed",
            )
        return self.paths[frame_name]

    def read_keep_mask(self, frame_name: str) -> np.ndarray:
        """Return (H, W) uint8 at the frame size: 0 where any of a pixel is hidden, or else 255."""
        if self._hides_unlisted_frames and frame_name not in self.paths:
            return np.zeros(self._frame_size[::-1], np.uint8)
        path = self.get_path(frame_name)
        keep_mask = read_mask(path, lambda: self._uses_alpha)
        if frame_name in self._orientations and read_orientation(path) == 1:
            keep_mask = self._orient_mask(keep_mask, self._orientations[frame_name])
        height, width = keep_mask.shape
        if not has_same_aspect_ratio((width, height), self._frame_size):
            raise VideoLifterError(
                "{} is {}×{}, which is not the shape of the {}×{} frames. Create the masks from "
                "the upright frames.".format(path, width, height, *self._frame_size),
                "size_mismatch",
            )
        coverage = resample_image(255 * keep_mask.view(np.uint8), self._frame_size)
        return cv2.threshold(coverage, 254, 255, cv2.THRESH_BINARY)[1]

    def describe_coverage(self) -> Note:
        """Return a note on the hidden fraction. Raise `VideoLifterError` if nothing is visible."""
        names = list(self.paths)
        sampled_names = names[:: -(-len(names) // _SAMPLE_COUNT)]
        hidden_fractions = [1 - self.read_keep_mask(name).mean() / 255 for name in sampled_names]
        if min(hidden_fractions) == 1 and not any(
            self.read_keep_mask(name).any() for name in names
        ):
            raise VideoLifterError(
                f"The masks in {self.source} hide everything. "
                "Make them white, or opaque, on the pixels to keep.",
                "invalid_mask",
            )
        if max(hidden_fractions) == 0 and all(self.read_keep_mask(name).all() for name in names):
            return Note(
                "The masks hide no pixel. Make them black or transparent on the pixels to hide.",
                "masks_unused",
            )
        suffix = "" if sampled_names == names else f", in a sample of {len(sampled_names)} frames"
        return Note(
            f"The masks hide {np.mean(hidden_fractions):.1%} of the pixels{suffix}.",
            "input_adjusted",
        )

    def _orient_mask(self, keep_mask: np.ndarray, orientation: int) -> np.ndarray:
        size, has_stored_layout = self._frame_size, self.has_stored_layout
        if orientation in TRANSPOSED_ORIENTATIONS and not has_same_aspect_ratio(size, size[::-1]):
            has_stored_layout = has_same_aspect_ratio(
                (keep_mask.shape[0], keep_mask.shape[1]), size
            )
        return apply_orientation(keep_mask, orientation) if has_stored_layout else keep_mask

    @cached_property
    def _uses_alpha(self) -> bool:
        return any(map(has_transparent_pixels, self.paths.values()))


class MaskedFrameSource:
    """The same frames with `Frame.mask` set, and with their hidden pixels zeroed."""

    def __init__(self, frame_source: FrameSource, masks: MaskSet) -> None:
        self._frame_source, self.masks = frame_source, masks
        self.size, self.count = frame_source.size, frame_source.count

    def iter_frames(
        self, size: tuple[int, int] | None = None, indices: Collection[int] | None = None
    ) -> Iterator[Frame]:
        # At full size, because resampling would spread hidden pixels into their neighbours.
        for frame in self._frame_source.iter_frames(None, indices):
            mask = self.masks.read_keep_mask(frame.name)
            pixels = cv2.copyTo(frame.pixels, mask)
            alpha = None if frame.alpha is None else frame.alpha | ~mask
            if alpha is not None and alpha.min() == 255:
                alpha = None
            yield resample_frame(replace(frame, pixels=pixels, alpha=alpha, mask=mask), size)

    def list_frames(self) -> FrameListing:
        return list_frames(self._frame_source)
