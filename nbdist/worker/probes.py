"""The workers' side of `Cluster.check`. All trainers call each probe together."""

import copy
import gc
import os
import platform
import re
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

import nbdist
from nbdist import comm, runtime
from nbdist.job import distribute, find, names
from nbdist.plan import Plan
from nbdist.ps.tables import DynamicEmbedding
from nbdist.runtime import step_timer
from nbdist.worker.parts import this_worker

Difference = tuple[float, str]
"""The largest absolute difference from the expected values, and what it is in."""

_JOB = "%dist_check"
_WORDS, _WIDTH, _STEPS = 50, 16, 2
_SETTING = re.compile(r"(?!.*(SECRET|TOKEN|KEY|PASS))(NBDIST|(TORCH_)?NCCL|GLOO|CUDA_VISIBLE)_")


class PlannedFailure(Exception):
    """What the check raises to test recovery."""


class _Twins:
    """A small float64 model under a plan, and its copy under DDP."""

    def __init__(self, plan: Plan, table: bool = False) -> None:
        device, hidden = comm.world().device, 8 * dist.get_world_size()
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            torch.default_generator.manual_seed(dist.get_rank())
            self.batches = iter(torch.randint(_WORDS, (64, 6 + dist.get_rank() % 2, 2)).to(device))
            torch.default_generator.manual_seed(0)
            twin = nn.Sequential(
                nn.Embedding(_WORDS, _WIDTH), nn.BatchNorm1d(_WIDTH), nn.Linear(_WIDTH, hidden),
                nn.Tanh(), nn.Linear(hidden, _WORDS),
            ).to(device, torch.float64)  # fmt: skip
        model: Any = copy.deepcopy(twin)
        if table:
            rows, model[0] = model[0].weight.detach(), DynamicEmbedding(_WIDTH).to(device).double()
            model[0].upsert(torch.arange(_WORDS, device=device), rows)
        # Unlike Adam's, this update depends on the gradient's scale. Tables can follow it exactly.
        self.sides = [
            (side, torch.optim.Adagrad(side.parameters(), 0.1, initial_accumulator_value=0.1))
            for side in (model, DistributedDataParallel(twin))
        ]
        self.job = distribute(*self.sides[0], plan, name=_JOB)
        self.twin, self.table = twin, model[0] if table else None

    @torch.enable_grad()
    def train(self) -> Difference:
        ours: dict[str, Tensor] = {}
        theirs: dict[str, Tensor] = {}
        for step in range(_STEPS):
            ids, targets = next(self.batches).unbind(1)
            for (model, optimizer), seen in zip(self.sides, (ours, theirs), strict=True):
                loss = nn.functional.cross_entropy(model(ids), targets)
                loss.backward()
                norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad()
                seen |= {f"loss {step}": loss.detach(), f"gradient norm {step}": norm}
        ours |= self.job.state_dict()
        if self.table is not None:
            ours["0.weight"] = self.table.export()[1]
        return _largest(ours, theirs | self.twin.state_dict())


@dataclass
class _Check:
    """What lasts from one probe to the next."""

    users_error: BaseException | None = None
    twins: _Twins | None = None


def begin() -> dict[str, Any]:
    """On every worker: keep the check out of traffic, profiles and %dist_debug. Gives facts."""
    comm.meter.pause(True)
    step_timer.timer().enabled = False
    runtime.state(_Check).users_error = this_worker().tasks.last_error
    device = comm.world().device
    hardware, versions = f"{platform.machine()}, {len(os.sched_getaffinity(0))} cores", ""
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        hardware = f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB"
        nccl = ".".join(map(str, torch.cuda.nccl.version())) if dist.is_nccl_available() else None
        versions = f", CUDA {torch.version.cuda}, NCCL {nccl}"
    return {
        "hardware": hardware,
        "software": f"nbdist {nbdist.__version__}, torch {torch.__version__}{versions}, "
        f"Python {platform.python_version()}, {platform.system()} {platform.release()}",
        "settings": [f"{k}={v}" for k, v in sorted(os.environ.items()) if _SETTING.match(k)],
    }


def end() -> None:
    """On every worker that is alive, however the probes ended."""
    check = runtime.state(_Check)
    runtime.discard(_Check)
    if _JOB in names():
        find(_JOB).end("the check is over")
    this_worker().tasks.last_error, check.twins = check.users_error, None
    comm.meter.pause(False)
    step_timer.timer().enabled = comm.world().rank is not None
    gc.collect()


def backends() -> str:
    here = comm.world()
    own = here.backend(on_gpu=here.device.type == "cuda")
    return f"Backend: {own} for jobs, {dist.get_backend()} for torch.distributed."


def collectives() -> Difference:
    """Sums through `torch.distributed` alone: a small one, and one that NCCL sends in chunks."""
    size, ours, theirs = dist.get_world_size(), {}, {}
    for count in 3, 1 << 20:
        name, pattern = f"a sum of {count} floats", torch.arange(count, device="cpu").float() % 7
        ours[name] = (pattern + dist.get_rank()).to(comm.world().device)
        dist.all_reduce(ours[name])
        theirs[name] = size * pattern + sum(range(size))
    return _largest(ours, theirs)


def compare(plans: list[Plan], table: bool = False) -> Difference:
    """Train beside DDP under the first plan, and move to each other in turn."""
    twins = runtime.state(_Check).twins = _Twins(plans[0], table)
    differences = [twins.train()]
    for plan in plans[1:]:
        twins.job.apply(plan)
        differences.append(twins.train())
    return max(differences)


def fail_beside_a_collective() -> None:
    """The last trainer raises, and never joins the others' all-reduce."""
    if dist.get_rank() == dist.get_world_size() - 1:
        raise PlannedFailure
    collectives()


def carry_on() -> Difference:
    """After that failure, sums are right and the job of the last `compare` still matches DDP."""
    twins = runtime.state(_Check).twins
    assert twins is not None
    return max(collectives(), twins.train())


def work_in_progress() -> str | None:
    """What a recovery would take from the user, if anything."""
    jobs = [find(name) for name in names() if name != _JOB]
    models = {f"job {job.name!r}": [job.model] for job in jobs}
    gc.collect()
    stock = DistributedDataParallel, FSDPModule
    models["a DDP or FSDP2 model"] = [o for o in gc.get_objects() if issubclass(type(o), stock)]
    for owner, own in models.items():
        if any(param.grad is not None for model in own for param in model.parameters()):
            return f"it would clear the gradients of {owner}; call zero_grad() first"
    if any(job.plan.ps_mode != "sync" for job in jobs):
        return "it would reset the clocks of a job in async or geo mode"
    return None


def _largest(ours: dict[str, Tensor], theirs: dict[str, Tensor]) -> Difference:
    gaps = {name: (ours[name].cpu() - theirs[name].cpu()).abs().max() for name in theirs}
    return max((gap.double().nan_to_num(torch.inf).item(), name) for name, gap in gaps.items())
