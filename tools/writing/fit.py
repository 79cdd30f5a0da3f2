"""How well an answer fits its question, learnt from the references alone, with no label.

Each word of the question looks for its match in the answer, and each word of the answer for its
match in the question. A small network turns each word and its match into an objection, and the fit
is minus their sum. So every fact that is left out or made up costs something of its own.

It learns to rank a reference above three near misses: the reference of a question much like its own
(as in Reed et al. 2016), itself with a few words cut out, and itself where a few of the question's
words are hidden, so that it seems to make them up. The design is after Parikh et al. 2016, "A
Decomposable Attention Model for Natural Language Inference".
"""

import math
import random
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tools.writing.encoder import Encoder

_STEPS, _BATCH, _LR = 300, 16, 2e-3
_NEIGHBOURS = 10  # the questions that a near miss may be the answer to
_WIDTH = 64
_LONGEST = 256  # words of a text that it learns from; time and memory grow with their square
_SHARPNESS = 10  # of the softmax over cosines that picks a word's match

_Ids = list[int]


class Fit(nn.Module):
    """It uses the encoder's word vectors alone."""

    def __init__(self, encoder: Encoder, device: str, seed: int) -> None:
        super().__init__()
        self._tokenizer, words = encoder.tokenizer, encoder.lm.get_input_embeddings().weight
        self._words = F.layer_norm(words.detach(), words.shape[1:]).to(device)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.narrow = nn.Linear(words.shape[1], _WIDTH)
            self.nearby = nn.Conv1d(_WIDTH, _WIDTH, 5, padding=2)  # so that it sees a "not"
            self.objections = nn.ModuleList(
                nn.Sequential(nn.Linear(3 * _WIDTH + 1, _WIDTH), nn.GELU(), nn.Linear(_WIDTH, 1))
                for _side in ("question", "answer")
            )
        self.to(device)

    @torch.no_grad()
    def of(self, questions: Sequence[str], answers: Sequence[str]) -> Tensor:
        """[rows]. The difference between two answers' fits is the log-odds that one fits better."""
        rows = zip(self._ids(questions), self._ids(answers), strict=True)
        return torch.tensor([self([question], [answer]).item() for question, answer in rows])

    def repeats(self, answers: Sequence[str]) -> Tensor:
        """[answers]: how many of each one's runs of three tokens came before."""
        runs = [list(zip(ids, ids[1:], ids[2:], strict=False)) for ids in self._ids(answers)]
        return torch.tensor([len(each) - len(set(each)) for each in runs])

    def forward(
        self, questions: Sequence[_Ids], answers: Sequence[_Ids], hidden: Sequence[slice] = ()
    ) -> Tensor:
        """The first rows' answers can find no match in the `hidden` part of their question."""
        (q_words, asked, q_real), (a_words, said, a_real) = map(self._read, (questions, answers))
        # [rows, question's words, answer's words]. Half is unlearnt, so that new words match too.
        learnt = F.normalize(asked, dim=2) @ F.normalize(said, dim=2).mT
        cosines = (learnt + q_words @ a_words.mT / q_words.shape[2]) / 2
        to_answer = cosines.masked_fill(~a_real[:, None], -torch.inf)
        to_question = cosines.mT.masked_fill(~q_real[:, None], -torch.inf)
        for row, part in enumerate(hidden):
            to_question[row, :, part] = -torch.inf
        left_out = _objections(self.objections[0], asked, said, to_answer) * q_real
        made_up = _objections(self.objections[1], said, asked, to_question) * a_real
        return -left_out.sum(1) - made_up.sum(1)

    def learn(
        self, rows: Sequence[tuple[str, str]], rng: random.Random, epochs: float = math.inf
    ) -> None:
        """`rows` are (question, reference). It goes through them at most `epochs` times."""
        steps = math.ceil(min(_STEPS, epochs * len(rows) / _BATCH))
        rows = rng.sample(rows, min(len(rows), steps * _BATCH))
        sides = (self._ids(texts) for texts in zip(*rows, strict=True))
        questions, references = ([ids[:_LONGEST] for ids in side] for side in sides)
        neighbours = self._neighbours(questions)
        optimizer = torch.optim.AdamW(self.parameters())
        for step in range(steps):
            chosen = rng.choices(range(len(rows)), k=_BATCH)
            asked, real = [questions[row] for row in chosen], [references[row] for row in chosen]
            others = [references[rng.choice(neighbours[row] or [row])] for row in chosen]
            cut, hidden = [_cut(ids, rng) for ids in real], [_some_words(ids, rng) for ids in asked]
            fits = self(asked * 4, real + cut + others + real, hidden).view(4, _BATCH)
            makes_up, leaves_out, is_anothers = F.softplus(fits[:-1] - fits[-1]).mean(1)
            (makes_up + leaves_out + 2 * is_anothers).backward()
            optimizer.param_groups[0]["lr"] = _LR * min(1, 2 * (1 - step / steps))
            optimizer.step()
            optimizer.zero_grad()

    def _neighbours(self, questions: Sequence[_Ids]) -> list[list[int]]:
        """For each row, those whose questions are most like its own, and not the same."""
        means = torch.stack([self._words[ids].mean(0) for ids in questions]).cpu()
        vectors = F.normalize(means - means.mean(0))  # what all questions say tells nothing
        numbers: dict[tuple[int, ...], int] = {}
        kinds = torch.tensor([numbers.setdefault(tuple(ids), len(numbers)) for ids in questions])
        likeness = (vectors @ vectors.T).masked_fill(kinds[:, None] == kinds, -torch.inf)
        values, nearest = likeness.topk(min(_NEIGHBOURS, len(questions)))
        return [
            rows[found.isfinite()].tolist() for rows, found in zip(nearest, values, strict=True)
        ]

    def _ids(self, texts: Sequence[str]) -> list[_Ids]:
        return self._tokenizer(list(texts), verbose=False)["input_ids"]

    def _read(self, texts: Sequence[_Ids]) -> tuple[Tensor, Tensor, Tensor]:
        """[texts, words, ...]: word vectors, the same in context, and which are no padding."""
        rows = [torch.tensor(ids, device=self._words.device) for ids in texts]
        ids = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1)
        words, real = self._words[ids], ids >= 0
        states = self.narrow(words) * real[..., None]
        return words, states + self.nearby(F.gelu(states).mT).mT, real


def _objections(network: nn.Module, own: Tensor, other: Tensor, cosines: Tensor) -> Tensor:
    """[rows, own words], each above 0, and small at the start."""
    matches, closest = (_SHARPNESS * cosines).softmax(2) @ other, cosines.amax(2, keepdim=True)
    return F.softplus(network(torch.cat([own, matches, own * matches, 4 * closest], 2))[..., 0] - 2)


def _cut(ids: _Ids, rng: random.Random) -> _Ids:
    gap = _some_words(ids, rng)
    return ids[: gap.start] + ids[gap.stop :]


def _some_words(ids: _Ids, rng: random.Random) -> slice:
    """A run of up to a quarter of them. The mark that opens the text is never among them."""
    size = rng.randint(2, max(2, len(ids) // 4))
    start = rng.randint(1, max(1, len(ids) - 1 - size))
    return slice(start, start + size)
