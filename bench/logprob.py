"""The output head and token log-probs, forward and backward: time and peak memory.

Width 1,024, vocabulary 151,936. Memory is the peak above the inputs, gradients included.

    python bench/logprob.py
"""

import argparse
import functools
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import torch
import torch.nn.functional as F
from torch import Tensor

from bench import racing
from kernels import logprob

_WIDTH, _VOCABULARY = 1024, 151_936


def _ours(hidden: Tensor, head: Tensor, targets: Tensor) -> Tensor:
    return logprob.token_logprobs(hidden, head, targets)[0]


def _eager(hidden: Tensor, head: Tensor, targets: Tensor) -> Tensor:
    return -F.cross_entropy((hidden @ head.T).float(), targets, reduction="none")


def _liger(hidden: Tensor, head: Tensor, targets: Tensor) -> Tensor:
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    # Summed, its fastest form. It then makes the gradient in its forward pass.
    return -LigerFusedLinearCrossEntropyLoss(reduction="sum")(head, hidden, targets)


def _contend(clock: racing.Clock, flags: argparse.Namespace, name: str) -> None:
    function = (
        torch.compile(_eager)
        if name == "compiled"
        else {"ours": _ours, "eager": _eager, "Liger": _liger}[name]
    )
    with torch.device(racing.DEVICE):
        hidden = torch.randn(flags.tokens, _WIDTH, dtype=racing.DTYPE, requires_grad=True)
        head = torch.empty(_VOCABULARY, _WIDTH, dtype=racing.DTYPE).normal_(std=0.02)
        targets = torch.randint(_VOCABULARY, (flags.tokens,))
    head.requires_grad_()
    clock.leave_out_memory_so_far()
    while clock.start():
        torch.autograd.grad(function(hidden, head, targets).sum(), (hidden, head))
        clock.stop()


def _kernel_shares_of_copy_bandwidth() -> dict[str, float]:
    with torch.device("cuda"):
        logits = torch.randn(32768, 16384, dtype=torch.bfloat16)  # long enough to hide a launch
        targets, per_token = torch.zeros(32768, dtype=torch.long), torch.ones(32768, 4)
    forward = racing.best_time(lambda: logprob.summarise_triton(logits, targets, 1.0))
    backward = racing.best_time(lambda: logprob.gradient_triton(logits, targets, 1.0, per_token))
    one_pass = logits.nbytes / racing.bandwidth()
    return {
        "forward_share_of_copy": one_pass / forward,
        "backward_share_of_copy": 2 * one_pass / backward,
    }


def main() -> None:
    parser = racing.parser(__doc__)
    parser.add_argument("--tokens", type=int, default=8192)
    flags, on_gpu = parser.parse_args(), racing.DEVICE == "cuda"
    names = ["ours", "eager", *(["compiled", "Liger"] if on_gpu else [])]
    results = racing.race({name: functools.partial(_contend, name=name) for name in names}, flags)
    figures = _kernel_shares_of_copy_bandwidth() if on_gpu else {}
    if "eager" in results:
        figures["memory_share"] = results["ours"].peak_bytes / results["eager"].peak_bytes
    floor = 6 * flags.tokens * _WIDTH * _VOCABULARY / racing.matrix_rate(flags.cpu_seconds)
    racing.report(results, "ours", floor, **figures)


if __name__ == "__main__":
    main()
