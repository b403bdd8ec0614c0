"""Pipelines on GPUs: point-to-point transfers beside the collectives of other axes."""

import pytest
import torch
import torch.distributed as dist

from tests.gpu.syncs import host_syncs
from tests.pipeline.staged_zoo import MODELS, pair_for, plan_for, tokens
from tests.spmd.harness import close
from tests.support.cases import mostly_slow


def train(name):
    meshes = [{"pp": 2}]
    if dist.get_world_size() == 4:
        meshes = [{"pp": 4}, {"dp": 2, "pp": 2}, {"pp": 2, "tp": 2}]
    pair = pair_for(name, meshes[0]).train(2)
    for mesh in meshes:
        pair.job.apply(plan_for(name, mesh, moved=True))
        pair.train(2)
    return pair.fallbacks()


@pytest.mark.parametrize("name", mostly_slow(MODELS, lambda name: name == "skips"))
def test_stages_match_ddp(gpus, name):
    assert gpus.call(train, name)["trainer0"] == []


def steady_steps():
    mesh = {"dp": dist.get_world_size() // 2, "pp": 2}
    pair = pair_for("skips", mesh, recompute=["blocks.2"])
    ids = tokens(1)
    with torch.no_grad():
        close(pair.model(ids, ids)[1], pair.twin(ids))
    for _ in range(3):
        with host_syncs() as syncs:
            pair.model(ids, ids)[0].backward()
            pair.optimizers[0].step()
            pair.optimizers[0].zero_grad()
    return syncs


def test_a_steady_step_over_stages_makes_no_host_sync(real_gpus, request):
    if request.node.callspec.params["running"] == "shared":
        pytest.skip("Trainers that share a GPU pass their tensors through the host.")
    assert not any(real_gpus.call(steady_steps).values())
