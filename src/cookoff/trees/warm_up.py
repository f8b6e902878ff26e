"""Compile the tree code, or load it from the disk cache, before a time budget starts."""

import numpy as np

from cookoff.trees.boosting import fit_proxy_booster
from cookoff.trees.forest import Forest
from cookoff.trees.settings import BoostingSettings, ForestSettings


def warm_up() -> None:
    """After this, no settings trigger compilation, unless a column has over 65,535 bins."""
    X = np.arange(16.0).reshape(8, 2)
    y = X[:, 0]
    booster = fit_proxy_booster(X, y, None, BoostingSettings(), n_trees=1, validation=(X, y, None))
    booster.ensemble().predict(X)
    Forest(booster.binned, y, None, ForestSettings(), 0, (X,)).grow(1)
