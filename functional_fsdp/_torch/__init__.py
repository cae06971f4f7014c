"""Every private PyTorch call that the package makes, each with its reason.

`tests/test_internals.py` checks each one, so that a release that changes one fails there first.
"""

import contextlib
import ctypes
import datetime
import functools
import importlib
import sys
import traceback
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.nn.utils.stateless import _reparametrize_module
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import _StopRecomputationError

from . import pytree

__all__ = ["TorchDispatchMode", "pytree"]

_C: Any = torch._C
T = TypeVar("T", bound=Tensor)
F = TypeVar("F", bound=Callable[..., Any])

# ---- Tensor subclasses

no_overrides = _C.DisableTorchFunctionSubclass  # Calls the original from inside `__torch_function__`.
NO_TORCH_FUNCTION = _C._disabled_torch_function_impl
foreach_copy = torch._foreach_copy_  # One kernel for a list. PyTorch's optimizers are built on these.
foreach_mul = torch._foreach_mul
foreach_norm = torch._foreach_norm


def hollow(cls: type[T], like: Tensor, device: torch.device) -> T:
    """A tensor with the geometry of `like` and no memory. A kernel that takes its pointer raises."""
    tensor: T = Tensor._make_wrapper_subclass(
        cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
    )
    _C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def copy_lazy_bits(tensor: Tensor, like: Tensor) -> None:
    """Conjugate and negative views are flags on the tensor, which `hollow` cannot pass."""
    _C._set_conj(tensor, like.is_conj())
    _C._set_neg(tensor, like.is_neg())


def start_at(tensor: Tensor, offset: int) -> None:
    """Changes the storage offset of a hollow tensor, without autograd's knowing."""
    with no_dispatch(), no_overrides(), _C._AutoDispatchBelowADInplaceOrView():
        like = torch.empty(0, device="meta")
        reshape_hollow(tensor, like.set_(torch.UntypedStorage(0, device="meta"), offset, tensor.shape, tensor.stride()))


def reshape_hollow(tensor: Tensor, like: Tensor) -> None:
    """Changes the geometry of a hollow tensor in place, as `unsqueeze_` does."""
    with _C._DisableTorchDispatch(), no_overrides():
        meta = _C._meta_in_tls_dispatch_include()
        _C._set_meta_in_tls_dispatch_include(True)  # The meta kernel does not ask for memory.
        try:
            tensor.as_strided_(like.shape, like.stride(), like.storage_offset())
        finally:
            _C._set_meta_in_tls_dispatch_include(meta)


def written_arguments(op: Any) -> list[tuple[int, str]]:
    """The position and name of each argument that an operator declares it writes."""
    arguments = enumerate(op._schema.arguments)
    return [(at, arg.name) for at, arg in arguments if arg.alias_info and arg.alias_info.is_write]


def written_by_schema(func: Any, args: Sequence[Any], kwargs: Any) -> list[Tensor]:
    """Nothing, unless the function is an operator."""
    places = written_arguments(func) if isinstance(func, torch._ops.OpOverload) else ()
    values = pytree.tree_leaves([args[at] if at < len(args) else kwargs.get(name) for at, name in places])
    return [value for value in values if isinstance(value, Tensor)]


def default_arguments(op: Any) -> dict[str, Any]:
    """All of an operator's, in order. One without a default has None."""
    return {argument.name: argument.default_value for argument in op._schema.arguments}


def is_composite(op: Any) -> bool:
    """Whether it is made of other operators, with no kernel of its own for a device."""
    has_kernel = functools.partial(_C._dispatch_has_kernel_for_dispatch_key, op.name())
    is_known = _C._dispatch_has_kernel(op.name())
    return is_known and has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU")


def decompose(op: Any, args: Any, kwargs: Any) -> Any:
    """By its C++ kernel. `op.decompose` would prefer the compiler's Python."""
    return op._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


no_dispatch = _C._DisableTorchDispatch  # Hides work from modes.
push_for_this_node = _C._push_on_torch_dispatch_stack  # Autograd restores the stack of modes after each node.


@contextlib.contextmanager
def lazy_bits_resolved() -> Iterator[None]:
    """Inside `__torch_dispatch__`, kernels otherwise ignore that a tensor is a conjugate or negative view."""
    keys = _C.DispatchKey
    with _C._SetExcludeDispatchKeyGuard(keys.Conjugate, False), _C._SetExcludeDispatchKeyGuard(keys.Negative, False):
        yield


