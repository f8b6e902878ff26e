import numpy as np
import polars as pl
import pytest

from cookoff import AutoRegressor


@pytest.fixture(scope="session")
def make_sales():
    def make_table(n_shops=6, n_months=72, seed=0):
        """Shops whose sizes differ a hundredfold, which grow and share a season."""
        random, t = np.random.default_rng(seed), np.arange(n_months)
        size = np.geomspace(10, 1000, n_shops)[:, None]
        offer = random.random((n_shops, n_months)) < 0.2
        noise = random.normal(0, 0.02, offer.shape)
        sales = size * np.exp(0.01 * t + 0.3 * np.sin(t * np.pi / 6) + 0.1 * offer + noise)
        return pl.DataFrame(
            {
                "shop": np.repeat([f"s{i}" for i in range(n_shops)], n_months),
                "month": np.tile((np.datetime64("2015-01") + t).astype("datetime64[D]"), n_shops),
                "offer": offer.ravel(),
                "sales": sales.ravel(),
            }
        )

    return make_table


@pytest.fixture(scope="session")
def split(make_sales):
    table = make_sales()
    is_past = table["month"].rank("dense") <= 66
    return table.filter(is_past), table.filter(~is_past)


@pytest.fixture(scope="session")
def fit_table():
    def fit(table, arguments=(), **roles):
        arguments = {"max_trials": 3, "families": "linear", "random_state": 0} | dict(arguments)
        regressor = AutoRegressor(n_jobs=1, **arguments)
        return regressor.fit(table[:, :-1], table[:, -1], **roles).model_

    return fit


@pytest.fixture(scope="session")
def model(split, fit_table):
    return fit_table(split[0], time="month", series="shop", horizon=6)
