"""Every kind of placement matches DDP on GPUs."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import nbdist
from nbdist import Plan
from tests.job.plans import PLANS
from tests.job.twins import Twins, accumulating_step, loss_of, ordinary_step

NAMES = [*PLANS, "on the server's GPU", "on a trainer's GPU", "tensor parallel", "remote"]


def plan_named(name):
    """Called on a trainer, since it depends on the cluster."""
    devices = nbdist.comm.world().workers.devices
    split = {"fc1.weight": ("tp", None), "embed.weight": (None, "tp")}
    return {
        **PLANS,
        "on the server's GPU": Plan(place={"*": str(devices["ps0"])}),
        "on a trainer's GPU": Plan(place={"fc1.*": str(devices["trainer1"])}),
        "tensor parallel": Plan(mesh={"dp": dist.get_world_size() // 2, "tp": 2}, place=split),
        "remote": Plan(run={"fc1": str(devices["ps0"])}),
    }[name]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("step", [ordinary_step, accumulating_step])
def test_a_plan_matches_ddp(gpus, name, step):
    def train():
        twins = Twins(plan_named(name))
        twins.train(5, step)
        twins.check()

    gpus.call(train)


def test_live_edits_match_ddp_with_a_fused_optimizer(gpus):
    def train():
        twins = Twins(None, optimize=lambda m: torch.optim.AdamW(m.parameters(), fused=True))
        for name in [*NAMES[1:], "replicated"]:
            twins.train(2)
            twins.job.apply(plan_named(name))
        twins.train(2)
        twins.check()

    gpus.call(train)


@pytest.mark.parametrize("name", ["replicated", "mixed"])
@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler_skips_everywhere_when_one_trainer_overflows(gpus, name, fused):
    def train():
        def optimize(model):
            return torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, fused=fused)

        twins = Twins(PLANS[name], optimize=optimize, dtype=torch.float32)
        kind = nbdist.comm.world().device.type
        sides = twins.ours, twins.reference
        scalers = {side: torch.amp.GradScaler(kind, init_scale=1024) for side in sides}

        def step(side, number):
            scaler, loss = scalers[side], loss_of(side.call, number)
            overflow = number == 1 and dist.get_rank() == 1
            scaler.scale(loss * (torch.inf if overflow else 1)).backward()
            scaler.step(side.optimizer)
            scaler.update()
            side.optimizer.zero_grad()
            return loss, scaler.get_scale()

        twins.train(4, step)
        return scalers[twins.ours].get_scale()

    assert set(gpus.call(train).values()) == {512}


@pytest.mark.parametrize("name", ["sharded", "served"])
def test_many_buckets_match_ddp_on_a_side_stream(gpus, name):
    """Large layers keep the GPU behind the host, which shows a missing wait."""

    def train():
        device = nbdist.comm.world().device
        layers = (nn.Sequential(nn.Linear(800, 800), nn.Tanh()) for _ in range(4))
        twins = Twins(PLANS[name], lambda: nn.Sequential(*layers))

        def step(side, number):
            generator = torch.Generator().manual_seed(100 * number + dist.get_rank())
            x = torch.randn(64, 800, generator=generator, dtype=torch.float64).to(device)
            loss = F.mse_loss(side.call(x), x)
            loss.backward()
            side.optimizer.step()
            side.optimizer.zero_grad()
            return loss

        module = torch.get_device_module(device)
        module.synchronize()
        with module.stream(module.Stream()):
            twins.train(3, step)
            twins.check()

    gpus.call(train)


def test_a_checkpoint_moves_between_plans_with_the_gpus_random_state(gpus, tmp_path):
    def train():
        twins, device = Twins(PLANS["mixed"]), nbdist.comm.world().device
        twins.train(2)
        twins.job.save(tmp_path)
        expected = torch.rand(4, device=device)
        twins.job.apply(plan_named("on the server's GPU"))
        twins.job.load(tmp_path)
        assert torch.equal(torch.rand(4, device=device), expected)
        twins.train(2)
        twins.check()

    gpus.call(train)


def test_a_table_on_the_server_trains_like_an_embedding(gpus):
    def train():
        world = nbdist.comm.world()
        torch.manual_seed(0)
        plain = nn.Embedding(8, 4).to(world.device)
        model = nn.Sequential(nbdist.DynamicEmbedding(4)).to(world.device)
        keys = torch.arange(8, device=world.device)
        model[0].upsert(keys, copy.deepcopy(plain.weight.data))
        ours, theirs = (torch.optim.SGD(one.parameters(), 0.1) for one in (model, plain))
        nbdist.distribute(model, ours)
        for call, optimizer in (model, ours), (nn.parallel.DistributedDataParallel(plain), theirs):
            for _ in range(3):
                call(keys[world.rank :]).square().sum().backward()
                optimizer.step()
                optimizer.zero_grad()
        with torch.no_grad():
            torch.testing.assert_close(model(keys), plain(keys))

    gpus.call(train)


def test_each_worker_is_on_the_gpu_that_the_notebook_names(real_gpus, running):
    found = real_gpus.gather("str(torch.cuda.get_device_properties(device).uuid)", on="*")
    for name, device in real_gpus.devices.items():
        assert found[name] == str(torch.cuda.get_device_properties(device).uuid)
    on_nccl = set(real_gpus.gather("'nccl' in dist.get_backend()").values())
    assert on_nccl == {running.name == "nccl"}
    assert all(real_gpus.gather("torch.cuda.current_device() == device.index").values())
