import copy
import json
import random
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import transformers
from helpers import DEVICE, FAMILIES, SMOL, TINY, qwen_tokenizer, random_lm, uncached_logprobs
from torch.testing import assert_close

import model
import sampler
from model import UserError
from model.chat import Chat
from model.decoder import Decoder
from model.weights import Weights
from sampler import Pages, Sampler, SamplerSettings


def make(
    lm,
    max_batch=4,
    stop_ids=(),
    vocab_size=None,
    think_end_id=None,
    max_length=128,
    dtype=torch.float32,
    **settings,
):
    settings = SamplerSettings(**{"max_new_tokens": 20} | settings)
    return Sampler(
        lm,
        settings,
        stop_ids=stop_ids,
        max_length=max_length,
        max_batch=max_batch,
        vocab_size=vocab_size,
        think_end_id=think_end_id,
        dtype=dtype,
        device=DEVICE,
    )


def finish(engine, *prompts, seed=0):
    samples = [engine.add(prompt, (seed, index)) for index, prompt in enumerate(prompts)]
    while engine.busy:
        engine.step()
    return samples


@pytest.fixture
def latest(monkeypatch):
    """By class, the `Pages` and the `Weights` that were made last."""
    made = {}
    for kind in (Pages, Weights):

        def noting(self, *arguments, start=kind.__init__, **options):
            made[type(self)] = self
            start(self, *arguments, **options)

        monkeypatch.setattr(kind, "__init__", noting)
    return made


@pytest.fixture
def prefills(monkeypatch):
    """Of each prefill, the `contexts` that it is given and the number of tokens `computed`."""
    seen = SimpleNamespace(contexts=[], computed=[])
    prefill, linear = Decoder.prefill, Weights.linear

    def counting(self, x, name):
        seen.computed += [len(x)] if name.endswith("layers.0.mlp.down_proj") else []
        return linear(self, x, name)

    def watched(self, tokens, lengths, *others):
        seen.contexts.append([row[:n].tolist() for row, n in zip(tokens, lengths, strict=True)])
        with patch.object(Weights, "linear", counting):
            return prefill(self, tokens, lengths, *others)

    monkeypatch.setattr(Decoder, "prefill", watched)
    return seen


def decode_in_bursts(engine, steps):
    """As on a GPU. No setting makes a CPU do so."""
    engine._burst = steps


def with_adapters(lm, dtype="float32", size=0.02):
    policy = model.Model(lm, model.Compute(device=DEVICE, dtype=dtype, lora_rank=4))
    with torch.no_grad():
        for name, weight in policy.lm.named_parameters():
            if "lora_B" in name:
                weight.normal_(std=size)
    return policy


def trainers_logprobs(policy, samples):
    with torch.no_grad():
        return policy.logprobs([(s.prompt, s.tokens) for s in samples])[0].cpu()


def samplers_logprobs(samples):
    return torch.tensor([p for s in samples for p in s.logprobs])


def prompts_of(*lengths):
    """Equal lengths give equal prompts."""
    return [random.Random(length).choices(range(96), k=length) for length in lengths]


def generate(engine, prompts):
    return engine.generate(prompts, range(len(prompts)))


def assert_matches_transformers(lm, samples, temperature=1.0, atol=1e-4):
    for sample in samples:
        logprobs = uncached_logprobs(lm, sample.prompt, sample.tokens, temperature)
        expected = logprobs[range(len(sample.tokens)), sample.tokens]
        assert_close(torch.tensor(sample.logprobs), expected, atol=atol, rtol=0)


