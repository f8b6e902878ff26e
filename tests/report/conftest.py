from datetime import date, timedelta
from itertools import count
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest

from cookoff.automl.regressor import AutoRegressor
from cookoff.report.predictions import Stopwatch

SCRIPT, MATHTEXT, CHINESE = "<script>alert(1)</script>", r"$\x{y$", "面积"


def make_table(n_rows, seed):
    """The target depends most on SCRIPT, then on CHINESE, MATHTEXT and the weekday."""
    random = np.random.default_rng(seed)
    days, city_codes = random.integers(0, 700, n_rows), random.integers(0, 3, n_rows)
    X = pl.DataFrame(
        {
            SCRIPT: random.uniform(-1, 1, n_rows),
            MATHTEXT: random.uniform(-1, 1, n_rows),
            CHINESE: np.array(["北京", "<b>$5 & $6</b>", "a\x1b[31m"])[city_codes],
            "day": [date(2024, 1, 1) + timedelta(int(day)) for day in days],
            "noise": random.normal(size=n_rows),
            "same\x1b[2J": np.ones(n_rows),
        }
    )
    y = 10 * X[SCRIPT] + 3 * X[MATHTEXT] + 4.0 * city_codes + 3.0 * (days % 7 >= 5)
    return X, (y + random.normal(0, 0.5, n_rows)).alias("<i>价格$a$")


@pytest.fixture(scope="module", autouse=True)
def fake_clock():
    """Advance the clock by 0.2 s on each call, so that sample sizes do not depend on the load."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Stopwatch, "clock", count(step=0.2).__next__)
        yield


@pytest.fixture(scope="session")
def case():
    regressor = AutoRegressor(max_trials=4, cv=2, families=["boosting", "forest"], random_state=0)
    regressor.fit(*make_table(500, 0))
    X, y = make_table(400, 1)
    return SimpleNamespace(
        regressor=regressor,
        model=regressor.model_,
        X=X,
        y=y,
        names=[SCRIPT, CHINESE, MATHTEXT],
        make_table=make_table,
    )


@pytest.fixture(scope="module")
def page(case, fake_clock, tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "report.html"
    case.regressor.report(path, X_test=case.X, y_test=case.y)
    return path.read_text("utf-8")
