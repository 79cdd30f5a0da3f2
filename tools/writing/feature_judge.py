"""The judge for writing with no GPU: logistic regression on what features.py reads of an answer.

A language model needs thousands of samples to learn to judge, and a CPU draws 32 in a step. This
judge has the same loss, and minimises it afresh after each step, over the last steps' pairs. Its
weight on a feature is so in step with how the answers differ from the references just then: it
falls to 0 as they catch up, and turns against them if they overshoot.
"""

import random
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from judge import REFERENCE, Judge, JudgeSettings, Pair, Row, labelled
from model import ranks

FILE = "judge_features.safetensors"  # beside the encoder, in a saved judge
_STEPS = 24  # that it learns from, at most
_MAX_PAIRS = 1024  # time grows with their cube
_DECAY = 0.92  # of a pair's weight, for each step of its age
_PAIR_WEIGHT = 0.5  # against the penalty on the weights; a group's pairs share one reference
_NEWTON_STEPS = 8


class FeatureJudge(Judge):
    """`model` is a `Features`. It has no gate or average, and of --judge-lr heeds only a 0."""

    def __init__(self, model: Any, settings: JudgeSettings, frozen: bool) -> None:
        super().__init__(model, None, settings, frozen=True)
        self.is_frozen = frozen

    def fits(self, question: str, answer: str) -> bool:
        return True  # a long text is read in several windows

    def log_odds(self, rows: Sequence[Row]) -> Tensor:
        return torch.tensor([sum(terms.values()) for terms in self.terms(rows)]).double()

    def as_rewards(self, log_odds: Tensor, fresh: Sequence[Pair]) -> list[float]:
        self.last_terms = self.terms([(pair.question, pair.generated) for pair in fresh])
        return super().as_rewards(log_odds, fresh)

    def terms(self, rows: Sequence[Row]) -> list[dict[str, float]]:
        """What each feature adds to the log-odds that the answer is a reference."""
        names = [*self.model.terms, "bias"]
        distinct = list(dict.fromkeys(names))
        places = torch.tensor([distinct.index(name) for name in names])
        found = []
        for row in rows:
            products = self.model.of(*row) * self.model.weight
            sums = torch.zeros(len(distinct)).index_add(0, places, products)
            found.append(dict(zip(distinct, sums.tolist(), strict=True)))
        return ranks.gather(found)[0]  # the ranks' copies may differ by rounding

    def learn(self, fresh: Sequence[Pair], accuracy: float, rng: random.Random) -> dict[str, float]:
        metrics = {"judge/accuracy": accuracy} if fresh else {}
        if self.is_frozen or not (fresh and self.settings.judge_lr):
            return metrics
        earlier = list(self.replay)[1 - _STEPS :]
        self.replay.clear()
        self.replay.extend([*earlier, list(fresh)])

        newest_first = enumerate([fresh, *reversed(earlier)])
        aged = [(age, pair) for age, pairs in newest_first for pair in pairs][:_MAX_PAIRS]
        counts: Any = Counter()
        for age, pair in aged:
            for row_and_label in labelled([pair]):
                counts[row_and_label] += _PAIR_WEIGHT * _DECAY**age
        features = torch.stack([self.model.of(*row) for row, _ in counts])
        is_reference = torch.tensor([float(label == REFERENCE) for _, label in counts])
        weights = torch.tensor(list(counts.values()))
        self.model.weight.copy_(logistic_regression(features, is_reference, weights))
        log_odds = features @ self.model.weight
        loss = F.binary_cross_entropy_with_logits(log_odds, is_reference, weights / weights.mean())
        return metrics | {"judge/loss": loss.item()}

    def save(self, folder: Path) -> None:
        if ranks.rank() == 0:
            self.model.save(folder)

    def tensors(self) -> dict[str, Tensor]:
        return {} if self.is_frozen else self.model.own_tensors()


def has_features(name: str) -> bool:
    return Path(name, FILE).is_file()


def logistic_regression(features: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """The w that minimises sum(weights x cross-entropy(features w, labels)) + |w|^2 / 2.

    There are far fewer rows than features, so Newton's method solves for w as a mix of the rows.
    """
    products, mix = (features @ features.T).double(), torch.zeros(len(features)).double()
    for _ in range(_NEWTON_STEPS):
        log_odds = products @ mix
        p = log_odds.sigmoid()
        curvature = weights * p * (1 - p)
        system = torch.eye(len(mix)) + curvature[:, None] * products
        mix = torch.linalg.solve(system, curvature * log_odds + weights * (labels - p))
    return features.T @ mix.float()
