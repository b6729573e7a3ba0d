"""The numerics of finite differences, on plain NumPy functions."""

import numpy as np
import pytest

from differencing import differences
from hard_functions import ROUGH, SMOOTH, noise, printed

REAL_METHODS = ["central", "forward"]
SHAPES = [np.sin, np.tanh, np.exp, lambda z: 1 / (1 + z * z), lambda z: np.sqrt(1 + z * z)]


@pytest.mark.parametrize(
    ("method", "per_input", "tolerance"), [("central", 2, 1e-7), ("forward", 1, 1e-5)]
)
@pytest.mark.parametrize("name", SMOOTH)
def test_smooth_functions_need_only_the_check(name, method, per_input, tolerance):
    family = SMOOTH[name]
    for x in family.points(5):
        found = differences(family.black_box, x, method)
        assert family.error(x, found.slopes) < tolerance
        assert len(found.points) == per_input * x.size + 2


@pytest.mark.parametrize("name", ROUGH)
def test_rough_functions_are_right_to_one_percent(name):
    family, calls = ROUGH[name], []
    for x, method in zip(family.points(8), REAL_METHODS * 4, strict=True):
        found = differences(family.black_box, x, method)
        assert family.error(x, found.slopes) < 0.01
        calls.append(len(found.points) / x.size)
    assert np.mean(calls) < 20


def random_black_box(rng):
    """With a point, the size of a change that matters in each input, and the Jacobian in those."""
    inputs, results = rng.choice([1, 2, 4]), rng.choice([1, 3, 10])
    kind = rng.choice(["plain", "offset", "scaled", "tiny", "zero"], inputs)
    lengths = np.where(np.isin(kind, ["plain", "tiny"]), 1, 10 ** rng.uniform(-6, 6, inputs))
    lengths = np.where(kind == "zero", np.minimum(lengths, 1), lengths)
    origin = (kind == "offset") * lengths * 10 ** rng.uniform(1, 7, inputs)
    x = np.where(kind == "tiny", 10 ** rng.uniform(-30, -2, inputs), rng.uniform(0.5, 2, inputs))
    x = origin + lengths * x * rng.choice([-1, 1], inputs) * (kind != "zero")
    weights, shifts = 0.7 * rng.normal(size=(results, inputs)), rng.normal(size=results)
    shape, unit, digits = rng.choice(SHAPES), 10 ** rng.uniform(-8, 8), rng.integers(6, 11)

    def exact(x):
        return unit * shape(weights @ ((x - origin) / lengths) + shifts)

    rough = rng.choice(
        [
            exact,
            lambda x: printed(exact(x), f".{digits}g"),
            lambda x: exact(x) * (1 + 10.0**-digits * noise(x, results)),
            lambda x: exact(x).astype("f4"),
            lambda x: exact(x) + unit * 10.0 ** (16 - digits),
            lambda x: exact(origin + lengths * np.round((x - origin) / lengths, 6)),
        ]
    )
    jacobian = np.stack([1e40 * exact(x + 1e-40j * step).imag for step in np.diag(lengths)], 1)
    return rough, x, lengths, jacobian


@pytest.mark.parametrize("mode", [*REAL_METHODS, "jvp"])
def test_random_mixtures_of_scales_and_noise(mode):
    errors = []
    for seed in range(100):
        rng = np.random.default_rng([seed, len(mode)])
        function, x, lengths, jacobian = random_black_box(rng)
        if mode == "jvp":
            tangent = rng.normal(size=x.size)
            found = differences(function, x, tangent=tangent * lengths).slopes
            errors.append(
                abs(found - jacobian @ tangent).max() / (abs(jacobian) @ abs(tangent)).max()
            )
        else:
            found = differences(function, x, mode).slopes * lengths
            errors.append(abs(found - jacobian).max() / abs(jacobian).max())
    assert np.sum(np.less(errors, 0.01)) >= 97
    assert not np.greater(errors, 0.05).any()


def soft_threshold(x):
    return np.sign(x) * np.maximum(abs(x) - 0.01, 0)


@pytest.mark.parametrize(
    ("function", "x", "slope"),
    [
        pytest.param(lambda x: abs(x - 1) + 2 * x, 1, 2, id="a kink"),
        pytest.param(lambda x: np.maximum(x, 0), 0, 0.5, id="a kink at zero"),
        pytest.param(lambda x: printed(abs(x - 1) + 2 * x, ".7g"), 1, 2, id="a rounded kink"),
        pytest.param(lambda x: x**3, 0, 0, id="an inflection"),
        pytest.param(lambda x: 1 + x**3, 0, 0, id="one with an offset"),
        pytest.param(lambda x: np.maximum(x, 0) ** 2, 0, 0, id="a spline's end"),
        pytest.param(np.cos, np.pi, 0, id="a minimum"),
        pytest.param(lambda x: printed(np.cos(x), ".6g"), 0, 0, id="a rounded maximum"),
        pytest.param(lambda x: np.maximum(x - 1, 0), 1 - 1e-9, 0, id="the edge of a dead zone"),
        pytest.param(soft_threshold, 0, 0, id="a narrow dead zone"),
        pytest.param(soft_threshold, 1e-9, 0, id="a tiny value in one"),
        pytest.param(np.floor, 2.5, 0, id="a wide stair"),
        pytest.param(np.floor, 2 + 1e-9, 0, id="its edge"),
        pytest.param(np.tanh, 15, 0, id="saturation"),
        pytest.param(lambda x: np.sin(x) ** 2 + np.cos(x) ** 2 - 1, 0.7, 0, id="only rounding"),
        pytest.param(np.arctan, np.inf, 0, id="infinity"),
    ],
)
@pytest.mark.parametrize("method", REAL_METHODS)
def test_points_that_are_flat_or_not_smooth(function, x, slope, method):
    found = differences(function, x, method)
    np.testing.assert_allclose(found.slopes, slope, rtol=1e-3, atol=1e-7)


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (np.floor, 2),
        (np.sign, 0),
        (np.cbrt, 0),
        (lambda x: 1e-30 * np.floor(x), 3),
        (lambda x: np.floor(x[0]) + 1e3 * x[1], [2, 1]),
        (lambda x: noise(x), 1),
    ],
)
def test_no_steady_slope_is_nan(function, x):
    found = differences(function, x)
    assert np.isnan(found.slopes[0]).tolist() == [True] + [False] * (np.size(x) - 1)
    assert found.findings.unsteady[0].inputs.tolist() == [0]


