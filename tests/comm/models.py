"""Stock training code, kept on each worker between requests."""

import time

import torch
import torch.distributed as dist
from torch import nn

kept = {}


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 6), nn.Linear(6, 3)).double()


def batch(step, rank):
    generator = torch.Generator().manual_seed(step * 10 + rank)
    return torch.randn(4, 6, generator=generator, dtype=torch.float64)


def with_optimizer(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, foreach=False)
    return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)


def build(kind):
    model = network()
    if kind.startswith("ddp"):
        model = nn.parallel.DistributedDataParallel(
            model,
            bucket_cap_mb=None if kind == "ddp-compiled" else 0.0005,
            find_unused_parameters=kind == "ddp-unused",
            static_graph=kind == "ddp-static",
        )
        if kind == "ddp-compiled":
            model = torch.compile(model, backend="eager")
        if kind == "ddp-hook":
            from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

            model.register_comm_hook(None, allreduce_hook)
    else:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import parallel

        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        if kind == "fsdp":
            for module in (model[0], model[2], model):
                fully_shard(module, mesh=mesh)
        else:
            plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
            parallel.parallelize_module(model, mesh, plan)
    kept[kind] = with_optimizer(model)


def train(kind, steps, fail=None):
    """Trainer 1 raises in the last step, at the place that ``fail`` names."""
    model, optimizer, scheduler = kept[kind]

    def reach(place, step):
        if place == fail and step == steps[-1] and dist.get_rank() == 1:
            time.sleep(0.1)  # the others get as far as they can
            raise ValueError(place)

    for step in steps:
        optimizer.zero_grad()
        reach("forward", step)
        inputs = batch(step, 0 if kind == "tp" else dist.get_rank()).requires_grad_()
        inputs.register_hook(lambda _, step=step: reach("backward", step))
        model(inputs).square().mean().backward()
        reach("step", step)
        optimizer.step()
        reach("scheduler", step)
        scheduler.step()


def steps_taken(kind):
    return int(max((state["step"] for state in kept[kind][1].state.values()), default=0))


def weights(kind):
    whole = [
        p.full_tensor() if hasattr(p, "full_tensor") else p for p in kept[kind][0].parameters()
    ]
    return torch.cat([one.detach().flatten() for one in whole])


def reference(kind, steps, trainers):
    """The same training in one process."""
    model, optimizer, scheduler = with_optimizer(network())
    for step in steps:
        optimizer.zero_grad()
        inputs = torch.cat([batch(step, rank) for rank in range(1 if kind == "tp" else trainers)])
        model(inputs).square().mean().backward()
        optimizer.step()
        scheduler.step()
    return torch.cat([one.detach().flatten() for one in model.parameters()])


def rank_sum(group=None):
    total = torch.tensor([10.0 ** dist.get_rank()])
    dist.all_reduce(total, group=group)
    return total.item()
