"""The public face of a Session."""

import contextlib
import multiprocessing.util
import numbers
import operator
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradwatch import _core, _options
from gradwatch._rank.actions import parse
from gradwatch._rank.session import Session
from gradwatch._record import Record
from gradwatch._result import StepResult
from gradwatch._summary import narrow_format
from gradwatch._torch import private
from gradwatch._torch.rerun.capture import step_of
from gradwatch._torch.rerun.rerun import Rerun

_Value = TypeVar("_Value")
_LARGEST_STEP = 2**53


class Watch:
    """Observes a model's training, and reports it to the node's daemon.

    Create the Watch on every rank, once the model is wrapped and on its device. A Watch never
    changes what is trained, and a step never waits for the daemon.

    Args:
        model: The model, with its wrappers; or a list of this rank's pipeline stages.
        optimizer: The optimizer, or a list of them. With it, gradwatch knows the learning rate,
            the optimizer's state, and whether each step was applied.
        scaler: The `GradScaler`, whose scale is divided out of every gradient statistic.
        job: The job's name. By default `GRADWATCH_JOB`, the scheduler's job, or the script's name.
        address: The daemon's address, as `unix:PATH` or `HOST:PORT`. By default
            `GRADWATCH_ADDRESS`, or else this user's own socket.
        activations: The modules to observe: "blocks", "all", "none", or a list of name globs.
        every: Steps between observations, by kind; 0 is never. A step's `overflow` and `grad_norm`
            cover all gradients at every step in any case.
        histogram_every: Steps between histograms of exponents, of all that is observed; 0 is never.
        audit_every: Steps between two comparisons of activation checkpointing's runs; 0 is never.
        include: Name globs. If given, only these modules and parameters are reported.
        exclude: Name globs of modules and parameters that are not reported.
        underflow: The format in which `underflow` counts what would round to zero.
        group: The process group whose ranks share each step's result; by default all ranks.
        replicas: The group that holds copies of this rank's parameters, or `{glob: group or None}`.
            DDP, FSDP and DTensor need none; other copies are found by comparing the tensors.
        timeout: Seconds to wait for the other ranks to create their Watch.
        objective: "minimize" if the loss is meant to fall, or "other", as in RL and GANs. By
            default the daemon infers it.
        stop_on: "critical" or "warning": at an incident this severe, a step's `stop` becomes true.
        on_incident: A function that is called with each new warning or critical incident. It runs
            on a thread of its own, and `step` waits up to five seconds for it.
        capture: A folder in which to save the inputs and RNG state of a step that began an
            incident.
        log: A function that is called on the first rank, on a thread of its own, with a few scalars
            and the step's number.
        resumed_from: The checkpoint that was loaded, if any. Most resumes are known without it.
    """

    def __init__(
        self,
        model: nn.Module | Sequence[nn.Module],
        optimizer: Optimizer | Sequence[Optimizer] | None = None,
        *,
        scaler: torch.amp.GradScaler | None = None,
        job: str | None = None,
        address: str | None = None,
        activations: str | Sequence[str] = "blocks",
        every: Mapping[str, int] | None = None,
        histogram_every: int = 0,
        audit_every: int = 0,
        include: Sequence[str] | None = None,
        exclude: Sequence[str] | None = None,
        underflow: torch.dtype = torch.float16,
        group: Any = None,
        replicas: Any = None,
        timeout: float | None = None,
        objective: str | None = None,
        stop_on: str | None = None,
        on_incident: Callable[[Record], object] | None = None,
        capture: str | os.PathLike[str] | None = None,
        log: Callable[[dict[str, float], int], object] | None = None,
        resumed_from: str | os.PathLike[str] | None = None,
    ) -> None:
        models = _options.one_or_many("model", model, nn.Module, "a torch.nn.Module")
        optimizers, their_scaler = _options.check_optimizers(optimizer)
        options = _options.Options(
            models=models,
            optimizers=optimizers,
            scaler=_options.check_scaler(their_scaler if scaler is None else scaler, optimizers),
            job=_options.check_text("job", job),
            address=_core.resolve_address(_options.check_text("address", address)),
            activations=_options.check_activations(activations),
            every=_options.check_every(every),
            reads_inner="inner_activation" in (every or {}),
            histogram_every=_options.check_steps("histogram_every", histogram_every),
            audit_every=_options.check_steps("audit_every", audit_every),
            include=_options.check_globs("include", include),
            exclude=_options.check_globs("exclude", exclude),
            narrow=narrow_format(underflow),
            group=_options.check_group("group", group),
            replicas=_options.check_replicas(replicas),
            timeout=_options.check_positive("timeout", timeout),
            objective=_options.check_objective(objective),
            stop_on=_options.check_stop_on(stop_on),
            on_incident=_options.check_function("on_incident", on_incident),
            capture=None if capture is None else Path(_options.check_path("capture", capture)),
            log=_options.check_function("log", log),
            resumed_from=(
                None
                if resumed_from in (None, "")
                else _options.check_path("resumed_from", resumed_from)
            ),
        )
        self._session = self._open(options)
        # The Session also closes when the Watch is dropped, and at exit. Hooks hold no reference to
        # the Watch.
        self._finalizer = weakref.finalize(self, self._session.close)
        if multiprocessing.parent_process() is not None:  # A forked child runs no exit handlers.
            multiprocessing.util.Finalize(None, self._finalizer, exitpriority=0)

    def _open(self, options: _options.Options) -> Session:
        return Session(options)

    @private.never_compile_alone
    def step(self, loss: Tensor | float | None = None, step: int | None = None) -> StepResult:
        """Ends a step. Call it on every rank, after the last backward and before clipping.

        Args:
            loss: The step's loss on this rank, not scaled. A rank with no loss omits this.
            step: The trainer's number for the step. Without it, steps count from 0.
        """
        if step is not None:
            if not hasattr(step, "__index__"):
                raise TypeError(f"step must be an integer, not {type(step).__name__}")
            step = operator.index(step)
            if abs(step) > _LARGEST_STEP:
                raise ValueError(f"step must be within 2**53, not {step}")
        if isinstance(loss, numbers.Real):
            loss = torch.full(
                (), float(loss), dtype=torch.float64, device=self._session.group.device
            )
        elif loss is not None and not isinstance(loss, Tensor):
            raise TypeError(f"loss must be a tensor or a number, not {type(loss).__name__}")
        self._session.read(loss)
        return self._session.end(step)

    def probe(self, name: str, tensor: _Value) -> _Value:
        """Observes a value inside a module, and its gradient. Returns the value."""
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, not {type(name).__name__}")
        if (readers := self._session.readers) is not None:
            readers.passes.probe(name, tensor)
        return tensor

    def scalar(self, name: str, value: Tensor | float) -> None:
        """Adds a number of your own to the current step. It never raises, and never waits.

        The values of one name are averaged over the step, and over the ranks that give that name.
        """
        if (readers := self._session.readers) is not None:
            readers.scalars.add(name, value)

    @property
    def incidents(self) -> list[Record]:
        """The incidents of this attempt so far. Each is as in `gradwatch incidents --json`."""
        self._session.rank.read_mail()
        return list(map(parse, self._session.rank.incidents()))

    def checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Declares a file or a folder that holds the weights as they are after the latest step.

        Call it right after the save, on one rank or on all. An asynchronous save counts once it
        is complete.
        """
        self._session.checkpoint(_options.check_path("path", path))

    def note(self, /, **values: object) -> None:
        """Adds notes to the current step.

        With a list that has one item for each sample, an incident can name the bad sample.
        """
        if not torch.compiler.is_compiling():
            self._session.actions.note(values)

    def rerun(self, closure: Callable[[], object], capture: Record | None = None) -> Rerun:
        """Finds the operator and line that made the latest step bad, and whether it recurs.

        Call it on every rank, after `step` and before the update. Gradients, buffers and RNG state
        are put back afterwards.

        Args:
            closure: Runs the step's forward and backward passes, and may return the loss.
            capture: What `load_capture` returned, to run the captured step in place of the latest.
        """
        if not callable(closure):
            raise TypeError(f"closure must be a function, not {type(closure).__name__}")
        if capture is not None and not (isinstance(capture, Record) and "rng" in capture):
            raise TypeError("capture must be what gradwatch.load_capture returned")
        return self._session.rerun(closure, None if capture is None else step_of(capture))

    def set_optimizer(self, optimizer: Optimizer | Sequence[Optimizer]) -> None:
        """Replaces the optimizer, or the list of them, also for a Guard."""
        optimizers, _ = _options.check_optimizers(optimizer)
        if not optimizers:
            raise ValueError("optimizer must be at least one torch.optim.Optimizer")
        self._session.set_optimizers(optimizers)

    def paused(self) -> contextlib.AbstractContextManager[None]:
        """A context in which a hang raises no `stall`, as while saving. Enter it on every rank."""
        return self._session.paused()

    def close(self) -> None:
        """Removes every hook, and spends up to two seconds sending what is left.

        Closing may also wait for a checkpoint that is being written (1 s), for the daemon to judge
        the last step (1 s), for `on_incident` (5 s) and for `log` (2 s). If an exception is being
        handled, the job is reported as crashed.
        """
        self._finalizer()

    def __enter__(self) -> "Watch":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._session.will_end_by(error)
        self.close()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        # A module that probes holds its Watch, and a copy of that module must not report.
        return CopiedWatch, ()


def session_of(watch: Watch) -> Session:
    return watch._session  # noqa: SLF001


class CopiedWatch:
    """What a copy or a pickle of a Watch becomes. Saved models name this class, so it must stay."""

    def probe(self, name: str, tensor: _Value) -> _Value:
        return tensor

    def note(self, /, **values: object) -> None:
        """Does nothing."""

    def scalar(self, name: str, value: object) -> None:
        """Does nothing."""

    def paused(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def close(self) -> None:
        """Does nothing."""
