"""Triton where it is installed (it has wheels for Linux only), and when to use it."""

import torch

try:
    import triton.language as tl
    from triton import jit, runtime
except ImportError:
    tl = None
    jit = staticmethod  # any decorator will do: the kernels are defined but never launched

__all__ = ["jit", "tl"]

DEVICES = {"cuda"}  # the tests add "cpu", to run the kernels in Triton's interpreter


def use_triton(tensor: torch.Tensor, allowed: bool) -> bool:
    return allowed and tl is not None and tensor.device.type in DEVICES


def start(device: torch.device, allowed: bool) -> None:
    """Load Triton's driver, so that a machine which cannot build it fails before any work."""
    if allowed and tl is not None and device.type == "cuda":
        runtime.driver.active.get_current_target()


def power_of_two(size: int) -> int:
    """The least power of two that holds `size`: Triton's tiles come in no other size."""
    return 1 << (size - 1).bit_length()
