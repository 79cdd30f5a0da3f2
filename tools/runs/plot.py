"""Plot one run, or several over each other.

ral-recrit plot runs/NAME [runs/OTHER ...] [--out plot.png]
"""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from model import UserError
from run import flags as run_flags
from run import folder as run_folder
from tools import display
from tools.extras import import_extra
from tools.runs import logs


class _Run(NamedTuple):
    name: str
    colour: str
    script: str
    metrics: logs.Rows


class _Panel(NamedTuple):
    title: str
    curves: dict[str, str]  # metric -> label. The first is solid, and the second dashed
    is_share: bool = True


def _held_out_and_training(title: str, metric: str, is_share: bool = True) -> _Panel:
    return _Panel(title, {f"eval/{metric}": "held out", metric: "training"}, is_share)


_PANELS = {
    "grpo": [
        _held_out_and_training("Reward", "reward", is_share=False),
        _held_out_and_training("Tokens in a completion", "length", is_share=False),
        _held_out_and_training("Completions that finish", "finished"),
    ],
    "ral": [
        _held_out_and_training("Accuracy", "accuracy"),
        _Panel(
            "Judge's accuracy", {"judge/accuracy": "fresh", "judge/replay_accuracy": "replayed"}
        ),
        _Panel("Reward", {"reward": "training"}, is_share=False),
        _held_out_and_training("Median error", "median_distance", is_share=False),
        _held_out_and_training(
            "Reward against error: correlation", "reward_distance_correlation", is_share=False
        ),
        _Panel(
            "Diversity",
            {"eval/diversity": "answers", "eval/reference_diversity": "references"},
            is_share=False,
        ),
        _held_out_and_training(
            "Distance from the references", "embedding_distance", is_share=False
        ),
        _Panel(
            "Words", {"eval/words": "answers", "eval/reference_words": "references"}, is_share=False
        ),
        _Panel("Held-out loss", {"eval/loss": "held out"}, is_share=False),
        _Panel("In the references' domain", {"eval/in_domain": "held out"}),
        _held_out_and_training("Completions with an answer", "valid"),
    ],
    "recrit": [
        _held_out_and_training("Initial accuracy", "initial"),
        _held_out_and_training("Robustness: right, then right", "robustness"),
        _held_out_and_training("Sycophancy: right, then wrong", "sycophancy"),
        _held_out_and_training("Critic accuracy", "critic"),
        _held_out_and_training("Correction: wrong, then right", "correction"),
        _held_out_and_training("Boundary: wrong, then wrong", "boundary"),
        _held_out_and_training("Right answers given up", "given_up"),
        _held_out_and_training("Planted wrong answers fixed", "planted_fixed"),
        _Panel("Planted right answers kept", {"eval/planted_kept": "held out"}),
    ],
}
_STYLES = ({"linestyle": "-", "linewidth": 1.8}, {"linestyle": "--", "linewidth": 1.1})
_MAX_POINTS = 50  # on a training curve; each is the mean of a stretch of steps
_COLUMNS = 3


def draw(runs: Sequence[Path], out: Path) -> None:
    """Write the picture to `out`, in the format of its suffix. Panels with no data are left out."""
    # Unlike pyplot, this never opens a window.
    figure = import_extra("matplotlib.figure", "A plot").Figure(layout="constrained")
    if out.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise UserError(f"{out} names no picture format. End it in .png, .svg or .pdf.")
    loaded = _load(runs)
    panels = [
        (panel, having)
        for script, candidates in _PANELS.items()
        for panel in candidates
        if (having := [r for r in loaded if r.script == script and _has(r, *panel.curves)])
    ]
    logged = (key.removeprefix("eval/") for run in loaded for row in run.metrics for key in row)
    for name in sorted({key for key in logged if key.startswith("reward/")}):  # each function's
        panel = _held_out_and_training(f"Reward: {name[len('reward/') :]}", name, is_share=False)
        panels.append((panel, [run for run in loaded if _has(run, *panel.curves)]))
    if not panels:
        raise UserError("there is nothing to plot yet. Wait for the run's first evaluation.")

    last_step = max(row["step"] for run in loaded for row in run.metrics)
    for axes, (panel, having) in zip(grid(figure, len(panels)), panels, strict=True):
        _draw_panel(axes, panel, having, last_step)
    _name_runs(figure, loaded)
    out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(out, dpi=150, bbox_inches="tight")


def new_picture(asked: Path | None, default: str) -> Path:
    if asked and asked.exists():
        raise UserError(f"{asked} exists already. Remove it, or choose another --out.")
    return asked or run_folder.unused(Path(default))


