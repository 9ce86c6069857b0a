// Orbiting and flying, about the scene's up vector.
import { MathUtils, Quaternion, Vector3 } from "three";

const RADIANS_PER_SCREEN_HEIGHT = Math.PI;
const MAX_ELEVATION_SINE = 0.995;
const DIRECTION_BY_KEY = {
  KeyW: [0, 0, -1], KeyS: [0, 0, 1], KeyA: [-1, 0, 0], KeyD: [1, 0, 0], KeyQ: [0, -1, 0], KeyE: [0, 1, 0],
};

export class Controls {
  isFlying = false;
  up = new Vector3(0, -1, 0);
  orbitRadius = 1; // from the camera to the point that it orbits
  viewingDistance = 1; // the scene's scale, which sets speeds
  #pointers = new Map();
  #pressedKeys = new Set();

  constructor(camera, canvas, onMove) {
    Object.assign(this, { camera, canvas, onMove });
    canvas.oncontextmenu = (event) => event.preventDefault();
    canvas.onpointerdown = (event) => {
      canvas.setPointerCapture(event.pointerId);
      this.#pointers.set(event.pointerId, { x: event.clientX, y: event.clientY });
    };
    canvas.onpointerup = canvas.onpointercancel = (event) => this.#pointers.delete(event.pointerId);
    canvas.onpointermove = (event) => this.#handleDrag(event);
    canvas.addEventListener("wheel", (event) => {
      event.preventDefault();
      const pixels = event.deltaY * (event.deltaMode ? 30 : 1);
      this.#dollyCamera(Math.exp(MathUtils.clamp(pixels, -200, 200) * (event.ctrlKey ? 0.01 : 0.001)));
      onMove();
    }, { passive: false });
    addEventListener("keydown", (event) => event.ctrlKey || event.metaKey || this.#pressedKeys.add(event.code));
    addEventListener("keyup", (event) => this.#pressedKeys.delete(event.code));
    addEventListener("blur", () => this.#pressedKeys.clear());
  }

  /** Move the camera by the pressed keys, over `seconds`. */
  applyKeys(seconds) {
    const step = new Vector3();
    for (const code of this.#pressedKeys) step.add(new Vector3(...(DIRECTION_BY_KEY[code] ?? [])));
    if (!step.lengthSq()) return;
    const speedFactor = this.#pressedKeys.has("ShiftLeft") || this.#pressedKeys.has("ShiftRight") ? 3 : 1;
    step.multiplyScalar(0.6 * this.viewingDistance * speedFactor * seconds);
    this.camera.translateX(step.x).translateZ(step.z).position.addScaledVector(this.up, step.y);
    this.onMove();
  }

  #handleDrag(event) {
    const pointer = this.#pointers.get(event.pointerId);
    if (!pointer) return;
    const dx = (event.clientX - pointer.x) / this.canvas.clientHeight;
    const dy = (event.clientY - pointer.y) / this.canvas.clientHeight;
    const previousPinchDistance = this.#measurePinchDistance();
    Object.assign(pointer, { x: event.clientX, y: event.clientY });
    if (this.#pointers.size > 1) {
      this.#dollyCamera(previousPinchDistance / this.#measurePinchDistance());
      this.#panCamera(dx / 2, dy / 2);
    } else if (event.buttons > 1 || event.shiftKey) {
      this.#panCamera(dx, dy);
    } else {
      const speed = RADIANS_PER_SCREEN_HEIGHT / (this.isFlying ? 2 : 1);
      this.#rotateCamera(-dx * speed, -dy * speed);
    }
    this.onMove();
  }

  #measurePinchDistance() {
    const [pointerA, pointerB = pointerA] = this.#pointers.values();
    return Math.max(1, Math.hypot(pointerA.x - pointerB.x, pointerA.y - pointerB.y));
  }

  #getWorldAxis(x, y, z) {
    return new Vector3(x, y, z).applyQuaternion(this.camera.quaternion);
  }

  #rotateCamera(yaw, pitch) {
    const { camera } = this, pivotDistance = this.isFlying ? 0 : this.orbitRadius;
    camera.translateZ(-pivotDistance);
    camera.quaternion.premultiply(new Quaternion().setFromAxisAngle(this.up, yaw));
    const elevation = Math.asin(MathUtils.clamp(this.#getWorldAxis(0, 0, -1).dot(this.up), -1, 1));
    const maxElevation = Math.max(Math.asin(MAX_ELEVATION_SINE), Math.abs(elevation));
    camera.rotateX(MathUtils.clamp(elevation + pitch, -maxElevation, maxElevation) - elevation);
    // An input camera has some roll. It is removed gradually during rotation, to avoid a jump.
    const roll = this.#getWorldAxis(1, 0, 0).dot(this.up);
    camera.rotateZ(-roll * Math.min(1, 3 * Math.hypot(yaw, pitch)));
    camera.quaternion.normalize();
    camera.translateZ(pivotDistance);
  }

  #panCamera(dx, dy) {
    const height = 2 * this.orbitRadius * Math.tan(MathUtils.degToRad(this.camera.fov / 2));
    this.camera.translateX(-dx * height).translateY(dy * height);
  }

  /** Scale the orbit radius. At its minimum the centre moves forward, so the camera never stops. */
  #dollyCamera(factor) {
    this.camera.translateZ((factor - 1) * this.orbitRadius);
    if (!this.isFlying) this.orbitRadius = Math.max(factor * this.orbitRadius, 0.15 * this.viewingDistance);
  }
}