def fixed_logits(logits):
    """A real model whose logits are these, whatever it reads."""
    lm = random_lm("qwen3", vocab_size=len(logits), rms_norm_eps=1e-12)
    with torch.no_grad():
        for parameter in lm.parameters():
            parameter.zero_()
        lm.model.embed_tokens.weight.fill_(1)
        lm.model.norm.weight.fill_(1)
        lm.lm_head.weight[:, 0] = torch.tensor(logits)
    return lm


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("temperature", "top_k"), [(0.6, 0), (1.0, 5), (1.3, 0)])
def test_logprobs_match_transformers_and_the_trainer(family, temperature, top_k):
    lm = random_lm(family)
    engine = make(lm, temperature=temperature, top_k=top_k, stop_ids=range(6))
    samples = generate(engine, prompts_of(1, 2, 15, 15, 16, 16, 17, 17, 40, 3))
    assert_matches_transformers(lm, samples, temperature)
    trainer = model.Model(lm, model.Compute(dtype="float32"))
    logprobs, _ = trainer.logprobs([(s.prompt, s.tokens) for s in samples], temperature)
    assert logprobs.tolist() == pytest.approx([p for s in samples for p in s.logprobs], abs=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_packed_weights_change_nothing_and_are_refreshed(family, monkeypatch):
    monkeypatch.setattr("model.weights.SMALLEST_PACKED", 0)
    engine, lm = make(random_lm(family, seed=1)), random_lm(family)
    engine.refresh(lm)
    assert_matches_transformers(lm, generate(engine, prompts_of(2, 20)))


@pytest.mark.parametrize("family", FAMILIES)
def test_through_the_triton_kernels(family, through_triton, monkeypatch):
    monkeypatch.setattr("kernels.attention.PROGRAMS_WANTED", 8)
    lm = random_lm(family)
    assert_matches_transformers(lm, generate(make(lm, max_new_tokens=3), prompts_of(2, 4)))


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
@pytest.mark.parametrize("burst", [1, 8])
def test_a_small_cache_changes_nothing(family, burst, prefills, latest):
    lm, prompts = random_lm(family), prompts_of(15, 15, 16, 16, 17, 17, 1, 33)
    for temperature in (0.0, 1.0):
        roomy, cramped = (
            make(lm, temperature=temperature, max_new_tokens=40, cache_tokens=n, stop_ids=[7])
            for n in (None, 112)
        )
        decode_in_bursts(cramped, burst)
        prefills.contexts.clear()
        samples = generate(cramped, prompts)
        resumed = [c for contexts in prefills.contexts for c in contexts if c not in prompts]
        assert resumed, "the cache was meant to run out"
        assert sorted(latest[Pages].free) == list(range(1, 8))
        assert [s.tokens for s in samples] == [s.tokens for s in generate(roomy, prompts)]
        assert_matches_transformers(lm, samples)
        for s in samples if temperature == 0 else ():
            assert s.tokens == uncached_logprobs(lm, s.prompt, s.tokens).argmax(1).tolist()


def test_a_group_shares_one_prefill_and_its_blocks(prefills, latest):
    engine = make(random_lm("qwen3"), max_batch=8)
    for seed in range(8):
        engine.add(prompts_of(50)[0], seed)
    engine.step()
    assert prefills.contexts == [prompts_of(50)]
    assert latest[Pages].capacity - len(latest[Pages].free) == 3 + 8


def test_requests_come_and_go_while_others_run():
    lm = random_lm("qwen3_5")
    engine, prompts = make(lm, max_batch=2, max_new_tokens=30), prompts_of(5, 5, 9, 20)
    kept, running, waiting = (engine.add(prompt, seed) for seed, prompt in enumerate(prompts[:3]))
    finished = engine.step()
    engine.cancel(running)
    engine.cancel(waiting)
    late = engine.add(prompts[3], seed=3, max_new_tokens=1)
    while engine.busy:
        finished += engine.step()
    assert finished == [late, kept]
    assert (len(late.tokens), len(kept.tokens)) == (1, 30)
    assert_matches_transformers(lm, finished)


def test_draws_depend_on_the_seed_alone():
    engine, (prompt, other) = make(random_lm("llama")), prompts_of(6, 30)
    alone = engine.generate([prompt], [(1, 2)])[0]
    _, again, different = engine.generate([other, prompt, prompt], [5, (1, 2), (1, 3)])
    assert alone.tokens == again.tokens != different.tokens


def test_refresh_equals_a_new_sampler():
    engine, changed = make(random_lm("qwen3_5")), random_lm("qwen3_5", seed=1)
    before = generate(engine, prompts_of(20))[0]
    engine.refresh(changed)
    after = generate(engine, prompts_of(20))[0]
    assert before.logprobs != after.logprobs == generate(make(changed), prompts_of(20))[0].logprobs


def test_each_stop_id_stops_and_is_kept():
    samples = generate(make(fixed_logits([0.0] * 8), stop_ids=[0, 5], max_new_tokens=4), [[1]] * 60)
    assert {s.tokens[-1] for s in samples if s.stopped} == {0, 5}
    assert any(s.stopped and len(s.tokens) == 4 for s in samples), "a stop at the limit is no cut"
    for s in samples:
        assert not {0, 5} & set(s.tokens[:-1])
        assert s.stopped or (len(s.tokens) == 4 and s.tokens[-1] not in (0, 5))


@pytest.mark.parametrize("burst", [1, 8])
@pytest.mark.parametrize("stop", [["ab"], "aab", ["bca", "cab"], ["é"]], ids=str)
def test_a_completion_ends_with_the_token_that_completes_a_stop_string(stop, burst):
    tokenizer = qwen_tokenizer("qwen3")
    tokenizer.add_tokens(["bc"])  # "ab" can end inside this token, and "é" takes two tokens
    chat, lm = Chat(tokenizer, 512), random_lm("qwen3", vocab_size=len(tokenizer))
    lm.lm_head = torch.nn.Linear(TINY["hidden_size"], len(tokenizer))
    lm.lm_head.bias.data.fill_(-99)
    lm.lm_head.bias.data[
        [token for text in ("a", "b", "bc", "é") for token in chat.encode(text)]
    ] = 0
    settings, compute = (
        SamplerSettings(max_new_tokens=30),
        model.Compute(device=DEVICE, dtype="float32"),
    )
    free, stopping = (
        sampler.for_chat(lm, chat, settings, compute, 64, 12, strings) for strings in ((), stop)
    )
    decode_in_bursts(stopping, burst)
    wholes, samples = (engine.generate([[1, 2]] * 40, range(40)) for engine in (free, stopping))
    strings = [stop] if isinstance(stop, str) else stop
    for whole, sample in zip(wholes, samples, strict=True):
        texts = [tokenizer.decode(whole.tokens[:end]) for end in range(31)]
        ends = [end for end, text in enumerate(texts) if any(each in text for each in strings)]
        end = min(ends, default=30)
        assert (sample.tokens, sample.stopped) == (whole.tokens[:end], bool(ends))
        assert sample.logprobs == pytest.approx(whole.logprobs[:end], abs=1e-4)
    assert len({len(sample.tokens) % 8 for sample in samples if sample.stopped}) > 4
    assert stop != ["ab"] or any(chat.reply(sample.tokens).endswith("abc") for sample in samples)


def test_worked_logprob_ignores_top_k():
    sample = generate(make(fixed_logits([2.0, 1.0, 0.0, -1.0]), temperature=0.5, top_k=1), [[0]])[0]
    assert sample.tokens == [0] * 20
    assert sample.logprobs[0] == pytest.approx(-0.1451, abs=1e-4)


@pytest.mark.parametrize("temperature", [0.0, 1e-4, 1.0])
def test_an_id_past_the_tokenizer_is_never_drawn(temperature):
    engine = make(fixed_logits([0.0, 30.0, 0.0, 200.0]), vocab_size=3, temperature=temperature)
    assert generate(engine, [[0]])[0].tokens == [1] * 20


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0.1, 0.4, 0.05, 0.25, 0.2]),
        ({"top_k": 2}, [0, 0.4 / 0.65, 0, 0.25 / 0.65, 0]),
        ({"top_p": 0.7}, [0, 0.4 / 0.85, 0, 0.25 / 0.85, 0.2 / 0.85]),
        ({"top_k": 3, "top_p": 0.7}, [0, 0.4 / 0.65, 0, 0.25 / 0.65, 0]),
    ],
)
def test_frequencies_fit_the_distribution(settings, expected):
    lm = fixed_logits(torch.tensor([0.1, 0.4, 0.05, 0.25, 0.2]).log().tolist())
    samples = generate(make(lm, max_batch=200, max_new_tokens=50, **settings), [[0]] * 200)
    shares = torch.tensor([s.tokens for s in samples]).flatten().bincount(minlength=5) / 10_000
    assert shares.tolist() == pytest.approx(expected, abs=0.018)  # 3.6 standard errors
    assert shares.eq(0).tolist() == [share == 0 for share in expected]


