"""The tree estimators beside their peers. Times include binning; a speed-up is peer / cookoff."""

import json
import pickle
from functools import partial
from typing import Any

import lightgbm
import numpy as np
from sklearn.ensemble import RandomForestRegressor
from sklearn.metrics import mean_tweedie_deviance

from benchmarks import tree_peers
from benchmarks.runner import Metrics, Options, Rows
from benchmarks.tables import Split, load_splits
from benchmarks.timing import time_call
from benchmarks.tree_peers import BOOSTING_PARAMS, FOREST_THREAD_COUNT, REPEAT_SECONDS
from cookoff import BoostedTreesRegressor, ChefRandomForestRegressor, ChefRandomForestRegressorCV

_time_repeatedly = partial(time_call, repeat_seconds=REPEAT_SECONDS)


def _load_compiled_code() -> None:
    X = np.random.default_rng(0).normal(size=(10_000, 2))
    for model in (ChefRandomForestRegressorCV(2, n_steps=1), BoostedTreesRegressor(2, n_jobs=2)):
        model.fit(X, X[:, 0]).predict(X)


def _evaluate_forest(kind: type, split: Split, tree_count: int, **params: Any) -> Metrics:
    X, X_test = split.to_arrays()
    model = kind(tree_count, n_jobs=FOREST_THREAD_COUNT, random_state=split.seed, **params)
    seconds = _time_repeatedly(model.fit, X, split.y_train).seconds
    model.set_params(n_jobs=1)  # scikit-learn's faster mode for one row
    batch = time_call(model.predict, X_test, repeat_seconds=0.1)
    return {
        "fit": seconds,
        "batch": batch.seconds,
        "row": time_call(model.predict, X_test[:1], repeat_seconds=0.02).seconds,
        "rmse": split.compute_rmse(batch.result),
        "bytes": len(pickle.dumps(model)),
    }


def measure_forest(options: Options) -> Rows:
    """Forests beside scikit-learn's and, with --cache, beside the fastest peer's."""
    _load_compiled_code()
    fastest = options.cache and json.loads(tree_peers.get_cache_path(options.cache).read_bytes())
    for split, tree_count, _ in tree_peers.load_cases(options):
        peer = _evaluate_forest(RandomForestRegressor, split, tree_count)
        # With every column at each node, as in the peers.
        equal = _evaluate_forest(ChefRandomForestRegressor, split, tree_count, max_features=1.0)
        default = _evaluate_forest(ChefRandomForestRegressor, split, tree_count)
        tuned = _evaluate_forest(ChefRandomForestRegressorCV, split, tree_count)
        metrics = {f"{name} speed-up": peer[name] / equal[name] for name in ("fit", "batch", "row")}
        metrics |= {"RMSE": equal["rmse"] / peer["rmse"], "size": equal["bytes"] / peer["bytes"]}
        for name, result in {"default": default, "CV": tuned}.items():
            metrics[f"{name}: speed-up"] = peer["fit"] / result["fit"]
            metrics[f"{name}: RMSE"] = result["rmse"] / peer["rmse"]
        if fastest:
            metrics["speed-up over the fastest"] = fastest[split.label] / equal["fit"]
        yield split.label, metrics


def measure_boosting(options: Options) -> Rows:
    """Boosting beside the faster of LightGBM and XGBoost; on long tables also on two threads."""
    _load_compiled_code()
    for n_jobs in (1, 2):
        for split, _, round_count in tree_peers.load_cases(options):
            if n_jobs > 1 and len(split.y_train) < 100_000:
                continue
            (X, X_test), y, metrics = split.to_arrays(), split.y_train, {}
            for depth in (6, 9):
                peers = [
                    _time_repeatedly(fit, X, y, round_count, depth, n_jobs)
                    for fit in (tree_peers.fit_lightgbm, tree_peers.fit_xgboost)
                ]
                model = BoostedTreesRegressor(
                    round_count, max_depth=depth, n_jobs=n_jobs, random_state=0, **BOOSTING_PARAMS
                )
                seconds = _time_repeatedly(model.fit, X, y).seconds
                rmse, peer_rmse = (
                    split.compute_rmse(each.predict(X_test)) for each in (model, peers[0].result)
                )
                case = f"depth {depth}, n_jobs {n_jobs}"
                metrics[f"{case}: speed-up"] = min(peer.seconds for peer in peers) / seconds
                metrics[f"{case}: RMSE / LightGBM"] = rmse / peer_rmse
            yield split.label, metrics


