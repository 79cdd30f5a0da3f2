"""Whether RAL left a model better than it found it, from held-out answers before and after.

Each measure has a value for each row. A model is better on it if its mean is clearly closer to the
references' than before, and worse if it is clearly further. No judge has a say.
"""

import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tools import display
from tools.writing import habits, likeness
from tools.writing.recovery import Recovery

MIN_ROWS = 16
_RESAMPLES = 1000
_FALSE_ALARMS = 0.05  # for all measures together
_WORDS = {-1: "worse", 0: "", 1: "better"}

Said = tuple[str, str, str]  # (question, answer, reference); with no answer, ""


class Change(NamedTuple):
    name: str
    before: float
    after: float
    references: float
    sign: int  # 1 if it is better, -1 if it is worse, and 0 if chance could explain it


def of_writing(
    before: Sequence[Said], after: Sequence[Said], encoder: Any, recovery: Recovery | None
) -> list[Change]:
    """Both sides answer the same rows. `encoder` and `recovery` may be None."""
    questions, _, references = zip(*before, strict=True)
    sides = [[row[1] for row in before], [row[1] for row in after], list(references)]
    template = habits.template_of(questions)
    counted = {
        "answered": lambda _, text: bool(text),
        "words": lambda _, text: len(habits.words(text)),
        "echo of the prompt": lambda question, text: habits.echo(question, text, template),
        "repeats three words": lambda _, text: habits.repeats(text) > 0,
    }
    measures = {
        name: [torch.tensor(list(map(count, questions, side))).float() for side in sides]
        for name, count in counted.items()
    }
    if recovery:
        parts = [recovery.parts(questions, side) for side in sides]
        measures["fit to the prompt"] = [found / spread.mean() for found, spread in parts]
    if encoder:
        *ours, real = (likeness.embedded(encoder, questions, side) for side in sides)
        told = [likeness.told_apart_by_row(texts, real) for texts in ours]
        # Under chance is no better than chance.
        told = [rows + (0.5 - rows.mean()).clamp(min=0) for rows in told]
        measures["told from real"] = [*told, torch.full((len(questions),), 0.5)]
    return changes(measures)


def changes(measures: dict[str, list[Tensor]]) -> list[Change]:
    """Each has the rows' values before, after, and for the references. Its noise is that of a
    bootstrap, which draws the same rows for all three."""
    bound = statistics.NormalDist().inv_cdf(1 - _FALSE_ALARMS / (2 * len(measures)))
    found = []
    for name, sides in measures.items():
        values, rng = torch.stack(sides), torch.Generator().manual_seed(0)
        rows = torch.randint(len(sides[0]), (_RESAMPLES, len(sides[0])), generator=rng)
        gain, noise = _gain(values.mean(1)), _gain(values[:, rows].mean(2)).std()
        before, after, references = values.mean(1).tolist()
        sign = int(gain.sign()) if gain.abs() > bound * noise else 0
        found.append(Change(name, before, after, references, sign))
    return found


def sign(found: Sequence[Change]) -> int:
    """A loss on any measure outweighs every gain."""
    signs = {change.sign for change in found}
    return -1 if -1 in signs else max(signs)


def describe(found: Sequence[Change], start: str, rows: int) -> str:
    """`start` names the model that RAL began with."""
    overall = sign(found)
    names = ", ".join(change.name for change in found if change.sign == overall)
    finding = {
        -1: f"worse than {start}, on: {names}.",
        0: f"the same as {start}. On {rows} held-out rows, no measure has clearly changed.",
        1: f"better than {start}, on: {names}. It is clearly worse on none.",
    }[overall]
    cells = [
        [c.name, *(f"{value:.2f}" for value in (c.before, c.after, c.references)), _WORDS[c.sign]]
        for c in found
    ]
    table = display.table(
        [[f"{rows} held-out rows", "before RL", "after", "references", ""], *cells]
    )
    if all(change.name != "accuracy" for change in found):
        table += "\nThese measure likeness to the references, and none knows what is true."
    return f"{table}\nVerdict: {finding}"


def _gain(means: Tensor) -> Tensor:
    before, after, references = means
    return (before - references).abs() - (after - references).abs()
