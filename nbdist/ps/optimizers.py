"""Run the user's optimizer somewhere else, and find out whether it may run on part of a tensor."""

import copy
import inspect
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn, optim

from nbdist.ps import optimizer_copies
from nbdist.ps import optimizer_trials as trials
from nbdist.ps.whole_tensor_ops import ElementwiseGuard, WholeTensorOps

Reach = Literal["element", "tensor", "model"]

_NOT_OPTIONS = ("params", "param_names")
_NOT_ATTRIBUTES = ("defaults", "state", "param_groups", "step", "zero_grad", "found_inf")


CODE, ATTRIBUTES, PROBED_OPS = "_nbdist_code", "_nbdist_attributes", "_nbdist_probed_ops"
"""Among an optimizer's `settings`: its class and its callables, packed; its parameters' attributes,
by their names; and the whole-tensor ops that it calls although it is element-wise."""


def hyperparameters(group: Mapping[str, Any]) -> dict[str, Any]:
    """A snapshot of a parameter group's options. Scalar tensors (a tensor ``lr``) become floats."""
    return {key: _snapshot(value) for key, value in group.items() if key not in _NOT_OPTIONS}


def _snapshot(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.item() if value.numel() == 1 else value.detach().clone()
    if type(value) in (list, tuple):
        return type(value)(_snapshot(item) for item in value)
    return value


def _is_setting(value: Any) -> bool:
    """Whether an attribute configures the optimizer, and does not refer to its parameters."""
    if isinstance(value, list | tuple | set | frozenset):
        return all(map(_is_setting, value))
    if isinstance(value, dict):
        return all(map(_is_setting, value.items()))
    if isinstance(value, Tensor):
        return value.ndim == 0 and not value.requires_grad
    return not isinstance(value, optim.Optimizer | torch.nn.Module) and not inspect.ismethod(value)


@dataclass(frozen=True)
class Recipe:
    """What it takes to build the user's optimizer again, over other tensors. It holds no state."""

    cls: type[optim.Optimizer]
    defaults: dict[str, Any]
    attributes: dict[str, Any]

    @classmethod
    def of(cls, optimizer: optim.Optimizer) -> "Recipe":
        attributes = {
            name: copy.copy(value)
            for name, value in vars(optimizer).items()
            if name not in _NOT_ATTRIBUTES
            and not name.startswith(("_optimizer_", "_nbdist"))
            and _is_setting(value)
        }
        return cls(type(optimizer), hyperparameters(optimizer.defaults), attributes)

    def build(
        self, params: Iterable[Tensor], options: Mapping[str, Any] | None = None
    ) -> optim.Optimizer:
        """A new optimizer with one group: ``params``, under the hyperparameters ``options``."""
        group = {**hyperparameters(options or {}), "params": list(params)}
        group.update(for_device(group, group["params"][0].device))
        try:
            optimizer = self.cls([dict(group)], **self._arguments())
        except Exception:
            # The constructor wants something that the optimizer did not keep. Its effects are
            # all in the defaults and attributes, unless it makes state, which moves with a tensor.
            optimizer = self.cls.__new__(self.cls)
            optim.Optimizer.__init__(optimizer, [dict(group)], dict(self.defaults))
        optimizer.defaults.update(self.defaults)
        optimizer.param_groups[0].update(group)
        vars(optimizer).update({name: copy.copy(v) for name, v in self.attributes.items()})
        vars(optimizer)["_nbdist_managed"] = True
        return optimizer

    def _arguments(self) -> dict[str, Any]:
        known = {name.lstrip("_"): value for name, value in self.attributes.items()} | self.defaults
        names = list(inspect.signature(self.cls).parameters)[1:]
        return {name: known[name] for name in names if name in known}


def for_device(options: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    """The options that must change for an optimizer to run on ``device``."""
    return {"capturable": False} if options.get("capturable") and device.type == "cpu" else {}


_ELEMENTWISE = [
    "Adadelta",
    "Adagrad",
    "Adam",
    "Adamax",
    "AdamW",
    "ASGD",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Rprop",
    "SGD",
    "SparseAdam",
]
_KNOWN: dict[Any, Reach] = {
    **{getattr(optim, name): "element" for name in _ELEMENTWISE},
    optim.Adafactor: "tensor",
    optim.Muon: "tensor",
    optim.LBFGS: "model",
}


def is_stock(cls: type) -> bool:
    """Whether it is one of PyTorch's own, which keep all that changes in each parameter's state."""
    return cls in _KNOWN


def reach(optimizer: optim.Optimizer) -> Reach:
    """How far the update of one element looks.

    ``"element"``: only at that element, so a tensor may be cut anywhere. ``"tensor"``: at the rest
    of its tensor (LARS, Adafactor, Muon). ``"model"``: at other tensors, or it needs a closure.
    Classes from outside `torch.optim` are run on small test tensors, whole and in pieces. One that
    fails on those counts as ``"model"``.
    """
    if type(optimizer) in _KNOWN:
        return _KNOWN[type(optimizer)]
    vars(optimizer).pop(PROBED_OPS, None)
    found: set[Reach] = set()
    try:
        recipe = Recipe.of(optimizer)
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            ops = WholeTensorOps()
            for group in (group for group in optimizer.param_groups if group["params"]):
                found.add(_probe(recipe, group, ops, late=False))
                with suppress(Exception):  # it may look its step up in a list
                    found.add(_probe(recipe, group, ops, late=True))
            with suppress(Exception):  # it has no miniature
                found.add(trials.probe_miniature(optimizer, ops))
    except Exception:
        return "model"
    if found <= {"element"} and _has_own_step(optimizer):
        vars(optimizer)[PROBED_OPS] = tuple(sorted(ops.found))
    return "model" if "model" in found else "tensor" if "tensor" in found else "element"


def guard(
    optimizer: optim.Optimizer, names: Iterable[tuple[int, str]]
) -> AbstractContextManager[Any]:
    """Around a step, in case the optimizer no longer is as element-wise as `reach` has found.

    ``names`` are those of the parameters that are not replicated, after their ids.
    """
    allowed = vars(optimizer).get(PROBED_OPS)
    if allowed is None or not (named := dict(names)):
        return nullcontext()
    return ElementwiseGuard(optimizer, allowed, named)


def _has_own_step(optimizer: optim.Optimizer) -> bool:
    return next(cls for cls in type(optimizer).__mro__ if "step" in vars(cls)) not in _KNOWN


# Gradients of very different sizes trip thresholds, such as a clipping norm inside the optimizer.
_GRADIENT_SCALES = (1.0, 1e-4, 1e3, 1.0, 0.1, 10.0, 1.0, 1.0)


def _probe(recipe: Recipe, group: Mapping[str, Any], ops: WholeTensorOps, late: bool) -> Reach:
    options = _moving(group)
    device = group["params"][0].device
    generator = torch.Generator().manual_seed(0)
    # A sample is a first value, then a gradient for each step. Factoring often starts at 128.
    scales = torch.tensor((1.0, *_GRADIENT_SCALES))
    samples = []
    for ndim in sorted({max(param.ndim, 1) for param in group["params"]}) * 2:
        shape = (132, 130) if ndim == 2 else (6, 4, *[2] * ndim)[:ndim]
        noise = torch.randn(*shape, len(scales), generator=generator)
        samples.append((noise * scales).movedim(-1, 0).to(device))

    def train(samples: Sequence[Tensor], seed: int = 0) -> list[Tensor]:
        params = [sample[0].contiguous().clone().requires_grad_() for sample in samples]
        return trials.train(recipe.build(params, options), samples, seed, late)

    with ops:
        whole = train(samples)
    random = not all(map(trials.same, whole, train(samples, seed=1)))
    for index, sample in enumerate(samples):
        others = [s if s is sample else s.roll(1, 0) * 7 for s in samples]
        if not trials.same(train(others)[index], whole[index]):
            return "model"
    for index, sample in enumerate(samples[: len(samples) // 2]):
        for dim in range(min(sample.ndim - 1, 2)):
            if random:  # its noise depends on the shape, so change the rest instead of cutting it
                changed = sample.roll(1, 0) * 7
                changed.narrow(dim + 1, 0, 2).copy_(sample.narrow(dim + 1, 0, 2))
                part = train([changed if s is sample else s for s in samples])[index]
            else:
                part = train([sample.narrow(dim + 1, 0, 2)])[0]
            if not trials.same(part.narrow(dim, 0, 2), whole[index].narrow(dim, 0, 2)):
                return "tensor"
    return "element"


def _moving(group: Mapping[str, Any]) -> dict[str, Any]:
    return hyperparameters(group) | trials.moving_rate(group)


def known_by_identity(optimizer: optim.Optimizer) -> set[int]:
    """The ids of the parameters that it would update otherwise if it had each alone, as servers do.

    It may keep a set of them, go by their positions or names, or read a tensor that is put on them.
    """
    if not _has_own_step(optimizer):
        return set()
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        samples, recipe = trials.small_samples(optimizer), Recipe.of(optimizer)
        try:
            twin, again = trials.miniature(optimizer, samples), trials.miniature(optimizer, samples)
            states = [
                copy.deepcopy(twin.state.get(p)) for p in trials.distinct_params(twin).values()
            ]
            together, repeated = trials.train(twin, samples), trials.train(again, samples, seed=1)
            recipe = replace(recipe, cls=optimizer_copies.load_code(_code_of(optimizer))[0])
        except Exception:
            return set()
        groups = {id(p): group for group in optimizer.param_groups for p in group["params"]}
        rows = zip(
            trials.distinct_params(optimizer).items(),
            samples,
            states,
            together,
            repeated,
            strict=True,
        )
        return {
            key
            for (key, param), sample, state, wanted, check in rows
            if trials.same(wanted, check)
            and not _alone_gives(recipe, _moving(groups[key]), param, sample, state, wanted)
        }


def _alone_gives(
    recipe: Recipe, options: Any, param: Tensor, sample: Tensor, state: Any, wanted: Tensor
) -> bool:
    alone = nn.Parameter(sample[0].clone())
    vars(alone).update(plain_attributes(param))
    try:
        optimizer = recipe.build([alone], options)
        if state:
            optimizer.state[alone] = state
        return trials.same(trials.train(optimizer, [sample])[0], wanted)
    except Exception:
        return False


def _is_plain(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_plain, value))
    return value is None or isinstance(value, bool | int | float | str)


def plain_attributes(param: Tensor) -> dict[str, Any]:
    """Those of a parameter's attributes that go to its server."""
    return {k: v for k, v in optimizer_copies.attributes_of(param).items() if _is_plain(v)}


def _code_of(optimizer: optim.Optimizer) -> bytes:
    functions = {k: v for k, v in vars(optimizer).items() if inspect.isfunction(v)}
    own = {name: one for name, one in functions.items() if name not in _NOT_ATTRIBUTES}
    return optimizer_copies.pack_code((type(optimizer), own))


def settings(optimizer: optim.Optimizer, params: Iterable[tuple[str, Tensor]]) -> dict[str, Any]:
    """What a user-defined optimizer may read outside its groups, as it is now.

    That is its plain public attributes, its code with its globals, and what is put on ``params``.
    """
    found = {k: v for k, v in vars(optimizer).items() if _is_plain(v) and not k.startswith("_")}
    if type(optimizer) not in _KNOWN:
        marks = {name: plain_attributes(param) for name, param in params}
        found[ATTRIBUTES] = {name: one for name, one in marks.items() if one}
        found[CODE], found[PROBED_OPS] = _code_of(optimizer), vars(optimizer).get(PROBED_OPS)
    return found


def fresh_state(optimizer: Any, param: Tensor, value: Tensor) -> dict[str, Any]:
    """The state that the optimizer's constructor makes for ``value``, all or a shard of ``param``.

    Some optimizers, such as Adagrad, make theirs when they are built, and so on meta.
    """
    group = next(g for g in optimizer.param_groups if any(p is param for p in g["params"]))
    stand_in = value.detach()
    return Recipe.of(optimizer).build([stand_in], hyperparameters(group)).state[stand_in]
