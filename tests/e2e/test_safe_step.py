"""Every view and message gives an attempt's one safe step."""

import contextlib
import re

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel as DDP

import gradwatch
from harness import eventually, wire
from harness.daemon import Daemon, strict_json
from harness.daemon import gradwatch as command
from harness.models import Model, at, batch, break_backward, loss_of, train
from harness.monitoring import Receiver
from harness.ranks import Ranks


def steps_called_safe(text):
    return {int(n) for n in re.findall(r"(?:restart from|the weights after) step (\d+)", text)}


def loss_at(step):
    return (2 if step < 300 else 7) + step * 7 % 5 / 100


def test_a_loss_that_jumps_at_300_and_is_nan_from_480(folder):
    steps = [wire.step(n, loss=loss_at(n), bad=True if n >= 480 else None) for n in range(520)]
    with Receiver() as hook, Daemon(folder, "--webhook", hook.url) as daemon:
        with wire.Stream(daemon.address) as stream:  # The job is then killed.
            stream.send(hello=wire.hello(), steps=steps)
        eventually(lambda: len(hook.posts) == 3)
        incidents = daemon.incidents()
        texts = [daemon.run("explain", each["id"]) for each in incidents]
        texts += [daemon.run("incidents"), daemon.get("/"), daemon.log.read_text()]
    assert [each["kind"] for each in incidents] == ["divergence", "overflow", "rank_lost"]
    (safe,) = {each["last_clean_step"] for each in incidents + hook.posts}
    assert 250 < safe < 300
    for text in texts + [post["text"] for post in hook.posts]:
        assert steps_called_safe(text) == {safe}


def test_the_same_in_a_log_that_is_then_resumed_too_late():
    rows = [f"{n},{'nan' if n >= 480 else loss_at(n)}" for n in (*range(520), *range(501, 510))]
    done = command("replay", "-", "--json", input="\n".join(["step,loss", *rows, ""]))
    incidents = strict_json(done.stdout)
    assert [each["attempt"] for each in incidents] == ["1", "1", "2", "2"]
    ((safe, attempt),) = {(i["last_clean_step"], i["last_clean_attempt"]) for i in incidents}
    assert 250 < safe < 300 and attempt == "1"


def test_a_log_of_the_loss_alone_does_not_call_the_weights_unharmed():
    rows = [f"{n},{'nan' if n >= 50 else loss_at(n)}" for n in range(60)]
    done = command("replay", "-", "--json", input="\n".join(["step,loss", *rows, ""]))
    (incident,) = strict_json(done.stdout)
    assert "not harmed" not in incident["message"]
    assert steps_called_safe(incident["message"]) == {48}


def test_a_resume_from_diverged_weights_is_pointed_back_and_a_good_one_is_said_to_be_good(daemon):
    def attempt(name, numbers, loss):
        steps = [wire.step(i, step=n, loss=loss(n)) for i, n in enumerate(numbers)]
        with wire.Stream(daemon.address) as stream:
            stream.send(hello=wire.hello(attempt=name.encode()), steps=steps, goodbye={})

    attempt("first", range(400), loss_at)
    attempt("late", range(351, 400), loss_at)
    first, late = daemon.incidents()
    assert (late["kind"], late["attempt"], late["first_step"]) == ("divergence", "late", 351)
    assert (late["last_clean_step"], late["last_clean_attempt"]) == (
        first["last_clean_step"],
        "first",
    )
    attempt("good", range(251, 290), loss_at)
    assert re.match(
        r"job: finished .*attempt good\)\n.*about an earlier one", daemon.run("explain")
    )


@pytest.mark.parametrize("daemon_restarts", [False, True])
def test_a_resume_from_a_poisoned_checkpoint_gets_the_earlier_attempts(daemon, daemon_restarts):
    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for steps in (range(12), range(12, 15), range(15, 18)):
        if daemon_restarts:
            daemon.stop()
            daemon.start()
        with gradwatch.Watch(model, optimizer) as watch:
            train(model, optimizer, watch, steps, fault=at(7, break_backward, model.blocks[1].up))
    incidents = daemon.incidents()
    first = incidents[0]["attempt"]
    assert len({each["attempt"] for each in incidents}) == 3
    assert {(i["last_clean_step"], i["last_clean_attempt"]) for i in incidents} == {(6, first)}
    daemon.stop()
    for text in (daemon.run("explain"), daemon.log.read_text()):
        assert f"restart from step 6 of attempt {first} or earlier" in text
        assert steps_called_safe(text) == {6}


