"""gradwatch for Lightning: `Trainer(callbacks=[gradwatch.lightning.GradwatchCallback()])`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import math
import warnings
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gradwatch import _core, _options
from gradwatch._act import scalars
from gradwatch._adapter import AdaptedWatch, check_options, refuse_saves, require
from gradwatch._lightning_response import Saves, follow_batches
from gradwatch._log import unwatched_on_error, warn
from gradwatch._releases import is_too_old, refuse_old
from gradwatch._result import StepResult
from gradwatch._totals import GradientTotals, Totals
from gradwatch._watch import CopiedWatch

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

__all__ = ["GradwatchCallback"]


def _import_packages() -> dict[str, ModuleType]:
    """Lightning is published twice, and each package's Trainer wants its own kind of Callback."""
    packages, errors = {}, []
    for name in ("lightning.pytorch", "pytorch_lightning"):
        try:
            packages[name.partition(".")[0]] = importlib.import_module(name)
        except Exception as error:  # The one that the job does not use may be broken.
            errors.append(f"{name}: {error}")
    if not packages:
        raise ImportError(f"gradwatch needs lightning or pytorch_lightning ({'; '.join(errors)})")
    if all(is_too_old(name, package.__version__) for name, package in packages.items()):
        for name, package in packages.items():
            refuse_old(name, package.__version__)
    return packages


_PACKAGES = _import_packages()
_CALLBACKS: Any = dict.fromkeys(package.Callback for package in _PACKAGES.values())

_FOLDER_LOGGERS = ("CSVLogger", "TensorBoardLogger")

# All that clips in PyTorch. `clip_grad_norm_`, however it was imported, looks up the first.
_CLIPS = (
    (torch.nn.utils.clip_grad, "_clip_grads_with_norm_"),
    (torch.nn.utils, "clip_grads_with_norm_"),
    (torch.nn.utils, "clip_grad_value_"),
)


@dataclasses.dataclass
class _Epoch:
    """Sums over the epoch's finite steps."""

    steps: int = 0
    norms: dict[str, float] = dataclasses.field(default_factory=dict)  # By logged key.
    totals: Totals = dataclasses.field(default_factory=Totals)


