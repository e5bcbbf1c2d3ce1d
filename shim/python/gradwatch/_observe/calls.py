"""Now and then, sees the functions that modules call, to find attention and routing.

A function mode sees a call however its function was imported. It slows every call under it, and
would make a graph be compiled again. So it is on only in the steps that are due, only in modules
where it has found something, and never around compiled code.
"""

import contextlib
import dataclasses
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode

from gradwatch._core import Kind
from gradwatch._model import devices
from gradwatch._model.tensors import local
from gradwatch._observe import attention, routing
from gradwatch._observe.reporter import Reporter

# It looks in all modules in its first sampled steps, and in one of this many later ones.
_FIRST_SEARCHES = 2
_SEARCH_EVERY = 100

_SOFTMAXES = (F.softmax, torch.softmax, Tensor.softmax)
_TOP_K = (torch.topk, Tensor.topk)
_TOP_ONE = (torch.argmax, Tensor.argmax, torch.max, Tensor.max)
_WATCHED = frozenset((F.scaled_dot_product_attention, *_SOFTMAXES, *_TOP_K, *_TOP_ONE))

_Listener = Callable[[Any, Sequence[Any], dict[str, Any], Any], None]


def _graphs_compiled() -> int:
    dynamo = sys.modules.get("torch._dynamo.utils")
    return dynamo.counters["stats"]["unique_graphs"] if dynamo else 0


def _takes_no_mode(module: nn.Module) -> bool:
    """A mode would also take an attention layer in eval mode off its fast path."""
    return any(
        "_orig_mod" in each._modules
        or each._compiled_call_impl is not None
        or (isinstance(each, nn.MultiheadAttention) and not each.training)
        for each in module.modules()
    )


@contextlib.contextmanager
def _unseen() -> Iterator[None]:
    """For our own operations. Selective checkpointing counts those that its mode sees."""
    with torch.no_grad(), torch._C._DisableTorchDispatch(), torch._C._DisableAutocast():
        yield


def _argument(args: Sequence[Any], kwargs: dict[str, Any], position: int, name: str) -> Any:
    return args[position] if position < len(args) else kwargs.get(name)


