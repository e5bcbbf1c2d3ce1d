"""Now and then, sees the functions that modules call, to find attention and routing.

A function mode sees a call however its function was imported. It slows every call under it, and
would make a graph be compiled again. So it is on only in the steps that are due, only in modules
where it has found something, and never around compiled code.
"""

import contextlib
import sys
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gradwatch._core import Kind
from gradwatch._model import devices
from gradwatch._model.tensors import local
from gradwatch._observe import attention, routing
from gradwatch._observe.reporter import Reporter

# It looks in all modules in its first sampled steps, and in one of this many later ones.
_FIRST_SEARCHES = 2
_SEARCH_EVERY = 100

_KINDS = (Kind.attention_logit, Kind.expert_load)
_MODEL = "model"  # The name of what is found outside the observed modules.

_SOFTMAXES = (F.softmax, torch.softmax, Tensor.softmax)
_TOP_K = (torch.topk, Tensor.topk)
_MAXIMA = (torch.max, Tensor.max, torch.amax, Tensor.amax)
_CHOICES = (*_TOP_K, torch.argmax, Tensor.argmax, torch.max, Tensor.max)
_WATCHED = frozenset((F.scaled_dot_product_attention, *_SOFTMAXES, *_MAXIMA, *_CHOICES))

_Listener = Callable[[Any, Sequence[Any], dict[str, Any], Any], None]


def _graphs_compiled() -> int:
    dynamo = sys.modules.get("torch._dynamo.utils")
    return dynamo.counters["stats"]["unique_graphs"] if dynamo else 0


@contextlib.contextmanager
def _unseen() -> Iterator[None]:
    """For our own operations. Selective checkpointing counts those that its mode sees."""
    with torch.no_grad(), torch._C._DisableTorchDispatch(), torch._C._DisableAutocast():
        yield


def _argument(args: Sequence[Any], kwargs: dict[str, Any], position: int, name: str) -> Any:
    return args[position] if position < len(args) else kwargs.get(name)


def _is_last(dim: object, tensor: Tensor) -> bool:
    return isinstance(dim, int) and dim in (-1, tensor.dim() - 1)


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

    def remove(self) -> None:
        """From this thread's stack, also from under a mode that the job has entered since."""
        stack = torch._C
        modes = [
            stack._pop_torch_function_stack() for _ in range(stack._len_torch_function_stack())
        ]
        for mode in reversed(modes):
            if mode is not self:
                stack._push_on_torch_function_stack(mode)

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


class _Place:
    """An observed module, or the model."""

    def __init__(self, name: str, module: nn.Module, reported: bool) -> None:
        self.name = name
        self.reported = reported
        self.modules = list(module.modules())
        self.attends = attention.attends(module)
        self.expert_counts = routing.expert_counts(module)
        self.found: set[Kind] = set()
        self.load = routing.Load()
        self.uses_top_k = False
        self.shifted: torch.Size | None = None  # The shape of logits whose maximum has been taken.
        self.has_run = False  # With no mode, which shows whether it compiles anything.

    def takes_mode(self, compiling: set[type]) -> bool:
        """A mode would also take an attention layer in eval mode off its fast path."""
        return self.has_run and not any(
            type(each) in compiling
            or "_orig_mod" in each._modules
            or each._compiled_call_impl is not None
            or (not each.training and isinstance(each, nn.MultiheadAttention))
            for each in self.modules
        )

    def suspects(self) -> set[type]:
        """Of having compiled a graph. Other modules of these classes will run the same graph."""
        inner = (type(each) for each in self.modules[1:] if self.name)
        return {type(self.modules[0]), *(c for c in inner if not c.__module__.startswith("torch."))}


