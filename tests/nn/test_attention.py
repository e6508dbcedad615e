"""Dropout, embeddings, attention and Transformer blocks, against PyTorch."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from peers import torch

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def hidden(*shape):
    """A mask that hides some keys, but never the first."""
    return (normal(*shape) > 0.3) & (np.arange(shape[-1]) > 0)


def as_float(mask):
    return np.where(mask, -np.inf, normal(*mask.shape))


def outcome(lib, function, *arrays, **options):
    """The results, and the gradients of the float arguments and the parameters. An array given twice is one tensor."""
    tensors = {id(x): lib.tensor(x, requires_grad=x.dtype.kind == "f") for x in arrays}
    options = {name: lib.tensor(x) if isinstance(x, np.ndarray) else x for name, x in options.items()}
    results = function(*[tensors[id(x)] for x in arrays], **options)
    results = [y for y in (results if isinstance(results, tuple) else [results]) if y is not None]
    sum((y * lib.tensor(normal(*y.shape))).sum() for y in results).backward()
    leaves = [*tensors.values(), *getattr(function, "parameters", list)()]
    return [y.detach().numpy() for y in results + [x.grad for x in leaves if x.requires_grad]]


def assert_agree(ours, theirs, *arrays, **options):
    for a, b in zip(outcome(mg, ours, *arrays, **options), outcome(torch, theirs, *arrays, **options), strict=True):
        assert_allclose(a, b, rtol=1e-9, atol=1e-10, strict=True)


def twins(make):
    """A float64 module in each library, with the same random weights."""
    ours, theirs = make(nn, {"dtype": "float64"}), make(torch.nn, {"dtype": torch.float64})
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert repr(ours) == repr(theirs).replace("NonDynamicallyQuantizableLinear", "Linear")
    rng = np.random.default_rng(0)
    theirs.load_state_dict({key: torch.tensor(rng.normal(0, 0.5, x.shape)) for key, x in theirs.state_dict().items()})
    ours.load_state_dict({key: x.numpy() for key, x in theirs.state_dict().items()})
    return ours, theirs


# Dropout


@pytest.mark.parametrize("p", [0.01, 0.3, 0.9])
def test_dropout_zeroes_a_share_and_scales_the_rest(p):
    mg.random.seed(0)
    x = mg.random.uniform(1, 2, (200, 250)).requires_grad_()
    y = nn.Dropout(p)(x)
    kept = y.numpy() != 0
    assert abs(kept.mean() - (1 - p)) < 4 * np.sqrt(p * (1 - p) / x.size)
    assert_allclose(y.numpy(), kept * x.numpy() / (1 - p), rtol=1e-6)
    assert_allclose(mg.gradients(y.sum(), x)[0].numpy(), kept / (1 - p), rtol=1e-6)
    assert not np.array_equal(kept, F.dropout(x, p).numpy() != 0)


@pytest.mark.parametrize(
    ("layer", "shape", "channel"),
    [
        (nn.Dropout1d, (9, 8, 5), 2),
        (nn.Dropout1d, (70, 5), 1),
        (nn.Dropout2d, (9, 8, 2, 3), (2, 3)),
        (nn.Dropout3d, (9, 8, 2, 1, 3), (2, 3, 4)),
    ],
)
def test_channels_are_dropped_whole(layer, shape, channel):
    mg.random.seed(0)
    y = layer()(mg.ones(shape)).numpy()
    assert_array_equal(y.min(channel), y.max(channel))
    assert all(set(np.unique(part)) == {0, 2} for part in (y, y.min(channel)[0] if y.ndim > 2 else y))
    assert repr(layer(0.2)) == repr(getattr(torch.nn, layer.__name__)(0.2))


def test_dropout_that_does_nothing_draws_nothing():
    x, state = normal(3, 4), mg.random.get_state()
    for y in F.dropout(x, 0), F.dropout(x, training=False), nn.Dropout(1).eval()(x):
        assert_array_equal(y.numpy(), x)
    assert mg.random.get_state() == state


@pytest.mark.parametrize("p", [0.5, 1])
@pytest.mark.parametrize("dtype", [mg.float16, mg.bfloat16, "float32"], ids=str)
def test_a_dropped_element_is_exactly_zero(p, dtype):
    mg.random.seed(0)
    x = mg.full(50, np.nan, dtype, requires_grad=True)
    y = F.dropout(x, p)
    (grad,) = mg.gradients(y, x, mg.full(50, np.inf, dtype))
    assert y.dtype == x.dtype and (y == 0).sum() > 15
    assert (grad == 0).tolist() == (y == 0).tolist()


@pytest.mark.parametrize("shape", [(), (0, 3), (3, 0), (3, 2, 4099)])
def test_jit_drops_the_same_elements(shape):
    runs = []
    for function in F.dropout, mg.jit(F.dropout, strict=True):
        mg.random.seed(1)
        runs.append([function(mg.ones(shape)).tolist() for _ in range(3)])
    assert runs[0] == runs[1]


def test_vmap_drops_other_elements_in_each_example():
    first, second = mg.vmap(F.dropout)(mg.ones((2, 100))).tolist()
    assert first != second


# Embeddings


@pytest.mark.parametrize("options", [{}, {"padding_idx": -2}, {"max_norm": 0.8}, {"max_norm": 1.0, "norm_type": 1}])
@pytest.mark.parametrize("indices", [[[3, 0, 3], [1, 3, 0]], 3, np.zeros((0, 2), int), np.array([4, 4], np.int32)])
def test_embedding(options, indices):
    ours, theirs = twins(lambda nn, dtype: nn.Embedding(5, 3, **options, **dtype))
    assert_agree(ours, theirs, np.array(indices))
    assert_allclose(ours.weight.numpy(), theirs.weight.detach())


def test_an_embedding_starts_normal_but_for_its_padding():
    mg.random.seed(0)
    weight = nn.Embedding(100, 50, padding_idx=-1).weight.numpy()
    assert not weight[-1].any() and abs(weight[:-1].std() - 1) < 0.05


def test_a_pretrained_embedding_is_frozen_and_keeps_its_padding_row():
    layer = nn.Embedding.from_pretrained(table := normal(4, 2), padding_idx=1)
    assert_array_equal(layer([1, 3]).numpy(), table[[1, 3]], strict=True)
    assert not layer.weight.requires_grad and nn.Embedding.from_pretrained(table, False).weight.requires_grad


@pytest.mark.parametrize("index", [-1, 4])
def test_an_index_out_of_range_raises_under_jit_too(index):
    layer = nn.Embedding(4, 2)
    for function in layer, mg.jit(lambda x: layer(x), strict=True):
        function(mg.tensor([0, 3]))
        with pytest.raises(IndexError, match=f"embedding: index {index} is out of range for size 4"):
            function(mg.tensor([0, index]))


def test_a_bfloat16_row_looked_up_1024_times_has_a_gradient_of_1024():
    layer = nn.Embedding(3, 2, dtype=mg.bfloat16)
    gradient = lambda x: mg.gradients(layer(x).sum(), layer.weight)[0]  # noqa: E731
    for function in gradient, mg.jit(gradient, strict=True):
        for _ in range(2):
            assert function(mg.ones(1024, "int64")).astype("float32").tolist() == [[0, 0], [1024, 1024], [0, 0]]


@pytest.mark.parametrize("classes", [-1, 5])
def test_one_hot(classes):
    expected = torch.nn.functional.one_hot(torch.tensor([[2, 0]]), classes).numpy()
    assert_array_equal(F.one_hot([[2, 0]], classes).numpy(), expected, strict=True)


# Attention

attention = F.scaled_dot_product_attention
torch_attention = torch.nn.functional.scaled_dot_product_attention


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True},
        {"scale": 0.7},
        {"attn_mask": ~hidden(2, 1, 3, 5)},
        {"attn_mask": as_float(hidden(3, 5))},
    ],
    ids=lambda options: " ".join(options),
)
@pytest.mark.parametrize(("heads", "enable_gqa"), [(6, False), (1, False), (2, True)])
def test_scaled_dot_product_attention(options, heads, enable_gqa):
    arrays = normal(2, 6, 3, 4), normal(2, heads, 5, 4), normal(2, heads, 5, 7)
    assert_agree(attention, torch_attention, *arrays, enable_gqa=enable_gqa, **options)


def test_a_float_mask_gets_a_gradient():
    assert_agree(attention, torch_attention, normal(2, 3, 4), normal(5, 4), normal(5, 2), as_float(hidden(3, 5)))


@pytest.mark.parametrize("form", [np.invert, as_float])
def test_a_query_that_sees_no_key_gives_zeros_and_finite_gradients(form):
    mask = form(np.array([[False, True], [True, True], [False, False]]))
    y, *grads = outcome(mg, attention, normal(3, 4), normal(2, 4), normal(2, 5), attn_mask=mask)
    assert not y[1].any() and y[0].all() and not grads[0][1].any()
    assert all(np.isfinite(grad).all() for grad in grads)


def test_attention_to_no_keys_gives_zeros():
    assert attention(mg.ones((2, 3)), mg.ones((0, 3)), mg.ones((0, 1))).tolist() == [[0], [0]]


@pytest.mark.parametrize("form", [np.invert, as_float])
@pytest.mark.parametrize("junk", [np.nan, np.inf, 1e30])
def test_a_masked_score_contributes_nothing(form, junk):
    query, key, value = mg.ones((2, 1)), mg.tensor([[1.0], [junk]]), mg.tensor([[3.0], [5.0]])
    assert attention(query, key, value, form(np.array([False, True]))).tolist() == [[3], [3]]


@pytest.mark.parametrize("offset", [-1000, -30, 1000])
def test_scores_far_from_zero_keep_their_differences(offset):
    assert_agree(attention, torch_attention, np.ones((2, 1)), offset + normal(3, 1), normal(3, 2))


def test_float16_scores_do_not_overflow():
    key = mg.tensor([[300], [400]], "float16")
    assert attention(key, key, key).tolist() == [[400], [400]]


def test_attention_drops_weights():
    mg.random.seed(0)
    x = mg.zeros((8, 1))
    assert set(attention(x, x, mg.eye(8), dropout_p=0.5).ravel().tolist()) == {0, 0.25}
    layer = nn.MultiheadAttention(1, 1, dropout=0.5)
    assert set(layer(x, x, x)[1].ravel().tolist()) == {0, 0.25}
    assert set(layer.eval()(x, x, x)[1].ravel().tolist()) == {0.125}


@pytest.mark.parametrize(
    "options",
    [{}, {"bias": False}, {"kdim": 3, "vdim": 7}, {"add_bias_kv": True}, {"add_bias_kv": True, "add_zero_attn": True}],
    ids=lambda options: " ".join(options),
)
@pytest.mark.parametrize("layout", ["length first", "batch first", "unbatched"])
def test_multihead_attention(options, layout):
    def sequence(length, width):
        return normal(*{"length first": (length, 2), "batch first": (2, length), "unbatched": (length,)}[layout], width)

    batch = () if layout == "unbatched" else (2,)
    ours, theirs = twins(
        lambda nn, dtype: nn.MultiheadAttention(6, 3, batch_first=layout == "batch first", **options, **dtype)
    )
    query, key, value = sequence(4, 6), sequence(5, ours.kdim), 1 - sequence(5, ours.vdim)
    for call in [
        {"need_weights": False},
        {"attn_mask": hidden(4, 5), "key_padding_mask": hidden(*batch, 5)},
        {"attn_mask": as_float(hidden(6 if batch else 3, 4, 5)), "average_attn_weights": False},
        {"key_padding_mask": as_float(hidden(*batch, 5))},
    ]:
        assert_agree(ours, theirs, query, key, value, **call)
    if "kdim" not in options:
        assert_agree(ours, theirs, query, query, query, attn_mask=~np.tri(4, dtype=bool), is_causal=True)


@pytest.mark.parametrize("options", [{}, {"kdim": 30, "add_bias_kv": True}])
def test_multihead_attention_starts_as_in_pytorch(options):
    mg.random.seed(0)
    torch.manual_seed(0)
    theirs = torch.nn.MultiheadAttention(256, 2, **options).state_dict()
    for key, value in nn.MultiheadAttention(256, 2, **options).state_dict().items():
        assert value.std().item() == pytest.approx(theirs[key].std().item(), rel=0.02 if value.ndim == 2 else 0.2), key


# Transformer blocks

BLOCKS = [{}, {"norm_first": True, "activation": "gelu", "bias": False}, {"layer_norm_eps": 0.1}]


@pytest.mark.parametrize("options", BLOCKS)
def test_transformer_encoder(options):
    def make(nn, dtype):
        layer = nn.TransformerEncoderLayer(6, 2, 7, dropout=0.0, batch_first=True, **options, **dtype)
        return nn.TransformerEncoder(layer, 2, nn.LayerNorm(6, **dtype), enable_nested_tensor=False)

    ours, theirs = twins(make)
    assert_agree(ours, theirs, normal(3, 4, 6), mask=hidden(4, 4), src_key_padding_mask=hidden(3, 4))
    x = normal(4, 6)
    assert_array_equal(ours(x, is_causal=True).numpy(), ours(x, ~np.tri(4, dtype=bool)).numpy())


@pytest.mark.parametrize("options", BLOCKS)
def test_transformer_decoder(options):
    layer = lambda nn, dtype: nn.TransformerDecoderLayer(6, 2, 7, 0.3, **options, **dtype)  # noqa: E731
    ours, theirs = twins(lambda nn, dtype: nn.TransformerDecoder(layer(nn, dtype), 2).eval())
    masks = {"tgt_mask": hidden(4, 4), "tgt_key_padding_mask": hidden(3, 4)}
    masks |= {"memory_mask": hidden(4, 5), "memory_key_padding_mask": hidden(3, 5)}
    assert_agree(ours, theirs, normal(4, 3, 6), normal(5, 3, 6), **masks)


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("options", BLOCKS[1:])
def test_transformer(options):
    ours, theirs = twins(lambda nn, dtype: nn.Transformer(6, 2, 1, 2, 7, 0.0, **options, **dtype))
    causal = nn.Transformer.generate_square_subsequent_mask(4, dtype="float64").numpy()
    assert_array_equal(causal, theirs.generate_square_subsequent_mask(4, dtype=torch.float64).numpy(), strict=True)
    masks = {"src_mask": hidden(5, 5), "tgt_mask": causal, "memory_mask": hidden(4, 5)}
    masks |= {"src_key_padding_mask": hidden(3, 5), "memory_key_padding_mask": hidden(3, 5)[::-1].copy()}
    assert_agree(ours, theirs, normal(5, 3, 6), normal(4, 3, 6), **masks, tgt_key_padding_mask=as_float(hidden(3, 4)))


def test_the_matrices_of_a_transformer_are_drawn_anew():
    mg.random.seed(0)
    first, second = (layer.linear1.weight for layer in nn.Transformer(32, 2, 2, 1, 64).encoder.layers)
    assert first.std().item() == pytest.approx((2 / (32 + 64)) ** 0.5, rel=0.05) and (first != second).any()


@pytest.mark.large
def test_transforms_work_through_a_block():
    layer = nn.TransformerEncoderLayer(4, 2, 3, dropout=0, activation="gelu", dtype="float64")
    checked = mg.testing.check_op(lambda x: layer(x, is_causal=True), normal(3, 2, 4))
    assert checked.skipped.keys() == {"values"}


def test_attention_under_autocast_gives_the_small_type():
    x = mg.ones((3, 4))
    with mg.autocast(mg.float16):
        results = attention(x, x, x), *nn.MultiheadAttention(4, 2)(x, x, x)
    assert [y.dtype for y in results] == [mg.float16] * 3


def test_a_block_takes_an_empty_batch():
    assert nn.TransformerEncoderLayer(4, 2, 3)(mg.ones((5, 0, 4))).shape == (5, 0, 4)


X = np.ones((3, 2, 4), np.float32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nn.Dropout(1.5), ValueError, "Dropout: .* from 0 to 1, not 1.5"),
        (lambda: F.dropout(X, np.nan, False), ValueError, "from 0 to 1, not nan"),
        (lambda: F.dropout([1, 2]), TypeError, "must be floats, not int64"),
        (lambda: F.dropout1d(X[None]), ValueError, r"dropout1d: .* not \(1, 3, 2, 4\)"),
        (lambda: F.embedding([0.0], X[0]), IndexError, "indices must be integers, not float32"),
        (lambda: F.embedding([0], X), ValueError, r"weight must be .* not \(3, 2, 4\)"),
        (lambda: nn.Embedding(3, 2, padding_idx=3), ValueError, "padding_idx 3 is out of range for 3"),
        (lambda: F.embedding([0], X[0], scale_grad_by_freq=True), NotImplementedError, "scale_grad_by_freq=True"),
        (lambda: F.one_hot([]), ValueError, "give num_classes"),
        (lambda: attention(X, X[..., :3], X), ValueError, r"not \(3, 2, 4\), \(3, 2, 3\) and"),
        (lambda: attention(X, X, X, [1, 0]), TypeError, "attn_mask must be booleans or floats, not int64"),
        (lambda: attention(X, X, X, X), ValueError, r"does not broadcast to the scores' \(3, 2, 2\)"),
        (lambda: attention(X, X[:2], X[:2], enable_gqa=True), ValueError, "3 query heads cannot share 2"),
        (lambda: nn.MultiheadAttention(4, 3), ValueError, "embed_dim 4 must be a positive multiple of num_heads 3"),
        (lambda: nn.MultiheadAttention(4, 2)(X, X[:, :1], X[:, :1]), ValueError, "one batch size"),
        (lambda: nn.MultiheadAttention(4, 2)(X, X, X, X[..., 0]), ValueError, r"padding_mask must have shape \(2, 3\)"),
        (lambda: nn.TransformerEncoderLayer(4, 2, activation="swish"), ValueError, "not 'swish'"),
    ],
)
def test_errors_name_the_fault(call, error, message):
    with pytest.raises(error, match=message):
        call()
