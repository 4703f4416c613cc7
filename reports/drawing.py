"""Matplotlib figures as SVG that can stand within a page."""

import io
import warnings
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, Concatenate, ParamSpec

import matplotlib.style
from markupsafe import Markup
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, ScalarFormatter

Parameters = ParamSpec("Parameters")

# The colours of what a chart is about, of what that is compared with, and of a highlight.
OWN = "#2b6cb0"
OTHER = "#9aa5b1"
ACCENT = "#dd6b20"
# In inches.
WIDTH = 10.0

_SUFFIXES = {1e9: "bn", 1e6: "M", 1e3: "k"}
_STYLE: dict[str, Any] = {
    # The browser sets the text, so a label in any script is drawn, and can be searched for.
    "svg.fonttype": "none",
    "svg.hashsalt": "shardfit",
    "text.parse_math": False,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": OTHER,
    "axes.formatter.useoffset": False,
    "legend.frameon": False,
}


def chart(draw: Callable[Concatenate[Figure, Parameters], None]) -> Callable[Parameters, Markup]:
    """Turn a function that fills a figure into one that returns its SVG."""

    @wraps(draw)
    def as_svg(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Markup:
        """Draw on a new figure in the reports' style, and return it as an svg element."""
        with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
            # Matplotlib's own font only measures the text.
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
            figure = Figure(layout="constrained")
            text = io.StringIO()
            draw(figure, *args, **kwargs)
            for axes in figure.axes:
                _shorten_large_numbers(axes.xaxis)
                _shorten_large_numbers(axes.yaxis)
            figure.savefig(text, format="svg", dpi=150, metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
        document = text.getvalue()
        return Markup(document[document.index("<svg") :])

    return as_svg


def _shorten_large_numbers(axis: Axis) -> None:
    """Write 250000 as 250k, so that labels neither overlap nor need a factor in the corner."""
    low, high = axis.get_view_interval()
    if not isinstance(axis.get_major_formatter(), ScalarFormatter):
        return
    for size, suffix in _SUFFIXES.items():
        if max(abs(low), abs(high)) >= 10 * size:
            axis.set_major_formatter(FuncFormatter(partial(_in_units_of, size, suffix)))
            return


def _in_units_of(size: float, suffix: str, value: float, _place: int) -> str:
    """Write a tick's value in units of `size`, such as 250k. Matplotlib also passes the tick's place."""
    return f"{value / size:,.10g}{suffix}" if value else "0"


def shortened(label: str, most: int = 22) -> str:
    """Cut a label to one line that fits beside an axis."""
    line = "".join(character if character.isprintable() else " " for character in label)
    return line if len(line) <= most else f"{line[: most - 1]}…"
