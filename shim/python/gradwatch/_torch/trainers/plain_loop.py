"""Follows a script's own loop, in which any call may be made on one rank alone.

The gradients are read when each backward pass ends, which is before any change to them. The ranks
vote there if that pass has reduced the gradients, since all of them are then sure to be there.
Where no pass does, each rank reports alone, and the daemon adds up their ballots.
"""

import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.nn.parallel import DistributedDataParallel

from gradwatch._core import Outcome, on_error
from gradwatch._rank.framework import Framework
from gradwatch._torch import private
from gradwatch._torch.model import devices, names
from gradwatch._torch.model.pieces import Piece
from gradwatch._torch.model.tensors import (
    any_gradient,
    gradient_of,
    leaves,
    local,
    parameters_of_all,
)
from gradwatch._torch.patches import Call
from gradwatch._torch.trainers.follower import Follower
from gradwatch._torch.trainers.hand_updates import HandUpdates
from gradwatch._torch.trainers.user_hooks import UserHooks
from gradwatch._torch.vote.tally import saw_nonfinite

_FIRST_STEPS = 20  # In which optimizers that take turns become jobs of their own.
_OWN_STEPS = 3
_UNREDUCED = "neither DDP nor FSDP has reduced a step's gradients (write a Watch of your own)"
CHANGED = "the gradients have been changed since the backward pass"


def _is_wrapper(module: nn.Module) -> bool:
    kinds = " ".join(kind.__name__ for kind in type(module).__mro__)
    return any(
        name in kinds for name in ("DistributedDataParallel", "FullyShardedDataParallel", "FSDP")
    )


def reducers(branch: names.Branch) -> Iterator[names.Branch]:
    """The outermost modules whose passes wait for the other ranks anyway."""
    if any(map(_is_wrapper, branch.layers)):
        yield branch
    elif inner := [each for child in branch.children for each in reducers(child)]:
        yield from inner
    elif branch.callable and any(
        hasattr(p, "device_mesh") for p in branch.layers[-1].parameters(recurse=False)
    ):
        yield branch


def _choose(left_out: set[int], lent: set[int], pieces: list[Piece]) -> list[Piece]:
    kept = (each for each in pieces if id(each.parameter) not in left_out)
    return [each.lent() if id(each.parameter) in lent else each for each in kept]


def _ids(optimizers: list[Any]) -> set[int]:
    return set(map(id, parameters_of_all(optimizers)))


