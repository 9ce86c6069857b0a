"""Converts a still image from its colour profile to sRGB."""

from __future__ import annotations

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

_SRGB_TOLERANCE = 2  # vendors' sRGB profiles differ by rounding


def apply_profile(image: Image.Image, source_name: object) -> np.ndarray:
    """Return `image`, in any 8-bit mode, as (H, W, 3) sRGB."""
    icc_profile, nclx_profile = image.info.get("icc_profile"), image.info.get("nclx_profile")
    pixels = np.asarray(_apply_icc_profile(image, icc_profile))
    if icc_profile or not nclx_profile:
        return pixels
    # HEIF may name its colour space by H.273 codes, as video does. Only then is FFmpeg needed.
    import av

    from videolifter.capture.video.colour import convert_to_srgb

    frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
    frame.color_primaries = nclx_profile["color_primaries"]
    frame.color_trc = nclx_profile["transfer_characteristics"]
    return convert_to_srgb(frame, image.size, source_name)


def has_invalid_profile(image: Image.Image) -> bool:
    """Return whether `image` has an ICC profile that `apply_profile` must ignore."""
    if icc_profile := image.info.get("icc_profile"):
        return _build_transform(icc_profile, _select_mode(image, icc_profile)) is None
    # Pillow stores None for a profile that it cannot decompress or reassemble.
    return image.format in ("PNG", "JPEG") and "icc_profile" in image.info


def _select_mode(image: Image.Image, icc_profile: bytes) -> str:
    if icc_profile[16:20] == b"GRAY":  # the header's colour space field
        return "L"
    return "CMYK" if image.mode == "CMYK" else "RGB"


def _apply_icc_profile(image: Image.Image, icc_profile: bytes | None) -> Image.Image:
    if icc_profile:
        mode = _select_mode(image, icc_profile)
        transform = _build_transform(icc_profile, mode)
        if transform is not None and _is_colour_changed(transform, mode):
            return transform.apply(image.convert(mode))
    return image if image.mode == "RGB" else image.convert("RGB")


@lru_cache(maxsize=8)
def _build_transform(icc_profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the transform to sRGB, or None if `icc_profile` is invalid: viewers ignore it too."""
    try:
        return ImageCms.buildTransform(
            ImageCms.ImageCmsProfile(io.BytesIO(icc_profile)),
            ImageCms.createProfile("sRGB"),
            mode,
            "RGB",
        )
    except (OSError, ImageCms.PyCMSError):
        return None


@lru_cache(maxsize=8)
def _is_colour_changed(transform: ImageCms.ImageCmsTransform, mode: str) -> bool:
    colour_cube = np.mgrid[:256:51, :256:51, :256:51].reshape(3, 1, -1).T.astype(np.uint8)
    test_image = Image.fromarray(colour_cube).convert(mode)
    error = np.asarray(transform.apply(test_image), int) - np.asarray(test_image.convert("RGB"))
    return bool(np.abs(error).max() > _SRGB_TOLERANCE)
