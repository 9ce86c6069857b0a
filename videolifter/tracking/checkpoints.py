"""Converts the state of the feature tracker and of the reconstructor to and from checkpoints."""

from __future__ import annotations

from dataclasses import dataclass, fields

import numpy as np

from videolifter.geometry import Intrinsics
from videolifter.support.array_packing import pack_records, unpack_records
from videolifter.support.checkpoints import Arrays, CheckpointError, CheckpointStore
from videolifter.tracking.frontend.corners import Corners
from videolifter.tracking.frontend.feature_database import FrameFeatures
from videolifter.tracking.frontend.feature_tracker import FeatureTracker, FeatureTrackerState
from videolifter.tracking.frontend.features import Features, Matches
from videolifter.tracking.frontend.patches import Patches
from videolifter.tracking.frontend.preprocessing import PreprocessedImage
from videolifter.tracking.sfm.reconstructor import ReconstructorState
from videolifter.tracking.sfm.sparse_map import SparseMapState

_MAP_ENTRY = "track-map"
_FEATURE_ENTRY_PREFIX = "track-survey-"


@dataclass(frozen=True, eq=False)
class _PairMatches:
    first_id: int
    second_id: int
    keypoint_pairs: np.ndarray


# The names under which the fields of each record type are stored, in field order.
_STORED_FIELD_NAMES: dict[type, tuple[str, ...]] = {
    Features: ("pixels", "weights", "spots", "descriptors"),
    Patches: ("values", "solvers", "slack"),
    PreprocessedImage: ("smooth", "even", "sharpness", "clearance"),
    _PairMatches: ("first", "second", "spots"),
}
_STORED_MAP_COLUMNS = {
    "submap_ids": "piece",
    "rotations": "rotations",
    "centres": "centres",
    "depths": "depths",
    "pnp_inlier_counts": "footing",
    "unmerged_submap_ids": "stranded",
}


class FeatureCheckpoints:
    """An append-only sequence of entries, each with the frames tracked since the previous one."""

    def __init__(self, checkpoints: CheckpointStore, tracker: FeatureTracker) -> None:
        self._checkpoints, self._tracker = checkpoints, tracker
        self._entry_count = self._start_id = 0

    def restore_tracker(self) -> bool:
        """Apply all entries to the tracker, and return whether they cover the whole input."""
        is_complete = False
        while (arrays := self._checkpoints.read_arrays(self._next_entry_name)) is not None:
            self._tracker.set_state(_deserialise_tracker_state(arrays))
            is_complete = bool(arrays["complete"])
            self._advance_entry()
        if not is_complete and len(self._checkpoints.list_names("track-")) > self._entry_count:
            raise CheckpointError(
                f"The checkpoints in {self._checkpoints.directory} are corrupt: the entry "
                f"{self._next_entry_name} is missing. Delete that directory and run again.",
                "checkpoint_damaged",
            )
        return is_complete

    def append_entry(self, is_complete: bool) -> None:
        """Write the frames tracked since the previous entry. `is_complete` marks the last entry."""
        if self._checkpoints.directory is not None and self._tracker.frames:
            arrays = _serialise_tracker_state(self._tracker.get_state(self._start_id))
            arrays["complete"] = np.array(is_complete)
            self._checkpoints.write_arrays(self._next_entry_name, arrays)
            self._advance_entry()

    @property
    def _next_entry_name(self) -> str:
        return f"{_FEATURE_ENTRY_PREFIX}{self._entry_count:05d}"

    def _advance_entry(self) -> None:
        self._entry_count += 1
        # The latest frame can still become a keyframe, so the next entry includes it again.
        self._start_id = len(self._tracker.frames) - 1


def read_reconstructor_state(checkpoints: CheckpointStore) -> ReconstructorState | None:
    if (arrays := checkpoints.read_arrays(_MAP_ENTRY)) is None:
        return None
    (intrinsics,) = unpack_records("lens", Intrinsics, arrays)
    columns = {name: arrays[key] for name, key in _STORED_MAP_COLUMNS.items()}
    map_state = SparseMapState(intrinsics, _unpack_matches("matches", arrays), columns)
    return ReconstructorState(map_state, _unpack_matches("tried", arrays), int(arrays["done"]))


