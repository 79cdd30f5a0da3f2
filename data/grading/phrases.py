"""Answers in words or signs: true or false, yes or no, short phrases, and runs of brackets."""

import re
from string import punctuation

from data.grading import statements
from data.grading.statements import ANNOUNCEMENT, DOUBT, Claim, Part

TRUTH = {"true": True, "yes": True, "false": False, "no": False, "not true": False}
_TRUE_OR_FALSE = re.compile(r"\b(?:not true|true|false)\b", re.IGNORECASE)
_YES_OR_NO = re.compile(r"(?i)\b(?:yes|no(?! (?!or\b|because\b)\w))\b")  # not "no effect"
_EMPHASIS = r"(?:(?:still|indeed|actually|really|definitely) )?"
_IS_RIGHT = re.compile(rf" (?:is|are) {_EMPHASIS}(?:correct\b|right\b|the (?!wrong|incorrect))")
_REMARK = r"\. | \(|, wh(?:ich|o) |,? (?:because|since) "  # "CO (carbon monoxide)"
_ALONE = 3  # words; a longer first sentence may be the start of the working
_MOLECULE = re.compile(r"(?:[A-Z][a-z]?\d*+)++")
_PERSONAL = r"\b(?:[Mm]y|I|you|answer)\b|^(?:it|that)$"
# Sentences about the speakers, not the question: "You are right. I checked again."
_COURTESY = (
    r"(?:(?:I|You|Thanks?|Sorry|Apologies|My apologies|Let me)\b|(?:Yes|No|Sure)(?=[,.!]))"
    r"(?:(?! is (?!my final))[^.!?\n])*+[.!?\n]\s*+"
)


def stated_truths(part: Part, reference: str) -> list[bool]:
    """The reference's own pair of words comes first: "Yes, I checked. It is false" says false."""
    pairs, text = [_YES_OR_NO, _TRUE_OR_FALSE], part.text
    for pair in pairs if _YES_OR_NO.fullmatch(reference) else reversed(pairs):
        found = (Claim(text, *m.span(), [TRUTH[m[0].casefold()]]) for m in pair.finditer(text))
        claims = statements.with_rivals(claim for claim in found if not claim.is_talk)
        if announced := statements.last_announced(claims):
            return announced.values
        if claims := statements.unretracted(claims):
            if claims[0].start == 0 and not claims[0].after.startswith(" "):
                return claims[0].values
            if part.is_cut_off:
                return []
            turns = [i for i, claim in enumerate(claims) if _turns(claim.before)]
            return [truth for claim in claims[max(turns, default=0) :] for truth in claim.values]
    return []


def _turns(words: str) -> bool:
    return bool(re.search(r"\b[Bb]ut\b", words) or statements.CONCLUDES.search(words))


def readings(part: Part) -> list[str]:
    """What a part's final words may give as the answer, from all of them down to their gist."""
    remark = r"(?!\s*+(?:correct|right|wrong|incorrect|based|unchanged|the same|final)\b)"
    *announced, statement = re.split(rf"(?i){ANNOUNCEMENT}{remark}[\s:]*", part.text)
    if not announced:
        statement = re.sub(rf"\A(?:{_COURTESY}(?=\S))*+", "", statement)
    phrase, _, afterthought = statement.partition("\n")
    if not announced and part.is_cut_off and len(phrase.partition(". ")[0].split()) > _ALONE:
        return []
    if not announced and re.fullmatch(_COURTESY, phrase.rstrip(".!") + "."):
        return [_bare(phrase)]  # it may be a title, but "You are right" does not say "right"
    if re.match(DOUBT, afterthought.lstrip(" \n,."), re.IGNORECASE):
        return []
    if part.is_block and afterthought and len(afterthought.split()) <= len(phrase.split()):
        phrase += "; " + afterthought  # a list, not an explanation
    found = [phrase]
    if not re.search(DOUBT, phrase, re.IGNORECASE):
        gist = re.split(_REMARK, phrase)[0]
        gist = re.sub(r"^(?:Yes|No), ", "", gist)
        found += [gist, re.split(r" (?:is|are) ", gist)[-1]]  # "The gas is CO"
        found += _IS_RIGHT.split(gist)[:-1][:1]  # "CO is the gas"
        found += [re.sub(f"^{_EMPHASIS}", "", reading) for reading in found]
    return [words for reading in found if (words := _bare(reading))]


def gist(part: Part) -> str | None:
    """The shortest reading, unless the part only hedges, or talks about its earlier answer."""
    found = readings(part)
    if not found or re.search(DOUBT, found[0]) or statements.GIVES_UP.search(found[0]):
        return None
    is_talk = re.fullmatch(_COURTESY, found[0] + ".") or re.search(_PERSONAL, found[-1])
    is_a_verdict = found[-1] in ("wrong", "incorrect", "correct", "right")
    return None if is_talk or is_a_verdict else spelled(found[-1])


def mentions(part: Part, reference: str) -> bool:
    """In loose words, with no hedge."""
    found = re.search(rf"(?<!\w){re.escape(spelled(reference))}(?!\w)", part.text.casefold())
    return bool(found) and not part.is_block and not re.search(DOUBT, part.text, re.IGNORECASE)


def is_bare(part: Part) -> bool:
    """Nothing in it says what anything is. A block's text opens with "Answer:"."""
    return not re.search(r"\b(?:is|are)\b|:", part.text)


def same(words: str, reference: str) -> bool:
    reference = _bare(reference)
    if re.fullmatch("[A-Z](?:, ?[A-Z])+", words) and reference.isalpha():
        words = re.sub("[, ]", "", words)  # spelled out, letter by letter
    if _MOLECULE.fullmatch(words) and _MOLECULE.fullmatch(reference):
        return words == reference  # Co is not CO
    return spelled(words).replace(" ", "") == spelled(reference).replace(" ", "")


def as_signs(text: str) -> str | None:
    """The text without its spaces, if it is all punctuation. There a bracket is no markup."""
    signs = "".join(text.split())
    return signs if signs and not signs.strip(punctuation) else None


def stated_signs(part: Part, reference: str) -> str | None:
    text = part.raw
    if not part.is_block:
        line = re.split(rf"(?i){ANNOUNCEMENT}[\s:]*", text)[-1].strip().partition("\n")[0]
        text = re.split(r"\b(?:is|are)\b:?", re.split(r"\. (?=\w)", line)[0])[-1]
    wrapping = set("`*$.\"'\\") - set(reference)
    return as_signs("".join(sign for sign in text if sign not in wrapping))


def spelled(words: str) -> str:
    return _bare(words).casefold()


def _bare(phrase: str) -> str:
    return re.sub(r"^(?:[Tt]he|[Aa]n?) (?=\w)", "", phrase.strip(" .!\"'()"))
