"""Puts an operator beside attention and routing in each graph, before the backend gets it.

Dynamo has finished with the graph by then, so this adds no guard and no break. The operator only
hands tensors over: whether the step is due, and which module it is in, is decided as it runs.
"""

import contextlib
import operator
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from gradwatch._core import on_error
from gradwatch._torch import private
from gradwatch._torch.model.tensors import local
from gradwatch._torch.patches import Patches
from gradwatch._torch.readers import attention, compiled, recipes, reordering, sightings
from gradwatch._torch.readers.sightings import Sight, Sighting

_FLEX = "flex_attention"
_FLEX_SCALE, _MARK_ENTERS, _MARK_STAYS = 5, 1, 3  # Among their arguments.
# In the graphs of other such operators a side effect is refused, or loses the gradients.
_CHECKPOINT = "tag_activation_checkpoint"


class Seeker(Protocol):
    def is_running(self) -> bool:
        """Whether this thread is inside one of its modules."""

    def seeks(self, sight: Sight, experts: int | None) -> bool:
        """In any of its modules, at any step. The number of experts may not be known yet."""

    def see(self, sighting: Sighting) -> None:
        """Never raises."""

    def see_reordering(self) -> None:
        """A graph with observed modules in it moves the rows of its batch."""

    def fail(self, error: Exception) -> None: ...


_seekers: list[Seeker] = []
flex_graphs = 0  # How many graphs have held FlexAttention alone, with no module's weights.


def _fail(error: Exception) -> None:
    for seeker in list(_seekers):
        seeker.fail(error)


_patches = Patches(_fail)


def follow(seeker: Seeker, patches: Patches) -> None:
    """Until `patches` close. One patch serves all the Watches of a process."""
    if not _seekers:
        private.run_effects_under_checkpointing()
        table, name = private.graph_builder()
        _patches.replace(table, name, _editing(table[name]))
    _seekers.append(seeker)
    compiled.onlookers.append(seeker.see)

    def leave() -> None:
        _seekers.remove(seeker)
        compiled.onlookers.remove(seeker.see)
        if not _seekers:
            _patches.close()

    patches.on_close(leave)


