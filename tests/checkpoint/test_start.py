"""A tensor on `meta` gets what building on the CPU gives it, or is refused."""

import copy
from functools import partial

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import shardwright as sw
from shardwright.capture.state import named_buffers
from shardwright.checkpoint.initialise import initial_values
from shardwright.checkpoint.weights import find_weights
from tests.checkpoint.test_weights import on_meta
from tests.runtime.small import FSDP, Net, assert_same, parallel

N = 48
LLAMA = {"vocab_size": N, "hidden_size": N, "intermediate_size": N, "num_hidden_layers": 1, "num_attention_heads": 2}


def tensors(model):
    return {name: x.detach() for name, x in (*model.named_parameters(), *named_buffers(model))}


def started(model, weights=None):
    stored = find_weights(weights, model) if weights else {}
    read = {name: places[0].whole({}) for name, places in stored.items()}
    unset = [name for name, x in tensors(model).items() if x.is_meta and name not in stored]
    return tensors(model) | read | {name: x[...] for name, x in initial_values(model, unset, 0, stored)}


def assert_starts_as_on_the_cpu(build):
    torch.manual_seed(0)
    assert_drawn_alike(started(on_meta(build)), tensors(build()), tensors(build()))


def assert_drawn_alike(ours, first, second):
    assert ours.keys() == first.keys()
    for name, x in first.items():
        if torch.equal(x, second[name]):
            torch.testing.assert_close(ours[name], x, msg=name)
        elif x.numel() > 20:
            torch.testing.assert_close(ours[name].std(), x.std(), rtol=5 * x.numel() ** -0.5, atol=0, msg=name)


class Two(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(N, N), nn.Linear(N, N)


def zero_module(module):
    for p in module.parameters():
        p.detach().zero_()
    return module


def zero_data(module):
    for p in module.parameters():
        p.data.zero_()


class Zeros(Two):
    def __init__(self):
        super().__init__()
        nn.init.zeros_(self.last.weight)


class Truncated(Two):
    def __init__(self):
        super().__init__()
        nn.init.trunc_normal_(self.last.weight, std=0.01)


class Chosen(Two):
    def __init__(self, start=nn.init.trunc_normal_):
        super().__init__()
        start(self.last.weight)


class Orthogonal(Two):
    def __init__(self):
        super().__init__()
        self.finish()

    def finish(self):
        [nn.init.orthogonal_(layer.weight) for layer in (self.last,)]


class Data(Two):
    def __init__(self):
        super().__init__()
        weight = self.last.weight.data
        weight *= 0.1


class NewData(Two):
    def __init__(self):
        super().__init__()
        self.last.weight.data = torch.eye(N)


class Applied(Two):
    def __init__(self):
        super().__init__()

        def start(module):
            if isinstance(module, nn.Linear):
                module.weight.data.normal_(std=0.01)

        self.apply(start)


class Helped(Two):
    def __init__(self):
        super().__init__()
        self.last = zero_module(nn.Linear(N, N))


class Replaced(Two):
    def __init__(self):
        super().__init__()
        self.last.weight = nn.Parameter(torch.empty(N, N).zero_())  # written as often as a Linear's own


class Gpt(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.body, self.head = nn.Embedding(N, N), Two(), nn.Linear(N, N)
        self.embed.weight = self.head.weight
        self.apply(self._init_weights)

    def _init_weights(self, module):
        if isinstance(module, nn.Linear | nn.Embedding):
            nn.init.trunc_normal_(module.weight, std=0.02 if isinstance(module, nn.Linear) else 0.5)


class Scaled(Gpt):
    def __init__(self):
        super().__init__()
        for name, p in self.named_parameters():
            if name.endswith("last.weight"):
                nn.init.normal_(p, std=0.001)


class Rescaled(nn.BatchNorm1d):
    def __init__(self):
        super().__init__(N)
        self.running_var = self.running_var * 2


class Copied(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.Linear(N, N)
        self.layers = nn.ModuleList(copy.deepcopy(layer) for _ in range(2))


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.gain = Two(), nn.Parameter(torch.ones(N) * 1e-4)

    def reset_parameters(self):
        nn.init.ones_(self.gain)


class Optional(Two):
    def __init__(self, resets, write):
        super().__init__()
        self.write = write
        if resets:
            self.reset_parameters()

    def reset_parameters(self):
        self.write(self)


class Returning(Two):
    def __init__(self, resets=False):
        super().__init__()
        if not resets:
            return
        self.reset_parameters()

    def reset_parameters(self):
        zero_data(self)


class Appended(Gpt):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList()
        self.apply(self._init_weights)
        self.heads.append(nn.Linear(N, N))


class Numbered(Gpt):
    def __init__(self):
        super().__init__()
        self.apply(self._init_weights)
        for i in range(2):
            self.add_module(f"head{i}", nn.Linear(N, N))
        self.heads = nn.ModuleList()
        self.heads.append(nn.Linear(N, N))


class Norm(Two):
    def __init__(self, has_bias=True):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(2 * N), requires_grad=False)
        self.bias = nn.Parameter(torch.zeros(N)) if has_bias else None
        if has_bias:
            self.register_buffer("steps", torch.zeros((), dtype=torch.int64), persistent=False)
        else:
            self.register_buffer("steps", None)


class Halved(Norm):
    def __init__(self):
        super().__init__()
        self.reset_parameters()

    def reset_parameters(self):
        self.weight[:N].mul_(0.5)


class Customary(Two):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.zeros(1, N), requires_grad=False)
        self.apply(self.init_weights)
        self.initialize_weights()

    def init_weights(self, module):
        if isinstance(module, nn.Linear):
            nn.init.trunc_normal_(module.weight, std=0.02)

    def initialize_weights(self):
        self.table.data.copy_(torch.arange(N).cos())
        zero_data(self.last)


class Rebuilt(Two):
    def __init__(self):
        super().__init__()
        self.reset_parameters()

    def reset_parameters(self):
        self.last = nn.Linear(N, N)
        zero_data(self.last)


def nearly_constant(name):
    class Shifted(Two):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.zeros(N) - 3)

    class Either(Two):
        def __init__(self, given=None):
            super().__init__()
            self.gain = given if given is not None else nn.Parameter(torch.ones(N))

    class Branched(Two):
        def __init__(self, is_random=True):
            super().__init__()
            if is_random:
                self.gain = nn.Parameter(torch.randn(N))
            else:
                self.gain = nn.Parameter(torch.ones(N))

    class Drawn(Two):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.zeros(N))
            nn.init.normal_(self.gain)

    return locals()[name]()


