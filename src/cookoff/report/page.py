"""Render the HTML page from the Jinja templates, which escape every value."""

import html
import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from typing import Any
lazy from importlib import metadata

lazy from jinja2 import Environment, PackageLoader, StrictUndefined

from cookoff.atomic import atomic_write
from cookoff.columns.cells import shorten_text
from cookoff.io.messages import escape_for_terminal
from cookoff.objectives.registry import get_report_metric
from cookoff.report import formatting, sentences
from cookoff.report.details import ReportPart
lazy from cookoff.report import axes, drawing

# Width and height in points, for the whole page and for a half, a third and a quarter of it.
_PLOT_SIZES = {"WIDE": (730, 225), "LARGE": (355, 225), "SMALL": (270, 180), "TINY": (210, 165)}
_TYPESET_METRICS = {"r2": "R²", "1 - R2": "1 − R²"}


@dataclass(frozen=True, repr=False)
class Report:
    """A self-contained HTML report, as the `report` methods return it.

    A notebook displays it when it is the last value of a cell.

    Attributes
    ----------
    html : str
        The page. It loads no resource and runs no script.
    parts : list of ReportPart
        The records that the page was rendered from, one for each target. Their layout is
        internal: use `evaluate` and `importance` to get the numbers.

    Examples
    --------
    >>> import numpy as np
    >>> import cookoff
    >>> X = np.random.default_rng(0).normal(size=(200, 2))
    >>> model = cookoff.AutoRegressor(max_trials=1, families=["linear"], random_state=0)
    >>> report = model.fit(X, X[:, 0]).report()
    >>> "Validation error" in report.html
    True
    """

    html: str
    parts: list[ReportPart]

    def _repr_html_(self) -> str:
        # The iframe isolates the styles. Inside it, the page's links would load the notebook.
        page = self.html.replace("</style>", "nav { display: none; }</style>", 1)
        return (
            f'<iframe sandbox title="cookoff report" srcdoc="{html.escape(page)}" '
            'style="width: 100%; height: 720px; border: 1px solid #8886"></iframe>'
        )

    def __repr__(self) -> str:
        return "<cookoff report>"


def write_page(path: str | os.PathLike[str] | None, parts: Iterable[ReportPart]) -> Report:
    """Render one page for all `parts`, and write it atomically unless `path` is None."""
    parts = list(parts)
    with axes.use_page_style():
        page = render_template(
            "page.html",
            parts=parts,
            render_svg=axes.render_svg,
            drawing=drawing,
            timestamp=f"{datetime.now():%Y-%m-%d %H:%M}",
            version=metadata.version("cookoff"),
        )
    encoded = page.encode("utf-8", "backslashreplace")
    if path is not None:
        with atomic_write(path) as file:
            file.write(encoded)
    return Report(encoded.decode(), parts)


def render_template(template: str, **values: Any) -> str:
    return _get_environment().get_template(template).render(values)


@cache
def _get_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("cookoff.report"),
        autoescape=True,
        undefined=StrictUndefined,
        optimized=False,  # A template is rendered once, so constant folding only costs time.
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "number": formatting.format_number,
        "percent": formatting.format_percent,
        "fraction": formatting.format_fraction,
        "duration": formatting.format_duration,
        "file_size": formatting.format_file_size,
        "count": formatting.format_count,
        "integer": "{:,}".format,
        "signed_percent": "{:+z,.1%}".format,
        "metric_label": lambda name: _TYPESET_METRICS.get(name) or formatting.format_metric(name),
        "param": lambda v: f"{v:.3g}" if isinstance(v, float) else shorten_text(str(v), 80),
        "shorten": shorten_text,
        "printable": escape_for_terminal,
    }
    environment.tests["finite"] = math.isfinite
    environment.globals |= {"sentences": sentences, "get_metric": get_report_metric, **_PLOT_SIZES}
    return environment
