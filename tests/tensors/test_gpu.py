"""The GPU against the CPU. `make test-gpu` runs these on a real one; otherwise they run on the stand-in for CuPy."""

import copy
import io
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from ops import test_complex_table as complex_table
from ops.test_op_table import PUBLIC, each, each_function_once, outcome, parts, to_second_order, types

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn, optim


def assert_agree(ours, expected, device, tolerance=2e-4):
    """Kernels differ from NumPy's in rounding and in the order of sums."""
    for a, b in zip(ours, expected, strict=True):
        assert (a.device, a.shape, a.dtype) == (device, b.shape, b.dtype)
        if a.dtype.kind in "fcV":
            bound = 1e-10 if a.dtype in (np.float64, np.complex128) else tolerance
            assert_allclose(a.numpy().astype(complex), b.numpy().astype(complex), rtol=bound, atol=bound / 10)
        else:
            assert_array_equal(a.numpy(), b.numpy())


def leaves(arrays, device):
    return [mg.tensor(x, device=device, requires_grad=x.dtype.kind == "f") for x in arrays]


def data(*shape, device="cpu"):
    return mg.tensor(np.random.default_rng(0).normal(size=shape), mg.float32, device=device)


def on_both(function, gpu, **options):
    results = []
    for device in gpu, "cpu":
        mg.random.seed(0)
        results.append(function(device))
    assert_agree(*results, gpu, **options)


def fits_a_gpu(case):
    return case.inputs and "quantized" not in case.name


@each_function_once(fits_a_gpu)
def test_the_table_of_ops(case, gpu):
    for dtype in types(case):
        run = case._replace(differentiable=case.differentiable and dtype == "float32")
        on_both(lambda device: to_second_order(run, leaves(case.arrays(dtype), device)), gpu)  # noqa: B023


@complex_table.each(lambda case: case.name.startswith(("fft", "scatter", "take", "linalg.solve")))
def test_the_table_in_complex_numbers(case, gpu):
    def computed(device):
        tensors = [mg.tensor(x, device=device, requires_grad=x.dtype.kind in "fc") for x in case.arrays("complex128")]
        results = complex_table.parts(complex_table.function_of(case)(*tensors))
        total = sum((mg.sin(y.real) + y.imag**2).sum() for y in results if y.requires_grad)
        return [*results, *mg.gradients(total, [x for x in tensors if x.requires_grad], zeros=True)]

    on_both(computed, gpu)


@pytest.mark.large
@each(lambda case: fits_a_gpu(case) and case.fixed_size and case.name.split()[0] in PUBLIC)
def test_the_table_under_jit(case, gpu):
    step = mg.jit(lambda *inputs: [y.detach() for y in outcome(case, *inputs)], strict=True)
    arrays = case.arrays(types(case)[0])
    step(*leaves([x * 1.01 if x.dtype.kind == "f" else x for x in arrays], gpu))
    assert_agree(step(*leaves(arrays, gpu)), outcome(case, *leaves(arrays, "cpu")), gpu)
    if "only a whole call" not in step.explain():  # as with a loop, or a case that is not closed
        assert "CUDA graph" in step.explain()


@each_function_once(lambda case: len(case.inputs) > 1 and case.name.split()[0] in PUBLIC)
def test_numpy_operands_follow_a_tensor_to_its_device(case, gpu):
    arrays = case.arrays(types(case)[0])
    for chosen in 0, len(arrays) - 1:
        given = [[leaves([x], each)[0] if at == chosen else x for at, x in enumerate(arrays)] for each in (gpu, "cpu")]
        for ours, expected in zip(*[parts(case.function(*inputs)) for inputs in given], strict=True):
            assert_agree([ours], [expected], ours.device)


