"""gradwatch for Lightning: `Trainer(callbacks=[gradwatch.lightning.GradwatchCallback()])`."""

from __future__ import annotations

import dataclasses
import importlib
import math
import warnings
import weakref
from types import ModuleType
from typing import TYPE_CHECKING, Any

from torch import Tensor

from gradwatch import _core, _options
from gradwatch._core import on_error
from gradwatch._log import say_unwatched
from gradwatch._rank import scalars
from gradwatch._rank.session import Session
from gradwatch._releases import is_too_old, refuse_old
from gradwatch._torch.patches import Call, Patches
from gradwatch._torch.trainers.follower import AdaptedWatch, Follower, refuse_saves
from gradwatch._torch.trainers.lightning_saves import Saves, follow_batches
from gradwatch._torch.trainers.options import check_options, require
from gradwatch._torch.trainers.spec import Spec
from gradwatch._torch.trainers.totals import Totals, totals_of
from gradwatch._watch import CopiedWatch

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

__all__ = ["GradwatchCallback"]


def _import_packages() -> dict[str, ModuleType]:
    """Lightning is published twice, and each package's Trainer wants its own kind of Callback."""
    packages, errors = {}, list[Exception]()
    for name in ("lightning.pytorch", "pytorch_lightning"):
        with on_error(errors.append):  # The package that the job does not use may be broken.
            packages[name.partition(".")[0]] = importlib.import_module(name)
    if not packages:
        raise ImportError(
            f"gradwatch needs lightning or pytorch_lightning ({'; '.join(map(str, errors))})"
        )
    if all(is_too_old(name, package.__version__) for name, package in packages.items()):
        for name, package in packages.items():
            refuse_old(name, package.__version__)
    return packages


_PACKAGES = _import_packages()
_CALLBACKS: Any = dict.fromkeys(package.Callback for package in _PACKAGES.values())

_FOLDER_LOGGERS = ("CSVLogger", "TensorBoardLogger")

