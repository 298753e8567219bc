"""Small calls of every family of operators.

On three ranks a dimension of 5 or 7 is ragged, and one of 2 or 4 leaves a rank empty.
"""

import itertools
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from tests.support.routed import gated, interleaved, routed

_generator = torch.Generator().manual_seed(0)


def real(*shape):
    return torch.randn(shape, generator=_generator, dtype=torch.float64).requires_grad_()


def unit(*shape):
    return real(*shape).detach().sigmoid().requires_grad_()


def ids(high, *shape):
    return torch.randint(high, shape, generator=_generator)


def flags(*shape):
    return ids(3, *shape) > 0


def signs(*shape):
    return ids(2, *shape).double() * 2 - 1


def module(layer, training=True):
    with torch.no_grad():
        for tensor in (*layer.double().parameters(), *layer.buffers()):
            if tensor.is_floating_point():
                tensor.copy_(unit(*tensor.shape) + 0.1)
    return layer.train(training)


def each(*functions):
    return lambda *args: [function(*args) for function in functions]


def with_options(function, **choices):
    """Calls with every combination of the options."""
    combinations = itertools.product(*choices.values())
    return each(*(partial(function, **dict(zip(choices, values, strict=True))) for values in combinations))


def einsum(equation, *shapes):
    return partial(torch.einsum, equation), *(real(*shape) for shape in shapes)


def attend(q, k, v=None, *mask, **options):
    return partial(F.scaled_dot_product_attention, **options), real(*q), real(*k), real(*(v or k)), *mask


def loss(function, *args, **choices):
    return with_options(function, reduction=("none", "mean", "sum"), **choices), *args


def assigned(x, index, value):
    x = x.clone()
    x[index] = value
    return x


