"""Each rule against its op on whole tensors: with every dim of every operand cut in turn.

The executor runs here without a job, with its replica checks on.
"""

import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from nbdist import Plan, WorkerError, spmd
from nbdist.plan import ParamInfo, Workers, resolve
from nbdist.spmd.rules.registry import RULES
from tests.spmd.harness import close, randint, randn


def attend(q, k, v, mask=None, **options):
    return F.scaled_dot_product_attention(q, k, v, mask, **options)


def heads(x, key, w, b, out, **options):
    return F.multi_head_attention_forward(
        *(x, key, key, 4, 2, w, b, None, None, False, 0.0, out, None), **options
    )[: 1 + options.get("need_weights", True)]


def ids(high, *shape):
    return randint(7, high, *shape)


def running(x, weight, bias, training):
    mean, var = randn(1, 5), randn(2, 5).exp()
    return F.batch_norm(x, mean, var, weight, bias, training) + 0, mean, var


X, IMAGE, QKV = (2, 5, 4), (2, 4, 4, 4), (2, 3, 4, 2)
CASES = {
    "broadcast": (lambda x, y, z: x * y + z, X, (5, 1), ()),
    "where": (lambda x, y: torch.where(x > y, x, y).masked_fill(x < -1, 2), X, (4,)),
    "max of two": (torch.max, X, (5, 4)),
    "casts": (lambda x, y: x.float().type_as(y).to("cpu").clone() + y.detach() * y, X, X),
    "in place": (lambda x, y: (x + 1).mul_(2).__iadd__(y).relu_(), X, (4,)),
    "no dropout": (lambda x: F.dropout2d(F.dropout(x, 0.5, False), 0.0), IMAGE),
    "merge": (lambda x: x.reshape(10, 4).view(-1), X),
    "regroup": (lambda x: x.reshape(4, 3, 2), (6, 4)),
    "unflatten": (lambda x: x.unflatten(1, (3, 2)).unsqueeze(0).squeeze(0).flatten(2), (1, 6, 4)),
    "expand": (lambda x, y: x.expand(2, 5, 4) * y, (5, 1), X),
    "transposes": (lambda x: x.transpose(0, 2).permute(1, 0, 2).mT.movedim(0, -1)[0].t().T * 1, X),
    "slices": (lambda x: (x[:, None, 1:4] * 1, x[1, ..., 2:] * 1, x[:2, ::2, :2] * 1), X),
    "advanced index": (lambda x: x[:, ids(5, 3)], X),
    "split": (lambda x: [t * 2 for t in (*x.chunk(2, -1), *x.split([2, 3], 1))], X),
    "empty rest": (lambda x: torch.cat([x[..., :4] * 2, x[..., 4:]], -1), X),
    "empty piece": (lambda x: [x.tensor_split([5], 1)[0] * 2, *x.split([0, 4], 2)], X),
    "one hot": (lambda x: F.one_hot(x.argmax(-1), 4) * x, X),
    "histogram": (lambda x: torch.histc(x.detach(), 4, -1, 1) * x, X),
    "scatter": (
        lambda x, y: (x.scatter_add(1, ids(5, 2, 3, 4), y), x.scatter(2, ids(4, 2, 5, 1), 1.0)),
        X,
        (2, 3, 4),
    ),
    "unbind": (lambda x: [t * 2 for t in (*x.unbind(), x.select(2, 1), x.narrow(1, 1, 2))], X),
    "cat": (lambda x, y: (torch.cat([x, y], 2), torch.cat([x, y[:, :2]], 1)), X, X),
    "stack": (lambda x, y: torch.stack([x, y], -2), X, X),
    "repeat": (lambda x: (x.repeat(2, 1, 2, 1), x.repeat_interleave(2, dim=1)), X),
    "pad and turn": (lambda x: (F.pad(x, (1, 2)), x.tril(), x.flip(1), x.roll(1, 2)), X),
    "gather": (lambda x: (x.gather(1, ids(5, 2, 3, 4)), x.index_select(2, ids(4, 3))), X),
    "sums": (lambda x: (x.sum(1), x.sum(), x.sum((0, 2), keepdim=True)), X),
    "means": (lambda x: (x.mean(1), x.mean(), x.mean(-1, True)), X),
    "extremes": (lambda x: (*x.max(1), x.amin(-1), x.logsumexp(0), x.var(1), x.std()), X),
    "vector norms": (lambda x: (x.norm(dim=1), F.normalize(x), torch.linalg.norm(x, dim=2)), X),
    "along": (lambda x: (x.softmax(1), x.cumsum(0), F.glu(x), *x.sort(), *x.topk(2, 1)), X),
    "axis": (lambda x: (*x.sort(axis=0), x.sum(axis=1), torch.cat([x, x], axis=2)), X),
    "linear": (F.linear, X, (3, 4), (3,)),
    "narrow linear": (F.linear, (3, 2), (2, 2), (2,)),
    "addmm": (partial(torch.addmm, alpha=2), (3,), (5, 4), (4, 3)),
    "addmm of a matrix": (torch.addmm, (5, 3), (5, 2), (2, 3)),
    "matmul": (lambda x, y, v: (x @ y, x @ v, v @ y, v @ v), X, (1, 4, 3), (4,)),
    "baddbmm": (torch.baddbmm, (5, 1), X, (2, 4, 3)),
    "einsum": (partial(torch.einsum, "...i,hij->...hj"), X, (3, 4, 2)),
    "conv": (partial(F.conv2d, padding=1), IMAGE, (5, 4, 3, 3), (5,)),
    "depthwise conv": (partial(F.conv2d, groups=4), IMAGE, (8, 1, 2, 2), (8,)),
    "prelu": (F.prelu, X, (5,)),
    "instance norm": (lambda x, w, b: F.instance_norm(x, weight=w, bias=b), X, (5,), (5,)),
    "grouped conv": (partial(F.conv1d, groups=2), (2, 4, 5), (4, 2, 3), (4,)),
    "transposed conv": (F.conv_transpose1d, (2, 4, 5), (4, 3, 2), (3,)),
    "embedding": (lambda w: F.embedding(ids(4, 3, 4), w, padding_idx=2), (4, 5)),
    "layer norm": (lambda x, w, b: F.layer_norm(x, (4,), w, b), X, (4,), (4,)),
    "rms norm": (lambda x, w: F.rms_norm(x, (4,), w), X, (4,)),
    "group norm": (lambda x, w, b: F.group_norm(x, 3, w, b), (2, 6, 3), (6,), (6,)),
    "batch norm": (partial(running, training=True), X, (5,), (5,)),
    "frozen batch norm": (partial(running, training=False), X, (5,), (5,)),
    "batch statistics": (lambda x: F.batch_norm(x, None, None, training=True), X),
    "pooling": (lambda x: (F.max_pool2d(x, 2), F.adaptive_avg_pool2d(x, 1)), IMAGE),
    "interpolate": (partial(F.interpolate, scale_factor=2), IMAGE),
    "regression": (lambda x, y: (F.mse_loss(x, y), F.l1_loss(x, y, reduction="sum")), X, X),
    "cross-entropy": (
        lambda x: F.cross_entropy(x, ids(4, 6), ignore_index=1, label_smoothing=0.1),
        (6, 4),
    ),
    "dense cross-entropy": (lambda x: F.cross_entropy(x, ids(5, 2, 4), reduction="none"), X),
    "weighted losses": (
        lambda x: (F.cross_entropy(x, ids(4, 6), randn(3, 4).exp()), F.nll_loss(x, ids(4, 6))),
        (6, 4),
    ),
    "attention": (attend, QKV, QKV, QKV, (3, 4, 4)),
    "grouped queries": (
        partial(attend, enable_gqa=True, is_causal=True),
        *((2, 6, 3, 2), (2, 3, 3, 2), (2, 3, 3, 2)),
    ),
    "self-attention": (
        lambda x, *w: heads(x, x, *w, need_weights=False, attn_mask=randn(1, 4, 3, 3)),
        *((3, 2, 4), (12, 4), (12,), (4, 4)),
    ),
    "cross-attention": (
        partial(heads, key_padding_mask=torch.eye(2, 5, dtype=torch.bool)),
        *((3, 2, 4), (5, 2, 4), (12, 4), (12,), (4, 4)),
    ),
}


