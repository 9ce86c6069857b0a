"""gsplat as a back end. It rasterises; the loss and the update are still this project's kernels."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from videolifter.splatting import layout
from videolifter.splatting.gaussians import Gaussians
from videolifter.splatting.gpu.driver import CudaDevice
from videolifter.splatting.gpu.job import Job
from videolifter.splatting.gpu.kernels import (
    CudaBackend,
    create_launch,
    get_loss_launches,
    get_update_launches,
)
from videolifter.splatting.model import GaussianModel
from videolifter.splatting.views import Views


def rasterise_gaussians(
    gaussians: Gaussians,
    cam_from_world: Tensor,
    intrinsics_matrix: Tensor,
    near_plane: float,
    image_size: tuple[int, int],
    features: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """Return gsplat's image, alpha and intermediates. (N, C) `features` replace the SH colours."""
    import gsplat

    return gsplat.rasterization(
        gaussians.means,
        gaussians.quats_wxyz,
        gaussians.log_scales.exp(),
        gaussians.opacity_logits.sigmoid(),
        gaussians.harmonics if features is None else features,
        cam_from_world[None],
        intrinsics_matrix[None],
        *image_size,
        near_plane=near_plane,
        sh_degree=gaussians.degree if features is None else None,
        packed=False,
        **options,
    )


def unpack_camera(view_record: np.ndarray, device: torch.device) -> tuple[Tensor, Tensor, float]:
    """Return the pose, intrinsics matrix and near plane of `view_record`."""
    pose = np.eye(4, dtype=np.float32)
    pose[:3, :3], pose[:3, 3] = view_record["rotation"], view_record["translation"]
    fx, fy, cx, cy = view_record["pinhole"].tolist()
    intrinsics_matrix = torch.tensor([[fx, 0, cx], [0, fy, cy], [0, 0, 1]], device=device)
    return torch.from_numpy(pose).to(device), intrinsics_matrix, float(view_record["near_plane"])


def compute_loss_gradient(cuda_device: CudaDevice, job: Job, image: Tensor) -> Tensor:
    """Return the (H, W, 3) gradient of the job's current loss by colour."""
    job.buffers["image"] = layout.pad_image(image.detach()[..., :3].permute(2, 0, 1))
    cuda_device.launch_kernels(get_loss_launches(job), job.pack_argument())
    return job.buffers["d_image"][:, : len(image), : image.shape[1]].permute(1, 2, 0)


class GsplatBackend:
    def __init__(self, native_backend: CudaBackend) -> None:
        import gsplat

        self._native_backend = native_backend
        self.description = f"{native_backend.description} with gsplat {gsplat.__version__}"

    def render_planes(
        self,
        parameters: Tensor,
        gaussian_count: int,
        view_record: np.ndarray,
        image_size: tuple[int, int],
    ) -> Tensor:
        if not gaussian_count:
            return self._native_backend.render_planes(
                parameters, gaussian_count, view_record, image_size
            )
        pose = unpack_camera(view_record, parameters.device)[0]
        return _rasterise_planes(
            layout.unpack_gaussians(parameters, gaussian_count), pose, view_record, image_size
        )

    @torch.enable_grad()
    def compute_gradients(
        self,
        parameters: Tensor,
        gaussian_count: int,
        view_record: np.ndarray,
        image_size: tuple[int, int],
        d_image: Tensor,
    ) -> tuple[Tensor, Tensor]:
        if not gaussian_count:
            return self._native_backend.compute_gradients(
                parameters, gaussian_count, view_record, image_size, d_image
            )
        pose = unpack_camera(view_record, parameters.device)[0]
        leaves = parameters.detach().requires_grad_(), pose.requires_grad_()
        image = _rasterise_planes(
            layout.unpack_gaussians(leaves[0], gaussian_count), pose, view_record, image_size
        )
        d_parameters, d_pose = torch.autograd.grad(image, leaves, d_image)
        d_rotation = torch.linalg.cross(pose.detach()[:3], d_pose[:3], dim=0).sum(1)
        return d_parameters, torch.cat([d_pose[:3, 3], d_rotation])

    def run_steps(self, model: GaussianModel, views: Views, steps: np.ndarray) -> None:
        if not (model.count and len(steps)):
            return self._native_backend.run_steps(model, views, steps)
        job = self._native_backend.create_training_job(model, views, steps)
        for step in steps:
            stride, phase = int(step["stride"]), tuple(step["phase"].tolist())
            view_record = views.get_sampled_record(step["view"], stride, phase)
            self._train_step(job, model, view_record, float(step["background_colour"]))
            views.records[...] = job.read_views()

    @torch.enable_grad()
    def _train_step(
        self, job: Job, model: GaussianModel, view_record: np.ndarray, background_colour: float
    ) -> None:
        import gsplat

        gaussians = layout.unpack_gaussians(model.parameters, model.count)
        pose, intrinsics_matrix, near_plane = unpack_camera(view_record, model.device)
        offsets = gaussians.means + pose[:3, 3] @ pose[:3, :3]
        colours = gsplat.spherical_harmonics(model.degree, offsets, gaussians.harmonics)
        # An empty channel, whose gradient sums each Gaussian's weight.
        features = F.pad((colours + 0.5).clamp(min=0), (0, 1)).requires_grad_()
        for leaf in (gaussians.means, gaussians.opacity_logits):
            leaf.requires_grad_()
        image, alpha, intermediates = rasterise_gaussians(
            gaussians,
            pose,
            intrinsics_matrix,
            near_plane,
            job.image_size,
            features,
            eps2d=float(view_record["dilation"]),
            absgrad=True,
        )
        image = image + F.pad(background_colour * (1 - alpha).expand(-1, -1, -1, 3), (0, 1))

        d_image = F.pad(
            compute_loss_gradient(self._native_backend.cuda_device, job, image[0]), (0, 1), value=1
        )
        d_centres, d_conics, d_opacities, d_features = torch.autograd.grad(
            image,
            [
                intermediates["means2d"],
                intermediates["conics"],
                intermediates["opacities"],
                features,
            ],
            d_image[None],
        )
        d_log_opacities = (d_opacities * intermediates["opacities"].detach()).T
        absolute_d_centres = intermediates["means2d"].absgrad[0]
        gradients = [d_centres[0], d_conics[0], d_log_opacities, d_features, absolute_d_centres]
        job.buffers["conic_gradients"] = torch.cat(gradients, 1)
        launches = [
            create_launch("convert_conic_gradients", model.count),
            *get_update_launches(job),
        ]
        self._native_backend.cuda_device.launch_kernels(launches, job.pack_argument())


def _rasterise_planes(
    gaussians: Gaussians, pose: Tensor, view_record: np.ndarray, image_size: tuple[int, int]
) -> Tensor:
    _, intrinsics_matrix, near_plane = unpack_camera(view_record, pose.device)
    image, alpha, _ = rasterise_gaussians(
        gaussians,
        pose,
        intrinsics_matrix,
        near_plane,
        image_size,
        render_mode="RGB+D",
        eps2d=float(view_record["dilation"]),
    )
    return layout.pad_image(torch.cat([image, alpha], -1)[0].permute(2, 0, 1))
