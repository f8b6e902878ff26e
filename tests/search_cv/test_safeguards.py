"""Synthetic learning curves, on which each safeguard must change the outcome."""

import numpy as np
import pytest
from matplotlib.figure import Figure
from sklearn.base import BaseEstimator, RegressorMixin

from cookoff import ASHASearchCV, SchedulerOptions

X, y = np.arange(200.0).reshape(-1, 1), np.zeros(200)
HOLDOUT = [(np.arange(100), np.arange(100, 200))]


def make_curve_search(curves, rungs=(3, 9), **options):
    """Each curve gives a row's squared error, from the amount trained and the row indices."""

    class CurveRegressor(RegressorMixin, BaseEstimator):
        def __init__(self, name=None, n_estimators=64, warm_start=False):
            self.name = name
            self.n_estimators = n_estimators
            self.warm_start = warm_start

        def fit(self, X, y):
            return self

        def predict(self, X):
            return np.sqrt(np.zeros(len(X)) + curves[self.name](self.n_estimators, X[:, 0] - 100))

    return ASHASearchCV(
        CurveRegressor(),
        {"name": list(curves)},
        rungs=rungs,
        cv=HOLDOUT,
        scoring="neg_mean_squared_error",
        options=SchedulerOptions(synchronous=True, **options),
        random_state=0,
    )


def find_best_name(curves, **options):
    return make_curve_search(curves, **options).fit(X, y).best_params_["name"]


def make_step_curve(*losses):
    return lambda amount, rows: losses[min(amount, len(losses)) - 1]


def test_eval_interval_finds_a_minimum_and_never_passes_the_end_of_a_rung():
    curves = {"dips": make_step_curve(5, 5, 5, 1, 5)}
    assert make_curve_search(curves).fit(X, y).best_score_ == pytest.approx(-5)
    search = make_curve_search(curves, eval_interval=2).fit(X, y)
    assert [amount for amount, _ in search.cv_results_["curve"][0]] == [2, 3, 4, 6, 8, 9]
    assert (search.best_params_["n_estimators"], search.best_score_) == (4, -1)


@pytest.mark.parametrize("rule", ["last", "best", "window"])
def test_each_ranking_rule_selects_another_trial(rule):
    curves = {
        "last": make_step_curve(9, 9, 2),
        "best": make_step_curve(9, 1, 9),
        "window": make_step_curve(3, 3, 3),
    }
    assert find_best_name(curves, eval_interval=1, rank_by=rule) == rule


def test_converged_trial_stops_training_and_can_still_win():
    curves = {
        "flat": make_step_curve(2, 1, 0.9999),
        "slow": lambda n, _: 9 - n / 9,
        "bad": make_step_curve(20),
    }
    search = make_curve_search(curves, (4, 9, 27), eval_interval=1, plateau_patience=3).fit(X, y)
    row = {name: column[search.best_index_] for name, column in search.cv_results_.items()}
    assert (row["param_name"], row["status"], row["converged"]) == ("flat", "completed", True)
    assert row["n_resources"] == 5
    assert make_curve_search(curves, (4, 9, 27)).fit(X, y).cv_results_["n_resources"].max() == 27


SLOW_STARTER = {
    "quick": make_step_curve(4),
    "slow": make_step_curve(5, 5, 5, 1),
    "worst": make_step_curve(6, 6, 6, 0),
}


def test_survival_promotes_a_slow_starter_but_never_the_worst_trial():
    assert find_best_name(SLOW_STARTER) == "quick"
    assert find_best_name(SLOW_STARTER, survival_probability=1) == "slow"


def test_paired_test_promotes_a_trial_that_is_not_significantly_worse():
    curves = {
        "quick": make_step_curve(4),
        "noisy": lambda n, rows: 4.1 + 3 * (-1) ** rows if n <= 3 else 1,
        "clearly worse": make_step_curve(4.2, 4.2, 4.2, 0),
    }
    assert find_best_name(curves) == "quick"
    assert find_best_name(curves, paired_test_level=0.05) == "noisy"


