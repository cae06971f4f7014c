"""Files as people save them. Each opens to the saved weights, or its error names the cause and gives sound advice."""

import argparse
import ast
import collections
import contextlib
import dataclasses
import enum
import functools
import gzip
import json
import os
import pickle
import re
import resource
import struct
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from safetensors.torch import save_file
from torch import nn

import functional_fsdp as ff
from functional_fsdp._storage import tensor_file
from tests.harness.ranks import on_ranks
from tests.harness.reference import assert_same
from tests.storage.test_load import on_meta, once, prefixed, write_index

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::DeprecationWarning:torch")
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
E4M3 = torch.float8_e4m3fn


def net():
    return nn.Sequential(nn.Linear(4, 5), nn.LayerNorm(5), nn.Linear(5, 2))


def weights(seed=0):
    generator = torch.Generator().manual_seed(seed)
    shapes = on_meta(net).state_dict()
    return {name: torch.randn(like.shape, generator=generator, device="cpu") for name, like in shapes.items()}


def loaded(source, **options):
    return dict(ff.full_state_dict(ff.shard(on_meta(net), device="cpu").init(source, **options)))


def optimizer_state():
    model = net()
    model(torch.ones(4)).sum().backward()
    (optimizer := torch.optim.Adam(model.parameters())).step()
    return optimizer.state_dict()


class Settings(dict):
    """As Lightning's hyperparameters are."""


class Stage(enum.Enum):
    FIT = 1


@dataclasses.dataclass
class Node:
    parent: object = None


def with_a_parent():
    """OmegaConf's nodes point to their parents."""
    node = Node()
    node.parent = {"child": node}
    return node


def saved(make, name="run.pt", **options):
    def write(folder):
        torch.save(make(), folder / name, **options)
        return folder / name

    return write


def beside(**extras):
    return saved(lambda: {"model": weights(), **{key: make() for key, make in extras.items()}})


def holding(files, at=""):
    """A folder. Each file is text, bytes, tensors or a function of its path. `at` is what `init` is given."""

    def write(folder):
        for name, contents in files.items():
            (path := folder / name).parent.mkdir(exist_ok=True)
            if isinstance(contents, dict):
                (torch.save if name.endswith((".bin", ".pt")) else save_file)(contents, path)
            elif callable(contents):
                contents(path)
            else:
                path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        return folder / at

    return write


def changed(write, change):
    def both(folder):
        change(path := write(folder))
        return path

    return both


def cut(write, keep):
    return changed(write, lambda path: os.truncate(path, keep % path.stat().st_size))


def in_shards(stem="model", index="model.safetensors.index.json", without=(), unlisted=None):
    state = weights()
    places = {name: f"{stem}-0000{1 + at % 2}-of-00002.safetensors" for at, name in enumerate(state)}
    files = {file: {name: state[name] for name in state if places[name] == file} for file in places.values()}
    files[places["0.weight"]] |= unlisted or {}
    files[index] = json.dumps({"weight_map": places})
    return {name: contents for name, contents in files.items() if not name.endswith(without)}


def by_dcp(make):
    def write(folder):
        dcp.save(make(), checkpoint_id=folder, no_dist=True)
        return folder

    return write


def without_checksums(folder):
    torch.serialization.set_crc32_options(False)
    try:
        return saved(weights)(folder)
    finally:
        torch.serialization.set_crc32_options(True)


def tarred(path):
    with tarfile.open(path, "w") as archive:
        archive.add(__file__, "weights.pt")


def as_fp8(scale):
    return weights() | {"0.weight": weights()["0.weight"].to(E4M3), scale: torch.ones(1)}


def packed(**entries):
    return {name: value for name, value in weights().items() if name != "0.weight"} | prefixed("0.", entries)


