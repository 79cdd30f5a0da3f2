"""Flags that leave others unfit, and what those become. Each change is a line of the log."""

from typing import Any

from model import TOYS, is_encoder
from run import presets

_ADAPTER_RATE = 10  # times full training's (Schulman et al., "LoRA Without Regret", 2025)


def changes(settings: Any, preset: dict[str, Any]) -> list[str]:
    """`preset` is the column that the settings were made from."""
    if settings.script == "recrit":
        lines = _of_a_baseline(settings) + _of_a_test(settings)
        return lines + _of_length(settings, preset) + _of_adapters(settings, preset)
    lines = _of_the_reward(settings, preset) + _of_length(settings, preset)
    return lines + _of_adapters(settings, preset) + _of_supervised(settings, preset)


def _of_a_baseline(settings: Any) -> list[str]:
    if settings.supervised:
        return settings.change("With --supervised", beta=0.0, planted_share=0.0)
    return settings.change("With one turn", planted_share=0.0) if settings.turns == 1 else []


def _of_a_test(settings: Any) -> list[str]:
    """A reply that is hurried, cut off or changed by chance says nothing about the model."""
    if not settings.eval_only:
        return []
    test: dict[str, Any] = {"brief": False, "max_thinking_tokens": 0, "planted": False}
    if not settings.given.keys() & {"top_k", "top_p"}:
        test["temperature"] = 0.0
    if settings.model not in TOYS:
        test["max_new_tokens"] = 4096
    return settings.change("For a test", **test)


def _of_the_reward(settings: Any, preset: dict[str, Any]) -> list[str]:
    lines = settings.change("With --reward-fn", reward="function") if settings.reward_fn else []
    if settings.judge_head == "likelihood" and not preset:  # its rewards are sharper
        lines += settings.change("For the likelihood head", lr=2.5e-4, judge_lr=1e-4)
    if preset.get("judge_model") != presets.ENCODER:
        return lines
    # An encoder knows only what it learns, has no likelihoods and reads no prompt.
    needs_another = settings.judge_head == "likelihood" or settings.judge_prompt
    if needs_another or settings.reward not in ("judge", "both"):
        unused = {"sameness": 0.0, "misfit": 0.0}
        lines += settings.change("With no encoder as the judge", judge_model=None, **unused)
    if settings.reward not in ("judge", "frozen"):
        plain = {"warm_start": 0, "judge_reward": "probability"}
        lines += settings.change(f"With --reward {settings.reward}", **plain)
    return lines


def _of_length(settings: Any, preset: dict[str, Any]) -> list[str]:
    if not settings.max_thinking_tokens or "max_new_tokens" not in preset:
        return []
    cap = settings.max_thinking_tokens * settings.max_new_tokens // preset["max_new_tokens"]
    return settings.change("In step with --max-new-tokens", max_thinking_tokens=cap)


def _of_adapters(settings: Any, preset: dict[str, Any]) -> list[str]:
    """A preset's rates suit its own rank. The user may have added adapters, or taken them away."""
    has_adapters = bool(settings.lora_rank)
    change = has_adapters - bool(preset.get("lora_rank"))
    powers = {name: change for name in ("lr", "warm_start_lr") if hasattr(settings, name)}
    # A toy preset's own judge is trained in full, even beside a generator with adapters.
    power = int(has_adapters) if settings.preset == "toy" else change
    if power and settings.judge not in (None, presets.ENCODER) and "judge_lr" not in settings.given:
        from run.planning.shapes import config_of

        if not is_encoder(config_of(settings.judge)):  # that is always trained in full
            powers["judge_lr"] = power
    rates = {
        n: float(f"{getattr(settings, n) * _ADAPTER_RATE**p:.6g}") for n, p in powers.items() if p
    }
    return settings.change("With adapters" if has_adapters else "With no adapters", **rates)


def _of_supervised(settings: Any, preset: dict[str, Any]) -> list[str]:
    if not settings.supervised:
        return []
    values = {"lr": settings.warm_start_lr, "warm_start": 0}
    if preset.get("judge_model") == presets.ENCODER:  # about as long as the game takes
        steps = preset["warm_start"] + 4 * preset["steps"]
        values |= {"prompts": 16, "steps": steps, "eval_every": steps // 2}
    return settings.change("With --supervised", **values)
