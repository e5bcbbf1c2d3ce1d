"""gradwatch for the Transformers `Trainer`: `gradwatch.transformers.attach(trainer)`."""

import weakref
from collections.abc import Callable
from typing import Any

from transformers import Trainer, TrainerCallback

from gradwatch._adapter import AdaptedWatch, require

__all__ = ["attach"]

# The Trainer's callbacks come after clipping, so the step ends in the first of these to be called.
_BEFORE_CLIPPING = ("_clip_grad_norm", "_get_grad_norm")


def attach(trainer: Trainer, **options: Any) -> None:
    """Watches each of the trainer's later `train()` calls. `options` are those of `Watch`."""
    if not isinstance(trainer, Trainer):
        raise TypeError(f"trainer must be a transformers.Trainer, not {type(trainer).__name__}")
    require("transformers", trainer, _BEFORE_CLIPPING)
    if trainer.args.n_gpu > 1:
        raise ValueError("gradwatch cannot measure nn.DataParallel; start one process for each GPU")
    trainer.add_callback(_Callback(trainer, options))


class _Callback(TrainerCallback):
    def __init__(self, trainer: Trainer, options: dict[str, Any]) -> None:
        self._trainer: Callable[[], Any] = weakref.ref(trainer)
        self._options = options
        self._watch: AdaptedWatch | None = None
        self._step_is_open = False

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.on_train_end()  # An exception may have cut the last run short.
        trainer = self._trainer()
        if trainer.is_deepspeed_enabled:
            from gradwatch import deepspeed

            self._watch = deepspeed.attach(trainer.model_wrapped, **self._options)
            return
        optimizer = trainer.optimizer
        while hasattr(optimizer, "optimizer"):  # Accelerate's wrappers.
            optimizer = optimizer.optimizer
        scaler = trainer.accelerator.scaler
        self._watch = AdaptedWatch(trainer.model_wrapped, optimizer, scaler=scaler, **self._options)
        self._watch._wrap(trainer, "training_step", self._training_step)
        for method in _BEFORE_CLIPPING:
            self._watch._wrap(trainer, method, self._before_clipping)

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        watch, self._watch = self._watch, None
        if watch is not None:
            watch.close()

    def _training_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        loss = original(*args, **kwargs)
        if self._watch is not None:
            self._watch.add_loss(loss)  # Before the Trainer filters NaN out of its log.
            self._step_is_open = True
        return loss

    def _before_clipping(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._watch is not None and self._step_is_open:
            self._step_is_open = False
            # The number that the Trainer's log and checkpoint give this step.
            self._watch._end_step(self._trainer().state.global_step + 1)
        return original(*args, **kwargs)
