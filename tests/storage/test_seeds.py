"""A seed gives a model on `meta` the distribution that its constructor gives, or says that it cannot."""

import warnings

import pytest
import torch
from torch import nn

import functional_fsdp as ff
from tests.harness.architectures import ARCHITECTURES
from tests.harness.ranks import EXHAUSTIVE, on_ranks
from tests.storage.test_checkpoint import run_on
from tests.storage.test_load import on_meta

MOVES_ITS_TENSORS = True


def seeded(make):
    return ff.full_state_dict(ff.shard(on_meta(make), device="cpu").init(seed=0))


def assert_same_distribution(state, model):
    for name, want in model.state_dict().items():
        got, want = state[name].double(), want.double()
        if want.numel() > 1 and want.unique().numel() == 1:
            assert torch.equal(got, want), name
        elif want.numel() >= 60:
            assert 0.6 < got.std() / want.std() < 1.6 and abs(got.mean() - want.mean()) < want.std(), name
            assert (got == 0).sum() == (want == 0).sum(), name


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.up, self.down = nn.Embedding(32, 64), nn.Linear(64, 64), nn.Linear(64, 64)


class WithRule(Parts):
    def _init_weights(self, module):
        if isinstance(module, nn.Linear):
            nn.init.normal_(module.weight, std=0.02)
            nn.init.zeros_(module.bias)


class ResetCallsTheRule(WithRule):
    def __init__(self):
        super().__init__()
        self.reset_parameters()

    def reset_parameters(self):
        self.apply(self._init_weights)
        nn.init.normal_(self.down.weight, std=0.002)


class ResetFollowsTheRule(WithRule):
    def __init__(self):
        super().__init__()
        self.apply(self._init_weights)
        self.reset_parameters()

    def reset_parameters(self):
        self.down.weight.data.mul_(0.1)


class RuleFollowsReset(ResetFollowsTheRule):
    def __init__(self):
        super().__init__()
        self.apply(self._init_weights)


class RuleOnOnePart(WithRule):
    def __init__(self):
        super().__init__()
        self.down.apply(self._init_weights)


class PartAfterTheRule(ResetFollowsTheRule):
    def __init__(self):
        super().__init__()
        self.value = nn.Linear(64, 64)


class OwnName(Parts):
    def __init__(self, is_zero=False):
        super().__init__()
        self.token = nn.Parameter(torch.empty(64))
        self._build()
        if is_zero:
            self.init_weights_to_zero()

    def _build(self):
        self.initialize_weights()

    @torch.no_grad()
    def initialize_weights(self):
        nn.init.normal_(self.token, std=3)
        nn.init.zeros_(self.down.weight)

    def init_weights_to_zero(self):
        nn.init.zeros_(self.up.weight)


def weights_init(module):
    if isinstance(module, nn.Embedding):
        module.weight.data.normal_(1.0, 0.02)


class AppliesAFunction(Parts):
    def __init__(self):
        super().__init__()
        self.apply(weights_init)


class TiesToTheHead(Parts):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(64, 32, bias=False)
        self.embed.weight = self.head.weight


class TiesAndApplies(TiesToTheHead):
    def __init__(self):
        super().__init__()
        self.apply(weights_init)


class RuleAfterATie(Parts):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(64, 32)
        self.head.weight = self.embed.weight
        self.apply(self.init_weights)

    @staticmethod
    def init_weights(module):
        if isinstance(module, nn.Linear | nn.Embedding):
            nn.init.normal_(module.weight, std=0.01 if isinstance(module, nn.Linear) else 0.5)


class BranchesNotTaken(Parts):
    def __init__(self, is_tied=False):
        super().__init__()
        if is_tied:
            self.down.weight = self.up.weight
            nn.init.zeros_(self.down.bias)


def torchs_own():
    layers = nn.Transformer(32, 2, 2, 1, 64, batch_first=True), nn.LSTM(16, 16), nn.Embedding(9, 16, padding_idx=1)
    return nn.ModuleList([*layers, nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.PReLU(), nn.Bilinear(8, 8, 8)]).double()


FOLLOWED = [
    *(ResetCallsTheRule, ResetFollowsTheRule, RuleFollowsReset, RuleOnOnePart, PartAfterTheRule, OwnName),
    *(AppliesAFunction, TiesToTheHead, TiesAndApplies, RuleAfterATie, BranchesNotTaken, torchs_own),
]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("make", FOLLOWED)
def test_the_rules_run_as_the_constructor_runs_them(make):
    torch.manual_seed(0)
    assert_same_distribution(seeded(make), make())


