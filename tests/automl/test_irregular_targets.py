import numpy as np
import pytest
from sklearn.metrics import mean_squared_log_error
from sklearn.model_selection import KFold

from cookoff import AutoRegressor
from cookoff.automl.data.dataset import find_target_outliers

pytestmark = pytest.mark.filterwarnings("ignore::cookoff.DataWarning")


def make_linear_regressor(**arguments):
    return AutoRegressor(max_trials=1, families=["linear"], n_jobs=1, random_state=0, **arguments)


@pytest.mark.parametrize("split", ["groups", "cv"])
def test_a_price_list_is_learned_with_any_split(split):
    random = np.random.default_rng(0)
    items, prices = random.random((100, 3)).round(2), random.uniform(5, 50, 100)
    sold = random.integers(0, 100, 2000)
    model = make_linear_regressor(cv=KFold(3) if split == "cv" else None)
    customers = random.integers(0, 80, 2000) if split == "groups" else None
    model.fit(items[sold], prices[sold], groups=customers)
    np.testing.assert_allclose(model.predict(items), prices)


def test_a_duplicated_outlier_is_found_but_a_policy_limit_is_not():
    y = np.random.default_rng(0).normal(100, 5, 300).repeat(6)
    y[60:66] = 1e12
    assert find_target_outliers(y).tolist() == list(range(60, 66))
    y[60:66] = 50_000
    assert not len(find_target_outliers(y))


def test_a_callable_metric_gets_predictions_within_the_bounds():
    random = np.random.default_rng(0)
    X = random.normal(size=(300, 2))
    y = 100 * np.maximum(X[:, 0] + random.normal(0, 0.2, 300), 0)
    model = make_linear_regressor(metric=mean_squared_log_error).fit(X, y)
    assert mean_squared_log_error(y, model.predict(X)) < np.log1p(y).var()


def test_one_noisy_period_widens_the_intervals_only_by_its_errors():
    random = np.random.default_rng(0)
    X, time = random.normal(size=(2000, 2)), np.arange(2000)
    y = X[:, 0] + random.normal(size=2000) * np.where((time > 1000) & (time < 1650), 10, 1)
    widths = np.diff(make_linear_regressor().fit(X, y, time=time).predict_interval(X))
    assert widths.mean() < 2 * 1.645 * 10 * 1.2
