"""The cost of explaining and planning a 7B model, and how good the plans and estimates are."""

import multiprocessing
import resource
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import nbdist
from benchmarks.report import Row, show
from nbdist import presets
from nbdist.planner import Hardware

DEVICES = 1024


def _llama(task: str) -> tuple[float, float]:
    """Seconds, and the process's peak MB. It runs in a fresh process, after the imports."""
    from transformers import LlamaConfig, LlamaForCausalLM

    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig()).bfloat16()  # the defaults are those of Llama 7B
    ids = torch.randint(32_000, (1, 2048))
    example = {"input_ids": ids, "labels": ids}
    optimizer = torch.optim.AdamW(model.parameters())
    place = {
        "*.weight": ("dp", None),
        "*.[qkv]_proj.weight": (("tp", "dp"), None),
        "*.[gu]*_proj.weight": (("tp", "dp"), None),
        "*.o_proj.weight": ("dp", "tp"),
        "*.down_proj.weight": ("dp", "tp"),
    }
    start = time.perf_counter()
    if task == "autoplan":
        nbdist.autoplan(model, example, DEVICES, memory="40GiB", optimizer=optimizer)
    else:
        plan = nbdist.Plan(mesh={"dp": DEVICES // 8, "tp": 8}, place=place)
        repr(nbdist.explain(model, plan, example, optimizer))  # works out traffic, memory and time
    seconds = time.perf_counter() - start
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def _wide() -> tuple[nn.Module, torch.Tensor]:
    """Many weights and few rows."""
    layers = nn.Linear(1024, 2048), nn.ReLU(), nn.Linear(2048, 1024), nn.ReLU(), nn.Linear(1024, 10)
    return nn.Sequential(*layers), torch.randn(16, 1024)


def _convolutional() -> tuple[nn.Module, torch.Tensor]:
    """Few weights and large activations."""
    convolutions = nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.ReLU()
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)
    return nn.Sequential(*convolutions, *head), torch.randn(16, 3, 32, 32)


def _transformer() -> tuple[nn.Module, torch.Tensor]:
    layers = [nn.TransformerEncoderLayer(384, 4, 1536, 0.0, batch_first=True) for _ in range(4)]
    return nn.Sequential(*layers), torch.randn(2, 32, 384)


# The limit is a share of the replicated plan's peak, so that under 1 it rules that plan out.
MODELS = {"wide MLP": (_wide, 2), "CNN": (_convolutional, 2), "transformer": (_transformer, 0.8)}


def _times(build: Callable[[], Any], plans: list[nbdist.Plan], rounds: int) -> list[float]:
    """Median seconds a step. The plans take turns, so that noise strikes all."""
    device, jobs = nbdist.comm.world().device, []
    for index, plan in enumerate(plans):
        model, batch = (one.to(device) for one in build())
        optimizer = torch.optim.AdamW(model.parameters())
        jobs.append(nbdist.distribute(model, optimizer, plan, str(index), (batch,)))
    times: list[list[float]] = [[] for _ in plans]
    for _ in range(rounds + 1):
        for job, taken in zip(jobs, times, strict=True):
            dist.barrier()
            start = time.perf_counter()
            for _ in range(2):
                loss = job.model(batch).square().mean()
                loss.backward()
                job.optimizer.step()
                job.optimizer.zero_grad()
                loss.item()
            taken.append((time.perf_counter() - start) / 2)
    nbdist.job.close_all()
    return [statistics.median(taken[1:]) for taken in times]


def large() -> list[Row]:
    rows = []
    for task, limit in ("explain", "<= 10"), ("autoplan", "<= 60"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            seconds, peak = pool.submit(_llama, task).result()
        rows.append(Row(f"{task}, Llama 7B on 1,024 devices", seconds, None, "s", target=limit))
        if task == "explain":
            rows.append(Row("Its process's peak memory", peak, None, "MB", target="<= 1,000"))
    return rows


def small(rounds: int = 9) -> list[Row]:
    rows, errors = [], []
    with nbdist.Cluster(workers=2) as cluster:
        options = {"workers": 2, "hardware": Hardware.measure(cluster)}
        for name, (build, share) in MODELS.items():
            model, batch = build()
            study = nbdist.planner.Study.of(model, (batch,), torch.optim.AdamW)
            plans = {
                "replicated": nbdist.Plan(mesh={"dp": 2}),
                "ZeRO-3": presets.zero3(model),
                "tensor parallel": presets.tensor_parallel(model, (batch,), tp=2),
            }
            known = nbdist.plan.Workers.of(2), options["hardware"]
            limit = share * study.explain(None, *known).peak
            plans["autoplan"] = nbdist.autoplan(model, (batch,), memory=limit, **options)
            found = {plan: study.explain(plan, *known) for plan in plans.values()}
            # A plan that is a preset is timed once: twice would only compare noise.
            alike = {(e.mesh, tuple(e.layouts.values())): plan for plan, e in found.items()}
            taken = cluster.call(_times, build, list(alike.values()), rounds)["trainer0"]
            times = dict(zip(alike, taken, strict=True))
            measured = {p: times[e.mesh, tuple(e.layouts.values())] for p, e in found.items()}
            ours = measured[plans.pop("autoplan")]
            fitting = {n: measured[plan] for n, plan in plans.items() if found[plan].peak <= limit}
            best = min(fitting, key=fitting.__getitem__)
            title = f"Step under autoplan, {name}" + " (it chose the peer)" * (
                ours == fitting[best]
            )
            rows.append(Row(title, ours * 1e3, fitting[best] * 1e3, "ms", best, "<= 1.1"))
            errors += [abs(found[plan].step_time / measured[plan] - 1) for plan in alike.values()]
    for name, error in ("median", statistics.median(errors)), ("largest", max(errors)):
        title = f"Error of the time estimate, {name} of {len(errors)} plans"
        rows.append(Row(title, 100 * error, None, "%"))
    return rows


def measure() -> list[Row]:
    return large() + small()


if __name__ == "__main__":
    show(measure())
