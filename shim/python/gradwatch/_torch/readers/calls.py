"""Now and then, sees the functions that modules call, to find attention and routing.

A function mode sees a call however its function was imported. It slows every call under it, and
would make a graph be compiled again. So it is on only in the steps that are due, only in modules
where it has found something, and never around compiled code.
"""

import functools
import inspect
import threading
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from gradwatch._core import Kind
from gradwatch._torch import private
from gradwatch._torch.model import devices, names
from gradwatch._torch.model.tensors import local
from gradwatch._torch.patches import Patches
from gradwatch._torch.readers import attention, routing
from gradwatch._torch.readers.reader import Reader

# It looks in all modules in its first sampled steps, and in one of this many later ones.
_FIRST_SEARCHES = 2
_SEARCH_EVERY = 100

_KINDS = (Kind.attention_logit, Kind.expert_load)
_MODEL = "model"  # The name of what is found outside the observed modules.

_SOFTMAXES = (F.softmax, torch.softmax, Tensor.softmax)
_TOP_K = (torch.topk, Tensor.topk)
_MAXIMA = (torch.max, Tensor.max, torch.amax, Tensor.amax)
_CHOICES = (*_TOP_K, torch.argmax, Tensor.argmax, torch.max, Tensor.max)
_WATCHED = frozenset(
    (
        F.scaled_dot_product_attention,
        F.multi_head_attention_forward,
        *_SOFTMAXES,
        *_MAXIMA,
        *_CHOICES,
    )
)

_ASKS_FIRST = torch.__version__ < "2.11.0a0"  # An older compiler cannot look into that set.

