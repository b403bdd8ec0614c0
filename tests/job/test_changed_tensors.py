"""What the catalogue can't compare with DDP: errors, warnings, costs, and large tensors."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

import nbdist
from nbdist import Plan, comm
from nbdist._torch import autograd
from tests.job.plans import ZERO
from tests.job.twins import Twins

every_plan = pytest.mark.parametrize(
    "plan", [Plan(place=ZERO), Plan(place={"*": "ps0"})], ids=["sharded", "served"]
)


def mlp(width=4):
    return nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width))


def started(plan, model=None):
    model = (model or mlp()).to(comm.world().device)
    return nbdist.distribute(model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.5), plan)


def step(side, number=0):
    like = next(side.model.parameters())
    x = torch.full((2, like.shape[1]), 0.1 + dist.get_rank(), dtype=like.dtype, device=like.device)
    getattr(side, "call", side.model)(x).square().mean().backward()
    side.optimizer.step()
    side.optimizer.zero_grad()


def test_code_that_takes_a_parameter_s_address_is_told_which(cluster):
    class Extension(nn.Linear):
        def forward(self, x):
            with autograd.unintercepted():  # as C++ code is
                self.weight.data_ptr()

    def run():
        job = started(Plan(place=ZERO), nn.Sequential(nn.Linear(4, 4), Extension(4, 4, False)))
        with pytest.raises(RuntimeError, match=r"memory of 1.weight directly.*replicate"):
            step(job)

    cluster.call(run)


def test_a_script_module_outside_the_model_never_computes_on_a_placeholder(cluster):
    def run():
        model = mlp().to(comm.world().device)
        outside = torch.jit.script(model[0])
        started(Plan(place=ZERO), model)
        with pytest.raises(RuntimeError, match=r"(?i)float4"):
            outside(torch.ones(2, 4, device=comm.world().device))

    cluster.call(run)


@every_plan
def test_after_writes_that_differ_the_loop_goes_on_from_trainer0_s(cluster, plan):
    def differ():
        job = started(plan)
        job.model[0].bias.data.fill_(dist.get_rank())
        job.optimizer.param_groups[0]["lr"] = 0
        step(job)
        step(job)

    def go_on():
        step(job := nbdist.job.find("model"))
        return job.model[0].bias.tolist()

    with pytest.raises(nbdist.WorkerError, match=r"changed 0.bias in different ways"):
        cluster.call(differ)
    assert list(cluster.call(go_on).values()) == [[0.0] * 4] * 2


def test_data_that_is_set_aside_does_not_follow_a_server_s_shared_memory(cluster):
    def swapping_step(side, number):
        step(side)
        weight = side.model[0].weight
        backup, weight.data = weight.data, torch.zeros_like(weight)
        dist.barrier()
        total = weight.sum()
        weight.data = backup
        return total

    def run():
        twins = Twins(Plan(place={"*": "ps0"}), lambda: mlp(200))
        twins.train(2, swapping_step)
        twins.check()

    cluster.call(run)


def test_only_an_alias_that_is_kept_costs_gathers_and_a_large_one_warns(cluster):
    def exchanges(job):
        before = comm.exchanges()
        step(job)
        return comm.exchanges() - before

    def run():
        job = started(Plan(place=ZERO), mlp(1500))
        usual = [exchanges(job) for _ in range(3)][-1]
        kept = job.model.state_dict()
        kept = [kept[name].view(-1) for name in ("0.weight", "2.weight")]
        with pytest.warns(UserWarning, match=r"0.weight and 1 more.*17 MiB"):
            costly = [exchanges(job) for _ in range(3)][-1]
        del kept
        return usual, costly, [exchanges(job) for _ in range(3)][-1]

    usual, costly, after = cluster.call(run)["trainer0"]
    assert after == usual < costly


@every_plan
def test_added_parameters_are_placed_saved_and_loaded(cluster, plan, tmp_path):
    def run():
        job = started(plan)
        step(job)
        job.model.append(added := nn.Linear(4, 4).to(comm.world().device))
        job.optimizer.add_param_group({"params": added.parameters()})
        job.save(tmp_path)
        saved, alias = job.state_dict(), added.weight.data
        step(job)
        job.load(tmp_path)
        torch.testing.assert_close((job.state_dict(), alias.cpu()), (saved, saved["3.weight"]))
        assert job.plan == plan and job.placements["3.weight"] == job.placements["0.weight"]
        return saved["3.weight"].tolist()

    first, second = cluster.call(run).values()
    assert first == second


def test_bad_changes_of_a_model_are_named(cluster):
    def run():
        job, device = started(Plan(place=ZERO)), comm.world().device
        for added, text in [
            (nn.Linear(4, 4, device="meta"), "3.weight, which is new.*meta device"),
            (nn.LazyLinear(4), "3.weight, which is new.*no shape"),
            (nn.Linear(4, 4 + dist.get_rank(), device=device), "now differ in 3.bias"),
        ]:
            job.model.append(added)
            with pytest.raises(ValueError, match=text):
                step(job)
            del job.model[3]
            step(job)
        job.model[2] = nn.Linear(4, 4, device=device)
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            step(job)
        return [str(one.message) for one in seen]

    assert any("add_param_group" in text for text in cluster.call(run)["trainer1"])
