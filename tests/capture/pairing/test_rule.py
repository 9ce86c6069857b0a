from dataclasses import replace
from pathlib import Path

import pytest

from tests.assertions import raises_code
from videolifter.capture.core.frame_listing import FrameLabel, FrameListing
from videolifter.capture.pairing.files import pair_files
from videolifter.capture.pairing.frame_names import exclude_auxiliary_images
from videolifter.capture.pairing.rule import pair_entries

FRAME_COUNT = 120
FROM_ZERO = range(FRAME_COUNT)
FROM_ONE = range(1, FRAME_COUNT + 1)


def make_video_listing(selected_indices=FROM_ZERO, frame_count=FRAME_COUNT, is_complete=True):
    frames = [FrameLabel(i, f"frame_{i:06d}.jpg", i / 30) for i in range(frame_count)]
    return FrameListing(frames, selected_indices, is_complete)


def make_image_listing(names, directory=Path("/data/images")):
    frames = [FrameLabel(i, name, float(i), directory / name) for i, name in enumerate(names)]
    return FrameListing(frames, range(len(frames)))


def format_names(pattern, numbers):
    return [pattern.format(number) for number in numbers]


def pair_names(listing, names, numbered_from=None):
    """Return entry names by frame index. The entries are passed in reverse order."""
    names = names[::-1]
    pairing = pair_entries(listing, "masks", len(names), names=names, numbered_from=numbered_from)
    return {listing.frames[position].index: names[row] for position, row in pairing.rows.items()}


@pytest.mark.parametrize("pattern", ["frame_{:06d}.png", "{:05d}.png", "out{}.jpg.png"])
@pytest.mark.parametrize("selected_indices", [FROM_ZERO, range(30, 70), range(50)])
@pytest.mark.parametrize(
    ("numbers", "origin"),
    [
        (FROM_ZERO, 0),
        (FROM_ONE, 1),
        (FROM_ZERO[::4], 0),
        (FROM_ONE[3::4], 1),
        ([*FROM_ZERO[:20], *FROM_ZERO[25:]], 0),
        ([*FROM_ONE[2:20], *FROM_ONE[25:]], 1),
    ],
)
def test_video_numbering_origin_is_inferred(pattern, selected_indices, numbers, origin):
    expected = {number - origin: pattern.format(number) for number in numbers}
    assert pair_names(make_video_listing(selected_indices), list(expected.values())) == expected


@pytest.mark.parametrize("pattern", ["frame_{:06d}.png", "{:05d}.png"])
@pytest.mark.parametrize(
    ("numbers", "cause"),
    [
        (range(1, 31), "every Nth frame"),
        (range(30), "every Nth frame"),
        (range(96), "every Nth frame"),
        (range(1, FRAME_COUNT), "from 0 or from 1"),
        (FROM_ONE[::4], "from 0 or from 1"),
        (range(1, 241), "another video or frame rate"),
    ],
)
def test_ambiguous_video_numbering_needs_numbered_from(pattern, numbers, cause):
    names = format_names(pattern, numbers)
    with raises_code("pairing_failed", match=f"{cause}.*--numbered-from"):
        pair_names(make_video_listing(), names)
    assert pair_names(make_video_listing(), names, numbered_from=numbers[0])[0] == names[0]


@pytest.mark.parametrize(
    ("selected_indices", "numbers"),
    [
        (range(30, 75), range(30, 75)),
        (range(30, 75), range(1, 46)),
        (range(45), range(1, 46)),
        (range(30), range(30)),
    ],
)
def test_entries_for_the_trimmed_range_only(selected_indices, numbers):
    names = format_names("frame_{:06d}.png", numbers)
    assert pair_names(make_video_listing(selected_indices), names) == dict(
        zip(selected_indices, names, strict=True)
    )


def test_trimmed_range_matching_a_stride_is_rejected():
    with raises_code("pairing_failed", match="every Nth frame"):
        pair_names(make_video_listing(range(30, 60)), format_names("{}.png", range(1, 31)))


@pytest.mark.parametrize("numbers", [FROM_ZERO, FROM_ONE])
def test_stream_pairs_with_entries_for_later_frames(numbers):
    names = format_names("frame_{:06d}.png", numbers)
    stream_listing = make_video_listing(range(12), 12, is_complete=False)
    assert pair_names(stream_listing, names) == dict(enumerate(names[:12]))


@pytest.mark.parametrize(
    ("frame_pattern", "frame_numbers", "pattern", "numbers"),
    [
        ("{:04d}.jpg", FROM_ZERO, "{:04d}.png", FROM_ONE),
        ("{:04d}.jpg", FROM_ONE, "{:05d}.png", FROM_ZERO),
        ("{:04d}.jpg", range(0, 480, 4), "{:04d}.png", FROM_ZERO),
        ("IMG_{}.JPG", range(4501, 4621), "{}.png", FROM_ZERO),
        ("IMG_{}.JPG", range(4501, 4621), "img_{}_mask.png", range(4501, 4621)),
        ("frame-{:06d}.color.png", FROM_ZERO, "frame-{:06d}.depth.png", FROM_ZERO),
    ],
)
def test_one_entry_per_image(frame_pattern, frame_numbers, pattern, numbers):
    listing = make_image_listing(format_names(frame_pattern, frame_numbers))
    names = format_names(pattern, numbers)
    assert pair_names(listing, names) == dict(enumerate(names))