def test_creation(gpu):
    def made(device):
        x = data(2, 3, device=device)
        return [
            *[make((2, 3), device=device) for make in (mg.zeros, mg.ones)],
            *[make([1, 2], device=device) for make in (mg.Tensor, mg.tensor, mg.asarray)],
            *[mg.full(2, value, device=device) for value in (1.5, mg.ones(2))],
            *[make(3, device=device) for make in (mg.arange, mg.eye)],
            *[mg.linspace(start, 1, 3, device=device) for start in (0, mg.zeros(2))],
            *[mg.zeros_like(x), mg.ones_like(x, int), mg.full_like(x, 2), mg.tensor(x), mg.asarray(x), x.copy()],
            *[mg.zeros_like(mg.ones(2), device=device), mg.asarray(mg.ones(2), device=device)],
        ]

    on_both(made, gpu)
    x = mg.ones(2, device=gpu, requires_grad=True)
    assert x.is_leaf and x.to(gpu) is x
    assert {mg.zeros_like(x, device="cpu").device, mg.tensor(x, device="cpu").device} == {"cpu"}
    assert {mg.ones(1, device=name).device for name in ("auto", "cuda")} == {"cuda:0"}
    with pytest.raises(ValueError, match="copy=False"):
        mg.asarray(np.ones(2), device=gpu, copy=False)


def test_the_gradient_comes_back_through_a_move(gpu):
    x, scale = mg.tensor([1.0, 2.0], requires_grad=True), mg.tensor(2.0, requires_grad=True)
    first, for_scale = mg.gradients((scale * x.to(gpu) ** 3).to("cpu").sum(), [x, scale], create_graph=True)
    first.sum().backward()
    assert_agree([first, for_scale, x.grad], [mg.tensor(v) for v in ([6.0, 24.0], 9.0, [12.0, 24.0])], "cpu")


def test_mixing_devices_names_both(gpu):
    x, y = mg.ones(2, device=gpu), mg.ones(2)
    for attempt in (
        lambda: x + y,
        lambda: y @ x,
        lambda: mg.stack([x, y]),
        lambda: x.__setitem__(..., y),
        lambda: y.__setitem__(0, x[0]),
        lambda: mg.zeros(()).__iadd__(x[0]),
        lambda: setattr(x, "grad", y),
        lambda: nn.Linear(2, 2)(x),
        lambda: mg.jit(lambda a, b: a * b)(x, y),
    ):
        with pytest.raises(ValueError, match=f"different devices, (cpu and {gpu}|{gpu} and cpu)"):
            attempt()
    x[...] = mg.tensor(3.0)
    assert (x.device, y.device, x.tolist()) == (gpu, "cpu", [3, 3])


def test_values_leave_and_return(gpu):
    x = nn.Parameter(mg.tensor([1.0, 2.0], device=gpu))
    x.sum().backward()
    assert repr(x) == f"Parameter([1., 2.], device='{gpu}', requires_grad=True)"
    assert (x.numpy().tolist(), x.tolist(), x[0].item(), f"{x[1]:.1f}") == ([1, 2], [1, 2], 1, "2.0")
    for again in pickle.loads(pickle.dumps(x)), copy.deepcopy(x):
        assert type(again) is nn.Parameter and again.requires_grad
        assert_agree([again, again.grad], [x, x.grad], gpu)
    import cupy

    assert x.__dlpack_device__() == (2, int(gpu[5:]))
    assert_agree([mg.tensor(cupy.from_dlpack(x.detach()))], [x], gpu)


def test_small_types(gpu):
    def computed(device):
        x = data(4, 6, device=device).astype(mg.bfloat16).requires_grad_()
        y = F.dropout(mg.where(x > 0, x, 0.5)) @ x.T
        return [y, mg.sort(x).values, *mg.gradients(F.relu(y[[0, 0, 2]]).sum(), x)]

    on_both(computed, gpu, tolerance=0.1)
    for attempt in lambda: data(2, device=gpu).astype(mg.qint8(1)), lambda: data(2).astype(mg.qint8(1)).to(gpu):
        with pytest.raises(ValueError, match="keep them on the CPU"):
            attempt()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_scatter_max_is_exact(dtype, gpu):
    x = np.array([-np.nan, -2, -0.1, -np.inf, 1, 0], dtype)
    indices, values = np.array([0, 1, 1, 2, 3, 4, 4, 5]), np.array([1, -1.1, -3, -1, 0.1, -np.nan, 2, 1e-42], dtype)
    found = mg.scatter_max(mg.tensor(x, device=gpu), indices, values, 0)
    assert_array_equal(found.numpy(), np.array([np.nan, -1.1, -0.1, 0.1, np.nan, 1e-42], dtype), strict=True)


