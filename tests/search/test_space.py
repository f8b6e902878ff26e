import json
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from cookoff import make_sampler
from cookoff.search.space import Range, parse_space


class GlobalSeedDistribution:
    def sample(self):
        return random.random() + np.random.rand()


class RandomStateDistribution:
    def sample(self, random_state=None):
        return np.float32(random_state.rand())


def make_notations():
    from hyperopt import hp
    from optuna import distributions

    return {
        "list": (["a", None, 3], lambda v: v in ("a", None, 3)),
        "array": (np.arange(3), lambda v: type(v) is int),
        "uniform": (("uniform", 1, 2), lambda v: type(v) is float and 1 <= v <= 2),
        "log": (("log_uniform", 1e-3, 1), lambda v: 1e-3 <= v <= 1),
        "int": (("int", 2, 4), lambda v: type(v) is int and 2 <= v <= 4),
        "logint": (("logint", 1, 100), lambda v: type(v) is int and 1 <= v <= 100),
        "scipy": (stats.loguniform(1, 10), lambda v: 1 <= v <= 10),
        "scipy int": (stats.randint(3, 6), lambda v: type(v) is int and 3 <= v < 6),
        "scipy new": (stats.Uniform(a=5, b=6), lambda v: 5 <= v <= 6),
        "optuna": (distributions.FloatDistribution(1, 9, log=True), lambda v: 1 <= v <= 9),
        "optuna step": (distributions.IntDistribution(0, 10, step=5), lambda v: v in (0, 5, 10)),
        "optuna choice": (distributions.CategoricalDistribution(["x", "y"]), lambda v: v in "xy"),
        "hyperopt": (hp.uniform("h", 2, 3), lambda v: 2 <= v <= 3),
        "hyperopt int": (hp.randint("i", 5), lambda v: type(v) is int and 0 <= v < 5),
        "hyperopt choice": (hp.choice("c", [1, "b"]), lambda v: v in (1, "b")),
        "global": (GlobalSeedDistribution(), lambda v: 0 <= v <= 2),
        "seeded": (RandomStateDistribution(), lambda v: type(v) is float),
    }


@pytest.mark.parametrize("kind", ["random", "sobol"])
def test_every_notation_gives_json_values_that_depend_only_on_seed_and_trial(kind):
    notations = make_notations()
    space = {name: values for name, (values, _) in notations.items()}
    forwards, backwards = make_sampler(space, 1, kind), make_sampler(space, 1, kind)
    numbers, state = [*range(12), 300], random.getstate()
    samples = [forwards.settings(trial) for trial in numbers]
    assert samples[::-1] == [backwards.settings(trial) for trial in reversed(numbers)]
    assert samples[0] != make_sampler(space, 2, kind).settings(0)
    assert json.loads(json.dumps(samples)) == samples
    assert random.getstate() == state
    for name, (_, is_valid) in notations.items():
        assert all(is_valid(params[name]) for params in samples), name
        assert len({params[name] for params in samples}) > 1, name


@given(st.integers(1, 50), st.integers(0, 50), st.booleans())
def test_integer_range_includes_both_bounds(low, width, log):
    dimension = Range(low, low + width, log, integer=True)
    assert (dimension.get_value(0), dimension.get_value(1)) == (low, low + width)


def test_log_range_is_uniform_in_the_logarithm():
    assert Range(0.01, 100, log=True).get_value(0.25) == pytest.approx(0.1)


@pytest.mark.parametrize("kind", ["random", "sobol", "tpe"])
def test_grid_is_sampled_without_replacement(kind):
    sampler = make_sampler([{"a": [1, 2, 3], "b": ["x", "y"]}, {"c": [0, 1]}], 0, kind)
    assert len({repr(sampler.settings(trial)) for trial in range(8)}) == sampler.space.size == 8


def test_sobol_puts_one_point_in_each_stratum():
    sampler = make_sampler({"a": ("uniform", 0, 16)}, 0, "sobol")
    assert sorted(int(sampler.settings(trial)["a"]) for trial in range(16)) == list(range(16))


def test_tpe_moves_towards_low_losses_and_can_be_restored():
    space = {"a": ("uniform", 0, 1), "b": [(1, 2), (3,)]}
    sampler, resumed, errors = make_sampler(space, 0, "tpe"), make_sampler(space, 0, "tpe"), []
    for trial in range(40):
        errors.append(abs(sampler.settings(trial)["a"] - 0.9))
        sampler.observe(trial, errors[-1])
    assert np.median(errors[20:]) < 0.15
    assert resumed.restore(30, sampler.get_state(30)) == sampler.settings(30)


@pytest.mark.parametrize(
    "values",
    [
        5,
        "rbf",
        None,
        {1, 2},
        [],
        (0.1, 0.9),
        ("unifrom", 0, 1),
        ("uniform", 2, 1),
        ("loguniform", 0, 1),
        ("int", 0.5, 3),
        stats.loguniform,
        stats.uniform(0, -1),
    ],
)
def test_invalid_dimension_is_rejected_by_name(values):
    with pytest.raises((TypeError, ValueError), match="'gamma'"):
        parse_space({"C": [1], "gamma": values})


@pytest.mark.parametrize(
    ("distribution", "expected"),
    [
        (stats.rv_discrete(values=([0.1, 0.5], [0.5, 0.5])), {0.1, 0.5}),
        (stats.rv_discrete(values=([0.5, 1.0], [0.2, 0.8])), {0.5, 1.0}),
        (stats.rv_discrete(values=([0.5, 1.0], [0.2, 0.8]))(loc=1), {1.5, 2.0}),
        (stats.bernoulli(0.5, loc=0.25), {0.25, 1.25}),
        (stats.rv_discrete(values=([2, 5], [0.5, 0.5])), {2, 5}),
        (stats.randint(1, 3), {1, 2}),
    ],
)
def test_discrete_distribution_keeps_its_values_and_their_type(distribution, expected):
    sampler = make_sampler({"value": distribution}, seed=0)
    assert {repr(sampler.settings(trial)["value"]) for trial in range(40)} == set(
        map(repr, expected)
    )
