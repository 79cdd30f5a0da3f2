"""A text encoder, such as MiniLM: it turns texts into vectors and, with a small head, it judges.

A text's vector is the mean of its tokens' last states, at unit length. A text that is longer than
the encoder's context is read in several windows, so none is ever cut.
"""

from collections.abc import Sequence
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method
from torch.nn.functional import normalize

from model import Compute, UserError, files, ranks
from tools.writing.judge import HEAD_FILE

_MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
_MAX_UNKNOWN = 0.1  # of the characters in the texts
_BATCH = 16  # windows in one pass, of like length
# Adam moves each weight by about the learning rate. The head starts from nothing, and this gain
# lets it learn so many times faster than the encoder beneath it.
_HEAD_GAIN = 2500
_LENGTH_WEIGHT = 0.1  # of equal length in `sameness`, where equal meaning counts 1


class Encoder(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        with files.opening(name) as source:
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(
                source, trust_remote_code=False, split_special_tokens=True
            )
            self.lm = transformers.AutoModel.from_pretrained(
                source, use_safetensors=True, trust_remote_code=False, dtype=torch.float32
            )
        positions = self.lm.config.max_position_embeddings - 2  # RoBERTa's count starts at 2
        self._window = min(positions, self.tokenizer.model_max_length, 512)

    def check_reads(self, texts: Sequence[str], *flags: str) -> None:
        """Refuse texts that come out as unknown tokens: to the encoder, they are all alike."""
        texts = list(texts[:: len(texts) // 1000 + 1]) or [""]
        split = self.tokenizer(texts, return_offsets_mapping=True, verbose=False)
        unknown = sum(
            end - start
            for ids, spans in zip(split["input_ids"], split["offset_mapping"], strict=True)
            for token, (start, end) in zip(ids, spans, strict=True)
            if token == self.tokenizer.unk_token_id
        )
        if (share := unknown / max(1, sum(map(len, texts)))) > _MAX_UNKNOWN:
            raise UserError(
                f"{self.lm.name_or_path} cannot read these texts: {share:.0%} of their characters "
                "are unknown to it. Name an encoder that knows their language, as in "
                + " ".join(f"{flag} {_MULTILINGUAL}" for flag in flags)
            )

    def embed(self, texts: Sequence[str]) -> Tensor:
        """Unit vectors, [texts, width]."""
        sums = torch.zeros(len(texts), self.lm.config.hidden_size, device=self.lm.device)
        if not texts:
            return sums
        split = self.tokenizer(
            list(texts), truncation=True, max_length=self._window, return_overflowing_tokens=True
        )
        owners, windows = split["overflow_to_sample_mapping"], split["input_ids"]
        order = sorted(range(len(windows)), key=lambda window: len(windows[window]))
        for start in range(0, len(order), _BATCH):
            chosen = order[start : start + _BATCH]
            rows = [torch.tensor(windows[window], device=sums.device) for window in chosen]
            ids, real = (
                nn.utils.rnn.pad_sequence(part, batch_first=True)
                for part in (rows, [torch.ones_like(row) for row in rows])
            )
            states = self.lm(input_ids=ids, attention_mask=real).last_hidden_state
            texts_of = torch.tensor([owners[window] for window in chosen], device=sums.device)
            sums = sums.index_add(0, texts_of, (states * real[..., None]).sum(1))
        return normalize(sums)


class ScoringEncoder(Encoder):
    """The log-odds that an answer is a reference: a linear head on what the answer says, how long
    it is, and how well it fits its question. All ranks must call each method together."""

    def __init__(self, name: str, rows: Sequence[tuple[str, str]], compute: Compute) -> None:
        """`rows` are the task's (question, reference)."""
        super().__init__(name)
        questions, references = zip(*rows, strict=True)
        self.check_reads(references, "--judge-model", "--embedding-model")
        self.check_reads(questions, "--judge-model")
        self.compute, self.device = compute, torch.device(compute.device)
        saved = Path(name, HEAD_FILE)
        self.has_judged, lengths = saved.is_file(), _log_lengths(references)
        head = {
            "weight": torch.zeros(self.lm.config.hidden_size + 5),
            "usual_length": torch.stack([lengths.mean(), lengths.std(correction=0) + 0.05]),
        }
        head = load_file(saved) if self.has_judged else head
        self.head, self._usual_length = nn.Parameter(head["weight"]), head["usual_length"]
        for name, weight in self.lm.named_parameters():
            weight.requires_grad = not name.startswith(("embeddings.", "pooler."))
        ranks.start(compute.device)
        self.to(self.device)
        if ranks.count() > 1:
            mesh = init_device_mesh(compute.device, (ranks.count(),))
            fully_shard(self, mesh=mesh, reshard_after_forward=True)  # the average has no backward
            register_fsdp_forward_method(self, "sameness")

    def forward(self, rows: Sequence[tuple[str, str]]) -> Tensor:
        """[rows] log-odds, for (question, answer) rows."""
        questions, answers = zip(*rows or [("", "")], strict=True)  # an idle rank takes part too
        distinct = list(dict.fromkeys(questions))
        asked = self.embed(distinct)[[distinct.index(question) for question in questions]]
        said, length = self.embed(answers), self._length(answers)
        fit = 4 * (asked * said).sum(1)  # a cosine, brought to about the length's scale
        # With the squares, the head can prefer a middle to both ends.
        others = torch.stack([length, length**2 - 1, fit, fit**2 / 4, torch.ones_like(fit)], dim=1)
        return (torch.cat([said, others], dim=1) @ (_HEAD_GAIN * self.head))[: len(rows)]

    @torch.no_grad()
    def sameness(self, generated: Sequence[str], references: Sequence[str]) -> Tensor:
        """[generated]: how much more each answer is like the others than like the references."""
        texts, count = [*generated, *references], len(generated)
        said, length = self.embed(texts), self._length(texts)
        like_length = torch.exp(-((length[:count, None] - length) ** 2) / 2)
        likeness = said[:count] @ said.T + _LENGTH_WEIGHT * like_length  # [generated, texts]
        to_others = likeness[:, :count].fill_diagonal_(0).sum(1) / max(count - 1, 1)
        return to_others - likeness[:, count:].mean(1)

    def micro_batches(self, rows: Sequence[tuple[str, str]]) -> list[list[int]]:
        tokens = [len(answer) // 4 + 1 for _, answer in rows]  # near enough to balance the work
        return ranks.micro_batches(tokens, 4096)

    def backward(self, loss: Tensor) -> None:
        (loss * ranks.count()).backward()  # FSDP averages over ranks, where we need their sum

    def weights(self) -> dict[str, Tensor]:
        return {name: weight for name, weight in self.named_parameters() if weight.requires_grad}

    def save(self, folder: Path, _: object = None) -> None:
        """The encoder as a Hugging Face folder, with the head in a file beside it."""
        whole = {
            name.removeprefix("lm."): ranks.whole(w).cpu() for name, w in self.state_dict().items()
        }
        if ranks.rank() == 0:
            head = {"weight": whole.pop("head"), "usual_length": self._usual_length}
            self.lm.save_pretrained(folder, state_dict=whole)
            files.save_tokenizer(self.tokenizer, folder)
            save_file(head, folder / HEAD_FILE)

    def _length(self, texts: Sequence[str]) -> Tensor:
        """Log length, in the references' standard deviations from their mean."""
        mean, std = self._usual_length
        return ((_log_lengths(texts) - mean) / std).clamp(-4, 4).to(self.device)


def _log_lengths(texts: Sequence[str]) -> Tensor:
    return torch.tensor([1.0 + len(text) for text in texts]).log()
