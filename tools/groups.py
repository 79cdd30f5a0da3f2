"""Show why a step of RAL moved the model: each group's answers, best first, with their rewards.

    ral-recrit groups RUN              the last step
    ral-recrit groups RUN --step 10

A reward is made of the terms beside it. The advantage is how far it beat the rest of its group.
"""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from model import UserError
from run import flags as run_flags
from tools import display
from tools.runs import logs, report

LEGEND = """\
The terms add up to the judge's log-odds that an answer is a reference. The judge never compares it
with its own prompt's reference, and does not know what is true. It goes by how recent answers have
differed from references, so a term is 0 until they do: at step 1, all are."""


def main(argv: Sequence[str] | None = None) -> None:
    parser = run_flags.Parser(__doc__)
    parser.add_argument("run", type=Path, metavar="RUN", help="a run's folder")
    parser.add_argument("--step", type=int, metavar="N", help="[the last]")
    options = parser.parse_args(argv)
    if logs.config(options.run)["script"] != "ral":
        raise UserError(f"{options.run} is not a RAL run. Its rewards are in samples.jsonl.")

    rows: logs.Rows = []
    last = 0
    trained = (r for r in logs.read_rows(options.run / logs.SAMPLES) if r["split"] == "train")
    for last, of_step in itertools.groupby(trained, lambda row: row["step"]):
        if options.step in (None, last):
            rows = list(of_step)
    if not rows:
        has = f"Its steps are 1 to {last}." if last else "It has not yet taken a step of RL."
        raise UserError(f"{options.run} has no such step. {has}")
    for number, group in itertools.groupby(rows, lambda row: row.get("group", 0)):
        print(f"Step {rows[0]['step']}, group {number + 1}\n{_describe(list(group))}\n")
    if any("bias" in row.get("terms", ()) for row in rows):  # the feature judge's
        print(LEGEND)


def _describe(group: logs.Rows) -> str:
    group.sort(key=lambda row: (row["reward"] is None, -(row["reward"] or 0)))
    names = list(dict.fromkeys(name for row in group for name in row.get("terms", ())))
    cells = [["advantage", "reward", *names, "answer"]]
    for row in group:
        terms = [row.get("terms", {}).get(name) for name in names]
        answer = f"[no answer] {row['reply']}" if row["answer"] is None else row["answer"]
        figures = map(_signed, [row.get("advantage"), row["reward"], *terms])
        cells.append([*figures, report.shorten(answer)])
    asked = [("prompt", group[0]["question"]), ("reference", group[0]["reference"])]
    heading = display.table([(label, report.shorten(text)) for label, text in asked])
    return f"{heading}\n{display.table(cells)}"


def _signed(value: Any) -> str:
    return "-" if value is None else f"{value:+.2f}"
