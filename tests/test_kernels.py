"""Each kernel and its twin against an independent oracle: on a GPU, or in Triton's interpreter."""

import math

import pytest
import torch
from helpers import DEVICE, random_lm, run
from torch.testing import assert_close
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

from kernels import attention, draw, logprob
from kernels.advantages import group_advantages
from kernels.delta import chunked_gated_delta, convolve_and_gate, gated_delta
from kernels.gate import silu_gate
from kernels.norm import add_and_norm
from kernels.rope import rotate_and_cache
from model import qwen3_5

# The interpreter's bf16 is broken, so there fp16 stands in for it.
HALF = torch.bfloat16 if DEVICE == "cuda" else torch.float16
TOLERANCES = {torch.float32: {"atol": 1e-4, "rtol": 1e-4}, HALF: {"atol": 0.05, "rtol": 0.03}}
both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, HALF])


@pytest.fixture(params=["twin", "triton"])
def triton(request):
    torch.manual_seed(0)
    if request.param == "triton":
        request.getfixturevalue("through_triton")
    with torch.device(DEVICE):
        yield request.param == "triton"


def on_logits(triton):
    if triton:
        return logprob.summarise_triton, logprob.gradient_triton
    return logprob.summarise_torch, logprob.gradient_torch


@both_dtypes
@pytest.mark.parametrize("entropy_weight", [0.0, 0.7])
def test_logprobs_entropy_and_gradients_match_autograd(triton, dtype, entropy_weight, monkeypatch):
    monkeypatch.setattr(logprob, "CPU_LOGITS", 1)  # five slices, the last one short
    monkeypatch.setattr(logprob, "GPU_LOGITS", 1)
    hidden = torch.randn(16, 5, dtype=dtype).T.requires_grad_()
    head = (0.3 * torch.randn(600, 16)).requires_grad_()
    targets = torch.tensor([0, 9, 255, 9, 256, 9, 599, 9, 300, 9])[::2]

    logp = (hidden.double() @ head.double().T / 0.6).log_softmax(1)
    expected = logp[range(5), targets], -(logp.exp() * logp).sum(1)
    actual = logprob.token_logprobs(hidden, head, targets, 0.6, triton=triton)

    assert_close(actual, expected, check_dtype=False, **TOLERANCES[dtype])
    # The gradient of a plain sum arrives with stride 0.
    gradients = [
        torch.autograd.grad(a.sum() + entropy_weight * b.sum(), (hidden, head))
        for a, b in (actual, expected)
    ]
    assert_close(*gradients, **TOLERANCES[dtype])


@pytest.mark.parametrize(
    ("row", "log_p", "entropy"),
    [
        ([-20.0] * 1000, -6.9078, 6.9078),
        ([0.0, 0.0, -math.inf], -0.6931, 0.6931),
        ([-math.inf] * 5000 + [0.0, 0.0] + [-math.inf] * 5000, -0.6931, 0.6931),
    ],
    ids=["all low", "one -inf", "blocks of -inf"],
)
def test_extreme_logits(triton, row, log_p, entropy):
    summarise, gradient = on_logits(triton)
    logits, target = torch.tensor([row]), torch.tensor([row.index(max(row))])
    log_sum, mean, picked = summarise(logits, target, 1.0)
    assert (picked - log_sum).item() == pytest.approx(log_p, abs=1e-4)
    assert (log_sum - mean).item() == pytest.approx(entropy, abs=1e-4)
    per_token = torch.stack([log_sum, log_sum - mean, torch.ones(1), torch.ones(1)], dim=1)
    expected = -logits.softmax(1)  # these entropies are at their maximum, so add nothing
    expected[0, target] += 1
    assert_close(gradient(logits, target, 1.0, per_token), expected, atol=1e-4, rtol=0)


def test_sliced_and_transposed_logits(triton):
    for logits in (torch.randn(6, 4500)[::2, 7:], torch.randn(70, 3).T):
        log_sum, _, picked = on_logits(triton)[0](logits, torch.tensor([0, 5, 69]), 1.0)
        assert_close(picked - log_sum, logits.log_softmax(1)[range(3), [0, 5, 69]])


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
def test_offsets_past_32_bits():
    logits = torch.randn(14_200, 151_936, dtype=torch.bfloat16, device=DEVICE)
    targets, last = torch.full((14_200,), 151_935, device=DEVICE), logits[-8:].clone()
    summary = logprob.summarise_triton(logits, targets, 1.0)
    assert_close(
        summary[:, -8:], logprob.summarise_torch(last, targets[-8:], 1.0), atol=1e-3, rtol=0
    )
    per_token = torch.cat([summary, summary[:1]]).T.contiguous()
    expected = logprob.gradient_torch(last, targets[-8:], 1.0, per_token[-8:])
    assert_close(logprob.gradient_triton(logits, targets, 1.0, per_token)[-8:], expected)