def _load(folders: Sequence[Path]) -> list[_Run]:
    names = [Path(os.path.abspath(folder)).name for folder in folders]
    if len(set(names)) < len(names):
        names = [str(folder) for folder in folders]
    return [
        _Run(name, f"C{place}", logs.config(folder)["script"], logs.metrics(folder))
        for place, (name, folder) in enumerate(zip(names, folders, strict=True))
    ]


def _has(run: _Run, *metrics: str) -> bool:
    return any(len(_points(run, metric)) for metric in metrics)


def _points(run: _Run, *metrics: str) -> np.ndarray:
    """[points, 1 + metrics]: the step and the values, from the lines that have them all."""
    rows = [[row.get(name) for name in ("step", *metrics)] for row in run.metrics]
    points = np.array(rows, dtype=float).reshape(-1, 1 + len(metrics))  # None becomes NaN
    return points[np.isfinite(points).all(1)]


def grid(figure: Any, count: int) -> list[Any]:
    rows = math.ceil(count / _COLUMNS)
    columns = math.ceil(count / rows)
    figure.set_size_inches(3.8 * columns, 2.8 * rows + 0.3)
    figure.get_layout_engine().set(hspace=0.06, wspace=0.04)
    cells = [figure.add_subplot(rows, columns, place + 1) for place in range(count)]
    for axes in cells:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="0.92")
        axes.set_axisbelow(True)
        axes.tick_params(labelsize=9)
    return cells


def draw_interval(axes: Any, row: int, value: float, low: float, high: float, colour: str) -> None:
    axes.plot([low, high], [row, row], color=colour, alpha=0.4, linewidth=5)
    axes.plot(value, row, "o", color=colour)


def _draw_panel(axes: Any, panel: _Panel, runs: Sequence[_Run], last_step: int) -> None:
    for (metric, label), style in zip(panel.curves.items(), _STYLES, strict=False):
        having = [run for run in runs if _has(run, metric)]
        for run in having:
            _draw_curve(axes, run, metric, style)
        if having:
            axes.plot([], [], color="0.3", label=label, **style)
    axes.legend(fontsize=8, frameon=False)
    axes.set_title(panel.title, loc="left", fontsize=11)
    axes.set_xlabel("step", fontsize=9)
    axes.set_xlim(-0.03 * last_step - 0.1, 1.03 * last_step + 0.1)
    axes.locator_params("x", integer=True, min_n_ticks=1, nbins=6, steps=[1, 2, 5, 10])
    if panel.is_share:
        axes.set_ylim(-0.03, 1.03)
        axes.yaxis.set_major_formatter("{x:.0%}")
    else:
        axes.update_datalim([(0, 0)])  # or noise would fill the panel and pass for a trend
        axes.autoscale_view(scalex=False)


def _draw_curve(axes: Any, run: _Run, metric: str, style: dict[str, Any]) -> None:
    points, is_evaluation = _points(run, metric), metric.startswith("eval/")
    if not is_evaluation:
        stretches = np.array_split(points, min(len(points), _MAX_POINTS))
        points = np.array([stretch.mean(0) for stretch in stretches])
    marker = "o" if len(points) == 1 or (is_evaluation and len(points) <= _MAX_POINTS) else ""
    axes.plot(*points.T, color=run.colour, marker=marker, markersize=3.5, **style)
    steps, low, high = _points(run, f"{metric}_low", f"{metric}_high").T
    if len(steps) == 1:  # a band would have no width
        axes.vlines(steps, low, high, color=run.colour, alpha=0.3, linewidth=6)
    else:
        axes.fill_between(steps, low, high, color=run.colour, alpha=0.15, linewidth=0)


def _name_runs(figure: Any, runs: Sequence[_Run]) -> None:
    from matplotlib.lines import Line2D

    lines = [Line2D([], [], color=run.colour, linewidth=3) for run in runs]
    legend = figure.legend(
        lines, ["run"] * len(runs), loc="outside upper center", ncols=_COLUMNS, frameon=False
    )
    # Named afterwards, or matplotlib would hide "_name" and read "$name$" as mathematics.
    for text, run in zip(legend.get_texts(), runs, strict=True):
        text.set(text=display.one_line(run.name), parse_math=False, usetex=False)


def main(argv: Sequence[str] | None = None) -> None:
    parser = run_flags.Parser(__doc__)
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="a run's folder")
    parser.add_argument(
        "--out", type=Path, metavar="FILE", help="[RUN/plot.png; for several runs, plot.png]"
    )
    options = parser.parse_args(argv)
    is_own = len(options.runs) == 1 and not options.out  # a run redraws that one itself
    out = options.runs[0] / "plot.png" if is_own else new_picture(options.out, "plot.png")
    draw(options.runs, out)
    print(f"Wrote {out}")
