"""Random numbers, against SplitMix64 in Python integers and SciPy's distributions."""

import pickle
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import minigrad as mg

WORD = 2**64
N = 20_000
UNLIKELY = 1e-3  # the seeds are fixed, so no run is unlucky


@pytest.fixture
def rng():
    return mg.random.default_rng(0)


def mix(z):
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % WORD
    z = (z ^ z >> 27) * 0x94D049BB133111EB % WORD
    return z ^ z >> 31


def splitmix64(seed, count):
    return [mix((mix(seed) + i * 0x9E3779B97F4A7C15) % WORD) for i in range(1, count + 1)]


def test_seed_zero_gives_the_published_numbers(rng):
    published = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    assert rng.randint(0, WORD, 3, dtype=mg.uint64).tolist() == published == splitmix64(0, 3)


@pytest.mark.parametrize("seed", [0, 1, 12345, WORD - 1])
@pytest.mark.parametrize(("dtype", "digits"), [(mg.float16, 11), (mg.float32, 24), (mg.float64, 53)])
def test_uniform_is_the_top_bits_however_the_draws_are_split(seed, dtype, digits):
    rng = mg.random.default_rng(seed)
    parts = [rng.uniform(size=size, dtype=dtype) for size in (None, 0, (2, 3), 5)]
    assert [part.dtype for part in parts] == [dtype] * 4
    expected = [(bits >> 64 - digits) / 2**digits for bits in splitmix64(seed, 12)]
    assert [x for part in parts for x in part.ravel().tolist()] == expected


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [
        (0, 10, mg.int64),
        (7, 8, mg.int32),
        (-128, 128, mg.int8),
        (-(2**63), 2**63, mg.int64),
        (-(2**62), 2**63 - 12345, mg.int64),
        (3, WORD - 4, mg.uint64),
    ],
)
def test_randint_scales_a_128_bit_fraction_exactly(rng, low, high, dtype):
    bits = splitmix64(0, 400)
    expected = [low + (upper * WORD + lower) * (high - low) // WORD**2 for upper, lower in zip(bits, bits[200:])]
    assert_array_equal(rng.randint(low, high, 200, dtype=dtype).numpy(), np.array(expected, dtype), strict=True)


@pytest.mark.parametrize("dtype", [mg.float16, mg.float32, mg.float64])
@pytest.mark.parametrize(("name", "reference"), [("uniform", stats.uniform(-2, 5)), ("normal", stats.norm(-2, 3))])
def test_continuous_distributions(rng, name, reference, dtype):
    draws = getattr(rng, name)(-2, 3, N, dtype=dtype).numpy()
    assert draws.dtype == dtype
    draws = draws.astype(float)
    assert stats.kstest(draws, reference.cdf).pvalue > UNLIKELY
    assert stats.pearsonr(draws[1:], draws[:-1]).pvalue > UNLIKELY


def test_randint_is_even(rng):
    assert stats.chisquare(np.bincount(rng.randint(7, size=N).numpy(), minlength=7)).pvalue > UNLIKELY


def test_bernoulli(rng):
    never, sometimes, always = rng.bernoulli([0, 0.3, 1], (N, 3)).sum(axis=0).tolist()
    assert (never, always) == (0, N)
    assert stats.binomtest(sometimes, N, 0.3).pvalue > UNLIKELY


def test_categorical_follows_the_softmax_of_each_row(rng):
    logits = np.array([[0, 1, 2, -np.inf], [1001, 1000, 1000, -np.inf]])
    for draws, row in zip(rng.categorical(logits, (N, 2)).numpy().T, logits, strict=True):
        assert stats.chisquare(np.bincount(draws), N * special.softmax(row[:3])).pvalue > UNLIKELY


def test_all_permutations_are_equally_likely(rng):
    counts = Counter(tuple(rng.permutation(3).tolist()) for _ in range(600))
    assert [sorted(order) for order in counts] == [[0, 1, 2]] * 6
    assert stats.chisquare(list(counts.values())).pvalue > UNLIKELY


def test_permutation_of_an_array_moves_whole_rows(rng):
    rows = np.arange(40).reshape(20, 2).tolist()
    shuffled = rng.permutation(rows).tolist()
    assert shuffled != rows == sorted(shuffled)


def test_default_types_and_shapes(rng):
    draws = [rng.uniform(), rng.normal(), rng.randint(2), rng.bernoulli(), rng.categorical([0.0, 1.0])]
    assert [x.dtype for x in draws] == [np.float32, np.float32, np.int64, np.bool_, np.int64]
    assert {x.shape for x in draws} == {()}
    wide = rng.normal(np.zeros((2, 1)), mg.ones(3))
    assert (wide.shape, wide.dtype) == ((2, 3), np.float64)


def test_the_range_of_uniform_need_not_fit_the_type_of_its_bounds(rng):
    draws = rng.uniform(np.array([-100], np.int8), np.array([100], np.int8), N)
    assert stats.kstest(draws.numpy(), stats.uniform(-100, 200).cdf).pvalue > UNLIKELY
    draws = rng.uniform(-6e4, 6e4, N, dtype=mg.float16)
    assert stats.kstest(draws.numpy().astype(float), stats.uniform(-6e4, 12e4).cdf).pvalue > UNLIKELY


def test_normal_is_differentiable_in_both_settings(rng):
    loc, scale = mg.tensor([1.0, -1.0], requires_grad=True), mg.tensor(2.0, requires_grad=True)
    draws = rng.normal(loc, scale, (5, 2))
    draws.sum().backward()
    assert loc.grad.tolist() == [5, 5]
    assert_allclose(scale.grad.item(), ((draws.numpy() - loc.numpy()) / 2).sum(), rtol=1e-5)


def test_a_saved_state_replays_the_stream(rng):
    rng.normal(size=3)
    state, twin = rng.get_state(), pickle.loads(pickle.dumps(rng))
    expected = rng.normal(size=4).tolist()
    assert twin.normal(size=4).tolist() == expected != rng.normal(size=4).tolist()
    for saved in (state, state.numpy(), pickle.loads(pickle.dumps(state))):
        rng.set_state(saved)
        assert rng.normal(size=4).tolist() == expected


@pytest.mark.parametrize(
    "draw",
    [
        lambda: mg.random.uniform(-1.3, 2.1, 999),
        lambda: mg.random.normal(0.1, 1.7, 999),
        lambda: mg.random.randint(-5, 1000, 999),
        lambda: mg.random.bernoulli(0.3, 999),
        lambda: mg.random.permutation(999),
        lambda: mg.random.categorical([0.0, 1.0, 2.0], 999),
    ],
)
def test_jit_draws_the_same_numbers(draw):
    def sample(function):
        mg.random.seed(0)
        return np.array([function().numpy() for _ in range(4)])

    assert_array_equal(sample(mg.jit(draw, strict=True)), sample(draw), strict=True)


def test_streams_are_separate(rng):
    mg.random.seed(0)
    assert rng.uniform(size=4).tolist() == mg.random.uniform(size=4).tolist()
    first, second = (mg.random.default_rng(seed).uniform(size=N).numpy() for seed in (1, 2))
    assert stats.pearsonr(first, second).pvalue > UNLIKELY
    assert mg.random.default_rng().get_state().item() != mg.random.default_rng().get_state().item()


def test_threads_never_draw_the_same_numbers(rng):
    with ThreadPoolExecutor(4) as pool:
        draws = list(pool.map(lambda _: rng.uniform(dtype=mg.float64).item(), range(1000)))
    assert sorted(draws) == sorted((bits >> 11) / 2**53 for bits in splitmix64(0, 1000))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda rng: rng.seed(-1), ValueError, "seed.*-1"),
        (lambda rng: rng.seed(1.5), TypeError, "seed.*1.5"),
        (lambda rng: rng.set_state([1, 2]), ValueError, "set_state.*uint64"),
        (lambda rng: rng.uniform(size=-1), ValueError, "uniform.*negative"),
        (lambda rng: rng.uniform(size=2.0), TypeError, "uniform.*integer"),
        (lambda rng: rng.uniform(dtype=mg.int32), TypeError, "uniform.*int32"),
        (lambda rng: rng.normal(mg.zeros(3), size=2), ValueError, r"normal.*\(3,\).*\(2,\)"),
        (lambda rng: rng.normal(0, -1), ValueError, "normal.*negative"),
        (lambda rng: rng.normal(0, [1, -1]), ValueError, "normal.*negative"),
        (lambda rng: rng.randint(3, 3), ValueError, "randint.*empty"),
        (lambda rng: rng.randint(257, dtype=mg.uint8), ValueError, "randint.*uint8"),
        (lambda rng: rng.randint(2.5), TypeError, "randint.*2.5"),
        (lambda rng: rng.randint(2, dtype=mg.float32), TypeError, "randint.*float32"),
        (lambda rng: rng.bernoulli(1.5), ValueError, "bernoulli.*1.5"),
        (lambda rng: rng.bernoulli([0.5, 1.5]), ValueError, "bernoulli.*1.5"),
        (lambda rng: rng.permutation(-1), ValueError, "permutation.*negative"),
        (lambda rng: rng.categorical(mg.zeros((2, 0))), ValueError, "categorical.*no classes"),
    ],
)
def test_bad_arguments_raise_and_draw_nothing(rng, call, error, message):
    before = rng.get_state().item()
    with pytest.raises(error, match=message):
        call(rng)
    assert rng.get_state().item() == before


