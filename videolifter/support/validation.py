"""Checks for the fields of a dataclass of settings."""

from __future__ import annotations

import math
from numbers import Integral, Real
from typing import Any

from videolifter.errors import VideoLifterError


class FieldValidation:
    """A mixin whose methods raise `invalid_argument` for a field with an invalid value."""

    def _check_choice(self, name: str, choices: tuple[str, ...]) -> None:
        if (value := getattr(self, name)) not in choices:
            raise VideoLifterError(
                f"{name} must be one of {', '.join(choices)}, not {value!r}.", "invalid_argument"
            )

    def _check_between(
        self, name: str, minimum: float, maximum: float, number_type: Any = Real
    ) -> None:
        value = getattr(self, name)
        if value is None and getattr(type(self), name) is None:
            return
        if not (
            isinstance(value, number_type) and math.isfinite(value) and minimum <= value <= maximum
        ):
            type_description = "an integer" if number_type is Integral else "a number"
            range_description = (
                f"of at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
            )
            raise VideoLifterError(
                f"{name} must be {type_description} {range_description}, not {value!r}.",
                "invalid_argument",
            )
