"""How much memory and disk a run needs, worked out from the models' shapes."""

import shutil
from pathlib import Path
from typing import Any

import torch

from model import UserError, files, is_encoder, lora, ranks, trainer
from model.decoder import cache_values_per_token
from model.settings import (
    KNOWN_MEMORY,
    OWN_DECODER,
    SMALL_MODEL,
    default_batch_tokens,
    product_dtype,
    training_dtype,
)
from run.flags import Machine
from sampler import SMALL_CACHE_BYTES
from tools.planning.machine import GIB, find
from tools.planning.shapes import config_of, sizes

Plan = Any  # a script's Settings
_JUDGE_PROMPT_TOKENS = 128


def check(settings: Plan) -> None:
    """Refuse a model or a size that cannot work, and warn of one that will work badly."""
    if is_encoder(config_of(settings.model)):
        raise UserError(
            f"{settings.model} is an encoder, which cannot write. Name another --model."
        )
    hardware = find(settings.given)
    if (weights := sum(held(settings, hardware).values())) > hardware.memory:
        adapters = "" if settings.lora_rank or _is(settings, "eval_only") else "--lora-rank 16, "
        raise UserError(
            f"the weights and optimizer state alone need {weights / GIB:.0f} GiB on each rank, and "
            f"each has {hardware.memory / GIB:.0f} GiB. Use {adapters}smaller models, or more GPUs "
            "under torchrun. --dry-run shows what fits."
        )
    is_emulated = product_dtype(_dtype(hardware), hardware.device) != _dtype(hardware)
    trains_all = not (settings.lora_rank or _is(settings, "eval_only"))
    if hardware.dtype == "bfloat16" and is_emulated and trains_all:
        ranks.say("warning: this CPU lacks bfloat16, so --dtype float32 is many times faster.")
    out = Path(settings.out or "runs").expanduser().absolute()
    free = shutil.disk_usage(next(filter(Path.exists, [out, *out.parents]))).free
    if settings.resume is None and (size := sum(on_disk(settings).values())) > free:
        ranks.say(
            f"warning: the run's folder will take about {size / GIB:.1f} GiB, and its disk has "
            f"{free / GIB:.1f} free. Make room before the run ends."
        )


def held(plan: Plan, machine: Machine) -> dict[str, float]:
    """Bytes that a rank holds for weights."""
    trained, followers = _trained(plan), _followers(plan)
    # By model and whether it is sharded: roles with the same key share a copy.
    frozen: dict[tuple[str, bool], float] = {}
    if plan.lora_rank or _is(plan, "eval_only"):
        frozen[plan.model, False] = _frozen_bytes(plan.model, machine)
    elif _has_reference(plan) and not _is(plan, "warm_start"):
        frozen[plan.model, True] = _frozen_bytes(plan.model, machine) / machine.ranks
    judge = plan.models.get("judge_model")
    if judge and is_encoder(config_of(judge)):
        frozen[judge, True] = 4 * (sizes(judge).whole - trained.get("judge", 0)) / machine.ranks
    elif judge and (plan.lora_rank or "judge" not in trained or plan.judge_head == "likelihood"):
        spread = 1 if judge == plan.model else machine.ranks
        frozen[judge, judge != plan.model] = _frozen_bytes(judge, machine) / spread
    spread = 1 if plan.lora_rank else machine.ranks
    return {
        "trained weights, gradients and Adam": 16 * sum(trained.values()) / spread,
        "frozen and averaged weights": sum(frozen.values()) + 4 * followers / spread,
        "the sampler's own weights": _sampler_bytes(plan, machine),
    }


