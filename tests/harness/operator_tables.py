"""Runs the samples of PyTorch's own test tables on sharded operands, and on plain ones.

Importing those tables changes PyTorch's global settings, so this is for a pool of ranks that runs nothing else.
"""

import collections
import copy
import functools
import itertools
import random
import warnings
import zlib

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import functional_fsdp as ff
from functional_fsdp._adopt.parameter import hollow_out
from functional_fsdp._layout.leaves import Leaf
from functional_fsdp._params.local_shard import to_local_shard
from tests.harness.ranks import EXHAUSTIVE, device, rank, world_size

# Their results are whatever was in memory.
UNSET = ("empty", "new_empty", "resize_", "resize_as_")


class Tally(collections.defaultdict):
    """The cases, by "right", "raised" and "wrong"."""

    def __init__(self):
        super().__init__(list)
        warnings.simplefilter("ignore")  # Samples cause them on purpose.

    def compare(self, case, plain, sharded, tolerance=1e-4):
        """A case that fails unsharded does not count."""
        try:
            want = seeded(plain)
        except Exception:
            return
        try:
            got = seeded(sharded)
        except Exception as error:
            return self["raised"].append(f"{case}: {type(error).__name__}: {' '.join(str(error).split())[:160]}")
        try:
            torch.testing.assert_close(*comparable(got, want), rtol=10 * tolerance, atol=tolerance, equal_nan=True)
        except (AssertionError, TypeError, ValueError) as error:
            return self["wrong"].append(f"{case}: {' '.join(str(error).split())[:160]}")
        self["right"].append(case)


def seeded(run):
    torch.manual_seed(0)
    return run()


