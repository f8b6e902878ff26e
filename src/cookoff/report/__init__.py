"""Evaluation and reports: one typed summary, rendered as terminal text, JSON and HTML.

- Records: `summary` defines them, and their JSON form.
- Computation, for any estimator: `predictions`, `scoring`, `inspection` and `error_analysis`,
  which reach the estimator through `adapters`.
- Entry points: `evaluation` and `model_report` for a `Model`, `search_cv_report` for
  `ASHASearchCV`, and the public `plots`.
- Rendering: `terminal` and `page` share `sentences` and `formatting`; `drawing` and `axes` plot.
"""
