import datetime

import numpy as np
import polars as pl
import pytest


def make_houses(n_rows, seed=0):
    random = np.random.default_rng(seed)
    area, town = random.lognormal(4.5, 0.4, n_rows), random.integers(0, 5, n_rows)
    garden, days = random.random(n_rows) < 0.5, random.integers(0, 1500, n_rows)
    table = pl.DataFrame(
        {
            "area": area,
            "town": np.array(["Aa", "Bb", "Cc", "Dd", "Ee"])[town],
            "garden": garden,
            "sold": [datetime.date(2020, 1, 1) + datetime.timedelta(int(day)) for day in days],
            "age": pl.Series(np.where(town == 0, np.nan, random.random(n_rows))).fill_nan(None),
        }
    )
    price = area * np.array([1.0, 3, 1.5, 2.5, 2])[town] + 40 * garden + days / 20
    return table, price + random.normal(0, 5, n_rows)


@pytest.fixture(scope="session")
def houses():
    return make_houses(600)


@pytest.fixture(scope="session")
def new_houses():
    return make_houses(400, seed=1)


@pytest.fixture(scope="session")
def fitted(houses):
    from cookoff import AutoRegressor

    return AutoRegressor(max_trials=8, cv=3, random_state=0).fit(*houses)
