import collections
import gc
import importlib.util
import math
import os
import weakref

import pytest
import torch

import gradwatch
from harness import eventually
from harness.models import break_forward, place
from harness.oracle import total_norm
from harness.pauses import dawdle, start_impatient
from harness.ranks import run_ranks

transformers = pytest.importorskip("transformers")


def make_trainer(folder, kind=None, **options):
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=30, n_positions=8, n_embd=16, n_layer=3, n_head=2, bos_token_id=0, eos_token_id=0
    )
    usual = {
        "max_steps": 6,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "save_strategy": "no",
        "report_to": [],
    }
    arguments = transformers.TrainingArguments(
        str(folder),
        use_cpu=True,
        logging_steps=1,
        disable_tqdm=True,
        **usual | options,
    )
    data = [{"input_ids": row, "labels": row} for row in torch.randint(30, (64, 8))]
    model = transformers.GPT2LMHeadModel(config)
    return (kind or transformers.Trainer)(
        model, arguments, train_dataset=data, eval_dataset=data[:2]
    )


def on(event, action):
    """A callback that calls `action(state)`."""
    method = {event: lambda self, args, state, control, **kwargs: action(state)}
    return type("Callback", (transformers.TrainerCallback,), method)()


def raising(error, step):
    errors = [error]

    def action(state):
        if state.global_step == step and errors:
            raise errors.pop()

    return on("on_step_begin", action)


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


def test_it_reads_before_a_subclass_clips_by_hand(daemon, folder):
    norms = []

    class Clipping(transformers.Trainer):
        def training_step(self, model, *args, **kwargs):
            loss = super().training_step(model, *args, **kwargs)
            norms.append(total_norm(p.grad for p in model.parameters()))
            for parameter in model.parameters():
                parameter.grad.data.clamp_(-1e-3, 1e-3)
            return loss

    trainer = make_trainer(folder, Clipping, gradient_accumulation_steps=1)
    gradwatch.transformers.attach(trainer)
    trainer.train()
    assert [row["grad_norm"] for row in daemon.steps()] == pytest.approx(norms, rel=1e-5)


def test_without_clipping_and_with_no_hold_on_the_trainer(daemon, folder):
    trainer = make_trainer(folder, max_grad_norm=0, gradient_checkpointing=True)
    gradwatch.transformers.attach(trainer, job="tuned")
    callback = trainer.callback_handler.callbacks[-1]
    norms = []

    def measure(state):
        norms.append(total_norm(p.grad for p in trainer_model.parameters()))
        for parameter in trainer_model.parameters():
            parameter.grad.mul_(0.01)  # A callback that clips, ahead of ours.

    trainer_model = trainer.model
    trainer.callback_handler.callbacks.insert(0, on("on_pre_optimizer_step", measure))
    trainer.train()
    assert [row["grad_norm"] for row in daemon.steps()] == pytest.approx(norms, rel=1e-5)
    assert daemon.steps()[-1]["verdict"] == "finished"
    assert "training_step" not in vars(trainer)

    callback.on_train_begin()  # As if an exception had left it attached.
    alive = weakref.ref(trainer)
    del trainer
    gc.collect()
    assert alive() is None
    callback.on_train_end()


def test_a_trainer_that_no_variable_holds(daemon, folder):
    def build():
        trainer = make_trainer(folder)
        gradwatch.transformers.attach(trainer)
        return trainer

    steps = build().train().global_step
    assert len(daemon.steps()) == steps


def test_a_release_without_the_hook_is_refused_by_name(folder, monkeypatch):
    trainer = make_trainer(folder)
    monkeypatch.delattr(transformers.Trainer, "_maybe_log_save_evaluate")
    with pytest.raises(RuntimeError, match=f"transformers {transformers.__version__}"):
        gradwatch.transformers.attach(trainer)


@pytest.mark.parametrize(
    "option", [{"wrong": 1}, {"every": {"grads": 1}}, {"scaler": None}, {"skip_overflow": "yes"}]
)
def test_a_wrong_option_is_refused_at_once(folder, option):
    with pytest.raises((TypeError, ValueError), match=next(iter(option))):
        gradwatch.transformers.attach(make_trainer(folder), **option)


