"""What a checkpoint would hold, kept up to date, so that one can be written after an error."""

import time
from pathlib import Path
from typing import Any

from torch import Tensor

from run import checkpoint, disk, folder

_SECONDS_BETWEEN_SAVES = 600


class Saver:
    """`trainer` has the state that is not tensors: `state()` gives a copy of it, as JSON."""

    def __init__(self, run: Path, tensors: dict[str, Tensor], trainer: Any, keep: int) -> None:
        self._run, self._tensors, self._trainer, self._keep = run, tensors, trainer, keep
        self.state: dict[str, Any] = {}
        self.saved = 0  # the step of the last checkpoint; the models as loaded stand for step 0
        self._versions, self._saved_warm_steps, self._saved_at = -1, 0, time.monotonic()

    def resume(self, state: dict[str, Any]) -> None:
        self.saved, self._saved_warm_steps = state["step"], state.get("warm_steps", 0)
        kept = "log_sizes", "warm_steps", "warm_evaluated"
        self.state = {name: state[name] for name in kept if name in state}

    @property
    def is_ahead(self) -> bool:
        """Whether what was marked has got further than the last checkpoint."""
        marked = self.state["step"], self.state.get("warm_steps", 0)
        return marked > (self.saved, self._saved_warm_steps)

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES

    def mark(self, **progress: Any) -> None:
        """The tensors, the trainer, the logs and `progress` agree at this moment."""
        trainer = {"judge": self._trainer.state()} if self._trainer else {}
        self.state |= progress | {"log_sizes": folder.log_sizes(self._run), "trainer": trainer}
        self._versions = self._count_versions()

    def whole_step(self) -> int | None:
        """The step that was marked, unless an update has begun since."""
        return self.state["step"] if self._count_versions() == self._versions else None

    def save(self) -> None:
        """Write the state that was marked."""
        place, step = self._run / "checkpoints", self.state["step"]
        if self.is_ahead:
            checkpoint.save(place, step, self._tensors, self.state, self._keep)
            self.saved, self._saved_warm_steps = step, self.state.get("warm_steps", 0)
            self._saved_at = time.monotonic()

    def save_evaluation(self) -> None:
        """A run that was stopped in an evaluation has that step's checkpoint already."""
        path = checkpoint.by_step(self._run / "checkpoints").get(self.state["step"])
        if path and not self.is_ahead:
            names = "evaluated", "warm_evaluated", "log_sizes"
            checkpoint.amend(path, {name: self.state[name] for name in names})

    def check_room(self, steps: int, every: int) -> None:
        place = self._run / "checkpoints"
        left = max(0, steps - self.saved)  # any step may be slow enough to get one
        disk.check_room(
            place if place.exists() else self._run,
            each=sum(t.numel() * t.element_size() for t in self._tensors.values()),
            present=len(checkpoint.by_step(place)),
            to_come=left if every else min(1, left),
            keep=self._keep,
        )

    def _count_versions(self) -> int:
        """PyTorch counts the changes to each tensor. Adam's first is to its own step count."""
        return sum(tensor._version for tensor in self._tensors.values())
