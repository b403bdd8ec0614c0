"""A CPU build refuses to make or resize a CUDA storage directly, so both go through a tensor."""

import _simulated_cuda as native
import torch
from torch.storage import UntypedStorage


def new(cls, *args, **kwargs):
    device = kwargs.get("device")
    if device is None or torch.device(device).type != "cuda":
        return torch._C.StorageBase.__new__(cls, *args, **kwargs)
    contents = args[0] if args else 0
    make = torch.empty if isinstance(contents, int) else torch.tensor
    return make(contents, dtype=torch.uint8, device=device).untyped_storage()


def resize_(storage, size):
    if storage.device.type != "cuda":
        return torch._C.StorageBase.resize_(storage, size)
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        carrier = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    native.resize_storage(carrier, size)
    return storage


def install():
    UntypedStorage.__new__ = staticmethod(new)
    UntypedStorage.resize_ = resize_