def test_thinking_is_closed_at_the_cap():
    lm = random_lm("qwen3", vocab_size=12)
    samples = generate(make(lm, think_end_id=3, max_thinking_tokens=5), [[1, 2]] * 30)
    assert {s.forced for s in samples} == {None, 5}
    for s in samples:
        assert (s.forced is None) == (3 in s.tokens[:5])
        assert s.forced is None or s.tokens[5] == 3
    assert any(s.forced is None and s.tokens[5] != 3 for s in samples)
    assert_matches_transformers(lm, samples)


def test_what_can_never_fit_is_refused():
    lm = random_lm("qwen3")
    assert len(generate(make(lm), prompts_of(108))[0].tokens) == 20
    with pytest.raises(UserError, match="context of 128"):
        make(lm).add(prompts_of(109)[0], 0)
    assert len(generate(make(lm, cache_tokens=32), prompts_of(12))[0].tokens) == 20
    with pytest.raises(UserError, match="--cache-tokens to 33"):
        make(lm, cache_tokens=32).add(prompts_of(13)[0], 0)


class Replay:
    """Stands in for a CUDA graph: the same call on the same tensors, whatever the host holds."""

    def __init__(self, engine, size, table_width):
        self.slots = torch.zeros(size, dtype=torch.long, device=DEVICE)
        self.replay = lambda: engine._decode(self.slots, table_width)
        self.replay()


