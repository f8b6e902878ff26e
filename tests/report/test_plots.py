import io

import numpy as np
import pytest
from matplotlib.figure import Figure

from cookoff import AutoRegressor, plots

ARGUMENTS = {
    "explanation": lambda case: (case.X,),
    "family_time": lambda case: (),
    "forest_shape": lambda case: (case.X, "node_size"),
    "importance": lambda case: (case.X, case.y),
    "partial_dependence": lambda case: (case.X, case.names[2]),
    "predicted_against_actual": lambda case: (),
    "progress": lambda case: (),
    "residuals": lambda case: (case.X, case.y),
    "trials": lambda case: ("forest",),
}


@pytest.mark.filterwarnings("ignore:Glyph")
@pytest.mark.parametrize("name", plots.__all__)
def test_plot_draws_on_the_axes_argument(case, name):
    ax = Figure().subplots()
    assert getattr(plots, name)(case.regressor, *ARGUMENTS[name](case), ax=ax) is ax
    assert ax.has_data()
    # A name that is parsed as mathtext fails here.
    ax.figure.savefig(io.BytesIO(), format="png")


def test_plots_show_the_values_of_the_model(case):
    ax = plots.residuals(case.model, case.X, case.y, ax=Figure().subplots())
    expected = case.y.to_numpy() - case.model.predict(case.X)
    assert np.sort(ax.lines[0].get_ydata()) == pytest.approx(np.sort(expected))
    ax = plots.importance(case.model, case.X, case.y, top=3, ax=Figure().subplots())
    assert [label.get_text() for label in ax.get_yticklabels()] == case.names


def test_invalid_arguments_raise(case):
    with pytest.raises(ValueError, match="no column 'nois'"):
        plots.partial_dependence(case.model, case.X, "nois")
    with pytest.raises(ValueError, match="family 'gp'"):
        plots.trials(case.model, "gp")
    with pytest.raises(TypeError, match="fitted"):
        plots.progress(AutoRegressor())