class Case(nn.Module):
    """Operand ``i`` is a parameter, plus a trainer's own noise if it is among the ``varying``."""

    def __init__(self, function, shapes, varying):
        super().__init__()
        torch.manual_seed(0)
        self.w = nn.ParameterList(torch.randn(shape, dtype=torch.float64) for shape in shapes)
        self.function, self.varying = function, varying

    def forward(self):
        noise = (randn(i, *w.shape) if i in self.varying else 0 for i, w in enumerate(self.w))
        return self.function(*map(torch.add, self.w, noise))


def backward(result):
    outputs = [result] if isinstance(result, Tensor) else list(result)
    weighed = [(t * randn(i, *t.shape)).sum() for i, t in enumerate(outputs) if t.requires_grad]
    if weighed:
        sum(weighed).backward()
    return outputs


def compare(model, place, mesh=None):
    """Outputs, and the gradient of each tile, against plain PyTorch. Returns the executor."""
    size, rank = dist.get_world_size(), dist.get_rank()
    whole = dict(model.named_parameters())
    infos = [ParamInfo(name, (name,), tuple(p.shape)) for name, p in whole.items()]
    resolved = resolve(Plan(mesh or {"tp": size}, place=place), infos, [""], Workers.of(size, 0))
    completion = spmd.complete(model, resolved, spmd.abstract(), tracer(model))

    def cut(name, tensor):
        for dim, held in enumerate(
            completion.layouts[name].ranges(tensor.shape, resolved.mesh, rank)
        ):
            kept = [index for start, stop in held for index in range(start, stop)]
            tensor = tensor.index_select(dim, torch.tensor(kept, dtype=torch.int64))
        return tensor

    tiles = {name: cut(name, p.detach()).requires_grad_() for name, p in whole.items()}
    executor = spmd.Executor(model, resolved, completion, tiles.__getitem__, check=True)
    with warnings.catch_warnings(action="error", category=spmd.FallbackWarning):
        ours = backward(executor())
    model.zero_grad()
    close(ours, backward(model()), 1e-10)
    grads = {name: p.grad for name, p in whole.items() if p.grad is not None}
    assert {name for name, tile in tiles.items() if tile.grad is not None} == set(grads)
    for name, grad in grads.items():
        total = grad.contiguous()
        dist.all_reduce(total)
        close(tiles[name].grad, cut(name, total), 1e-6)
    return executor


