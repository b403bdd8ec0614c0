"""Accelerate prepares a distributed model as it would any other, but for the DDP wrapper."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from nbdist import comm
from nbdist._torch import comm as private
from nbdist.integrations.jobs import job_of, override
from nbdist.job import Job

_PREPARED = "_is_accelerate_prepared"


def patch(module: ModuleType) -> list[private.Undo]:
    cls = module.Accelerator
    return [
        private.patch(cls, "prepare", _prepare),
        private.patch(cls, "prepare_optimizer", _prepare_optimizer),
        override(cls, "prepare_model", _prepare_model, _model_argument),
        override(cls, "no_sync", _no_sync, _model_argument),
    ]


def check(accelerator: Any) -> None:
    """Raise unless Accelerate deals out batches among these trainers, and leaves the rest alone."""
    world, kind = comm.world(), accelerator.distributed_type.value
    parallelism = getattr(accelerator, "parallelism_config", None)
    if kind in ("DEEPSPEED", "FSDP", "MEGATRON_LM") or parallelism is not None:
        raise ValueError(
            "A plan takes the place of DeepSpeed, FSDP, Megatron and parallelism_config. Leave "
            "those out of the arguments."
        )
    on_cpu = "Pass use_cpu=True to TrainingArguments, or cpu=True to Accelerator."
    if accelerator.num_processes != len(world.trainers):
        raise ValueError(
            f"Accelerate sees {accelerator.num_processes} of the {len(world.trainers)} trainers, "
            f"so all would train on the same batches. {on_cpu}"
        )
    device = accelerator.device
    if (device.type, device.index or 0) != (world.device.type, world.device.index or 0):
        remedy = "Leave out use_cpu=True and cpu=True, and give each trainer a GPU of its own."
        raise ValueError(
            f"Accelerate puts the batches of {world.name} on {device}, but its device is "
            f"{world.device}. {on_cpu if world.device.type == 'cpu' else remedy}"
        )


def _model_argument(accelerator: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    return model


def _prepare(original: Any, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    prepared = original(accelerator, *args, **kwargs)
    for model in filter(job_of, args):
        vars(model).pop(_PREPARED, None)
    return prepared


def _prepare_model(
    job: Job,
    stock: Callable[..., Any],
    accelerator: Any,
    model: Any,
    device_placement: bool | None = None,
    evaluation_mode: bool = False,
) -> Any:
    """Evaluation mode is autocast and compilation without DDP.

    Accelerate's mark is taken off again. A copy of the model would inherit it, and would then train
    without DDP, as would the model itself after `Job.close`.
    """
    check(accelerator)
    vars(model).pop(_PREPARED, None)
    accelerator._models[:] = [other for other in accelerator._models if job_of(other) is not job]
    if "_original_forward" in vars(job.model):  # an earlier autocast, maybe of another dtype
        accelerator.unwrap_model(job.model, keep_fp32_wrapper=False)
    prepared = stock(model, device_placement=False, evaluation_mode=True)
    vars(model).pop(_PREPARED, None)
    return prepared


def _prepare_optimizer(
    original: Any, accelerator: Any, optimizer: Any, device_placement: bool | None = None
) -> Any:
    """Placing an optimizer passes its state through ``state_dict()``, which would gather it."""
    managed = getattr(optimizer, "_nbdist_managed", False)
    return original(accelerator, optimizer, False if managed else device_placement)


def _no_sync(job: Job, stock: Callable[..., Any], accelerator: Any, model: Any) -> Any:
    return job.no_sync()