class PlainLoop(Follower):
    """It leaves out the parameters of `others`, which are optimizers. If it `is_pipeline`, all
    ranks are at the end of each pass that is said to be the last."""

    def __init__(
        self,
        models: list[nn.Module],
        optimizers: list[Any],
        others: list[Any] | None = None,
        is_pipeline: bool = False,
        **options: Any,
    ) -> None:
        self._lent: set[int] = set()
        choose = functools.partial(_choose, _ids(others or []), self._lent)
        super().__init__(models, optimizers, framework=Framework(choose_pieces=choose), **options)
        session = self.session
        self.steps = 0
        self.optimizers = list(optimizers)  # Those whose updates end its steps.
        self.end_steps_with(self._end)
        finds = weakref.WeakMethod(self._find_update)
        session.loop.find_update = lambda: (find := finds()) and find()
        session.before_close.append(session.loop.catch_up)
        self._by_hand = HandUpdates()
        self._have_stepped: set[int] = set()  # The ids of optimizers.
        self._parts: Tensor | None = None  # The sum of the latest losses.
        self._marks: list[object] = []
        self._is_reducing = [False]  # The backward pass that is running.
        self._was_averaged = False  # By hand, since the gradients were read.
        self._own_steps = 0  # In a row, whose gradients were read before any averaging.
        self._hooks = UserHooks(session.patches, session.group.device)
        self._alone, self._is_pipeline = len(session.group.ranks) == 1, is_pipeline
        found = (
            []
            if self._alone
            else [each for model in models for each in reducers(names.tree(model))]
        )
        for branch in found:
            self._listen_to(branch)
        self._is_apart = self._votes_at_end = False
        session.shares_nans = not is_pipeline
        if not (self._alone or found or is_pipeline):
            # The ranks cannot vote, unless the user has asked them to act together.
            self._votes_at_end = bool(session.options.stop_on or self.options.skip_overflow)
            self._part()
            session.place(meets=True)

    def _part(self) -> None:
        """From now on, a pass that reduces nothing is read too."""
        self._is_apart = True
        self.session.layout.is_reduced = self.session.shares_nans = False
        alive = weakref.ref(self)

        def after_sum(call: Call) -> None:
            if (loop := alive()) and call.argument(0, "tensor").numel() > 1:
                loop._was_averaged = True  # noqa: SLF001

        def before_clip(call: Call) -> None:
            if loop := alive():
                loop._read_again()  # noqa: SLF001

        self.patch(dist.distributed_c10d, "all_reduce", after=after_sum, aliases=[dist])
        if hasattr(nn.utils.clip_grad, private.SORTS_FOR_CLIPPING):
            self.patch(nn.utils.clip_grad, private.SORTS_FOR_CLIPPING, before_clip)

    def _read_again(self) -> None:
        loop = self.session.loop
        if self._was_averaged and loop.reading is not None and loop.is_apart:
            self.session.read(loop.loss, votes=False)
            self._was_averaged, self._own_steps = False, -1

    def _listen_to(self, branch: names.Branch) -> None:
        """With a hook of its own, since a rank whose readers are off must still vote."""
        ddp = next(
            (each for each in branch.layers if isinstance(each, DistributedDataParallel)), None
        )
        is_reducing, fail = self._is_reducing, self.session.patches.fail

        def mark(gradients: object) -> None:
            is_reducing[0] = True

        def after(module: nn.Module, args: object, output: object) -> None:
            if not torch.compiler.is_compiling() and (
                ddp is None or ddp.require_backward_grad_sync
            ):
                with on_error(fail):
                    for node in (tensor.grad_fn for _, tensor in leaves(output)):
                        if node is not None:
                            node.register_prehook(mark)

        self.session.patches.after_forward(branch.layers[0], after)

    @property
    def parameters(self) -> list[Tensor]:
        if not self.optimizers:
            return [each.parameter for each in self.session.pieces if each.parameter.requires_grad]
        return parameters_of_all(self.optimizers)

    def add_optimizer(self, optimizer: Any) -> None:
        """It replaces those with which it shares a parameter."""
        ours, given = _ids([optimizer]), self.session.updates.optimizers
        kept = [each for each in given if ours.isdisjoint(_ids([each]))]
        self.optimizers = [*(each for each in self.optimizers if each in kept), optimizer]
        self.watch.set_optimizer([*kept, optimizer])

    def rivals_of(self, optimizer: Any) -> list[Any]:
        """It is about to step. If that is its first turn, with a loss of its own, these are the
        optimizers that have had none. Those that share a loss step after the same pass."""
        if id(optimizer) in self._have_stepped or self.steps > _FIRST_STEPS:
            return []
        first = [each for each in self.optimizers if id(each) in self._have_stepped]
        rest = [each for each in self.optimizers if each not in first]
        self._have_stepped.add(id(optimizer))
        is_turn = first and self.session.loop.is_open and _ids(first).isdisjoint(_ids(rest))
        return rest if is_turn else []

    def lend(self, optimizers: list[Any]) -> tuple[Tensor | None, str | None]:
        """To another job. Returns the latest pass's loss, and why its norm is lost, if it is."""
        session = self.session
        found = session.loop.loss, None if self._mark_gradients() == self._marks else CHANGED
        self.optimizers = [each for each in self.optimizers if each not in optimizers]
        self._lent |= _ids(optimizers)
        session.loop.shares_passes = True
        if not any_gradient(self.parameters):
            session.loop.cleared()
        session.place(meets=False)
        return found

    def join_step(self, loss: Tensor | None, blind: str | None) -> None:
        """For a job that begins at its first update, which all ranks have come to."""
        loop = self.session.loop
        loop.loss, loop.is_open = loss, True
        self.session.read(loss, votes=not self._is_apart, blind=blind)

    def _find_update(self) -> Outcome | None:
        if self.optimizers:
            return self.session.optimizer_steps.take_compiled_update()
        return self._by_hand.find()

    def _mark_gradients(self) -> list[object]:
        gradients = [each for each in map(gradient_of, self.parameters) if each is not None]
        with on_error(functools.partial(self.session.say.failure, "passes cannot be told apart")):
            return [(id(each), private.version(local(each))) for each in gradients]
        return [object() for _ in gradients]

    def before_backward(self) -> None:
        self.session.loop.catch_up()
        self.exit_if_stopped()
        self._is_reducing[0] = self._was_averaged = False
        self._marks = self._mark_gradients()
        if not self._marks and self.session.loop.is_open and self._alone:
            self.session.loop.cleared()
        if not self.optimizers:
            self._by_hand.before_backward(self.parameters, not self.session.loop.is_open)
        self._hooks.follow(self.parameters, self.steps)

    def after_backward(self, loss: Tensor | None, is_last: bool | None = None) -> None:
        """A trainer may know whether it `is_last` of a step, and so has reduced the gradients."""
        session, loop, may_be_last = self.session, self.session.loop, is_last is not False
        if session.actions.batches.replaying:
            return
        if devices.capturing():
            return session.note_unwatched(
                "a CUDA graph replays the steps, and attaching cannot see them "
                "(write a Watch of your own)"
            )
        # With several models, only its gradients tell whose pass it is.
        before, self._marks = self._marks, self._mark_gradients()
        is_ours = loop.updated_in_backward or self._marks != before
        is_ours |= self._is_pipeline and is_last is not None
        is_ours |= self._is_reducing[0] and not loop.shares_passes  # FSDP may hold them back.
        if is_ours and loss is not None:
            self._add_loss(loss)
        if self._is_reducing[0] or (is_ours and (self._alone if is_last is None else is_last)):
            session.read(loop.loss, doubt=self._hooks.changed)
        elif is_ours and may_be_last and self._is_apart:
            session.read(loop.loss, votes=False, doubt=self._hooks.changed)
        loop.is_open |= may_be_last and is_ours
        if loop.updated_in_backward:
            loop.used()
            self.exit_if_stopped()

    def _add_loss(self, loss: Tensor) -> None:
        """A chunked loss runs a pass for each chunk, and then one for their sum, which a custom
        function ties to the model. That sum must not count again."""
        value = local(loss.detach()).float().mean()
        self._parts = None if self.session.loop.loss is None else self._parts
        if not isinstance(loss.grad_fn, BackwardCFunction):
            self._parts = value if self._parts is None else self._parts + value
        elif self._parts is not None:
            value, self._parts = value.masked_fill(value.isclose(self._parts, 1e-3), 0), None
        self.session.loop.add_loss(value)

    def _end(self) -> None:
        session = self.session
        loop = session.loop
        if loop.reading is None and not (self._alone or session.vote.held):
            self._part()  # As in local SGD under no_sync.
            is_changed = self._mark_gradients() != self._marks
            session.read(loop.loss, votes=False, blind=CHANGED if is_changed else None)
        elif loop.reading is None:
            if not self._alone:  # The ranks may now count differently.
                session.note_unwatched(f"{_UNREDUCED}, so the norm is not known")
            session.read(loop.loss, votes=False, blind=_UNREDUCED)
        if self._is_apart and loop.is_apart:
            if not loop.is_late:
                self._read_again()
            self._own_steps += 1
            if self._own_steps == _OWN_STEPS and any(
                at.copies > 1 for at in session.placements or ()
            ):
                session.note_own_gradients(
                    "the ranks' gradients are not averaged before the update"
                )
            if self._votes_at_end and not loop.is_late:
                if saw_nonfinite(loop.reading.tally):  # It may have been repaired since.
                    session.read(loop.loss, votes=False)
                session.count()
        if self._hooks.has_changed():
            session.note_unwatched(
                "a parameter's hook changes its gradient, perhaps to clip it, so the norm is not "
                "known (use clip_grad_norm_, or a Watch of your own)"
            )
        if not self.optimizers and self.steps == 0:
            why = "the loop has no torch.optim optimizer"
            session.rank.note_unseen("the learning rate and the optimizer's state", why)
        self.steps += 1
        self.end_step(None)
