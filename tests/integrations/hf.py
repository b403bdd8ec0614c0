"""Runs on the trainers: Trainer and Accelerate under a plan, beside their own DDP."""

import copy
import time
from functools import cache
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.nn.parallel import DistributedDataParallel

import nbdist

DEVICE = nbdist.comm.world().device
PLANS = {
    "replicated": lambda model: nbdist.Plan(),
    "zero3": nbdist.presets.zero3,
    "tensor parallel": lambda model: nbdist.Plan(
        mesh={"tp": 2},
        place={"*.q_proj*weight": ("tp", None), "*.up_proj*weight": ("tp", None)},
    ),
    "servers": lambda model: nbdist.Plan(place={"*.mlp.*": "ps0", "*embed_tokens*": "ps0"}),
}
NEXT = dict(zip(PLANS, [*list(PLANS)[1:], "replicated"], strict=True))
transformers.logging.disable_progress_bar()


def llama(dtype=torch.float64, seed=0):
    config = transformers.LlamaConfig(
        vocab_size=32, hidden_size=16, intermediate_size=24, num_hidden_layers=1,
        num_attention_heads=2, tie_word_embeddings=True, initializer_range=0.2,
    )  # fmt: skip
    torch.manual_seed(seed)
    return transformers.LlamaForCausalLM(config).to(dtype)


def lora(model):
    import peft

    config = peft.LoraConfig(r=2, target_modules=["v_proj", "down_proj"], task_type="CAUSAL_LM")
    return peft.get_peft_model(model, config)


def rows(count):
    generator = torch.Generator().manual_seed(count)
    lengths = torch.randint(4, 9, (count,), generator=generator).tolist()
    return [{"input_ids": torch.randint(3, 32, (n,), generator=generator)} for n in lengths]


def collate(batch):
    ids = torch.nn.utils.rnn.pad_sequence([row["input_ids"] for row in batch], batch_first=True)
    return {"input_ids": ids, "labels": ids.masked_fill(ids == 0, -100)}


def settings(folder, **changes):
    """A large epsilon keeps Adam from magnifying the rounding of the float32 loss."""
    return {
        "output_dir": str(folder), "use_cpu": DEVICE.type == "cpu", "report_to": [],
        "disable_tqdm": True, "max_steps": 4, "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2, "gradient_accumulation_steps": 2, "learning_rate": 0.02,
        "adam_epsilon": 1e-3, "weight_decay": 0.1, "max_grad_norm": 0.5, "logging_steps": 1,
        "save_strategy": "no", "dataloader_pin_memory": False, **changes,
    }  # fmt: skip


