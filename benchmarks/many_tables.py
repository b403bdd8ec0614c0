"""A recommender's 26 tables on a server, beside FBGEMM's fused static tables in one process.

A step looks up 512 ids in each table of 20,000 rows by 16, and takes an Adagrad step on them. Each
side gives one tensor for each feature. FBGEMM is TorchRec's kernel; it is left out unless
``pip install --no-deps fbgemm-gpu-cpu`` has been run.
"""

import importlib.util
import statistics
from functools import cache

import torch

import nbdist
from benchmarks.embeddings import STEPS, WARMUP, milliseconds, raw_ids
from benchmarks.report import Row, show

TABLES, ROWS, DIM, BATCH, LR, ROUNDS = 26, 20_000, 16, 512, 0.01, 25


def batches(seed: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(ROWS, (WARMUP + STEPS, TABLES, BATCH), generator=generator)


@cache
def ours(kind: str):
    names, numbers = [f"t{i}" for i in range(TABLES)], torch.arange(TABLES * ROWS).view(TABLES, -1)
    tables = nbdist.DynamicEmbeddingCollection(
        dict.fromkeys(names[: 1 if kind == "one" else None], DIM)
    )
    optimizer = torch.optim.Adagrad(tables.parameters(), LR)
    nbdist.distribute(tables, optimizer, name=kind)
    gradients = list(torch.randn(TABLES, BATCH, DIM))
    look_up = {
        "one": lambda ids: tables["t0"](ids).unbind(),
        "collection": lambda ids: list(tables(dict(zip(names, ids, strict=True))).values()),
        "separate": lambda ids: [tables[n](own) for n, own in zip(names, ids, strict=True)],
    }[kind]

    def step(ids):
        torch.autograd.backward(look_up(ids), gradients)
        optimizer.step()
        optimizer.zero_grad()

    look_up(raw_ids(numbers))
    return step, numbers[:, :1], tables["t0"].size


def time_ours(kind: str, seed: int) -> float:
    step, firsts, drain = ours(kind)
    return milliseconds(step, list(raw_ids(batches(seed) + firsts)), drain)


@cache
def fbgemm():
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe
    from fbgemm_gpu.split_embedding_configs import EmbOptimType

    specs = [(ROWS, DIM, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)] * TABLES
    return tbe.SplitTableBatchedEmbeddingBagsCodegen(
        specs, optimizer=EmbOptimType.EXACT_ADAGRAD, learning_rate=LR
    )


def time_fbgemm(seed: int) -> float:
    tables, offsets = fbgemm(), torch.arange(TABLES * BATCH + 1)
    gradients = list(torch.randn(TABLES, BATCH, DIM))

    def step(ids):
        torch.autograd.backward(tables(ids.flatten(), offsets).split(DIM, 1), gradients)

    return milliseconds(step, list(batches(seed)), lambda: None)


def measure() -> list[Row]:
    from benchmarks import many_tables  # By name, so that the workers share one module's state.

    times: dict[str, list[float]] = {}
    with nbdist.Cluster(1, 1, device="cpu") as cluster:
        for seed in range(ROUNDS):
            for kind in "collection", "separate", "one":
                taken = cluster.call(many_tables.time_ours, kind, seed)["trainer0"]
                times.setdefault(kind, []).append(taken)
            if importlib.util.find_spec("fbgemm_gpu"):
                taken = cluster.call(many_tables.time_fbgemm, seed)["trainer0"]
                times.setdefault("fbgemm", []).append(taken)
    ms = {kind: statistics.median(values) for kind, values in times.items()}
    work, peer = f"{TABLES} tables on a server, in a collection", ms.get("fbgemm")
    return [
        Row(work, ms["collection"], peer, "ms", "FBGEMM, in process", "<= 2"),
        Row("The same", ms["collection"], ms["one"], "ms", "the ids in one table", "<= 1.3"),
        Row("The same as separate modules", ms["separate"], ms["collection"], "ms", "collection"),
    ]


if __name__ == "__main__":
    show(measure())
