"""How like the references a set of answers is: the figures of `compare`, with 95% intervals."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from run import wilson
from tools.display import Z_95
from tools.writing import embeddings
from tools.writing.recovery import Recovery, spelling

_FOLDS, _RIDGE = 10, 1.0
_COPIED_WORDS = 8


class Figure(NamedTuple):
    value: float
    low: float
    high: float


class Texts(NamedTuple):
    questions: Sequence[str]
    texts: Sequence[str]
    vectors: Tensor  # [texts, width], of unit length
    fit: Tensor  # [texts]: the cosine between each and its question

    def at(self, rows: list[int]) -> "Texts":
        questions, texts = ([each[row] for row in rows] for each in (self.questions, self.texts))
        return Texts(questions, texts, self.vectors[rows], self.fit[rows])


@torch.no_grad()
def embedded(encoder: Any, questions: Sequence[str], answers: Sequence[str]) -> Texts:
    distinct, vectors = list(dict.fromkeys(questions)), encoder.embed(answers)
    asked = encoder.embed(distinct)[[distinct.index(text) for text in questions]]
    return Texts(questions, answers, vectors, (asked * vectors).sum(1))


def share(count: float, total: int) -> Figure:
    return Figure(count / total, *wilson(count, total))


def ratio(tops: Tensor, bottoms: Tensor, least: float = 0.0) -> Figure:
    """sum(tops) / sum(bottoms), from independent rows."""
    value = tops.sum() / bottoms.sum()
    return _around(value.item(), (tops - value * bottoms) / bottoms.mean(), least=least)


def diversity(vectors: Tensor) -> Figure:
    to_others = (vectors @ vectors.sum(0) - 1) / (len(vectors) - 1)
    return _around(embeddings.diversity(vectors), 2 * to_others)


def distance(vectors: Tensor, references: Tensor) -> Figure:
    gap = vectors.mean(0) - references.mean(0)
    pulls = (2 * (side @ gap) for side in (vectors, references))
    return _around(embeddings.mean_distance(vectors, references), *pulls)


def told_apart(answers: Texts, references: Texts) -> Figure:
    """The accuracy of a new discriminator, on rows that it was not fitted to. 0.5 is chance."""
    return share(2 * told_apart_by_row(answers, references).sum().item(), 2 * len(answers.texts))


def told_apart_by_row(answers: Texts, references: Texts) -> Tensor:
    """[rows]: the share of each one's two texts that the discriminator labels rightly.

    It is kernel ridge regression on meaning, spelling, length and fit. Row i of both sides shares
    a fold, so that having met a question never helps with its other answer.
    """
    texts, count = [*answers.texts, *references.texts], len(answers.texts)
    vectors, spelt = torch.cat([answers.vectors, references.vectors]), spelling(texts)
    length = torch.tensor([1.0 + len(text) for text in texts]).log()
    kernel = vectors @ vectors.T + spelt @ spelt.T
    kernel += _closeness(length) + _closeness(torch.cat([answers.fit, references.fit]))
    labels = torch.tensor([-1.0, 1.0]).repeat_interleave(count)
    folds, right = torch.arange(count).repeat(2) % _FOLDS, torch.zeros(2 * count)
    for fold in folds.unique():
        seen, unseen = folds != fold, folds == fold
        fitted = kernel[seen][:, seen] + _RIDGE * torch.eye(int(seen.sum()))
        guesses = kernel[unseen][:, seen] @ torch.linalg.solve(fitted, labels[seen])
        right[unseen] = ((guesses > 0) == (labels[unseen] > 0)).float()
    return right.view(2, count).mean(0)


def fit(recovery: Recovery, questions: Sequence[str], answers: Sequence[str]) -> Figure:
    """Below zero where the answers point to other questions than their own."""
    return ratio(*recovery.parts(questions, answers), least=-math.inf)


def phrases(references: Sequence[str]) -> Counter[tuple[str, ...]]:
    """How many of the references hold each run of eight words."""
    return Counter(run for text in references for run in _runs(text))


def copied(answers: Sequence[str], known: Counter[tuple[str, ...]], own: int = 0) -> Figure:
    """An answer is a copy if half its runs of eight words are known; a shorter one, if it is known
    whole. `own` is 1 for texts that were themselves counted."""
    runs = map(_runs, answers)
    return share(sum(2 * sum(known[run] > own for run in r) >= len(r) for r in runs), len(answers))


def _runs(text: str) -> set[tuple[str, ...]]:
    words = re.findall(r"\w+", text.casefold())
    starts = range(max(1, len(words) - _COPIED_WORDS + 1))
    return {tuple(words[start : start + _COPIED_WORDS]) for start in starts}


def _closeness(values: Tensor) -> Tensor:
    z = values / (values.std() + 1e-3)
    return torch.exp(-((z[:, None] - z) ** 2) / 2) / 4


def _around(value: float, *influences: Tensor, least: float = 0.0) -> Figure:
    """Each of `influences` is what the rows of one independent sample add to the value."""
    half = Z_95 * sum(rows.var().item() / len(rows) for rows in influences) ** 0.5
    # A distance cannot be negative, though an unbiased estimate of it can.
    return Figure(*(max(least, value + side) for side in (0, -half, half)))
