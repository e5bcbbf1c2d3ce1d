"""Every private name of PyTorch's that gradwatch uses, each looked up once.

A name that this PyTorch lacks raises only where it is used, and so costs the one reader that needs
it. Use them as `private.name`, and do not import them one by one.
"""

import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from gradwatch._log import warn

_Function = TypeVar("_Function", bound=Callable[..., Any])

PATHS: list[str] = []  # Of all that `_find` has been asked for.


def _find(path: str, otherwise: Callable[..., Any] | None = None) -> Any:
    """`otherwise` stands in for a missing name whose loss would switch off the whole Watch."""
    PATHS.append(path)
    with contextlib.suppress(AttributeError):
        return functools.reduce(getattr, path.split("."), torch)
    say = functools.cache(
        lambda: warn(f"this PyTorch has no torch.{path}, so some tensors or steps may not be read")
    )

    def missing(*args: Any, **kwargs: Any) -> Any:
        if otherwise is None:
            raise AttributeError(f"this PyTorch has no torch.{path}")
        say()
        return otherwise(*args, **kwargs)

    return missing


def _never(*args: object) -> bool:
    return False


def _multiply_each(tensors: list[Tensor], factor: float) -> None:
    for tensor in tensors:
        tensor.mul_(factor)


# Autograd.
graph_task_id: Callable[[], int] = _find("_C._current_graph_task_id", lambda: -1)
current_node: Callable[[], Any] = _find("_C._current_autograd_node")
next_sequence_number: Callable[[], int] = _find("_C._autograd._get_sequence_nr")
queue_callback = _find("autograd.Variable._execution_engine.queue_callback")
accumulates: Callable[[], bool] = _find("autograd._is_checkpoint_valid")  # Not `autograd.grad`.
sequence_number = operator.methodcaller("_sequence_nr")
MODULE_CALL, BACKWARD_CALL = "_call_impl", "_engine_run_backward"  # Frames in a stack.

# Tensors.
version = operator.attrgetter("_version")
base = operator.attrgetter("_base")
sparse_values = operator.methodcaller("_values")
gradient_hooks = operator.attrgetter("_backward_hooks")
accumulation_hooks = operator.attrgetter("_post_accumulate_grad_hooks")
foreach_norm = _find("_foreach_norm")
foreach_multiply = _find("_foreach_mul_", _multiply_each)
is_batched = _find("_C._functorch.is_batchedtensor", _never)
is_legacy_batched = _find("_C._functorch.is_legacy_batchedtensor", _never)
tracks_gradient = _find("_C._functorch.is_gradtrackingtensor", _never)
unwrap_transform = _find("_C._functorch.get_unwrapped")
without_transforms = _find("_C._DisableFuncTorch", contextlib.nullcontext)
raw_stream: Callable[[int], int] = _find("_C._cuda_getCurrentRawStream")
exchange: object = getattr(Tensor, "__dlpack_c_exchange_api__", None)  # From release 2.10.
LOCAL_TENSOR = "_local_tensor"  # Of a DTensor.
TRACERS = "torch._subclasses"  # The module of fake and functional tensors.

# Modes.
without_dispatch_modes = _find("_C._DisableTorchDispatch")
without_autocast = _find("_C._DisableAutocast")
count_function_modes = _find("_C._len_torch_function_stack")
pop_function_mode = _find("_C._pop_torch_function_stack")
push_function_mode = _find("_C._push_on_torch_function_stack")
DispatchMode = _find("utils._python_dispatch.TorchDispatchMode")
tree_leaves = _find("utils._pytree.tree_leaves")

# Modules.
module_table = operator.attrgetter("_modules")
parameter_table = operator.attrgetter("_parameters")
buffer_table = operator.attrgetter("_buffers")
unsaved_buffers = operator.attrgetter("_non_persistent_buffers_set")
compiled_call = operator.attrgetter("_compiled_call_impl")
MODULES, COMPILED, FSDP1_WRAPPED = "_modules", "_orig_mod", "_fsdp_wrapped_module"
# The child in a wrapper. The last is Fabric's.
WRAPPED = (COMPILED, FSDP1_WRAPPED, "_checkpoint_wrapped_module", "_forward_module")
ONLY_CHILD = "_module"  # Of Opacus's wrapper.
KERAS_LAYERS, KERAS_WEIGHTS = "_flatten_layers", "_torch_params"
PRE_HOOKS = "_forward_pre_hooks"
HOOK_TABLES = (PRE_HOOKS, "_forward_hooks")
HOOK_FLAGS = (
    "_forward_hooks_always_called",
    "_forward_hooks_with_kwargs",
    "_forward_pre_hooks_with_kwargs",
)

# Optimizers and loss scalers.
loss_scale = operator.attrgetter("_scale")
scaler_states = operator.attrgetter("_per_optimizer_states")
STEP_HOOKS, TAKES_LOSS_SCALE = "_optimizer_step_post_hooks", "_step_supports_amp_scaling"
SORTS_FOR_CLIPPING = "_group_tensors_by_device_and_dtype"  # Every clip_grad_* calls it first.

# Distributed training.
default_store = _find("distributed.distributed_c10d._get_default_store")
join_config = operator.attrgetter("_join_config")
fsdp1_handle = operator.attrgetter("_handle")
fsdp1_keeps_parameters = operator.attrgetter("_use_orig_params")
flat_layout = operator.attrgetter(
    "_param_infos", "_shard_param_infos", "_param_extensions", "_params"
)
FLAT_PARAMETER, SAVED_SHARD, FSDP1_REPLICAS = "_flat_param", "_saved_grad_shard", "_inter_node_pg"
FSDP2_STATE, DDP_IGNORED = "_get_fsdp_state", "_ddp_ignored"
TIMEOUT, BACKEND, ABORT = "_timeout", "_get_backend", "_abort_process_group"
COMM_HOOKS = "_comm_hooks"  # Of DDP.

