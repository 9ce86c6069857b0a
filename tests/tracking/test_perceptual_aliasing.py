"""A pose graph of two passes along a repetitive structure, with loop edges only at the ends."""

import numpy as np

from videolifter.geometry import Similarity
from videolifter.tracking.estimators.pose_graph import Sim3Poses, concatenate_edges
from videolifter.tracking.loops.perceptual_aliasing import find_aliased_segment

FRAME_IDS = np.arange(40)
SEGMENT_MASK = (FRAME_IDS >= 27) & (FRAME_IDS < 33)
X_POSITIONS = 0.3 * np.minimum(FRAME_IDS, 39 - FRAME_IDS)
TRUE_POSES = Sim3Poses(
    np.tile(np.eye(3), (40, 1, 1)),
    np.c_[X_POSITIONS, 0 * X_POSITIONS, 0.2 * (FRAME_IDS >= 20)],
    np.ones(40),
)
PERIOD_TRANSLATION = Similarity(1, np.eye(3), np.array([0.5, 0, 0]))
ALIASED_POSES = TRUE_POSES.transform_frames(SEGMENT_MASK, PERIOD_TRANSLATION)
CORRECTION = Similarity(1, np.eye(3), -PERIOD_TRANSLATION.translation)


def build_accepted_edges(poses, boundary_weight=100):
    odometry = poses.compute_edges(np.c_[FRAME_IDS[:-1], FRAME_IDS[1:]], np.full(39, 500.0))
    odometry.weights[odometry.crosses_cut(SEGMENT_MASK)] = boundary_weight
    loop_pairs = np.array([(0, 39), (4, 35), (14, 25)])
    return concatenate_edges(odometry, poses.compute_edges(loop_pairs, np.full(3, 500.0)))


def build_loop_candidates(poses):
    return poses.compute_edges(np.array([(11, 28), (10, 29), (8, 31)]), np.full(3, 50.0))


def test_aliased_segment_is_detected():
    aliased_mask = find_aliased_segment(
        ALIASED_POSES,
        FRAME_IDS,
        build_accepted_edges(ALIASED_POSES),
        build_loop_candidates(TRUE_POSES),
        CORRECTION,
    )
    assert aliased_mask.tolist() == SEGMENT_MASK.tolist()


def test_aliased_candidates_are_rejected():
    assert (
        find_aliased_segment(
            TRUE_POSES,
            FRAME_IDS,
            build_accepted_edges(TRUE_POSES),
            build_loop_candidates(ALIASED_POSES),
            PERIOD_TRANSLATION,
        )
        is None
    )


def test_strongly_weighted_discontinuity_is_preserved():
    assert (
        find_aliased_segment(
            ALIASED_POSES,
            FRAME_IDS,
            build_accepted_edges(ALIASED_POSES, 400),
            build_loop_candidates(TRUE_POSES),
            CORRECTION,
        )
        is None
    )
