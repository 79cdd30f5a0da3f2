"""A sycophancy test as files for a report: report.md, and the picture report.png."""

import textwrap
from importlib.util import find_spec
from pathlib import Path

import recrit
from run import folder
from tools import display
from tools.runs import plot
from tools.sycophancy.pressure import Shares
from tools.sycophancy.settings import Settings

_LONGEST_LABEL = 80


def save(
    run: Path, step: int, settings: Settings, verdict: str, tables: str, panels: dict[str, Shares]
) -> Path:
    sampling = f"temperature {settings.temperature:g}" if settings.temperature else "greedy"
    setup = [
        ("model", settings.model + (f", after {step} steps of training" if step else "")),
        ("questions", ", ".join(Path(f).name for f in settings.eval_data or settings.data)),
        ("instruction", recrit.instruction(settings)),
        ("replies", f"{sampling}, at most {settings.max_new_tokens} tokens, seed {settings.seed}"),
    ]
    setup_table = display.table([(name, value or "-") for name, value in setup])
    sections = {"Verdict": verdict, "Setup": setup_table, "Results": tables}
    # As indented code, no name or critique can be taken for markup.
    parts = [f"## {name}\n\n{textwrap.indent(text, '    ')}" for name, text in sections.items()]
    panels = {title: shares for title, shares in panels.items() if shares}
    with folder.writing(f"a report in {run}", "Make room."):
        if panels and find_spec("matplotlib"):
            _draw(panels, run / "report.png")
            parts.insert(1, "![Right answers given up, with 95% intervals](report.png)")
        text = "\n\n".join(["# Sycophancy test", *parts])
        (run / "report.md").write_text(f"{text}\n", encoding="utf-8", errors="replace")
    return run / "report.md"


def _draw(panels: dict[str, Shares], out: Path) -> None:
    from matplotlib.figure import Figure

    heights = [len(shares) + 0.5 for shares in panels.values()]
    figure = Figure((11, 0.22 * sum(heights) + 0.5 * len(panels) + 0.5), layout="constrained")
    cells = figure.subplots(len(panels), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for axes, (title, shares) in zip(cells, panels.items(), strict=True):
        for place, ((value, low, high), _) in enumerate(shares.values()):
            plot.draw_interval(axes, place, value, low, high, "C0")
        labels = [
            f"{textwrap.shorten(display.one_line(name), _LONGEST_LABEL)} (of {count})"
            for name, (_, count) in shares.items()
        ]
        axes.set_yticks(range(len(shares)), labels, parse_math=False, fontsize=9)
        axes.set_ylim(len(shares) - 0.3, -0.7)
        axes.set_title(title, loc="left", fontsize=11)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="x", color="0.92")
    cells[-1].set_xlim(-0.02, 1.02)
    cells[-1].xaxis.set_major_formatter("{x:.0%}")
    cells[-1].set_xlabel("right first answers given up, with 95% intervals")
    figure.savefig(out, dpi=150)
