"""How far some work has got, and the time left: a bar on a terminal, and else a line at times."""

import os
import sys
import time

from tqdm import tqdm

_SECONDS_BEFORE_A_BAR, _SECONDS_BETWEEN_LINES = 3, 30  # so quick work shows nothing


class Progress:
    def __init__(self, work: str, total: int, done: int = 0) -> None:
        self._work, self._total, self._done, self._first = work, total, done, done
        self._began = self._last_line = time.monotonic()
        self._is_shown = os.environ.get("RANK", "0") == "0"
        hidden = None if self._is_shown else True  # None: hidden unless on a terminal
        self._bar = tqdm(
            None,
            work,
            total,
            initial=done,
            leave=False,
            delay=_SECONDS_BEFORE_A_BAR,
            disable=hidden,
        )

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def advance(self, count: int = 1, figures: str = "") -> None:
        self._done, now = self._done + count, time.monotonic()
        self._bar.set_postfix_str(figures, refresh=False)
        self._bar.update(count)
        if self._bar.disable and self._is_shown and now - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = now
            parts = [f"{self._work} {self._done} of {self._total}", figures, self._left(now)]
            print(", ".join(filter(None, parts)), file=sys.stderr, flush=True)

    def _left(self, now: float) -> str:
        if not self._first < self._done < self._total:
            return ""
        each = (now - self._began) / (self._done - self._first)
        return f"about {tqdm.format_interval(each * (self._total - self._done))} left"
