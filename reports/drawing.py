"""Matplotlib figures as SVG that can stand within a page."""

import io
import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate, ParamSpec

import matplotlib.style
from markupsafe import Markup
from matplotlib.figure import Figure

Parameters = ParamSpec("Parameters")

OWN, OTHER, ACCENT = "#2b6cb0", "#9aa5b1", "#dd6b20"
WIDTH = 10.0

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
    """Turns a function that fills a figure into one that returns its SVG."""

    @wraps(draw)
    def as_svg(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Markup:
        with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
            # Matplotlib's own font only measures the text.
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
            figure, text = Figure(layout="constrained"), io.StringIO()
            draw(figure, *args, **kwargs)
            figure.savefig(text, format="svg", dpi=150, metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
        return Markup(text.getvalue()[text.getvalue().index("<svg") :])

    return as_svg


def shortened(label: str, most: int = 22) -> str:
    """One line that fits beside an axis."""
    line = "".join(character if character.isprintable() else " " for character in label)
    return line if len(line) <= most else f"{line[: most - 1]}…"