STALE = weights(1)
CODES = torch.ones(5, 4, dtype=torch.int8)
OPENS = {
    "namespace": beside(args=lambda: argparse.Namespace(lr=0.1, out=Path("out"))),
    "numpy": beside(best=lambda: np.float64(0.5), rng=np.random.get_state),
    "containers": beside(
        recent=lambda: collections.deque([1.0], 3), totals=lambda: collections.defaultdict(list, a=[1]), seen=set
    ),
    "classes": beside(stage=lambda: Stage.FIT, config=with_a_parent, make=lambda: functools.partial(nn.ReLU)),
    "a pickled scheduler": beside(
        scheduler=lambda: torch.optim.lr_scheduler.StepLR(torch.optim.SGD(net().parameters()), 1)
    ),
    "lightning's": saved(
        lambda: {
            "state_dict": prefixed("net.", weights()) | {"loss.weight": torch.ones(2)},
            "optimizer_states": [optimizer_state()],
            "hyper_parameters": Settings(lr=0.1),
        }
    ),
    "an average in a list": beside(ema=lambda: {"decay": 0.9, "shadow_params": list(STALE.values())}),
    "beside an optimizer": saved(lambda: weights() | {"optimizer": optimizer_state(), "epoch": 3}),
    "a tuple": saved(lambda: (weights(), optimizer_state(), 3)),
    "a dict's subclass": saved(lambda: Settings(weights())),
    "parameters": saved(lambda: {name: nn.Parameter(value) for name, value in weights().items()}),
    "not contiguous": saved(lambda: {name: value.t().contiguous().t() for name, value in weights().items()}),
    "no suffix": saved(weights, "checkpoint"),
    "no checksums": without_checksums,
    "safetensors as .sft": holding({"flux.sft": weights()}, "flux.sft"),
    "safetensors as .bin": holding({"pytorch_model.bin": lambda path: save_file(weights(), path)}),
    "a variant alone": holding({"model.fp16.safetensors": weights(), "._model.fp16.safetensors": b"\0\5\26\7"}),
    "a variant beside": holding({"model.fp16.safetensors": STALE, "model.safetensors": weights()}),
    "a variant's shards": holding(in_shards("model.fp16", "model.safetensors.index.fp16.json")),
    "a variant's index": holding(in_shards("m", "m.safetensors.index.fp16.json"), "m.safetensors.index.fp16.json"),
    "an older .bin": holding({"pytorch_model.bin": STALE, **in_shards()}),
    "shards of an older save": holding({"model-00001-of-00003.safetensors": STALE, **in_shards()}),
    "a key that the index lacks": holding(in_shards(unlisted={"dropped": torch.ones(1)})),
    "a pointer that is not needed": holding({"pytorch_model.bin": LFS_POINTER, "model.safetensors": weights()}),
    "another tool's config": holding({"config.json": "lr = 3", "model.safetensors": weights()}),
    "a link": holding({"blob": weights(), "model.safetensors": lambda path: path.symlink_to("blob")}),
    "dcp": by_dcp(lambda: weights() | {"optimizer": {"step": torch.ones(1)}}),
    "dcp's metadata": lambda folder: by_dcp(weights)(folder) / ".metadata",
}


@pytest.mark.parametrize("kind", OPENS)
def test_it_opens(tmp_path, kind):
    source = OPENS[kind](tmp_path)
    allowed = set(torch.serialization.get_safe_globals())
    assert_same(loaded(source), weights(), tolerance=0)
    assert set(torch.serialization.get_safe_globals()) == allowed


