"""Stopping, checkpoints and reruns in Lightning."""

import functools
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from gradwatch import _options
from gradwatch._act import spared
from gradwatch._adapter import AdaptedWatch, fresh, wrap


def follow_batches(watch: AdaptedWatch, trainer: Any) -> None:
    """Lightning calls `training_step`, and not the module itself, so no hook sees the batch."""
    session = watch._session
    if session.collection is None or not session.collection.reporter.on:
        return
    session.collection.passes.send_inputs_to(None)

    def training_step(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        kept = fresh(args)

        def again() -> Tensor | None:
            session.actions.enter_pass(kept, kwargs)
            undo = wrap(trainer.lightning_module, "log", lambda *args, **kwargs: None)
            try:
                output = original(*fresh(kept), **kwargs)
            finally:
                undo()
            loss: Tensor | None = output.get("loss") if isinstance(output, dict) else output
            if loss is not None:
                part, scale = loss / trainer.accumulate_grad_batches, session.updates.loss_scale()
                trainer.strategy.pre_backward(part)
                (part if scale is None else part * scale).backward()
            return loss

        session.actions.enter_pass(args, kwargs)
        watch._response.add_pass(again)
        return original(*args, **kwargs)

    watch._wrap(trainer.strategy, "training_step", training_step)


class Saves:
    """Declares checkpoints. With `stop_on`, it also ends the run, and keeps the safe one."""

    def __init__(self, watch: AdaptedWatch, trainer: Any) -> None:
        self._watch = watch
        self._response = watch._response
        self._trainer: Callable[[], Any] = weakref.ref(trainer)
        self._put_off: dict[tuple[Any, str], Callable[..., None]] = {}
        self._ending = False
        self._rotating = False  # Inside a callback's save.
        self._spared: list[Any] = []  # Lightning has forgotten these, and would never delete them.
        watch._wrap(trainer, "save_checkpoint", self._write)
        if not watch._session.options.stop_on:
            return
        for callback in trainer.checkpoint_callbacks:
            # These also keep the callback's books, and remove the older file.
            for method in ("_save_topk_checkpoint", "_save_last_checkpoint"):
                if hasattr(callback, method):
                    watch._wrap(callback, method, functools.partial(self._save, callback, method))
            if hasattr(callback, "_remove_checkpoint"):
                watch._wrap(callback, "_remove_checkpoint", self._remove)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()  # A spawned data loader may get a copy of the trainer.

    def _write(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        if self._response.stopped:
            return
        path = args[0] if args else kwargs["filepath"]
        file = Path(_options.check_path("path", path))
        # A callback with one name for its file, such as last.ckpt, rotates by saving over it.
        if self._rotating and self._trainer().is_global_zero and file.is_file():
            spared.set_aside(self._watch._session.actions, file, file.parent)
        original(*args, **kwargs)
        self._watch.checkpoint(path)
        self._spared = [each for each in self._spared if str(each) != str(path)]

    def _save(
        self, callback: Any, method: str, original: Callable[..., None], /, *args: Any
    ) -> None:
        # A checkpoint that is ranked by a metric must hold the weights that were evaluated.
        if self._response.may_save(can_wait=callback.monitor is None and not self._ending):
            self._put_off.pop((callback, method), None)
            self._rotating = True
            try:
                original(*args)
            finally:
                self._rotating = False
            self._delete_released()
        else:
            self._put_off[callback, method] = original
            self._stop_if_told()

    def _remove(self, original: Callable[..., None], /, trainer: Any, filepath: Any) -> None:
        if self._response.must_keep(filepath):
            self._spared.append(filepath)
        else:
            original(trainer, filepath)
            self._note_deleted(filepath)

    def _delete_released(self) -> None:
        if self._trainer().is_global_zero:
            spared.delete_released(self._watch._session.actions)
        for path in [each for each in self._spared if not self._response.must_keep(each)]:
            self._spared.remove(path)
            self._trainer().strategy.remove_checkpoint(path)
            self._note_deleted(path)

    def _note_deleted(self, path: Any) -> None:
        self._watch._session.actions.rotation.note_deleted(_options.check_path("path", path))

    def after_batch(self) -> None:
        self.catch_up(can_wait=True)
        self._stop_if_told()

    def catch_up(self, can_wait: bool) -> None:
        self._ending = not can_wait
        trainer = self._trainer()
        for (callback, method), original in list(self._put_off.items()):
            self._save(callback, method, original, trainer, callback._monitor_candidates(trainer))

    def _stop_if_told(self) -> None:
        if self._response.stopped:
            trainer = self._trainer()
            trainer.should_stop = True
            trainer.fit_loop.min_epochs = trainer.fit_loop.epoch_loop.min_steps = None
