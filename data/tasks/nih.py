"""Write an NIH grant's abstract from its title."""

import re
from functools import partial
from typing import Any

from data import settings as shared
from data.files import prose
from data.files.reading import DataSettings, read_files
from data.files.rows import Columns, Row, Unusable
from data.files.split import Files, split_in_two
from data.settings import TaskSettings, refuse_unused, require_data
from data.task import Example, Task

PRESETS: dict[str, dict[str, Any]] = {
    "toy": shared.WRITING_TOY | {"first_sentences": 1, "prompts": 8, "group_size": 4},
    "small": shared.WRITING_SMALL,
    "paper": {
        "model": "Qwen/Qwen3-32B",
        "judge_model": "Qwen/Qwen3-235B-A22B",
        "lora_rank": 16,  # each rank holds a whole generator to sample from, so it must be frozen
        "save_dtype": "bfloat16",
        "steps": 3000,
        "prompts": 64,
        "group_size": 16,
        "max_new_tokens": 4096,
        "max_thinking_tokens": 1536,
        "lr": 2e-6,
        "judge_lr": 3e-6,
        "warm_start_lr": 1e-4,
        "judge_decay": 0.995,
        "gate_threshold": 0.75,
        "max_skips": 50,
    },
}
TOY_NOTE = "A 135M model writes only an abstract's opening: it learns the style, not the facts."

_COLUMNS = Columns(
    question=("project_title", "title", "info.title"),
    answer=("project_abstract", "abstract_text", "abstract", "answer"),
)
_GAP = re.compile(r"\W*(no abstract( \w+){0,3}|not (available|provided)|n/?a|none)?\W*", re.I)

# Headings are free text: "SUMMARY/ABSTRACT (30 lines):", "Overall - Summary", "**Abstract**".
_KIND = r"(?i:summary|abstract|description|narrative)"
_QUALIFIER = r"(?i:project|overall|component|section|modified|scientific|research|and|relevance)"
_JOINT = r"[\s/:|*#_–—.&-]"
_ASIDE = r"\([^()]{1,80}\)"
_HEADING = re.compile(
    rf"[^\w(\"“]*(?:{_QUALIFIER}{_JOINT}+){{0,4}}{_KIND}\b"
    rf"(?:{_JOINT}*(?:(?:{_KIND}|{_QUALIFIER})\b|{_ASIDE})){{0,6}}"
    rf"(?:{_JOINT}+(?!{_JOINT}|[a-z]+\b(?!-))|$)"  # "Summary statistics show" is no heading
)
# A title may come before the heading, and the name of a centre's part after it.
_TITLE = re.compile(
    r"(?:\S+(?<![.?!]) ){1,25}?(?=SUMMARY|ABSTRACT|Abstract|Summary/|Project [Ss]um)"
)
_PART = re.compile(r"^(?:(?:[A-Z]+ ){1,8}(?:CORE|CENTER)|instructions\):) (?=[A-Z][a-z])")
_INNER_HEADING = re.compile(
    r"(?:(?:PUBLIC HEALTH )?RELEVANCE|PROJECT NARRATIVE)(?: \(.{1,30}\))?: "
)


def read(settings: DataSettings, options: TaskSettings) -> list[Example]:
    return _files(settings, options).in_order()


def load(settings: DataSettings, options: TaskSettings) -> Task:
    train, held_out = split_in_two(_files(settings, options))
    return Task(train, held_out, lambda text, _: _canonical(text, options.first_sentences) or None)


def _files(settings: DataSettings, options: TaskSettings) -> Files:
    refuse_unused("nih", options, "first_sentences")
    require_data(
        "nih",
        settings,
        "an export from reporter.nih.gov with titles and abstracts, or the file from "
        "`ral-recrit download-nih --years 2026` (in a checkout, `python -m tools download-nih`).",
    )
    prose.announce_cut(options.first_sentences)
    convert = partial(_example, sentences=options.first_sentences)
    # A grant comes back each year, at times under a new title, so its abstract identifies it.
    return read_files(settings, _COLUMNS, convert, identity=lambda example: example.answer)


def _example(row: Row, sentences: int) -> Example:
    title, abstract = " ".join(row.question().split()), _canonical(row.answer(), sentences)
    if _GAP.fullmatch(abstract):
        raise Unusable("marked as having no abstract")
    return Example(_ask(title, sentences), abstract)


def _ask(title: str, sentences: int) -> str:
    part = (
        f"only {prose.sentences(sentences)} to open the abstract" if sentences else "the abstract"
    )
    return f"Write {part} of an NIH grant with this title: {title}"


def _canonical(text: str, sentences: int) -> str:
    """Headings and hard line breaks would tell the judge which text is the reference."""
    text = _INNER_HEADING.sub("", prose.paragraph(text))
    for _ in range(3):  # headings come stacked
        title = _TITLE.match(text)
        heading = _HEADING.match(text) or (title and _HEADING.match(text, title.end()))
        text = text[heading.end() :] if heading else text
    return prose.first_sentences(_PART.sub("", text), sentences)
