"""Reconstructs a 3D Gaussian splat scene and a camera path from a monocular video.

result = videolifter.lift("video.mp4")
result.render(result.cameras[0])
result.save("out")
"""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.3.0"

__all__ = [
    "Advance", "Camera", "Comparison", "Config", "Gaussians", "Intrinsics", "Lifter", "Motion",
    "Note", "Preview", "Result", "Rigid", "TrackResult", "VideoLifterError",
    "VideoLifterWarning", "Viewer", "analyse_motion", "benchmark", "compare", "evaluate", "export",
    "extend", "film", "lift", "load", "plucker_rays", "read_realestate", "refine_scene", "scale",
    "track", "track_many", "write_realestate",
]  # fmt: skip

if TYPE_CHECKING:
    from videolifter.api import extend, lift, refine_scene, track
    from videolifter.batch.tracking import track_many
    from videolifter.config import Config
    from videolifter.errors import VideoLifterError
    from videolifter.evaluation import benchmark, evaluate
    from videolifter.evaluation.comparison import Comparison, compare
    from videolifter.exporting.exporter import export
    from videolifter.formats.cameras.realestate import read_realestate, write_realestate
    from videolifter.geometry import Camera, Intrinsics, Rigid
    from videolifter.geometry.plucker import plucker_rays
    from videolifter.motion import Motion, analyse_motion
    from videolifter.pipeline.scaling import scale
    from videolifter.pipeline.storage import load
    from videolifter.pipeline.streaming import Lifter
    from videolifter.progress import Advance, Note, Preview, VideoLifterWarning
    from videolifter.rendering.video_renderer import film
    from videolifter.scene.result import Result, TrackResult
    from videolifter.splatting import Gaussians
    from videolifter.viewer.server import Viewer
else:
    # Names are imported at first use, so that unused libraries add no start-up time.
    _MODULE_BY_NAME = {
        "extend": "api", "lift": "api", "refine_scene": "api", "track": "api",
        "Lifter": "pipeline.streaming",
        "track_many": "batch.tracking",
        "read_realestate": "formats.cameras.realestate",
        "write_realestate": "formats.cameras.realestate",
        "plucker_rays": "geometry.plucker",
        "scale": "pipeline.scaling",
        "Comparison": "evaluation.comparison", "compare": "evaluation.comparison",
        "Motion": "motion", "analyse_motion": "motion",
        "Config": "config",
        "VideoLifterError": "errors",
        "Camera": "geometry", "Intrinsics": "geometry", "Rigid": "geometry",
        "Advance": "progress", "Preview": "progress",
        "Note": "progress", "VideoLifterWarning": "progress",
        "Result": "scene.result", "TrackResult": "scene.result", "load": "pipeline.storage",
        "Gaussians": "splatting",
        "benchmark": "evaluation", "evaluate": "evaluation",
        "export": "exporting.exporter", "film": "rendering.video_renderer",
        "Viewer": "viewer.server",
    }  # fmt: skip

    def __getattr__(name: str) -> object:
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
