import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cookoff.automl import Dataset, FitConfig
from cookoff.automl.data.preparation import prepare_table
from cookoff.automl.ensemble.selection import (
    Candidate,
    CandidatePool,
    average_predictions,
    select_squared_error_weights,
    select_weights,
)
from cookoff.automl.search.trial import TrialOutput
from cookoff.search.jobs import Job, JobRecord


@given(st.integers(0, 1000), st.integers(1, 12))
def test_weights_are_convex_and_as_good_as_the_best_member(seed, n_members):
    rng = np.random.default_rng(seed)
    residuals = rng.normal(size=(n_members, 200)) * rng.uniform(1, 3, (n_members, 1))
    residuals += rng.normal(size=200)
    for weights, loss in [
        (select_squared_error_weights(residuals @ residuals.T, 10**6), np.square),
        (select_weights(residuals, lambda values: np.abs(values).mean(), 12), np.abs),
    ]:
        assert weights.min() >= 0
        assert weights.sum() == pytest.approx(1)
        assert loss(weights @ residuals).mean() <= 1.01 * loss(residuals).mean(axis=1).min()


def test_independent_residuals_are_weighted_by_their_precision():
    weights = select_squared_error_weights(np.diag([1.0, 3.0]), 10**6)
    np.testing.assert_allclose(weights, [0.75, 0.25], atol=0.03)


def make_training_set(metric):
    rng = np.random.default_rng(0)
    dataset = Dataset.from_arguments(rng.random((300, 2)), rng.normal(size=300), rng.random(300))
    return prepare_table(dataset, FitConfig(metric=metric)).data


@given(st.integers(0, 1000), st.integers(1, 60), st.sampled_from(["rmse", "mae"]))
def test_incremental_pool_equals_a_selection_from_scratch(seed, n_results, metric):
    data, rng = make_training_set(metric), np.random.default_rng(seed)
    pool, added, y = CandidatePool(data), [], data.y_valid_standardized
    for rung in range(n_results):
        trial = int(rng.integers(30))
        predictions = (y + rng.normal(size=300) * rng.uniform(1, 2))[:, None]
        record = JobRecord(
            Job(trial, rung, 1, {}, "ab"[trial % 2]), data.compute_loss(predictions), 0, 1
        )
        added.append(Candidate(record, TrialOutput(None, predictions)))
        pool.add(added[-1])

    ranked, weights = pool.ranked, pool.compute_final_weights()
    assert ranked == sorted(ranked, key=lambda candidate: candidate.sort_key)
    assert len({candidate.record.job.trial for candidate in ranked}) == len(ranked)
    assert len(ranked) <= 16 + len(pool.weights)
    for family in {candidate.family for candidate in added}:
        best = min((c for c in added if c.family == family), key=lambda c: c.sort_key)
        assert pool.get_family_best(family) is best
        assert best in pool.list_checkpoint_candidates()
    residuals = np.array([candidate.output.predictions[:, 0] - y for candidate in ranked])
    gram = (residuals * data.weights_valid / data.weights_valid.sum()) @ residuals.T
    expected = dict(zip(ranked, select_squared_error_weights(gram, 300), strict=True))
    if metric == "rmse":
        assert pool.weights == {c: weight for c, weight in expected.items() if weight}
    else:  # During the search, only each family's best candidate is eligible.
        assert set(pool.weights) <= {pool.get_family_best("a"), pool.get_family_best("b")}
        assert sum(pool.weights.values()) == pytest.approx(1)
    assert sum(weights.values()) == pytest.approx(1)
    assert set(weights) <= set(pool.list_checkpoint_candidates())
    assert data.compute_loss(average_predictions(weights)) <= 1.01 * ranked[0].record.loss
