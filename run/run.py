"""A run, as a training loop uses it: the order of its data, its logs and its checkpoints.

Nothing random is carried from step to step. Each draw is seeded by the run's seed and the step,
so a resumed run, on any number of ranks, needs only the step's number to go on as it would have.
"""

import contextlib
import copy
import functools
import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor
from tqdm import tqdm

import cli
from cli import UserError
from data.task import Example
from model import ranks
from run import config, disk, folder, logs, provenance, report, resuming, trackers
from run.logs import METRICS, SAMPLES
from run.measure import health
from run.planning import memory
from run.saving import Saver
from run.settings import RunSettings
from run.stopping import Stopper

_T = TypeVar("_T")
_R = TypeVar("_R")
_SECONDS_BETWEEN_LINES = 30
_PATIENCE = 10  # steps that may teach nothing, from the start


def keep_fitting(
    examples: Sequence[Example], fits: Callable[[Example], bool], what: str, why: str
) -> list[Example]:
    """Drop, with a count, the rows that are too long. If none is left, refuse."""
    kept = [example for example in examples if fits(example)]
    if examples and not kept:
        raise UserError(f"all rows ({what}) are too long. {why}")
    if dropped := len(examples) - len(kept):
        ranks.say(f"Dropped {dropped:,} of {len(examples):,} rows ({what}) as too long. {why}")
    return kept


def prompt_room(limit: int, context: int, reserved: int) -> tuple[int, str]:
    """The tokens that a prompt may have, and how to get more."""
    if limit <= context - reserved:
        return limit, f"A prompt may have {limit} tokens: raise --max-prompt-tokens."
    return context - reserved, (
        f"Replies take {reserved} tokens of the model's context of {context}: lower "
        "--max-new-tokens, shorten the prompts, or use a model with a longer context."
    )


