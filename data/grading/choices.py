"""The options that a reply chooses, by letter or by text. A variable is no option: "T = 300 K"."""

import functools
import re
from collections.abc import Sequence
from string import ascii_uppercase

from data.grading import statements
from data.grading.markup import plain
from data.grading.statements import Claim, Part

# "AC" or "CA" is two options, but "DNA" is a word: past J, letters must be in alphabetical order.
_PACKED = "[A-J]{2,10}|(?=[A-Z])" + "?".join(ascii_uppercase) + "?"
_LETTERS = re.compile(
    rf"(?<![\w°^\\\]])(?<!\w[-.'])(?:[(\[<']|(?<!\d )(?<![a-z]/)(?<![\w\]]\[))"
    rf"(?P<letters>{_PACKED}|[a-j])(?![\w+^]|['.-]\w)[)\]>']?"
)
_SEPARATOR = r" ?(?:[,;&+]|,? ?(?:and|as well as))? ?(?:(?:option|choice|statement) )?"
_REFERENCE = re.compile(rf"\(?(?:{_PACKED})\)?(?:(?:[,;&] ?|,? and | )\(?(?:{_PACKED})\)?){{0,25}}")

# Matched against the words before a mention.
_NAMED = re.compile(r"(?i)\b(?:option|choice|statement|answer|letter)s?:? \Z")
_A_THING = re.compile(
    r"(?i)\b(?:compound|vitamin|point|element|substance|sample|product|solution|gas|species|type"
    r"|molecule|reactant|isomer|structure|figure|part|step|equation|reaction|group|ring)s? \Z"
)
_LEADS_TO = re.compile(
    r"(?i)(?:\b(?:is|are|be|say|said|chose|so|thus|hence|therefore|but|or|maybe|perhaps|not|with"
    r"|leaves"
    r"|leaving|only|probably|definitely|still|yes|think|guess|both)|'s|[:/]"
    r"|(?<![A-Z] )→|\A[ •-]*),? ?\"?\Z"
)
_POINTS_TO = re.compile(
    r"(?i)(?:\b(?:(?:which|this|that|it)(?: is|'s| must be| should be)|correspond(?:s|ing)? to"
    r"|match(?:es|ing)?|closest to|nearest to|(?:agrees|consistent) with|points to|leaving"
    r"|leaves(?: us with)?|(?:given|described) (?:by|in)|i\.e\.|so|thus|hence|therefore)"
    r"|(?<![A-Z] )→),? ?"
    r"(?:(?:answer )?(?:option|choice|answer) )?\Z"
)
_SINGLES_OUT = re.compile(  # for a question that asks which is wrong
    r"(?i)\b(?:(?:incorrect|false|wrong|untrue) (?:statement|option|choice|one)s?|exception"
    r"|(?:statement|option|one) that is (?:not \w+|incorrect|false)) (?:is|are)[: ]*+"
    r"(?:therefore )?(?:option |statement )?\Z"
)
_RULES_OUT = re.compile(
    r"(?i)(?:\b(?:not(?! only)|never|nor|neither|than|unlike|instead of|except|rules? out"
    r"|eliminat\w+|exclud\w+|whether|consider|look at|check|examine|analy[sz]e)|n't)"
    r"(?: (?!is |are )\w+){0,3} \Z"
)
# Matched against the words after it.
_IS_A_VARIABLE = re.compile(r" ?[=<>≤≥∝×·]|[(\[]|/[a-z\d(]| [-+/] (?:\d|[A-Z]\b)| →")
_IS_AN_ARTICLE = re.compile(r" (?!(?:and|or|is|are|because|since|as|but|fits|which|[A-Z])\b)\w")
_ENDS_CLAUSE = re.compile(r"\"?(?:\s*\Z|[.,;:!/]| [-(—&]| (?:because|since|as|or|and)\b)")
_INDEED = r"(?: (?:also|all|both|still|indeed|therefore|clearly|definitely))?"
_IS_THE_ANSWER = re.compile(
    rf"[\",]?(?: is| are| would be| must be| remains| as)?{_INDEED} (?:the|my) (?:only )?"
    r"(?:(?:correct|right|best|final|closest|most \w+) (?:answer|option|choice|one|match)|answer)"
    r"\b(?! (?:only|if|when|for an?)\b)"
)
_IS_UPHELD = re.compile(
    rf"\"?(?: (?:is|are|seems|looks){_INDEED} (?:an? |the )?(?:correct|right|true|closest|best)\b"
    rf"(?! (?:only|for|if|when))"
    rf"|{_INDEED} (?:fits|matches|holds?(?=[.,]| true))\b| best (?:describes|explains|fits))"
)
_VERDICT = r"(?i)(?:[-:(—→.,]|\b(?:this|that|it|which)(?: \w+)? is) ?(?:also )?(?:{})\b|[{}]"
_MARKED_RIGHT = re.compile(_VERDICT.format("correct|true|yes|right|matches", "✓✔✅"))
_MARKED_WRONG = re.compile(
    _VERDICT.format(r"incorrect|false|wrong|no(?! \w)|(?:not|too) \w+", "✗✘❌")
)
_TURNS = re.compile(r"(?i)\b(?:but|however|wait|actually|instead)\b")
_SMALL_WORDS = r"(?:an?|the|its|their)"


