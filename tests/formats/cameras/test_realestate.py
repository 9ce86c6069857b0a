from dataclasses import astuple, replace

import numpy as np
import pytest

from tests.assertions import raises_code
from videolifter.formats.cameras.pose_table import read_pose_table
from videolifter.formats.cameras.realestate import is_realestate, read_realestate, write_realestate

TITLE = "https://www.youtube.com/watch?v=abc"
# At (-3, 2, 1), looking along the world's x axis.
ROW = "1500000 0.45 0.8 0.5 0.25 0 0 0 0 -1 1 0 1 0 -2 1 0 0 3"


@pytest.mark.parametrize(
    "text",
    [
        f"{TITLE}\n{ROW}\n",
        ROW,
        f"\n{ROW}\n\n",
        f"\ufeff2024 walk 3.mp4\r\ntime fx fy cx cy\r\n{ROW}  \r\n",
        f"{TITLE};;;\n{ROW.replace(' ', ';').replace('.', ',')}",
    ],
)
def test_row_follows_data_set_conventions(tmp_path, text):
    (tmp_path / "a.txt").write_text(text)
    (camera,) = read_realestate(tmp_path / "a.txt")
    assert astuple(camera.intrinsics) == pytest.approx((1280, 720, 576, 576, 640, 180, 0, 0))
    assert (camera.timestamp, *camera.centre) == pytest.approx((1.5, -3, 2, 1))
    assert camera.project(np.array([1.0, 3, 0]))[0] == pytest.approx((640 + 144, 180 + 144))
    assert read_realestate(tmp_path / "a.txt", (100, 100))[0].intrinsics.fy == 80
    (pose,), timestamps = read_pose_table(tmp_path / "a.txt")
    assert (*timestamps, *pose.translation) == (1.5, 1, -2, 3)


def test_round_trip_drops_only_distortion(tmp_path, result):
    write_realestate(tmp_path / "a.txt", result.cameras)
    title, *lines = (tmp_path / "a.txt").read_text().splitlines()
    assert title == "videolifter:size=96x64"
    assert [line.split(" ")[0] for line in lines[:3]] == ["0", "33333", "100000"]
    for actual, expected in zip(read_realestate(tmp_path / "a.txt"), result.cameras, strict=True):
        pinhole = replace(expected.intrinsics, k1=0, k2=0)
        assert astuple(actual.intrinsics) == pytest.approx(astuple(pinhole))
        assert np.allclose(actual.cam_from_world.as_matrix(), expected.cam_from_world.as_matrix())


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        (ROW[:-2], "19 finite"),
        (ROW.replace("0.25", "nan"), "19 finite"),
        (ROW.replace("0.25", "n/a"), "non-numeric"),
        (ROW.replace("0.45 0.8 0.5 0.25", "576 576 640 360"), "in pixels"),
        (ROW.replace("-1", "1"), "rotation"),
        (ROW.replace("-1", "-2"), "rotation"),
    ],
)
def test_invalid_line_is_reported(tmp_path, row, problem):
    (tmp_path / "a.txt").write_text(f"{row}\n{ROW}\n")
    assert is_realestate(tmp_path / "a.txt")
    with raises_code("invalid_poses", match=f"Frame 0 .*{problem}"):
        read_realestate(tmp_path / "a.txt")
