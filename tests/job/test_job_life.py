"""Starting, editing, reading and ending a job, and what bad input gets."""

import copy
import gc
import io
import weakref

import pytest
import torch
from torch import nn

import nbdist
from nbdist import Plan, PlanError
from tests.job.plans import PLANS, ZERO
from tests.job.twins import Net, Twins, adamw, batch, loss_of

MIXED = PLANS["mixed"]


def test_parameters_keep_identity_and_shape(cluster):
    def run():
        model = Net()
        before = [(p, p.shape) for p in model.parameters()]
        job = nbdist.distribute(model, adamw(model), MIXED)
        for plan in PLANS.values():
            job.apply(plan)
            for p, (old, shape) in zip(model.parameters(), before, strict=True):
                assert p is old and p.shape == shape and isinstance(p, nn.Parameter)
        assert model.head.weight is model.embed.weight
        return job.placements

    placements = cluster.call(run)["trainer0"]
    assert placements["embed.weight"] == (None, "dp")
    assert placements["fc1.weight"] == (None, None)
    assert placements["rare.bias"].startswith("ps0")


def test_a_refused_plan_changes_nothing(cluster):
    def run():
        twins = Twins(MIXED)
        twins.train(2)
        rank = torch.distributed.get_rank()
        for bad, text in [
            (Plan(place={"fc1.wieght": "ps0"}), "fc1.weight"),
            (Plan(place={"fc1.weight": "ps7"}), "ps7"),
            (Plan(mesh={"dp": 3}), "3 trainers"),
            (PLANS["sharded"] if rank else None, "different plans"),
        ]:
            with pytest.raises(PlanError, match=text):
                twins.job.apply(bad)
        with pytest.raises(PlanError):
            nbdist.distribute(Net(), None, Plan(place={"nothing.*": "ps0"}))
        sparse = nn.Embedding(4, 2, sparse=True)
        with pytest.raises(PlanError, match="sparse gradients"):
            nbdist.distribute(sparse, None, Plan(place={"weight": ("dp", None)}))
        assert twins.job.plan == MIXED
        twins.train(2)
        twins.check()

    cluster.call(run)


def test_rerunning_with_a_new_model_ends_the_old_one(cluster):
    def run():
        old = Twins(MIXED)
        old.train(2)
        new = Twins(MIXED)
        new.train(20)
        new.check()
        model = old.ours.model
        for use in lambda: loss_of(model, 0), model.embed.weight.sum, old.ours.optimizer.step:
            with pytest.raises(RuntimeError, match="another model under that name"):
                use()

    cluster.call(run)


def test_rerunning_frees_the_old_model(cluster):
    def run():
        gc.disable()
        try:
            models = []
            for _ in range(2):
                model = nn.Linear(1100, 1100)
                nbdist.distribute(model, torch.optim.SGD(model.parameters()))
                model(torch.ones(1100))
                models.append(weakref.ref(model))
            return [model() is not None for model in models]
        finally:
            gc.enable()

    assert cluster.call(run)["trainer1"] == [False, True]


def test_rerunning_with_the_same_model_keeps_weights_and_state(cluster):
    def run():
        twins = Twins(MIXED)
        for plan in MIXED, PLANS["served"], PLANS["sharded"], None:
            twins.train(4)
            twins.job = nbdist.distribute(twins.ours.model, twins.ours.optimizer, plan)
        twins.train(4)
        twins.check()

    cluster.call(run)


def test_close_leaves_a_plain_model_and_optimizer(cluster):
    def run():
        twins = Twins(MIXED)
        twins.train(3)
        twins.job.close()
        ours = twins.ours
        assert all(type(p) is nn.Parameter for p in ours.model.parameters())
        twins.both(lambda side: side.model.state_dict())
        twins.both(lambda side: side.optimizer.state_dict()["state"])
        for side in ours, twins.reference:
            side.call = copy.deepcopy(side.model)
        twins.both(lambda side: loss_of(side.call, 9))
        loss_of(ours.model, 9).backward()
        ours.optimizer.step()
        return nbdist.job.names()

    assert cluster.call(run)["trainer0"] == []


def test_copies_and_pickles_are_plain_and_whole(cluster):
    def run():
        twins = Twins(MIXED)
        twins.train(2)
        file = io.BytesIO()
        torch.save(twins.ours.model, file)
        file.seek(0)
        for plain in torch.load(file, weights_only=False), copy.deepcopy(twins.ours.model):
            assert all(type(p) is nn.Parameter for p in plain.parameters())
            assert plain.head.weight is plain.embed.weight
            twins.close(plain.state_dict(), twins.reference.model.state_dict())

    cluster.call(run)


def test_optimizer_state_is_whole_or_refused(cluster):
    def run():
        twins = Twins(MIXED)
        twins.train(2)
        earlier = copy.deepcopy(twins.reference.optimizer.state_dict())
        twins.train(2)
        with pytest.raises(RuntimeError, match=r"embed.weight.*state_dict"):
            twins.ours.optimizer.state[twins.ours.model.embed.weight]["exp_avg"]
        twins.both(lambda side: side.optimizer.load_state_dict(copy.deepcopy(earlier)))
        twins.train(2)
        twins.check()

    cluster.call(run)