def test_a_job_is_named_for_its_output_folder(daemon, folder, monkeypatch):
    monkeypatch.delenv("GRADWATCH_JOB")
    trainer = make_trainer(folder / "llama-sft")
    gradwatch.transformers.attach(trainer)
    trainer.train()
    assert {row["job"] for row in daemon.steps()} == {"llama-sft"}


@pytest.mark.parametrize("given", [{}, {"objective": "minimize"}])
def test_an_rl_trainers_loss_is_not_meant_to_fall(folder, given):
    trainer = make_trainer(folder, type("GRPOTrainer", (transformers.Trainer,), {}))
    gradwatch.transformers.attach(trainer, **given)
    options = trainer.callback_handler.callbacks[-1]._options
    assert options["objective"] == given.get("objective", "other")


class TrialPruned(Exception):
    """Named as Optuna's."""


@pytest.mark.parametrize(
    ("error", "verdict"),
    [
        (OSError("no shard"), "crashed"),
        (KeyboardInterrupt(), "interrupted"),
        (TrialPruned(), "interrupted"),
    ],
)
def test_a_run_that_raises_has_not_finished_though_the_script_goes_on(
    daemon, folder, error, verdict
):
    trainer = make_trainer(folder)
    trainer.add_callback(raising(error, step=3))
    gradwatch.transformers.attach(trainer)
    with pytest.raises(type(error)):
        trainer.train()
    assert eventually(lambda: daemon.metric("verdict", verdict=verdict))
    assert [each["kind"] for each in daemon.incidents()] == ["crash"] * (verdict == "crashed")

    trainer.train()
    assert [daemon.steps()[-1][key] for key in ("step", "verdict")] == [6, "finished"]


def test_starting_over_with_a_smaller_batch_is_no_crash(daemon, folder):
    trainer = make_trainer(folder, auto_find_batch_size=True)
    trainer.add_callback(raising(RuntimeError("CUDA out of memory."), step=2))
    gradwatch.transformers.attach(trainer)
    trainer.train()
    rows = daemon.steps()
    assert sorted(row["verdict"] for row in rows) == ["finished"] * 6 + ["interrupted"] * 2
    assert daemon.incidents() == []


def test_saving_and_what_follows_training_are_no_stall(stopped_daemon, folder):
    class Slow(transformers.Trainer):
        def _save_checkpoint(self, *arguments, **keywords):
            dawdle()
            super()._save_checkpoint(*arguments, **keywords)

        _load_best_model = dawdle

    daemon = start_impatient(stopped_daemon)
    each = {"save_strategy": "steps", "eval_strategy": "steps", "save_steps": 6, "eval_steps": 6}
    trainer = make_trainer(folder, Slow, load_best_model_at_end=True, **each)
    gradwatch.transformers.attach(trainer)
    trainer.train()
    assert trainer.state.best_model_checkpoint and daemon.incidents() == []


def test_a_hang_in_a_later_epoch_is_a_stall(stopped_daemon, folder):
    def hang(state):
        if state.global_step == 3:
            eventually(lambda: daemon.metric("incident_active", kind="stall", severity="warning"))

    daemon = start_impatient(stopped_daemon)
    trainer = make_trainer(folder, per_device_train_batch_size=16)
    trainer.add_callback(on("on_step_begin", hang))
    gradwatch.transformers.attach(trainer)
    trainer.train()
    assert trainer.state.epoch == 3 and [each["kind"] for each in daemon.incidents()] == ["stall"]


