"""`torch.cuda.CUDAGraph`. The device records the kernels, and this file the collectives between them."""

import weakref

import torch

ops = torch.ops.pretend
_capturing, _living = [], weakref.WeakSet()


class CUDAGraph:
    def __init__(self, keep_graph=False):
        self._graph, self._collectives = None, []

    def capture_begin(self, pool=None, **options):
        self._graph = ops.begin_capture()
        _capturing.append(self)
        _living.add(self)

    def capture_end(self):
        _capturing.remove(self)
        ops.end_capture(self._graph)

    def replay(self):
        ops.check_memory(self._graph)
        done = 0
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            for after, _, collective in self._collectives:
                ops.replay(self._graph, done, after)
                collective()
                done = after
            ops.replay(self._graph, done, ops.launches(self._graph))

    def pool(self):
        return 0, id(self)

    def reset(self, destroy=ops.destroy_graph):
        if self._graph is not None:
            destroy(self._graph)
        self._graph, self._collectives = None, []

    def __del__(self):
        self.reset()


def is_captured(communicator):
    return any(user is communicator for graph in _living for _, user, _ in graph._collectives)


def record(communicator, collective, *args):
    """During a capture: makes each replay call `collective(*args)` at this point, on the same addresses."""
    if ops.is_capturing():
        (graph,) = _capturing
        args = torch.utils._pytree.tree_map_only(torch.Tensor, ops.at_address, args)
        graph._collectives.append((ops.launches(graph._graph), communicator, lambda: collective(*args)))
