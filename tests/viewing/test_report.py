import re
from base64 import b64decode
from dataclasses import replace

import numpy as np

from videolifter import load
from videolifter.capture.thumbnails import decode_jpeg
from videolifter.formats.report_advice import list_capture_advice


def test_page_shows_thumbnails_problems_and_timings(result_directory, scene, compute_psnr):
    page = (result_directory / "report.html").read_text()
    renders = dict(re.findall(r'Render of frame (\d+)" src="[^,]*,([^"]*)"', page))
    assert (list(scene.thumbnails), list(renders)) == ([0, 5, 8], ["0", "8"])
    assert compute_psnr(decode_jpeg(b64decode(renders["8"])), scene.render(scene.cameras[7])) > 28
    assert "<td>5<td>not posed: too &lt;b&gt;blurred" in page
    assert "<td>9<td>few points" in page
    assert re.search(r"polish.*12\.5 s", page)
    assert len(re.search(r'<polyline[^>]*points="([^"]*)"', page)[1].split()) == 11


def test_thumbnails_round_trip_unless_page_is_deleted(result_directory, scene, tmp_path):
    scene.save(tmp_path)
    assert load(tmp_path).thumbnails == scene.thumbnails
    assert load(tmp_path).source == result_directory.with_name("walk.mp4").resolve()
    (tmp_path / "report.html").unlink()
    assert load(tmp_path).thumbnails == {}


def test_advice_depends_on_reconstruction(scene):
    def find_topics(**changes):
        text = " ".join(list_capture_advice(replace(scene.path, **changes)))
        return {word for word in ("placed", "softer", "turns", "apart") if word in text}

    assert find_topics() == {"placed"}
    assert find_topics(unposed=[], sharpness=1.0 + np.arange(11) % 2) == {"softer"}
    assert find_topics(unposed=[], cameras=scene.cameras[:1] * 6 + scene.cameras[5:6] * 5) == {
        "turns", "apart",
    }  # fmt: skip


def test_thumbnails_are_not_read_from_page(scene, tmp_path):
    scene.save(tmp_path)
    (tmp_path / "report.html").write_text("edited")
    assert load(tmp_path, lambda event: None).thumbnails == scene.thumbnails
