from dataclasses import replace

import av
import numpy as np
import pytest
from PIL import Image

from videolifter import Camera, Intrinsics, Rigid, VideoLifterWarning, export, film
from videolifter.cli import main
from videolifter.formats.cameras.realestate import read_realestate
from videolifter.formats.splats.ply import read_ply
from videolifter.pipeline.scaling.metres import scale_result
from videolifter.rendering.trajectories import create_capture_trajectory, create_orbit_trajectory
from videolifter.scene.orientation import find_subject
from videolifter.synthetic import Room, orbit


def decode_video(path):
    with av.open(f"file:{path}") as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode()]
        return frames, container.streams.video[0].average_rate


def compute_centres(poses):
    return np.array([pose.compute_inverse().translation for pose in poses])


def remove_distortion(camera):
    return replace(camera, intrinsics=replace(camera.intrinsics, k1=0.0))


def test_default_trajectory_spans_first_to_last_camera(
    result_directory, scene, tmp_path, compute_psnr
):
    assert main(["render", str(result_directory), "-o", str(tmp_path / "a.mp4"), "--fps", "6"]) == 0
    frames, frame_rate = decode_video(tmp_path / "a.mp4")
    assert (len(frames), frame_rate) == (24, 6)
    for index in (0, -1):
        assert (
            compute_psnr(frames[index], scene.render(remove_distortion(scene.cameras[index]))) > 26
        )


@pytest.mark.parametrize("name", ["trajectory.tum", "sparse/0"])
def test_camera_file_renders_one_frame_per_camera(
    result_directory, scene, tmp_path, compute_psnr, name
):
    assert film(scene, tmp_path / "frames", path=result_directory / name) == 11
    image = np.array(Image.open(tmp_path / "frames/frame_000007.png"))
    assert compute_psnr(image, scene.render(remove_distortion(scene.cameras[7]))) > 55
    assert (
        film(scene, tmp_path / "a.mkv", path=result_directory / name, seconds=1, size=(65, 33))
        == 30
    )
    assert decode_video(tmp_path / "a.mkv")[0][0].shape == (34, 66, 3)


def test_depth_output_has_scene_units_or_colour_map(result_directory, scene, tmp_path):
    expected_depth = Room().render(remove_distortion(scene.cameras[0])).depth
    film(scene, tmp_path / "maps", path=result_directory / "trajectory.tum", depth=True)
    depth = np.array(Image.open(tmp_path / "maps/frame_000000.tiff"))
    assert np.median(np.abs(depth / expected_depth - 1)) < 0.03
    film(scene, tmp_path / "a.mp4", seconds=0.2, depth=True)
    red, _, blue = decode_video(tmp_path / "a.mp4")[0][0][depth > 0].astype(float).T
    assert np.corrcoef(red - blue, expected_depth[depth > 0])[0, 1] < -0.7


def test_capture_trajectory_removes_jitter_and_pauses(scene):
    rng, ground_truth_cameras = np.random.default_rng(0), orbit(Intrinsics.centred(64, 48, 60), 150)
    paused_cameras = [
        *ground_truth_cameras[:50],
        *[ground_truth_cameras[50]] * 60,
        *ground_truth_cameras[50:],
    ]
    jittered_cameras = [
        Camera(camera.intrinsics, Rigid(translation=rng.normal(0, 0.01, 3)) @ camera.cam_from_world)
        for camera in paused_cameras
    ]
    reconstruction = replace(
        scene.path,
        cameras=jittered_cameras,
        observations=scene.path.observations[:1] * len(jittered_cameras),
    )
    centres = compute_centres(create_capture_trajectory(reconstruction, 30))
    step_lengths = np.linalg.norm(np.diff(centres, axis=0), axis=1)
    assert step_lengths.min() > 0.6 * step_lengths.max()
    assert np.linalg.norm(np.diff(centres, 2, axis=0), axis=1).max() < 0.1 * step_lengths.mean()
    path_distances = np.linalg.norm(
        centres[:, None] - [camera.centre for camera in ground_truth_cameras], axis=2
    ).min(1)
    assert path_distances.max() < 0.12


