"""Which modules are compiled, and with which options for `torch.compile`."""

import inspect
from collections.abc import Iterator, Mapping

import torch
from torch import nn

from functional_fsdp._gather.options import Compile
from functional_fsdp._layout.units import find_blocks, size_of
from functional_fsdp._torch.compiler.compiled_modules import (
    CompileOptions,
    is_excluded,
    mode_settings,
    options_of,
    unwrapped,
)

SMALL = 2**24  # Elements. Without repeated blocks, a module of this size may be gathered all at once.


def choose_compiled(
    model: nn.Module, compile: Compile, user_compiled: Mapping[nn.Module, CompileOptions]
) -> dict[nn.Module, CompileOptions]:
    """The modules to compile, each with its options. In a module that the user compiled, the user's options win."""
    options = _checked(compile)
    wanted = {} if options is None else {model: options}
    wanted |= {module: _without_cuda_graphs(own) for module, own in user_compiled.items()}
    blocks = set(find_blocks(model)) if wanted else set()
    chosen: dict[nn.Module, CompileOptions] = {}
    for outer, options in wanted.items():
        inner = [module for module in outer.modules() if module in blocks]
        inner = inner or _small_parts(unwrapped(outer), max(SMALL, size_of(model) // 8), outer is model)
        chosen |= dict.fromkeys(map(unwrapped, inner), options)
    return chosen


def _checked(compile: Compile) -> CompileOptions | None:
    """The options that `shard`'s argument stands for, or None if it turns compiling off."""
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
    """A copy to pass to `torch.compile`, which takes entries out of the dict that it gets as `options`."""
    return {name: dict(value) if isinstance(value, dict) else value for name, value in options.items()}


def parts_of(module: nn.Module) -> Iterator[nn.Module]:
    """What is worth compiling in a module that cannot be compiled whole. A lone `nn.Linear` is not."""
    for child in () if is_excluded(module) else module.children():
        is_builtin = type(child).__module__.startswith("torch.")
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from parts_of(child)
        elif size_of(child) and not (is_builtin and next(child.children(), None) is None):
            yield unwrapped(child)


def _small_parts(module: nn.Module, max_size: int, is_root: bool) -> list[nn.Module]:
    """The largest modules within the size. A call may enter the root by any method, so its parts count too."""
    if size_of(module) <= max_size:
        return [module, *parts_of(module)] if is_root else [module]
    return [small for part in parts_of(module) for small in _small_parts(part, max_size, False)]


def _without_cuda_graphs(options: CompileOptions) -> CompileOptions:
    """Turns CUDA graphs off. One would be recorded again whenever a block's gathered weights had a new address."""
    if options.get("backend", "inductor") != "inductor" or not (options.get("mode") or options.get("options")):
        return options
    settings = options.get("options") or mode_settings(options["mode"])
    return options | {"mode": None, "options": {**settings, "triton.cudagraphs": False}}


def compiled_by_user(model: nn.Module) -> dict[nn.Module, CompileOptions]:
    """The modules with weights that `module.compile()` or `torch.compile(module)` has made, and their options."""
    pairs = ((module, options_of(module)) for module in model.modules())
    return {module: options for module, options in pairs if options is not None and size_of(module)}
