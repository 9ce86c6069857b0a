"""The joint optimiser of Gaussians, poses and exposure."""