PIPELINE = json.dumps({"_class_name": "Pipe", "vae": ["diffusers", "Other"], "net": ["torch", "Sequential"]})
ADVISED = {
    "an average": beside(ema=lambda: STALE, optimizer=optimizer_state),
    "timm's average": beside(model_ema=lambda: STALE, args=argparse.Namespace),
    "an average in the same dict": saved(
        lambda: {"state_dict": prefixed("net.", weights()) | prefixed("ema.net.", STALE) | {"loss.w": torch.ones(1)}}
    ),
    "an average in a flat file": holding({"w.pt": prefixed("net.", weights()) | prefixed("old.", STALE)}, "w.pt"),
    "an average in dcp": by_dcp(lambda: {"app": {"model": weights(), "ema": STALE}}),
    "an object among the weights": saved(lambda: weights() | {"args": argparse.Namespace()}),
    "a head too many": saved(lambda: {"model": weights() | {"head.0.weight": torch.ones(1)}}),
    "two variants": holding({"model.bf16.safetensors": weights(), "model.fp16.safetensors": STALE}),
    "another name": holding({"best.pt": weights(), "notes.txt": "", "rng.pt": {}}),
    "a pipeline": holding({"model_index.json": PIPELINE, "net/model.safetensors": weights(), "all.safetensors": STALE}),
    "a run's folder": holding({"checkpoint-500/model.safetensors": weights()}),
    "one shard": holding(in_shards(), "model-00001-of-00002.safetensors"),
}


@pytest.mark.parametrize("kind", ADVISED)
def test_the_errors_advice_opens_it(tmp_path, kind):
    source = ADVISED[kind](tmp_path)
    with pytest.raises((ValueError, FileNotFoundError)) as caught:
        loaded(source)
    if path := re.search(r"Pass [^']*'(/.*?)'", message := str(caught.value)):
        got = loaded(path[1])
    else:
        options = re.findall(r"(\w+)=(\{.*?\}|\['.*?'\])", message)
        got = loaded(source, **{name: ast.literal_eval(value) for name, value in options})
    assert_same(got, weights(), tolerance=0)


def test_a_rename_chooses_the_average_too_and_a_typo_is_not_dropped(tmp_path):
    path = beside(ema=lambda: STALE)(tmp_path)
    assert_same(loaded(path, rename={"^model.": ""}), weights(), tolerance=0)
    assert_same(loaded(path, rename={"^ema.": ""}), STALE, tolerance=0)
    path = beside(ema=lambda: STALE | {"3.bias": torch.ones(1)})(tmp_path)
    with pytest.raises(ValueError, match=r"unexpected: 3\.bias\n"):
        loaded(path, rename={"^ema.": ""})


