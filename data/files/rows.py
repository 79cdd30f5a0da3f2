"""Find a row's cells, whatever its columns are called and however their values are typed."""

import ast
import json
import math
import re
import unicodedata
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from functools import lru_cache
from typing import Any

from data.reply import trimmed
from data.settings import DataSettings

LONGEST_TEXT = 1_000_000  # characters in one cell
# A number as much of the world writes it, with any unit: 1,5 kg, 1.250 or 1 250,5.
COMMA_NUMBER = re.compile(
    r"(?P<sign>[^\w\s(\[{]{0,2} ?)"
    r"(?P<whole>[1-9][0-9]{0,2}(?:[. '\u202f][0-9]{3})+|[0-9]+)(?:,(?P<decimals>[0-9]+))?"
    r"(?P<unit> ?[^\s0-9,.;-][^,\n]{0,20})?"
)

_SPREADSHEET_ERROR = re.compile(r"#(N/A|NAME\?|(REF|VALUE|NUM|NULL|DIV/0)!)")
_PYTHON_LITERAL = re.compile(r"""\[?[\[{]['"]""")
_ROLES = {
    "system": "system", "developer": "system", "user": "user", "human": "user", "prompter": "user",
} | dict.fromkeys(
    ("assistant", "gpt", "chatgpt", "model", "bot", "ai", "bard", "bing"), "assistant"
)  # fmt: skip

Turns = list[tuple[str, str]]  # (role, text)


class Unusable(Exception):
    """This row is dropped and counted. The message is the reason, the same for all such rows."""


class Ambiguous(Exception):
    """This row can be read in two ways, so the run stops. The message says what settles it."""


@dataclass(frozen=True)
class Columns:
    """The names to look for, best first. A dot reaches inside an object: `info.question`."""

    question: tuple[str, ...]  # empty when the task has its own prompt
    answer: tuple[str, ...]
    needs_answer: bool = True


class Name(str):
    """A column's name in its plain spelling. Messages show it as it was `written`."""

    written: str


Fields = dict[Name, Any]


@dataclass
class Row:
    fields: Fields
    columns: Columns
    settings: DataSettings
    place: str = ""  # such as "line 3"
    used: set[str] = field(default_factory=set)  # what `get` has given out
    notes: set[str] = field(default_factory=set)  # what the log should count, besides drops
    naming: tuple[str, ...] = ()  # how the answers of this file name options: _references.survey

    def column(self, names: Iterable[str]) -> str | None:
        """The first of these columns that the row has."""
        candidates = _candidates(tuple(names), tuple(self.fields))
        return next((name for name in candidates if self.peek(name) is not None), None)

    def peek(self, name: str) -> Any:
        return look_up(self.fields, name)

    def get(self, *names: str) -> Any:
        if (name := self.column(names)) is None:
            return None
        self.used.add(plain_name(name))
        return self.peek(name)

    def unused(self) -> Iterator[str]:
        return _unused(self.fields, self.used)

    def question(self) -> str:
        """For a task that makes its own prompt from this. The others use asking.py."""
        value = self.get(*self.columns.question)
        if turns := as_turns(value):
            value = "\n\n".join(text for role, text in turns if role != "assistant")
        return required(as_text(value), "question")

    def answer(self) -> str:
        """Likewise. The others use references.py."""
        value = self.get(*self.columns.answer)
        if turns := as_turns(value):
            value = dict(turns).get("assistant")
        return required(self.with_decimal_point(as_text(value)), "answer")

    def with_decimal_point(self, answer: str) -> str:
        number = self.settings.decimal_mark == "," and COMMA_NUMBER.fullmatch(answer)
        if not number or not isinstance(self.get(*self.columns.answer), str):
            return answer  # a cell that is typed as a number has no mark
        digits = ".".join(filter(None, [re.sub(r"\D", "", number["whole"]), number["decimals"]]))
        return number["sign"] + digits + (number["unit"] or "").replace(" %", "%")


@lru_cache(maxsize=4096)
def plain_name(written: str) -> Name:
    """One spelling for "Project Title", "project_title" and "ProjectTitle"."""
    name = Name(re.sub(r"[^\w.]|_", "", written).casefold() or written.strip())
    name.written = written.strip()
    return name


def plain_fields(record: dict[Any, Any]) -> Fields:
    return {plain_name(str(name)): value for name, value in record.items()}


