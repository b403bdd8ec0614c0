"""Parameter servers, beside one written on `torch.distributed.rpc`.

One trainer pushes gradients for sixteen 1 MiB tensors, the server takes a `torch.optim.SGD` step,
and the trainer pulls the tensors. The peer is the leanest there is: one call that does all three.
Beside our transports for other hosts, it may use only TCP too.
Both sides read one element of each page that they pull. "Whole loop" adds the same forward and
backward to both, and drives ours through ``model(x)``, ``backward()`` and ``optimizer.step()``.
"""

import os
import statistics
import tempfile
import time
import warnings
from collections import defaultdict
from itertools import product

import psutil
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import torch.nn.functional as F
from torch import nn
from torch.distributed import rpc

import nbdist
from benchmarks.peers import suspended
from benchmarks.report import Row, show

TENSORS, WIDTH, LR = 16, 512, 1e-3
ROUNDS, STEPS, WARMUP = 5, 20, 5
_state = {}


def network() -> nn.Module:
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(TENSORS)))


def touch(tensors) -> None:
    for tensor in tensors:
        tensor.view(-1)[::1024].sum()


def milliseconds(step) -> float:
    times = []
    for _ in range(WARMUP + STEPS):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times[WARMUP:]) * 1e3


# nbdist, on the trainer


def time_ours(transport: str, whole_loop: bool) -> float:
    os.environ["NBDIST_TRANSPORT"] = transport
    model, x = network(), torch.randn(1, WIDTH)
    optimizer = torch.optim.SGD(model.parameters(), LR)
    job = nbdist.distribute(model, optimizer, nbdist.Plan(place={"*": "ps0"}))
    store, grads = job.state.slots[0].store, [torch.randn(WIDTH, WIDTH) for _ in job.state.slots]

    def exchange():
        for slot, grad in zip(job.state.slots, grads, strict=True):
            store.write_grad(slot, None)
            store.add_grad(slot, grad, True)
        store.finish_grads(job.state.slots)
        store.commit(job.step, job.state.groups())
        touch(store.read(slot) for slot in job.state.slots)

    def loop():
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    return milliseconds(loop if whole_loop else exchange)


def time_floor() -> float:
    values, grads, staged = (torch.randn(TENSORS, WIDTH, WIDTH) for _ in range(3))
    return milliseconds(lambda: touch(values.add_(staged.copy_(grads), alpha=-LR)))


def small_job(mode: str):
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.Adam(model.parameters())
    nbdist.distribute(model, optimizer, nbdist.Plan(place={"*": "ps"}, ps_mode=mode))
    x, y = torch.randn(32, 64), torch.randint(10, (32,))

    def step(delay=0.0):
        F.cross_entropy(model(x), y).backward()
        if delay:
            time.sleep(delay)
        optimizer.step()
        optimizer.zero_grad()

    _state["step"] = step


def samples_a_second(mode: str, seconds: float = 2.0) -> float:
    """A sleep stands for an accelerator's work: 10 ms a step, and 50 ms on trainer0."""
    small_job(mode)
    delay = 0.05 if dist.get_rank() == 0 else 0.01
    _state["step"]()
    dist.barrier()
    start, steps = time.perf_counter(), 0
    while steps < seconds / 0.05 if mode == "sync" else time.perf_counter() - start < seconds:
        _state["step"](delay)
        steps += 1
    return 32 * steps / (time.perf_counter() - start)


def train(steps: int) -> None:
    for _ in range(steps):
        _state["step"]()


# The peer


def update(grads):
    params = list(_state["model"].parameters())
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    _state["optimizer"].step()
    return [param.detach() for param in params]