ONE_FILE = holding({"model.safetensors": weights()}, "model.safetensors")
REFUSED = {
    "an empty .pt": (holding({"a.pt": ""}, "a.pt"), r"a\.pt is damaged: it is empty"),
    "an empty folder": (holding({}), "It holds nothing"),
    "a pointer as .bin": (holding({"pytorch_model.bin": LFS_POINTER}), r"model\.bin.*Git LFS pointer.*git lfs pull"),
    "a pointer as a shard": (holding(in_shards() | {"model-00002-of-00002.safetensors": LFS_POINTER}), "00002.*LFS"),
    "a pointer as an index": (holding({"model.safetensors.index.json": LFS_POINTER}), r"index\.json.*LFS"),
    "a web page": (holding({"model.safetensors": "<!DOCTYPE html><p>Sign in"}), "a web page"),
    "a server's JSON": (holding({"model.safetensors": '{"error": "Unauthorized"}'}), "is JSON.*Unauthorized"),
    "zeros": (holding({"model.safetensors": bytes(999)}), "begins with zeros"),
    "torch.save as .safetensors": (saved(weights, "model.safetensors"), r"Rename it to model\.pt"),
    "a cut .pt": (cut(saved(weights), -100), r"run\.pt is damaged: it is cut short"),
    "a cut old .pt": (cut(saved(weights, _use_new_zipfile_serialization=False), -9), r"run\.pt.*cut short"),
    "a cut old pickle": (cut(saved(weights, _use_new_zipfile_serialization=False), 300), r"run\.pt is damaged"),
    "cut data": (cut(ONE_FILE, -4), r"model\.safetensors is damaged: it is cut short"),
    "a cut header": (cut(ONE_FILE, 40), r"model\.safetensors is damaged: it is cut short"),
    "a cut index": (holding({"model.safetensors.index.json": '{"weight_map": {"0'}), r"index\.json is damaged"),
    "a missing shard": (holding(in_shards(without="2-of-00002.safetensors")), "lacks model-00002-of-00002"),
    "a missing index": (holding(in_shards(without=(".json", "2-of-00002.safetensors"))), "no index.*did not finish"),
    "a broken link": (holding({"model.safetensors": lambda path: path.symlink_to("../blobs/1")}), "link to ../blobs/1"),
    "a link to itself": (holding({"a.pt": lambda path: path.symlink_to("a.pt")}, "a.pt"), r"link to a\.pt"),
    "a config": (holding({"config.json": "{}"}, "config.json"), "no weight_map"),
    "only flax's": (holding({"flax_model.msgpack": b"\x81", "config.json": "{}"}), "None of that is PyTorch"),
    "a url": (lambda folder: "https://example.invalid/org/name", "'org/name'"),
    "gguf": (holding({"m.gguf": b"GGUF\3"}, "m.gguf"), "is a GGUF file"),
    "keras": (holding({"m.h5": b"\x89HDF\r\n"}, "m.h5"), "HDF5"),
    "onnx": (holding({"m.onnx": b"\x08\x07\x12\x07pytorch"}, "m.onnx"), "neither a safetensors file"),
    "npz": (holding({"m.npz": lambda path: np.savez(path, w=np.ones(1))}, "m.npz"), r"zip archive of w\.npy"),
    "gzip": (holding({"m.pt.gz": gzip.compress(b"PK")}, "m.pt.gz"), "Unpack it"),
    "tar": (holding({"m.tar": tarred}, "m.tar"), "Unpack it"),
    "pickle": (holding({"m.pkl": pickle.dumps(weights())}, "m.pkl"), "torch.save did not write"),
    "protocol 4": (saved(weights, pickle_protocol=4), "protocol 4"),
    "a whole module": (saved(net), r"is a pickled torch\.nn\.modules\.container\.Sequential"),
    "a module in a dict": (saved(lambda: {"model": net(), "epoch": 1}), r"model in .* is a pickled .*Sequential"),
    "an old namespace": (
        saved(lambda: {"model": weights(), "args": argparse.Namespace()}, _use_new_zipfile_serialization=False),
        r"needs argparse\.Namespace",
    ),
    "torchscript": (holding({"m.pt": lambda path: torch.jit.script(net()).save(path)}, "m.pt"), "TorchScript"),
    "one tensor": (saved(lambda: torch.ones(2)), "holds a Tensor"),
    "saved from meta": (saved(lambda: on_meta(net).state_dict()), "saved from the meta device"),
    "dcp without its metadata": (changed(by_dcp(weights), lambda path: (path / ".metadata").unlink()), r"\.metadata"),
    "an adapter": (
        holding({"adapter_config.json": "{}", "adapter_model.safetensors": {"0.lora_A.weight": torch.ones(1)}}),
        "holds a peft adapter, and the model has none",
    ),
    "a lone LoRA": (holding({"style.safetensors": {"0.lora.up.weight": torch.ones(1)}}), "only a LoRA adapter"),
}


@pytest.mark.parametrize("kind", REFUSED)
def test_the_error_names_the_cause(tmp_path, kind):
    write, cause = REFUSED[kind]
    source = write(tmp_path)
    with pytest.raises((ValueError, FileNotFoundError), match=cause):
        loaded(source)