class _Mode(TorchFunctionMode):
    def __init__(self, listener: _Listener) -> None:
        super().__init__()
        self._listener = listener
        self.in_attention_layer = False

    def __torch_function__(self, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        if func is F.multi_head_attention_forward and all(kind is Tensor for kind in kinds):
            return self._look_inside(func, args, kwargs)
        result = func(*args, **kwargs)
        if func in _WATCHED:
            self._listener(func, args, kwargs, result)
        return result

    def _look_inside(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Runs its body under the mode, without the first lines that hand it over to the mode."""
        names = func.__globals__ | {"has_torch_function": lambda arguments: False}
        body = types.FunctionType(func.__code__, names, argdefs=func.__defaults__)
        body.__kwdefaults__ = func.__kwdefaults__
        self.in_attention_layer = True
        try:
            with self:
                return body(*args, **kwargs)
        finally:
            self.in_attention_layer = False


@dataclasses.dataclass
class _Place:
    """An observed module, or the model."""

    name: str
    attends: bool
    expert_counts: set[int]
    avoided: bool
    found: set[Kind] = dataclasses.field(default_factory=set)
    load: routing.Load = dataclasses.field(default_factory=routing.Load)
    uses_top_k: bool = False


class Calls:
    def __init__(self, reporter: Reporter, reports: Callable[[str], bool]) -> None:
        self._reporter = reporter
        self._reports = reports
        self._mode = _Mode(self._after_call)
        self._places: dict[str, _Place] = {}
        # The places that the pass is in, outermost first, each with the number of graphs by then.
        self.path: list[tuple[_Place, int]] = []
        self._mode_depth = 0  # The length of `path` when the mode went on, or 0.
        self._due: set[Kind] = set()
        self._samples = 0
        self.silent: list[int] = []  # What a module seems to have, and has not shown.
        self.active = True  # Whether it wants `enter`. The first step shows what gets compiled.

    def follow(self, modules: dict[str, nn.Module]) -> None:
        self.close()
        self._places = {
            name: _Place(
                name, attention.attends(each), routing.expert_counts(each), _takes_no_mode(each)
            )
            for name, each in modules.items()
        }
        self._samples = 0

    def begin_step(self) -> None:
        """Of each step but the first."""
        self.close()
        if self._due:
            self._samples += 1
            if self._samples <= _FIRST_SEARCHES or self._samples % _SEARCH_EVERY == 1:
                self.silent = self._find_silent()
        sends = self._reporter.collector.sends
        self._due = {kind for kind in (Kind.attention_logit, Kind.expert_load) if sends(kind)}
        self.active = bool(self._due)

    def enter(self, name: str, module: nn.Module) -> None:
        if (place := self._places.get(name)) is None:
            return
        self.path.append((place, _graphs_compiled()))
        searches = self._samples < _FIRST_SEARCHES or self._samples % _SEARCH_EVERY == 0
        if self._mode_depth or not self._due or not (searches or place.found):
            return
        if searches:
            place.avoided |= _takes_no_mode(module)
        if not place.avoided and not devices.capturing():
            self._mode.__enter__()  # type: ignore[no-untyped-call]
            self._mode_depth = len(self.path)

    def leave(self, name: str) -> None:
        place, graphs = self.path[-1]
        if place.name != name:
            return
        if self._mode_depth == len(self.path):
            self._end_mode()
        self.path.pop()
        place.avoided |= _graphs_compiled() != graphs

    def close(self) -> None:
        self._end_mode()
        self.path.clear()

    def _end_mode(self) -> None:
        if self._mode_depth and _get_current_function_mode() is self._mode:  # type: ignore[no-untyped-call]
            self._mode.__exit__(None, None, None)  # type: ignore[no-untyped-call]
        self._mode_depth = 0

    def _find_silent(self) -> list[int]:
        finders = [place for place in self._places.values() if place.found]

        def shown(place: _Place, kind: Kind) -> bool:
            return any(kind in each.found and _nested(place.name, each.name) for each in finders)

        return [
            self._reporter.id_of(kind, place.name)
            for place in self._places.values()
            for kind, has in (
                (Kind.attention_logit, place.attends),
                (Kind.expert_load, place.expert_counts),
            )
            if has and place.name and kind in self._due and not shown(place, kind)
        ]

    def _after_call(
        self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any
    ) -> None:
        if not self.path or torch._C._current_graph_task_id() != -1:
            return
        place = self.path[-1][0]
        try:
            with _unseen():
                if func in _TOP_K or func in _TOP_ONE:
                    kind, values = Kind.expert_load, self._load(place, func, args, kwargs, result)
                else:
                    kind, values = Kind.attention_logit, self._logits(place, func, args, kwargs)
        except RuntimeError:  # One observation is lost, and no more.
            self._reporter.collector.count_lost(1)
            return
        if values is not None and kind in self._due and self._reports(place.name):
            place.found.add(kind)
            self._reporter.observe(self._reporter.id_of(kind, place.name or "model"), values)

    def _logits(
        self, place: _Place, func: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Tensor | None:
        if func is F.scaled_dot_product_attention:
            query, key = _argument(args, kwargs, 0, "query"), _argument(args, kwargs, 1, "key")
            return attention.logit_bound(query, key, kwargs.get("scale"))
        logits = _argument(args, kwargs, 0, "input")
        dims = 3 if self._mode.in_attention_layer else 4
        fits = logits.dim() >= dims and _argument(args, kwargs, 1, "dim") in (-1, logits.dim() - 1)
        return attention.largest_logits(logits) if place.attends and fits else None

    def _load(
        self, place: _Place, func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any
    ) -> Tensor | None:
        scores, top_k = _argument(args, kwargs, 0, "input"), func in _TOP_K
        if scores.dim() < 2 or scores.shape[-1] not in place.expert_counts:
            return None
        dim = _argument(args, kwargs, 2 if top_k else 1, "dim")
        dim = -1 if dim is None and top_k else dim
        if not isinstance(dim, int) or dim not in (-1, scores.dim() - 1):
            return None
        # A balancing loss may take the argmax of what `topk` has chosen from.
        if place.uses_top_k and not top_k:
            return None
        indices = local(result[1] if isinstance(result, tuple) else result)
        if type(indices) is not Tensor:
            return None
        place.uses_top_k = top_k
        place.found.add(Kind.expert_load)
        place.load.add(indices, scores.shape[-1])
        return place.load.take()


def _nested(one: str, other: str) -> bool:
    return not other or f"{one}.".startswith(f"{other}.") or f"{other}.".startswith(f"{one}.")
