"""The number that a reply settles on, and whether it is the reference's. No sum is worked out."""

import re
from dataclasses import dataclass, replace
from fractions import Fraction

from data.grading import statements
from data.grading.markup import plain
from data.grading.statements import Claim, Part

_COARSEST = Fraction(1, 100)  # of a value: rounding that moves it more makes another number
_LONGEST = 100  # characters; a runaway reply can be too long for int()
_WORDS = (
    "zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|thirteen|fourteen|fifteen"
    "|sixteen|seventeen|eighteen|nineteen|twenty"
)
_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}

_THOUSANDS = r"[1-9]\d{0,2}(?:(?:,\d{3}(?!\d))++|(?: \d{3}(?![\d/]))++)"
_NUMBER = (
    r"(?P<sign>(?<![\w)%])[-+])?(?:(?P<whole>\d++) (?:and )?(?=\d++/\d))?"
    rf"(?:10\^(?P<power>[-+]?\d{{1,3}})(?!\d)"
    rf"|(?P<digits>{_THOUSANDS}(?:\.\d++)?|(?<!,)\d++,\d++(?![,.]\d)|\d*+\.\d++|\d++)"
    r"(?:(?:[eE]| ?[×xX·] ?10\^)(?P<exponent>[-+]?\d{1,3})(?!\d)"
    rf"| ?/ ?(?P<divisor>-?(?:{_THOUSANDS}|\d++))(?!\.\d))?+)"
    rf"(?: (?P<scale>{'|'.join(_SCALES)})\b)?(?: ?(?:±|\+/-) ?(?P<error>\d*\.?\d++))?"
)
_FUNCTION = r"(?:sqrt|ln|log|exp|sin|cos|tan|binom)"
_NO_CHEMISTRY = r"(?![ -](?:bond|electron|orbital))"  # "3 π bonds" is 3
_TERM = re.compile(
    rf"(?<![\w.^])(?<![\w^]-)(?<!\^\+)(?<!\^\()(?<!\^\(-)(?>{_NUMBER})"
    r"(?!-(?!hour|minute|day|year|fold|member)[A-Za-z]{2}|[A-Z][ -]NMR)"  # not 3-hexanol
    rf"|(?P<symbol>(?:\\(?:pi|infty|{_FUNCTION})|[π√∞]){_NO_CHEMISTRY}"
    r"|\b[abenxyzR](?=\^|-\d))"
    rf"|\b(?P<word>(?ai:{_WORDS}))\b"
    rf"(?!-| (?:of|half|third|quarter|\w+ths?\b|{'|'.join(_SCALES)}))"
)
# What makes two terms one expression, so that neither passes for the answer.
_GLUE = re.compile(
    r"(?!.*\b(?:and|or|so|as|at|if|is|in|for|but|since|because|when|where|with|then)\b)"
    r"[^\s,;]{0,12}(?<![.:])(?: [^\s,;.:]{1,12}){0,2} ?(?:[-+×·/÷^=±&]|\bx|\\\\) ?\(*"
    r"|[:(]|\)\(|%? (?:to|and|plus|minus|times|over|divided by) "
)
_OPERAND_BEFORE = re.compile(
    rf"(?:\\[a-zA-Z]+|[∛^_|±<>≤≥≠]|\b{_FUNCTION}\d*(?: of)?|\b(?:root|power) of|\btwice)"
    r" ?[(\[]? ?\Z|[a-z]\)\Z|\S/\Z"
    r"|(?:\b[A-Za-z]|[α-ω]|\w\)) ?[+×·/÷] ?\(?\Z|\b[a-z] - \Z|\b[A-Za-z]\(\Z|\) - \Z|\d\]\Z"
)
_OPERAND_AFTER = re.compile(
    rf"°?\)?(?:[!^_|]|\.?\\overline| ?(?:[π√α-ω]|\\[a-zA-Z]++){_NO_CHEMISTRY}|\([a-z]\b)"
    r"|\)? ?[-+×·/÷<>≤≥] ?\(?(?![aAI] \w)(?:[A-Za-z]\b|[α-ω\\])"
    r"|(?:[abceijknp-rt-z]|xy|ab|pi)\b|[eE]-?\d|[RXYZ]\b"
    r"| (?:[xyzni]|pi|squared|cubed|factorial|to the power)\b|, ?[a-z][)\]]"
)
_COUNTS = re.compile(r"(?i)(?:\A|\b(?:is|are|be|has|have|gives|shows|contains|expect)|:) ?\Z")
_NEVER_BEFORE = re.compile(r"(?i)\b(?:step|equation|eq|figure|table|question|part|case) \(?\Z")
_NEVER_AFTER = re.compile(
    r" (?:decimal|significant|sig\b|[ds]\.?[pf]\b)"
    r"|% (?:sure|certain|confiden|chance (?:of|that) (?:being |I am |I'm )?(?:correct|right)\b)"
)
_CHECKED = re.compile(
    r"(?i)\b(?:(?:re)?checked|verified|reviewed|confirmed|reread|(?:went|gone) over)"
    r"(?: it| this| that| (?:my|the) \w+)?(?: in| with| using)? \Z"
)
_HOW_OFTEN = re.compile(r"(?: more| different| separate)? (?:times|ways|methods)\b(?! \d)")
_ASIDE = re.compile(  # a circumstance of the answer: "at 25 °C", "for all 3 weeks"
    r"(?i)(?:\b(?:at|for|in|on|after|over|per|with|from|during|among|out of|all|each|every|the"
    r"|the (?:first|last|next|other)|these|those|(?:if|when|at|for) \w+ ?=) "
    r"|(?<=\w)(?<!\bis) \((?:[^()]*[ =])?)\Z"
)
_SIDE_CLAUSE = (
    re.compile(  # that ends the sentence: "... because 9 are left", "... to bake 7 cakes"
        r"\b(?:(?:because|since|as|given|assuming)\b(?!.*\b(?:so|thus|total)\b)"
        r"|(?:after|before|when|if|to (?!get|give|obtain|find|make|yield|reach|be|a\b)[a-z]+)\b"
        r"(?!.*(?:,|\b(?:is|are|so|and|be|total)\b)))"
    )
)

