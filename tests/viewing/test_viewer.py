"""The viewer, in a real browser."""

import io
import json
import queue
import shutil
import signal
import subprocess
import sys
import threading
from dataclasses import replace
from functools import partial
from http.client import HTTPConnection
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest
from PIL import Image

from tests.assertions import raises_code
from videolifter import (
    Advance,
    Camera,
    Intrinsics,
    Preview,
    Rigid,
    TrackResult,
    Viewer,
    export,
)
from videolifter.cli import main
from videolifter.viewer import libraries

pytestmark = pytest.mark.usefixtures("cached_libraries")

INTRINSICS = Intrinsics.centred(256, 192, 230)
WORLD_FROM_CAM_SCRIPT = "viewer.camera.updateMatrixWorld(), viewer.camera.matrixWorld.elements"
NEXT_FRAME_SCRIPT = (
    "new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"
)


@pytest.fixture
def page(browser):
    page = browser.new_page(viewport={"width": INTRINSICS.width, "height": INTRINSICS.height})
    page.set_default_timeout(120_000)
    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    page.close()
    assert not errors


def take_screenshot(page):
    page.evaluate(NEXT_FRAME_SCRIPT)
    page.wait_for_selector("body[data-state=rendered], body[data-state=failed]")
    assert page.inner_text("#status") == ""
    return np.array(Image.open(io.BytesIO(page.screenshot())).convert("RGB"))


def get_page_camera(page):
    matrix = np.reshape(page.evaluate(WORLD_FROM_CAM_SCRIPT), (4, 4)).T * [1, -1, -1, 1]
    return Camera(INTRINSICS, Rigid.from_matrix(matrix).compute_inverse())


def drag_mouse(page, dx, dy):
    page.mouse.move(100, 60)
    page.mouse.down()
    page.mouse.move(100 + dx, 60 + dy)
    page.mouse.up()


def request_route(url, path, host=None):
    connection = HTTPConnection(urlsplit(url).netloc)
    full_path = urlsplit(url).path.rstrip("/") + path
    connection.request("GET", full_path, headers={"Host": host} if host else {})
    response = connection.getresponse()
    return response.status, response.read()


def test_viewer_shows_previews_and_matches_renderer(page, scene, compute_psnr):
    with Viewer() as viewer:
        viewer(Advance("polish", 1, 4))
        page.goto(viewer.url)
        page.wait_for_selector("text=polish 25%")
        viewer(Preview(lambda: scene.gaussians[:500], scene.cameras))
        page.wait_for_function("() => viewer.mesh?.splats.getNumSplats() === 500")
        viewer.show(scene)
        page.wait_for_selector("#status:empty", state="attached")
    page.keyboard.press("h")
    first_camera = replace(scene.cameras[0], intrinsics=INTRINSICS)
    assert compute_psnr(take_screenshot(page), scene.render(first_camera)) > 38

    drag_mouse(page, -15, 8)
    orbited_camera = get_page_camera(page)
    pivot = (
        first_camera.centre
        + page.evaluate("viewer.controls.orbitRadius") * first_camera.cam_from_world.rotation[2]
    )
    assert np.linalg.norm(orbited_camera.centre - first_camera.centre) > 0.5
    assert orbited_camera.centre[1] < first_camera.centre[1]
    np.testing.assert_allclose(
        orbited_camera.project(pivot)[0], (INTRINSICS.cx, INTRINSICS.cy), atol=0.1
    )
    assert compute_psnr(take_screenshot(page), scene.render(orbited_camera)) > 36

    page.keyboard.press("f")
    drag_mouse(page, 20, 0)
    rotated_camera = get_page_camera(page)
    np.testing.assert_allclose(rotated_camera.centre, orbited_camera.centre, atol=1e-6)
    assert rotated_camera.project(pivot)[0][0] < INTRINSICS.cx - 20
    page.keyboard.down("w")
    page.evaluate(NEXT_FRAME_SCRIPT)
    page.keyboard.up("w")
    assert rotated_camera.project(get_page_camera(page).centre)[1] > 0.005


def test_exported_page_works_offline_and_plays_trajectory(page, scene, tmp_path, compute_psnr):
    export(scene, tmp_path / "a.html")
    text, requests = (tmp_path / "a.html").read_text(), []
    assert text.count("Permission is hereby granted") == 2
    assert "walk.mp4" not in text
    page.context.set_offline(True)
    page.on("request", lambda request: requests.append(urlsplit(request.url[:50]).scheme))
    page.goto((tmp_path / "a.html").as_uri() + "#frame=8")
    page.wait_for_selector("#status:empty", state="attached")
    page.keyboard.press("h")
    page.keyboard.press("p")  # trajectory lines near the camera must be clipped
    input_camera = replace(scene.cameras[7], intrinsics=INTRINSICS)
    assert compute_psnr(take_screenshot(page), scene.render(input_camera)) > 36
    page.keyboard.press("p")
    assert [scheme for scheme in requests if scheme not in ("data", "blob")] == ["file"]

    page.keyboard.press("Space")
    page.wait_for_function("() => Math.abs(document.getElementById('frame').value - 7) > 1")
    page.keyboard.press("Space")
    distances = [
        np.linalg.norm(camera.centre - get_page_camera(page).centre) for camera in scene.cameras
    ]
    assert min(distances) < 0.2
    assert np.argmin(distances) != 7

    page.evaluate("viewer.camera.translateZ(1)")
    page.keyboard.press("p")
    image_with_path = take_screenshot(page)
    page.keyboard.press("p")
    assert 100 < (image_with_path != take_screenshot(page)).any(2).sum() < 10_000