@pytest.mark.parametrize("dtype", [mg.bfloat16, mg.float16, mg.float32, mg.float64], ids=str)
@pytest.mark.parametrize(("low", "high"), [(1, 2), (1000, 1001), (-1001, -1000), (0.6, 0.7), (1, 1 + 2**-50), (2, 1)])
def test_uniform_never_reaches_its_upper_bound(dtype, low, high):
    def draw(low, high):
        mg.random.seed(0)
        return mg.random.uniform(low, high, N, dtype=dtype)

    wide = np.promote_types(dtype, np.float32)
    plain = (draw(0, 1).numpy().astype(wide) * (high - low) + low).astype(dtype)
    draws, compiled = draw(low, high).numpy(), mg.jit(draw, strict=True)
    assert (np.sign(high - low) * (high - draws.astype(float)) > 0).all()
    kept = plain != np.array(high, dtype)
    assert_array_equal(draws[kept], plain[kept])
    for _ in range(2):
        assert_array_equal(compiled(float(low), float(high)).numpy(), draws, strict=True)


def test_uniform_spans_more_than_its_type_can_hold(rng):
    assert stats.kstest(rng.uniform(-3e38, 3e38, N).numpy() / 3e38, stats.uniform(-1, 2).cdf).pvalue > UNLIKELY


def test_uniform_stays_below_bounds_that_are_tensors_and_keeps_their_gradient():
    low, high = (mg.tensor(x, mg.bfloat16, requires_grad=True) for x in ([1, 128, 3], [2, 129, 3]))
    draws = mg.random.default_rng(0).uniform(low, high, (N, 3))
    assert draws.max(0).tolist() == [2 - 2**-7, 128, 3]
    assert_allclose([x.tolist() for x in mg.gradients(draws.mean(0).sum(), [low, high])], 0.5, atol=0.02)
    assert mg.nn.init.uniform_(mg.zeros(N, mg.bfloat16), 1, 2).max() < 2