def as_reference(text: str, options: Sequence[str]) -> str | None:
    """ "C, A" -> "AC". None if this plain text is not a list of letters.

    With no options, letters that repeat, or are run together out of order, are a word: "CAG".
    """
    if not _REFERENCE.fullmatch(text):
        return None
    runs = re.findall("[A-Z]+", text)
    letters = _spelled("".join(runs))
    return letters if options or runs == [letters] or sorted(runs) == list(letters) else None


def stated(part: Part, options: Sequence[str], may_be_word: bool = False) -> list[str]:
    """The letters that a part settles on, as in ["AC"]: none, one set, or several if it hedges.

    Where the answer `may_be_word`, letters that are run together keep their order.
    """
    claims = statements.with_rivals(_joined_lists(_mentions(part.text, options, may_be_word)))
    announced = [claim for claim in claims if _IS_THE_ANSWER.match(claim.after)]
    announced = [claim for claim in announced if not claim.is_denied]
    if last := statements.last_announced(claims):
        announced.append(last)
    if announced:
        return max(announced, key=lambda claim: claim.start).values
    chosen = _unannounced(claims)
    if part.is_cut_off and claims and (claims[0].start or chosen != claims[0].values):
        chosen = []  # only an option that opens the reply is more than working
    return _part_of_one_option(part, options) or chosen


def _unannounced(claims: list[Claim]) -> list[str]:
    if not claims:
        return []
    first, text = claims[0], claims[0].text
    opens = first.start == 0 and not _is_rejected(first)
    has_its_own_line = not first.after.strip(" .") and "\n" not in text[: first.end]
    if opens and has_its_own_line and not _TURNS.search(text):
        return first.values
    standing = [claim for claim in statements.unretracted(claims[-100:]) if not _is_rejected(claim)]
    lettered = [claim for claim in standing if _has_a_letter(claim)]
    upheld = _since_the_last_turn([claim for claim in standing if _is_upheld(claim)])
    pointed = [claim for claim in lettered if _POINTS_TO.search(claim.before)]
    singled_out = [claim for claim in claims if _SINGLES_OUT.search(claim.before)]
    pointed += [claim for claim in singled_out if statements.CONCLUDES.search(claim.before)]
    if pointed and (not upheld or pointed[-1].start > upheld[-1].start):
        return pointed[-1].values
    if upheld:
        each = {claim.values[0] for claim in upheld}
        letters = _spelled("".join(each)) if len(each) > 1 else each.pop()
        if singled_out and len(singled_out[-1].values[0]) < len(letters):
            return singled_out[-1].values
        return next((claim.values for claim in upheld if len(claim.values) > 1), [letters])
    is_a_list = any(map(_starts_a_line, lettered[1:])) or singled_out and len(first.values[0]) > 1
    if opens and _is_labelled(first) and not is_a_list:
        return first.values
    if singled_out:
        return singled_out[-1].values
    standing = [claim for claim in standing if not _is_only_discussed(claim)]
    lettered = [c for c in standing if c in lettered and "\n" not in text[c.start : c.end]]
    chosen = _since_the_last_turn(lettered) or _in_prose(standing)
    return [letters for claim in chosen for letters in claim.values]