def measure_deviances(options: Options) -> Rows:
    """Time to reach LightGBM's early-stopped Poisson and Tweedie deviance, on one thread."""
    _load_compiled_code()
    names = "abalone", "bike_sharing", "california_housing", "cps88_wages", "diamonds", "insurance"
    for loss, power in (("poisson", 1), ("tweedie", 1.5)):
        for split in load_splits(options, names):
            yield split.label, _compare_deviance(split, loss, power)


def _compare_deviance(split: Split, loss: str, power: float) -> Metrics:
    rows, X_test = split.to_arrays()
    (X, X_val), (y, y_val) = (np.split(a, [len(rows) * 4 // 5]) for a in (rows, split.y_train))
    params, patience = {"learning_rate": 0.1, "max_depth": 6}, 20
    score = partial(mean_tweedie_deviance, power=power)
    # LightGBM damps its Poisson steps by default. Full steps are faster where they converge.
    peers = [
        lightgbm.LGBMRegressor(
            n_estimators=300, objective=loss, num_leaves=64, n_jobs=1, verbose=-1, **params
        )
        .set_params(poisson_max_delta_step=damping)
        .fit(X, y, eval_set=[(X_val, y_val)], callbacks=[lightgbm.early_stopping(patience, 0, 0)])
        for damping in ((1e-6, 0.7) if loss == "poisson" else (0.7,))
    ]
    peer = min(peers, key=lambda peer: score(y_val, peer.booster_.predict(X_val)))
    goal = score(y_val, peer.booster_.predict(X_val))
    peer.set_params(n_estimators=peer.best_iteration_)

    model = BoostedTreesRegressor(600, loss=loss, n_iter_no_change=patience, **params)
    losses = model.fit(X, y, X_val=X_val, y_val=y_val).validation_losses_
    model.set_params(n_estimators=max(1, int(np.argmax(losses <= max(goal, losses.min())))))
    seconds, peer_seconds = (_time_repeatedly(each.fit, X, y).seconds for each in (model, peer))
    deviance, peer_deviance = (
        score(split.y_test, each.predict(X_test)) for each in (model, peer.booster_)
    )
    return {f"{loss}: speed-up": peer_seconds / seconds, "deviance": deviance / peer_deviance}


#: Parameters of a forest, and those of the forest that it is compared with.
_PENALTY_VARIANTS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "λβ 0.1 / 0": ({}, {"lambda_beta": 0}),
    "λβ 0.5 / 0": ({"lambda_beta": 0.5}, {"lambda_beta": 0}),
    "λα 1 / 0": ({"lambda_alpha": 1}, {}),
    "additive / none": ({"penalty": "additive", "lambda_alpha": 0.2}, {"lambda_beta": 0}),
    **{
        name: (constant | {"adaptive": name}, constant)
        for name, constant in {
            "alpha_by_variance": {"lambda_alpha": 1},
            "beta_by_skew": {"lambda_beta": 0.5},
            "beta_by_importance": {"lambda_beta": 0.5},
            "gain_by_importance": {},
        }.items()
    },
    "λα 0 to 2 / 1": ({"lambda_alpha": (0, 2)}, {"lambda_alpha": 1}),
    "λβ 0 to 1 / 0.5": ({"lambda_beta": (0, 1)}, {"lambda_beta": 0.5}),
}


def measure_penalties(options: Options) -> Rows:
    """RMSE with each chef penalty, over that without it or with a constant one."""
    for split in load_splits(options):
        (X, X_test), errors = split.to_arrays(), {}
        for params in {str(p): p for pair in _PENALTY_VARIANTS.values() for p in pair}.values():
            forest = ChefRandomForestRegressor(
                100 if len(X) < 100_000 else 10, max_features="auto", n_jobs=-1, **params
            ).set_params(random_state=split.seed)
            errors[str(params)] = split.compute_rmse(forest.fit(X, split.y_train).predict(X_test))
        ratios = {k: errors[str(a)] / errors[str(b)] for k, (a, b) in _PENALTY_VARIANTS.items()}
        yield split.label, ratios