_UNIT_NAMES = {
    "gram": "g", "kilogram": "kg", "milligram": "mg", "meter": "m", "metre": "m", "mole": "mol",
    "centimeter": "cm", "centimetre": "cm", "millimeter": "mm", "kilometer": "km", "molar": "M",
    "kilometre": "km", "nanometer": "nm", "liter": "L", "litre": "L", "l": "L", "ml": "mL",
    "milliliter": "mL", "second": "s", "sec": "s", "minute": "min", "hour": "h", "hr": "h",
    "joule": "J", "kilojoule": "kJ", "kelvin": "K", "volt": "V", "watt": "W", "newton": "N",
    "ohm": "Ω", "degree": "°", "deg": "°", "radian": "rad", "celsius": "C", "fahrenheit": "F",
    "percent": "%", "feet": "ft", "foot": "ft", "inch": "inch", "inche": "inch", "mile": "mile",
    "pound": "lb", "lb": "lb", "day": "day", "week": "week", "month": "month", "year": "year",
    "dollar": "dollar", "cent": "cent", "kcal": "kcal", "mmol": "mmol", "torr": "torr",
}  # fmt: skip
_UNIT = re.compile(
    r" ?(?P<per>/ ?\(?|per )?(?:× |·)?(?P<shape>square |sq\.? |cubic )?"
    r"(?P<name>[%°]|[^\W\d_]++)(?:\^?(?P<power>-?\d))?"
)
_SHORT_WORDS = "a an and are as at but by far for I if in is it no not now of old on or so the to"


@dataclass(frozen=True)
class Quantity:
    spelling: str
    value: Fraction | None = None  # None for an expression
    last_digit: Fraction = Fraction(0)  # the worth of its last decimal; 0 if it has none
    units: frozenset[tuple[str, int]] = frozenset()  # (symbol, power)
    is_worked_out: bool = False  # it follows an "="

    def __str__(self) -> str:
        return self.spelling.replace(" ", "") if self.value is None else str(self.value)


def as_reference(text: str) -> Quantity | None:
    """The quantity, if this plain text is one number with at most a unit."""
    text = re.sub(r"\A[a-z] ?= ?|(?<=\A-) ", "", text)
    number = re.match(_NUMBER, text)
    if not number or _OPERAND_AFTER.match(text, number.end()):
        return None
    is_a_list = re.fullmatch(r"\d+,\d+", number["digits"] or "") and not _is_grouped(number)
    unit = re.sub(r"\^-?\d|(?<=[a-z])-?\d\b", "", text[number.end() :])
    if is_a_list or not re.fullmatch(r"(?:[ %°][^\d,=+]*|[a-zµ]?[gmsLMKJV]|st|nd|rd|th)?", unit):
        return None
    quantity = _quantity(number)
    return None if quantity.value is None else quantity


