"""Other systems to run beside `AutoRegressor`. Each returns its predictions for the test rows."""

from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.tables import Split


def run_flaml(split: Split, budget: float) -> np.ndarray:
    from flaml import AutoML

    X_train, X_test = _convert_to_frames(split)
    model = AutoML(task="regression", metric="rmse", time_budget=budget, seed=0, verbose=0)
    model.fit(X_train, np.array(split.y_train))
    return model.predict(X_test)


def run_lightgbm(split: Split, budget: float) -> np.ndarray:
    from lightgbm import LGBMRegressor

    X_train, X_test = _convert_to_frames(split)
    return LGBMRegressor(verbose=-1).fit(X_train, split.y_train).predict(X_test)


def run_skrub(split: Split, budget: float) -> np.ndarray:
    from skrub import tabular_pipeline

    model = tabular_pipeline("regressor")
    model[0].set_params(high_cardinality__random_state=0)
    model[-1].set_params(random_state=0)
    return model.fit(split.X_train.to_pandas(), split.y_train).predict(split.X_test.to_pandas())


def _convert_to_frames(split: Split) -> list[Any]:
    """LightGBM rejects many characters in column names, so these are numbered."""
    names = [f"column{index}" for index in range(split.X_train.width)]
    return [frame.set_axis(names, axis=1) for frame in split.to_pandas()]


PEERS: dict[str, Callable[[Split, float], np.ndarray]] = {
    "flaml": run_flaml,
    "lightgbm": run_lightgbm,
    "skrub": run_skrub,
}
