"""Kills a job twenty times while it saves, and has each successor check what it finds.

Run as a script with a folder. Workers are forked from this process, which has imported everything
and started nothing, so a round takes a fraction of a second.
"""

import multiprocessing
import random
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist

import nbdist
import nbdist.checkpoint.saving
import nbdist.job
import nbdist.ps.tables.kernels.loops
from nbdist import comm, ps
from nbdist.plan import Workers

WORKERS = Workers.of(2, 1)
PLAN = nbdist.Plan(place={"sharded": ("dp", None), "served": "ps"})


class Counter(torch.nn.Module):
    """After n steps, every element is n."""

    def __init__(self):
        super().__init__()
        self.sharded = torch.nn.Parameter(torch.zeros(64, 256))
        self.served = torch.nn.Parameter(torch.zeros(64, 256))
        self.table = nbdist.DynamicEmbedding(4, init_std=0)

    def forward(self):
        return -self.sharded.sum() - self.served.sum() - self.table(torch.arange(50)).sum()


def work(name, private, folder, report):
    comm.start(name, WORKERS, dist.FileStore(f"{private}/store"), "cpu", private_dir=private)
    ps.start_server()
    if name == "ps0":
        time.sleep(120)
        return
    model = Counter()
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    job = nbdist.distribute(model, optimizer, PLAN)
    if (folder / ".metadata").exists():
        job.load(folder)
    state = job.state_dict()
    values = torch.cat([state[key].flatten() for key in ("sharded", "served", "table.rows")])
    found = (job.step, set(values.tolist()), len(state["table.rows"]))
    while True:
        model().backward()
        optimizer.step()
        optimizer.zero_grad()
        if name == "trainer0":
            report.send((found, job.step - 1, time.monotonic()))
        job.save(folder)


def main(folder):
    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1)])  # Its first use imports a great deal.
    context, rng = multiprocessing.get_context("fork"), random.Random(0)
    saved = torn = 0
    for _ in range(21):
        reports, report = context.Pipe(duplex=False)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as private:
            arguments = [(name, private, folder, report) for name in WORKERS.names]
            workers = [context.Process(target=work, args=args) for args in arguments]
            try:
                for worker in workers:
                    worker.start()
                times = []
                for _ in range(3):
                    assert reports.poll(60), "the job did not start"
                    (step, values, rows), _, moment = reports.recv()
                    times.append(moment)
                assert saved <= step <= saved + 1, f"step {saved} was saved, but {step} was loaded"
                assert values == {step} and rows == (50 if step else 0), (step, values, rows)
                saved = step + 2
                time.sleep(rng.uniform(0, times[2] - times[1]))
            finally:
                for worker in rng.sample(workers, len(workers)):
                    worker.kill()
                    worker.join()
        while reports.poll():
            saved = reports.recv()[1]
        torn += len({path.name.split("-")[1] for path in folder.glob("__nbdist-*")}) > 1
    print(torn)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
