"""With metadata routing enabled, ASHASearchCV passes metadata as GridSearchCV does."""

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.base import BaseEstimator, RegressorMixin, TransformerMixin
from sklearn.datasets import make_friedman1
from sklearn.ensemble import GradientBoostingRegressor
from sklearn.exceptions import UnsetMetadataPassedError
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.metrics import make_scorer, mean_absolute_error
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, cross_validate
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

from cookoff import ASHASearchCV, ChefRandomForestRegressorCV

X, y = make_friedman1(90, noise=1, random_state=0)
WEIGHTS, OTHER_WEIGHTS = np.random.default_rng(0).lognormal(sigma=2, size=(2, len(y)))
GROUPS = np.arange(len(y)) % 9
WEIGHTED = {"sample_weight": WEIGHTS}
ALIASED = {"first": WEIGHTS, "second": pd.Series(OTHER_WEIGHTS, index=range(5, 95))}


@pytest.fixture(autouse=True)
def enable_routing():
    with sklearn.config_context(enable_metadata_routing=True):
        yield


class OffsetTransformer(TransformerMixin, BaseEstimator):
    def fit(self, X, y=None):
        return self

    def fit_transform(self, X, y=None, offset=None):
        return self.transform(X, offset)

    def transform(self, X, offset=None):
        return X if offset is None else X + offset[:, None]


class ValidationSetRegressor(RegressorMixin, BaseEstimator):
    def fit(self, X, y, y_val=None):
        self.mean_ = y_val.mean()
        return self

    def predict(self, X):
        return np.full(len(X), self.mean_)


class CallableMetric:
    def __call__(self, y_true, y_pred, sample_weight=None):
        return np.average(abs(y_true - y_pred), weights=sample_weight)


def compute_cost(y_true, y_pred, price):
    return np.mean(price * abs(y_true - y_pred))


def request_weights(estimator, fit, score):
    return estimator.set_fit_request(sample_weight=fit).set_score_request(sample_weight=score)


def make_ridge(fit, score):
    return request_weights(Ridge(), fit, score)


def make_scaled(scaler_request, regressor):
    scaler = StandardScaler().set_fit_request(sample_weight=scaler_request)
    return Pipeline([("scaler", scaler), ("model", regressor)])


def make_mae(request):
    scorer = make_scorer(mean_absolute_error, greater_is_better=False)
    return scorer.set_score_request(sample_weight=request)


def make_searches(estimator, space=None, **arguments):
    """Return a GridSearchCV, and an ASHASearchCV that trains every trial on all rows."""
    arguments = {"cv": KFold(3), "error_score": "raise", **arguments}
    return (
        GridSearchCV(estimator, space or {}, **arguments | {"n_jobs": None}),
        ASHASearchCV(estimator, space or {}, rungs=[1.0], random_state=0, **arguments),
    )


