"""The quality gate: reduced real sequences, scored on withheld frames and reference poses."""

import pytest
from PIL import Image

import videolifter

PSNR_TOLERANCE_DB = 0.3


# Raise `expected_psnr` when a change improves it.
@pytest.mark.parametrize(
    ("name", "frame_count", "downscale_factor", "expected_psnr", "max_ate_percent"),
    [("fox", 50, 3, 32.3, 0.3), ("road", 51, 2, 28.45, 0.75), ("kitchen", 120, 2, 32.55, 5)],
)
def test_withheld_frames_and_poses_do_not_regress(
    shared_data, tmp_path, name, frame_count, downscale_factor, expected_psnr, max_ate_percent
):
    frame_directory = tmp_path / "frames"
    frame_directory.mkdir()
    for path in sorted((shared_data / name / "images").iterdir())[:frame_count]:
        with Image.open(path) as image:
            image.reduce(downscale_factor).save(
                frame_directory / f"{path.stem}.png", compress_level=1
            )
    reference_rows = (shared_data / name / "reference.tum").read_text().splitlines(keepends=True)
    (tmp_path / "reference.tum").write_text("".join(reference_rows[:frame_count]))

    scores = videolifter.evaluate(
        frame_directory,
        tmp_path / "evaluation",
        reference=tmp_path / "reference.tum",
        lpips=False,
        preset="fast",
        device="cpu",
    )

    assert scores["posed"] == 1
    assert scores["psnr_after_gains"] > expected_psnr - PSNR_TOLERANCE_DB
    assert scores["ate_percent"] < max_ate_percent
