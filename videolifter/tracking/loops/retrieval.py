"""Image retrieval in O(n log n), with a vocabulary tree built from the input's own descriptors.

Hierarchical k-means partitions the descriptors into small leaves. Each descriptor votes for the
keyframe of its nearest neighbour in its leaf, excluding keyframes that are close in time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import chain

import numpy as np
from scipy.sparse import coo_array

from videolifter.tracking.frontend.features import Features, dequantise_descriptors

_DESCRIPTORS_PER_FRAME = 700
_MAX_LEAF_SIZE, _BRANCHING_FACTOR, _KMEANS_SAMPLE_SIZE = 1000, 16, 2000
_MIN_SIMILARITY = 0.9
_MIN_VOTE_COUNT = 5
_RESULTS_PER_FRAME = 2

_PairFilter = Callable[[np.ndarray], np.ndarray]
"""Maps the (N,) frames of N descriptors to an (N, N) mask of the pairs that may vote."""


def retrieve_loop_pairs(
    features: dict[int, Features], exclusion_radii: np.ndarray, seed: int
) -> list[tuple[int, int]]:
    """Pair each keyframe of `features` with its most similar ones, the earlier id first.

    `exclusion_radii` is the number of keyframes before and after each one that are covisible.
    """
    keyframe_ids = list(features)

    def create_filter(radii: np.ndarray) -> _PairFilter:
        return lambda frame_indices: (
            np.abs(frame_indices - frame_indices[:, None]) > radii[frame_indices, None]
        )

    # Frames just outside the radius would outvote a revisit, so a second vote uses a larger radius.
    filters = [
        create_filter(radii.astype(np.int32))
        for radii in (exclusion_radii, 3 * exclusion_radii + 5)
    ]
    pairs = _retrieve_pairs(list(features.values()), filters, seed)
    return [
        (keyframe_ids[first_index], keyframe_ids[second_index])
        for first_index, second_index in pairs
    ]


def retrieve_cross_pairs(
    query_features: list[Features], reference_features: list[Features], seed: int
) -> list[tuple[int, int]]:
    """Return index pairs of the most similar `query_features` and `reference_features`."""

    def is_cross_pair(frame_indices: np.ndarray) -> np.ndarray:
        return (frame_indices < len(query_features)) != (frame_indices < len(query_features))[
            :, None
        ]

    return [
        (query_index, combined_index - len(query_features))
        for query_index, combined_index in _retrieve_pairs(
            query_features + reference_features, [is_cross_pair], seed
        )
    ]


def _retrieve_pairs(
    features: list[Features], filters: list[_PairFilter], seed: int
) -> list[tuple[int, int]]:
    """Return the union of the top pairs of one vote for each of `filters`, which accumulate."""
    frame_descriptors = [
        frame_features.descriptors[:_DESCRIPTORS_PER_FRAME] for frame_features in features
    ]
    descriptors = np.concatenate(frame_descriptors)
    descriptor_counts = [len(array) for array in frame_descriptors]
    descriptor_frames = np.repeat(np.arange(len(features), dtype=np.int32), descriptor_counts)
    vote_lists: list[list[np.ndarray]] = [[np.zeros((2, 0), int)] for _ in filters]
    rng = np.random.default_rng(seed)
    for leaf in _partition_descriptors(descriptors, np.arange(len(descriptors)), rng):
        vectors, frame_indices = dequantise_descriptors(descriptors[leaf]), descriptor_frames[leaf]
        similarity = vectors @ vectors.T
        for pair_filter, votes in zip(filters, vote_lists, strict=True):
            similarity *= pair_filter(frame_indices)
            nearest_indices = similarity.argmax(1)
            is_similar = similarity[np.arange(len(leaf)), nearest_indices] > _MIN_SIMILARITY
            votes.append(
                np.stack([frame_indices[is_similar], frame_indices[nearest_indices[is_similar]]])
            )
    top_pairs = (_select_top_pairs(np.concatenate(votes, 1), len(features)) for votes in vote_lists)
    return sorted(
        {(int(first_index), int(second_index)) for first_index, second_index in chain(*top_pairs)}
    )


def _select_top_pairs(votes: np.ndarray, frame_count: int) -> Iterator[list[int]]:
    """Yield each frame's pairs with the most `votes`, which are (2, V) query and result frames."""
    vote_matrix = coo_array(
        (np.ones(votes.shape[1]), tuple(votes)), (frame_count, frame_count)
    ).tocsr()
    vote_matrix = vote_matrix + vote_matrix.T
    for frame_index in range(frame_count):
        row = slice(vote_matrix.indptr[frame_index], vote_matrix.indptr[frame_index + 1])
        vote_counts, result_indices = vote_matrix.data[row], vote_matrix.indices[row]
        for index in np.argsort(-vote_counts, kind="stable")[:_RESULTS_PER_FRAME]:
            if vote_counts[index] >= _MIN_VOTE_COUNT:
                yield sorted((frame_index, result_indices[index]))


def _partition_descriptors(
    descriptors: np.ndarray, rows: np.ndarray, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """Yield the leaves of a hierarchical k-means tree over `rows` of `descriptors`."""
    if len(rows) <= _MAX_LEAF_SIZE:
        if len(rows):
            yield rows
        return
    samples = dequantise_descriptors(descriptors[rng.permutation(rows)[:_KMEANS_SAMPLE_SIZE]])
    cluster_count = min(_BRANCHING_FACTOR, 2 * len(rows) // _MAX_LEAF_SIZE)
    centres = samples[:cluster_count]
    for _ in range(4):
        membership = (samples @ centres.T).argmax(1) == np.arange(cluster_count)[:, None]
        centres = membership.astype(np.float32) @ samples
        centres /= np.linalg.norm(centres, axis=1, keepdims=True) + 1e-9
    batches = np.array_split(rows, len(rows) // 20_000 + 1)
    labels = np.concatenate([(descriptors[batch] @ centres.T).argmax(1) for batch in batches])
    if (labels == labels[0]).all():
        labels = np.arange(len(rows)) % cluster_count
    for label in range(cluster_count):
        yield from _partition_descriptors(descriptors, rows[labels == label], rng)
