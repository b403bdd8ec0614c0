"""Checks a plan against a model and a cluster, and finds what each entry pins."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from fnmatch import translate
from itertools import chain

from nbdist.plan import blocks
from nbdist.plan.devices import Device, Workers
from nbdist.plan.errors import PlanError, brief, listing, literal, suggest
from nbdist.plan.layout import Layout, Split
from nbdist.plan.mesh import Mesh
from nbdist.plan.placement import Block, ParamInfo, Placement, Resolved, Served
from nbdist.plan.plan import Plan
from nbdist.plan.stages import stages_by_order
from nbdist.plan.syntax import Pin, Spec, blame, dim_axes, names_devices, split_edge


def resolve(
    plan: Plan | None, params: Sequence[ParamInfo], modules: Sequence[str], workers: Workers
) -> Resolved:
    """Match ``plan`` to the parameters and module names of a model, or raise `PlanError`."""
    plan = Plan() if plan is None else plan
    if not isinstance(plan, Plan):
        raise PlanError(f"Expected an nbdist.Plan, not {brief(plan)}. Write Plan(place={{...}}).")
    mesh = mesh_of(plan, len(workers.trainers))
    run = _match_run(plan, modules, workers)
    hosts = _hosts(params, run)
    keys = _match_params(plan, params, modules, run, workers)

    pins: dict[str, Placement] = {}
    spread = []
    for param in params:
        key = keys.get(param.name)
        pin = None if key is None else plan.place[key]
        if (module := hosts.get(param.name)) is not None:
            pins[param.name] = _whole(param, run[module], module)
        elif param.kind == "table":
            pins[param.name] = _table(pin, workers)
        elif pin == "ps":
            spread.append(param.name)
        elif pin == "replicate":
            pins[param.name] = Layout.replicated(len(param.shape))
        elif isinstance(pin, str):
            pins[param.name] = _whole(param, Device.parse(pin))
        elif pin is not None:
            pins[param.name] = layout_of(pin)
            _check_splittable(param, layout_of(pin), mesh, key)
    if spread:
        dealt = blocks.deal(plan, params, spread, workers.server_devices, _taken(params, pins))
        pins |= {name: Served(held, "ps") for name, held in dealt.items()}

    edges = _match_activations(plan, modules)
    activations = {edge: layout_of(tuple(plan.place[key])) for edge, key in edges.items()}
    in_order = {param.name: pins[param.name] for param in params if param.name in pins}
    recompute = _match_recompute(plan, modules, run)
    cast = frozenset(param.name for param in params if param.computed(plan) is not param)
    cuts = _match_stages(plan, modules, run, recompute)
    staged = [p for p in params if p.kind == "dense" and not isinstance(pins.get(p.name), Served)]
    stage_of = _guess_stages(cuts, modules, staged) if cuts else {}
    return Resolved(
        plan, mesh, in_order, activations, run, keys | edges, recompute, cast, cuts, stage_of
    )


def mesh_of(plan: Plan, trainers: int) -> Mesh:
    """The plan's mesh over that many trainers."""
    mesh = Mesh(tuple((plan.mesh or {"dp": trainers}).items()), plan.data_axes, bool(plan.stages))
    if mesh.size != trainers:
        shape = " × ".join(f"{axis}={size}" for axis, size in mesh.axes)
        raise PlanError(
            f"The mesh {shape} needs {_count(mesh.size, 'trainer')}, but the cluster has "
            f"{trainers}. Make its sizes multiply to {trainers}.",
            "mesh",
        )
    return mesh


def _match_recompute(plan: Plan, modules: Sequence[str], run: dict[str, Device]) -> tuple[str, ...]:
    """The outermost modules that ``plan.recompute`` matches, in the model's order."""
    names = dict.fromkeys(name for name in modules if name) if plan.recompute else {}
    matched: set[str] = set()
    for key in plan.recompute:
        if not (found := matching(key, names)):
            raise PlanError(_unknown(key, names, "submodule"), "recompute", key)
        matched.update(found)
        inside = (_enclosing(name, run) for name in found if run)
        around = (name for name in run if name in found or _enclosing(name, found))
        if (
            remote := next((one for one in chain(around, inside) if one is not None), None)
        ) is not None:
            raise PlanError(
                f"{brief(key)} would recompute {remote or 'the model'}, which runs on "
                f"{run[remote]} and keeps its activations there. Name only modules that run on "
                "the trainers.",
                "recompute",
                key,
            )
    return tuple(name for name in names if name in matched and _enclosing(name, matched) is None)


def _match_stages(
    plan: Plan, modules: Sequence[str], run: dict[str, Device], recompute: Sequence[str]
) -> tuple[str, ...]:
    """The module at which each stage but the first begins."""
    names = dict.fromkeys(name for name in modules if name) if plan.stages else {}
    cuts: list[str] = []
    for key in plan.stages:
        with blame("stages", key):
            if not (found := matching(key, names)):
                raise PlanError(_unknown(key, names, "submodule"))
            if len(found) > 1:
                raise PlanError(f"A stage begins at one module, but this matches {listing(found)}.")
            if found[0] in cuts:
                raise PlanError(f"{found[0]} begins two stages. Give each stage its own module.")
            if (outer := _enclosing(found[0], run)) is not None:
                raise PlanError(
                    f"This is inside {outer or 'the model'}, which runs whole on {run[outer]}. "
                    "Begin the stage at a module that runs on the trainers."
                )
            if (outer := _enclosing(found[0], recompute)) is not None:
                raise PlanError(
                    f"This is inside {outer}, which backward recomputes in one piece. Begin the "
                    f"stage at {outer}, or recompute the modules inside that."
                )
        cuts.append(found[0])
    return tuple(cuts)


