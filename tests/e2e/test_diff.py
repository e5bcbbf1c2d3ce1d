"""`gradwatch diff`."""

import copy
import json
import random

import pytest
import torch
import torch.nn.functional as F

import gradwatch
from harness import ROOT
from harness.daemon import Daemon, refusal
from harness.daemon import gradwatch as command
from harness.models import Model, batch, loss_of
from harness.ranks import run_ranks


def diff(*arguments):
    done = command("diff", *arguments, "--json", check=False)
    found = json.loads(done.stdout)
    assert done.returncode == (0 if found["equal"] else 1)
    return found


def with_a_flipped_bit(tensor, element):
    flipped = tensor.detach().clone(memory_format=torch.contiguous_format)
    flipped.view(-1).view(torch.int32)[element] ^= 1
    return flipped


class Flip(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, element, forward):
        ctx.element, ctx.in_forward = element, forward
        return with_a_flipped_bit(x, element) if forward else x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad if ctx.in_forward else with_a_flipped_bit(grad, ctx.element), None, None


def plan_of(trial):
    """A step, a rank, a block, an element, and whether it is the block's output or its gradient."""
    return *map(random.Random(trial).randrange, (12, 2, 4, 384)), trial % 2 == 0


def trials(rank, count):
    for trial in (None, "again", *range(count)):
        bad_step, where, block, element, forward = (
            plan_of(trial) if isinstance(trial, int) else [None] * 5
        )
        net = Model()
        flips = []
        if where == rank:
            inner = net.blocks[block].forward
            # The observer's hook comes after the block's output, and before its input's gradient.
            net.blocks[block].forward = lambda x, inner=inner, flips=flips, forward=forward: (
                inner(x)
                if not flips
                else Flip.apply(inner(x), *flips.pop())
                if forward
                else inner(Flip.apply(x, *flips.pop()))
            )
        model = torch.nn.parallel.DistributedDataParallel(net)
        optimizer = torch.optim.Adam(net.parameters())
        with gradwatch.Watch(model, optimizer, job=f"trial-{trial}") as watch:
            for step in range(12):
                flips[:] = [(element, forward)] if step == bad_step else []
                loss = loss_of(model, batch(step, rank))
                loss.backward()
                watch.step(loss, step)
                optimizer.step()
                optimizer.zero_grad()


def attempts(daemon):
    return list(dict.fromkeys(row["attempt"] for row in daemon.steps()))


def test_one_flipped_bit_is_traced_to_its_step_rank_and_block(daemon):
    run_ranks(trials, 2, 20)
    clean, again, *flipped = attempts(daemon)
    assert diff(clean, again, "--data", daemon.data)["equal_steps"] == 12
    assert len(flipped) == 20
    for trial, attempt in enumerate(flipped):
        step, rank, block, _, forward = plan_of(trial)
        found = diff(clean, attempt, "--data", daemon.data)
        # What a block's backward pass gives is the gradient of the output before it.
        before = f"blocks.{block - 1}" if block else "embed"
        place = ("activation", f"blocks.{block}") if forward else ("activation_grad", before)
        assert [found[key] for key in ("step", "rank", "kind", "tensor", "cause")] == [
            step,
            rank,
            *place,
            None,
        ]


def run(daemon, steps, resume_at=None, loses=None, nudge_at=None):
    """Trains with dropout and a schedule, perhaps in two attempts."""
    saved = None
    for part in (range(resume_at), range(resume_at, steps)) if resume_at else (range(steps),):
        model = Model(depth=1)
        model.embed.register_forward_hook(lambda _, args, output: F.dropout(output, 0.1))
        optimizer = torch.optim.Adam(model.parameters())
        if saved:
            model.load_state_dict(saved["model"])
            if loses != "optimizer_state":
                optimizer.load_state_dict(saved["optimizer"])
            if loses != "rng":
                torch.set_rng_state(saved["rng"])
        with gradwatch.Watch(model, optimizer, address=daemon.address) as watch:
            for step in part:
                count = step - part.start if loses == "learning_rate" else step
                optimizer.param_groups[0]["lr"] = 1e-2 / (1 + count)
                if step == nudge_at:
                    model.head.bias.data[0] += 1e-4
                loss = loss_of(model, batch(step))
                loss.backward()
                watch.step(loss, step)
                optimizer.step()
                optimizer.zero_grad()
        saved = copy.deepcopy(
            {
                "model": model.state_dict(),
                "optimizer": optimizer.state_dict(),
                "rng": torch.get_rng_state(),
            }
        )


@pytest.mark.parametrize(
    ("loses", "step", "words"),
    [
        (None, None, "equal in the 30 steps"),
        ("rng", 17, "RNG state"),
        ("optimizer_state", 18, "optimizer's state"),
        ("learning_rate", 18, "scheduler's state"),
    ],
)
def test_it_names_what_a_resume_lost(folder, loses, step, words):
    with Daemon(folder / "a") as a, Daemon(folder / "b") as b:
        run(a, 30)
        run(b, 30, resume_at=17, loses=loses)
    for pair in ((a.data, b.data), (b.data, a.data)):
        found = diff(*pair)
        assert (found["step"], found["cause"]) == (step, loses)
    assert words in command("diff", a.data, b.data, check=False).stdout


def test_a_difference_is_dated_after_its_records_have_gone(folder):
    with Daemon(folder / "a") as a, Daemon(folder / "b") as b:
        run(a, 1200)
        run(b, 1200, nudge_at=333)
    found = diff(a.data, b.data)
    assert [found[key] for key in ("step", "rank", "kind", "tensor")] == [
        333,
        0,
        "activation",
        None,
    ]


def test_a_generator_that_is_not_used_is_no_cause(daemon):
    for seed in (0, 1):
        model = Model(depth=1)
        torch.manual_seed(seed)
        with gradwatch.Watch(model) as watch:
            for step in range(3):
                loss_of(model, batch(step // 2 * seed)).backward()
                watch.step()
    found = diff(*attempts(daemon), "--data", daemon.data)
    assert (found["step"], found["cause"]) == (2, None)


def test_what_cannot_be_compared_is_not_called_equal(daemon):
    for step in (1, 2):
        with gradwatch.Watch(Model()) as watch:
            watch.step(1.0, step)
    first, second = attempts(daemon)
    assert "no step number in common" in refusal("diff", first, second, "--data", daemon.data)
    assert "not a folder" in refusal("diff", first, "nowhere", "--data", daemon.data)
    assert command("diff", first, second, "--data", daemon.data, check=False).returncode == 2


def test_a_store_of_the_first_release_compares(folder):
    (store,) = {path.parent for path in (ROOT / "tests/fixtures/v1").rglob("gradwatch.db")}
    assert diff(store, store)["equal_steps"] > 0
