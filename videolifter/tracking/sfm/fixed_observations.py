"""Observations by the fixed cameras of an existing scene, which constrain a map to that scene."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from videolifter.tracking.estimators.bundle_adjustment import Bundle

# Misalignment in the overlap is visible, and a slight deformation of the whole map is not. All
# observations of a constrained point are upweighted, so that its cameras move with it.
_WEIGHT_FACTOR = 2.5


@dataclass(frozen=True, eq=False)
class FixedObservations:
    """N observations by C fixed cameras."""

    rotations: np.ndarray
    """(C, 3, 3) camera from world."""
    centres: np.ndarray
    camera_indices: np.ndarray
    """(N,)"""
    track_ids: np.ndarray
    """(N,)"""
    rays: np.ndarray
    """(N, 2) at z = 1."""
    weights: np.ndarray
    """(N,) factors that convert an error in a ray to pixels."""

    def extend_bundle(self, bundle: Bundle, track_ids: np.ndarray) -> tuple[Bundle, np.ndarray]:
        """Append the fixed cameras to `bundle`, whose points have the sorted `track_ids`.

        Return the extended bundle, and the factor applied to each observation's weight.
        """
        is_included = np.isin(self.track_ids, track_ids)
        added_points = np.searchsorted(track_ids, self.track_ids[is_included])
        added_cameras = len(bundle.centres) + self.camera_indices[is_included]
        point_indices = np.concatenate([bundle.point_indices, added_points])
        order = np.argsort(point_indices, kind="stable")
        weight_factors = np.where(np.isin(track_ids, self.track_ids), _WEIGHT_FACTOR, 1)[
            point_indices[order]
        ]
        extended_bundle = replace(
            bundle,
            rotations=np.concatenate([bundle.rotations, self.rotations]),
            centres=np.concatenate([bundle.centres, self.centres]),
            camera_indices=np.concatenate([bundle.camera_indices, added_cameras])[order],
            point_indices=point_indices[order],
            pixels=np.concatenate([bundle.pixels, self.rays[is_included]])[order],
            weights=weight_factors
            * np.concatenate([bundle.weights, self.weights[is_included]])[order],
            is_fixed_view=order >= len(bundle.point_indices),
        )
        return extended_bundle, weight_factors
