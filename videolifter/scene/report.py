"""The typed form of a result's report. Field names are the keys of `report.json`.

A field that is None is absent from the serialised form.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from videolifter.config import Config, Preset
from videolifter.progress import Note, read_notes, serialise_notes


@dataclass(frozen=True, kw_only=True)
class _Record:
    extra: dict[str, Any] = field(default_factory=dict)
    """The keys that have no field, which are serialised unchanged."""

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Parse the serialised `values`."""
        field_names = {definition.name for definition in fields(cls)} - {"extra"}
        field_values = {name: _parse_field(name, values) for name in field_names & values.keys()}
        if "notes" in field_values:
            field_names.add("coded_notes")
        return cls(
            **field_values,
            extra={key: value for key, value in values.items() if key not in field_names},
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the serialised form."""
        values: dict[str, Any] = {}
        for name, value in vars(self).items():
            if value is not None and name != "extra":
                values |= _serialize_field(name, value)
        return values | self.extra


@dataclass(frozen=True)
class StoredSettings:
    """The settings of a finished run that later operations depend on."""

    preset: Preset
    start: float | None
    end: float | None
    numbered_from: int | None
    has_masks: bool
    has_poses: bool
    has_fixed_poses: bool

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> StoredSettings:
        """Parse a report's `config`, which lacks any setting that its release did not have."""
        return cls(
            preset=config.get("preset", Config.preset),
            start=config.get("start"),
            end=config.get("end"),
            numbered_from=config.get("numbered_from"),
            has_masks=bool(config.get("masks")),
            has_poses=bool(config.get("poses")),
            has_fixed_poses=config.get("without") == "poses",
        )


@dataclass(frozen=True, kw_only=True)
class RunRecord(_Record):
    """The fields that a report has both at its top level and for each input."""

    config: dict[str, Any] | None = None
    frame_size: list[int] | None = None
    picture: list[int] | None = None
    """The crop box: left, top, width and height."""
    seconds: dict[str, float] | None = None
    total_seconds: float | None = None
    details: dict[str, Any] | None = None

    @property
    def settings(self) -> StoredSettings:
        return StoredSettings.from_config(self.config or {})

    @property
    def preset(self) -> Preset:
        """The preset of the last refinement, or else that of the run."""
        return (self.details or {}).get("preset", self.settings.preset)

    @property
    def training_pixel_count(self) -> int:
        """The pixel count of one training image, or 1 if no scene was trained."""
        return math.prod((self.details or {}).get("working_size", [1]))


@dataclass(frozen=True, kw_only=True)
class InputRecord(RunRecord):
    """One input's run, and the mapping from its frames to those of the result."""

    first_index: int = 0
    last_index: int | None = None
    index_offset: int = 0
    time_offset: float = 0.0
    name_prefix: str = ""

    def contains_frame(self, index: int) -> bool:
        """Return whether the result's frame `index` belongs to this input."""
        return self.first_index <= index and (self.last_index is None or index <= self.last_index)


@dataclass(frozen=True, kw_only=True)
class ScaleRecord(_Record):
    """The factor that made the unit of length a metre, and the measurement that it came from."""

    factor: float = 1.0
    camera_distance: list[float] | None = None
    frames: int | None = None
    disagreement: float | None = None
    metric_depth_unit: float | None = None
    metric_model: str | None = None
    notes: list[Note] | None = None


@dataclass(frozen=True, kw_only=True)
class RefinementRecord(_Record):
    """One run of `refine`."""

    videolifter_version: str | None = None
    config: dict[str, Any] | None = None
    seconds: dict[str, float] | None = None
    total_seconds: float | None = None
    initial_gaussian_count: int | None = None
    gaussian_count: int | None = None


@dataclass(frozen=True, kw_only=True)
class Report(RunRecord):
    """The run keys of `report.json`."""

    videolifter_version: str | None = None
    notes: list[Note] | None = None
    frames_used: list[int] | None = None
    scale: ScaleRecord | None = None
    inputs: list[InputRecord] | None = None
    """Only in an extended result. `input_records` applies to any result."""
    refinements: list[RefinementRecord] | None = None
    evaluation: dict[str, Any] | None = None
    """The protocol and the withheld frames, in a result of `evaluate`."""

    @property
    def input_records(self) -> list[InputRecord]:
        """One for each input. The top level of a report with one input is that input's record."""
        if self.inputs:
            return self.inputs
        names = (definition.name for definition in fields(RunRecord) if definition.name != "extra")
        return [InputRecord(**{name: getattr(self, name) for name in names})]

    def replace_details(self, input_index: int, details: dict[str, Any]) -> Report:
        """Return a copy with the `details` of one input. The top level repeats the first's."""
        inputs = self.inputs and [
            replace(record, details=details) if index == input_index else record
            for index, record in enumerate(self.inputs)
        ]
        return replace(self, inputs=inputs, details=self.details if input_index else details)

    @property
    def withheld_names(self) -> dict[int, str]:
        """The name of each frame of the first input that `evaluate` withheld, by frame index."""
        frames = (self.evaluation or {}).get("withheld", ())
        return {frame["index"]: frame["name"] for frame in frames}


def _parse_field(name: str, values: Mapping[str, Any]) -> Any:
    match name:
        case "notes":
            return read_notes(values)
        case "scale":
            return ScaleRecord.from_dict(values[name])
        case "inputs":
            return [InputRecord.from_dict(record) for record in values[name]]
        case "refinements":
            return [RefinementRecord.from_dict(record) for record in values[name]]
        case _:
            return values[name]


def _serialize_field(name: str, value: Any) -> Mapping[str, Any]:
    match name:
        case "notes":
            return serialise_notes(value)
        case "scale":
            return {name: value.to_dict()}
        case "inputs" | "refinements":
            return {name: [record.to_dict() for record in value]}
        case _:
            return {name: value}
