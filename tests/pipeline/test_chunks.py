from dataclasses import replace

import numpy as np
import pytest
import torch

import videolifter
from videolifter import Advance, Note
from videolifter.geometry import Intrinsics, Rigid
from videolifter.lifting.chunks import partition
from videolifter.lifting.chunks.occlusion_maps import OcclusionMaps, compute_bounding_spheres
from videolifter.lifting.chunks.overlap import remove_floaters
from videolifter.splatting import GaussianModel, Gaussians, view_records

SETTINGS = {"preset": "fast", "device": "cpu"}


@pytest.fixture
def short_chunks(monkeypatch):
    monkeypatch.setattr(partition, "COVERAGE_KEYFRAMES_PER_CHUNK", 2)


def test_chunked_run_matches_quality_and_resumes(
    walk_result, walk_frames, measure_psnr, tmp_path, short_chunks
):
    def interrupt_second_chunk(event):
        if isinstance(event, Note) and event.code == "step_started" and "2 of" in event.text:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        videolifter.lift(walk_frames, interrupt_second_chunk, resume=tmp_path, **SETTINGS)
    events = []
    chunked_result = videolifter.lift(walk_frames, events.append, resume=tmp_path, **SETTINGS)
    chunk_count = chunked_result.report["details"]["sections"]
    assert walk_result.report["details"]["sections"] == 1 < chunk_count
    assert events.count(Advance("merge fragments", 0, 1)) == chunk_count - 1
    assert measure_psnr(chunked_result, walk_frames) > measure_psnr(walk_result, walk_frames) - 0.5


def test_stream_continues_across_chunks(walk_frames, measure_psnr, short_chunks):
    with videolifter.Lifter(**SETTINGS) as lifter:
        for frame_count, frame in enumerate(walk_frames, 1):
            lifter.add(frame)
            if frame_count % 22 == 0:
                assert measure_psnr(lifter.snapshot(), walk_frames[:frame_count]) > 18
        result = lifter.finish()
    assert result.report["details"]["sections"] > 1 and measure_psnr(result, walk_frames) > 22


def test_revisited_area_adds_no_chunk(reference_result, short_chunks):
    reconstruction = reference_result.path
    repeated_cameras = [
        replace(camera, index=i) for i, camera in enumerate(5 * reconstruction.cameras)
    ]
    repeated_reconstruction = replace(
        reconstruction,
        cameras=repeated_cameras,
        observations=5 * reconstruction.observations,
        sharpness=np.ones(len(repeated_cameras)),
    )
    [single_lap_chunk], [repeated_chunk] = (
        partition.partition_into_chunks(candidate, 100, np.inf)
        for candidate in (reconstruction, repeated_reconstruction)
    )
    assert single_lap_chunk.coverage_keyframe_count == repeated_chunk.coverage_keyframe_count


def create_gaussians(*rows):
    """Return opaque grey isotropic Gaussians from rows of x, y, z and standard deviation."""
    table = torch.tensor(rows)
    quats, log_scales = torch.eye(4)[[0] * len(rows)], table[:, 3:].log().expand(-1, 3)
    return Gaussians(table[:, :3], log_scales, quats, 5 + 0 * table[:, 0], 0 * table[:, None, :3])


def test_occlusion_maps_limit_visibility_and_remove_floaters():
    record = view_records.create_record(Intrinsics.centred(100, 100, 100), Rigid(), 0.01)
    occlusion_maps = OcclusionMaps.from_model(
        GaussianModel(create_gaussians((0, 0, 10.0, 30))), record[None], (100, 100)
    )
    near_index, occluded_index, outside_index, floater_index, background_index = range(5)
    gaussians = create_gaussians(
        (0, 0, 5, 0.1), (0, 0, 30, 0.1), (20, 0, 5, 0.1), (9, 0, 1, 8), (0, 0, 40, 20)
    )
    is_visible = occlusion_maps.find_visible_spheres(compute_bounding_spheres(gaussians))
    assert is_visible.nonzero()[:, 0].tolist() == [near_index, floater_index]
    assert (
        occlusion_maps.compute_visible_fraction(gaussians[background_index:])
        < 0.01
        < 0.99
        < occlusion_maps.compute_visible_fraction(gaussians[:1])
    )
    expected_means = gaussians.means[[near_index, occluded_index, outside_index, background_index]]
    assert torch.equal(remove_floaters(gaussians, occlusion_maps).means, expected_means)
