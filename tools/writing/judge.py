"""The judge that fine-tunes a text encoder, and the choice between it and the feature judge."""

import functools
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from judge import Batches, Judge, JudgeSettings, Pair, Row, from_log_odds
from model import Compute, flag, ranks
from tools.writing.feature_judge import FeatureJudge, has_features

HEAD_FILE = "judge_head.safetensors"  # beside the encoder, in a saved judge


@dataclass(frozen=True, kw_only=True)
class PenaltySettings:
    """Frozen penalties beside an encoder that is fine-tuned. A generator can exploit them."""

    sameness: float = flag(0.0, "a frozen penalty for an overused topic", at_least=0)
    misfit: float = flag(0.0, "and one for fitting the question less than a reference", at_least=0)


class EncoderJudge(Judge):
    """--judge-head verdict: the encoder is fine-tuned. It has no prompt: a linear head reads the
    answer's embedding, its length, and its cosine with the question's embedding."""

    momentum = 0.5  # the head learns in a few steps, and would overshoot on stale gradients
    penalties = PenaltySettings()
    fit: Any = None  # fit.py: it reads question and answer together, and has met near misses
    last_terms: list[dict[str, float]]  # of the log-odds behind each of the last rewards

    def label_logprobs(self, model: Any, rows: Sequence[Row]) -> Batches:
        for batch in model.micro_batches(rows):
            yield batch, from_log_odds(model([rows[row] for row in batch]))

    def fits(self, question: str, answer: str) -> bool:
        return True  # a long text is read in several windows

    def as_rewards(self, log_odds: Tensor, fresh: Sequence[Pair]) -> list[float]:
        """The penalties are taken from the log-odds:

        sameness x (mean likeness to the step's other answers - mean likeness to the references)
        misfit x -log sigmoid(the answer's fit to the question - its reference's)
        """
        questions, generated, references = zip(*fresh, strict=True)
        terms = {"judge": log_odds}
        if weight := self.penalties.sameness:
            terms["sameness"] = -weight * self.scorer.sameness(generated, references).cpu()
        if self.fit:
            # Saying a fact twice gives its match two tries, and a generator would learn to.
            ours, theirs = (
                self.fit.of(questions, texts) - self.fit.repeats(texts)
                for texts in (generated, references)
            )
            lead = ranks.gather(ours - theirs)[0]  # the ranks' copies may differ by rounding
            terms["misfit"] = self.penalties.misfit * F.logsigmoid(lead)
        self.last_terms = [
            {name: values[place].item() for name, values in terms.items()}
            for place in range(len(fresh))
        ]
        return super().as_rewards(functools.reduce(Tensor.add, terms.values()), fresh)


def load_encoder_judge(
    name: str, settings: JudgeSettings, compute: Compute, rows: Sequence[Row], frozen: bool
) -> Judge:
    from tools.writing.encoder import Encoder, ScoringEncoder  # these load transformers: slow
    from tools.writing.features import Features
    from tools.writing.fit import Fit

    seed = getattr(settings, "seed", 0)
    if settings.judge_head == "features" or has_features(name):
        ranks.start(compute.device)
        return FeatureJudge(Features(name, rows, compute.device, seed), settings, frozen)

    encoder = functools.partial(ScoringEncoder, name, rows, compute)
    average = encoder() if settings.judge_decay and not frozen else None
    judge = EncoderJudge(encoder(), None, settings, average=average, frozen=frozen)
    if isinstance(settings, PenaltySettings):
        judge.penalties = settings
        if settings.misfit and not frozen and len(dict(rows)) > 1:  # one question has no near miss
            judge.fit = Fit(Encoder(name), compute.device, seed)
            judge.fit.learn(rows, random.Random(seed))
    return judge