class Calls:
    def __init__(self, reporter: Reporter, reports: Callable[[str], bool]) -> None:
        self._reporter = reporter
        self._reports = reports
        self._mode = _Mode(self._after_call)
        self._places: dict[str, _Place] = {}
        self.path: list[_Place] = []  # The places that the pass is in, outermost first.
        self._thread = 0  # Of that pass. A mode belongs to a thread.
        self._mode_depth = 0  # The length of `path` when the mode went on, or 0.
        self._graphs = 0  # Compiled by the time that `path` last changed.
        self._compiling: set[type] = set()
        self._in_modules: set[Kind] = set()  # What has been found in a place other than the model.
        self._due: set[Kind] = set()
        self._samples = 0
        self.silent: list[int] = []  # What a module seems to have, and has not shown.
        self.active = True  # Whether it wants `enter`.

    def follow(self, modules: dict[str, nn.Module]) -> None:
        self._leave_all()
        earlier = self._places
        self._places = {
            name: _Place(name, each, self._reports(name or _MODEL))
            for name, each in modules.items()
        }
        for name, place in self._places.items():
            if name in earlier and earlier[name].modules == place.modules:
                self._places[name] = earlier[name]
        self._samples = 0
        self.active = True

    def begin_step(self) -> None:
        """Of each step but the first."""
        if self.path:
            self._leave_all()
        if self._due:
            if self._searches():
                self.silent = self._find_silent()
            self._samples += 1
        self._due = set(filter(self._reporter.collector.sends, _KINDS))
        self.active = bool(self._due)

    def _searches(self) -> bool:
        return self._samples < _FIRST_SEARCHES or self._samples % _SEARCH_EVERY == 0

    def enter(self, name: str) -> None:
        place = self._places.get(name)
        if place is None or (self.path and self._thread != threading.get_ident()):
            return
        if self.path and self.path[0] is place:  # A KeyboardInterrupt ends a pass with no hook.
            self._leave_all()
        self._note_graphs()
        self._thread = threading.get_ident()
        self.path.append(place)
        if self._mode_depth or not self._due or not (place.found or self._searches()):
            return
        if place.takes_mode(self._compiling) and not devices.capturing():
            self._mode.__enter__()
            self._mode_depth = len(self.path)

    def leave(self, name: str) -> None:
        if self._thread != threading.get_ident() or self.path[-1].name != name:
            return
        if self._mode_depth == len(self.path):
            self._end_mode()
        self._note_graphs()
        self.path.pop().has_run = True

    def _note_graphs(self) -> None:
        before, self._graphs = self._graphs, _graphs_compiled()
        if self.path and self._graphs != before:
            self._compiling |= self.path[-1].suspects()

    def _leave_all(self) -> None:
        self._end_mode()
        self.path.clear()

    def _end_mode(self) -> None:
        if self._mode_depth:
            self._mode.remove()
        self._mode_depth = 0

    def close(self) -> None:
        self._leave_all()
        self._places = {}

    def _find_silent(self) -> list[int]:
        finders = [place for place in self._places.values() if place.found]

        def shown(place: _Place, kind: Kind) -> bool:
            return any(kind in each.found and _nested(place.name, each.name) for each in finders)

        return [
            self._reporter.id_of(kind, place.name)
            for place in self._places.values()
            for kind, has in zip(_KINDS, (place.attends, place.expert_counts), strict=True)
            if has and place.name and kind in self._due and not shown(place, kind)
        ]

    def _after_call(
        self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any
    ) -> None:
        """Never raises."""
        if not self.path or torch._C._current_graph_task_id() != -1:
            return
        fused = func is F.scaled_dot_product_attention
        first = _argument(args, kwargs, 0, "query" if fused else "input")
        if not isinstance(first, Tensor):  # A tracer's stand-in.
            return
        try:
            with _unseen():
                if fused:
                    self._see_attention(first, _argument(args, kwargs, 1, "key"), kwargs)
                    return
                position = 2 if func in _TOP_K else 1
                dim = _argument(args, kwargs, position, "dim")
                if not _is_last(-1 if dim is None and func in _TOP_K else dim, first):
                    return
                if func in _SOFTMAXES:
                    self._see_logits(first, is_softmax=True)
                elif func in _MAXIMA and _argument(args, kwargs, 2, "keepdim"):
                    self._see_logits(first, is_softmax=False)
                if func in _CHOICES and _argument(args, kwargs, 3, "largest") is not False:
                    self._see_choices(first, result, func in _TOP_K)
        except Exception:  # One observation is lost, and no more.
            self._reporter.collector.count_lost(1)

    def _wants(self, kind: Kind, place: _Place) -> bool:
        """What the model does beside its modules, as in a balancing loss, repeats what they did."""
        if place.name:
            self._in_modules.add(kind)
        elif kind in self._in_modules:
            return False
        if place.reported:
            place.found.add(kind)
        return place.reported and kind in self._due

    def _report(self, kind: Kind, place: _Place, values: Tensor | None) -> None:
        if values is not None:
            self._reporter.observe(self._reporter.id_of(kind, place.name or _MODEL), values)

    def _see_attention(self, query: Tensor, key: Tensor, kwargs: dict[str, Any]) -> None:
        place, kind = self.path[-1], Kind.attention_logit
        if attention.has_whole_heads(query, key) and self._wants(kind, place):
            self._report(kind, place, attention.logit_bound(query, key, kwargs.get("scale")))

    def _see_logits(self, logits: Tensor, is_softmax: bool) -> None:
        """Some subtract each row's maximum first, so that their softmax sees nothing above zero."""
        place = next((each for each in reversed(self.path) if each.attends), None)
        if place is None or logits.dim() < (3 if self._mode.in_attention_layer else 4):
            return
        shifted, place.shifted = place.shifted, None if is_softmax else logits.shape
        if is_softmax and shifted == logits.shape:
            return
        if attention.has_whole_heads(logits) and self._wants(Kind.attention_logit, place):
            self._report(Kind.attention_logit, place, attention.largest_logits(logits))

    def _see_choices(self, scores: Tensor, result: Any, top_k: bool) -> None:
        experts = scores.shape[-1] if scores.dim() > 1 else 0
        place = next((each for each in reversed(self.path) if experts in each.expert_counts), None)
        # A balancing loss may take the argmax of what `topk` has chosen from.
        if place is None or (place.uses_top_k and not top_k):
            return
        indices = local(result[1] if isinstance(result, tuple) else result)
        if type(indices) is Tensor and self._wants(Kind.expert_load, place):
            place.uses_top_k = top_k
            place.load.add(indices, experts)
            self._report(Kind.expert_load, place, place.load.take())


def _nested(one: str, other: str) -> bool:
    return not other or f"{one}.".startswith(f"{other}.") or f"{other}.".startswith(f"{one}.")
