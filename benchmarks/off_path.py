"""Scores views away from the training trajectory, where floaters are visible.

    python -m benchmarks.off_path [FRAMES ...] [--preset fast] [--pictures DIR]

A contiguous range of each frame directory is withheld, and its middle half is scored. The
ray-traced room is trained along an arc, and scored from displaced cameras on observed surfaces.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

import videolifter
from videolifter.capture import Frame, open_frame_source
from videolifter.capture.frame_subset import FrameSubset
from videolifter.cli import settings
from videolifter.cli.result_output import get_input_name
from videolifter.evaluation.figures import write_side_by_side_image
from videolifter.evaluation.localisation import FrameLocator
from videolifter.evaluation.metrics.image import compute_psnr_after_gains
from videolifter.geometry import Camera, Intrinsics, Similarity
from videolifter.synthetic import Room, arc, look_at

WITHHELD_FRACTION, MAX_SCORED_FRAMES, MIN_VIEW_COUNT = 0.06, 6, 3
DISPLACEMENTS = {
    "on the path": (1, 0),
    "1 m nearer": (0.68, 0),
    "0.8 m higher": (1, -0.8),
    "0.8 m lower": (1, 0.8),
}
"""A factor on the distance from the room's axis, and a downward offset in metres."""


class ImagePair(NamedTuple):
    target: np.ndarray
    rendering: np.ndarray
    scored_mask: np.ndarray | slice = np.s_[:]


def render_withheld_range(directory: Path, options: dict) -> Iterator[ImagePair]:
    frame_source = open_frame_source(directory)
    first_withheld_index = int(0.4 * frame_source.count)
    withheld_range = range(
        first_withheld_index,
        first_withheld_index + max(3, int(WITHHELD_FRACTION * frame_source.count)),
    )
    training_indices = (index for index in range(frame_source.count) if index not in withheld_range)
    result = videolifter.lift(
        FrameSubset(frame_source, training_indices, frame_source.size), **options
    )
    margin = len(withheld_range) // 4
    scored_range = withheld_range[margin : len(withheld_range) - margin]
    locator = FrameLocator(result.gaussians, result.cameras, result.near_plane)
    for frame in frame_source.iter_frames(
        indices=scored_range[:: len(scored_range) // MAX_SCORED_FRAMES + 1]
    ):
        yield ImagePair(frame.pixels, result.render(locator.locate_frame(frame)))


def render_displaced_views(options: dict) -> Iterator[tuple[str, list[ImagePair]]]:
    room, training_cameras = Room(), arc(Intrinsics.centred(480, 320, focal=420), 60, degrees=120)
    views = [room.render(camera) for camera in training_cameras]
    result = videolifter.lift([view.colour for view in views], **options)
    true_centres = np.array([training_cameras[camera.index].centre for camera in result.cameras])
    estimate_from_true = Similarity.fit_to_points(
        true_centres, np.array([camera.centre for camera in result.cameras])
    )

    def count_observing_views(points: np.ndarray) -> np.ndarray:
        view_counts = np.zeros(points.shape[:2], int)
        for camera, view in zip(training_cameras, views, strict=True):
            pixels, depths = camera.project(points)
            clamped_pixels = pixels.clip(0, np.subtract(view.depth.shape[::-1], 1))
            surface_depths = view.depth[
                clamped_pixels[..., 1].astype(int), clamped_pixels[..., 0].astype(int)
            ]
            view_counts += (clamped_pixels == pixels).all(-1) & (
                np.abs(surface_depths - depths) < 0.03 * depths
            )
        return view_counts

    def render_pair(centre: np.ndarray) -> ImagePair:
        camera = Camera(training_cameras[0].intrinsics, look_at(centre, (0, -0.6, 0)))
        target, depth = room.render(camera)
        initial_camera = replace(
            result.cameras[0],
            cam_from_world=estimate_from_true.transform_pose(camera.cam_from_world),
        )
        points = camera.unproject(camera.intrinsics.compute_pixel_centres(), depth)
        scored_mask = count_observing_views(points) >= MIN_VIEW_COUNT
        # Unobserved pixels must not bias the pose estimate.
        frame = Frame(
            0, "", 0.0, np.where(scored_mask[..., None], target, result.render(initial_camera))
        )
        locator = FrameLocator(result.gaussians, [initial_camera], result.near_plane)
        return ImagePair(target, result.render(locator.locate_frame(frame)), scored_mask)

    centres = (true_centres[12:-12:7] + true_centres[13:-11:7]) / 2
    for name, (scale, height_offset) in DISPLACEMENTS.items():
        yield (
            f"room, {name}",
            [render_pair(centre * (scale, 1, scale) + (0, height_offset, 0)) for centre in centres],
        )


def report_scores(name: str, pairs: Iterable[ImagePair], image_directory: Path | None) -> None:
    pairs = list(pairs)
    scores = [
        compute_psnr_after_gains(rendering[scored_mask], target[scored_mask])
        for target, rendering, scored_mask in pairs
    ]
    print(f"{name}: {np.mean(scores):.2f} dB, worst {min(scores):.2f}", flush=True)
    if image_directory:
        image_directory.mkdir(parents=True, exist_ok=True)
        write_side_by_side_image(image_directory / f"{name}.jpg", *pairs[np.argmin(scores)][:2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("directories", nargs="*", type=Path, metavar="FRAMES")
    parser.add_argument(
        "--pictures", type=Path, help="A directory for the worst view of each case."
    )
    settings.add_settings(parser, ("preset", "time_limit", "prior", "without"))
    arguments = parser.parse_args()
    options = settings.get_settings(arguments)
    for name, pairs in render_displaced_views(options):
        report_scores(name, pairs, arguments.pictures)
    for directory in arguments.directories:
        name = get_input_name(directory)
        report_scores(
            f"{name}, withheld range", render_withheld_range(directory, options), arguments.pictures
        )


if __name__ == "__main__":
    main()
