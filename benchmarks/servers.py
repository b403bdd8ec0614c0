"""Parameter servers, beside one written on `torch.distributed.rpc`.

One trainer pushes gradients for sixteen 1 MiB tensors, the server takes a `torch.optim.SGD` step,
and the trainer pulls the tensors. The peer is the leanest there is: one call that does all three.
Both sides read one element of each page that they pull. "Whole loop" adds the same forward and
backward to both, and drives ours through ``model(x)``, ``backward()`` and ``optimizer.step()``.
"""

import os
import statistics
import tempfile
import time
import warnings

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
from nbdist import comm

TENSORS, WIDTH, LR = 16, 512, 1e-3
ROUNDS, STEPS, WARMUP = 5, 30, 5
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


def time_bare_gloo(name: str) -> float:
    """On the trainer and the server at once: the sends, receives and update, and nothing else."""
    here = comm.world()
    side = int(here.rank is None)
    gloo = dist.ProcessGroupGloo(dist.PrefixStore(name, here.store), side, 2)
    values, grads = (list(torch.randn(TENSORS, WIDTH, WIDTH)) for _ in range(2))

    def exchange():
        if side == 0:
            works = [gloo.send([grad], 1, 0) for grad in grads]
            works += [gloo.recv([value], 1, 0) for value in values]
        else:
            for work in [gloo.recv([grad], 0, 0) for grad in grads]:
                work.wait()
            pairs = zip(values, grads, strict=True)
            works = [gloo.send([value.add_(grad, alpha=-LR)], 0, 0) for value, grad in pairs]
        for work in works:
            work.wait()
        if side == 0:
            touch(values)

    return milliseconds(exchange)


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


def peer(rank: int, store: str, requests, results) -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(max(1, (os.cpu_count() or 1) // 2))
    os.environ["TP_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    _state["model"] = model = network()
    if rank == 1:
        _state["optimizer"] = torch.optim.SGD(model.parameters(), LR)
    options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{store}")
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


def measure_speed() -> list[Row]:
    from benchmarks import servers  # By name, so that the workers share one module's state.

    context = mp.get_context("spawn")
    requests, results = [context.Queue(), context.Queue()], context.Queue()
    times: dict[tuple[str, bool], list[float]] = {}
    with tempfile.TemporaryDirectory() as folder, nbdist.Cluster(1, 1, device="cpu") as cluster:
        arguments = (f"{folder}/store", requests, results)
        peers = mp.start_processes(servers.peer, arguments, 2, join=False, daemon=True)
        for turn in range(ROUNDS):
            for whole_loop in False, True:
                requests[0].put(whole_loop)
                times.setdefault(("rpc", whole_loop), []).append(results.get(timeout=120))
                for transport in "shm", "p2p":
                    with suspended(peers.pids()):
                        ours = cluster.call(servers.time_ours, transport, whole_loop)["trainer0"]
                    times.setdefault((transport, whole_loop), []).append(ours)
            with suspended(peers.pids()):
                floor = cluster.call(servers.time_floor)["trainer0"]
                bare = cluster.call(servers.time_bare_gloo, f"bare{turn}", on="*")["trainer0"]
            times.setdefault(("floor", False), []).append(floor)
            times.setdefault(("gloo", False), []).append(bare)
        for queue in requests:
            queue.put(None)
        while not peers.join():
            pass
    ms = {key: statistics.median(values) for key, values in times.items()}
    work = "Push, SGD and pull of 16 MiB"
    return [
        Row(name, ms[transport, whole_loop], ms["rpc", whole_loop], "ms", "torch RPC", target)
        for name, transport, whole_loop, target in (
            (f"{work}, shared memory", "shm", False, "<= 0.33"),
            ("Its floor: one copy and the update, in one process", "floor", False, ""),
            (f"{work}, point to point", "p2p", False, "<= 1"),
            ("Its floor: bare gloo sends and the update", "gloo", False, ""),
            ("The whole loop, shared memory", "shm", True, ""),
            ("The whole loop, point to point", "p2p", True, ""),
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
