"""The sequence of steps that turns a feature database into one calibrated map.

It starts from scratch, from an intermediate state, or from the solution for fewer frames.
"""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from operator import itemgetter

from videolifter.errors import VideoLifterError
from videolifter.progress import Note, Progress
from videolifter.scene.reconstruction import SparseReconstruction
from videolifter.tracking.estimators.intrinsics_prior import IntrinsicsPrior
from videolifter.tracking.frontend.feature_database import FeatureDatabase
from videolifter.tracking.frontend.features import Matches
from videolifter.tracking.frontend.tracks import Tracks
from videolifter.tracking.loops.matching import LoopMatcher
from videolifter.tracking.sfm import diagnosis
from videolifter.tracking.sfm.assembly import assemble_reconstruction, register_non_keyframes
from videolifter.tracking.sfm.calibration import initialise_intrinsics
from videolifter.tracking.sfm.finalisation import (
    COARSE_ERROR_PIXELS,
    find_largest_submap,
    merge_submaps,
    normalise_reconstruction,
    rebuild_with_unmerged_submaps,
    recover_keyframes,
)
from videolifter.tracking.sfm.mapper import IncrementalMapper
from videolifter.tracking.sfm.sparse_map import MAIN_SUBMAP, SparseMap, SparseMapState

# When the keyframe count has grown by this factor, the map is rebuilt from scratch. That limits
# the effect of a poor early calibration or initial pair.
_MAX_WARM_START_GROWTH = 2
# Iterations of global bundle adjustment: after loop closure, and at the end.
_COLD_START_ITERATIONS, _WARM_START_ITERATIONS = (4, 12), (1, 1)


@dataclass(frozen=True, eq=False)
class SfmSolution:
    """The keyframes of `database`, registered in the main submap of `sparse_map`."""

    database: FeatureDatabase
    sparse_map: SparseMap
    prior: IntrinsicsPrior
    noise: float
    notes: list[Note]

    def build_reconstruction(self, input_size: tuple[int, int]) -> SparseReconstruction:
        """Register the non-keyframes, and return the reconstruction at `input_size`."""
        sparse_map, database = self.sparse_map, self.database
        register_non_keyframes(sparse_map, database, MAIN_SUBMAP)
        unposed_reasons = diagnosis.explain_unposed_frames(database, sparse_map.unmerged_submap_ids)
        intrinsics = sparse_map.intrinsics.resized(*input_size)
        return assemble_reconstruction(
            sparse_map, database, MAIN_SUBMAP, intrinsics, unposed_reasons
        )


@dataclass(frozen=True, eq=False)
class ReconstructorState:
    """An intermediate state, from which `Reconstructor.solve_map` can continue."""

    map_state: SparseMapState
    loop_match_cache: Matches
    completed_step_count: int


StateCallback = Callable[[Callable[[], ReconstructorState]], None]
"""Called at each consistent intermediate state, with a function that returns that state."""