def _in_prose(claims: list[Claim]) -> list[Claim]:
    """Options named by their text: those of a conclusion, or else of the first sentence on any."""
    named = [claim for claim in claims if not _has_a_letter(claim)]
    named = [claim for claim in named if not re.match(r"[^.!]*\?", claim.after)]
    if not named:
        return claims if len(claims) == 1 and _starts_a_line(claims[0]) else []
    concluding = [claim for claim in named if statements.CONCLUDES.match(claim.before.lstrip())]
    lead = (concluding or named[:1])[-1]
    sentence = [c for c in named if c.shares_sentence(lead) and lead.shares_sentence(c)]
    asserted = [c for c in sentence if re.search(r"\b(?:is|are|be|called):? (?:\w+ )?\Z", c.before)]
    if asserted:
        return asserted[:1]
    goes_through_them = len({claim.values[0] for claim in named}) > 2
    is_an_aside = re.search(r"[.!?]\s|\n|\banswer\b", lead.text[: lead.start])
    return [] if not concluding and (goes_through_them or is_an_aside) else sentence


def _since_the_last_turn(claims: list[Claim]) -> list[Claim]:
    turns = [index for index, claim in enumerate(claims) if _TURNS.search(claim.before)]
    return claims[max(turns, default=0) :]


def _has_a_letter(claim: Claim) -> bool:
    letter = _LETTERS.match(claim.text, claim.start)
    return bool(letter and letter["letters"].upper()[0] in claim.values[0])


def _is_labelled(claim: Claim) -> bool:
    """ "B) ...", "(B)" or "B. ...", as in a list of options."""
    return bool(
        re.match(r"[(\[]?[A-Za-z](?:[)\].:]| -)", claim.text[claim.start : claim.start + 4])
    )


def _starts_a_line(claim: Claim) -> bool:
    line = claim.text[max(claim.start - 12, 0) : claim.start].rpartition("\n")[2]
    return bool(re.fullmatch(r"(?i)[ •-]*(?:\d\. )?(?:option |statement )?", line))


def _is_only_discussed(claim: Claim) -> bool:
    """Neither "Option A says that ..." nor a line of a tour through the options chooses one."""
    starts_a_tour = re.search(r"(?i)\beach (?:option|choice|statement)", claim.text[: claim.start])
    if starts_a_tour and _starts_a_line(claim):
        return True
    return bool(re.match(r" (?:says|states|suggests|claims|refers|has|would)\b", claim.after))


def _verdict(claim: Claim) -> bool | None:
    """How a line of the form "B) text: incorrect" ends up."""
    if not _starts_a_line(claim):
        return None
    line = claim.text[claim.end : claim.end + 300].partition("\n")[0]
    right, wrong = _MARKED_RIGHT.search(line), _MARKED_WRONG.search(line)
    if right and (not wrong or right.start() < wrong.start()):
        return True
    return False if wrong and not wrong[0].startswith(", not") else None


def _is_upheld(claim: Claim) -> bool:
    return bool(_IS_UPHELD.match(claim.after) or _verdict(claim))


def _is_rejected(claim: Claim) -> bool:
    fails = r" (?:do(?:es)?(?: not|n't)|fails|is too|can be (?:ruled|elimin))"
    if claim.is_denied or re.match(fails, claim.after) or _RULES_OUT.search(claim.before):
        return True
    # A tour of the options: "A) iron: it is not a gas.\nB) ..."
    dismissal = r"A[).][^:\n]*[:\n][^\n]*\b(?:is|are|do|does)(?: not|n't)\b[^\n]*\n+B[).]"
    return (
        _verdict(claim) is False or claim.start == 0 and bool(re.match(dismissal, claim.text[:500]))
    )


