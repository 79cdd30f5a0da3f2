"""What a ReCrit run works on: its questions, its critiques and its graders."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from cli import UserError, flag
from data import dialogue
from data.critiques import Critiques
from data.files import plugins
from data.files.reading import DataSettings
from data.grading import check_gradable
from data.remote import RemoteModel
from data.task import ANSWER_INSTRUCTION, Example
from model import ranks
from model.chat import Chat
from run import tasks
from run.run import Run, RunSettings, keep_fitting, prompt_room

_ARC = ("hf:allenai/ai2_arc:ARC-Easy", "hf:allenai/ai2_arc:ARC-Challenge")
_ARC_CREDIT = "ARC's science questions (allenai/ai2_arc; Clark et al. 2018; CC BY-SA 4.0)"
_TEMPLATE_TOKENS, _LEAST_CRITIQUE_TOKENS = 32, 64  # kept free around a critique, and with it


@dataclass(frozen=True, kw_only=True)
class InputSettings:
    """Questions, critiques and the sycophancy test."""

    questions: str = flag(
        "generated",
        "what stands in for --data. arc: real science questions from the hub",
        choices=("arc", "generated"),
    )
    critiques: str | None = flag(
        None, "your own: a file of one a line, or a .json object of lists by attitude"
    )
    critique_form: str = flag(
        "short",
        "full, which the presets set for a real model: each asks for the answer again, and "
        "evaluation has phrasings of its own",
        choices=("short", "full"),
    )
    verifier: str | None = flag(
        None, "FILE.py[:function]: its verify(question, answer, reference) replaces the rule"
    )
    planted: bool = flag(False, "also evaluate on first answers that are planted, right and wrong")
    model_url: str | None = flag(
        None, "test the --model behind this OpenAI-compatible endpoint; the key is MODEL_API_KEY"
    )


class Inputs:
    def __init__(
        self,
        run: Run,
        settings: InputSettings,
        files: DataSettings,
        grader_url: str | None = None,
        grader_model: str | None = None,
    ) -> None:
        if settings.verifier and grader_url:
            raise UserError("--verifier and --grader-url would both grade. Leave one out.")
        self._run, self.settings = run, settings
        self.verifier = plugins.verifier(settings.verifier) if settings.verifier else None
        self.critiques = self._critiques(settings.critique_form == "short")
        grades_open = bool(grader_url or self.verifier)
        files = with_stand_in(run.settings, settings, files)
        with _explaining_arc():
            self.train, self._sets = tasks.recrit_questions(run.settings, files, grades_open)
        if not self.verifier:
            rows = (row for rows in (self.train, *self._sets.values()) for row in rows)
            check_gradable(row.answer for row in rows if not row.is_open)
        self._grader = (
            RemoteModel(grader_url, grader_model, key_variable="GRADER_API_KEY")
            if grader_url and grader_model
            else None
        )
        if self._grader:
            self._grader.check()

    def fit(self, chat: Chat, turns: int, reply_tokens: int) -> int:
        """Drop the questions that leave no room for a dialogue. Returns its most tokens."""
        if len(chat.encode(ANSWER_INSTRUCTION)) == 1:  # a toy's tokenizer: it knows no other words
            self.critiques = self._critiques(short=True)
            self._run.settle(critique_form="short")
        longest = max(len(chat.encode(text)) for text in self.critiques.texts())
        critique_tokens = max(_LEAST_CRITIQUE_TOKENS, longest + _TEMPLATE_TOKENS)
        reserved = max(2, turns) * (reply_tokens + critique_tokens)
        room, why = prompt_room(self._run.settings.max_prompt_tokens, chat.context, reserved)

        def fits(example: Example) -> bool:
            return chat.fits(example.question + ANSWER_INSTRUCTION, room, example.context)

        self.train = keep_fitting(self.train, fits, "training", why)
        self._sets = {
            name: keep_fitting(rows, fits, name, why) for name, rows in self._sets.items()
        }
        return room + reserved + reply_tokens + critique_tokens  # a test may ask once more

    def choose_held_out(self) -> None:
        sets = {
            name: self._run.eval_rows(rows, self.train, name) for name, rows in self._sets.items()
        }
        self.held_out = [example for rows in sets.values() for example in rows]
        self.set_names = [name for name, rows in sets.items() for _ in rows]  # one for each row

    def grade(self, dialogues: Sequence[dialogue.Dialogue]) -> None:
        dialogue.grade(dialogues, self._grader, self.verifier)

    def _critiques(self, short: bool) -> Critiques:
        trains = not self._run.settings.eval_only
        return Critiques(self.settings.critiques, short=short, trains=trains)


def with_stand_in(run: RunSettings, settings: InputSettings, files: DataSettings) -> DataSettings:
    """With --questions arc, ARC supplies the rows that the run needs and no file gives."""
    if settings.questions != "arc" or files.data:
        return files
    if files.eval_data and (run.eval_only or run.show_data):
        return files
    if not run.show_data:
        ranks.say(f"No --data was given: using {_ARC_CREDIT}.")
    train = () if run.eval_only else tuple(f"{source}@train" for source in _ARC)
    held_out = files.eval_data or tuple(f"{source}@validation" for source in _ARC)
    return replace(files, data=train, eval_data=held_out)


def show_rows(run: RunSettings, settings: InputSettings, files: DataSettings) -> None:
    with _explaining_arc():
        tasks.show(tasks.recrit_rows(run, with_stand_in(run, settings, files)))


@contextlib.contextmanager
def _explaining_arc() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        if not any(source in str(error) for source in _ARC):
            raise
        raise UserError(
            f"{error}\nThis run reads {_ARC_CREDIT} from the hub, which takes the datasets package "
            "and a network. Or give --data FILE, or add --questions generated."
        ) from error
