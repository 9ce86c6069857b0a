"""Side-by-side images of frames and renderings, and the trajectory plot."""

from __future__ import annotations

import io
from pathlib import Path

import numpy as np

from videolifter.evaluation.metrics.trajectory import AlignedTrajectories
from videolifter.support.atomic_files import write_image


def write_side_by_side_image(path: Path, target: np.ndarray, image: np.ndarray) -> None:
    write_image(path, np.hstack([target, image]), quality=92, subsampling=0)


def plot_trajectory(
    path: Path,
    title: str,
    centres: np.ndarray,
    withheld_centres: np.ndarray,
    trajectories: AlignedTrajectories | None,
) -> None:
    """Plot the trajectory along its principal axes, with the reference if there is one."""
    from matplotlib.figure import Figure

    if trajectories is None:
        curves = [(centres, "estimate", "C0.-"), (withheld_centres, "withheld frames", "C1o")]
    else:
        curves = [
            (trajectories.reference[:, :3, 3], "reference", "k--"),
            (trajectories.estimate[:, :3, 3], "estimate, aligned", "C0.-"),
        ]
    centroid = curves[0][0].mean(0)
    principal_axes = np.linalg.svd(curves[0][0] - centroid, full_matrices=False).Vh
    figure = Figure((10, 5), layout="constrained")
    for axes, axis_index, axis_ordinal in zip(
        figure.subplots(1, 2), (1, 2), ("second", "third"), strict=True
    ):
        for points, label, style in curves:
            x, y = principal_axes[[0, axis_index]] @ (points - centroid).T
            axes.plot(x, y, style, label=label, linewidth=1, markersize=3)
        axes.set(xlabel="first principal axis", ylabel=f"{axis_ordinal} principal axis")
        axes.set_aspect("equal", "datalim")
    figure.axes[0].legend()
    figure.suptitle(title, parse_math=False)
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=110)
    path.write_bytes(buffer.getbuffer())
