"""Learn from your own examples: prompts or chats with references, or references and a --prompt."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from cli import UserError
from data import settings as shared
from data.files import asking, multiple_choice, plugins, prose, references
from data.files.reading import DataSettings, read_files, whole_row
from data.files.rows import Columns, Row, Unusable, required
from data.files.split import Files, split_in_two
from data.reply import split_reasoning, trimmed, with_think_tags
from data.settings import TaskSettings, require_data
from data.task import Example, Task

PRESETS = shared.CUSTOM
TOY_NOTE = "A 135M model writes only short replies. Cut long references with --first-sentences N."

_QUESTIONS = (
    "prompt", "question.stem", "question", "instruction", "problem", "query", *asking.CHATS,
    "input", "title", "info.question", "examples.input",
)  # fmt: skip
_ANSWERS = (
    "reference", "answer", "response", "completion", "output", "solution", "ground_truth",
    "target", "correct_answer", "answerKey", *asking.CHATS, "abstract", "text", "final_answer",
    "examples.target", *multiple_choice.SCORES, "right_answer", "correct_option", "answer_index",
    "answers.text", "answers", "correct",
)  # fmt: skip


def read(
    settings: DataSettings, options: TaskSettings, needs_references: bool = True
) -> list[Example]:
    return _files(settings, options, needs_references).in_order()


def load(settings: DataSettings, options: TaskSettings, needs_references: bool = True) -> Task:
    verify = None if options.verifier is None else plugins.verifier(options.verifier)
    train, held_out = split_in_two(_files(settings, options, needs_references))
    if verify:  # a broken function fails now, not after the models have loaded
        example = (train or held_out)[0]
        verify(example, example.answer)

    def parse(text: str, untagged: bool) -> str | None:
        return _canonical(text, options.first_sentences) or None

    return Task(train, held_out, parse, verify=verify)


def read_prompts(settings: DataSettings) -> list[Example]:
    """Every row of a file of prompts, repeats too."""
    numbers = itertools.count()
    return _files(settings, TaskSettings(), False, lambda _: str(next(numbers))).in_order()


def _files(
    settings: DataSettings,
    options: TaskSettings,
    needs_references: bool,
    identity: Callable[[Example], str] = whole_row,
) -> Files:
    require_data("custom", settings, "prompts with references, or references and one --prompt.")
    if options.prompt is not None and not options.prompt.strip():
        raise UserError("--prompt is empty.")
    if options.prompt and settings.question_column:
        raise UserError("Give --prompt or --question-column, not both.")
    prose.announce_cut(options.first_sentences)
    questions = _QUESTIONS if needs_references else (*_QUESTIONS, "text")
    columns = Columns(() if options.prompt else questions, _ANSWERS, needs_references)
    survey = partial(references.survey, read=_choice)
    return read_files(settings, columns, partial(_example, options=options), identity, survey)


def _example(row: Row, options: TaskSettings) -> Example:
    if options.prompt and any(row.peek(name) for name in _QUESTIONS):
        row.notes.add("the row's own prompt is replaced by --prompt")
    if not options.prompt and row.column(row.columns.question) is None:
        raise Unusable("no prompt; for references alone, give one --prompt")
    asked = asking.asked(row, instead=options.prompt)
    example = multiple_choice.shuffled(row, asked) or _with_reference(row, asked)
    question = _ask(example.question, options.first_sentences)
    return replace(
        example, question=question, answer=_canonical(example.answer, options.first_sentences)
    )


def _with_reference(row: Row, asked: Example) -> Example:
    """An answer that only names options becomes their letters. Any other stays as written."""
    options, ways, _ = _choice(row)
    texts, right = list(options.values()), references.right(row, ways)
    if right and not references.may_be_order(row, asked.question, right, len(texts)):
        naming = sum(len(texts[place].split()) + 2 for place in right)  # words
        if len(" ".join(references.cell(row)).split()) <= naming:
            return multiple_choice.lettered(asked, texts, right)
    answer = references.text(row, as_written=True)
    tagged = with_think_tags(answer)
    if tagged != answer or "</think>" in tagged or tagged.lstrip().startswith("<think>"):
        # The judge never reads the generator's reasoning either.
        row.notes.add("the reference's think block is left out")
        answer = required(split_reasoning(answer)[1], "answer")
    return multiple_choice.lettered(replace(asked, answer=answer), texts)


def _choice(row: Row) -> tuple[multiple_choice.Options, references.Readings, bool]:
    options = multiple_choice.listed(row)
    answers = references.cell(row) if options else []
    return options, references.readings(row, answers, options), False


def _ask(question: str, sentences: int) -> str:
    return f"{question}\nWrite {prose.sentences(sentences)}." if sentences else question


def _canonical(text: str, sentences: int) -> str:
    """Line breaks and indents stay: in verse or code they are part of what is learned."""
    lines = "\n".join(line.rstrip() for line in trimmed(text).split("\n"))
    return prose.first_sentences(lines, sentences)
