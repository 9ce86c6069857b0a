"""The fragment builder, the joint optimiser and the hierarchical aligner."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["LiftedScene", "SceneBuilder", "check_config"]

if TYPE_CHECKING:
    from videolifter.lifting.scene_builder import LiftedScene, SceneBuilder, check_config
else:
    # Lazy, because `scene_builder` imports the video and tracking libraries; `pipeline` does not.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.scene_builder"), name)
