import contextlib
import gc
import importlib.util
import inspect
import os
import pickle
import signal
import weakref

import pytest
import torch
from torch.nn.utils import clip_grad_norm_

import gradwatch
from harness import eventually
from harness.models import Model, batch, break_backward, break_forward, loss_of, place
from harness.oracle import statistics
from harness.pauses import dawdle, start_impatient
from harness.ranks import run_ranks

PACKAGES = [
    importlib.import_module(name)
    for name in ("lightning.pytorch", "pytorch_lightning")
    if importlib.util.find_spec(name.partition(".")[0])
]
if not PACKAGES:
    pytest.skip("needs lightning or pytorch_lightning", allow_module_level=True)
lightning = PACKAGES[0]
pytestmark = pytest.mark.filterwarnings("ignore:.*(does not have many workers|not resumable)")


class Task(lightning.LightningModule):
    def __init__(self, bad_step=None, fused=False):
        super().__init__()
        self.net = Model()
        self.bad_step, self.fused = bad_step, fused
        self.gradients, self.losses = [], []

    def training_step(self, tokens, index):
        if self.global_step == self.bad_step:
            break_backward(self.net.blocks[1].up)
        loss = loss_of(self.net, tokens)
        self.losses.append(float(loss.detach()))
        return loss

    def on_after_backward(self):
        scaler = getattr(self.trainer.precision_plugin, "scaler", None)
        grads = torch.cat([p.grad.flatten() for p in self.parameters()]).double()
        self.gradients.append(grads / (scaler.get_scale() if scaler else 1))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), fused=self.fused)


class Recording(gradwatch.lightning.GradwatchCallback):
    def __init__(self, **options):
        super().__init__(**options)
        self.logged = []

    def log_metrics(self, trainer, metrics):
        self.logged.append(metrics)
        super().log_metrics(trainer, metrics)


def fit(
    task, callback, rank=0, checkpoint=None, batches=6, package=lightning, others=(), **options
):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    trainer = package.Trainer(
        **quiet | {"max_epochs": 1, "gradient_clip_val": 0.01, "log_every_n_steps": 1} | options,
        accelerator="cpu",
        enable_model_summary=False,
        callbacks=[*others, callback],
    )
    data = torch.utils.data.DataLoader(
        [batch(step, rank) for step in range(batches)], batch_size=None
    )
    trainer.fit(task, data, ckpt_path=checkpoint)
    return trainer


def assert_logged(metrics, prefix, gradients):
    pooled = statistics(torch.cat(gradients))
    norm = sum(float(grad.norm()) for grad in gradients) / len(gradients)
    assert metrics[f"{prefix}/grad_norm"] == pytest.approx(norm, rel=1e-5)
    assert metrics[f"{prefix}/grad_mean"] == pytest.approx(
        pooled["mean"], abs=1e-5 * pooled["abs_mean"]
    )
    assert metrics[f"{prefix}/grad_std"] == pytest.approx(pooled["std"], rel=1e-4)
    assert metrics[f"{prefix}/grad_sparsity"] == pytest.approx(
        pooled["near_zero"] / pooled["count"]
    )
    bias = sum(float(grad[-23:].norm()) for grad in gradients) / len(gradients)
    assert metrics[f"{prefix}/grad_norm/net.head.bias"] == pytest.approx(bias, rel=1e-5)


def test_with_no_daemon_it_logs_steps_and_epochs_before_clipping(folder):
    task, callback = Task(), Recording(explosion_threshold=0.5)
    with pytest.warns(UserWarning, match="above 0.5"):
        trainer = fit(task, callback, max_epochs=2, logger=lightning.loggers.CSVLogger(folder))
    assert_logged(callback.logged[3], "train", task.gradients[3:4])
    assert_logged(callback.logged[-1], "train_epoch", task.gradients[6:])
    assert "train_epoch/grad_std" in next(folder.glob("**/metrics.csv")).read_text()

    alive = weakref.ref(trainer)
    del trainer, task, callback.log, callback.log_dict  # Lightning lends a callback these two.
    gc.collect()
    assert alive() is None


def test_logging_reads_no_gradient_a_second_time(daemon, monkeypatch):
    monkeypatch.delattr("gradwatch._core.summarize")
    monkeypatch.delattr("gradwatch._torch.trainers.totals._by_pytorch")
    task, callback = Task(), Recording()
    fit(task, callback)
    assert_logged(callback.logged[3], "train", task.gradients[3:4])


@pytest.mark.parametrize("fused", [False, True])
def test_under_a_loss_scaler(daemon, fused):
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    plugin = lightning.plugins.MixedPrecision("16-mixed", "cpu", scaler)
    task, callback = Task(fused=fused), Recording()
    fit(task, callback, plugins=[plugin], gradient_clip_val=None)
    assert_logged(callback.logged[2], "train", task.gradients[2:3])
    assert [row["loss"] for row in daemon.steps()] == pytest.approx(task.losses)


