"""How well a model retrieves, and how well it found the noise.

The gallery is ranked a few queries at a time, and ties go to the image that comes first in it (but see hit_chances).
Queries are [Q, D] and the gallery is [G, (T,) D]. Every other tensor holds positions in it, with -1 for none.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor

from conesep_lib.composers import Composer, embed_images, embed_queries
from conesep_lib.composers.features import Features
from conesep_lib.datasets.base import PAIR_PROTOCOL, Dataset, Protocol, Queries, first_equal
from conesep_lib.errors import ConeSepError
from conesep_lib.methods.base import Verdict
from conesep_lib.noise import NoiseRecord
from conesep_lib.similarity import cosines, paired_cosines

BLOCK = 2**22  # similarities held at once, or 128 queries' worth if that is more
TILE = 2048  # columns of a block that are counted at once, while they are in the processor's cache
NEVER = 2**31  # the rank of a target that is itself left out
FOLDS = "1K"  # the field's name for the mean over five folds of COCO's 5,000 test images


@dataclass(frozen=True)
class Scores:
    """A model's scores, in percent. `by_category` has the categories that `recall` averages, or COCO's FOLDS."""

    score: float
    recall: dict[str, float]
    by_category: dict[str, dict[str, float]]

    @property
    def rsum(self) -> float:
        """The sum of the recalls. On pairs there are six, and this is the field's rSum, of at most 600."""
        return sum(self.recall.values())


class Retrieval:
    """One set of queries and its gallery, embedded by a composer."""

    def __init__(self, composer: Composer, features: Features, queries: Queries, protocol: Protocol) -> None:
        self.queries = queries
        self.query_vectors = embed_queries(composer, features, queries.triplets)  # [Q, D]
        self.gallery_vectors = embed_images(composer, features.images, queries.gallery)  # [G, (T,) D]
        # One spare slot at the end, so that an absent image (-1) has no position (-1) either.
        position = torch.full((len(features.images) + 1,), -1)
        position[queries.gallery] = torch.arange(len(queries.gallery))
        self._labelled = position[queries.triplets[:, 2]]
        self._targets = self._labelled
        self._text = first_equal(queries.triplets[:, 1].tolist())  # [Q] the first query with that text
        if protocol.merges_texts:  # any image that is paired with the same text is right too
            best = best_answers(self.query_vectors, self.gallery_vectors, self._text, self._labelled)
            self._targets = best[self._text]
        self._excluded = position[queries.triplets[:, 0]] if protocol.exclude_reference else None
        self._subsets = None if queries.subsets is None else position[queries.subsets]

    def ranks(self, in_subset: bool = False) -> Tensor:
        """Return the rank of each query's target, counted from 0: [Q]."""
        among = self._subsets if in_subset else None
        return target_ranks(self.query_vectors, self.gallery_vectors, self._targets, self._excluded, among)

    def pair_recalls(self, protocol: Protocol) -> dict[str, float]:
        """Each captioned image ranks the texts, and each pair's text ranks the gallery. Any right answer is a hit."""
        texts, images, cutoffs = self.query_vectors, self.gallery_vectors, protocol.recall_at
        captioned, everyone = self._labelled.unique(), torch.arange(len(images))
        if protocol.keeps_copies:
            to_texts = hit_chances(images[captioned], texts, captioned, self._labelled, self._text, max(cutoffs))
            to_images = hit_chances(texts, images, self._labelled, everyone, everyone, max(cutoffs))
            ways = {"i2t": to_texts, "t2i": to_images}
            return {f"{way} R@{k}": 100 * float(hits[:, k - 1].mean()) for way, hits in ways.items() for k in cutoffs}
        firsts, text_of = self._text.unique(return_inverse=True)
        best = best_answers(images, texts[firsts], self._labelled, text_of)
        text_ranks = target_ranks(images, texts[firsts], best)[captioned]
        return _recalls("i2t R", text_ranks, cutoffs) | _recalls("t2i R", self.ranks(), cutoffs)

    def best_images(self, count: int, in_subset: bool = False) -> Tensor:
        """Return indices into the dataset's images, best first: [Q, count], -1 once the candidates run out."""
        among = self._subsets if in_subset else None
        positions, _ = best_matches(self.query_vectors, self.gallery_vectors, count, self._excluded, among)
        return self.queries.gallery[positions].masked_fill(positions < 0, -1)


