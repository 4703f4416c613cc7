"""How true a model's probabilities are on its dev rows."""

import numpy as np
from matplotlib.figure import Figure

from shardfit.learning.metrics.calibration import Bands
from shardfit.reports.drawing import ACCENT, OTHER, OWN, chart

_TICKS = (0, 0.01, 0.05, 0.2, 0.5, 1)
_Z = 1.96


@chart
def reliability(figure: Figure, bands: Bands, threshold: float | None) -> None:
    """Draw the share that came true against the predicted probability.

    The axes are square roots, which leaves room for the small probabilities of a rare class.
    """
    expected, found, counts = np.array(bands).T
    figure.set_size_inches(3.4, 3.3)
    axes = figure.add_subplot(aspect="equal")
    axes.plot([0, 1], [0, 1], color=OTHER, linewidth=1)
    # Wilson's interval.
    middle = (found * counts + _Z**2 / 2) / (counts + _Z**2)
    reach = _Z * np.sqrt((found * (1 - found)).clip(0) * counts + _Z**2 / 4) / (counts + _Z**2)
    axes.vlines(np.sqrt(expected), np.sqrt((middle - reach).clip(0)), np.sqrt(middle + reach), color=OWN, linewidth=0.8)
    axes.plot(np.sqrt(expected), np.sqrt(found), "o", color=OWN, markersize=4, clip_on=False)
    if threshold is not None:
        axes.axvline(np.sqrt(threshold), color=ACCENT, linestyle="--", linewidth=1, label="threshold")
        axes.legend(loc="lower right")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_ticks(np.sqrt(_TICKS), [f"{tick:.0%}" for tick in _TICKS])
    axes.set(xlabel="predicted probability", ylabel="share that came true", xlim=(0, 1), ylim=(0, 1))
