"""Reads image files, and provides the frame source for a sequence of them."""

from __future__ import annotations

import os
import re
import struct
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from natsort import index_natsorted, ns
from pi_heif import register_heif_opener
from PIL import Image, TiffImagePlugin, UnidentifiedImageError
from PIL.PngImagePlugin import PngImageFile

from videolifter.capture.core import limits
from videolifter.capture.core.frame_listing import FrameLabel, FrameListing
from videolifter.capture.core.frame_ops import (
    resample_frame,
    split_alpha,
)
from videolifter.capture.core.frame_source import (
    Frame,
    TimeRange,
    has_same_aspect_ratio,
    select_frame_indices,
)
from videolifter.capture.core.read_errors import build_read_error
from videolifter.capture.images.bit_depth import (
    MAX_BIT_DEPTH,
    measure_bit_depth,
    report_bit_depth,
    scale_to_uint8,
    select_bit_depth,
)
from videolifter.capture.images.conversion import (
    convert_to_array,
    convert_to_rgb,
    convert_to_uint8,
)
from videolifter.capture.images.orientation import (
    TRANSPOSED_ORIENTATIONS,
    apply_orientation,
    get_orientation,
)
from videolifter.capture.images.profiles import has_invalid_profile
from videolifter.errors import VideoLifterError
from videolifter.progress import Note, NoteCallback, ignore_event

register_heif_opener()

_FORMAT_OF_SUFFIX = {
    ".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG", ".tif": "TIFF", ".tiff": "TIFF",
    ".webp": "WEBP", ".bmp": "BMP", ".ppm": "PPM", ".pgm": "PPM", ".avif": "AVIF",
    ".heic": "HEIF", ".heif": "HEIF",
}  # fmt: skip
_RAW_SUFFIXES = (".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2", ".pef", ".gpr")
# These store sensor data or unbounded radiance, so their appearance depends on the conversion.
_UNSUPPORTED_FORMAT_OF_SUFFIX = {
    **{suffix: f"camera raw ({suffix[1:].upper()})" for suffix in _RAW_SUFFIXES},
    ".exr": "OpenEXR", ".hdr": "Radiance HDR", ".dpx": "DPX", ".jxl": "JPEG XL",
}  # fmt: skip
_CONVERSION_ADVICE = (
    "Export the frames as 8-bit or 16-bit sRGB PNG, TIFF or JPEG, with the same settings for all."
)
_TIFF_FLOAT_SAMPLE_FORMAT = 3
_LAST_FRACTION = re.compile(r"(?<=\d\.)\d+(?=\D*$)")
_JPEG_BLOCK_SIZE = 8


def is_image(path: Path) -> bool:
    return path.suffix.lower() in _FORMAT_OF_SUFFIX


def check_format_supported(paths: Iterable[Path]) -> None:
    """Raise for the first of `paths` that is an image in an unsupported format."""
    for path in paths:
        if format_name := _UNSUPPORTED_FORMAT_OF_SUFFIX.get(path.suffix.lower()):
            raise VideoLifterError(
                f"{path} is in {format_name} format, which is unsupported. {_CONVERSION_ADVICE}",
                "unsupported_format",
            )


def argsort_names(names: Sequence[str]) -> list[int]:
    """Return the indices of `names` in order: `img2` before `img10`, and `0.05` before `0.1`."""
    fractions = [match[0] for name in names if (match := _LAST_FRACTION.search(name))]
    # A trailing zero, as in `take1.10` after `take1.9`, marks a counter or a fixed width.
    if fractions and not any(len(digits) > 1 and digits.endswith("0") for digits in fractions):
        digit_count = max(map(len, fractions))
        names = [
            _LAST_FRACTION.sub(lambda match: match[0].ljust(digit_count, "0"), name)
            for name in names
        ]
    return index_natsorted(names, alg=ns.IGNORECASE)


