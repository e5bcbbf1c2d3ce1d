"""Loops that are not tidy: attaching is right about them, or says why it is not."""

import re
import textwrap

import pytest

from harness.attaching import START, incidents, kinds, on_two_ranks, run, steps
from harness.ranks import needs_fsdp2

CHUNKED = """
import torch
class Tie(torch.autograd.Function):
    @staticmethod
    def forward(context, hidden, gradient, total):
        context.gradient = gradient
        return total.clone()
    @staticmethod
    def backward(context, _):
        return context.gradient, None, None
model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(3):
    whole = 0
    for part in range(2):
        hidden = model[0](torch.randn(4, 2))
        leaf, total = hidden.detach().requires_grad_(), 0
        for chunk in leaf.chunk(2):
            loss = model[1](chunk).square().sum()
            loss.backward()
            total += loss.detach()
        extra = 5 * (step == 2)  # A sum that is not that of the chunks.
        Tie.apply(hidden, leaf.grad, total + extra).backward()
        whole += total + (total + extra if extra else 0)
    print(float(whole))
    optimizer.step()
    optimizer.zero_grad()
"""


def test_a_chunked_loss_counts_once(folder):
    true = list(map(float, run(folder, script=CHUNKED).stdout.split()))
    assert len(true) == 3
    assert [row["loss"] for row in steps(folder)] == pytest.approx(true, rel=1e-5)


@pytest.mark.parametrize("seen", [0, 3])
def test_steps_that_cannot_be_seen_are_no_all_clear(folder, seen):
    """As when a CUDA graph takes over after a few steps."""
    script = f"""
import torch
model = torch.nn.Linear(2, 1, bias=False)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(30):
    loss = model(torch.ones(2)).sum()
    if step < {seen}:
        loss.backward()
    else:
        (model.weight.grad,) = torch.autograd.grad(loss, model.weight)
    optimizer.step()
    optimizer.zero_grad()
"""
    done = run(folder, script=script)
    assert done.returncode == 0 and "unwatched: its optimizer goes on" in done.stderr
    assert kinds(folder) == ["unwatched"], done.stderr


def train(folder, body, before="", count=30, held="model", flags=()):
    script = f"{START}optimizer = torch.optim.SGD({held}.parameters(), 0.01)\n{before}\n"
    done = run(folder, *flags, script=f"{script}for step in range({count}): {body}")
    assert done.returncode == 0, done.stderr
    return done


STEP = "optimizer.zero_grad(); loss_of(model).backward(); optimizer.step()"


@pytest.mark.parametrize(
    ("hook", "clips"),
    [
        ("register_hook(lambda grad: grad.clamp(-0.01, 0.01))", True),
        ("register_post_accumulate_grad_hook(lambda it: [it.grad.data.mul_(0.1), None][1])", True),
        ("register_hook(lambda grad: grad.clamp(-1e9, 1e9))", False),
        ("register_hook(lambda grad: None)", False),
    ],
)
def test_a_norm_that_a_hook_has_clipped_is_never_reported(folder, hook, clips):
    train(folder, STEP, f"model[0].weight.{hook}")
    assert [row["grad_norm"] is None for row in steps(folder)] == [clips] * 30
    assert kinds(folder) == ["unwatched"] * clips


def test_a_hook_that_is_added_late_is_seen_at_once(folder):
    hook = "step == 25 and model[0].weight.register_hook(lambda grad: grad / 10); "
    train(folder, hook + STEP)
    assert [row["grad_norm"] is None for row in steps(folder)] == [False] * 25 + [True] * 5


@pytest.mark.parametrize(
    ("repair", "is_sound"),
    [
        ("each.grad.nan_to_num_(0, 0, 0)", True),
        ("each.grad.data.nan_to_num_(0, 0, 0)", True),
        ("each.grad = torch.where(each.grad.isfinite(), each.grad, 0)", True),
        ("each.grad.clamp_(-1, 1)", False),
        ("each is model.bias or each.grad.nan_to_num_(0, 0, 0)", False),
    ],
)
def test_gradients_that_the_script_repairs_are_no_reason_to_stop(folder, repair, is_sound):
    script = f"""
import torch
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(12):
    model(torch.full((2,), torch.nan if step == 5 else 1.0)).square().sum().backward()
    for each in model.parameters():
        {repair}
    optimizer.step()
    optimizer.zero_grad()
print(all(each.isfinite().all() for each in model.parameters()))
"""
    done = run(folder, "--stop-on=critical", script=script)
    assert (done.returncode, done.stdout) == ((0, "True\n") if is_sound else (93, ""))
    found = [(each["kind"], each["severity"], each["first_step"]) for each in incidents(folder)]
    assert found == [("overflow", "warning" if is_sound else "critical", 5)]


def test_a_loss_has_the_weight_that_backward_was_given(folder):
    body = "loss = loss_of(model); loss.backward(torch.tensor(-2.0)); print(-2 * loss.item());"
    done = train(folder, body + "optimizer.step(); optimizer.zero_grad()", count=3)
    true = list(map(float, done.stdout.split()))
    assert [row["loss"] for row in steps(folder)] == pytest.approx(true, rel=1e-5)


@pytest.mark.parametrize(("owner", "bad"), [("model", False), ("optimizer", True)])
def test_gradients_that_are_thrown_away(folder, owner, bad):
    body = f"{owner}.zero_grad(); loss_of(model, {bad} and step == 7).backward();"
    body += f"{owner}.zero_grad(); loss = loss_of(model); loss.backward(); print(loss.item());"
    true = list(map(float, train(folder, body + "optimizer.step()").stdout.split()))
    assert [row["loss"] for row in steps(folder)] == pytest.approx(true, rel=1e-5)
    assert kinds(folder) == ["discarded_gradients"]