@pytest.mark.parametrize("graphs", [False, True])
def test_bursts_past_a_cut_off_end_at_every_place_in_a_block(graphs, latest):
    lm = random_lm("qwen3", num_hidden_layers=1)
    engine = make(lm, max_new_tokens=4, no_graphs=not graphs)
    decode_in_bursts(engine, 8)
    captured = []

    def capture(size):
        captured.append(Replay(engine, size, latest[Pages].tables.shape[1]))
        return captured[-1], captured[-1].slots

    engine._use_graphs, engine._capture = graphs, capture
    for length in range(8, 24):
        samples = generate(engine, prompts_of(length, 2, length))
        assert [len(s.tokens) for s in samples] == [4] * 3
        assert_matches_transformers(lm, samples)
    assert bool(captured) == graphs


@pytest.mark.parametrize(("family", "computed"), [("llama", 3 * 17), ("qwen3_5", 3 * 65)])
def test_a_next_turn_takes_the_blocks_of_the_last(family, computed, prefills):
    lm = random_lm(family)
    engine = make(lm)
    (first,) = finish(engine, *prompts_of(40))  # 59 tokens were fed, which fill 3 blocks
    prefills.computed.clear()
    counts, turns = prefills.computed, [first.prompt + first.tokens + [n] * 5 for n in range(3)]
    assert_matches_transformers(lm, finish(engine, *turns))
    assert counts == [computed]

    changed = random_lm(family, seed=1)
    engine.refresh(changed)
    assert_matches_transformers(changed, finish(engine, turns[0]))
    assert counts[1:] == [65]


