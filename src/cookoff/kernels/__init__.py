"""Kernel functions, Gaussian processes and kernel smoothers.

- `gp` is the scikit-learn Gaussian process, with its mathematics in `posterior`.
- `smoother` is the scikit-learn kernel smoother, with its mathematics in `local_fit`.
- The "gp" family of `AutoRegressor` has a `mixture` of kernels, which `mixture_learning` trains
  with `mixture_gradient`, and which `expert_fitting` solves.
- `predictors` holds what the kernel families store. It imports neither SciPy nor scikit-learn.
"""