def write_reconstructor_state(checkpoints: CheckpointStore, state: ReconstructorState) -> None:
    map_state = state.map_state
    arrays = {
        **{key: map_state.frame_columns[name] for name, key in _STORED_MAP_COLUMNS.items()},
        **pack_records("lens", [map_state.intrinsics]),
        **_pack_matches("matches", map_state.matches),
        **_pack_matches("tried", state.loop_match_cache),
        "done": np.array(state.completed_step_count),
    }
    checkpoints.write_arrays(_MAP_ENTRY, arrays)


def _serialise_tracker_state(state: FeatureTrackerState) -> dict[str, np.ndarray]:
    corners = state.corners
    return {
        "start": np.array(state.start_id),
        "jumps": np.array(state.consecutive_jump_count),
        "pixels": state.latest_thumbnail,
        "keyframes": np.array(list(state.features), int),
        "thumbnails": np.array(list(state.thumbnails.values())),
        **pack_records("shots", state.frames),
        **_pack_records("features", Features, list(state.features.values())),
        **_pack_matches("nearby", state.matches),
        "ids": corners.ids,
        "warps": corners.warps,
        "uncertainty": corners.uncertainty,
        "next_id": np.array(corners.next_id),
        **_pack_records("picture", PreprocessedImage, [corners.image]),
        **_pack_records("patches", Patches, [corners.patches]),
    }


def _deserialise_tracker_state(arrays: Arrays) -> FeatureTrackerState:
    keyframe_ids = arrays["keyframes"].tolist()
    (image,) = _unpack_records("picture", PreprocessedImage, arrays)
    (patches,) = _unpack_records("patches", Patches, arrays)
    next_id = int(arrays["next_id"])
    return FeatureTrackerState(
        int(arrays["start"]),
        unpack_records("shots", FrameFeatures, arrays),
        dict(zip(keyframe_ids, _unpack_records("features", Features, arrays), strict=True)),
        dict(zip(keyframe_ids, arrays["thumbnails"], strict=True)),
        _unpack_matches("nearby", arrays),
        Corners(image, arrays["ids"], arrays["warps"], patches, arrays["uncertainty"], next_id),
        arrays["pixels"],
        int(arrays["jumps"]),
    )


def _pack_matches(key_prefix: str, matches: Matches) -> dict[str, np.ndarray]:
    records = [_PairMatches(*pair, indices.astype(np.uint16)) for pair, indices in matches.items()]
    return _pack_records(key_prefix, _PairMatches, records)


def _unpack_matches(key_prefix: str, arrays: Arrays) -> Matches:
    return {
        (record.first_id, record.second_id): record.keypoint_pairs.astype(int)
        for record in _unpack_records(key_prefix, _PairMatches, arrays)
    }


def _pack_records[Record](
    key_prefix: str, record_type: type[Record], records: list[Record]
) -> dict[str, np.ndarray]:
    stored_keys = _get_stored_keys(key_prefix, record_type)
    return {stored_keys[key]: array for key, array in pack_records(key_prefix, records).items()}


def _unpack_records[Record](
    key_prefix: str, record_type: type[Record], arrays: Arrays
) -> list[Record]:
    stored_keys = _get_stored_keys(key_prefix, record_type)
    renamed_arrays = {
        key: arrays[stored_key] for key, stored_key in stored_keys.items() if stored_key in arrays
    }
    return unpack_records(key_prefix, record_type, renamed_arrays)


def _get_stored_keys(key_prefix: str, record_type: type) -> dict[str, str]:
    """Map the keys that `pack_records` derives from `record_type` to the stored keys."""
    return {
        f"{key_prefix}.{field.name}{suffix}": f"{key_prefix}.{stored_name}{suffix}"
        for field, stored_name in zip(
            fields(record_type), _STORED_FIELD_NAMES[record_type], strict=True
        )
        for suffix in ("", ".ends")
    }
