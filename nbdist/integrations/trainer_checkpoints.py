"""Trainer's saves and loads, which would read every parameter on trainer0 alone.

Weights are always in the files that ``from_pretrained`` opens. The optimizer's state is in
Trainer's own file where one trainer has it whole anyway, or where it is only an adapter's.
Otherwise it is in a checkpoint of the job, in a subfolder, which each process writes its part of.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from nbdist.job import Job
from nbdist.sharding import coordinator

Stock = Callable[..., Any]

_SHARDS = "nbdist"


def _save(
    job: Job, stock: Stock, trainer: Any, output_dir: str | None = None, state_dict: Any = None
) -> None:
    from transformers.trainer import TRAINING_ARGS_NAME

    if state_dict is not None or not job.state.intercepted:
        stock(output_dir, state_dict)
        return
    folder = Path(trainer.args.output_dir if output_dir is None else output_dir)
    job.save_pretrained(folder)
    if trainer.args.should_save:
        processor = trainer.processing_class
        if processor is None:
            processor = getattr(trainer.data_collator, "tokenizer", None)
        if processor is not None:
            processor.save_pretrained(folder)
        torch.save(trainer.args, folder / TRAINING_ARGS_NAME)
    _join_trainer0(job, "Trainer.save_model()")


def _save_checkpoint(job: Job, stock: Stock, trainer: Any, /, *args: Any, **kwargs: Any) -> None:
    stock(*args, **kwargs)
    _join_trainer0(job, "the end of Trainer's checkpoint")


def _join_trainer0(job: Job, what: str) -> None:
    """Serve its gathers while it writes. It then drops them, so that all need the same again."""
    coordinator.together(what)
    job.refresh()


def _save_optimizer_and_scheduler(job: Job, stock: Stock, trainer: Any, output_dir: str) -> None:
    from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

    if not job.state.intercepted or hasattr(job.model, "peft_config"):
        stock(output_dir)
        return
    folder = _of_trainer0(output_dir)
    job.save(folder / _SHARDS)
    if trainer.args.should_save:
        (folder / OPTIMIZER_NAME).unlink(missing_ok=True)  # an earlier run's
        torch.save(trainer.lr_scheduler.state_dict(), folder / SCHEDULER_NAME)


def _of_trainer0(folder: str) -> Path:
    """Under DDP only trainer0's folder counts, so the others' may have a name of their own."""
    return Path(coordinator.together("choosing Trainer's checkpoint", folder)[0])


def _shards(checkpoint: str | Path | None) -> Path | None:
    """Trainer's own file wins: a later run that wrote it has left the subfolder behind."""
    from transformers.trainer import OPTIMIZER_NAME

    if checkpoint is None or Path(checkpoint, OPTIMIZER_NAME).exists():
        return None
    return folder if (folder := Path(checkpoint, _SHARDS)).is_dir() else None


def _load_from_checkpoint(
    job: Job, stock: Stock, trainer: Any, resume_from_checkpoint: str, model: Any = None
) -> None:
    """Shards are loaded later, since making the scheduler would reset their learning rates."""
    if _shards(resume_from_checkpoint) is None:
        stock(resume_from_checkpoint, model)


def _load_optimizer_and_scheduler(
    job: Job, stock: Stock, trainer: Any, checkpoint: str | None
) -> None:
    from transformers.trainer import SCHEDULER_NAME

    if (shards := _shards(checkpoint)) is not None:
        job.load(shards)
        scheduler = torch.load(shards.parent / SCHEDULER_NAME, weights_only=True)
        trainer.lr_scheduler.load_state_dict(scheduler)
    else:
        stock(checkpoint)
    job.step = trainer.state.global_step


def _load_best_model(job: Job, stock: Stock, trainer: Any) -> None:
    trainer.state.best_model_checkpoint = str(_of_trainer0(trainer.state.best_model_checkpoint))
    if (shards := _shards(trainer.state.best_model_checkpoint)) is not None:
        job.load(shards, weights_only=True)
    else:
        stock()


METHODS: dict[str, Callable[..., Any]] = {
    "_save": _save,
    "_save_checkpoint": _save_checkpoint,
    "_save_optimizer_and_scheduler": _save_optimizer_and_scheduler,
    "_load_from_checkpoint": _load_from_checkpoint,
    "_load_optimizer_and_scheduler": _load_optimizer_and_scheduler,
    "_load_best_model": _load_best_model,
}
