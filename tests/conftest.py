from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

from videolifter.geometry import Intrinsics
from videolifter.synthetic import Room, arc

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared_data():
    """Return the directory of the real sequences, which are licensed separately."""
    directory = Path(__file__).parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("needs the real sequences in ../shared/data")
    return directory


@pytest.fixture(scope="session")
def small_cameras():
    return arc(Intrinsics.centred(96, 64, focal=90), count=6, degrees=20)


@pytest.fixture(scope="session")
def small_frames(small_cameras):
    frames = np.stack([Room().render(camera).colour for camera in small_cameras])
    frames.flags.writeable = False
    return frames
