"""nbdist's private groups beside gloo, on 2 trainers."""

import statistics
import time
from collections.abc import Callable

import nbdist
from benchmarks.report import Row, show

SIZES = {"4 KiB": 1 << 10, "1 MiB": 1 << 18, "16 MiB": 1 << 22}


def alternate(calls: list[Callable[[], object]], repeats: int) -> list[float]:
    """Median microseconds a call. The calls take turns, so that they see the same machine."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(8):
        for call, own in zip(calls, times, strict=True):
            call()
            began = time.perf_counter()
            for _ in range(repeats):
                call()
            own.append((time.perf_counter() - began) / repeats * 1e6)
    return [statistics.median(own) for own in times]


def on_trainer() -> dict[str, list[float]]:
    import torch
    import torch.distributed as dist

    from nbdist import comm

    group = comm.group([0, 1])
    # The backend itself, so that the peer doesn't pay for the interposer.
    gloo = dist.ProcessGroupGloo(dist.PrefixStore("peer", comm.world().store), group.rank, 2)
    vote, votes = torch.zeros(64, dtype=torch.uint8), list(torch.zeros(2, 64, dtype=torch.uint8))
    calls = {
        "share, 64 B": (
            200,
            lambda: group.share(bytes(64), "a vote"),
            lambda: gloo.allgather([votes], [vote]).wait(),
        )
    }
    for text, count in SIZES.items():
        whole, own, sizes = torch.zeros(count), torch.zeros(count // 2), [count // 2] * 2
        label = comm.Label("other", "other", (("x", whole.nbytes),))
        halves = comm.Label("other", "other", (("x", own.nbytes),))
        repeats = max(3, min(150, (1 << 23) // count))
        calls[f"all_reduce, {text}"] = (
            repeats,
            lambda whole=whole, label=label: group.all_reduce(whole, label).wait(),
            lambda whole=whole: gloo.allreduce([whole]).wait(),
        )
        calls[f"all_gather, {text}"] = (
            repeats,
            lambda a=(whole, own, sizes, halves): group.all_gather(*a).wait(),
            lambda whole=whole, own=own: gloo.allgather([list(whole.chunk(2))], [own]).wait(),
        )
    return {name: alternate(pair, repeats) for name, (repeats, *pair) in calls.items()}


def measure() -> list[Row]:
    with nbdist.Cluster(workers=2, device="cpu") as cluster:
        times = cluster.call(on_trainer)["trainer0"]
    return [Row(name, ours, peer, "µs", "gloo") for name, (ours, peer) in times.items()]


if __name__ == "__main__":
    show(measure())