def drifting_and_then_unwatched(rank):
    model = DDP(Model())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with gradwatch.Watch(model, optimizer, every={"param": 5}) as watch:
        train(model, optimizer, watch, 7, rank)
        model.module.head.bias.data[0] += rank
        train(model, optimizer, watch, range(7, 12), rank)
        if rank == 1:
            watch._session.readers.fail(MemoryError("planted"))
        train(model, optimizer, watch, range(12, 50), rank)


def test_a_mismatch_stays_open_when_one_ranks_collection_fails(daemon):
    with Ranks(drifting_and_then_unwatched, 2) as ranks:
        ranks.results()
    incident, unwatched = daemon.incidents()
    assert unwatched["kind"] == "unwatched"
    assert (incident["kind"], incident["open"]) == ("replica_mismatch", True)
    assert incident["last_clean_step"] == 4
    assert daemon.steps()[-1]["verdict"] == "diverged"


@pytest.mark.parametrize("bad_rows", [15, 25])
def test_a_trainers_log_that_ends_in_a_loss_of_zero_and_no_norm(bad_rows):
    rows = [f"{n},2,1" if n < 60 else f"{n},0.0,NaN" for n in range(60 + bad_rows)]
    done = command("replay", "-", "--json", input="\n".join(["step,loss,grad_norm", *rows, ""]))
    (incident,) = strict_json(done.stdout)
    assert incident["severity"] == "critical"
    assert steps_called_safe(incident["message"]) == {59}


@pytest.mark.parametrize(("used_again_at", "first"), [(17, 17), (None, 19)])
def test_a_bad_row_that_lay_unused_may_be_as_old_as_the_last_reading(daemon, used_again_at, first):
    model = torch.nn.Embedding(5, 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with gradwatch.Watch(model, optimizer, every={"param": 10}) as watch:
        for step in range(19):
            loss = model(torch.tensor([0, 4 if step == used_again_at else 1])).square().sum()
            loss.backward()
            watch.step(loss, step)
            optimizer.step()
            optimizer.zero_grad()
            if step == 12:
                model.weight.data[4] = torch.nan
    (incident,) = daemon.incidents()
    assert (incident["first_step"], incident["last_clean_step"]) == (first, 9)


@pytest.mark.parametrize("crashes", [False, True])
def test_a_last_update_that_ruins_the_weights(daemon, crashes):
    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with contextlib.suppress(MemoryError), gradwatch.Watch(model, optimizer) as watch:
        train(model, optimizer, watch, 5)
        optimizer.param_groups[0]["lr"] = torch.inf
        train(model, optimizer, watch, range(5, 6))
        if crashes:
            raise MemoryError
    assert daemon.steps()[-1]["verdict"] == "diverged"
    assert [each["last_clean_step"] for each in daemon.incidents()] == [4] * (1 + crashes)


@pytest.mark.parametrize("forgets_at", [None, 9])
@pytest.mark.parametrize("how", ["no step", "no gradients"])
def test_steps_that_the_loop_skips_by_hand_are_one_incident_and_no_harm(daemon, how, forgets_at):
    model = Model()
    optimizer = torch.optim.Adam(model.parameters())
    with gradwatch.Watch(model, optimizer) as watch:
        for step in range(12):
            with break_backward(model.blocks[1], torch.nan if step in (5, 7, 9) else 0):
                loss_of(model, batch(step)).backward()
            if not watch.step(step=step).overflow or step == forgets_at:
                optimizer.step()
            elif how == "no gradients":
                optimizer.zero_grad()
                optimizer.step()
            optimizer.zero_grad()
    skipped, *applied = daemon.incidents()
    assert "the update was skipped" in skipped["message"] and not skipped["open"]
    assert [steps_called_safe(each["message"]) for each in applied] == ([{8}] if forgets_at else [])
    assert daemon.steps()[-1]["verdict"] == ("diverged" if forgets_at else "recovered")
