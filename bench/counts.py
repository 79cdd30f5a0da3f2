"""What a GPU would launch and move, counted with no GPU, on tensors that hold no data.

A launch is a Triton kernel, or a PyTorch operation that is not a view or an allocation. Its bytes
are those of its inputs and outputs.

    python bench/counts.py
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import torch
import torch.nn.functional as F
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from bench import delta, meta, racing
from sampler import Sampler, SamplerSettings

_FREE = ("empty", "new_empty", "empty_like", "_unsafe_view")
_launched: list[int] = []  # the bytes of each launch


class _Counting(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = op(*args, **kwargs or {})
        if not op.is_view and op.overloadpacket.__name__ not in _FREE:
            _launch(args, out)
        return out


class _Kernel:
    def __getitem__(self, grid: object) -> Callable[..., None]:
        return _launch


def _launch(*tensors: Any, **_: Any) -> None:
    _launched.append(sum(t.nbytes for t in tree_leaves(tensors) if isinstance(t, torch.Tensor)))


def _count(work: Callable[[], object]) -> tuple[int, int]:
    _launched.clear()
    with _Counting():
        work()
    return len(_launched), sum(_launched)


def _decode_launches(name: str, triton: bool) -> int:
    lm = transformers.AutoModelForCausalLM.from_config(racing.config(name))
    engine = Sampler(
        lm, SamplerSettings(), stop_ids=[0], max_length=1024, max_batch=128,
        dtype=torch.bfloat16, device="meta", triton=triton,
    )  # fmt: skip
    slots = torch.zeros(128, dtype=torch.long)
    return _count(lambda: engine._decode(slots, 64))[0]


def main() -> None:
    meta.replace_kernels(lambda _: _Kernel())
    F.rms_norm = lambda x, *_: x.clone()  # type: ignore[assignment]  # one launch on CUDA
    figures: dict[str, Any] = {}
    with torch.device("meta"):
        print(f"{'launches in a decode step of 128':40}{'ours':>8}{'--no-triton':>14}")
        for name in ("Qwen/Qwen3-0.6B", "Qwen/Qwen3.5-4B"):
            figures[name], twins = (_decode_launches(name, triton) for triton in (True, False))
            print(f"{name:40}{figures[name]:8}{twins:14}")
        print(f"\n{'a DeltaNet layer, forward and backward':40}{'launches':>8}{'GB':>14}")
        for name in delta.CONTENDERS:
            figures[name] = launches, size = _count(delta.layer_pass(name, tokens=4096))
            print(f"{name:40}{launches:8}{size / 1e9:14.1f}")
    fewer = [
        theirs / ours for ours, theirs in zip(*map(figures.get, delta.CONTENDERS), strict=True)
    ]
    print(json.dumps({"ratio": min(fewer)} | figures))


if __name__ == "__main__":
    main()