def llama():
    import transformers

    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA))


def subclass(name):
    import transformers

    class Headed(transformers.LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.value = nn.Linear(N, N)

    class Finished(Headed):
        def __init__(self, config):
            super().__init__(config)
            self.post_init()

    class Quiet(transformers.LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.lm_head.weight.data.zero_()

    return {"Headed": Headed, "Finished": Finished, "Quiet": Quiet}[name](transformers.LlamaConfig(**LLAMA))


def written_later():
    model = Two()
    nn.init.zeros_(model.last.weight)
    return model


def data_written_later():
    model = Two()
    zero_data(model.last)
    return model


def head_added_later():
    model = llama()
    model.lm_head = nn.Linear(N, N, bias=False)
    return model


def table_scaled_later():
    model = llama()
    model.model.rotary_emb.inv_freq = model.model.rotary_emb.inv_freq / 4
    return model


def gpt2_written_later():
    import transformers

    model = transformers.GPT2Model(transformers.GPT2Config(n_layer=1, n_embd=N, n_head=2, vocab_size=N))
    nn.init.zeros_(model.h[0].mlp.c_proj.weight)
    return model


def stack_of_a_written_layer():
    layer = nn.TransformerEncoderLayer(N, 2, N, batch_first=True)
    nn.init.zeros_(layer.linear2.weight)
    return nn.TransformerEncoder(layer, 2)


WRITES = [zero_module, zero_data]
REFUSED = [
    *(
        (kind, f"last.weight.*{kind.__name__}")
        for kind in (Zeros, Truncated, Chosen, Orthogonal, Data, NewData, Replaced)
    ),
    (Applied, "first.weight.*Applied.__init__"),
    (Helped, "last.weight.*Helped.__init__"),
    (Scaled, "body.last.weight.*Scaled.__init__"),
    (Copied, "layers.0.weight.*a copy made by Copied.__init__"),
    (lambda: Optional(False, WRITES[1]), "first.weight.*Optional.__init__.*condition"),
    (Returning, "first.weight.*Returning.__init__.*condition"),
    (Appended, "heads.0.weight.*Appended.__init__ may have added"),
    *((partial(nearly_constant, name), "gain") for name in ("Shifted", "Either", "Branched", "Drawn")),
    (Rebuilt, "last.weight.*builds its module anew"),
    (Rescaled, "running_var.*Rescaled.__init__"),
    (Gain, "gain.*Gain.__init__"),
    (lambda: nn.Sequential(nn.Embedding.from_pretrained(torch.eye(N)), Two()), "0.weight"),
    (lambda: subclass("Quiet"), "lm_head.weight.*Quiet.__init__"),
    (written_later, "last.weight.*written_later"),
    (data_written_later, "weight.*through zero_data"),
    (head_added_later, "lm_head.weight.*head_added_later"),
    (table_scaled_later, "inv_freq.*table_scaled_later"),
    (gpt2_written_later, "mlp.c_proj.weight.*gpt2_written_later"),
    (stack_of_a_written_layer, "weight.*stack_of_a_written_layer"),
]


@pytest.mark.parametrize(("build", "message"), REFUSED)
def test_what_cannot_be_repeated_is_refused(build, message):
    with pytest.raises(sw.ShardwrightError, match=message):
        started(on_meta(build))


class Reset(Two):
    def __init__(self):
        Two.__init__(self)
        self.mix, self.sums = nn.Parameter(torch.zeros(N, N)), nn.Parameter(torch.zeros(N))
        self.reset_parameters()
        self.later = nn.Linear(N, N)

    def reset_parameters(self):
        zero_data(self)
        nn.init.eye_(self.mix).data.mul_(3)
        self.sums.data.copy_(self.mix.sum(0))


class NeverCalled(Two):
    def reset_parameters(self):
        zero_module(self)

    def _init_weights(self, module):
        zero_module(module)


class OnlyDefined(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.gain = nn.Linear(N, N), nn.Parameter(torch.ones(N))
        self.small = nn.Parameter(torch.full((N,), 1e-4))
        self.register_buffer("table", self.angles())
        self.register_buffer("mask", torch.ones(N, N).tril())

    def angles(self):
        return torch.arange(N).cos()

    def reset_parameters(self):
        zero_module(self.inner), nn.init.ones_(self.gain), nn.init.constant_(self.small, 1e-4)
        self.table = self.angles()
        self.mask.fill_(1).tril_()


class TiedBackwards(nn.Module):
    def __init__(this):
        super().__init__()
        this.embed, this.head = nn.Embedding(N, N), nn.Linear(N, N)
        this.embed.weight = this.head.weight
        this.reset_parameters()

    def reset_parameters(this):
        this.head.bias.data.zero_()


class Untied(nn.Module):
    def __init__(self, write):
        super().__init__()
        self.write, self.embed, self.head = write, nn.Embedding(N, N), nn.Linear(N, N)

    def _init_weights(self, module):
        if module is not self:
            self.write(module.weight, std=0.02 if module is self.head else 0.3)


class TiedFirst(Untied):
    def __init__(self, write):
        super().__init__(write)
        self.head.weight = self.embed.weight
        self.apply(self._init_weights)


class TiedLast(Untied):
    def __init__(self, write):
        super().__init__(write)
        self.apply(self._init_weights)
        self.head.weight = self.embed.weight


def modern_bert():
    """The model's own initialiser writes the head, before that is tied."""
    import transformers

    tokens = dict.fromkeys(f"{name}_token_id" for name in ("pad", "bos", "eos", "cls", "sep"))
    return transformers.ModernBertForMaskedLM(transformers.ModernBertConfig(**LLAMA, **tokens))


class CopiedAndReset(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.Linear(N, N, bias=False)
        self.layers = nn.ModuleList(copy.deepcopy(layer) for _ in range(2))
        self.reset_parameters()

    def reset_parameters(self):
        for p in self.parameters():
            nn.init.normal_(p)


def torch_modules():
    layers = nn.LSTM(N, N), nn.Conv2d(8, 8, 3), nn.Embedding(N, N, 0), nn.MultiheadAttention(N, 2), nn.PReLU()
    return nn.ModuleList([*layers, nn.BatchNorm1d(N), nn.Transformer(N, 2, 2, 2, N, batch_first=True)]).double()


def control_net():
    import diffusers

    blocks = {"down_block_types": ("CrossAttnDownBlock2D",), "block_out_channels": (96,), "layers_per_block": 1}
    return diffusers.ControlNetModel(**blocks, cross_attention_dim=8, conditioning_embedding_out_channels=(8, 8))


def dit():
    import diffusers

    return diffusers.PixArtTransformer2DModel(2, 16, num_layers=1, cross_attention_dim=32, sample_size=8)


ACCEPTED = [
    *(Reset, NeverCalled, OnlyDefined, TiedBackwards, Gpt, CopiedAndReset, torch_modules, control_net, dit),
    *(partial(kind, write) for kind in (TiedFirst, TiedLast) for write in (nn.init.normal_, nn.init.trunc_normal_)),
    *(modern_bert, Numbered, Norm, Halved, Customary),
    lambda: Optional(True, WRITES[0]),
    lambda: Optional(False, WRITES[0]),
    lambda: subclass("Headed"),
    lambda: subclass("Finished"),
    lambda: Two().to("meta") if torch.get_default_device().type == "meta" else Two(),
]


@pytest.mark.parametrize("build", ACCEPTED)
def test_what_can_be_repeated_starts_as_on_the_cpu(build):
    assert_starts_as_on_the_cpu(build)


def test_the_layers_of_a_stack_are_copies_until_they_are_drawn_again():
    stack = started(on_meta(nn.Transformer, N, 2, 2, 1, N, batch_first=True))
    assert torch.equal(stack["encoder.layers.0.linear1.bias"], stack["encoder.layers.1.linear1.bias"])
    assert not torch.equal(stack["encoder.layers.0.linear1.weight"], stack["encoder.layers.1.linear1.weight"])


def test_what_the_files_hold_may_have_been_written_in_any_way(tmp_path):
    plain = subclass("Quiet")
    plain.save_pretrained(tmp_path)
    assert_same(started(on_meta(subclass, "Quiet"), tmp_path), tensors(plain), 0)


def seeded(folder):
    def weight(**options):
        return sw.full_state_dict(parallel(on_meta(Net), **FSDP, **options))["up.weight"]

    torch.manual_seed(torch.distributed.get_rank())
    first, second = weight(), weight()
    torch.manual_seed(0)
    assert torch.equal(weight(), first) and not torch.equal(first, second)
    state = torch.get_rng_state()
    weight(weights=folder)
    assert torch.equal(torch.get_rng_state(), state)
    return state


def test_the_start_is_drawn_from_the_first_ranks_generator(ranks, tmp_path):
    save_file({name: x.clone() for name, x in Net().state_dict().items()}, tmp_path / "model.safetensors")
    assert torch.equal(*ranks(2).run(seeded, tmp_path))


ADAPTERS = {
    "plain": {},
    "gaussian": {"init_lora_weights": "gaussian", "rank_pattern": {"v_proj": 4}},
    "random": {"init_lora_weights": False},
    "orthogonal": {"init_lora_weights": "orthogonal"},
    "embedding": {"target_modules": ["embed_tokens"]},
    "dora": {"use_dora": True},
    "saved": {"modules_to_save": ["lm_head", "norm"]},
    "ia3": {"kind": "IA3Config", "feedforward_modules": []},
    "loha": {"kind": "LoHaConfig"},
}


def adapted(base, kind="LoraConfig", **settings):
    import peft

    return peft.get_peft_model(base, getattr(peft, kind)(**{"target_modules": ["q_proj", "v_proj"]} | settings))


@pytest.mark.parametrize("is_read", [True, False])
@pytest.mark.parametrize("name", ADAPTERS)
def test_adapters_get_pefts_own_start(tmp_path, name, is_read):
    base, ids = llama(), torch.arange(8)[None]
    base.save_pretrained(tmp_path)
    ours = started(adapted(on_meta(llama), **ADAPTERS[name]), tmp_path if is_read else None)
    if not is_read:
        bare = {key.replace(".base_layer", "").replace(".original_module", ""): x for key, x in ours.items()}
        base.load_state_dict({key: bare[f"base_model.model.{key}"] for key in base.state_dict()})
    first, second = (adapted(copy.deepcopy(base), **ADAPTERS[name]) for _ in range(2))
    assert_drawn_alike(ours, tensors(first), tensors(second))
    logits = torch.func.functional_call(first, ours, ids).logits
    assert torch.allclose(logits, base(ids).logits, atol=1e-5) == (name != "random")


@pytest.mark.parametrize(
    "settings",
    [
        {"init_lora_weights": "pissa"},
        {"init_lora_weights": "olora"},
        {"kind": "VeraConfig"},
        {"trainable_token_indices": [1]},
    ],
)
def test_adapters_that_change_the_base_or_span_layers_are_refused(settings):
    with pytest.raises(sw.ShardwrightError, match="Load the base model on the CPU"):
        started(on_meta(adapted, on_meta(llama), **settings))


def test_an_adapter_that_the_script_wrote_is_refused():
    model = adapted(on_meta(llama))
    nn.init.normal_(model.base_model.model.model.layers[0].self_attn.q_proj.lora_B.default.weight)
    with pytest.raises(sw.ShardwrightError, match=r"q_proj\.lora_B.* written after"):
        started(model)


@pytest.mark.parametrize("adapter", [".default", ""])
def test_adapters_that_the_files_hold_are_read(tmp_path, adapter):
    settings = {"init_lora_weights": False, "target_modules": ["q_proj", "embed_tokens"]}
    plain = adapted(llama(), **settings)
    save_file({key.replace(".default", adapter): x for key, x in plain.state_dict().items()}, tmp_path / "all")
    assert_same(started(adapted(on_meta(llama), **settings), tmp_path / "all"), tensors(plain), 0)