def test_an_epoch_is_resumed_from_a_checkpoint_in_its_middle(daemon, folder):
    class Saving(Recording):
        def on_train_batch_end(self, trainer, *arguments):
            if trainer.global_step == 4:
                trainer.save_checkpoint(folder / "middle.ckpt")

    before, after, callback = Task(), Task(), Saving()
    fit(before, Saving())
    fit(after, callback, checkpoint=folder / "middle.ckpt")
    assert 0 < len(after.gradients) < 4
    assert_logged(callback.logged[-1], "train_epoch", before.gradients[:4] + after.gradients)
    assert [row["step"] for row in daemon.steps()][5:8] == [5, 4, 5]


def on_ranks(rank):
    task, callback = Task(bad_step=3 if rank == 1 else None), Recording()
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")  # Unused: the group is there.
    fit(task, callback, rank, strategy="ddp", devices=2, use_distributed_sampler=False)
    return callback.logged, task.gradients


def test_a_planted_nan_is_traced_under_ddp(daemon):
    (logged, gradients), (silent, _) = run_ranks(on_ranks, 2)
    assert silent == []
    assert_logged(logged[1], "train", gradients[1:2])
    assert daemon.steps()[1]["grad_norm"] == pytest.approx(float(gradients[1].norm()), rel=1e-6)
    assert place(daemon.incidents("critical")[0]) == (3, 1, "backward", "net.blocks.1")


