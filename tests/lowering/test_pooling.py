"""Forward's products leave out the tokens that no output depends on, and only those."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers

import shardwright as sw
from shardwright.lowering.padding import Padding
from shardwright.passes.flags import Flags
from tests.lowering.test_head import Shapes
from tests.lowering.test_padding import Padded, batch
from tests.runtime.small import FSDP, GRID, TENSOR, assert_same, gradients, parallel
from tests.support.compare import solution_for, whole


def last(model, x, keys, labels):
    return model.head(x[torch.arange(len(x)), keys.sum(1) - 1])


ENDS = {  # each with the products that may leave rows out
    "the first token": (lambda model, x, keys, labels: model.head(x[:, 0]), 6),
    "the last real token": (last, 6),
    "a mean of real tokens": (lambda model, x, keys, labels: (model.head(x) * keys[..., None]).mean(1), 7),
    "a loss alone": (lambda model, x, keys, labels: F.cross_entropy(model.head(x).flatten(0, 1), labels.flatten()), 6),
    "a mean of all tokens": (lambda model, x, keys, labels: model.head(x.mean(1)), 0),
    "a feature": (lambda model, x, keys, labels: model.head(x)[..., 0], 0),
    "a token of its choice": (lambda model, x, *_: model.head(x[torch.arange(len(x)), x.sum(2).argmax(1)]), 0),
    "a statistic without gradient": (lambda model, x, keys, labels: model.head(x[:, 0]) * x.detach().std(), 0),
}


class Pooled(Padded):
    def __init__(self, end):
        super().__init__()
        self.end = end

    def forward(self, ids, keys, labels):
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x, keys)
        return ENDS[self.end][0](self, x, keys, labels)


def assert_agree(model, plain, inputs):
    outputs = [each(**inputs) for each in (model, plain)]
    assert_same(*map(whole, outputs))
    for output in outputs:
        output.sin().sum().backward()
    assert_same(gradients(model), gradients(plain))


def compare(end, options, lengths=1):
    plain = Pooled(end)
    model = parallel(copy.deepcopy(plain), batch(), **options)
    for inputs in (batch(), batch(11), batch(13, (13,) * 4))[:lengths]:
        assert_agree(model, plain, inputs)


@pytest.mark.parametrize("end", ENDS)
def test_only_what_no_output_depends_on_is_left_out(ranks, end):
    solution = solution_for(Pooled(end), (), batch(), mesh=sw.Mesh(x=1))
    assert len(Padding(solution, solution.graph.outputs, Flags(), by_value=True).products) == ENDS[end][1]
    ranks(1).run(compare, end, {})


@pytest.mark.parametrize(
    ("size", "end", "options"),
    [
        (3, "the first token", FSDP),
        (2, "the last real token", TENSOR | {"recompute": "full"}),
        (4, "a mean of real tokens", GRID),
        (2, "the first token", {"recipe": {"ulysses": "sp"}}),
        (2, "the last real token", FSDP | {"batch": "local"}),
        (2, "a loss alone", {"recipe": {"pipeline": "pp"}, "micro_batches": 2}),
    ],
)
def test_outputs_and_gradients_are_the_plain_ones_under_any_plan(ranks, size, end, options):
    ranks(size).run(compare, end, options, 3)


class Restricted(Pooled):
    """Its last operator is finite for every token, but not for any number that might stand in for one."""

    def __init__(self, function):
        super().__init__("a mean of real tokens")
        self.head.weight.data.mul_(0.01), self.head.bias.data.fill_(3.0)
        self.mix, self.function = torch.nn.Parameter(torch.eye(len(self.head.bias)).double()), function
        self.head.register_forward_hook(lambda module, inputs, y: self.function(y @ self.mix - 2))


def compare_restricted():
    for function in (torch.log, torch.sqrt, lambda y: y**1.5, lambda y: (y - 1).asin(), lambda y: (-999 * y).exp()):
        assert_agree(parallel(Restricted(function), batch(), **FSDP), Restricted(function), batch())


def test_no_stand_in_reaches_an_operator_that_it_might_be_outside_the_domain_of(ranks):
    ranks(2).run(compare_restricted)


class Normalised(Pooled):
    """Zeros in place of a product's result would come out as NaN."""

    def __init__(self):
        super().__init__("the first token")
        for layer in self.layers:
            layer.qkv.bias = None
            layer.qkv.register_forward_hook(lambda module, inputs, x: x / x.norm(dim=-1, keepdim=True))


def compare_normalised():
    plain = Normalised()
    assert_agree(parallel(copy.deepcopy(plain), batch(), recipe={"ulysses": "sp"}), plain, batch())


def test_rows_that_are_left_out_stay_finite(ranks):
    ranks(2).run(compare_normalised)


def compare_beside_nan():
    plain, inputs = Pooled("the first token"), batch()
    inputs["ids"].clamp_(min=1)[0, 0], plain.embed.weight.data[0] = 0, torch.nan
    output = parallel(copy.deepcopy(plain), inputs)(**inputs)
    assert output[0].isnan().all()
    assert_same(output[1:], plain(**inputs)[1:])


def test_a_nan_stays_in_its_own_example(ranks):
    ranks(1).run(compare_beside_nan)


class Classifier(torch.nn.Module):
    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
        config = transformers.AutoConfig.for_model(kind, **sizes, vocab_size=38, pad_token_id=37, use_cache=False)
        self.net = transformers.AutoModelForSequenceClassification.from_config(config).eval()

    def forward(self, ids, keys, labels):
        logits = self.net(ids.masked_fill(~keys, 37), attention_mask=keys.long()).logits
        return F.cross_entropy(logits, ids[:, 0] % 2)


def share_of_arithmetic(kind):
    plain, inputs, flops = Classifier(kind), batch(8, (4,) * 4), []
    model = parallel(copy.deepcopy(plain), inputs, **FSDP)
    assert_same(model(**inputs), plain(**inputs), 1e-5)
    for each in (model, plain):
        with Shapes() as shapes:
            each(**inputs).sum().backward()
        flops.append(shapes.flops)
    assert_same(gradients(model), gradients(plain), 1e-5)
    return 2 * flops[0] / flops[1]


@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_a_classifier_pays_for_real_tokens_and_in_its_last_layer_for_one(ranks, kind):
    assert ranks(2).run(share_of_arithmetic, kind)[0] < 0.36