def _guess_stages(
    cuts: Sequence[str], modules: Sequence[str], params: Sequence[ParamInfo]
) -> dict[str, tuple[int, ...]]:
    of_module = stages_by_order(cuts, modules)
    owners = {p.name: (alias.rpartition(".")[0] for alias in (p.name, *p.aliases)) for p in params}
    return {
        name: tuple(sorted({of_module.get(owner, 0) for owner in own}))
        for name, own in owners.items()
    }


def layout_of(spec: Spec) -> Layout:
    """The layout that a spec such as ``("tp", None)`` writes."""
    return Layout(tuple(Split(dim_axes(entry)) for entry in spec))


def matching(pattern: str, names: Collection[str]) -> list[str]:
    """The names that an entry stands for. A name that looks like a glob still means itself.

    A plan's entries lose the spaces around them, so they also stand for names that have some.
    """
    if pattern in names or (pattern := plain_name(pattern)) in names:
        return [pattern]
    if spaced := [name for name in names if name.strip() == pattern]:
        return spaced
    match = re.compile(translate(pattern)).match if _is_glob(pattern) else lambda name: None
    return [name for name in names if match(name) or match(name.strip())]


def plain_name(name: str) -> str:
    """A name without the part that `torch.compile`'s wrapper adds. Jobs leave that out."""
    return name.replace("_orig_mod.", "").removesuffix("._orig_mod")


def _is_glob(pattern: str) -> bool:
    return any(mark in pattern for mark in "*?[")


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _unknown(pattern: str, names: Collection[str], noun: str) -> str:
    fault = f"matches no {noun}" if _is_glob(pattern) else f"is not a {noun} of the model"
    return f"{brief(pattern)} {fault}. {suggest(pattern, names, f'{noun}s')}"


def _enclosing(name: str, modules: Collection[str]) -> str | None:
    """The outermost of ``modules`` that ``name`` lies inside."""
    if name and "" in modules:
        return ""
    return next((name[:i] for i, c in enumerate(name) if c == "." and name[:i] in modules), None)


def _match_run(plan: Plan, modules: Sequence[str], workers: Workers) -> dict[str, Device]:
    names = dict.fromkeys(name for name in modules if name)
    run: dict[str, Device] = {}
    for key, text in plan.run.items():
        with blame("run", key):
            device = workers.find(text)
        if not (matched := matching(key, names) if key else [""]):
            raise PlanError(_unknown(key, names, "submodule"), "run", key)
        run |= dict.fromkeys(matched, device)
    for name, device in run.items():
        if (outer := _enclosing(name, run)) is not None and run[outer] != device:
            raise PlanError(
                f"{name} cannot run on {device}: it is part of {outer or 'the model'}, which "
                f"runs on {run[outer]}. Name only one of them in run.",
                "run",
                name,
            )
    return {name: device for name, device in run.items() if _enclosing(name, run) is None}


def _hosts(params: Sequence[ParamInfo], run: dict[str, Device]) -> dict[str, str]:
    """For each parameter of a module that runs elsewhere, that module."""
    hosts = {}
    for param in params if run else ():
        around = (_enclosing(alias, run) for alias in (param.name, *param.aliases))
        if not (inside := [module for module in around if module is not None]):
            continue
        module = inside[0]
        if param.kind == "table":
            raise PlanError(
                f"{module} cannot run on {run[module]}: it holds a dynamic table "
                f"({param.name}). Put the table in place=, and run the modules beside it.",
                "run",
                module,
            )
        if apart := [other for other in inside if run[other] != run[module]]:
            raise PlanError(
                f"{module} cannot run on {run[module]}: it shares a tied parameter with "
                f"{apart[0]}, which runs on {run[apart[0]]}. Run both on one device.",
                "run",
                module,
            )
        hosts[param.name] = module
    return hosts


def by_name(params: Sequence[ParamInfo]) -> dict[str, ParamInfo]:
    """Every name that each parameter answers to. A table also answers to its module's."""
    names = {alias: param for param in params for alias in (param.name, *param.aliases)}
    for alias, param in list(names.items()):
        if param.kind == "table" and "." in alias:
            names.setdefault(alias.rpartition(".")[0], param)
    return names


