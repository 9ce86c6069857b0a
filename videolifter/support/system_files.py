"""The names of files that operating systems and file managers create in users' directories."""

from __future__ import annotations

_SYSTEM_NAMES = frozenset(
    (".ds_store", "thumbs.db", "ehthumbs.db", "desktop.ini", "lost+found", "__macosx", "@eadir")
)


def is_system_name(name: str) -> bool:
    return name.lower() in _SYSTEM_NAMES


def is_ignored_name(name: str) -> bool:
    """Return whether `name`, an entry of an input directory, is hidden or a system file."""
    return name.startswith(".") or is_system_name(name)