def tracer(model):
    return vars(model).setdefault("tracer", spmd.Tracer(model, spmd.abstract()))


def check_case(name):
    function, *shapes = CASES[name]
    for varying in [(0,), tuple(range(len(shapes))) if len(shapes) > 1 else ()]:
        model = Case(function, shapes, varying)
        for index, shape in enumerate(shapes):
            for dim in range(len(shape)):
                spec = tuple("tp" if other == dim else None for other in range(len(shape)))
                try:
                    compare(model, {f"w.{index}": spec})
                except AssertionError as error:
                    raise AssertionError(f"{varying=}, w.{index}={spec}: {error}") from error


@pytest.mark.parametrize("name", CASES)
def test_rule(clusters, name):
    clusters(3, 0).call(check_case, name)


def check_elementwise():
    """Every function that shares the element-wise rule, on one operand or two."""
    describe, calls = RULES[torch.add].describe, []
    x = torch.rand(3, dtype=torch.float64)
    for function in (one for one, entry in RULES.items() if entry.describe is describe):
        for count in (1, 2):
            try:
                if isinstance(function(*[x] * count), Tensor):
                    calls.append((function, count))
                break
            except (TypeError, RuntimeError, ValueError):
                continue

    def apply(x, y):
        operands = x.sigmoid(), y.sigmoid()
        return [function(*operands[:count]) for function, count in calls]

    compare(Case(apply, [(2, 5), (5,)], (0,)), {"w.1": ("tp",)})
    return len(calls)


def test_elementwise_functions(cluster):
    assert cluster.call(check_elementwise)["trainer0"] > 120


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.factor, None


def check_own_rules():
    @torch.library.custom_op("tests::project", mutates_args=())
    def project(x: Tensor, w: Tensor) -> Tensor:
        return x @ w

    project.register_fake(lambda x, w: x @ w)
    project.register_autograd(
        lambda ctx, grad: (grad @ ctx.saved_tensors[1].T, ctx.saved_tensors[0].T @ grad),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    spmd.rule(project)(lambda x, w: spmd.Rule({x: "n i", w: "i o"}, "n o", summed="i"))
    spmd.rule(Scale)(lambda x, factor: spmd.Rule({x: "..."}, "..."))

    def function(x, a, b):
        return project(Scale.apply(project(x, a), -2.0), b)

    shapes = [(2, 3), (3, 4), (4, 2)]
    layouts = compare(Case(function, shapes, (0,)), {"w.1": (None, "tp")}).layouts
    assert layouts["w.2"].spec == ("tp", None)

    spmd.rule(project)(lambda x, w: spmd.Rule({x: "n i j"}, "n o"))
    with pytest.raises(ValueError, match="The rule for project does not fit"):
        compare(Case(function, shapes, (0,)), {"w.1": (None, "tp")})
    spmd.rule(project)(lambda x, w: spmd.Rule({x: "n _"}, "_ _", summed="n"))
    with pytest.raises(RuntimeError, match="the rule of project implies"):
        compare(Case(project, [(4, 3), (3, 4)], ()), {"w.0": ("tp", None)})


def test_users_register_rules(cluster):
    cluster.call(check_own_rules)


def run_wrong_rule():
    class Total(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.sum(1))

    spmd.rule(Total)(
        lambda x: spmd.Rule({x: "n i"}, "n", summed="i", partial=lambda s, x: x.sum(1))
    )
    compare(Case(lambda x: Total.apply(x), [(3, 4)], ()), {"w.0": (None, "tp")})


def test_replicas_that_differ_are_caught(cluster):
    with pytest.raises(WorkerError, match=r"Total has the layout \(None,\), but differs"):
        cluster.call(run_wrong_rule)


def test_a_plain_function_takes_no_rule():
    with pytest.raises(TypeError, match="custom_op"):
        spmd.rule(attend)(lambda *args: None)
