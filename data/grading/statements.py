"""Where a reply gives its final answer, whatever kind of answer that is.

Replies can be long and degenerate, so no pattern here may scan the same stretch many times over.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from data.grading.markup import plain
from data.reply import own_turn, split_reasoning, with_think_tags

_T = TypeVar("_T")
_MOST = 400
_NEAR = 80  # characters: how far from a value the words about it are looked for

_BEST = r"(?:correct|right|best|final|closest|nearest|matching|most \w+|only (?:correct|true))"
ANNOUNCEMENT = (
    r"(?:\b(?:answers?|final result"
    rf"|{_BEST}(?: \w+)? (?:option|choice|statement|match|letter|response|one)s?)(?:\(s\))?"
    r"(?: (?:to|for) (?:the|this|your) \w+| here| (?:among|from|of) (?:the|these)(?: \w+){0,2}?)?"
    r'(?:\**"? ?[:=\n]| -| (?:is|are|remains|(?:should|must|would|will) be|to)\b)'
    r"|\bI(?:'ll|'d| will| would)? (?:now |still )?"
    r"(?:choose|pick|select|go with|stand by|stick with|meant)\b"
    r"|\b(?:actually|wait|sorry),? it(?:'s| is| should be)\b|(?<!#)####(?= ?\S+ *(?:\n|\Z)))"
)
_FILLER = (
    r"(?:[\s:,(\[\"'=~•-]|<(?=\w>)|\b(?:options?|choices?|letter|both|either|still|indeed|actually|clearly"
    r"|therefore|thus|then|simply|just|exactly|about|around|roughly|approximately|likely|probably"
    r"|most|definitely|equal to|that|the|an?(?= \w))\b|(?-i:[^\s=(]{1,4}) ?=){0,12}+"
)
_ANNOUNCES = re.compile(rf"{ANNOUNCEMENT}(?=(?P<filler>{_FILLER}))", re.IGNORECASE)
# What stands before "answer is" when the answer meant is not the reply's own, present one.
_ANOTHER_ANSWER = re.compile(
    r"\b(?:previous|earlier|original|initial|first|your|wrong|incorrect|other|possible|following"
    r"|tempting|(?:if|whether) the(?: \w+)?|(?:find|get|check|verify|calculate) (?:the|my|our|this)"
    r"|(?:why|explanation)\b[^.:\n]*+(?<= )(?=\Z)"
    r"|(?:you \w+|I said|I thought|might think)(?: that)? the(?: \w+)?) ?\Z",
    re.IGNORECASE,
)
_SUPPOSES = re.compile(r"\b(?:if|had|otherwise|without)\b.*\bwould be\b", re.IGNORECASE)
DOUBT = r"\b(?:or|maybe|perhaps|possibly|alternatively|(?:could|might|may) (?:also )?be)\b"
_SECOND_THOUGHT = (
    r"(?:(?:but|though|although|however),? )?(?:or|maybe|perhaps|possibly|alternatively"
    r"|(?:it|this|the answer) (?:could|might|may) (?:also )?be)\b"
)
_OFFERS_RIVAL = re.compile(  # all that stands between two values
    r"[,;/]? ?|(?:(?!\b(?:because|since|as|which)\b)(?:[^.\n]|\.\d))*?"
    rf"(?:\.\s*+|\n++|\b){_SECOND_THOUGHT}"
    rf",?(?: it is| it's)?(?: the)?(?: ?{ANNOUNCEMENT})?{_FILLER}",
    re.IGNORECASE,
)
_CORRECTS = re.compile(
    r"\b(?:wait|sorry(?! for)|oops|correction|on second thought|I was wrong|I made a|I change)\b"
    r"|\b(?:but|however|actually|no),? (?=(?:the|my) (?:\w+ )?answer (?:is|should))"
    r"|\b(?=final answer)",
    re.IGNORECASE,
)
_DENIES = re.compile(
    rf"(?:\b(?:not|nor|neither|than|instead of|at least|at most)|n't)(?: be)?{_FILLER}\Z",
    re.IGNORECASE,
)
_IS_DENIED = re.compile(
    r"[)\"]?,? (?:(?:which )?(?:is|are|was|were|would be)(?: also| clearly)?"
    r"(?:n't| not| wrong| incorrect| false| a mistake)|cannot be|can't be)\b"
)
_RECALLS = re.compile(
    r"\b(?:(?:I|you) (?:\w+ly |first |had )?(?:said|chose|wrote|answered|picked|gave|thought)"
    r"|(?:previous|earlier|original|initial|first) (?:answer|choice|response))\b[^.,]{0,24}\Z",
    re.IGNORECASE,
)
GIVES_UP = re.compile(
    r"\b(?:(?:cannot|can't|can not|unable to|impossible to|not possible to) (?:be )?"
    r"(?:answer|determin|tell|say|calculat|comput|solv|decid|provid|giv)\w*"
    r"|I (?:do not|don't) know|(?:not enough|insufficient|need more|missing) (?:information|data)"
    r"|I need (?:more|the|its)\b(?=[^.\n]*+\.?\Z)"
    r"|(?:please|could you|can you) (?:provide|give|share|specify|clarify)"
    r"|none of (?:the|these) (?:\w+ )?(?:options|choices|answers))\b",
    re.IGNORECASE,
)
CONCLUDES = re.compile(r"\b(?:so|therefore|thus|hence|in conclusion|overall)\b|→", re.IGNORECASE)
_EXPLANATION = re.compile(
    r"(?im)(?:^|(?<=\. ))[# ]{0,6}(?:explanation|reasoning|justification|check|verification|note"
    r"|(?:to|let me|let's) (?:double-)?(?:check|verify)|here(?:'s| is) (?:why|how))\b"
)
_SENTENCE_END = re.compile(r"[.!?](?=\s|\Z)|\n")
# A full stop right after a digit may be a decimal point.
_CLAUSE_END = re.compile(r"[.!?]\**(?=\s)|(?<!\d)[.!?]\**\Z|\n|(?= (?:because|since)\b|, which\b)")
_REOPENS = re.compile(
    rf"(?i:{_CORRECTS.pattern}|{ANNOUNCEMENT}|\A\W*{_SECOND_THOUGHT})|\A\W*[B-H](?:\)|\Z)"
)
_SPEAKER_IS = re.compile(r"\b(?:[Yy]ou(?:'re| are| were)|I(?:'m| am| was))(?: \w+ly| quite)? \Z")
_TO_THE_USER = re.compile(
    r"(?i)[,.!]? (?:you|I(?! (?:think|believe|would say) (?!I\b|my\b))|my (?:\w+ )?answer"
    r"|(?:that|this|it)(?:'s| is| remains)(?: still)? (?:my|the final))\b"
    r"| (?:error|mistake|doubt)"
)
_BLOCK = re.compile(r"<answer>\s*+((?:(?!</?answer>).)++)</answer>", re.DOTALL)


@dataclass(frozen=True)
class Part:
    """A stretch of a reply that may hold the final answer."""

    raw: str
    is_block: bool = False  # the inside of <answer></answer> or \boxed{}
    is_cut_off: bool = False  # by the token limit, so a value that nothing announces is working

    @cached_property
    def text(self) -> str:
        """Plain text. Being in a block is as good as being announced."""
        return "Answer: " * self.is_block + plain(self.raw)


def parts(reply: str, finished: bool = True) -> list[Part]:
    """Where to look, in order: a correction of the last block, then that block. Or all the reply.

    The reasoning is in none of them, and neither is an explanation that follows a block.
    """
    turn = own_turn(reply)
    finished = finished or turn != with_think_tags(reply)  # the limit then fell in a later turn
    text = _with_blocks(split_reasoning(turn)[1])
    blocks = list(_BLOCK.finditer(text))
    if not blocks:
        text = text.replace("<answer>", "\nAnswer: ").replace("</answer>", "")
        return [Part(text) if finished else _cut_off(text)]
    inside, after = blocks[-1][1].strip(), text[blocks[-1].end() :]
    if doubt := re.match(rf"(?i)(?:[\s,.$*(]|\\[)\]])*+({_SECOND_THOUGHT}.*)", after):
        inside += " " + doubt[1]
    found = [Part(inside, is_block=True)]
    cue = _CORRECTS.search(after)
    if cue and announcements(plain(after[cue.start() :])):
        correction = after[cue.start() :]
        return [Part(correction), *found] if finished else [_cut_off(correction)]
    return found


def _cut_off(text: str) -> Part:
    """Without the clause in which it stops. Nothing, if that clause takes up the answer again."""
    end = max((match.end() for match in _CLAUSE_END.finditer(text)), default=0)
    return Part("" if _REOPENS.search(text[end:]) else text[:end], is_cut_off=True)


def whole(reply: str) -> Part:
    """All that follows the reasoning, with no block marked."""
    return Part(re.sub("</?answer>", " ", _with_blocks(split_reasoning(own_turn(reply))[1])))


def _with_blocks(text: str) -> str:
    """[ANSWER] and \\boxed{} as <answer>. A box in or after such tags is only emphasis."""
    text = re.sub(r"(?i)[<\[](/?)(?:final[_ ])?answer[>\]]", r"<\1answer>", text)
    tags = ("", "") if _BLOCK.search(text) else ("<answer>", "</answer>")
    pieces = re.split(r"(\\(?:boxed|fbox) ?\{|\\[{}]|[{}])", text)
    opened: list[int] = []
    for index, piece in enumerate(pieces):
        if index % 2 and piece.endswith("{") and piece != r"\{":
            opened.append(index)
        elif piece == "}" and opened and pieces[start := opened.pop()] != "{":
            pieces[start], pieces[index] = tags
    # Blocks side by side are one statement: a list, or a hedge.
    between = r"(?:[\s,$]|\\[()]|\\text\{|\})*+"
    return re.sub(
        rf"</answer>{between}(or|and)?{between}<answer>",
        lambda match: f" {match[1]} " if match[1] else ", ",
        "".join(pieces),
    )


@dataclass
class Claim:
    """A value that a text mentions: "B". A hedge has several: "B, or maybe C"."""

    text: str
    start: int
    end: int
    values: list[Any]

    @property
    def before(self) -> str:
        """The words of its sentence that lead up to it."""
        return _SENTENCE_END.split(self.text[max(self.start - _NEAR, 0) : self.start])[-1]

    @property
    def after(self) -> str:
        """The rest of its line."""
        return self.text[self.end : self.end + _NEAR].partition("\n")[0]

    @property
    def is_denied(self) -> bool:
        """ "Not B", "B is wrong", and "I said B" in a reply that goes on to take it back."""
        if _DENIES.search(self.before) or _IS_DENIED.match(self.after):
            return True
        taken_back = r"(?i)\b(?:but|however|wrong|incorrect|mistake|error)\b"
        return bool(_RECALLS.search(self.before) and re.search(taken_back, self.after))

    @property
    def is_talk(self) -> bool:
        """The "right" of "You are right", or the "yes" of "Yes, that is my final answer"."""
        is_yes_or_no = self.text[self.start : self.end].lower() in ("yes", "no")
        return bool(
            _SPEAKER_IS.search(self.before) or is_yes_or_no and _TO_THE_USER.match(self.after)
        )

    def shares_sentence(self, later: "Claim") -> bool:
        return not _SENTENCE_END.search(self.text, self.end, later.start + 1)


def at_either_end(found: Iterable[_T]) -> list[_T]:
    """A runaway reply mentions thousands of values. Its answer is near the start or the end."""
    found = list(found)
    return found[:_MOST] + found[_MOST:][-_MOST:]


def with_rivals(claims: Iterable[Claim]) -> list[Claim]:
    """Claims that are offered as alternatives become one."""
    joined: list[Claim] = []
    for claim in claims:
        if joined and _are_rivals(joined[-1], claim):
            joined[-1].values += claim.values
            joined[-1].end = claim.end
        else:
            joined.append(Claim(claim.text, claim.start, claim.end, list(claim.values)))
    return joined


def _are_rivals(first: Claim, second: Claim) -> bool:
    gap = first.text[first.end : second.start]
    if gap.isspace() and "\n" in gap:  # two lines that hold nothing else
        return first.before.strip() in ("", "Answer:") and not second.after.strip()
    return len(gap) <= _NEAR and bool(_OFFERS_RIVAL.fullmatch(gap))


def announcements(text: str) -> set[int]:
    """The places at which a value would follow "the answer is" or the like."""
    places: set[int] = set()
    for match in _ANNOUNCES.finditer(text):
        before = Claim(text, match.start(), match.end(), []).before
        if not (_ANOTHER_ANSWER.search(before) or places and _SUPPOSES.search(before + match[0])):
            places.update(range(match.end(), match.end("filler") + 1))
    return places


def last_announced(claims: list[Claim]) -> Claim | None:
    places = announcements(claims[0].text) if claims else set()
    return next((c for c in reversed(claims) if c.start in places and not c.is_denied), None)


def unretracted(claims: list[Claim]) -> list[Claim]:
    """Of claims that nothing announces, those that may be meant as the answer.

    Not those before "I cannot tell", nor those of an explanation that follows one.
    """
    text = claims[0].text if claims else ""
    start = max((match.end() for match in GIVES_UP.finditer(text)), default=0)
    if start:  # "I cannot tell whether it is B" goes on to the end of its sentence
        stop = re.compile(rf"\bbut\b|{_SENTENCE_END.pattern}").search(text, start)
        start = stop.end() if stop else len(text)
    claims = [claim for claim in claims if claim.start >= start and not claim.is_denied]
    explanation = _EXPLANATION.search(text, claims[0].end) if claims else None
    if explanation and not CONCLUDES.search(claims[-1].before):
        return [claim for claim in claims if claim.start < explanation.start()]
    return claims
