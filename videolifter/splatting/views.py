"""Target images of one size with their cameras, in the kernels' layout."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from videolifter.geometry import Intrinsics, Rigid
from videolifter.splatting import layout

_MAX_BACKGROUND_GREY, _GOLDEN_RATIO = 230, 1.618034


class Views:
    """Training updates `records` in place: each view's pose, its gains and their moments."""

    def __init__(
        self,
        intrinsics: Intrinsics,
        records: np.ndarray,
        images: Iterable[Tensor | None],
        device: torch.device,
        spare_capacity: int = 0,
    ) -> None:
        """Store `images`, which are (4, H, W) uint8: red, green, blue and loss weight.

        A fifth plane is alpha, by which the colours are premultiplied. The image of an unused view
        may be None. Storage is reserved for `spare_capacity` more views.
        """
        shape = (
            len(records) + spare_capacity,
            layout.TARGET_PLANES,
            intrinsics.height,
            intrinsics.width,
        )
        self._storage = torch.empty(shape, dtype=torch.uint8, device=device)
        self.intrinsics, self.records = intrinsics, records[:0]
        self._alphas: dict[int, Tensor] = {}
        self.background_greys: dict[int, int] = {}
        """For each view with alpha, the grey level that its image is composited over."""
        self.append_views(records, images)

    @property
    def spare_capacity(self) -> int:
        return len(self._storage) - len(self)

    def append_views(self, records: np.ndarray, images: Iterable[Tensor | None]) -> None:
        """Add views. A record's intrinsics may differ from the shared ones, except in size."""
        self.images = self._storage[: len(self) + len(records)]
        for view_index, image in zip(range(len(self), len(self.images)), images, strict=True):
            if image is None:
                continue
            self.images[view_index].copy_(image[: layout.TARGET_PLANES])
            if len(image) > layout.TARGET_PLANES:
                self._alphas[view_index] = image[-1].to(self.images.device, copy=True)
                # Adjacent views get very different greys, so only empty space matches them all.
                fraction = view_index * _GOLDEN_RATIO % 1
                self.background_greys[view_index] = round(_MAX_BACKGROUND_GREY * fraction)
                background = self._compute_background(view_index, self._alphas[view_index])
                self.images[view_index, :3] += background
        self.records = np.concatenate([self.records, records])

    def __len__(self) -> int:
        return len(self.records)

    @property
    def gains(self) -> np.ndarray:
        """(V, 3) float32 exposure gains: a view's image is its gains × its rendering."""
        return self.records["gain"].copy()

    @property
    def losses(self) -> np.ndarray:
        """(V,) the loss of each view's latest step."""
        return self.records["loss"].copy()

    def divide_gains(self, divisor: np.ndarray, *, include_priors: bool = False) -> None:
        """Divide all gains by a (3,) `divisor`, and optionally their regularisation targets."""
        self.records["gain"] /= divisor
        if include_priors:
            self.records["gain_prior"] /= divisor

    def get_image(self, view_index: int, stride: int = 1) -> Tensor:
        """Return the view's target image at every `stride`-th pixel."""
        return self._subsample_planes(self.images[view_index], stride)

    def get_source_image(self, view_index: int, stride: int = 1) -> Tensor:
        """Return the image as `append_views` takes it: with any alpha, and no background."""
        image = self.get_image(view_index, stride)
        if view_index not in self._alphas:
            return image
        alpha = self._subsample_planes(self._alphas[view_index], stride)
        return torch.cat(
            [image[:3] - self._compute_background(view_index, alpha), image[3:], alpha[None]]
        )

    def get_foreground(self, view_index: int, stride: int = 1) -> Tensor:
        """Return the image over black, with its weights multiplied by any alpha."""
        image = self.get_source_image(view_index, stride)
        if view_index not in self._alphas:
            return image
        return torch.cat([image[:3], (image[3:4].int() * image[4:] // 255).byte()])

    def _subsample_planes(self, planes: Tensor, stride: int) -> Tensor:
        intrinsics = self.intrinsics.subsample_pixels(stride)
        return planes[..., ::stride, ::stride][..., : intrinsics.height, : intrinsics.width]

    def _compute_background(self, view_index: int, alpha: Tensor) -> Tensor:
        return ((255 - alpha).int() * self.background_greys[view_index] // 255).byte()

    def get_sampled_record(
        self, view_index: int, stride: int, phase: tuple[int, int] = (0, 0)
    ) -> np.ndarray:
        """Return the `VIEW` that renders every `stride`-th pixel exactly as in the full image."""
        record = self.records[[view_index]].reshape(())
        full_intrinsics = Intrinsics(
            self.intrinsics.width, self.intrinsics.height, *record["pinhole"].tolist()
        )
        intrinsics = full_intrinsics.subsample_pixels(stride, phase)
        record["pinhole"] = intrinsics.fx, intrinsics.fy, intrinsics.cx, intrinsics.cy
        record["dilation"] /= stride**2
        return record

    def get_pose(self, view_index: int) -> Rigid:
        record = self.records[view_index]
        # Thousands of float32 updates leave the matrix slightly non-orthogonal.
        left_vectors, _, right_vectors = np.linalg.svd(record["rotation"].astype(np.float64))
        return Rigid(left_vectors @ right_vectors, record["translation"].astype(np.float64))

    def set_pose(self, view_index: int, cam_from_world: Rigid) -> None:
        self.records["rotation"][view_index] = cam_from_world.rotation
        self.records["translation"][view_index] = cam_from_world.translation

    def get_phase_counts(self, stride: int) -> np.ndarray:
        """Return the phase counts in x and y. Pixels beyond the last full stride add phases."""
        return stride + np.array([self.intrinsics.width, self.intrinsics.height]) % stride

    def validate_steps(self, steps: np.ndarray) -> np.ndarray:
        """Return `steps` as a contiguous array. Raise IndexError if one is out of bounds."""
        if not ((steps["view"] >= 0) & (steps["view"] < len(self))).all():
            raise IndexError(f"a step's view index is outside 0 to {len(self) - 1}")
        stride = int(steps["stride"].max(initial=1))
        if (steps["stride"] != stride).any() or stride > min(
            self.intrinsics.width, self.intrinsics.height
        ):
            raise IndexError(
                f"all steps need one stride within the image size, got {np.unique(steps['stride'])}"
            )
        if not ((steps["phase"] >= 0) & (steps["phase"] < self.get_phase_counts(stride))).all():
            raise IndexError(f"a step's phase samples pixels outside the image at stride={stride}")
        return np.ascontiguousarray(steps, layout.STEP)