def evaluate(composer: Composer, features: Features, dataset: Dataset) -> Scores:
    """Score a composer on the dataset's evaluation queries, by the dataset's protocol."""
    protocol = dataset.protocol
    if dataset.of_pairs:
        return pair_scores(composer, features, dataset.evaluation[0], protocol)
    by_category = {}
    for queries in dataset.evaluation:
        retrieval = Retrieval(composer, features, queries, protocol)
        recall = _recalls("R", retrieval.ranks(), protocol.recall_at)
        if protocol.subset_recall_at:
            recall |= _recalls("Rsubset", retrieval.ranks(in_subset=True), protocol.subset_recall_at)
        by_category[queries.name] = recall
    mean = _mean(list(by_category.values()))
    return Scores(fmean(mean[name] for name in protocol.score_of), mean, by_category if len(by_category) > 1 else {})


def pair_scores(composer: Composer, features: Features, pairs: Queries, protocol: Protocol = PAIR_PROTOCOL) -> Scores:
    """Score pairs in both directions. A benchmark of 5,000 images also gets the mean over five folds of them."""
    recall = Retrieval(composer, features, pairs, protocol).pair_recalls(protocol)
    by_category = {}
    if protocol.keeps_copies and len(pairs.gallery) == 5000:
        rows = pairs.triplets
        folds = [Queries(rows[torch.isin(rows[:, 2], images)], images) for images in pairs.gallery.chunk(5)]
        mean = _mean([pair_scores(composer, features, fold, protocol).recall for fold in folds])
        by_category[FOLDS] = mean | {"score": fmean(mean.values()), "rSum": sum(mean.values())}
    return Scores(fmean(recall.values()), recall, by_category)


def _mean(recalls: list[dict[str, float]]) -> dict[str, float]:
    return {name: fmean(each[name] for each in recalls) for name in recalls[0]}


def _recalls(name: str, ranks: Tensor, cutoffs: tuple[int, ...]) -> dict[str, float]:
    return {f"{name}@{cutoff}": 100 * int((ranks < cutoff).sum()) / len(ranks) for cutoff in cutoffs}


def auroc(trust: Tensor, clean: Tensor, wrong: Tensor) -> float | None:
    """Return the chance that a `clean` triplet is trusted more than a `wrong` one, or None if either mask is empty."""
    from sklearn.metrics import roc_auc_score

    if not (clean.any() and wrong.any()):
        return None
    return float(roc_auc_score(clean[clean | wrong].numpy(), trust[clean | wrong].numpy()))


def detection(verdict: Verdict, record: NoiseRecord) -> dict[str, float | None]:
    """Return the AUROC against all wrong triplets and against wrong texts, and the purity of the clean set."""
    clean = record.is_clean
    kept = verdict.clean
    return {
        "auroc": auroc(verdict.trust, clean, ~clean),
        "hard_auroc": auroc(verdict.trust, clean, record.of_kind("text")),
        "purity": None if kept is None or not kept.any() or clean.all() else float(clean[kept].double().mean()),
    }


def target_ranks(
    queries: Tensor, gallery: Tensor, targets: Tensor, excluded: Tensor | None = None, among: Tensor | None = None
) -> Tensor:
    """Count the images that come before each query's target, [Q]. That needs no sort.

    `excluded` [Q] is left out of each ranking; with `among` [Q, M], only those images compete.
    """
    ranks = []
    positions = torch.arange(len(gallery), device=gallery.device).float()
    for rows, scores in _scores(queries, gallery, excluded, among):
        target = targets[rows, None].to(scores.device)
        own = scores.gather(1, target)  # [q, 1]
        before = own.new_zeros(len(own))
        for tile, tile_positions in zip(scores.split(TILE, dim=1), positions.split(TILE), strict=True):
            # All in floats, which a CPU handles several times faster than booleans.
            earlier = (target.float() - tile_positions).clamp_(0, 1)
            versus = tile.sub_(own).sign_()  # 1 if better than the target, 0 if tied, -1 if worse
            before += versus.add_(earlier).clamp_(0, 1).sum(1)
        ranks.append(before.long().masked_fill_(own[:, 0] == -math.inf, NEVER))
    return torch.cat(ranks).cpu()


