"""A reply that restates the question and ends with its answer: "The capital of Peru is Lima."

Small models answer so whatever they are asked, and if asked again may give "Peru".
"""

import re

from tools.grading import marks

_LONGEST = 300  # characters
_LINK = re.compile(r" (?:is|are|was|were|equals|=) ")
_FILLERS = {"what", "which", "who", "is", "are", "was", "were", "has", "the", "of", "times"}


def as_announcement(reply: str, question: str) -> str | None:
    """ "The answer is Lima.", for a reply of one sentence whose subject has all of the question's
    words but the fillers, and at most one more. Whether the answer is right plays no part."""
    said, asked = marks.said(reply), _words(question)
    if len(said) > _LONGEST or re.search(r"\n|[.!?] ", said) or not asked:
        return None
    for link in reversed(list(_LINK.finditer(said))):
        subject = _words(said[: link.start()])
        if subject >= asked and len(subject - asked) <= 1:
            return f"The answer is {said[link.end() :]}"
    return None


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.casefold())) - _FILLERS
