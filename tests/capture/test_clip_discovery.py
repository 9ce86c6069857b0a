"""One rule decides whether a directory is a sequence of images or a collection of clips."""

import pytest
from PIL import Image

from tests.assertions import raises_code
from videolifter.capture import open_frame_source
from videolifter.capture.clip_discovery import find_clips, is_clip_collection, locate_frames
from videolifter.formats.video import write_video


def write_image_video_pairs(directory, frames, video_suffix, image_size, frame_rate=10):
    directory.mkdir()
    write_video(directory / "video.mp4", frames, (96, 64), frame_rate)
    for index, pixels in enumerate(frames):
        Image.fromarray(pixels).resize(image_size).save(directory / f"IMG_{index}.JPG")
        (directory / f"IMG_{index}{video_suffix}").hardlink_to(directory / "video.mp4")
    (directory / "video.mp4").unlink()
    return directory


@pytest.mark.parametrize(("suffix", "image_size"), [(".MOV", (96, 64)), (".MP4", (192, 128))])
def test_live_photos_are_one_sequence(tmp_path, small_frames, suffix, image_size):
    directory = write_image_video_pairs(tmp_path / "live_photos", small_frames, suffix, image_size)
    assert not is_clip_collection(directory)
    assert find_clips([tmp_path], tmp_path / "out") == [directory]
    for source in directory, sorted(directory.iterdir()):
        names = [frame.name for frame in open_frame_source(source).iter_frames()]
        assert names == [f"IMG_{index}.JPG" for index in range(6)]


@pytest.mark.parametrize(
    ("suffix", "image_size", "frame_rate"),
    [(".MOV", (48, 32), 10), (".mp4", (96, 64), 10), (".MOV", (96, 64), 1)],
    ids=["thumbnails", "poster-frames", "long-videos"],
)
def test_videos_with_previews_are_clips(tmp_path, small_frames, suffix, image_size, frame_rate):
    directory = write_image_video_pairs(
        tmp_path / "clips", small_frames, suffix, image_size, frame_rate
    )
    assert find_clips([directory], tmp_path / "out") == sorted(directory.glob(f"*{suffix}"))
    with raises_code("unsupported_format", match="directory of videos"):
        open_frame_source(directory)


@pytest.mark.parametrize(("direct_count", "nested_count"), [(0, 4), (1, 4), (4, 1)])
def test_directory_with_more_images_is_read(tmp_path, small_frames, direct_count, nested_count):
    (tmp_path / "images").mkdir()
    for directory, image_count in (tmp_path, direct_count), (tmp_path / "images", nested_count):
        for index in range(image_count):
            Image.fromarray(small_frames[index]).save(directory / f"{index}.png")
    assert (
        open_frame_source(tmp_path).count == open_frame_source(locate_frames(tmp_path)).count == 4
    )


def test_depth_maps_beside_frames_are_not_frames(tmp_path, small_frames):
    for index, pixels in enumerate(small_frames):
        Image.fromarray(pixels).save(tmp_path / f"frame-{index:06d}.color.png")
        Image.new("I;16", (96, 64), 1500).save(tmp_path / f"frame-{index:06d}.depth.png")
    listing = open_frame_source(tmp_path, start=2).list_frames()
    assert [label.path for label in listing.frames] == sorted(tmp_path.glob("*.color.png"))
    assert listing.selected_indices == range(2, 6)