@pytest.mark.parametrize("package", PACKAGES, ids=lambda package: package.__name__)
def test_either_package_is_watched_and_an_older_release_is_refused(daemon, package, monkeypatch):
    class Plain(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Model()

        def training_step(self, tokens, index):
            return loss_of(self.net, tokens)

        configure_optimizers = Task.configure_optimizers
        fused = False

    fit(Plain(), Recording(), package=package)
    assert [row["verdict"] for row in daemon.steps()] == ["finished"] * 6

    monkeypatch.setattr(package, "__version__", "2.1.4")
    name = package.__name__.partition(".")[0]
    with pytest.raises(ImportError, match=rf"needs {name} 2\.2 or later, not 2\.1\.4"):
        fit(Plain(), Recording(), package=package)


def test_a_wrong_option_is_refused_at_once():
    with pytest.raises(TypeError, match="wrong"):
        Recording(wrong=1)


CLIPS = {
    "lightning": lambda task: task.clip_gradients(task.optimizers(), 0.01, "norm"),
    "norm": lambda task: clip_grad_norm_(task.parameters(), 0.01),
    "value": lambda task: torch.nn.utils.clip_grad_value_(task.parameters(), 1e-4),
    "none": lambda task: None,
    "by hand": lambda task: [each.grad.mul_(0.01) for each in task.parameters()],
}


class Manual(Task):
    """Two micro-batches for each update, by two optimizers."""

    def __init__(self, clip):
        super().__init__()
        self.automatic_optimization, self.clip = False, clip

    def training_step(self, tokens, index):
        self.manual_backward(super().training_step(tokens, index))
        if index % 2:
            CLIPS[self.clip](self)
            for optimizer in super().optimizers():
                optimizer.step()
                optimizer.zero_grad()

    def optimizers(self):
        return super().optimizers()[0]

    def configure_optimizers(self):
        parameters = list(self.parameters())
        return torch.optim.AdamW(parameters[:5]), torch.optim.AdamW(parameters[5:])


@pytest.mark.parametrize("clip", CLIPS)
def test_manual_optimization_is_read_before_it_clips(daemon, clip, caplog):
    task, callback = Manual(clip), Recording()
    fit(task, callback, gradient_clip_val=None)
    rows = daemon.steps()
    norms = [float(gradients.norm()) for gradients in task.gradients[1::2]]
    assert [row["grad_norm"] for row in rows] == pytest.approx(norms, rel=1e-5)
    assert [(row["step"], row["applied"]) for row in rows] == [(0, True), (2, True), (4, True)]
    assert_logged(callback.logged[1], "train", task.gradients[3:4])
    assert "gradwatch" not in caplog.text and inspect.isfunction(torch.nn.utils.clip_grad_value_)


class InTurn(Manual):
    """As in a GAN, each optimizer has a backward pass of its own."""

    def training_step(self, tokens, index):
        for optimizer in lightning.LightningModule.optimizers(self):
            optimizer.zero_grad()
            self.manual_backward(loss_of(self.net, tokens))
            optimizer.step()


@pytest.mark.parametrize(("task", "expected"), [(Manual, "unknown"), (InTurn, "likely_other")])
def test_only_optimizers_that_take_turns_look_like_a_gan(daemon, task, expected):
    seen, callback = [], Recording()

    class Asks(lightning.Callback):
        def on_train_batch_end(self, *arguments):
            seen.append(callback.watch._session.readers.job.objective.name)

    fit(task("none"), callback, others=[Asks()], batches=12, gradient_clip_val=None)
    assert seen[-1] == expected and daemon.incidents() == []


def test_clipping_in_a_hook_is_read_before_at_the_last_micro_batch(daemon):
    class Clipping(Task):
        def on_after_backward(self):
            super().on_after_backward()
            clip_grad_norm_(self.parameters(), 0.01)

    task = Clipping()
    fit(task, Recording(), accumulate_grad_batches=2)
    norms = [float(gradients.norm()) for gradients in task.gradients[1::2]]
    assert [row["grad_norm"] for row in daemon.steps()] == pytest.approx(norms, rel=1e-5)


@pytest.mark.filterwarnings("ignore:.*returned `None`")
def test_a_batch_that_training_step_drops_is_no_step(daemon):
    class Dropping(Task):
        def training_step(self, tokens, index):
            fault = break_forward(self.net.blocks[1]) if index == 2 else contextlib.nullcontext()
            with fault:
                loss = super().training_step(tokens, index)
            return loss if loss.isfinite() else None

    fit(Dropping(), Recording())
    assert [row["step"] for row in daemon.steps()] == [0, 1, 3, 4, 5]
    assert daemon.incidents("critical") == []


def fail(*arguments):
    raise OSError("no shard")


@pytest.mark.parametrize(
    ("hook", "action", "verdict"),
    [
        ("on_train_epoch_end", fail, "crashed"),
        ("on_train_end", fail, "crashed"),
        ("on_train_batch_end", lambda *_: signal.raise_signal(signal.SIGTERM), "interrupted"),
    ],
)
def test_a_run_that_raises_has_not_finished_though_the_script_goes_on(
    daemon, hook, action, verdict
):
    with pytest.raises((OSError, SystemExit)):
        fit(type("Failing", (Task,), {hook: action})(), Recording())
    assert eventually(lambda: daemon.metric("verdict", verdict=verdict))
    assert [each["kind"] for each in daemon.incidents()] == ["crash"] * (verdict == "crashed")


def test_saving_and_what_follows_training_are_no_stall(stopped_daemon, folder):
    class Slow(lightning.Callback):
        on_save_checkpoint = on_train_end = dawdle

    daemon = start_impatient(stopped_daemon)
    fit(Task(), Recording(), others=[Slow()], enable_checkpointing=True, default_root_dir=folder)
    assert list(folder.glob("**/*.ckpt")) and daemon.incidents() == []


class Pickling(Task):
    def on_train_epoch_end(self):
        self.copies = [pickle.loads(pickle.dumps(self.trainer))]


def test_the_trainer_can_be_pickled_as_for_a_spawned_data_loader(daemon):
    task = Pickling()
    trainer = fit(task, Recording(), max_epochs=1)
    (copy,) = task.copies
    assert copy.save_checkpoint.args[0] is copy is not trainer


class OneBadStep(Task):
    def training_step(self, tokens, index):
        fault = break_forward(self.net.blocks[1].up) if self.global_step == 3 else None
        loss = loss_of(self.net, tokens)
        self.log("loss", loss)
        if fault:
            fault.remove()
        return loss


def test_a_bad_step_that_would_save_stops_and_keeps_the_only_checkpoint(daemon, folder):
    saver = lightning.callbacks.ModelCheckpoint(folder / "out", "{step}", every_n_train_steps=2)
    callback = gradwatch.lightning.GradwatchCallback(stop_on="critical", log=False)
    trainer = fit(OneBadStep(), callback, others=[saver], enable_checkpointing=True, min_epochs=1)
    assert trainer.global_step == 4 and callback.stopped
    assert os.listdir(folder / "out") == ["step=2.ckpt"]
    assert daemon.run("checkpoint") == f"{saver.best_model_path}\n"


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_it_skips_and_reruns_a_bad_step_and_changes_nothing_else(daemon, precision):
    weights = []
    for rerun in (False, True):
        task = OneBadStep()
        callback = gradwatch.lightning.GradwatchCallback(skip_overflow=True, rerun=rerun, log=False)
        fit(task, callback, batches=12, accumulate_grad_batches=2, precision=precision)
        weights.append(torch.cat([each.flatten() for each in task.parameters()]))
    assert torch.equal(*weights)
    assert [row["applied"] for row in daemon.steps()[:5]] == [True, True, True, False, True]
    traced = daemon.incidents("info")[1]["origin"]
    assert (traced["operator"], traced["module"]) == ("aten.index_fill", "net.blocks.1.up")
    assert traced["repeated"] and daemon.incidents("critical", "warning") == []