def same(stated: Quantity, reference: Quantity, tolerance: float | None) -> bool:
    value, target = stated.value, reference.value
    if value is None or target is None or _units_differ(stated, reference):
        return False
    percent = (("%", 1) in reference.units) - (("%", 1) in stated.units)  # 50% is also 0.5
    for scale in {Fraction(1), Fraction(100) ** percent}:
        if tolerance is not None:
            margin = abs(target) * Fraction(str(tolerance))
        else:  # 3.14159 rounds to the reference 3.14, and the reference 1/3 to 0.333
            is_a_fraction = not reference.last_digit and target.denominator > 1
            last_digit = stated.last_digit * scale if is_a_fraction else reference.last_digit
            margin = min(last_digit / 2, abs(target) * _COARSEST)
        if abs(value * scale - target) <= margin:
            return True
    return False


def stated(part: Part) -> list[Quantity]:
    """The number that a part settles on: none, one, or several if it hedges."""
    if part.is_block:
        text = re.sub(r"\A- ", "-", plain(part.raw))
    else:  # in prose, "It is 5!" is no factorial
        text = plain(re.sub(r"(?<=\d)!+(?=\**(?:\s+[^\s=×*/+\\-]|\s*\Z))", ".", part.raw))
    text = re.sub(r"(\A|= ?|: |\bis )(?:minus|negative) (?=\d)", r"\1-", text)
    mentions = _mentions(re.sub(r"(= ?|\bis )- ", r"\1-", text))
    claim = statements.last_announced(statements.with_rivals(mentions)) or _unannounced(
        mentions, part
    )
    if not claim or re.fullmatch(r" ?[-+×÷/^=]", claim.text[claim.end :]):
        return []
    first = claim.values[0]  # "120 minutes, or 2 hours" is no hedge
    return [quantity for quantity in claim.values if not _units_differ(quantity, first)]


def _unannounced(mentions: list[Claim], part: Part) -> Claim | None:
    """The number that opens a reply alone, or its one bold number, or its last sentence's."""
    claims = statements.with_rivals(mentions)
    if claims and _opens(claims[0]) and not _ends_working(claims[-1]):
        is_a_step = part.is_cut_off and re.match(r"\. \S", claims[0].after)  # "1. Find the mass"
        return None if is_a_step else claims[0]
    mentions = statements.unretracted(mentions)
    if not mentions or part.is_cut_off or _breaks_off(mentions[-1]):
        return None
    sentence = [mentions[-1]]
    for mention in reversed(mentions[-20:-1]):
        if not mention.shares_sentence(sentence[0]):
            break
        sentence.insert(0, mention)

    spans = [plain(span) for span in part.raw.split("**")[1::2] if len(span) < 40]
    in_bold = {each.values[0].value for span in spans[-20:] for each in _mentions(span)}
    bold = [mention for mention in mentions if mention.values[0].value in in_bold]
    if bold and (bold[-1] in sentence or len(in_bold) == 1 and not _ends_working(sentence[-1])):
        return next(claim for claim in claims if claim.end >= bold[-1].end)

    text, start, stop = sentence[0].text, sentence[0].end, sentence[-1].start
    clause = _SIDE_CLAUSE.search(text, start, stop)
    if clause and not sentence[-1].values[0].is_worked_out:
        sentence = [mention for mention in sentence if mention.start < clause.start()]
    main = [mention for mention in sentence if not _is_an_aside(mention)]
    claim = statements.with_rivals(main or sentence)[-1]
    return None if re.match(r"[^.!]*\?", claim.after) else claim


def _opens(claim: Claim) -> bool:
    """It stands first and alone, with at most a unit."""
    is_alone = re.fullmatch(r"(?: ?[^\s.]+)?(?:\.(?: .*)?)?", claim.after)
    return claim.start == 0 and bool(is_alone) and not claim.values[0].is_worked_out


def _is_an_aside(mention: Claim) -> bool:
    if "=" in mention.text[mention.start : mention.end]:
        return False
    return bool(_ASIDE.search(mention.before) or re.match(r" \w+ than\b", mention.after))


def _ends_working(mention: Claim) -> bool:
    return mention.values[0].is_worked_out or bool(statements.CONCLUDES.search(mention.before))


def _breaks_off(last: Claim) -> bool:
    """Whether the reply stops in mid-sentence, with its working still under way."""
    goes_on = r"(?i)[.\n]\s*+(?:next|now|then|however|but|so|we|to|finally|step|let)\b[^.!\n]*+\Z"
    dangles = r"(?i)(?:[,:=+×÷/(-]|\b(?:the|an|to|of|and|so|is|we|by|then|which|that|for))\Z"
    rest = last.text[last.end :][-200:]
    return bool(
        re.search(dangles, rest) or last.values[0].is_worked_out and re.search(goes_on, rest)
    )


def _mentions(text: str) -> list[Claim]:
    """One for each number, or whole expression."""
    runs: list[list[re.Match[str]]] = []
    for term in statements.at_either_end(_TERM.finditer(text)):
        if runs and _are_one_expression(runs[-1][-1], term):
            runs[-1].append(term)
        else:
            runs.append([term])
    mentions = []
    for run in runs:
        claim = Claim(text, run[0].start(), run[-1].end(), [])
        if len(run) > 1 or _may_answer(claim, run[0]):
            claim.values.append(_result(claim, run[-1]))
            mentions.append(claim)
    return mentions


