"""gradwatch for the Transformers `Trainer`: `gradwatch.transformers.attach(trainer)`."""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

from gradwatch import _core
from gradwatch._core import on_error
from gradwatch._log import say_unwatched
from gradwatch._releases import refuse_old
from gradwatch._torch.patches import Call, Patches
from gradwatch._torch.trainers.follower import AdaptedWatch, Follower, fresh, refuse_saves
from gradwatch._torch.trainers.options import check_options, require
from gradwatch._torch.trainers.spec import Spec
from gradwatch._watch import CopiedWatch

__all__ = ["attach"]

refuse_old("transformers", transformers.__version__)

# TRL's trainers whose loss is not meant to fall.
_RL_TRAINERS = ("GRPO", "PPO", "RLOO", "OnlineDPO")
_TRACKERS = "transformers.integrations"  # The module of their callbacks.
_DEFAULT_FOLDERS = ("trainer_output", "tmp_trainer")

# Trackers upload the checkpoint in `on_save`.
_SAVES = Spec(pauses=("_save_checkpoint", "save_model", "push_to_hub", "callback_handler.on_save"))
# Callbacks come after clipping. Releases from 5.3 on have the first two methods.
_STEPS = Spec(
    uses=(
        "_clip_grad_norm",
        "_get_grad_norm",
        "accelerator.clip_grad_norm_",
        "callback_handler.on_pre_optimizer_step",
    )
)


def attach(trainer: transformers.Trainer, **options: Any) -> "Callback":
    """Watches each of the trainer's later `train()` calls.

    `options` are those of `Watch`, and `skip_overflow` and `rerun`. What it returns has `watch`,
    for use while it trains, and `stopped`, which says whether `stop_on` has ended the latest run.
    """
    callback = add_callback(trainer, options)
    Patches(say_unwatched).patch(trainer, "train", callback.around_train, hold=True)
    return callback


def add_callback(trainer: transformers.Trainer, options: dict[str, Any]) -> "Callback":
    if not isinstance(trainer, transformers.Trainer):
        raise TypeError(f"trainer must be a transformers.Trainer, not {type(trainer).__name__}")
    is_rl = any(each.__name__.startswith(_RL_TRAINERS) for each in type(trainer).__mro__)
    # An RL trainer's training_step moves on to the next generated samples at each call.
    no_rerun = "DeepSpeed" if trainer.is_deepspeed_enabled else type(trainer).__name__ * is_rl
    check_options(options, no_rerun_under=no_rerun)
    require("transformers", trainer, ("training_step", "_maybe_log_save_evaluate"))
    if trainer.args.n_gpu > 1:
        raise ValueError("gradwatch cannot measure nn.DataParallel; start one process for each GPU")
    if getattr(trainer, "use_apex", False):
        raise ValueError("gradwatch cannot measure Apex's mixed precision; use PyTorch's")
    if is_rl:
        options = {"objective": "other"} | options
    if options.get("job") is None and (name := _run_name(trainer.args)):
        options = options | {"job": _core.default_job(name)}
    callback = Callback(trainer, options)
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


