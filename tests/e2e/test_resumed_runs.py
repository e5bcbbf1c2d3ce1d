"""A run that is resumed ten times raises what the unbroken run raises."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import gradwatch
from harness.daemon import strict_json
from harness.models import Unsized
from harness.ranks import needs_fsdp2, run_ranks

ROWS, STEPS = 12, 470
BREAKS = [*range(40, 401, 40), STEPS]
# Each of these lasts over a resume.
SPIKE, DEAD, DIVERGED = range(159, 163), range(230, 290), range(390, STEPS + 1)


def batch(step, rank=0, ranks=1):
    generator = torch.Generator().manual_seed(step)
    x, noise = torch.randn(ROWS, 8, generator=generator), torch.randn(ROWS, generator=generator)
    y = x.sum(1) / 3 + noise.sign() * (6 if step in SPIKE else 3 if step in DIVERGED else 0.3)
    gate = torch.full((ROWS,), float(step not in DEAD))
    return {"x": x[rank::ranks], "gate": gate[rank::ranks], "labels": y[rank::ranks]}


def batches(first):
    return torch.utils.data.DataLoader(range(first, STEPS + 1), collate_fn=lambda it: batch(*it))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.main, self.side = nn.Linear(8, 6), nn.Linear(8, 6, bias=False)

    def forward(self, x, gate, labels):
        y = self.main(x).mean(1) + 0.01 * gate * self.side(x).mean(1)
        return {"loss": F.mse_loss(y, labels)}


def in_a_loop(out, first, last):
    net = Net()
    optimizer = torch.optim.Adam(net.parameters(), 0.02)
    if first > 1:
        for part, state in zip((net, optimizer), torch.load(out / f"{first - 1}"), strict=True):
            part.load_state_dict(state)
    with gradwatch.Watch(net, optimizer) as watch:
        for step in range(first, last + 1):
            (loss := net(**batch(step))["loss"]).backward()
            watch.step(loss)  # With no number.
            optimizer.step()
            optimizer.zero_grad()
        torch.save((net.state_dict(), optimizer.state_dict()), out / f"{last}")
        watch.checkpoint(out / f"{last}")


def in_the_trainer(out, first, last):
    transformers = pytest.importorskip("transformers")

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return batches(1)

    class Preempt(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **rest):
            control.should_save = control.should_training_stop = state.global_step == last

    arguments = transformers.TrainingArguments(
        str(out),
        use_cpu=True,
        max_steps=STEPS,
        learning_rate=0.02,
        warmup_steps=5,
        report_to=[],
        disable_tqdm=True,
    )
    trainer = Trainer(Net(), arguments, callbacks=[Preempt()])
    gradwatch.transformers.attach(trainer)
    trainer.train(str(out / f"checkpoint-{first - 1}") if first > 1 else None)


def in_lightning(out, first, last):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, batch):
            return self.net(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.02)

    saver = lightning.pytorch.callbacks.ModelCheckpoint(out, "{step}", every_n_train_steps=40)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_steps=last,
        callbacks=[saver, gradwatch.lightning.GradwatchCallback(log=False)],
        logger=False,
        enable_progress_bar=False,
    )
    path = out / f"step={first - 1}.ckpt" if first > 1 else None
    trainer.fit(Task(), Unsized(batches(first)), ckpt_path=path)


def under_fsdp2(rank, out, stretches):
    from torch.distributed.fsdp import fully_shard

    for first, last in stretches:
        net = fully_shard(Net())
        optimizer = torch.optim.Adam(net.parameters(), 0.02)
        if first > 1:
            state = dict(zip(("net", "optimizer"), get_state_dict(net, optimizer), strict=True))
            dcp.load(state, checkpoint_id=out / f"{first - 1}")
            set_state_dict(
                net, optimizer, model_state_dict=state["net"], optim_state_dict=state["optimizer"]
            )
        with gradwatch.Watch(net, optimizer) as watch:
            for step in range(first, last + 1):
                (loss := net(**batch(step, rank, dist.get_world_size()))["loss"]).backward()
                watch.step(loss, step)
                optimizer.step()
                optimizer.zero_grad()
            state = dict(zip(("net", "optimizer"), get_state_dict(net, optimizer), strict=True))
            dcp.save(state, checkpoint_id=out / f"{last}")
            if rank == 0:
                watch.checkpoint(out / f"{last}")


def on_two_ranks_and_then_three(out, stretches):
    run_ranks(under_fsdp2, 2, out, stretches[:5])
    if stretches[5:]:
        run_ranks(under_fsdp2, 3, out, stretches[5:])


def one_by_one(attempt):
    return lambda out, stretches: [attempt(out, *each) for each in stretches]


@pytest.mark.parametrize(
    "run",
    [
        pytest.param(one_by_one(in_a_loop), id="loop"),
        pytest.param(one_by_one(in_the_trainer), id="trainer"),
        pytest.param(one_by_one(in_lightning), id="lightning"),
        pytest.param(on_two_ranks_and_then_three, id="fsdp2", marks=needs_fsdp2),
    ],
)
def test_ten_resumes_change_no_incident(daemon, folder, monkeypatch, run):
    raised = {}
    for job, breaks in (("unbroken", [STEPS]), ("resumed", BREAKS)):
        monkeypatch.setenv("GRADWATCH_JOB", job)
        (folder / job).mkdir()
        firsts = [1, *(each + 1 for each in breaks)]
        run(folder / job, list(zip(firsts, breaks, strict=False)))
        raised[job] = [
            (each["kind"], each["severity"], each["first_step"], each["raised_step"])
            for each in strict_json(daemon.run("incidents", "--json", "--job", job))
        ]
    kinds = {kind for kind, *_ in raised["unbroken"]}
    assert kinds >= {"grad_spike", "dead_gradient", "divergence"}
    assert raised["resumed"] == raised["unbroken"]
    assert len({row["attempt"] for row in daemon.steps("--job", "resumed")}) == 11