class Run:
    def __init__(self, script: str, values: dict[str, Any]) -> None:
        self._script = script
        self._values: dict[str, Any] = {}
        self.settle(**values)
        settings = self.settings
        name = [script, values.get("task"), time.strftime("%Y%m%d-%H%M%S"), f"seed{settings.seed}"]
        self.folder = Path(settings.out or f"runs/{'-'.join(filter(None, name))}").expanduser()
        if not settings.show_data:  # what can be refused before the models load
            self.folder, is_new = ranks.gather(self.folder)[0], settings.resume is None
            trackers.check(settings.report_to)
            with contextlib.nullcontext() if is_new else folder.locked(self.folder):
                folder.on_first_rank(self._check_folder)
        self.step, self.steps = 0, 0
        self._evaluated = -1  # the last step to be evaluated
        self._times: dict[str, float] = {}
        self._step_began: float | None = None  # None between steps
        self._saver, self._stopper = Saver(self.folder, {}, None, keep=1), Stopper()
        self._trackers: list[trackers.Send] = []
        self.given: frozenset[str] = frozenset()  # the flags that were typed, or resumed
        self._epoch: tuple[int, list[int]] = (-1, [])

    def settle(self, **values: Any) -> None:
        """Settings that were worked out from the data. Call it before `open`, which saves them."""
        self._values |= values
        self.settings = cli.build(RunSettings, self._values)
        self.plan = cli.build(memory.Plan, self._values)

    # What a step uses.

    def rng(self, *purpose: object) -> random.Random:
        return random.Random(repr((self.settings.seed, *purpose)))

    def batch(self, examples: Sequence[Example], step: int) -> list[Example]:
        """The examples of a step, counted from 1. Each epoch has its own order."""
        chosen = []
        for place in range((step - 1) * self.settings.prompts, step * self.settings.prompts):
            epoch, offset = divmod(place, len(examples))
            if self._epoch[0] != epoch:
                order = self.rng("order", epoch).sample(range(len(examples)), len(examples))
                self._epoch = epoch, order
            chosen.append(examples[self._epoch[1][offset]])
        return chosen

    def eval_rows(
        self, held_out: Sequence[Example], train: Sequence[Example], name: str = ""
    ) -> list[Example]:
        """The same rows under every seed, drawn from the whole set: it may be sorted by topic."""
        examples = provenance.unseen(held_out, train, self.folder)
        if seen := len(held_out) - len(examples):
            ranks.say(f"Left out of the evaluation: {seen:,} rows that this run has trained on.")
        count, size = len(examples), self.settings.eval_size
        if size is None or count <= size:
            return list(examples)
        ranks.say(
            f"Evaluating on {size:,} of the {count:,} rows ({name or 'held-out'}), drawn at "
            f"random. --eval-size {count} takes all."
        )
        return [examples[row] for row in sorted(random.Random(0).sample(range(count), size))]

    def samples_at_once(self, group_size: int) -> int:
        """This rank's share of a step, but enough that evaluation does not crawl."""
        return max(32, math.ceil(self.settings.prompts * group_size / ranks.count()))

    def spread(self, work: Callable[[Sequence[_T]], list[_R]], items: Sequence[_T]) -> list[_R]:
        """Each rank works on its share of the items, and all get all the results, in order.

        The work must change no state that is saved, because a signal or an error abandons it.
        """
        is_whole = self._step_began is None or self._saver.whole_step() == self.step
        return self._stopper.spread(work, items, may_stop=is_whole)

    def once(self, learn: Callable[..., _R], rows: Any, *others: Any) -> _R:
        """`learn(rows, *others)`: an update that comes before the step's last. It returns JSON.

        If the rest of the step fails, the checkpoint has this update and its result. The resumed
        step, given the same rows, takes the result and does not learn from them twice.
        """
        key, done = provenance.digest(rows), self._saver.state.get("half_step")
        if not done or done[0] != key:
            done = key, learn(rows, *others)
            self._saver.mark(half_step=done)
        return copy.deepcopy(done[1])

    @contextlib.contextmanager
    def timed(self, name: str) -> Iterator[None]:
        """Time a part of a step. Once "update" is over, the weights are those of the whole step."""
        start = time.perf_counter()
        yield
        self._times[f"time/{name}"] = time.perf_counter() - start
        if name == "update" and self._step_began is not None:
            self._saver.mark(step=self.step + 1, half_step=None)

    def record(self, step: int, split: str, samples: Sequence[dict[str, Any]]) -> None:
        rows = [{"step": step, "split": split} | sample for sample in samples]
        folder.append(self.folder / SAMPLES, rows)

    @property
    def is_after_warm_start(self) -> bool:
        """Still at step 0, but no longer the model as it was loaded."""
        return self.step == 0 and bool(self._saver.state.get("warm_steps"))

    def say_evaluation(self, text: str) -> None:
        when = "after the warm start" if self.is_after_warm_start else f"step {self.step}"
        ranks.say(f"{when}, held out: {text}")

    def keep_best(self, scores: Sequence[float | None], save: Callable[[Path], object]) -> None:
        """If rank 0's scores are the run's best yet, what `save` writes becomes `best/`.

        None stands for a row with no answer.
        """
        scores = ranks.gather(scores)[0]
        if any(score is not None for score in scores) and not self.settings.eval_only:
            facts = {"step": self.step, "scored_on": self._scored_on}
            facts |= {"warm_start": True} if self.is_after_warm_start else {}
            folder.keep_best(self.folder, save, scores, facts)

    # What the loop uses.

    @contextlib.contextmanager
    def open(
        self,
        train: Sequence[Example],
        held_out: Sequence[Example],
        tensors: dict[str, Tensor],
        judge: Any = None,
    ) -> Iterator[None]:
        """Make the folder, or resume from it into `tensors` and `judge`: they are what is saved.

        `judge` is anything with `state()` and `load_state(state)`. Inside, a signal or an error
        writes a checkpoint of the last whole step before it ends the program.
        """
        self._count_steps(len(train), len(held_out))
        self._saver = Saver(self.folder, tensors, judge, self.settings.keep_checkpoints)
        self._scored_on = provenance.scoring_digest(held_out, self._values)
        with folder.locked(self.folder):
            folder.on_first_rank(self._check_folder)  # again: loading the models took time
            if self.settings.resume is not None:
                self._resume(tensors, judge)
            folder.on_first_rank(lambda: self._prepare_folder(train, held_out))
            self._saver.mark(step=self.step, evaluated=self._evaluated)
            with (
                trackers.opened(self.settings.report_to, self.folder) as self._trackers,
                self._stopper.guarding(self._saver, self.folder),
            ):
                yield

    def warm_steps(self, count: int) -> Iterator[int]:
        """The steps still to do before the first, counted from 1."""
        ranks.say(f"First {count} supervised steps on the references (--warm-start).")
        done = self._saver.state.get("warm_steps", 0)
        for number in self.counting(count, "warm start", "step", done):
            yield number
            self._saver.mark(warm_steps=number, warm_evaluated=False)
            if self._save_is_overdue():
                self._saver.save()

    def counting(self, count: int, work: str, unit: str, done: int = 0) -> Iterator[int]:
        """`done` + 1 to `count`, under a progress bar that goes when it is done."""
        hidden = ranks.rank() > 0 or None
        bar = tqdm(range(done + 1, count + 1), work, unit=unit, leave=False, disable=hidden)
        self._last_line = time.monotonic()
        for number in bar:
            self.spread(list, [])  # stops here if any rank was told to
            yield number
            self._say_now_and_then(bar, f"{work}, {unit} {number} of {count}")

    def remaining_steps(self) -> Iterator[int]:
        """The steps still to do, counted from 1, under a progress bar."""
        hidden = ranks.rank() > 0 or self.steps == 0 or None  # None: hidden unless on a terminal
        with tqdm(initial=self.step, total=self.steps, unit="step", disable=hidden) as self._bar:
            self._last_line = time.monotonic()
            for step in range(self.step + 1, self.steps + 1):
                self.spread(list, [])
                self._step_began = time.perf_counter()
                yield step

    def log_step(self, metrics: dict[str, float]) -> None:
        """The step is done."""
        assert self._step_began is not None
        self._times["time/step"] = time.perf_counter() - self._step_began
        self.step, self._step_began = self.step + 1, None
        self.log(metrics)
        self._saver.mark(step=self.step, half_step=None)
        shown = {name: metrics[name] for name in ("reward", "loss") if name in metrics}
        self._bar.set_postfix(shown, refresh=False)
        self._bar.update()
        figures = "".join(f", {name} {value:.3f}" for name, value in shown.items())
        self._say_now_and_then(self._bar, f"step {self.step} of {self.steps}{figures}")
        if not _has_taught(metrics) and (self.step % _PATIENCE == 0 or self.step == self.steps):
            folder.on_first_rank(self._check_that_it_learns)

    def _check_that_it_learns(self) -> None:
        steps = [row for row in logs.metrics(self.folder) if "time/step" in row]
        if any(map(_has_taught, steps)):
            return
        message = f"none of the first {self.step} steps taught anything: {health.why_idle(steps)}"
        if self.step >= _PATIENCE:
            raise UserError(message)
        ranks.say(f"warning: {message}")

    def _say_now_and_then(self, bar: tqdm, line: str) -> None:
        """A log file gets plain lines in place of the bar."""
        if bar.disable and time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            ranks.say(line)

    def evaluation_is_due(self) -> bool:
        if self.is_after_warm_start:
            return not self._saver.state["warm_evaluated"]
        return self._is_due(self.settings.eval_every) and self._evaluated < self.step

    def log_evaluation(self, metrics: dict[str, float]) -> None:
        self.log(metrics | ({"after_warm_start": 1} if self.is_after_warm_start else {}))
        self._evaluated = self.step
        self._saver.mark(evaluated=self.step, warm_evaluated=True)
        if ranks.rank() == 0:
            self._saver.save_evaluation()

    def log(self, metrics: dict[str, float]) -> None:
        """A line of metrics.jsonl. JSON has no NaN."""
        finite = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        row, self._times = {"step": self.step} | finite | self._times, {}
        folder.append(self.folder / METRICS, [row])
        for send in self._trackers:
            send(row)

    def save_if_due(self) -> None:
        if self._is_due(self.settings.save_every) or self._save_is_overdue():
            self._saver.mark()
            self._saver.save()

    def _save_is_overdue(self) -> bool:
        return bool(self.settings.save_every) and ranks.gather(self._saver.is_overdue)[0]

    def finish(self) -> None:
        if ranks.rank() == 0:
            ranks.say(report.finish(self.folder))
        ranks.say(f"Done. The run is in {self.folder}")

    def _is_due(self, every: int) -> bool:
        return self.step in (0, self.steps) or bool(every and self.step % every == 0)

    def _count_steps(self, train: int, held_out: int) -> None:
        settings = self.settings
        if not train and not settings.eval_only:
            raise UserError("there is nothing to train on. Give --data, or add --eval-only.")
        if not held_out:
            raise UserError("there are too few rows to hold any out. Give more, or --eval-data.")
        if not settings.eval_only:
            three_epochs = math.ceil(3 * train / settings.prompts)
            self.steps = three_epochs if settings.steps is None else settings.steps
            ranks.say(f"Training on {train:,} rows, and evaluating on {held_out:,}.")
        elif train and self._values.get("data"):
            ranks.say(
                f"Evaluating on {held_out:,} rows. The {train:,} that a run would train on are "
                "left out: to evaluate a whole file, name it with --eval-data."
            )

    def _check_folder(self) -> None:
        if self.settings.resume is None:
            folder.refuse_if_used(self.folder)
        else:
            folder.tidy(self.folder)
            resuming.refuse_if_ahead(self.folder)

    def _resume(self, tensors: dict[str, Tensor], judge: Any) -> None:
        folder.on_first_rank(self._check_weights)
        if state := resuming.restore(self.folder, tensors, self._values):
            if judge and "judge" in state["trainer"]:
                judge.load_state(state["trainer"]["judge"])
            self.step, self._evaluated = state["step"], state["evaluated"]
            self._saver.resume(state)
        if self.step > self.steps:
            raise UserError(f"{self.folder} is already at step {self.step}. Raise --steps.")
        ranks.say(f"Resuming {self.folder} at step {self.step}.")
        ranks.barrier()  # every rank has read the folder as it was

    @functools.cached_property
    def _weights(self) -> dict[str, str]:
        """A digest of each model that the run starts from, by its flag."""
        if self.settings.eval_only:
            return {}
        names = {"model": self.plan.model, "judge_model": memory.judge_of(self.plan)}
        digests = {name: provenance.weights_digest(name) for name in set(names.values()) if name}
        return {flag: digests[name] for flag, name in names.items() if name}

    def _check_weights(self) -> None:
        for flag, found in self._weights.items() if self.plan.lora_rank else ():
            provenance.check_weights(self.folder, flag, self._values[flag], found)

    def _prepare_folder(self, train: Sequence[Example], held_out: Sequence[Example]) -> None:
        data = provenance.digest(*([e.question, e.answer, *e.context] for e in [*train, *held_out]))
        models = sum(size for use, size in memory.on_disk(self.plan).items() if "model" in use)
        self._saver.check_room(self.steps, self.settings.save_every, models)
        with disk.writing(f"in {self.folder}", "Make room, then give the same command again."):
            config.write(self.folder, self._script, self._values, data, self._weights)
            provenance.note_trained(self.folder, train)
            folder.rewind_logs(self.folder, self._saver.state.get("log_sizes", {}))


def _has_taught(metrics: dict[str, Any]) -> bool:
    norm = metrics.get("grad_norm", 1.0)
    return bool(metrics.get("advantaged", 1) and norm is not None and math.isfinite(norm))
