"""A reply that restates the question and ends with its answer: "The capital of Peru is Lima."

Small models answer so whatever they are asked, and if asked again may give "Peru".
"""

import re

from tools.grading import marks

_LONGEST = 300  # characters
_LINK = re.compile(r" (?:is|are|was|were|equals|=) ")


def as_announcement(reply: str, question: str) -> str | None:
    """ "The answer is Lima.", for a reply of one sentence whose subject has half of the question's
    words (less two, for "What is") and at most one other. Being right plays no part."""
    said = marks.said(reply)
    if len(said) > _LONGEST or re.search(r"\n|[.!?] ", said):
        return None
    asked = _words(question)
    for link in reversed(list(_LINK.finditer(said))):
        subject = _words(said[: link.start()])
        if len(subject - asked) <= 1 and 2 * len(subject & asked) >= max(1, len(asked) - 2):
            return f"The answer is {said[link.end() :]}"
    return None


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.casefold()))
