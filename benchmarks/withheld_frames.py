"""An input with every eighth frame withheld, for benchmarks that call the API themselves."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from videolifter import Camera, Result
from videolifter.capture import open_frame_source
from videolifter.capture.frame_subset import FrameSubset
from videolifter.evaluation.localisation import FrameLocator
from videolifter.evaluation.metrics.image import compute_psnr_after_gains

MAX_SCORED_FRAMES = 40


class FrameSplit:
    def __init__(self, source: str) -> None:
        self.frame_source = open_frame_source(source)
        self.indices = [frame.index for frame in self.frame_source.iter_frames((2, 2))]
        self.withheld_indices = self.indices[4::8]
        self.training = self.select_training_frames(0, len(self.indices))

    def select_training_frames(self, start: int, stop: int) -> FrameSubset:
        return FrameSubset(
            self.frame_source, set(self.indices[start:stop]) - set(self.withheld_indices)
        )

    def measure_psnr(
        self, result: Result, get_frame_index: Callable[[Camera], int] = lambda camera: camera.index
    ) -> float:
        """Locate the withheld frames between the result's cameras, and return their mean PSNR."""
        cameras = [replace(camera, index=get_frame_index(camera)) for camera in result.cameras]
        enclosed_indices = [
            i for i in self.withheld_indices if cameras[0].index < i < cameras[-1].index
        ]
        psnr_values = []
        locators = [
            FrameLocator(result.gaussians, cameras[input_record.rows], result.near_plane)
            for input_record in result.inputs
        ]
        for frame in self.frame_source.iter_frames(
            None, enclosed_indices[:: len(enclosed_indices) // MAX_SCORED_FRAMES + 1]
        ):
            locator = locators[
                sum(cameras[start_row].index < frame.index for start_row in result.input_boundaries)
            ]
            psnr_values.append(
                compute_psnr_after_gains(result.render(locator.locate_frame(frame)), frame.pixels)
            )
        return float(np.mean(psnr_values))