def test_clipping_after_each_micro_batch(folder):
    part = "loss_of(model).backward(); norm = clip_grad_norm_(model.parameters(), 0.1);"
    done = train(folder, f"optimizer.zero_grad(); {part * 3} print(norm.item()); optimizer.step()")
    true = list(map(float, done.stdout.split()))
    assert [row["grad_norm"] for row in steps(folder)] == pytest.approx(true, rel=1e-5)
    assert kinds(folder) == []


def test_gradients_that_are_cleared_with_no_update_are_a_skipped_step(folder):
    body = "optimizer.zero_grad(); [loss_of(model, step == 5).backward() for _ in range(4)];"
    train(folder, body + "step == 5 or optimizer.step()")
    assert [row["applied"] for row in steps(folder)] == [step != 5 for step in range(30)]
    assert [(each["kind"], each["first_step"]) for each in incidents(folder)] == [("overflow", 5)]


def test_optimizers_that_step_inside_backward(folder):
    before = """
    del optimizer
    optimizers = {each: torch.optim.Adam([each]) for each in model.parameters()}
    def apply(each):
        optimizers[each].step()
        optimizers[each].zero_grad()
    for each in optimizers:
        each.register_post_accumulate_grad_hook(apply)
    """
    train(folder, "loss_of(model, step == 20).backward()", textwrap.dedent(before))
    assert len(steps(folder)) == 30
    assert [each["first_step"] for each in incidents(folder) if each["kind"] == "overflow"] == [20]


def test_gradients_that_pile_up_outside_the_optimizer_are_no_explosion(folder):
    train(folder, STEP, count=3000, held="model[2]", flags=["--stop-on=critical"])
    assert steps(folder)[-1]["grad_norm"] > 1e4 and kinds(folder) == ["stuck_weights"]


@pytest.mark.parametrize("fails", [False, True])
def test_training_in_a_forked_process(folder, fails):
    script = f"""{START}
def work():
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(5): {STEP}
    assert not {fails}, "planted"
import multiprocessing
child = multiprocessing.get_context("fork").Process(target=work)
child.start()
child.join()
"""
    run(folder, script=script)
    assert len(steps(folder)) == 5 and kinds(folder) == ["crash"] * fails


RANKS = """
import contextlib, torch.distributed as dist
def work(rank):
    dist.init_process_group("gloo", "file://{folder}/meeting", rank=rank, world_size=2)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    if rank == 0 and {case!r} == "summary":
        model(torch.ones(4))
    wrapped = nn.parallel.DistributedDataParallel(model)
    joins = {case!r} == "join"
    with wrapped.join() if joins else contextlib.nullcontext():
        for step in range(6 - 3 * rank * joins):
            optimizer.zero_grad()
            loss_of(wrapped).backward()
            if not joins:
                dist.barrier()
            optimizer.step()
            if (rank, step, {case!r}) == (0, 2, "saliency"):
                loss_of(model).backward()
            if (rank, step, {case!r}) == (0, 2, "probe"):
                probe = nn.Linear(4, 1)
                own = torch.optim.SGD(probe.parameters())
                loss_of(probe).backward()
                own.step()
torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
"""


@pytest.mark.parametrize("case", ["join", "summary", "saliency", "probe"])
def test_ranks_that_do_not_all_do_the_same(folder, case):
    done = run(folder, script=START + RANKS.format(folder=folder, case=case))
    assert done.returncode == 0, done.stderr
    measured = [row["grad_norm"] is not None for row in steps(folder)]
    assert measured == [True] * 3 + [case != "join"] * 3
    assert kinds(folder) == [] and ("did not all call" in done.stderr) == (case == "probe")


def test_a_parameter_that_is_averaged_by_hand_is_no_mismatch(folder):
    body = """
    wrapped, heat = nn.parallel.DistributedDataParallel(model), nn.Parameter(torch.ones(()))
    optimizer = torch.optim.SGD([*model.parameters(), heat], 0.001)
    for step in range(6):
        (loss_of(wrapped) * heat).backward()
        dist.all_reduce(heat.grad)
        optimizer.step()
        optimizer.zero_grad()
    """
    script = START + on_two_ranks(folder, body)
    done = run(folder, "--stop-on=critical", script=script)
    assert done.returncode == 0, done.stderr
    assert len(steps(folder)) == 6 and kinds(folder) == []
    assert 'not seen the averaged gradient: each rank has its own for "parameter_' in done.stderr


@needs_fsdp2
def test_the_loss_under_fsdp2_is_that_of_all_micro_batches(folder):
    body = """
    from torch.distributed.fsdp import fully_shard
    fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    for step in range(4):
        total = torch.zeros(())
        for part in range(3):
            model.set_requires_gradient_sync(step < 2 or part == 2)
            (loss := loss_of(model)).backward()
            total += loss.detach() / 2
        dist.all_reduce(total)
        rank or print("loss", float(total))
        optimizer.step()
        optimizer.zero_grad()
    """
    done = run(folder, script=START + on_two_ranks(folder, body))
    true = list(map(float, re.findall(r"loss (\S+)", done.stdout)))
    assert len(true) == 4 and kinds(folder) == [], done.stderr
    assert [row["loss"] for row in steps(folder)] == pytest.approx(true, rel=1e-5)


def test_nobody_waits_for_a_rank_that_has_exited_before_its_first_pass(folder):
    script = f"""{START}
import os, sys, torch.distributed as dist
rank = int(os.fork() == 0)
dist.init_process_group("gloo", "file://{folder}/meeting", rank=rank, world_size=2)
wrapped = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
rank and sys.exit(3)
loss_of(wrapped).backward()
"""
    done = run(folder, script=script)
    assert done.returncode == 1 and "rank 1 has exited" in done.stderr, done.stderr
