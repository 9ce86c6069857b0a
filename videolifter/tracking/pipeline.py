"""The entry points of the tracking stage, which drive its algorithms and their checkpoints."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np

from videolifter.capture.core.frame_ops import resample_frame
from videolifter.capture.core.frame_source import Frame, FrameSource
from videolifter.config import Config
from videolifter.errors import VideoLifterError
from videolifter.geometry import Camera
from videolifter.geometry.field_of_view import convert_fov_to_focal
from videolifter.progress import Progress
from videolifter.scene.reconstruction import SparseReconstruction
from videolifter.support.checkpoints import CheckpointStore
from videolifter.tracking.checkpoints import read_reconstructor_state, write_reconstructor_state
from videolifter.tracking.feature_extraction import extract_features
from videolifter.tracking.frontend.feature_tracker import FeatureTracker
from videolifter.tracking.frontend.preprocessing import preprocess_frame
from videolifter.tracking.frontend.tracks import Tracks
from videolifter.tracking.loops.matching import LoopMatcher
from videolifter.tracking.relocalisation.reference_views import ReferenceView
from videolifter.tracking.relocalisation.registration import register_solution
from videolifter.tracking.sfm import diagnosis
from videolifter.tracking.sfm.assembly import assemble_reconstruction
from videolifter.tracking.sfm.loop_closure import filter_matches
from videolifter.tracking.sfm.reconstructor import Reconstructor, ReconstructorState, SfmSolution
from videolifter.tracking.sfm.sparse_map import MAIN_SUBMAP, MAX_ERROR_PIXELS, SparseMap
from videolifter.tracking.workers import WorkerPool


class Tracker:
    """Accepts frames of one size incrementally, and returns their reconstruction at any time."""

    def __init__(
        self,
        size: tuple[int, int],
        config: Config,
        progress: Progress,
        checkpoints: CheckpointStore | None = None,
    ) -> None:
        """Create a tracker. `checkpoints` apply to one `add_frames` and one reconstruction."""
        self._size, self._progress, self._checkpoints = (
            size,
            progress,
            checkpoints or CheckpointStore(),
        )
        self._seed, self._pool = config.seed, WorkerPool()
        known_focal = config.focal
        if known_focal is None and config.fov is not None:
            known_focal = convert_fov_to_focal(np.radians(config.fov), max(size))
        self._feature_tracker = FeatureTracker(size, self._pool.executor)
        on_state = partial(_write_state_if_due, self._checkpoints)
        self._reconstructor = Reconstructor(
            size, known_focal, config.seed, self._pool.executor, progress, on_state
        )

    def add_frame(self, frame: Frame) -> None:
        """Add `frame` as the next frame. No reference to its pixel buffer is kept."""
        height, width = frame.pixels.shape[:2]
        if (width, height) != tuple(self._size):
            raise VideoLifterError(
                f"{frame.name} is {width}x{height}, but the other frames are "
                f"{self._size[0]}x{self._size[1]}. All frames must have the same size.",
                "size_mismatch",
            )
        frame = resample_frame(frame, self._feature_tracker.reduced_size)
        frame = replace(frame, pixels=np.array(frame.pixels, order="C"))
        with self._pool.limit_blas_threads():
            self._feature_tracker.add_frame(*preprocess_frame(frame, self._feature_tracker.size))

    def add_frames(self, frame_source: FrameSource) -> None:
        """Add every frame of `frame_source`, prefetched and decoded at the working size."""
        with self._pool.limit_blas_threads():
            extract_features(self._feature_tracker, frame_source, self._progress, self._checkpoints)

    def compute_reconstruction(self, final: bool = False) -> SparseReconstruction:
        """Return the reconstruction of the added frames, in its own coordinate system.

        It extends the previous one unless `final` is set. Only a final one emits notes.
        """
        with self._pool.limit_blas_threads():
            return self._build_reconstruction(self._solve_map(cold_start=final), emit_notes=final)

    # The names that docs/tracking.md documents.
    add = add_frame
    path = compute_reconstruction

    def register_in_scene(self, reference_views: Iterable[ReferenceView]) -> SparseReconstruction:
        """Return the final reconstruction, aligned to the scene that `reference_views` show."""
        with self._pool.limit_blas_threads():
            solution = self._solve_map(cold_start=True)
            with self._progress.time_stage("find the overlap"):
                solution = register_solution(
                    solution, reference_views, self._pool.executor, self._seed
                )
            return self._build_reconstruction(solution, emit_notes=True)

    def close(self) -> None:
        self._pool.close()

    def _solve_map(self, cold_start: bool) -> SfmSolution:
        database = self._feature_tracker.build_database()
        initial_state = read_reconstructor_state(self._checkpoints)
        return self._reconstructor.solve_map(database, cold_start, initial_state)

    def _build_reconstruction(
        self, solution: SfmSolution, emit_notes: bool
    ) -> SparseReconstruction:
        with self._progress.time_stage("pose other frames"):
            reconstruction = solution.build_reconstruction(self._size)
        if emit_notes:
            for note in solution.notes:
                self._progress.record_note(note)
            if reconstruction.unposed:
                self._progress.record_note(diagnosis.describe_gaps(reconstruction.unposed))
        return reconstruction


def track_footage(
    frame_source: FrameSource,
    config: Config,
    progress: Progress,
    checkpoints: CheckpointStore | None = None,
) -> SparseReconstruction:
    """Estimate the intrinsics of `frame_source`, and the pose of each reliably registered frame.

    It resumes from the `track-` entries of `checkpoints`, which must be for the same arguments.
    """
    with closing(Tracker(frame_source.size, config, progress, checkpoints)) as tracker:
        tracker.add_frames(frame_source)
        return tracker.compute_reconstruction(final=True)


def register_footage(
    frame_source: FrameSource,
    reference_views: Iterable[ReferenceView],
    config: Config,
    progress: Progress,
    checkpoints: CheckpointStore | None = None,
) -> SparseReconstruction:
    """Track like `track_footage`, in the coordinates of the scene that `reference_views` show."""
    with closing(Tracker(frame_source.size, config, progress, checkpoints)) as tracker:
        tracker.add_frames(frame_source)
        return tracker.register_in_scene(reference_views)


def triangulate_from_cameras(
    frame_source: FrameSource,
    cameras: list[Camera],
    config: Config,
    progress: Progress,
    checkpoints: CheckpointStore | None = None,
) -> SparseReconstruction:
    """Triangulate tracks with the fixed poses of `cameras` and the first camera's intrinsics."""
    poses = {camera.index: camera.cam_from_world for camera in cameras}
    with closing(WorkerPool()) as pool, pool.limit_blas_threads():
        feature_tracker = FeatureTracker(frame_source.size, pool.executor, poses.keys())
        extract_features(feature_tracker, frame_source, progress, checkpoints or CheckpointStore())
        database = feature_tracker.build_database()
        diagnosis.check_database(database)
        with progress.time_stage("triangulate points"):
            intrinsics = cameras[0].intrinsics
            tracks = Tracks(database, database.sequential_matches)
            sparse_map = SparseMap(tracks, len(database.frames), intrinsics.resized(*database.size))
            # The unit of length is unknown, so the trajectory's extent is the initial depth.
            extent = float(np.ptp([camera.centre for camera in cameras], axis=0).max()) or 1.0
            for frame_id, frame in enumerate(database.frames):
                if frame.index in poses:
                    sparse_map.register_frame(frame_id, MAIN_SUBMAP, poses[frame.index], extent)
            matcher = LoopMatcher(pool.executor, config.seed)
            with matcher.match_in_background(database, tracks) as finish_matching:
                matches = database.sequential_matches | finish_matching(lambda: None)
            tracks = Tracks(database, filter_matches(sparse_map, database, matches))
            for _ in range(2):
                sparse_map.replace_tracks(tracks, MAIN_SUBMAP, 2 * MAX_ERROR_PIXELS)
                sparse_map.update_depths(sparse_map.get_frame_ids(MAIN_SUBMAP))
            diagnosis.check_input_poses(sparse_map)
            unposed_reasons: dict[int, str] = defaultdict(
                lambda: "missing from the specified poses"
            )
            reconstruction = assemble_reconstruction(
                sparse_map,
                database,
                MAIN_SUBMAP,
                intrinsics.resized(*frame_source.size),
                unposed_reasons,
            )
    if reconstruction.unposed:
        progress.record_note(diagnosis.describe_gaps(reconstruction.unposed))
    return reconstruction


def _write_state_if_due(
    checkpoints: CheckpointStore, get_state: Callable[[], ReconstructorState]
) -> None:
    if checkpoints.is_due():
        write_reconstructor_state(checkpoints, get_state())