# Checkpoint callbacks also have loggers upload what they save.
_SPEC = Spec(
    pauses=(
        "save_checkpoint",
        "checkpoint_callbacks.*._save_checkpoint",
        "checkpoint_callbacks.*._remove_checkpoint",
    )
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
        log: Whether to write to the trainer's loggers. Logging waits for the device at each step.
        per_layer: Whether each parameter's norm is logged too.
        explosion_threshold: Warns when the norm is above this, or not finite. It needs `log`.
        options: The options of `Watch`, and `skip_overflow` and `rerun`.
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
        self.stopped = False  # Whether `stop_on` has ended the latest run.
        self._follower: Follower | None = None
        self._saves: Saves | None = None
        self._refusals: Patches | None = None  # After a stop.
        self._trainer: Any = None  # A weak proxy, from the start of training.
        self._sees_backward = False  # Whether Lightning has run any backward pass.
        self._read_every = 0  # Steps between two looks at the gradients for the log, on all ranks.
        self._epoch = _Epoch()

    @property
    def watch(self) -> AdaptedWatch | CopiedWatch:
        """The current run's Watch. Outside a run, notes and probes do nothing."""
        return self._follower.watch if self._follower else CopiedWatch()

    def log_metrics(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        """Writes a step's or an epoch's values to the trainer's loggers. Called on rank 0."""
        for logger in trainer.loggers:
            if type(logger).__name__ == "WandbLogger":  # A row of ours would advance its step.
                prefix = logger._prefix and logger._prefix + logger.LOGGER_JOIN_CHAR  # noqa: SLF001
                row = {prefix + key: value for key, value in metrics.items()}
                logger.experiment.log(
                    row | {"trainer/global_step": trainer.global_step}, commit=False
                )
            else:
                logger.log_metrics(metrics, step=trainer.global_step)

    def on_explosion(self, trainer: Trainer, norm: float) -> None:
        """Warns of a norm above `explosion_threshold`. Called on rank 0."""
        warnings.warn(
            f"gradwatch: the gradient norm is {norm:.3g} at step {trainer.global_step}, "
            f"above {self.explosion_threshold:g}",
            stacklevel=1,
        )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_refusals": None, "_trainer": None}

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
        model, options = trainer.strategy.model, self._options
        if self._refusals is not None:
            self._refusals.close()
        if options.get("job") is None and (name := _run_name(trainer)):
            options = options | {"job": _core.default_job(name)}
        self._trainer, self._sees_backward = weakref.proxy(trainer), False
        if type(model).__name__ == "DeepSpeedEngine":
            from gradwatch import deepspeed

            follower = deepspeed.follow(model, options, self._end_step)
        else:
            manual = not pl_module.automatic_optimization
            check_options(options, no_rerun_under="manual optimization" if manual else "")
            scaler = getattr(trainer.precision_plugin, "scaler", None)
            follower = Follower(model, trainer.optimizers, scaler=scaler, **options)
            follower.end_steps_with(self._end_step)
            if not manual:
                follow_batches(follower, self._trainer)
        if trainer.ckpt_path:
            follower.note_loaded(trainer.ckpt_path)
        self._saves = Saves(follower, trainer)
        _SPEC.apply(follower, trainer)
        follower.trackers = None
        follower.patch(
            trainer._logger_connector,  # noqa: SLF001
            "log_metrics",
            lambda call: follower.add_logged(call.argument(0, "metrics")),
        )
        follower.patch(
            trainer.fit_loop, "on_run_end", self._before_train_end, lambda call: self._end_run(None)
        )
        # The log's sums are collective, and a rank may have no logger, or other settings.
        wishes = (row[0] for row in follower.session.group.gather([self._wish_to_read(trainer)]))
        self._follower, self._read_every, self.stopped = follower, math.gcd(*wishes), False

    def _wish_to_read(self, trainer: Trainer) -> int:
        return int(self._logs)

    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        if self._saves is not None:
            self._saves.catch_up(can_wait=True)
        self._log_incidents(trainer, last=False)

    def _log_incidents(self, trainer: Trainer, last: bool) -> None:
        if self._logs and self._follower and trainer.loggers and trainer.is_global_zero:
            self._follower.session.rank.read_mail(last)
            values = scalars.of_incidents(self._follower.session.actions.take_unlogged())
            if values := values | (self._follower.overflows.take(if_risen=True) if last else {}):
                self.log_metrics(trainer, values)

    def _own_follower(self) -> Follower | None:
        """None if DeepSpeed's engine runs the backward passes and the steps."""
        return self._follower if self._follower and self._follower.session.loop.ends_step else None

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        if follower := self._own_follower():
            scale = follower.session.updates.loss_scale()
            follower.watch.add_loss(loss if scale is None else loss.detach() / scale)

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if follower := self._own_follower():
            self._sees_backward = follower.session.loop.is_open = True
            if pl_module.automatic_optimization:
                is_last = not trainer.fit_loop._should_accumulate()  # noqa: SLF001
            else:
                is_last = getattr(trainer.strategy.model, "require_backward_grad_sync", True)
            if is_last:
                follower.read()

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Any
    ) -> None:
        if follower := self._own_follower():
            # A batch for which training_step gave None is no step. A module may call backward.
            follower.session.loop.is_open |= not (
                pl_module.automatic_optimization or self._sees_backward
            )
            follower.session.loop.used()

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
        self._end_run(exception)

    def _before_train_end(self, call: Call) -> None:
        """Runs before the `on_train_end` hooks, which may take long to save or upload, or fail."""
        if self._follower is not None and self._saves is not None:
            call.contexts.enter_context(self._follower.session.paused())
            self._saves.catch_up(can_wait=False)
            self._log_incidents(self._trainer, last=True)

    def _end_run(self, error: BaseException | None) -> None:
        follower, self._follower, self._saves = self._follower, None, None
        if follower is not None:
            self.stopped = follower.stopped
            follower.close(error)
            if self.stopped:
                self._refusals = refuse_saves(self._trainer.fit_loop.trainer, "save_checkpoint")
            if error is None:
                follower.exit_if_stopped_unasked()

    def _end_step(self, engine_step: int | None = None) -> None:
        trainer, follower, every = self._trainer, self._follower, self._read_every
        assert follower is not None
        reads = every > 0 and (trainer.global_step + 1) % every == 0
        if engine_step is None:
            result = follower.end_step(trainer.global_step, list(trainer.optimizers), sums=reads)
        else:
            result = follower.end_step(engine_step, sums=reads)
        if reads:
            values = self._read_step(trainer, follower.session, float(result.grad_norm))
            is_due = (trainer.global_step + 1) % max(trainer.log_every_n_steps, 1) == 0
            if self._logs and is_due and trainer.is_global_zero:
                self.log_metrics(trainer, values | follower.overflows.take())

    def _read_step(self, trainer: Trainer, session: Session, norm: float) -> dict[str, float]:
        routine = math.isinf(norm) and session.updates.guarded  # A loss scaler will skip it.
        if (
            norm > self.explosion_threshold
            and trainer.is_global_zero
            and self._logs
            and not routine
        ):
            self.on_explosion(trainer, norm)
        if not math.isfinite(norm):
            return {}
        by_name = totals_of(session)
        if not self._logs:
            return {}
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
        return _named("train", norms, totals)


class UnaskedCallback(GradwatchCallback):
    """For a script that knows nothing of gradwatch."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def on_explosion(self, trainer: Trainer, norm: float) -> None:
        """Does nothing: the daemon reports an explosion."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        with on_error(say_unwatched):
            super().on_train_start(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Logs nothing, since this callback has not read all of the epoch's steps."""

    def _wish_to_read(self, trainer: Trainer) -> int:
        """Reads only the steps that are logged, since each reading waits for the device."""
        return max(int(trainer.log_every_n_steps), 1) if self._logs else 0


def _run_name(trainer: Trainer) -> str:
    """The folder that the user has given a CSV or TensorBoard logger, if any."""
    folders = (each.name for each in trainer.loggers if type(each).__name__ in _FOLDER_LOGGERS)
    return next((name for name in folders if name and name != "lightning_logs"), "")


def _named(prefix: str, norms: dict[str, float], totals: Totals) -> dict[str, float]:
    values = {"grad_mean": totals.mean, "grad_std": totals.std, "grad_sparsity": totals.sparsity}
    return {f"{prefix}/{key}": value for key, value in (norms | values).items()}
