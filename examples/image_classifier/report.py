"""The curves and the confusion matrix."""

import csv
import re
from collections import Counter
from collections.abc import Sequence

import torch
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from torch import Tensor

from everyrank import Run, plots, training
from everyrank.common.files import replacing
from everyrank.errors import printable

CONFUSION = "confusion.csv"
_SHOWN = 20
#: With more classes, the whole matrix would be mostly zeros, and larger than the data.
_MAX_MATRIX_CLASSES = 1000


def curves(run: Run) -> Figure:
    figure, (above, below) = plots.subplots(2, height=4.4, sharex=True)
    training.plot_curve(above, run, "loss", "training batch")
    training.plot_curve(above, run, "val_loss", "held-out images")
    training.plot_curve(below, run, "val_accuracy", "held-out images")
    above.set(ylabel="loss (nats)", ylim=0)
    above.legend()
    below.set(xlabel="step", ylabel="accuracy (0 to 1)")
    return figure


def _matrix(labels: Tensor, predicted: Tensor, shown: Tensor) -> Tensor:
    """``[i, j]`` counts the images of class ``shown[i]`` that were taken for ``shown[j]``."""
    among = torch.isin(labels, shown) & torch.isin(predicted, shown)
    rows, columns = (torch.searchsorted(shown, classes[among]) for classes in (labels, predicted))
    return (rows * len(shown) + columns).bincount(minlength=len(shown) ** 2).view(len(shown), -1)


def confusion(labels: Tensor, predicted: Tensor, classes: Sequence[str]) -> Figure:
    """Of many classes, it shows the 20 with the most mistakes."""
    wrong = (labels != predicted) & (predicted >= 0)
    mistakes = torch.cat([labels[wrong], predicted[wrong]]).bincount(minlength=len(classes))
    shown = mistakes.topk(min(_SHOWN, len(classes))).indices.sort().values
    counts = _matrix(labels, predicted, shown)
    names = [_without_controls(classes[i]) for i in shown]
    names = [plots.plain(name if len(name) < 20 else name[:18] + "…") for name in names]
    figure, axes = plots.subplots(height=5.2)
    tint = LinearSegmentedColormap.from_list("", [plots.SERIES_COLORS[1] + a for a in ("00", "bb")])
    axes.pcolormesh(counts / counts.sum(1, keepdim=True).clamp(min=1), cmap=tint, vmin=0, vmax=1)
    for row, column in counts.nonzero().tolist():
        size = min(11, 110 / len(names))
        axes.text(
            column + 0.5, row + 0.5, int(counts[row, column]), ha="center", va="center", size=size
        )
    middles = [i + 0.5 for i in range(len(names))]
    axes.set_xticks(middles, names, rotation=45, ha="right", rotation_mode="anchor")
    axes.set_yticks(middles, names)
    axes.set(xlabel="predicted class", ylabel="true class")
    axes.invert_yaxis()
    return figure


def _without_controls(text: str) -> str:
    """Spelt out: a terminal would obey them, and an SVG file may not hold them."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: printable(found[0]), text)


def as_cell(text: str) -> str:
    """A spreadsheet would take text that starts with one of these for a formula."""
    text = _without_controls(text)
    is_formula = text.startswith(tuple("=+-@")) and not text.removeprefix("-").isdecimal()
    return f"'{text}" if is_formula else text


def write_confusion(run: Run, labels: Tensor, predicted: Tensor, classes: Sequence[str]) -> None:
    """A matrix with a row for each true class or, past 1,000 classes, its cells that are not 0."""
    names = list(map(as_cell, classes))
    with (
        replacing(run.out / CONFUSION) as partial,
        partial.open("w", encoding="utf-8", newline="") as file,
    ):
        writer = csv.writer(file)
        if len(classes) <= _MAX_MATRIX_CLASSES:
            counts = _matrix(labels, predicted, torch.arange(len(classes)))
            writer.writerow(["true class", *names])
            writer.writerows([name, *row.tolist()] for name, row in zip(names, counts, strict=True))
        else:
            cells = Counter(zip(labels.tolist(), predicted.tolist(), strict=True))
            writer.writerow(["true class", "predicted class", "images"])
            writer.writerows([names[i], names[j], n] for (i, j), n in sorted(cells.items()))
