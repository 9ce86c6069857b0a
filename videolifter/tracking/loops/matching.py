"""Feature matching between keyframes that are far apart in time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from threading import Event

import numpy as np

from videolifter.tracking.frontend.feature_database import SEQUENTIAL_MATCH_WINDOW, FeatureDatabase
from videolifter.tracking.frontend.features import Matches, match_and_verify_features
from videolifter.tracking.frontend.tracks import Tracks
from videolifter.tracking.loops.retrieval import retrieve_loop_pairs

_MIN_COVISIBLE_TRACKS = 60


class LoopMatcher:
    """Matches similar keyframes that share few tracks. The pairs may be false positives."""

    def __init__(self, executor: Executor, seed: int) -> None:
        self.match_cache: Matches = {}
        """The matches of every processed pair, so that no pair is matched twice."""
        self._executor, self._seed = executor, seed

    @contextmanager
    def match_in_background(
        self, database: FeatureDatabase, tracks: Tracks, first_new_id: int = 0
    ) -> Iterator[Callable[[Callable[[], None]], Matches]]:
        """Start matching, and yield a function that finishes it and returns the matches.

        That function matches the remaining pairs on the calling thread, and calls its argument
        after each. Of the pairs before frame `first_new_id`, only the cached ones are returned.
        """
        stop_event = Event()

        def match_pairs(pairs: Iterable[tuple[int, int]], on_pair: Callable[[], None]) -> None:
            for first_id, second_id in pairs:
                if not stop_event.is_set() and (first_id, second_id) not in self.match_cache:
                    self.match_cache[first_id, second_id] = match_and_verify_features(
                        features[first_id], features[second_id]
                    )
                    on_pair()

        def finish_matching(on_pair: Callable[[], None]) -> Matches:
            match_pairs(reversed(selected_pairs.result()), on_pair)
            pairs = sorted({*selected_pairs.result(), *cached_pairs})
            return {pair: self.match_cache[pair] for pair in pairs if len(self.match_cache[pair])}

        features = database.features
        cached_pairs = [
            (first_id, second_id)
            for first_id, second_id in list(self.match_cache)
            if second_id < first_new_id
        ]
        cached_pairs = [
            (first_id, second_id)
            for first_id, second_id in cached_pairs
            if first_id in features and second_id in features
        ]
        selected_pairs = self._executor.submit(
            _select_pairs, database, tracks, first_new_id, self._seed
        )
        self._executor.submit(lambda: match_pairs(selected_pairs.result(), lambda: None))
        try:
            yield finish_matching
        finally:
            stop_event.set()


def _select_pairs(
    database: FeatureDatabase, tracks: Tracks, first_new_id: int, seed: int
) -> list[tuple[int, int]]:
    keyframe_ids = np.array(list(database.features))
    exclusion_radii = np.full(len(keyframe_ids), SEQUENTIAL_MATCH_WINDOW)
    for keyframe_index, frame_id in enumerate(database.features):
        frame_ids, shared_track_counts = np.unique(
            tracks.get_covisible_frame_ids(frame_id), return_counts=True
        )
        covisible_indices = np.searchsorted(
            keyframe_ids, frame_ids[shared_track_counts >= _MIN_COVISIBLE_TRACKS]
        )
        exclusion_radii[keyframe_index] = np.abs(covisible_indices - keyframe_index).max(
            initial=SEQUENTIAL_MATCH_WINDOW
        )
    pairs = retrieve_loop_pairs(database.features, exclusion_radii, seed)
    return [pair for pair in pairs if pair[1] >= first_new_id]
