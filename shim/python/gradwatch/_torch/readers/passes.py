"""Reads the forward and backward passes: modules' outputs and inputs, and their gradients.

The hooks' bodies are in C++. Each keeps a few lines of Python, for the compiler to trace.
"""

import functools
import itertools
import operator
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling

from gradwatch import _core
from gradwatch._core import Flow, Kind, on_error
from gradwatch._torch import private
from gradwatch._torch.loop import Loop, Pass
from gradwatch._torch.model import names
from gradwatch._torch.model.tensors import any_gradient, items_of, leaves
from gradwatch._torch.patches import Patches, Switch, set_switches, takes_hooks
from gradwatch._torch.readers import attention, calls, compiled, routing
from gradwatch._torch.readers.reader import Job, Reader

_MAX_TENSORS_IN_VALUE = 16
_MAX_LEAF_HOOKS = 4096
_MODEL_INPUT = "input"
_UNNAMED_MODEL = "model"
_TOKENS = (torch.int64, torch.int32)
_STEPS_TO_LEARN = 2  # One shows which inputs are shared, and the next which modules take them.

_needs_entry = operator.attrgetter("needs_entry")


class Branches(Reader):
    """What a module adds to the gradient of an input that others may share. It is all in C++."""

    what = "the gradients of branches"

    def begin_step(self) -> None:
        if self.job.hooks is not None:
            self.job.hooks.fail_branches = self.fail if self.rank.sends(Kind.branch_grad) else None

    def fail(self, error: Exception) -> None:
        if self.job.hooks is not None:
            self.job.hooks.fail_branches = None
        super().fail(error)


class _Ticket:
    """A pass's gradient hooks hold it, so it is freed with the pass's graph."""

    def __init__(self, loop: Loop, of: Pass, on_gradient: "weakref.WeakMethod[Any]") -> None:
        self._loop, self._pass, self._on_gradient = loop, of, on_gradient
        of.awaits_gradient = True

    def redeem(self, gradients: object = None) -> None:
        if (on_gradient := self._on_gradient()) is not None:
            on_gradient(self._pass)

    def __del__(self) -> None:
        self._loop.freed(self._pass)


class _Hooked(NamedTuple):
    module: nn.Module
    site: _core.Site
    patches: Patches
    entry: Switch