def comparable(results, plain_results):
    """Of a sharded tensor each rank compares its own part, which saves a gather."""
    got, want = [], []
    for value, plain in zip(tree_leaves(results), tree_leaves(plain_results), strict=True):
        if isinstance(value, torch.Tensor) and isinstance(plain, torch.Tensor):
            value, plain = value.detach(), plain.detach().to_dense()
            got.append(value.shape), want.append(plain.shape)
            if isinstance(value, DTensor) and (placement := value.placements[0]).is_shard():
                rows = -(-plain.shape[placement.dim] // world_size())
                plain = plain.movedim(placement.dim, 0)[rank() * rows :][:rows].movedim(0, placement.dim)
            value = (value.to_local() if isinstance(value, DTensor) else value).to_dense()
        elif not isinstance(plain, int | float | complex | torch.Tensor | None):
            value, plain = str(value), str(plain)
        got.append(value), want.append(plain)
    return got, want


def chosen(table, share):
    """Everything, or a fixed share of it."""
    for entry in table:
        name = getattr(entry, "full_name", None) or entry.name
        if EXHAUSTIVE or zlib.crc32(name.encode()) % share == 0:
            yield name, entry


def some(samples, count):
    samples = seeded(lambda: list(samples))
    return random.Random(0).sample(samples, min(len(samples), count))


@functools.cache
def adopter():
    return ff.adopt(nn.Linear(1, 1))._adopter


def as_weights(tensors, kind):
    """Leaves of Params, or adopted Parameters. Sharding a model for each of thousands of cases would take too long."""
    world = adopter().params._world
    for tensor in tensors:
        leaf = Leaf(("weight",), tuple(tensor.shape), is_weight=True)
        weight = (
            to_local_shard(tensor.detach(), leaf, world).as_tensor(leaf, world).requires_grad_(tensor.requires_grad)
        )
        if kind == "adopted":
            weight, shard = nn.Parameter(tensor.detach(), tensor.requires_grad), weight
            hollow_out(weight, "weight", shard, adopter(), 0)
        yield weight


def compare_calls(tally, case, function, sample, places, is_tracked, has_values=True):
    """`places` picks the tensors that are sharded. The result, every operand afterwards and the gradients count."""
    leaves, structure = tree_flatten(((sample.input, *sample.args), sample.kwargs))
    tensors = [at for at, leaf in enumerate(leaves) if type(leaf) is torch.Tensor and leaf.layout == torch.strided]
    picked = [at for at in tensors[places] if leaves[at].device.type == device()]
    if not picked:
        return

    def run(kind):
        given = list(leaves)
        for at in tensors:
            tensor = leaves[at].detach().resolve_conj().clone(memory_format=torch.contiguous_format)
            given[at] = tensor.requires_grad_(is_tracked and leaves[at].requires_grad)
        for at, weight in zip(picked, as_weights([given[at] for at in picked], kind) if kind else (), strict=False):
            given[at] = weight
        args, kwargs = tree_unflatten(given, structure)
        result = seeded(lambda: function(*args, **kwargs))
        outputs = [out for out in tree_leaves(result) if isinstance(out, torch.Tensor)]
        if losses := [out.to_dense().abs().square().sum() for out in outputs if out.requires_grad]:
            sum(loss.full_tensor() if isinstance(loss, DTensor) else loss for loss in losses).backward()
        if not has_values:
            return [tuple(out.shape) for out in outputs]
        return result, [given[at] for at in tensors], [given[at].grad for at in tensors if given[at].requires_grad]

    kind = ["leaves", "adopted"][sum(map(len, tally.values())) % 2]
    tally.compare(f"{case}, on {kind}", lambda: run(None), lambda: run(kind))


def operators():
    from torch.testing._internal.common_methods_invocations import op_db

    tally = Tally()
    for name, op in chosen(op_db, 16):
        supported = op.supported_dtypes("cpu")
        dtypes = [dtype for dtype in (torch.float32, torch.complex128, torch.int64) if dtype in supported]
        for dtype in dtypes[: 3 if EXHAUSTIVE else 1]:
            is_tracked = op.supports_autograd and dtype != torch.int64
            samples = op.sample_inputs(device(), dtype, requires_grad=is_tracked)
            for number, sample in enumerate(some(samples, 3 if dtype == dtypes[0] else 1)):
                forms = [("all", op.op, slice(None), False), ("later operands", op.op, slice(1, None), False)]
                forms += [("differentiated", op.op, slice(None), True)] * is_tracked
                if op.inplace_variant and not sample.broadcasts_input:
                    forms += [("in place", op.inplace_variant, slice(None), False)]
                    forms += [("in place, from plain operands", op.inplace_variant, slice(1), False)]
                for form, *rest in forms:
                    case = f"{name} {dtype} #{number}, {form}"
                    compare_calls(tally, case, rest[0], sample, *rest[1:], has_values=not op.name.startswith(UNSET))
    return dict(tally)


def lists():
    from torch.testing._internal import common_methods_invocations as tables

    tally = Tally()
    kinds = "unary", "binary", "pointwise", "reduce", "other"
    for name, op in chosen(itertools.chain(*(getattr(tables, f"foreach_{kind}_op_db") for kind in kinds)), 4):
        samples = op.sample_inputs(device(), torch.float32, num_input_tensors=[3], allow_higher_dtype_scalars=False)
        for number, sample in enumerate(some(samples, 3)):
            sample.kwargs.pop("disable_fastpath", None)
            for form, function in {"out of place": op.method_variant, "in place": op.inplace_variant}.items():
                for places in (slice(None), slice(3), slice(3, None)) if function else ():
                    compare_calls(tally, f"{name} #{number}, {form}, {places}", function, sample, places, False)
    return dict(tally)


def modules():
    """A copy of an adopted model has sharded weights and makes no calls, so each operation meets them as they are."""
    from torch.testing._internal.common_modules import module_db

    tally = Tally()
    for name, info in chosen(module_db, 4):
        inputs = info.module_inputs_func(info, device(), torch.float32, requires_grad=False, training=True)
        for number, sample in enumerate(some(inputs, 2)):
            made = sample.constructor_input
            module = info.module_cls(*made.args, **made.kwargs)
            if sample.forward_input is None or info.is_lazy or not list(module.parameters()):
                continue

            def run(is_sharded, module=module, given=sample.forward_input):
                model = copy.deepcopy(module)
                if is_sharded:
                    model = copy.deepcopy(ff.adopt(model).model)
                outputs = tree_leaves(seeded(lambda: model(*given.args, **given.kwargs)))
                outputs = [out for out in outputs if isinstance(out, torch.Tensor)]
                sum(out.square().sum() for out in outputs if out.requires_grad).backward()
                return outputs, model.state_dict(), [weight.grad for weight in model.parameters()]

            tally.compare(f"{name} #{number}", lambda run=run: run(False), lambda run=run: run(True))
    return dict(tally)


def optimizers():
    from torch.testing._internal.common_optimizers import optim_db

    tally = Tally()
    for info in optim_db:
        options = [one.kwargs for one in info.optim_inputs_func(device="cpu", dtype=torch.float32)]
        ways = [{}, *({way: True} for way in info.supported_impls if way != "differentiable")]
        for given, way in some(itertools.product(options, ways), 100 if EXHAUSTIVE else 2):

            def run(is_sharded, cls=info.optim_cls, options=given | way):
                model = nn.Sequential(nn.Linear(4, 7, bias=cls is not torch.optim.Muon), nn.Linear(7, 2, bias=False))
                optimizer, x = cls(model.parameters(), **copy.deepcopy(options)), torch.randn(5, 4)
                if is_sharded:
                    ff.adopt(model)

                def closure():
                    optimizer.zero_grad()
                    (loss := model(x).square().mean()).backward()
                    return loss

                for _ in range(3):
                    optimizer.step(closure)
                return model.state_dict()

            tally.compare(
                f"{info.optim_cls.__name__} {given | way}", lambda run=run: run(False), lambda run=run: run(True)
            )
    return dict(tally)