class GradwatchCallback(*_CALLBACKS):  # type: ignore[misc]
    """Watches training, and logs gradient statistics before clipping, also with no daemon.

    Subclasses may override `log_metrics` and `on_explosion`.

    Args:
        log: Whether to write to the trainer's loggers. That waits for the device at each step.
        per_layer: Whether each parameter's norm is logged too.
        explosion_threshold: Warns when the norm is above this, or not finite. It needs `log`.
        options: Those of `Watch`, and `skip_overflow` and `rerun`.
    """

    def __init__(
        self,
        *,
        log: bool = True,
        per_layer: bool = True,
        explosion_threshold: float = 1e4,
        **options: Any,
    ) -> None:
        _options.check_positive("explosion_threshold", explosion_threshold)
        check_options(options)
        self.explosion_threshold = explosion_threshold
        self._logs = log
        self._per_layer = per_layer
        self._options = options
        self._watch: AdaptedWatch | None = None
        self.stopped = False  # Whether `stop_on` has ended the latest run.
        self._saves: Saves | None = None
        self._allow_saves: Callable[[], None] | None = None  # After a stop.
        self._engine_steps = False
        self._reset_backward()
        self._epoch = _Epoch()

    @property
    def watch(self) -> AdaptedWatch | CopiedWatch:
        """Outside a run, its notes and probes do nothing."""
        return self._watch or CopiedWatch()

    def _reset_backward(self) -> None:
        self._sees_backward = False  # Whether Lightning has run any backward pass.
        self._unread = False  # Whether it has run one since the last step.
        self._clip_ends_step = False  # Whether that pass may be the step's last.
        self._writes: int | None = None  # To the gradients, when that pass ended.
        self._looks_for_changes = True

    def log_metrics(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        """Gets a step's or an epoch's values, on rank 0."""
        for logger in trainer.loggers:
            if type(logger).__name__ == "WandbLogger":  # A row of ours would advance its step.
                prefix = logger._prefix + logger.LOGGER_JOIN_CHAR if logger._prefix else ""
                row = {prefix + key: value for key, value in metrics.items()}
                logger.experiment.log(
                    row | {"trainer/global_step": trainer.global_step}, commit=False
                )
            else:
                logger.log_metrics(metrics, step=trainer.global_step)

    def on_explosion(self, trainer: Trainer, norm: float) -> None:
        """Called on rank 0."""
        warnings.warn(
            f"gradwatch: the gradient norm is {norm:.3g} at step {trainer.global_step}, "
            f"above {self.explosion_threshold:g}",
            stacklevel=1,
        )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_allow_saves": None}

    def state_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self._epoch)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        totals = Totals(**state_dict["totals"])
        self._epoch = _Epoch(state_dict["steps"], dict(state_dict["norms"]), totals)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for name, package in _PACKAGES.items():
            if isinstance(trainer, package.Trainer):
                refuse_old(name, package.__version__)
                require(name, trainer.fit_loop, ("on_run_end", "_should_accumulate"))
        model, proxy = trainer.strategy.model, weakref.proxy(trainer)
        self._engine_steps = type(model).__name__ == "DeepSpeedEngine"
        self._reset_backward()
        if self._allow_saves is not None:
            self._allow_saves()
        options = self._options
        if options.get("job") is None and (name := _run_name(trainer)):
            options = options | {"job": _core.default_job(name)}
        if self._engine_steps:
            from gradwatch import deepspeed

            watch = deepspeed._attach(model, options)
        else:
            manual = not pl_module.automatic_optimization
            check_options(self._options, no_rerun_under="manual optimization" if manual else "")
            scaler = getattr(trainer.precision_plugin, "scaler", None)
            watch = AdaptedWatch(model, trainer.optimizers, scaler=scaler, **options)
            for module, function in _CLIPS:
                watch._wrap(module, function, functools.partial(self._before_clipping, proxy))
            if not manual:
                follow_batches(watch, proxy)
        if trainer.ckpt_path:
            watch._note_loaded(trainer.ckpt_path)
        watch._pause_in(trainer, "save_checkpoint")
        for callback in trainer.checkpoint_callbacks:  # They also have loggers upload it.
            watch._pause_in(callback, "_save_checkpoint", "_remove_checkpoint")
        self._saves = Saves(watch, trainer)
        watch._wrap(trainer.fit_loop, "on_run_end", functools.partial(self._after_training, proxy))
        if self._logs:
            watch._listen(
                functools.partial(self._after_vote, proxy, GradientTotals(watch._session))
            )
        self._watch, self.stopped = watch, False

    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        if self._saves is not None:
            self._saves.after_batch()
        self._log_incidents(trainer, last=False)

    def _log_incidents(self, trainer: Trainer, last: bool) -> None:
        if self._logs and self._watch is not None and trainer.loggers and trainer.is_global_zero:
            actions = self._watch._session.actions
            actions.read_mail(wait=last)
            if incidents := scalars.of_incidents(actions.take_unlogged()):
                self.log_metrics(trainer, incidents)

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        if self._watch is not None and not self._engine_steps:
            scale = self._watch._session.updates.loss_scale()
            self._watch.add_loss(loss if scale is None else loss.detach() / scale)
            self._sees_backward = self._unread = True
            self._clip_ends_step = False

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._watch is None or self._engine_steps:
            return
        if pl_module.automatic_optimization:
            self._clip_ends_step = not trainer.fit_loop._should_accumulate()
            return
        self._clip_ends_step = getattr(trainer.strategy.model, "require_backward_grad_sync", True)
        if self._looks_for_changes and self._watch._session.updates.scaler is None:
            self._writes = _writes_to_gradients(pl_module)

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Any
    ) -> None:
        if self._watch is None or self._engine_steps:
            return
        if self._writes is not None and self._writes != _writes_to_gradients(pl_module):
            self._looks_for_changes = False
            warn(
                "the gradients were changed after manual_backward, and are read after that change; "
                "if it clips them, use self.clip_gradients or torch.nn.utils.clip_grad_norm_"
            )
        # A batch whose training_step returned None is no step. A module may call backward itself.
        if self._unread or not (pl_module.automatic_optimization or self._sees_backward):
            self._end_step(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Lightning also calls this when max_steps cuts an epoch short, which a resume carries on.
        epoch = self._epoch
        if trainer.is_last_batch:
            self._epoch = _Epoch()
        if epoch.steps > 0 and trainer.is_global_zero:
            means = {key: total / epoch.steps for key, total in epoch.norms.items()}
            self.log_metrics(trainer, _named("train_epoch", means, epoch.totals))

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._end_run(trainer, exception)

    def _before_clipping(
        self, trainer: Trainer, original: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """A module that clips by itself does so before `on_before_optimizer_step`."""
        if self._clip_ends_step:
            self._end_step(trainer)
        return original(*args, **kwargs)

    def _end_step(self, trainer: Trainer) -> None:
        self._unread = self._clip_ends_step = False
        self._writes = None
        if self._watch is not None:
            self._watch._follow(trainer.optimizers)
            self._watch._end_step(trainer.global_step)
            self._watch._drop_gradients_if_skipping()

    def _after_training(self, trainer: Trainer, original: Callable[[], None]) -> None:
        """Around every `on_train_end`. Those may take long to save or upload, and may fail."""
        with self._watch.paused() if self._watch else contextlib.nullcontext():
            if self._saves is not None:
                self._saves.catch_up(can_wait=False)
            self._log_incidents(trainer, last=True)
            original()
        self._end_run(trainer, None)

    def _end_run(self, trainer: Trainer, error: BaseException | None) -> None:
        watch, self._watch, self._saves = self._watch, None, None
        if watch is not None:
            self.stopped = watch._response.stopped
            watch._end_run(error)
            if self.stopped:
                # `trainer` may be a proxy.
                self._allow_saves = refuse_saves(trainer.fit_loop.trainer, "save_checkpoint")

    def _after_vote(self, trainer: Trainer, read: GradientTotals, result: StepResult) -> None:
        assert self._watch is not None
        session, norm = self._watch._session, float(result.grad_norm)
        routine = math.isinf(norm) and session.updates.guarded  # A loss scaler will skip it.
        if norm > self.explosion_threshold and trainer.is_global_zero and not routine:
            self.on_explosion(trainer, norm)
        if not math.isfinite(norm):
            return
        by_name = read.of_last_step()
        totals = sum(by_name.values(), Totals())
        norms = {"grad_norm": norm}
        if self._per_layer:
            norms |= {
                f"grad_norm/{name}": part.norm for name, part in by_name.items() if part.count
            }
        self._epoch.steps += 1
        self._epoch.totals += totals
        for key, value in norms.items():
            self._epoch.norms[key] = self._epoch.norms.get(key, 0) + value
        every = max(trainer.log_every_n_steps, 1)
        if trainer.is_global_zero and (trainer.global_step + 1) % every == 0:
            self.log_metrics(trainer, _named("train", norms, totals))


class _UnaskedCallback(GradwatchCallback):
    """For a script that knows nothing of gradwatch."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def on_explosion(self, trainer: Trainer, norm: float) -> None:
        """The daemon tells of it."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        with unwatched_on_error():
            super().on_train_start(trainer, pl_module)


def _run_name(trainer: Trainer) -> str:
    """The folder that the user has given a CSV or TensorBoard logger, if any."""
    folders = (each.name for each in trainer.loggers if type(each).__name__ in _FOLDER_LOGGERS)
    return next((name for name in folders if name and name != "lightning_logs"), "")


def _writes_to_gradients(module: torch.nn.Module) -> int:
    return sum(each.grad._version for each in module.parameters() if each.grad is not None)


def _named(prefix: str, norms: dict[str, float], totals: Totals) -> dict[str, float]:
    values = {"grad_mean": totals.mean, "grad_std": totals.std, "grad_sparsity": totals.sparsity}
    return {f"{prefix}/{key}": value for key, value in (norms | values).items()}
