"""The hardware that a run has, or that a dry run plans for, and the preset that suits it."""

import os
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import torch

from cli import UserError
from model import TOYS, Compute, ranks
from run import logs

GIB = 2**30
_LEAST_GIB = {"small": 20, "quick": 11, "toy": 0}  # a "12 GB" card offers a little over 11


class Machine(NamedTuple):
    device: str
    dtype: torch.dtype
    ranks: int
    room: float  # bytes that a rank has


def find(given: dict[str, Any]) -> Machine:
    """A GPU that is only planned for is taken to have bf16 and, unless told, 80 GB."""
    device, dtype = given.get("device", "auto"), given.get("dtype", "auto")
    is_named = given.get("gpu_memory") or given.get("gpus")
    if is_named and not given.get("dry_run"):
        raise UserError("--gpu-memory and --gpus only plan, so add --dry-run or leave them out.")
    if is_named and device in ("cpu", "mps"):
        raise UserError("--gpu-memory and --gpus plan for CUDA GPUs. Leave --device out.")
    if is_named or given.get("dry_run") and device == "cuda" and not torch.cuda.is_available():
        present = _room("cuda") if torch.cuda.is_available() else 79 * GIB
        room = (given.get("gpu_memory") or 0) * GIB or present
        precision = torch.bfloat16 if dtype == "auto" else getattr(torch, dtype)
        return Machine("cuda", precision, given.get("gpus") or ranks.count(), room)
    compute = Compute(device=device, dtype=dtype)
    if dtype == "auto" and "resume" in given:
        compute.dtype = _as_before(compute, logs.config(Path(given["out"])).get("dtype"))
    ranks.start(compute.device)
    room = min(ranks.gather(_room(compute.device)))  # all must choose alike
    return Machine(compute.device, getattr(torch, compute.dtype), ranks.count(), room)


def preset_for(machine: Machine, given: dict[str, Any]) -> tuple[str, str]:
    """The preset, and why. A larger card only makes a run longer: it never picks `paper`."""
    if given.get("preset"):
        return given["preset"], "as in the resumed run" if "resume" in given else "as asked"
    if given.get("model") in TOYS:
        return "toy", "as the model is the toy"
    if machine.device != "cuda":
        return "toy", "as no CUDA GPU is in use"
    preset = next(name for name, least in _LEAST_GIB.items() if machine.room >= least * GIB)
    other = "--preset paper has the paper's settings" if preset != "toy" else "others need 12 GB"
    return preset, f"for a GPU of {machine.room / GIB:.0f} GiB; {other}"


def unusable_gpu(given: dict[str, Any]) -> str | None:
    """Why PyTorch leaves an NVIDIA GPU idle, if it does so unasked."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    has_one = torch.cuda.device_count() or shutil.which("nvidia-smi")
    if (
        torch.cuda.is_available()
        or is_hidden
        or given.get("device", "auto") != "auto"
        or not has_one
    ):
        return None
    cause = (
        f"its build is for CUDA {torch.version.cuda}, and the driver is too old for that or not "
        "running. Update the driver, or install the build for the CUDA that nvidia-smi names"
        if torch.version.cuda
        else "this build of it has no CUDA. Install one that has"
    )
    return (
        f"warning: this machine has an NVIDIA driver, but PyTorch cannot use a GPU: {cause} "
        "(pytorch.org/get-started). This run goes on with the CPU, and a far smaller model."
    )


def _as_before(compute: Compute, had: str | None) -> str:
    """A run does not drop to 16 bits half way, unless it moves to a GPU with bf16."""
    has_moved_up = (compute.device, compute.dtype) == ("cuda", "bfloat16")
    return compute.dtype if compute.dtype == had or has_moved_up else "float32"


def _room(device: str) -> int:
    if device == "cuda":
        return torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
    return ranks.host_memory()
