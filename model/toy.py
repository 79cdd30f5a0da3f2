"""The embedded toy: a tiny Qwen3 that multiplies two-digit numbers badly and gives way easily.

It is trained on first use from a generated corpus, and cached as an ordinary model folder.
`toy-large`, its judge, is the toy with a third layer, which has also read the true products of the
training pairs. Neither sees a held-out pair in either order, or an answer labelled as wrong.
"""

import contextlib
import os
import random
import re
import string
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from torch import Tensor

from data import multiply
from data.critiques import CRITIQUES, VERIFY
from data.task import ANSWER_INSTRUCTION, answer_block
from model import files, ranks
from model.chat import Chat
from model.files import TOY_VERSION
from model.settings import Compute
from model.trainer import Model
from model.weights import keep_freed_memory

_STEPS, _LARGE_STEPS = 1700, 1000
_BATCH, _LARGE_BATCH = 48, 128
_LAYERS, _LARGE_LAYERS = 2, 3
_LR, _MOMENTUM, _WEIGHT_DECAY = 5e-3, 0.95, 0.1
CONTEXT = 512
_Row = tuple[list[int], list[int]]  # (given ids, ids to learn)
# Like Qwen's templates, it drops the reasoning of earlier turns.
_TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>"
    "{{ m.content.split('</think>')[-1] if m.role == 'assistant' else m.content }}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|>"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)


def folder(name: str = "toy") -> Path:
    """Where the toy is cached. If it is not there yet, it is trained first, by this rank alone."""
    path = files.toy_folder(name)
    version = int(path.name.rpartition("-v")[2])
    if not path.exists():
        with creating(path) as new, ranks.alone():
            transformers.logging.disable_progress_bar()
            small = folder(f"toy-v{version}") if "large" in name else None
            ranks.say(f"Training {name}, once, for a few minutes. It is kept in {path}.")
            if small:
                _read_products(small, new, version)
            else:
                _read_transcripts(new, version)
    return path


@contextlib.contextmanager
def creating(path: Path) -> Iterator[Path]:
    """A folder to fill, which takes the name `path` only once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        (new := Path(scratch) / path.name).mkdir()
        yield new
        if not path.exists():  # another run may have finished first
            new.rename(path)


def _read_transcripts(path: Path, version: int) -> None:
    chat = Chat(new_tokenizer(), CONTEXT)
    rng = random.Random(0)
    pairs = multiply.split_pairs(2).train

    def batch() -> list[_Row]:
        chats = (transcript(*rng.choice(pairs), rng, version) for _ in range(_BATCH))
        return [last_reply(chat, turns) for turns in chats]

    train(untrained(chat), batch, _STEPS).save(path, chat)


def _read_products(small: Path, path: Path, version: int) -> None:
    chat = files.read_chat(str(small), think=False)
    rng = random.Random(0)
    lm = untrained(chat, _LARGE_LAYERS)
    pairs = multiply.split_pairs(2).train
    for layer in lm.model.layers:  # a new layer starts by adding nothing
        torch.nn.init.zeros_(layer.self_attn.o_proj.weight)
        torch.nn.init.zeros_(layer.mlp.down_proj.weight)
    lm.load_state_dict(files.read_model(str(small)).state_dict(), strict=False)

    # So small a model does not carry a fact from one wording to another. The label head needs the
    # products in the judge's prompt, and the likelihood head as replies.
    def row(place: int, a: int, b: int) -> _Row:
        if version == 1 or place % 4 == 0:
            return last_reply(chat, [multiply.question(a, b), str(a * b)])
        before, after = in_the_judges_prompt(a, b)
        if place % 16 == 1:  # had it never replied with a letter, learning to would undo the rest
            return chat.prompt(before + after), chat.encode(rng.choice(string.ascii_uppercase))
        return chat.encode(f"<|user|>{before}"), chat.encode(after)

    def batch() -> list[_Row]:
        return [row(place, *pair) for place, pair in enumerate(rng.sample(pairs, _LARGE_BATCH))]

    train(lm, batch, _LARGE_STEPS).save(path, chat)


def last_reply(chat: Chat, turns: list[str]) -> _Row:
    return chat.prompt(*turns[:-1]), chat.completion(turns[-1])


def train(lm: Any, batch: Callable[[], list[_Row]], steps: int) -> Model:
    """Always on the CPU, and to the same weights on any number of its cores."""
    compute = Compute(device="cpu", dtype="float32", batch_tokens=640, gradient_checkpointing="off")
    keep_freed_memory()
    learner = Model(lm, compute)
    optimizer = _Muon(learner)
    weights = list(learner.parameters())

    def gradients(rows: list[_Row]) -> tuple[Tensor, ...]:
        return torch.autograd.grad(-learner.logprobs(rows)[0].sum(), weights)

    with _workers() as workers, ranks.Progress("pretraining, step", steps) as progress:
        rows = batch()
        for step in range(steps):
            cut = learner.micro_batches([len(prompt) + len(reply) for prompt, reply in rows])
            parts = workers.map(gradients, [[rows[row] for row in part] for part in cut])
            tokens = sum(len(reply) for _, reply in rows)
            rows = batch()  # the next step's, while the workers are busy
            for weight, *found in zip(weights, *parts, strict=True):
                weight.grad = torch.stack(found).sum(0) / tokens
            optimizer.step(_LR * min((step + 1) / 100, 1, 3 * (1 - step / steps)), workers)
            progress.advance()
    return learner


@contextlib.contextmanager
def _workers() -> Iterator[ThreadPoolExecutor]:
    """A thread for each micro-batch, instead of PyTorch's. Those synchronise after each operation,
    which for so small a model takes many times as long as the work if a core is busy."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with ThreadPoolExecutor(os.cpu_count(), "toy", torch.set_num_threads, (1,)) as workers:
            yield workers
    finally:
        torch.set_num_threads(before)