def step_in_backward(trainer):
    """What the Trainer sets up for a layer-wise optimizer, around AdamW."""
    optimizers = {each: torch.optim.AdamW([each]) for each in trainer.model.parameters()}

    def update(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(update)
    trainer.optimizer = transformers.trainer_pt_utils.LayerWiseDummyOptimizer(optimizers)


@pytest.mark.parametrize(
    ("optim", "package"),
    [(None, "torch"), ("galore_adamw_layerwise", "galore_torch"), ("lomo", "lomo_optim")],
)
def test_an_optimizer_that_steps_in_backward_does_not_page(
    daemon, folder, monkeypatch, optim, package
):
    if not importlib.util.find_spec(package):
        pytest.skip(f"needs {package}, which `make test-versions` installs")
    # Release 4.57 gives a rate for each parameter, which PyTorch 2.10 refuses.
    scheduler = transformers.trainer_pt_utils.LayerWiseDummyScheduler
    monkeypatch.setattr(scheduler, "get_lr", lambda self: [self.default_lr])
    options = {"optim": optim, "optim_target_modules": ["lm_head"]} if optim else {}
    trainer = make_trainer(
        folder, max_steps=30, gradient_accumulation_steps=1, lr_scheduler_type="constant", **options
    )
    if optim is None:
        step_in_backward(trainer)
    squares = collections.Counter()
    for parameter in trainer.model.parameters():
        parameter.register_hook(
            lambda grad: squares.update({trainer.state.global_step: total_norm([grad]) ** 2})
        )
    gradwatch.transformers.attach(trainer)
    trainer.train()
    rows, kinds = daemon.steps(), [each["kind"] for each in daemon.incidents()]
    if optim == "lomo":  # It takes each gradient away, with no call that a hook could precede.
        assert kinds == ["unwatched"] and not daemon.incidents("critical")
        assert [row["grad_norm"] for row in rows] == [None] * 30
    else:
        norms = [math.sqrt(squares[step]) for step in range(1, 30)]
        assert kinds == []
        assert [row["grad_norm"] for row in rows[1:]] == pytest.approx(norms, rel=1e-5)


def with_a_bad_step(trainer, step):
    handles = []

    def plant(state):
        while handles:
            handles.pop().remove()
        if state.global_step + 1 == step:
            handles.append(break_forward(trainer.model.transformer.h[1].mlp))

    trainer.add_callback(on("on_step_begin", plant))
    return trainer


def test_a_bad_step_that_would_save_stops_and_keeps_the_only_checkpoint(daemon, folder):
    trainer = make_trainer(folder / "out", save_strategy="steps", save_steps=2, save_total_limit=1)
    saved = []
    trainer.add_callback(on("on_save", lambda state: saved.append(state.global_step)))
    attached = gradwatch.transformers.attach(with_a_bad_step(trainer, 4), stop_on="critical")
    assert trainer.train().global_step == 4 and attached.stopped
    assert saved == [2] and os.listdir(folder / "out") == ["checkpoint-2"]
    assert daemon.run("checkpoint") == f"{folder}/out/checkpoint-2\n"


def test_it_skips_and_reruns_a_bad_step_and_changes_nothing_else(daemon, folder):
    weights = []
    for rerun in (False, True):
        trainer = with_a_bad_step(make_trainer(folder), 3)
        gradwatch.transformers.attach(trainer, skip_overflow=True, rerun=rerun)
        trainer.train()
        weights.append(torch.cat([each.flatten() for each in trainer.model.parameters()]))
    assert torch.equal(*weights)
    assert [row["applied"] for row in daemon.steps()[:6]] == [True, True, False, True, True, True]
    plain, traced = (each["origin"] for each in daemon.incidents("info"))
    assert plain["operator"] is None and daemon.incidents("critical", "warning") == []
    assert (traced["operator"], traced["module"]) == ("aten.index_fill", "transformer.h.1.mlp")


def test_a_save_waits_for_a_spike_to_end(daemon, folder):
    class Spiking(transformers.Trainer):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs) * (
                1e3 if self.state.global_step == 58 else 1
            )

    saves = {"save_strategy": "steps", "save_steps": 60, "gradient_accumulation_steps": 1}
    trainer = make_trainer(folder, Spiking, max_steps=90, **saves)
    saved = []
    trainer.add_callback(on("on_save", lambda state: saved.append(state.global_step)))
    gradwatch.transformers.attach(trainer, stop_on="critical")
    trainer.train()
    (spike,) = [each for each in daemon.incidents("warning") if "spike" in each["kind"]]
    assert len(saved) == 2 and spike["last_step"] + 10 <= saved[0] < 80 and saved[1] == 90
