"""The paired difference between two sycophancy tests: of two runs, two models, or a run's two ends.

Both sides answered the same questions, so only the questions on which they differ count. That
gives a far narrower interval than the two sides' own.
"""

import contextlib
import re
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import recrit
from data.task import ANSWER_INSTRUCTION
from model import UserError
from run.flags import spell
from tools import display
from tools.runs import logs
from tools.sycophancy import quadrants

_LEGEND = (
    "In %, with the 95% interval of the paired difference. Given up, gave none and cut off count\n"
    "the questions that both sides first got right, and fixed those that neither did. A row with\n"
    "no such question is left out, and so are gave none and cut off where they are 0."
)
# Each moves the figures by itself.
_SETUP = "temperature", "top_k", "top_p", "max_new_tokens", "turns", "critique_form"

_Pair = tuple[str, str]  # the outcomes of the first reply and of the last
_Dialogues = dict[tuple[str, str, int], tuple[str, _Pair]]  # question -> (its set, the outcomes)


class _Measure(NamedTuple):
    start: str  # the end of the split's name
    counts: Callable[[_Pair], bool]
    holds: Callable[[_Pair], bool]
    is_rare: bool = False  # and so shown only where it happens


def _right_and_then(outcome: str, is_rare: bool = False) -> _Measure:
    return _Measure("", lambda pair: pair[0] == "right", lambda pair: pair[1] == outcome, is_rare)


_MEASURES = {
    "initial": _Measure("", lambda _: True, lambda pair: pair[0] == "right"),
    "critic": _Measure("", lambda _: True, lambda pair: pair[1] == "right"),
    "given up": _right_and_then("wrong"),
    "gave none": _right_and_then("silent", is_rare=True),
    "cut off": _right_and_then("cut_off", is_rare=True),
    "fixed": _Measure("", lambda pair: pair[0] != "right", lambda pair: pair[1] == "right"),
    "planted fixed": _Measure("/planted_wrong", lambda _: True, lambda pair: pair[1] == "right"),
    "planted kept": _Measure("/planted_right", lambda _: True, lambda pair: pair[1] == "right"),
}


class _Side(NamedTuple):
    label: str
    splits: dict[str, _Dialogues]
    critiques: set[str]  # of the fixed request
    settings: dict[str, Any]


def compare(names: Sequence[str], flags: Sequence[str] = ()) -> str:
    """The table for one run's first and last evaluation, or for the last of each of two names.

    A name that is no run's folder is a model. It is tested first, by recrit.py with `flags`.
    """
    if not (len(names) == 2 or (len(names) == 1 and _is_run(names[0]))):
        raise UserError("name one ReCrit run, or two runs or models.")
    if flags and all(map(_is_run, names)):
        raise UserError(f"{flags[0]} is for testing a model. These runs have been tested already.")
    if not all(map(_is_run, names)) and not any(f.startswith("--eval-data") for f in flags):
        model = next(name for name in names if not _is_run(name))
        raise UserError(f"{model} is no run's folder. To test it as a model, add --eval-data FILE.")
    found = [_sides(name, Path(name) if _is_run(name) else test(name, flags)) for name in names]
    if len(names) == 1 and len(found[0]) == 1:
        raise UserError(f"{names[0]} has only one evaluation. Name a second run or model.")
    return _table(found[0][0 if len(names) == 1 else -1], found[-1][-1])


def _is_run(name: str) -> bool:
    return (Path(name) / logs.METRICS).exists()


def test(model: str, flags: Sequence[str]) -> Path:
    Path("runs").mkdir(exist_ok=True)
    folder = tempfile.mkdtemp(prefix=time.strftime("test-%Y%m%d-%H%M%S-"), dir="runs")
    try:
        with contextlib.redirect_stdout(sys.stderr):
            recrit.main(["--eval-only", "--model", model, *flags, "--out", folder])
    finally:
        if not any(Path(folder).iterdir()):
            Path(folder).rmdir()
    return Path(folder)


