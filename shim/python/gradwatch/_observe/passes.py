"""Observes the forward and backward passes: modules' outputs and inputs, and their gradients.

A tensor is read inside its hook and no reference to it is kept, since an in-place operation may
change it next. Hooks add nothing to autograd's graph, and return nothing.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gradwatch._core import Kind
from gradwatch._model import names
from gradwatch._model.changes import ModuleChanges, modules_of
from gradwatch._model.tensors import leaves
from gradwatch._model.updates import Updates
from gradwatch._observe import compiled
from gradwatch._observe.abandoned import Ledger, Ticket
from gradwatch._observe.branches import Branches
from gradwatch._observe.calls import Calls
from gradwatch._observe.hooks import Hooks, remove_copies, takes_hooks
from gradwatch._observe.inner import InnerOutputs
from gradwatch._observe.reporter import Reporter
from gradwatch._options import Options

_MAX_TENSORS_IN_VALUE = 16
_MAX_LEAF_HOOKS = 4096
_MODEL_INPUT = "input"
_UNNAMED_MODEL = "model"

# By name and id: each observed module, the id of its output, and its hooks.
_Attached = dict[tuple[str, int], tuple[nn.Module, int, Hooks]]

_graph_task_id = torch._C._current_graph_task_id
# TorchScript is on its way out of PyTorch.
_is_tracing = getattr(torch.jit, "is_tracing", bool)


class _KindPair:
    """A kind of value and the kind of its gradient, and whether this step observes each."""

    def __init__(self, value_kind: Kind, grad_kind: Kind, options: Options) -> None:
        self.value_kind = value_kind
        self.grad_kind = grad_kind
        self.values = self.grads = False
        # Whether any step does. A compiled graph is the same for all steps.
        self.ever_values = options.every[value_kind] > 0
        self.ever_grads = options.every[grad_kind] > 0

    def ask(self, sends: Callable[[Kind, bool], bool], of_model: bool = False) -> None:
        self.values = sends(self.value_kind, of_model)
        self.grads = sends(self.grad_kind, of_model)


@dataclasses.dataclass(frozen=True)
class _Site:
    """A place where tensors are observed. The first has the site's name; others add their path."""

    name: str
    kinds: _KindPair
    value_id: int
    grad_id: int
    token: Tensor  # Stands for the site inside a compiled graph.


