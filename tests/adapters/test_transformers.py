import gc
import math
import os
import weakref

import pytest
import torch

import gradwatch
from harness.models import break_forward, place
from harness.ranks import run_ranks

transformers = pytest.importorskip("transformers")


def make_trainer(folder, **options):
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=30, n_positions=8, n_embd=16, n_layer=3, n_head=2, bos_token_id=0, eos_token_id=0
    )
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        max_steps=6,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **options,
    )
    data = [{"input_ids": row, "labels": row} for row in torch.randint(30, (64, 8))]
    return transformers.Trainer(transformers.GPT2LMHeadModel(config), arguments, train_dataset=data)


def faulty(rank, folder):
    os.environ.update(MASTER_ADDR="127.0.0.1", LOCAL_WORLD_SIZE="2")  # The group is already there.
    trainer = make_trainer(folder, ddp_backend="gloo", max_grad_norm=0.01)

    class Fault(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, model, **kwargs):
            if (rank, state.global_step) == (1, 3):
                break_forward(model.transformer.h[1].mlp)

    trainer.add_callback(Fault())
    gradwatch.transformers.attach(trainer)
    trainer.train()
    return trainer.state.log_history[:6]


def test_it_reads_before_clipping_and_sees_the_nan_that_the_log_hides(daemon, folder):
    log, _ = run_ranks(faulty, 2, folder)
    rows = daemon.steps()
    assert [row["step"] for row in rows] == [entry["step"] for entry in log]
    for row, entry in zip(rows[:3], log, strict=False):
        assert row["grad_norm"] == pytest.approx(entry["grad_norm"], rel=1e-5)
        assert row["loss"] == pytest.approx(entry["loss"], rel=1e-3)
    assert rows[3]["loss"] == "NaN" and math.isfinite(log[3]["loss"])
    assert place(daemon.incidents("critical")[0]) == (4, 1, "forward", "transformer.h.1")


def test_without_clipping_and_with_no_hold_on_the_trainer(daemon, folder):
    trainer = make_trainer(folder, max_grad_norm=0, gradient_checkpointing=True)
    gradwatch.transformers.attach(trainer, job="tuned")
    callback = trainer.callback_handler.callbacks[-1]
    trainer.train()
    norms = [entry["grad_norm"] for entry in trainer.state.log_history[:6]]
    assert [row["grad_norm"] for row in daemon.steps()] == pytest.approx(norms, rel=1e-5)
    assert "training_step" not in vars(trainer)

    callback.on_train_begin()  # As if an exception had left it attached.
    alive = weakref.ref(trainer)
    del trainer
    gc.collect()
    assert alive() is None
    callback.on_train_end()


def test_a_release_without_the_hook_is_refused_by_name(folder, monkeypatch):
    trainer = make_trainer(folder)
    monkeypatch.delattr(transformers.Trainer, "_clip_grad_norm")
    with pytest.raises(RuntimeError, match=f"transformers {transformers.__version__}"):
        gradwatch.transformers.attach(trainer)