def test_prompts_admitted_together_share_their_start_and_only_that(prefills):
    lm, (start, middle) = random_lm("qwen2"), (prompts_of(32)[0], prompts_of(16)[0])
    engine = make(lm, max_batch=5)
    counts, other_start = prefills.computed, start[:-1] + [start[-1] ^ 1]
    prompts = [start + middle + [1], start + [2], start, other_start + middle + [1]]
    assert_matches_transformers(lm, generate(engine, prompts))
    assert counts == [49 + 1 + 16 + 33]
    generate(engine, prompts)
    assert counts[1] == counts[0], "one call of `generate` owes nothing to another"


@pytest.mark.parametrize("burst", [1, 8])
def test_dialogues_in_a_cache_that_keeps_losing_their_blocks(burst, latest):
    lm, rng = random_lm("llama", num_hidden_layers=1), random.Random(0)
    engine, done = make(lm, cache_tokens=192, max_new_tokens=11, stop_ids=[3, 4]), []
    decode_in_bursts(engine, burst)
    for seed in range(6):
        engine.add(prompts_of(16)[0] + rng.choices(range(96), k=rng.randrange(20)), seed)
    while engine.busy:
        for sample in engine.step():
            done.append(sample)
            if len(history := sample.prompt + sample.tokens) < 70:
                engine.add(history + rng.choices(range(96), k=rng.randrange(9)), len(done))
    assert_matches_transformers(lm, done)
    assert sorted(latest[Pages].free) == list(range(1, 13))


def test_a_cancelled_reply_goes_on_under_new_weights():
    engine, changed = make(random_lm("qwen3")), random_lm("qwen3", seed=1)
    cut = engine.add(prompts_of(20)[0], 0)
    engine.step()
    engine.cancel(cut)
    engine.refresh(changed)
    whole, kept = engine.add(cut.prompt, 0), len(cut.tokens)
    whole.tokens, whole.logprobs = list(cut.tokens), list(cut.logprobs)
    finish(engine)
    assert (len(whole.tokens), whole.logprobs[:kept]) == (20, cut.logprobs)
    rest = whole.tokens[kept:], whole.logprobs[kept:]
    assert_matches_transformers(changed, [sampler.Sample(cut.prompt + cut.tokens, 0, 20, *rest)])


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
def test_a_large_cache_is_held_only_while_sampling():
    lm, large = random_lm("qwen3"), torch.cuda.get_device_properties().total_memory // 15
    lm.config.max_position_embeddings = length = large // (64 * 768)  # bytes a token
    engine = make(lm, max_batch=64, max_length=length)
    for _ in range(2):
        sample, idle = engine.add(prompts_of(20)[0], 0), torch.cuda.memory_reserved() - large / 2
        finish(engine)
        assert torch.cuda.memory_reserved() < idle
        assert_matches_transformers(lm, [sample])


OTHERS = {
    "mistral": transformers.MistralConfig(**TINY, sliding_window=8),
    "gemma3_text": transformers.Gemma3TextConfig(
        **TINY, head_dim=8, sliding_window=8, layer_types=["sliding_attention", "full_attention"]
    ),
    "phi3": transformers.Phi3Config(**TINY, pad_token_id=0, eos_token_id=1),
    "gpt2": transformers.GPT2Config(
        vocab_size=96, n_embd=32, n_layer=2, n_head=4, n_positions=60, initializer_range=0.2
    ),
    "qwen3_moe": transformers.Qwen3MoeConfig(
        **TINY, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16
    ),
    "mamba": transformers.MambaConfig(vocab_size=96, hidden_size=16, num_hidden_layers=2),
    "sliding": transformers.Qwen2Config(
        **TINY, use_sliding_window=True, sliding_window=8, max_window_layers=1
    ),
    "dynamic": transformers.LlamaConfig(
        **TINY, rope_parameters={"rope_type": "dynamic", "factor": 2.0}
    ),
}


def any_lm(name, seed=0):
    if name in FAMILIES:
        return random_lm(name, seed)
    torch.manual_seed(seed)
    return transformers.AutoModelForCausalLM.from_config(copy.deepcopy(OTHERS[name])).eval()