class Inline(WithRule):
    def __init__(self):
        super().__init__()
        self.apply(self._init_weights)
        for name, weight in self.named_parameters():
            if name == "down.weight":
                nn.init.normal_(weight, std=0.002)


class InlineData(Parts):
    def __init__(self):
        super().__init__()
        self.down.bias.data.fill_(-4.0)


class Replaces(Parts):
    def __init__(self):
        super().__init__()
        self.down.weight = nn.Parameter(torch.zeros(64, 64))


class InlineAndReset(InlineData):
    def reset_parameters(self):
        self.down.bias.data.fill_(-4.0)


def with_a_zeroed_head():
    from transformers import LlamaForCausalLM

    class Scorer(LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.embed, self.down = nn.Embedding(2, 2), nn.Linear(16, 1)
            nn.init.zeros_(self.down.weight)

    return Scorer(ARCHITECTURES["LlamaForCausalLM"].build().config)


def test_a_rule_that_repeats_the_inline_code_ends_the_warning():
    with warnings.catch_warnings(action="error"):
        assert_same_distribution(seeded(InlineAndReset), InlineAndReset())


def changed_from_outside():
    model = Parts()
    nn.init.zeros_(model.down.weight)
    return model


MISSED = [Inline, InlineData, Replaces, with_a_zeroed_head, changed_from_outside, lambda: OwnName(is_zero=True)]


@pytest.mark.parametrize("make", MISSED)
def test_initialisation_that_no_rule_repeats_gets_a_warning_unless_a_source_has_the_weight(make):
    with pytest.warns(UserWarning, match=r"such as (down|up)\.(weight|bias) by code that a seed cannot run"):
        seeded(make)
    state = {name: value for name, value in make().state_dict().items() if name != "embed.weight"}
    with warnings.catch_warnings(action="error"):
        ff.shard(on_meta(make), device="cpu").init(state, missing="embed")


# Zeroed inline, drawn inline, tied after the rules, allocated in spite of `meta`, and left out by the rules.
SOME = ["ControlNetModel", "PixArtTransformer2DModel", "ModernBertForMaskedLM", "XLNetLMHeadModel", "Wav2Vec2ForCTC"]
# transformers' constructor skips most of ViTMAE's own rule, which a seed runs.
ALL = [name for name, row in ARCHITECTURES.items() if row.family != "Adapters" and name != "ViTMAEForPreTraining"]


@on_ranks(2, device="cpu")
@pytest.mark.sample(cpu=1)
@pytest.mark.parametrize("name", ALL if EXHAUSTIVE else SOME)
def test_a_librarys_model_gets_its_constructors_distribution(name):
    build = ARCHITECTURES[name].build
    assert_same_distribution(seeded(build), build())


@pytest.mark.slow
def test_a_loaded_model_with_a_new_part_on_meta_keeps_its_weights(tmp_path):
    ARCHITECTURES["XLNetLMHeadModel"].model().save_pretrained(tmp_path)
    model = type(ARCHITECTURES["XLNetLMHeadModel"].build()).from_pretrained(tmp_path)
    want = {name: value.clone() for name, value in model.state_dict().items()}
    model.score = nn.Linear(2, 2, device="meta")
    got = ff.full_state_dict(ff.shard(model, device="cpu").init(seed=0))
    assert all(torch.equal(got[name], value) for name, value in want.items())


class SmallLinear(nn.Linear):
    def reset_parameters(self):
        nn.init.normal_(self.weight, std=1e-3)
        nn.init.zeros_(self.bias)


def with_adapters_and_a_wider_input():
    import peft

    def make():
        model = ARCHITECTURES["DiTTransformer2DModel"].build()
        model.pos_embed.proj = nn.Conv2d(8, 16, 2, 2)
        model.proj_out_1 = SmallLinear(16, 32)
        return peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["to_q"]), model)

    before = torch.get_rng_state()
    model = on_meta(make)
    torch.set_rng_state(before)
    state = ff.full_state_dict(ff.shard(model).init(seed=0))
    assert torch.equal(torch.get_rng_state(), before)
    assert_same_distribution(state, make())
    return {name: value.numpy().tobytes() for name, value in state.items() if value.ndim == 2 and value.any()}


@pytest.mark.slow
def test_a_changed_diffusers_model_gets_the_same_weights_on_any_number_of_ranks():
    alone = run_on(1, with_adapters_and_a_wider_input)[0]
    assert run_on(3, with_adapters_and_a_wider_input)[2] == alone
    assert len(set(alone.values())) == len(alone)
