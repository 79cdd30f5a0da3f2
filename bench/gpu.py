"""Everything that needs a GPU, offline, in named parts of under eight minutes each.

python bench/gpu.py                # all parts
python bench/gpu.py --report       # ten minutes at most, on 16 GB; writes a report for an issue
python bench/gpu.py tests graphs   # some
python bench/gpu.py --at-once 6    # whether it all works, sooner; the times are then of no use
python bench/gpu.py --rehearse     # the same commands at a tiny size, on any machine
"""

import argparse
import contextlib
import importlib.metadata
import os
import platform
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

_ROOT = Path(__file__).resolve().parent.parent
_QWEN3, _QWEN3_5 = "--random --model Qwen/Qwen3-0.6B", "--random --model Qwen/Qwen3.5-4B"
_DECODING = (
    "bench/sampling.py --prompts 128 --group-size 1 --context 1024 --fixed --median 129 --repeats 2"
)
_TINY = "--model tiny --repeats 1"
_BRIEF = "--steps 2 --eval-size 8"
_GPUS = torch.cuda.device_count() or 2

# name: (arguments to python, what a rehearsal adds to them)
_PARTS = {
    "tests": (
        "-m pytest -q tests/test_kernels.py tests/test_sampler.py tests/test_model.py "
        "-k 'not compiles and not real_weights'",
        "--collect-only",
    ),
    "graphs": (f"bench/graphs.py {_QWEN3}", _TINY),
    "graphs-qwen3.5": (f"bench/graphs.py {_QWEN3_5}", _TINY),
    "curve": ("bench/curve.py", _BRIEF),
    "curve-adapters": ("bench/curve.py --lora-rank 16 --lr 1e-3", _BRIEF),
    "torchrun": (
        f"-m torch.distributed.run --standalone --nproc_per_node={_GPUS} bench/curve.py",
        _BRIEF,
    ),
    "step": (f"bench/step.py {_QWEN3}", f"{_TINY} --tokens 8"),
    "step-adapters": (f"bench/step.py {_QWEN3} --lora-rank 16", f"{_TINY} --tokens 8"),
    "sampling": (f"bench/sampling.py {_QWEN3}", f"{_TINY} --median 4"),
    "decoding": (f"{_DECODING} {_QWEN3}", f"{_TINY} --context 20 --median 4"),
    "decoding-qwen3.5": (f"{_DECODING} {_QWEN3_5} --only ours", f"{_TINY} --context 20 --median 4"),
    "logprob": ("bench/logprob.py", "--repeats 1 --tokens 16"),
    "delta": ("bench/delta.py", "--repeats 1 --tokens 64"),
    "rollout": (f"bench/rollout.py {_QWEN3} --repeats 1 --batches 2", f"{_TINY} --median 8"),
    "ral-step": ("bench/full_step.py ral {Qwen/Qwen3-0.6B} {Qwen/Qwen3-1.7B}", "--median 8"),
    "ral-step-small": (
        "bench/full_step.py ral {Qwen/Qwen3-4B} {Qwen/Qwen3-4B} --preset small",
        "--median 8",
    ),
    "ral-step-quick": (
        "bench/full_step.py ral {Qwen/Qwen3-0.6B} {Qwen/Qwen3-0.6B} --preset quick",
        "--median 8",
    ),
    "recrit-step": ("bench/full_step.py recrit {Qwen/Qwen3.5-2B}", "--median 8"),
}
# For --report: sizes that fit a T4, with no package beyond the core's and pytest, and no toy.
_SHORT = {
    "graphs": "--repeats 1",
    "decoding": "--prompts 32 --only ours",
    "logprob": "--tokens 2048 --only ours eager",
    "ral-step-quick": "--median 64",
    "tests": "-x",
}
_REPORT, _REPORT_SECONDS = Path("gpu-report.md"), 600


class _Result(NamedTuple):
    passed: bool
    verdict: str
    output: str


def _run(name: str, flags: argparse.Namespace) -> _Result:
    command, smaller = _PARTS[name]
    limit = flags.limit
    if flags.report:
        command = f"{command} {_SHORT[name]}"
        limit = min(limit, max(0, flags.began + _REPORT_SECONDS - time.perf_counter()))
    if flags.rehearse:
        command = re.sub(r"{.*?}", "tiny", f"{command} {smaller}")
    words = shlex.split(command.replace("{", "").replace("}", ""))
    start, offline = time.perf_counter(), os.environ | {"HF_HUB_OFFLINE": "1"}
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            [sys.executable, "-u", *words], cwd=_ROOT, env=offline, stdout=log, stderr=log,
            start_new_session=True,
        )  # fmt: skip
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(limit)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # its contenders too, which hold the GPU
        passed, seconds = process.wait() == 0, time.perf_counter() - start
        ending = "passed" if passed else "OUT OF TIME" if seconds >= limit else "FAILED"
        log.seek(0)
        result = _Result(passed, f"{ending} in {seconds:.0f} s", log.read())
    print(
        f"== python {shlex.join(words)}\n{result.output}== {name}: {result.verdict}\n", flush=True
    )
    return result


def _report(results: dict[str, _Result], is_rehearsal: bool) -> str:
    """The card, the versions and the end of each part's output, without this machine's paths."""
    card = "no GPU"
    if torch.cuda.is_available():
        gpu = torch.cuda.get_device_properties(0)
        card = f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"
    installed = {d.name: d.version for d in importlib.metadata.distributions()}
    versions = [f"{name} {installed.get(name)}" for name in ("torch", "triton", "transformers")]
    lines = [card + ", a rehearsal" * is_rehearsal]
    lines.append(f"{platform.system()}, Python {platform.python_version()}, {', '.join(versions)}")
    for name, result in results.items():
        output = result.output.strip().splitlines()
        figures = [line for line in output if line.startswith("{")]  # a warning may follow them
        tail = (figures or output)[-1:] if result.passed else output[-12:]
        lines += ["", f"{name}: {result.verdict}", *(f"  {line[:400]}" for line in tail)]
    text = "\n".join(f"    {line}".rstrip() for line in lines)
    for folder, label in ((_ROOT, "."), (sys.prefix, "ENV"), (Path.home(), "~")):
        text = text.replace(f"{folder}{os.sep}", f"{label}{os.sep}")
    return f"`python bench/gpu.py --report`\n\n{text}\n"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(_PARTS))
    parser.add_argument("--rehearse", action="store_true", help="measures nothing of use")
    parser.add_argument("--at-once", type=int, default=1, help="parts that run side by side")
    parser.add_argument("--limit", type=int, default=470, help="seconds for a part")
    parser.add_argument("--report", action="store_true", help=f"a few parts, into {_REPORT}")
    parser.set_defaults(began=time.perf_counter())
    flags = parser.parse_args()
    if flags.report and flags.parts:
        parser.error("--report chooses its own parts.")
    if unknown := set(flags.parts) - set(_PARTS):
        parser.error(f"no part is called {unknown.pop()}. Choose from {', '.join(_PARTS)}.")
    if not torch.cuda.is_available() and not flags.rehearse:
        raise SystemExit("PyTorch sees no GPU, so nothing was measured. --rehearse needs none.")
    names = flags.parts or list(_SHORT if flags.report else _PARTS)
    with ThreadPoolExecutor(flags.at_once) as pool:
        results = dict(zip(names, pool.map(lambda name: _run(name, flags), names), strict=True))
    if flags.report:
        _REPORT.write_text(_report(results, flags.rehearse), encoding="utf-8")
        print(f"Wrote {_REPORT}. Paste it into an issue.")
    if failed := [name for name, result in results.items() if not result.passed]:
        raise SystemExit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