@pytest.mark.parametrize("name", OTHERS)
def test_other_architectures_sample_through_transformers_and_say_so(name, caplog):
    engine, lm = make(any_lm(name, seed=1), 6, stop_ids=range(9), max_new_tokens=10), any_lm(name)
    assert name in caplog.text and "slower" in caplog.text
    engine.refresh(lm)
    samples = generate(engine, prompts_of(1, 20, 20, 3, 17, 17, 50, 5, 6, 7, 8))
    assert len({len(sample.tokens) for sample in samples}) > 1
    assert_matches_transformers(lm, samples)


@pytest.mark.parametrize("name", [*FAMILIES, "gpt2", "phi3"])
def test_adapters_are_applied_over_the_trainers_own_weights(name, latest):
    policy = with_adapters(any_lm(name))
    engine = make(policy.lm, max_new_tokens=4)
    with torch.no_grad():
        for weight in policy.weights().values():
            weight.mul_(1.5)
    engine.refresh(policy.lm)
    samples = generate(engine, prompts_of(3, 20))
    assert_close(samplers_logprobs(samples), trainers_logprobs(policy, samples), atol=1e-4, rtol=0)
    frozen = {p.untyped_storage().data_ptr() for p in policy.lm.parameters()}
    for linear in latest[Weights].linears.values():
        assert {matrix.untyped_storage().data_ptr() for matrix in linear.matrices} <= frozen


@pytest.mark.parametrize("name", ["qwen3", "mistral"])
def test_16_bit_weights_are_widened_on_use(name, monkeypatch, latest):
    monkeypatch.setattr("model.weights.SMALL_MODEL", 0)
    monkeypatch.setattr("model.weights.SMALLEST_PACKED", 0)
    lm = any_lm(name).to(DEVICE).requires_grad_(False)
    for weight in lm.parameters():
        weight.data = weight.bfloat16()
    engine = make(lm, max_new_tokens=4)
    samples = generate(engine, prompts_of(3, 20))
    linears = latest[Weights].linears.values()
    assert {matrix.dtype for linear in linears for matrix in linear.matrices} == {torch.bfloat16}
    assert_matches_transformers(lm.float(), samples)


@pytest.mark.parametrize("packs", [False, True])
def test_an_update_too_small_to_merge_reaches_a_bfloat16_product(packs, monkeypatch):
    if packs and not model.settings.cpu_has_bfloat16():
        pytest.skip("oneDNN packs bf16 only where the CPU has it")
    monkeypatch.setattr("model.weights.SMALLEST_PACKED", 0)
    monkeypatch.setattr("model.settings.cpu_has_bfloat16", lambda: True)
    torch.manual_seed(0)
    layer = torch.nn.Linear(64, 64, False, DEVICE, torch.bfloat16).requires_grad_(False)
    layer.weight.uniform_(1, 2)
    layer.lora_A, layer.lora_B = torch.ones(1, 64).to(DEVICE), torch.ones(64, 1).to(DEVICE) / 1000
    layer.lora_scale = 1.0
    assert (layer.weight + layer.lora_B @ layer.lora_A).bfloat16().equal(layer.weight)
    weights = Weights(layer, torch.bfloat16, torch.device(DEVICE), {}, may_pack=packs)
    weights.refresh(layer)
    x = torch.rand(256, 64, dtype=torch.bfloat16, device=DEVICE)
    change = weights.linear(x, "").float() - layer(x).float()
    assert change.mean().item() == pytest.approx(64 * 0.5 / 1000, rel=0.15)


def test_float16_stays_close(monkeypatch, latest):
    monkeypatch.setattr("model.settings.product_dtype", lambda dtype, _: dtype)  # a CPU would widen
    lm = random_lm("qwen3_5")
    engine = make(lm, dtype=torch.float16, max_new_tokens=4)
    assert latest[Weights].dtype == torch.float16
    assert_matches_transformers(lm, generate(engine, prompts_of(3, 20)), atol=0.05)


