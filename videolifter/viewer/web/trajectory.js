// The camera path as a line, with a small frustum for some of the cameras.
import { BufferGeometry, LineBasicMaterial, LineSegments, Plane, Quaternion, Vector3 } from "three";

const MAX_FRUSTUMS = 60;

export const getPosition = (pose) => new Vector3().fromArray(pose);
export const getRotation = (pose) => new Quaternion().fromArray(pose, 3).normalize();

export const findInput = (inputs, row) => inputs.findLast(({ firstRow }) => firstRow <= row);

export class TrajectoryLines extends LineSegments {
  constructor() {
    super(new BufferGeometry(), new LineBasicMaterial({ color: 0x4da3ff, depthTest: false, transparent: true }));
    this.renderOrder = 1;
    this.visible = false;
    this.material.clippingPlanes = [new Plane()];
  }

  /** Clip nearby lines, which would cross the whole image when viewed from an input camera. */
  clipNearCamera(camera, viewingDistance) {
    const viewDirection = camera.getWorldDirection(new Vector3());
    this.material.clippingPlanes[0].set(viewDirection, -viewDirection.dot(camera.position) - 0.25 * viewingDistance);
  }

  setCameras({ cameras, inputs, viewingDistance }) {
    const vertices = [], stride = Math.ceil(cameras.length / MAX_FRUSTUMS);
    cameras.forEach((pose, index) => {
      const apex = getPosition(pose), { firstRow, tanHalfFov: [x, y] } = findInput(inputs, index);
      if (index > firstRow) vertices.push(getPosition(cameras[index - 1]), apex);
      if (index % stride) return;
      const corners = [[-x, -y], [x, -y], [x, y], [-x, y]].map(([right, up]) =>
        new Vector3(right, up, -1).multiplyScalar(0.05 * viewingDistance).applyQuaternion(getRotation(pose)).add(apex));
      corners.forEach((corner, cornerIndex) => vertices.push(apex, corner, corner, corners[(cornerIndex + 1) % 4]));
    });
    this.geometry.dispose();
    this.geometry = new BufferGeometry().setFromPoints(vertices);
  }
}
