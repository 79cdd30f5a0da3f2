"""What --dtype auto comes to, that a run keeps it, and the shortcuts on a CPU."""

import json
import platform
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from helpers import ROOT, lines, same_weights
from run_folders import FORMAT_1, parsed, quick

import model
import ral
import recrit
from model.weights import Weights
from run import flags as run_flags
from tools import export


@pytest.fixture
def cpu(monkeypatch):
    """Call it to say what the CPU has. Products are still widened, so any machine can run them."""

    def having(capability, bfloat16):
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
        monkeypatch.setattr(model.settings, "cpu_has_bfloat16", lambda: bfloat16)

    monkeypatch.setattr(model.settings, "product_dtype", lambda *_: torch.float32)
    return having


def dtype_of(*flags, script=ral):
    return parsed(script, "--device", "cpu", *flags).dtype


def on_a_gpu(monkeypatch, generation):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    card = SimpleNamespace(major=generation, total_memory=2**34)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(model.ranks, "start", lambda _: None)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)


@pytest.mark.parametrize(
    ("capability", "has_it", "expected"),
    [("AVX512", True, "bfloat16"), ("AVX512", False, "float32"), ("AVX2", True, "float32")],
)
def test_a_real_model_gets_bfloat16_where_a_cpu_gains_from_it(cpu, capability, has_it, expected):
    cpu(capability, has_it)
    assert dtype_of("--task", "nih") == expected
    assert dtype_of("--task", "nih", "--dtype", "float32") == "float32"
    assert dtype_of() == dtype_of(script=recrit) == "float32"  # the toy
    assert dtype_of("--dtype", "bfloat16") == "bfloat16"


@pytest.mark.parametrize(
    ("generation", "new", "resumed"),
    [(6, "float32", "float32"), (7, "float16", "float32"), (8, "bfloat16", "bfloat16")],
)
def test_each_gpu_gets_its_quickest_and_a_released_run_what_it_had(
    monkeypatch, generation, new, resumed
):
    on_a_gpu(monkeypatch, generation)
    assert run_flags.find_machine({}).dtype == new
    given = {"resume": "", "out": FORMAT_1 / "ral", "dtype": "auto"}
    assert run_flags.find_machine(given).dtype == resumed


def test_a_released_run_goes_on_in_float32_on_a_cpu_with_bfloat16(cpu, tmp_path):
    cpu("AVX512", True)
    run = shutil.copytree(FORMAT_1, tmp_path / "project") / "ral"
    assert dtype_of("--resume", run) == "float32"
    assert dtype_of("--resume", run, "--dtype", "bfloat16") == "bfloat16"


@pytest.mark.parametrize("had_it", [False, True])
def test_a_run_resumes_and_exports_in_its_own_precision(cpu, tmp_path, had_it):
    run, had = tmp_path / "run", "bfloat16" if had_it else "float32"
    cpu("AVX512", had_it)
    recrit.main(quick("recrit", run, "--lora-rank", 2, "--steps", 1))
    assert json.loads((run / "config.json").read_text())["dtype"] == had
    cpu("AVX512", True)
    assert dtype_of("--resume", run, script=recrit) == had
    cpu("AVX512", not had_it)
    export.main([str(run), "--out", str(tmp_path / "out")])
    assert same_weights(tmp_path / "out", run / "model")
    cpu("AVX2", False)
    assert dtype_of("--resume", run, script=recrit) == "float32"


@pytest.mark.parametrize("rank", [0, 2])
def test_float16_samples_with_no_widening_and_trains_in_float32(monkeypatch, tmp_path, rank):
    monkeypatch.setattr(model.settings, "product_dtype", lambda dtype, _: dtype)  # as on a GPU
    sampled, trained = set(), set()

    def linear(self, x, name, plain=Weights.linear):
        sampled.update([x.dtype, *(matrix.dtype for matrix in self.linears[name].matrices)])
        return plain(self, x, name)

    def token_logprobs(hidden, *rest, plain=model.trainer.token_logprobs, **options):
        trained.add(hidden.dtype)
        return plain(hidden, *rest, **options)

    monkeypatch.setattr(Weights, "linear", linear)
    monkeypatch.setattr(model.trainer, "token_logprobs", token_logprobs)
    recrit.main(quick("recrit", tmp_path, "--dtype", "float16", "--lora-rank", rank))
    assert sampled == {torch.float16} and trained == {torch.float32}
    gaps = [row["logprob_gap"] for row in lines(tmp_path) if "logprob_gap" in row]
    assert 1e-5 < max(gaps) < 0.005


@pytest.mark.skipif(platform.libc_ver() < ("glibc", "2.35"), reason="it limits the threshold")
def test_a_freed_tensors_pages_are_used_again():
    script = """
import resource, torch
from model import weights

def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(20):
        torch.ones(2**24)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

as_it_was = faults()
weights.keep_freed_memory()
faults()
assert faults() < as_it_was / 2
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
