"""ReCrit's presets. RAL's are with each task, in data/."""

from typing import Any

import model
from model import ranks

_ROOM_TO_THINK, _ROOM_TO_ANSWER = 4096, 512  # tokens in a reply, when a model is only tested


def presets(given: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """By name, under the flags that were `given`."""
    method = {"advantages": "scaled", "averaging": "sequence", "beta": 0.04, "tail": "carry"}
    full = {"critique_form": "full"}
    toy = {"steps": 200, "prompts": 8, "max_new_tokens": 48, "lr": 3.75e-4, "eval_every": 50}
    real = {
        "questions": "arc",
        "prompts": 8 * ranks.count(),
        "schedule": "cosine",
        "completion_ratio": 0.75,
    }
    pretrained = {"steps": 10, "prompts": 2, "max_new_tokens": 128, "lr": 2e-6, "eval_size": 64}
    small = {
        "model": "Qwen/Qwen3-1.7B",
        "lora_rank": 16,
        "max_new_tokens": 1024,
        "lr": 2e-5,
        "batch_tokens": 4096,
    }
    paper = {
        "model": "Qwen/Qwen3.5-4B",
        "max_new_tokens": 4096,
        "lr": 2e-6,
        "cache_tokens": 64 * 4096,
    }
    room = _room_for_a_test(given)
    return {
        "toy": method | toy | {"model": "toy"},
        # Laid over "toy" for a pretrained model: it needs gentler steps, and each costs more.
        "pretrained": pretrained | full | room,
        "small": method | real | small | full | room,
        "paper": method | real | paper | full | room,
    }


def _room_for_a_test(given: dict[str, Any]) -> dict[str, int]:
    """Training keeps replies short to save time. In a test, one that is cut off says nothing."""
    is_test = given.get("eval_only") or given.get("model_url")
    if not is_test or "max_new_tokens" in given or given.get("model") in model.TOYS:
        return {}
    # Where the model is not to be opened, it may think. The presets' own models do.
    if "model" not in given or any(map(given.get, ("model_url", "dry_run", "show_data"))):
        return {"max_new_tokens": _ROOM_TO_THINK}
    chat = model.load_chat(given["model"])
    thinks = chat.can_think and not given.get("no_think")
    return {"max_new_tokens": min(_ROOM_TO_THINK if thinks else _ROOM_TO_ANSWER, chat.context // 4)}
