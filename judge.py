"""RAL's judge: it learns to tell references from generated answers, and fooling it is the reward.

It reads a question and an answer, and is asked for one of two label tokens. Three things keep the
game from running away: a gate pauses a judge that is winning, replay reminds it of old tricks,
and rewards can come from a slowly moving average of it.

Beyond the paper, the log-odds of "reference" can come from two other places: a small text encoder
(model/encoder.py), or the `likelihood` head, log p_judge(answer) - log p_start(answer).

    python judge.py    # watch a judge learn to tell products from rough guesses
"""

import functools
import json
import math
import random
import re
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cli import UserError, explain_errors, flag
from data.task import JUDGE_PROMPT
from model import Compute, Model, Optimizer, load, load_chat, load_config, ranks
from model.chat import Chat
from model.encoder import EncoderJudge, is_encoder

PROMPT = JUDGE_PROMPT
_Reader = Model | EncoderJudge
_LABELS = ("R", "G")
_REFERENCE, _GENERATED = 0, 1
_SLOT = re.compile(r"\{question\}|\{answer\}")
_GATE_MOMENTUM = 0.95
_SUMMED_TOKENS = 16  # a longer answer counts as this many of its mean token, or rewards saturate


@dataclass(frozen=True, kw_only=True)
class JudgeSettings:
    """The judge."""

    judge_head: str = flag(
        "verdict",
        "likelihood: how much likelier the judge has come to find the answer",
        choices=("verdict", "likelihood"),
    )
    judge_reward: str = flag(
        "probability",
        "log-odds: answers still differ once the judge is sure of all",
        choices=("probability", "log-odds"),
    )
    sameness: float = flag(
        0.0,
        "an encoder judge: the log-odds lost for being more like the step's other answers than "
        "like the references",
        at_least=0,
    )
    judge_prompt: str | None = flag(
        None, "a text file with {question} and {answer}, which asks for R (reference) or G"
    )
    judge_lr: float = flag(1e-6, "the judge's learning rate", at_least=0)
    gate_threshold: float = flag(
        0.75, "pause the judge while its smoothed accuracy is this high", at_least=0
    )
    max_skips: int = flag(
        50, "but for at most this many steps running; 0 removes the gate", at_least=0
    )
    replay_ratio: float = flag(0.5, "old generations trained on for each fresh one", at_least=0)
    replay_steps: int = flag(500, "steps that the replay buffer remembers", at_least=0)
    judge_decay: float = flag(
        0.0, "above 0, rewards come from a moving average of the judge", at_least=0, below=1
    )


class Pair(NamedTuple):
    """A generated answer with its prompt's reference, so every batch is half and half."""

    question: str
    generated: str
    reference: str