QUANTISED = {
    "fp8 in blocks": as_fp8("0.weight_scale_inv"),
    "fp8 by tensor": as_fp8("0.weight_scale"),
    "fp8 as ComfyUI's": as_fp8("0.scale_weight"),
    "fp8 as quanto's": packed(**{"weight._data": CODES.to(E4M3), "weight._scale": torch.ones(1)}),
    "int8": packed(weight=CODES, SCB=torch.ones(5)),
    "nf4": packed(**{"weight": torch.ones(10, 1, dtype=torch.uint8), "weight.absmax": torch.ones(1)}),
    "gptq": packed(qweight=CODES.int(), qzeros=CODES.int(), scales=torch.ones(1)),
    "compressed-tensors": packed(weight_packed=CODES.int(), weight_scale=torch.ones(1)),
    "fp4": packed(weight=CODES.view(torch.float4_e2m1fn_x2)),
}


@pytest.mark.parametrize("kind", QUANTISED)
def test_codes_never_become_weights(tmp_path, kind):
    state = QUANTISED[kind]
    write_index(state, tmp_path)
    torch.save({"model": state}, tmp_path / "run.pt")
    drop_scales = {"rename": lambda key: None if "scale" in key else key}
    for source in (tmp_path, tmp_path / "run.pt", state):
        for options in ({}, {"missing": "*", "unexpected": "*"}, drop_scales):
            with pytest.raises(ValueError, match=r"0\.\S*weight\S* is quantised"):
                loaded(source, **options)


def test_fp8_that_is_only_a_cast_or_that_the_model_keeps_is_loaded(tmp_path):
    state = {name: value.to(E4M3) for name, value in weights().items()}
    save_file(state | prefixed("other.", as_fp8("0.weight_scale")), tmp_path / "model.safetensors")
    assert_same(loaded(tmp_path, unexpected="other"), {k: v.float() for k, v in state.items()}, tolerance=0)
    model = net().requires_grad_(False)
    model[0].weight.data = model[0].weight.to(E4M3)
    model[0].register_buffer("weight_scale", torch.zeros(1))
    got = ff.full_state_dict(ff.shard(model, device="cpu").init(as_fp8("0.weight_scale")))
    assert torch.equal(got["0.weight"].float(), state["0.weight"].float()) and got["0.weight_scale"] == 1


def framed(header, data=b""):
    return struct.pack("<Q", len(header)) + header + data


def test_every_dtype_is_read_and_written_as_safetensors_does(tmp_path):
    generator = torch.Generator().manual_seed(0)
    state = {
        code: torch.randint(2 if dtype == torch.bool else 256, (3, 16), generator=generator).byte().view(dtype)
        for code, dtype in tensor_file.DTYPES.items()
    }
    save_file(state, tmp_path / "theirs")
    tensor_file.write(tmp_path / "ours", state, state.__getitem__, {})
    with safe_open(tmp_path / "ours", "pt") as ours:
        for code, deferred in tensor_file.TensorFile(tmp_path / "theirs").tensors.items():
            assert ours.get_slice(code).get_dtype() == code
            for got, want in [(ours.get_tensor(code), state[code]), (deferred.read(slice(1, 3)), state[code][1:])]:
                assert got.dtype == want.dtype and torch.equal(got.view(torch.uint8), want.view(torch.uint8))
    # The library's complaint about an unknown dtype lists those that it has.
    (tmp_path / "unknown").write_bytes(framed(b'{"w": {"dtype": "?"}}'))
    with pytest.raises(Exception, match="expected one of") as caught:
        safe_open(tmp_path / "unknown", "pt")
    assert set(re.findall(r"`(\w+)`", str(caught.value))) == {*tensor_file.DTYPES, *tensor_file.NARROW_BITS}
    ff.save(tmp_path / "saved", state)  # A checkpoint keeps the dtypes of its format.
    with safe_open(next(tmp_path.glob("saved/*/*")), "pt") as file:
        assert file.get_slice("F4").get_dtype() == file.get_slice("F8_E4M3FNUZ").get_dtype() == "U8"


