"""The motion spectrum: pixel displacement amplitude by temporal frequency."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import cv2
import numpy as np

from videolifter.capture import Frame, compute_reduced_size
from videolifter.motion.sampling import RUN_FRAMES
from videolifter.support.sampling import sample_bilinear

_MAX_SIDE, _MIN_SIDE = 192, 32
_WINDOW_STRIDE = 6
_PIXEL_STRIDE = 3


@dataclass(frozen=True)
class Spectrum:
    frequencies: list[float]
    """From 0, in `unit`."""
    amplitudes: list[float]
    """The mean over pixels and both axes, in percent of the image's longer side."""
    unit: str
    """Hz, or cycles per frame for frames without timestamps."""


def measure_spectrum(runs: list[list[Frame]]) -> Spectrum:
    """Fourier transform each pixel's displacement from a frame of `runs` to the next 24."""
    step_count = min(RUN_FRAMES, max(map(len, runs))) - 1
    amplitudes = []
    for run in runs:
        flows = _compute_flows(run)
        for start in range(0, len(flows) - step_count + 1, _WINDOW_STRIDE):
            coefficients = np.fft.rfft(_integrate_flows(flows[start : start + step_count]), axis=0)
            amplitudes.append(np.abs(coefficients).mean((1, 2, 3)) / step_count)
    frame_period = np.median(
        [
            next_frame.timestamp - frame.timestamp
            for run in runs
            for frame, next_frame in pairwise(run)
        ]
    )
    has_timestamps = any(frame.timestamp != frame.index for frame in runs[0])
    return Spectrum(
        np.fft.rfftfreq(step_count, frame_period).tolist(),
        (100 * np.mean(amplitudes, 0)).tolist(),
        "Hz" if has_timestamps else "cycles per frame",
    )


def plot_spectrum(plot_path: Path, spectrum: Spectrum, title: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure((7, 4.2), layout="constrained")
    axes = figure.subplots()
    axes.plot(spectrum.frequencies, spectrum.amplitudes, "o-", markersize=4, clip_on=False)
    # Most clips share this scale, which puts noise at the bottom and clips no value.
    axes.set_yscale("symlog", linthresh=0.01, linscale=0.5)
    axes.set_ylim(0, max(30, 1.2 * max(spectrum.amplitudes)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set_xlabel(f"frequency ({spectrum.unit})")
    axes.set_ylabel("mean amplitude (% of the longer side)")
    axes.set_title(title, parse_math=False)
    axes.grid(alpha=0.3)
    figure.savefig(plot_path, dpi=130)


def _compute_flows(run: list[Frame]) -> list[np.ndarray]:
    """Return the (H, W, 2) flow in pixels from each frame of `run` to the next."""
    height, width = run[0].pixels.shape[:2]
    reduced_size = np.maximum(compute_reduced_size((width, height), _MAX_SIDE), _MIN_SIDE).tolist()
    grey_images = (cv2.cvtColor(frame.pixels, cv2.COLOR_RGB2GRAY) for frame in run)
    images = [cv2.resize(grey, reduced_size, interpolation=cv2.INTER_AREA) for grey in grey_images]
    flow_estimator = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
    flow_estimator.setFinestScale(1)
    return [
        flow_estimator.calc(image, next_image, np.empty(0))
        for image, next_image in pairwise(images)
    ]


def _integrate_flows(flows: list[np.ndarray]) -> np.ndarray:
    """Accumulate `flows` into (T, H, W, 2) displacements, as fractions of the longer side.

    A pixel that leaves the image takes the flow at the border.
    """
    height, width = flows[0].shape[:2]
    xs, ys = (np.arange(0.5, side_length, _PIXEL_STRIDE) for side_length in (width, height))
    positions = [np.stack(np.meshgrid(xs, ys), -1)]
    for flow in flows:
        positions.append(positions[-1] + sample_bilinear(flow, positions[-1]))
    return (np.array(positions[1:]) - positions[0]) / max(width, height)
