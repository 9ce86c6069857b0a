"""Published scenes and results.

VideoLifter's are from Tables 1 to 3, 5 and 6 of its supplement (Cong et al.). Those of 3DGS are for
30,000 steps, from Table 1 and the appendix of Kerbl et al. (2023).
"""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple


class PublishedScores(NamedTuple):
    psnr: float
    ssim: float
    lpips: float
    ate: float | None = None


class ImageSet(NamedTuple):
    """The images that a scene's published scores were measured on."""

    directory_name: str
    width: int


class PublishedDataset(NamedTuple):
    title: str
    frame_counts: dict[str, int]
    """The number of frames, by scene name."""
    scenes: dict[str, PublishedScores]
    means: dict[str, PublishedScores]
    """The mean over all scenes, by method. The first is the method of `scenes`."""
    protocol: str = "published"
    image_sets: Mapping[str, ImageSet] = MappingProxyType({})
    """By scene name, for the layout of 3DGS: images beside the COLMAP model `sparse/0`."""


def _create_3dgs_dataset(
    title: str,
    mean_scores: PublishedScores,
    rows: dict[str, tuple[int, str, int, float, float, float]],
) -> PublishedDataset:
    """Each of `rows` is a scene's frame count, image directory, width, PSNR, SSIM and LPIPS."""
    return PublishedDataset(
        title,
        {name: row[0] for name, row in rows.items()},
        {name: PublishedScores(*row[3:]) for name, row in rows.items()},
        {"3DGS": mean_scores},
        "3dgs",
        {name: ImageSet(*row[1:3]) for name, row in rows.items()},
    )


_CO3D_SCENES = {
    "34_1403_4393": PublishedScores(30.02, 0.90, 0.17, 0.014),
    "46_2587_7531": PublishedScores(27.91, 0.86, 0.18, 0.007),
    "106_12648_23157": PublishedScores(25.04, 0.82, 0.20, 0.010),
    "110_13051_23361": PublishedScores(29.55, 0.90, 0.16, 0.042),
    "189_20393_38136": PublishedScores(32.54, 0.93, 0.21, 0.007),
    "245_26182_52130": PublishedScores(29.77, 0.89, 0.21, 0.007),
    "247_26441_50907": PublishedScores(25.67, 0.78, 0.32, 0.006),
    "407_54965_106262": PublishedScores(29.13, 0.87, 0.31, 0.009),
    "415_57112_110099": PublishedScores(27.47, 0.80, 0.23, 0.016),
    "429_60388_117059": PublishedScores(26.62, 0.76, 0.25, 0.006),
}

PUBLISHED_DATASETS = {
    "mipnerf360": _create_3dgs_dataset(
        "Mip-NeRF 360",
        PublishedScores(27.21, 0.815, 0.214),
        {
            "bicycle": (194, "images_4", 1237, 25.246, 0.771, 0.205),
            "flowers": (173, "images_4", 1256, 21.520, 0.605, 0.336),
            "garden": (185, "images_4", 1297, 27.410, 0.868, 0.103),
            "stump": (125, "images_4", 1245, 26.550, 0.775, 0.210),
            "treehill": (141, "images_4", 1267, 22.490, 0.638, 0.317),
            "room": (311, "images_2", 1557, 30.632, 0.914, 0.220),
            "counter": (240, "images_2", 1558, 28.700, 0.905, 0.204),
            "kitchen": (279, "images_2", 1558, 30.317, 0.922, 0.129),
            "bonsai": (292, "images_2", 1559, 31.980, 0.938, 0.205),
        },
    ),
    "tanks-3dgs": _create_3dgs_dataset(
        "Tanks and Temples, scenes of 3DGS",
        PublishedScores(23.14, 0.841, 0.183),
        {
            "truck": (251, "images", 979, 25.187, 0.879, 0.148),
            "train": (301, "images", 980, 21.097, 0.802, 0.218),
        },
    ),
    "deep-blending": _create_3dgs_dataset(
        "Deep Blending",
        PublishedScores(29.41, 0.903, 0.243),
        {
            "drjohnson": (263, "images", 1332, 28.766, 0.899, 0.244),
            "playroom": (225, "images", 1264, 30.044, 0.906, 0.241),
        },
    ),
    "co3d": PublishedDataset(
        "CO3D-v2",
        dict.fromkeys(_CO3D_SCENES, 202),
        _CO3D_SCENES,
        {
            "paper": PublishedScores(28.37, 0.85, 0.22, 0.012),
            "CF-3DGS": PublishedScores(22.98, 0.68, 0.35, 0.014),
        },
    ),
    "tanks": PublishedDataset(
        "Tanks and Temples",
        # The frame counts are those of NoPe-NeRF's clips.
        {
            "Family": 200, "Horse": 120, "Barn": 150, "Francis": 150,
            "Ignatius": 120, "Church": 400, "Museum": 100, "Ballroom": 150,
        },
        {
            "Family": PublishedScores(33.21, 0.96, 0.04, 0.001),
            "Horse": PublishedScores(33.25, 0.96, 0.04, 0.006),
            "Barn": PublishedScores(30.53, 0.91, 0.10, 0.002),
            "Francis": PublishedScores(32.32, 0.91, 0.11, 0.004),
            "Ignatius": PublishedScores(30.64, 0.93, 0.07, 0.006),
            "Church": PublishedScores(29.57, 0.93, 0.11, 0.002),
            "Museum": PublishedScores(30.47, 0.92, 0.08, 0.005),
            "Ballroom": PublishedScores(32.75, 0.96, 0.04, 0.005),
        },
        {
            "paper": PublishedScores(31.59, 0.93, 0.07, 0.004),
            "CF-3DGS": PublishedScores(31.14, 0.92, 0.09, 0.004),
        },
    ),
    "tanks-long": PublishedDataset(
        "Tanks and Temples, long videos",
        {
            "Church": 950, "Museum": 900, "Barn": 1100, "Family": 1000,
            "Horse": 1000, "Ballroom": 1050, "Francis": 900, "Ignatius": 900,
        },
        {},
        {
            "paper": PublishedScores(29.75, 0.8824, 0.1281, 0.007),
            "CF-3DGS": PublishedScores(15.21, 0.4792, 0.4628, 0.014),
        },
    ),
}  # fmt: skip