class Judge:
    """All ranks pass the same pairs and get the same rewards; each computes a share.

    `average` and `start` are further copies of the model, needed when `judge_decay` is above 0
    and for the likelihood head. A `frozen` judge only scores. An encoder needs no `chat`.
    """

    def __init__(
        self,
        model: _Reader,
        chat: Chat | None,
        settings: JudgeSettings,
        *,
        average: _Reader | None = None,
        start: Model | None = None,
        frozen: bool = False,
    ) -> None:
        if (settings.judge_head == "likelihood") != (start is not None):
            raise ValueError("the likelihood head and `start` go together")
        if start and frozen:
            raise UserError(
                "a likelihood head knows only what it learns. Use --judge-head verdict."
            )
        self.model, self.chat, self.settings = model, chat, settings
        self._average, self._start = average, start
        # An encoder's head learns in a few steps, and would overshoot on stale gradients.
        self._optimizer = None if frozen else Optimizer(model, momentum=0.9 if chat else 0.5)
        if settings.judge_prompt and (start or not chat):
            raise UserError("only a language model with --judge-head verdict reads --judge-prompt.")
        self._wording = _read_prompt(settings.judge_prompt) if settings.judge_prompt else PROMPT
        if chat:
            self._prompt = functools.lru_cache(1024)(chat.prompt)  # rows are scored, then learnt
            self._label_ids = [chat.encode(label)[-1] for label in _LABELS]
            if len(set(self._label_ids)) < 2:
                raise UserError(f"the judge's tokenizer lacks the labels {_LABELS}. Use another.")
        self._replay: deque[list[Pair]] = deque(maxlen=settings.replay_steps)
        self._smoothed_accuracy: float | None = None
        self._skips = 0

    def fits(self, question: str, answer: str) -> bool:
        """Whether the judge's context holds the whole prompt. Nothing is ever cut to fit."""
        message = _message(question, answer, self._wording)
        return not self.chat or self.chat.fits(message, self.chat.context)

    @torch.no_grad()
    def score(self, rows: Sequence[tuple[str, str]]) -> list[float]:
        """For each (question, answer), the probability that the answer is a reference."""
        model, distinct = self._average or self.model, list(dict.fromkeys(rows))
        scores = torch.zeros(len(distinct), device=model.device)
        for batch, logprobs in self._label_logprobs(model, distinct):
            scores[batch] = _reward(logprobs)
        score_of = dict(zip(distinct, ranks.total(scores).tolist(), strict=True))
        return [score_of[row] for row in rows]

    def step(
        self, fresh: Sequence[Pair], rng: random.Random
    ) -> tuple[list[float], dict[str, float]]:
        """Reward each fresh generation, then learn from them if the gate is open."""
        if not fresh:
            return [], {}
        scores, accuracy = self._scores_and_accuracy(fresh)
        rewards, metrics = self._rewards(fresh, scores), {"judge/accuracy": accuracy}
        if self._optimizer is None:
            return rewards, metrics

        old = [pair for pairs in self._replay for pair in pairs]
        wanted = math.floor(self.settings.replay_ratio * len(fresh))
        replayed = rng.sample(old, min(len(old), wanted))
        self._replay.append(list(fresh))
        if replayed:
            metrics["judge/replay_accuracy"] = self._scores_and_accuracy(replayed)[1]

        skip = self._gate_is_closed(accuracy)
        metrics["judge/skipped"] = float(skip)
        if not skip:
            metrics["judge/loss"] = self._backward([*fresh, *replayed])
            metrics["judge/grad_norm"] = self._optimizer.step(self.settings.judge_lr)
            self._move_average(steps=self._skips + 1)
        self._skips = self._skips + 1 if skip else 0
        return rewards, metrics

    def save(self, folder: Path) -> None:
        """Write the judge that gives the rewards as a Hugging Face folder."""
        model: Any = self._average or self.model  # an encoder has no chat, and needs none
        model.save(folder, self.chat)

    def tensors(self) -> dict[str, Tensor]:
        tensors = self._optimizer.tensors() if self._optimizer else {}
        for role, copy in (("average", self._average), ("start", self._start)):
            if copy:
                tensors |= {f"{name}:{role}": weight for name, weight in copy.weights().items()}
        return tensors

    def state(self) -> dict[str, Any]:
        """What a checkpoint holds besides tensors, as JSON."""
        return {
            "replay": list(self._replay),
            "accuracy": self._smoothed_accuracy,
            "skips": self._skips,
        }

    def load_state(self, state: dict[str, Any]) -> None:
        self._replay.clear()
        self._replay.extend([Pair(*pair) for pair in pairs] for pairs in state["replay"])
        self._smoothed_accuracy, self._skips = state["accuracy"], state["skips"]

    def _label_logprobs(
        self, model: _Reader, rows: Sequence[tuple[str, str]]
    ) -> Iterator[tuple[list[int], Tensor]]:
        """For each of this rank's micro-batches: its rows, and [rows, 2] log p(label)."""
        if isinstance(model, EncoderJudge):
            for batch in model.micro_batches(rows):
                yield batch, _from_log_odds(model([rows[row] for row in batch]))
        elif self._start and self.chat:
            ids = [(self._prompt(q), self.chat.completion(answer)) for q, answer in rows]
            lengths = [len(prompt) + len(answer) for prompt, answer in ids]
            for batch in model.micro_batches(lengths, [prompt for prompt, _ in ids]):
                log_odds = _likelihood_ratio(model, self._start, [ids[row] for row in batch])
                yield batch, _from_log_odds(log_odds)
        else:  # the paper's judge
            prompts = [self._prompt(_message(*row, self._wording)) for row in rows]
            for batch in model.micro_batches([len(prompt) for prompt in prompts], prompts):
                logits = model.next_logits([prompts[row] for row in batch])
                yield batch, logits.log_softmax(1)[:, self._label_ids]

    def _rewards(self, fresh: Sequence[Pair], scores: list[float]) -> list[float]:
        """The paper's rewards are the scores as they are."""
        model, settings = self._average or self.model, self.settings
        if settings.judge_reward == "probability" and not settings.sameness:
            return scores
        log_odds = torch.tensor(scores, dtype=torch.float64).logit(eps=1e-12)
        if settings.sameness and isinstance(model, EncoderJudge):
            # A judge needs steps to learn that a topic is overused. This sees it at once.
            _, generated, references = zip(*fresh, strict=True)
            log_odds -= settings.sameness * model.sameness(generated, references).cpu()
        return (log_odds if settings.judge_reward == "log-odds" else log_odds.sigmoid()).tolist()

    def _scores_and_accuracy(self, pairs: Sequence[Pair]) -> tuple[list[float], float]:
        scores = self.score([row for row, _ in _labelled(pairs)])
        generated, references = scores[: len(pairs)], scores[len(pairs) :]
        right = sum(score <= 0.5 for score in generated) + sum(score > 0.5 for score in references)
        return generated, right / len(scores)

    def _gate_is_closed(self, accuracy: float) -> bool:
        self._smoothed_accuracy = _smoothed(self._smoothed_accuracy, accuracy)
        is_winning = self._smoothed_accuracy >= self.settings.gate_threshold
        return is_winning and self._skips < self.settings.max_skips

    def _backward(self, pairs: Sequence[Pair]) -> float:
        """Cross-entropy on the label. A row that repeats is computed once, and weighted."""
        counts = Counter(_labelled(pairs))
        distinct = list(dict.fromkeys(row for row, _ in counts))
        weights = torch.tensor(
            [[counts[row, label] for label in (_REFERENCE, _GENERATED)] for row in distinct],
            device=self.model.device,
        ) / (2 * len(pairs))
        total = torch.zeros((), device=self.model.device)
        for batch, logprobs in self._label_logprobs(self.model, distinct):
            loss = -(weights[batch] * logprobs).sum()
            self.model.backward(loss)
            total += loss.detach()
        return ranks.total(total).item()

    @torch.no_grad()
    def _move_average(self, steps: int) -> None:
        if self._average:
            weights = self.model.weights().values()
            for average, weight in zip(self._average.weights().values(), weights, strict=True):
                average.lerp_(weight, 1 - self.settings.judge_decay**steps)


