import cv2
import numpy as np
import pytest

from videolifter.capture import open_frame_source
from videolifter.config import Config
from videolifter.geometry import Intrinsics
from videolifter.progress import Progress
from videolifter.synthetic import Room, arc
from videolifter.tracking import track_footage


@pytest.fixture(scope="session")
def intrinsics():
    return Intrinsics.centred(320, 240, focal=280)


@pytest.fixture(scope="session")
def render_frames():
    def render_frames(cameras, seed=0):
        room = Room(seed)
        return [room.render(camera).colour for camera in cameras]

    return render_frames


@pytest.fixture(scope="session")
def track_frames():
    def track_frames(frames, progress=None, **settings):
        return track_footage(open_frame_source(frames), Config(**settings), progress or Progress())

    return track_frames


@pytest.fixture(scope="session")
def arc_cameras(intrinsics):
    return arc(intrinsics, 30, degrees=60)


@pytest.fixture(scope="session")
def arc_frames(arc_cameras, render_frames):
    return render_frames(arc_cameras)


@pytest.fixture(scope="session")
def arc_reconstruction(arc_frames, track_frames):
    return track_frames(arc_frames)


@pytest.fixture(scope="session")
def draw_quad():
    """Return a function that draws a textured planar quadrilateral, without a depth test."""

    def draw_quad(frame, camera, texture, corners):
        pixels, depths = camera.project(np.array(corners, float))
        if depths.min() < 0.2:
            return frame
        height, width = texture.shape[:2]
        texture_corners = np.float32([[0, 0], [width, 0], [width, height], [0, height]]) - 0.5
        # Supersampling by 3 prevents aliasing.
        homography = cv2.getPerspectiveTransform(texture_corners, np.float32(3 * pixels - 0.5))
        frame_size = frame.shape[1::-1]
        upsampled_frame = cv2.resize(frame, None, fx=3, fy=3, interpolation=cv2.INTER_NEAREST)
        cv2.warpPerspective(
            texture,
            homography,
            upsampled_frame.shape[1::-1],
            upsampled_frame,
            borderMode=cv2.BORDER_TRANSPARENT,
        )
        return cv2.resize(upsampled_frame, frame_size, interpolation=cv2.INTER_AREA)

    return draw_quad
