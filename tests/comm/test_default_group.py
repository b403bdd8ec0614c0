import os

import psutil
import pytest
import torch
import torch.distributed as dist

from nbdist import comm
from tests.comm import models
from tests.comm.models import rank_sum


def listening():
    found = psutil.Process().net_connections("tcp")
    return {one.laddr.ip for one in found if one.status == psutil.CONN_LISTEN}


def test_a_script_makes_and_destroys_the_group_itself(crew):
    def script():
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        dist.init_process_group("gloo", rank=rank, world_size=size)
        models.build("ddp")
        models.train("ddp", range(2))
        addresses = listening()
        dist.destroy_process_group()
        return dist.is_initialized(), addresses

    for _ in range(2):
        assert crew.run(script) == [(False, {"127.0.0.1"})] * 3
    crew.run(lambda: comm.begin_cell())
    crew.run(models.train, "ddp", [2])
    torch.testing.assert_close(
        crew.run(models.weights, "ddp")[0], models.reference("ddp", range(3), 3)
    )


def test_a_mesh_brings_the_group_back(crew):
    def script():
        dist.destroy_process_group()
        mesh = dist.init_device_mesh("cpu", (3,))
        return rank_sum(mesh.get_group()), listening()

    assert crew.run(script) == [(111, {"127.0.0.1"})] * 3


def test_a_destroyed_subgroup_is_freed(crew):
    def work():
        before = psutil.Process().num_fds()
        for _ in range(3):
            group = dist.new_group()
            rank_sum(group)
            dist.barrier()
            dist.destroy_process_group(group)
        del group
        return psutil.Process().num_fds() - before

    assert max(crew.run(work)) <= 0


def test_arguments_that_do_not_fit_the_cluster_are_refused(crew):
    def work():
        with pytest.raises(ValueError, match=r"world_size=8, but on trainer\d it is 3"):
            dist.init_process_group("gloo", world_size=8)
        with pytest.raises(ValueError, match="GPU of its own"):
            dist.init_process_group("nccl")
        return rank_sum()

    assert crew.run(work) == [111] * 3


def test_accelerate(crew):
    def script():
        from accelerate import Accelerator

        accelerator = Accelerator(cpu=True)
        models.kept["accelerate"] = accelerator.prepare(
            *models.with_optimizer(models.network())[:2]
        )
        model, optimizer = models.kept["accelerate"]
        accelerator.backward(model(models.batch(0, accelerator.process_index)).square().mean())
        optimizer.step()
        accelerator.end_training()
        comm.begin_cell()
        return models.weights("accelerate"), listening()

    for weights, addresses in crew.run(script):
        torch.testing.assert_close(weights, models.reference("ddp", [0], 3))
        assert addresses == {"127.0.0.1"}