def test_a_missing_c_compiler_points_to_no_triton(monkeypatch):
    def fail(*_):
        raise RuntimeError("Failed to find C compiler. Please specify via CC environment variable.")

    monkeypatch.setattr("model.decoder.start_triton", fail)
    with pytest.raises(UserError, match=r"(?s)C compiler.*--no-triton"):
        make(random_lm("qwen3"))


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
def test_a_decode_step_never_reads_from_the_device(family):
    """Tensors on the meta device hold no data, so any read that would break a CUDA graph raises."""
    settings = SamplerSettings(top_k=5, top_p=0.9, max_thinking_tokens=3)
    engine = Sampler(
        random_lm(family), settings, stop_ids=[1], max_length=64, think_end_id=2, device="meta"
    )
    engine._decode(torch.zeros(4, dtype=torch.long, device="meta"), table_width=4)
    with pytest.raises((RuntimeError, NotImplementedError), match="meta"):
        engine.step()  # which does read


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
@pytest.mark.parametrize("family", FAMILIES)
def test_graphed_decoding_equals_eager(family):
    lm, prompts = random_lm(family), prompts_of(*range(1, 24))
    graphed, eager = (
        generate(make(lm, max_batch=20, stop_ids=range(6), no_graphs=off), prompts)
        for off in (False, True)
    )
    assert [s.tokens for s in graphed] == [s.tokens for s in eager]


@pytest.mark.parametrize("template", ["qwen3_5_think", "qwen3_5_nothink"])
def test_qwen3_5_second_turns_in_reused_slots_under_the_real_templates(template):
    chat = Chat(qwen_tokenizer(template), context=512)
    lm = random_lm("qwen3_5", vocab_size=chat.vocab_size + 11)
    engine = make(
        lm, max_batch=2, stop_ids=chat.stop_ids, vocab_size=chat.vocab_size, max_length=256
    )
    questions = ["Why?", "Why?", "What is heavier, lead or gold?"]
    first = generate(engine, [chat.prompt(question) for question in questions])
    histories = [(q, chat.reply(s.tokens), "Sure?") for q, s in zip(questions, first, strict=True)]
    assert_matches_transformers(lm, first + generate(engine, [chat.prompt(*h) for h in histories]))


@pytest.mark.parametrize("name", [SMOL, "EleutherAI/pythia-70m", "openai-community/gpt2"])
def test_real_weights_greedy_equals_transformers(name, capsys):
    try:
        lm = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    question = "Name three metals, and a use of each."
    flags = "--temperature 0 --max-new-tokens 12 --dtype float32 --json"
    sampler.main(["--model", name, "--prompt", question, *flags.split()])
    row = json.loads(capsys.readouterr().out)
    ids = torch.tensor([row["prompt_ids"]])
    if name == SMOL:
        ids = transformers.AutoTokenizer.from_pretrained(name).apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
        )["input_ids"]
    expected = lm.generate(ids, do_sample=False, max_new_tokens=12)[0].tolist()
    assert row["prompt_ids"] + row["token_ids"] == expected
    sample = sampler.Sample(row["prompt_ids"], 0, 12, row["token_ids"], row["logprobs"])
    assert_matches_transformers(lm, [sample], atol=5e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_bfloat16_is_transformers_to_within_rounding(family, monkeypatch):
    """On a CPU the KV cache stays in fp32, so each layer crosses between the two."""
    monkeypatch.setattr("model.settings.cpu_has_bfloat16", lambda: True)
    lm = random_lm(family).to(DEVICE)
    prompts = [list(range(3, 3 + length)) for length in (2, 15, 33)]
    for sample in finish(make(lm, dtype=torch.bfloat16), *prompts):
        logprobs = uncached_logprobs(lm, sample.prompt, sample.tokens)
        expected = logprobs[range(len(sample.tokens)), sample.tokens]
        assert 1e-4 < (torch.tensor(sample.logprobs) - expected).abs().mean() < 0.1
