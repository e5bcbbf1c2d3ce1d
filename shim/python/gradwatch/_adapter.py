"""What the framework adapters share."""

import contextlib
import copy
import functools
import importlib.metadata
import shutil
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import ModuleType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradwatch import _core, _options
from gradwatch._act import scalars
from gradwatch._log import warn
from gradwatch._model.pieces import Piece
from gradwatch._model.updates import Updates
from gradwatch._options import Options
from gradwatch._response import Response, Wishes
from gradwatch._result import StepResult
from gradwatch._session import Session
from gradwatch._watch import Watch

# Set once a stop is ending this process. An attached script can then save nothing more.
exiting = threading.Event()


def require(package: str, owner: object, attributes: Iterable[str]) -> None:
    """Refuses a release that no longer has what its adapter relies on."""
    for attribute in attributes:
        if not hasattr(owner, attribute):
            raise RuntimeError(
                f"gradwatch cannot measure {package} {importlib.metadata.version(package)}: "
                f"its {type(owner).__name__} has no {attribute}"
            )


def fresh(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Copies for a rerun, since a step may take items out of its batch."""
    return tuple(copy.copy(each) if isinstance(each, Mapping) else each for each in args)


class _Checked(Exception):
    pass


class _UnopenedWatch(Watch):
    def _open(self, options: Options) -> NoReturn:
        raise _Checked


def check_options(options: dict[str, Any], no_rerun_under: str = "") -> None:
    """Raises now what `Watch` would raise for these, perhaps much later."""
    for name in options.keys() & {"model", "optimizer", "scaler"}:
        raise TypeError(f"{name} is not an option of an adapter, which finds it in the framework")
    options = dict(options)
    if Wishes.take_from(options).rerun and no_rerun_under:
        raise ValueError(f"rerun=True cannot work under {no_rerun_under}")
    with contextlib.suppress(_Checked):
        _UnopenedWatch(nn.Module(), **options)


class _Wrapper:
    """Stands in for a method of one object, or a function of a module."""

    def __init__(self, owner: Any, method: str, around: Callable[..., Any], hold: bool) -> None:
        self.earlier = vars(owner).get(method)
        self._owner = (lambda: owner) if hold else weakref.ref(owner)
        self._method = method
        self._around = around

    def _original(self) -> Any:
        owner = self._owner()
        return self.earlier or functools.partial(getattr(type(owner), self._method), owner)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._around(self._original(), *args, **kwargs)

    def __reduce__(self) -> tuple[type, tuple[Any]]:
        # A copy of the owner, as a spawned data loader may get, has the plain method.
        return functools.partial, (self._original(),)


def wrap(
    owner: Any, method: str, around: Callable[..., Any], *, hold: bool = False
) -> Callable[[], None]:
    """Makes `owner.method(...)` call `around(original, ...)`. Returns what undoes that.

    What is returned does not keep `owner` alive. With `hold` the wrapper does, as a bound method
    would: in `make().method()` nothing else holds it.
    """
    vars(owner)[method] = wrapper = _Wrapper(owner, method, around, hold)
    alive, ours = weakref.ref(owner), weakref.ref(wrapper)

    def undo() -> None:
        this, installed = alive(), ours()
        if this is not None and installed is not None and vars(this).get(method) is installed:
            del vars(this)[method]
            if installed.earlier is not None:
                vars(this)[method] = installed.earlier

    return undo


def exit_for_stop() -> NoReturn:
    exiting.set()
    raise SystemExit(_core.STOP_STATUS)


def refuse_saves(owner: Any, *methods: str) -> Callable[[], None]:
    """For a trainer that has been stopped, and whose script goes on. Returns what undoes that."""

    def refuse(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        warn("nothing is saved, because the job was stopped for an incident")

    stack = contextlib.ExitStack()
    for method in methods:
        if hasattr(owner, method):
            stack.callback(wrap(owner, method, refuse))
    return stack.close


class _SparingShutil:
    """Stands in for `shutil` in a trainer's module, which deletes old checkpoints with `rmtree`."""

    def __init__(self, spare: Callable[[Any], bool]) -> None:
        self._spare = spare

    def __getattr__(self, name: str) -> Any:
        return getattr(shutil, name)

    def rmtree(self, path: Any, *args: Any, **kwargs: Any) -> None:
        if not self._spare(path):
            shutil.rmtree(path, *args, **kwargs)


class AdaptedWatch(Watch):
    """A Watch whose steps a framework ends, and whose pieces and updates it may describe."""

    def __init__(
        self,
        *args: Any,
        updates: Updates | None = None,
        find: Callable[[], list[Piece]] | None = None,
        rename: Callable[[nn.Module, str], str] | None = None,
        **options: Any,
    ) -> None:
        self._parts = updates, find
        self._rename = rename
        self._loss: Tensor | None = None
        self._listener: Callable[[StepResult], None] | None = None
        wishes = Wishes.take_from(options)
        super().__init__(*args, **options)
        self._response = Response(self._session, wishes)

    def _open(self, options: Options) -> Session:
        return Session(options, *self._parts, rename=self._rename)

    def note(self, /, **values: object) -> None:
        if torch.is_grad_enabled():  # A trainer evaluates with the same code.
            super().note(**values)

    def add_loss(self, loss: Tensor) -> None:
        """Adds a micro-batch's part of the step's loss."""
        part = loss.detach().float().mean()
        self._loss = part if self._loss is None else self._loss + part

    def _take_scalars(self, last: bool = False) -> dict[str, float]:
        """For the trainer's own log. At its `last` row, the daemon gets a moment to answer."""
        session = self._session
        if session.actions.logs or session.group.rank != session.group.ranks[0]:
            return {}
        session.actions.read_mail(wait=last)
        tally = None if last else session.latest_tally
        values = {} if tally is None else scalars.of_step(tally)
        return values | scalars.of_incidents(session.actions.take_unlogged())

    def _listen(self, listener: Callable[[StepResult], None]) -> None:
        """`listener` gets the result of each later step."""
        self._listener = listener

    def _follow(self, optimizers: Sequence[Optimizer]) -> None:
        """A callback may have given the trainer new optimizers."""
        if list(optimizers) != list(self._session.updates.optimizers):
            self.set_optimizer(optimizers)

    def _end_step(self, step: int | None) -> StepResult:
        loss, self._loss = self._loss, None
        result = self.step(loss, step)
        if self._listener is not None:
            self._listener(result)
        self._response.after_vote(result)
        return result

    def _drop_gradients_if_skipping(self) -> None:
        """PyTorch's optimizers leave a parameter that has no gradient alone."""
        if self._response.skips:
            for optimizer in self._session.updates.optimizers:
                optimizer.zero_grad(set_to_none=True)
            self._session.updates.note_skip()

    def _note_loaded(self, path: Any) -> None:
        self._session.note_loaded(_options.check_path("path", path))

    def _checkpoint_until_done(self, path: Any) -> Callable[[], None]:
        """Declares a save that goes on in the background. Returns what to call when it is done."""
        path = _options.check_path("path", path)
        self._session.checkpoint(path, held=True)
        return functools.partial(self._session.release_checkpoint, path)

    def _spare_checkpoints_in(self, spare: Callable[[Any], bool], *modules: ModuleType) -> None:
        """`spare` gets each folder that is to be deleted, and returns whether it has kept it."""
        for module in modules:
            if self._session.options.stop_on and vars(module).get("shutil") is shutil:
                vars(module)["shutil"] = _SparingShutil(spare)
                self._session.hooks.on_close(functools.partial(setattr, module, "shutil", shutil))

    def _exit_after(self, owner: Any, method: str) -> None:
        def then_exit(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            output = original(*args, **kwargs)
            self._exit_if_stopped()
            return output

        self._wrap(owner, method, then_exit)

    def _exit_if_stopped(self) -> None:
        """For a framework that has no loop to end."""
        if self._response.stopped:
            self._close(KeyboardInterrupt())
            exit_for_stop()

    def _wrap(self, owner: Any, method: str, around: Callable[..., Any]) -> None:
        self._session.hooks.on_close(wrap(owner, method, around))

    def _pause_in(self, owner: Any, *methods: str) -> None:
        """However long these take, it is no stall. A release may lack some of them."""

        def paused(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            with self.paused():
                return original(*args, **kwargs)

        for method in methods:
            if hasattr(owner, method):
                self._wrap(owner, method, paused)

    def _end_run(self, error: BaseException | None) -> None:
        """A run that a scheduler or a search has stopped has neither crashed nor finished."""
        # Lightning's exception is a SystemExit with no status, and the other is Optuna's.
        stopped = type(error).__name__ in ("SIGTERMException", "TrialPruned")
        stopped |= error is None and self._response.stopped
        self._close(KeyboardInterrupt() if stopped else error)
