"""Checks of an installation: the kernel checks of `doctor`, and the end-to-end `demo`."""
