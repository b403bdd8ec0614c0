"""Clusters on whatever GPUs there are.

``NBDIST_TEST_DEVICE=cpu`` runs these tests on the CPU, which checks the tests and no GPU path.
"""

import os

import pytest
import torch

import nbdist
from tests.conftest import tidy

ON_CPU = os.environ.get("NBDIST_TEST_DEVICE") == "cpu"


def options(layout):
    count = torch.cuda.device_count()
    if ON_CPU and layout == "shared":
        return {"workers": 2, "device": "cpu"}
    if not count:
        pytest.skip("There is no CUDA GPU.")
    if layout == "shared":
        return {"workers": 2, "gpus": [count - 1], "ps_gpus": [0]}
    if count < 2 or not torch.distributed.is_nccl_available():
        pytest.skip("NCCL needs two GPUs.")
    gpus = list(range(count))[::-1][: 4 if count >= 4 else 2]  # not the usual order
    return {"workers": len(gpus), "gpus": gpus, "ps_gpus": [0]}


@pytest.fixture(scope="package", params=["shared", "nccl"])
def running(request):
    with nbdist.Cluster(ps=1, namespace={}, **options(request.param)) as cluster:
        cluster.run("torch.backends.cudnn.allow_tf32 = False", on="*")
        yield cluster


@pytest.fixture
def gpus(running):
    """Two trainers on one GPU, or a GPU each under NCCL; and a server on GPU 0."""
    yield running
    tidy(running)


@pytest.fixture
def real_gpus(gpus):
    if ON_CPU:
        pytest.skip("This has no counterpart on the CPU.")
    return gpus
