"""`torch.cuda`, whose bindings a CPU build lacks, on top of the device's own."""

import time
import types

import torch

from .graphs import CUDAGraph

ops = torch.ops.pretend
NAME, DEVICES, MEMORY = "CUDA stand-in", 4, 2**34
SYNC_MODES = {"default": 0, "warn": 1, "error": 2}


def counts():
    """The host's waits for the device and the kernels so far, and the bytes that are allocated now and at most."""
    with torch._C._DisableTorchDispatch():
        return dict(zip(("syncs", "kernels", "allocated", "peak"), ops.counts(), strict=True))


def take_early_frees():
    """A line for each time since the last call that memory was reused while another stream might still be using it."""
    return ops.take_early_frees()


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **known):
        return super().__new__(cls, **known) if known else super().__new__(cls, "cuda")

    def __hash__(self):
        return self.stream_id

    @property
    def cuda_stream(self):
        return self.stream_id

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False, external=False):
        return super().__new__(cls, "cuda", enable_timing=enable_timing)

    def record(self, stream=None):
        super().record(stream)
        self._recorded = time.perf_counter()

    def elapsed_time(self, end):
        return 1e3 * (end._recorded - self._recorded)


def _stream(number=None):
    now = torch._C._accelerator_getStream(_current_device())
    number = now.stream_id if number is None else number
    return Stream(stream_id=number, device_index=now.device_index, device_type=now.device_type)


def _current_device():
    return torch._C._accelerator_getDeviceIndex()


def _exchange_device(index):
    before = _current_device()
    if index >= 0:
        torch._C._accelerator_setDeviceIndex(index)
    return before


def _set_device(device):
    _exchange_device(torch.cuda._get_device_index(device))


def _properties(device=None):
    sizes = {"total_memory": MEMORY, "multi_processor_count": 1, "major": 7, "minor": 5}
    speeds = {"clock_rate": 2**20, "memory_clock_rate": 2**20, "memory_bus_width": 256}
    return types.SimpleNamespace(name=NAME, uuid="", gcnArchName=NAME, **sizes, **speeds)


def _plainly(op):
    """These are no operators on a GPU, so a dispatch mode must not see them."""

    def call(*args):
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            return op(*args)

    return call


def _set_sync_debug_mode(mode):
    ops.set_sync_mode(SYNC_MODES.get(mode, mode))


def _get_sync_debug_mode():
    ops.set_sync_mode(mode := ops.set_sync_mode(0))
    return mode


def _memory_snapshot():
    return [{"blocks": [{"address": address, "state": "active_allocated"} for address in ops.addresses()]}]


def _resize_storage(storage, size, original=torch.UntypedStorage.resize_):
    if storage.device.type != "cuda":
        return original(storage, size)
    with torch._C._DisableTorchDispatch(), torch.cuda.device(storage.device):
        ops.resize_storage(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage), size)
    return storage


def _new_storage(cls, *args, device=None, original=torch.UntypedStorage.__new__, **kwargs):
    if device is None or torch.device(device).type != "cuda":
        return original(cls, *args, **kwargs | ({} if device is None else {"device": device}))
    with torch._C._DisableTorchDispatch():
        return torch.empty(args or 0, dtype=torch.uint8, device=device).untyped_storage()


def install():
    replaced = {
        "_initialized": True,
        "is_available": lambda: True,
        "device_count": lambda: DEVICES,
        "current_device": _current_device,
        "set_device": _set_device,
        "_exchange_device": _exchange_device,
        "_maybe_exchange_device": lambda index: _exchange_device(index),  # Dynamo wants two functions.
        "get_device_properties": _properties,
        "get_device_name": lambda device=None: NAME,
        "get_device_capability": lambda device=None: (7, 5),  # Too old for the kernels that need Triton.
        "is_bf16_supported": lambda including_emulation=True: True,
        "default_generators": (ops.generator(),) * DEVICES,
        "Stream": Stream,
        "Event": Event,
        "current_stream": lambda device=None: _stream(),
        "default_stream": lambda device=None: _stream(0),
        "set_stream": lambda stream: torch._C._accelerator_setStream(stream),
        "synchronize": lambda device=None: torch._C._accelerator_synchronizeDevice(_current_device()),
        "set_sync_debug_mode": _set_sync_debug_mode,
        "get_sync_debug_mode": _get_sync_debug_mode,
        "CUDAGraph": CUDAGraph,
        "graph_pool_handle": lambda: (0, 0),
        "is_current_stream_capturing": _plainly(ops.is_capturing),
        "empty_cache": lambda: None,
        "memory_snapshot": _memory_snapshot,
        "memory_allocated": lambda device=None: counts()["allocated"],
        "memory_reserved": lambda device=None: counts()["allocated"],
        "max_memory_allocated": lambda device=None: counts()["peak"],
        "max_memory_reserved": lambda device=None: counts()["peak"],
        "reset_peak_memory_stats": lambda device=None: ops.reset_peak(),
        "mem_get_info": lambda device=None: (MEMORY - counts()["allocated"], MEMORY),
    }
    for module in (torch.cuda, torch.cuda.random, torch.cuda.graphs, torch.cuda.memory):
        vars(module).update({name: value for name, value in replaced.items() if name in vars(module)})
    torch._C._cuda_getDevice = _current_device
    torch._C._cuda_getCurrentRawStream = lambda index: _stream().stream_id
    torch._C._cuda_clearCublasWorkspaces = lambda: None
    torch._C._host_emptyCache = lambda: None
    torch._C._nccl_version = lambda: 0
    torch._C._nccl_version_suffix = lambda: b""
    torch.UntypedStorage.resize_, torch.UntypedStorage.__new__ = _resize_storage, _new_storage