def trainer_of(model, folder, optimizer=None, **changes):
    trainer = transformers.Trainer(
        model,
        transformers.TrainingArguments(**settings(folder, **changes)),
        collate,
        train_dataset=rows(22),  # the epoch ends in the middle of a step's batches
        eval_dataset=rows(7),
        optimizers=(optimizer, None),
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def with_ddp(trainer, **arguments):
    trainer.train(**arguments)
    assert isinstance(trainer.model_wrapped, DistributedDataParallel)
    return trainer


def curve(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


def weights(model):
    return {name: param.detach().cpu().clone() for name, param in model.named_parameters()}


def assert_same(ours, theirs, atol=2e-6, curves=("loss", "grad_norm", "eval_loss")):
    torch.testing.assert_close(weights(ours.model), weights(theirs.model), atol=atol, rtol=0)
    for name in curves:
        assert curve(ours, name) == pytest.approx(curve(theirs, name), abs=10 * atol), name
    assert curve(ours, "loss")


class Edit(transformers.TrainerCallback):
    def __init__(self, job, plan):
        self.job, self.plan = job, plan

    def on_step_end(self, args, state, control, **_):
        if state.global_step == 1:
            self.job.apply(self.plan)


EVALUATING = {"eval_strategy": "steps", "eval_steps": 2}
SAVING = {"save_strategy": "steps", "save_steps": 2}


@cache
def reference(adapted):
    model = lora(llama()) if adapted else llama()
    return with_ddp(trainer_of(model, nbdist.comm.world().private_dir, **EVALUATING))


def edits_and_resumes(folder, kind, adapted):
    """It starts and resumes under this kind of plan, and saves under the next."""
    build = (lambda: lora(llama())) if adapted else llama
    theirs = reference(adapted)
    ours = trainer_of(build(), folder, **EVALUATING, **SAVING)
    job = nbdist.distribute_trainer(ours, PLANS[kind](ours.model))
    ours.add_callback(Edit(job, later := PLANS[NEXT[kind]](ours.model)))
    ours.train()
    assert (job.step, job.plan, ours.model_wrapped) == (4, later, ours.model)
    assert_same(ours, theirs)
    logs = nbdist.job.logs("model")
    assert set(logs) == {"loss", "grad_norm", "learning_rate", "eval_loss"}
    assert logs["loss"] == ([1, 2, 3, 4], curve(ours, "loss"))

    last = Path(folder, "checkpoint-4")
    if adapted:
        import peft

        opened = peft.PeftModel.from_pretrained(llama(), last, torch_device="cpu")
        assert not [*last.glob("model*"), *last.glob("nbdist")]
    else:
        opened = transformers.AutoModelForCausalLM.from_pretrained(last, dtype=torch.float64)
    torch.testing.assert_close(weights(opened), weights(theirs.model), atol=2e-6, rtol=0)

    resumed = trainer_of(build(), folder, **EVALUATING)
    job = nbdist.distribute_trainer(resumed, PLANS[kind](resumed.model))
    resumed.train(resume_from_checkpoint=f"{folder}/checkpoint-2")
    assert nbdist.job.logs("model")["loss"][0] == [3, 4]
    assert_same(resumed, theirs)


def resumes_from_ddp(folder):
    theirs = with_ddp(trainer_of(llama(), folder, **SAVING))
    dist.barrier()
    ours = trainer_of(llama(seed=1), folder)
    nbdist.distribute_trainer(ours, PLANS["zero3"](ours.model))
    ours.train(resume_from_checkpoint=f"{folder}/checkpoint-2")
    assert_same(ours, theirs)


def loads_the_best_model(folder):
    best = {"load_best_model_at_end": True, "save_total_limit": 1}
    theirs = with_ddp(trainer_of(llama(), f"{folder}/ddp", **EVALUATING, **SAVING, **best))
    assert theirs.state.best_global_step == 2
    own = f"{folder}/{torch.distributed.get_rank()}"  # as a name with the time in it would be
    ours = trainer_of(llama(), own, **EVALUATING, **SAVING, **best)
    nbdist.distribute_trainer(ours, PLANS["zero3"](ours.model))
    ours.train()
    assert_same(ours, theirs)
    ours.save_model()
    folder = f"{folder}/0"
    opened = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64)
    torch.testing.assert_close(weights(opened), weights(theirs.model), atol=2e-6, rtol=0)
    assert Path(folder, "checkpoint-2").is_dir() and Path(folder, "training_args.bin").exists()


def mixed_precision(folder, kind, precision):
    options = {precision: True, "activation_checkpointing": True, "optim": "sgd", "max_steps": 3}
    theirs = with_ddp(trainer_of(llama(torch.float32), folder, **options))
    ours, seen = trainer_of(llama(torch.float32), folder, **options), []
    mlp = ours.model.model.layers[0].mlp
    mlp.up_proj.register_forward_hook(lambda module, args, output: seen.append(output.dtype))
    nbdist.distribute_trainer(ours, PLANS[kind](ours.model))
    ours.train()
    assert set(seen) == {torch.bfloat16 if precision == "bf16" else torch.float16}
    assert len(seen) == 3 * 2 * 2  # each batch's forward is run again in backward
    # A model axis adds up its partial products in another order.
    assert_same(ours, theirs, 2e-3 if kind == "tensor parallel" else 1e-5)


def compiles(folder):
    ours = trainer_of(llama(), folder, **EVALUATING, torch_compile_backend="eager")
    nbdist.distribute_trainer(ours, PLANS["zero3"](ours.model))
    ours.train()
    assert ours.model_wrapped._orig_mod is ours.model
    assert_same(ours, reference(False))


class StopsAfterAnEdit(transformers.TrainerCallback):
    def __init__(self, job):
        self.job, self.first, self.left = job, job.version, 2

    def on_step_end(self, args, state, control, **_):
        time.sleep(0.05)  # DDP has to take as many steps afterwards
        self.left -= self.job.version != self.first
        control.should_training_stop = not self.left


def trains_until_edited(folder):
    steady = {"lr_scheduler_type": "constant", "learning_rate": 1e-3, "optim": "sgd"}
    ours = trainer_of(llama(), folder, max_steps=100_000, **steady)
    job = nbdist.distribute_trainer(ours)
    ours.add_callback(StopsAfterAnEdit(job))
    ours.train()
    assert job.placements["model.norm.weight"].startswith("ps0")
    assert_same(ours, with_ddp(trainer_of(llama(), folder, max_steps=job.step, **steady)))


def trains_for_ever(folder):
    global running
    running = trainer_of(llama(), folder, max_steps=100_000)
    nbdist.distribute_trainer(running, PLANS["zero3"](running.model))
    running.train()


def goes_on(folder):
    job = nbdist.job.find("model")
    running.args.max_steps, before = 2, job.step
    running.train()
    assert job.step == before + 2


def generates(folder, kind):
    """Trainers stop generating at different lengths, and the last batch is ragged."""

    def predictions(distributed):
        model = llama()
        model.config.pad_token_id = 0
        model.generation_config.update(eos_token_id=[*range(3, 16)], pad_token_id=0, max_length=16)
        args = transformers.Seq2SeqTrainingArguments(
            **settings(folder, predict_with_generate=True, per_device_eval_batch_size=1)
        )
        trainer = transformers.Seq2SeqTrainer(model, args)
        if distributed:
            nbdist.distribute_trainer(trainer, PLANS[kind](model))
        prompts = [{"input_ids": row["input_ids"][:4]} for row in rows(5)]
        return trainer.predict(prompts).predictions.tolist()

    theirs = predictions(False)
    assert any(theirs[i].count(0) != theirs[i + 1].count(0) for i in (0, 2))
    assert predictions(True) == theirs


def supervised_fine_tuning(folder, kind):
    import datasets
    import peft
    import tokenizers
    import trl

    datasets.disable_progress_bars()
    words = tokenizers.models.WordLevel({str(i): i for i in range(32)}, "1")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="0", eos_token="2"
    )
    data = datasets.Dataset.from_list([{"input_ids": r["input_ids"].tolist()} for r in rows(22)])

    def build(**changes):
        trainer = trl.SFTTrainer(
            llama(torch.float32),
            trl.SFTConfig(**settings(folder, bf16=False, **EVALUATING, **changes)),
            train_dataset=data,
            eval_dataset=data.select(range(7)),
            processing_class=tokenizer,
            peft_config=peft.LoraConfig(r=2, target_modules=["v_proj", "down_proj"]),
        )
        trainer.remove_callback(transformers.PrinterCallback)
        return trainer

    theirs, ours = with_ddp(build()), build(**SAVING)
    job = nbdist.distribute_trainer(ours, PLANS[kind](ours.model))
    ours.add_callback(Edit(job, PLANS[NEXT[kind]](ours.model)))
    ours.train()
    assert_same(ours, theirs, 2e-5, ("loss", "entropy", "eval_loss"))
    assert "mean_token_accuracy" in nbdist.job.logs("model")
    assert Path(folder, "checkpoint-2/tokenizer.json").exists()
    resumed = build()
    nbdist.distribute_trainer(resumed, PLANS[kind](resumed.model))
    resumed.train(resume_from_checkpoint=f"{folder}/checkpoint-2")
    assert_same(resumed, theirs, 2e-5, ("loss",))


