"""Assertions on the codes of errors and notes."""

from contextlib import contextmanager

import pytest

from videolifter import VideoLifterError


@contextmanager
def raises_code(code, match=None):
    """Expect a `VideoLifterError` with `code`, whose message also matches any `match` pattern."""
    with pytest.raises(VideoLifterError, match=match) as exception_info:
        yield exception_info
    assert exception_info.value.code == code, exception_info.value


def get_note_text(notes, code):
    """Return the text of the only note with `code`."""
    [text] = [note.text for note in notes if note.code == code]
    return text
