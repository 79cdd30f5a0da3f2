"""RAL's baselines: judges that never learn, and supervised training."""

import math
import random
from collections.abc import Callable, Sequence
from typing import Any

import ral
from data import Example
from grpo import GRPO, Rewards
from judge import Pair
from run import Metrics, Run
from tools.ral_settings import WARM_START_ROWS, Settings
from tools.runs.full import FullRun

Ids = tuple[list[int], list[int]]  # (the ids that are given, those that are learnt)


class FixedJudge:
    """Has a `Judge`'s methods, and never learns. It pays 0 or, given a served model, 1 for an
    answer that this takes for the real one of a pair, whose order alternates."""

    def __init__(self, run: Run, remote: Any) -> None:
        self._run = run
        self._remote = remote

    def fits(self, question: str, answer: str) -> bool:
        return True

    def reward(self, fresh: Sequence[Pair]) -> tuple[Rewards, float]:
        if not self._remote:
            return [0.0] * len(fresh), math.nan
        rows = [
            (pair.question, pair.reference, pair.generated, (self._run.step + place) % 2 == 1)
            for place, pair in enumerate(fresh)
        ]
        return self._run.spread(self._remote.fooled, rows), math.nan

    def learn(self, fresh: Sequence[Pair], accuracy: float, rng: random.Random) -> Metrics:
        return {}


# Supervised training.


def supervised_step(grpo: GRPO, rows: Sequence[Ids], lr: float) -> Metrics:
    return {"loss": grpo.policy.supervised_loss(rows), "grad_norm": grpo.optimizer.step(lr)}


def warm_start(run: FullRun, generator: ral.Generator, grpo: GRPO, settings: Settings) -> None:
    """Supervised steps before RL. A KL term is then measured from where they end."""
    for step in run.warm_steps(settings.warm_start):
        examples = run.batch(generator.task.train, step, WARM_START_ROWS)
        rows = [answer_alone(generator, example) for example in examples]
        lr = settings.warm_start_lr * run.lr_scale(step, settings.warm_start)
        run.log({"warm_start/loss": supervised_step(grpo, rows, lr)["loss"]})
    for name, weight in grpo.reference.weights().items() if grpo.reference else ():
        weight.data.copy_(generator.model.weights()[name].data)


def train_on_references(
    run: Run, generator: ral.Generator, grpo: GRPO, evaluate: Callable[[], None]
) -> None:
    """With no reasoning and no reward."""
    run.evaluate_and_save(evaluate)
    for step in run.steps():
        rows = [whole_completion(generator, row) for row in run.batch(generator.task.train, step)]
        lr = generator.settings.lr * run.lr_scale(step)
        run.log_step(supervised_step(grpo, rows, lr))
        run.evaluate_and_save(evaluate)


def whole_completion(generator: ral.Generator, example: Example) -> Ids:
    """The reference answer as a completion with no reasoning."""
    chat = generator.chat
    text = chat.answer_only(example.answer, tagged=chat.think)
    return generator.prompt(example), chat.completion(text)


def answer_alone(generator: ral.Generator, example: Example) -> Ids:
    """References hold no reasoning, so the empty think block and "<answer>" are given: learning
    them would teach a model to stop thinking."""
    chat = generator.chat
    if not chat.think:
        return whole_completion(generator, example)
    opening = chat.answer_only("").removesuffix("</answer>")
    given = generator.prompt(example) + chat.completion(opening)[:-1]  # less the end of the turn
    return given, chat.completion(f"{example.answer}</answer>")