def before_data_is_set(check: Callable[[Tensor, Tensor], None]) -> torch.library.Library:
    """Calls `check(tensor, value)` in `tensor.data = value`, if either has `__torch_dispatch__`.

    The setter consults only the first one's `__torch_function__`, but then asks an operator whether the two fit.
    """
    library, op = torch.library.Library("aten", "IMPL"), torch.ops.aten._has_compatible_shallow_copy_type.default

    def kernel(tensor: Tensor, value: Tensor) -> Any:
        check(tensor, value)
        return decompose(op, (tensor, value), {})

    library.impl(op, kernel, "PythonTLSSnapshot")
    return library


def version_only(tensor: Tensor) -> Tensor:
    """An empty tensor that shares this one's count of writes, and not its memory."""
    with no_overrides():
        witness = tensor.detach()
        witness.data = witness.new_empty(0)
    return witness


def become(tensor: Tensor, other: Tensor) -> None:
    """Gives a Python object other contents. `.data` cannot go to `meta`, and `swap_tensors` refuses an RNN's."""
    _C._swap_tensor_impl(tensor, other)


GET_VIEW_BASE = _C.TensorBase._base.__get__
# Only the newest releases have it, and it raises for a tensor that is no leaf.
GET_GRAD_DTYPE_OVERRIDE = [it.__get__ for name, it in vars(_C.TensorBase).items() if name == "_has_grad_dtype_override"]


def view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def version(tensor: Tensor) -> int:
    """How often the tensor was changed in place. Inference tensors do not count."""
    return 0 if tensor.is_inference() else tensor._version


def mark_as_shared(tensor: Tensor) -> bool:
    """Marks memory as copy-on-write, which costs no copy. False if it cannot be marked, as pinned memory cannot."""
    try:
        torch._lazy_clone(tensor)
    except RuntimeError:
        return False
    return True


def lazy_clone(tensor: Tensor) -> Tensor:
    """A copy that is made when either side is written to. Memory that cannot be marked for that is copied now."""
    try:
        return torch._lazy_clone(tensor)
    except RuntimeError:
        return tensor.clone()


def still_shared(tensor: Tensor) -> bool:
    """Most writes clear the mark, even through `.data`. CUDA's `_foreach_` and fused kernels do not."""
    return bool(_C._is_cow_tensor(tensor))


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The public methods refuse a tensor that is not coalesced, as a gradient is not."""
    return tensor._indices(), tensor._values()


class plain_mode:
    """Hides the transforms and modes of the model's code from the library's own tensor work."""

    __slots__ = ("_guards",)

    def __enter__(self) -> None:
        self._guards = guards = _C._DisableFuncTorch(), _C._InferenceMode(False), _C.DisableTorchFunction()
        for guard in guards:
            guard.__enter__()
        _C._set_grad_enabled(False)  # Leaving `_InferenceMode` restores it.

    def __exit__(self, *error: Any) -> None:
        for guard in reversed(self._guards):
            guard.__exit__(None, None, None)


def outside_transforms() -> contextlib.AbstractContextManager[Any]:
    """Under `torch.func.vmap` and its family, a call's own nodes are constants from outside the transform."""
    if not under_transforms():
        return contextlib.nullcontext()
    stack: contextlib.AbstractContextManager[Any] = temporarily_clear_interpreter_stack()
    return stack


is_transformed: Callable[[Tensor], bool] = _C._functorch.is_functorch_wrapped_tensor
under_transforms: Callable[[], bool] = _C._are_functorch_transforms_active
FLATTEN_RNN_WEIGHTS = torch._cudnn_rnn_flatten_weight


def never_compiled(function: F, nor_its_callees: bool = True) -> F:
    """Keeps `torch.compile` out of a function. `torch.compiler.disable` takes seconds to load."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    callees = skip if nor_its_callees else frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, callees))
    return function


def leave_frame_uncompiled(reason: str) -> None:
    """If `torch.compile` is tracing, makes it run the function as it is."""
    if torch._guards.TracingContext.try_get() is not None:
        raise importlib.import_module("torch._dynamo.exc").SkipFrame(reason)


def let_compiled_code_take(cls: type[Tensor]) -> bool:
    """A compiled function's first run checks its operators under a mode that refuses all but a few exact types."""
    wrappers: Any = importlib.import_module("torch._functorch._aot_autograd.runtime_wrappers")
    if cls not in getattr(wrappers, "HANDLED_TYPES", (cls,)):
        wrappers.HANDLED_TYPES = (*wrappers.HANDLED_TYPES, cls)
    return True


