"""Scalars and incidents reach the tracker's open run, and leave the trainer's own rows alone."""

import collections
import json
import os
import threading

import pytest
import torch

import gradwatch
from harness.models import Model, at, batch, break_forward, loss_of, train
from harness.ranks import run_ranks


def read_wandb(folder):
    from wandb.proto.wandb_internal_pb2 import Record

    (path,) = folder.glob("wandb/offline-run-*/*.wandb")
    data, found, held, place = path.read_bytes(), collections.defaultdict(list), b"", 7
    while place + 7 <= len(data):  # LevelDB's log format.
        if (left := -place % 32768) < 7:
            place += left
        length, kind = int.from_bytes(data[place + 4 : place + 6], "little"), data[place + 6]
        held += data[place + 7 : place + 7 + length]
        place += 7 + length
        if kind in (1, 4):
            history, held = Record.FromString(held).history, b""
            for item in history.item:
                found[item.key or ".".join(item.nested_key)].append(
                    (history.step.num, json.loads(item.value_json))
                )
    return found


def read_mlflow(folder):
    import mlflow

    client = mlflow.MlflowClient(f"file://{folder}/mlruns")
    (run,) = client.search_runs([each.experiment_id for each in client.search_experiments()])
    history = {key: client.get_metric_history(run.info.run_id, key) for key in run.data.metrics}
    return {key: sorted((each.step, each.value) for each in rows) for key, rows in history.items()}


