"""Follows a script's own loop, in which any call may be made on one rank alone.

The gradients are read when each backward pass ends, which is before any change to them. The ranks
vote there if that pass has reduced the gradients, since all of them are then sure to be there.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.nn.parallel import DistributedDataParallel

from gradwatch._core import on_error
from gradwatch._torch import private
from gradwatch._torch.model import devices, names
from gradwatch._torch.model.tensors import gradient_of, leaves, local, parameters_of
from gradwatch._torch.trainers.follower import Follower
from gradwatch._torch.trainers.user_hooks import UserHooks

# Hooks on parameters are looked for, and compared, in the first steps and now and then.
_FIRST_STEPS = 20
_EVERY = 100
_UNREDUCED = "neither DDP nor FSDP has reduced a step's gradients (write a Watch of your own)"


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


class PlainLoop(Follower):
    def __init__(self, models: list[nn.Module], optimizers: list[Any], **options: Any) -> None:
        super().__init__(models, optimizers, **options)
        session = self.session
        self.steps = 0
        self.end_steps_with(self._end)
        self._parts: Tensor | None = None  # The sum of the latest losses.
        self._marks: list[object] = []
        self._is_reducing = [False]  # The backward pass that is running.
        self._hooks = UserHooks(session.patches, session.group.device)
        self._alone = len(session.group.ranks) == 1
        found = (
            []
            if self._alone
            else [each for model in models for each in reducers(names.tree(model))]
        )
        for branch in found:
            self._listen_to(branch)
        # With no such module the ranks cannot vote, unless the user has asked them to act together.
        asked = session.options.stop_on or self.options.skip_overflow
        self._votes_at_end = not (self._alone or found) and bool(asked)
        if not (self._alone or found):
            session.place(meets=True)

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
        return [each for one in self.session.updates.optimizers for each in parameters_of(one)]

    def _mark_gradients(self) -> list[object]:
        gradients = [each for each in map(gradient_of, self.parameters) if each is not None]
        with on_error(functools.partial(self.session.say.failure, "passes cannot be told apart")):
            return [(id(each), private.version(local(each))) for each in gradients]
        return [object() for _ in gradients]

    def before_backward(self) -> None:
        self.exit_if_stopped()
        self._is_reducing[0], self._marks = False, self._mark_gradients()
        if not self._marks and self.session.loop.is_open and self._alone:
            self.session.loop.cleared()
        self._hooks.compares = self.steps < _FIRST_STEPS or self.steps % _EVERY == 0
        if self._hooks.compares:
            self._hooks.follow(self.parameters)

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
        is_ours = loop.updated_in_backward or self._mark_gradients() != self._marks
        is_ours |= self._is_reducing[0] and not loop.shares_passes  # FSDP may hold them back.
        if is_ours and loss is not None:
            self._add_loss(loss)
        if self._is_reducing[0] or (is_ours and (self._alone if is_last is None else is_last)):
            session.read(loop.loss, doubt=self._hooks.changed)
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
        if session.loop.reading is None:
            if not (self._alone or self._votes_at_end):  # The ranks may now count differently.
                session.note_unwatched(f"{_UNREDUCED}, so the norm is not known")
            session.read(session.loop.loss, votes=self._votes_at_end, blind=_UNREDUCED)
        if self._hooks.has_changed():
            session.note_unwatched(
                "a parameter's hook changes its gradient, perhaps to clip it, so the norm is not "
                "known (use clip_grad_norm_, or a Watch of your own)"
            )
        self.steps += 1
        self.end_step(None)
