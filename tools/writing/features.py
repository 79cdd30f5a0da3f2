"""What the feature judge reads of an answer. None of it says what is good: the judge learns that.

meaning    the encoder's embedding
spelling   which runs of three characters it holds, so case and spacing count
length     in characters, on a log scale
fit        to the prompt (fit.py)
echo       the share of the prompt's own words that it holds
repeats    the shares of its words, and of its runs of three, that came before
"""

import functools
import json
import math
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from data.task import fingerprint
from judge import Row
from model import files
from tools.writing import habits
from tools.writing.encoder import Encoder
from tools.writing.feature_judge import FILE, has_features
from tools.writing.fit import Fit
from tools.writing.recovery import BUCKETS, spelling

_MEASURES = "length", "fit", "echo", "repeats", "repeats"  # the term that each one belongs to
_MEASURED_ROWS = 500
_FIT_EPOCHS = 12
_LEAST_SPREAD = 0.05  # references may never repeat themselves, and have no spread to divide by
# The judge's weights are penalised alike, so a feature's scale is how readily it is believed.
_VECTOR_SCALE, _MEASURE_SCALE = 0.8, 0.5


class Features(nn.Module):
    """`name` is an encoder or a saved judge. `rows` are the task's (question, reference)."""

    def __init__(self, name: str, rows: Sequence[Row], device: str, seed: int) -> None:
        super().__init__()
        self.encoder = Encoder(name).requires_grad_(False)
        self.fits: Any = nn.ModuleList(Fit(self.encoder, device, seed) for _half in range(2))
        self.encoder.to(device)
        width = self.encoder.lm.config.hidden_size
        self.terms = ["meaning"] * width + ["spelling"] * BUCKETS + 2 * list(_MEASURES)
        self.weight = nn.Buffer(torch.zeros(len(self.terms) + 1))  # the judge's; the last is a bias
        # For each half of the prompts: the mean and the standard deviation of each measure.
        self.usual = nn.Buffer(torch.zeros(2, 2, len(_MEASURES)))
        self.of = functools.lru_cache(4096)(self._of)

        self.has_judged = has_features(name)
        if self.has_judged:
            self.load_state_dict(load_file(Path(name, FILE)), strict=False)
            self.template, self.has_fit = json.loads(Path(name, "judge.json").read_bytes())
        else:
            self._learn_references(rows, seed)

    def own_tensors(self) -> dict[str, Tensor]:
        """All but the encoder's, which never change."""
        return {n: t for n, t in self.state_dict().items() if not n.startswith("encoder.")}

    def save(self, folder: Path) -> None:
        """The encoder as a Hugging Face folder, with the rest in files beside it."""
        self.encoder.lm.save_pretrained(folder)
        files.save_tokenizer(self.encoder.tokenizer, folder)
        save_file({name: t.cpu() for name, t in self.own_tensors().items()}, folder / FILE)
        (folder / "judge.json").write_text(json.dumps([sorted(self.template), self.has_fit]))

    @torch.no_grad()
    def _of(self, question: str, answer: str) -> Tensor:
        """[terms + 1]. A measure enters twice, as how far it is above the references' mean and how
        far below, so the judge can learn that either too much or too little gives an answer away.
        """
        mean, spread = self.usual[_half(question)]
        z = ((self._measures(question, answer) - mean) / spread).clamp(-4, 4)
        vectors = self.encoder.embed([answer])[0].cpu(), spelling([answer])[0]
        sides = z.clamp(min=0), -z.clamp(max=0)
        return torch.cat(
            [_VECTOR_SCALE * torch.cat(vectors), _MEASURE_SCALE * torch.cat(sides), torch.ones(1)]
        )

    def _measures(self, question: str, answer: str) -> Tensor:
        fit = self.fits[_half(question)].of([question], [answer]).item() if self.has_fit else 0.0
        echo = habits.echo(question, answer, self.template)
        repeats = habits.repeats(answer, 1), habits.repeats(answer, 3)
        return torch.tensor([math.log1p(len(answer)), fit, echo, *repeats])

    def _learn_references(self, rows: Sequence[Row], seed: int) -> None:
        """Each half of the prompts is scored by a fit that has learnt from the other. One that knew
        a reference by heart would overrate it, and no answer could ever seem to fit too well."""
        questions, references = zip(*rows, strict=True)
        self.encoder.check_reads(references, "--judge-model", "--embedding-model")
        self.encoder.check_reads(questions, "--judge-model")
        self.template = habits.template_of(questions)
        halves = [[row for row in rows if _half(row[0]) == half] for half in range(2)]
        self.has_fit = all(len(dict(half)) > 1 for half in halves)  # a near miss needs two prompts
        for fit, others in zip(self.fits, reversed(halves), strict=True) if self.has_fit else ():
            fit.learn(others, random.Random(seed), _FIT_EPOCHS)
        for usual, half in zip(self.usual, halves, strict=True):
            some = list(half if self.has_fit else rows)
            some = some[:: math.ceil(len(some) / _MEASURED_ROWS)]
            measures = torch.stack([self._measures(*row) for row in some])
            usual[0], usual[1] = measures.mean(0), measures.std(0, correction=0) + _LEAST_SPREAD


def _half(question: str) -> int:
    return fingerprint(question)[-1] % 2
