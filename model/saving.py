"""Write a model as a Hugging Face folder, a file at a time, so that no whole copy is ever made."""

import contextlib
import copy
import ctypes
import json
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch import Tensor

from model import lora, ranks
from model.chat import Chat

FILE_BYTES = 600_000_000  # a file is closed once it holds this much
_PROCESSOR_FILES = (
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
)
_Weights = Iterable[tuple[str, Tensor]]


@torch.no_grad()
def save(lm: Any, chat: Chat, folder: Path, dtype: torch.dtype) -> None:
    """Laid out like the model that was loaded, with any adapters merged in. Rank 0 writes."""
    weights: _Weights = _whole_weights(lm)
    if ranks.rank() > 0:
        for _ in weights:  # gathering is a collective
            pass
        return
    with contextlib.suppress(AttributeError, OSError, TypeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)  # else freed activations still count, beside these files
    source = lm.name_or_path
    if is_part_of_vision_model(lm):
        lm, weights = _in_vision_model(source, weights)
    _write(lm, weights, Path(folder), dtype)
    chat.tokenizer.save_pretrained(folder)
    # A template may end a turn with another token than the one at which `generate` stops.
    stopping = Path(folder, "generation_config.json")
    settings = json.loads(stopping.read_bytes()) | {"eos_token_id": chat.stop_ids}
    settings.pop("_from_model_config", None)  # or transformers may take config.json's instead
    stopping.write_text(json.dumps(settings, indent=2) + "\n")
    for name in _PROCESSOR_FILES if hasattr(lm.config, "vision_config") else ():
        found = transformers.utils.cached_file(
            source, name, _raise_exceptions_for_missing_entries=False
        )
        if found:  # servers want them, even for text
            shutil.copyfile(found, Path(folder, name))


def _whole_weights(lm: Any) -> Iterator[tuple[str, Tensor]]:
    adapted = {f"{name}.weight": layer for name, layer in lora.adapted(lm).items()}
    for name, parameter in lm.named_parameters():
        if ".lora_" not in name:
            whole = ranks.whole(parameter)
            yield name, lora.merged(adapted[name], whole) if name in adapted else whole.detach()
    saved = lm.state_dict()
    yield from ((name, buffer) for name, buffer in lm.named_buffers() if name in saved)


def _write(lm: Any, weights: _Weights, folder: Path, dtype: torch.dtype) -> None:
    files: list[Path] = []
    held: dict[str, Tensor] = {}

    def flush() -> None:
        lm.save_pretrained(folder, state_dict=held)  # it gives tensors their names on the hub
        files.append((folder / "model.safetensors").rename(folder / f"part-{len(files)}"))
        held.clear()

    for name, weight in weights:
        if sum(tensor.nbytes for tensor in held.values()) >= FILE_BYTES:
            flush()
        held[name] = weight.to("cpu", dtype if weight.is_floating_point() else None)
    flush()

    index = folder / "model.safetensors.index.json"
    if len(files) == 1:
        files[0].rename(folder / "model.safetensors")
        index.unlink(missing_ok=True)
    else:
        size, places = sum(file.stat().st_size for file in files), dict[str, str]()
        for number, file in enumerate(files, 1):
            name = f"model-{number:05}-of-{len(files):05}.safetensors"
            with safe_open(file.rename(folder / name), "pt") as opened:
                places |= dict.fromkeys(opened.keys(), name)
        index.write_text(json.dumps({"metadata": {"total_size": size}, "weight_map": places}))
    config = copy.deepcopy(lm.config)
    for part in (config, *(getattr(config, name) for name in config.sub_configs)):
        if part is not None:
            part.dtype = dtype
    config.save_pretrained(folder)


def is_part_of_vision_model(lm: Any) -> bool:
    if lm.config.model_type != "qwen3_5_text" or not lm.name_or_path:
        return False
    return transformers.AutoConfig.from_pretrained(lm.name_or_path).model_type == "qwen3_5"


def _in_vision_model(source: str, weights: _Weights) -> tuple[Any, _Weights]:
    """On the hub, Qwen3.5 sits inside a vision model. Put it back, so that servers load it."""
    whole = transformers.AutoModelForImageTextToText.from_pretrained(source, dtype="auto")

    def joined() -> Iterator[tuple[str, Tensor]]:
        yield from ((n.replace("model.", "model.language_model.", 1), w) for n, w in weights)
        yield from whole.model.visual.named_parameters("model.visual")

    return whole, joined()
