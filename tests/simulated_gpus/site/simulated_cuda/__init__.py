"""Completes a CPU build of PyTorch with simulated CUDA and NCCL, step by step as it is imported."""

import os
import sys


def install():
    sys.meta_path.insert(0, ImportWatcher())
    # Programs look for the driver's device file to learn whether importing torch is worth it.
    exists = os.path.exists
    os.path.exists = lambda path: path == "/dev/nvidiactl" or exists(path)


class ImportWatcher:
    """Takes a step just before each of these modules is first imported. It finds none itself."""

    def __init__(self):
        self.steps = {
            "torch._C": load_library,
            "torch.cuda": add_cuda,
            "torch.distributed.distributed_c10d": add_nccl,
        }

    def find_spec(self, name, path=None, target=None):
        if name in self.steps:
            self.steps[name]()
            self.steps.pop(name)


def load_library():
    from simulated_cuda import build

    build.load(os.path.dirname(sys.modules["torch"].__file__))


def add_cuda():
    from simulated_cuda import cuda_bindings, storage

    cuda_bindings.install()
    storage.install()


def add_nccl():
    from simulated_cuda import nccl_bindings

    nccl_bindings.install()