def look_up(fields: Fields, name: str) -> Any:
    if plain_name(name) in fields or "." not in name:
        return fields.get(plain_name(name))
    outer, _, inner = name.partition(".")
    return look_up(_inside(fields.get(plain_name(outer))), inner)


def as_text(value: Any, keep_indent: bool = False) -> str:
    """0, 0.0 and "0" are all "0". An empty cell is ""."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float):
        return f"{value:.15g}"  # the digits that a spreadsheet shows
    if isinstance(value, list):
        return ", ".join(map(as_text, value))
    if not isinstance(value, str | int | Decimal):
        hint = "; a dot reaches inside, as in --answer-column answer.value" * (type(value) is dict)
        raise Unusable(f"a {type(value).__name__} stands where text or a number should{hint}")
    # Marks that nobody can see would still tell a judge which text came from a file.
    text = str(value).replace("\ufeff", "").replace("\0", "").replace("\xa0", " ")
    text = text.replace("\r\n", "\n").replace("_x000D_", "")  # the second is xlsx for \r
    text = trimmed(text) if keep_indent else text.strip()
    if len(text) > LONGEST_TEXT:
        raise Unusable(f"a text is over the limit of {LONGEST_TEXT:,} characters")
    if _SPREADSHEET_ERROR.fullmatch(text):
        raise Unusable("a cell holds a spreadsheet error")
    try:
        text.encode()
    except UnicodeEncodeError:  # JSON can spell half of a surrogate pair, which no tokenizer takes
        raise Unusable("a text holds a broken Unicode escape") from None
    return unicodedata.normalize("NFC", text)


def as_structure(value: Any) -> Any:
    """Tables hold lists and objects as JSON, or as pandas prints them. All else stays as it is."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        # Python would join the strings of NumPy's ['a' 'b'] into one.
        if not _PYTHON_LITERAL.match(value) or re.search(r"""['"]\s+['"]""", value):
            return value
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(value[:LONGEST_TEXT])  # reads constants, and runs nothing
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return value


def is_turn(item: Any) -> bool:
    return isinstance(item, dict) and _first(item, "role", "from", "speaker") is not None


def as_turns(value: Any) -> Turns:
    """The turns of a chat in OpenAI's or ShareGPT's layout. Empty if the value is no chat."""
    chat = as_structure(value)
    if not (isinstance(chat, list) and all(map(is_turn, chat))):
        return []
    if isinstance(value, str) and all(_content(turn) is None for turn in chat):
        return []  # a text that is JSON, and happens to have one of those keys
    turns = []
    for turn in chat:
        role = as_text(_first(turn, "role", "from", "speaker")).lower()
        if role not in _ROLES or turn.get("tool_calls") or turn.get("function_call"):
            what = "a tool call" if role in _ROLES else f"a turn by {role[:20]!r}"
            raise Unusable(f"the chat has {what}; only system, user and assistant texts are read")
        content = _content(turn)
        parts = content if isinstance(content, list) else [content or ""]
        texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
        if None in texts:
            raise Unusable("the chat holds something other than text")
        turns.append((_ROLES[role], "\n".join(as_text(text, keep_indent=True) for text in texts)))
    return turns


def required(text: str, what: str) -> str:
    if not text:
        raise Unusable(f"no {what}")
    return text


@lru_cache(maxsize=1024)
def _candidates(names: tuple[str, ...], has: tuple[Name, ...]) -> list[str]:
    """A file's rows mostly have the same columns, so most names are ruled out only once."""
    return [n for n in names if plain_name(n) in has or plain_name(n.partition(".")[0]) in has]


def _content(turn: dict[str, Any]) -> Any:
    content = _first(turn, "content", "value", "text", "parts")
    return str(content) if isinstance(content, int | float) else content


def _first(record: dict[str, Any], *keys: str) -> Any:
    spellings = (spelling for key in keys for spelling in (key, key.title()))
    return next((record[key] for key in spellings if record.get(key) is not None), None)


def _inside(value: Any) -> Fields:
    value = as_structure(value)
    if isinstance(value, list) and len(value) == 1:  # ChemBench wraps its one example in a list
        value = value[0]
    return plain_fields(value) if isinstance(value, dict) else {}


def _unused(fields: Fields, used: set[str]) -> Iterator[str]:
    for name, value in fields.items():
        if name in used or value is None:
            continue
        if inner := {path[len(name) + 1 :] for path in used if path.startswith(name + ".")}:
            yield from (f"{name.written}.{rest}" for rest in _unused(_inside(value), inner))
        else:
            yield name.written
