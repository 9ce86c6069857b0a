from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from tests.assertions import raises_code
from videolifter.capture.core.frame_listing import FrameLabel, FrameListing
from videolifter.evaluation.references import read_reference
from videolifter.geometry import Intrinsics
from videolifter.synthetic import arc

CAMERAS = arc(Intrinsics.centred(64, 48, 60), 40)
START_TIMESTAMP = 1305031102.175304


def list_image_frames(get_name=lambda i: f"{i:05d}.jpg", get_timestamp=float):
    labels = [FrameLabel(i, get_name(i), get_timestamp(i)) for i in range(len(CAMERAS))]
    return FrameListing(labels, range(len(labels)))


def list_video_frames():
    return list_image_frames(lambda i: f"frame_{i:06d}.jpg", lambda i: i / 30)


def format_tum(get_timestamp=float, selection=slice(None)):
    return "".join(
        " ".join(
            map(
                str,
                [
                    get_timestamp(camera.index),
                    *camera.centre,
                    *Rotation.from_matrix(camera.cam_from_world.rotation.T).as_quat(),
                ],
            )
        )
        + "\n"
        for camera in CAMERAS[selection]
    )


@pytest.fixture
def read_poses(tmp_path):
    def read_poses(contents, listing, name="reference.txt"):
        path = tmp_path / name
        path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        return read_reference(path, listing, (64, 48), print)

    return read_poses


def assert_poses_match(poses, selection=slice(None)):
    assert sorted(poses) == [camera.index for camera in CAMERAS[selection]]
    for index, pose in poses.items():
        assert np.allclose(pose.as_matrix(), CAMERAS[index].cam_from_world.as_matrix())


@pytest.mark.parametrize("selection", [slice(None), slice(3, 33, 2)])
@pytest.mark.parametrize(
    ("listing", "get_timestamp"),
    [
        (list_image_frames(), float),
        (list_video_frames(), float),
        (list_video_frames(), lambda i: i / 30 + 0.004),
        (list_image_frames(lambda i: f"{i + 601:04d}.png"), lambda i: i + 601),
        (
            list_image_frames(lambda i: f"{START_TIMESTAMP + i / 30:.6f}.png"),
            lambda i: START_TIMESTAMP + i / 30 - 0.003,
        ),
    ],
)
def test_pairs_tum_timestamps(read_poses, listing, get_timestamp, selection):
    assert_poses_match(read_poses(format_tum(get_timestamp, selection), listing), selection)


@pytest.mark.parametrize("listing", [list_image_frames(), list_video_frames()])
def test_pairs_equal_counts_by_order(read_poses, listing):
    assert_poses_match(read_poses(format_tum(lambda i: START_TIMESTAMP + i / 30), listing))


def test_pairs_one_based_numbers(read_poses):
    assert_poses_match(
        read_poses(format_tum(lambda i: i + 1), list_image_frames(lambda i: f"{i + 1:04d}.png"))
    )


def test_rejects_seconds_as_indices(read_poses):
    with raises_code("pairing_failed", match="Cannot pair"):
        read_poses(format_tum(lambda i: i / 4, slice(1, None)), list_image_frames())


@pytest.mark.parametrize("frame_rate", [15, 24, 25, 29.97, 60])
def test_pairs_complete_timestamps_at_other_rate(read_poses, frame_rate):
    assert_poses_match(read_poses(format_tum(lambda i: i / frame_rate), list_video_frames()))


@pytest.mark.parametrize("frame_rate", [15, 25, 60])
def test_rejects_incomplete_timestamps_at_other_rate(read_poses, frame_rate):
    with raises_code("pairing_failed", match=f"at {frame_rate} Hz.* at 30 Hz.*another frame rate"):
        read_poses(format_tum(lambda i: i / frame_rate, slice(None, -3)), list_video_frames())


def test_samples_between_frames_are_interpolated(read_poses):
    times = np.arange(34) / 25
    rows = "".join(
        f"{timestamp} {3 * timestamp} 0 0 0 0 {np.sin(timestamp / 2)} {np.cos(timestamp / 2)}\n"
        for timestamp in times
    )
    poses = read_poses(rows, list_video_frames())
    assert len(poses) > 30
    for index, pose in poses.items():
        assert np.allclose(pose.compute_inverse().translation, [index / 10, 0, 0])
        assert Rotation.from_matrix(pose.rotation).magnitude() == pytest.approx(index / 30)


@pytest.mark.parametrize("listing", [list_image_frames(), list_video_frames()])
def test_pairs_strided_timestamps(read_poses, listing):
    strided_selection = slice(None, None, 4)
    assert_poses_match(read_poses(format_tum(float, strided_selection), listing), strided_selection)
    with raises_code("pairing_failed", match="every Nth frame"):
        read_poses(format_tum(lambda i: i // 4, strided_selection), listing)
    with raises_code("pairing_failed", match="count from 1"):
        read_poses(format_tum(lambda i: i + 1, strided_selection), listing)


def test_pairs_subsampled_directory_by_file_number(read_poses):
    labels = [FrameLabel(index, f"{4 * index:05d}.jpg", float(index)) for index in range(8)]
    poses = read_poses(format_tum(), FrameListing(labels, range(8)))
    assert_poses_match({4 * index: pose for index, pose in poses.items()}, slice(0, 32, 4))


def test_rejects_strided_poses_with_consecutive_timestamps(read_poses):
    with raises_code("pairing_failed", match="every Nth frame"):
        read_poses(format_tum(lambda i: i / 4 / 30, slice(None, None, 4)), list_video_frames())
    first_frames = replace(list_video_frames(), selected_indices=range(10))
    assert_poses_match(read_poses(format_tum(lambda i: i / 30, slice(10)), first_frames), slice(10))


@pytest.mark.parametrize(
    "encode_text",
    [
        lambda text: ("# ground truth\n\n" + text).replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: "timestamp,tx,ty,tz,qx,qy,qz,qw\n" + text.replace(" ", ","),
        lambda text: "\n".join(reversed(text.replace(" ", "\t").splitlines())),
    ],
)
def test_reads_encodings_and_delimiters(read_poses, encode_text):
    assert_poses_match(read_poses(encode_text(format_tum()), list_image_frames()))


def test_reads_kitti(read_poses):
    rows = [camera.cam_from_world.compute_inverse().as_matrix()[:3].ravel() for camera in CAMERAS]
    assert_poses_match(
        read_poses("\n".join(" ".join(map(str, row)) for row in rows), list_image_frames())
    )


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("", "no poses"),
        ("0 1 2 3 0 0 0 1\n1 2\n", "line 2, has 2 columns"),
        (" ".join(["1"] * 17), "8 or 12 numbers"),
        ("0 nan 2 3 0 0 0 1", "finite numbers"),
        ("0 1 2 3 0 0 0 0", "rotation"),
        (b"\x89PNG\x00\xff\n\x01", "no poses"),
    ],
)
def test_invalid_file_error_names_path(read_poses, contents, message):
    with raises_code("invalid_poses", match=f"reference.txt.*{message}"):
        read_poses(contents, list_image_frames())
