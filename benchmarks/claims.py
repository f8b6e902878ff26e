"""An insurance premium with a monotone constraint, beside tuned LightGBM and GLMs."""

from dataclasses import replace
from functools import partial

import lightgbm
import numpy as np
import optuna
import polars as pl
from sklearn.compose import make_column_transformer
from sklearn.linear_model import TweedieRegressor
from sklearn.metrics import mean_tweedie_deviance
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, SplineTransformer, StandardScaler

import cookoff
from benchmarks.automl import load_compiled_code
from benchmarks.runner import Options, Rows
from benchmarks.tables import Split, load_splits

_POWER, _TUNING_SECONDS = 1.5, 60
_EXPOSURE, _BONUS_MALUS = "expo", "bm"


def measure_claims(options: Options) -> Rows:
    """Tweedie deviance of a premium for `belgian_claims` that never falls with bonus-malus."""
    load_compiled_code()
    for amounts in load_splits(options, ["belgian_claims"]):
        weights, test_weights = (X[_EXPOSURE].to_numpy() for X in (amounts.X_train, amounts.X_test))
        split = replace(
            amounts,
            X_train=amounts.X_train.drop(_EXPOSURE),
            y_train=amounts.y_train / weights,
            X_test=amounts.X_test.drop(_EXPOSURE),
            y_test=amounts.y_test / test_weights,
        )
        model = cookoff.AutoRegressor(
            options.budget, metric="tweedie", monotone={_BONUS_MALUS: 1}, random_state=split.seed
        ).fit(split.X_train, split.y_train, weights)
        mean = np.average(split.y_train, weights=weights)
        premiums = {
            "constant": np.full(len(test_weights), mean),
            "GLM": _predict_glm(split, weights, use_splines=False),
            "GLM with splines": _predict_glm(split, weights, use_splines=True),
            "tuned LightGBM": _predict_tuned_lightgbm(split, weights),
            "cookoff": model.predict(split.X_test),
        }
        score = partial(mean_tweedie_deviance, sample_weight=test_weights, power=_POWER)
        metrics = {name: score(split.y_test, values) for name, values in premiums.items()}
        sweep = split.X_test[:500].drop(_BONUS_MALUS)
        levels = pl.DataFrame({_BONUS_MALUS: np.arange(-5, 40)})
        sweep = sweep.join(levels, how="cross", maintain_order="left_right")
        metrics["falling steps"] = np.sum(np.diff(model.predict(sweep).reshape(500, -1)) < 0)
        metrics["total / actual"] = np.average(model.predict(split.X_train), weights=weights) / mean
        yield split.label, metrics


def _predict_tuned_lightgbm(split: Split, weights: np.ndarray) -> np.ndarray:
    """Tune and stop early on 20% of the training rows, then train again on all of them."""
    (X, X_test), y, cut = split.to_pandas(), split.y_train, len(weights) * 4 // 5
    fixed = {
        "objective": "tweedie",
        "tweedie_variance_power": _POWER,
        "monotone_constraints": [int(name == _BONUS_MALUS) for name in X.columns],
        "bagging_freq": 1,
        "feature_pre_filter": False,
        "verbose": -1,
    }
    train = lightgbm.Dataset(X[:cut], y[:cut], weight=weights[:cut], params=fixed)
    valid = train.create_valid(X[cut:], y[cut:], weight=weights[cut:])

    def evaluate_trial(trial: optuna.Trial) -> float:
        params = {
            "learning_rate": trial.suggest_float("learning_rate", 0.01, 0.2, log=True),
            "num_leaves": trial.suggest_int("num_leaves", 2, 64, log=True),
            "min_data_in_leaf": trial.suggest_int("min_data_in_leaf", 20, 5000, log=True),
            "lambda_l2": trial.suggest_float("lambda_l2", 1e-2, 1e5, log=True),
            "feature_fraction": trial.suggest_float("feature_fraction", 0.2, 1),
            "bagging_fraction": trial.suggest_float("bagging_fraction", 0.5, 1),
        }
        callbacks = [lightgbm.early_stopping(50, verbose=False)]
        booster = lightgbm.train(fixed | params, train, 2000, [valid], callbacks=callbacks)
        trial.set_user_attr("tree_count", booster.best_iteration)
        return booster.best_score["valid_0"]["tweedie"]

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0))
    study.optimize(evaluate_trial, timeout=_TUNING_SECONDS)
    all_rows, best = lightgbm.Dataset(X, y, weight=weights), study.best_trial
    booster = lightgbm.train(fixed | best.params, all_rows, best.user_attrs["tree_count"])
    return booster.predict(X_test)


def _predict_glm(split: Split, weights: np.ndarray, *, use_splines: bool) -> np.ndarray:
    X, X_test = split.to_pandas()
    categorical = list(X.select_dtypes("category"))
    continuous = [name for name in X.drop(columns=[*categorical, _BONUS_MALUS]) if use_splines]
    preprocessor = make_column_transformer(
        (OneHotEncoder(min_frequency=500, sparse_output=False), categorical),
        (SplineTransformer(4, knots="quantile"), [n for n in continuous if X[n].nunique() > 10]),
        remainder=StandardScaler(),
    )
    glm = TweedieRegressor(power=_POWER, alpha=0.01, solver="newton-cholesky")
    model = make_pipeline(preprocessor, glm)
    return model.fit(X, split.y_train, tweedieregressor__sample_weight=weights).predict(X_test)
