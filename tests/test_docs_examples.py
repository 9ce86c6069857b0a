"""Runs the examples in README.md and the user docs unchanged, on small generated inputs.

Test doubles replace downloads (LPIPS, MASt3R, the metric model, viewer libraries), Ray and the
browser.
"""

import re
import shlex
import shutil
import textwrap
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import get_args

import numpy as np
import pytest
from PIL import Image

import videolifter
from tests.presets import shorten_presets
from videolifter.cli import main
from videolifter.cli.commands import build_parser
from videolifter.config import Preset
from videolifter.evaluation.datasets.published import PUBLISHED_DATASETS
from videolifter.formats.video import write_video
from videolifter.lifting.optimisation.budgets import CPU_BUDGETS, GPU_BUDGETS
from videolifter.priors.sparse import SparsePoints
from videolifter.support.processes import Outcome
from videolifter.synthetic import Room, arc

REPOSITORY = Path(__file__).parents[1]
DEVELOPER_PAGES = ("architecture.md", "contributing.md")
PAGES = [
    REPOSITORY / "README.md",
    *(page for page in sorted(REPOSITORY.glob("docs/*.md")) if page.name not in DEVELOPER_PAGES),
]
CODE_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)

# The placeholders in synopses that denote an enumerated value.
PLACEHOLDER_VALUES = {"COMMAND": "reconstruct", "DATASET": "co3d"}

FRAME_SIZE, FRAME_COUNT = (96, 72), 121
CO3D_SCENE = "34_1403_4393"


def extract_examples():
    """Return the Python blocks by location, the blocks' command lines, and the prose's synopses."""
    python_blocks, commands, synopses = {}, set(), set()
    for page in PAGES:
        text = page.read_text("utf-8")
        for match in CODE_BLOCK.finditer(text):
            if match[1] == "python":
                line_number = text.count("\n", 0, match.start()) + 1
                python_blocks[f"{page.name}:{line_number}"] = textwrap.dedent(match[2])
            else:
                commands.update(re.findall(r"^ *videolifter (.*?) *(?:#.*)?$", match[2], re.M))
        synopses.update(re.findall(r"`videolifter\s+([^`]+)`", CODE_BLOCK.sub("", text)))
    return python_blocks, sorted(commands), sorted(synopses)


PYTHON_BLOCKS, COMMANDS, SYNOPSES = extract_examples()


class ThreadWorkers(ThreadPoolExecutor):
    """Replaces `RayWorkers`, which tests/distributed runs on a real cluster."""

    capacity, gpus_per_task, cpus_per_task = 1, 0, 1

    def __init__(self, use_gpu, task_count):
        super().__init__(1)


class ConstantDepthModel:
    """Replaces `MetricDepthModel`, whose default weights are a download."""

    def __init__(self, name, device):
        self.name = name

    def predict_depth(self, pixels):
        return np.full(pixels.shape[:2], 3.0)


def run_jobs_inline(jobs, *_):
    for key, task in jobs:
        yield key, Outcome.from_call(task)


def raise_keyboard_interrupt():
    raise KeyboardInterrupt


@pytest.fixture(scope="module", autouse=True)
def shortened_presets():
    with shorten_presets(
        get_args(Preset),
        (CPU_BUDGETS, GPU_BUDGETS),
        step_count=40,
        seed_count=1000,
        max_gaussians=2000,
        node_steps=1,
    ):
        yield


@pytest.fixture(scope="module")
def cameras():
    return arc(videolifter.Intrinsics.centred(*FRAME_SIZE, focal=85), FRAME_COUNT, degrees=20)


@pytest.fixture(scope="module")
def renderings(cameras):
    room = Room()
    return [room.render(camera) for camera in cameras]


@pytest.fixture(scope="module")
def input_paths(cameras, renderings, tmp_path_factory):
    """Return the generated file or directory for each path that an example reads."""
    directory = tmp_path_factory.mktemp("inputs")
    for name in ("clips", "frames", "maps", "masks"):
        (directory / name).mkdir(parents=True)
    short_clip_slice = slice(0, None, 24)
    slice_by_video = {
        "clips/a": short_clip_slice,
        "clips/b": slice(None, None, -12),
        "long": slice(None),
    }
    for name, frame_slice in slice_by_video.items():
        frames = [rendering.colour for rendering in renderings[frame_slice]]
        write_video(directory / f"{name}.mp4", frames, FRAME_SIZE, 10)
    for index, rendering in enumerate(renderings[short_clip_slice]):
        Image.fromarray(rendering.colour).save(directory / f"frames/{index:03d}.png")
        np.save(directory / f"maps/{index:03d}.npy", rendering.depth)
    for scene_path in ("data/fox", f"co3d/apple/{CO3D_SCENE}", "tanks/Barn"):
        shutil.copytree(directory / "frames", directory / scene_path / "images")
    (directory / "list.txt").write_text(f"{directory / 'clips/a.mp4'}\n")
    mask = Image.new("L", FRAME_SIZE, 255)
    mask.paste(0, (0, 0, 8, 8))
    for index in range(len(renderings[short_clip_slice])):
        mask.save(directory / f"masks/{index:03d}.png")
    posed_cameras = [
        replace(camera, index=index, timestamp=index / 10)
        for index, camera in enumerate(cameras[short_clip_slice])
    ]
    videolifter.write_realestate(directory / "cameras.txt", posed_cameras)
    videolifter.lift(directory / "clips/a.mp4").save(directory / "scene")
    names_by_source = {
        "clips/a.mp4": ("garden.mp4", "walk.mp4", "clip.mp4", "generated.mp4"),
        "clips/b.mp4": ("more.mp4",),
        "long.mp4": ("long.mp4",),
        "clips": ("clips/",),
        "frames": ("frames", "FRAMES"),
        "maps": ("maps",),
        "masks": ("masks",),
        "list.txt": ("clips.txt", "more.txt"),
        "data": ("DATA",),
        "co3d": ("ROOT", "~/data/co3d"),
        "tanks": ("data/Tanks",),
        "cameras.txt": ("cameras.txt", "walk.txt"),
        "scene": ("garden-scene", "room-scene", "garden-cameras", "walk"),
    }
    return {name: directory / source for source, names in names_by_source.items() for name in names}


