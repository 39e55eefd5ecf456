"""The ``simulator-error`` directive: simulated step times against published ones."""

import io
import json
from pathlib import Path
from statistics import median
from typing import Any

from docutils import nodes
from sphinx.util.docutils import SphinxDirective

from _ext.diagrams import themed_images
from everyrank import plots
from everyrank.gpus.speed import TABLE

RESULTS = Path("benchmarks", "simulate", "results.json")
#: A run that is off by more than this is listed.
MISS = 0.15


def _error(run: dict[str, Any]) -> float:
    return run["simulated"] / run["measured"] - 1


def figure_svg(runs: list[dict[str, Any]]) -> str:
    figure, axes = plots.subplots()
    ends = [0.8 * min(run["measured"] for run in runs), 1.2 * max(run["measured"] for run in runs)]
    low, high = ([end * factor for end in ends] for factor in (1 - MISS, 1 + MISS))
    band = f"within {MISS:.0%}"
    axes.fill_between(ends, low, high, color=plots.MUTED, alpha=0.2, lw=0, label=band)
    for fitted, label in ((True, "fitted to"), (False, "not fitted to")):
        own = [run for run in runs if run["fitted"] == fitted]
        color = plots.SERIES_COLORS[0 if fitted else 2]
        times = ([run[key] for run in own] for key in ("measured", "simulated"))
        axes.plot(*times, "x" if fitted else "o", color=color, markersize=4, label=label)
    axes.set(xscale="log", yscale="log", xlabel="published step (s)", ylabel="simulated step (s)")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
    axes.legend()
    figure.savefig(svg := io.StringIO(), format="svg", metadata={"Date": None})
    return svg.getvalue()


def markdown(runs: list[dict[str, Any]]) -> str:
    error = TABLE["error"]
    planner = median(abs(run["planned"] / run["measured"] - 1) for run in runs if not run["fitted"])
    misses = sorted((run for run in runs if abs(_error(run)) > MISS), key=_error)
    lines = [
        f"**On the {error['runs']} runs that nothing was fitted to, the median error is "
        f"{error['median']:.1%}, and nine in ten are within {error['nine_in_ten']:.1%}.** "
        f"[The planner](planner.md) runs no script, and its median is {planner:.1%}. Of all "
        f"{len(runs)} runs, these {len(misses)} are off by more than {MISS:.0%}:",
        "",
        "| model | GPUs | sequence length | published | simulated | error |",
        "|---|---|---|---|---|---|",
    ]
    lines += [
        f"| {run['model']} | {run['gpus']} × {run['gpu']} | {int(run['sequence_length']):,} | "
        f"{run['measured']:.2f} s | {run['simulated']:.2f} s | {_error(run):+.0%} |"
        for run in misses
    ]
    return "\n".join(lines)


class SimulatorError(SphinxDirective):
    """``{simulator-error}``, in a MyST page: the plot, the score and every miss."""

    def run(self) -> list[nodes.Node]:
        root = Path(self.env.srcdir)
        self.env.note_dependency(root / RESULTS)
        runs = json.loads((root / RESULTS).read_bytes())["runs"]
        alt = "Simulated against published step times, on logarithmic axes, near the diagonal."
        images = themed_images(root, "simulator-error", figure_svg(runs), alt, "figure")
        return [*images, *self.parse_text_to_nodes(markdown(runs))]
