"""Now and then, sees the functions that modules call, to find attention, routing and fp8.

A function mode sees a call however its function was imported. It slows every call under it, and
would make a graph be compiled again. So it is on only in the steps that are due, only in modules
where it has found something, and never around compiled code. That shows its calls itself.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from gradwatch._core import Kind
from gradwatch._options import Options
from gradwatch._torch import private
from gradwatch._torch.model import devices, names
from gradwatch._torch.model.tensors import local
from gradwatch._torch.patches import Patches
from gradwatch._torch.readers import attention, casts, compiled, graphs, sightings
from gradwatch._torch.readers.places import Place, callers
from gradwatch._torch.readers.reader import Reader
from gradwatch._torch.readers.sightings import WATCHED, Sight, Sighting

# It looks in all modules in its first sampled steps, and in one of this many later ones.
_FIRST_SEARCHES = 2
_SEARCH_EVERY = 100

SIGNALS = {Kind.attention_logit: "attention logits", Kind.expert_load: "expert load"}
_NO_CALL = {
    Kind.attention_logit: "it may run in another library's fused kernel",
    Kind.expert_load: "the experts may be chosen in a fused kernel or by sorting",
}
_MODEL = "model"  # The name of what is found outside the observed modules.

_ASKS_FIRST = torch.__version__ < "2.11.0a0"  # An older compiler cannot look into that set.

_SEEN = WATCHED | casts.CASTS

_Listener = Callable[[Any, Sequence[Any], dict[str, Any], Any], None]


def kinds_asked(options: Options) -> list[Kind]:
    return [kind for kind in SIGNALS if options.every[kind] and options.activations != "none"]


class _Mode(TorchFunctionMode):
    def __init__(self, listener: _Listener, see_cast: Callable[[Tensor, float], None]) -> None:
        super().__init__()
        self._listener, self._see_cast = listener, see_cast
        self.in_attention_layer = False
        self.remove = functools.partial(private.remove_function_mode, self)

    @private.never_compile_alone
    def __torch_function__(self, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (_ASKS_FIRST and is_dynamo_compiling()) or func not in _SEEN or is_dynamo_compiling():
            return func(*args, **kwargs)
        if func in casts.CASTS:  # Before the call, which may change its argument.
            if limit := casts.limit_of(func, args, kwargs):
                self._see_cast(args[0], limit)
            return func(*args, **kwargs)
        if func is F.multi_head_attention_forward and all(kind is Tensor for kind in kinds):
            return self._look_inside(args, kwargs)
        result = func(*args, **kwargs)
        if func is not F.multi_head_attention_forward:
            self._listener(func, args, kwargs, result)
        return result

    def _look_inside(self, args: Any, kwargs: Any) -> Any:
        body = sightings.attention_layer()
        self.in_attention_layer = True
        try:
            with self:
                return body(*args, **kwargs)
        finally:
            self.in_attention_layer = False


class Calls(Reader):
    what = "attention and routing"

    def start(self) -> None:
        self.patches.on_close(self._leave_all)
        self._on_gpu = devices.is_gpu(self.job.device)
        self._mode = _Mode(self._after_call, functools.partial(self._guarded, self._see_cast))
        self._places: dict[str, Place] = {}
        self.path: list[Place] = []  # The places that the pass is in, outermost first.
        self._thread = 0  # Of that pass. A mode belongs to a thread.
        self._mode_depth = 0  # The length of `path` when the mode went on, or 0.
        # Compiled by the time that `path` last changed, and how many were FlexAttention's alone.
        self._graphs, self._flex_graphs = private.graphs_compiled(), graphs.flex_graphs
        self._came_late = self._graphs > 0
        self._compiling: set[type] = set()
        self._calling_flex: set[type] = set()
        self._compiled_under_mode = False  # In this step.
        self._in_modules: list[Kind] = []  # What has been found in a place other than the model.
        self._due: list[Kind] = []
        self._samples = 0
        self._silent: list[int] = []  # What a module seems to have, and has not shown.
        self._failure: Exception | None = None
        self._searches = True  # In this step, if it is due.
        self._under_mode = Patches(self.fail)
        self._is_new = True  # Whether the modules have yet to run in a step, with no mode.
        self._asked = kinds_asked(self.job.options)
        if compiled.available and self.job.options.activations != "none":
            graphs.follow(self, self.patches)

    def follow(self, blocks: Sequence[names.Branch], roots: Sequence[names.Branch]) -> None:
        modules = {each.name or _MODEL: each.layers[0] for each in blocks}
        if modules and len(roots) == 1:
            modules[""] = roots[0].layers[0]
        self._leave_all()
        earlier = self._places
        self._places = {
            name: Place(name, each, self.job.options.reports(name or _MODEL))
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
        if self._compiled_under_mode:  # Such places get no mode again, and run their old graphs.
            self._compiled_under_mode = False
            for place in self._places.values():
                if place.compiles(self._compiling | self._calling_flex):
                    place.found.clear()
        if self._due:
            self._samples += 1
            if self._searches:
                self._note_silent()
        self._due = list(filter(self.rank.sends, SIGNALS)) if self.job.is_placed else []
        self._due += [Kind.saturation] if self._due else []
        self._searches = self._samples < _FIRST_SEARCHES or self._samples % _SEARCH_EVERY == 0
        if self._due or self._is_new:
            self._is_new = False
            self.job.visitors.append(self)

    def _step_into(self, name: str) -> Place | None:
        place = self._places.get(name)
        if place is None or (self.path and self._thread != threading.get_ident()):
            return None
        if self.path and self.path[0] is place:  # A KeyboardInterrupt ends a pass with no hook.
            self._leave_all()
        if private.graphs_compiled() != self._graphs:
            self._note_graphs()
        self._thread = threading.get_ident()
        self.path.append(place)
        if self._due and self._searches and place.has_run:
            place.searched = True
        return place

    def enter(self, name: str) -> None:
        place = self._step_into(name)
        if place is None or self._mode_depth or not self._due or not place.has_run:
            return
        if not (place.found or self._searches) or (self._on_gpu and devices.capturing()):
            return
        if place.compiles(self._compiling) or (place.layers and place.has_fast_path()):
            return
        calls_flex = bool(self._calling_flex) and place.compiles(self._calling_flex)
        routers = [it for it in place.routers if "forward" not in vars(it)] if calls_flex else []
        if calls_flex and not routers:
            return
        self._mode_depth = len(self.path)
        parts = routers
        if not calls_flex and place.holder is not None and "forward" not in vars(place.holder):
            is_known = not self._searches and self.job.options.activations == "blocks"
            parts = [place.holder] * is_known
        for part in parts:
            run = functools.partial(self._run_under_mode, part.forward)
            self._under_mode.shadow(part, "forward", run)
        if not parts:
            private.push_function_mode(self._mode)
            self._under_mode.on_close(self._mode.remove)

    def cross_in_graph(self, name: str, enters: bool, grad_enabled: bool) -> None:
        if not enters:
            self.leave(name)
        elif (self.path or self.job.is_training(grad_enabled)) and (place := self._step_into(name)):
            place.is_in_graph = True

    def _run_under_mode(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        private.push_function_mode(self._mode)
        try:
            return forward(*args, **kwargs)
        finally:
            self._mode.remove()

    def leave(self, name: str) -> None:
        if self._thread != threading.get_ident() or self._places.get(name) not in self.path:
            return
        while self.path[-1].name != name:  # An exception has ended a graph before its last mark.
            self.path.pop()
        if private.graphs_compiled() != self._graphs:
            self._note_graphs()
        if self._mode_depth >= len(self.path):
            self._under_mode.close()
            self._mode_depth = 0
        self.path.pop().has_run = True
        if self._failure is not None:
            raise self._failure

    def _note_graphs(self) -> None:
        count = private.graphs_compiled()
        only_flex = count - self._graphs == graphs.flex_graphs - self._flex_graphs
        self._graphs, self._flex_graphs = count, graphs.flex_graphs
        if self.path:
            place = self.path[-1]
            self._compiled_under_mode |= bool(self._mode_depth) and not place.compiles(
                self._calling_flex
            )
            (self._calling_flex if only_flex else self._compiling).update(place.suspects())

    def _leave_all(self) -> None:
        self._under_mode.close()
        self._mode_depth = 0
        self.path.clear()

    def _note_silent(self) -> None:
        """At the end of a step in which it has searched."""
        places = list(self._places.values())
        for place in places:
            place.searches += place.searched
            place.searched = False
        self._silent = []
        for kind in filter(SIGNALS.__contains__, self._due):
            finders = [each for each in places if kind in each.found]
            silent = [
                place
                for place in places
                if place.name and place.seems_to_have(kind)
                if not any(map(place.is_nested_with, finders))
            ]
            self._silent += [self.rank.id_of(kind, place.name) for place in silent]
            if certain := [each for each in silent if self._hides(each)]:
                more = f" and {len(certain) - 1} more" * (len(certain) > 1)
                why = self._why_silent(certain[0], kind)
                self.rank.note_unseen(SIGNALS[kind], f"in {certain[0].name}{more}, {why}")

    def _hides(self, place: Place) -> bool:
        """Whether it has run in vain often enough. One that is never called hides nothing."""
        if any(
            each.name and place.name.startswith(f"{each.name}.") for each in self._places.values()
        ):
            return False  # The outer one answers for it.
        if place.searches:
            return place.searches >= _FIRST_SEARCHES
        # Hooks that the compiler has left out do not tell whether their modules run.
        left_out = self._came_late or (not compiled.available and private.graphs_compiled() > 0)
        rivals = (each for each in self._places.values() if each.name and each.has_run)
        return left_out and self._samples >= _FIRST_SEARCHES and not any(rivals)

    def _why_silent(self, place: Place, kind: Kind) -> str:
        if kind is Kind.attention_logit and place.has_split_heads:
            return "context parallelism gives each rank only a part of each head"
        if kind is Kind.attention_logit and place.has_fast_path():
            return "nn.MultiheadAttention is in eval mode"
        compiles = not place.has_run or place.compiles(self._compiling | self._calling_flex)
        if compiles and not compiled.available:
            return "compiled code is read only from PyTorch 2.11 on"
        if compiles and self._came_late and not place.is_in_graph:
            return "the code may have been compiled before the Watch was made"
        if compiles and not place.is_in_graph:
            return f"{_NO_CALL[kind]}, or in eager code beside compiled code"
        if place.is_in_graph:
            return f"{_NO_CALL[kind]}, or under vmap, cond or a nested region"
        return _NO_CALL[kind]

    def is_running(self) -> bool:
        inside = set(map(id, callers()))
        return any(id(each.modules[0]) in inside for each in self._places.values())

    def see_reordering(self) -> None:
        self.job.name_no_rows()

    def seeks(self, sight: Sight, experts: int | None) -> bool:
        places = self._places.values()
        if sight in sightings.CHOICES:
            counts = {count for each in places for count in each.expert_counts}
            fits = bool(counts) if experts is None else experts in counts
            return Kind.expert_load in self._asked and fits
        attends = sight is Sight.QUERY_AND_KEY or any(each.attends for each in places)
        return Kind.attention_logit in self._asked and attends

    def see(self, sighting: Sighting) -> None:
        """From a graph, in every step."""
        is_ours = self._due and self.path and self._thread == threading.get_ident()
        if is_ours and self.rank.on and not (self._on_gpu and devices.capturing()):
            self._guarded(self._see, sighting)

    def _after_call(
        self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any
    ) -> None:
        if not self.path:
            return
        is_usual = len(args) > 1 and type(args[0]) is Tensor and type(args[1]) is Tensor
        if is_usual and func is F.scaled_dot_product_attention:
            self._guarded(self._see_attention, args[0], args[1], kwargs.get("scale"))
        else:
            self._guarded(self._see_call, func, args, kwargs, result)

    def _guarded(self, look: Callable[..., None], *arguments: Any) -> None:
        """Never raises."""
        try:
            if private.graph_task_id() == -1:
                # Selective checkpointing counts the operations that its mode sees.
                with private.without_dispatch_modes(), private.without_autocast():
                    look(*arguments)
        except (RuntimeError, TypeError, ValueError, IndexError):  # One observation is lost.
            self.rank.count_lost(1)
        except Exception as error:  # noqa: BLE001
            self._failure = error  # The mode cannot be removed from inside one of its calls.

    def _see_call(
        self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any
    ) -> None:
        first = sightings.subject(func, args, kwargs)
        if not isinstance(first, Tensor):  # A tracer's stand-in.
            return
        in_layer = self._mode.in_attention_layer
        for sight in sightings.sights(func, args, kwargs, first.dim(), in_layer):
            if sight in sightings.CHOICES:
                indices = result[1] if isinstance(result, tuple) else result
                self._see(Sighting(sight, indices, experts=first.shape[-1]))
                continue
            is_fused = sight is Sight.QUERY_AND_KEY
            key: Any = sightings.argument(args, kwargs, 1, "key") if is_fused else None
            is_split = hasattr(first, "placements") and any(
                map(attention.splits_heads, (first, key))
            )
            sight = Sight.SPLIT_HEADS if is_split else sight
            self._see(Sighting(sight, first, key, kwargs.get("scale")))

    def _see(self, sighting: Sighting) -> None:
        sight, tensor, key, scale, experts = sighting
        if sight is Sight.SPLIT_HEADS:
            for place in self.path:
                place.has_split_heads = True
        elif sight is Sight.QUERY_AND_KEY:
            self._see_attention(tensor, key, scale)
        elif sight in sightings.CHOICES:
            self._see_choices(local(tensor), experts, sight is Sight.TOP_K)
        elif sight is not Sight.RECIPE:
            self._see_logits(tensor, sight is Sight.SOFTMAX)
        elif Kind.attention_logit in self._due and any(each.attends for each in self.path):
            self._see_logits(tensor(), is_softmax=True)

    def _wants(self, kind: Kind, place: Place) -> bool:
        """What the model does beside its modules, as in a balancing loss, repeats what they did."""
        if place.name:
            self._in_modules += [kind] * (kind not in self._in_modules)
        elif kind in self._in_modules:
            return False
        if place.reported and (self._searches or kind not in place.found):
            place.note(kind)
        return place.reported and kind in self._due

    def _report(self, kind: Kind, place: Place, values: Tensor | None) -> None:
        if values is not None:
            self.rank.observe(self.rank.id_of(kind, place.name or _MODEL), values)

    def _see_attention(self, query: Tensor, key: Tensor, scale: float | None) -> None:
        place, kind = self.path[-1], Kind.attention_logit
        if attention.are_readable(query, key) and self._wants(kind, place):
            self._report(kind, place, attention.logit_bound(query, key, scale))

    def _see_cast(self, values: Tensor, limit: float) -> None:
        if self.path and self._wants(Kind.saturation, self.path[-1]):
            self._report(Kind.saturation, self.path[-1], casts.saturated_share(values, limit))

    def _see_logits(self, logits: Tensor, is_softmax: bool) -> None:
        """Some subtract each row's maximum first, so that their softmax sees nothing above zero."""
        place = next((each for each in reversed(self.path) if each.attends), None)
        if place is None:
            return
        shifted, place.shifted = place.shifted, None if is_softmax else logits.shape
        if is_softmax and shifted == logits.shape:
            return
        if attention.are_readable(logits) and self._wants(Kind.attention_logit, place):
            self._report(Kind.attention_logit, place, attention.largest_logits(logits))

    def _see_choices(self, indices: Tensor, experts: int, top_k: bool) -> None:
        place = next((each for each in reversed(self.path) if experts in each.expert_counts), None)
        # A balancing loss may take the argmax of what `topk` has chosen from.
        if place is None or (place.uses_top_k and not top_k):
            return
        if type(indices) is Tensor and self._wants(Kind.expert_load, place):
            place.uses_top_k = top_k
            place.load.add(indices, experts)
            self._report(Kind.expert_load, place, place.load.take())
