"""Opens a URL that contains an access token in the user's browser."""

from __future__ import annotations

import tempfile
import threading
import webbrowser
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from videolifter.support.templates import render_template


@contextmanager
def open_in_browser(url: str) -> Iterator[None]:
    """Open `url` through a redirect file that only its owner can read, and delete it on exit.

    The URL itself is not passed, because all users can read a process's command line.
    """
    # A browser installed as a snap, as on Ubuntu, reads neither /tmp nor hidden directories.
    parent_directory = Path.home() if (Path.home() / "snap").is_dir() else None
    with tempfile.TemporaryDirectory(
        prefix="videolifter-viewer-", dir=parent_directory
    ) as directory:
        redirect_path = Path(directory, "open.html")
        redirect_path.write_bytes(render_template("viewer/web/redirect.html", url=url))
        # For some browsers, `webbrowser.open` blocks until the process exits.
        threading.Thread(target=webbrowser.open, args=[redirect_path.as_uri()], daemon=True).start()
        yield