def list_images(directory: Path) -> list[Path]:
    """Return the images in `directory` in natural order, excluding hidden files."""
    visible_paths = [path for path in sorted(directory.iterdir()) if not path.name.startswith(".")]
    image_paths = [path for path in visible_paths if is_image(path) and not path.is_dir()]
    if not image_paths:
        check_format_supported(visible_paths)
        raise VideoLifterError(
            f"{directory} contains no images. Specify the video file itself, or the directory that "
            "directly contains the frames.",
            "input_not_found",
        )
    return [image_paths[index] for index in argsort_names([path.stem for path in image_paths])]


def read_image(path: Path) -> np.ndarray:
    """Return the upright image as (H, W, 3) uint8."""
    with open_image(path) as image:
        return convert_to_rgb(image, path)


def read_orientation(path: Path | None) -> int:
    if path is None:
        return 1
    with open_image(path) as image:
        return get_orientation(image)


def report_assumed_orientation(
    listing: FrameListing, paths: Mapping[str, Path], plural_noun: str, record_note: NoteCallback
) -> None:
    """Warn if the untagged files in `paths` fit both the stored and the upright images."""
    for frame in listing.frames:
        if frame.path is None or frame.name not in paths:
            continue
        if frame.index not in listing.selected_indices:
            continue
        with open_image(frame.path) as image:
            orientation, size = get_orientation(image), image.size
        if orientation == 1 or (
            orientation in TRANSPOSED_ORIENTATIONS and not has_same_aspect_ratio(size, size[::-1])
        ):
            continue
        if not is_image(path := paths[frame.name]) or read_orientation(path) == 1:
            record_note(
                Note(
                    f"{frame.name} has the EXIF orientation {orientation} and {path.name} has "
                    f"none, so the {plural_noun} are assumed upright. If they derive from the "
                    "stored pixels, rotate them like their frames.",
                    "orientation_assumed",
                )
            )
            return