def test_server_accepts_only_loopback_hosts_and_known_routes(result_directory, scene):
    with Viewer() as viewer:
        viewer.show(scene)
        assert viewer._server.socket.getsockname()[0] == "127.0.0.1"
        assert request_route(viewer.url, "/scene.ply") == (
            200,
            (result_directory / "scene.ply").read_bytes(),
        )
        assert request_route(viewer.url, "/", "localhost:9000")[0] == 200
        assert request_route(viewer.url, "/scene.ply", "localhost.example")[0] == 403
        assert request_route(viewer.url, "/report.json")[0] == 404
        with raises_code("os_error", match="Cannot listen"):
            Viewer(urlsplit(viewer.url).port)
        viewer.show(TrackResult(scene.path, {}))
        assert b"element vertex 600\n" in request_route(viewer.url, "/scene.ply")[1]


def test_every_route_requires_own_token(scene):
    with Viewer() as viewer, Viewer() as other_viewer:
        viewer.show(scene)
        origin = f"http://{urlsplit(viewer.url).netloc}"
        for route in ("/", "/state.json", "/description.json", "/scene.ply"):
            assert request_route(viewer.url, route)[0] == 200
            for url in (origin, viewer.url[:-2], origin + urlsplit(other_viewer.url).path):
                status_code, body = request_route(url, route)
                assert status_code == 403 and urlsplit(viewer.url).path.encode() not in body


@pytest.mark.parametrize("has_snap", [False, True])
def test_browser_command_line_omits_token(page, result_directory, tmp_path, monkeypatch, has_snap):
    launched_urls = queue.SimpleQueue()
    monkeypatch.setattr("webbrowser.open", launched_urls.put)
    monkeypatch.setenv("HOME", str(tmp_path))
    if has_snap:
        (tmp_path / "snap").mkdir()
    redirect_paths = []

    def check_redirect(viewer, result):
        launched_url = launched_urls.get(timeout=60)
        assert urlsplit(viewer.url).path.strip("/") not in launched_url
        redirect_paths.append(Path.from_uri(launched_url))
        assert redirect_paths[0].parent.stat().st_mode & 0o077 == 0
        page.goto(launched_url, wait_until="commit")
        page.wait_for_url(viewer.url, wait_until="commit")

    monkeypatch.setattr("videolifter.cli.sharing.show_until_interrupted", check_redirect)
    assert main(["view", str(result_directory), "--traceback"]) == 0
    assert redirect_paths[0].is_relative_to(tmp_path) == has_snap
    assert not redirect_paths[0].parent.exists()


def test_preview_is_not_copied_without_client(scene):
    with Viewer() as viewer:
        viewer(Preview(lambda: pytest.fail("the scene was copied"), scene.cameras))
        assert json.loads(request_route(viewer.url, "/state.json")[1])["version"] == 0


def test_reconstruct_view_serves_previews_until_terminated(result_directory, tmp_path):
    command = [
        sys.executable,
        "-m",
        "videolifter",
        "reconstruct",
        result_directory.with_name("walk.mp4"),
    ]
    command += ["--view", "--no-browser", "--preset", "fast", "--quiet"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().split()[-1]
            request_route(url, "/state.json")
            assert process.stdout.readline().startswith("Saved to walk-scene")
            assert "Ctrl-C" in process.stdout.readline()
            state = json.loads(request_route(url, "/state.json")[1])
            assert (state["version"], state["final"]) == (2, True)
            assert (
                request_route(url, "/scene.ply")[1]
                == (tmp_path / "walk-scene/scene.ply").read_bytes()
            )
        finally:
            process.send_signal(signal.SIGTERM)
    assert process.returncode == 0


def test_libraries_are_downloaded_and_verified_without_npm(tmp_path, monkeypatch):
    expected, mirror_directory = libraries.load_libraries(), tmp_path / "mirror"
    for package, digests in libraries._SHA256_BY_PACKAGE.items():
        for name, digest in digests.items():
            (mirror_directory / package / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(libraries.get_cache_directory() / digest, mirror_directory / package / name)
    handler = partial(SimpleHTTPRequestHandler, directory=mirror_directory)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        monkeypatch.setattr(libraries, "_CDN_URL", f"http://127.0.0.1:{server.server_port}")
        for name, value in {"PATH": "", "XDG_CACHE_HOME": str(tmp_path), "no_proxy": "*"}.items():
            monkeypatch.setenv(name, value)
        assert libraries.load_libraries() == expected
        licence_path = mirror_directory / libraries.THREE / "LICENSE"
        licence_path.write_text("changed")
        assert libraries.load_libraries() == expected  # from the cache

        (
            libraries.get_cache_directory()
            / libraries._SHA256_BY_PACKAGE[libraries.THREE]["LICENSE"]
        ).write_text("truncated")
        with raises_code("download_failed", match="do not match the SHA-256"):
            libraries.load_libraries()
        licence_path.unlink()
        with raises_code("download_failed", match="Connect to the internet once"):
            libraries.load_libraries()
        server.shutdown()