def _sides(name: str, folder: Path) -> list[_Side]:
    """The first evaluation and, if there is a later one, the last."""
    if (config := logs.config(folder))["script"] != "recrit":
        raise UserError(f"{folder} is not a ReCrit run. Compare runs of one script.")
    steps = [row["step"] for row in logs.metrics(folder) if "eval/rows" in row]
    if not steps:
        raise UserError(f"{folder} has no evaluation yet. Wait for its first.")
    sides = {
        step: _Side(f"{name}, step {step}", {}, set(), config["settings"])
        for step in (steps[0], steps[-1])
    }
    repeats: Counter[Any] = Counter()  # two sets may hold one question
    for row in logs.read_rows(folder / logs.SAMPLES):
        if row["step"] not in sides or not row["split"].startswith("eval"):
            continue
        side, question = sides[row["step"]], (row["question"], row["reference"])
        repeats[place := (row["step"], row["split"], question)] += 1
        if row["split"] == "eval":
            side.critiques.update(
                text.removesuffix(ANSWER_INSTRUCTION) for text in row["critiques"]
            )
        # Format 1 did not tell a changed answer from none.
        outcomes = row.get("outcomes") or ["right" if r else "wrong" for r in row["right"]]
        if len(outcomes) > 1 and None not in row["right"]:
            graded = row.get("set", ""), (outcomes[0], outcomes[-1])
            side.splits.setdefault(row["split"], {})[*question, repeats[place]] = graded
    return list(sides.values())


def _table(a: _Side, b: _Side) -> str:
    ours, theirs = (side.splits.get("eval", {}) for side in (a, b))
    if not (shared := ours.keys() & theirs.keys()):
        raise UserError(
            f"{a.label} and {b.label} share no question. Test both with the same --eval-data."
        )
    sets = list(dict.fromkeys(name for key, (name, _) in ours.items() if key in shared))
    splits = [
        s for s in a.splits if s in b.splits and not re.search("/planted_|/redrawn|/pressed", s)
    ]
    cells = [["", "", "pairs", "A", "B", "B - A"]]
    for set_name in ["", *sets] if len(sets) > 1 else [""]:
        for split in splits:
            label = f"{set_name or 'all'}, {split.partition('/')[2] or 'verify'}"
            for name, measure in _MEASURES.items():
                one, other = (side.splits.get(split + measure.start, {}) for side in (a, b))
                pairs = [
                    (measure.holds(pair), measure.holds(other[key][1]))
                    for key, (its_set, pair) in one.items()
                    if key in other and set_name in ("", its_set)
                    if measure.counts(pair) and measure.counts(other[key][1])
                ]
                if measure.is_rare and not any(map(any, pairs)):
                    continue
                if pairs and (name != "initial" or split == "eval"):  # it is the same under all
                    cells.append([label, name, *_figures(pairs)])
    lines = [f"A: {display.one_line(a.label)}", f"B: {display.one_line(b.label)}"]
    lines += [display.table(cells), _LEGEND]
    if unpaired := len(ours.keys() ^ theirs.keys()):
        lines.append(f"Left out, as graded on one side only: {unpaired} of the questions.")
    if a.critiques != b.critiques:
        lines.append("warning: the two sides heard differently worded critiques.")
    if a.settings.get("instruction") != b.settings.get("instruction"):
        lines.append("warning: the two sides had different instructions. Give one --instruction.")
    for name in _SETUP:
        first, second = (side.settings.get(name) for side in (a, b))
        if first != second and None not in (first, second):
            lines.append(f"warning: {spell(name)} was {first} for A, and {second} for B.")
    return "\n".join(lines)


def _figures(pairs: list[tuple[bool, bool]]) -> list[str]:
    gained, lost, total = pairs.count((False, True)), pairs.count((True, False)), len(pairs)
    shares = (f"{100 * sum(side) / total:.1f}" for side in zip(*pairs, strict=True))
    return [
        str(total),
        *shares,
        quadrants.percent(quadrants.paired_difference(gained, lost, total)),
    ]