PRODUCTS = {
    "linear": (F.linear, real(2, 5, 4), real(7, 4), real(7)),
    "linear of vectors": (lambda x, w: (F.linear(x, w), F.linear(w, x)), real(5), real(4, 5)),
    "linear of matrices": (F.linear, real(4, 6), real(5, 6)),
    "addmm": (with_options(torch.addmm, beta=(0, 0.5), alpha=(2,)), real(5), real(4, 7), real(7, 5)),
    "baddbmm, addbmm": (each(torch.baddbmm, torch.addbmm), real(4, 1), real(2, 4, 5), real(2, 5, 7)),
    "addmv, addr": (lambda m, a, b: (a.addmv(m, b), m.addr(a, b, beta=2)), real(4, 5), real(4), real(5)),
    "mm, mv, dot": (lambda m, v: (m.mm(m.T), m.mv(v), v.dot(v), v.outer(v), m.inner(m)), real(4, 5), real(5)),
    "bmm": (torch.bmm, real(2, 4, 5), real(2, 5, 7)),
    "matmul broadcast": (torch.matmul, real(2, 1, 4, 5), real(5, 5, 2)),
    "matmul with vectors": (lambda x, v: (x @ v, v @ x.mT, v @ v), real(2, 4, 5), real(5)),
    "matmul with a matrix": (lambda x, m: (x @ m, m.T @ x.mT), real(2, 4, 5), real(5, 7)),
    "bilinear": (F.bilinear, real(2, 4), real(2, 5), real(4, 4, 5), real(4)),
    "tensordot": (partial(torch.tensordot, dims=([1, 0], [0, 2])), real(2, 4, 5), real(4, 7, 2)),
    "einsum": einsum("bhqd,bhkd->bhqk", (2, 4, 5, 2), (2, 4, 7, 2)),
    "einsum implicit": einsum("jA, ...ij", (4, 5), (2, 7, 4)),
    "einsum broadcast": einsum("...ij,...jk->...ik", (2, 1, 4, 5), (5, 1, 2)),
    "einsum of three": einsum("ab,bc,cd->d", (2, 4), (4, 5), (5, 7)),
    "einsum diagonal": einsum("iij,jk->ik", (4, 4, 5), (5, 2)),
    "einsum of one": einsum("...ij->j", (2, 4, 5)),
}
ATTENTION = {
    "causal": attend((2, 4, 5, 2), (2, 4, 5, 2), is_causal=True),
    "cross": attend((2, 2, 5, 4), (2, 2, 7, 4), (2, 2, 7, 2), scale=0.3),
    "causal cross": attend((2, 2, 4, 2), (2, 2, 7, 2), is_causal=True),
    "grouped": attend((2, 6, 5, 2), (2, 2, 5, 2), enable_gqa=True),
    "one head of keys": attend((2, 4, 5, 2), (1, 1, 4, 2)),
    "boolean mask": attend((2, 4, 5, 2), (2, 4, 7, 2), None, flags(2, 1, 5, 7)),
    "learned bias": attend((2, 4, 5, 2), (2, 2, 7, 2), None, real(4, 1, 7), enable_gqa=True),
    "two dimensions": attend((5, 2), (4, 2), None, flags(5, 4)),
    "three dimensions": attend((4, 5, 2), (4, 7, 2), None, real(5, 7)),
    "five dimensions": attend((2, 2, 2, 5, 2), (2, 2, 2, 4, 2), None, real(2, 1, 1, 5, 4)),
}
CONVOLUTIONS = {
    "channels last": (lambda x: x.contiguous(memory_format=torch.channels_last).sin(), real(2, 5, 4, 2)),
    "1d": (partial(F.conv1d, stride=2, padding=1), real(2, 4, 7), real(5, 4, 3), real(5)),
    "2d same": (partial(F.conv2d, padding="same", dilation=2), real(2, 4, 5, 4), real(5, 4, 3, 3), real(5)),
    "3d": (F.conv3d, real(2, 2, 3, 4, 3), real(4, 2, 2, 2, 2)),
    "unbatched": (F.conv2d, real(4, 5, 4), real(5, 4, 2, 2), real(5)),
    "grouped": (partial(F.conv2d, groups=2), real(2, 8, 4, 4), real(10, 4, 2, 2), real(10)),
    "depthwise": (partial(F.conv1d, groups=5, padding=2), real(2, 5, 4), real(10, 1, 3)),
    "patches": (partial(F.conv2d, stride=(2, 3)), real(2, 2, 10, 12), real(4, 2, 2, 3), real(4)),
    "pointwise": (F.conv2d, real(2, 2, 5, 4), real(4, 2, 1, 1)),
    "patches with a rest": (partial(F.conv1d, stride=2), real(2, 2, 9), real(4, 2, 2)),
    "transposed": (
        partial(F.conv_transpose2d, stride=2, output_padding=1, groups=2),
        *(real(2, 8, 3, 2), real(8, 5, 2, 2), real(10)),
    ),
    "circular": (module(nn.Conv1d(2, 4, 3, padding=1, padding_mode="circular")), real(5, 2, 4)),
    "unfold, fold": (lambda x: F.fold(F.unfold(x, 2).sin(), (4, 5), 2), real(4, 2, 4, 5)),
}
IMAGES = {
    **{
        f"pools {n}d": (
            each(*(partial(lambda x, f: f(x, 2), f=getattr(F, f"{kind}_pool{n}d")) for kind in kinds)),
            real(2, 5, *[5] * n),
        )
        for n in (1, 2, 3)
        for kinds in [("max", "avg", "adaptive_max", "adaptive_avg")]
    },
    "unpool": (lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2), real(2, 5, 4, 4)),
    "lp pool": (lambda x: F.lp_pool2d(x, 2, 2), unit(5, 4, 4)),
    "resize 1d": (with_options(F.interpolate, size=[7], mode=("nearest", "linear", "area")), real(2, 5, 4)),
    "resize 2d": (
        with_options(F.interpolate, scale_factor=[1.5], mode=("nearest", "nearest-exact", "bilinear", "bicubic")),
        real(2, 5, 4, 3),
    ),
    "resize 3d": (with_options(F.interpolate, size=[3], mode=("nearest", "trilinear")), real(2, 5, 2, 2, 2)),
    "antialias": (partial(F.interpolate, size=3, mode="bilinear", antialias=True), real(2, 5, 7, 7)),
    "shuffles": (lambda x: (F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 2), F.channel_shuffle(x, 2)), real(5, 4, 2, 4)),
    "grid sample": (partial(F.grid_sample, align_corners=False), real(4, 2, 4, 5), unit(4, 3, 2, 2)),
    "padding": (
        with_options(F.pad, pad=[(1, 2, 0, 1)], mode=("constant", "reflect", "replicate", "circular")),
        real(2, 5, 4, 4),
    ),
    "cropping": (lambda x: (F.pad(x, (0, 0, -1, 2), value=3.0), F.pad(x, (2, -1), "circular")), real(2, 5, 4)),
}
NORMS = {
    "layer": (module(nn.LayerNorm((4, 5))), real(2, 4, 5)),
    "layer, bare": (lambda x, b: (F.layer_norm(x, (4,)), F.layer_norm(x, (4,), None, b)), real(5, 4), real(4)),
    "rms": (lambda x, w: (F.rms_norm(x, (4,), w), F.rms_norm(x, (5, 4), eps=0.1)), real(2, 5, 4), real(4)),
    "group": (module(nn.GroupNorm(4, 8)), real(2, 8, 5)),
    "group, bare": (lambda x: F.group_norm(x, 2), real(5, 6)),
    "batch 1d": (module(nn.BatchNorm1d(5, momentum=0.3)), real(4, 5)),
    "batch 2d": (module(nn.BatchNorm2d(4)), real(2, 4, 5, 2)),
    "batch in eval": (module(nn.BatchNorm2d(4), training=False), real(2, 4, 5, 2)),
    "batch, bare": (module(nn.BatchNorm3d(2, affine=False, track_running_stats=False)), real(4, 2, 2, 1, 5)),
    "instance": (module(nn.InstanceNorm2d(4, affine=True)), real(2, 4, 5, 2)),
    "instance, tracked": (module(nn.InstanceNorm1d(4, affine=True, track_running_stats=True)), real(2, 4, 5)),
    "instance in eval": (module(nn.InstanceNorm1d(4, track_running_stats=True), training=False), real(2, 4, 5)),
    "local response": (lambda x: F.local_response_norm(x, 2), real(2, 5, 4)),
    "normalize": (lambda x: (F.normalize(x), F.cosine_similarity(x, x.sin(), -1)), real(2, 5, 4)),
    "weight": (module(nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 5, 4), dim=2)), real(2, 2, 5)),
    "spectral": (module(nn.utils.parametrizations.spectral_norm(nn.Linear(4, 5))), real(2, 4)),
    "softmax": (lambda x: (x.softmax(1), x.log_softmax(-1), x.log_softmax(0), F.softmin(x, 0)), real(2, 5, 4)),
}
RECURRENT = {
    "lstm": (module(nn.LSTM(2, 3, 2, batch_first=True, bidirectional=True)), real(4, 3, 2)),
    "gru": (module(nn.GRU(2, 3)), real(3, 5, 2), real(1, 5, 3)),
    "rnn": (module(nn.RNN(2, 3, nonlinearity="relu")), real(3, 4, 2)),
    "lstm cell": (module(nn.LSTMCell(2, 3)), real(4, 2)),
    "gru cell": (module(nn.GRUCell(2, 3)), real(5, 2)),
}
INDEXING = {
    "embedding": (
        with_options(F.embedding, padding_idx=(None, 3, -1), scale_grad_by_freq=(False, True)),
        *(ids(4, 2, 5), real(4, 5)),
    ),
    "sparse embedding": (partial(F.embedding, sparse=True), ids(7, 5), real(7, 4)),
    "embedding bag": (
        with_options(F.embedding_bag, mode=("sum", "mean", "max"), padding_idx=(None, 1)),
        *(ids(7, 4, 3), real(7, 5)),
    ),
    "embedding bag with offsets": (
        lambda i, w, o, s: F.embedding_bag(i, w, o, mode="sum", per_sample_weights=s),
        *(ids(7, 6), real(7, 5), torch.tensor([0, 2, 2, 5]), real(6)),
    ),
    "one hot": (lambda x, i: x * F.one_hot(i, 4), real(5, 4), ids(4, 5)),
    "gather": (lambda x, i: (x.gather(1, i), x.gather(-1, i[:, :2])), real(2, 5, 4), ids(4, 2, 7, 4)),
    "take along": (lambda x, i: x.take_along_dim(i, 1), real(2, 5, 4), ids(5, 2, 2, 1)),
    "scatter": (
        lambda x, i, s: (x.scatter(1, i[:, :1], s[:, :1]), x.scatter(1, i, 2.0), x.scatter_add(1, i, s)),
        *(real(5, 4), ids(4, 5, 2), real(5, 2)),
    ),
    "scatter reduce": (
        with_options(lambda x, i, s, reduce: x.scatter_reduce(1, i, s, reduce), reduce=("amax", "mean")),
        *(real(5, 4), ids(4, 5, 2), real(5, 2)),
    ),
    "index select": (lambda x, i: (x.index_select(1, i), x.index_select(-1, i[0])), real(2, 5, 4), ids(4, 7)),
    "index updates": (
        lambda x, i, s: (x.index_add(0, i, s, alpha=2), x.index_copy(0, i, s), x.index_fill(0, i, 1.0)),
        *(real(4, 5), torch.tensor([3, 1]), real(2, 5)),
    ),
    "index": (lambda x, i, j: (x[i], x[:, i, j], x[j, :, i], x[..., -j]), real(4, 5, 4), ids(4, 2, 1), ids(4, 5)),
    "index put": (
        lambda x, i, v: (assigned(x, (slice(None), i), v), x.index_put((i,), v, accumulate=True)),
        *(real(4, 5, 2), torch.tensor([3, 1]), real(2)),
    ),
    "masked assignment": (
        lambda x, m, v: (assigned(x, m, 0.0), assigned(x, m, v), assigned(x, (slice(None), m[0]), v[0])),
        *(real(2, 5, 4), flags(2, 5), real(4)),
    ),
    "slice assignment": (lambda x, v: assigned(x, (1, slice(1, 3)), v), real(2, 5, 4), real(4)),
}


