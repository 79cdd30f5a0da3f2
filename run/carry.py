"""What a ReCrit step leaves to later ones: wrong answers to plant, and groups that were cut.

Every rank sees every dialogue, so all hold the same, and a checkpoint has it whole.
"""

import math
import random
from collections import deque
from collections.abc import Sequence
from typing import Any

from data.critiques import Critique
from data.dialogue import Dialogue, Reply
from data.reply import split_reasoning
from data.task import Example
from model import ranks

_MISTAKES_KEPT = 256  # the newest: they are the errors that the model still makes

_Group = Sequence[Dialogue]


class Leftovers:
    """`shape` is what else a carried group must agree with, if the run resumes on other flags."""

    def __init__(
        self,
        group_size: int,
        planted_share: float = 0.0,
        carries: bool = False,
        shape: Sequence[int] = (),
    ) -> None:
        self._size, self._share, self._carries = group_size, planted_share, carries
        self._shape = [group_size, *shape]
        self._mistakes: deque[tuple[Example, str]] = deque(maxlen=_MISTAKES_KEPT)
        self._carried: list[_Group] = []
        self.are_stale = False  # the weights have changed since the carried groups were sampled

    def plant(self, asked: Sequence[Dialogue], step: int, rng: random.Random) -> list[Dialogue]:
        """Some groups start from an earlier wrong answer, in place of their own question."""
        groups = self._groups(asked)
        each_step = self._share * len(groups)  # a fraction adds up over the steps
        count = math.floor(step * each_step) - math.floor((step - 1) * each_step)
        mistakes = rng.sample(self._mistakes, min(count, len(self._mistakes), len(groups)))
        places = rng.sample(range(len(groups)), len(mistakes))
        for place, (example, text) in zip(places, mistakes, strict=True):
            groups[place] = [d.planted(example, text, right=False) for d in groups[place]]
        return [dialogue for group in groups for dialogue in group]

    def with_carried(self, asked: Sequence[Dialogue]) -> list[Dialogue]:
        """Carried groups are spread evenly among the new ones, as ranks share the list in runs."""
        placed = [
            (place / len(groups), group)
            for groups in (self._carried, self._groups(asked))
            for place, group in enumerate(groups)
        ]
        placed.sort(key=lambda pair: pair[0])
        # Copies: if this step is abandoned, the checkpoint must hold them as they were.
        return [d.facing(*d.critiques) for _, group in placed for d in group]

    def not_carried(self, dialogues: Sequence[Dialogue]) -> list[Dialogue]:
        """The groups to learn from at this step."""
        return [d for group in self._groups(dialogues) if not self._waits(group) for d in group]

    def keep(self, dialogues: Sequence[Dialogue]) -> None:
        """Call this once the step's update is done."""
        self._carried = [group for group in self._groups(dialogues) if self._waits(group)]
        trained = self._groups(self.not_carried(dialogues))
        self.are_stale = bool(self._carried and trained)
        for group in trained if self._share else ():
            firsts = [d.replies[0] for d in group if d.replies and not d.is_planted]
            if wrong := [r for r in firsts if r.outcome == "wrong" and r.finished]:
                self._mistakes.append((group[0].example, split_reasoning(wrong[0].text)[1]))

    def state(self) -> dict[str, Any]:
        return {
            "mistakes": [(vars(example), text) for example, text in self._mistakes],
            "carried": [[_saved(dialogue) for dialogue in group] for group in self._carried],
            "are_stale": self.are_stale,
            "shape": self._shape,
        }

    def load_state(self, state: dict[str, Any]) -> None:
        self._mistakes.extend((_example(example), text) for example, text in state["mistakes"])
        if state["shape"] == self._shape:
            self._carried = [[_dialogue(saved) for saved in group] for group in state["carried"]]
            self.are_stale = state["are_stale"]
        elif state["carried"]:
            ranks.say(f"Dropped {len(state['carried'])} carried groups: they fit the old settings.")

    def _groups(self, dialogues: Sequence[Dialogue]) -> list[_Group]:
        return [dialogues[at : at + self._size] for at in range(0, len(dialogues), self._size)]

    def _waits(self, group: _Group) -> bool:
        return self._carries and any(dialogue.cut for dialogue in group)


def _saved(dialogue: Dialogue) -> dict[str, Any]:
    """Not a deep copy: a graded reply never changes, and this is called at every step."""
    return vars(dialogue) | {
        "example": vars(dialogue.example),
        "replies": [vars(reply) for reply in dialogue.replies],
        "cut": dialogue.cut and vars(dialogue.cut),
    }


def _example(saved: dict[str, Any]) -> Example:
    return Example(**{name: _tuples(value) for name, value in saved.items()})


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _dialogue(saved: dict[str, Any]) -> Dialogue:
    return Dialogue(
        _example(saved["example"]),
        tuple(saved["seed"]),
        [Critique(*critique) for critique in saved["critiques"]],
        [Reply(**reply) for reply in saved["replies"]],
        saved["is_planted"],
        saved["cut"] and Reply(**saved["cut"]),
    )