class ImageFrameSource:
    def __init__(
        self,
        paths: list[Path],
        source_name: object,
        time_range: TimeRange,
        record_note: NoteCallback = ignore_event,
    ) -> None:
        self._indices = time_range.compute_indices(len(paths))
        limits.check_frame_count(
            len(self._indices), time_range.describe_source(source_name, "frame {:g}")
        )
        selected_paths = [paths[index] for index in self._indices]
        sizes, invalid_profile_paths = [], []
        for path in selected_paths:
            with open_image(path) as image:
                sizes.append(_get_upright_size(image))
                if has_invalid_profile(image):
                    invalid_profile_paths.append(path)
        self.size = Counter(sizes).most_common(1)[0][0]
        for path, size in zip(selected_paths, sizes, strict=True):
            limits.check_size(size, path)
            limits.check_same_size(size, self.size, path)
        self.count: int | None = len(selected_paths)
        self._paths = [Path(os.path.abspath(path)) for path in paths]
        self._names = _make_unique_names(self._paths)
        if invalid_profile_paths:
            record_note(
                Note(
                    f"The ICC profile of {len(invalid_profile_paths)} image(s), such as "
                    f"{invalid_profile_paths[0].name}, is invalid. They are read as sRGB.",
                    "colour_profile_ignored",
                )
            )
        self._bit_depth = MAX_BIT_DEPTH
        if _read_bit_depth(selected_paths[0]):
            self._bit_depth = select_bit_depth(map(_read_bit_depth, selected_paths))
            report_bit_depth(self._bit_depth, record_note)

    def iter_frames(
        self, size: tuple[int, int] | None = None, indices: Collection[int] | None = None
    ) -> Iterator[Frame]:
        for index in select_frame_indices(self._indices, indices):
            path = self._paths[index]
            with open_image(path) as image:
                # JPEG can decode at 1/2, 1/4 or 1/8 size, but would pad a partial block.
                if size and not any(side % _JPEG_BLOCK_SIZE for side in image.size):
                    reduction_factor = max(1, min(self.size[0] // size[0], self.size[1] // size[1]))
                    image.draft(
                        None, (image.width // reduction_factor, image.height // reduction_factor)
                    )
                if self._bit_depth < MAX_BIT_DEPTH and is_16_bit_colour(image):
                    image = _rescale_16_bit_colour(image, path, self._bit_depth)
                pixels, alpha = split_alpha(convert_to_uint8(image, path, self._bit_depth))
            frame = Frame(index, self._names[index], float(index), pixels, alpha)
            yield resample_frame(frame, size)

    def list_frames(self) -> FrameListing:
        labels = [
            FrameLabel(index, self._names[index], float(index), path)
            for index, path in enumerate(self._paths)
        ]
        return FrameListing(labels, self._indices)


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path, formats=sorted(set(_FORMAT_OF_SUFFIX.values()))) as image:
            yield image
    except Image.DecompressionBombError as error:
        raise VideoLifterError(
            f"{path} has too many pixels. Downscale it first.", "limit_exceeded"
        ) from error
    except (FileNotFoundError, PermissionError) as error:
        raise build_read_error(path, error) from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        if isinstance(error, UnidentifiedImageError) and _is_float_tiff(path):
            raise VideoLifterError(
                f"{path} is a floating-point TIFF, which is unsupported. {_CONVERSION_ADVICE}",
                "unsupported_format",
            ) from error
        raise VideoLifterError(
            f"{path} cannot be read as an image ({error}). Replace or remove it.", "input_damaged"
        ) from error


def _is_float_tiff(path: Path) -> bool:
    with suppress(OSError, SyntaxError, struct.error), path.open("rb") as file:
        tags = Image.Exif()
        tags.load_from_fp(file)
        sample_formats = np.atleast_1d(tags.get(TiffImagePlugin.SAMPLEFORMAT, 0))
        return _TIFF_FLOAT_SAMPLE_FORMAT in sample_formats
    return False


def is_16_bit_colour(image: Image.Image) -> bool:
    """Return whether `image` has 16-bit colour, of which Pillow reads only the high byte."""
    if image.mode not in ("RGB", "RGBA"):
        return False
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return MAX_BIT_DEPTH in image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, ())
    return isinstance(image, PngImageFile) and any(";16" in str(tile.args) for tile in image.tile)


def read_16_bit_colour(image: Image.Image, path: Path) -> np.ndarray:
    """Return the upright (H, W, 3 or 4) uint16 samples of `image`, which was opened from `path`."""
    import cv2

    pixels = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise ValueError("its pixel data is corrupt")
    # OpenCV applies a TIFF's orientation, but not a PNG's.
    orientation = get_orientation(image) if image.format == "PNG" else 1
    return apply_orientation(pixels[..., [2, 1, 0, 3][: pixels.shape[2]]], orientation)


def _rescale_16_bit_colour(image: Image.Image, path: Path, bit_depth: int) -> Image.Image:
    rescaled = Image.fromarray(scale_to_uint8(read_16_bit_colour(image, path), bit_depth))
    rescaled.info["icc_profile"] = image.info.get("icc_profile")
    return rescaled


def _read_bit_depth(path: Path) -> int:
    with open_image(path) as image:
        if is_16_bit_colour(image):
            return measure_bit_depth(read_16_bit_colour(image, path))
        return measure_bit_depth(convert_to_array(image, path)) if image.mode[0] == "I" else 0


def _get_upright_size(image: Image.Image) -> tuple[int, int]:
    # Pillow reports a TIFF's upright size itself.
    if image.format != "TIFF" and get_orientation(image) in TRANSPOSED_ORIENTATIONS:
        return image.height, image.width
    return image.size


def _make_unique_names(paths: list[Path]) -> list[str]:
    """Return the file names, prefixed with `directory1/`, `directory2/`, ... if any repeats.

    Frame names are written to the outputs, so they must not contain the user's directory names.
    """
    repeated_path, repeat_count = Counter(paths).most_common(1)[0]
    if repeat_count > 1:
        raise VideoLifterError(
            f"{repeated_path} is listed {repeat_count} times. List each frame once.",
            "invalid_argument",
        )
    names = [os.fsencode(path.name).decode(errors="backslashreplace") for path in paths]
    if len(set(names)) == len(names):
        return names
    directories = dict.fromkeys(path.parent for path in paths)
    prefixes = {
        directory: f"directory{ordinal}/" for ordinal, directory in enumerate(directories, 1)
    }
    return [prefixes[path.parent] + name for path, name in zip(paths, names, strict=True)]
