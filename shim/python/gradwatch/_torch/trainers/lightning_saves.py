"""Stopping, checkpoints and reruns in Lightning."""

import functools
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from gradwatch._options import check_path
from gradwatch._torch.patches import Call, Patches
from gradwatch._torch.trainers.follower import Follower, encoded, fresh


def follow_batches(follower: Follower, trainer: Any) -> None:
    """Lightning calls `training_step`, and not the module itself, so no hook sees the batch."""
    session = follower.session
    if session.readers is not None:
        session.readers.passes.on_pass = None

    def again(original: Callable[..., Any], args: Any, kwargs: Any) -> Tensor | None:
        session.actions.enter_pass(args, kwargs)
        quiet = Patches(session.patches.fail)
        quiet.patch(trainer.lightning_module, "log", lambda call: setattr(call, "skipped", True))
        try:
            output = original(*fresh(args), **kwargs)
        finally:
            quiet.close()
        loss: Tensor | None = output.get("loss") if isinstance(output, dict) else output
        if loss is not None:
            part, scale = loss / trainer.accumulate_grad_batches, session.updates.loss_scale()
            trainer.strategy.pre_backward(part)
            (part if scale is None else part * scale).backward()
        return loss

    def before(call: Call) -> None:
        session.actions.enter_pass(call.args, call.kwargs)
        follower.add_pass(functools.partial(again, call.original, fresh(call.args), call.kwargs))
        if session.readers is not None and session.readers.job.woken:
            session.readers.tell("see_call", call.args, call.kwargs)
            call.contexts.callback(
                lambda: session.readers and session.readers.tell("see_output", call.result)
            )

    follower.patch(trainer.strategy, "training_step", before)


class Saves:
    """Declares checkpoints. With `stop_on`, it also ends the run, and keeps the safe one."""

    def __init__(self, follower: Follower, trainer: Any) -> None:
        self._follower, self._rank = follower, follower.session.rank
        self._trainer: Any = weakref.proxy(trainer)
        self._put_off: dict[tuple[Any, str], None] = {}  # Callbacks, and their methods.
        self._ending = False
        self._rotating = False  # Inside a callback's save.
        self._spared: list[Any] = []  # Lightning has forgotten these, and would never delete them.
        follower.patch(trainer, "save_checkpoint", self._before_write, self._after_write)
        for callback in trainer.checkpoint_callbacks if follower.session.options.stop_on else ():
            # These also keep the callback's books, and remove the older file.
            for method in ("_save_topk_checkpoint", "_save_last_checkpoint"):
                if hasattr(callback, method):
                    follower.patch(
                        callback,
                        method,
                        functools.partial(self._before_save, callback, method),
                        self._delete_released,
                    )
            if hasattr(callback, "_remove_checkpoint"):
                follower.patch(callback, "_remove_checkpoint", self._before_removal)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()  # A spawned data loader may get a copy of the trainer.

    def _before_write(self, call: Call) -> None:
        call.skipped = self._follower.stopped
        file = Path(check_path("path", call.argument(0, "filepath")))
        # A callback with one name for its file, such as last.ckpt, rotates by saving over it.
        if not call.skipped and self._rotating and self._trainer.is_global_zero and file.is_file():
            self._rank.set_aside(bytes(file), bytes(file.parent))

    def _after_write(self, call: Call) -> None:
        self._follower.watch.checkpoint(path := call.argument(0, "filepath"))
        self._spared = [each for each in self._spared if str(each) != str(path)]

    def _before_save(self, callback: Any, method: str, call: Call) -> None:
        # A checkpoint that is ranked by a metric must hold the weights that were evaluated.
        if self._follower.may_save(can_wait=callback.monitor is None and not self._ending):
            self._put_off.pop((callback, method), None)
            self._rotating = True
            call.contexts.callback(setattr, self, "_rotating", False)
        else:
            self._put_off[callback, method], call.skipped = None, True
            self._stop_if_told()

    def _before_removal(self, call: Call) -> None:
        call.skipped = self._follower.must_keep(path := call.argument(1, "filepath"))
        if call.skipped:
            self._spared.append(path)
        else:
            self._rank.note_deleted(encoded(path))

    def _delete_released(self, call: Call) -> None:
        if self._trainer.is_global_zero:
            self._rank.delete_released()
        for path in [each for each in self._spared if not self._follower.must_keep(each)]:
            self._spared.remove(path)
            self._trainer.strategy.remove_checkpoint(path)
            self._rank.note_deleted(encoded(path))

    def catch_up(self, can_wait: bool) -> None:
        self._ending, trainer = not can_wait, self._trainer.fit_loop.trainer  # Not the proxy.
        for callback, method in list(self._put_off):
            getattr(callback, method)(trainer, callback._monitor_candidates(trainer))  # noqa: SLF001
        self._stop_if_told()

    def _stop_if_told(self) -> None:
        if self._follower.stopped:
            self._trainer.should_stop = True
            self._trainer.fit_loop.min_epochs = self._trainer.fit_loop.epoch_loop.min_steps = None
