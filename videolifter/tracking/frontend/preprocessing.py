"""Image preprocessing for optical flow and feature detection."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import cv2
import numpy as np

from videolifter.capture.core.frame_source import Frame
from videolifter.capture.masks.inpainting import inpaint_hidden_pixels
from videolifter.tracking.frontend.clearance import measure_clearance

_MIN_WORKING_AREA, _MAX_WORKING_AREA = 120_000, 520_000


@dataclass(frozen=True, eq=False)
class PreprocessedImage:
    """The greyscale images of one frame that tracking operates on."""

    blurred: np.ndarray
    """float32, slightly blurred so that bilinear interpolation is accurate."""
    normalised: np.ndarray
    """uint8 with locally normalised brightness and contrast, invariant to exposure."""
    sharpness: float
    """The ratio of fine to coarse Laplacian RMS, in which exposure and content mostly cancel."""
    clearance: np.ndarray = field(default_factory=lambda: np.zeros((0, 0), np.uint8))
    """From `measure_clearance`, or empty if the frame has neither a mask nor transparency."""

    @classmethod
    def from_pixels(cls, pixels: np.ndarray, working_size: tuple[int, int]) -> PreprocessedImage:
        """Preprocess RGB `pixels` at `working_size`, which they must not exceed."""
        width, height = working_size
        grey_image = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
        intensities = cv2.resize(grey_image, working_size, interpolation=cv2.INTER_CUBIC).astype(
            np.float32
        )
        reduced_image = cv2.resize(
            intensities, (width // 8, height // 8), interpolation=cv2.INTER_AREA
        )
        sigma = max(reduced_image.shape) / 20
        local_mean = cv2.GaussianBlur(reduced_image, (0, 0), sigma)
        gain = 45 / np.sqrt(
            cv2.GaussianBlur(np.square(reduced_image - local_mean), (0, 0), sigma) + 10**2
        )
        gain, offset = (
            cv2.resize(coarse_map, (width, height))
            for coarse_map in (gain, 128 - gain * local_mean)
        )
        normalised = np.clip(intensities * gain + offset, 0, 255).astype(np.uint8)
        blurred = cv2.GaussianBlur(intensities, (0, 0), 0.7)
        fine_rms, coarse_rms = (
            cv2.norm(cv2.Laplacian(image, cv2.CV_32F)) / np.sqrt(image.size)
            for image in (blurred, cv2.pyrDown(cv2.pyrDown(blurred)))
        )
        return cls(blurred, normalised, float(fine_rms / (coarse_rms + 1e-6)))


def preprocess_frame(
    frame: Frame, working_size: tuple[int, int]
) -> tuple[Frame, PreprocessedImage]:
    """Return `frame` with hidden pixels inpainted, and its preprocessing at `working_size`."""
    frame = replace(frame, pixels=inpaint_hidden_pixels(frame))
    image = PreprocessedImage.from_pixels(frame.pixels, working_size)
    if frame.mask is not None or frame.alpha is not None:
        image = replace(image, clearance=measure_clearance(frame, working_size))
    return frame, image


def compute_working_size(input_size: tuple[int, int]) -> tuple[int, int]:
    """Return the size at which frames of `input_size` are tracked."""
    width, height = input_size
    area = width * height
    scale = np.sqrt(np.clip(area, _MIN_WORKING_AREA, _MAX_WORKING_AREA) / area)
    return round(width * scale), round(height * scale)
