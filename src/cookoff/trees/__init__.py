"""Histogram-based decision trees, forests and gradient boosting.

From the top down:

- scikit-learn estimators: `boosted`, `chef`, `self_tuning`, their base class in `estimator`, and
  `diagnostics`.
- Resumable models on float64 matrices: `boosting` and `forest`, configured by `settings`. They
  train on a table from `binning`, with the buffers of `workspace`, and return an `ensemble`.
- Compiled code: `loops` calls `growing` and `losses`; `growing` calls `histograms` and `splitting`.
  All use the node format of `nodes` and the instructions of `primitives`. These modules import no
  Python-level one, so an edit there does not recompile them.
"""
