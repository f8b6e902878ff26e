"""The README's plot of test error against fit time."""

import numpy as np
import polars as pl
from matplotlib.figure import Figure

from benchmarks.automl import fit_split, score_model
from benchmarks.output import compute_geometric_mean
from benchmarks.runner import PROJECT_DIRECTORY, Options, Rows
from benchmarks.tables import get_data_directory, load_splits

_REFERENCE = "AutoGluon 1.4 (best, 4h)"
#: The label and the hardware, by the system's name in `scores.csv`.
_SYSTEMS = {
    "TA-TABPFN-3 (default)": ("TabPFN-3", "GPU"),
    "REALTABPFN-V2.5 (tuned + ensemble)": ("RealTabPFN-2.5, tuned", "GPU"),
    "AutoGluon 1.5 (extreme, 4h)": ("AutoGluon 1.5, extreme", "GPU"),
    "TABICLV2 (default)": ("TabICL 2", "GPU"),
    "REALMLP_GPU (tuned + ensemble)": ("RealMLP, tuned", "GPU"),
    _REFERENCE: ("AutoGluon 1.4, best", "CPU"),
    "CAT (tuned + ensemble)": ("CatBoost, tuned", "CPU"),
    "GBM (tuned + ensemble)": ("LightGBM, tuned", "CPU"),
    "CAT (default)": ("CatBoost", "CPU"),
    "GBM (default)": ("LightGBM", "CPU"),
}
_STYLES = {"GPU": {"marker": "^", "color": "C1"}, "CPU": {"marker": "s", "color": "0.4"}}


def measure_tabarena(options: Options) -> Rows:
    """RMSE over AutoGluon's on TabArena at 1 s and at --budget. Redraws the README's plot."""
    scores = pl.read_csv(get_data_directory(options) / "scores.csv").filter(fold=0)
    reference = scores.filter(system=_REFERENCE).select("table", reference="rmse")
    scores = scores.join(reference, on="table").with_columns(
        ratio=pl.col("rmse") / pl.col("reference")
    )
    ratios: dict[float, list[float]] = {1: [], options.budget: []}
    for name, reference_rmse in filter(lambda row: options.is_selected(row[0]), reference.rows()):
        splits = list(load_splits(Options(options.data, [name], options.seeds)))
        for budget, values in ratios.items():
            errors = [score_model(fit_split(split, budget).result, split) for split in splits]
            values.append(np.mean(errors) / reference_rmse)
        yield name, {f"{budget:g} s": values[-1] for budget, values in ratios.items()}
    if not options.tables:
        _plot_ratios(scores, ratios).savefig(PROJECT_DIRECTORY / "docs/images/published.png")


def _plot_ratios(scores: pl.DataFrame, ratios: dict[float, list[float]]) -> Figure:
    figure = Figure(figsize=(7, 4), dpi=130, layout="constrained")
    ax = figure.subplots()
    means = list(map(compute_geometric_mean, ratios.values()))
    ax.plot(list(ratios), means, "o-", linewidth=2.5, label="cookoff, on two CPU cores")
    for hardware, style in _STYLES.items():
        ax.scatter([], [], label=f"published, on a {hardware}", **style)
    for system, (label, hardware) in _SYSTEMS.items():
        rows = scores.filter(system=system)
        point = rows["fit_s"].median(), compute_geometric_mean(rows["ratio"])
        ax.scatter(*point, **_STYLES[hardware])
        ax.annotate(label, point, xytext=(6, 0), textcoords="offset points", va="center", size=9)
    ax.set(xscale="log", xlim=(0.7, 2e5), xlabel="time to fit (median of the tables)")
    ax.set_xticks([1, 10, 60, 600, 3600, 14400], ["1 s", "10 s", "1 min", "10 min", "1 h", "4 h"])
    ax.set(ylabel="test RMSE / AutoGluon 1.4's")
    ax.set_title(f"{len(ratios[1])} TabArena tasks; lower is better", loc="left")
    ax.legend(frameon=False, loc="upper right")
    ax.minorticks_off()
    ax.spines[["top", "right"]].set_visible(False)
    return figure
