"""A mock device that is as strict as a GPU about mixing its tensors with the host's."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

DEVICE = torch.device("cpu", 1)
_HOST_ONLY_FUNCTIONS = {"numpy", "__array__"}
# These take host tensors as indices or sources, and their result is on the first argument's device.
_CROSS_DEVICE_FUNCTIONS = {
    "__getitem__",
    "__setitem__",
    "copy_",
    "new_tensor",
    "as_tensor",
    "tensor",
}


def _is_on_device(value):
    if isinstance(value, Tensor):
        return getattr(value, "_on_second_device", False)
    return isinstance(value, torch.device) and value == DEVICE


class MockDeviceMode(TorchFunctionMode):
    """Marks the tensors that are created on `DEVICE`, and those that are derived from them."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        result = function(*args, **kwargs)
        if name == "__get__" and isinstance(result, torch.device):
            return DEVICE if _is_on_device(args[0]) else result
        leaves = tree_leaves((args, kwargs))
        if name in ("to", "cpu"):
            targets = [leaf for leaf in leaves[1:] if isinstance(leaf, Tensor | torch.device | str)]
            is_on_device = name == "to" and _is_on_device((targets or args)[0])
            if result is args[0] and is_on_device != _is_on_device(result):
                result = result.clone()
        elif kwargs.get("device") is not None:
            is_on_device = _is_on_device(kwargs["device"])
        else:
            is_on_device = self._check_operands(name, leaves)
        for tensor in tree_leaves(tuple(result) if isinstance(result, tuple) else result):
            if isinstance(tensor, Tensor):
                tensor._on_second_device = is_on_device
        return result

    @staticmethod
    def _check_operands(name, leaves):
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if not any(map(_is_on_device, tensors)):
            return False
        if name in _HOST_ONLY_FUNCTIONS:
            raise TypeError("a tensor on the device cannot become an array; call .cpu() first")
        if name in _CROSS_DEVICE_FUNCTIONS and (_is_on_device(tensors[0]) or name == "copy_"):
            return _is_on_device(tensors[0])
        # Host scalars may be combined with tensors on any device.
        if any(leaf.ndim and not _is_on_device(leaf) for leaf in tensors):
            raise RuntimeError(f"{name} mixes tensors on the host and on the device")
        return True
