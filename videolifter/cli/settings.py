"""An option for each field of a dataclass such as `Config`, with its docstring as the help."""

from __future__ import annotations

import argparse
import ast
import inspect
import re
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import fields
from functools import cache
from itertools import pairwise
from typing import Any, Literal, get_args, get_origin, get_type_hints

from videolifter.config import Config

Command = Callable[[argparse.Namespace], None]

ALL_SETTINGS = tuple(field.name for field in fields(Config))

_METAVARS = {
    "time_limit": "SECONDS", "max_size": "PIXELS", "masks": "DIR", "start": "TIME", "end": "TIME",
    "focal": "PIXELS", "fov": "DEGREES", "poses": "PATH", "weights": "PATH", "depth": "DIR",
    "crop_radius": "R", "crop_box": ("X0", "Y0", "Z0", "X1", "Y1", "Z1"), "seconds": "SECONDS",
    "path": "capture|orbit|FILE", "fps": "N", "input": "PATH", "path_start": "FRAME",
    "path_scale": "S", "save_cameras": "FILE", "metric_depth": "DIR", "metric_depth_unit": "METRES",
    "metric_model": "default|NAME|DIR", "camera_distance": ("I", "J", "METRES"),
    "numbered_from": "0|1",
}  # fmt: skip


def add_settings(parser: argparse.ArgumentParser, names: Collection[str], **defaults: Any) -> None:
    add_options(parser, Config, names, **defaults)


def add_options(
    parser: argparse.ArgumentParser, options_type: Any, names: Collection[str] = (), **defaults: Any
) -> None:
    group, type_hints = parser.add_argument_group("settings"), _get_type_hints(options_type)
    for name in names or type_hints:
        default = defaults.get(name, getattr(options_type, name))
        help_text = _read_field_docstrings(options_type)[name].replace("`", "").replace("%", "%%")
        group.add_argument(
            f"--{name.replace('_', '-')}",
            default=default,
            help=help_text
            if default is None or default is False
            else f"{help_text} (default: {default})",
            **_get_parser_options(name, type_hints[name]),
        )


def get_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    return get_options(arguments, Config)


def get_options(arguments: argparse.Namespace, options_type: Any) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(arguments).items()
        if name in _get_type_hints(options_type)
    }


_get_type_hints = cache(get_type_hints)


def _get_parser_options(name: str, type_hint: Any) -> dict[str, Any]:
    value_type = get_args(type_hint)[0] if type(None) in get_args(type_hint) else type_hint
    if get_origin(value_type) is Literal:
        return {"choices": get_args(value_type)}
    if value_type is bool:
        return {"action": "store_true"}
    if value_type == tuple[int, int]:
        return {"type": _parse_size, "metavar": "WIDTHxHEIGHT"}
    if get_origin(value_type) is Sequence:
        return {"action": "append", "metavar": _METAVARS[name]}
    if get_origin(value_type) is tuple:
        return {"type": float, "nargs": len(get_args(value_type)), "metavar": _METAVARS[name]}
    return {"type": value_type, "metavar": _METAVARS.get(name, "N" if value_type is int else None)}


def _parse_size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d+)[xX×](\d+)", text)):
        raise argparse.ArgumentTypeError(f"expected WIDTHxHEIGHT, like 1280x720, not {text!r}")
    return int(match[1]), int(match[2])


@cache
def _read_field_docstrings(options_type: type) -> dict[str, str]:
    """Return the fields' docstrings from the source, since Python does not keep them."""
    return {
        ast.unparse(field.target): ast.literal_eval(next_statement.value)
        for node in ast.parse(inspect.getsource(sys.modules[options_type.__module__])).body
        if isinstance(node, ast.ClassDef) and node.name == options_type.__name__
        for field, next_statement in pairwise(node.body)
        if isinstance(field, ast.AnnAssign) and isinstance(next_statement, ast.Expr)
    }
