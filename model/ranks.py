"""How work is divided among the processes that torchrun starts. One process is a world of one."""

import atexit
import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from tqdm import tqdm

from cli import UserError

_T = TypeVar("_T")
_TOLERATED_PADDING = 48  # tokens in a row; another pass would cost more
_PATIENCE = timedelta(hours=2)  # a rank may wait for another's long rollout or download


def rank() -> int:
    return int(os.environ.get("RANK", 0))


def count() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def local_count() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def host_memory() -> int:
    """This rank's share of the machine's bytes."""
    if not hasattr(os, "sysconf"):  # Windows
        return 2**62
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // local_count()


def _check_device(device: str) -> None:
    if device == "mps" and not torch.backends.mps.is_available():
        raise UserError("PyTorch sees no Apple GPU. Use --device cpu.")
    if device == "mps" and count() > 1:
        raise UserError("--device mps takes one process. Start it without torchrun.")
    gpus = torch.cuda.device_count()
    if device == "cuda" and gpus == 0:
        raise UserError("PyTorch sees no GPU. Use --device cpu, or install its CUDA build.")
    if device == "cuda" and local_count() > gpus:
        raise UserError(
            f"{local_count()} ranks cannot share this machine's {gpus} GPU(s). "
            f"Use --nproc_per_node={gpus}, or --device cpu."
        )


def start(device: str) -> None:
    """Claim this rank's GPU, if the device is "cuda", and join the other ranks."""
    _check_device(device)
    if device == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    if count() > 1 and not dist.is_initialized():
        backend = "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=_PATIENCE)
        atexit.register(_leave)


def _leave() -> None:
    """NCCL's destroy waits for the other ranks. After an error here they never come, and torchrun
    stops them only once this process has ended."""
    if hasattr(sys, "last_value"):  # Python sets it for an exception that nothing caught
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)
    dist.destroy_process_group()


@contextlib.contextmanager
def in_turn(if_: bool) -> Iterator[None]:
    """The ranks of a machine run the block one after another. It must hold no collective."""
    before = int(os.environ.get("LOCAL_RANK", 0))
    for _ in range(before if if_ else 0):
        barrier()
    yield
    for _ in range(local_count() - before if if_ else 0):
        barrier()


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Work as a world of one while the others wait."""
    place = {name: os.environ.pop(name) for name in ("RANK", "WORLD_SIZE") if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(place)


def gather(value: _T) -> list[_T]:
    """Every rank's value, in rank order, on every rank."""
    values: list[Any] = [value] * count()
    if count() > 1:
        dist.all_gather_object(values, value)
    return values


def barrier() -> None:
    gather(None)


def is_sharded(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "full_tensor")  # a DTensor, whose module takes a second to import


def whole(tensor: Any) -> torch.Tensor:
    """With the other ranks' shards, if there are any."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def local_part(tensor: Any) -> torch.Tensor:
    return (tensor.to_local() if is_sharded(tensor) else tensor).detach()


def total(tensor: torch.Tensor) -> torch.Tensor:
    """The sum over ranks, in place."""
    if count() > 1:
        dist.all_reduce(tensor)
    return tensor


def average_gradients(weights: Sequence[torch.Tensor]) -> None:
    """Over the ranks, in one collective, for weights of which each has a whole copy."""
    if count() > 1 and weights:
        mine = [torch.zeros_like(w) if w.grad is None else w.grad for w in weights]
        mean = total(torch.cat([gradient.flatten() for gradient in mine])).div_(count())
        for weight, part in zip(weights, mean.split([w.numel() for w in weights]), strict=True):
            weight.grad = part.view_as(weight)


def share(items: Sequence[_T]) -> Sequence[_T]:
    """This rank's run of the items. Neighbours stay together, as a group shares its prefill."""
    return items[len(items) * rank() // count() : len(items) * (rank() + 1) // count()]


def micro_batches(lengths: Sequence[int], budget: int) -> list[list[int]]:
    """This rank's rows, by index, in batches of at most `budget` tokens with their padding.

    Every rank passes the same lengths and gets as many batches as the others, some perhaps empty,
    because each pass through a sharded model is a collective. Too long a row is a batch by itself.
    """
    longest_first = sorted(range(len(lengths)), key=lambda row: -lengths[row])
    plans: list[list[list[int]]] = [[] for _ in range(count())]
    for place, row in enumerate(longest_first):
        plan = plans[place % count()]
        width = lengths[plan[-1][0]] if plan else 0
        is_much_shorter = width - lengths[row] > max(_TOLERATED_PADDING, width / 4)
        if not plan or is_much_shorter or (len(plan[-1]) + 1) * width > budget:
            plan.append([])
        plan[-1].append(row)
    return in_step(plans)


def in_step(plans: Sequence[list[list[int]]]) -> list[list[int]]:
    """This rank's batches out of every rank's, filled up with empty ones to the longest's count."""
    mine = plans[rank()]
    return mine + [[] for _ in range(max(map(len, plans)) - len(mine))]


def say(message: str) -> None:
    """Print once, whatever the number of ranks, and without breaking the progress bar."""
    if rank() == 0:
        with tqdm.external_write_mode():
            print(message, flush=True)
