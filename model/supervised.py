"""Supervised training on transcripts: warm starts, and both papers' baseline."""

from collections.abc import Sequence
from typing import Any

import torch

from model import Model, Optimizer, ranks
from model.chat import Chat

_Rows = Sequence[tuple[list[int], list[int]]]  # (prompt, completion)


def learn(model: Model, optimizer: Optimizer | Any, rows: _Rows, lr: float) -> dict[str, float]:
    """One step on the completions."""
    return {"loss": _loss(model, rows), "grad_norm": optimizer.step(lr)}


@torch.no_grad()
def held_out_loss(model: Model, rows: _Rows) -> float:
    return _loss(model, rows)


def _loss(model: Model, rows: _Rows) -> float:
    """The mean -log p of the completions' tokens. Its gradient is added too, unless that is off."""
    tokens = sum(len(completion) for _, completion in rows)
    total = torch.zeros((), device=model.device)
    lengths = [len(prompt) + len(completion) for prompt, completion in rows]
    for batch in model.micro_batches(lengths, [prompt for prompt, _ in rows]):
        logprobs, _ = model.logprobs([rows[row] for row in batch])
        loss = -logprobs.sum() / tokens
        if torch.is_grad_enabled():
            model.backward(loss)
        total += loss.detach()
    return ranks.total(total).item()


def answer_only(chat: Chat, answer: str, tagged: bool = True) -> str:
    """A reference as a reply. References come with no reasoning, so the think block is empty."""
    thinks = chat.think and chat.can_think
    return "<think></think>" * thinks + (f"<answer>{answer}</answer>" if tagged else answer)
