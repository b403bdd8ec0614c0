"""The calls by which a model's constructors give its tensors their values, in their order."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from types import CodeType
from typing import Any

from torch import nn

from nbdist._torch import autograd

_CONVENTIONAL = ("init_weights", "_init_weights", "initialize_weights", "_initialize_weights")
_SKIPPED_ON_META = frozenset({"trunc_normal_", "orthogonal_", "dirac_", "sparse_"})
_WRITES = frozenset({"normal_", "uniform_", "fill_", "zero_", "copy_", "mul_", "div_", "add_"})


@dataclass(frozen=True, eq=False)
class Initialiser:
    """A call that sets tensors of ``module`` or of its submodules."""

    module: nn.Module
    run: Callable[[], Any]
    repeats: int | None = 1
    """How often the constructors may have made it. None if it replaces whatever they did."""
    before_tying: bool = False
    """Whether it runs while a tensor that ``module`` got from another is its own."""

    @property
    def code(self) -> CodeType | None:
        return getattr(inspect.unwrap(getattr(self.run, "func", self.run)), "__code__", None)


def initialisers(module: nn.Module, outer: Any = None, config: Any = None) -> Iterator[Initialiser]:
    """Children first, as constructors run.

    ``outer`` is the nearest Hugging Face model around ``module``. ``config`` is peft's, by adapter.
    """
    cls = type(module)  # not the instance: wrappers such as peft's pass attributes on
    outer = module if _is_pretrained(cls) else outer
    config = vars(module).get("peft_config", config)
    for name, child in module.named_children():
        if name not in _adapter_names(module):
            yield from initialisers(child, outer, config)
    if _adapter_names(module):
        yield from _of_adapters(module, config or {})
        return
    yield from own_initialisers(module)
    if outer is not None:
        yield Initialiser(module, partial(outer._init_weights, module), None, before_tying=True)


def own_initialisers(module: nn.Module) -> Iterator[Initialiser]:
    """Those that are methods of a module that is not from Hugging Face."""
    cls = type(module)
    if reset := autograd.initialiser(module):
        yield Initialiser(module, reset, max(_mentions(cls, reset.__name__), 1), before_tying=True)
    if _is_pretrained(cls):
        return
    methods = {name: getattr(module, name) for name in _CONVENTIONAL if hasattr(cls, name)}
    called = [name for name, m in methods.items() if _takes(m, 0) and _mentions(cls, name)]
    for name in called:
        yield Initialiser(module, methods[name], _mentions(cls, name))
    for name, method in methods.items() if not called else ():
        applied = _mentions(cls, name) and _mentions(cls, "apply")
        if _takes(method, 1) and (applied or (name == "_init_weights" and not reset)):
            for one in _children_first(module):
                yield Initialiser(one, partial(method, one))


def writes_unseen(module: nn.Module) -> bool:
    """Whether the constructor sets values in a way that leaves no trace on ``meta``."""
    return any(
        names & _SKIPPED_ON_META or ("data" in names and names & _WRITES)
        for names in _constructor_names(type(module))
    )


def _of_adapters(layer: Any, config: dict[str, Any]) -> Iterator[Initialiser]:
    """Plain LoRA only. peft's other methods compute their start from the base layer's values."""
    for adapter, settings in config.items() if hasattr(layer, "reset_lora_parameters") else ():
        how = getattr(settings, "init_lora_weights", None)
        if how in (True, False, "gaussian") and adapter not in layer.lora_variant:
            for matrices in layer.lora_A, layer.lora_B:
                if adapter in matrices:
                    yield from own_initialisers(matrices[adapter])
            yield Initialiser(layer, partial(layer.reset_lora_parameters, adapter, how), None)


def _adapter_names(module: nn.Module) -> tuple[str, ...]:
    """The children that peft has added, if this is one of its layers."""
    tuned = hasattr(type(module), "get_base_layer")
    return getattr(module, "adapter_layer_names", ()) if tuned else ()


def _is_pretrained(cls: type) -> bool:
    return hasattr(cls, "_init_weights") and hasattr(cls, "post_init")


def _children_first(module: nn.Module) -> list[nn.Module]:
    found: list[nn.Module] = []
    module.apply(found.append)
    return found


def _takes(method: Any, count: int) -> bool:
    try:
        inspect.signature(method).bind(*[None] * count)
    except TypeError:
        return False
    return True


def _mentions(cls: type, name: str) -> int:
    """How many of the class's constructors name this attribute."""
    return sum(name in names for names in _constructor_names(cls))


def _constructor_names(cls: type) -> list[frozenset[str]]:
    constructors = (inspect.unwrap(vars(base).get("__init__", len)) for base in cls.__mro__)
    return [_names(init.__code__) for init in constructors if inspect.isfunction(init)]


def _names(code: CodeType) -> frozenset[str]:
    inner = (_names(const) for const in code.co_consts if isinstance(const, CodeType))
    return frozenset(code.co_names).union(*inner)
