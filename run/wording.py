"""How a run puts an example to its model, and reads the reply. Training and the tools share it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from data.reply import answer_block, split_reasoning
from data.task import ANSWER_INSTRUCTION, Example, Task
from model import supervised
from model.chat import Chat

_Row = tuple[list[int], list[int]]  # (prompt, completion)


class Attempt(NamedTuple):
    example: Example
    sample: Any  # the sampler's
    reply: str
    answer: str | None  # in the task's spelling; None if missing, malformed or cut off

    def is_right(self, task: Task) -> bool:
        return bool(
            self.answer is not None and task.verify and task.verify(self.example, self.answer)
        )

    def shows_working(self) -> bool:
        thinking, rest = split_reasoning(self.reply)
        return bool(thinking or rest.rpartition("<answer>")[0].strip())


@dataclass(frozen=True)
class Wording:
    """With thinking on, the model is asked to reason and then write an <answer> block."""

    chat: Chat
    parse: Callable[[str, bool], str | None]
    untagged_instruction: str = ""

    def prompt(self, example: Example) -> list[int]:
        return self.chat.prompt(self._message(example), context=example.context)

    def fits(self, example: Example, room: int) -> bool:
        return self.chat.fits(self._message(example), room, context=example.context)

    def read(self, example: Example, sample: Any) -> Attempt:
        """Only a finished reply has an answer: its one <answer> block or, with no tags, itself."""
        reply, untagged = self.chat.reply(sample.tokens), not self.chat.think
        text = answer_block(reply)
        if untagged and text is None:
            text = split_reasoning(reply)[1]
        answer = self.parse(text, untagged) if text and sample.stopped else None
        return Attempt(example, sample, reply, answer)

    def whole_reply(self, example: Example) -> _Row:
        """The reference as a reply with no reasoning."""
        reply = supervised.answer_only(self.chat, example.answer, tagged=self.chat.think)
        return self.prompt(example), self.chat.completion(reply)

    def answer_alone(self, example: Example) -> _Row:
        """The same, but all before the answer is given, not learned. So nothing in it teaches a
        thinking model to close its think block at once."""
        if not self.chat.think:
            return self.whole_reply(example)
        opening = supervised.answer_only(self.chat, "").removesuffix("</answer>")
        given = self.prompt(example) + self.chat.completion(opening)[:-1]
        return given, self.chat.completion(f"{example.answer}</answer>")

    def _message(self, example: Example) -> str:
        instruction = ANSWER_INSTRUCTION if self.chat.think else self.untagged_instruction
        return example.question + instruction


def as_judged(task: Task, example: Example, answer: str) -> tuple[str, str]:
    """The question, after any chat that led to it, and the answer, as a judge reads them."""
    question, answer = task.view(example, answer)
    if example.context:
        turns = [*example.context, ("user", question)]
        question = "\n\n".join(f"{role}: {text}" for role, text in turns)
    return question, answer