_Listener = Callable[[Any, Sequence[Any], dict[str, Any], Any], None]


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
        if (_ASKS_FIRST and is_dynamo_compiling()) or func not in _WATCHED or is_dynamo_compiling():
            return func(*args, **kwargs)
        if func is F.multi_head_attention_forward and all(kind is Tensor for kind in kinds):
            return self._look_inside(func, args, kwargs)
        result = func(*args, **kwargs)
        if func is not F.multi_head_attention_forward:
            self._listener(func, args, kwargs, result)
        return result

    def remove(self) -> None:
        """From this thread's stack, also from under a mode that the job has entered since."""
        if private.count_function_modes() and (top := private.pop_function_mode()) is not self:
            self.remove()
            private.push_function_mode(top)

    def _look_inside(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Runs its body under the mode, without the first lines that hand it over to the mode."""
        known = func.__globals__ | {"has_torch_function": lambda arguments: False}
        body = types.FunctionType(func.__code__, known, argdefs=func.__defaults__)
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
        self.found: list[Kind] = []
        self.holder: nn.Module | None = None  # The part of it in which all of that was, if any.
        self.load = routing.Load()
        self.uses_top_k = False
        self.shifted: torch.Size | None = None  # The shape of logits whose maximum has been taken.
        self.has_run = False  # With no mode, which shows whether it compiles anything.

    def takes_mode(self, compiling: set[type]) -> bool:
        """A mode would also take an attention layer in eval mode off its fast path."""
        for each in self.modules:
            if (
                type(each) in compiling
                or private.COMPILED in private.module_table(each)
                or private.compiled_call(each) is not None
            ):
                return False
            if not each.training and isinstance(each, nn.MultiheadAttention):
                return False
        return self.has_run

    def note(self, kind: Kind) -> None:
        """From inside the call that has shown it."""
        frame = inspect.currentframe()
        while frame is not None and frame.f_code.co_name != private.MODULE_CALL:
            frame = frame.f_back
        holder: Any = frame and frame.f_locals.get("self")
        # One holder will do, if the call is in a part of this module.
        is_part = any(holder is each for each in self.modules[1:])
        is_only = not self.found or self.holder is holder
        self.holder = holder if self.name and is_part and is_only else None
        self.found += [kind] * (kind not in self.found)

    def suspects(self) -> set[type]:
        """Of having compiled a graph. Other modules of these classes will run the same graph."""
        inner = (type(each) for each in self.modules[1:] if self.name)
        return {type(self.modules[0]), *(c for c in inner if not c.__module__.startswith("torch."))}


class Calls(Reader):
    what = "attention and routing"

    def start(self) -> None:
        self.patches.on_close(self._leave_all)
        self._on_gpu = devices.is_gpu(self.job.device)
        self._mode = _Mode(self._after_call)
        self._places: dict[str, _Place] = {}
        self.path: list[_Place] = []  # The places that the pass is in, outermost first.
        self._thread = 0  # Of that pass. A mode belongs to a thread.
        self._mode_depth = 0  # The length of `path` when the mode went on, or 0.
        self._graphs = 0  # Compiled by the time that `path` last changed.
        self._compiling: set[type] = set()
        self._in_modules: list[Kind] = []  # What has been found in a place other than the model.
        self._due: list[Kind] = []
        self._samples = 0
        self._silent: list[int] = []  # What a module seems to have, and has not shown.
        self._failure: Exception | None = None
        self._searches = True  # In this step, if it is due.
        self._under_mode = Patches(self.fail)
        self._is_new = True  # Whether the modules have yet to run in a step, with no mode.

    def follow(self, blocks: Sequence[names.Branch], roots: Sequence[names.Branch]) -> None:
        modules = {each.name or _MODEL: each.layers[0] for each in blocks}
        if modules and len(roots) == 1:
            modules[""] = roots[0].layers[0]
        self._leave_all()
        earlier = self._places
        self._places = {
            name: _Place(name, each, self.job.options.reports(name or _MODEL))
            for name, each in modules.items()
        }
        for name, place in self._places.items():
            if name in earlier and earlier[name].modules == place.modules:
                self._places[name] = earlier[name]
        self._samples = 0
        self._is_new = self._searches = True

    def before_vote(self) -> None:
        if self._silent:
            self.rank.expect(self._silent)

    def begin_step(self) -> None:
        if self.path:
            self._leave_all()
        if self._due:
            if self._searches:
                self._silent = self._find_silent()
            self._samples += 1
        self._due = list(filter(self.rank.sends, _KINDS)) if self.job.is_placed else []
        self._searches = self._samples < _FIRST_SEARCHES or self._samples % _SEARCH_EVERY == 0
        if self._due or self._is_new:
            self._is_new = False
            self.job.visitors.append(self)

    def enter(self, name: str) -> None:
        place = self._places.get(name)
        if place is None or (self.path and self._thread != threading.get_ident()):
            return
        if self.path and self.path[0] is place:  # A KeyboardInterrupt ends a pass with no hook.
            self._leave_all()
        if (graphs := private.graphs_compiled()) != self._graphs:
            self._note_graphs(graphs)
        self._thread = threading.get_ident()
        self.path.append(place)
        if self._mode_depth or not self._due or not (place.found or self._searches):
            return
        if place.takes_mode(self._compiling) and not (self._on_gpu and devices.capturing()):
            self._mode_depth = len(self.path)
            if (
                self._searches
                or place.holder is None
                or "forward" in vars(place.holder)
                or self.job.options.activations != "blocks"
            ):
                private.push_function_mode(self._mode)
                self._under_mode.on_close(self._mode.remove)
            else:
                run = functools.partial(self._run_under_mode, place.holder.forward)
                self._under_mode.shadow(place.holder, "forward", run)

    def _run_under_mode(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        private.push_function_mode(self._mode)
        try:
            return forward(*args, **kwargs)
        finally:
            self._mode.remove()

    def leave(self, name: str) -> None:
        if not self.path or self._thread != threading.get_ident() or self.path[-1].name != name:
            return
        if self._mode_depth == len(self.path):
            self._under_mode.close()
            self._mode_depth = 0
        if (graphs := private.graphs_compiled()) != self._graphs:
            self._note_graphs(graphs)
        self.path.pop().has_run = True
        if self._failure is not None:
            raise self._failure

    def _note_graphs(self, graphs: int) -> None:
        self._graphs = graphs
        if self.path:
            self._compiling |= self.path[-1].suspects()

    def _leave_all(self) -> None:
        self._under_mode.close()
        self._mode_depth = 0
        self.path.clear()

    def _find_silent(self) -> list[int]:
        finders = [place for place in self._places.values() if place.found]

        def shown(place: _Place, kind: Kind) -> bool:
            return any(kind in each.found and _nested(place.name, each.name) for each in finders)

        return [
            self.rank.id_of(kind, place.name)
            for place in self._places.values()
            for kind, has in zip(_KINDS, (place.attends, place.expert_counts), strict=True)
            if has and place.name and kind in self._due and not shown(place, kind)
        ]

    def _after_call(
        self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any
    ) -> None:
        """Never raises."""
        if not self.path or private.graph_task_id() != -1:
            return
        fused = func is F.scaled_dot_product_attention
        first = args[0] if args else kwargs.get("query" if fused else "input")
        if not isinstance(first, Tensor):  # A tracer's stand-in.
            return
        try:
            # Selective checkpointing counts the operations that its mode sees.
            with private.without_dispatch_modes(), private.without_autocast():
                if fused:
                    self._see_attention(first, args[1] if len(args) > 1 else kwargs["key"], kwargs)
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
        except (RuntimeError, TypeError, ValueError, IndexError):  # One observation is lost.
            self.rank.count_lost(1)
        except Exception as error:  # noqa: BLE001
            self._failure = error  # The mode cannot be removed from inside one of its calls.

    def _wants(self, kind: Kind, place: _Place) -> bool:
        """What the model does beside its modules, as in a balancing loss, repeats what they did."""
        if place.name:
            self._in_modules += [kind] * (kind not in self._in_modules)
        elif kind in self._in_modules:
            return False
        if place.reported and (self._searches or kind not in place.found):
            place.note(kind)
        return place.reported and kind in self._due

    def _report(self, kind: Kind, place: _Place, values: Tensor | None) -> None:
        if values is not None:
            self.rank.observe(self.rank.id_of(kind, place.name or _MODEL), values)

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
