"""Warn when the adversarial training fails. Each warning names a remedy, and comes once."""

import math
import statistics
from collections import defaultdict, deque

_WINDOW = 10  # steps: a single one may hold only a handful of completions
_SHORT_WINDOW = 3  # for diversity, which can be gone in ten
_NARROW = 0.85  # of the references' diversity, and of the model's own at the start

_Means = dict[str, float]


class Monitor:
    """`prompts` is the number in a step. `bounded`: rewards are a judge's probabilities.
    `imitates`: supervised steps come first, and will teach the model to answer at all."""

    def __init__(self, prompts: int, bounded: bool = True, imitates: bool = False) -> None:
        self._prompts = prompts
        self._bounded = bounded
        self._imitates = imitates
        self._first: _Means = {}  # each metric as it was first seen
        self._recent: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_WINDOW))
        self._said: set[str] = set()

    def warnings(self, metrics: dict[str, float]) -> list[str]:
        """What is newly wrong, given one more training step's or evaluation's metrics."""
        metrics = {name: value for name, value in metrics.items() if math.isfinite(value)}
        if metrics.get("valid", 1) < 0.5:
            metrics.pop("most_common", None)  # a lone valid answer always agrees with itself
        for name, value in metrics.items():
            self._recent[name].append(value)
            self._first.setdefault(name, value)
        means = {name: statistics.fmean(v) for name, v in self._recent.items() if len(v) == _WINDOW}
        # An evaluation is large enough to need no window, so even a short run is warned. The first
        # is of a model that has yet to learn how to answer, so there only a hopeless case counts.
        is_hopeless = metrics.get("eval/valid", 1) < 0.2 and not self._imitates
        if "eval/valid" in metrics and (len(self._recent["eval/valid"]) > 1 or is_hopeless):
            means |= {name: metrics.get(f"eval/{name}", 0.0) for name in ("cut_off", "valid")}
        found = {
            "saturated": _saturated(means) if self._bounded else None,
            "repeated": _repeated(means, self._prompts),
            "narrowed": _narrowed(metrics, list(self._recent["diversity"]), self._first),
            "strayed": _strayed(metrics, self._first),
            "cut off": _cut_off(means),
            "invalid": _invalid(means),
            "length": _length_separates(means),
        }
        new = {kind: text for kind, text in found.items() if text and kind not in self._said}
        self._said.update(new)
        return [f"warning: {text}" for text in new.values()]


def _saturated(means: _Means) -> str | None:
    accuracy, reward = means.get("judge/accuracy"), means.get("reward", 0.0)
    if accuracy is not None and accuracy >= 0.95 and reward <= 0.1:
        return (
            f"the judge has saturated: it is right on {accuracy:.0%} of fresh rows, so all answers "
            "earn about 0 and none stands out. Lower --judge-lr or --gate-threshold, raise "
            "--max-skips, or look in samples.jsonl for what gives the answers away."
        )
    if accuracy is not None and reward >= 0.95:
        return (
            f"the judge has saturated: answers earn {reward:.2f} on average, so none stands out. "
            "Use --reward judge with a higher --judge-lr, or a stronger --judge-model."
        )
    return None


def _repeated(means: _Means, prompts: int) -> str | None:
    # Where a prompt has one right answer, its whole group should agree: 1 / prompts is healthy.
    if (share := means.get("most_common", 0.0)) <= 0.75 + 0.25 / prompts:
        return None
    return (
        f"outputs have collapsed: {share:.0%} of a step's valid answers are one and the same. "
        "Lower --lr, or raise --judge-lr so that the judge catches the repeat."
    )


def _narrowed(metrics: _Means, recent: list[float], first: _Means) -> str | None:
    ours, theirs = metrics.get("eval/diversity"), first.get("eval/reference_diversity")
    if ours is None and len(recent) >= _SHORT_WINDOW:
        ours = statistics.fmean(recent[-_SHORT_WINDOW:])
    if ours is None or theirs is None:
        return None
    if ours >= max(theirs / 2, _NARROW * min(theirs, first.get("eval/diversity", theirs))):
        return None
    return (
        f"outputs are collapsing to one topic: their diversity is {ours:.2f}, and the references' "
        f"{theirs:.2f}. Halve --lr or raise --beta. best/ keeps the model from before."
    )


def _strayed(metrics: _Means, first: _Means) -> str | None:
    """Rewards can rise on gibberish, as only a judge gives them. This measure is not its."""
    now = metrics.get("eval/embedding_distance")
    before = max(0.0, first.get("eval/embedding_distance", 0.0))  # on few rows it can be negative
    if now is None or now <= 1.25 * before + 0.03:
        return None
    return (
        f"answers are further from the references than at the start: {now:.2f} against "
        f"{before:.2f}, whatever the reward says. Read some in samples.jsonl, then halve --lr or "
        "use --warm-start. best/ keeps the closest model."
    )


def _cut_off(means: _Means) -> str | None:
    if (share := means.get("cut_off", 0.0)) <= 0.5:
        return None
    return (
        f"{share:.0%} of replies are cut off, and those earn least. Raise --max-new-tokens, or ask "
        "for less: in the prompt, with --first-sentences or, if the model thinks, with --no-think."
    )


def _invalid(means: _Means) -> str | None:
    if (share := 1 - means.get("valid", 1.0)) <= 0.5 or _cut_off(means):
        return None
    return (
        f"{share:.0%} of replies hold no valid answer, and those earn least. Read some in "
        "samples.jsonl: if they write no <answer> block, add --no-think or use a stronger --model."
    )


def _length_separates(means: _Means) -> str | None:
    longer = means.get("length_auc", 0.5)  # the chance that an answer is longer than a reference
    if 0.1 < longer < 0.9:
        return None
    return (
        f"length alone separates the references: an answer is "
        f"{'longer' if longer > 0.5 else 'shorter'} in {max(longer, 1 - longer):.0%} of pairs, so "
        "the judge need not read. State the length in the prompt, or cut both sides with "
        "--first-sentences."
    )
