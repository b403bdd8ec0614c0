"""Optimizers, their state and what wraps them."""

import copy

import torch
from torch import nn, optim

from tests.job.catalogue.uses import at, use

NOT_HERE = r"optimizer state of \S+ is not on this trainer"


@at("optimize")
def adamw_in_two_groups(r):
    groups = [[p for p in r.params if p.dim() == dims] for dims in (2, 1)]
    return optim.AdamW([{"params": groups[0]}, {"params": groups[1], "weight_decay": 0}], 0.01)


@at("optimize")
def adagrad(r):
    return optim.Adagrad(r.params, 0.1, initial_accumulator_value=0.1)


@at("optimize")
def rmsprop_with_foreach(r):
    return optim.RMSprop(r.params, 0.01, centered=True, momentum=0.5, foreach=True)


@at("optimize")
def only_some_parameters_are_optimized(r):
    return optim.Adam([*r.model.a.parameters(), *r.model.head.parameters()], 0.01)


@at("before")
def learning_rate_by_hand(r):
    for group in r.optimizer.param_groups:
        group["lr"] = 0.1 / (1 + r.step)


@use
class OneCycle:
    def start(self, r):
        self.scheduler = optim.lr_scheduler.OneCycleLR(r.optimizer, 0.1, total_steps=8)

    def stepped(self, r):
        self.scheduler.step()


@at("update")
def step_with_a_closure(r):
    def closure():
        r.optimizer.zero_grad()
        (loss := r.loss(1)).backward()
        return loss

    return r.optimizer.step(closure)


@at("update")
def two_steps_with_one_gradient(r):
    r.optimizer.step()
    r.optimizer.step()


@at("update")
def a_skipped_step(r):
    if r.step != 1:
        r.optimizer.step()


@at("start")
def step_hooks_clip_and_project(r):
    r.optimizer.register_step_pre_hook(lambda *_: nn.utils.clip_grad_value_(r.params, 0.02))

    def project(*_):
        r.w.data.renorm_(2, 0, 0.5)

    r.optimizer.register_step_post_hook(project)


@use
class AStepHookReadsKeptData:
    def start(self, r):
        kept, self.sums = r.w.data, []
        r.optimizer.register_step_post_hook(lambda *_: self.sums.append(kept.sum()))

    def end(self, r):
        return self.sums


@use
class ASecondOptimizerThatTheJobDoesNotKnow:
    def optimize(self, r):
        return optim.SGD(r.model.head.parameters(), 0.1)

    def start(self, r):
        self.other = optim.Adam(r.model.a.parameters(), 0.01)

    def stepped(self, r):
        self.other.step()
        self.other.zero_grad()


@use
class StochasticWeightAveraging:
    def start(self, r):
        self.average = optim.swa_utils.AveragedModel(r.model)

    def stepped(self, r):
        self.average.update_parameters(r.model)
        return list(self.average.parameters())


@at("stepped")
def state_is_cleared(r):
    if r.step == 1:
        r.optimizer.state.clear()


@at("stepped")
def state_of_one_parameter_is_dropped(r):
    r.optimizer.state.pop(r.w, None)


@at("stepped", raises=NOT_HERE)
def state_is_read_by_parameter(r):
    return dict(r.optimizer.state[r.w])


@at("stepped")
def state_dict_makes_a_round_trip(r):
    r.optimizer.load_state_dict(r.optimizer.state_dict())


@at("stepped")
def state_dict_is_edited_in_place(r):
    for state in r.optimizer.state_dict()["state"].values():
        for key in state.keys() - {"step"}:
            state[key].mul_(0.5)


@at("stepped")
def state_dict_entries_are_replaced(r):
    for state in r.optimizer.state_dict()["state"].values():
        state.update({key: torch.ones_like(state[key]) for key in state})
    return r.optimizer.state_dict()["state"]


@use
class RolledBackToACopy:
    def stepped(self, r):
        if r.step == 0:
            self.saved = copy.deepcopy((r.model.state_dict(), r.optimizer.state_dict()))
        if r.step == 2:
            r.model.load_state_dict(self.saved[0])
            r.optimizer.load_state_dict(self.saved[1])


@use
class ACheckpointLingersUnread:
    def stepped(self, r):
        if r.step == 0:
            self.checkpoint = {"model": r.model.state_dict(), "adam": r.optimizer.state_dict()}


@use(raises=r"optimizer state of \S+ came from optimizer.state_dict\(\) before")
class StateDictKeptPastAStep:
    def stepped(self, r):
        if r.step == 0:
            self.kept = r.optimizer.state_dict()["state"]
        return self.kept


@use
class AViewOfTheStateKeptPastAStep:
    def stepped(self, r):
        if r.step == 0:
            self.kept = r.optimizer.state_dict()["state"][1]["momentum_buffer"].view(-1)
        return self.kept.mul_(0.9)
