"""A step of transformers' Trainer under the replicated plan, beside its own DDP, on two trainers.

The model is SmolLM2-135M in float32, tuned whole and with LoRA. DDP does not search for unused
parameters, which is its fastest setting. A turn is one ``train()``, whose first step is untimed.
"""

import gc
import os
import statistics
import tempfile
import time
from typing import Any

import peft
import torch
import torch.distributed as dist
import transformers

import nbdist
from benchmarks import racing
from benchmarks.report import Row, show

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS, ROUNDS, STEPS = 64, 6, 2


class Clock(transformers.TrainerCallback):
    """Of this process's Trainer."""

    trainer: Any = None

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        if racing.GPUS:
            torch.cuda.synchronize()
        self.ends.append(time.perf_counter())


def _begin(name: str, lora: bool, ours: bool, folder: str) -> None:
    Clock.trainer = None
    nbdist.job.close_all()
    gc.collect()
    rank = str(dist.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokens = torch.randint(model.config.vocab_size, (2 * (STEPS + 1), TOKENS))
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    args = transformers.TrainingArguments(
        folder, num_train_epochs=1, per_device_train_batch_size=1, use_cpu=not racing.GPUS,
        ddp_find_unused_parameters=False, save_strategy="no", disable_tqdm=True, report_to=[],
    )  # fmt: skip
    rows = [{"input_ids": row, "labels": row} for row in tokens]
    Clock.trainer = trainer = transformers.Trainer(model, args, train_dataset=rows)
    trainer.remove_callback(transformers.PrinterCallback)
    if ours:
        nbdist.distribute_trainer(trainer)


def _turn() -> tuple[float, float]:
    """The mean milliseconds of a step, and the mean loss."""
    Clock.trainer.add_callback(clock := Clock())
    loss = Clock.trainer.train().training_loss
    Clock.trainer.remove_callback(clock)
    return (clock.ends[-1] - clock.ends[0]) * 1e3 / STEPS, loss


def _race(sides: list[racing.Call]) -> list[float]:
    """Each side's median over the rounds after the first, of its slower trainer's time."""
    times: list[list[float]] = [[], []]
    for number in range(ROUNDS + 1):
        losses = []
        for side in (number % 2, 1 - number % 2):
            walls, own = zip(*sides[side](_turn), strict=True)
            times[side].append(max(walls))
            losses.append(statistics.mean(own))
        if abs(losses[0] / losses[1] - 1) > 1e-3:
            raise RuntimeError(f"The sides must do the same work, but their losses are {losses}.")
    return [statistics.median(own[1:]) for own in times]


def measure(name: str = MODEL) -> list[Row]:
    rows = []
    for backend in racing.BACKENDS:
        with (
            tempfile.TemporaryDirectory() as folder,
            racing.trainers(backend) as ours,
            racing.plain_processes() as theirs,
        ):
            for lora in (True, False):
                for side in (ours, theirs):
                    side(_begin, name, lora, side is ours, folder)
                work = f"Trainer step, {'LoRA' if lora else 'all weights'}, {backend}"
                rows.append(Row(work, *_race([ours, theirs]), "ms", "Trainer's DDP", "<= 1.03"))
    return rows


if __name__ == "__main__":
    from benchmarks import trainer  # by its name, so that all calls in a worker share one `Clock`

    show(trainer.measure())
