"""Measure writing with no verifier: how varied it is, and whether it keeps to the subject."""

import random
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from model import UserError

_MAX_REFERENCES = 500
_OUTLIERS = 0.05  # the share of the references themselves that falls outside their domain
_EPSILON = 1e-6  # for references that are all the same


class TextMeasures:
    """`model` is an encoder whose mean token is a text's embedding. It runs on the CPU.

    A figure that so few texts leave undefined is left out.
    """

    def __init__(self, references: Sequence[str], held_out: Sequence[str], model: str) -> None:
        self.encoder = load_encoder(model)
        self.encoder.check_reads(references, "--embedding-model")
        self._references, self._held_out = map(self._embed_some, (references, held_out))

    @torch.no_grad()
    def of_a_step(self, answers: Sequence[str], groups: Sequence[int]) -> dict[str, float]:
        """Answers of one group are to one question, and are not set against each other."""
        if len(set(groups)) < 2 or len(self._references) < 2:
            return {}
        vectors, apart = self.encoder.embed(answers), torch.tensor(groups)
        distance = mean_distance(vectors, self._references, apart)
        return {"diversity": diversity(vectors, apart), "embedding_distance": distance}

    @torch.no_grad()
    def of_held_out(self, answers: Sequence[str]) -> dict[str, float]:
        vectors, metrics = self.encoder.embed(answers), {}
        if len(vectors) > 1:
            metrics["diversity"] = diversity(vectors)
            if len(self._held_out) > 1:
                metrics["embedding_distance"] = mean_distance(vectors, self._held_out)
        if len(self._references) > 1:
            metrics["reference_diversity"] = diversity(self._references)
            if len(vectors):
                metrics["in_domain"] = in_domain(vectors, self._references)
        return metrics

    @torch.no_grad()
    def _embed_some(self, texts: Sequence[str]) -> Tensor:
        if len(texts) > _MAX_REFERENCES:
            texts = random.Random(0).sample(texts, _MAX_REFERENCES)
        return self.encoder.embed(texts)


def load_encoder(name: str) -> Any:
    from tools.writing.encoder import Encoder  # it loads transformers, which is slow

    try:
        return Encoder(name)
    except Exception as error:  # the network, the hub and the files each have their own kinds
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"{cause}\nName another --embedding-model, or train with no measure of diversity and "
            "domain: --embedding-model none."
        ) from None


def diversity(vectors: Tensor, groups: Tensor | None = None) -> float:
    """The mean cosine distance over pairs of unit vectors or, given [vectors] groups, over the
    pairs of different groups: answers to one question ought to be alike."""
    groups = torch.arange(len(vectors)) if groups is None else groups
    return 1 - (vectors @ vectors.T)[groups[:, None] != groups].mean().item()


def mean_distance(vectors: Tensor, references: Tensor, groups: Tensor | None = None) -> float:
    """The squared distance between the two means. No vector is paired with itself, so two samples
    of one source come to 0 on average, however small they are."""
    across = (vectors.mean(0) @ references.mean(0)).item()
    return 2 - diversity(vectors, groups) - diversity(references) - 2 * across


def in_domain(vectors: Tensor, references: Tensor) -> float:
    """The share that is as close to the references' centroid as all but their outliers are."""
    distances, own_distances = _distances_to_centroid(vectors.double(), references.double())
    threshold = own_distances.quantile(1 - _OUTLIERS) + _EPSILON
    return (distances <= threshold).double().mean().item()


def _distances_to_centroid(vectors: Tensor, references: Tensor) -> tuple[Tensor, Tensor]:
    """Squared Mahalanobis distances: of the vectors, and of each reference from all the others.

    Unlike a cosine, this forgives a step in a direction in which the references themselves vary.
    """
    count, width = references.shape
    centroid = references.mean(0)
    scatter = (references - centroid).T @ (references - centroid)  # [width, width]
    ridge = scatter.trace() / width + _EPSILON  # there are too few references for so many entries
    inverse = torch.linalg.inv(scatter + ridge * torch.eye(width))

    def distance(points: Tensor) -> Tensor:
        return ((points - centroid) @ inverse * (points - centroid)).sum(1)

    # A reference looks closer than new text can. Sherman-Morrison takes it out of its own fit.
    own, scale = distance(references), count / (count - 1)
    return distance(vectors), scale**2 * own / (1 - scale * own)