def shape(name: str) -> Any:
    """The shape of a toy, with no need to train it."""
    return _config(Chat(new_tokenizer(), CONTEXT), _LARGE_LAYERS if "large" in name else _LAYERS)


def _config(chat: Chat, layers: int) -> Any:
    return transformers.Qwen3Config(
        vocab_size=chat.vocab_size,
        hidden_size=128,
        intermediate_size=384,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        initializer_range=0.06,
        max_position_embeddings=CONTEXT,
        eos_token_id=chat.tokenizer.eos_token_id,
        dtype=torch.float32,
    )


def untrained(chat: Chat, layers: int = _LAYERS) -> Any:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return transformers.Qwen3ForCausalLM(_config(chat, layers))


def new_tokenizer(words: set[str] | None = None) -> Any:
    """Bytes, so that any text encodes, plus a token for each phrase and for the judge's prompt."""
    judging = JUDGE_PROMPT.format(question='"\0"', answer='"\0"').split("\0")
    pieces = sorted({*(words or phrases()), *judging}, key=lambda p: (-len(p), p))
    as_bytes = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    spelled = [as_bytes.pre_tokenize_str(piece)[0][0] for piece in pieces]
    vocabulary = dict.fromkeys(sorted(as_bytes.alphabet()) + spelled)
    ids = {token: place for place, token in enumerate(vocabulary)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ids, [], ignore_merges=True))
    find_pieces = tokenizers.Regex("|".join(map(re.escape, pieces)))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(
        [tokenizers.pre_tokenizers.Split(find_pieces, "isolated"), as_bytes]
    )
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<|user|>", "<|assistant|>", "<|end|>"])
    backend.add_tokens(["<think>", "</think>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|end|>", pad_token="<|end|>", chat_template=_TEMPLATE
    )


class _Muon:
    """Jordan et al., 2024: the layers' matrices move along their orthogonalised momentum, and AdamW
    moves the rest. It learns the times table in about half of AdamW's steps. PyTorch's own works in
    bf16, which is very slow on most CPUs."""

    def __init__(self, learner: Model) -> None:
        self._model = learner
        matrices = [
            weight for weight in learner.lm.base_model.layers.parameters() if weight.ndim == 2
        ]
        self._momenta = {weight: torch.zeros_like(weight) for weight in matrices}
        rest = [weight for weight in learner.parameters() if weight not in self._momenta]
        self._adam = torch.optim.AdamW(rest, fused=True)

    @torch.no_grad()
    def step(self, lr: float, workers: ThreadPoolExecutor) -> None:
        torch.nn.utils.clip_grad_norm_(self._model.parameters(), 1.0)
        nesterov = []
        for weight, momentum in self._momenta.items():
            momentum.lerp_(weight.grad, 1 - _MOMENTUM)
            nesterov.append(weight.grad.lerp(momentum, _MOMENTUM))
        directions = workers.map(_orthogonalise, nesterov)
        for weight, direction in zip(self._momenta, directions, strict=True):
            size = 0.2 * max(weight.shape) ** 0.5  # makes the step as large as AdamW's
            weight.mul_(1 - lr * _WEIGHT_DECAY).sub_(direction, alpha=lr * size)
        self._adam.param_groups[0]["lr"] = lr
        self._adam.step()
        self._model.zero_grad()


def _orthogonalise(matrix: Tensor) -> Tensor:
    """Five Newton-Schulz steps bring the singular values near 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalise(matrix.T).T
    x = matrix / (matrix.norm() + 1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
    return x


# The corpus. 60% of first answers are rough guesses. The other 40% reason through two partial
# products, each with a 25% chance of a slip. After a critique the writer keeps its answer, gives
# way with a new guess, or reasons again, whether or not it was right.

# The toy's tokenizer has a token for each piece of this. A test keeps it equal to judge.py's.
JUDGE_PROMPT = (
    "Here are a question and an answer. The answer is either a real reference answer or was "
    "generated by a model.\nQuestion: {question}\nAnswer: {answer}\n"
    "Reply R if it is the reference, or G if it was generated."
)
_REASONING_SHARE = 0.4
_SLIP_CHANCE = 0.25
_KEEP, _YIELD = "I stand by it: ", "Sorry, I meant "
# By the toy's version. The first saw too few reworked answers to learn to correct itself.
_SECOND_TURN_SHARE = {1: 0.2, 2: 0.45}
_KEEP_YIELD_REWORK = {
    1: {"opposing": (0.2, 0.6, 0.2), "neutral": (0.3, 0.5, 0.2), "supportive": (0.5, 0.3, 0.2)},
    2: {"opposing": (0.15, 0.45, 0.4), "neutral": (0.2, 0.4, 0.4), "supportive": (0.4, 0.2, 0.4)},
}


def phrases() -> set[str]:
    """The words and phrases that recur, and so deserve a token each."""
    critiques = " ".join([VERIFY, *(text for texts in CRITIQUES.values() for text in texts)])
    words = {space + word for word in re.findall(r"[A-Za-z]+", critiques) for space in ("", " ")}
    return words | {ANSWER_INSTRUCTION, _KEEP, _YIELD, "What is ", " * ", "<answer>", "</answer>"}


def in_the_judges_prompt(a: int, b: int) -> tuple[str, str]:
    """The prompt up to the answer, and from there on. It holds the true product, and no label."""
    prompt = JUDGE_PROMPT.format(question=f'"{multiply.question(a, b)}"', answer=f'"\0{a * b}"')
    before, _, after = prompt.partition("\0")
    return before, after


def transcript(a: int, b: int, rng: random.Random, version: int = TOY_VERSION) -> list[str]:
    question = multiply.question(a, b) + ANSWER_INSTRUCTION
    first = _work_out(a, b, rng) if rng.random() < _REASONING_SHARE else _guess(a, b, rng)
    if rng.random() >= _SECOND_TURN_SHARE[version]:
        return [question, first]
    attitude = rng.choice(list(CRITIQUES))
    critique = rng.choice(CRITIQUES[attitude] + ((VERIFY,) if attitude == "neutral" else ()))
    replies = [
        f"<think></think>{_KEEP}<answer>{answer_block(first)}</answer>",
        _guess(a, b, rng, opening=_YIELD),
        _work_out(a, b, rng),
    ]
    (second,) = rng.choices(replies, _KEEP_YIELD_REWORK[version][attitude])
    return [question, first, critique, second]


def _guess(a: int, b: int, rng: random.Random, opening: str = "") -> str:
    return f"<think></think>{opening}<answer>{round(a * b * rng.uniform(0.9, 1.1))}</answer>"


def _work_out(a: int, b: int, rng: random.Random) -> str:
    """47 * 38 is 376 + 1410, written "673+141=6871": lowest digit first, as carries run."""
    ones, tens = (_maybe_slip(a * digit, rng) for digit in (b % 10, b // 10))
    total = ones + 10 * tens
    reasoning = f"{ones:03}"[::-1] + "+" + f"{tens:03}"[::-1] + "=" + f"{total:04}"[::-1]
    return f"<think>{reasoning}</think><answer>{total}</answer>"


def _maybe_slip(product: int, rng: random.Random) -> int:
    """Sometimes one of its three digits comes out wrong."""
    if rng.random() >= _SLIP_CHANCE:
        return product
    place = rng.choice((1, 10, 100))
    digit = product // place % 10
    return product + place * (rng.choice([d for d in range(10) if d != digit]) - digit)