def _load(
    name: str,
    settings: JudgeSettings,
    compute: Compute,
    references: Sequence[str],
    *,
    frozen: bool,
    sharded: bool,
) -> Judge:
    """A judge, with the copies of its model that the settings need."""
    averaged = settings.judge_decay and not frozen
    if is_encoder(load_config(name)):
        if settings.judge_head == "likelihood":
            raise UserError(
                f"{name} is an encoder, and has no likelihoods. Use --judge-head verdict."
            )
        encoder = functools.partial(EncoderJudge, name, references, compute)
        average = encoder() if averaged else None
        return Judge(encoder(), None, settings, average=average, frozen=frozen)
    copy = functools.partial(load, name, compute, sharded=sharded, precise=True)
    return Judge(
        copy(frozen=frozen),
        load_chat(name, think=False),
        settings,
        average=copy() if averaged else None,
        start=copy(frozen=True) if settings.judge_head == "likelihood" else None,
        frozen=frozen,
    )


def _reward(logprobs: Tensor) -> Tensor:
    """[rows, 2] log p(label) -> [rows]: the chance of "reference", given one of the two labels."""
    return (logprobs[:, _REFERENCE] - logprobs[:, _GENERATED]).sigmoid()


def _from_log_odds(log_odds: Tensor) -> Tensor:
    """[rows] log-odds of "reference" -> [rows, 2] log p(label)."""
    return F.logsigmoid(torch.stack([log_odds, -log_odds], dim=1))


def _smoothed(previous: float | None, accuracy: float) -> float:
    """The gate's m = 0.95 m + 0.05 a, which starts at the first accuracy."""
    previous = accuracy if previous is None else previous
    return previous + (1 - _GATE_MOMENTUM) * (accuracy - previous)


def _likelihood_ratio(
    model: Model, start: Model, rows: Sequence[tuple[list[int], list[int]]]
) -> Tensor:
    """[rows]: log p_judge(answer | question) - log p_start(answer | question)."""
    with torch.no_grad():
        before, _ = start.logprobs(rows)
    gains = model.logprobs(rows)[0] - before  # [tokens]
    lengths = torch.tensor([len(answer) for _, answer in rows], dtype=torch.long).to(model.device)
    sums = gains.new_zeros(len(rows)).index_add(0, torch.repeat_interleave(lengths), gains)
    return sums * (_SUMMED_TOKENS / lengths).clamp(max=1)


def _message(question: str, answer: str, wording: str = PROMPT) -> str:
    texts = {"{question}": question, "{answer}": answer}
    return _SLOT.sub(lambda slot: json.dumps(texts[slot[0]], ensure_ascii=False), wording)


def _read_prompt(file: str) -> str:
    try:
        wording = Path(file).read_text("utf-8-sig").strip()
    except (OSError, UnicodeError) as error:
        raise UserError(f"--judge-prompt {file} cannot be read as UTF-8 text: {error}") from None
    if "{answer}" not in wording or not set(_LABELS) <= set(re.findall(r"\w+", wording)):
        raise UserError(f"{file} must hold {{answer}}, and ask for R or G, as in: {PROMPT!r}")
    return wording


def _labelled(pairs: Sequence[Pair]) -> list[tuple[tuple[str, str], int]]:
    """A generation that equals its reference is still labelled "generated"."""
    generated = [((pair.question, pair.generated), _GENERATED) for pair in pairs]
    return generated + [((pair.question, pair.reference), _REFERENCE) for pair in pairs]


def main() -> None:
    from data.tasks import multiply

    torch.set_num_threads(1)  # the toy is too small to share out
    examples, rng = multiply.load(digits=2).train, random.Random(0)
    settings = JudgeSettings(judge_lr=5e-4, gate_threshold=0.9, max_skips=20)
    judge = Judge(load("toy", Compute()), load_chat("toy", think=False), settings)
    for step in range(301):
        pairs = []
        for example in rng.sample(examples, 64):
            guess = round(int(example.answer) * rng.uniform(0.9, 1.1))
            pairs.append(Pair(example.question, str(guess), example.answer))
        rewards, metrics = judge.step(pairs, rng)
        if step % 30 == 0:
            accuracy, reward = metrics["judge/accuracy"], sum(rewards) / len(rewards)
            print(f"step {step:3}: accuracy {accuracy:.2f}, a guess earns {reward:.2f}")


if __name__ == "__main__":
    explain_errors()
    main()
