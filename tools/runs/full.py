"""The Run of the full command lines. It adds trackers, a warm start, a record of the rows trained
on, and resuming under settings that change what a checkpoint holds."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor

from data import Task
from model import TOYS, Progress, UserError, ranks
from run import Metrics, Run, flags, folder, resuming
from tools.command import ToolSettings
from tools.extras import import_extra
from tools.planning import memory
from tools.runs import provenance, report, stored, trackers


class FullRun(Run):
    settings: ToolSettings

    def __init__(self, settings: ToolSettings) -> None:
        for tracker in sorted(set(settings.report_to) - {"none"}):
            import_extra(tracker, f"--report-to {tracker}")
        self.watchers: list[trackers.Send] = []  # each is given every line of metrics.jsonl
        super().__init__(settings)
        if set(settings.models.values()) - set(TOYS):
            memory.check(settings)  # before gigabytes are downloaded

    @contextlib.contextmanager
    def open(self, task: Task, learners: Mapping[str, Any], *others: Any) -> Iterator[None]:
        if not task.train and not self.settings.eval_only:
            raise UserError("there is nothing to train on. Give --data, or add --eval-only.")
        if not task.held_out:
            raise UserError("there are too few rows to hold any out. Give more, or --eval-data.")
        with (
            super().open(task, learners, *others),
            trackers.opened(self.settings.report_to, self.folder) as senders,
        ):
            self.watchers += senders
            yield

    def log(self, metrics: Metrics) -> dict[str, Any]:
        if self.is_after_warm_start and any(name.startswith("eval/") for name in metrics):
            metrics = metrics | {"after_warm_start": 1}
        row = super().log(metrics)
        for send in self.watchers:
            send(row)
        return row

    def finish_evaluation(self) -> None:
        """In place of `finish`, where nothing was trained."""
        if ranks.rank() == 0:
            ranks.say(report.closing(self.folder))
        ranks.say(f"Done. The run is in {self.folder}")

    # The warm start: supervised steps, while the run is still at step 0.

    @property
    def is_after_warm_start(self) -> bool:
        return self.step == 0 and bool(self._state.get("warm_steps"))

    def warm_steps(self, count: int) -> Iterator[int]:
        """Those still to do, counted from 1."""
        done = self._state.get("warm_steps", 0)
        if done < count:
            ranks.say(f"First {count} supervised steps on the references (--warm-start).")
        with Progress("warm start, step", count, done) as progress:
            for step in range(done + 1, count + 1):
                self.stop_if_signalled()
                yield step
                self._mark(warm_steps=step, warm_evaluated=False)
                progress.advance()
                if self._save_is_overdue():
                    self._save()

    def evaluate_and_save(self, evaluate: Callable[[], None]) -> None:
        # Evaluate here too, so that the warm start's gain is not put down to RL.
        if self.is_after_warm_start and not self._state["warm_evaluated"]:
            evaluate()
            self._mark(warm_evaluated=True)
        super().evaluate_and_save(evaluate)

    def record(self, step: int, split: str, samples: Iterable[dict[str, Any]]) -> None:
        is_warm = split == "eval" and self.is_after_warm_start
        super().record(step, "eval/warm_start" if is_warm else split, samples)

    @property
    def _when(self) -> str:
        return "after the warm start" if self.is_after_warm_start else super()._when

    # Resuming.

    def _scoring(self, task: Task) -> list[Any]:
        return super()._scoring(task) + provenance.scoring(flags.to_save(self.settings))

    def _check_folder(self) -> None:
        if self.settings.resume is None:
            return super()._check_folder()
        if self.settings.eval_only and any(folder.log_sizes(self.folder).values()):
            raise UserError(f"{self.folder} is a finished evaluation. Leave out --resume.")
        folder.tidy(self.folder)
        return resuming.refuse_if_ahead(self.folder, self._step_of_old_model)

    def _step_of_old_model(self, saved: int, logged: int) -> float:
        """The first release's models do not say. A finished run's is of its last step."""
        if not logged:
            return saved or math.inf
        has_finished = not saved or stored.settings(self.folder)["steps"] in (logged, None)
        return logged if has_finished else saved

    def _to_restore(self, pieces: resuming.Pieces) -> dict[str, Tensor]:
        """A changed setting may call for a model that the checkpoint lacks, or for one fewer."""
        had_judge = _trains_judge(pieces)
        if had_judge and not _trains_judge(self._tensors):
            raise UserError(
                f"{self.folder} has trained a judge, which would be lost with this --reward or "
                "--supervised. Resume as it was, or start a new run from its model: ral-recrit "
                "export makes one."
            )
        wanted, notes = dict(self._tensors), set()
        for name in [name for name in wanted if name not in pieces]:
            if name.startswith("judge/") and not had_judge:
                del wanted[name]
                notes.add("The run had no judge that learns, so one starts here.")
            elif name.endswith(":reference"):
                del wanted[name]
                notes.add("The KL term is measured from the model as it was loaded.")
            elif name.endswith(":average"):
                pieces[name] = pieces.get(name.removesuffix(":average"), [])
                notes.add("The judge's average starts from the judge as it is.")
        for note in sorted(notes):
            ranks.say(note)
        return wanted

    def _saved_config(self) -> dict[str, Any]:
        return super()._saved_config() | {"settings": stored.settings(self.folder)}

    def _prepare_folder(self, task: Task) -> None:
        super()._prepare_folder(task)
        with folder.writing(f"in {self.folder}", "Make room, then --resume."):
            provenance.note_trained(self.folder, task.train)


def _trains_judge(names: Iterable[str]) -> bool:
    """It has Adam's state, or is the feature judge, which stores nothing if it is frozen."""
    of_judge = [name for name in names if name.startswith("judge/")]
    return "judge/weight" in of_judge or any(name.endswith(":exp_avg") for name in of_judge)