def _are_one_expression(first: re.Match[str], second: re.Match[str]) -> bool:
    gap = first.string[first.end() : second.start()]
    if first["word"] or second["word"]:
        return gap in (" to ", " ")
    if gap in ("", " ", " (") and (first["symbol"] or second["symbol"] or second["sign"]):
        return gap != " (" or bool(first["symbol"])
    is_rounded = gap == " to " and (
        _NEVER_AFTER.match(first.string, second.end())
        or "round" in first.string[max(first.start() - 12, 0) : first.start()].lower()
    )
    return len(gap) < 40 and not is_rounded and bool(_GLUE.fullmatch(gap))


def _may_answer(claim: Claim, term: re.Match[str]) -> bool:
    """Not "Step 2", a list's "2.", "to 2 decimal places", "the two sides" or "checked 2 times"."""
    if _HOW_OFTEN.match(claim.after) and _CHECKED.search(claim.before):
        return False
    before = claim.before[-20:]
    if term["word"]:
        return bool(_COUNTS.search(before)) and (bool(before) or claim.start == 0)
    is_numbering = not before.strip("# ") and term[0].isdigit() and len(term[0]) < 3
    if is_numbering and re.match(r"[.)] \S", claim.after):
        return claim.start == 0 and "\n2" not in claim.text
    return not (_NEVER_BEFORE.search(before) or _NEVER_AFTER.match(claim.after))


def _result(claim: Claim, last: re.Match[str]) -> Quantity:
    """What stands after the last "=", which has a value only if it is a number by itself."""
    working, _, side = claim.text[claim.start : claim.end].rpartition("=")
    before = claim.text[max(last.start() - 16, 0) : last.start()]
    if last["word"]:
        value = Fraction(_WORDS.split("|").index(last["word"].casefold()))
        return Quantity(side, value if side == last[0] else None)
    is_inside = _OPERAND_BEFORE.search(before) or _OPERAND_AFTER.match(claim.after)
    if last["symbol"] or side.strip() != last[0] or is_inside:
        return Quantity(side + re.split(r"[\s.,]", claim.after)[0])
    return replace(_quantity(last), is_worked_out=bool(working) or before.rstrip().endswith("="))


def _is_grouped(number: re.Match[str]) -> bool:
    return bool(re.match(_THOUSANDS, number["digits"] or ""))


def _quantity(number: re.Match[str]) -> Quantity:
    if len(number[0]) > _LONGEST:
        return Quantity(number[0])
    digits = re.sub("[, ]", "" if _is_grouped(number) else ".", number["digits"] or "1")
    divisor = int(re.sub("[, ]", "", number["divisor"] or "1"))
    exponent = number["exponent"] or number["power"]
    scale = Fraction(10) ** (int(exponent or 0) + _SCALES.get(number["scale"], 0))
    if not divisor:
        return Quantity(number[0])
    size = (int(number["whole"] or 0) + Fraction(digits) / divisor) * scale
    if Fraction(number["error"] or 0) > abs(size) / 10:  # too wide to be an error bar
        return Quantity(number[0])
    decimals = digits.partition(".")[2]
    is_rounded = exponent or decimals.strip("0") and not number["scale"]
    last_digit = scale / 10 ** len(decimals) if is_rounded else Fraction(0)
    units = _units(number.string, number.end())
    return Quantity(number[0], -size if number["sign"] == "-" else size, last_digit, units)


def _units(text: str, position: int) -> frozenset[tuple[str, int]]:
    """ "kJ/mol", "kJ mol^-1" and "kilojoules per mole" are the same. Other words are no unit."""
    units: list[tuple[str, int]] = []
    sign = 1
    while len(units) < 5 and (unit := _UNIT.match(text, position)):
        word, position = unit["name"], unit.end()
        name = _UNIT_NAMES.get(word.lower().removesuffix("s") if len(word) > 2 else word)
        is_symbol = len(word) <= 3 or not word[1:].islower()
        if not name and (not is_symbol or word in _SHORT_WORDS.split()):
            break
        sign = -1 if unit["per"] else sign
        power = {"s": 2, "c": 3}[unit["shape"][0]] if unit["shape"] else int(unit["power"] or 1)
        units.append((name or word, sign * power))
    return frozenset(units)


def _units_differ(one: Quantity, other: Quantity) -> bool:
    """A unit may be left out, whole or in part."""
    return not (one.units <= other.units or other.units <= one.units)