def peer(rank: int, store: str, tcp: bool, requests, results) -> None:
    """With ``tcp``, it has only what TensorPipe would use between hosts."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(max(1, (os.cpu_count() or 1) // 2))
    os.environ["TP_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    _state["model"] = model = network()
    if rank == 1:
        _state["optimizer"] = torch.optim.SGD(model.parameters(), LR)
    only = {"_transports": ["uv"], "_channels": ["mpt_uv", "basic"]} if tcp else {}
    options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{store}", **only)
    rpc.init_rpc(("trainer", "server")[rank], rank=rank, world_size=2, rpc_backend_options=options)
    params, x = list(model.parameters()), torch.randn(1, WIDTH)
    grads = [torch.randn(WIDTH, WIDTH) for _ in params]

    def exchange():
        touch(rpc.rpc_sync("server", update, (grads,)))

    def loop():
        model(x).sum().backward()
        values = rpc.rpc_sync("server", update, ([param.grad for param in params],))
        for param, value in zip(params, values, strict=True):
            param.data, param.grad = value, None

    while (whole_loop := requests[rank].get()) is not None:
        results.put(milliseconds(loop if whole_loop else exchange))
    rpc.shutdown()


class Peer:
    """A trainer and a server on torch RPC. They are suspended except while they are timed."""

    def __init__(self, folder: str, tcp: bool) -> None:
        from benchmarks import servers  # By name, so that the workers share one module's state.

        context = mp.get_context("spawn")
        self._requests, self._results = [context.Queue(), context.Queue()], context.Queue()
        arguments = (f"{folder}/store{tcp}", tcp, self._requests, self._results)
        self._processes = mp.start_processes(servers.peer, arguments, 2, join=False, daemon=True)
        self.pids = self._processes.pids()

    def time(self, whole_loop: bool) -> float:
        self._requests[0].put(whole_loop)
        return self._results.get(timeout=120)

    def close(self) -> None:
        for queue in self._requests:
            queue.put(None)
        while not self._processes.join():
            pass


def measure_speed(rounds: int = ROUNDS) -> list[Row]:
    from benchmarks import servers

    times: dict[tuple[str, bool], list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder, nbdist.Cluster(1, 1, device="cpu") as cluster:
        local, remote = Peer(folder, tcp=False), Peer(folder, tcp=True)
        for one in local, remote:
            one.time(False)  # it has started
        for _, whole_loop in product(range(rounds), (False, True)):
            for name, one, other in ("torch RPC", local, remote), ("RPC over TCP", remote, local):
                with suspended(other.pids):
                    times[name, whole_loop].append(one.time(whole_loop))
            with suspended(local.pids + remote.pids):
                for transport in "shm", "tcp", "p2p":
                    ours = cluster.call(servers.time_ours, transport, whole_loop)
                    times[transport, whole_loop].append(ours["trainer0"])
                if not whole_loop:
                    times["floor", False].append(cluster.call(servers.time_floor)["trainer0"])
        local.close()
        remote.close()
    ms = {key: statistics.median(values) for key, values in times.items()}
    work = "Push, SGD and pull of 16 MiB"
    return [
        Row(name, ms[ours, whole_loop], ms[theirs, whole_loop], "ms", theirs, target)
        for name, ours, theirs, whole_loop, target in (
            (f"{work}, `shm`", "shm", "torch RPC", False, "<= 0.4"),
            ("One copy and the update, on one thread", "floor", "torch RPC", False, ""),
            (f"{work}, `tcp`", "tcp", "RPC over TCP", False, "<= 1"),
            (f"{work}, `p2p`", "p2p", "RPC over TCP", False, ""),
            ("The whole loop, `shm`", "shm", "torch RPC", True, ""),
            ("The whole loop, `tcp`", "tcp", "RPC over TCP", True, ""),
            ("The whole loop, `p2p`", "p2p", "RPC over TCP", True, ""),
        )
    ]


def measure_endurance() -> list[Row]:
    from benchmarks import servers

    with nbdist.Cluster(2, 1, device="cpu") as cluster:
        rates = [sum(cluster.call(servers.samples_a_second, m).values()) for m in ("async", "sync")]
        server, memory = psutil.Process(cluster.pids["ps0"]), []
        for steps in 500, 10_000:
            cluster.call(servers.train, steps)
            memory.append(server.memory_info().rss / 2**20)
    return [
        Row("Async, one of 2 trainers 5 times slower", *rates, "samples/s", "sync", ">= 2"),
        Row("Server memory after 10,000 steps", memory[1], memory[0], "MiB", "before", "<= 1.01"),
    ]


def measure() -> list[Row]:
    return measure_speed() + measure_endurance()


if __name__ == "__main__":
    show(measure())
