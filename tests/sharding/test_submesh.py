"""Tensors that live only on their stages: what is held, what travels, and what is saved."""

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import nn, optim
from torch.testing import assert_close

import nbdist
from nbdist import Plan, PlanError
from tests.job.plans import PLANS, ZERO
from tests.job.resumed_runs import Setup, Training, check
from tests.job.twins import Net, Twins, accumulating_step, batch, loss_of
from tests.sharding.towers import small_buckets

PP = {"pp": 2}
STAGED = Plan(PP, stages=["norm"])
"""`Net` ties its first and last layers, and reads a scalar last that it registers first."""
LAYER = (4 * 4 + 4) * 4
"""The bytes of each layer of `stack`."""


def here():
    return nbdist.comm.world().device


def stack():
    return nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))


def job():
    return nbdist.job.find("model")


def held():
    """This trainer's bytes by kind, as the memory plot gets them."""
    return {kind: size for (_, kind), size in job().mesh_store.memory().items() if size}


def test_a_stage_holds_only_its_layers_and_a_moved_cut_sends_only_one(cluster):
    def start():
        model = stack().to(here())
        optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.9)
        nbdist.distribute(model, optimizer, Plan(PP, stages=["1"]))
        model(torch.ones(2, 4, device=here())).sum().backward()
        optimizer.step()

    def layers(*counts):
        kinds = "parameter", "gradient", "optimizer"
        return {f"trainer{r}": dict.fromkeys(kinds, n * LAYER) for r, n in enumerate(counts)}

    cluster.call(start)
    assert cluster.call(held) == layers(1, 3)
    cluster.reset_traffic()
    cluster.apply(Plan(PP, stages=["2"]))
    traffic = cluster.traffic()
    assert {one.tensor for one in traffic.records} == {"1.weight", "1.bias"}
    assert traffic.total() == traffic.total(src="trainer1", dst="trainer0") == 3 * LAYER
    assert cluster.call(held) == layers(2, 2)


def alone(side, number):
    """Trainer0 reads what it does not hold, and all change a weight and a gradient."""
    model, seen = side.model, []
    loss = loss_of(side.call, number) + 0.1 * model.fc1.weight.square().sum() * model.gain
    (loss + model.embed.weight.sum()).backward()
    if dist.get_rank() == 0:
        seen = [model.gain.clone(), model.gain.grad.clone(), model.head.weight.grad.clone()]
    model.fc1.weight.grad[0].zero_()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5, norm_type=[2, torch.inf][number % 2])
    side.optimizer.step()
    model.zero_grad(set_to_none=bool(number % 2))
    with torch.no_grad():
        model.gain.mul_(0.9)
        model.embed.weight.clamp_(-1, 1)
    return loss, norm, seen


def reload_state(side):
    side.optimizer.load_state_dict(side.optimizer.state_dict())


def test_any_trainer_reads_and_writes_what_another_stage_holds(cluster):
    def run():
        twins = Twins(STAGED)
        assert twins.job.stage_of["gain"] == (0,)
        twins.train(2, alone)
        stage_of = twins.job.stage_of
        assert (stage_of["gain"], stage_of["embed.weight"]) == ((1,), (0, 1))
        twins.both(reload_state)
        twins.train(1, accumulating_step)
        with twins.job.gathered():
            if dist.get_rank() == 0:
                twins.both(lambda side: side.model.eval()(*batch(0)))
                twins.both(lambda side: side.model.train() and None)
        twins.check()
        twins.job.close()
        twins.both(lambda side: dict(side.model.named_parameters()))

    cluster.call(run)


def test_checkpoints_and_moves_lead_to_and_from_other_plans(cluster, tmp_path):
    def run():
        twins = Twins(STAGED)
        twins.train(1)
        pairs = (STAGED, PLANS["mixed"]), (PLANS["mixed"], STAGED.replace(stages=["fc1"]))
        for number, (saved, loaded) in enumerate(pairs):
            twins.job.save(tmp_path / str(number))
            loss_of(twins.ours.model, 9).backward()
            twins.ours.optimizer.step()
            twins.job.apply(loaded)
            assert twins.job.load(tmp_path / str(number)).plan == saved
            twins.ours.optimizer.zero_grad()
            twins.close(*(s.optimizer.state_dict()["state"] for s in (twins.ours, twins.reference)))
            twins.train(1)
        twins.job.load(tmp_path / "1", weights_only=True)
        twins.both(lambda side: side.optimizer.state_dict()["state"])

    cluster.call(run)


def test_weights_are_read_only_by_their_stage(cluster, tmp_path):
    expected = stack().state_dict()
    save_file(expected, path := tmp_path / "stack.safetensors")

    def start(weights):
        from nbdist.checkpoint.pretrained.files import StoredTensor

        def counting(self, *args):
            read.append((part := original(self, *args)).nbytes)
            return part

        with torch.device("meta"):
            model = stack()
        read, original = [], StoredTensor.read
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(StoredTensor, "read", counting)
            optimizer = optim.SGD(model.parameters(), 0.1)
            nbdist.distribute(model, optimizer, Plan(PP, stages=["3"]), weights=weights)
        return sum(read), held()["parameter"]

    assert cluster.call(start, None) == {"trainer0": (0, 3 * LAYER), "trainer1": (0, LAYER)}
    cluster.reset_traffic()
    assert cluster.call(start, path) == {"trainer0": (3 * LAYER,) * 2, "trainer1": (LAYER, LAYER)}
    assert cluster.traffic().total(kind="parameter") == 0
    cluster.call(lambda: job().save_pretrained(tmp_path / "out"))
    assert_close(load_file(tmp_path / "out/model.safetensors"), expected, rtol=0, atol=0)
    pulled = cluster.pull("nbdist.job.find('model').model")
    assert_close(pulled.state_dict(), expected, rtol=0, atol=0, check_device=False)