def test_bad_values_raise(gpu):
    singular = mg.ones((2, 2), device=gpu)
    for attempt in mg.linalg.inv, lambda a: mg.linalg.solve(a, a), lambda a: mg.linalg.cholesky(-a):
        with pytest.raises(np.linalg.LinAlgError):
            attempt(singular)
    with pytest.raises(IndexError, match="2 is out of range"):
        singular[[0, 2]]


def test_random_numbers_are_the_same(gpu):
    def drawn(device):
        r, x = mg.random, data(3, 4, device=device)
        return [
            *[draw(size=(2, 5), device=device) for draw in (r.uniform, r.normal, r.bernoulli)],
            *[r.randint(-5, 2**62, 9, device=device), r.permutation(9, device=device), r.permutation(x)],
            *[r.normal(x), r.uniform(0, x), r.bernoulli(x), r.categorical(x), F.dropout(x), mg.vmap(F.dropout)(x)],
        ]

    on_both(drawn, gpu)


@pytest.mark.parametrize("name", [name for name in nn.init.__all__ if name.endswith("_")])
def test_initialisation_is_the_same(name, gpu):
    shape, extra = (4, 2, 3) if name == "dirac_" else (4, 3), [0.5] * (name in ("constant_", "sparse_"))
    on_both(lambda device: [getattr(nn.init, name)(mg.zeros(shape, device=device), *extra)], gpu, tolerance=0)