def test_no_tokens_give_zero_gradients(triton):
    hidden, head = torch.zeros(0, 8, requires_grad=True), torch.randn(9, 8, requires_grad=True)
    logprob.token_logprobs(hidden, head, torch.zeros(0).long(), triton=triton)[0].sum().backward()
    assert head.grad.eq(0).all()


@pytest.mark.parametrize("divide", [False, True])
def test_advantages_that_must_be_exactly_zero(triton, divide):
    for rewards in ([0.35] * 8, [0.35] * 7, [2.0], [math.nan] * 3, [math.nan, 0.1, math.nan]):
        assert group_advantages(torch.tensor([rewards]), divide, triton=triton).eq(0).all()


def test_a_floor_keeps_a_near_tie_small(triton):
    rewards = torch.tensor([[0.8] * 7 + [0.79975], [1.0] * 7 + [0.0]])
    floored = group_advantages(rewards, True, min_std=0.1, triton=triton)[:, -1]
    assert floored.tolist() == pytest.approx([-0.0021875, -2.4749], rel=1e-3)


def test_advantages(triton):
    rewards = torch.tensor([[1, 3, 2, math.nan]])
    assert group_advantages(rewards, False, triton=triton).tolist() == [[-1, 1, 0, 0]]
    rewards = torch.randn(6, 5).T
    expected = (rewards - rewards.mean(1, keepdim=True)) / rewards.std(1, keepdim=True)
    assert_close(group_advantages(rewards, True, triton=triton), expected)


