"""Packages and model weights that the base installation does not include."""

from __future__ import annotations

from importlib.util import find_spec
from pathlib import Path

from videolifter.errors import VideoLifterError

WEIGHTS_FILE, CONFIG_FILE = "model.safetensors", "config.json"


def require_packages(extra: str, purpose: str, *packages: str) -> None:
    """Raise if one of `packages`, which the optional dependency `extra` installs, is missing."""
    if missing_packages := [name for name in packages if find_spec(name) is None]:
        raise VideoLifterError(
            f"{purpose} needs {', '.join(missing_packages)}. "
            f"Run `pip install '.[{extra}]'` in your clone of VideoLifter.",
            "dependency_missing",
        )


def download_weights(model_name: str, advice: str) -> Path:
    """Download the Hugging Face model `model_name` to the cache, and return its weights file."""
    require_packages("hub", f"Downloading {model_name}", "huggingface_hub", "safetensors")
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(model_name, CONFIG_FILE)
        return Path(hf_hub_download(model_name, WEIGHTS_FILE))
    except Exception as error:  # HTTP, Xet and validation errors have no common base class
        raise VideoLifterError(
            f"Cannot download {model_name} from Hugging Face ({type(error).__name__}). "
            "Check the name and the connection, and run `hf auth login` if the model is gated. "
            f"{advice}",
            "download_failed",
        ) from error
