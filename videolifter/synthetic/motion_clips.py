"""Clips of the synthetic room with known camera and object motion. It requires OpenCV."""

from __future__ import annotations

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from videolifter.geometry import Camera, Intrinsics, Rigid
from videolifter.synthetic.paths import create_cameras, look_at
from videolifter.synthetic.room import Room

CAMERA_MOTIONS = ("fixed", "pan", "zoom", "orbit", "slide", "forward")
BALL_RADII = {"none": 0.0, "small": 0.3, "large": 0.75}
_BALL_DISTANCE = 2.0


def generate_cameras(
    camera_motion: str, seed: int, frame_count: int = 25, width: int = 320
) -> list[Camera]:
    rng = np.random.default_rng(seed)
    angle, focal = rng.uniform(-0.6, 0.6), rng.uniform(0.7, 1.1) * width
    extent, tilt = rng.choice([-1, 1]) * rng.uniform(0.5, 1), rng.uniform(-0.3, 0.3)

    def build_orbit_pose(angle: float) -> Rigid:
        return look_at((3.6 * np.sin(angle), -1.6, -3.6 * np.cos(angle)), (0, -0.7, 0))

    def build_pose(time: float) -> Rigid:
        rotation_vector = np.array([tilt, 1, 0.1]) * 0.35 * time * (camera_motion == "pan")
        translation = np.array(
            [0.7 * time * (camera_motion == "slide"), 0, -abs(time) * (camera_motion == "forward")]
        )
        orbit_pose = build_orbit_pose(angle + 0.35 * time * (camera_motion == "orbit"))
        return Rigid(Rotation.from_rotvec(rotation_vector).as_matrix(), translation) @ orbit_pose

    def build_intrinsics(time: float) -> Intrinsics:
        return Intrinsics.centred(
            width, width * 5 // 8, focal * 1.3 ** (time * (camera_motion == "zoom"))
        )

    times = np.linspace(0, extent, frame_count)
    cameras = create_cameras(build_intrinsics(0), map(build_pose, times))
    return [
        Camera(
            build_intrinsics(time),
            camera.cam_from_world,
            camera.index,
            camera.name,
            camera.timestamp,
        )
        for camera, time in zip(cameras, times, strict=True)
    ]


def render_clip(cameras: list[Camera], ball_size: str, seed: int) -> list[np.ndarray]:
    """Render the room with a ball that crosses the view, sensor noise and an exposure ramp."""
    rng, room = np.random.default_rng(seed + 1000), Room(seed % 2)
    heading, curvature = rng.uniform(0, 2 * np.pi), rng.uniform(-0.3, 0.3)
    texture = cv2.resize(
        rng.uniform(20, 235, (24, 48, 3)), (384, 192), interpolation=cv2.INTER_CUBIC
    )
    world_from_middle = cameras[len(cameras) // 2].cam_from_world.compute_inverse()
    frames, view, previous_key = [], None, None
    for camera, time in zip(cameras, np.linspace(-1, 1, len(cameras)), strict=True):
        camera_key = camera.intrinsics, camera.cam_from_world.as_matrix().tobytes()
        view, previous_key = (
            view if view and camera_key == previous_key else room.render(camera),
            camera_key,
        )
        colour = view.colour.astype(np.float64)
        if radius := BALL_RADII[ball_size]:
            offset = (0.4 * time + 1j * curvature * time**2) * np.exp(1j * heading)
            centre = world_from_middle.transform_points(
                np.array([offset.real, offset.imag, _BALL_DISTANCE])
            )
            _draw_ball(colour, view.depth, camera, centre, radius, texture)
        colour = colour * (1 + 0.15 * time) + rng.normal(0, 3, colour.shape)
        frames.append(colour.clip(0, 255).astype(np.uint8))
    return frames


def _draw_ball(
    colour: np.ndarray,
    depth: np.ndarray,
    camera: Camera,
    centre: np.ndarray,
    radius: float,
    texture: np.ndarray,
) -> None:
    rays = camera.intrinsics.compute_rays(camera.intrinsics.compute_pixel_centres())
    camera_space_centre, squared_norms = (
        camera.cam_from_world.transform_points(centre),
        np.square(rays).sum(-1),
    )
    closest_depth = rays @ camera_space_centre / squared_norms
    half_chord_squared = (
        closest_depth**2 - (camera_space_centre @ camera_space_centre - radius**2) / squared_norms
    )
    distance = closest_depth - np.sqrt(half_chord_squared.clip(0))
    is_hit = (half_chord_squared > 0) & (distance < depth)
    x, y, z = (
        (rays * distance[..., None] - camera_space_centre) @ camera.cam_from_world.rotation / radius
    ).T
    column = (np.arctan2(x, -z).T / np.pi + 1) / 2 * texture.shape[1]
    row = (y.T + 1) / 2 * texture.shape[0]
    colour[is_hit] = cv2.remap(texture, column.astype("f4"), row.astype("f4"), cv2.INTER_LINEAR)[
        is_hit
    ]
