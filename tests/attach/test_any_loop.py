"""Loops with no optimizer, with turns, with stages, or with no wrapper, against their own sums."""

import math

import pytest

from harness.attaching import START, incidents, kinds, on_two_ranks, printed, run, steps, verdicts


def assert_matches(rows, true):
    assert [row["step"] for row in rows] == list(range(len(true))) != []
    assert [row["loss"] for row in rows] == pytest.approx([each[0] for each in true], rel=1e-4)
    assert [row["grad_norm"] for row in rows] == pytest.approx([each[1] for each in true], rel=1e-4)


BY_HAND = """
for step in range(24):
    total = 0
    for part in range({parts}):
        loss = loss_of(model, bad=step == 22)
        if part == 0:
            {before}
        loss.backward()
        total += loss.item()
    print("step", total, norm_of(model.parameters()))
    with torch.no_grad():
        for each in model.parameters():
            {update}
"""


@pytest.mark.parametrize(
    ("parts", "before", "update"),
    [
        (1, "model.zero_grad()", "each.data.add_(each.grad, alpha=-0.01)"),
        (3, "pass", "each.data = each.data - 0.01 * each.grad; each.grad.zero_()"),
        (2, "pass", "each -= 0.01 * each.grad; each.grad = None"),
    ],
)
def test_updates_by_hand(folder, parts, before, update):
    done = run(folder, script=START + BY_HAND.format(parts=parts, before=before, update=update))
    assert len(steps(folder)) == 24, done.stderr
    assert_matches(steps(folder)[:22], printed(done, "step")[:22])
    (found,) = incidents(folder)
    assert (found["severity"], found["first_step"]) == ("critical", 22)
    assert found["origin"]["tensor"] == "input" and found["last_clean_step"] == 21


def test_plain_tensors_with_no_module(folder):
    script = """
import torch
slope = torch.zeros(3, requires_grad=True)
for step in range(5):
    loss = (slope - 2).square().sum()
    loss.backward()
    print("step", loss.item(), slope.grad.norm().item())
    slope.data -= 0.1 * slope.grad
    slope.grad = None
"""
    done = run(folder, script=script)
    assert_matches(steps(folder), printed(done, "step"))


def test_gradients_that_train_nothing_are_no_steps(folder):
    body = "for _ in range(150): loss_of(model).backward(); model.zero_grad()"
    done = run(folder, "--stop-on=warning", script=START + body)
    assert done.returncode == 0 and "20 backward passes have led to no update" in done.stderr
    assert steps(folder) == [] and kinds(folder) == []


def test_a_loop_with_no_backward_is_said_so_early(folder):
    body = """
import sys
for step in range(25):
    print("step", step, file=sys.stderr)
    torch.autograd.grad(loss_of(model), list(model.parameters()))
"""
    done = run(folder, script=START + body)
    assert done.returncode == 0
    assert done.stderr.index("autograd.grad") < done.stderr.index("step 20")


def test_a_compiled_optimizer_step(folder):
    body = """
optimizer = torch.optim.SGD(model.parameters(), 0.01)
update = torch.compile(lambda: optimizer.step(), backend="eager")
for step in range(4):
    (loss := loss_of(model)).backward()
    print("step", loss.item(), norm_of(model.parameters()))
    update()
    optimizer.zero_grad()
"""
    done = run(folder, script=START + body)
    assert_matches(steps(folder), printed(done, "step"))
    assert [row["applied"] for row in steps(folder)] == [True] * 4


TURNS = """
class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critic = model, nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    def forward(self, inputs, acts):
        return self.critic(inputs + self.actor(inputs) if acts else inputs)
agent = Agent()
optimizers = [torch.optim.Adam(each.parameters()) for each in (agent.critic, agent.actor)]
for step in range(8):
    for acts in (0, 1) if step % {every} == 0 else (0,):
        optimizer = optimizers[acts]
        optimizer.zero_grad()
        (loss := loss_of(lambda inputs: agent(inputs, acts))).backward()
        print(f"turn{{acts}}", loss.item(), norm_of(optimizer.param_groups[0]["params"]))
        optimizer.step()
"""


@pytest.mark.parametrize("every", [1, 3])
def test_optimizers_that_take_turns_are_two_jobs(folder, every):
    done = run(folder, "--set=job=sac", script=START + TURNS.format(every=every))
    for number, job in enumerate(["sac", "sac-Sequential"]):
        rows = [row for row in steps(folder) if row["job"] == job]
        assert_matches(rows, printed(done, f"turn{number}"))
    assert verdicts(folder) == ["finished"] * 2


def test_optimizers_that_share_a_loss_are_one_job(folder):
    body = """
optimizers = [torch.optim.SGD(model[i].parameters(), 0.01) for i in (0, 2)]
for step in range(6):
    (loss := loss_of(model)).backward()
    print("step", loss.item(), norm_of(model.parameters()))
    for optimizer in optimizers[: 1 + (step > 2)]:
        optimizer.step()
    model.zero_grad()
"""
    done = run(folder, script=START + body)
    assert_matches(steps(folder), printed(done, "step"))


@pytest.mark.parametrize("flags", [(), ("--stop-on=critical",)])
def test_gradients_that_are_averaged_by_hand(folder, flags):
    body = """
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(6):
        (loss := loss_of(model)).backward()
        for each in (loss.detach(), *(each.grad.data for each in model.parameters())):
            dist.all_reduce(each)
            each /= 2
        rank or print("step", loss.item(), norm_of(model.parameters()))
        clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
    """
    done = run(folder, *flags, script=START + on_two_ranks(folder, body))
    assert_matches(steps(folder), printed(done, "step"))
    assert verdicts(folder) == ["finished"] and "not seen" not in done.stderr