def test_a_new_job_resumes_into_stages_and_out_of_them(cluster):
    def run():
        for plan in None, Plan(PP, stages=["head"]), Plan(PP, stages=["norm"]), None:
            training = Training(Setup(plan, clip=True)).train(1)
            training.schedulers = None
        return training.result()

    result = cluster.call(run)["trainer0"]
    assert result[0] == 4
    check(result, Setup(clip=True))


def adafactor(model):
    """Without the biases whose gradient is zero, since it would magnify their rounding."""
    trained = [p for p in model.parameters() if p.dim() != 1 or p is model.rare.bias]
    return optim.Adafactor(trained, 0.02)


def test_a_whole_tensor_optimizer_updates_on_the_stage(cluster):
    def run():
        twins = Twins(STAGED, optimize=adafactor)
        twins.train(3)
        twins.check()

    cluster.reset_traffic()
    cluster.call(run)
    assert cluster.traffic().total(phase="update") == 0


def test_an_optimizer_that_reads_across_tensors_is_refused(cluster):
    def run():
        model = stack().to(here())
        with pytest.raises(PlanError, match=r"Stages keep 0\.weight.*Leave stages out"):
            nbdist.distribute(model, optim.LBFGS(model.parameters()), Plan(PP, stages=["2"]))

    cluster.call(run)


def test_removing_the_module_of_a_cut_ends_the_stages(cluster):
    def run():
        model, x = stack().to(here()), torch.ones(2, 4, device=here())
        nbdist.distribute(model, optim.SGD(model.parameters(), 0.1), Plan(PP, stages=["3"]))
        del model[3]
        with pytest.warns(UserWarning, match="A stage began at 3"):
            model(x).sum().backward()
        return job().plan, job().stage_of

    assert cluster.call(run)["trainer1"] == (Plan(PP), {})


def test_tied_copies_agree_after_the_update_raised_on_one_stage(cluster):
    def fail():
        class Failing(optim.SGD):
            fails = False

            def step(self):
                if self.fails:
                    raise ValueError("out of memory")
                super().step()

        twins = Twins(STAGED, optimize=lambda model: Failing(model.parameters(), 0.1, 0.9))
        twins.train(1)
        loss_of(twins.ours.model, 1).backward()
        twins.ours.optimizer.fails = dist.get_rank() == 1
        twins.ours.optimizer.step()

    def copies():
        slot = next(slot for slot in job().state.slots if slot.name == "embed.weight")
        shard = job().mesh_store.shards[slot]
        return shard.value.cpu(), shard.state["momentum_buffer"].cpu()

    with pytest.raises(nbdist.WorkerError, match="out of memory"):
        cluster.call(fail)
    assert_close(*cluster.call(copies).values(), rtol=0, atol=0)


@pytest.mark.slow
def test_shards_within_a_stage_across_meshes(clusters, tmp_path):
    plans = [
        Plan({"pp": 2, "dp": 2}, place=ZERO, stages=["norm"]),
        Plan({"dp": 2, "pp": 2}, stages=["fc1"]),
        Plan({"pp": 2, "tp": 2}, place={"embed.weight": ("tp", None)}, stages=["norm"]),
        Plan({"pp": 4}, place={"fc1.*": "ps"}, stages=["attention", "norm", "frozen"]),
        Plan(place=ZERO),
    ]

    def run():
        with small_buckets(400):
            twins = Twins(plans[0], optimize=adafactor)
            for plan in plans:
                twins.both(lambda side: side.model.zero_grad())
                twins.job.save(tmp_path)
                twins.job.apply(plan)
                twins.check()
                twins.job.load(tmp_path)
                twins.train(1)
                twins.train(1, alone)
                twins.train(1, accumulating_step)
            twins.check()

    clusters(4, 3).call(run)


@pytest.mark.slow
def test_param_dtype_changes_only_what_a_stage_computes_with(clusters):
    """Stored in float64 and computed in float32, against plain PyTorch in float64."""

    def run():
        plan = Plan({"pp": 2, "dp": 2}, place=ZERO, stages=["norm"], param_dtype="float32")

        def build():
            model = Net()
            model.norm = nn.LayerNorm(5)
            return model

        twins = Twins(plan, build, lambda model: optim.SGD(model.parameters(), 0.01, 0.9))
        twins.close = lambda ours, theirs: assert_close(
            ours, theirs, rtol=0, atol=1e-4, check_device=False, check_dtype=False
        )
        twins.train(3)
        twins.check()
        return {value.dtype for value in twins.job.state_dict().values()}

    assert clusters(4, 3).call(run)["trainer3"] == {torch.float64}