class Reconstructor:
    """Solves for the map of a feature database, repeatedly if the database grows."""

    def __init__(
        self,
        input_size: tuple[int, int],
        known_focal: float | None,
        seed: int,
        executor: Executor,
        progress: Progress,
        on_state: StateCallback,
    ) -> None:
        self._input_size, self._known_focal, self._seed = input_size, known_focal, seed
        self._progress, self._on_state = progress, on_state
        self._matcher = LoopMatcher(executor, seed)
        self._previous_map: SparseMapState | None = None
        self._cold_start_keyframe_count = 0
        self._prior: IntrinsicsPrior
        self._noise: float

    def solve_map(
        self, database: FeatureDatabase, cold_start: bool, initial_state: ReconstructorState | None
    ) -> SfmSolution:
        """Solve `database` by extending the previous solution if possible, unless `cold_start`.

        A cold start continues from `initial_state`, if there is one.
        """
        diagnosis.check_database(database)
        # If this call raises, the next one is a cold start.
        previous_map, self._previous_map = self._previous_map, None
        solution = None
        has_grown = (
            len(database.features) >= _MAX_WARM_START_GROWTH * self._cold_start_keyframe_count
        )
        if previous_map is not None and not (cold_start or has_grown):
            with suppress(VideoLifterError):
                solution = self._run_warm_start(previous_map, database)
        solution = solution or self._run_cold_start(database, initial_state)
        self._previous_map = solution.sparse_map.get_state()
        return solution

    def _run_cold_start(
        self, database: FeatureDatabase, state: ReconstructorState | None
    ) -> SfmSolution:
        self._cold_start_keyframe_count = len(database.features)
        tracks = Tracks(database, database.sequential_matches)
        if state is not None:
            self._matcher.match_cache |= state.loop_match_cache

        def create_map() -> SparseMap:
            self._prior, self._noise = initialise_intrinsics(
                self._input_size, database, tracks, self._known_focal
            )
            if state is not None:
                return SparseMap.from_state(state.map_state, database, self._noise, {})
            return SparseMap(tracks, len(database.frames), self._prior.mean, self._noise)

        step_count = 0 if state is None else state.completed_step_count
        sparse_map = self._run_steps(
            database, tracks, create_map, _COLD_START_ITERATIONS, completed_step_count=step_count
        )
        notes = diagnosis.check_zoom(sparse_map, MAIN_SUBMAP)
        if not self._prior.is_focal_known:
            notes += diagnosis.check_focal_observability(sparse_map, MAIN_SUBMAP)
        return SfmSolution(database, sparse_map, self._prior, self._noise, notes)

    def _run_warm_start(
        self, previous_map: SparseMapState, database: FeatureDatabase
    ) -> SfmSolution:
        sparse_map = rebuild_with_unmerged_submaps(previous_map, database, self._noise)
        first_new_id = previous_map.frame_count - 1
        self._run_steps(
            database, sparse_map.tracks, lambda: sparse_map, _WARM_START_ITERATIONS, first_new_id
        )
        return SfmSolution(database, sparse_map, self._prior, self._noise, [])

    def _run_steps(
        self,
        database: FeatureDatabase,
        tracks: Tracks,
        create_map: Callable[[], SparseMap],
        iteration_counts: tuple[int, int],
        first_new_id: int = 0,
        completed_step_count: int = 0,
    ) -> SparseMap:
        """Run all steps after the first `completed_step_count` on the map from `create_map`."""
        seed = self._seed

        def get_state() -> ReconstructorState:
            match_cache = dict(self._matcher.match_cache)
            return ReconstructorState(sparse_map.get_state(), match_cache, completed_step_count)

        def publish_state() -> None:
            self._on_state(get_state)

        def report_registration(keyframe_count: float) -> None:
            publish_state()
            advance_progress(keyframe_count)

        with (
            self._progress.time_stage("solve cameras", len(database.features)) as advance_progress,
            self._matcher.match_in_background(database, tracks, first_new_id) as finish_matching,
        ):
            sparse_map = create_map()
            prior = self._prior
            if not completed_step_count:
                mapper = IncrementalMapper(sparse_map, prior, seed, report_registration)
                mapper.register_keyframes(list(database.features))
                largest_id = find_largest_submap(sparse_map, database)
                diagnosis.check_parallax(sparse_map, database, largest_id)
                completed_step_count = 1
            loop_matches = finish_matching(publish_state)

        all_matches = database.sequential_matches | loop_matches
        new_matches = _select_new_matches(all_matches, sparse_map, first_new_id)
        adjust_map = partial(sparse_map.adjust_global_bundle, MAIN_SUBMAP)
        steps: list[tuple[str, Callable[[], None]]] = [
            ("close loops", lambda: merge_submaps(sparse_map, database, new_matches, seed)),
            ("close loops", lambda: adjust_map(iteration_counts[0], prior, COARSE_ERROR_PIXELS)),
            ("close loops", lambda: recover_keyframes(sparse_map, database, loop_matches, seed)),
            (
                "refine cameras",
                lambda: adjust_map(iteration_counts[1], prior.unfix_principal_point()),
            ),
            ("refine cameras", lambda: normalise_reconstruction(sparse_map, database)),
        ]
        for stage_name, stage_steps in groupby(steps[completed_step_count - 1 :], itemgetter(0)):
            with self._progress.time_stage(stage_name):
                for _, run_step in stage_steps:
                    run_step()
                    completed_step_count += 1
                    publish_state()
        diagnosis.check_parallax(sparse_map, database, MAIN_SUBMAP)
        return sparse_map


def _select_new_matches(matches: Matches, sparse_map: SparseMap, first_new_id: int) -> Matches:
    """Return `matches` without those that a submap contained before frame `first_new_id`."""
    return {
        (first_id, second_id): keypoint_pairs
        for (first_id, second_id), keypoint_pairs in matches.items()
        if second_id >= first_new_id
        or sparse_map.submap_ids[first_id] != sparse_map.submap_ids[second_id]
        or (first_id, second_id) not in sparse_map.tracks.matches
    }
