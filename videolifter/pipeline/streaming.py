"""`Lifter`: the stages of `lift`, for a stream of frames."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import ExitStack, closing
from numbers import Real
from typing import Any

from videolifter.capture.arrays import ArrayFrameSource, FrameSpool
from videolifter.capture.bars import CropBox
from videolifter.capture.core.frame_source import FULL_TIME_RANGE
from videolifter.errors import VideoLifterError
from videolifter.lifting import LiftedScene, SceneBuilder, check_config
from videolifter.lifting.chunks.partition import MIN_POINTS_PER_VIEW
from videolifter.lifting.chunks.streaming_scene import StreamingScene
from videolifter.pipeline.inputs.masking import StreamMasking
from videolifter.pipeline.run import (
    InputRun,
    connect_cluster,
    detect_and_report_crop_box,
    diagnose_transparency,
    split_settings,
)
from videolifter.pipeline.scaling import check_scale_before_tracking
from videolifter.progress import Event, Note, Progress
from videolifter.scene.orientation import orient_upright
from videolifter.scene.reconstruction import SparseReconstruction
from videolifter.scene.result import Result
from videolifter.splatting import Gaussians
from videolifter.support.checkpoints import CheckpointStore
from videolifter.tracking import Tracker

_MIN_FRAME_COUNT, _CROP_DETECTION_FRAME_COUNT = 3, 12


class Lifter:
    """Accepts frames one at a time, and returns the current scene on request.

    `progress` and `settings` are as for `lift`. Use it from one thread at a time.
    """

    def __init__(self, progress: Callable[[Event], None] | None = None, **settings: Any) -> None:
        self._config, self._custom_prior = split_settings(settings)
        if unsupported_settings := [
            name for name in ("start", "end", "poses") if getattr(self._config, name) is not None
        ]:
            raise VideoLifterError(
                f"{unsupported_settings[0]} needs a complete input. Omit it, or use `lift`.",
                "invalid_argument",
            )
        self._progress, self._frame_spool = Progress(progress), FrameSpool()
        self._timestamps: list[float] = []
        self._masking = StreamMasking(self._config, self._progress.record_note)
        self._crop_box: CropBox | None = None
        self._tracker: Tracker | None = None
        self._tracked_frame_count = 0
        self._streaming_scene: StreamingScene | None = None
        self._result: Result | None = None
        self._is_closed = False
        with ExitStack() as stack:
            cluster = connect_cluster(self._config, stack)
            self._scene_builder = SceneBuilder(
                self._config, self._progress, self._custom_prior, cluster
            )
            self._exit_stack = stack.pop_all()

    def __len__(self) -> int:
        return len(self._frame_spool)

    def add(self, frame: Any, timestamp: float | None = None) -> None:
        """Append an H×W×3 array, tensor or PIL image, which may be overwritten afterwards.

        `timestamp` defaults to the frame's index. A rejected frame changes no state.
        """
        self._check_open()
        timestamp = len(self) if timestamp is None else timestamp
        last_timestamp = self._timestamps[-1] if self._timestamps else -math.inf
        if not (isinstance(timestamp, Real) and last_timestamp < float(timestamp) < math.inf):
            raise VideoLifterError(
                f"Frame {len(self)} has the timestamp {timestamp!r}. "
                "timestamp must be finite and strictly increasing, in seconds.",
                "invalid_argument",
            )
        self._frame_spool.append(frame)
        self._timestamps.append(float(timestamp))
        if len(self) >= _CROP_DETECTION_FRAME_COUNT:
            self._track_pending_frames()

    def snapshot(self) -> Result | None:
        """Return a coarse scene of the added frames, or send a note and return None if it fails.

        Each snapshot continues from the previous one, and `finish` from the last. Each is upright
        and centred in its own coordinates.
        """
        if self._result is not None:
            return self._result
        self._check_open()
        if len(self) < _MIN_FRAME_COUNT:
            self._progress.send_note(
                Note(
                    f"There is no scene yet. It requires {_MIN_FRAME_COUNT} frames.",
                    "scene_not_ready",
                )
            )
            return None
        tracker = self._track_pending_frames()
        try:
            reconstruction = orient_upright(tracker.compute_reconstruction())
            trainable_view_count = sum(
                len(observations.point_ids) >= MIN_POINTS_PER_VIEW
                for observations in reconstruction.observations
            )
            if trainable_view_count < _MIN_FRAME_COUNT:
                raise VideoLifterError(
                    f"Too few points have been tracked: {trainable_view_count} frames have at "
                    f"least {MIN_POINTS_PER_VIEW}, and {_MIN_FRAME_COUNT} are required.",
                    "too_little_texture",
                )
        except VideoLifterError as error:
            self._progress.send_note(Note(f"There is no scene yet. {error}", "scene_not_ready"))
            return None
        run = self._create_run()
        streaming_scene = self._streaming_scene = self._scene_builder.update_streaming_scene(
            run.frame_source, reconstruction, self._streaming_scene
        )
        details = {
            "device": self._scene_builder.device.type,
            "fragments": len(streaming_scene.keyframes),
        }
        # Concatenation copies the tensors, which the caller may modify.
        gaussians = Gaussians.concatenate_subsets([streaming_scene.gaussians])
        scene = LiftedScene(
            gaussians, streaming_scene.reconstruction, streaming_scene.frames_used, details
        )
        return run.build_result(scene, self._custom_prior)

    def finish(self) -> Result:
        """Return the final scene, as `lift` does. `time_limit` counts from this call.

        If it raises, more frames can be added and the call can be retried.
        """
        if self._result is None:
            self._check_open()
            self._progress.reset_start_time()
            tracker, run = self._track_pending_frames(), self._create_run()
            check_scale_before_tracking(self._config, run.uncropped_frames)

            def finish_tracking(_: CheckpointStore) -> SparseReconstruction:
                with diagnose_transparency(run.uncropped_frames):
                    return orient_upright(tracker.compute_reconstruction(final=True))

            self._result = run.lift_frames(
                finish_tracking,
                self._scene_builder,
                self._custom_prior,
                CheckpointStore(),
                streaming_scene=self._streaming_scene,
            )
            self.close()
        return self._result

    def close(self) -> None:
        """Release the frames, the threads and any cluster. `finish` does so too."""
        self._is_closed, self._streaming_scene, self._tracker = True, None, None
        self._exit_stack.close()
        self._frame_spool.close()

    def __enter__(self) -> Lifter:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _track_pending_frames(self) -> Tracker:
        """Pass the untracked frames to the tracker, which is created on first use."""
        if self._tracker is None:
            frame_source = ArrayFrameSource(
                self._frame_spool, FULL_TIME_RANGE, record_note=self._progress.record_note
            )
            check_config(self._config, frame_source)
            self._crop_box = detect_and_report_crop_box(
                self._masking.apply_masks(frame_source), self._progress
            )
            size = self._crop_box[2:] if self._crop_box else frame_source.size
            tracker = Tracker(size, self._config, self._progress)
            self._tracker = self._exit_stack.enter_context(closing(tracker))
        for frame in self._create_run().cropped_frames.iter_frames(
            None, range(self._tracked_frame_count, len(self))
        ):
            self._tracker.add_frame(frame)
            self._tracked_frame_count += 1
        return self._tracker

    def _create_run(self) -> InputRun:
        frame_source = ArrayFrameSource(self._frame_spool, FULL_TIME_RANGE, self._timestamps)
        return InputRun(
            self._masking.apply_masks(frame_source), self._crop_box, self._config, self._progress
        )

    def _check_open(self) -> None:
        if self._is_closed:
            raise VideoLifterError(
                "This Lifter is finished or closed. To add frames to its result, use `extend`.",
                "invalid_argument",
            )
