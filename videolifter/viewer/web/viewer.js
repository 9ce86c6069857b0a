// Renders the scene with Spark, and handles the buttons and keyboard shortcuts.
import { Controls } from "controls";
import { SparkRenderer, SplatMesh } from "spark";
import { MathUtils, PerspectiveCamera, Scene, Vector3, WebGLRenderer } from "three";
import { TrajectoryLines, findInput, getPosition, getRotation } from "trajectory";

const POLL_MILLISECONDS = 500;

// The conventions that the scene was trained under, where Spark's defaults differ.
const TRAINING_CONVENTIONS = {
  preBlurAmount: 0.3, blurAmount: 0, sortRadial: false, maxStdDev: 3.33, minAlpha: 1 / 255,
  maxPixelRadius: 8192, clipXY: 2, accumExtSplats: true, enableLod: false,
};

const getElement = (id) => document.getElementById(id);
const isPressed = (id) => getElement(id).getAttribute("aria-pressed") === "true";
const setPressed = (id, isEnabled) => getElement(id).setAttribute("aria-pressed", isEnabled);
const setStatus = (text) => (getElement("status").textContent = text);

class Viewer {
  scene = new Scene();
  camera = new PerspectiveCamera();
  trajectoryLines = new TrajectoryLines();
  #needsRender = true;
  #playbackSeconds = 0;

  constructor() {
    const canvas = document.querySelector("canvas"), requestRender = () => (this.#needsRender = true);
    this.renderer = new WebGLRenderer({ canvas });
    this.renderer.localClippingEnabled = true;
    this.spark = new SparkRenderer({ renderer: this.renderer, onDirty: requestRender, ...TRAINING_CONVENTIONS });
    this.scene.add(this.spark, this.trajectoryLines);
    this.controls = new Controls(this.camera, canvas, () => {
      setPressed("play", false);
      requestRender();
    });
    this.#bindEvents();
    let previousTime = 0;
    this.renderer.setAnimationLoop((now) => {
      this.#updateFrame(Math.min(0.25, (now - previousTime) / 1000));
      previousTime = now;
    });
  }

  /** Replace the scene. Only the first call moves the camera. */
  async showScene(description, file) {
    const mesh = new SplatMesh({ ...file, extSplats: true, editable: false, raycastable: false });
    await mesh.initialized;
    const previousMesh = this.mesh;
    Object.assign(this, { mesh, description });
    this.scene.add(mesh);
    previousMesh?.removeFromParent().dispose();
    this.trajectoryLines.setCameras(description);
    this.controls.up.fromArray(description.up);
    this.controls.viewingDistance = description.viewingDistance;
    getElement("frame").max = description.cameras.length - 1;
    this.#resizeViewport();
    if (!previousMesh) this.#resetCamera();
  }

  #bindEvents() {
    const bindToggle = (id, onToggle) => (getElement(id).onclick = () => {
      setPressed(id, !isPressed(id));
      getElement(id).blur(); // otherwise the space bar would activate it again
      onToggle?.(isPressed(id));
      this.#needsRender = true;
    });
    bindToggle("play");
    bindToggle("path", (isEnabled) => (this.trajectoryLines.visible = isEnabled));
    bindToggle("fly", (isEnabled) => (this.controls.isFlying = isEnabled));
    getElement("about").onclick = () => document.querySelector("dialog").showModal();
    const slider = getElement("frame");
    slider.oninput = () => this.#selectInputCamera(slider.valueAsNumber);
    const shortcuts = {
      Space: () => getElement("play").click(),
      KeyP: () => getElement("path").click(),
      KeyF: () => getElement("fly").click(),
      KeyR: () => this.#resetCamera(),
      KeyH: () => document.body.classList.toggle("controls-hidden"),
      ArrowLeft: () => this.#selectInputCamera(slider.valueAsNumber - 1),
      ArrowRight: () => this.#selectInputCamera(slider.valueAsNumber + 1),
    };
    addEventListener("keydown", (event) => {
      const isIgnored = event.ctrlKey || event.metaKey || event.altKey || document.querySelector("dialog").open;
      if (isIgnored || !shortcuts[event.code] || (event.code === "Space" && event.target.matches("button"))) return;
      event.preventDefault();
      shortcuts[event.code]();
    });
    addEventListener("resize", () => this.#resizeViewport());
  }

  /** Select the first frame's camera, or the one in the URL fragment, such as #frame=12. */
  #resetCamera() {
    const requestedIndex = Number(new URLSearchParams(location.hash.slice(1)).get("frame"));
    this.#selectInputCamera(this.description?.frameIndices.findIndex((index) => index >= requestedIndex));
  }