@both_dtypes
@pytest.mark.parametrize("programs", [1, 16], ids=["whole", "split"])
@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(6, 2, 24), (1, 1, 64)])
def test_paged_attention(triton, dtype, programs, heads, kv_heads, dim, monkeypatch):
    if dtype != torch.float32 and heads > 1:  # the interpreter has no bf16 to reach tl.dot with
        monkeypatch.setattr(attention, "DOT_DTYPE", dtype)
    monkeypatch.setattr(attention, "PROGRAMS_WANTED", programs)
    monkeypatch.setattr(attention, "GATHERED_BYTES", 2**20 // programs**2)
    lengths, tables = torch.tensor([1, 16, 17, 150]), torch.randperm(40).view(4, 10)
    queries = torch.randn(4, heads, dim, dtype=dtype)
    keys, values = torch.randn(2, kv_heads, 40, 16, dim, dtype=dtype)
    actual = attention.paged_attention(queries, keys, values, tables, lengths, triton=triton)
    for row, length in enumerate(lengths.tolist()):
        for head in range(heads):
            k, v = (
                x[head * kv_heads // heads, tables[row]].view(-1, dim)[:length].float()
                for x in (keys, values)
            )
            expected = (k @ queries[row, head].float() / dim**0.5).softmax(0) @ v
            assert_close(actual[row, head].float(), expected, **TOLERANCES[dtype])


def test_the_twin_of_attention_gathers_a_bounded_part_of_the_cache(monkeypatch):
    """256 contexts of 4,096 tokens in Qwen3's shape: 2 GiB of keys."""
    gathered = []

    def attend(queries, keys, *_):
        gathered.append(keys.nbytes)
        return queries

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attend)
    with torch.device("meta"):
        queries, keys = torch.empty(256, 16, 128).half(), torch.empty(8, 999, 16, 128).half()
        tables = torch.empty(256, 256, dtype=torch.long)
        attention.paged_attention(queries, keys, keys, tables, tables[:, 0], triton=False)
    assert sum(gathered) == 2**31 and max(gathered) == 2**27


@both_dtypes
@pytest.mark.parametrize(("normed", "half"), [(False, 12), (True, 12), (True, 3)])
def test_rotate_and_cache(triton, dtype, normed, half):
    q, k, v = torch.randn(3, 16, 24, dtype=dtype).split([12, 2, 2], dim=1)
    q, angles, places = q[:, ::2], 6 * torch.rand(3, half), torch.tensor([7, 2, 4])
    norms = tuple(torch.randn(2, 24, dtype=dtype))
    keys, values = torch.zeros(2, 2, 9, 24, dtype=dtype)

    def expected(x, weight):  # RoPE as what it is: turning complex numbers
        x = (
            x.float() * (x.float().square().mean(2, keepdim=True) + 1e-6).rsqrt() * weight
            if normed
            else x.float()
        )
        turned = (
            torch.complex(x[..., :half], x[..., half : 2 * half])
            * torch.complex(angles.cos(), angles.sin())[:, None]
        )
        return torch.cat([turned.real, turned.imag, x[..., 2 * half :]], dim=2).to(dtype)

    out = rotate_and_cache(
        q,
        k,
        v,
        norms if normed else None,
        1e-6,
        angles.cos(),
        angles.sin(),
        keys,
        values,
        places,
        triton=triton,
    )
    assert_close(out, expected(q, norms[0]), **TOLERANCES[dtype])
    assert_close(keys[:, places].transpose(0, 1), expected(k, norms[1]), **TOLERANCES[dtype])
    assert values[:, places].transpose(0, 1).equal(v)
    assert keys[:, [0, 1, 3, 5, 6, 8]].eq(0).all()


@both_dtypes
@pytest.mark.parametrize("tokens", [1, 5])
def test_gated_delta_matches_transformers_chunked_form(triton, dtype, tokens):
    q, k, v = torch.randn(2, tokens, 208, dtype=dtype).split([24, 24, 160], dim=2)
    q, k, v = q.unflatten(2, (2, 12)), k.unflatten(2, (2, 12)), v.unflatten(2, (4, 40))
    log_decay, beta = -torch.rand(2, tokens, 4), torch.rand(2, tokens, 4)
    states, slots = torch.randn(4, 4, 12, 40), torch.tensor([3, 1])
    expected_states = states.clone()
    expected, expected_states[slots] = torch_chunk_gated_delta_rule(
        *(x.repeat_interleave(2, dim=2).float() for x in (q, k)),
        v.float(),
        g=log_decay,
        beta=beta,
        initial_state=states[slots],
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    actual = gated_delta(q, k, v, log_decay.exp(), beta, states, slots, triton=triton)
    assert_close(actual.float(), expected, **TOLERANCES[dtype])
    assert_close(states, expected_states, **TOLERANCES[dtype])


@pytest.mark.parametrize(("tokens", "fading"), [(1, 1), (150, 0.05), (70, 40)])
def test_the_chunked_delta_rule_and_its_gradients_match_autograd_token_by_token(tokens, fading):
    torch.manual_seed(0)
    with torch.device(DEVICE):
        q, k = torch.randn(2, 2, tokens, 2, 8) + 1  # keys that overlap make the solve matter
        v, (fade, beta) = torch.randn(2, tokens, 4, 6), torch.rand(2, 2, tokens, 4)
        inputs = [x.requires_grad_() for x in (q.clone(), k.clone(), v, -fading * fade, beta + 0)]
        state, outputs = torch.zeros(2, 4, 8, 6, dtype=torch.float64), []
    for q, k, v, log_decay, beta in zip(*(x.double().unbind(1) for x in inputs), strict=True):
        q, k = (torch.nn.functional.normalize(x, dim=2).repeat_interleave(2, 1) for x in (q, k))
        state = state * log_decay.exp()[..., None, None]
        write = beta[..., None] * (v - torch.einsum("bhk,bhkv->bhv", k, state))
        state = state + k[..., None] * write[..., None, :]
        outputs.append(torch.einsum("bhk,bhkv->bhv", q, state) / 8**0.5)
    with torch.autocast(DEVICE, torch.bfloat16):
        actual = chunked_gated_delta(*inputs)
    expected, weights = torch.stack(outputs, dim=1).float(), torch.randn_like(actual)
    assert_close(actual, expected, **TOLERANCES[torch.float32])
    gradients = [torch.autograd.grad((out * weights).sum(), inputs) for out in (actual, expected)]
    assert_close(*gradients, atol=3e-4, rtol=1e-3)


def test_qwen3_5_trains_through_the_chunked_form_with_transformers_gradients(monkeypatch):
    theirs, ours = (random_lm("qwen3_5").to(DEVICE) for _ in range(2))
    ids, calls = torch.randint(96, (2, 70), device=DEVICE), []
    qwen3_5.speed_up(ours)
    monkeypatch.setattr(
        qwen3_5, "chunked_gated_delta", lambda *x: calls.append(1) or chunked_gated_delta(*x)
    )
    for lm in (theirs, ours):
        lm(ids, labels=ids, use_cache=False).loss.backward()
    assert len(calls) == 2
    gradients = [[weight.grad for weight in lm.parameters()] for lm in (ours, theirs)]
    assert_close(*gradients, atol=2e-4, rtol=1e-2)


@both_dtypes
def test_add_and_norm(triton, dtype):
    x, update, weight = *torch.randn(2, 3, 24, dtype=dtype), torch.randn(24, dtype=dtype)
    total = x.float() + update
    expected = total / (total.square().mean(1, keepdim=True) + 0.1).sqrt() * weight
    for change in (update, None):
        out = add_and_norm(x, change, weight, 0.1, triton=triton)
        assert_close((x.float(), out.float()), (total, expected), **TOLERANCES[dtype])


@both_dtypes
def test_silu_gate(triton, dtype):
    gate, value = torch.randn(2, 2100, dtype=dtype)[:, 7:1107], torch.randn(2, 1100, dtype=dtype)
    expected = gate.float() / (1 + (-gate.float()).exp()) * value
    assert_close(silu_gate(gate, value, triton=triton).float(), expected, **TOLERANCES[dtype])


@both_dtypes
@pytest.mark.parametrize("width", [3, 4])
def test_convolve_and_gate(triton, dtype, width):
    qkv, b, a = torch.randn(2, 1, 606, dtype=dtype).split([600, 3, 3], dim=2)
    taps, (log_rate, dt_bias) = torch.randn(600, width, dtype=dtype), torch.randn(2, 3, dtype=dtype)
    history, slots = torch.randn(4, width - 1, 600, dtype=dtype), torch.tensor([3, 1])
    window, moved = torch.cat([history[slots], qkv], dim=1), history.clone()
    moved[slots] = window[:, 1:]
    mixed = torch.einsum("btc,ct->bc", window.float(), taps.float())[:, None]
    decay = (1 + (a.float() + dt_bias).exp()) ** -log_rate.float().exp()
    actual = convolve_and_gate(
        qkv, b, a, taps, log_rate, dt_bias, history, slots, None, triton=triton
    )
    expected = mixed * mixed.sigmoid(), decay, b.float().sigmoid()
    assert_close(actual, expected, check_dtype=False, **TOLERANCES[dtype])
    assert history.equal(moved)


@both_dtypes
@pytest.mark.parametrize("ids", [90, 70])
def test_draw_is_the_first_token_whose_cumulative_probability_reaches_the_noise(
    triton, dtype, ids, monkeypatch
):
    monkeypatch.setattr(draw, "GPU_SLICE", 32)
    monkeypatch.setattr(draw, "CPU_SLICE", 32)
    logits, noise = torch.randn(6, 90, dtype=dtype), torch.tensor([1e-7, 1, 0.2, 0.5, 0.7, 0.93])
    logits[0, :35], logits[1, 50:] = -math.inf, -math.inf
    z = logits.double() / 0.7
    expected = (z[:, :ids].softmax(1).cumsum(1) < noise[:, None].double() - 1e-12).sum(1)
    tokens, log_sum = draw.draw(logits, noise, 0.7, ids, triton=triton)
    assert tokens.tolist() == expected.tolist()
    assert_close(log_sum, z.logsumexp(1).float())


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_draw_from_nan_stays_in_range_and_tells(triton):
    tokens, log_sum = draw.draw(torch.full((1, 9), math.nan), torch.ones(1), 1.0, 7, triton=triton)
    assert 0 <= tokens.item() < 7 and log_sum.isnan().all()


def test_every_kernel_compiles_for_four_gpus_at_real_shapes():
    pytest.importorskip("triton")
    result = run("bench/compile.py", "--once", TRITON_INTERPRET="0")
    assert result.returncode == 0, result.stderr[-3000:]
    compiled = {tuple(line.split()[:2]) for line in result.stdout.splitlines()}
    kernels = "summarise gradient advantages attention merge rope delta norm gate convolution draw"
    targets = ("sm_75", "sm_80", "sm_89", "sm_90")
    assert compiled >= {(name, target) for name in kernels.split() for target in targets}
    on_a_t4 = {w[0]: w[5] for w in map(str.split, result.stdout.splitlines()) if w[1] == "sm_75"}
    assert (on_a_t4["attention"], on_a_t4["summarise"]) == ("fp16", "fp32")  # sampler, trainer
    spilled = [w[3] for w in map(str.split, result.stdout.splitlines()) if w[0] == "attention"]
    assert set(spilled) == {"0"}


@pytest.mark.parametrize(
    "imports",
    [
        "import kernels.logprob; from transformers import AutoTokenizer, Qwen3ForCausalLM",
        "import sys; sys.modules['triton'] = None; import model.decoder, kernels.logprob",
    ],
    ids=["ours first", "no triton"],  # this process has imported transformers first
)
@pytest.mark.slow
def test_imports(imports):
    result = run("-c", imports)
    assert result.returncode == 0, result.stderr[-3000:]
