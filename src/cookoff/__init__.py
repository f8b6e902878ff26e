"""The most accurate regression model that a CPU can find in a few seconds."""

# Names load on first use, so that `--help` and prediction never wait for scikit-learn.
lazy from cookoff.automl.regressor import AutoRegressor, refit
lazy from cookoff.data_warning import DataWarning
lazy from cookoff.io.messages import TableFileError
lazy from cookoff.io.reading import read_table
lazy from cookoff.kernels.gp import SparseGPRegressor
lazy from cookoff.kernels.smoother import KernelSmoother
lazy from cookoff.model.model import Model, MultiTargetModel, load
lazy from cookoff.report import plots
lazy from cookoff.search.options import SchedulerOptions
lazy from cookoff.search.scheduler import Scheduler, make_rungs
lazy from cookoff.search.space import make_sampler
lazy from cookoff.search_cv.estimator import ASHASearchCV
lazy from cookoff.serialization.archive import ModelFileError
lazy from cookoff.trees.boosted import BoostedTreesRegressor
lazy from cookoff.trees.chef import ChefDecisionTreeRegressor, ChefRandomForestRegressor
lazy from cookoff.trees.diagnostics import plot_shapes, shape_table
lazy from cookoff.trees.self_tuning import ChefRandomForestRegressorCV

__version__ = "0.3.0"

__all__ = [
    "ASHASearchCV",
    "AutoRegressor",
    "BoostedTreesRegressor",
    "ChefDecisionTreeRegressor",
    "ChefRandomForestRegressor",
    "ChefRandomForestRegressorCV",
    "DataWarning",
    "KernelSmoother",
    "Model",
    "ModelFileError",
    "MultiTargetModel",
    "Scheduler",
    "SchedulerOptions",
    "SparseGPRegressor",
    "TableFileError",
    "load",
    "make_rungs",
    "make_sampler",
    "plot_shapes",
    "plots",
    "read_table",
    "refit",
    "shape_table",
]


def __dir__() -> list[str]:
    """Omit the subpackages, which importing adds to this module."""
    return [*__all__, "__version__"]