def _mentions(text: str, options: Sequence[str], may_be_word: bool) -> list[Claim]:
    """Letters that stand for options, and options' texts. "B) its text" is one mention."""
    found = [Claim(text, *match.span(), [match["letters"]]) for match in _LETTERS.finditer(text)]
    offered = set(ascii_uppercase[: len(options) or None])
    found = [claim for claim in found if set(claim.values[0].upper()) <= offered]
    for letter, pattern in _patterns(tuple(options)):
        found += [Claim(text, *match.span(), [letter, "text"]) for match in pattern.finditer(text)]
    found.sort(key=lambda claim: (claim.start, -claim.end, -len(claim.values)))

    places = statements.announcements(text)
    mentions: list[Claim] = []
    for claim in statements.at_either_end(found):
        previous = mentions[-1] if mentions else None
        if previous and claim.start < previous.end:
            continue
        gap = text[previous.end : claim.start] if previous else "\n"
        is_text = len(claim.values) > 1
        is_listed = bool(re.fullmatch(_SEPARATOR, gap))
        if claim.is_talk if is_text else not _is_an_option(claim, claim.start in places, is_listed):
            continue
        letters = claim.values[0].upper()
        claim.values = [letters if may_be_word else _spelled(letters)]
        labels_it = re.fullmatch(rf"(?i)[.:,]? ?(?:- |\()?\"?(?:{_SMALL_WORDS} )?", gap)
        if previous and labels_it and claim.values == previous.values:
            previous.end = claim.end
        elif previous and labels_it and is_text and _is_labelled(previous) and "," not in gap:
            previous.values, previous.end = previous.values + claim.values, claim.end  # at odds
        else:
            mentions.append(claim)
    return mentions


def _is_an_option(claim: Claim, is_announced: bool, is_listed: bool) -> bool:
    spelling, letters = claim.text[claim.start : claim.end], claim.values[0]
    before, after = claim.before, claim.after
    is_marked, is_named = spelling[-1] in ")]>'", bool(_NAMED.search(before))
    if len(set(letters)) < len(letters) or _A_THING.search(before):
        return False
    if letters.islower():
        is_alone = is_marked or not after.strip(" .") or re.match(r"(?:,| and) ?[a-j]\b", after)
        return bool(is_alone) and (is_announced or is_named or is_listed or _starts_a_line(claim))
    if is_named and not before.endswith(": "):
        return True
    if not is_marked and (
        _IS_A_VARIABLE.match(after)
        or letters in ("A", "I")
        and _IS_AN_ARTICLE.match(after)
        or re.match(r"\. (?:coli|elegans|subtilis)", after)
    ):
        return False
    if is_listed:  # "A and C", but not "B, C is too warm" or "(B) A and C"
        is_bare = not is_marked and claim.text[claim.start - 2 : claim.start] == ") "
        return not is_bare and not re.match(r" (?:is|was|has|would)\b", after)
    if is_announced or _IS_THE_ANSWER.match(after) or _IS_UPHELD.match(after):
        return True
    if _LEADS_TO.search(before) or _POINTS_TO.search(before):
        # Not "the field is B, so the force ...".
        goes_on = before.endswith(" is ") and re.match(r", (?:so|and|then) [a-z]", after)
        ends = _ENDS_CLAUSE.match(after) or re.match(r" [A-Z]\b", after)
        return is_marked or bool(ends and not goes_on)
    # "... is television (B).", but not "the energy (E)" or "boron (B)".
    abbreviates = before.split()[-1][0].upper() == letters if before.strip() else False
    follows_item = spelling[0].isalpha() or before.endswith((", ", "; ", " and "))
    return is_marked and (follows_item or not abbreviates and after[:1] in ("", ".", "!"))