def starts_from_pretrained_weights(folder):
    if dist.get_rank() == 0:
        llama().save_pretrained(folder)
    dist.barrier()
    with torch.device("meta"):
        model = llama(seed=1)
    ours = trainer_of(model, folder, **EVALUATING)
    nbdist.distribute_trainer(ours, PLANS["zero3"](model), weights=folder)
    ours.train()
    assert_same(ours, reference(False))


class Regressor(torch.nn.Module):
    """Not a PreTrainedModel."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = torch.nn.Embedding(32, 4, dtype=torch.float64)

    def forward(self, input_ids, labels):
        return {"loss": self.table(input_ids).square().mean()}


def saves_a_plain_module(folder):
    theirs = with_ddp(trainer_of(Regressor(), folder))
    ours = trainer_of(Regressor(), folder, save_only_model=True, **SAVING)
    nbdist.distribute_trainer(ours, PLANS["zero3"](ours.model))
    ours.train()
    opened = trainer_of(Regressor(), folder)
    opened._load_from_checkpoint(f"{folder}/checkpoint-4")
    torch.testing.assert_close(weights(opened.model), weights(theirs.model), atol=1e-7, rtol=0)


def distributed_first(folder, kind):
    models = [llama().to(DEVICE) for _ in range(2)]
    first, second = (torch.optim.AdamW(model.parameters(), 0.02, eps=1e-3) for model in models)
    theirs = with_ddp(trainer_of(models[0], folder, first))
    nbdist.distribute(models[1], second, PLANS[kind](models[1]))
    with pytest.raises(ValueError, match=r"optimizers=\(optimizer, None\)"):
        trainer_of(models[1], folder).train()
    ours = trainer_of(models[1], folder, second, **SAVING)
    ours.train()
    assert_same(ours, theirs)
    assert Path(folder, "checkpoint-4/trainer_state.json").exists()


def trains(folder):
    """Returns the bytes of all steps' gradients."""
    model = llama().to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters())
    nbdist.distribute(model, optimizer)
    trainer_of(model, folder, optimizer).train()
    return 4 * sum(param.nbytes for param in model.parameters())


