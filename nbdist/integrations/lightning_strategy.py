"""A Lightning strategy that trains under a plan."""

import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any, Literal

from nbdist import comm
from nbdist.integrations import lightning_steps
from nbdist.integrations.jobs import job_of
from nbdist.job import Job, distribute, materialise
from nbdist.plan import Plan
from nbdist.sharding import coordinator

try:
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment
    from lightning.pytorch.strategies import DDPStrategy, Strategy
    from lightning.pytorch.trainer.states import TrainerFn
    from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
except ModuleNotFoundError as error:
    error.add_note('LightningStrategy needs Lightning: pip install "nbdist[lightning]".')
    raise

_REST = "lightning.ckpt"
"""In a sharded checkpoint's folder: all but the model's and the optimizers' state."""


class LightningStrategy(DDPStrategy):
    """``L.Trainer(strategy=LightningStrategy(plan))`` trains on all trainers, under ``plan``.

    The module stays distributed after ``fit``, and ``strategy.job`` is its job.

    Args:
        plan: A plan, or a function that makes one from the module, such as ``presets.zero3``.
            None keeps the plan of a module that is distributed, and otherwise replicates.
        name: The job's name.
        example: One trainer's training batch, to complete a plan with model axes from.
        weights: Pretrained weights, as for `distribute`.
        state_dict_type: "full" saves Lightning's usual file, which trainer0 gathers. "sharded"
            saves a folder, which each process writes its part of. Either loads under any plan.
    """

    strategy_name = "nbdist"

    def __init__(
        self,
        plan: Plan | Callable[[Any], Plan] | None = None,
        *,
        name: str = "model",
        example: Any = None,
        weights: Any = None,
        state_dict_type: Literal["full", "sharded"] = "full",
    ) -> None:
        if state_dict_type not in ("full", "sharded"):
            raise ValueError(f'state_dict_type is "full" or "sharded", not {state_dict_type!r}.')
        world = comm.world()
        super().__init__(
            parallel_devices=[world.device] * len(world.trainers),
            cluster_environment=TorchElasticEnvironment(),
        )
        self._plan, self._name, self._example, self._weights = plan, name, example, weights
        self._sharded = state_dict_type == "sharded"
        self._job: Job | None = None
        self._after_setup: list[Callable[[], object]] | None = None
        """Lightning loads a checkpoint before `setup`, when its tensors have no place yet."""
        self._shards: Path | None = None
        self._logged: dict[str, Any] = {}

    @property
    def job(self) -> Job:
        if self._job is None:
            raise RuntimeError("There is no job before Trainer's fit, validate, test or predict.")
        return self._job

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    def _configure_launcher(self) -> None:
        """The trainers are running."""

    def connect(self, model: Any) -> None:
        super().connect(model)
        self._after_setup = []

    def setup(self, trainer: Any) -> None:
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        module, fitting = self._module, trainer.state.fn == TrainerFn.FITTING
        if job_of(module) is None:
            if self._layer_sync:
                self._layer_sync.apply(module)
            self.precision_plugin.convert_module(module)
            if not materialise.is_meta(module):
                self.model_to_device()
        if fitting:
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()
        job = self._distribute(self.optimizers if fitting else None)
        if job is not self._job:
            job.on_detach.append(partial(lightning_steps.remove, module))
        self._job = job
        lightning_steps.install(module)
        self.model_to_device()  # for its metrics, which Lightning moves to the CPU after each run
        waiting, self._after_setup = self._after_setup, None
        for restore in waiting or ():
            restore()

    def teardown(self) -> None:
        """DDP's would swap the module's synchronised batch norms back, under the job."""
        Strategy.teardown(self)

    @property
    def _module(self) -> Any:
        return self.lightning_module

    def _distribute(self, optimizers: list[Any] | None) -> Job:
        """The plan and the weights are for the first time. Later runs keep the edits since."""
        module, job = self._module, job_of(self._module)
        known = self._job is not None and self._job.model is module
        weights = None if known else self._weights
        plan: Plan | None
        if job is not None and (known or self._plan is None):
            plan = job.plan
        else:
            plan = self._plan(module) if callable(self._plan) else self._plan
        if job is not None and weights is None and optimizers in (None, list(job.optimizers)):
            if plan is not job.plan:
                job.apply(plan)
            return job
        example = job.forward.example if job is not None else None
        if self._example is not None:
            batch = self.batch_to_device(self._example)
            indexed = is_param_in_hook_signature(module.training_step, "batch_idx", min_args=2)
            example = lightning_steps.example(*([batch, 0] if indexed else [batch]))
        lightning_steps.install(module)  # for tracing the example
        return distribute(module, optimizers or None, plan, self._name, example, weights=weights)

    # Steps

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        with self.precision_plugin.train_step_context():
            if self._module.automatic_optimization:
                return lightning_steps.run(self._module, "training_step", *args, **kwargs)
            # This one runs backward and steps, which can't be part of a forward.
            self.job.buffers.apply()
            return self._module.training_step(*args, **kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        with self.precision_plugin.val_step_context():
            return lightning_steps.run(self._module, "validation_step", *args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        with self.precision_plugin.test_step_context():
            return lightning_steps.run(self._module, "test_step", *args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        with self.precision_plugin.predict_step_context():
            return lightning_steps.run(self._module, "predict_step", *args, **kwargs)

    def block_backward_sync(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return self.job.no_sync()

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        """It serves the gathers of any trainer that still reads the model."""
        coordinator.together("Lightning's barrier")

    # Trainers may have different numbers of batches in these loops.
    on_validation_end = on_test_end = on_predict_end = barrier

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self._log_new_metrics()

    def on_train_end(self) -> None:
        self._log_new_metrics()

    def _log_new_metrics(self) -> None:
        """An epoch's metric stays the same tensor until the next epoch."""
        metrics = dict(self._module.trainer.callback_metrics)
        self.job.log(**{k: v for k, v in metrics.items() if self._logged.get(k) is not v})
        self._logged = metrics

    # Checkpoints

    def lightning_module_state_dict(self) -> dict[str, Any]:
        if self._sharded:
            return {}
        # Only trainer0 writes. The others' hooks still see every key, and gather what they read.
        writes = self.is_global_zero
        state = self.job.state_dict() if writes else self._module.state_dict(keep_vars=True)
        self.barrier()
        self.job.refresh()  # drops what trainer0 has gathered, so that all need the same again
        return state

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        state = {} if self._sharded or not self.is_global_zero else optimizer.state_dict()
        self.barrier()
        return state

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        if self._sharded:
            self.job.save(filepath)
            filepath = Path(filepath, _REST)
        super().save_checkpoint(checkpoint, filepath, storage_options)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> Any:
        self._shards = Path(checkpoint_path) if os.path.isdir(checkpoint_path) else None
        if self._shards is not None:
            checkpoint_path = self._shards / _REST
        return super().load_checkpoint(checkpoint_path, weights_only)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        module, shards = self._module, self._shards

        def restore() -> None:
            if shards is None:
                module.load_state_dict(checkpoint["state_dict"], strict=strict)
            else:
                self.job.load(shards, weights_only=module.trainer.state.fn != TrainerFn.FITTING)

        if self._after_setup is None:
            restore()
        else:
            self._after_setup.append(restore)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        if self._shards is None:
            states = checkpoint["optimizer_states"]
            for optimizer, state in zip(self.optimizers, states, strict=False):
                optimizer.load_state_dict(state)
            self.job.step = checkpoint["global_step"] // max(1, len(self.optimizers))