def read_tensorboard(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    (path,) = {each.parent for each in folder.rglob("events.out.*")}
    events = EventAccumulator(str(path)).Reload()
    return {
        tag: [(each.step, each.value) for each in events.Scalars(tag)]
        for tag in events.Tags()["scalars"]
    }


READERS = {"wandb": read_wandb, "mlflow": read_mlflow, "tensorboard": read_tensorboard}


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    for name in READERS:
        pytest.importorskip(name)
    for name, value in {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_SILENT": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_ALLOW_FILE_STORE": "true",
    }.items():
        monkeypatch.setenv(name, value)


def enter(folder):
    folder.mkdir()
    os.chdir(folder)
    os.environ.update(WANDB_DIR=str(folder), MLFLOW_TRACKING_URI=f"file://{folder}/mlruns")
    os.environ.update(WANDB_CACHE_DIR=str(folder), WANDB_CONFIG_DIR=str(folder))
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
        del os.environ[name]
    torch.distributed.destroy_process_group()


def in_loop(rank, folder, watched):
    import mlflow
    import wandb
    from torch.utils.tensorboard import SummaryWriter

    enter(folder)
    model = Model()
    optimizer = torch.optim.SGD(model.parameters())
    with wandb.init() as run, mlflow.start_run(), SummaryWriter("tb") as writer:

        def log(values, step):
            run.log(values, commit=False)
            mlflow.log_metrics(values, step=step)
            for key, value in values.items():
                writer.add_scalar(key, value, step)

        with gradwatch.Watch(model, optimizer, log=log if watched else None) as watch:
            for step in range(6):
                train(
                    model,
                    optimizer,
                    watch,
                    range(step, step + 1),
                    fault=at(4, break_forward, model.blocks[1]),
                )
                run.log({"loss": step}, step=step)
                mlflow.log_metric("loss", step, step=step)
                writer.add_scalar("loss", step, step)


def in_trainer(rank, folder, watched):
    import wandb
    from test_transformers import make_trainer, with_a_bad_step

    enter(folder)
    trainer = with_a_bad_step(make_trainer(folder, report_to=list(READERS)), 4)
    if watched:
        gradwatch.transformers.attach(trainer)
    trainer.train()
    wandb.finish()
    assert not any("gradwatch" in key for row in trainer.state.log_history for key in row)


def in_lightning(rank, folder, watched):
    import wandb
    from test_lightning import OneBadStep, fit, lightning

    enter(folder)
    loggers = lightning.loggers
    all_three = [
        loggers.WandbLogger(offline=True),
        loggers.MLFlowLogger(tracking_uri=f"file://{folder}/mlruns"),
        loggers.TensorBoardLogger("tb"),
    ]
    callback = (
        gradwatch.lightning.GradwatchCallback(per_layer=False) if watched else lightning.Callback()
    )
    fit(OneBadStep(), callback, logger=all_three)
    wandb.finish()


def in_accelerate(rank, folder, watched):
    import accelerate

    enter(folder)
    accelerator = accelerate.Accelerator(cpu=True, log_with=list(READERS), project_dir=str(folder))
    accelerator.init_trackers("project")
    net = Model()
    model, optimizer = accelerator.prepare(net, torch.optim.SGD(net.parameters()))
    if watched:
        gradwatch.accelerate.attach(accelerator)
    for step in range(6):
        if step == 5:
            break_forward(net.blocks[1])
        accelerator.backward(loss_of(model, batch(step)))
        optimizer.step()
        accelerator.log({"loss": step}, step=step)
    accelerator.end_training()


@pytest.mark.parametrize(
    ("job", "package", "origin"),
    [
        (in_loop, "torch", "step_4/rank_0/blocks.2"),
        (in_trainer, "transformers", "step_4/rank_0/transformer.h.1"),
        (in_lightning, "lightning", "step_3/rank_0/net.blocks.1"),
        (in_accelerate, "accelerate", "step_5/rank_0/blocks.2"),
    ],
)
def test_a_nan_appears_once_in_each_tracker(daemon, folder, job, package, origin):
    pytest.importorskip(package)
    for watched in (False, True):
        run_ranks(job, 1, folder / str(watched), watched)
    for name, read in READERS.items():
        without, found = read(folder / "False"), read(folder / "True")
        (key,) = [key for key in found if "critical" in key]
        assert key.endswith(f"gradwatch/critical/overflow/{origin}") and len(found[key]) == 1, name
        assert any("grad_norm" in key for key in found.keys() - without.keys()), name
        own = [key for key in without if key.split("/")[-1] == "loss"]
        assert own and all(str(found[key]) == str(without[key]) for key in own), name


BAD_STEPS = (2, 3, 70, 72)  # Of 75, with a row after the 35th and the 70th.


def breaks_at(module, step):
    """Makes the gradients of each of BAD_STEPS NaN."""
    module.weight.register_hook(lambda grad: grad * torch.nan if step() in BAD_STEPS else grad)


def seldom_in_loop(rank, folder):
    import wandb

    from gradwatch._torch.attach import options

    enter(folder)
    os.environ["GRADWATCH_OPTIONS"] = '{"log": "wandb"}'
    model = Model(depth=1)
    optimizer = torch.optim.SGD(model.parameters())
    breaks_at(model.head, lambda: step)
    with wandb.init() as run, gradwatch.Watch(model, optimizer, **options.read()) as watch:
        for step in range(75):
            train(model, optimizer, watch, range(step, step + 1), skip_bad=True)
            if step % 35 == 34:
                run.log({"loss": step})


def seldom_in_trainer(rank, folder):
    import wandb
    from test_transformers import make_trainer

    enter(folder)
    trainer = make_trainer(folder, report_to=["wandb"], max_steps=75)
    trainer.args.logging_steps = 35
    breaks_at(trainer.model.transformer.ln_f, lambda: trainer.state.global_step)
    gradwatch.transformers.attach(trainer, skip_overflow=True)
    trainer.train()
    wandb.finish()


def seldom_in_lightning(rank, folder):
    import wandb
    from test_lightning import Task, fit, lightning

    enter(folder)
    task = Task()
    breaks_at(task.net.head, lambda: task.global_step)
    callback = gradwatch.lightning.GradwatchCallback(skip_overflow=True)
    logger = lightning.loggers.WandbLogger(offline=True)
    fit(task, callback, batches=75, logger=logger, log_every_n_steps=35)
    wandb.finish()


def seldom_in_accelerate(rank, folder):
    import accelerate

    enter(folder)
    accelerator = accelerate.Accelerator(cpu=True, log_with="wandb")
    accelerator.init_trackers("project")
    net = Model(depth=1)
    breaks_at(net.head, lambda: step)
    model, optimizer = accelerator.prepare(net, torch.optim.SGD(net.parameters()))
    gradwatch.accelerate.attach(accelerator, skip_overflow=True)
    for step in range(75):
        accelerator.backward(loss_of(model, batch(step)))
        optimizer.step()
        optimizer.zero_grad()
        if step % 35 == 34:
            accelerator.log({"loss": step})
    accelerator.end_training()


@pytest.mark.parametrize(
    ("job", "package"),
    [
        (seldom_in_loop, "torch"),
        (seldom_in_trainer, "transformers"),
        (seldom_in_lightning, "lightning"),
        (seldom_in_accelerate, "accelerate"),
    ],
)
def test_overflows_between_two_rows_and_after_the_last_are_counted(daemon, folder, job, package):
    pytest.importorskip(package)
    run_ranks(job, 1, folder / "run")
    found = read_wandb(folder / "run")
    (key,) = [key for key in found if key.endswith("gradwatch/overflow_steps")]
    assert found[key][-1][1] == len(BAD_STEPS)


def test_overflows_are_counted_while_the_tracker_is_stuck(daemon):
    release, rows = threading.Event(), []
    model = Model(depth=0)
    optimizer = torch.optim.SGD(model.parameters())
    with gradwatch.Watch(model, log=lambda row, step: (release.wait(), rows.append(row))) as watch:
        train(model, optimizer, watch, 1500, 0, at(200, break_forward, model.head), skip_bad=True)
        release.set()
    assert not any(row.get("gradwatch/overflow") for row in rows)  # That step's row has gone.
    assert [row for row in rows if "gradwatch/loss" in row][-1]["gradwatch/overflow_steps"] == 1


@pytest.mark.parametrize("fault", ["raises", "blocks"])
def test_a_broken_tracker_does_not_hold_the_job_up(daemon, caplog, fault):
    release, called = threading.Event(), threading.Event()

    def log(values, step):
        called.set()
        return release.wait() if fault == "blocks" else 1 / 0

    model = Model(depth=1)
    with gradwatch.Watch(model, log=log) as watch:
        train(model, torch.optim.SGD(model.parameters()), watch, 300)
        assert called.wait(10)
    release.set()
    assert len(daemon.steps()) == 300 and caplog.text.count("log raised") == (fault == "raises")
