"""Runs on the trainers: Lightning under a plan, beside its own DDP."""

import copy
import logging
import os
import time
import warnings
from functools import cache
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.distributed as dist
import torchmetrics
from safetensors.torch import save_file
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

import nbdist
from nbdist.runtime import membership

# The editor imports this in the notebook too, for its copy of the model.
DEVICE = nbdist.comm.world().device if membership.started() else torch.device("cpu")
PLANS = {
    "replicated": nbdist.Plan(),
    "zero3": nbdist.presets.zero3,
    "tensor parallel": nbdist.Plan(mesh={"tp": 2}, place={"net.0.weight": ("tp", None)}),
    "servers": nbdist.Plan(place={"net.0.*": "ps0", "net.3.bias": "ps0"}),
}
NEXT = dict(zip(PLANS, [*list(PLANS)[1:], "replicated"], strict=True))
STOCK = {"accelerator": DEVICE.type, "devices": 2}
for name in ("lightning.pytorch", "lightning.pytorch.utilities.rank_zero"):
    logging.getLogger(name).setLevel(logging.ERROR)
warnings.filterwarnings("ignore", module="lightning")


class Classifier(L.LightningModule):
    """It has no ``forward``, and its steps log in each of the ways."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.net = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 3))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.double()

    def training_step(self, batch, batch_idx):
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        loss += 0.01 * self.net[3].weight.square().sum()
        return loss

    def validation_step(self, batch):
        logits = self.net(batch[0])
        self.accuracy.update(logits, batch[1])
        loss = nn.functional.cross_entropy(logits, batch[1])
        self.log_dict({"held_out": loss, "accuracy": self.accuracy}, sync_dist=True)

    test_step = validation_step

    def predict_step(self, batch):
        return self.net(batch[0])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.05, eps=1e-6)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class TwoOptimizers(Classifier):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        for optimizer in self.optimizers():
            with optimizer.toggle_model():
                loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
                self.manual_backward(loss)
                optimizer.step()
                optimizer.zero_grad()
        self.log("loss", loss)

    def configure_optimizers(self):
        return [
            torch.optim.SGD(part.parameters(), 0.1, 0.9) for part in (self.net[:2], self.net[3])
        ]


def loader(count):
    generator = torch.Generator().manual_seed(count)
    x = torch.randn(count, 4, generator=generator, dtype=torch.float64)
    return DataLoader(TensorDataset(x, x[:, :3].argmax(1)), batch_size=4)


def trainer_of(*callbacks, **changes):
    saves = any(isinstance(one, L.pytorch.callbacks.Checkpoint) for one in callbacks)
    settings = {
        "max_epochs": 2, "accumulate_grad_batches": 2, "gradient_clip_val": 0.5, "logger": False,
        "enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": saves,
    }  # fmt: skip
    return L.Trainer(callbacks=list(callbacks), **settings | changes)


def fitted(trainer, model=None, **arguments):
    trainer.fit(model := model or Classifier(), loader(22), loader(9), **arguments)
    return model


def weights(model):
    return {name: param.detach().cpu().clone() for name, param in model.named_parameters()}


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-7, rtol=1e-6, check_device=False)


def results(trainer, model):
    found = [weights(model), dict(trainer.callback_metrics)]
    found += [run(model, loader(9), verbose=False) for run in (trainer.validate, trainer.test)]
    return [*found, trainer.predict(model, loader(9))]  # trainer1 has a batch less of these


class SeesDDP(L.Callback):
    def on_train_start(self, trainer, module):
        assert isinstance(trainer.strategy.model, DistributedDataParallel)


@cache
def reference():
    trainer = trainer_of(SeesDDP(), strategy="ddp", **STOCK)
    return results(trainer, fitted(trainer))


class Edit(L.Callback):
    def __init__(self, plan):
        self.plan = plan

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if (trainer.current_epoch, batch_idx) == (0, 1):
            self.plan = self.plan(module) if callable(self.plan) else self.plan
            trainer.strategy.job.apply(self.plan)


def edits_and_resumes(folder, kind, state_dict_type):
    """It starts and resumes under this kind of plan, and saves under the next."""
    theirs, edit = reference(), Edit(PLANS[NEXT[kind]])
    saving = L.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    strategy = nbdist.LightningStrategy(PLANS[kind], state_dict_type=state_dict_type)
    trainer = trainer_of(edit, saving, strategy=strategy)
    model = fitted(trainer)
    assert_same(results(trainer, model), theirs)
    assert (strategy.job.step, strategy.job.plan) == (4, edit.plan)
    if NEXT[kind] == "tensor parallel":
        assert strategy.job.placements["net.3.weight"] == (None, "tp")
    logs = nbdist.job.logs("model")
    assert len(logs["loss_step"][0]) == 6 and logs["held_out"][0] == [2, 4]
    assert logs["held_out"][1][-1] == pytest.approx(float(theirs[1]["held_out"]))

    last = Path(folder, "epoch=1.ckpt")
    assert last.is_dir() == (state_dict_type == "sharded")
    if not last.is_dir():
        assert_same(weights(Classifier.load_from_checkpoint(last, "cpu", seed=1)), theirs[0])
    trainer = trainer_of(strategy=nbdist.LightningStrategy(PLANS[kind]))
    tested = trainer.test(Classifier(seed=1), loader(9), last, verbose=False)
    assert_same(tested, theirs[3])

    trainer = trainer_of(strategy=nbdist.LightningStrategy(PLANS[kind]))
    model = fitted(trainer, Classifier(seed=1), ckpt_path=f"{folder}/epoch=0.ckpt")
    assert trainer.strategy.job.step == 4
    assert_same(results(trainer, model), theirs)


def stock_strategies(folder):
    """Each is DDP on the trainers, as a loop of our own on all rows shows."""
    x = torch.arange(8.0).view(4, 2)

    class Line(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.zeros(2))

        def training_step(self, batch):
            return (batch @ self.weight).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1.0)

    for strategy in ("auto", "ddp", "ddp_notebook", "ddp_spawn"):
        trainer = trainer_of(
            SeesDDP(), strategy=strategy, max_epochs=1, accumulate_grad_batches=1,
            gradient_clip_val=None, **STOCK,
        )  # fmt: skip
        trainer.fit(model := Line(), DataLoader(x, 2))
        assert (trainer.world_size, trainer.global_rank) == (2, dist.get_rank())
        assert_same(model.weight.detach(), -x.mean(0))
    assert os.environ["WORLD_SIZE"] == "2"
    with pytest.raises(ValueError, match=r"does not match the world size \(2\)"):
        fitted(trainer_of(accelerator="cpu", devices=3))


def distributed_first(folder):
    def build():
        model = Classifier().to(DEVICE)
        optimizer = torch.optim.AdamW(model.parameters(), 0.05, eps=1e-6)
        model.configure_optimizers = lambda: optimizer
        return model, optimizer

    theirs = fitted(trainer_of(strategy="ddp", **STOCK), build()[0])
    model, optimizer = build()
    job = nbdist.distribute(model, optimizer, plan := nbdist.presets.zero3(model))
    with pytest.raises(ValueError, match="LightningStrategy"):
        fitted(trainer_of(strategy="ddp", **STOCK), model)
    fitted(trainer_of(strategy=nbdist.LightningStrategy()), model)
    assert (job.step, job.plan) == (4, plan)
    assert_same(weights(model), weights(theirs))

    if DEVICE.type == "cpu":  # with one device, every trainer runs all of the batches
        theirs, (model, optimizer) = fitted(trainer_of(devices=1), build()[0]), build()
        nbdist.distribute(model, optimizer, plan)
        assert_same(weights(fitted(trainer_of(devices=1), model)), weights(theirs))


def manual_optimization(folder):
    manual = {"accumulate_grad_batches": 1, "gradient_clip_val": None}
    ddp = trainer_of(strategy="ddp_find_unused_parameters_true", **manual, **STOCK)
    theirs = results(ddp, fitted(ddp, TwoOptimizers()))
    del theirs[1]  # during such a fit, Lightning's DDP lets the trainers' batch norms drift apart
    for plan in PLANS.values():
        trainer = trainer_of(strategy=nbdist.LightningStrategy(plan), **manual)
        ours = results(trainer, fitted(trainer, TwoOptimizers()))
        assert_same([ours[0], *ours[2:]], theirs)


def starts_from_pretrained_weights(folder):
    if dist.get_rank() == 0:
        save_file(Classifier().state_dict(), f"{folder}/model.safetensors")
    dist.barrier()
    model = Classifier(seed=1)
    model.net.to("meta")
    strategy = nbdist.LightningStrategy(
        PLANS["tensor parallel"], weights=folder, example=next(iter(loader(22)))
    )
    trainer = trainer_of(strategy=strategy)
    assert_same(results(trainer, fitted(trainer, model)), reference())


def mixed_precision(folder):
    class Single(Classifier):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return batch[0].float(), batch[1]

    def fit(**settings):
        model, seen = Single().float(), set()
        model.net[3].register_forward_hook(lambda module, args, output: seen.add(output.dtype))
        fitted(trainer_of(precision="bf16-mixed", max_epochs=1, **settings), model)
        assert seen == {torch.bfloat16}
        return weights(model)

    assert_same(fit(strategy=nbdist.LightningStrategy(PLANS["zero3"])), fit(**STOCK))


def fits_again(folder):
    """A second fit has a new optimizer, and a copy of the module is an ordinary one."""

    def twice(**settings):
        trainer, model = trainer_of(max_epochs=1, **settings), Classifier()
        trainer.validate(model, loader(9), verbose=False)
        fitted(trainer, model)
        trainer.fit_loop.max_epochs = 2
        return fitted(trainer, model)

    ours, theirs = twice(strategy=nbdist.LightningStrategy(PLANS["zero3"])), twice(**STOCK)
    assert_same(weights(ours), weights(theirs))
    copied = copy.deepcopy(ours)
    nbdist.job.find("model").close()
    assert "forward" not in vars(ours)
    ours = fitted(trainer_of(SeesDDP(), **STOCK), copied)
    assert_same(weights(ours), weights(fitted(trainer_of(**STOCK), theirs)))


class StopsAfterAnEdit(L.Callback):
    def on_train_epoch_end(self, trainer, module):
        time.sleep(0.2)  # DDP has to train for as many epochs afterwards
        trainer.should_stop = "net.0.weight" in trainer.strategy.job.plan.place


def trains_until_edited(folder):
    trainer = trainer_of(StopsAfterAnEdit(), strategy=nbdist.LightningStrategy(), max_epochs=-1)
    ours = results(trainer, fitted(trainer))
    assert trainer.strategy.job.placements["net.3.weight"] == (None, "tp")
    ddp = trainer_of(max_epochs=trainer.current_epoch, **STOCK)
    assert_same(ours, results(ddp, fitted(ddp)))


def trains_for_ever(folder):
    global running
    running = Classifier()
    fitted(trainer_of(strategy=nbdist.LightningStrategy(PLANS["zero3"]), max_epochs=-1), running)


def goes_on(folder):
    before = weights(running)
    fitted(trainer_of(strategy=nbdist.LightningStrategy()), running)
    assert not torch.equal(weights(running)["net.3.bias"], before["net.3.bias"])
    return weights(running)["net.3.bias"].tolist()