@pytest.mark.parametrize(
    ("frame_numbers", "numbers"),
    [
        (FROM_ZERO, FROM_ZERO[7:]),
        (FROM_ZERO[::4], FROM_ZERO),
        (FROM_ZERO[:50], FROM_ZERO),
        (FROM_ONE, FROM_ONE[::4]),
        (FROM_ONE, [*FROM_ONE[:19], *FROM_ONE[20:], 121]),
        (range(601, 721), range(602, 722)),
    ],
)
def test_equal_names_pair_despite_missing_or_extra_entries(frame_numbers, numbers):
    listing = make_image_listing(format_names("{:04d}.jpg", frame_numbers))
    expected = {
        i: f"{frame_number:04d}.png"
        for i, frame_number in enumerate(frame_numbers)
        if frame_number in numbers
    }
    assert pair_names(listing, format_names("{:04d}.png", numbers)) == expected


@pytest.mark.parametrize(
    ("frame_numbers", "numbers", "cause"),
    [
        (FROM_ZERO, [*FROM_ONE[:20], *FROM_ONE[25:]], "count from 1 while"),
        (FROM_ZERO[::4], FROM_ONE, "count from 1 while"),
        (FROM_ONE, [*FROM_ZERO[:20], *FROM_ZERO[25:]], "count from 0 while"),
        (FROM_ONE, range(1, 31), "every Nth frame"),
        (range(1, 31), FROM_ONE, "every Nth one"),
        (range(601, 721), range(801, 921), "none of the 120"),
    ],
)
def test_ambiguous_image_numbering_is_rejected(frame_numbers, numbers, cause):
    listing = make_image_listing(format_names("{:04d}.jpg", frame_numbers))
    with raises_code("pairing_failed", match=cause):
        pair_names(listing, format_names("{:04d}.png", numbers))


def test_unrelated_names_are_not_paired_in_order():
    with raises_code("pairing_failed", match="none of the 2"):
        pair_names(make_image_listing(["left.jpg", "right.jpg"]), ["cat.png", "dog.png"])


def test_timestamp_file_names_pair_by_time():
    listing = make_image_listing([f"{1305031102.175304 + i / 30:.6f}.png" for i in FROM_ZERO])
    expected = {i: f"{1305031102.164407 + i / 30:.6f}.png" for i in FROM_ZERO if i % 40}
    assert pair_names(listing, list(expected.values())) == expected


@pytest.fixture
def pair_directory(tmp_path):
    def pair_directory(frame_names, file_names, role="mask", frame_directory=Path("/data")):
        for name in file_names:
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).touch()
        listing = make_image_listing(frame_names, frame_directory)
        paths = pair_files(tmp_path, listing, role, (".npy", ".png", ".jpg"))
        return [path.relative_to(tmp_path).as_posix() for path in paths.values()]

    return pair_directory


TWO_CAMERAS = ["a/0.jpg", "a/1.jpg", "b/0.jpg", "b/1.jpg"]


@pytest.mark.parametrize("mask_stems", [["a/0", "a/1", "b/0", "b/1"], ["b/0", "b/1"]])
def test_repeated_file_names_pair_by_directory(pair_directory, mask_stems):
    names = format_names("{}.png", mask_stems)
    assert pair_directory(TWO_CAMERAS, names) == names


def test_directory_outside_trimmed_range_is_skipped():
    listing = replace(make_image_listing(TWO_CAMERAS), selected_indices=range(2, 4))
    assert pair_names(listing, ["a/0.png", "b/0.png", "b/1.png"]) == {2: "b/0.png", 3: "b/1.png"}


def test_shared_mask_for_two_directories_is_rejected(pair_directory):
    with raises_code("pairing_failed", match=r"0\.png may or may not belong to a/0\.jpg"):
        pair_directory(TWO_CAMERAS, ["0.png", "1.png"])


def test_input_directory_selects_rig_camera():
    names = format_names("images/{}", TWO_CAMERAS)
    listing = make_image_listing(["0.jpg", "1.jpg"], Path("/data/b"))
    assert pair_names(listing, names) == dict(enumerate(names[2:]))
    with raises_code("pairing_failed", match="repeat across directories"):
        pair_names(make_image_listing(["0.jpg", "1.jpg"], Path("/data/c")), names)


@pytest.mark.parametrize("role", ["depth", "mask"])
def test_files_in_frame_directory_pair_by_role(pair_directory, tmp_path, role):
    role_words = ("color", "depth", "mask", "conf")
    names = [f"frame-{index:06d}.{role_word}.png" for index in range(3) for role_word in role_words]
    frame_names = [path.name for path in exclude_auxiliary_images([*map(Path, names)])]
    assert frame_names == names[::4]
    assert pair_directory(frame_names, names, role, tmp_path) == names[role_words.index(role) :: 4]


def test_previews_and_unrelated_files_are_ignored(pair_directory):
    names = ["0.npy", "1.npy", "0.png", "1_depth.png", "0_vis.png", "._0.npy", "summary.png"]
    assert pair_directory(["0.jpg", "1.jpg"], names, "depth") == names[:2]


def test_frames_that_differ_only_in_extension(pair_directory):
    names = ["0.jpg.png", "0.webp.png"]
    assert pair_directory(["0.jpg", "0.webp"], names) == names


def test_duplicate_files_for_one_frame_are_rejected(pair_directory):
    with raises_code("pairing_failed", match=r"both .* match the frame 1\.jpg"):
        pair_directory(["1.jpg", "2.jpg"], ["01.png", "001.png", "02.png"])
