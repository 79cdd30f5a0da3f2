"""From a script's flags to its presets and its examples."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from cli import UserError, display
from data.files import questions
from data.files.reading import DataSettings, with_system
from data.settings import TaskSettings, refuse_unused
from data.task import Example, Task
from data.tasks import biomed, countdown, custom, multiply, nih, science, smiles
from model import ranks
from run.run import RunSettings

RAL_TASKS: dict[str, Any] = {
    "multiply": multiply,
    "smiles": smiles,
    "countdown": countdown,
    "biomed": biomed,
    "nih": nih,
    "custom": custom,
}
_TRAINING_QUESTIONS, _HELD_OUT_QUESTIONS = 8000, 500


def ral_task(
    name: str,
    digits: int | None,
    files: DataSettings,
    options: TaskSettings,
    needs_references: bool = True,
) -> Task:
    if name == "multiply":
        refuse_unused("multiply", options)
        if files.data:
            raise UserError("--task multiply makes its own data. For your file, use --task custom.")
        task = multiply.load(digits or 2, files)
    elif digits:
        raise UserError("--digits is only for --task multiply. Leave it out.")
    elif name == "custom":
        task = custom.load(files, options, needs_references)
    else:
        task = RAL_TASKS[name].load(files, options)
    return replace(task, train=_briefed(task.train, files), held_out=_briefed(task.held_out, files))


def ral_rows(
    name: str,
    digits: int | None,
    files: DataSettings,
    options: TaskSettings,
    needs_references: bool = True,
) -> list[Example]:
    """Every row, in the order of its file."""
    if name == "custom" and not digits:
        return custom.read(files, options, needs_references)
    if name != "multiply" and not digits:
        return _briefed(RAL_TASKS[name].read(files, options), files)
    task = ral_task(name, digits, files, options)
    return task.train + task.held_out


def recrit_questions(
    run: RunSettings, files: DataSettings, has_grader: bool
) -> tuple[list[Example], dict[str, list[Example]]]:
    """(training rows, evaluation rows by name). Rows are generated only if --data gives none."""
    train: list[Example] = []
    evaluation: dict[str, list[Example]] = {}
    if run.eval_only and files.data and not files.eval_data:
        evaluation = {"data": questions.read(files)}  # nothing to hold out from
    elif files.data or files.eval_data:
        train, evaluation = questions.load(files)
    if run.model == "toy" and (train or evaluation):
        ranks.say("warning: the toy model can only multiply. For other questions, name a --model.")
    if not (evaluation if run.eval_only else train):
        train, held_out = _generated(run, files)
        evaluation = evaluation or {"held_out": held_out}
    if run.eval_only:
        train = []
    rows = [example for examples in (train, *evaluation.values()) for example in examples]
    if (open_rows := [example for example in rows if example.is_open]) and not has_grader:
        raise UserError(
            f"{len(open_rows):,} of {len(rows):,} rows have open answers, which no rule can grade; "
            f"the first is {open_rows[0].answer[:60]!r}. Set --grader-url and --grader-model, or "
            'mark rows that a rule can grade with "judge_mode": "close".'
        )
    return train, evaluation


def recrit_rows(run: RunSettings, files: DataSettings) -> list[Example]:
    """Every row, in the order of its file."""
    if files.data or files.eval_data:
        return questions.read(files)
    train, held_out = _generated(run, files)
    return train + held_out


def show(examples: Sequence[Example]) -> None:
    """As JSON lines, which --data can read again."""
    for example in examples if ranks.rank() == 0 else ():
        row: dict[str, Any] = {"question": example.question, "answer": example.answer}
        if example.is_open:
            row["judge_mode"] = "open"
        if example.tolerance is not None:
            row["relative_tolerance"] = example.tolerance
        if example.context:
            turns = (*example.context, ("user", example.question))
            row["messages"] = [{"role": role, "content": text} for role, text in turns]
        display.print_json(row)


def _briefed(examples: list[Example], files: DataSettings) -> list[Example]:
    """--system is for generated rows too."""
    return [with_system(example, files.system) for example in examples]


def _generated(run: RunSettings, files: DataSettings) -> tuple[list[Example], list[Example]]:
    if run.preset == "toy":
        task, what = multiply.load(digits=2), "generated multiplication questions"
        train, held_out = task.train, task.held_out
    else:
        what = "synthetic science questions, which cannot reproduce the paper's table"
        rows = science.generate(_HELD_OUT_QUESTIONS + _TRAINING_QUESTIONS, seed=0)
        train, held_out = rows[_HELD_OUT_QUESTIONS:], rows[:_HELD_OUT_QUESTIONS]
    if not run.show_data:
        ranks.say(f"Using {what}. --data takes real ones.")
    return _briefed(train, files), _briefed(held_out, files)