# Pipeline schedules.
STAGE, STAGES, COLLECTS_LOSSES = "_stage", "_stages", "_update_losses"
STAGE_PROBES = ("_initialize_stage", "_initialize_stages")  # They run passes on made-up inputs.
schedule_trains = operator.attrgetter("_has_backward")
schedule_losses = operator.attrgetter("_internal_losses")

# Compilers.
is_tracing: Callable[[], bool] = _find("_C._is_tracing", _never)
_frames: Any = _find("_C._dynamo.eval_frame")
EXAMPLE = "example_value"  # The key of a node's fake value, in one of Dynamo's graphs.
_has_export_flag = hasattr(torch.compiler, "_is_exporting_flag")


def is_exporting() -> bool:
    """In PyTorch 2.11, `torch.compiler.is_exporting()` is true under every `torch.compile`."""
    compiler: Any = torch.compiler
    return bool(compiler._is_exporting_flag if _has_export_flag else compiler.is_exporting())


def graphs_compiled() -> int:
    dynamo = sys.modules.get("torch._dynamo.utils")
    return dynamo.counters["stats"].get("unique_graphs", 0) if dynamo else 0


def may_compile() -> bool:
    """Whether `torch.compile` has been called. A backend of None is for code that is left out."""
    backends = getattr(sys.modules.get("torch._dynamo.eval_frame"), "cached_backends", {})
    return any(backends.values())


def remove_function_mode(mode: object) -> None:
    """From this thread's stack, also from under a mode that the job has entered since."""
    if count_function_modes() and (top := pop_function_mode()) is not mode:
        remove_function_mode(mode)
        push_function_mode(top)


def dims_and_shapes_of(node: Any) -> tuple[Sequence[int], tuple[int, ...] | None, tuple[int, ...]]:
    """Of a node that indexes, flips or rolls: the dimensions that it acts on, its argument's shape
    if it keeps that, and its result's. Reading a saved tensor could repeat a checkpointed block."""
    dims: Sequence[int]
    if hasattr(type(node), "_raw_saved_indices"):
        dims = range(len(node._raw_saved_indices))
    else:
        dims = getattr(node, "_saved_dims", None) or [getattr(node, "_saved_dim", -1)]
    before = getattr(node, "_saved_self_sym_sizes", None)
    return dims, before and tuple(before), tuple(node._input_metadata[0].shape)


def compile_callbacks() -> Any:
    """None until the compiler has been imported."""
    return getattr(sys.modules.get("torch._dynamo.callback"), "callback_handler", None)


def graph_builder() -> tuple[dict[str, Any], str]:
    """Where Dynamo looks up the class whose `call_user_compiler` hands a graph to the backend."""
    from torch._dynamo import symbolic_convert

    return vars(symbolic_convert), "OutputGraph"


def order_effects(library: Any, operator: str) -> None:
    """The compiler then neither drops, reorders nor recomputes the operator."""
    from torch._library.effects import EffectType

    library._register_effectful_op(operator, EffectType.ORDERED)


def run_effects_under_checkpointing() -> None:
    """Selective checkpointing has no rule for effects, and would raise on an aot_eager graph."""
    from torch._higher_order_ops.effects import with_effects, with_effects_dense
    from torch.utils.checkpoint import _CachedTorchDispatchMode, _CachingTorchDispatchMode

    for mode in (_CachingTorchDispatchMode, _CachedTorchDispatchMode):
        rules: Any = with_effects.python_key_table
        rules.setdefault(mode, lambda _, *args, **kwargs: with_effects_dense(*args, **kwargs))


def replays_products() -> bool:
    """Whether this is the second run of selective checkpointing."""
    modes = torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    return any(type(each).__name__ == "_CachedTorchDispatchMode" for each in modes)


def keeping_effects_inside(builder: Any) -> Any:
    """As Inductor does. DDP cuts a graph in pieces, and takes an effect's token for an output."""
    from torch._functorch import config

    is_cut = type(getattr(builder.compiler_fn, "__self__", None)).__name__ == "DDPOptimizer"
    return config.patch({"unlift_effect_tokens": True} if is_cut else {})


def compile_only_beneath(function: _Function, callees: str = "DEFAULT") -> _Function:
    """For a wrapper of the job's own code. It never starts a graph, and what it calls still may."""
    if hasattr(_frames, "set_code_exec_strategy"):
        actions = _frames._FrameAction.SKIP, getattr(_frames._FrameAction, callees)
        _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(*actions))
    elif hasattr(_frames, "skip_code"):
        _frames.skip_code(function.__code__)
    return function


def never_compile_alone(function: _Function) -> _Function:
    """The function is traced as part of its caller, but runs eagerly where it would be a graph.

    Under `module.compile()` a hook would be a graph of its own, recompiled for each sort of output
    up to a limit that `fullgraph=True` makes an error.
    """
    if hasattr(_frames, "set_code_exec_strategy") or not hasattr(_frames, "skip_code"):
        return compile_only_beneath(function, "SKIP")

    # PyTorch 2.6 can skip a frame, but would still compile what that frame calls.
    def eagerly(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return function(*args, **kwargs)
        compiler = _frames.set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            _frames.set_eval_frame(compiler)

    return cast(_Function, functools.wraps(function)(compile_only_beneath(eagerly)))
