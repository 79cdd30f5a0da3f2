"""What ral.py checks and works out before its first step."""

import math
import numbers
import os
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from typing import Any

from cli import UserError, spell
from data import settings
from data.files import plugins
from data.remote import RemoteModel
from data.task import Example, Task
from model import ranks
from run.run import Run, keep_fitting
from run.wording import Wording, as_judged

_Answers = Sequence[tuple[Example, str]]
_MEASURED_ROWS = 1000


def check_reward(task: Task, reward: str, imitates: int) -> None:
    if reward in ("verifier", "both") and task.verify is None:
        raise UserError("this task has no verifier. Use --reward judge, or give --verifier.")
    if reward == "proxy" and task.proxy is None:
        raise UserError("this task has no proxy. Use --reward judge, or --task countdown.")
    if imitates and not all(example.answer for example in task.train):
        raise UserError("--warm-start and --supervised need a reference in every row.")


def check_judge(judge: Any, name: str, frozen: bool, run: Run, task: Task) -> None:
    if frozen and not judge.chat and not judge.model.is_trained:
        raise UserError(f"{name} has never judged, so frozen it pays all alike. Name a RUN/judge.")
    if not judge.chat:
        judge.model.check_reads([row.question for row in task.train], "--judge-model")
    if judge.chat and judge.settings.sameness and "sameness" in run.given:
        ranks.say("warning: --sameness has no effect unless --judge-model is an encoder.")


def remote_judge(url: str | None, name: str | None) -> RemoteModel | None:
    if not (url and name):
        return None
    remote = RemoteModel(url, name, key_variable="JUDGE_API_KEY")
    remote.check()
    return remote


def reward_function(
    source: str | None, task: Task
) -> Callable[[_Answers], list[float | None]] | None:
    """--reward-fn, over a list of (example, answer)."""
    if source is None:
        return None
    function = plugins.load("--reward-fn", source, "reward")

    def reward(example: Example, answer: str) -> float | None:
        value = function(example.question, answer, example.answer)
        if value is not None and not (isinstance(value, numbers.Real) and math.isfinite(value)):
            raise UserError(
                f"--reward-fn {source} returned {value!r:.80} for the answer {answer!r:.80}. It "
                "must return a finite number, or None."
            )
        return None if value is None else float(value)

    example = (task.train or task.held_out)[0]
    reward(example, example.answer or "An answer.")  # a broken one fails before the models load
    return lambda rows: [reward(*row) for row in rows]


def sized(flags: Any, run: Run, task: Task, wording: Wording) -> Any:
    """The flags, with a writing task's `toy` preset fitted to the length of the references."""
    is_recipe = flags.run.preset == "toy" and flags.ral.task in ("biomed", "nih", "custom")
    imitates = flags.ral.reward in ("judge", "frozen") and flags.run.no_think
    if not (is_recipe and imitates and task.train):
        return flags
    rows = task.train[:: -(-len(task.train) // _MEASURED_ROWS)]
    lengths = [len(wording.chat.encode(example.answer)) + 1 for example in rows]
    prompts = [wording.prompt(example) for example in rows]
    unshared = statistics.fmean(map(len, prompts)) - len(os.path.commonprefix(prompts))
    values = settings.sized(lengths, unshared, len(task.train))
    if flags.run.supervised:
        values |= {"steps": 3 * values["steps"], "warm_start": 0}
    values = {name: value for name, value in values.items() if name not in run.given}
    if values:
        chosen = ", ".join(f"{spell(name)} {value}" for name, value in values.items())
        ranks.say(f"References have {statistics.fmean(lengths):.0f} tokens on average: {chosen}.")
    run.settle(**values)
    return type(flags)(
        *(
            replace(group, **{f.name: values[f.name] for f in fields(group) if f.name in values})
            for group in flags
        )
    )


def fitting(task: Task, run: Run, wording: Wording, room: int, why: str, judge: Any) -> Task:
    """The task, with only the rows that neither model would have to cut."""

    def kept(rows: Sequence[Example], what: str) -> list[Example]:
        rows = keep_fitting(rows, lambda e: wording.fits(e, room), what, why)
        if not (judge and judge.chat):
            return rows
        other = f"The judge reads {judge.chat.context} tokens at most: try another --judge-model."
        return keep_fitting(rows, lambda e: judge.fits(*as_judged(task, e, e.answer)), what, other)

    train = kept(task.train, "training")
    return replace(
        task, train=train, held_out=run.eval_rows(kept(task.held_out, "held-out"), train)
    )


def rows_by_prompt(examples: Sequence[Example], wanted: bool) -> dict[object, list[Example]]:
    rows: dict[object, list[Example]] = defaultdict(list)
    for example in examples if wanted else ():
        rows[example.context, example.question].append(example)
    return dict(rows)
