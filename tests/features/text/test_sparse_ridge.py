from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from cookoff.features.text.ridge import plan_regressions, solve_sparse_ridge
from cookoff.features.text.selection import fit_principal_components
from cookoff.features.text.sparse import LANES, CsrMatrix, Term, make_lanes
from cookoff.splits.splitter import Splitter


def make_term(seed, n_cells=30, n_rows=80, width=25):
    random = np.random.default_rng(seed)
    cells = sparse.random_array((n_cells, width), density=0.2, format="csr", rng=random)
    cell_indices = random.integers(n_cells, size=n_rows)
    return Term(CsrMatrix.from_scipy(cells)).assign_rows(cell_indices), cells.toarray()[
        cell_indices
    ]


@given(st.integers(0, 1000), st.sampled_from([0, 10**6]))
def test_products_equal_dense_ones_whatever_the_threads(seed, min_split_entries):
    (term, dense), random = make_term(seed), np.random.default_rng(seed)
    right, left = (make_lanes(n, random.normal(size=(n, LANES))) for n in dense.shape[::-1])
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(2) as pool:
        patch.setattr("cookoff.features.text.sparse._MIN_SPLIT_ENTRIES", min_split_entries)
        assert_allclose(term.multiply(right), dense @ right, atol=1e-4)
        assert_allclose(term.multiply_transposed(left), dense.T @ left, atol=1e-4)
        assert_allclose(
            term.take(np.array([5, 2])).multiply(right), dense[[5, 2]] @ right, atol=1e-4
        )
        threaded = term._replace(mapper=pool.map)
        assert_array_equal(threaded.multiply_transposed(left), term.multiply_transposed(left))


def test_each_lane_is_an_independent_weighted_ridge():
    random = np.random.default_rng(0)
    terms, parts = zip(make_term(1), make_term(2), strict=True)
    X, y = np.hstack(parts), random.normal(size=80)
    weights, penalties = random.integers(3, size=(80, LANES)), np.geomspace(0.3, 10, LANES)
    weights[:, 3] = 0
    actual = np.vstack(
        solve_sparse_ridge(
            terms, make_lanes(80, y[:, None]), make_lanes(80, weights), penalties, 99
        )
    )
    for lane, w in enumerate(weights.T):
        exact = np.linalg.solve(X.T * w @ X + penalties[lane] * np.eye(50), X.T @ (w * y))
        assert_allclose(actual[:, lane], exact, atol=0.02)


def test_the_first_component_is_that_of_a_dense_decomposition():
    random = np.random.default_rng(0)
    dense = np.outer(random.random(200) < 0.5, random.random(40) < 0.5) + random.random((200, 40))
    tokens, loadings = fit_principal_components(
        Term(CsrMatrix.from_scipy(sparse.csr_array(dense))), 3
    )
    exact = np.linalg.svd(dense - dense.mean(axis=0))[2][0]
    assert abs(loadings[:, 0] @ exact[tokens]) > 0.99


@given(st.sampled_from(["independent", "groups", "time"]), st.integers(2, 10), st.integers(1, 10))
def test_no_regression_sees_the_rows_that_it_predicts(kind, n_folds, n_used):
    labels = np.random.default_rng(0).integers(60, size=300)
    splitter = Splitter(labels if kind == "groups" else None, labels if kind == "time" else None)
    folds = splitter.make_folds(300, n_folds)[:n_used]
    counts = np.zeros((len(folds) + 2, 300), int)
    for train, outputs in plan_regressions(300, splitter, folds):
        for fold, rows in outputs:
            counts[fold, rows] += 1
            if fold == len(folds) or not len(rows):  # As new rows.
                continue
            assert not train[rows].any()
            assert fold > len(folds) or not train[folds[fold].valid].any()
            assert kind != "groups" or not set(labels[train]) & set(labels[rows])
            assert kind != "time" or labels[train].max(initial=-1) < labels[rows].min()
    for fold, (train, valid) in enumerate(folds):
        assert (counts[fold, np.r_[train, valid]] == 1).all()
    assert (counts[-2:] == 1).all()


def test_eight_folds_share_their_regressions():
    splitter = Splitter(None, None)
    assert len(plan_regressions(800, splitter, splitter.make_folds(800, 8))) == 37
