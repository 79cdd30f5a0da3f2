"""References that are formulas, such as \\frac{\\pi}{2} or (1, 2), are compared by Math-Verify.

Only its LaTeX grammar sees a reply. Its other reader, for plain expressions, ends in eval().
"""

import re
from typing import Any

from cli import import_extra
from data.grading import statements
from data.grading.markup import plain
from data.grading.statements import Part

_LONGEST = 300  # characters more than the reference has
_LARGEST = "1e10000"  # 9^9^9^9 is refused, not worked out
_SECONDS = 5  # for each reading and comparison

_FUNCTIONS = r"sqrt|pi|sin|cos|tan|ln|log|exp"
_MATH = re.compile(r"\$\$([^$]+)\$\$|\$([^$\n]+)\$|\\\((.{1,600}?)\\\)|\\\[(.{1,600}?)\\\]", re.S)
_PROSE = re.compile(
    r"\\(?:text|math|operatorname|mbox)\w*\{[^{}]*\}|((?<![\\{\w])(?:[A-Za-z]{4}|Yes|No\b))"
)
_TO_LATEX = (  # (pattern, replacement), in order
    (r"\$|\\[()\[\]](?<!\\\\.)|\\[,;!]|\\displaystyle|\A[\s*:]+|[\s*.]+\Z", ""),
    (r"\*\*", "^"),
    (r"(?:\\(?:text|mathrm|mbox) ?\{ ?[A-Za-z. /]{2,}\}|\\text\{ \w\})(?:\^\{?\d\}?)?\Z", ""),
    (
        r"(?<=\S)(?: (?:square|cubic|units?|[cmk]m|meters|feet|inches|degrees))+(?:\^\d)?\Z",
        "",
    ),
    (r"√ ?(\d+|[a-z])", r"\\sqrt{\1}"),
    (r"√", r"sqrt"),
    (r"(?<![\\a-z])sqrt ?\(([^()]*)\)", r"\\sqrt{\1}"),
    (rf"(?<![\\a-z])({_FUNCTIONS})(?![a-z])", r"\\\1"),
    (r"\\[dt]?frac ?(\\[a-z]+) ?(\d)", r"\\frac{\1}{\2}"),
    (r"(?<=.) ?(?:\\approx|≈) ?-?[\d.]+\Z", ""),
)
_SYMBOLS = str.maketrans(
    {"π": r"\pi ", "∞": r"\infty ", "−": "-", "×": r"\times ", "·": r"\cdot ", "≤": r"\le "}
    | {"≥": r"\ge ", "∪": r"\cup ", "±": r"\pm ", "²": "^2", "³": "^3", "θ": r"\theta "}
)


def is_formula(reference: str) -> bool:
    """Mathematics, as opposed to words, a name such as IL-6, or a molecule."""
    text = plain(reference)
    letters = re.sub(rf"\\(?:begin|end)\w+|\\[a-zA-Z]+|{_FUNCTIONS}", " ", text)
    if re.search(r"\\(?:[cdt]?frac|sqrt|begin|binom|infty)", reference):
        return True
    if re.search(r"[A-Za-z]{4}|\bsp\^|\d[spdf]\^?\d|\A\d[spdf]\Z|\d:\d|\A[\d-]+\Z", letters):
        return False
    if r"\ce{" in reference or re.search("[A-Z]", letters) and not re.search(r" = |\\", text):
        return False
    return bool(
        re.search(r"[\\π√∞=]|\w ?[+^<>≤≥] ?[-\w(]|\d[)!]|\d°?, ?-?\d|\d[a-z]\b|±", text)
        or re.search(r"\b[a-z] ?[-/] ?(?:\d\b|[a-z]\b(?<!/s))|\d ?[-/] ?[a-z]\b", text)
    )


def require(reference: str) -> Any:
    return import_extra("math_verify", f"Grading against a formula, such as {reference[:60]},")


def stated(part: Part) -> str:
    """The LaTeX that a part settles on: a block's, or what is announced, or the last formula."""
    text = part.raw
    if not part.is_block or _MATH.search(text):
        places = statements.announcements(text)
        if places:
            text = text[max(place for place in places if place - 1 not in places) :].lstrip(" *:\n")
            first = _MATH.match(text)
            head = first.end() if first else 0
            text = (
                text[:head]
                + re.split(r"\.\s|\n|,? (?:because|since|where|which)\b", text[head:])[0]
            )
        elif part.is_cut_off or statements.GIVES_UP.search(text):
            return ""
        text = _last_formulas(text) or re.split(r"\b(?:is|are|equals|get)\b:?|\n", text.strip())[-1]
    latex = _as_latex(text)
    return "" if any(_PROSE.findall(latex)) else latex  # "I am 100% sure"


def _as_latex(text: str) -> str:
    text = text.strip().translate(_SYMBOLS)[: 10 * _LONGEST]
    for pattern, replacement in _TO_LATEX:
        text = re.sub(pattern, replacement, text).strip()
    return text


def _last_formulas(text: str) -> str:
    """The last of the text's formulas, with any that are listed with it: "$1$ or $2$"."""
    listed: list[str] = []
    end = 0
    for span in _MATH.finditer(text):
        gap, end = text[end : span.start()], span.end()
        if not re.fullmatch(r",? ?(?:and|or(?: maybe| perhaps)?)? ?", gap):
            listed = []
        if not gap.endswith((" not ", "n't ")):
            listed.append(span[span.lastindex or 0].strip())
    return ", ".join(listed)


def same(latex: str, reference: str, tolerance: float | None) -> bool:
    library, target = require(reference), _as_latex(_last_formulas(reference) or reference)
    if not latex:
        return False
    if latex.replace(" ", "") == target.replace(" ", ""):
        return True
    # Nothing with a quote or a dotted name in it is mathematics, so sympy never sees one.
    if len(latex) > len(target) + _LONGEST or re.search(r"[\"`]|__|[a-z]\.[a-z]|\de\d{4}", latex):
        return False
    gold, answer = _parsed(target), _parsed(latex)
    if gold is None or answer is None:
        return False
    if tolerance is not None and all(getattr(x, "is_comparable", False) for x in (gold, answer)):
        return bool(abs((answer - gold).evalf()) <= tolerance * abs(gold.evalf()))
    return library.verify(gold, answer, timeout_seconds=_SECONDS, allow_set_relation_comp=True)


def _parsed(latex: str) -> Any:
    """An unevaluated sympy expression. None if it cannot be read, or holds too vast a number."""
    import math_verify
    import sympy

    # Its removal of units is off: it would take the t of 3t, and the ab of 2ab.
    tidy = math_verify.LatexNormalizationConfig(malformed_operators=True, nits=True)
    config = math_verify.LatexExtractionConfig(boxed_match_priority=0, normalization_config=tidy)
    found = math_verify.parse(
        rf"\boxed{{{latex}}}", [config], "no_fallback", "first_match", parsing_timeout=_SECONDS
    )
    if not found:
        return None
    for node in sympy.postorder_traversal(found[0]):  # from the inside, so each estimate is quick
        if isinstance(node, sympy.Pow | sympy.factorial | sympy.exp) and node.is_number:
            if node.has(sympy.Sum, sympy.Product, sympy.Integral):
                return None
            size, largest = abs(node.evalf(5)), sympy.Float(_LARGEST, 5)
            if size.is_Float and size and not 1 / largest < size < largest:
                return None
    return found[0]