def _match_params(
    plan: Plan,
    params: Sequence[ParamInfo],
    modules: Sequence[str],
    run: dict[str, Device],
    workers: Workers,
) -> dict[str, str]:
    """For each pinned parameter, the entry of ``plan.place`` that wins."""
    names, hosts = by_name(params), _hosts(params, run)
    keys: dict[str, str] = {}
    exact: dict[str, str] = {}
    for key, pin in plan.place.items():
        if split_edge(key)[1]:
            continue
        found = matching(key, names)
        matched = {names[name].name: names[name] for name in found}
        if not matched:
            if key and key in modules:
                message = f'{key} is a module. Write "{key}.*" to place all its parameters.'
                raise PlanError(message, "place", key)
            raise PlanError(_unknown(key, names, "parameter"), "place", key)
        with blame("place", key):
            _check_workers(pin, workers)
        faults = {name: misfit(param, pin, hosts.get(name)) for name, param in matched.items()}
        if found[0].strip() == key:
            name = names[found[0]].name
            there = (
                name in hosts and Device.matches(pin) and Device.parse(str(pin)) == run[hosts[name]]
            )
            if (fault := faults[name]) and not there:
                raise PlanError(f"{key} {fault}", "place", key)
            _check_tie(plan, exact.setdefault(name, key), key)
        elif all(faults.values()) and not faults.keys() & hosts.keys():
            name, fault = next(iter(faults.items()))
            message = f"{brief(key)} fits none of the parameters that it matches: {name} {fault}"
            raise PlanError(message, "place", key)
        keys |= {name: key for name, fault in faults.items() if not fault}
    return keys


def _check_workers(pin: Pin, workers: Workers) -> None:
    if pin == "ps" and not workers.servers:
        raise PlanError('"ps" needs a server, and there is none. Start one: %dist_init --ps 1.')
    for text in pin if names_devices(pin) else [pin] if Device.matches(pin) else []:
        workers.find(str(text))


def misfit(param: ParamInfo, pin: Pin, host: str | None = None) -> str | None:
    """Why ``pin`` cannot apply to ``param``, as the end of a sentence that its name begins."""
    if host is not None:
        return f"lives with {literal(host)}, which is in run. Remove this pin or that entry."
    if param.kind == "table":
        if pin == "ps" or Device.matches(pin) or names_devices(pin):
            return None
        return 'is a dynamic table, which is split by key. Write "ps", a device or a list of them.'
    if names_devices(pin):
        return 'is not a dynamic table, so it takes one device, or "ps" for blocks on all servers.'
    if isinstance(pin, str) or len(pin) == len(param.shape):
        return None
    ndim = len(param.shape)
    first = next(filter(None, pin), None)
    remedy = (
        f"Write {literal((first,) + (None,) * (ndim - 1))} to split its rows."
        if first and ndim
        else 'Write "replicate" to keep it whole.'
    )
    return f"has {_count(ndim, 'dim')}, but {literal(pin)} names {len(pin)}. {remedy}"


def _check_tie(plan: Plan, first: str, second: str) -> None:
    def meaning(pin: Pin) -> object:
        if isinstance(pin, str):
            return Device.parse(pin) if Device.matches(pin) else pin
        return pin if any(pin) else "replicate"

    pins = plan.place[first], plan.place[second]
    if meaning(pins[0]) != meaning(pins[1]):
        raise PlanError(
            f"{first} and {second} are one tied parameter, but are pinned to "
            f"{listing(map(literal, pins))}. Keep one of the two pins.",
            "place",
            second,
        )


def _check_splittable(param: ParamInfo, layout: Layout, mesh: Mesh, key: str | None) -> None:
    if not param.splittable and mesh.count(layout.axes) > 1:
        raise PlanError(
            f"{param.name} cannot be split as {literal(layout.spec)}: its optimizer is not "
            "element-wise, so it needs the whole tensor. Replicate it, or put it on a server.",
            "place",
            key,
        )


def _match_activations(plan: Plan, modules: Sequence[str]) -> dict[str, str]:
    """For each pinned activation, the entry of ``plan.place`` that wins."""
    names = dict.fromkeys(name for name in modules if name)
    keys: dict[str, str] = {}
    for key in plan.place:
        pattern, edge = split_edge(key)
        if edge:
            matched = matching(pattern, names) if pattern else [""]
            if not matched:
                raise PlanError(_unknown(pattern, names, "submodule"), "place", key)
            keys |= {f"{module}:{edge}": key for module in matched}
    return keys


def _whole(param: ParamInfo, device: Device, module: str | None = None) -> Served:
    return Served((Block(device, 0, param.rows),), str(device), module)


def _table(pin: Pin | None, workers: Workers) -> Served:
    if pin is None or pin == "ps":
        devices = workers.server_devices or workers.trainer_devices
    else:
        devices = tuple(
            Device.parse(str(text)) for text in ([pin] if isinstance(pin, str) else pin)
        )
    names = tuple(map(str, devices))
    over_servers = pin in (None, "ps") and workers.servers
    written = "ps" if over_servers else names[0] if len(names) == 1 else names
    return Served(tuple(Block(device, 0, 0) for device in devices), written)


def _taken(params: Sequence[ParamInfo], pins: dict[str, Placement]) -> Counter[str]:
    taken: Counter[str] = Counter()
    for param in params:
        if isinstance(placement := pins.get(param.name), Served):
            for block in placement.blocks:
                taken[block.device.worker] += param.block_bytes(block)
    return taken
