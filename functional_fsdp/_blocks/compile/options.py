"""Which modules are compiled, and with which options for `torch.compile`."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from functional_fsdp import _torch
from functional_fsdp._gather.options import Compile
from functional_fsdp._layout.units import find_blocks

CompileOptions = dict[str, Any]
SMALL = 2**24  # Elements. Without repeated blocks, a module of this size may be gathered all at once.


def choose(
    model: nn.Module, compile: Compile, users: Mapping[nn.Module, CompileOptions]
) -> dict[nn.Module, CompileOptions]:
    """`users` are the modules that the user compiled, whose own options win."""
    wanted = {} if (options := checked(compile)) is None else {model: options}
    wanted |= {module: _without_cuda_graphs(own) for module, own in users.items()}
    blocks = set(find_blocks(model)) if wanted else set()
    chosen: dict[nn.Module, CompileOptions] = {}
    for outer, options in wanted.items():
        inner = [module for module in outer.modules() if module in blocks]
        inner = inner or _pieces(unwrapped(outer), max(SMALL, _size(model) // 8), outer is model)
        chosen |= dict.fromkeys(map(unwrapped, inner), options)
    return chosen


def checked(compile: Compile) -> CompileOptions | None:
    if not isinstance(compile, bool | Mapping):
        raise TypeError(f"compile is True, False or a dict of options for torch.compile, not {compile!r}")
    if compile is False:
        return None
    options = {} if compile is True else dict(compile)
    known = inspect.signature(torch.compile).parameters.keys() - {"model", "isolate_recompiles"}
    if unknown := sorted(map(str, options.keys() - known)):
        raise ValueError(f"compile has no option {', '.join(unknown)}. It takes {', '.join(sorted(known))}.")
    if options.get("disable"):
        return None
    torch.compile(**copied(options))(lambda: None)  # Refuses an unknown backend or mode now, and not in a call.
    return _without_cuda_graphs(options)


def copied(options: CompileOptions) -> CompileOptions:
    """`torch.compile` takes entries out of the dict that it gets as `options`."""
    return {name: dict(value) if isinstance(value, dict) else value for name, value in options.items()}


def parts_of(module: nn.Module) -> Iterator[nn.Module]:
    """What is worth compiling in a module that cannot be compiled whole. A lone `nn.Linear` is not."""
    for child in () if is_excluded(module) else module.children():
        is_builtin = type(child).__module__.startswith("torch.")
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from parts_of(child)
        elif _size(child) and not (is_builtin and next(child.children(), None) is None):
            yield unwrapped(child)


def _pieces(module: nn.Module, most: int, is_root: bool) -> list[nn.Module]:
    """A call may enter the root by another method than `forward`, so its parts are candidates too."""
    if _size(module) <= most:
        return [module, *parts_of(module)] if is_root else [module]
    return [piece for part in parts_of(module) for piece in _pieces(part, most, False)]


def _without_cuda_graphs(options: CompileOptions) -> CompileOptions:
    """A graph of one block would be recorded again whenever its gathered weights have a new address."""
    if options.get("backend", "inductor") != "inductor" or not (options.get("mode") or options.get("options")):
        return options
    settings = options.get("options") or _mode_settings(options["mode"])
    return options | {"mode": None, "options": {**settings, "triton.cudagraphs": False}}


def _size(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


# ---- Private PyTorch calls. `torch.compile` keeps no public record of its arguments.


def compiled_by_user(model: nn.Module) -> dict[nn.Module, CompileOptions]:
    """The modules with weights that `module.compile()` or `torch.compile(module)` has made, and their options."""
    found = ((module, options_of(module)) for module in model.modules())
    return {module: options for module, options in found if options is not None and _size(module)}


def options_of(module: nn.Module) -> CompileOptions | None:
    call = vars(module).get(_torch.CALL_SLOT)
    if inspect.isfunction(call) and hasattr(call, "_torchdynamo_orig_callable"):
        return options_in(inspect.getclosurevars(call).nonlocals.get("self"))
    return options_in(vars(module).get("dynamo_ctx"))


def options_in(context: object) -> CompileOptions | None:
    """For the compiler's context, which `torch.compile(module)` keeps as `dynamo_ctx`."""
    return options_for(getattr(context, "callback", None))


def options_for(compiler: object) -> CompileOptions | None:
    backend: Any = compiler
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    if isinstance(backend, torch._TorchCompileInductorWrapper):
        return {"options": dict(backend.config), "dynamic": backend.dynamic}
    if isinstance(backend, torch._TorchCompileWrapper):
        return {"backend": backend.compiler_fn, "dynamic": backend.dynamic, **backend.kwargs}
    return None


compiler_in_force: Callable[[], object] = torch._C._dynamo.eval_frame.get_eval_frame_callback  # None if there is none.


def unwrapped(module: nn.Module) -> nn.Module:
    """What `torch.compile` was given. A trace of the wrapper would skip the wrapper's own hooks."""
    inner: nn.Module | None = _torch.children(module).get("_orig_mod")
    return module if inner is None or is_excluded(module) else inner


def is_excluded(module: nn.Module) -> bool:
    """By `torch.compiler.disable`."""
    return bool(getattr(type(module).forward, "_torchdynamo_disable", False)) or (
        "dynamo_ctx" in vars(module) and options_of(module) is None
    )


def _mode_settings(mode: str) -> dict[str, Any]:
    from torch._inductor import list_mode_options

    return list_mode_options(mode)
