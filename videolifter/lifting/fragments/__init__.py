"""The fragment builder: seeds local Gaussians from a multi-view stereo prior."""
