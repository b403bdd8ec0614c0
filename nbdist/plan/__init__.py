"""Devices, meshes and plans: plain data and its validation. Nothing here imports torch."""

from nbdist.plan.devices import Device, Workers
from nbdist.plan.errors import PlanError
from nbdist.plan.layout import Layout, Split, chunk
from nbdist.plan.mesh import PP, Mesh
from nbdist.plan.placement import (
    Block,
    ForwardPolicy,
    JobInfo,
    ParamInfo,
    Placement,
    Resolved,
    Served,
)
from nbdist.plan.plan import Plan
from nbdist.plan.resolution import layout_of, mesh_of, resolve

__all__ = [
    "PP",
    "Block",
    "Device",
    "ForwardPolicy",
    "JobInfo",
    "Layout",
    "Mesh",
    "ParamInfo",
    "Placement",
    "Plan",
    "PlanError",
    "Resolved",
    "Served",
    "Split",
    "Workers",
    "chunk",
    "layout_of",
    "mesh_of",
    "resolve",
]
