"""Removes paths and directory names from the content of shareable output files."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from videolifter.config import PATH_SETTINGS

PRIVATE = "<private>"

_MODEL_SETTINGS = ("weights", "metric_model")
_HUB_NAME = re.compile(r"default|\w[\w.-]*/[\w.-]+")
_PATH_ROOT = r"(?P<root>(?<![\w:/.>~-])(?:~|\.{1,2})?/(?=[^\s/]))"
_PLAIN_WORD = re.compile(r"\w+\b(?![./-]\w)")
_WORD_END = re.compile(r"(?<=\S)(?=\W|$)(?![.-]\w)")
# Words that neither end a file name or a clause, nor are followed by the start of another path.
_PLAUSIBLE_NAME = re.compile(r"""(?!.*(?:[.,:;] |\.\w{1,4} |['"] | ['"~.])).*[^\s(]""")


def redact_report(report: Mapping[str, Any], paths: Iterable[Path]) -> dict[str, Any]:
    """Return a result's `report` without paths. `paths` are those that its notes may contain."""
    paths = list(paths)
    redacted_report = dict(report)
    if "config" in report:
        redacted_report["config"] = redact_settings(report["config"])
    if "scale" in report:
        redacted_report["scale"] = redact_report(redact_settings(report["scale"]), paths)
    if "notes" in report:
        redacted_report["notes"] = [redact_text(text, paths) for text in report["notes"]]
    if "coded_notes" in report:
        redacted_report["coded_notes"] = [
            record | {"text": redact_text(record["text"], paths)}
            for record in report["coded_notes"]
        ]
    if "inputs" in report:
        redacted_report["inputs"] = [redact_report(record, paths) for record in report["inputs"]]
    return redacted_report


def redact_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Replace the value of each path in `settings`, unless it names a model on Hugging Face."""
    redacted_settings = dict(settings)
    for name in PATH_SETTINGS:
        if value := settings.get(name):
            is_hub_name = _HUB_NAME.fullmatch(str(value)) and not os.path.exists(value)
            if not (name in _MODEL_SETTINGS and is_hub_name):
                redacted_settings[name] = PRIVATE
    return redacted_settings


def redact_text(text: str, paths: Iterable[str | os.PathLike[str]]) -> str:
    """Reduce each path in `text` to its file name, and a directory to `<private>`.

    `paths` are also recognised where they are relative, or do not exist and contain spaces.
    """
    path_variants = {variant for path in paths for variant in _list_path_variants(Path(path))}
    directories = {str(parent) for variant in path_variants for parent in Path(variant).parents}
    top_level_names = {name for name in directories - {".", "/"} if "/" not in name[1:]}
    prefixes = [
        rf"(?<![\w/.~-]){re.escape(name)}/" for name in sorted(top_level_names, reverse=True)
    ]
    start_pattern, position = re.compile("|".join([_PATH_ROOT, *prefixes])), 0
    while match := start_pattern.search(text, position):
        end_index, replacement = _find_directory_end(text, match, directories, path_variants)
        text = text[: match.start()] + replacement + text[end_index:]
        position = match.start() + len(replacement)
    return text


def _list_path_variants(path: Path) -> list[str]:
    expanded_path = path.expanduser()
    absolute_path, real_path = os.path.abspath(expanded_path), os.path.realpath(expanded_path)
    return [str(path), str(expanded_path), absolute_path, real_path, os.path.relpath(absolute_path)]


def _find_directory_end(
    text: str, start_match: re.Match[str], directories: set[str], path_variants: set[str]
) -> tuple[int, str]:
    """Return the end in `text` of the directories at `start_match`, and their replacement.

    The known paths and the file system separate a name with spaces from the words after it.
    """

    def is_directory(path: str) -> bool:
        return path in directories or os.path.isdir(os.path.expanduser(path))

    def is_entry(path: str) -> bool:
        return (
            path in path_variants or is_directory(path) or os.path.lexists(os.path.expanduser(path))
        )

    end_index = start_match.end()
    while True:
        parent = text[start_match.start() : end_index]
        name, slash, _ = text[end_index:].partition("/")
        if slash and name and (" " not in name or is_directory(parent + name)):
            end_index += len(name) + 1
            continue
        candidates = [name[: match.end()] for match in _WORD_END.finditer(name)]
        entry = next(
            (candidate for candidate in reversed(candidates) if is_entry(parent + candidate)), None
        )
        if entry and is_directory(parent + entry):
            return end_index + len(entry), PRIVATE
        # A directory's name may also be a word of the text, as in "frames/s".
        if (
            end_index == start_match.end()
            and not entry
            and not start_match["root"]
            and _PLAIN_WORD.match(name)
        ):
            return end_index, start_match[0]
        if entry or not (slash and _PLAUSIBLE_NAME.fullmatch(name)):
            return end_index, start_match[0] if start_match[
                "root"
            ] and end_index == start_match.end() else ""
        end_index += len(name) + 1
