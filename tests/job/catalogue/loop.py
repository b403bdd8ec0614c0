"""Run entries of the catalogue in one loop, under DDP or under plans. This runs on the trainers."""

import warnings
from functools import cache

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

import nbdist
from nbdist import Plan
from tests.job.catalogue.uses import USES
from tests.sharding.towers import small_buckets

STEPS = 4
PLANS = "replicated", "sharded", "served", "mixed", "split"


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(7, 6)
        self.a, self.b = nn.Linear(6, 8), nn.Linear(8, 6)
        self.norm = nn.LayerNorm(6)
        self.head = nn.Linear(6, 3)
        self.extras = []

    def forward(self, ids):
        x = self.embed(ids)
        for extra in self.extras:
            x = extra(self, x)
        return self.head(self.norm(self.b(self.a(x).tanh())))


def plan_for(kind, model):
    params = {n: p for n, p in model.named_parameters() if p.dim()}
    rows = {name: ("dp", *[None] * (p.dim() - 1)) for name, p in params.items()}
    if kind == "mixed":
        choices = ((rows[name], "ps0", "replicate") for name in params)
        return Plan(place={n: one[i % 3] for i, (n, one) in enumerate(zip(params, choices))})  # noqa: B905
    if kind == "remote":
        return Plan(run={"a": "ps0", "b": "trainer1"}, place={"head.*": "ps0"})
    if kind == "staged":
        return Plan(mesh={"pp": 2}, stages=["b"], microbatches=4)
    if kind == "split":
        first = next(name for name, p in params.items() if name.startswith("a.") and p.dim() == 2)
        return Plan(mesh={"tp": 2}, place={first: ("tp", None)})
    return Plan(place={"replicated": {}, "sharded": rows, "served": {"*": "ps0"}}[kind])


class Run:
    """``plans`` is None for DDP. Otherwise the job moves to its second at the moment ``edit``."""

    def __init__(self, names, plans=None, edit=None):
        self.rank, self.device = dist.get_rank(), nbdist.comm.world().device
        self.uses = [USES[name].cls() for name in names]
        self.plans, self.edit = plans, edit
        self.seen, self.step, self.job = [], 0, None

    @property
    def params(self):
        return list(self.model.parameters())

    @property
    def w(self):
        return self.model.a.weight

    def batch(self, number=0):
        generator = torch.Generator().manual_seed(100 * self.step + 10 * number + self.rank)
        return torch.randint(7, (4 + self.rank,), generator=generator).to(self.device)

    def noise(self, like, own=False):
        """The same on all trainers, unless ``own``."""
        generator = torch.Generator().manual_seed(self.step + 50 * own * self.rank)
        return torch.randn(like.shape, generator=generator, dtype=like.dtype).to(self.device)

    def loss(self, number=0):
        return (self.call(self.batch(number)) - 1).square().mean()

    def no_sync(self):
        return (self.job or self.call).no_sync()

    def made(self, module):
        return module.to(self.device, torch.float64)

    def rewrap(self):
        """The model's parameters have changed. DDP has to be told, and a job does not."""
        if self.plans is None:
            self.call = None
            self.call = DistributedDataParallel(self.model, find_unused_parameters=True)

    def _methods(self, moment):
        return [getattr(one, moment) for one in self.uses if hasattr(one, moment)]

    def _at(self, moment, *args, otherwise=None):
        if self.plans and self.edit == (self.step, moment):
            self.job.apply(plan_for(self.plans[1], self.model))
        methods = self._methods(moment)
        if otherwise is not None and not methods:
            otherwise()
        for method in methods[:1] if otherwise else methods:
            self._record(f"{moment} of step {self.step}", method(self, *args))

    def _record(self, when, value):
        copied = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), value)
        self.seen.append({when: "nothing" if copied is None else copied})

    def train(self):
        torch.manual_seed(self.rank)
        self.model = self.call = self.made(Net())
        self.model.extras = self._methods("forward")
        self._at("build")
        optimizers = [method(self) for method in self._methods("optimize")[:1]]
        (self.optimizer,) = optimizers or [torch.optim.SGD(self.params, 0.1, momentum=0.9)]
        self._at("ready")
        self.rewrap()
        if self.plans:
            plan = plan_for(self.plans[0], self.model)
            self.job = nbdist.distribute(self.model, self.optimizer, plan, example=(self.batch(),))
        self._at("start")
        for self.step in range(STEPS):
            self._at("before")
            loss = self.loss()
            terms = (method(self) for method in self._methods("loss"))
            loss = loss + sum(term for term in terms if term is not None)
            self._record(f"loss of step {self.step}", loss)
            self._at("backward", loss, otherwise=loss.backward)
            del loss
            self._at("grads")
            self._at("update", otherwise=self.optimizer.step)
            self._at("stepped")
            self._at("clear", otherwise=self.optimizer.zero_grad)
        self._at("end")
        self._record("weights", dict(self.model.named_parameters()))
        self._record("optimizer", self.optimizer.state_dict()["state"])
        return self.seen


@cache
def reference(names):
    return Run(names).train()


def _differences(ours, theirs, where):
    if isinstance(theirs, dict) and isinstance(ours, dict) and ours.keys() == theirs.keys():
        return [d for k in theirs for d in _differences(ours[k], theirs[k], f"{where}{k}: ")]
    if isinstance(theirs, list | tuple) and type(ours) is type(theirs) and len(ours) == len(theirs):
        return [d for pair in zip(ours, theirs, strict=True) for d in _differences(*pair, where)]
    if theirs is None or isinstance(theirs, str):
        return [] if type(ours) is type(theirs) and ours == theirs else [f"{where}{ours!r}"]
    try:
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-7, check_device=False)
    except (AssertionError, TypeError) as error:
        return [where + " ".join(str(error).split())[:200]]
    return []


def compare(names, plans, edit):
    """The first difference from DDP, or None."""
    with warnings.catch_warnings(), small_buckets(400):
        warnings.simplefilter("ignore")
        expected = reference(names)
        return next(iter(_differences(Run(names, plans, edit).train(), expected, "")), None)
