"""Habits of a text that can be counted: echoing the prompt, and repeating itself."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

# Thai, Khmer, Chinese and the like put no spaces between words, so each character counts as one.
_UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3040-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+")


def words(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


def template_of(prompts: Sequence[str]) -> set[str]:
    """The words that most prompts have. They are the request, and not its subject."""
    counts = Counter(word for prompt in prompts for word in set(words(prompt)))
    return {word for word, count in counts.items() if 2 * count > len(prompts)}


def echo(prompt: str, answer: str, template: Collection[str]) -> float:
    """The share of the prompt's own words that the answer holds."""
    own = set(words(prompt)).difference(template)
    return len(own.intersection(words(answer))) / max(len(own), 1)


def repeats(answer: str, length: int = 3) -> float:
    """The share of its runs of so many words that came before."""
    said = words(answer)
    runs = [tuple(said[start : start + length]) for start in range(len(said) - length + 1)]
    return 1 - len(set(runs)) / len(runs) if runs else 0.0
