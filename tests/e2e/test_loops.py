"""What must hold in any loop. GRADWATCH_LOOPS says how many to try."""

import math
import os
import subprocess
import sys

import pytest
import torch

from e2e import uneven_loops
from harness import ROOT, printed_objects
from harness.daemon import strict_json
from harness.loops import Loop, Plan

LOOPS = int(os.environ.get("GRADWATCH_LOOPS", "100"))
AT_A_TIME = 50
UNEVEN_LOOPS = int(os.environ.get("GRADWATCH_LOOPS", "24"))


def check_training(plan, watched):
    plain = Loop(plan).run()
    torch.testing.assert_close(watched.state(), plain.state(), rtol=0, atol=0, equal_nan=True)
    missed = unmeasured(plan, watched)
    for step, (norm, true) in watched.norms.items():
        expected = math.inf if not true < math.inf else math.nan if step in missed else true
        assert norm == pytest.approx(expected, rel=1e-5, nan_ok=True), step


def new_parameters(plan):
    """The steps in which the model has a parameter that it did not have before."""
    heads = {step for step, event in plan.events.items() if event == "new head"}
    groups = sorted(step for step, event in plan.events.items() if event == "new group")
    return {plan.lazy_from, *heads, *groups[:1]}


def unmeasured(plan, watched):
    """An optimizer that steps in the backward pass takes gradients unseen after any change."""
    steps = {0, plan.restart_at, *new_parameters(plan), *watched.reordered}
    return steps & set(range(plan.steps)) if plan.update == "in backward" else set()


def check_answers(plan, watched, incidents, verdict):
    crashes = [each["first_step"] for each in incidents if each["kind"] == "crash"]
    ends = [plan.restart_at, plan.steps if plan.ending is MemoryError else None]
    assert crashes == [step for step in ends if step is not None]
    critical = [i for i in incidents if i["severity"] == "critical" and i["kind"] != "crash"]
    harmed = not all(watched.sound.values())
    assert bool(critical) == harmed
    for incident in critical:
        assert watched.sound[incident["last_clean_step"]]
    if harmed:
        assert verdict == "diverged"
    else:
        words = {None: "finished", MemoryError: "crashed", KeyboardInterrupt: "interrupted"}
        missed = {step for step in unmeasured(plan, watched) if step >= (plan.restart_at or 0)}
        blind = any({n + 1, n + 2} <= missed for n in missed) and plan.ending is not MemoryError
        assert verdict == ("unwatched" if blind else words[plan.ending])

    overflows = [each for each in incidents if each["kind"] == "overflow"]
    for each in [each for each in overflows if "an evaluation" in each["message"]]:
        assert each["severity"] == "warning" and each["origin"]["tensor"] == "input"
        assert "evaluate" in {plan.events.get(each["first_step"] + later) for later in (0, 1)}
        overflows.remove(each)
    if plan.fault is None:
        assert overflows == []
        return
    step, _, module, phase = plan.fault
    origins = [(i["first_step"], i["origin"]["tensor"], i["origin"]["phase"]) for i in overflows]
    assert (step, module, phase) in origins and origins[0][0] == step
    # A new parameter can make the loss jump. A NaN right after that is the same episode.
    jumps = {each - 1 for each in new_parameters(plan) if each < step}
    assert {each["last_clean_step"] for each in critical} <= {step - 1, *jumps}


@pytest.mark.parametrize("first", range(0, LOOPS, AT_A_TIME))
def test_random_loops(daemon, first):
    failures = []
    for seed in range(first, min(first + AT_A_TIME, LOOPS)):
        plan, job = Plan.draw(seed), f"loop-{seed}"
        try:
            watched = Loop(plan, job).run()
            check_training(plan, watched)
            incidents = strict_json(daemon.run("incidents", "--json", "--job", job))
            check_answers(plan, watched, incidents, daemon.steps("--job", job)[-1]["verdict"])
        except Exception as error:  # noqa: BLE001
            failures.append(f"{plan}\n{error!r}")
    assert not failures, "\n\n".join(failures)


def run_uneven(how, folder, seeds):
    """By seed: each rank's status, and its weights and true norm after each step."""
    attach = str(int(how == "attached"))
    done = subprocess.run(
        [sys.executable, uneven_loops.__file__, how, folder, str(seeds.start), str(seeds.stop)],
        env=os.environ | {"PYTHONPATH": f"{ROOT}/tests", "GRADWATCH_ATTACH": attach},
        stdout=subprocess.PIPE,
        check=True,
    )
    return {each["seed"]: each for each in printed_objects(done.stdout.decode())}


@pytest.mark.parametrize("first", range(0, UNEVEN_LOOPS, AT_A_TIME))
def test_random_loops_in_which_one_rank_acts_alone(daemon, folder, first):
    seeds = range(first, min(first + AT_A_TIME, UNEVEN_LOOPS))
    bare = run_uneven("bare", folder, seeds)
    ours = run_uneven("watched", folder, seeds) | run_uneven("attached", folder, seeds)
    for seed in seeds:
        plan = uneven_loops.Plan.draw(seed)
        context = seed, plan, (folder / f"{plan.how}-{seed}.log").read_text()
        assert ours[seed] == bare[seed], context
        assert any(bare[seed]["statuses"]) == bool(plan.ending), context
        if not plan.ending:
            norms = [row["grad_norm"] for row in daemon.steps("--job", f"loop-{seed}")]
            true = [norm for _, norm in bare[seed]["steps"][0]]
            assert norms == pytest.approx(true, rel=1e-5), context
