"""Ranking a gallery, a few queries at a time. Ties go to the image that comes first in the gallery.

Queries are [Q, D] and the gallery is [G, (T,) D]. Every other tensor holds positions in the gallery, with
-1 for none.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from conesep_lib.errors import ConeSepError
from conesep_lib.similarity import cosines, paired_cosines

BLOCK = 2**22  # similarities held at once, or 128 queries' worth if that is more
TILE = 2048  # columns of a block that are counted at once, while they are in the processor's cache
NEVER = 2**31  # the rank of a target that is itself left out


def target_ranks(
    queries: Tensor, gallery: Tensor, targets: Tensor, excluded: Tensor | None = None, among: Tensor | None = None
) -> Tensor:
    """How many images come before each query's target, [Q]. Counting them needs no sort.

    `excluded` [Q] is left out of each ranking; with `among` [Q, M], only those images compete.
    """
    ranks, positions = [], torch.arange(len(gallery), device=gallery.device).float()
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


def best_answers(queries: Tensor, gallery: Tensor, asking: Tensor, right: Tensor) -> Tensor:
    """Each query's most similar right answer, [Q], where query `asking[k]` has the right answer `right[k]`."""
    pairs = zip(asking.split(TILE), right.split(TILE), strict=True)
    similarity = torch.cat([paired_cosines(queries[some], gallery[theirs]).cpu() for some, theirs in pairs])
    highest = similarity.new_zeros(len(queries)).scatter_reduce_(0, asking, similarity, "amax", include_self=False)
    is_best = similarity == highest[asking]
    return right.new_zeros(len(queries)).scatter_reduce_(0, asking[is_best], right[is_best], "amin", include_self=False)


def best_matches(
    queries: Tensor, gallery: Tensor, count: int, excluded: Tensor | None = None, among: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The best positions [Q, count], -1 once the candidates run out, and their similarities."""
    positions, similarities = [], []
    for _, scores in _scores(queries, gallery, excluded, among):
        values, order = scores.sort(dim=1, descending=True, stable=True)
        positions.append(order[:, :count].masked_fill(values[:, :count] == -math.inf, -1))
        similarities.append(values[:, :count].clone())
    return torch.cat(positions).cpu(), torch.cat(similarities).cpu()


def _scores(
    queries: Tensor, gallery: Tensor, excluded: Tensor | None, among: Tensor | None
) -> Iterator[tuple[slice, Tensor]]:
    """Blocks of rows of the similarity matrix, with −∞ for images that do not compete."""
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
