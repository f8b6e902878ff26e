"""The Matplotlib style that all plots share, and their conversion to inline SVG."""

import io
import re
import threading
import unicodedata
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import matplotlib as mpl
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator
lazy from markupsafe import Markup, escape
lazy from matplotlib.backends.backend_svg import FigureCanvasSVG

from cookoff.columns.cells import shorten_text
from cookoff.io.messages import escape_for_terminal

BLUE, DARK, GRAY, LIGHT_GRAY, ORANGE = "#0f6fb8", "#2b3440", "#97a1ae", "#e6e9ed", "#d9730d"
_MAX_ROW_LABEL_LENGTH = 26
# Matplotlib's default font lacks Chinese, Japanese and Korean, and it has no automatic fallback.
_CJK_FONTS = (
    "Noto Sans CJK SC",
    "Noto Sans CJK JP",
    "Microsoft YaHei",
    "PingFang SC",
    "Hiragino Sans GB",
    "Malgun Gothic",
    "WenQuanYi Zen Hei",
    "Arial Unicode MS",
)
_FONT_SIZE = 9
_PAGE_STYLE = {
    "svg.fonttype": "none",  # Text stays text, which the browser draws with its fonts.
    "svg.hashsalt": "cookoff",
    "font.size": _FONT_SIZE,
    "axes.edgecolor": GRAY,
    "axes.labelcolor": DARK,
    "axes.facecolor": "none",
    "figure.facecolor": "none",
    "xtick.color": GRAY,
    "xtick.labelcolor": DARK,
    "ytick.color": GRAY,
    "ytick.labelcolor": DARK,
}
_SVG_METADATA_KEYS = "Creator", "Date", "Format", "Type"
# Ids that several plots would share, a style that would apply to the whole page, and indentation.
_REMOVED_SVG = re.compile(r'(?<=<g) id="[^"]*"|<style.*?</style>|\n +(?=<)', re.DOTALL)
# `rcParams` is global to the process.
_STYLE_LOCK = threading.Lock()


def format_tick(value: float, _position: Any = None) -> str:
    for scale, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if max(scale, 1e4) <= abs(value) < 1e12:
            return f"{value / scale:.9g}{suffix}"
    return f"{value:z.9g}"


def set_up_axes(ax: Axes, x_label: str, y_label: str = "", *, grid: str = "y") -> None:
    """Set the labels, numeric ticks and grid of `ax`. Call it before setting other ticks."""
    for axis, label in ((ax.xaxis, x_label), (ax.yaxis, y_label)):
        axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axis.set_major_formatter(FuncFormatter(format_tick))
        axis.set_label_text(
            shorten_text(escape_for_terminal(label), 44), **_get_text_properties(label)
        )
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_axisbelow(True)
    (ax.yaxis if grid == "y" else ax.xaxis).grid(True, color=LIGHT_GRAY, linewidth=0.8)


def set_row_labels(ax: Axes, names: Sequence[str]) -> None:
    """Label the y positions 0, 1, ... with `names`, from the top."""
    labels = [shorten_text(escape_for_terminal(name), _MAX_ROW_LABEL_LENGTH) for name in names]
    ax.set_yticks(range(len(labels)), labels, **_get_text_properties(*labels))
    ax.set_ylim(len(labels) - 0.4, -0.6)
    ax.tick_params(axis="y", length=0)


def _get_text_properties(*texts: str) -> dict[str, Any]:
    """Return the properties that make Matplotlib draw `texts` literally, not as mathtext."""
    properties: dict[str, Any] = {"parse_math": False, "usetex": False}
    if not all(map(str.isascii, texts)):
        properties["fontfamily"] = [*mpl.rcParams["font.family"], *_find_cjk_fonts()]
    return properties


@cache
def _find_cjk_fonts() -> list[str]:
    installed = set(font_manager.get_font_names())
    return [name for name in _CJK_FONTS if name in installed]


@contextmanager
def use_page_style() -> Iterator[None]:
    """Replace the user's `rcParams` by the style of the HTML page."""
    defaults: Any = {
        key: mpl.rcParamsDefault[key]
        for key in mpl.rcParamsDefault
        if "." in key and not key.startswith("backend")
    }
    with _STYLE_LOCK, mpl.rc_context(defaults | _PAGE_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def render_svg(
    draw: Callable[..., Any], *arguments: Any, size: tuple[int, int], label: str
) -> Markup:
    """Return `draw(ax, *arguments)` as an SVG element of `size` points.

    The margins are estimated here, because a layout engine would draw the figure twice.
    """
    width, height = size
    figure = Figure((width / 72, height / 72))
    ax = figure.add_axes((0, 0, 1, 1))
    draw(ax, *arguments)
    ticks = ax.yaxis.get_major_formatter().format_ticks(list(ax.yaxis.get_majorticklocs()))
    left = max(map(_estimate_text_width, ticks), default=0) + (24 if ax.get_ylabel() else 6)
    left, bottom = max(min(left, 0.6 * width), 14), 33
    ax.set_position(
        (left / width, bottom / height, 1 - (left + 14) / width, 1 - (bottom + 7) / height)
    )
    # Fixed positions keep Matplotlib from measuring every tick label.
    ax.xaxis.set_label_coords(0.5, -21 / (height - bottom - 7))
    ax.yaxis.set_label_coords(-(left - 11) / (width - left - 14), 0.5)
    ax.set_title("", y=1)
    text = io.StringIO()
    FigureCanvasSVG(figure).print_svg(text, metadata=dict.fromkeys(_SVG_METADATA_KEYS))
    body = _REMOVED_SVG.sub("", text.getvalue().split("<svg", 1)[1].split(">", 1)[1])
    return Markup(
        f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="{escape(label)}">{body}'
    )


def _estimate_text_width(text: str) -> float:
    """Return the approximate width of `text` in a browser, in points."""
    width = 0.0
    for character in text:
        is_wide = unicodedata.east_asian_width(character) in "WF" or character in "MWm"
        width += 1.0 if is_wide else 0.72 if character.isupper() else 0.58
    return _FONT_SIZE * width
