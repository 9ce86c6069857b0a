"""Runs global refinement from its last checkpoint, and writes new ones periodically."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict

import torch

from videolifter.lifting.optimisation.deadline import Deadline
from videolifter.lifting.optimisation.global_refinement import GlobalRefinement, RefinementState
from videolifter.lifting.optimisation.optimiser import StagePosition
from videolifter.lifting.training_set import TrainingSet, ViewState
from videolifter.splatting import GaussianModel
from videolifter.support.checkpoint_writer import CheckpointWriter
from videolifter.support.checkpoints import Arrays, CheckpointStore, decode_json, encode_json

_STATE_NAME, _MASKS_NAME = "polish", "transient_masks"


def refine_with_checkpoints(
    refinement: GlobalRefinement,
    training_set: TrainingSet,
    checkpoints: CheckpointStore,
    deadline: Deadline,
    on_progress: Callable[[GaussianModel, float], None],
) -> GaussianModel:
    """Return the refined model. `on_progress` receives the model and each increment of work."""
    state = refinement.state
    # A separate scope, so that writing the masks does not delay the next periodic checkpoint.
    mask_checkpoints = checkpoints.create_scope("transients")
    _restore_state(state, training_set, checkpoints.read_arrays(_STATE_NAME))
    if (stored_masks := mask_checkpoints.read_arrays(_MASKS_NAME)) is not None:
        state.transient_masks = torch.from_numpy(stored_masks[_MASKS_NAME]).to(training_set.device)
    are_masks_stored = stored_masks is not None
    writer = CheckpointWriter(checkpoints, in_background=True)

    def finish_batch(fraction: float) -> None:
        nonlocal are_masks_stored
        if state.transient_masks is not None and not are_masks_stored:
            mask_checkpoints.write_arrays(
                _MASKS_NAME, {_MASKS_NAME: state.transient_masks.cpu().numpy()}
            )
            are_masks_stored = True
        if writer.is_due():
            writer.write_arrays(_STATE_NAME, _encode_state(state, training_set))
        on_progress(state.model, fraction)

    with writer:
        on_progress(state.model, refinement.completed_fraction)
        return refinement.run_stages(deadline, finish_batch)


def _encode_state(state: RefinementState, training_set: TrainingSet) -> Arrays:
    """Return a snapshot of `state`, which later steps do not change."""
    position = asdict(state.position)
    scalars = state.model.count, state.stage_index, position, state.rng.bit_generator.state
    tables = {
        name: table.to("cpu", copy=True).numpy() for name, table in state.model.get_tables().items()
    }
    view_state = training_set.get_state(range(training_set.frame_count))
    return tables | view_state._asdict() | {"position": encode_json(scalars)}


def _restore_state(
    state: RefinementState, training_set: TrainingSet, arrays: Arrays | None
) -> None:
    if arrays is None:
        return
    gaussian_count, state.stage_index, stored_position, rng_state = decode_json(arrays["position"])
    state.rng.bit_generator.state = rng_state
    state.position = StagePosition(**stored_position)
    device = training_set.device
    tables = {name: torch.from_numpy(arrays[name]).to(device) for name in state.model.get_tables()}
    state.model = GaussianModel.from_tables(gaussian_count, **tables)
    view_state = ViewState(arrays["records"], arrays["scales"])
    training_set.set_state(range(training_set.frame_count), view_state)
