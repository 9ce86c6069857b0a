"""`evaluate`: one evaluation, which reuses the completed results in its output directory."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from videolifter.capture import FrameInput
from videolifter.evaluation.datasets.clips import Clip, find_clip
from videolifter.evaluation.prerequisites import check_dependencies, check_settings
from videolifter.evaluation.protocols import get_protocol
from videolifter.evaluation.trial import SCENE_DIRECTORY, SCORES_DIRECTORY, Trial
from videolifter.formats.report import read_report
from videolifter.formats.result_directory import ReplacePolicy, check_destination, lock_directory
from videolifter.pipeline.reruns import (
    digest_result,
    is_already_done,
    update_input_paths,
)
from videolifter.pipeline.storage import write_result
from videolifter.progress import Event, Note, Progress, read_warnings
from videolifter.scene.result import require_scene


def evaluate(
    frames: FrameInput,
    output: str | os.PathLike[str],
    progress: Callable[[Event], None] | None = None,
    *,
    protocol: str = "standard",
    reference: str | os.PathLike[str] | None = None,
    reference_poses: bool = False,
    lpips: bool = True,
    overwrite: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Reconstruct without every eighth frame, and score renderings of the withheld frames.

    `frames`, `progress` and `settings` are as for `lift`. A `reference` trajectory adds pose
    errors, or with `reference_poses` supplies the cameras of all frames. Writes `scene/` and
    `scores/` into `output`, and returns `scores/report.json`.

    If `output` has the result of the same invocation, return its stored scores. Any other
    evaluation is replaced only if `overwrite`.
    """
    evaluation_protocol = get_protocol(protocol, reference_poses)
    check_settings(settings, evaluation_protocol)
    if isinstance(frames, str | os.PathLike) and os.fspath(frames):
        clip = find_clip(Path(frames).expanduser())
    else:
        clip = Clip("frames", frames)
    if reference is not None:
        clip = replace(clip, reference=Path(reference).expanduser())
    output_directory = Path(output).expanduser()
    with lock_directory(output_directory):
        replace_policy: ReplacePolicy = "modified" if overwrite else "unmodified"
        trial = Trial(
            clip, evaluation_protocol, output_directory, settings, progress, replace_policy
        )
        invocation = trial.describe_invocation()
        has_scene = not overwrite and is_already_done(
            output_directory / SCENE_DIRECTORY, invocation
        )
        if has_scene and isinstance(clip.source, Path):
            update_input_paths(output_directory / SCENE_DIRECTORY, [clip.source], settings)
        scores = read_report(output_directory / SCORES_DIRECTORY)
        if scores is not None and has_scene:
            is_current = scores.get("made_from") == digest_result(
                output_directory / SCENE_DIRECTORY
            )
            if is_current and ("lpips" in scores or not lpips):
                Progress(progress).send_note(
                    Note("It is already done. Pass --overwrite to run it again.", "step_done")
                )
                Progress(progress).restore_notes(read_warnings(scores))
                del scores["files"]
                return scores
        elif not overwrite:
            check_destination(output_directory / SCORES_DIRECTORY, (), "nothing")
        check_dependencies(lpips)
        if has_scene:
            result = require_scene(trial.load_scene())
        else:
            result = trial.reconstruct_scene()
            write_result(result, output_directory / SCENE_DIRECTORY, replace_policy, invocation)
        return trial.score_result(
            result, lpips, made_from=digest_result(output_directory / SCENE_DIRECTORY)
        )