def goes_between_ddp_and_a_job(folder):
    theirs, ours = (trainer_of(llama(), folder, max_steps=1) for _ in range(2))
    for _ in range(4):
        with_ddp(theirs)
    with_ddp(ours)
    job = nbdist.distribute_trainer(ours, PLANS["zero3"](ours.model))
    ours.train()
    assert nbdist.distribute_trainer(ours, PLANS["servers"](ours.model)) is job
    ours.train()
    with_ddp(trainer_of(copy.deepcopy(ours.model), folder, max_steps=1))
    job.close()
    with_ddp(ours)
    assert_same(ours, theirs)


def refuses(folder):
    with pytest.raises(TypeError, match=r"must be a transformers\.Trainer, not a Llama"):
        nbdist.distribute_trainer(llama())
    args = transformers.TrainingArguments(**settings(folder))
    with pytest.raises(ValueError, match="Pass model= instead"):
        nbdist.distribute_trainer(transformers.Trainer(args=args, model_init=lambda: llama()))
    with pytest.raises(ValueError, match="use_cpu=True"):
        nbdist.distribute_trainer(trainer_of(llama(), folder, use_cpu=DEVICE.type != "cpu"))


def accelerates(folder, kind):
    from accelerate import Accelerator
    from safetensors.torch import load_file

    def prepared(distributed, seed=0):
        accelerator = Accelerator(cpu=DEVICE.type == "cpu", gradient_accumulation_steps=2)
        model = llama(seed=seed).to(DEVICE)
        optimizer = torch.optim.AdamW(model.parameters(), 0.02, eps=1e-3)
        if distributed:
            nbdist.distribute(model, optimizer, PLANS[kind](model))
        loader = torch.utils.data.DataLoader(rows(16), 2, collate_fn=collate)
        wrapped, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        assert (wrapped is model) == distributed

        def epoch():
            for batch in loader:
                with accelerator.accumulate(wrapped):
                    accelerator.backward(wrapped(**batch, use_cache=False).loss)
                    if accelerator.sync_gradients:
                        accelerator.clip_grad_norm_(wrapped.parameters(), 0.5)
                    optimizer.step()
                    optimizer.zero_grad()
            return weights(model)

        return accelerator, model, epoch

    epoch = prepared(False)[2]
    first, second = epoch(), epoch()
    accelerator, model, epoch = prepared(True)
    torch.testing.assert_close(epoch(), first, atol=2e-6, rtol=0)
    accelerator.save_state(f"{folder}/state")
    accelerator.save_model(model, f"{folder}/model")
    accelerator.wait_for_everyone()
    saved = load_file(f"{folder}/model/model.safetensors")
    torch.testing.assert_close(saved, first, atol=2e-6, rtol=0)
    accelerator, model, epoch = prepared(True, seed=1)
    accelerator.load_state(f"{folder}/state")
    torch.testing.assert_close(epoch(), second, atol=2e-6, rtol=0)
