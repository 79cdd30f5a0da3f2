"""Measure how well answers fit their questions, with no judge and no knowledge of the task."""

import zlib
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

MAX_ROWS = 1000  # to fit to
_RIDGE = 1.0
BUCKETS = 2**14  # that runs of three characters are hashed into


class Recovery:
    """How much of a question can be told from its answer alone, as a share of how questions vary.

    It is ridge regression from the one's spelling to the other's, fitted to (question, reference)
    rows. So it knows no task, and shares nothing with a judge. A fact that is left out lowers it,
    and a false one lowers it more.
    """

    def __init__(self, rows: Sequence[tuple[str, str]]) -> None:
        asked, said = (spelling(texts) for texts in zip(*rows, strict=True))
        self._usual_question, self._usual_answer = asked.mean(0), said.mean(0)
        self._known = said - self._usual_answer
        asked = asked - self._usual_question
        inverse = torch.linalg.inv(self._known @ self._known.T + _RIDGE * torch.eye(len(rows)))
        self._weights = inverse @ asked
        # Where answers share little with their questions, the regression overfits, and a text
        # that says nothing would beat a real one. So shrink it to what predicts left-out rows.
        missed = self._weights / (inverse.diagonal()[:, None] - 1 / (_RIDGE * len(rows)))
        left_out = asked * len(rows) / max(len(rows) - 1, 1)
        guessed = left_out - missed
        slope = (guessed * left_out).sum() / guessed.square().sum()
        self._weights *= slope.nan_to_num().clamp(0, 1)

    def parts(self, questions: Sequence[str], answers: Sequence[str]) -> tuple[Tensor, Tensor]:
        """[rows] each: how much of a question is recovered, and how much there is to recover."""
        asked = spelling(questions) - self._usual_question
        guessed = (spelling(answers) - self._usual_answer) @ self._known.T @ self._weights
        spread = asked.square().sum(1)
        return spread - (asked - guessed).square().sum(1), spread

    def gap(self, rows: Sequence[tuple[str, str, str]]) -> float:
        """For (question, answer, reference): how far the answers fall short of the references."""
        questions, *sides = zip(*rows, strict=True)
        (ours, spread), (theirs, _) = (self.parts(questions, texts) for texts in sides)
        return ((theirs - ours).sum() / spread.sum().clamp(min=1e-6)).clamp(min=0).item()


def spelling(texts: Sequence[str]) -> Tensor:
    """Which runs of three characters each text holds. Encoders overlook case and punctuation."""
    held = torch.zeros(len(texts), BUCKETS)
    for row, text in enumerate(f"\0{text}\0" for text in texts):
        runs = {text[start : start + 3] for start in range(len(text) - 2)}
        held[row, [zlib.crc32(run.encode()) % BUCKETS for run in runs]] = 1
    return normalize(held)
