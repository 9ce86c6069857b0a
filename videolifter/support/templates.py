"""Jinja templates of the HTML pages, with autoescaping."""

from __future__ import annotations

from base64 import b64encode
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

_PACKAGE_DIRECTORY = Path(__file__).parents[1]

_ENVIRONMENT = Environment(
    loader=FileSystemLoader(_PACKAGE_DIRECTORY),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
)
_ENVIRONMENT.filters["base64"] = lambda data: b64encode(data).decode()


def render_template(template_path: str, **values: Any) -> bytes:
    """Render the template at `template_path`, relative to the package, as UTF-8."""
    return _ENVIRONMENT.get_template(template_path).render(values).encode(errors="backslashreplace")
