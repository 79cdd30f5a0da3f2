"""Examples and grading: tasks/ has a file for each task, files/ reads, and grading/ grades."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from data.reply import answer_block, own_turn, split_reasoning
from data.settings import DataSettings, TaskSettings
from data.task import Example, Task

__all__ = [
    "DataSettings", "Example", "Task", "TaskSettings", "answer_block", "own_turn",
    "split_reasoning",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    """`from data import multiply` gives any task by its name, and loads no other."""
    if not find_spec(f"{__name__}.tasks.{name}"):
        raise AttributeError(name)
    return import_module(f"{__name__}.tasks.{name}")