def test_a_dtype_that_pytorch_lacks_is_an_error_only_if_it_is_needed(tmp_path):
    header = {"weight": {"dtype": "F32", "shape": [1, 1], "data_offsets": [0, 4]}}
    header["bias"] = {"dtype": "F6_E3M2", "shape": [4], "data_offsets": [4, 7]}
    (path := tmp_path / "w").write_bytes(framed(json.dumps(header).encode(), struct.pack("<f", 2) + bytes(3)))
    assert ff.shard(nn.Linear(1, 1, bias=False), device="cpu").init(path, unexpected="bias")["weight"].sum() == 2
    with pytest.raises(ValueError, match=r"F6_E3M2.*PyTorch cannot hold"):
        ff.shard(nn.Linear(1, 1), device="cpu").init(path)


def sparse(start, size):
    def write(path):
        path.write_bytes(start)
        os.truncate(path, size)

    return write


def in_itself():
    state = {"model": weights()}
    state["best"] = state
    return state


def doubled(times):
    return functools.reduce(lambda inner, _: {"a": inner, "b": inner}, range(times), {})


def deep(times):
    return functools.reduce(lambda inner, _: {"a": inner}, range(times), {"w": torch.ones(1)})


INDEX = "model.safetensors.index.json"
MANY = b'{"w":[' + b"{}," * 2**21 + b"{}]}"
OUT_OF_BOUNDS = {
    "a long header": (holding({"model.safetensors": sparse(struct.pack("<Q", 2**33) + b"{", 2**34)}), "far too large"),
    "a long index": (holding({INDEX: sparse(b'{"', 2**34)}), "far too large"),
    "long metadata": (holding({".metadata": sparse(b"\x80\x04", 2**29)}), "far too large"),
    "a deep header": (holding({"model.safetensors": framed(b'{"w":' + b"[" * 10**5)}), "levels deep"),
    "a deep index": (holding({INDEX: '{"w":' * 10**5}), "levels deep"),
    "deep metadata": (holding({".metadata": b"\x80\x02})" + b"\x85" * 10**5 + b"Ns."}), "levels deep"),
    "a deep checkpoint": (saved(lambda: deep(150)), "levels deep"),
    "a deep dcp": (by_dcp(lambda: deep(150)), "levels deep"),
    "a cycle": (saved(in_itself), "has a cycle"),
    "an index of itself": (holding({INDEX: json.dumps({"weight_map": {"w": INDEX}})}), "is JSON"),
    "a large count": (holding({".metadata": b"\x80\x02Nr\xff\xff\xff\x7f."}), "claims to have"),
    "a long key": (holding({"model.safetensors": {"a." * 10**5: torch.ones(1)}}), "a key of more than"),
    "a full header": (holding({"model.safetensors": lambda path: path.write_bytes(framed(MANY))}), "too many values"),
    "shared parts": (saved(lambda: doubled(60)), "repeats its own parts"),
}


@contextlib.contextmanager
def memory_cap(more):
    before = resource.getrlimit(resource.RLIMIT_AS)
    size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (size + more, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


@pytest.mark.sample(cpu=8)
@pytest.mark.parametrize("kind", OUT_OF_BOUNDS)
def test_a_description_out_of_all_proportion_is_refused_in_little_memory(tmp_path, kind):
    write, cause = OUT_OF_BOUNDS[kind]
    source, shard_fn = write(tmp_path), ff.shard(net(), device="cpu")
    with memory_cap(2**27), pytest.raises(ValueError, match=f"is damaged: .*{cause}"):
        shard_fn.init(source)


@on_ranks(3, device="cpu")
def test_all_ranks_open_a_training_checkpoint_or_get_its_error(tmp_path):
    once(lambda: ADVISED["timm's average"](tmp_path))
    shard_fn = ff.shard(on_meta(net))
    with pytest.raises(ValueError, match="under each of"):
        shard_fn.init(tmp_path / "run.pt")
    got = ff.full_state_dict(shard_fn.init(tmp_path / "run.pt", rename={"^model_ema.": ""}))
    assert_same(got, STALE, tolerance=0)