@pytest.mark.parametrize("is_full_orbit", [False, True])
def test_orbit_stays_within_input_azimuths(scene, is_full_orbit):
    reconstruction = scene.path
    if is_full_orbit:
        reconstruction = replace(
            reconstruction, cameras=orbit(reconstruction.cameras[0].intrinsics, 11)
        )
    poses, subject = create_orbit_trajectory(reconstruction, 10), find_subject(reconstruction)[0]
    offsets = compute_centres(poses) - subject
    azimuth_range = np.ptp(np.degrees(np.arctan2(offsets[:, 0], -offsets[:, 2])))
    assert azimuth_range > 350 if is_full_orbit else 25 < azimuth_range < 45
    for pose in poses:
        assert np.abs(pose.transform_points(subject)[:2]).max() < 1e-6
        assert pose.rotation[1, 1] > 0.8


def test_exported_realestate_file_reproduces_views(scene, tmp_path, compute_psnr):
    events = []
    export(scene, tmp_path / "a.txt", events.append)
    assert events[0].code == "frames_not_posed"
    assert film(scene, tmp_path / "frames", path=tmp_path / "a.txt") == 11
    image = np.array(Image.open(tmp_path / "frames/frame_000007.png"))
    assert compute_psnr(image, scene.render(remove_distortion(scene.cameras[7]))) > 55


def test_external_camera_file_is_aligned_and_saved(result_directory, scene, tmp_path, compute_psnr):
    rows = [f"0 0.5 0.8 0.5 0.5 0 0 0 0 -1 50 0 1 0 0 1 0 0 {-offset}" for offset in (7, 8, 9)]
    (tmp_path / "a.txt").write_text("\n".join(["https://example.com/watch?v=a", *rows]))
    events, saved_path = [], tmp_path / "frames/cameras.txt"
    film(scene, tmp_path / "a.mp4", events.append, path=tmp_path / "a.txt", size=(16, 16))
    assert events[0].code == "camera_path_distant" and "--path-start 0" in events[0].text
    with pytest.warns(VideoLifterWarning) as warnings:
        film(scene, tmp_path / "b.mp4", path=tmp_path / "a.txt", size=(16, 16))
    assert [warning.message.code for warning in warnings] == ["camera_path_distant"]
    options = ["--path", tmp_path / "a.txt", "--path-start", 6, "--path-scale", 0.1]
    options += [
        "--size",
        "60x50",
        "--fps",
        10,
        "--save-cameras",
        saved_path,
        "-o",
        saved_path.parent,
    ]
    assert main(["render", str(result_directory), *map(str, options)]) == 0
    last_camera, start_pose = read_realestate(saved_path)[2], scene.cameras[5].cam_from_world
    assert (
        last_camera.timestamp,
        last_camera.intrinsics.fx,
        last_camera.intrinsics.fy,
    ) == pytest.approx((0.2, 40, 40))
    np.testing.assert_allclose(
        start_pose.transform_points(last_camera.centre), (0, 0, 0.2), atol=1e-6
    )
    np.testing.assert_allclose(last_camera.cam_from_world.rotation, start_pose.rotation, atol=1e-6)
    assert (
        compute_psnr(
            np.array(Image.open(saved_path.with_name("frame_000002.png"))),
            scene.render(last_camera),
        )
        > 55
    )


@pytest.mark.parametrize("scale_factor", [0.001, 1000])
def test_rendering_and_pruning_are_scale_invariant(scene, tmp_path, compute_psnr, scale_factor):
    scaled_scene = scale_result(scene, scale_factor)
    assert (
        compute_psnr(scaled_scene.render(scaled_scene.cameras[3]), scene.render(scene.cameras[3]))
        > 50
    )
    for trajectory_name in "capture", "orbit":
        for name, result in ("a.mp4", scene), ("b.mp4", scaled_scene):
            film(result, tmp_path / name, path=trajectory_name, seconds=0.2, overwrite=True)
        assert (
            compute_psnr(
                *(np.array(decode_video(tmp_path / name)[0]) for name in ("a.mp4", "b.mp4"))
            )
            > 33
        )
    for name, result in ("a.ply", scene), ("b.ply", scaled_scene):
        export(result, tmp_path / name, max_gaussians=2000)
    pruned_logits = [
        read_ply(tmp_path / name).opacity_logits.numpy() for name in ("a.ply", "b.ply")
    ]
    assert np.isin(*pruned_logits).mean() > 0.99