  #selectInputCamera(row) {
    if (!this.description) return;
    const { cameras, trajectory, trajectoryFps } = this.description;
    getElement("frame").value = row = MathUtils.clamp(row, 0, cameras.length - 1);
    setPressed("play", false);
    this.#resizeViewport();
    this.#setPose(getPosition(cameras[row]), getRotation(cameras[row]));
    this.#playbackSeconds = this.#findNearestRow(trajectory, row / cameras.length) / trajectoryFps;
  }

  /** Return the row of `poses` nearest to the camera. `fraction` breaks ties where the trajectory self-intersects. */
  #findNearestRow(poses, fraction) {
    const costs = poses.map((pose, row) =>
      getPosition(pose).distanceTo(this.camera.position) / this.description.viewingDistance
      + getRotation(pose).angleTo(this.camera.quaternion) + 0.2 * Math.abs(row / poses.length - fraction));
    return costs.indexOf(Math.min(...costs));
  }

  #setPose(position, rotation) {
    const { camera } = this, { subject, viewingDistance } = this.description;
    camera.position.copy(position);
    camera.quaternion.copy(rotation);
    const toSubject = new Vector3(...subject).sub(position);
    const subjectDepth = toSubject.dot(camera.getWorldDirection(new Vector3()));
    this.controls.orbitRadius = subjectDepth > 0.9 * toSubject.length() ? subjectDepth : viewingDistance;
    this.#needsRender = true;
  }

  /** Fit the input camera's full field of view into the window, at any aspect ratio. */
  #resizeViewport() {
    if (!this.description) return;
    const { camera } = this, { inputs, nearPlane, viewingDistance } = this.description;
    const [x, y] = findInput(inputs, getElement("frame").valueAsNumber).tanHalfFov;
    this.renderer.setPixelRatio(Math.min(devicePixelRatio, 2));
    this.renderer.setSize(innerWidth, innerHeight, false);
    camera.aspect = innerWidth / innerHeight;
    camera.fov = MathUtils.radToDeg(2 * Math.atan(Math.max(y, x / camera.aspect)));
    [camera.near, camera.far] = [nearPlane, 10_000 * viewingDistance];
    camera.updateProjectionMatrix();
    this.#needsRender = true;
  }

  #advancePlayback(seconds) {
    const { cameras, trajectory, trajectoryFps } = this.description;
    this.#playbackSeconds = (this.#playbackSeconds + seconds) % ((trajectory.length - 1) / trajectoryFps);
    const position = this.#playbackSeconds * trajectoryFps, [startPose, endPose = startPose] = trajectory.slice(Math.floor(position));
    this.#setPose(getPosition(startPose).lerp(getPosition(endPose), position % 1), getRotation(startPose).slerp(getRotation(endPose), position % 1));
    getElement("frame").value = this.#findNearestRow(cameras, position / trajectory.length);
  }

  /** Render only after a change, so that an open tab does not slow a running reconstruction. */
  #updateFrame(seconds) {
    if (!this.mesh) return;
    this.controls.applyKeys(seconds);
    if (isPressed("play")) this.#advancePlayback(seconds);
    const isIdle = !this.#needsRender && !this.spark.sorting && this.spark.activeSplats > 0;
    document.body.dataset.state = isIdle ? "rendered" : "rendering";
    if (!this.#needsRender) return;
    this.#needsRender = false;
    this.trajectoryLines.clipNearCamera(this.camera, this.description.viewingDistance);
    this.renderer.render(this.scene, this.camera);
  }
}

async function showEmbeddedScene(viewer) {
  const text = atob(getElement("spz").textContent), fileBytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) fileBytes[i] = text.charCodeAt(i);
  await viewer.showScene(JSON.parse(getElement("description").textContent), { fileBytes, fileType: "spz" });
  setStatus("");
}

async function pollServer(viewer) {
  const fetchJson = async (name) => (await fetch(name)).json();
  for (let displayedVersion = 0; ; ) {
    const state = await fetchJson("state.json").catch(() => null);
    if (!state) return setStatus("The reconstruction has stopped. See the terminal for the cause.");
    setStatus(state.final ? "Loading…" : state.status);
    if (state.version > displayedVersion) {
      const url = new URL("scene.ply", location.href).href;
      await viewer.showScene(await fetchJson("description.json"), { url, fileType: "ply" });
      displayedVersion = state.version;
    }
    if (state.final) return setStatus("");
    // A hidden tab gets no animation frames, and so requests no previews.
    await new Promise((resolve) => setTimeout(() => requestAnimationFrame(resolve), POLL_MILLISECONDS));
  }
}

export async function runViewer() {
  const viewer = (window.viewer = new Viewer());
  await (getElement("spz") ? showEmbeddedScene(viewer) : pollServer(viewer));
}
