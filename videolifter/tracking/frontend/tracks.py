"""Feature tracks: the observations of each 3D point in the keyframes."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from videolifter.tracking.frontend.feature_database import FeatureDatabase
from videolifter.tracking.frontend.features import Matches


class Tracks:
    """A table with one row per keyframe observation, sorted by track id and then by frame id.

    A corner's track id is its corner id. The tracks of matched SIFT features have higher ids.
    """

    def __init__(self, database: FeatureDatabase, matches: Matches) -> None:
        self.matches = matches
        keyframe_ids, features = list(database.features), list(database.features.values())
        keyframes = [database.frames[frame_id] for frame_id in keyframe_ids]
        corner_ids = np.concatenate([keyframe.corner_ids for keyframe in keyframes])
        self.corner_count = int(corner_ids.max(initial=-1)) + 1

        keypoint_counts = [len(keyframe_features.pixels) for keyframe_features in features]
        offsets = np.cumsum([0, *keypoint_counts[:-1]])
        self._keypoint_offsets = dict(zip(keyframe_ids, offsets, strict=True))
        edges = [
            keypoint_pairs + [self._keypoint_offsets[frame_id] for frame_id in pair]
            for pair, keypoint_pairs in matches.items()
        ]
        components = _label_components(edges, sum(keypoint_counts))

        track_ids = np.concatenate([corner_ids, self.corner_count + components]).astype(np.int64)
        corner_counts = [len(keyframe.corner_ids) for keyframe in keyframes]
        frame_ids = np.repeat(keyframe_ids * 2, corner_counts + keypoint_counts)
        pixels = [frame.corner_pixels for frame in keyframes] + [
            keyframe_features.pixels for keyframe_features in features
        ]
        weights = [frame.corner_weights for frame in keyframes] + [
            keyframe_features.weights for keyframe_features in features
        ]

        # A track with two keypoints in one frame contains a false match, so both are dropped.
        keys = track_ids * len(database.frames) + frame_ids
        _, selected_rows, key_counts = np.unique(keys, return_index=True, return_counts=True)
        selected_rows = selected_rows[key_counts == 1]
        selected_rows = selected_rows[
            np.bincount(track_ids[selected_rows])[track_ids[selected_rows]] > 1
        ]
        self.track_ids, self.frame_ids = track_ids[selected_rows], frame_ids[selected_rows]
        self.pixels = np.concatenate(pixels)[selected_rows]
        self.weights = np.concatenate(weights)[selected_rows]
        self.track_count = int(track_ids.max(initial=-1)) + 1

        rows = np.full(len(track_ids), -1)
        rows[selected_rows] = np.arange(len(selected_rows))
        self._keypoint_rows = rows[len(corner_ids) :]
        self._track_starts = np.searchsorted(self.track_ids, np.arange(self.track_count + 1))
        frame_order = np.argsort(self.frame_ids, kind="stable")
        end_indices = np.searchsorted(
            self.frame_ids[frame_order], np.arange(1, len(database.frames))
        )
        self._frame_rows = np.split(frame_order, end_indices)

    def get_frame_rows(self, frame_id: int) -> np.ndarray:
        return self._frame_rows[frame_id]

    def concatenate_frame_rows(self, frame_ids: Iterable[int]) -> np.ndarray:
        return np.concatenate([self._frame_rows[frame_id] for frame_id in frame_ids])

    def get_track_rows(self, track_ids: np.ndarray) -> np.ndarray:
        """Return the rows of all observations of `track_ids`, in the order of `track_ids`."""
        starts = self._track_starts[track_ids]
        lengths = self._track_starts[track_ids + 1] - starts
        return np.arange(lengths.sum()) + np.repeat(starts - np.cumsum(lengths) + lengths, lengths)

    def get_keypoint_rows(self, frame_id: int, keypoint_indices: np.ndarray) -> np.ndarray:
        """Return the rows of `keypoint_indices` in keyframe `frame_id`; -1 if one has no track."""
        return self._keypoint_rows[self._keypoint_offsets[frame_id] + keypoint_indices]

    def get_shared_rows(self, first_id: int, second_id: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows, in frames `first_id` and `second_id`, of the tracks that they share."""
        first_rows, second_rows = self.get_frame_rows(first_id), self.get_frame_rows(second_id)
        _, first_indices, second_indices = np.intersect1d(
            self.track_ids[first_rows], self.track_ids[second_rows], True, return_indices=True
        )
        return first_rows[first_indices], second_rows[second_indices]

    def get_covisible_frame_ids(self, frame_id: int) -> np.ndarray:
        """Return the frame id of every observation of the tracks that `frame_id` observes."""
        return self.frame_ids[self.get_track_rows(self.track_ids[self.get_frame_rows(frame_id)])]


def _label_components(edges: list[np.ndarray], node_count: int) -> np.ndarray:
    endpoints = np.concatenate([np.zeros((0, 2), int), *edges]).T
    graph = coo_array(
        (np.ones(endpoints.shape[1], bool), tuple(endpoints)), (node_count, node_count)
    )
    return connected_components(graph, directed=False)[1]
