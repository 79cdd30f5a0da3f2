"""The settings that every script shares: the hardware, and what to train and for how long."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch

TOYS = ("toy", "toy-large", "toy-v1", "toy-large-v1")  # stored runs began from the last two
SMALL_MODEL = 2**28  # parameters; up to here, an extra copy (1 GiB in fp32) is worth its speed

# Model families, by transformers' `model_type`. Any other family takes the slower, general paths.
OWN_DECODER = {"llama", "qwen2", "qwen3", "qwen3_5_text"}  # sampled by decoder.py
PACKABLE = {"llama", "qwen2", "qwen3", "qwen3_moe"}  # trained on packed sequences
KNOWN_MEMORY = OWN_DECODER | PACKABLE | {"mistral"}  # the config tells their activations' size
# Their logits are one matrix product, which other families go on to scale, cap or shift.
PLAIN_HEAD = KNOWN_MEMORY | {"phi3", "gemma3", "gemma3_text", "gpt2", "gpt_neox"}
# Their fused kernels read `out_proj.weight` directly, and would bypass an adapter on that layer.
STATE_SPACE = {"falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"}


class UserError(ValueError):
    """Bad input or a missing resource. The message names the cause and the remedy."""


def flag(default: Any, help: str, **limits: Any) -> Any:
    """A setting with its line of help. A subclass may give it another default, and keeps the rest.

    Limits: `choices`, `above`, `at_least`, `below`, `at_most`. `bare` is its value if given none,
    `opposite` is a flag that turns a switch off again, and one that `repeats` adds to its list.
    On resuming, a `fixed` one cannot change, and one that `reshapes` changes what is checkpointed.
    """
    return field(default=default, metadata={"help": help, **limits})


def column(table: Mapping[str, Sequence[Any]], heading: str) -> dict[str, Any]:
    """One column of a table of presets, whose first row holds the headings. "*" is any other."""
    (_, headings), *rows = table.items()
    place = headings.index(heading) if heading in headings else -1
    return {name: cells[place] for name, cells in rows}


@dataclass(frozen=True, kw_only=True)
class Compute:
    """Hardware."""

    device: str = flag(
        "auto", "auto: cuda if there is a GPU", choices=("auto", "cpu", "cuda", "mps")
    )
    dtype: str = flag(
        "auto",
        "of computation; auto: the quickest here. float16 only samples, and trains in float32",
        choices=("auto", "float32", "bfloat16", "float16"),
    )
    lora_rank: int = flag(
        0, "train LoRA adapters of this rank; 0: train every weight", at_least=0, fixed=True
    )
    adapt_all: bool = flag(False, "for runs of release 0.2: adapt state-space out_proj layers")
    save_dtype: str = flag(
        "float32",
        "of the exported model; 16 bits round most of a short run's gain away",
        choices=("float32", "bfloat16", "float16"),
    )
    batch_tokens: int | None = flag(
        None, "tokens in a micro-batch; without it, 8192 on cuda, else 768", at_least=1
    )
    gradient_checkpointing: str = flag(
        "auto",
        "recompute activations to save memory; auto: in as many layers as memory requires",
        choices=("auto", "on", "off"),
    )
    no_triton: bool = flag(False, "use the kernels' PyTorch reference code on cuda too")

    def __post_init__(self) -> None:
        if self.device == "auto":
            object.__setattr__(self, "device", "cuda" if torch.cuda.is_available() else "cpu")
        if self.dtype == "auto":
            object.__setattr__(self, "dtype", _quickest_dtype(self.device))


@dataclass(frozen=True, kw_only=True)
class RunSettings(Compute):
    """A training run. Each script's Settings gives some of these its own defaults."""

    script: ClassVar[str]
    paths: ClassVar[tuple[str, ...]] = ("model",)  # the settings that may name a file or a folder
    unsaved: ClassVar[tuple[str, ...]] = ("out", "resume")
    for_toys: ClassVar[dict[str, Any]] = {}  # what a toy model needs, whatever the preset

    model: str = flag("toy", "a hub id, a folder or `toy`", fixed=True)
    no_think: bool = flag(False, "turn the chat template's thinking off", opposite="--think")
    no_chat_template: bool = flag(False, "give a base model each prompt as plain text")
    steps: int | None = flag(None, "updates; without a number, three epochs", at_least=0)
    schedule: str = flag(
        "constant",
        "of the learning rate. linear: decay to 0; cosine: the same after 5% warm-up",
        choices=("constant", "linear", "cosine"),
    )
    prompts: int = flag(16, "in a step, over all ranks", at_least=1)
    max_prompt_tokens: int = flag(2048, "longer prompts are dropped, with a count", at_least=1)
    seed: int = flag(0, "of the data's order and of all sampling", at_least=0)
    out: str | None = flag(None, "the run's folder; without it, runs/SCRIPT-TIME-seedN")
    resume: str | None = flag(None, "continue the run here, in --out, or the latest", bare="")
    save_every: int = flag(100, "steps, or ten minutes; 0: only at the end", at_least=0)
    keep_checkpoints: int = flag(2, "older ones are deleted", at_least=1)
    eval_every: int = flag(100, "steps; 0: only at the start and the end", at_least=0)
    eval_size: int | None = flag(800, "rows of each held-out set, at most", at_least=1)
    given: dict[str, Any] = field(default_factory=dict, compare=False)  # typed, or resumed

    @property
    def models(self) -> dict[str, str]:
        """Those that the run loads, by their flags."""
        return {"model": self.model}

    @property
    def lora_rates(self) -> tuple[str, ...]:
        """The learning rates that are ten times as high with adapters."""
        return ("lr",)

    @property
    def turns_in_context(self) -> int:
        return 1

    def steps_for(self, rows: int) -> int:
        return math.ceil(3 * rows / self.prompts) if self.steps is None else self.steps

    def check(self) -> None:
        """Refuse settings that do not go together."""

    @classmethod
    def with_absolute_paths(cls, values: dict[str, Any]) -> dict[str, Any]:
        named = {n: values[n] for n in cls.paths if values.get(n) not in (None, *TOYS)}
        return values | {n: os.path.abspath(v) for n, v in named.items() if os.path.exists(v)}


def default_batch_tokens(device: str) -> int:
    return 8192 if device == "cuda" else 768


def training_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype == torch.float16 else dtype  # gradients underflow in fp16


def product_dtype(dtype: torch.dtype, device: torch.device | str) -> torch.dtype:
    """The dtype of matrix products. A CPU that only emulates bf16 is far quicker in fp32."""
    if torch.device(device).type != "cpu" or (dtype == torch.bfloat16 and cpu_has_bfloat16()):
        return dtype
    return torch.float32


def cpu_has_bfloat16() -> bool:
    features = torch.cpu.get_capabilities()
    if features.get("avx512_f"):
        return bool(features.get("avx512_bf16"))
    # oneDNN also computes in bf16 on recent Arm cores, and on Intel's with AVX-NE-CONVERT.
    has_it = features.get("bf16") or features.get("avx_ne_convert")
    return bool(has_it) and torch.backends.mkldnn.is_available()


def _quickest_dtype(device: str) -> str:
    if device == "cuda" and torch.cuda.is_available():
        generation = torch.cuda.get_device_properties(0).major  # a T4's is 7
        return "bfloat16" if generation >= 8 else "float16" if generation == 7 else "float32"
    # Other CPUs have bf16 too, but a gain has been measured only on these.
    has_avx512 = device == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return "bfloat16" if has_avx512 and cpu_has_bfloat16() else "float32"
