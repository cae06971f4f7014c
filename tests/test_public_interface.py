"""A program that was written against a release still runs. `released.pyi` has the names and signatures."""

import inspect
import runpy
from pathlib import Path

import lightning.fabric.strategies
import lightning.pytorch.strategies
import pytest
import torch
from torch import nn

import functional_fsdp as ff
import functional_fsdp.transforms
from functional_fsdp.__main__ import main
from functional_fsdp.integrations import fabric, transformers
from functional_fsdp.integrations import lightning as lightning_integration

HERE = Path(__file__).parent
RELEASED = runpy.run_path(str(HERE / "released.pyi"), run_name="released")
FUNCTIONS = [name for name, value in RELEASED.items() if inspect.isfunction(value)]
CLASSES = [name for name, value in RELEASED.items() if inspect.isclass(value) and value.__module__ == "released"]
EXPORTED_CLASSES = "OptState Params PerRank RankError RankLost ShardFn".split()
TRANSFORMS = """accumulate global_norm grad jit jvp moving_average remat tree_cast tree_dot tree_map value_and_grad vjp
    vmap""".split()
INTEGRATIONS = {
    "LightningStrategy": lightning_integration.FunctionalFSDPStrategy,
    "FabricStrategy": fabric.FunctionalFSDPStrategy,
    "Trainer": transformers.Trainer,
    "Seq2SeqTrainer": transformers.Seq2SeqTrainer,
}
Parameter = inspect.Parameter
BY_PLACE = Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD
BY_NAME = Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY
VARIADIC = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD


def breaking_changes(released, current):
    """Why a call that suited the function `released` might fail on `current`, or mean something else."""
    old, new = (list(inspect.signature(function).parameters.values()) for function in (released, current))
    places = [parameter for parameter in new if parameter.kind in BY_PLACE]
    names = {parameter.name: parameter for parameter in new if parameter.kind in BY_NAME}
    changes, kept = [], []
    for place, before in enumerate(old):
        if before.kind in VARIADIC:
            now = next((parameter for parameter in new if parameter.kind == before.kind), None)
        elif before.kind in BY_PLACE:
            now = places[place] if place < len(places) else None
        else:
            now = names.get(before.name)
        kept.append(now)
        if now is None or (before.kind in BY_NAME and names.get(before.name) is not now):
            changes.append(f"{before} is gone, renamed or moved")
        elif before.kind == Parameter.VAR_POSITIONAL and len(places) != place:
            changes.append(f"{before} starts at another place")
        elif before.default is not Parameter.empty and now.default != before.default:
            changes.append(f"{before} has another default")
    added = [parameter for parameter in new if parameter not in kept and parameter.kind not in VARIADIC]
    return changes + [f"{parameter} is new and required" for parameter in added if parameter.default is Parameter.empty]


@pytest.mark.parametrize(
    ("current", "is_compatible"),
    [
        (lambda a, b=1, *, c=2: None, True),
        (lambda a=0, b=1, c=2, d=3, *, e=4, **others: None, True),
        (lambda a, b=1: None, False),
        (lambda x, b=1, *, c=2: None, False),
        (lambda a, c=2, b=1: None, False),
        (lambda a, *, b=1, c=2: None, False),
        (lambda a, /, b=1, *, c=2: None, False),
        (lambda a, b=0, *, c=2: None, False),
        (lambda a, b, *, c=2: None, False),
        (lambda a, b=1, *, c=2, d: None, False),
    ],
)
def test_what_counts_as_a_breaking_change(current, is_compatible):
    assert (not breaking_changes(lambda a, b=1, *, c=2: None, current)) == is_compatible


def test_names_are_exported():
    assert {*FUNCTIONS, *EXPORTED_CLASSES} <= set(ff.__all__)
    assert set(TRANSFORMS) <= set(ff.transforms.__all__)
    assert all(getattr(ff.transforms, name) is getattr(ff, name) for name in TRANSFORMS)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_takes_what_it_took(name):
    assert breaking_changes(RELEASED[name], getattr(ff, name)) == []


@pytest.fixture(scope="module")
def values(tmp_path_factory):
    """One of each type, got as a user gets it."""
    shard_fn, optimizer = ff.shard(nn.Linear(2, 2), device="cpu"), ff.optimizer(torch.optim.SGD, lr=1)
    params = shard_fn.init()
    pending = ff.save(tmp_path_factory.mktemp("interface") / "saved", params, background=True)
    pending.wait()
    explanation = ff.explain(nn.Linear(2, 2), ranks=2)
    return {
        "ShardFn": shard_fn,
        "Params": params,
        "OptState": optimizer.init(params),
        "PerRank": ff.PerRank(0),
        "RankError": ff.RankError("words"),
        "RankLost": ff.RankLost("words"),
        "Method": shard_fn.method("forward"),
        "Optimizer": optimizer,
        "LossScale": ff.loss_scale(),
        "Adopted": ff.adopt(nn.Linear(2, 2), device="cpu"),
        "PendingSave": pending,
        "Counters": shard_fn.counters(),
        "Explanation": explanation,
        "ExplainedUnit": explanation.units[0],
    }


@pytest.mark.parametrize("name", CLASSES)
def test_a_type_has_the_members_that_it_had(name, values):
    released = RELEASED[name]
    cls = INTEGRATIONS.get(name) or type(values[name])
    assert name not in EXPORTED_CLASSES or issubclass(cls, getattr(ff, name))
    assert all(issubclass(cls, base) for base in released.__bases__)
    assert set(inspect.get_annotations(released)) <= set(dir(values.get(name, cls)))
    for member, method in vars(released).items():
        if inspect.isfunction(method) and not member.startswith("__annotate"):
            assert breaking_changes(method, getattr(cls, member)) == [], member


def test_adopt_takes_the_options_of_shard_and_of_init():
    options = RELEASED["shard"].__kwdefaults__ | RELEASED["ShardFn"].init.__kwdefaults__ | {"device": "cpu"}
    del options["donate"]
    assert list(ff.adopt(nn.Linear(2, 2), **options).params) == ["weight", "bias"]


def test_the_strategies_are_registered_by_name():
    for registry, name in (
        (lightning.pytorch.strategies.StrategyRegistry, "LightningStrategy"),
        (lightning.fabric.strategies.STRATEGY_REGISTRY, "FabricStrategy"),
    ):
        assert registry["functional_fsdp"]["strategy"] is INTEGRATIONS[name]


@pytest.mark.parametrize(
    "line",
    [
        "inspect CHECKPOINT",
        "verify CHECKPOINT",
        "export CHECKPOINT OUTPUT",
        *(f"export CHECKPOINT OUTPUT --key params --dtype {dtype}" for dtype in ("float32", "bfloat16", "float16")),
    ],
)
def test_the_command_line_takes_what_it_took(line, tmp_path):
    paths = {"CHECKPOINT": HERE / "data" / "format-1", "OUTPUT": tmp_path}
    assert main([str(paths.get(word, word)) for word in line.split()]) == 0
