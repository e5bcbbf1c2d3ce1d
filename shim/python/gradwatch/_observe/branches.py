"""Observes what a module adds to the gradient of an input that other modules may share.

Autograd sums those parts before any hook on the input sees them, so the sum cannot show which
branch made a NaN. A module that only continues the first output of the module before it needs none
of this. A further output counts as shared, since the module that returned it may use it too.

Nodes are known by their sequence numbers, since holding one would keep its graph alive. Reentrant
checkpointing repeats a module on detached inputs, which have no node and are known by their ids.
"""

import bisect
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from gradwatch._core import Kind
from gradwatch._model.tensors import leaves
from gradwatch._model.updates import Updates
from gradwatch._observe.reporter import Reporter

_MAX_NODES_BETWEEN = 8  # Of the code between two modules.
_MAX_NODES_INSIDE = 4096
_MAX_EDGES = 16
_DETACHED = -1  # In place of a sequence number.

_next_sequence_number = torch._C._autograd._get_sequence_nr


def _needing_gradients(values: Sequence[object]) -> Iterator[Any]:
    for value in values:
        for item in value[:_MAX_EDGES] if type(value) in (tuple, list) else (value,):  # type: ignore[index]
            if isinstance(item, Tensor) and item.requires_grad:
                yield item


class Branches:
    def __init__(self, reporter: Reporter, updates: Updates) -> None:
        self._reporter = reporter
        self._updates = updates
        self._last_outputs: Sequence[int] = ()
        self._first_output = 0  # The least of them.
        self._further_outputs: Sequence[int] = ()  # Those of them that count as shared.
        # By module: its first node, the inputs to observe, and whether those are all of them.
        self._entered: dict[str, tuple[int, set[tuple[int, int]], bool]] = {}
        # This step's modules, each with the output of the module before it.
        self._starts: list[int] = []
        self._names: list[str] = []
        # Those that continue the module before them, whose output a later one has also used.
        self._contested: set[str] = set()

    def enter(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._entered.pop(name, None)  # Left by a pass that raised.
        if torch._C._current_graph_task_id() != -1 and self._enter_again(name, args, kwargs):
            return
        if len(self._names) < _MAX_NODES_INSIDE:
            self._starts.append(self._first_output)
            self._names.append(name)
        contested = name in self._contested
        simple = not (kwargs or contested or self._further_outputs)
        if simple and len(args) == 1 and type(args[0]) is Tensor:
            node: Any = args[0].grad_fn
            if node is None or node._sequence_nr() in self._last_outputs:
                return
        inputs = [t for t in _needing_gradients((*args, *kwargs.values())) if t.grad_fn is not None]
        shared = [
            tensor for tensor in inputs if not self._continues_last(tensor.grad_fn) or contested
        ]
        if shared:
            edges = {(tensor.grad_fn._sequence_nr(), tensor.output_nr) for tensor in shared}
            self._entered[name] = _next_sequence_number(), edges, len(shared) == len(inputs)

    def _enter_again(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Inside the backward pass. Nothing shows who else uses a detached input."""
        inputs = list(_needing_gradients((*args, *kwargs.values())))
        edges = {(_DETACHED, id(t)) for t in inputs if type(t) is Tensor and t.grad_fn is None}
        if edges:
            self._entered[name] = _next_sequence_number(), edges, len(edges) == len(inputs)
        return bool(edges)

    def _continues_last(self, node: Any) -> bool:
        """Whether it is made from the last module's first output, and from no other output."""
        nodes = [node]
        for each in nodes:
            if each._sequence_nr() in self._further_outputs:
                return False
            if each._sequence_nr() not in self._last_outputs:
                if each._sequence_nr() < self._first_output:
                    if after := bisect.bisect_right(self._starts, each._sequence_nr()):
                        self._contested.add(self._names[after - 1])
                    return False
                if len(nodes) > _MAX_NODES_BETWEEN:
                    return False
                nodes += (earlier for earlier, _ in each.next_functions if earlier is not None)
        return True

    def leave(self, name: str, output: object) -> None:
        tensors = (output,) if type(output) is Tensor else (t for _, t in leaves(output))
        nodes: list[Any] = [node for tensor in tensors if (node := tensor.grad_fn) is not None]
        if nodes:
            numbers = [node._sequence_nr() for node in nodes[:_MAX_EDGES]]
            # Another module has run since the first output was made, and comes between in backward.
            overtaken = len(numbers) > 1 and numbers[0] < self._first_output
            self._further_outputs = numbers if overtaken else numbers[1:]
            self._last_outputs, self._first_output = numbers, min(numbers)
        if name in self._entered:
            self._hook_edges(name, nodes, *self._entered.pop(name))

    def _hook_edges(
        self, name: str, outputs: list[Any], first: int, inputs: set[tuple[int, int]], whole: bool
    ) -> None:
        nodes = [node for node in outputs if node._sequence_nr() >= first]
        seen = set(nodes)
        edges = []
        for node in nodes:
            for position, (earlier, output) in enumerate(node.next_functions):
                if earlier is None or earlier in seen:
                    continue
                if (leaf := getattr(earlier, "variable", None)) is not None:
                    if (_DETACHED, id(leaf)) in inputs:
                        edges.append((node, position))
                elif (number := earlier._sequence_nr()) >= first:
                    seen.add(earlier)
                    nodes.append(earlier)
                elif (number, output) in inputs:
                    edges.append((node, position))
            if len(nodes) > _MAX_NODES_INSIDE:
                return
        if 0 < len(edges) <= _MAX_EDGES:
            grad_id = self._reporter.id_of(Kind.branch_grad, name if whole else f"{name}[part]")
            for node, position in edges:
                node.register_hook(functools.partial(self._after_node, grad_id, position))

    def _after_node(
        self, grad_id: int, position: int, made: Sequence[Tensor | None], got: object
    ) -> None:
        self._reporter.observe(grad_id, made[position], self._updates.loss_scale())

    def begin_step(self) -> None:
        self._entered, self._starts, self._names = {}, [], []