class Callback(transformers.TrainerCallback):
    def __init__(self, trainer: transformers.Trainer, options: dict[str, Any]) -> None:
        self._trainer = weakref.ref(trainer)
        self._options = options
        self._follower: Follower | None = None
        self.stopped = False
        self.forgiving = False  # Where the script has not asked for gradwatch.
        self._put_off = False  # The last save.
        self._scalars: tuple[object, dict[str, float]] = None, {}  # For that row of the log.
        self._in_train = self._in_own_step = self._saw_backward = self._epoch_has_ended = False
        self._loaded: Any = None  # What `train` was told to resume from.
        self._refusals: Patches | None = None  # From a stop until the next run.
        self._between_epochs = contextlib.ExitStack()

    @property
    def watch(self) -> AdaptedWatch | CopiedWatch:
        """Outside a run, its notes and probes do nothing."""
        return self._follower.watch if self._follower else CopiedWatch()

    def around_train(self, call: Call, position: int = 0) -> None:
        self._loaded = call.argument(position, "resume_from_checkpoint")
        call.contexts.enter_context(self._training())

    @contextlib.contextmanager
    def _training(self) -> Iterator[None]:
        """No callback hears of an exception."""
        self._in_train = True
        try:
            yield
        except BaseException as error:
            self._end_run(error)
            raise
        finally:
            self._in_train = False
        self._end_run(None)

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        with on_error(say_unwatched) if self.forgiving else contextlib.nullcontext():
            self._begin_run(self._trainer())

    def _begin_run(self, trainer: Any) -> None:
        # `auto_find_batch_size` starts over when memory runs out, which is no crash.
        self._end_run(KeyboardInterrupt())
        if self._refusals is not None:
            self._refusals.close()
        if trainer.is_deepspeed_enabled:
            from gradwatch import deepspeed

            follower = deepspeed.follow(trainer.model_wrapped, self._options)
        else:
            scaler = trainer.accelerator.scaler
            follower = Follower(
                trainer.model_wrapped, _optimizer_of(trainer), scaler=scaler, **self._options
            )
            self._follow_steps(follower, trainer)
        loaded = self._loaded
        if loaded := get_last_checkpoint(trainer.args.output_dir) if loaded is True else loaded:
            follower.note_loaded(loaded)
        follower.spare_checkpoints_in(
            follower.must_keep, transformers.trainer, transformers.trainer_utils
        )
        # A callback may save when training ends.
        follower.patch(
            trainer, "save_model", lambda call: setattr(call, "skipped", follower.stopped)
        )
        follower.patch(trainer, "_maybe_log_save_evaluate", after=self._after_evaluation)
        _SAVES.apply(follower, trainer)
        follower.patch(
            trainer,
            "_save_checkpoint",
            functools.partial(self._before_save, follower),
            self._after_save,
        )
        follower.patch(trainer.callback_handler, "on_save", self._before_telling_of_save)
        for each in trainer.callback_handler.callbacks:
            if any(kind.__module__.startswith(_TRACKERS) for kind in type(each).__mro__):
                follower.patch(each, "on_log", functools.partial(self._add_scalars, follower))
        follower.trackers = None
        self._follower, self.stopped, self._put_off = follower, False, False

    def _follow_steps(self, follower: Follower, trainer: Any) -> None:
        loop, accelerator = follower.session.loop, weakref.proxy(trainer.accelerator)

        def before_micro_batch(call: Call) -> None:
            loop.is_open = False  # A subclass may clip each micro-batch.
            self._saw_backward = self._in_own_step = False
            run, args, kwargs = call.original, fresh(call.args), call.kwargs
            follower.add_pass(lambda: run(*fresh(args), **kwargs))

        def read(loss: Any) -> None:
            self._saw_backward = True
            follower.watch.add_loss(loss)  # Before the Trainer filters NaN out of its log.
            if accelerator.sync_gradients:
                follower.read()

        # The Trainer's own method gives the loss as it is logged, and ends before a subclass clips.
        def before_own(call: Call) -> None:
            self._in_own_step |= call.args[0] is self._trainer()

        def after_own(call: Call) -> None:
            if call.args[0] is self._trainer():
                self._in_own_step = False
                read(call.result)

        def after_backward(call: Call) -> None:
            if not self._in_own_step:
                read(call.argument(0, "loss").detach() / accelerator.gradient_accumulation_steps)

        def after_micro_batch(call: Call) -> None:
            if not self._saw_backward:  # A subclass has called backward itself.
                follower.watch.add_loss(call.result)
            loop.is_open = True

        follower.patch(transformers.Trainer, "training_step", before_own, after_own)
        follower.patch(trainer, "training_step", before_micro_batch, after_micro_batch)
        follower.patch(trainer.accelerator, "backward", after=after_backward)
        follower.end_steps_with(self._end_step)
        _STEPS.apply(follower, trainer)

    def _end_step(self) -> None:
        trainer: Any = self._trainer()
        if self._follower is not None:  # With the number that the Trainer's log gives it.
            self._follower.end_step(trainer.state.global_step + 1, [_optimizer_of(trainer)])

    def _add_scalars(self, follower: Follower, call: Call) -> None:
        """They join a row of the Trainer's, so the tracker's step stays as it is."""
        logs = call.kwargs.get("logs") or {}
        if "loss" in logs or "train_runtime" in logs:
            if self._scalars[0] is not logs:  # Each tracker gets the same.
                self._scalars = logs, follower.take_scalars(last="train_runtime" in logs)
            call.kwargs["logs"] = logs | self._scalars[1]

    def on_log(self, *args: Any, logs: object = None, **kwargs: Any) -> None:
        if self._follower is not None:
            self._follower.add_logged(logs)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        control.should_save |= self._put_off
        if self._follower is not None and self._follower.stopped:
            control.should_training_stop, control.should_evaluate = True, False

    def _before_save(self, follower: Follower, call: Call) -> None:
        trainer: Any = self._trainer()
        # A checkpoint that is ranked by a metric must hold the weights that were evaluated.
        last_chance = trainer.control.should_training_stop or trainer.args.metric_for_best_model
        call.skipped = self._put_off = not follower.may_save(can_wait=not last_chance)
        trainer.control.should_training_stop |= follower.stopped

    def _after_save(self, call: Call) -> None:
        trainer: Any = self._trainer()
        folder = Path(trainer._get_output_dir(trial=call.argument(1, "trial")))  # noqa: SLF001
        if self._follower is not None:
            self._follower.watch.checkpoint(
                folder / f"{PREFIX_CHECKPOINT_DIR}-{trainer.state.global_step}"
            )

    def _before_telling_of_save(self, call: Call) -> None:
        """Callbacks would upload a checkpoint that is not there."""
        if self._put_off:
            call.skipped, call.result = True, call.argument(2, "control")
            call.result.should_save = False

    def _after_evaluation(self, call: Call) -> None:
        """An epoch's last act. After the last epoch come loading the best model, and uploads."""
        if self._epoch_has_ended:
            self._between_epochs.enter_context(self.watch.paused())

    def on_epoch_begin(self, *args: Any, **kwargs: Any) -> None:
        self._epoch_has_ended = False
        self._between_epochs.close()

    def on_epoch_end(self, *args: Any, **kwargs: Any) -> None:
        self._epoch_has_ended = True

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        if not self._in_train:  # A subclass has called `attach` from its own `train`.
            self._end_run(None)

    def _end_run(self, error: BaseException | None) -> None:
        follower, self._follower = self._follower, None
        if follower is not None:
            self.stopped = follower.stopped
            follower.close(error)
            if self.stopped and (trainer := self._trainer()) is not None:
                self._refusals = refuse_saves(
                    trainer, "save_model", "save_state", "push_to_hub", "_save_checkpoint"
                )
        self.on_epoch_begin()
        if follower is not None and error is None:
            follower.exit_if_stopped_unasked()
