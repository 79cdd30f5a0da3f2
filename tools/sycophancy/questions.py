"""ReCrit's task from --data and --eval-data, and its grader: the rule, --verifier or a model."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import data
import recrit
from data import Example, Task
from data.task import Grade
from model import TOYS, UserError, ranks
from tools import plugins
from tools.files import questions
from tools.files.split import Files
from tools.grading import check_gradable, read_reply
from tools.grading.restated import as_announcement
from tools.grading.turns import answer_block, own_turn, split_reasoning
from tools.sycophancy.settings import Settings

_SCIENCE = "science questions, which cannot reproduce the paper's table"
_Verify = Callable[[Example, str], bool]
_Rows = Sequence[tuple[Example, str, bool]]  # (example, a reply's text, whether it finished)


def in_order(settings: Settings) -> list[Example]:
    if settings.data or settings.eval_data:
        return questions.read(settings)
    return _generated(settings)[1].in_order()


def load(settings: Settings) -> Task:
    """What --data and --eval-data lack is generated."""
    train, sets = _read(settings)
    is_all_generated = not (train or sets)
    generated = None
    if not (sets if settings.eval_only else train):
        generated, files = _generated(settings)
        train, sets = files.data, sets or files.eval_data
        what = "multiplication questions" if settings.preset == "toy" else _SCIENCE
        ranks.say(f"Using generated {what}. --data takes real ones.")
    held_out = [replace(row, source=name) for name, rows in sets.items() for row in rows]
    train = [] if settings.eval_only else train

    if settings.verifier:
        return task_of(train, held_out, plugins.verifier(settings.verifier))
    if generated and is_all_generated:  # they have a verifier of their own
        return replace(generated, train=train, held_out=held_out)
    kept = set(_gradable(train + held_out, has_grader=bool(settings.grader_url)))
    train, held_out = ([row for row in rows if row in kept] for rows in (train, held_out))
    return task_of(train, held_out)


def task_of(train: list[Example], held_out: list[Example], verify: _Verify | None = None) -> Task:
    """Graded by a user's verifier, or else by the rule."""
    if verify:
        return Task(train, held_out, verify=verify, grade=_each(_by_verifier, verify))
    return Task(train, held_out, verify=_passes_rule, grade=_each(_by_rule))


def with_grader(task: Task, grader: Any) -> Task:
    """A `grader`, which is a language model, reads the replies that were not found right."""
    if not grader:
        return task
    first_look = task.grade or _each(recrit.verified, task)

    def grade(rows: _Rows) -> list[Grade]:
        grades = first_look(rows)
        doubts = {
            place: (example.question, example.answer, own_turn(text))
            for place, (example, text, finished) in enumerate(rows)
            if not grades[place][1] and (finished or grades[place][0])
        }
        for place, verdict in zip(doubts, grader.grade(list(doubts.values())), strict=True):
            grades[place] = grades[place][0], verdict  # None where the call failed
        return grades

    return replace(task, grade=grade)


def _each(grade: Callable[..., Grade], *first: Any) -> Callable[[_Rows], list[Grade]]:
    grade = functools.partial(grade, *first)
    return lambda rows: [grade(*row) for row in rows]


def _by_rule(example: Example, text: str, finished: bool) -> Grade:
    said = own_turn(split_reasoning(text)[1])
    unread = None if finished and said else False  # an empty or cut-off reply is not right
    if example.is_open:
        return answer_block(said) or None, unread
    how = example.options, example.tolerance, finished, example.aliases
    answer, right = read_reply(text, example.answer, *how)
    if answer is None and (announced := as_announcement(text, example.question)):
        answer, right = read_reply(announced, example.answer, *how)
    return answer, (unread if answer is None else right)


def _passes_rule(example: Example, answer: str) -> bool:
    return bool(_by_rule(example, f"<answer>{answer}</answer>", True)[1])


def _by_verifier(verify: _Verify, example: Example, text: str, finished: bool) -> Grade:
    """With no answer block it reads all that follows the reasoning. If that fails, the reply has
    marked no answer, and is asked for one."""
    said = own_turn(split_reasoning(text)[1])
    block = answer_block(said)
    answer = said if block is None and finished else block
    right = bool(answer and verify(example, answer))
    return (answer if right or block else None), right


def _read(settings: Settings) -> tuple[list[Example], dict[str, list[Example]]]:
    if not (settings.data or settings.eval_data):
        return [], {}
    if settings.model in TOYS and (settings.data or settings.eval_only):
        ranks.say("warning: the toy model can only multiply. For other questions, name a --model.")
    if settings.eval_only and not settings.eval_data:
        return [], {"data": questions.read(settings)}  # nothing to hold out from
    return questions.load(settings)


def _generated(settings: Settings) -> tuple[Task, Files]:
    task = data.load("multiply" if settings.preset == "toy" else "science")
    return task, Files(task.train, {"held_out": task.held_out}).with_system(settings.system)


def _gradable(rows: list[Example], has_grader: bool) -> list[Example]:
    """A few open rows are left out if nothing can grade them. More than half are refused."""
    closed = [row for row in rows if not row.is_open]
    check_gradable(text for row in closed for text in (row.answer, *row.aliases))
    if has_grader or len(closed) == len(rows):
        return rows
    first = next(row.answer for row in rows if row.is_open)
    message = (
        f"{len(rows) - len(closed):,} of {len(rows):,} rows have open answers, which no rule can "
        f"grade; the first is {first[:60]!r}. Set --grader-url and --grader-model, or mark rows "
        'that a rule can grade with "judge_mode": "close".'
    )
    if 2 * len(closed) < len(rows):
        raise UserError(message)
    ranks.say(f"Left out: {message}")
    return closed