def test_step_hooks_see_whole_tensors(cluster):
    def clip(optimizer, args, kwargs):
        nn.utils.clip_grad_norm_([p for g in optimizer.param_groups for p in g["params"]], 0.01)

    def run():
        twins = Twins(MIXED)
        twins.both(lambda side: side.optimizer.register_step_pre_hook(clip) and None)
        twins.train(3)
        twins.check()

    cluster.call(run)


def test_a_thawed_parameter_trains(cluster):
    def run():
        twins = Twins(MIXED)
        twins.train(1)
        twins.both(lambda side: side.model.frozen.requires_grad_(True) and None)
        reference = twins.reference
        del reference.call, reference.no_sync
        reference.call = nn.parallel.DistributedDataParallel(
            reference.model, find_unused_parameters=True
        )
        twins.train(3)
        twins.check()

    cluster.call(run)


def evaluate(side):
    with torch.inference_mode():
        output = side.model.eval()(batch(0)[0], True)
    side.model.train()
    return output


def test_one_trainer_evaluates_alone_inside_gathered(cluster):
    def run():
        twins = Twins(MIXED)
        twins.train(2)
        with twins.job.gathered():
            if torch.distributed.get_rank() == 0:
                twins.both(evaluate)
            torch.distributed.barrier()
        twins.train(2)
        twins.check()

    cluster.call(run)


def test_trainers_at_the_end_of_a_cell_serve_one_that_still_reads(cluster):
    def run():
        twins = Twins(MIXED)
        twins.train(2)
        if torch.distributed.get_rank() == 0:
            twins.both(evaluate)
            twins.check()

    cluster.call(run)


class Normalised(torch.optim.Optimizer):
    """Scales each step by the norm of its own tensor's gradient, or of all of them."""

    def __init__(self, params, lr=0.1, overall=False):
        super().__init__(params, {"lr": lr, "overall": overall})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            params = [p for p in group["params"] if p.grad is not None]
            total = sum(p.grad.norm() for p in params)
            for p in params:
                p -= group["lr"] * p.grad / (1 + (total if group["overall"] else p.grad.norm()))


def test_optimizers_that_read_across_elements(cluster):
    def run():
        twins = Twins(PLANS["served"], optimize=lambda model: Normalised(model.parameters()))
        twins.train(3)
        twins.job.apply(Plan(place=ZERO))
        twins.train(3)
        twins.check()
        model = Net()
        with pytest.raises(PlanError, match="reads across parameters"):
            nbdist.distribute(model, Normalised(model.parameters(), overall=True), PLANS["served"])

    cluster.call(run)


def test_bad_arguments_name_the_cause(cluster):
    def run():
        model, rank = nn.Linear(2, 2), torch.distributed.get_rank()
        foreign = torch.optim.SGD(Net().parameters())
        for args, error, text in [
            ((model, Plan()), TypeError, "optimizer must be"),
            ((model, foreign), ValueError, "not in this model"),
            ((nn.LazyLinear(2), None), ValueError, "no shape yet"),
            ((nn.Linear(2, 2 + rank), None), ValueError, "trainer1 differ in the parameter bias"),
            ((nn.parallel.DistributedDataParallel(model), None), TypeError, "DDP wrapper"),
        ]:
            with pytest.raises(error, match=text):
                nbdist.distribute(*args)
        net = Net()
        job = nbdist.distribute(net, None, Plan(place=ZERO))
        with pytest.raises(TypeError, match=r"loss is a Tensor of shape \[2\]"):
            job.log(loss=torch.ones(2))
        with pytest.raises(RuntimeError, match="dtype and device are fixed"):
            net.half()

    cluster.call(run)


def test_uneven_numbers_of_steps_are_named(cluster):
    def run():
        model = Net()
        optimizer = adamw(model)
        nbdist.distribute(model, optimizer, Plan(place=ZERO))
        for number in range(1 + torch.distributed.get_rank()):
            loss_of(model, number).backward()
            optimizer.step()

    with pytest.raises(nbdist.WorkerError, match=r"trainer1 at optimizer.step\(\)"):
        cluster.call(run)


def test_a_meta_model_gets_the_values_of_a_real_one(cluster):
    def build():
        return nn.Sequential(
            nn.Embedding(7, 4), nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Linear(5, 3)
        )

    def run():
        torch.manual_seed(0)
        real = build()
        with torch.device("meta"):
            model = build()
        optimizer = torch.optim.Adagrad(model.parameters(), initial_accumulator_value=0.5)
        torch.manual_seed(torch.distributed.get_rank())
        job = nbdist.distribute(model, optimizer, Plan(place=ZERO | {"3.weight": "replicate"}))
        torch.testing.assert_close(job.state_dict(), real.state_dict())
        twin = torch.optim.Adagrad(real.parameters(), initial_accumulator_value=0.5)
        for net, stepper in (model, optimizer), (real, twin):
            net(torch.arange(7)).square().sum().backward()
            stepper.step()
        torch.testing.assert_close(job.state_dict(), real.state_dict())
        with torch.device("meta"):
            bare = Net()
        with pytest.raises(ValueError, match=r"gain is on the meta device.*reset_parameters"):
            nbdist.distribute(bare, None)

    cluster.call(run)
