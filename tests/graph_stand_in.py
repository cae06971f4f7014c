"""A CUDA graph's semantics on CPU ranks, in the place of `transforms/_jit/cuda.py`.

A capture records operations and messages, sends nothing, and leaves memory and the random generator as they were. A
replay runs none of the step's Python, and works on the recorded addresses. As a real graph does, it keeps alive only
the memory that was allocated during the capture, and that memory holds rubbish until the first replay.
"""

import contextlib
import functools
import importlib
import weakref
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from functional_fsdp import _torch
from functional_fsdp._comm import world as _world
from functional_fsdp.transforms._jit import cuda, guard

CAPTURABLE = "adadelta adam adamax asgd nadam radam rmsprop rprop".split()


def at_address(tensor):
    """The same memory, which the result does not keep alive."""
    if tensor._is_zerotensor():  # Forward-mode differentiation makes these, and they have no memory.
        return torch.zeros(tensor.shape, dtype=tensor.dtype)
    storage = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), tensor.device, storage.nbytes())
    with torch.inference_mode(False):
        empty = torch.empty(0, dtype=tensor.dtype)
        alias = empty.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    _torch.copy_lazy_bits(alias, tensor)
    return alias


def as_bytes(storage):
    return torch.empty(0, dtype=torch.uint8).set_(storage)


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.actions, self.pool, self.before = [], set(), {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if any(cls.__torch_dispatch__ is not Tensor.__torch_dispatch__ for cls in types):
            return NotImplemented
        if torch.device("meta") in (kwargs.get("device"), *(getattr(arg, "device", None) for arg in args)):
            return op(*args, **kwargs)
        assert op is not torch.ops.aten._local_scalar_dense.default, "CUDA would fail here, with a cryptic error"
        given = {leaf.untyped_storage() for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)}
        written = guard.written_by(op, op.overloadpacket.__name__, args, kwargs)
        for storage in {tensor.untyped_storage() for tensor in written} - self.pool - self.before.keys():
            self.before[storage] = as_bytes(storage).clone()
        result = self._run(op, args, kwargs)  # For the shapes of its results.
        if op is torch.ops.aten.lift_fresh.default:  # A constant from Python, which no replay computes.
            self.actions.append(functools.partial(at_address(result).copy_, result.clone()))
            self.pool.add(result.untyped_storage())
            return result
        leaves = enumerate(tree_leaves(result))
        made = {at: leaf for at, leaf in leaves if type(leaf) is Tensor and leaf.untyped_storage() not in given}
        made = {at: tensor for at, tensor in made.items() if not tensor._is_zerotensor()}
        self.pool |= {tensor.untyped_storage() for tensor in made.values()}
        launches = (made or written) and "empty" not in op.__name__ and torch.Tag.inplace_view not in op.tags
        if launches:
            recorded = tree_map_only(Tensor, at_address, (args, kwargs, made))
            self.actions.append(functools.partial(self._again, op, *recorded, torch.is_grad_enabled()))
        return result

    def _run(self, op, args, kwargs):
        result = op(*args, **kwargs)
        if op.namespace == "c10d":
            dist.Work.unbox(tree_leaves(result)[-1]).wait()
        if op.namespace == "_c10d_functional" and type(result) is Tensor:
            torch.ops._c10d_functional.wait_tensor(result)
        return result

    def _again(self, op, args, kwargs, made, is_grad_enabled):
        with torch.set_grad_enabled(is_grad_enabled):  # It decides whether an LSTM keeps its workspace.
            leaves = tree_leaves(self._run(op, args, kwargs))
        for at, place in made.items():
            place.copy_(leaves[at])

    def undo(self):
        for storage, values in self.before.items():
            as_bytes(storage).copy_(values)
        for storage in self.pool:
            as_bytes(storage).fill_(255)  # NaN, or -1.
        self.before = {}

    def replay(self):
        with torch.autocast("cpu", enabled=False):
            for action in self.actions:
                action()


class Backend:
    """Records a transport's calls, which do not pass through the dispatcher, and the waits for them."""

    def __init__(self, backend, graph):
        self._backend, self._actions = backend, graph.actions

    def __getattr__(self, name):
        method, actions = getattr(self._backend, name), self._actions

        def record(*args):
            with _disable_current_modes():
                args, works = tree_map_only(Tensor, at_address, args), []
            actions.append(lambda: works.append(method(*args)))
            return mock.Mock(wait=lambda: actions.append(lambda: works.pop().wait()))

        return record


class Graphs:
    """Counts what happens, on a GPU too, where it passes everything on to the real thing."""

    def __init__(self, real):
        self.real, self.captures, self.replays = real, 0, 0
        self.living = weakref.WeakSet()

    def aside(self):
        return self.real.aside() if self.real else contextlib.nullcontext()

    @contextlib.contextmanager
    def capturing(self):
        with self.real.capturing() if self.real else _recording() as recording:

            def replay():
                self.replays += 1
                recording.replay()

            yield recording._replace(replay=replay)
        self.captures += 1
        self.living.add(replay)


def _tolist(tensor):
    """On a GPU, the read passes through the dispatcher. Integers stand for the host's own tables of ranks."""
    if tensor.dtype in (torch.int32, torch.int64):
        return torch._C.TensorBase.tolist(tensor)
    return [_tolist(row) for row in tensor] if tensor.ndim else tensor.item()


@contextlib.contextmanager
def _recording():
    graph = Graph()
    transports = [
        t for world in _world._worlds.values() for t in world.process_groups._transports.values() if t.backend
    ]
    with contextlib.ExitStack() as stack:
        stack.callback(graph.undo)
        stack.enter_context(torch.random.fork_rng([]))
        stack.enter_context(mock.patch("torch.cuda.is_current_stream_capturing", lambda: True))
        stack.enter_context(mock.patch.object(Tensor, "tolist", _tolist))
        for transport in transports:
            stack.enter_context(mock.patch.object(transport, "backend", Backend(transport.backend, graph)))
        stack.enter_context(graph)
        yield cuda.Recording(graph.replay, lambda storage: storage not in graph.pool)


@contextlib.contextmanager
def graphs():
    """Within the block, `jit` captures on any device."""
    with contextlib.ExitStack() as stack:
        device = torch.empty(0).device
        counted = Graphs(cuda.graphs_on(device))
        stack.enter_context(mock.patch.object(cuda, "graphs_on", lambda device: counted))
        for name in CAPTURABLE if device.type == "cpu" else ():
            module = importlib.import_module(f"torch.optim.{name}")
            stack.enter_context(mock.patch.object(module, "_get_capturable_supported_devices", lambda **_: ["cpu"]))
        yield counted