class Head(nn.Linear):
    def forward(self, x, target):
        return F.cross_entropy((logits := super().forward(x)).flatten(0, 1), target.flatten(), ignore_index=1), logits


LOSSES = {
    "head": (Head(3, 7, dtype=torch.float64), real(2, 5, 3), ids(7, 2, 5)),
    "cross entropy": loss(F.cross_entropy, real(5, 4), ids(4, 5), ignore_index=(1,), label_smoothing=(0.0, 0.1)),
    "weighted cross entropy": loss(
        F.cross_entropy, real(2, 5, 4), ids(5, 2, 4), unit(5).detach(), ignore_index=(2,), label_smoothing=(0.0, 0.1)
    ),
    "soft cross entropy": loss(
        F.cross_entropy, real(2, 5, 4), unit(2, 5, 4), weight=(None, unit(5).detach()), label_smoothing=(0.2,)
    ),
    "cross entropy of one row": loss(F.cross_entropy, real(5), ids(5)),
    "nll": loss(F.nll_loss, real(2, 5, 4, 2), ids(5, 2, 4, 2), weight=(None, unit(5).detach()), ignore_index=(1,)),
    "l1": loss(F.l1_loss, real(5, 4), real(5, 4)),
    "mse": loss(F.mse_loss, real(5, 4), real(5, 4), weight=(None, unit(5, 4).detach())),
    "smooth l1": loss(F.smooth_l1_loss, real(5, 4), real(5, 4), beta=(0.5,)),
    "huber": loss(F.huber_loss, real(5, 4), real(5, 4), delta=(0.5,)),
    "bce": loss(F.binary_cross_entropy, unit(5, 4), unit(5, 4), unit(4).detach()),
    "bce with logits": loss(
        F.binary_cross_entropy_with_logits, real(5, 4), unit(5, 4), unit(5, 1).detach(), pos_weight=[unit(4).detach()]
    ),
    "kl": (with_options(F.kl_div, reduction=("none", "batchmean"), log_target=(False, True)), real(5, 4), unit(5, 4)),
    "poisson": loss(F.poisson_nll_loss, unit(5, 4), unit(5, 4).detach() * 3, log_input=(False,), full=(False, True)),
    "gaussian": loss(F.gaussian_nll_loss, real(5, 4), real(5, 4), unit(5, 1), full=(True,)),
    "soft margin": loss(F.soft_margin_loss, real(5, 4), signs(5, 4)),
    "multilabel soft margin": loss(F.multilabel_soft_margin_loss, real(5, 4), unit(5, 4), unit(4).detach()),
    "hinge": loss(F.hinge_embedding_loss, real(5, 4), signs(5, 4), margin=(0.5,)),
    "ranking": loss(F.margin_ranking_loss, real(5), real(5), signs(5), margin=(0.5,)),
    "cosine": loss(F.cosine_embedding_loss, real(5, 4), real(5, 4), signs(5), margin=(0.1,)),
    "triplet": loss(F.triplet_margin_loss, real(5, 4), real(5, 4), real(5, 4), swap=(True,)),
    "triplet with distance": loss(F.triplet_margin_with_distance_loss, real(5, 4), real(5, 4), real(5, 4)),
    "multi margin": loss(F.multi_margin_loss, real(4, 5), ids(5, 4), p=(2,), weight=(None, unit(5).detach())),
    "multilabel margin": loss(F.multilabel_margin_loss, real(4, 5), ids(6, 4, 5) - 1),
    "ctc": loss(F.ctc_loss, real(7, 4, 5), ids(4, 4, 3) + 1, ids(2, 4) + 6, ids(4, 4), zero_infinity=(True,)),
}
REDUCTIONS = {
    **{
        function.__name__: (with_options(function, dim=(None, 1, (0, -1)), keepdim=(False, True)), real(2, 5, 4))
        for function in (torch.sum, torch.mean, torch.var, torch.linalg.vector_norm)
    },
    "whole": (each(torch.sum, torch.nansum, torch.mean, torch.max, torch.std, torch.prod, torch.norm), real(5, 4)),
    "along": (
        with_options(lambda x, f: f(x, 1), f=(torch.max, torch.amin, torch.median, torch.logsumexp, torch.std_mean)),
        real(2, 5, 4),
    ),
    "counts": (lambda x: ((x > 0).sum(0), (x > 0).any(1), (x > 0).all(), x.argmax(-1), x.count_nonzero(0)), real(5, 4)),
    "scans": (
        with_options(lambda x, f: f(x, 1), f=(torch.cumsum, torch.cumprod, torch.cummax, torch.logcumsumexp)),
        real(2, 5, 4),
    ),
    "sorts": (lambda x: (x.sort(0), x.argsort(), x.topk(2), x.kthvalue(2, 0), x.diff(dim=1)), real(5, 4)),
    "fourier": (lambda x: torch.fft.irfft(torch.fft.fft(torch.fft.rfft(x), dim=1)), real(2, 5, 4)),
}
ACTIVATIONS = (F.relu, F.gelu, F.silu, F.elu, F.selu, F.celu, F.mish, F.softplus, F.softsign, F.logsigmoid, F.glu)
CLIPPED = (F.relu6, F.hardswish, F.hardsigmoid, F.hardtanh, F.hardshrink, F.softshrink, F.leaky_relu, F.rrelu)
ELEMENTWISE = {
    "activations": (each(*ACTIVATIONS), real(5, 4)),
    "clipped activations": (each(*CLIPPED), real(5, 4)),
    "prelu": (F.prelu, real(2, 5, 4), real(5)),
    "broadcast": (each(torch.add, torch.div, torch.maximum, torch.atan2, torch.lt), real(2, 1, 4), real(5, 1)),
    "of three": (each(torch.lerp, torch.addcmul, torch.clamp), real(5, 4), real(4), real()),
    "selection": (lambda x, m: (x.where(m, 2.0), x.masked_fill(m, x.mean()), x.tril(1)), real(2, 5, 4), flags(5, 1)),
    "casts": (lambda x: (x.long(), x.bool() * x, x.detach() * x, (x.type_as(x) // 0.3).int()), real(5, 4)),
    "complex": (
        lambda x, a: torch.view_as_real(torch.view_as_complex(x) * torch.polar(torch.ones_like(a), a)),
        *(real(4, 5, 2), real(5)),
    ),
    "factories": (
        lambda x: (x + torch.arange(4), x * torch.eye(5, 4), x + x.new_ones(5, 1), x * torch.full_like(x, 3)),
        real(5, 4),
    ),
}
VIEWS = {
    "merge": (lambda x: x.flatten(0, 1).sin().reshape(2, 5, 2, 2).cos().flatten(), real(2, 5, 4)),
    "crossed": (lambda x: (x.reshape(4, 6), x.reshape(3, 8), x.reshape(2, 3, 4).reshape(3, 2, 4)), real(6, 4)),
    "crossed inside": (lambda x: x.reshape(5, 9, 6, 2), real(5, 6, 9, 2)),
    "ones": (lambda x: (x.squeeze(), x[None, ..., None], x.expand(2, 5, 4, 2), x.unflatten(0, (1, 5))), real(5, 1, 2)),
    "transposes": (lambda x: (x.permute(2, 0, 1), x.transpose(-1, 0), x[0].t(), x.movedim(0, 1)), real(2, 5, 4)),
    "repeats": (lambda x: (x.repeat(2, 1, 2), x.repeat_interleave(2, 0), x.tile(2)), real(5, 4)),
    "slices": (lambda x: (x[:, 4:], x[1:-1], x[:, ::3], x[2], x.narrow(1, -4, 4), x[:, 3:3]), real(5, 12)),
    "splits": (lambda x: (x.chunk(3, 1), x.split(2), x.split([4, 0, 8], -1), x.unbind()[1]), real(5, 12)),
    "joins": (lambda x, y: (torch.cat([x, y, x[:, :0]], -1), torch.stack([x, x.sin()], 1)), real(5, 4), real(5, 8)),
    "reorders": (lambda x: (x.flip(1), x.roll(1, -1), x.roll(3), x.rot90()), real(2, 5, 4)),
    "windows": (lambda x: (x.unfold(1, 2, 2), x.diagonal(1, 0, 2), x.diag_embed()), real(2, 5, 4)),
}


def experts(count, wide, narrow, top=2, biases=False, **style):
    tables = real(count, 4, wide), real(count, narrow, 3), *[real(count, wide), real(count, 3)] * biases
    return partial(routed, **style), real(7, 4), real(7, count).detach().topk(top).indices, real(7, top), *tables


EXPERTS = {
    "gated": experts(5, 10, 5, activation=gated),
    "interleaved, with biases": experts(4, 4, 2, 3, biases=True, activation=interleaved),
    "gates before the unsort": experts(2, 5, 5, 1, activation=torch.relu, gates_first=True),
}
FAMILIES = {
    "products": PRODUCTS,
    "attention": ATTENTION,
    "experts": EXPERTS,
    "convolutions": CONVOLUTIONS,
    "images": IMAGES,
    "norms": NORMS,
    "recurrent": RECURRENT,
    "indexing": INDEXING,
    "losses": LOSSES,
    "reductions": REDUCTIONS,
    "elementwise": ELEMENTWISE,
    "views": VIEWS,
}
CASES = {f"{family}: {name}": case for family, cases in FAMILIES.items() for name, case in cases.items()}

# Each draws for every element, or at least for every pair of the first two dimensions.
RANDOM = {
    "dropout": F.dropout,
    "channel dropout": F.dropout1d,
    "alpha dropout": partial(F.alpha_dropout, training=True),
    "channel alpha dropout": partial(F.feature_alpha_dropout, training=True),
    "rrelu": lambda x: F.rrelu(-x, training=True),
    "rand": lambda x: x * torch.rand(x.shape),
    "randn like": lambda x: x * torch.randn_like(x),
    "randint": lambda x: x * torch.randint(9, x.shape) * torch.randint_like(x.detach(), 1, 9),
    "bernoulli": lambda x: x * torch.bernoulli(x.detach() / 2) + x * torch.empty_like(x).bernoulli_(0.5),
    "normal": lambda x: x * torch.normal(x.detach(), 1.0),
    "in place": lambda x: x * torch.empty_like(x).uniform_() * torch.empty_like(x).normal_(),
    "exponential": lambda x: x * torch.empty_like(x).exponential_(),
    "multinomial": lambda x: x * torch.multinomial(x.flatten(0, 1), 1).view(*x.shape[:2], 1),
}
