"""gradwatch for the Transformers `Trainer`: `gradwatch.transformers.attach(trainer)`."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

import transformers

from gradwatch._adapter import AdaptedWatch, check_options, require, wrap
from gradwatch._releases import refuse_old

__all__ = ["attach"]

refuse_old("transformers", transformers.__version__)

# TRL's trainers whose loss is not meant to fall.
_RL_TRAINERS = ("GRPO", "PPO", "RLOO", "OnlineDPO")


def attach(trainer: transformers.Trainer, **options: Any) -> None:
    """Watches each of the trainer's later `train()` calls. `options` are those of `Watch`."""
    if not isinstance(trainer, transformers.Trainer):
        raise TypeError(f"trainer must be a transformers.Trainer, not {type(trainer).__name__}")
    engines = ("skip_overflow",) if trainer.is_deepspeed_enabled else ()
    check_options({name: value for name, value in options.items() if name not in engines})
    require("transformers", trainer, ("training_step", "_maybe_log_save_evaluate"))
    if trainer.args.n_gpu > 1:
        raise ValueError("gradwatch cannot measure nn.DataParallel; start one process for each GPU")
    if getattr(trainer, "use_apex", False):
        raise ValueError("gradwatch cannot measure Apex's mixed precision; use PyTorch's")
    if any(each.__name__.startswith(_RL_TRAINERS) for each in type(trainer).__mro__):
        options = {"objective": "other"} | options
    callback = _Callback(trainer, options)
    trainer.add_callback(callback)
    wrap(trainer, "train", callback.train, hold=True)


def _optimizer_of(trainer: Any) -> Any:
    optimizer = trainer.optimizer
    while hasattr(optimizer, "optimizer"):  # Accelerate's wrappers.
        optimizer = optimizer.optimizer
    return optimizer


class _Callback(transformers.TrainerCallback):
    def __init__(self, trainer: transformers.Trainer, options: dict[str, Any]) -> None:
        self._trainer: Callable[[], Any] = weakref.ref(trainer)
        self._options = options
        self._watch: AdaptedWatch | None = None
        self._in_train = False
        self._step_is_open = False
        self._epoch_has_ended = False
        self._between_epochs = contextlib.ExitStack()

    def train(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """No callback hears of an exception."""
        self._in_train = True
        try:
            output = original(*args, **kwargs)
        except BaseException as error:
            self._end_run(error)
            raise
        finally:
            self._in_train = False
        self._end_run(None)
        return output

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        # `auto_find_batch_size` starts over when memory runs out, which is no crash.
        self._end_run(KeyboardInterrupt())
        trainer = self._trainer()
        if trainer.is_deepspeed_enabled:
            from gradwatch import deepspeed

            watch = deepspeed.attach(trainer.model_wrapped, **self._options)
        else:
            watch = self._watch_steps(trainer)
        watch._pause_in(trainer, "_save_checkpoint", "save_model", "push_to_hub")
        watch._pause_in(trainer.callback_handler, "on_save")  # Trackers upload the checkpoint.
        watch._wrap(trainer, "_maybe_log_save_evaluate", functools.partial(self._evaluate, watch))
        self._watch = watch

    def on_epoch_begin(self, *args: Any, **kwargs: Any) -> None:
        self._epoch_has_ended = False
        self._between_epochs.close()

    def on_epoch_end(self, *args: Any, **kwargs: Any) -> None:
        self._epoch_has_ended = True

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        if not self._in_train:  # A subclass has called `attach` from its own `train`.
            self._end_run(None)

    def _end_run(self, error: BaseException | None) -> None:
        watch, self._watch = self._watch, None
        if watch is not None:
            watch._end_run(error)
        self._step_is_open = self._epoch_has_ended = False
        self._between_epochs.close()

    def _watch_steps(self, trainer: Any) -> AdaptedWatch:
        scaler = trainer.accelerator.scaler
        model, optimizer = trainer.model_wrapped, _optimizer_of(trainer)
        watch = AdaptedWatch(model, optimizer, scaler=scaler, **self._options)
        watch._wrap(trainer, "training_step", self._training_step)
        # Callbacks come after clipping, so the step ends in the first of these to be called.
        for owner, method in (
            (trainer, "_clip_grad_norm"),  # From release 5.3.
            (trainer, "_get_grad_norm"),
            (trainer.accelerator, "clip_grad_norm_"),
            (trainer.callback_handler, "on_pre_optimizer_step"),
        ):
            if hasattr(owner, method):
                watch._wrap(owner, method, self._before_clipping)
        return watch

    def _training_step(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._step_is_open = False  # A subclass may clip each micro-batch.
        loss = original(*args, **kwargs)
        if self._watch is not None:
            self._watch.add_loss(loss)  # Before the Trainer filters NaN out of its log.
            self._step_is_open = True
        return loss

    def _before_clipping(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._watch is not None and self._step_is_open:
            self._step_is_open = False
            trainer = self._trainer()
            self._watch._follow([_optimizer_of(trainer)])
            # The number that the Trainer's log and checkpoint give this step.
            self._watch._end_step(trainer.state.global_step + 1)
        return original(*args, **kwargs)

    def _evaluate(
        self, watch: AdaptedWatch, original: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """An epoch's last act. After the last epoch come loading the best model, and uploads."""
        result = original(*args, **kwargs)
        if self._epoch_has_ended:
            self._between_epochs.enter_context(watch.paused())
        return result
