"""On GPUs a profile has the GPU's times, which the host does not see, and costs no sync."""

import pytest
import torch

from nbdist.runtime import step_timer
from tests.cluster.stragglers import build, train
from tests.gpu.syncs import host_syncs

pytestmark = pytest.mark.parametrize("running", ["nccl"], indirect=True)
CYCLES = 400_000_000  # at most 3 GHz, so over 0.13 s


@pytest.mark.parametrize("kind", ["replicated", "zero3", "ddp"])
def test_a_slow_kernel_counts_where_it_ran_and_as_the_others_wait(real_gpus, kind):
    def run(phase):
        with host_syncs() as syncs:
            train(3, phase, lambda: torch.cuda._sleep(CYCLES))
        return syncs

    real_gpus.call(build, kind)
    real_gpus.call(train, 2)
    for phase in "data", "backward":
        assert not any(real_gpus.call(run, phase).values())
        profile, late = real_gpus.profile(steps=2), real_gpus.trainers[-1]
        assert profile.steps == 2 and profile.slowest == late, profile
        assert profile.seconds[late][phase] > 0.13, profile
        assert profile.seconds["trainer0"]["wait"] > 0.06, profile


def test_a_long_run_keeps_few_events(real_gpus):
    def run():
        build("zero3")
        train(80)
        return len(step_timer.timer()._unread)

    assert all(count < 700 for count in real_gpus.call(run).values())
    assert real_gpus.profile(steps=100).steps == 81
