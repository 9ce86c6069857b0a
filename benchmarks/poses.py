"""Times `videolifter track` on a directory of sequences, and scores the estimated cameras.

    python -m benchmarks.poses DATA [--sequences fox road] [--variants plain reversed]

A sequence is a directory with `images/` and, if known, `reference.tum`, whose first column is the
frame's index. Without a reference, a variant is scored against the plain run, if there was one.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

import videolifter
from benchmarks.revisits import compute_revisit_errors
from videolifter.capture.images.reader import list_images
from videolifter.geometry import Similarity

CentresByIndex = dict[int, np.ndarray]


@dataclass(frozen=True)
class InputVariant:
    order: Callable[[range], list[int]] = list
    transform: Callable[[np.ndarray], np.ndarray] | None = None
    handedness: int = 1


def downscale_image_by_two(image: np.ndarray) -> np.ndarray:
    height, width = image.shape[:2]
    return cv2.resize(image, (width // 2, height // 2), interpolation=cv2.INTER_AREA)


VARIANTS = {
    "plain": InputVariant(),
    "reversed": InputVariant(lambda frames: list(frames[::-1])),
    "mirrored": InputVariant(transform=np.fliplr, handedness=-1),
    "half-size": InputVariant(transform=downscale_image_by_two),
    "every-second": InputVariant(lambda frames: list(frames[::2])),
    "eighth-withheld": InputVariant(lambda frames: [i for i in frames if i % 8 != 4]),
}


def write_frames(image_paths: list[Path], variant: InputVariant, directory: Path) -> list[Path]:
    directory.mkdir()
    for position, image_path in enumerate(image_paths):
        if variant.transform is None:
            (directory / f"{position:06d}{image_path.suffix}").symlink_to(image_path.absolute())
        else:
            cv2.imwrite(
                str(directory / f"{position:06d}.bmp"),
                variant.transform(cv2.imread(str(image_path))),
            )
    return list_images(directory)


def compute_ate_percent(estimate: CentresByIndex, reference: CentresByIndex) -> float:
    """Return the RMS position error after a similarity fit, in percent of the RMS radius."""
    pairs = np.array([(estimate[i], reference[i]) for i in estimate if i in reference])
    estimated_centres, reference_centres = pairs.swapaxes(0, 1)
    errors = (
        Similarity.fit_to_points(estimated_centres, reference_centres).transform_points(
            estimated_centres
        )
        - reference_centres
    )
    return float(
        100 * np.linalg.norm(errors) / np.linalg.norm(reference_centres - reference_centres.mean(0))
    )


def run_variant(
    sequence_directory: Path, variant_name: str, reference: CentresByIndex, measure_revisits: bool
) -> tuple[str, CentresByIndex]:
    """Return the cells of one table row, and the camera centres by original frame index."""
    variant, image_paths = VARIANTS[variant_name], list_images(sequence_directory / "images")
    frame_order = variant.order(range(len(image_paths)))
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory, output_directory = (
            Path(temporary_directory, "frames"),
            Path(temporary_directory, "cameras"),
        )
        image_paths = write_frames([image_paths[i] for i in frame_order], variant, directory)
        command = [
            sys.executable,
            "-m",
            "videolifter",
            "track",
            directory,
            "-o",
            output_directory,
            "-q",
        ]
        start_time = time.perf_counter()
        process = subprocess.run(command, capture_output=True, text=True)
        seconds = time.perf_counter() - start_time
        if process.returncode:
            return f"{seconds:.1f} | {process.stderr.strip()} | | |", {}
        reconstruction = videolifter.load(output_directory).path
        revisit_errors = (
            compute_revisit_errors(reconstruction, image_paths) if measure_revisits else []
        )
    centres = {
        frame_order[camera.index]: camera.centre * [variant.handedness, 1, 1]
        for camera in reconstruction.cameras
    }
    rotations = [camera.cam_from_world.rotation for camera in reconstruction.cameras]
    step_angles = Rotation.from_matrix(
        [rotation @ previous_rotation.T for previous_rotation, rotation in pairwise(rotations)]
    ).magnitude()
    cells = [
        f"{seconds:.1f}",
        f"{len(centres)}/{len(image_paths)}",
        f"{np.degrees(step_angles.max()):.1f}°",
        f"{compute_ate_percent(centres, reference):.2f}%" if reference else "",
        f"{np.median(revisit_errors):.1f} px, "
        f"worst {max(revisit_errors):.1f} of {len(revisit_errors)}"
        if revisit_errors
        else "",
    ]
    return " | ".join(cells), centres


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, help="A directory of sequences.")
    parser.add_argument("--sequences", nargs="+", metavar="NAME", help="(default: all)")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--revisits", action="store_true", help="Also measure loop closure errors.")
    arguments = parser.parse_args()
    available_names = sorted(images.parent.name for images in arguments.data.glob("*/images"))
    if not available_names or set(arguments.sequences or []) - set(available_names):
        parser.error(
            f"The sequences in {arguments.data} are: {', '.join(available_names) or 'none'}."
        )

    print("| sequence | variant | seconds | posed | largest turn | ATE | revisit error |")
    print("|---" * 7 + "|")
    for name in arguments.sequences or available_names:
        sequence_directory, reference = arguments.data / name, {}
        if (reference_path := sequence_directory / "reference.tum").exists():
            reference = {int(row[0]): row[1:4] for row in np.loadtxt(reference_path)}
        for variant in arguments.variants:
            cells, centres = run_variant(sequence_directory, variant, reference, arguments.revisits)
            print(f"| {name} | {variant} | {cells} |", flush=True)
            if variant == "plain":
                reference = reference or centres


if __name__ == "__main__":
    main()
