import pytest
import torch
from torch import nn

from nbdist._torch import compiler, dynamo


def test_the_options_and_the_original_are_found():
    def backend(graph, inputs):
        return graph.forward

    model = nn.Sequential(torch.compile(nn.Linear(1, 1), backend=backend, dynamic=True), nn.ReLU())
    options = dynamo.options_of(model[0].forward)
    assert options.dynamic and options.backend.compiler_fn is backend
    assert options == dynamo.options_of(torch.compile(lambda: 0, backend=backend, dynamic=True))
    assert dynamo.options_of(torch.compiler.disable(lambda: 0)) is None
    assert dynamo.uncompiled_function(torch.compile(backend, backend="eager")) is backend
    assert [dynamo.is_compiled(module) for module in (model, *model)] == [False, True, False]
    with dynamo.originals(torch.compile(model, backend="eager")) as plain:
        assert plain is model and list(model.state_dict()) == ["0.weight", "0.bias"]
    assert list(model.state_dict()) == ["0._orig_mod.weight", "0._orig_mod.bias"]


def test_compiled_functions_are_noticed_and_can_be_let_through():
    @torch.compile(backend="eager", fullgraph=True)
    def compiling(x):
        return x + torch.compiler.is_compiling()

    noticed, zero = [], torch.zeros(())
    with dynamo.uncompiled(noticed.append):
        outside = compiling(zero)
        with dynamo.compiling():
            inside = compiling(zero)
    assert (outside, inside, compiling(zero)) == (0, 1, 1)
    assert noticed == [dynamo.options_of(compiling)]


def test_the_oldest_graph_that_fits_runs_and_limits_are_per_function():
    def backend(graph, inputs):
        number = len(graphs)
        graphs.append(graph)
        return lambda *args: ran.append(number) or graph.forward(*args)

    graphs, ran = [], []
    using = compiler.Compiler(dynamo.CompileOptions(backend))
    function = compiler.CompiledFunction(using, compiler.call, "it")
    for size in 2, 3, 4, 2:
        function((torch.neg, [torch.ones(size)], {}))
    assert ran == [0, 1, 1, 0]

    with torch._dynamo.config.patch(recompile_limit=1):
        function = compiler.CompiledFunction(using, compiler.call, "it")
    function((torch.neg, [torch.ones(1)], {}))
    with pytest.warns(compiler.CompileWarning, match="compiled too often"):
        assert function((torch.abs, [-torch.ones(1)], {})) == 1
