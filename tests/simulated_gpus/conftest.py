"""These test the simulator itself. Run them with `scripts/on-simulated-gpus 2 pytest`."""

import multiprocessing
import traceback

import cloudpickle
import pytest
import torch
import torch.distributed as dist

from tests.simulated_gpus.activity import SIMULATED


@pytest.fixture(autouse=True)
def two_gpus():
    if not SIMULATED or torch.cuda.device_count() < 2:
        pytest.skip("Run it with scripts/on-simulated-gpus 2.")
    yield
    for device in range(2):
        torch.cuda.synchronize(device)  # raises a fault that the test left unreported


def serve(rank, store, pipe):
    torch.cuda.set_device(rank)
    dist.init_process_group("cpu:gloo,cuda:nccl", f"file://{store}", rank=rank, world_size=2)
    while True:
        function = cloudpickle.loads(pipe.recv_bytes())
        try:
            result = function(rank)
            torch.cuda.synchronize()
            pipe.send((None, result))
        except BaseException:
            pipe.send((traceback.format_exc(), None))


class Ranks:
    """Two plain PyTorch processes with a GPU each. After a failure they are replaced."""

    def __init__(self, folders):
        self._folders, self._processes, self._pipes = folders, [], []

    def __call__(self, function):
        """Run ``function(rank)`` on both, and return their results."""
        if not self._processes:
            self._start()
        try:
            for pipe in self._pipes:
                pipe.send_bytes(cloudpickle.dumps(function))
            results = {}
            while waiting := [pipe for pipe in self._pipes if pipe not in results]:
                for pipe in multiprocessing.connection.wait(waiting):
                    error, results[pipe] = pipe.recv()
                    assert error is None, error
            return [results[pipe] for pipe in self._pipes]
        except BaseException:
            self.stop()
            raise

    def _start(self):
        context, store = (
            multiprocessing.get_context("spawn"),
            self._folders.mktemp("ranks") / "store",
        )
        for rank in range(2):
            ours, theirs = context.Pipe()
            self._processes.append(context.Process(target=serve, args=(rank, store, theirs)))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def stop(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._processes, self._pipes = [], []


@pytest.fixture(scope="package")
def on_ranks(tmp_path_factory):
    ranks = Ranks(tmp_path_factory)
    yield ranks
    ranks.stop()