class Passes:
    def __init__(
        self,
        options: Options,
        find_roots: Callable[[], list[names.Branch]],
        reporter: Reporter,
        updates: Updates,
        hooks: Hooks,
    ) -> None:
        self._options = options
        self._reporter = reporter
        self._updates = updates
        self._find_roots = find_roots
        roots = find_roots()
        self._models = [root.layers[-1] for root in roots]
        self._outputs = _KindPair(Kind.activation, Kind.activation_grad, options)
        self._inputs = _KindPair(Kind.input, Kind.input_grad, options)
        self._model_inputs = _KindPair(Kind.input, Kind.input_grad, options)
        self._hooks = hooks
        self._leaf_hooks: dict[tuple[int, int], Any] = {}
        hooks.on_close(self._unhook_leaves)
        self._sites: dict[tuple[Kind, str], _Site] = {}
        self._probes = self._token("", self._outputs)
        self._attached: _Attached = {}
        hooks.on_close(self._unhook_modules)
        self.ledger = Ledger(reporter, updates)
        self._branches = Branches(reporter, updates)
        self._inner = InnerOutputs(reporter, self._is_first_forward)
        hooks.on_close(self._inner.close)
        self._calls = Calls(reporter, options.reports)
        hooks.on_close(self._calls.close)
        self._first_module: str | None = None  # Of the current pass.
        self._first_gradient: str | None = None  # That a compiled graph has given in this step.
        self._awaited: set[int] = set()  # Gradients whose hooks have been set in this step.
        self._in_training_pass: bool | None = None  # None outside the model's own forward.
        self._on_pass: Callable[[object, object], None] | None = None
        self._ask_what_is_due()

        for root in roots:
            if takes_hooks(root.layers[0]):
                self._hook_model(root.layers[0], hooks)
        self._attach(roots)

    def send_inputs_to(self, receive: Callable[[object, object], None] | None) -> None:
        """`receive` gets the arguments of each training pass, also while the reporter is muted."""
        self._on_pass = receive

    def follow(self) -> None:
        """Moves the hooks to modules that have been added or replaced."""
        if self._changes.changed():
            self._attach(self._find_roots())

    def _attach(self, roots: list[names.Branch]) -> None:
        options = self._options
        self._changes = ModuleChanges(roots)
        chosen = [
            branch
            for branch in names.select(roots, options.activations)
            if options.reports(branch.name) and takes_hooks(branch.layers[0])
        ]
        earlier, self._attached = self._attached, {}
        for branch in chosen:
            name, module = branch.name or _UNNAMED_MODEL, branch.layers[0]
            key = name, id(module)
            self._attached[key] = (
                earlier.pop(key) if key in earlier else self._hook_module(name, module)
            )
        _unhook(earlier, roots)
        self._inner.look_inside(chosen if options.activations == "blocks" else ())
        places = {name: each[0] for (name, _), each in self._attached.items()}
        if places and len(roots) == 1:
            places[""] = roots[0].layers[0]
        self._calls.follow(places)

    def _unhook_modules(self) -> None:
        attached, self._attached = self._attached, {}
        _unhook(attached, self._find_roots() if attached and self._changes.changed() else [])

    def begin_step(self) -> None:
        self._calls.begin_step()
        self._ask_what_is_due()

    def _ask_what_is_due(self) -> None:
        sends = self._reporter.collector.sends
        self._outputs.ask(sends)
        self._inputs.ask(sends)
        if self._options.activations != "none":
            self._model_inputs.ask(sends, of_model=True)
        self._sees_branches = self._outputs.grads and sends(Kind.branch_grad)
        self._first_module = self._first_gradient = None
        self.ledger.begin_step()
        self._branches.begin_step()
        self._inner.begin_step()
        # Some train in eval mode, to keep dropout off; the mode at the last step tells.
        self._trains_in_eval_mode = not all(model.training for model in self._models)

    def take_expected(self) -> list[int]:
        """The tensors that should have reported in the step that is ending."""
        self._unhook_leaves()
        awaited, self._awaited = self._awaited, set()
        outputs = (each[1] for each in self._attached.values()) if self._outputs.values else ()
        return [*outputs, *awaited, *self._calls.silent]

    def probe(self, name: str, value: object) -> None:
        if torch.compiler.is_compiling():
            _trace(self._probes, self._outputs, name, value)
            return
        try:
            self._see(self._site(name, self._outputs), value)
        except Exception as error:
            self._reporter.fail(error)

    def _site(self, name: str, kinds: _KindPair) -> _Site:
        key = kinds.value_kind, name
        if key not in self._sites:
            ids = (self._reporter.id_of(kind, name) for kind in (kinds.value_kind, kinds.grad_kind))
            self._sites[key] = _Site(name, kinds, next(ids), next(ids), self._token(name, kinds))
        return self._sites[key]

    def _token(self, name: str, kinds: _KindPair) -> Tensor:
        token = compiled.register(functools.partial(self._see_compiled, name, kinds))
        self._hooks.on_close(functools.partial(compiled.unregister, token))
        return token

    def _see_compiled(
        self,
        name: str,
        kinds: _KindPair,
        tensor: Tensor,
        path: str,
        is_grad: bool,
        grad_enabled: bool,
    ) -> None:
        reporter = self._reporter
        if not reporter.on or not (kinds.grads if is_grad else kinds.values):
            return
        try:
            self._inner.note_compiled()
            site = self._site(name + path, kinds)
            if is_grad:
                self._first_gradient = self._first_gradient or site.name
                if site.name == self._first_gradient:
                    self.ledger.note_compiled_gradient()
                reporter.observe(site.grad_id, tensor, self._updates.loss_scale())
            elif not self._is_training(grad_enabled):
                reporter.collector.count_evaluation()
            elif _graph_task_id() == -1:
                if kinds.grads and self._begins_pass(site.name):
                    self._begin_pass(site.name, compiled=True)
                self._read(site, tensor)
        except Exception as error:
            reporter.fail(error)

    def _hook_model(self, model: nn.Module, hooks: Hooks) -> None:
        site = self._site(_MODEL_INPUT, self._model_inputs)

        def enter(module: nn.Module, args: object, kwargs: object = None) -> None:
            if not torch.compiler.is_compiling() and module is model:
                self._in_training_pass = None
                self._in_training_pass = self._is_training(torch.is_grad_enabled())
                if not self._in_training_pass:
                    self._reporter.collector.count_evaluation()
                elif _graph_task_id() == -1:
                    self._guarded(self._begin_pass, None)
                    if self._on_pass is not None and not _is_tracing():
                        self._on_pass(args, kwargs)
                self._see(site, (args, kwargs))
                if self._calls.active:
                    self._guarded(self._enter_calls, "")

        def leave(module: nn.Module, args: object, output: object) -> None:
            if not torch.compiler.is_compiling() and module is model:
                if self._calls.path:
                    self._calls.leave("")
                if self._in_training_pass and not self.ledger.awaits_gradient:
                    self._guarded(self._await_gradient, output)
                self._in_training_pass = None

        hooks.before(model, enter)
        hooks.after(model, leave, always=True)

    def _guarded(self, action: Callable[..., None], *arguments: object) -> None:
        if self._reporter.on:
            try:
                action(*arguments)
            except Exception as error:
                self._reporter.fail(error)

    def _begin_pass(self, first_module: str | None, compiled: bool = False) -> None:
        if not self.ledger.has_pass:
            self.follow()
        self._first_module = first_module
        self.ledger.begin_pass(compiled)

    def _await_gradient(self, output: object) -> None:
        """For a pass that has no gradient hook so far, as when it is compiled."""
        for _, tensor in itertools.islice(leaves(output), _MAX_TENSORS_IN_VALUE):
            node: Any = tensor.grad_fn
            if node is not None and (ticket := self.ledger.ticket()) is not None:
                node.register_prehook(lambda grads, ticket=ticket: ticket.redeem())

    def _is_first_forward(self) -> bool:
        """Whether this is a training pass, and not its repetition inside the backward pass."""
        return self._is_training(torch.is_grad_enabled()) and _graph_task_id() == -1

    def _begins_pass(self, name: str) -> bool:
        """Where the model's own call is not seen, a pass begins where the last one did."""
        outside_model = self._in_training_pass is None
        return outside_model and (not self.ledger.has_pass or name == self._first_module)

    def _enter_calls(self, name: str) -> None:
        if self._is_first_forward() and not _is_tracing():
            self._calls.enter(name)

    def _enter_module(self, name: str, args: Any, kwargs: Any) -> None:
        if self._begins_pass(name) and self._is_first_forward():
            self._begin_pass(name)
        if self._inner.asks:
            self._inner.note_pass()
        if self._sees_branches:
            self._branches.enter(name, args, kwargs)
        if self._calls.active:
            self._enter_calls(name)

    def _hook_module(self, name: str, target: nn.Module) -> tuple[nn.Module, int, Hooks]:
        outputs = self._site(name, self._outputs)
        hooks = Hooks()

        # A copy made without __getstate__ shares these functions, and must not report. The one that
        # quantization makes calls them without `kwargs`.
        def enter(module: nn.Module, args: object, kwargs: object = None) -> None:
            if not torch.compiler.is_compiling() and module is target:
                self._guarded(self._enter_module, name, args, kwargs)

        def after(module: nn.Module, args: object, output: object) -> None:
            if torch.compiler.is_compiling():
                _trace(outputs.token, outputs.kinds, "", output)
            elif module is target:
                if self._calls.path:
                    self._calls.leave(name)
                self._see(outputs, output)
                if self._sees_branches:
                    self._guarded(self._branches.leave, name, output)

        hooks.before(target, enter, first=True)
        hooks.after(target, after, always=True)
        if self._options.every[Kind.input] or self._options.every[Kind.input_grad]:
            inputs = self._site(name, self._inputs)

            def before(module: nn.Module, args: object, kwargs: object = None) -> None:
                if torch.compiler.is_compiling():
                    _trace(inputs.token, inputs.kinds, "", (args, kwargs))
                elif module is target:
                    self._see(inputs, (args, kwargs))

            hooks.before(target, before)
        return target, outputs.value_id, hooks

    def _is_training(self, grad_enabled: bool) -> bool:
        # Inside the model's forward, its start decides: reentrant checkpointing and frozen parts
        # run with gradients off, and are training all the same.
        if self._in_training_pass is not None:
            return self._in_training_pass
        return grad_enabled and (
            self._trains_in_eval_mode or any(model.training for model in self._models)
        )

    def _see(self, site: _Site, value: object) -> None:
        reporter = self._reporter
        if not reporter.on or not (site.kinds.values or site.kinds.grads):
            return
        try:
            if _is_tracing():
                return
            if not self._is_training(torch.is_grad_enabled()):
                reporter.collector.count_evaluation()
            elif type(value) is Tensor:
                self._see_tensor(site, value)
            else:
                found = itertools.islice(leaves(value), _MAX_TENSORS_IN_VALUE)
                for number, (path, tensor) in enumerate(found):
                    name = site.name + path
                    self._see_tensor(self._site(name, site.kinds) if number else site, tensor)
        except Exception as error:
            reporter.fail(error)

    def _see_tensor(self, site: _Site, tensor: Tensor) -> None:
        # Checkpointing runs forward again inside backward. That pass is not counted, but in the
        # reentrant mode it is the only one whose tensors get gradients.
        recomputing = _graph_task_id() != -1
        # A batch that the model itself moves to the GPU would cost a pass on the host.
        on_its_way = site.kinds is self._model_inputs and tensor.device != self._reporter.device
        if site.kinds.values and not recomputing and not on_its_way:
            self._read(site, tensor)
        if site.kinds.grads and tensor.grad_fn is not None:
            self._awaited.add(site.grad_id)
            self._hook_gradient(site.grad_id, tensor, None if recomputing else self.ledger.ticket())
        elif site.kinds.grads and tensor.requires_grad and not isinstance(tensor, nn.Parameter):
            self._hook_leaf(site.grad_id, tensor)

    def _read(self, site: _Site, tensor: Tensor) -> None:
        self._reporter.observe(site.value_id, tensor)
        if self.ledger.inspecting:
            self.ledger.inspect(site.name, tensor)

    def _hook_leaf(self, grad_id: int, leaf: Tensor) -> None:
        """A leaf has no node, and may be used again, so its hook lasts until the step ends."""
        if len(self._leaf_hooks) == _MAX_LEAF_HOOKS:
            self._unhook_leaves()
        if earlier := self._leaf_hooks.pop((grad_id, id(leaf)), None):
            earlier.remove()
        observe, loss_scale = self._reporter.observe, self._updates.loss_scale
        hook = torch.utils.hooks.unserializable_hook(
            lambda grad: observe(grad_id, grad, loss_scale())
        )
        self._leaf_hooks[grad_id, id(leaf)] = leaf.register_hook(hook)

    def _unhook_leaves(self) -> None:
        while self._leaf_hooks:
            self._leaf_hooks.popitem()[1].remove()

    def _hook_gradient(self, grad_id: int, tensor: Tensor, ticket: Ticket | None) -> None:
        # On the node and not the tensor, to see the gradient after the tensor's own hooks.
        observe, loss_scale = self._reporter.observe, self._updates.loss_scale
        output = tensor.output_nr
        fired = False

        def at_node(grads: Sequence[Tensor | None]) -> None:
            nonlocal fired
            fired = True
            if ticket is not None:
                ticket.redeem()
            observe(grad_id, grads[output], loss_scale())

        node: Any = tensor.grad_fn
        node.register_prehook(at_node)

        # Changing a view in place (a Linear on 3-D input, then ReLU) takes its node out of the
        # graph. Its base's node stays, and gets the same gradient if the view is all of it.
        base = tensor._base
        if base is None or base.grad_fn is None or base.numel() != tensor.numel():
            return
        base_output = base.output_nr

        def at_base(grads: Sequence[Tensor | None]) -> None:
            if not fired:
                if ticket is not None:
                    ticket.redeem()
                observe(grad_id, grads[base_output], loss_scale())

        base.grad_fn.register_prehook(at_base)


def _unhook(attached: _Attached, roots: Sequence[names.Branch]) -> None:
    """Also from the modules under `roots` that have been given copies of the hooks."""
    owners = [hooks for _, _, hooks in attached.values()]
    if owners:
        remove_copies(owners, modules_of(roots))
    for hooks in owners:
        hooks.close()


def _trace(token: Tensor, kinds: _KindPair, name: str, value: object) -> None:
    # An exported program must run where gradwatch is not installed.
    if compiled.available and not compiled.is_exporting():
        for number, (path, tensor) in enumerate(list(leaves(value))[:_MAX_TENSORS_IN_VALUE]):
            full = name + path if number else name
            compiled.observe(tensor, token, full, kinds.ever_values, kinds.ever_grads)
