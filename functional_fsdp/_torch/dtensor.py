"""`DTensor` and `DeviceMesh`, below their public constructors."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

from .tensors import become, copy_lazy_bits, no_overrides
from .typedefs import _C, Func

# Far cheaper than `DTensor.full_tensor`. Newer releases deprecate the old name.
all_gather_flat: Func = (
    getattr(torch.distributed, "all_gather_single", None) or torch.distributed.all_gather_into_tensor
)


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


def make_dtensor_at(offset: int, local: Tensor, spec: Any, cls: Any) -> Any:
    """`make_dtensor` with this storage offset, where that takes the local tensor's."""
    whole = spec.tensor_meta
    tensor = Tensor._make_wrapper_subclass(
        cls, whole.shape, whole.stride, offset, None, local.dtype, local.layout, local.device
    )
    tensor._spec = spec
    tensor._local_tensor = local
    if local.is_conj() or local.is_neg():
        copy_lazy_bits(tensor, local)
    return tensor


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


def handle_for_dtensors(prefixes: tuple[str, ...], handler: Func) -> None:
    """Gives `DTensor` a rule for each operator whose full name starts so."""
    for qualified in _C._dispatch_get_all_op_names():
        if qualified.startswith(prefixes):
            space, name, form = [*qualified.replace("::", ".").split("."), "default"][:3]
            op = getattr(getattr(getattr(torch.ops, space), name), form)
            DTensor._op_dispatcher._custom_op_handlers.setdefault(op, handler)


def become_dtensor(tensor: DTensor, other: Any) -> None:
    """The model's own Parameter must stay the same object, and `.data` does not reach its local tensor."""
    tensor._local_tensor = other._local_tensor
    tensor._spec = other._spec
    become(tensor, other)


def local_of(tensor: DTensor) -> Tensor:
    local = tensor._local_tensor
    return local.wait() if type(local) is AsyncCollectiveTensor else local