@pytest.fixture
def replace_external_resources(monkeypatch):
    """Replace downloads, Ray and the browser, and reduce CO3D to one scene."""
    replacements = {
        "viewer.libraries._read_cached_package": lambda _: defaultdict(bytes, LICENSE=b"licence"),
        "viewer.browser.open_in_browser": nullcontext,
        # `view` waits on this event until Ctrl-C.
        "cli.sharing.threading": SimpleNamespace(
            Event=lambda: SimpleNamespace(wait=raise_keyboard_interrupt)
        ),
        "distributed.workers.connect_to_cluster": nullcontext,
        "distributed.workers.RayWorkers": ThreadWorkers,
        "evaluation.scoring.download_vgg_weights": Path,
        "evaluation.prerequisites.download_vgg_weights": Path,
        "evaluation.metrics.perceptual.Lpips": lambda *_: lambda *_, **__: 0.5,
        "pipeline.scaling.metres.MetricDepthModel": ConstantDepthModel,
        "pipeline.scaling.depth_model.digest_depth_model": str,
        "priors.mast3r.Mast3r.locate_checkpoint": lambda _: Path(__file__),
        "priors.mast3r.Mast3r.load_checkpoint": lambda *_: SparsePoints(),
        # A subprocess would have neither these replacements nor the shortened presets.
        "evaluation.suite.run_isolated": lambda task, callback: task(callback),
        "batch.tracking.run_in_processes": run_jobs_inline,
    }
    for name, replacement in replacements.items():
        monkeypatch.setattr(f"videolifter.{name}", replacement)
    co3d = PUBLISHED_DATASETS["co3d"]._replace(frame_counts={CO3D_SCENE: 6})
    monkeypatch.setitem(PUBLISHED_DATASETS, "co3d", co3d)


@pytest.fixture
def copy_inputs(input_paths, replace_external_resources, tmp_path, monkeypatch):
    """Change to an empty directory, and return a function that copies named inputs into it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))

    def copy_named_inputs(names):
        for name in input_paths.keys() & names:
            source = input_paths[name]
            (shutil.copytree if source.is_dir() else shutil.copy)(source, Path(name).expanduser())

    return copy_named_inputs


def test_examples_are_extracted():
    assert len(PYTHON_BLOCKS) >= 10 and len(COMMANDS) >= 20 and SYNOPSES


@pytest.mark.parametrize("command", COMMANDS)
def test_command_runs(command, copy_inputs, input_paths, capfd):
    arguments = shlex.split(command)
    output_name = str(getattr(build_parser().parse_args(arguments), "output", None))
    copy_inputs(set(arguments) - {output_name})
    if "--camera-distance" in arguments:  # the example refers to frame 120
        shutil.copy(input_paths["long.mp4"], "walk.mp4")
    assert main(arguments) == 0, capfd.readouterr().err


@pytest.mark.parametrize("synopsis", SYNOPSES)
def test_synopsis_parses(synopsis):
    arguments = [PLACEHOLDER_VALUES.get(argument, argument) for argument in shlex.split(synopsis)]
    if len(arguments) == 1:  # only a command's name
        arguments.append("--help")
    try:
        build_parser().parse_args(arguments)
    except SystemExit as system_exit:
        assert system_exit.code == 0


@pytest.mark.filterwarnings("ignore::videolifter.VideoLifterWarning")
@pytest.mark.parametrize("location", PYTHON_BLOCKS)
def test_python_example_runs(location, copy_inputs, input_paths, renderings):
    source = PYTHON_BLOCKS[location]
    copy_inputs(re.findall(r'"(.*?)"', source))
    with videolifter.Viewer() as viewer:
        # The names that the surrounding text or an earlier example defines.
        namespace = {
            "videolifter": videolifter,
            "result": videolifter.load(input_paths["garden-scene"]),
            "camera": (rendering.colour for rendering in renderings[:100]),
            "viewer": viewer,
            "input": lambda prompt: "",
        }
        exec(compile(source, location, "exec"), namespace | {"__name__": "__main__"})
