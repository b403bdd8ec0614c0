"""Clusters on whatever GPUs there are, real or simulated.

``NBDIST_TEST_DEVICE=cpu`` runs these tests on the CPU, which checks the tests and no GPU path.
"""

import os

import pytest
import torch

import nbdist
from tests.conftest import tidy, warm_up

ON_CPU = os.environ.get("NBDIST_TEST_DEVICE") == "cpu"


def options(layout):
    count = torch.cuda.device_count()
    if ON_CPU and layout == "shared":
        return {"workers": 2, "device": "cpu"}
    if not count:
        pytest.skip("There is no CUDA GPU.")
    if layout == "nccl" and not torch.distributed.is_nccl_available():
        pytest.skip("This build of torch has no NCCL.")
    if layout == "shared" or count == 1:
        return {"workers": 2, "gpus": [count - 1], "ps_gpus": [0]}
    gpus = list(range(count))[::-1][: 4 if count >= 4 else 2]  # not the usual order
    return {"workers": len(gpus), "gpus": gpus, "ps_gpus": [0]}


class Layout:
    """A cluster that tests share. If one of them leaves it shut down, the next gets a new one."""

    def __init__(self, name):
        self.name, self.options, self.cluster = name, options(name), None

    def start(self):
        if self.cluster is None or self.cluster.closed:
            self.cluster = nbdist.Cluster(ps=1, namespace={}, **self.options)
            self.cluster.run("torch.backends.cudnn.allow_tf32 = False", on="*")
            warm_up(self.cluster)
        return self.cluster


@pytest.fixture(scope="package", params=["shared", "nccl"])
def running(request):
    yield (layout := Layout(request.param))
    if layout.cluster is not None:
        layout.cluster.shutdown()


@pytest.fixture
def gpus(running, monkeypatch):
    """Trainers, and a server on GPU 0.

    "shared" is two trainers on one GPU, without NCCL. "nccl" is a GPU for each trainer or, where
    there is only one, NCCL between two trainers that share it.
    """
    shares_nccl = running.name == "nccl" and torch.cuda.device_count() == 1
    monkeypatch.setenv("NBDIST_SHARED_GPU_NCCL", str(int(shares_nccl)))  # restarts read it too
    yield (cluster := running.start())
    tidy(cluster)


@pytest.fixture
def real_gpus(gpus):
    """For tests that need CUDA itself, simulated or not."""
    if ON_CPU:
        pytest.skip("This has no counterpart on the CPU.")
    return gpus
