"""Write the fixtures in `version-3/`. Run it with commit cbff6aa installed.

They cover what format 3 added to format 2. The tables are those of `make_version_2.py`.
"""

import json
import runpy
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import scipy.sparse
from sklearn.model_selection import KFold

import cookoff

SHARED = SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("make_version_2.py"))))


def make_wide_sparse_table():
    """Return a matrix with too many columns to be read as a dense table."""
    X, y = SHARED.make_sparse_table()
    return scipy.sparse.hstack([X, scipy.sparse.csr_matrix((len(y), 2000))], "csr"), y


#: By name: the table, and the arguments of `AutoRegressor` and of `fit`.
MODELS = {
    "forest": (lambda: SHARED.make_houses(12), {"families": "forest", "cv": KFold(2)}, {}),
    "duplicates": SHARED.MODELS["duplicates"],
    "dependent": (SHARED.make_order_lines, {}, {}),
    "text": SHARED.MODELS["text"],
    "sparse": (make_wide_sparse_table, {}, {}),
    "series": (SHARED.make_sales, {"metric": "rmsle"}, SHARED.MODELS["series"][2]),
    "targets": SHARED.MODELS["targets"],
    # Refitted on rows in which the column `age` is constant.
    "refitted": (SHARED.make_houses, {}, {}),
}


def compute_outputs(name, model):
    """Return what `model` predicts for a few rows, by method."""
    X = SHARED.make_sales(54)[0][-8:] if name == "series" else MODELS[name][0]()[0][:8]
    return {
        "predict": model.predict(X).tolist(),
        "predict_interval": model.predict_interval(X, 0.8).tolist(),
        "predict_quantiles": model.predict_quantiles(X, SHARED.QUANTILE_LEVELS).tolist(),
        "explain": model.explain(X[:2])["(base)"].to_list(),
    }


def write_fixtures(directory):
    warnings.simplefilter("ignore", cookoff.DataWarning)
    SHARED.limit_interval_trees()
    for kind in ("models", "runs"):
        (directory / kind).mkdir(parents=True)
    outputs = {}
    for name, (make_table, arguments, fit_arguments) in MODELS.items():
        defaults = {"families": "linear", "max_trials": 1, "cv": 2, "random_state": 0}
        X, y = make_table()
        model = cookoff.AutoRegressor(**defaults | arguments).fit(X, y, **fit_arguments)
        if name == "refitted":
            model = cookoff.refit(model, X.with_columns(age=5), y)
        model.save(directory / "models" / f"{name}.cookoff")
        outputs[name] = compute_outputs(name, model)
    (directory / "models" / "outputs.json").write_text(json.dumps(outputs) + "\n")

    SHARED.fit_run("dependent", directory / "runs" / "dependent")
    (directory / "runs" / "dependent" / "journal.jsonl.lock").unlink()


if __name__ == "__main__":
    write_fixtures(Path(sys.argv[1]))
