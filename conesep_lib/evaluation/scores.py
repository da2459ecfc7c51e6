"""How well a model retrieves, and how well it found the noise."""

from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor

from conesep_lib.composers import Composer
from conesep_lib.composers.features import Features
from conesep_lib.composers.inference import embed_images, embed_queries
from conesep_lib.datasets.base import Dataset, Queries, first_equal
from conesep_lib.evaluation.ranking import best_answers, best_matches, target_ranks
from conesep_lib.methods.base import Verdict
from conesep_lib.noise import NoiseRecord

__all__ = ["Retrieval", "Scores", "auroc", "detection"]


@dataclass(frozen=True)
class Scores:
    """In percent. Where a dataset has categories, `recall` is the mean over them."""

    score: float
    recall: dict[str, float]
    by_category: dict[str, dict[str, float]]

    @property
    def rsum(self) -> float:
        """The sum of the recalls. On pairs there are six, and this is the field's rSum, of at most 600."""
        return sum(self.recall.values())


class Retrieval:
    """One set of queries and its gallery, embedded by a composer."""

    def __init__(self, composer: Composer, features: Features, queries: Queries, exclude_reference: bool) -> None:
        self.queries = queries
        self.query_vectors = embed_queries(composer, features, queries.triplets)  # [Q, D]
        self.gallery_vectors = embed_images(composer, features.images, queries.gallery)  # [G, (T,) D]
        # One spare slot at the end, so that an absent image (-1) has no position (-1) either.
        position = torch.full((len(features.images) + 1,), -1)
        position[queries.gallery] = torch.arange(len(queries.gallery))
        self._labelled = self._targets = position[queries.triplets[:, 2]]
        if features.of_pairs:  # any image that is paired with the same text is right too
            self._text = first_equal(queries.triplets[:, 1].tolist())  # [Q] the first query with that text
            best = best_answers(self.query_vectors, self.gallery_vectors, self._text, self._labelled)
            self._targets = best[self._text]
        self._excluded = position[queries.triplets[:, 0]] if exclude_reference else None
        self._subsets = None if queries.subsets is None else position[queries.subsets]

    def ranks(self, in_subset: bool = False) -> Tensor:
        """Of each query's target, from 0: [Q]."""
        among = self._subsets if in_subset else None
        return target_ranks(self.query_vectors, self.gallery_vectors, self._targets, self._excluded, among)

    def text_ranks(self) -> Tensor:
        """For pairs, the other direction: where each captioned image ranks its best caption among all the texts."""
        firsts, text_of = self._text.unique(return_inverse=True)
        texts = self.query_vectors[firsts]
        best = best_answers(self.gallery_vectors, texts, self._labelled, text_of)
        return target_ranks(self.gallery_vectors, texts, best)[self._labelled.unique()]

    def best_images(self, count: int, in_subset: bool = False) -> Tensor:
        """Indices into the dataset's images, best first: [Q, count], -1 once the candidates run out."""
        among = self._subsets if in_subset else None
        positions, _ = best_matches(self.query_vectors, self.gallery_vectors, count, self._excluded, among)
        return self.queries.gallery[positions].masked_fill(positions < 0, -1)


def evaluate(composer: Composer, features: Features, dataset: Dataset) -> Scores:
    protocol = dataset.protocol
    if dataset.of_pairs:
        recall = pair_recalls(composer, features, dataset.evaluation[0], protocol.recall_at)
        return Scores(fmean(recall.values()), recall, {})
    by_category = {}
    for queries in dataset.evaluation:
        retrieval = Retrieval(composer, features, queries, protocol.exclude_reference)
        recall = _recalls("R", retrieval.ranks(), protocol.recall_at)
        if protocol.subset_recall_at:
            recall |= _recalls("Rsubset", retrieval.ranks(in_subset=True), protocol.subset_recall_at)
        by_category[queries.name] = recall
    mean = {name: fmean(category[name] for category in by_category.values()) for name in recall}
    return Scores(fmean(mean[name] for name in protocol.score_of), mean, by_category if len(by_category) > 1 else {})


def pair_recalls(composer: Composer, features: Features, pairs: Queries, cutoffs: tuple[int, ...]) -> dict[str, float]:
    """Each image ranks the different texts, and each pair's text ranks the gallery. Any right answer is a hit."""
    retrieval = Retrieval(composer, features, pairs, exclude_reference=False)
    to_text, to_image = retrieval.text_ranks(), retrieval.ranks()
    return _recalls("i2t R", to_text, cutoffs) | _recalls("t2i R", to_image, cutoffs)


def _recalls(name: str, ranks: Tensor, cutoffs: tuple[int, ...]) -> dict[str, float]:
    return {f"{name}@{cutoff}": 100 * int((ranks < cutoff).sum()) / len(ranks) for cutoff in cutoffs}


def auroc(trust: Tensor, clean: Tensor, wrong: Tensor) -> float | None:
    """The chance that a `clean` triplet is trusted more than a `wrong` one; None if either mask is empty."""
    from sklearn.metrics import roc_auc_score

    if not (clean.any() and wrong.any()):
        return None
    return float(roc_auc_score(clean[clean | wrong].numpy(), trust[clean | wrong].numpy()))


def detection(verdict: Verdict, record: NoiseRecord) -> dict[str, float | None]:
    """AUROC against all wrong triplets and against wrong texts, and the purity of the clean set."""
    clean, kept = record.is_clean, verdict.clean
    return {
        "auroc": auroc(verdict.trust, clean, ~clean),
        "hard_auroc": auroc(verdict.trust, clean, record.of_kind("text")),
        "purity": None if kept is None or not kept.any() or clean.all() else float(clean[kept].double().mean()),
    }
