"""Several optimizers, `Job.join` and gathers served from users' collectives, on GPUs."""

import torch
import torch.distributed as dist

from nbdist import comm
from tests.job.plans import PLANS
from tests.job.test_join import clipped, epoch, loss_of, two
from tests.job.twins import Twins


def test_whole_tensor_updates_and_uneven_epochs(gpus):
    def train():
        twins = Twins(PLANS["mixed"], optimize=two)
        twins.train(2, clipped)
        twins.check()
        epoch(twins, [1 + rank % 3 * 2 for rank in range(dist.get_world_size())], clipped, 2)

    gpus.call(train)


def test_what_one_trainer_has_read_alone_is_gathered_by_all(gpus):
    def train(plan, read):
        twins = Twins(PLANS[plan], optimize=two)
        for _ in range(2):
            twins.train(1, clipped)
            kept = read(twins.job) if dist.get_rank() == 0 else None
            dist.barrier()
            for side in twins.ours, twins.reference:
                with torch.no_grad():
                    for param in side.model.parameters():
                        param.clamp_(-0.5, 0.5)
                dist.all_reduce(count := torch.ones((), device=comm.world().device))
                assert count.item() == dist.get_world_size()
            del kept
        twins.check()

    gpus.call(train, "mixed", lambda job: job.state_dict())
    gpus.call(train, "sharded", lambda job: job.model.state_dict())


def test_one_trainer_is_served_from_a_barrier_and_after_validation(gpus):
    def train():
        twins = Twins(PLANS["mixed"], optimize=two)
        on_nccl = [{"device_ids": [torch.cuda.current_device()]}] if comm.world().nccl else []
        for options in {}, *on_nccl:
            twins.train(1, clipped)
            if dist.get_rank() == 0:
                twins.close(twins.job.state_dict(), twins.reference.model.state_dict())
            dist.barrier(**options)
        with torch.no_grad():
            total = sum(loss_of(twins.ours.model.eval(), n) for n in range(1 + dist.get_rank()))
            dist.all_reduce(total)
        return total.item()

    assert len(set(gpus.call(train).values())) == 1