# A trace then runs it, and leaves it out of the graph. `assume_constant_result` takes seconds to load.
let_compiled_code_take._dynamo_marked_constant = True  # type: ignore[attr-defined]


# ---- Modules. The tables are read directly, since `named_parameters` costs more than the rest of a call.


def children(module: nn.Module) -> Any:
    return module._modules


def tables(module: nn.Module) -> tuple[Any, Any]:
    return module._parameters, module._buffers


def module_over(parameters: Any, buffers: Any) -> nn.Module:
    """A bare module that shares another's tables, and none of its properties or hooks."""
    module = nn.Module()
    module._parameters, module._buffers = parameters, buffers
    return module


reparametrized = _reparametrize_module  # The inside of `functional_call`, as a context manager.
CALL_SLOT = "_compiled_call_impl"  # If set on a module, it runs in place of the hooks and `forward`. Copies drop it.


def module_call(module: nn.Module) -> Callable[..., Any]:
    """What calling the module runs now."""
    call: Callable[..., Any] = vars(module).get(CALL_SLOT) or module._call_impl
    return call


def uncompiled_call(module: nn.Module) -> Callable[..., Any]:
    """The hooks and `forward`."""
    return module._call_impl


def forget_flat_weights(rnn: nn.RNNBase) -> None:
    """An RNN keeps a list of the weights it last saw. This points the list at the slots again."""
    rnn._update_flat_weights()


def rearm_hooks(parameter: Tensor) -> None:
    """After `become`, which leaves them on the Python object and takes them from autograd."""
    if parameter._backward_hooks:
        parameter._backward_hooks = parameter._backward_hooks
    if parameter._post_accumulate_grad_hooks:
        parameter._post_accumulate_grad_hooks = parameter._post_accumulate_grad_hooks


def gradient_hooks(parameter: Tensor) -> list[Callable[[Tensor], Tensor | None]]:
    return list((parameter._backward_hooks or {}).values())


def accumulation_hooks(parameter: Tensor) -> list[Callable[[Tensor], None]]:
    return list((parameter._post_accumulate_grad_hooks or {}).values())


# ---- Autograd

is_profiling: Callable[[], bool] = _C._autograd._profiler_enabled  # A range costs microseconds, even when it is off.
backward_id: Callable[[], int] = _C._current_graph_task_id  # -1 outside a backward pass.
will_run: Callable[[Any], bool] = _C._will_engine_execute_node
fills_every_leaf: Callable[[], bool] = torch.autograd._is_checkpoint_valid  # `.backward()` without `inputs`.
after_backward: Callable[[Callable[[], None]], None] = torch.autograd.Variable._execution_engine.queue_callback
FunctionNode: type = _C._FunctionBase  # The `ctx` of a custom autograd function is its node.
RecomputationDone = _StopRecomputationError  # Raised by `checkpoint` to stop early. Not a failure.


def bare_apply(function: Any) -> Callable[..., Any]:
    """`function.apply`, without the checks for `torch.func` that cost as much as the rest."""
    apply: Callable[..., Any] = vars(FunctionNode)["apply"].__get__(None, function)
    return apply


def has_tangents() -> bool:
    """Whether `torch.func` or forward-mode differentiation is active. Both need more of a function than `backward`."""
    return under_transforms() or torch.autograd.forward_ad._current_level >= 0


def run_first(node: Any) -> None:
    """Autograd runs the ready node with the highest number, so this one runs as soon as it is ready."""
    node._set_sequence_nr(2**62)


def run_after(node: Any, number: int) -> None:
    """As if it had been made before the node with this number."""
    node._set_sequence_nr(max(number - 1, 0))


next_node_number: Callable[[], int] = _C._autograd._get_sequence_nr


def running_node_number() -> int:
    node = _C._current_autograd_node()
    return -1 if node is None else node_number(node)


def function_of(node: Any) -> type:
    cls: type = node._forward_cls
    return cls


