"""Write a research abstract. The prompt names no field, and every reference is biomedical."""

from functools import partial
from typing import Any

from cli import UserError
from data import settings as shared
from data.files import prose
from data.files.reading import DataSettings, read_files
from data.files.rows import Columns, Row, Unusable
from data.files.split import Files, split_in_two
from data.settings import TaskSettings, refuse_unused, require_data
from data.task import Example, Task

PRESETS: dict[str, dict[str, Any]] = {
    "toy": shared.WRITING_TOY | {"first_sentences": 1, "prompts": 1, "group_size": 32},
    "small": shared.WRITING_SMALL,
    "paper": {
        "model": "Qwen/Qwen3-8B",
        "judge_model": "Qwen/Qwen3-14B",
        "steps": 2000,
        "prompts": 16,
        "group_size": 8,
        "max_new_tokens": 4096,
        "top_k": 20,
        "lr": 2e-7,
        "judge_lr": 3e-7,
        "gate_threshold": 0.75,
        "max_skips": 50,
    },
}
TOY_NOTE = "A 135M model writes only an abstract's opening: it learns the field, not the facts."

_COLUMNS = Columns((), ("abstract", "abstract_text", "answer", "reference", "text"))
_FEWEST_WORDS, _MOST_WORDS = 50, 350


def read(settings: DataSettings, options: TaskSettings) -> list[Example]:
    return _files(settings, options).in_order()


def load(settings: DataSettings, options: TaskSettings) -> Task:
    train, held_out = split_in_two(_files(settings, options))
    return Task(train, held_out, lambda text, _: _canonical(text, options.first_sentences) or None)


def _files(settings: DataSettings, options: TaskSettings) -> Files:
    refuse_unused("biomed", options, "first_sentences")
    require_data("biomed", settings, "a file or a hub set of abstracts, such as PubMed's.")
    if settings.question_column:
        raise UserError(
            "--task biomed has its own prompt. For --question-column use --task custom."
        )
    prose.announce_cut(options.first_sentences)
    return read_files(settings, _COLUMNS, partial(_example, sentences=options.first_sentences))


def _example(row: Row, sentences: int) -> Example:
    abstract = _canonical(row.answer(), sentences)
    if not sentences and not _FEWEST_WORDS <= abstract.count(" ") + 1 <= _MOST_WORDS:
        raise Unusable(
            f"not {_FEWEST_WORDS} to {_MOST_WORDS} words long; --first-sentences lifts the bounds"
        )
    return Example(_prompt(sentences), abstract)


def _prompt(sentences: int) -> str:
    if sentences:
        length = prose.sentences(sentences)
        return f"Write {length} that could open a research paper. Reply with that only."
    return f"Write the abstract of a research paper, in {_FEWEST_WORDS} to {_MOST_WORDS} words."


def _canonical(text: str, sentences: int) -> str:
    return prose.first_sentences(prose.paragraph(text), sentences)
