"""Opens the checkpoint store that is keyed on a run's input, settings and code."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from videolifter.capture import FrameSource
from videolifter.config import LEARNED_PRIORS, Config
from videolifter.formats.result_directory import remove_checkpoints
from videolifter.pipeline.inputs.input_files import digest_settings, digest_source
from videolifter.pipeline.reruns import list_differences
from videolifter.progress import Note, Progress, read_notes, serialise_notes
from videolifter.support.checkpoints import (
    CheckpointError,
    CheckpointStore,
    decode_json,
    encode_json,
)
from videolifter.support.digests import digest_arrays, digest_code, digest_file
from videolifter.support.staging import CHECKPOINT_DIRECTORY_NAME, explain_write_errors

if TYPE_CHECKING:
    from videolifter.splatting import Gaussians

_IDENTITY_ENTRY, _WARNINGS_ENTRY = "identity", "warnings"
_DIGEST_IMAGE_SIZE = (64, 64)


def build_run_identity(source: Path | FrameSource, config: Config) -> dict[str, Any]:
    """Return the cache key of a run on `source` with `config`. Notes quote its field names."""
    return {"code": digest_code(), "input": digest_input(source), **digest_settings(asdict(config))}


def digest_input(source: Path | FrameSource) -> str:
    return digest_source(source) if isinstance(source, Path) else digest_pixels(source)


def digest_gaussians(gaussians: Gaussians) -> str:
    return digest_arrays(*(tensor.numpy(force=True) for tensor in gaussians.get_tensors()))


def digest_prior(config: Config, custom_prior: object | None) -> str | None:
    """Return the digest of a custom prior, or of a learned prior's weights as downloaded."""
    if custom_prior is not None:
        from videolifter.pipeline.object_digest import digest_object  # torch is slow to import

        return digest_object(custom_prior)
    if config.prior not in LEARNED_PRIORS:
        return None
    from videolifter.priors.factory import locate_weights

    weights_path = locate_weights(config)
    return digest_file(weights_path) if weights_path else None


@contextmanager
def open_checkpoint_store(
    directory: Path, identity: dict[str, Any], progress: Progress
) -> Iterator[CheckpointStore]:
    """Yield the store of `identity`, so that runs with other identities keep their checkpoints.

    The caller holds the lock on `directory`.
    """
    serialised_identity = encode_json(identity)
    checkpoint_root = directory / CHECKPOINT_DIRECTORY_NAME
    run_directory = checkpoint_root / digest_arrays(serialised_identity)
    checkpoints = CheckpointStore(run_directory)
    if checkpoints.read_arrays(_IDENTITY_ENTRY) is not None:
        progress.record_note(Note("Resuming from the checkpoints of an earlier run.", "resumed"))
    else:
        if changed_keys := _list_nearest_differences(
            checkpoint_root, decode_json(serialised_identity)
        ):
            progress.record_note(
                Note(
                    f"Starting a new run, as the checkpoint differs in: {', '.join(changed_keys)}.",
                    "checkpoint_ignored",
                )
            )
        with explain_write_errors(directory):
            run_directory.parent.mkdir(0o700, exist_ok=True)  # checkpoints hold frames
            run_directory.mkdir(exist_ok=True)

    def save_warnings() -> None:
        """Checkpoint the warnings, since a resumed run skips the stages that issued them."""
        checkpoints.write_arrays(
            _WARNINGS_ENTRY, {_WARNINGS_ENTRY: encode_json(serialise_notes(progress.warnings))}
        )

    try:
        checkpoints.write_arrays(_IDENTITY_ENTRY, {_IDENTITY_ENTRY: serialised_identity})
        if (entry := checkpoints.read_arrays(_WARNINGS_ENTRY)) is not None:
            progress.restore_notes(read_notes(decode_json(entry[_WARNINGS_ENTRY])))
        progress.on_warnings_changed = save_warnings
        yield checkpoints
    finally:
        progress.on_warnings_changed = None
        if set(checkpoints.list_names()) <= {_IDENTITY_ENTRY, _WARNINGS_ENTRY}:
            remove_checkpoints(directory, [run_directory.name])


def _list_nearest_differences(checkpoint_root: Path, identity: dict[str, Any]) -> list[str]:
    """Return the keys in which `identity` differs from the most similar stored run."""
    differences = []
    for run_directory in checkpoint_root.glob("*"):
        with suppress(CheckpointError):  # another run's corrupt checkpoints are irrelevant
            entry = CheckpointStore(run_directory).read_arrays(_IDENTITY_ENTRY)
            stored_identity = decode_json(entry[_IDENTITY_ENTRY]) if entry else {}
            if stored_identity and ("scene" in stored_identity) == ("scene" in identity):
                differences.append(list_differences(stored_identity, identity))
    return min(differences, key=len, default=[])


def digest_pixels(frame_source: FrameSource) -> str:
    frame_digests = [
        (frame.name, digest_arrays(frame.pixels))
        for frame in frame_source.iter_frames(_DIGEST_IMAGE_SIZE)
    ]
    return digest_arrays(encode_json([frame_source.size, frame_digests]))