@pytest.mark.parametrize("wraps", [False, True])
def test_local_sgd_has_the_ranks_own_norms_and_no_page(folder, wraps):
    body = f"""
    import contextlib
    net = nn.parallel.DistributedDataParallel(model) if {wraps} else model
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(103):
        with getattr(net, "no_sync", contextlib.nullcontext)():
            (loss := loss_of(net)).backward()
        sums = [None, None]
        dist.all_gather_object(sums, (loss.item(), norm_of(model.parameters())))
        rank or print("step", *sums[0], *sums[1])
        optimizer.step()
        optimizer.zero_grad()
    """
    done = run(folder, script=START + on_two_ranks(folder, body))
    true = [((a + c) / 2, math.hypot(b, d) / 2**0.5) for a, b, c, d in printed(done, "step")]
    assert_matches(steps(folder), true)
    assert "not seen the averaged gradient" in done.stderr and verdicts(folder) == ["unsure"]
    assert [(it["kind"], it["severity"]) for it in incidents(folder)] == [
        ("replica_mismatch", "warning")
    ]


def test_all_ranks_stop_for_a_nan_that_their_optimizer_will_spread(folder):
    body = """
    class Averaging(torch.optim.SGD):
        def step(self):
            for each in model.parameters():
                dist.all_reduce(each.grad)
            super().step()
    optimizer = Averaging(model.parameters(), 0.01)
    for step in range(9):
        loss_of(model, bad=(rank, step) == (1, 5)).backward()
        optimizer.step()
        optimizer.zero_grad()
        rank or print("step", step, flush=True)
    """
    done = run(folder, "--stop-on=critical", script=START + on_two_ranks(folder, body))
    assert done.returncode == 93 and max(printed(done, "step")) == [4]
    (found,) = incidents(folder)
    assert (found["severity"], found["first_step"], found["origin"]["ranks"]) == (
        "critical",
        5,
        [1],
    )


def test_a_pipeline_schedule(folder):
    body = """
    from torch.distributed import pipelining
    part, example = model[2 * rank :][:2], torch.zeros(4, 4 + 4 * rank)
    old = {"input_args": example} if torch.__version__ < "2.7" else {}
    stage = pipelining.PipelineStage(part, rank, 2, torch.device("cpu"), **old)
    schedule = pipelining.ScheduleGPipe(stage, 4, loss_fn=nn.functional.mse_loss)
    optimizer = torch.optim.SGD(part.parameters(), 0.01)
    for step in range(5):
        losses = []
        if rank == 0:
            schedule.step(torch.randn(16, 4))
        else:
            schedule.step(target=torch.ones(16, 1), losses=losses)
        square = torch.tensor(norm_of(part.parameters()) ** 2)
        dist.all_reduce(square)
        share = 4 if hasattr(schedule, "scale_grads") else 1
        rank and print("step", sum(losses).item() / share, square.sqrt().item())
        optimizer.step()
        optimizer.zero_grad()
    """
    done = run(folder, script=START + on_two_ranks(folder, body))
    assert_matches(steps(folder), printed(done, "step"))
    assert verdicts(folder) == ["finished"]


def test_a_pipeline_written_by_hand(folder):
    body = """
    part, passed = model[2 * rank :][:2], torch.zeros(16, 8)
    optimizer = torch.optim.SGD(part.parameters(), 0.01)
    for step in range(5):
        if rank == 0:
            dist.send((hidden := part(torch.randn(16, 4))).detach(), 1)
            dist.recv(passed, 1)
            hidden.backward(passed)
        else:
            dist.recv(passed, 0)
            (loss := part(hidden := passed.clone().requires_grad_()).square().mean()).backward()
            dist.send(hidden.grad, 0)
        dist.all_reduce(square := torch.tensor(norm_of(part.parameters()) ** 2))
        rank and print("step", loss.item(), square.sqrt().item())
        optimizer.step()
        optimizer.zero_grad()
    """
    done = run(folder, "--set=timeout=3", script=START + on_two_ranks(folder, body))
    true, (first, *rest) = printed(done, "step"), steps(folder)
    assert first["grad_norm"] is None
    assert_matches([first | {"grad_norm": true[0][1]}, *rest], true)
    assert verdicts(folder) == ["finished"]


@pytest.mark.parametrize(("ending", "verdict"), [("pass", "finished"), ("1 / 0", "crashed")])
def test_a_ray_train_worker_ends_with_its_function(folder, ending, verdict):
    """Ray's runner catches the function's exception, and its worker is then killed."""
    runner = folder / "ray/train/v2/_internal/execution/worker_group/thread_runner.py"
    runner.parent.mkdir(parents=True)
    runner.write_text(
        "from concurrent.futures import ThreadPoolExecutor\n"
        "class ThreadRunner:\n"
        "    def run(self, target): ThreadPoolExecutor().submit(target).exception()\n"
    )
    body = f"""
import os
from ray.train.v2._internal.execution.worker_group.thread_runner import ThreadRunner
def train():
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(3):
        optimizer.zero_grad(); loss_of(model).backward(); optimizer.step()
    {ending}
ThreadRunner().run(train)
os._exit(0)
"""
    run(folder, script=START + body)
    assert len(steps(folder)) == 3 and verdicts(folder) == [verdict]
