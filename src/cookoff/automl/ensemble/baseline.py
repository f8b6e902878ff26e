"""The linear model that reports compare with, and that is the fallback if no trial finishes."""

import numpy as np

from cookoff.automl.data.training_set import TrainingSet
from cookoff.automl.ensemble.selection import EnsembleFit
from cookoff.families.base import Shape, Task
from cookoff.families.linear import LinearFamily
from cookoff.features.matrices import build_dense_matrix, plan_dense_matrix
from cookoff.model.ensemble import Ensemble, FoldModel, Member

_MAX_CELLS = 300_000
_MIN_ROWS = 300


def fit_linear_baseline(data: TrainingSet) -> EnsembleFit:
    """Fit a ridge regression or a GLM on a sample of the rows.

    Its validation predictions are leave-one-out for any splitter, which can only favor it.
    """
    step = max(1, min(-(-data.X.size // _MAX_CELLS), len(data.y) // _MIN_ROWS))
    rows = np.arange(0, len(data.y), step)
    y, weights = data.y_standardized[rows], data.weights[rows] / data.weights[rows].mean()
    inner_folds = data.splitter.make_inner_folds(rows, 4)
    builder = plan_dense_matrix(data.X[rows], data.n_categories, y, weights, inner_folds)
    preprocessor, X = build_dense_matrix(builder, unskew=False)

    valid = data.validation_rows[data.get_sample_positions()]
    is_sampled = valid % step == 0
    family, objective = LinearFamily(), data.objective
    transformer = data.get_target_transformer(family, {})
    task = Task(
        X,
        transformer.transform(y),
        objective.get_loss_weights(data.y[rows], weights),
        data.seed,
        left_out=valid[is_sampled] // step,
        loss="tweedie" if data.uses_link(family) else "squared",
        power=objective.metric.tweedie_power,
        directions=data.get_directions(preprocessor),
    )
    fit = family.fit(task, {}, family.ladder(Shape(len(X), X.shape[1], len(valid)))[0])
    predictions = np.empty(len(valid))
    predictions[is_sampled] = fit.predictions
    X_unsampled = preprocessor.transform(data.X[valid[~is_sampled]])
    predictions[~is_sampled] = fit.predictor.predict(X_unsampled)
    if objective.metric.training_loss != task.loss:  # Shift the fitted mean to the quantile.
        transformer = objective.calibrate_transformer(
            transformer, predictions, data.y[valid], data.weights[valid]
        )
    ensemble = Ensemble([Member((FoldModel(preprocessor, fit.predictor),), transformer)], [1.0])
    return EnsembleFit(ensemble, transformer.inverse_transform(predictions[:, None]), valid)
