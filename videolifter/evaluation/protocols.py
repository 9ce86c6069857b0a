"""The protocols for splitting and scoring frames. Their scores are not comparable."""

from __future__ import annotations

from dataclasses import dataclass, replace

from videolifter.errors import VideoLifterError

_WITHHOLDING_PERIOD = 8


@dataclass(frozen=True)
class EvaluationProtocol:
    name: str
    half_withheld_scene_names: tuple[str, ...] = ()
    """Names of the scenes in which every second frame is withheld."""
    max_width: int | None = None
    """Wider frames are downscaled to this width in pixels."""
    pads_ssim: bool = False
    """Whether SSIM zero-pads the image."""
    centres_lpips: bool = True
    """Whether LPIPS receives images in [-1, 1], as it expects, or in [0, 1]."""
    normalises_trajectory: bool = False
    """Whether the reference's positions are first scaled to a Frobenius norm of 1."""
    splits_by_name: bool = False
    """Whether the split is that of 3DGS: the reference model's images by name, from the first."""
    uses_reference_poses: bool = False
    """Whether all poses come from the reference, instead of being estimated from the frames."""

    def select_withheld_positions(self, scene_name: str, frame_count: int) -> range:
        """Return the positions of the withheld frames among `frame_count` ordered frames."""
        period = (
            2
            if scene_name.rpartition("/")[2].casefold() in self.half_withheld_scene_names
            else _WITHHOLDING_PERIOD
        )
        return range(0 if self.splits_by_name else period // 2, frame_count, period)

    def get_frame_size(self, size: tuple[int, int]) -> tuple[int, int]:
        width, height = size
        if self.max_width is None or width <= self.max_width:
            return size
        return self.max_width, height * self.max_width // width


STANDARD_PROTOCOL = EvaluationProtocol("standard")
PUBLISHED_PROTOCOL = EvaluationProtocol(
    "published", ("family",), 1600, pads_ssim=True, centres_lpips=False, normalises_trajectory=True
)
GAUSSIAN_SPLATTING_PROTOCOL = EvaluationProtocol(
    "3dgs", (), 1600, pads_ssim=True, centres_lpips=False, splits_by_name=True
)


def get_protocol(name: str, uses_reference_poses: bool = False) -> EvaluationProtocol:
    for protocol in (STANDARD_PROTOCOL, PUBLISHED_PROTOCOL, GAUSSIAN_SPLATTING_PROTOCOL):
        if protocol.name == name:
            return replace(protocol, uses_reference_poses=uses_reference_poses)
    raise VideoLifterError(
        f"protocol must be 3dgs, standard or published, not {name!r}.", "invalid_argument"
    )
