"""One look for every figure and diagram, with one colour for each rank."""

from typing import Any

import matplotlib
from cycler import cycler
from matplotlib.figure import Figure

# The site makes each dark image by replacing these four colours, so draw text, lines and
# backgrounds in no others.
INK, MUTED, FAINT, PAPER = "#1f2933", "#66727f", "#dde2e7", "#ffffff"
DARK = {INK: "#e6eaee", MUTED: "#9da9b5", FAINT: "#36404b", PAPER: "#14181e"}
RANK_COLORS = (
    "#2f86d6",
    "#e0821f",
    "#21a179",
    "#d1568f",
    "#8f6fdb",
    "#b89b12",
    "#22a6bd",
    "#d95548",
)
#: For series that are not ranks, such as methods or kinds of memory.
SERIES_COLORS = ("#7c6bc4", "#3d9fa8", "#c2703d", "#8a9a3b", "#b85c74", "#7d8b99")

_STYLE: dict[Any, Any] = {
    **dict.fromkeys(["text.color", "axes.labelcolor", "xtick.labelcolor", "ytick.labelcolor"], INK),
    **dict.fromkeys(["axes.edgecolor", "xtick.color", "ytick.color"], MUTED),
    **dict.fromkeys(["figure.facecolor", "axes.facecolor"], PAPER),
    **dict.fromkeys(["axes.spines.top", "axes.spines.right", "legend.frameon"], False),
    "axes.axisbelow": True,
    "axes.prop_cycle": cycler(color=SERIES_COLORS),
    "axes.titlelocation": "left",
    "axes.titlesize": 12,
    "font.size": 11.5,
    "grid.color": FAINT,
    "lines.linewidth": 1.8,
    "svg.hashsalt": "everyrank",
}


def rank_color(rank: int) -> str:
    """The colour of a rank, the same in every figure and diagram."""
    return RANK_COLORS[rank % len(RANK_COLORS)]


def subplots(rows: int = 1, height: float = 3.2, **options: Any) -> tuple[Figure, Any]:
    """A figure with ``rows`` axes above each other, narrow enough to read on a phone.

    ``height`` is that of the whole figure, in inches. Pass the figure to :meth:`Run.show
    <everyrank.Run.show>`.
    """
    matplotlib.rcParams.update(_STYLE)
    figure = Figure(figsize=(6, height), layout="constrained")
    return figure, figure.subplots(rows, **options)


def plain(text: str) -> str:
    """A user's text as a label. Matplotlib would read what stands between two ``$`` as TeX."""
    return text.replace("$", r"\$")