def test_fine_stairs_are_noted_and_rounding_is_not():
    found = differences(np.floor, 1000.5)
    np.testing.assert_allclose(found.slopes, 1, 0.01)
    assert found.findings.stairs
    for function, x in (np.exp, 1e-30), (lambda x: 1e13 + x, 1), (np.tanh, 15), (soft_threshold, 0):
        assert not differences(function, x).findings.stairs


def test_a_peak_that_both_steps_pass_over():
    found = differences(lambda x: np.exp(-(((x[0] - 1) * 1e8) ** 2)) + x[1], [1 + 5e-9, 1])
    np.testing.assert_allclose(found.slopes, [[-1e8 * np.exp(-0.25), 1]], 1e-4)


def test_inputs_with_no_effect_share_two_calls():
    x = np.linspace(0.3, 1, 50)
    found = differences(lambda x: np.sin(x[:10]).sum(), x)
    np.testing.assert_allclose(found.slopes[0], np.cos(x) * (np.arange(50) < 10), atol=1e-8)
    assert len(found.points) == 2 * 50 + 2 + 2


@pytest.mark.parametrize("method", REAL_METHODS)
def test_small_slopes_beside_large_ones_in_float32(method):
    for x in np.random.default_rng(0).standard_normal((3, 100), np.float32):
        found = differences(lambda x: (x * x).sum(), x, method, dtype=np.float32)
        np.testing.assert_allclose(found.slopes[0], 2 * x, atol=0.02 * abs(x).max())


@pytest.mark.parametrize("tangent", [None, [1, -1, 1, -1, 1]])
def test_how_far_a_search_goes(tangent):
    x, bounds = np.array([-3, 1e-9, -1e-3, 0.5, 40]), (-3.01, 40)
    found = differences(
        lambda x: printed(np.sin(x / 4 + 1), ".7g"), x, bounds=bounds, tangent=tangent
    )
    slopes = np.cos(x / 4 + 1) / 4
    expected = np.diag(slopes) if tangent is None else slopes * tangent
    np.testing.assert_allclose(found.slopes, expected, 0.01)
    points = np.array(found.points)
    assert (np.sign(points) == np.sign(x)).all()
    assert (abs(points - x) <= 0.1000001 * np.maximum(abs(x), 1)).all()
    assert bounds[0] <= points.min() <= points.max() <= bounds[1]


def test_a_small_value_that_responds_moves_by_a_tenth_of_itself_at_most():
    found = differences(lambda x: printed(np.log(x), ".7g"), 1e-3)
    np.testing.assert_allclose(found.slopes, 1e3, 1e-3)
    assert abs(np.array(found.points) - 1e-3).max() <= 1.000001e-4


def test_a_step_is_not_checked_and_with_a_scale_not_searched_for():
    x = np.array([0.5, 1e-20])
    assert len(differences(np.exp, x[:1], step=1e-3).points) == 2
    np.testing.assert_allclose(differences(np.exp, x, step=1e-5).slopes, np.diag(np.exp(x)), 1e-8)
    assert len(differences(np.floor, x, step=1e-5, scale=1).points) == 4


def test_a_scale_alone_says_where_the_search_starts():
    def date(t):
        return np.sin(t - 2.46e6)

    assert len(differences(date, 2460001, scale=1).points) == 4
    np.testing.assert_allclose(differences(date, 2460001, scale=1e7).slopes, np.cos(1), 1e-4)


def test_forward_differences_work_where_a_domain_begins():
    found = differences(lambda x: np.where(x < 1, np.nan, x * x), 1, "forward")
    np.testing.assert_allclose(found.slopes, 2, 1e-8)


@pytest.mark.parametrize(
    ("function", "x", "is_contradicted"),
    [
        (lambda x: abs(x) * x, [0.5, 1.5], True),
        (lambda x: abs(x) * x, 1e-9, True),
        (lambda x: x + 0.01 * x.real, 1, True),
        (lambda x: np.where(x.real < 0, -x, x), [0, 1], False),
        (lambda x: x * x + 1e-6 * noise(x.real), [1, 2], False),
        (lambda x: np.exp(x) - 1 + x, 1e-20, False),
        (lambda x: np.sin(x - 2.46e6), 2460001, False),
    ],
)
def test_only_a_steady_real_slope_contradicts_complex_steps(function, x, is_contradicted):
    assert bool(differences(function, x, "complex").findings.contradiction) == is_contradicted
