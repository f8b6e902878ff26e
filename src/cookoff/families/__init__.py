"""The model families that `AutoRegressor` searches: their spaces, costs and fits."""