#: By name, a function that returns the estimator, the search's arguments and the metadata.
CASES = {
    "automatic requests": lambda: (Ridge(), {}, WEIGHTED),
    "fit declines": lambda: (make_ridge(False, True), {}, WEIGHTED),
    "score declines": lambda: (make_ridge(True, False), {}, WEIGHTED),
    "scorer declines": lambda: (Ridge(), {"scoring": make_mae(False)}, WEIGHTED),
    "named scorer": lambda: (Ridge(), {"scoring": "neg_mean_squared_error"}, WEIGHTED),
    "function as scorer": lambda: (Ridge(), {"scoring": lambda m, X, y: m.score(X, y)}, WEIGHTED),
    "metric without a name": lambda: (
        Ridge(),
        {"scoring": make_scorer(CallableMetric())},
        WEIGHTED,
    ),
    "aliases": lambda: (make_ridge("first", "second"), {}, ALIASED),
    "scorer alias": lambda: (make_ridge("first", False), {"scoring": make_mae("second")}, ALIASED),
    "other scorer metadata": lambda: (
        Ridge(),
        {"scoring": make_scorer(compute_cost).set_score_request(price=True)},
        {"price": WEIGHTS},
    ),
    "groups": lambda: (Ridge(), {"cv": GroupKFold(3)}, {"groups": GROUPS}),
    "groups alias": lambda: (
        Ridge(),
        {"cv": GroupKFold(3).set_split_request(groups="site")},
        {"site": GROUPS},
    ),
    "only the transformer": lambda: (make_scaled(True, make_ridge(False, False)), {}, WEIGHTED),
    "nested pipeline aliases": lambda: (
        make_pipeline(make_scaled("second", make_ridge("first", "second"))),
        {},
        ALIASED,
    ),
    "searched step": lambda: (
        make_scaled(False, make_ridge("first", "second")),
        {"space": {"model": [request_weights(LinearRegression(), "first", "second")]}},
        ALIASED,
    ),
    "transform metadata": lambda: (
        make_pipeline(OffsetTransformer().set_transform_request(offset=True), Ridge()),
        {},
        {"offset": y / 20, **WEIGHTED},
    ),
    "validation set": lambda: (
        ValidationSetRegressor().set_fit_request(y_val=True),
        {},
        {"y_val": y[::-1] + WEIGHTS},
    ),
    "self-tuning forest": lambda: (
        request_weights(ChefRandomForestRegressorCV(3, n_steps=1, random_state=0), False, True),
        {"resource": "n_samples"},
        WEIGHTED,
    ),
    "worker processes": lambda: (
        make_scaled(False, make_ridge("first", False)),
        {"space": {"model__alpha": [0.1, 9.0]}, "scoring": make_mae("second"), "n_jobs": 2},
        ALIASED,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_fit_and_score_equal_grid_search(name):
    estimator, arguments, metadata = CASES[name]()
    resource = arguments.pop("resource", "auto")
    expected, actual = make_searches(estimator, **arguments)
    expected.fit(X, y, **metadata)
    actual.set_params(resource=resource).fit(X, y, **metadata)
    assert actual.best_score_ == pytest.approx(expected.best_score_)
    np.testing.assert_allclose(actual.predict(X), expected.predict(X))
    consumed = expected.get_metadata_routing().consumes("score", metadata)
    metadata = {key: metadata[key] for key in consumed}
    assert actual.score(X, y, **metadata) == pytest.approx(expected.score(X, y, **metadata))


def test_nested_cross_validation_equals_grid_search():
    searches = make_searches(make_ridge("first", "second"), {"alpha": [0.1, 9]}, cv=GroupKFold(2))
    params = {"groups": GROUPS, **ALIASED}
    expected, actual = (
        cross_validate(search, X, y, cv=GroupKFold(3), params=params, error_score="raise")
        for search in searches
    )
    np.testing.assert_allclose(actual["test_score"], expected["test_score"])


@pytest.mark.parametrize(
    ("estimator", "metadata", "error"),
    [
        (ChefRandomForestRegressorCV(), WEIGHTED, UnsetMetadataPassedError),
        (Ridge(), {"groups": GROUPS}, TypeError),
        (Ridge(), {"sample_weights": WEIGHTS}, TypeError),
    ],
)
def test_unrequested_metadata_raises_as_in_grid_search(estimator, metadata, error):
    for search in make_searches(estimator):
        with pytest.raises(error, match=next(iter(metadata))):
            search.fit(X, y, **metadata)
        assert not hasattr(search, "set_fit_request")
        assert not hasattr(search, "set_score_request")


@pytest.mark.parametrize("cv", [None, 3])
def test_routing_changes_nothing_if_everything_requests_weights_and_groups(cv):
    """That includes the groups of the default splitters, and the choice of the best iteration."""
    booster = GradientBoostingRegressor(n_estimators=18, learning_rate=0.9)
    search = ASHASearchCV(make_scaled(False, booster), {}, cv=cv, random_state=0)
    results = []
    for is_enabled in (True, False):
        with sklearn.config_context(enable_metadata_routing=is_enabled):
            search.fit(X, y, groups=GROUPS, **WEIGHTED)
            results.append((search.best_params_, search.best_score_, search.score(X, y, WEIGHTS)))
    assert results[0] == results[1]


def test_without_routing_score_rejects_metadata_and_a_metric_may_take_kwargs():
    scorer = make_scorer(lambda y, p, **kwargs: mean_absolute_error(y, p, **kwargs))
    with sklearn.config_context(enable_metadata_routing=False):
        search = ASHASearchCV(Ridge(), {}, scoring=scorer).fit(X, y, **WEIGHTED)
        assert search.score(X, y, WEIGHTS) == mean_absolute_error(y, search.predict(X), **WEIGHTED)
        with pytest.raises(TypeError, match="enable_metadata_routing"):
            search.score(X, y, price=WEIGHTS)
        with pytest.raises(TypeError, match="takes no sample_weight"):
            search.set_params(scoring="neg_max_error").fit(X, y, **WEIGHTED)


@pytest.mark.parametrize(
    "requests", [(False, True, True), (True, False, True), (True, True, False)]
)
def test_journal_is_not_reused_after_a_request_changes(tmp_path, requests):
    def fit_search(scaler, fit, score):
        estimator = make_scaled(scaler, make_ridge(fit, score))
        return ASHASearchCV(estimator, {}, journal=tmp_path / "journal").fit(X, y, **WEIGHTED)

    assert fit_search(True, True, True).records_ == fit_search(True, True, True).records_
    with pytest.raises(ValueError, match="belongs to another run"):
        fit_search(*requests)
