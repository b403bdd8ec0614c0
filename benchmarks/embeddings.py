"""A dynamic table on a server, beside a static one behind `torch.distributed.rpc`.

One trainer and one server. A step looks up 16,384 ids of width 64 and takes an SGD step on them.
Ours is the whole user-facing loop, autograd and ``optimizer.step()`` included. The peer is the
leanest there is: two direct calls, with no distributed autograd, the second not waited for.
"""

import os
import statistics
import sys
import tempfile
import time
import warnings

import numpy as np
import psutil
import torch
import torch.multiprocessing as mp
from torch.distributed import rpc

import nbdist
from benchmarks.peers import suspended
from benchmarks.report import Row, show

BATCH, DIM, ROWS, LR = 16_384, 64, 1_000_000, 0.01
ROUNDS, STEPS, WARMUP = 15, 30, 5
_state = {}


def batches(kind: str, rows: int, seed: int) -> list[torch.Tensor]:
    """Row numbers. Zipf's law has exponent 1 here, with the popular rows scattered."""
    rng, shape = np.random.default_rng(seed), (WARMUP + STEPS, BATCH)
    if kind == "uniform":
        return list(torch.from_numpy(rng.integers(rows, size=shape)))
    shares = np.cumsum(1 / np.arange(1, rows + 1))
    ranks = np.searchsorted(shares, rng.random(shape) * shares[-1])
    return list(torch.from_numpy(ranks * 7919 % rows))


def raw_ids(numbers: torch.Tensor) -> torch.Tensor:
    return numbers * 0x2545F4914F6CDD1D  # Wraps around, over all of int64.


def milliseconds(step, inputs, drain) -> float:
    """The mean over a run of steps, ending only when the last update has been applied."""
    for ids in inputs[:WARMUP]:
        step(ids)
    drain()
    start = time.perf_counter()
    for ids in inputs[WARMUP:]:
        step(ids)
    drain()
    return (time.perf_counter() - start) * 1e3 / STEPS


# nbdist, on the trainer


def build(rows: int, optimizer_name: str) -> None:
    table = nbdist.DynamicEmbedding(DIM)
    optimizer = getattr(torch.optim, optimizer_name)(table.parameters(), lr=LR)
    nbdist.distribute(table, optimizer, name=f"{rows}-{optimizer_name}")
    gradient = torch.randn(BATCH, DIM)

    def step(ids):
        table(ids).backward(gradient)
        optimizer.step()
        optimizer.zero_grad()

    step(raw_ids(torch.arange(BATCH)))
    for numbers in torch.arange(rows).split(BATCH):
        table.upsert(raw_ids(numbers), gradient[: len(numbers)])
    assert table.size() == rows
    _state[rows, optimizer_name] = table, step


def time_ours(kind: str, rows: int, seed: int) -> float:
    table, step = _state[rows, "SGD"]
    return milliseconds(step, [raw_ids(ids) for ids in batches(kind, rows, seed)], table.size)


# The peer


def static_lookup(ids):
    return _state["weight"].index_select(0, ids)


def static_update(ids, gradient):
    _state["weight"].index_add_(0, ids, gradient.mul_(-LR))


def peer(rank: int, store: str, requests, results) -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    os.environ["TP_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    if rank == 1:
        _state["weight"] = torch.randn(ROWS, DIM)
    # One thread, so that a lookup follows the update before it.
    options = rpc.TensorPipeRpcBackendOptions(num_worker_threads=1, init_method=f"file://{store}")
    rpc.init_rpc(("trainer", "server")[rank], rank=rank, world_size=2, rpc_backend_options=options)
    gradient = torch.randn(BATCH, DIM)

    def step(ids):
        rpc.rpc_sync("server", static_lookup, (ids,))
        rpc.rpc_async("server", static_update, (ids, gradient))

    def drain():
        rpc.rpc_sync("server", static_lookup, (torch.arange(1),))

    while (request := requests[rank].get()) is not None:
        results.put(milliseconds(step, batches(*request), drain))
    rpc.shutdown()


def measure(large: int = 10 * ROWS) -> list[Row]:
    from benchmarks import embeddings  # By name, so that the workers share one module's state.

    context = mp.get_context("spawn")
    requests, results = [context.Queue(), context.Queue()], context.Queue()
    times: dict[tuple[str, str], list[float]] = {}
    with tempfile.TemporaryDirectory() as folder, nbdist.Cluster(1, 1, device="cpu") as cluster:
        arguments = (f"{folder}/store", requests, results)
        peers = mp.start_processes(embeddings.peer, arguments, 2, join=False, daemon=True)
        server = psutil.Process(cluster.pids["ps0"])

        def grow(rows: int, optimizer_name: str) -> float:
            before = server.memory_info().rss
            cluster.call(embeddings.build, rows, optimizer_name)
            return (server.memory_info().rss - before) / 2**20

        grow(BATCH, "SGD")
        memory = {"SGD": grow(ROWS, "SGD"), "Adam": grow(ROWS, "Adam")}
        grow(large, "SGD")
        for seed in range(ROUNDS):
            for kind in ("Zipf", "uniform"):
                for who, rows in (("ours", ROWS), ("large", large)):
                    with suspended(peers.pids()):
                        ours = cluster.call(embeddings.time_ours, kind, rows, seed)["trainer0"]
                    times.setdefault((who, kind), []).append(ours)
                requests[0].put((kind, ROWS, seed))
                times.setdefault(("peer", kind), []).append(results.get(timeout=120))
        for queue in requests:
            queue.put(None)
        while not peers.join():
            pass
    ms = {key: statistics.median(values) for key, values in times.items()}
    rows = []
    for kind, target in (("Zipf", "<= 0.67"), ("uniform", "<= 1.25")):
        name = f"Table step, {kind} ids"
        rows.append(Row(name, ms["ours", kind], ms["peer", kind], "ms", "static over RPC", target))
        name = f"The same at {large // ROWS}M rows"
        rows.append(Row(name, ms["large", kind], ms["ours", kind], "ms", "at 1M", "<= 2"))
    for name, matrices in (("SGD", 1), ("Adam", 3)):
        bare = matrices * ROWS * DIM * 4 / 2**20
        work = f"Server memory, 1M rows, {name}"
        rows.append(Row(work, memory[name], bare, "MiB", "rows and slots", "<= 1.5"))
    return rows


if __name__ == "__main__":
    show(measure(*map(int, sys.argv[1:])))