def _editing(builder: Any) -> type:
    """A subclass, since a patched method leaves our code out while the compiler is at work."""

    def call_user_compiler(self: Any, module: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as settings:
            with on_error(_fail):
                # An exported program must run where gradwatch is not installed.
                if not self.export and not private.is_exporting():
                    settings.enter_context(private.keeping_effects_inside(self))
                    _edit(module)
            return builder.call_user_compiler(self, module, *args, **kwargs)

    return type(builder.__name__, (builder,), {"call_user_compiler": call_user_compiler})


def _edit(module: fx.GraphModule) -> None:
    global flex_graphs
    nodes = [
        node
        for each in module.modules()
        if isinstance(each, fx.GraphModule)
        for node in each.graph.nodes
    ]
    is_flex = any(_operator_name(node) == _FLEX for node in nodes) and not any(
        isinstance(_value(node), nn.Parameter) for node in nodes
    )
    flex_graphs += is_flex
    # Another model's graph is left alone, but any model may be the first to call FlexAttention.
    if is_flex or any(map(_is_ours, nodes)) or any(each.is_running() for each in _seekers):
        _edit_region(module)
    if any(map(_is_ours, nodes)) and _reorders(module, nodes):
        for seeker in _seekers:
            seeker.see_reordering()


def _reorders(module: fx.GraphModule, nodes: list[fx.Node]) -> bool:
    rows = reordering.rows_of(_value(it) for it in module.graph.nodes if it.op == "placeholder")
    for node in nodes:
        func = Tensor.__getitem__ if node.target is operator.getitem else _function_of(node)
        if any(func is each for each in reordering.MOVERS):
            given: Any = fx.node.map_arg((node.args, node.kwargs), _value)
            if reordering.rows_moved_by_call(func, *given) in rows:
                return True
    return False


def _function_of(node: Any) -> Any:
    return getattr(Tensor, node.target, None) if node.op == "call_method" else node.target


def _edit_region(module: fx.GraphModule) -> bool:
    """Returns whether anything in it is read."""
    if "gradwatch" in module.meta:  # The region is called twice, or compiled for several sizes.
        return bool(module.meta["gradwatch"])
    module.meta["gradwatch"] = False
    idle: list[fx.Node] = []  # Marks of entry, with nothing read since.
    try:
        _put_inputs_first(module.graph)
        for node in list(module.graph.nodes):
            if not _is_mark(node):
                if _edit_node(module, node):
                    module.meta["gradwatch"] = True
                    idle.clear()
            elif node.args[_MARK_STAYS]:
                continue
            elif node.args[_MARK_ENTERS]:
                idle.append(node)
            elif idle and idle[-1].args[0] is node.args[0]:
                module.graph.erase_node(idle.pop())
                module.graph.erase_node(node)
    finally:
        module.recompile()
    return bool(module.meta["gradwatch"])


def _put_inputs_first(graph: fx.Graph) -> None:
    """PyTorch 2.11 moves dynamic sizes to each gradient hook, and so past the earlier hooks."""
    first = next(node for node in graph.nodes if node.op != "placeholder")
    for node in [node for node in graph.nodes if node.op == "placeholder"]:
        first.prepend(node)


def _edit_node(module: fx.GraphModule, node: Any) -> bool:
    if _operator_name(node) == _CHECKPOINT:
        region = operator.attrgetter(node.args[0].target)(module)
        return isinstance(region, fx.GraphModule) and _edit_region(region)
    if _operator_name(node) == _FLEX:
        scale = sightings.argument(node.args, node.kwargs, _FLEX_SCALE, "scale")
        return _add_logits(node, Sight.QUERY_AND_KEY, node.args[:2], scale)
    func = _function_of(node)
    if not any(func is each for each in sightings.WATCHED):
        return False
    if func is F.multi_head_attention_forward:
        tensors = (each for each in map(_value, node.all_input_nodes) if isinstance(each, Tensor))
        if is_read := _is_sought(Sight.QUERY_AND_KEY) and all(map(_is_plain, tensors)):
            node.target = _attention_layer
        return is_read
    subject = sightings.subject(func, node.args, node.kwargs)
    if not isinstance(value := _value(subject), Tensor):
        return False
    is_read = False
    for sight in sightings.sights(func, node.args, node.kwargs, value.dim()):
        if sight in sightings.CHOICES:
            is_read |= _add_choices(node, sight, subject)
        elif sight is Sight.QUERY_AND_KEY:
            key = sightings.argument(node.args, node.kwargs, 1, "key")
            is_read |= _add_logits(node, sight, [subject, key], node.kwargs.get("scale"))
        elif sight is Sight.SOFTMAX and _add_recipe(node, subject):
            is_read = True
        else:
            is_read |= _add_logits(node, sight, [subject], None)
    return is_read


def _add_logits(node: fx.Node, sight: Sight, sources: Sequence[fx.Node], scale: Any) -> bool:
    values = list(map(_value, sources))
    if not _is_sought(sight) or not all(_is_plain(local(each)) for each in values):
        return False
    with node.graph.inserting_before(node):
        if any(map(attention.splits_heads, values)):
            _add(node.graph, Sighting(Sight.SPLIT_HEADS))
        else:
            first, key, *_ = *(_add_plain(each, _value(each)) for each in sources), None
            _add(node.graph, Sighting(sight, first, key, scale))
    return True


def _add_recipe(node: fx.Node, logits: fx.Node) -> bool:
    if not _is_sought(Sight.SOFTMAX) or (written := recipes.write(logits)) is None:
        return False
    graph, (recipe, inputs) = node.graph, written
    if not all(_is_plain(_value(each)) for each in inputs):
        return False
    with graph.inserting_before(node):
        plain = [_add_plain(each, _value(each)) for each in inputs]
        host = _add_host(graph)
        graph.call_function(torch.ops.gradwatch.see_recipe.default, (host, recipe, plain))
    return True


def _add_choices(node: fx.Node, sight: Sight, scores: fx.Node) -> bool:
    graph, value = node.graph, _value(scores)
    # To compare a symbolic size would add a guard.
    experts: Any = value.shape[-1] if type(value.shape[-1]) is int else None
    if not _is_plain(local(value)) or not _is_sought(sight, experts):
        return False
    with graph.inserting_before(node.next):
        indices = node
        if isinstance(_value(node), (tuple, list)):
            indices = graph.call_function(operator.getitem, (node, 1))
            indices.meta[private.EXAMPLE] = _value(node)[1]
        if experts is None:
            experts = graph.call_method("size", (scores, -1))
        _add(graph, Sighting(sight, _add_plain(indices, value), experts=experts))
    return True


def _add_plain(node: fx.Node, like: Tensor) -> fx.Node:
    if hasattr(like, "placements"):
        node = node.graph.call_method("to_local", (node,))
    return node.graph.call_function(torch.ops.aten.detach.default, (node,))


def _add_host(graph: fx.Graph) -> fx.Node:
    """In the place of a token, to keep the operator out of CUDA graphs."""
    return graph.call_function(torch.empty, (0,), {"device": "cpu"})


def _add(graph: fx.Graph, sighting: Sighting) -> None:
    host = _add_host(graph)
    graph.call_function(torch.ops.gradwatch.see.default, (host, int(sighting.sight), *sighting[1:]))


def _attention_layer(*args: Any, **kwargs: Any) -> Any:
    """Dynamo keeps nn.MultiheadAttention's function as one node, which the backend opens."""
    see: Callable[..., None] = torch.ops.gradwatch.see.default
    host = torch.empty(0, device="cpu")

    def fused(query: Tensor, key: Tensor, *rest: Any, **options: Any) -> Tensor:
        see(host, int(Sight.QUERY_AND_KEY), query.detach(), key.detach(), options.get("scale"), 0)
        return F.scaled_dot_product_attention(query, key, *rest, **options)

    def softmax(logits: Tensor, *rest: Any, **options: Any) -> Tensor:
        see(host, int(Sight.SOFTMAX), logits.detach(), None, None, 0)
        return F.softmax(logits, *rest, **options)

    body = sightings.attention_layer(scaled_dot_product_attention=fused, softmax=softmax)
    return body(*args, **kwargs)


def _is_sought(sight: Sight, experts: int | None = None) -> bool:
    return any(each.seeks(sight, experts) for each in _seekers)


def _value(node: object) -> Any:
    return node.meta.get(private.EXAMPLE) if isinstance(node, fx.Node) else None


def _is_plain(value: object) -> bool:
    """A subclass, or `vmap`, would have no rule for the operator, and would raise."""
    return (
        isinstance(value, Tensor)
        and type(value).__module__.startswith(private.TRACERS)
        and not (value.is_nested or private.is_batched(value) or private.tracks_gradient(value))
    )


def _is_ours(node: fx.Node) -> bool:
    return node.target is torch.ops.gradwatch.observe or _is_mark(node)


def _is_mark(node: fx.Node) -> bool:
    return node.target is torch.ops.gradwatch.mark.default


def _operator_name(node: fx.Node) -> str | None:
    """The name of a higher-order operator, which takes graphs as arguments. None for others."""
    is_higher = getattr(node.target, "namespace", None) == "higher_order"
    return getattr(node.target, "__name__", None) if is_higher else None
