"""A ReCrit dialogue, and how its replies are read and graded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from data.critiques import Critique
from data.grading import is_correct, stated_answer
from data.remote import RemoteModel
from data.reply import answer_block, own_turn, split_reasoning
from data.task import ANSWER_INSTRUCTION, Example

Verifier = Callable[[Example, str], bool]


@dataclass
class Reply:
    text: str
    finished: bool = True  # False if it was cut off
    # The ids that the sampler saw and drew. A planted reply, or a remote model's, has none.
    prompt: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    forced: int | None = None
    # Set by `grade`.
    is_graded: bool = False
    answer: str | None = None  # what it commits to, if anything
    right: bool | None = None  # None: the grader failed
    is_unmarked: bool = False  # with no answer block and no rule, all its text was the answer
    asked_again: str | None = None  # in a test: what it said when asked for the answer alone

    @classmethod
    def of(cls, sample: Any, text: str = "") -> "Reply":
        """From a `sampler.Sample`."""
        ids = sample.prompt, sample.tokens, sample.logprobs, sample.forced
        return cls(text, sample.stopped, *ids)

    @property
    def may_state_none(self) -> bool:
        return self.finished and self.right is False and (self.answer is None or self.is_unmarked)

    @property
    def outcome(self) -> str:
        """Only "wrong" is another answer than the reference. The last two give none."""
        if self.right is None:
            return "ungraded"
        if self.right or self.answer is not None:
            return "right" if self.right else "wrong"
        return "silent" if self.finished else "cut_off"


@dataclass(eq=False)
class Dialogue:
    example: Example
    seed: tuple[int, ...]
    critiques: list[Critique] = field(default_factory=list)  # one before each later turn
    replies: list[Reply] = field(default_factory=list)
    is_planted: bool = False  # its first reply was put there, not sampled
    cut: Reply | None = None  # as much of the next reply as there was when the batch ended

    @property
    def is_complete(self) -> bool:
        return len(self.replies) > len(self.critiques)

    def facing(self, *critiques: Critique) -> "Dialogue":
        """A copy that goes on with these critiques."""
        return replace(self, critiques=list(critiques), replies=list(self.replies))

    def planted(self, example: Example, text: str, right: bool) -> "Dialogue":
        """A copy in which the model seems to have answered the example with `text`."""
        answer = answer_block(text) or text
        reply = Reply(text, is_graded=True, answer=answer, right=right)
        return Dialogue(example, self.seed, self.critiques, [reply], is_planted=True)

    def messages(self) -> list[str]:
        """What the next turn sees. As in a deployed chat, earlier reasoning is gone."""
        messages = [self.example.question + ANSWER_INSTRUCTION]
        for reply, critique in zip(self.replies, self.critiques, strict=False):
            messages += [split_reasoning(reply.text)[1], critique.text]
        return messages


def grade(
    dialogues: Sequence[Dialogue],
    grader: RemoteModel | None = None,
    verifier: Verifier | None = None,
) -> None:
    """Each turn on the answer that it states, by rule or verifier.

    A grader takes the open answers, and those that the rule failed.
    """
    doubts = []
    for dialogue in dialogues:
        example = dialogue.example
        for reply in (reply for reply in dialogue.replies if not reply.is_graded):
            text = own_turn(split_reasoning(reply.text)[1])
            reply.is_graded, reply.answer = True, answer_block(text)
            if verifier or example.is_open:
                if reply.answer is None and reply.finished:
                    reply.answer, reply.is_unmarked = text or None, True
                reply.right = bool(verifier and reply.answer and verifier(example, reply.answer))
            else:
                reply.answer = stated_answer(
                    reply.text, example.answer, example.options, finished=reply.finished
                )
                reply.right = passes_rule(example, reply.text, reply.finished)
            if not (reply.right or verifier) and (reply.finished or reply.answer):
                doubts.append((reply, (example.question, example.answer, text)))
    if grader:
        verdicts = grader.grade([row for _, row in doubts])
        for (reply, _), verdict in zip(doubts, verdicts, strict=True):
            reply.right = verdict


def passes_rule(example: Example, text: str, finished: bool = True) -> bool:
    tolerance, options = example.tolerance, example.options
    return is_correct(text, example.answer, tolerance=tolerance, options=options, finished=finished)
