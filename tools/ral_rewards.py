"""RAL's reward under --reward and --reward-fn, and the record of what each sample earned."""

from collections.abc import Sequence
from typing import Any

import ral
from data import Task
from grpo import GRPO, Rewards, totals
from ral import Completion
from run import Metrics, Run
from tools import reward_functions, tasks
from tools.ral_settings import Settings

Terms = dict[str, float | None]  # the parts of one reward, by name


class Rewarder:
    """It is `ral.train`'s `other_rewards`, and writes the step's lines of samples.jsonl."""

    def __init__(
        self, run: Run, task: Task, settings: Settings, functions: Any, grpo: GRPO, judge: Any
    ) -> None:
        self._run = run
        self._settings = settings
        self._functions = functions
        self._grpo = grpo
        self._judge = judge
        proxy = getattr(tasks.module(settings.task), "proxy", None)
        checks = {"verifier": task.verify, "both": task.verify, "proxy": proxy}
        self._check = checks.get(settings.reward)

    def __call__(
        self, completions: Sequence[Completion], rewards: Rewards
    ) -> tuple[Rewards, Metrics]:
        """`rewards` are the judge's."""
        kind, metrics = self._settings.reward, {}
        terms = self._of_judge(completions, rewards)
        if check := self._check:
            passed = [
                c.answer is not None and bool(check(c.example, c.answer)) for c in completions
            ]
            earned = rewards if kind == "both" else [1.0] * len(completions)
            rewards = [r if passes else 0.0 for r, passes in zip(earned, passed, strict=True)]
            for own, passes in zip(terms, passed, strict=True):
                own["passed"] = float(passes)
        if self._functions:
            theirs, scores = own_rewards(self._run, self._functions, completions)
            metrics = reward_functions.means(list(scores.values()))
            for place, named in scores.items():
                terms[place] |= {f"reward/{name}": value for name, value in named.items()}
            # A None from a user's function drops only its own term.
            both = zip(rewards, theirs, strict=True)
            sums = [None if ours is None else ours + (own or 0.0) for ours, own in both]
            rewards = theirs if kind == "function" else sums
        self._record(completions, rewards, terms)
        return rewards, metrics

    def _of_judge(self, completions: Sequence[Completion], rewards: Rewards) -> list[Terms]:
        """A judge that is built on an encoder reads every answer, and gives its terms."""
        if self._settings.reward in ("verifier", "proxy", "function"):
            return [{} for _ in completions]
        split = iter(getattr(self._judge, "last_terms", ()))
        return [
            {} if c.answer is None else dict(next(split, {"judge": reward}))
            for c, reward in zip(completions, rewards, strict=True)
        ]

    def _record(self, rows: Sequence[Completion], rewards: Rewards, terms: list[Terms]) -> None:
        """Reasoning can be long, so past the first group a reply with an answer is not kept."""
        records = []
        for place, (advantage,) in enumerate(self._grpo.advantages(rewards)):
            example, _, text, answer = rows[place]
            group = place // self._settings.group_size
            said = {"reply": text if group == 0 or answer is None else None, "answer": answer}
            earned = {"reward": rewards[place], "terms": terms[place], "advantage": advantage}
            asked = {"group": group, "question": example.question, "reference": example.answer}
            records.append(asked | said | earned)
        self._run.record(self._run.step + 1, "train", records)


def own_rewards(
    run: Run, functions: Any, completions: Sequence[Completion]
) -> tuple[Rewards, dict[int, Terms]]:
    """The sum of the functions of --reward-fn and, by the completion's place, what each gave."""
    said = {
        place: (c.example, c.answer, c.text, c.sample.tokens)
        for place, c in enumerate(completions)
        if c.answer is not None or not functions.need_answers
    }
    scores = run.spread(functions, list(said.values()))
    by_place = dict(zip(said, totals(scores), strict=True))
    return ral.with_unanswered(by_place, len(completions)), dict(zip(said, scores, strict=True))