def needed(plan: Plan, machine: Machine, prompt_tokens: int | None = None) -> dict[str, float]:
    """Bytes on each rank at the peak, by use. `prompt_tokens` is the longest prompt's, if known.

    On a GPU this is the least that will do: a run puts what is left to use, for speed.
    """
    config, on_gpu = config_of(plan.model), machine.device == "cuda"
    sequences = min(256, max(32, -(-plan.prompts * plan.group_size // machine.ranks)))
    replies = plan.turns_in_context * plan.max_new_tokens
    prompt = min(prompt_tokens or plan.max_prompt_tokens, plan.max_prompt_tokens)
    value_bytes = product_dtype(_dtype(machine), machine.device).itemsize
    if machine.device == "cpu" and config.model_type in OWN_DECODER:
        value_bytes = 4  # our decoder's KV cache is fp32 there
    is_known, size = config.model_type in KNOWN_MEMORY, sizes(plan.model)
    values = cache_values_per_token(config) if is_known else 2 * size.layers * size.width
    per_token = value_bytes * values
    full = sequences * (plan.max_prompt_tokens + replies) * per_token
    cache = min(full, plan.cache_tokens * per_token if plan.cache_tokens else SMALL_CACHE_BYTES)
    cache = max(cache, (prompt + replies) * per_token)

    # The policy's rows and the judge's: the longest, and all that a rank has in a step.
    rows = plan.prompts * plan.group_size / machine.ranks
    passes = [0.0]
    if not _is(plan, "eval_only"):
        dtype = training_dtype(_dtype(machine))
        passes.append(_pass(plan, machine, plan.model, prompt + replies, rows, dtype))
    if (judge := plan.models.get("judge_model")) and not is_encoder(config_of(judge)):
        longest = prompt + plan.max_new_tokens + _JUDGE_PROMPT_TOKENS
        passes.append(_pass(plan, machine, judge, longest, 2 * rows, torch.float32))
    parts = held(plan, machine)
    parts["recurrent states"] = sequences * 4 * _state_values(config) * _linear_layers(config)
    if on_gpu:  # a large cache is given back while the models learn
        idle = cache if plan.cache_tokens else full
        parts["the KV cache, or one pass"] = max(
            cache, max(passes) + idle * (idle <= machine.memory / 16)
        )
        return parts | {"CUDA and its graphs": 1.25 * GIB, "NCCL": 1.5 * GIB * (machine.ranks > 1)}
    export = min(files.FILE_BYTES, exported_bytes(plan)) * bool(plan.lora_rank)
    return parts | {
        "the KV cache": cache,
        "one pass, or the export": max(*passes, export),
        "Python and PyTorch": 0.45 * GIB,
    }


def on_disk(plan: Plan) -> dict[str, float]:
    """Bytes in the run's folder at its largest: an old checkpoint goes after a new one is whole."""
    if _is(plan, "eval_only"):
        return {}
    copies = 4 * _followers(plan)
    if not plan.lora_rank and _has_reference(plan) and not _is(plan, "warm_start"):
        copies += 2 * sizes(plan.model).whole
    if (
        not plan.lora_rank
        and (judge := plan.models.get("judge_model"))
        and plan.judge_head == "likelihood"
    ):
        copies += 2 * sizes(judge).whole
    each, count = 12 * sum(_trained(plan).values()) + copies, plan.keep_checkpoints + 1
    return {
        f"{count} checkpoints": count * each,
        "exported models": exported_bytes(plan),
        "the best model": getattr(torch, plan.save_dtype).itemsize * sizes(plan.model).whole,
    }


def exported_bytes(plan: Plan) -> float:
    """Of model/, judge/ and adapter/."""
    if _is(plan, "eval_only"):
        return 0
    weights = sum(
        sizes(name).whole for name in (plan.model, plan.models.get("judge_model")) if name
    )
    adapters = plan.lora_rank * sizes(plan.model).adapters
    return getattr(torch, plan.save_dtype).itemsize * weights + 4 * adapters


def _is(plan: Plan, name: str) -> bool:
    """Whether a flag is set that only the full command lines have."""
    return bool(getattr(plan, name, False))


def _dtype(machine: Machine) -> torch.dtype:
    return getattr(torch, machine.dtype)


def _has_reference(plan: Plan) -> bool:
    return bool(plan.beta) and not _is(plan, "eval_only") and not _is(plan, "supervised")


def _trained(plan: Plan) -> dict[str, int]:
    """Weights that learn, by role."""
    roles = {
        "policy": plan.model,
        "judge": None
        if getattr(plan, "reward", None) == "frozen"
        else plan.models.get("judge_model"),
    }
    trained = {}
    for role, name in roles.items():
        if name and not _is(plan, "eval_only"):
            size = sizes(name)
            trained[role] = plan.lora_rank * size.adapters or size.whole
            if is_encoder(config_of(name)):
                trained[role] = 0 if plan.judge_head == "features" else size.whole - size.head
    return trained


def _followers(plan: Plan) -> int:
    """fp32 copies of trained weights: a judge's average, a reference after a warm start."""
    trained = _trained(plan)
    average = trained.get("judge", 0) * bool(plan.models.get("judge_model") and plan.judge_decay)
    return average + trained.get("policy", 0) * bool(
        _has_reference(plan) and _is(plan, "warm_start")
    )


def _frozen_bytes(name: str, machine: Machine) -> int:
    in_files, weights = config_of(name).dtype or torch.float32, sizes(name).whole
    return weights * lora.storage_dtype(_dtype(machine), in_files, weights).itemsize


def _sampler_bytes(plan: Plan, machine: Machine) -> float:
    size = sizes(plan.model)
    value_bytes = product_dtype(_dtype(machine), machine.device).itemsize
    # On a CPU, the matrices are also laid out anew for speed, and a tied head with them.
    is_packed = machine.device == "cpu"
    if not (plan.lora_rank or _is(plan, "eval_only")):
        return value_bytes * (
            size.whole
            + size.head
            * (is_packed and getattr(config_of(plan.model), "tie_word_embeddings", False))
        )
    is_small = size.whole <= SMALL_MODEL
    return value_bytes * (
        2 * plan.lora_rank * size.adapters + size.whole * (is_packed and is_small)
    )


def _pass(
    plan: Plan, machine: Machine, name: str, longest: int, rows: float, dtype: torch.dtype
) -> float:
    """One micro-batch, forward and backward."""
    config, size, frozen = (
        config_of(name),
        sizes(name),
        bool(plan.lora_rank or _is(plan, "eval_only")),
    )
    budget = plan.batch_tokens or default_batch_tokens(machine.device)
    tokens = int(max(longest, min(budget, rows * longest)))
    value_bytes = (product_dtype(dtype, machine.device) if frozen else dtype).itemsize
    layer = 3 * value_bytes * tokens * max(size.width, size.layer / size.width)  # roughly
    if is_known := config.model_type in KNOWN_MEMORY:
        layer = trainer.layer_bytes(config, size.layer, tokens, value_bytes, frozen)
    kept = size.layers if plan.gradient_checkpointing == "off" else 0
    if plan.gradient_checkpointing == "auto" and machine.device != "cuda" and is_known:
        kept = min(size.layers, int(trainer.cpu_room(size.whole, frozen) // layer))
    inputs = 4 * size.width * tokens * (size.layers - kept)
    # Backward frees the kept layers before it recomputes one, whose gradients add half as much.
    total = inputs + (max(kept, 1) + 0.5) * layer if not _is(plan, "eval_only") else layer / 2
    total += GIB / 2 * (machine.device == "cuda")  # a slice of the logits, or of a widened matrix
    if not frozen:
        total += 4 * size.head  # its gradient, before it is added to the sum so far
    if machine.ranks == 1 or (frozen and name == plan.model):
        return total
    if frozen:  # the layer at work, the next, and the buffer that it is gathered in
        return total + _frozen_bytes(name, machine) / size.whole * (3 * size.layer + size.head)
    # A gathered weight, its gradient, and 4 bytes to reduce that in fp32.
    return max(total + 2 * (2 * value_bytes + 4) * size.layer, (4 * value_bytes + 8) * size.head)


def _linear_layers(config: Any) -> int:
    return (
        config.layer_types.count("linear_attention") if config.model_type == "qwen3_5_text" else 0
    )


def _state_values(config: Any) -> int:
    if not _linear_layers(config):
        return 0
    return config.linear_num_value_heads * config.linear_key_head_dim * config.linear_value_head_dim
