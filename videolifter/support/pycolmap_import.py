"""The package's only import of pycolmap, whose glog installs signal handlers when it loads."""

from videolifter.support.signals import preserve_signal_handlers

with preserve_signal_handlers():
    import pycolmap

__all__ = ["pycolmap"]
