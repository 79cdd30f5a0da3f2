"""RAL's metrics, with those of unverified text, of --reward-fn and of supervised runs."""

import math
from collections.abc import Sequence
from typing import Any

import torch

import ral
from grpo import Rewards, mean
from judge import Judge
from model import ranks
from ral import Completion
from run import Metrics, folder
from tools import baselines, reward_functions
from tools.ral_rewards import own_rewards
from tools.ral_settings import Settings
from tools.runs import logs, report
from tools.runs.full import FullRun
from tools.writing import recovery, verdict
from tools.writing.health import Monitor

_FOLDS = 8  # of the held-out rows: their spread shows the noise in a measure of writing
_MEASURED_IN_A_STEP = 32  # answers; they are embedded on the CPU
_SHOWN_OF_TEXT = "words reference_words diversity reference_diversity embedding_distance in_domain"


class FullMeasures(ral.Measures):
    """It also warns when the adversarial training goes wrong, and gives the run's verdict."""

    run: FullRun

    def __init__(
        self,
        run: FullRun,
        generator: ral.Generator,
        judge: Judge | None,
        settings: Settings,
        functions: Any,
    ) -> None:
        super().__init__(run, generator, judge)
        task = self.task
        self._settings = settings
        self._functions = functions
        names = ["function_reward", "loss"]
        if not task.verify:
            self.shown = {"valid": "answered"}
            names += _SHOWN_OF_TEXT.split()
        self.shown = self.shown | {name: name.replace("_", " ") for name in names}

        is_probability = settings.judge_reward == "probability" and not self._functions
        imitates = bool(settings.supervised or settings.warm_start) and not settings.eval_only
        self._monitor = Monitor(settings.prompts, is_probability, imitates)
        self._has_one_prompt = len({(row.context, row.question) for row in task.train}) == 1
        self._embeddings = self._recovery = None
        references = [row.answer for row in task.train or task.held_out if row.answer]
        is_wanted = references and not task.verify and settings.embedding_model != "none"
        if is_wanted and ranks.rank() == 0:
            from tools.writing.embeddings import TextMeasures

            held_out = [row.answer for row in task.held_out]
            self._embeddings = TextMeasures(references, held_out, settings.embedding_model)
            rows = [(row.question, row.answer) for row in task.train if row.answer]
            if rows and not self._has_one_prompt:
                stride = math.ceil(len(rows) / recovery.MAX_ROWS)
                self._recovery = recovery.Recovery(rows[::stride])

    def warn(self, row: dict[str, Any]) -> None:
        """Given each line of the log."""
        known = {name: value for name, value in row.items() if value is not None}
        for warning in self._monitor.warnings(known):
            ranks.say(warning)

    def of_step(
        self, step: int, completions: Sequence[Completion], rewards: Rewards, judged: int
    ) -> Metrics:
        metrics = super().of_step(step, completions, rewards, judged)
        if self._embeddings:
            valid = [
                (place, c.answer) for place, c in enumerate(completions) if c.answer is not None
            ]
            valid = valid[:: math.ceil(len(completions) / _MEASURED_IN_A_STEP)]
            size = 1 if self._has_one_prompt else self._settings.group_size
            groups = [place // size for place, _ in valid]
            metrics |= self._embeddings.of_a_step([answer for _, answer in valid], groups)
        return metrics

    def of_held_out(self, held: Sequence[Completion], rewards: Rewards) -> tuple[Metrics, Rewards]:
        """No judge has a say in the scores that choose best/."""
        metrics, scores = super().of_held_out(held, rewards)
        metrics |= self._of_text(held)
        if self._settings.supervised:
            rows = [baselines.whole_completion(self.generator, row) for row in self.task.held_out]
            with torch.no_grad():
                metrics["loss"] = self.generator.model.supervised_loss(rows)
        if self._functions:
            own, terms = own_rewards(self.run, self._functions, held)
            scores = [None if c.answer is None else r for c, r in zip(held, own, strict=True)]
            metrics |= reward_functions.means(list(terms.values()))
            if not math.isnan(mean(scores)):
                metrics["function_reward"] = mean(scores)
        elif not self.task.verify:
            folds = max(1, min(_FOLDS, len(held) // 4))
            scores = [-self._gap_to_references(held[fold::folds]) for fold in range(folds)]
        if self.run.step and ranks.rank() == 0 and not self._functions:
            metrics |= self._against_the_start(held)
        metrics = ranks.gather(metrics)[0]
        is_worse = metrics.get("verdict") == -1  # and so not offered for best/
        return metrics, [None] * len(scores) if is_worse else scores

    def summarise(self, completions: Sequence[Completion], rewards: Rewards) -> Metrics:
        answers = [c.answer for c in completions if c.answer is not None]
        references = [c.example.answer for c in completions if c.example.answer]
        lengths = {
            "words": mean(len(answer.split()) for answer in answers),
            "reference_words": mean(len(reference.split()) for reference in references),
            "length_auc": ral.auc(list(map(len, answers)), list(map(len, references))),
        }
        known = {name: value for name, value in lengths.items() if not math.isnan(value)}
        return super().summarise(completions, rewards) | known

    def _record(self, step: int, split: str, rows: Sequence[Completion], rewards: Rewards) -> None:
        if split != "train":  # ral_rewards.py writes those, with their terms
            super()._record(step, split, rows, rewards)

    def _against_the_start(self, held: Sequence[Completion]) -> Metrics:
        """Write the verdict, and return its sign."""
        path, warm = self.run.folder / report.VERDICT, logs.warm_start_evaluation(self.run.folder)
        first = warm or logs.first_evaluation(self.run.folder)
        then = {(row["question"], row["reference"]): row["answer"] or "" for row in first}
        held = [c for c in held if (c.example.question, c.example.answer) in then]
        if len(held) < verdict.MIN_ROWS:
            few = f"only {len(held)} rows were held out both before and after. Give --eval-data."
            folder.write_whole(path, f"Verdict: none, as {few}\n")
            return {}
        examples = [completion.example for completion in held]
        sides = [then[e.question, e.answer] for e in examples], [c.answer or "" for c in held]
        if verify := self.task.verify:
            pairs = (zip(examples, side, strict=True) for side in sides)
            right = [torch.tensor([float(bool(a and verify(e, a))) for e, a in p]) for p in pairs]
            changes = verdict.changes({"accuracy": [*right, torch.ones(len(held))]})
        else:
            before, after = (
                [(e.question, answer, e.answer) for e, answer in zip(examples, side, strict=True)]
                for side in sides
            )
            encoder = self._embeddings and self._embeddings.encoder
            changes = verdict.of_writing(before, after, encoder, self._recovery)
        start = "its warm start" if warm else "the model that it began with"
        folder.write_whole(path, verdict.describe(changes, start, len(held)) + "\n")
        return {"verdict": verdict.sign(changes)}

    def _gap_to_references(self, completions: Sequence[Completion]) -> float:
        """In meaning, length, fit to the prompt, and answering at all."""
        metrics = self.summarise(completions, [None] * len(completions))
        metrics |= self._of_text(completions)
        meaning = metrics.get("embedding_distance", 1.0)
        length = (metrics.get("length_auc", 1.0) - 0.5) ** 2
        return meaning + length + metrics.get("fit_gap", 0.0) + (1 - metrics["valid"]) ** 2

    def _of_text(self, completions: Sequence[Completion]) -> Metrics:
        said = [(c.example.question, c.answer, c.example.answer) for c in completions if c.answer]
        metrics = self._embeddings.of_held_out([row[1] for row in said]) if self._embeddings else {}
        if self._recovery and said:
            metrics["fit_gap"] = self._recovery.gap(said)
        return metrics
