"""The result of pairing, and the fallback that pairs entries in order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from videolifter.capture.core.frame_listing import FrameListing

PairingMethod = Literal["name", "time", "order"]


class Pairing(NamedTuple):
    rows: dict[int, int]
    """The entry's row for each paired frame, by position in the listing."""
    method: PairingMethod
    frame_times: np.ndarray | None = None
    """The frames' times in the entries' time base, if they were paired by time."""


def pair_in_order(listing: FrameListing, rows: Sequence[int]) -> Pairing:
    is_one_per_frame = listing.is_complete and len(rows) == len(listing.frames)
    return Pairing(dict(enumerate(rows)) if is_one_per_frame else {}, "order")
