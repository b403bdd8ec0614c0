import cloudpickle
import pytest
import torch
from torch import nn, optim

from nbdist.ps.optimizers import Recipe, reach


class Custom(optim.Optimizer):
    """Keeps a setting outside its groups, and takes a constructor argument that it discards."""

    def __init__(self, params, rule, percent, lr=0.1):
        super().__init__(params, {"lr": lr})
        self.rule, self.fraction = rule, percent / 100

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            grads = [p.grad for p in group["params"]]
            for p in group["params"]:
                p.sub_(self.rule(p, p.grad, grads), alpha=group["lr"] * self.fraction)


def total(grads):
    return torch.stack([g.norm() for g in grads]).norm()


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (lambda p, g, _: g.sign() + 0.1 * p, "element"),
        (lambda p, g, _: g + torch.randn_like(g), "element"),
        (lambda p, g, _: g * p.norm() / g.norm(), "tensor"),
        (lambda p, g, _: g - g.mean(-1, keepdim=True) * (g.ndim > 1), "tensor"),
        (lambda p, g, _: g / g.shape[0], "tensor"),
        (lambda p, g, _: g / g.norm() + torch.randn_like(g), "tensor"),
        (lambda p, g, grads: g * (1000 / total(grads)).clamp(max=1), "model"),
    ],
)
def test_reach_of_a_user_defined_optimizer(rule, expected):
    optimizer = Custom(nn.Linear(3, 2).parameters(), rule, 50, lr=0.0)
    before = torch.get_rng_state()
    assert reach(optimizer) == expected
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize(
    "name", ["SGD", "AdamW", "Adagrad", "Rprop", "SparseAdam", "Adafactor", "Muon", "LBFGS"]
)
def test_probing_agrees_with_the_table(name):
    cls = getattr(optim, name)
    params = [nn.Parameter(torch.ones(3, 2))]
    assert reach(type("Derived", (cls,), {})(params)) == reach(cls(params))


@pytest.mark.parametrize(
    "make",
    [
        lambda ps: optim.AdamW(ps, lr=torch.tensor(0.25), amsgrad=True),
        lambda ps: optim.Adagrad(ps, initial_accumulator_value=0.5, lr_decay=0.1),
        lambda ps: Custom(ps, lambda p, g, _: g.sign(), 30),
    ],
)
def test_a_rebuilt_optimizer_takes_the_same_steps(make):
    torch.manual_seed(0)
    a, b = (nn.Parameter(torch.ones(4, dtype=torch.float64)) for _ in range(2))
    original = make([a])
    optim.lr_scheduler.ConstantLR(original, factor=0.5)
    recipe = cloudpickle.loads(cloudpickle.dumps(Recipe.of(original)))
    rebuilt = recipe.build([b], original.param_groups[0])
    for _ in range(3):
        a.grad = torch.randn_like(a)
        b.grad = a.grad.clone()
        original.step()
        rebuilt.step()
    assert not torch.equal(a, torch.ones_like(a))
    torch.testing.assert_close(a, b, rtol=0, atol=1e-7)
