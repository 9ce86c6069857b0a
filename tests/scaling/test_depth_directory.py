from dataclasses import replace

import cv2
import numpy as np
import pytest
from PIL import Image

from tests.assertions import raises_code
from videolifter import TrackResult
from videolifter.capture import open_frame_source
from videolifter.pipeline.extension import append_input
from videolifter.pipeline.scaling.depth_directory import MetricDepthDirectory
from videolifter.scene.reconstruction import Observations, SparseReconstruction


@pytest.fixture
def result(small_cameras):
    observations, points = [Observations(np.zeros(0, int), np.zeros((0, 2)))] * 6, np.zeros((0, 3))
    return TrackResult(
        SparseReconstruction(small_cameras, observations, np.ones(6), points, points, []), {}
    )


def write_depth_maps(directory, names):
    """Write maps that hold their index in `names` plus one, in TUM RGB-D's unit."""
    directory.mkdir(exist_ok=True)
    for index, name in enumerate(names):
        cv2.imwrite(str(directory / name), np.full((64, 96), 5000 * (index + 1), np.uint16))


def read_metres(directory, result):
    depth_maps = MetricDepthDirectory(directory, 0.0002).read_maps(result)
    return {
        result.cameras[camera_index].index: round(float(depth[0, 0]))
        for camera_index, depth in depth_maps
    }


def select_frames(result, frame_slice, names=None, **fields):
    cameras = result.cameras[frame_slice]
    if names:
        cameras = [replace(camera, name=names[camera.index]) for camera in cameras]
    reconstruction = replace(
        result.path,
        cameras=cameras,
        observations=result.path.observations[frame_slice],
        sharpness=result.path.sharpness[frame_slice],
    )
    return TrackResult(
        reconstruction, {"config": {"start": frame_slice.start, "end": frame_slice.stop}}, **fields
    )


def test_integer_maps_require_unit(tmp_path, small_frames):
    write_depth_maps(tmp_path, [f"frame_{index:06d}.png" for index in range(6)])
    with raises_code(
        "scale_undetermined", match=r"about 5000.*--metric-depth-unit.*0\.0002 for TUM"
    ):
        MetricDepthDirectory(tmp_path, None).check_frames(open_frame_source(small_frames))


@pytest.mark.parametrize("frame_slice", [slice(None), slice(2, None), slice(1, 4)])
def test_one_based_maps_are_paired(tmp_path, result, frame_slice):
    write_depth_maps(tmp_path, [f"frame_{number:06d}.png" for number in range(1, 7)])
    expected = {index: index + 1 for index in range(6)[frame_slice]}
    assert read_metres(tmp_path, select_frames(result, frame_slice)) == expected


def test_trimmed_result_pairs_seven_scenes_maps(tmp_path, result, small_frames):
    names = [f"frame-{index:06d}.color.png" for index in range(6)]
    for name, pixels in zip(names, small_frames, strict=True):
        Image.fromarray(pixels).save(tmp_path / name)
    write_depth_maps(tmp_path, [name.replace("color", "depth") for name in names])
    trimmed_result = select_frames(result, slice(2, 4), names, source=tmp_path)
    assert read_metres(tmp_path, trimmed_result) == {2: 3, 3: 4}


def test_later_input_is_not_paired_by_order(tmp_path, result):
    first_result, second_result = (
        select_frames(result, slice(None), [f"IMG_{number:04d}.jpg" for number in numbers])
        for numbers in (range(1, 7), range(11, 17))
    )
    write_depth_maps(
        tmp_path, [camera.name.replace("jpg", "png") for camera in first_result.cameras]
    )
    assert list(read_metres(tmp_path, append_input(first_result, second_result))) == list(range(6))
    write_depth_maps(
        tmp_path, [camera.name.replace("jpg", "png") for camera in second_result.cameras]
    )
    assert (
        list(read_metres(tmp_path, append_input(first_result, second_result)).values())
        == [1, 2, 3, 4, 5, 6] * 2
    )