def is_compiled(function: type) -> bool:
    """Whether an autograd function is the one that `torch.compile` makes for a graph."""
    return function.__module__.startswith("torch._functorch._aot_autograd.")


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def maybe_in_custom_forward() -> bool:
    """`Function.apply` turns off both kinds of differentiation around `forward`."""
    return not (_C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def saved_tensor_hooks() -> tuple[Any, Any] | None:
    """The innermost pair, which is the only one that runs."""
    hooks: tuple[Any, Any] | None = _C._autograd._top_saved_tensors_default_hooks(False)
    return hooks


def replace_saved_tensor_hooks(pack: Any, unpack: Any) -> None:
    _C._autograd._pop_saved_tensors_default_hooks()
    _C._autograd._push_saved_tensors_default_hooks(pack, unpack)


def around_backward(context: Callable[[], contextlib.AbstractContextManager[Any]]) -> None:
    """Runs every later `.backward()` and `autograd.grad` in a context, which sees an exception before the user does.

    Autograd has no callback for a failure, and on a GPU the failure is on a thread that the user's code is not.
    """
    autograd: Any = torch.autograd
    run = autograd._engine_run_backward

    def run_backward(*args: Any, **kwargs: Any) -> Any:
        with context():
            return run(*args, **kwargs)

    autograd._engine_run_backward = never_compiled(run_backward, nor_its_callees=False)


def callers() -> Iterator[types.FrameType]:
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def frame_of(thread: int) -> types.FrameType | None:
    return sys._current_frames().get(thread)


# ---- CUDA


def ignore_captures_of_other_threads() -> None:
    """Otherwise asking about an event would break a CUDA graph that another thread is capturing in the default mode.

    PyTorch's own watchdog does the same, in C++.
    """
    if torch.version.cuda:
        thread_local = ctypes.c_int(1)  # CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(thread_local))


# ---- torch.distributed


def backend_of(group: Any, device: torch.device) -> Any:
    """A backend's methods skip the dispatcher, and so are not taken for the model's own collectives."""
    return group._get_backend(device)


def default_timeout() -> datetime.timedelta:
    world: Any = dist.group.WORLD
    timeout: datetime.timedelta = backend_of(world, world._device_types[0]).options._timeout
    return timeout


def is_registered(group: Any) -> bool:
    """False once `destroy_process_group` has run."""
    return group in dist.distributed_c10d._world.pg_map


@contextlib.contextmanager
def naming_groups(name: str) -> Iterator[None]:
    """PyTorch names a subset's group by how many groups this rank has, which may differ from rank to rank."""
    c10d: Any = dist.distributed_c10d
    original, c10d._hash_ranks_to_str = c10d._hash_ranks_to_str, lambda ranks: name
    try:
        yield
    finally:
        c10d._hash_ranks_to_str = original


@contextlib.contextmanager
def without_splitting() -> Iterator[None]:
    """If the default group has a device, a new group is split from its communicator, and that takes all ranks."""
    world: Any = dist.group.WORLD
    bound, world.bound_device_id = world.bound_device_id, None
    try:
        yield
    finally:
        world.bound_device_id = bound


def before_shutdown(notify: Callable[[], None]) -> None:
    """`destroy_process_group` has no hook."""
    groups: Any = dist.ProcessGroup
    shutdown = groups.shutdown

    def notified(group: Any) -> None:
        notify()
        shutdown(group)

    groups.shutdown = notified


def abort_process_groups() -> None:
    """All of them, without waiting for other ranks."""
    dist.distributed_c10d._abort_process_group()


def is_destroying_groups(frame: types.FrameType | None) -> bool:
    stack = traceback.walk_stack(frame) if frame else ()
    return any(caller.f_code is dist.destroy_process_group.__code__ for caller, _ in stack)


def all_gather_into(backend: Any, whole: Tensor, part: Tensor) -> Any:
    return backend._allgather_base(whole, part)


def reduce_scatter_into(backend: Any, part: Tensor, whole: Tensor) -> Any:
    return backend._reduce_scatter_base(part, whole)


def launch_together(backend: Any, launches: Sequence[Callable[[], Any]]) -> list[Any]:
    """One NCCL launch for several collectives. `_coalescing_manager` would not clean up after an exception."""
    if len(launches) == 1 or not backend.supports_coalescing:
        return [launch() for launch in launches]
    works = []  # One backend returns a work for each, and another one for all.
    backend._start_coalescing()
    try:
        for launch in launches:
            works.append(launch())
    finally:
        works.append(backend._end_coalescing())
    return [work for work in works if work is not None]


def before_collectives(notify: Callable[[str, Any], None]) -> torch.library.Library:
    """Calls `notify(name, group)` before each collective of `torch.distributed`, for as long as the result lives.

    Collectives are dispatcher operators, whoever calls them. A kernel on a key that otherwise falls through sees
    them all, at no cost to any other operator.
    """
    library = torch.library.Library("c10d", "IMPL")
    below = _C._dispatch_keyset_full_after(_C.DispatchKey.BackendSelect)

    def intercept(name: str) -> None:
        op = getattr(torch.ops.c10d, name).default
        at = [argument.name for argument in op._schema.arguments].index("process_group")

        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            notify(name.strip("_"), dist.ProcessGroup.unbox(args[at]))
            return op.redispatch(keys & below, *args, **kwargs)

        library.impl(name, kernel, "BackendSelect", with_keyset=True)

    for qualified in _C._dispatch_get_all_op_names():
        space, _, name = qualified.partition("::")
        if space == "c10d" and any(word in name for word in _COLLECTIVES):
            intercept(name)
    return library


_COLLECTIVES = ("reduce", "gather", "scatter", "alltoall", "broadcast", "barrier")


def mesh_of_one(device_type: str, rank: int = 0) -> DeviceMesh:
    """A mesh without a process group, so that running alone leaves `torch.distributed` untouched."""
    return DeviceMesh(device_type, [rank], _init_backend=False, _rank=rank)


def root_mesh(mesh: DeviceMesh) -> DeviceMesh:
    """The mesh that this one was sliced from."""
    return mesh._get_root_mesh()


def tensor_spec(mesh: DeviceMesh, placements: tuple[Placement, ...], like: Tensor) -> DTensorSpec:
    return DTensorSpec(mesh, placements, TensorMeta(like.shape, like.stride(), like.dtype))


def make_dtensor(local: Tensor, spec: DTensorSpec, cls: Any = DTensor) -> Any:
    """A tenth of the cost of `DTensor.from_local`, and no autograd node. `__init__` does nothing, slowly."""
    return cls.__new__(cls, local, spec, requires_grad=False)


def alias_dtensor(tensor: DTensor) -> Any:
    return make_dtensor(tensor._local_tensor, tensor._spec)


def describe_as(tensor: Tensor, other: Tensor) -> None:
    """Gives one hollow tensor the geometry, dtype and placements of another."""
    with no_overrides():
        tensor.data = other
    if isinstance(tensor, DTensor) and isinstance(other, DTensor):
        tensor._spec = other._spec


def _ignores_subclasses() -> bool:
    """2.11 runs `DTensor`'s rules in C++ for every instance, and its method in Python only says so."""
    return "NotImplementedError" in DTensor.__torch_dispatch__.__code__.co_names


DTENSOR_IGNORES_SUBCLASSES = _ignores_subclasses()


def handle_for_dtensors(prefixes: tuple[str, ...], handler: Any) -> None:
    """Gives `DTensor` a rule for each operator whose full name starts so."""
    for qualified in _C._dispatch_get_all_op_names():
        if qualified.startswith(prefixes):
            space, name, form = [*qualified.replace("::", ".").split("."), "default"][:3]
            op = getattr(getattr(getattr(torch.ops, space), name), form)
            DTensor._op_dispatcher._custom_op_handlers.setdefault(op, handler)


def wait_for(work: Any) -> None:
    """As a `c10d` operator returns it. NCCL returns an empty one for a collective on the current stream."""
    if work is not None and (unboxed := dist.Work.unbox(work)) is not None:
        unboxed.wait()


def become_dtensor(tensor: DTensor, other: Any) -> None:
    """The model's own Parameter must stay the same object, and `.data` does not reach its local tensor."""
    tensor._local_tensor, tensor._spec = other._local_tensor, other._spec
    become(tensor, other)


def local_of(tensor: DTensor) -> Tensor:
    local = tensor._local_tensor
    return local.wait() if isinstance(local, AsyncCollectiveTensor) else local


def allow_uncaptured_steps(optimizer: Any) -> None:
    """A capturable optimizer warns once if it runs uncaptured, as in a warm-up, and each step makes a new one."""
    optimizer._warned_capturable_if_run_uncaptured = True


def allow_foreach(cls: type[Tensor]) -> None:
    """Optimizers and `clip_grad_norm_` take their fast path only for the exact types in these lists."""
    from torch.optim.optimizer import _foreach_supported_types as for_optimizers
    from torch.utils._foreach_utils import _foreach_supported_types as for_clipping

    for supported in (for_optimizers, for_clipping):
        supported.append(cls)