def _joined_lists(mentions: list[Claim]) -> list[Claim]:
    """ "A and C" is one claim. So is "A) iron, C) nickel", on one line or on two."""
    joined: list[Claim] = []
    previous = None
    for mention in mentions:
        if previous and len(mention.values) == 1 and _continues(joined[-1], previous, mention):
            joined[-1].values[-1] = _spelled(joined[-1].values[-1] + mention.values[0])
            joined[-1].end = mention.end
        else:
            joined.append(Claim(mention.text, mention.start, mention.end, list(mention.values)))
        previous = mention
    return joined


def _continues(listed: Claim, previous: Claim, mention: Claim) -> bool:
    gap = mention.text[previous.end : mention.start]
    if re.fullmatch(_SEPARATOR, gap):
        return not (gap.strip() in (",", ";") and mention.is_denied)
    if len(gap) > 300 or mention.values[0] <= previous.values[0] or _is_rejected(mention):
        return False
    if re.fullmatch(r"\n[ •-]*", gap) and not mention.after.strip():
        return True
    if not (_is_labelled(previous) and _is_labelled(mention)) or _verdict(previous) is not None:
        return False
    if re.fullmatch(r"\.?[^.\n]*(?:,? and|[,;]) ", gap):
        return not re.match(r" (?:is|are)\b", mention.after)
    has_text = previous.end - previous.start > 3 or previous.after.strip(" .")
    is_a_list = has_text and _verdict(mention) is None and not re.match(r"\.? is\b", mention.after)
    breaks = r"\n+" if _starts_a_line(listed) else r"\n"
    return bool(is_a_list and re.fullmatch(rf"[^\n]*{breaks}[ •-]*", gap))


@functools.lru_cache(maxsize=256)
def _patterns(options: tuple[str, ...]) -> list[tuple[str, re.Pattern[str]]]:
    """Each option's text, give or take articles, plurals and, where that is safe, case."""
    texts = [plain(option).rstrip(".") for option in options]
    patterns = []
    for letter, text in zip(ascii_uppercase, texts, strict=False):
        words = [w for w in text.split() if not re.fullmatch(f"(?i){_SMALL_WORDS}", w)]
        if not words or text in list(ascii_uppercase[: len(texts)]):  # a letter means the letter
            continue
        has_twin = [other.lower() for other in texts].count(text.lower()) > 1  # CO and Co
        has_plural_twin = any(other + "s" == text or other == text + "s" for other in texts)
        stems = [
            re.escape(word.removesuffix("s")) + "s?"
            if word.isalpha() and len(word) > 3 and not has_plural_twin
            else re.escape(word.rstrip(",")) + ",?" * word.endswith(",")
            for word in words
        ]
        body = rf" ?(?:{_SMALL_WORDS} )?".join(stems)
        flags = re.NOFLAG if has_twin or len(text) < 3 and text.isupper() else re.IGNORECASE
        edges = rf"(?<![\w^/-])(?<!\d[.,]){body}(?![\w^]|[.,/]\d|-\w)"
        patterns.append((letter, re.compile(edges, flags)))
    return patterns


def _part_of_one_option(part: Part, options: Sequence[str]) -> list[str]:
    """The one option that holds every word of a short answer: "3.3" for "3.3 MeV"."""

    def words(text: str) -> set[str]:
        found = re.findall(r"-?\d+(?:\.\d+)?|[^\W\d]+", text.lower())
        return {w.removesuffix("s") for w in found if not re.fullmatch(_SMALL_WORDS, w)}

    place = max(statements.announcements(part.text), default=0)
    said = words(re.split(r"\. |\n", part.text[place:])[0]) if place else set()
    holding = [letter for letter, o in zip(ascii_uppercase, options, strict=False)
               if said <= (all_words := words(plain(o))) and 2 * len(said) >= len(all_words)
               and all_words & {"no", "not"} <= said]  # fmt: skip
    return holding if said and len(holding) == 1 else []


def _spelled(letters: str) -> str:
    return "".join(sorted(set(letters)))
