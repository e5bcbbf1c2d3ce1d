"""gradwatch for the Transformers `Trainer`: `gradwatch.transformers.attach(trainer)`."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

from gradwatch import _core
from gradwatch._adapter import AdaptedWatch, check_options, fresh, refuse_saves, require, wrap
from gradwatch._log import unwatched_on_error
from gradwatch._releases import refuse_old
from gradwatch._watch import CopiedWatch

__all__ = ["attach"]

refuse_old("transformers", transformers.__version__)

# TRL's trainers whose loss is not meant to fall.
_RL_TRAINERS = ("GRPO", "PPO", "RLOO", "OnlineDPO")
_TRACKERS = "transformers.integrations"  # The module of their callbacks.
_DEFAULT_FOLDERS = ("trainer_output", "tmp_trainer")


def attach(trainer: transformers.Trainer, **options: Any) -> "_Callback":
    """Watches each of the trainer's later `train()` calls.

    `options` are those of `Watch`, and `skip_overflow` and `rerun`. What it returns has `watch`,
    for use while it trains, and `stopped`, which says whether `stop_on` has ended the latest run.
    """
    callback = _add_callback(trainer, options)
    wrap(trainer, "train", callback.train, hold=True)
    return callback


def _add_callback(trainer: transformers.Trainer, options: dict[str, Any]) -> "_Callback":
    if not isinstance(trainer, transformers.Trainer):
        raise TypeError(f"trainer must be a transformers.Trainer, not {type(trainer).__name__}")
    check_options(options, no_rerun_under="DeepSpeed" if trainer.is_deepspeed_enabled else "")
    require("transformers", trainer, ("training_step", "_maybe_log_save_evaluate"))
    if trainer.args.n_gpu > 1:
        raise ValueError("gradwatch cannot measure nn.DataParallel; start one process for each GPU")
    if getattr(trainer, "use_apex", False):
        raise ValueError("gradwatch cannot measure Apex's mixed precision; use PyTorch's")
    if any(each.__name__.startswith(_RL_TRAINERS) for each in type(trainer).__mro__):
        options = {"objective": "other"} | options
    if options.get("job") is None and (name := _run_name(trainer.args)):
        options = options | {"job": _core.default_job(name)}
    callback = _Callback(trainer, options)
    trainer.add_callback(callback)
    return callback


def _run_name(args: Any) -> str:
    """One script, such as LLaMA-Factory's, starts many runs. Empty if nothing tells them apart."""
    if args.run_name and args.run_name != args.output_dir:
        return str(args.run_name)
    folder = Path(args.output_dir).absolute()
    name = str(folder.relative_to(Path.cwd())) if Path.cwd() in folder.parents else folder.name
    return "" if name in _DEFAULT_FOLDERS else name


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
        self.stopped = False
        self.forgiving = False  # Where the script has not asked for gradwatch.
        self._put_off = False  # The last save.
        self._scalars: tuple[object, dict[str, float]] = None, {}  # For that row of the log.
        self._in_train = False
        self._step_is_open = False
        self._loaded: Any = None  # What `train` was told to resume from.
        self._refusals = contextlib.ExitStack()  # From a stop until the next run.
        self._epoch_has_ended = False
        self._between_epochs = contextlib.ExitStack()

    @property
    def watch(self) -> AdaptedWatch | CopiedWatch:
        """Outside a run, its notes and probes do nothing."""
        return self._watch or CopiedWatch()

    def train(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """No callback hears of an exception."""
        self._in_train = True
        self._loaded = args[0] if args else kwargs.get("resume_from_checkpoint")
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
        with unwatched_on_error() if self.forgiving else contextlib.nullcontext():
            self._begin_run()

    def _begin_run(self) -> None:
        # `auto_find_batch_size` starts over when memory runs out, which is no crash.
        self._end_run(KeyboardInterrupt())
        self._refusals.close()
        trainer = self._trainer()
        if trainer.is_deepspeed_enabled:
            from gradwatch import deepspeed

            watch = deepspeed._attach(trainer.model_wrapped, self._options)
        else:
            watch = self._watch_steps(trainer)
        if self._loaded is True:
            self._loaded = get_last_checkpoint(trainer.args.output_dir)
        if self._loaded:
            watch._note_loaded(self._loaded)
        modules = transformers.trainer, transformers.trainer_utils
        watch._spare_checkpoints_in(watch._response.must_keep, *modules)
        watch._wrap(trainer, "save_model", functools.partial(self._unless_stopped, watch))
        watch._pause_in(trainer, "_save_checkpoint", "save_model", "push_to_hub")
        watch._pause_in(trainer.callback_handler, "on_save")  # Trackers upload the checkpoint.
        watch._wrap(trainer, "_maybe_log_save_evaluate", functools.partial(self._evaluate, watch))
        watch._wrap(trainer, "_save_checkpoint", functools.partial(self._save, watch))
        watch._wrap(trainer.callback_handler, "on_save", self._after_save)
        for each in trainer.callback_handler.callbacks:
            if any(kind.__module__.startswith(_TRACKERS) for kind in type(each).__mro__):
                watch._wrap(each, "on_log", functools.partial(self._with_scalars, watch))
        self._watch, self.stopped = watch, False
        self._put_off = False

    @staticmethod
    def _unless_stopped(
        watch: AdaptedWatch, original: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """A callback may save when training ends."""
        return None if watch._response.stopped else original(*args, **kwargs)

    def _with_scalars(
        self, watch: AdaptedWatch, on_log: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """They join a row of the Trainer's, so the tracker's step stays as it is."""
        logs = kwargs.get("logs") or {}
        if "loss" in logs or "train_runtime" in logs:
            if self._scalars[0] is not logs:  # Each tracker gets the same.
                self._scalars = logs, watch._take_scalars(last="train_runtime" in logs)
            kwargs["logs"] = logs | self._scalars[1]
        return on_log(*args, **kwargs)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        control.should_save |= self._put_off
        if self._watch is not None and self._watch._response.stopped:
            control.should_training_stop = True
            control.should_evaluate = False

    def _save(
        self, watch: AdaptedWatch, original: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> None:
        trainer, response = self._trainer(), watch._response
        # A checkpoint that is ranked by a metric must hold the weights that were evaluated.
        last_chance = trainer.control.should_training_stop or trainer.args.metric_for_best_model
        self._put_off = not response.may_save(can_wait=not last_chance)
        if self._put_off:
            trainer.control.should_training_stop |= response.stopped
            return
        original(*args, **kwargs)
        trial = args[1] if len(args) > 1 else kwargs.get("trial")
        folder = Path(trainer._get_output_dir(trial=trial))
        watch.checkpoint(folder / f"{PREFIX_CHECKPOINT_DIR}-{trainer.state.global_step}")

    def _after_save(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Callbacks would upload a checkpoint that is not there."""
        if not self._put_off:
            return original(*args, **kwargs)
        control = self._trainer().control
        control.should_save = False
        return control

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
            self.stopped = watch._response.stopped
            watch._end_run(error)
            if self.stopped and (trainer := self._trainer()) is not None:
                saves = "save_model", "save_state", "push_to_hub", "_save_checkpoint"
                self._refusals.callback(refuse_saves(trainer, *saves))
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
        kept = fresh(args)
        loss = original(*args, **kwargs)
        if self._watch is not None:
            self._watch._response.add_pass(lambda: original(*fresh(kept), **kwargs))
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
            self._watch._drop_gradients_if_skipping()
        return original(*args, **kwargs)

    def _evaluate(
        self, watch: AdaptedWatch, original: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """An epoch's last act. After the last epoch come loading the best model, and uploads."""
        result = original(*args, **kwargs)
        if self._epoch_has_ended:
            self._between_epochs.enter_context(watch.paused())
        return result
