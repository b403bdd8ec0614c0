"""transformers' Trainer on a job.

The patches are on the class, and take effect while a Trainer's model is distributed. So subclasses
work, and so does a model that went through `nbdist.distribute` before its Trainer was made.
"""

from collections.abc import Callable
from numbers import Real
from types import ModuleType
from typing import Any

from nbdist import comm
from nbdist._torch import comm as private
from nbdist.integrations import accelerator, trainer_checkpoints
from nbdist.integrations.jobs import job_of, override
from nbdist.job import Job, distribute, materialise
from nbdist.plan import Plan
from nbdist.sharding import coordinator

Stock = Callable[..., Any]

# Trainer logs these too, but they make no curve worth a panel.
_BOOKKEEPING = (
    "epoch", "runtime", "_per_second", "_preparation_time", "total_flos", "train_loss",
    "num_tokens", "tokens_seen",
)  # fmt: skip


def distribute_trainer(
    trainer: Any,
    plan: Plan | None = None,
    *,
    name: str = "model",
    example: Any = None,
    weights: Any = None,
) -> Job:
    """Distribute the model and the optimizer of a ``transformers.Trainer``, in place of its DDP.

    Call it on every trainer, and then ``trainer.train()``. The optimizer is made now if the Trainer
    has none yet. The other arguments are those of `distribute`. A second call applies its plan.
    """
    if not all(hasattr(trainer, part) for part in ("accelerator", "create_optimizer", "model")):
        raise TypeError(
            f"trainer must be a transformers.Trainer, not a {type(trainer).__name__}. For "
            "Lightning, pass strategy=nbdist.LightningStrategy(plan) to its Trainer."
        )
    if trainer.model_init is not None:
        raise ValueError(
            "With model_init, Trainer builds a new model at each train(), which would not be "
            "distributed. Pass model= instead."
        )
    accelerator.check(trainer.accelerator)
    model, job = trainer.model, job_of(trainer.model)
    if job is None and not materialise.is_meta(model):
        model.to(comm.world().device)
    trainer.create_optimizer()
    trainer.model_wrapped, trainer.optimizer = model, _unwrapped(trainer.optimizer)
    if job and weights is None and job.name == name and job.optimizer is trainer.optimizer:
        job.apply(plan)
        return job
    return distribute(model, trainer.optimizer, plan, name, example, weights=weights)


def patch(module: ModuleType) -> list[private.Undo]:
    cls = module.Trainer
    methods = {"train": _train, "log": _log, **trainer_checkpoints.METHODS}
    return [
        private.patch(cls, "_move_model_to_device", _move),
        *(override(cls, name, method, _model) for name, method in methods.items()),
    ]


def patch_seq2seq(module: ModuleType) -> list[private.Undo]:
    return [override(module.Seq2SeqTrainer, "prediction_step", _generate, _model)]


def _model(trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    return trainer.model


def _unwrapped(optimizer: Any) -> Any:
    from accelerate.optimizer import AcceleratedOptimizer

    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer


def _move(original: Stock, trainer: Any, model: Any, device: Any) -> None:
    """A model on the meta device can't move. `distribute_trainer` gives it its place."""
    if job_of(model) is not None:
        accelerator.check(trainer.accelerator)
    elif not materialise.is_meta(model):
        original(trainer, model, device)


def _train(job: Job, stock: Stock, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    if job.optimizer is None or _unwrapped(trainer.optimizer) is not job.optimizer:
        raise ValueError(
            f"The model belongs to job {job.name!r}, but this Trainer would not step that job's "
            "optimizer. Call nbdist.distribute_trainer(trainer, plan) in place of "
            "nbdist.distribute(), or give both the same: Trainer(optimizers=(optimizer, None))."
        )
    trainer.model_wrapped = trainer.model  # it may be the DDP of an earlier train()
    return stock(*args, **kwargs)


def _log(
    job: Job, stock: Stock, trainer: Any, /, logs: dict[str, Any], *args: Any, **kwargs: Any
) -> None:
    numbers = {name: value for name, value in logs.items() if isinstance(value, Real)}
    job.log(**{name: value for name, value in numbers.items() if not name.endswith(_BOOKKEEPING)})
    stock(logs, *args, **kwargs)


def _generate(job: Job, stock: Stock, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Trainers whose sequences end early serve the others' gathers, before Trainer's own."""
    result = stock(*args, **kwargs)
    coordinator.together("the end of a batch of predictions")
    return result
