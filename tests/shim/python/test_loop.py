"""The Loop, by tables of events. No PyTorch and no daemon take part."""

import pytest

from gradwatch._core import Outcome
from gradwatch._torch.loop import Loop


class Rows:
    """Each is named for its pass: `f0` is the first one's output, and `b0` its gradient."""

    def __init__(self):
        self.names = []

    def rows(self):
        return len(self.names)

    def discard(self, first, end, backward):
        for i in range(first, end):
            if self.names[i].startswith("b" if backward else "f"):
                self.names[i] = ""


class Player:
    """With `attached` the Loop ends the steps, and otherwise the event `step` does."""

    def __init__(self, attached, alone=True):
        self.rows = Rows()
        self.loop = Loop(self.rows, alone)
        self.loop.sees_updates = True
        self.loop.ends_step = self.step if attached else None
        self.passes, self.steps, self.outcomes = [], [], []

    def forward(self, compiled=False):
        self.loop.forward(compiled)
        self.rows.names.append(f"f{len(self.passes)}")
        self.passes.append(self.loop.passes[-1])
        self.passes[-1].awaits_gradient = True

    def compiled(self):
        self.forward(compiled=True)

    def backward(self):
        self.rows.names.append(f"b{len(self.passes) - 1}")
        self.loop.gradient(self.passes[-1])
        self.loop.backward_ended(left_gradients=True)
        self.loop.is_open = self.loop.ends_step is not None
        self.loop.reading = "a vote" if self.loop.is_open else None

    def aside(self):
        """A pass that only this rank makes."""
        self.forward()
        self.backward()
        self.loop.reading = None

    def free(self):
        self.loop.freed(self.passes[-1])

    def clear(self):
        self.loop.cleared()

    def pause(self):
        self.loop.paused = True

    def rival(self):
        self.loop.shares_passes = True

    def unscale(self):
        self.loop.used()

    def skip(self):
        self.loop.skip()

    def begin(self):
        self.loop.begin_update(has_closure=True)

    def end(self, outcome=Outcome.applied):
        self.loop.used()
        self.loop.any_update()
        self.loop.end_update(outcome)

    def update(self):
        self.loop.used()
        self.loop.begin_update(has_closure=False)
        self.end()

    def empty(self):
        """An update with no gradients."""
        self.end(Outcome.skipped)

    def step(self):
        self.loop.leave_out_dropped()
        self.steps.append(" ".join(filter(None, self.rows.names)))
        self.rows.names = []
        self.outcomes.append(self.loop.end_step())

    def play(self, events):
        for event in events.replace("pass", "forward backward").split():
            getattr(self, event)()
        outcomes = [*self.outcomes, self.loop.outcome][1:]
        return [f"{rows}: {each.name}" for rows, each in zip(self.steps, outcomes, strict=True)]


@pytest.mark.parametrize(
    ("events", "steps"),
    [
        ("pass step update clear", ["f0 b0: applied"]),
        ("pass pass step update", ["f0 b0 f1 b1: applied"]),
        ("pass step clear pass step update", ["f0 b0: skipped", "f1 b1: applied"]),
        ("pass step empty", ["f0 b0: skipped"]),
        ("pass step update empty", ["f0 b0: applied"]),
        ("pass step skip update", ["f0 b0: skipped"]),
        ("forward free pass step update", ["f1 b1: applied"]),
        ("pass forward free pass step update", ["f0 b0 f2 b2: applied"]),
        ("pass clear pass step update", ["f1 b1: applied"]),
        ("pass forward clear backward step update", ["f1 b1: applied"]),
        ("forward forward step", ["f0 f1: skipped"]),
        ("begin pass step end", ["f0 b0: applied"]),
        ("begin pass step pass step end", ["f0 b0: unknown", "f1 b1: applied"]),
    ],
)
def test_a_loop_that_ends_its_own_steps(events, steps):
    assert Player(attached=False).play(events) == steps


@pytest.mark.parametrize(
    ("events", "steps"),
    [
        ("clear pass update", ["f0 b0: applied"]),
        ("pass pass unscale update clear", ["f0 b0 f1 b1: applied"]),
        ("pass update update", ["f0 b0: applied"]),
        ("update clear forward", []),
        ("pass unscale clear pass unscale update", ["f0 b0: skipped", "f1 b1: applied"]),
        (
            "pass update pass clear pass update",
            ["f0 b0: applied", "f1 b1: skipped", "f2 b2: applied"],
        ),
        ("pass clear pass update pass clear pass update", ["f1 b1: applied", "f3 b3: applied"]),
        ("pass update aside clear pass update", ["f0 b0: applied", "f2 b2: applied"]),
        ("begin pass clear pass clear pass end", ["f2 b2: applied"]),
        ("rival pass update pass clear pass update", ["f0 b0: applied", "f2 b2: applied"]),
    ],
)
def test_a_loop_that_is_attached_to(events, steps):
    assert Player(attached=True).play(events) == steps


def test_a_rank_that_alone_skips_the_first_step_counts_as_the_others_do():
    skips = Player(attached=True, alone=False).play("pass clear pass update")
    assert skips == ["f0 b0: skipped", "f1 b1: applied"]


@pytest.mark.parametrize(
    ("events", "dropped", "guesses"),
    [
        ("forward free forward free forward free", 3, False),
        ("forward free pass free forward", 0, False),
        ("forward free forward free step", 0, False),
        ("pause forward free forward free", 0, False),
        ("pass clear pass clear", 2, False),
        ("compiled compiled compiled", 2, True),
    ],
)
def test_passes_that_are_dropped_in_a_row_are_counted(events, dropped, guesses):
    player = Player(attached=False)
    player.play(events)
    assert (player.loop.dropped_in_a_row, player.loop.guesses) == (dropped, guesses)


def test_a_step_keeps_a_limited_number_of_passes():
    player = Player(attached=False)
    player.play("forward " * 5000)
    assert len(player.loop.passes) == 4096