LAYERS = {
    "Linear": (4, 3),
    "Conv1d": (2, 3, 2),
    "ConvTranspose1d": (2, 3, 2),
    "BatchNorm1d": (2,),
    "InstanceNorm1d": (2, 1e-5, 0.1, True, True),
    "LayerNorm": (4,),
    "RMSNorm": (4,),
    "GroupNorm": (1, 2),
    "PReLU": (2,),
    "RNN": (4, 3),
    "GRU": (4, 3),
    "LSTM": (4, 3, 2, True, False, 0.5, True, 2),
    "TransformerEncoderLayer": (4, 2, 8),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers(name, gpu):
    def used(device):
        layer = getattr(nn, name)(*LAYERS[name], device=device)
        y = parts(layer(data(3, 2, 4, device=device)))[0]
        mg.sin(y).sum().backward()
        return [y, *layer.state_dict().values(), *[p.grad for p in layer.parameters()]]

    on_both(used, gpu)


def network():
    front = nn.Embedding(5, 4), nn.Conv1d(3, 4, 2), nn.BatchNorm1d(4), nn.ReLU(), nn.MaxPool1d(2), nn.Flatten()
    return nn.Sequential(*front, nn.Dropout(0.1), nn.Linear(4, 3))


TOKENS = np.random.default_rng(0).integers(0, 5, (16, 3))
LABELS = TOKENS[:, 0] % 3


def test_a_module_moves_with_its_gradients_and_buffers(gpu):
    model = network()
    model(TOKENS).sum().backward()
    own = [*model.parameters(), *model.buffers()]
    before = [x.copy() for x in (*own, *[p.grad for p in model.parameters()])]
    for device in gpu, "cpu":
        assert model.to(device) is model
        assert all(a is b for a, b in zip(own, [*model.parameters(), *model.buffers()], strict=True))
        assert_agree([*own, *[p.grad for p in model.parameters()]], before, device, tolerance=0)
        assert all(p.is_leaf and p.requires_grad for p in model.parameters())


def trainer(device, name="AdamW", scaled=False):
    model = network().to(device)
    optimizer = getattr(optim, name)(model.parameters(), 0.01, **{"SGD": {"momentum": 0.9}}.get(name, {}))
    scaler = optim.GradScaler(enabled=scaled)

    def step(x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        return loss

    return model, optimizer, step


@pytest.mark.parametrize(("name", "scaled"), [("SGD", False), ("AdamW", True), ("RMSprop", False), ("Adagrad", False)])
@pytest.mark.parametrize("jitted", [False, True])
@pytest.mark.sampled(2)
def test_training(name, scaled, jitted, gpu):
    def trained(device):
        model, optimizer, step = trainer(device, name, scaled)
        model[1].bias.requires_grad = False  # batch norm leaves it a gradient of mere rounding
        step = mg.jit(step, strict=True) if jitted and device == gpu else step
        dataset = mg.data.TensorDataset(*[mg.tensor(x, device=device) for x in (TOKENS, LABELS)])
        schedule, losses = optim.lr_scheduler.ExponentialLR(optimizer, 0.9), []
        for _ in range(3):
            losses += [step(x, y) for x, y in mg.data.DataLoader(dataset, 8, shuffle=True)]
            schedule.step()
        if jitted and device == gpu:
            assert "CUDA graphs" in step.explain()
        return [*losses, *model.state_dict().values()]

    on_both(trained, gpu, tolerance=2e-3)


def test_lbfgs(gpu):
    def solved(device):
        w = nn.Parameter(data(3, device=device).astype(float))
        optimizer = optim.LBFGS([w], max_iter=4, line_search_fn="strong_wolfe")

        def closure():
            optimizer.zero_grad()
            (loss := mg.cosh(w - 1).sum()).backward()
            return loss

        optimizer.step(closure), optimizer.load_state_dict(optimizer.state_dict()), optimizer.step(closure)
        return [w]

    on_both(solved, gpu)


def test_a_checkpoint_moves_between_devices(gpu):
    def resumed(device):
        model, optimizer, step = trainer("cpu" if device == gpu else gpu, "SGD")
        step(TOKENS, LABELS)
        mg.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
        *holders, step = trainer(device, "SGD")
        for holder, saved in zip(holders, mg.load(io.BytesIO(file.getvalue()))):
            holder.load_state_dict(saved)
        return [step(TOKENS, LABELS), *holders[0].parameters()]

    on_both(resumed, gpu)


def test_transforms(gpu):
    def transformed(device):
        layer, x = nn.Linear(3, 3, device=device), data(2, 3, device=device)

        def f(row):
            return F.cross_entropy(mg.tanh(layer(row))[None], [1])

        with mg.detect_anomaly(), mg.profile():
            kept = mg.gradients(mg.checkpoint(lambda x: F.dropout(layer(x)), x).sum(), layer.weight)
        return [mg.vmap(mg.grad(f))(x), mg.hessian(f)(x[0]), *mg.jvp(layer, (x,), (x,)), *kept]

    on_both(transformed, gpu)


def test_gradcheck(gpu):
    class Wrong(mg.Op):
        def forward(self, x):
            return np.sin(x)

        def backward(self, grad, out, x):
            return grad * np.sin(x)

    layer, x = nn.Linear(3, 2, device=gpu), data(2, 3, device=gpu)
    assert mg.gradcheck(layer, x.numpy())
    assert mg.gradcheck(mg.tanh, x[0].astype(float), order=2)
    assert mg.gradcheck(lambda x: 2 * Wrong()(x), x[0].astype(float), raises=False).op == "Wrong"
    assert_allclose(mg.numeric_gradient(lambda x: (x * x).sum(), x)[0], 2 * x.numpy(), rtol=1e-3)


def test_check_op_runs_the_op_where_its_inputs_are(gpu):
    factor = data(3, device=gpu)
    assert "jit" in mg.testing.check_op(lambda x: x * factor, data(3, device=gpu).astype(float)).passed


def test_numpy_arrays_can_stand_for_parameters(gpu):
    layer = nn.Linear(2, 1, device=gpu)
    nn.utils.vector_to_parameters(np.array([1, 2, 3], np.float32), layer.parameters())
    assert (layer.weight.device, layer.weight.tolist()) == (gpu, [[1, 2]])
    assert mg.functional_call(layer, {"bias": np.zeros(1, np.float32)}, mg.ones(2, device=gpu)).tolist() == [3]


def test_an_optimizers_state_follows_when_it_is_loaded_again(gpu):
    def trained(device):
        layer = nn.Linear(3, 2)
        optimizer = optim.Adam(layer.parameters(), 0.1)
        for place in "cpu", device:
            layer.to(place).zero_grad()
            optimizer.load_state_dict(optimizer.state_dict())
            (layer(data(3, device=place)) ** 2).sum().backward()
            optimizer.step()
        return list(layer.parameters())

    on_both(trained, gpu)


def test_a_graph_of_a_model_on_the_gpu_runs_on_the_cpu(gpu):
    model, x = network().to(gpu).eval(), mg.tensor(TOKENS, device=gpu)
    graph = mg.Graph.trace(lambda x: model(x.to(gpu)) + mg.arange(3, device=gpu), x)
    graph.save(file := io.BytesIO())
    (result,) = mg.Graph.load(io.BytesIO(file.getvalue())).run(x).values()
    assert_allclose(result, model(x).numpy() + np.arange(3), rtol=1e-4, atol=1e-5)


def test_a_fault_under_jit_changes_no_state(gpu):
    model, _, step = trainer(gpu)
    step = mg.jit(step, strict=True)
    for _ in range(3):
        step(TOKENS, LABELS)
    before, position = model.state_dict(), mg.random.get_state()
    for tokens, labels in (TOKENS + 1, LABELS), (TOKENS, LABELS + 1):
        with pytest.raises(IndexError, match="out of range"):
            step(tokens, labels)
    assert_agree(model.state_dict().values(), before.values(), gpu, tolerance=0)
    assert mg.random.get_state() == position
    assert step(TOKENS, LABELS).item() > 0
    loss, logits = mg.jit(F.cross_entropy, strict=True), data(16, 3, device=gpu)
    loss(logits, LABELS)
    with pytest.raises(IndexError, match="label 3 is out of range"):
        loss(logits, LABELS + 1)


def sums_of_sines(x):
    total, steps = mg.scan(lambda total, row: (mg.sin(total + row), total), x[0], x)
    grown = mg.while_loop(lambda y: (y * y).sum() < 100, lambda y: 2 * y + 1, total)
    return mg.cond(x.sum() > 0, mg.sum, mg.mean, grown * steps)


def sorts_in_a_loop(x):
    return mg.scan(lambda total, row: (mg.sort(total * row).values, None), x[0], x)[0].sum()


def spectrum(x):
    return (abs(mg.fft.rfft(x)) ** 2).sum()


def with_a_branch(x):
    y = mg.tanh(x @ x.T)
    return y.sum() if x.sum().item() > 0 else y.max()


@pytest.mark.parametrize("function", [sums_of_sines, sorts_in_a_loop, spectrum, with_a_branch])
def test_what_cannot_be_captured_runs_op_by_op(function, gpu):
    def computed(device):
        run = mg.jit(mg.value_and_grad(function), strict=True) if device == gpu else mg.value_and_grad(function)
        return [y for shift in (1, 2, -1, 0.5) for y in run(data(4, 3, device=device) + shift)]

    on_both(computed, gpu)


def test_jit_follows_a_model_that_moves_and_keeps_its_results(gpu):
    layer = nn.Linear(3, 2)
    forward = mg.jit(lambda x: mg.tanh(layer(x)), strict=True)
    for device in "cpu", gpu, "cpu", gpu:
        layer.to(device)
        inputs = [data(4, 3, device=device) * scale for scale in (1, 2, 3)]
        results, expected = [forward(x) for x in inputs], [mg.tanh(layer(x)) for x in inputs]
        assert_agree(results, expected, device)
        assert_agree(*[mg.gradients(each[1].sum(), layer.weight) for each in (results, expected)], device)