class Passes(Reader):
    """Its public methods that are no events are for the hooks in C++."""

    what = "activations and their gradients"
    items_of, is_compiling = staticmethod(items_of), staticmethod(is_compiling)

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.on_pass: Callable[[object, object], None] | None = None  # With its arguments.
        self._witnesses: list[Tensor] = []
        self.loss_scale = job.updates.loss_scale
        self._attached: dict[tuple[str, int], _Hooked] = {}
        self._entries: object = None  # What decided which modules have a hook before them.
        self._leaf_hooks: dict[tuple[int, int], Any] = {}
        self._task = -1  # Autograd's id of the latest backward pass.
        self._first_module: str | None = None  # Of the current pass.
        self._first_gradient: str | None = None  # That a compiled graph has given in this step.
        self._on_gradient = weakref.WeakMethod(self._note_gradient)
        self._probe = self._tracer("", Flow.outputs)

    def start(self) -> None:
        job, roots = self.job, self.job.find_roots()
        job.models = [root.layers[-1] for root in roots]
        job.hooks = self._hooks = _core.Passes(self.rank, weakref.proxy(self), private)
        self.patches.on_close(self._close)
        self._site = functools.lru_cache(None)(self._hooks.site)
        self._find_witnesses()
        for root in roots:
            if takes_hooks(root.layers[0]):
                self._hook_model(root.layers[0])
        self._attach(roots)

    def _close(self) -> None:
        hooks, self.job.hooks = self._hooks, None
        hooks.close()
        self._unhook_leaves()
        self._unhook(self.job.find_roots())

    def _find_witnesses(self) -> None:
        own = (piece.parameter for piece in self.job.pieces if piece.shows_own_grad)
        self._witnesses = [each for each in own if each.requires_grad]

    def place(self) -> None:
        self._find_witnesses()
        self._follow()

    def _follow(self) -> None:
        """Moves the hooks to modules that have been added or replaced."""
        if self._modules.changed():
            self._attach(self.job.find_roots())

    def _attach(self, roots: list[names.Branch]) -> None:
        job, options = self.job, self.job.options
        self._modules = _core.Snapshot(
            list(map(private.module_table, names.modules_of(roots))), [], []
        )
        blocks = [
            each
            for each in names.select(roots, options.activations)
            if options.reports(each.name) and takes_hooks(each.layers[0]) and job.may_hook(each)
        ]
        attached = {}
        for block in blocks:
            name, module = block.name or _UNNAMED_MODEL, block.layers[0]
            hooked = self._attached.pop((name, id(module)), None)
            attached[name, id(module)] = hooked or self._hook_module(name, module)
        self._unhook(roots)
        self._attached = attached
        self._output_ids = [each.site.value_id for each in attached.values()]
        self._sites = [each.site for each in attached.values()]
        self._entries, self._steps_to_learn = None, _STEPS_TO_LEARN
        if last := names.last_block(blocks):
            site = self._site(last.name or _UNNAMED_MODEL, Flow.outputs)
            self.rank.by_sample = [site.value_id, site.grad_id]
        job.tell("follow", blocks, roots)

    def _unhook(self, roots: list[names.Branch]) -> None:
        """Also from the modules under `roots` that have been given copies of the hooks."""
        attached, self._attached = self._attached, {}
        modules = {id(each): each for each in names.modules_of(roots)} if attached else {}
        for module, _, patches, _ in attached.values():
            if id(module) not in modules:
                patches.remove_copies(modules.values())
            patches.close()

    def _hook_model(self, model: nn.Module) -> None:
        site, hooks = self._site(_MODEL_INPUT, Flow.model_inputs), self._hooks
        mark = self._marker("", stays=False)

        def enter(module: nn.Module, args: object, kwargs: object = None) -> None:
            if is_dynamo_compiling():
                mark(True)
            elif not is_compiling() and module is model:
                with on_error(self.fail):
                    self._enter_model(args, kwargs)
                    site.see((args, kwargs or None))
                    if hooks.sampling and not private.is_tracing():
                        self.enter_sampled("")

        def leave(module: nn.Module, args: object, output: object) -> None:
            if is_dynamo_compiling():
                mark(False)
            elif not is_compiling() and module is model:
                if hooks.sampling:
                    self.leave_sampled("")
                if self.job.woken and hooks.in_training_pass:
                    self.job.tell("see_output", output)
                passes = self.job.loop.passes
                if (
                    hooks.in_training_pass
                    and self.rank.on
                    and passes
                    and not passes[-1].awaits_gradient
                ):
                    self._await_gradient(output)
                hooks.in_training_pass = None

        self.patches.before_forward(model, enter)
        self.patches.after_forward(model, leave, always=True)

    def _enter_model(self, args: Any, kwargs: Any) -> None:
        self._hooks.in_training_pass = None
        self._hooks.in_training_pass = training = self.job.is_training()
        if not training:
            self.rank.count_evaluation()
        elif private.graph_task_id() == -1:
            self._begin_pass(None)
            first: Any = next(iter(args or (kwargs or {}).values()), None)
            has_tokens = type(first) is Tensor and first.dtype in _TOKENS and first.dim() > 1
            self.rank.token_rows = first.size(0) if has_tokens and not private.is_tracing() else 0
            if self.job.woken and not private.is_tracing():
                self.job.tell("see_inputs", args, kwargs)
            if self.on_pass is not None and not private.is_tracing():
                self.on_pass(args, kwargs)

    def _await_gradient(self, output: object) -> None:
        """For a pass that has no gradient hook so far, as when it is compiled."""
        with on_error(self.fail):
            found = itertools.islice(leaves(output), _MAX_TENSORS_IN_VALUE)
            nodes = [tensor.grad_fn for _, tensor in found if tensor.grad_fn is not None]
            ticket: Any = nodes and self.ticket()
            for node in nodes:
                node.register_prehook(ticket.redeem)

    def _hook_module(self, name: str, target: nn.Module) -> _Hooked:
        patches, every = Patches(self.fail), self.job.options.every
        site, trace = self._site(name, Flow.outputs), self._tracer(name, Flow.outputs)
        enter_site, leave_site = site.enter, site.leave
        # Only its marks tell a module that hides its attention from one that has not run.
        mark = self._marker(name, attention.attends(target) or bool(routing.expert_counts(target)))

        # A copy made without __getstate__ shares these functions, and must not report. The one that
        # quantization makes calls them without `kwargs`.
        def enter(module: nn.Module, args: object, kwargs: object = None) -> None:
            if is_dynamo_compiling():
                mark(True)
            elif module is target:
                enter_site(args, kwargs)

        def leave(module: nn.Module, args: object, output: object) -> None:
            if is_dynamo_compiling():
                mark(False)
                trace("", output)
            elif module is target:
                leave_site(args, output)

        switch = patches.before_forward(target, enter, first=True)
        patches.after_forward(target, leave, always=True)
        if every[Kind.input] or every[Kind.input_grad]:
            inputs, trace_inputs = self._site(name, Flow.inputs), self._tracer(name, Flow.inputs)

            def before(module: nn.Module, args: object, kwargs: object = None) -> None:
                if is_dynamo_compiling():
                    trace_inputs("", (args, kwargs))
                elif module is target:
                    inputs.see((args, kwargs))

            patches.before_forward(target, before)
        return _Hooked(target, site, patches, switch)

    def probe(self, name: str, value: object) -> None:
        if is_compiling():
            self._probe(name, value)
        elif self.job.hooks is not None:
            self._site(name, Flow.outputs).see(value)

    def _tracer(self, name: str, flow: Flow) -> Callable[[str, object], None]:
        """What observes a value while the compiler traces. A graph is the same for all steps."""
        token = compiled.register(functools.partial(self._see_compiled, name, flow))
        self.patches.on_close(functools.partial(compiled.unregister, token))
        kinds = (
            (Kind.activation, Kind.activation_grad)
            if flow is Flow.outputs
            else (Kind.input, Kind.input_grad)
        )
        values, grads = (self.job.options.every[kind] > 0 for kind in kinds)

        def trace(prefix: str, value: object) -> None:
            # An exported program must run where gradwatch is not installed.
            if compiled.available and not private.is_exporting():
                for number, (path, tensor) in enumerate(
                    list(leaves(value))[:_MAX_TENSORS_IN_VALUE]
                ):
                    compiled.observe(
                        tensor, token, prefix + path if number else prefix, values, grads
                    )

        return trace

    def _marker(self, name: str, stays: bool) -> Callable[[bool], None]:
        """What tells, in a graph, the module that attention or routing is in."""
        token = compiled.register(functools.partial(self._cross_compiled, name))
        self.patches.on_close(functools.partial(compiled.unregister, token))
        wanted = bool(calls.kinds_asked(self.job.options))

        def mark(enters: bool) -> None:
            if wanted and compiled.available and not private.is_exporting():
                compiled.mark(token, enters, stays)

        return mark

    def _cross_compiled(self, name: str, enters: bool, grad_enabled: bool) -> None:
        if self.job.visitors and private.graph_task_id() == -1:
            self.job.tell("cross_in_graph", name, enters, grad_enabled)

    def _see_compiled(
        self, name: str, flow: Flow, tensor: Tensor, path: str, is_grad: bool, grad_enabled: bool
    ) -> None:
        if not self.rank.on or not self._hooks.is_due(flow, is_grad):
            return
        with on_error(self.fail):
            job, name = self.job, name + path
            job.tell("note_compiled")
            site = self._site(name, flow)
            if is_grad:
                self._first_gradient = self._first_gradient or name
                if name == self._first_gradient:  # It is taken to be that of the latest pass.
                    waiting = (
                        each
                        for each in reversed(job.loop.passes)
                        if each.compiled and not each.got_gradient
                    )
                    self._note_gradient(next(waiting, None))
                self.rank.observe(site.grad_id, tensor, job.updates.loss_scale())
            elif not job.is_training(grad_enabled):
                self.rank.count_evaluation()
                if not path:
                    self.rank.observe_evaluation(site.value_id, tensor)
            elif private.graph_task_id() == -1:
                if self._hooks.is_due(flow, True) and self._begins_pass(name):
                    self._begin_pass(name, compiled=True)
                self.rank.observe(site.value_id, tensor)
                if self._hooks.inspecting:
                    self.inspect_value(name, tensor)

    def begin_step(self) -> None:
        job = self.job
        self._hooks.begin_step(job.options.activations != "none")
        self._hooks.sampling = bool(job.visitors)
        self._first_module = self._first_gradient = None
        job.trains_in_eval_mode = not all(map(operator.attrgetter("training"), job.models))
        # Hooks that come and go would make a graph be compiled again.
        enters_all = self._steps_to_learn > 0 or bool(job.visitors) or private.graphs_compiled() > 0
        self._steps_to_learn -= 1
        if (entries := (enters_all, sum(map(_needs_entry, self._sites)))) != self._entries:
            self._entries = entries
            states = itertools.repeat(True) if enters_all else map(_needs_entry, self._sites)
            set_switches([each.entry for each in self._attached.values()], states)

    def before_vote(self) -> None:
        self._unhook_leaves()
        self._hooks.expect_gradients()
        if self._hooks.is_due(Flow.outputs, False):
            self.rank.expect(self._output_ids)

    def gradients_were_cleared(self) -> bool:
        """Whether the last backward pass's gradients have gone, with no optimizer step since."""
        return self.job.loop.holds_gradients and not any_gradient(self._witnesses)

    def _begins_pass(self, name: str) -> bool:
        """Where the model's own call is not seen, a pass begins where the last one did."""
        outside_model = self._hooks.in_training_pass is None
        return outside_model and (not self.job.loop.passes or name == self._first_module)

    def _begin_pass(self, first_module: str | None, compiled: bool = False) -> None:
        loop = self.job.loop
        if self.rank.on:
            self._hooks.begin_pass()
            if self.gradients_were_cleared():
                loop.cleared()
            if not loop.passes:
                self._follow()
            self._first_module = first_module
            loop.forward(compiled)
            self.job.tell("begin_pass")

    def _note_gradient(self, of: Pass | None) -> None:
        """One forward pass may have several backward passes, as a GAN's has."""
        with on_error(self.fail):
            if (task := private.graph_task_id()) != self._task:
                self._task = task
                self.job.backward_passes += 1
                self.job.tell("before_backward")
            if of is not None and not of.got_gradient:
                self.job.loop.gradient(of)
                if self._witnesses and task != -1:
                    private.queue_callback(self._after_backward)

    def _after_backward(self) -> None:
        # An optimizer that takes the gradients as they come, as LOMO does, leaves only the last.
        needed = min(2, len(self._witnesses))
        left = itertools.islice((each for each in self._witnesses if each.grad is not None), needed)
        self.job.loop.backward_ended(len(list(left)) == needed)
        if self.job.woken:  # Queued now, it comes after DDP's all-reduce.
            private.queue_callback(functools.partial(self.job.tell, "after_backward"))

    def enter_outside_model(self, name: str) -> None:
        if self._begins_pass(name) and self.job.in_first_forward():
            self._begin_pass(name)

    def enter_sampled(self, name: str) -> None:
        is_first = (
            self._hooks.in_training_pass or self.job.is_training()
        ) and private.graph_task_id() == -1
        for reader in self.job.visitors if is_first and self.rank.on else ():
            try:
                reader.enter(name)
            except Exception as error:  # noqa: BLE001
                reader.fail(error)

    def leave_sampled(self, name: str) -> None:
        for reader in self.job.visitors:
            try:
                if hasattr(reader, "leave"):
                    reader.leave(name)
            except Exception as error:  # noqa: BLE001
                reader.fail(error)

    def is_training(self) -> bool:
        return self.job.is_training()

    def is_on_device(self, tensor: Tensor) -> bool:
        return tensor.device == self.job.device

    def inspect_value(self, name: str, tensor: Tensor) -> None:
        self.job.tell("inspect", name, tensor)

    def ticket(self) -> _Ticket | None:
        loop = self.job.loop
        return _Ticket(loop, loop.passes[-1], self._on_gradient) if loop.passes else None

    def hook_leaf(self, grad_id: int, leaf: Tensor) -> None:
        """A leaf has no node, and may be used again, so its hook lasts until the step ends."""
        if len(self._leaf_hooks) == _MAX_LEAF_HOOKS:
            self._unhook_leaves()
        if earlier := self._leaf_hooks.pop((grad_id, id(leaf)), None):
            earlier.remove()
        observe, loss_scale = self.rank.observe, self.loss_scale
        hook = torch.utils.hooks.unserializable_hook(
            lambda grad: observe(grad_id, grad, loss_scale())
        )
        self._leaf_hooks[grad_id, id(leaf)] = leaf.register_hook(hook)

    def _unhook_leaves(self) -> None:
        while self._leaf_hooks:
            self._leaf_hooks.popitem()[1].remove()