def hit_chances(queries: Tensor, gallery: Tensor, wanted: Tensor, owners: Tensor, copies: Tensor, top: int) -> Tensor:
    """Give the chance of a right answer among the first 1 to `top`, over all orders of tied answers: [Q, top].

    Answer g is right for query q if `owners[g] == wanted[q]`. It takes the similarity of answer `copies[g]`, so that
    rounding never parts equal answers.
    """
    chances = []
    for rows, scores in _scores(queries, gallery, None, None):
        scores, right = scores.cpu()[:, copies], wanted[rows, None] == owners  # [q, G] each
        best = scores.masked_fill(~right, -math.inf).amax(1, keepdim=True)
        tied = (scores == best).sum(1, keepdim=True)
        tied_right = ((scores == best) & right).sum(1, keepdim=True).double()
        drawn = torch.arange(top) - (scores > best).sum(1, keepdim=True)  # [q, top] tied answers before each place
        hit_here = (drawn >= 0) * tied_right / (tied - drawn).clamp_min(tied_right)  # if no earlier place had one
        chances.append(1 - (1 - hit_here).cumprod(1))
    return torch.cat(chances)


def best_answers(queries: Tensor, gallery: Tensor, asking: Tensor, right: Tensor) -> Tensor:
    """Find each query's most similar right answer, [Q], where query `asking[k]` has the right answer `right[k]`."""
    pairs = zip(asking.split(TILE), right.split(TILE), strict=True)
    similarity = torch.cat([paired_cosines(queries[some], gallery[theirs]).cpu() for some, theirs in pairs])
    highest = similarity.new_zeros(len(queries)).scatter_reduce_(0, asking, similarity, "amax", include_self=False)
    is_best = similarity == highest[asking]
    return right.new_zeros(len(queries)).scatter_reduce_(0, asking[is_best], right[is_best], "amin", include_self=False)


def best_matches(
    queries: Tensor, gallery: Tensor, count: int, excluded: Tensor | None = None, among: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return the best positions [Q, count], with -1 once the candidates run out, and their similarities."""
    positions = []
    similarities = []
    for _, scores in _scores(queries, gallery, excluded, among):
        values, order = scores.sort(dim=1, descending=True, stable=True)
        positions.append(order[:, :count].masked_fill(values[:, :count] == -math.inf, -1))
        similarities.append(values[:, :count].clone())
    return torch.cat(positions).cpu(), torch.cat(similarities).cpu()


def _scores(
    queries: Tensor, gallery: Tensor, excluded: Tensor | None, among: Tensor | None
) -> Iterator[tuple[slice, Tensor]]:
    """Yield blocks of rows of the similarity matrix, with −∞ for images that do not compete."""
    if not (queries.isfinite().all() and gallery.isfinite().all()):
        raise ConeSepError("The model gives vectors that are not finite, so nothing can be ranked.")
    height = max(128, BLOCK // gallery[..., 0].numel())
    for start in range(0, len(queries), height):
        rows = slice(start, start + height)
        scores = cosines(queries[rows], gallery)  # [q, G]
        if among is not None:
            members = _cells(among[rows], scores)
            member_scores = scores[members]
            scores.fill_(-math.inf)[members] = member_scores
        if excluded is not None:
            scores[_cells(excluded[rows, None], scores)] = -math.inf
        yield rows, scores


def _cells(positions: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
    positions = positions.to(scores.device)
    row, slot = (positions >= 0).nonzero(as_tuple=True)
    return row, positions[row, slot]