def test_validation_subset_differs_by_rung_and_the_top_rung_uses_all_rows():
    rows_by_amount = {}

    def record_rows(amount, rows):
        rows_by_amount.setdefault(amount, set()).add(tuple(rows))
        return 1

    make_curve_search(
        dict.fromkeys("abcdefghi", record_rows), (1, 3, 9), validation_subset=0.3
    ).fit(X, y)
    (first,), (second,), (top,) = rows_by_amount.values()
    assert (len(first), len(second), len(top)) == (30, 30, 100)
    assert first != second

    # The first trial is best on all rows, but not on the first rung's subset.
    curves = {
        "uneven": lambda _, rows: 2 * np.isin(rows, first),
        "even": make_step_curve(1),
        "c": make_step_curve(9),
    }
    assert find_best_name(curves) == "uneven"
    assert find_best_name(curves, validation_subset=0.3) == "even"


def test_resource_limit_and_one_remaining_trial_end_the_search_early():
    curves = {str(n): make_step_curve(9 + n, 9 + n, 9 + n, n) for n in range(9)}
    capped = make_curve_search(curves, max_total_resource=20).fit(X, y)
    assert capped.cv_results_["n_resources"].sum() <= 20
    assert capped.cv_results_["n_resources"].max() == 9
    assert capped.stop_reason_ == "max_total_resource was reached"
    stopped_search = make_curve_search(curves, (3, 9, 27), stop_at_one_trial=True).fit(X, y)
    assert (stopped_search.best_params_["name"], stopped_search.stop_reason_) == (
        "0",
        "one trial is left",
    )
    assert stopped_search.cv_results_["n_resources"].max() == 9


# The ranking is stable from the start, but reversed below 8.
CROSSING = {str(n): lambda size, _, n=n: 50 - n if size < 8 else n + 9 / size for n in range(12)}


def test_scout_rejects_a_stable_but_wrong_early_ranking():
    report = make_curve_search(CROSSING, None).scout(X, y, n_spread=12, subsample=0.5)
    assert (report.amounts, report.min_resource) == ([1, 2, 4, 8, 16, 32, 64], 8)
    assert report.agreement == pytest.approx([-1] * 3 + [1] * 4)
    assert report.spread == pytest.approx(np.arange(12) + 9 / 8)
    assert "8   1.00  <- min_resource" in str(report)
    assert len(report.plot(Figure().subplots()).lines) == 8 + 1


def test_auto_min_resource_finds_the_trial_that_a_lower_rung_eliminates():
    search = make_curve_search(CROSSING, None)
    assert search.fit(X, y).best_params_["name"] != "0"
    search.set_params(min_resource="auto").fit(X, y)
    assert (search.rungs_, search.best_params_["name"]) == ([8, 24, 64], "0")


def test_audit_finds_slow_starters():
    report = make_curve_search(SLOW_STARTER).fit(X, y).audit(X, y)
    actual = [(t.params["name"], t.eliminated_at, t.full_score) for t in report.slow_starters]
    assert actual == [("worst", 3, 0), ("slow", 3, -1)]
    assert "2 beat the winner" in str(report)
    correct_search = make_curve_search(
        {"a": make_step_curve(1), "b": make_step_curve(2), "c": make_step_curve(3)}
    ).fit(X, y)
    report = correct_search.audit(X, y, n_trials=1)
    assert (len(report.trials), report.n_eliminated, report.slow_starters) == (1, 2, [])


def test_stability_distinguishes_a_consistent_winner_from_a_random_one():
    clear_search = make_curve_search({"a": make_step_curve(1), "b": make_step_curve(2)}).set_params(
        cv=None
    )
    assert clear_search.stability(X, y).agreement == 1
    noisy_curves = {str(n): lambda _, rows, n=n: rows % 4 == n for n in range(4)}
    search = make_curve_search(noisy_curves).set_params(cv=None).fit(X, y)
    report = search.stability(X, y, n_seeds=8, same_settings=True)
    assert report.agreement < 0.7
    assert "8 seeds" in str(report)
