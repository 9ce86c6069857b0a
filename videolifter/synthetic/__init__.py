"""A ray-traced room with known cameras and true depth, for the demo and for tests.

    room = Room(seed=0)
    cameras = arc(Intrinsics.centred(320, 240, focal=280), count=40)
    colour, depth = room.render(cameras[0])

The module `gallery` provides sequences of any length. It needs OpenCV, and the room does not.

Lengths are metres. The floor is y = 0, and y points down.
"""

from videolifter.geometry import look_at
from videolifter.synthetic.paths import arc, create_cameras, orbit, position_error
from videolifter.synthetic.room import Room, RoomView

__all__ = [
    "Room",
    "RoomView",
    "arc",
    "create_cameras",
    "look_at",
    "orbit",
    "position_error",
]
