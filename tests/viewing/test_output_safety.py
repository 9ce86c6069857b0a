"""Exports and renders are written atomically, and contain no private paths."""

import gzip
import io
import json
import os
import resource
import shutil
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import pytest

from videolifter.cli import main

PRIVATE_NAME = "client-a7f3"
SCENE_OPTIONS = "--crop-radius 0.8 --overwrite"
RENDER_OPTIONS = "--seconds 0.2 --size 64x48 --overwrite"
COMMANDS = [
    *(
        f"export SCENE OUT/a.{format_name} {SCENE_OPTIONS}"
        for format_name in ("ply", "spz", "sog", "splat")
    ),
    *(f"export SCENE OUT/a.{format_name} {SCENE_OPTIONS}" for format_name in ("glb", "html")),
    "export SCENE OUT/a.txt --overwrite",
    "export SCENE OUT/set --format colmap --max-frames 2",
    "export SCENE OUT/set --format nerfstudio --max-frames 2",
    *(
        f"render SCENE -o OUT/a.{format_name} {RENDER_OPTIONS}"
        for format_name in ("mp4", "mov", "mkv")
    ),
    f"render SCENE -o OUT/frames {RENDER_OPTIONS}",
    f"render SCENE -o OUT/frames --depth {RENDER_OPTIONS}",
    f"render SCENE -o OUT/a.mp4 --save-cameras OUT/a.txt {RENDER_OPTIONS}",
]


def read_files(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def run_command(command, scene_directory, output_directory, max_file_bytes=resource.RLIM_INFINITY):
    """Return the exit status and the combined stdout and stderr of `command`."""
    arguments = [
        argument.replace("SCENE", str(scene_directory)).replace("OUT", str(output_directory))
        for argument in command.split()
    ]
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, original_limits[1]))
    try:
        with redirect_stdout(io.StringIO()) as output, redirect_stderr(output):
            return main([*arguments, "--quiet"]), output.getvalue()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)


def run_with_failing_writes(command, scene_directory, output_root):
    """Run `command` into `output_root/complete`, then with size limits below its largest file."""
    exit_status, message = run_command(command, scene_directory, output_root / "complete")
    assert exit_status == 0, message
    max_file_size = max(
        len(content) for content in read_files(output_root / "complete").values() if content
    )
    limited_directory = output_root / "limited"
    limited_directory.mkdir()
    for path in (output_root / "complete").glob("a.*"):
        (limited_directory / path.name).write_text("earlier output")
    initial_files = read_files(limited_directory)
    return [
        (
            *run_command(command, scene_directory, limited_directory, max_file_bytes),
            read_files(limited_directory) == initial_files,
        )
        for max_file_bytes in (max_file_size // 2, max_file_size - 1)
    ]


@pytest.fixture(scope="module")
def output_root(tmp_path_factory):
    return tmp_path_factory.mktemp(PRIVATE_NAME)


@pytest.fixture(scope="module")
def failed_runs(result_directory, output_root, library_cache):
    """Return results from a child process, since `RLIMIT_FSIZE` would also limit pytest's files."""
    shutil.copytree(result_directory.parent, output_root / PRIVATE_NAME)
    environment = os.environ | {"XDG_CACHE_HOME": str(library_cache)}
    command = [
        sys.executable,
        __file__,
        output_root / PRIVATE_NAME / result_directory.name,
        output_root,
    ]
    return json.loads(subprocess.check_output(command, env=environment))


@pytest.mark.parametrize("command", COMMANDS)
def test_failed_write_is_reported_and_changes_nothing(failed_runs, command):
    for exit_status, message, is_unchanged in failed_runs[command]:
        assert (exit_status, message.count("\n"), is_unchanged) == (1, 1, True), message
        assert "Cannot write" in message


@pytest.mark.usefixtures("failed_runs")
@pytest.mark.parametrize("command", COMMANDS)
def test_output_omits_private_directory_names(output_root, command):
    files = read_files(output_root / str(COMMANDS.index(command)) / "complete")
    assert any(files.values())
    for path, content in files.items():
        content = gzip.decompress(content) if path.suffix == ".spz" else content or b""
        assert PRIVATE_NAME.encode() not in content and b"pytest-of" not in content, path


if __name__ == "__main__":
    scene_directory, output_root = map(Path, sys.argv[1:])
    runs = {
        command: run_with_failing_writes(command, scene_directory, output_root / str(index))
        for index, command in enumerate(COMMANDS)
    }
    print(json.dumps(runs))
