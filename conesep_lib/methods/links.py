"""Which parts of a triplet belong together? A Gaussian model of the frozen features answers, with no training.

This is the project's extension, and no part of the paper. A wrong part is independent of the other two, so each
kind of noise is the clean covariance with one part's links cut. Noise weakens a link but does not turn it, and a
linear model has little room to memorise. Everything here runs on the CPU.
"""

from itertools import combinations

import torch
from torch import Tensor

from conesep_lib.composers import Composer, TrainingSet, inferring

IMAGE_AXES = 64  # principal axes kept
TEXT_AXES = 48
ROWS_PER_AXIS = 10  # a small set gets fewer
FOLDS = 5
ROUNDS = 5
LEAST_VARIANCE = 0.1  # links estimated pair by pair need not form a covariance


def pooled(composer: Composer, data: TrainingSet) -> list[Tensor]:
    """Return `Composer.pooled` of every row: [N, features] for each part."""
    chunks = []
    with inferring(composer):
        for ids in torch.arange(len(data)).split(composer.inference_batch):
            chunks.append([part.cpu() for part in composer.pooled(data.batch(ids))])
    return [torch.cat(part) for part in zip(*chunks, strict=True)]


def whitened(features: Tensor, axes: int | None = None, ridge: float = 0.0) -> Tensor:
    """Turn [N, D] to its strongest principal `axes` (by default all), with mean 0 and equal variance along each.

    `ridge`, a share of the mean variance, is added to each axis's variance, so that weak axes stay weak.
    """
    centred = features - features.mean(0)
    width = centred.shape[1]
    if len(centred) < width:  # N rows span at most N axes, and these N columns have the same dot products
        centred = torch.linalg.qr(centred.T, mode="r").R.T
    covariance = (centred.T @ centred / len(centred)).double()  # in float32, eigh can fail on one of low rank
    variances, directions = (each.float() for each in torch.linalg.eigh(covariance))
    floor = 1e-5 * variances[-1] + 1e-12  # an axis along which nothing varies stays at 0
    scales = (variances + ridge * variances.sum() / width).maximum(floor).rsqrt()
    return centred @ (directions * scales)[:, -(axes or width) :]


def whitened_parts(composer: Composer, data: TrainingSet) -> list[Tensor]:
    """Return the reference, text and target, each [N, axes] with mean 0 and covariance near I."""
    reference, text, target = pooled(composer, data)
    most = max(1, len(data) // ROWS_PER_AXIS)
    reference, target = whitened(torch.cat([reference, target]), min(IMAGE_AXES, most)).chunk(2)
    return [reference, whitened(text, min(TEXT_AXES, most)), target]


def link(first: Tensor, second: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted cross-covariance of [N, a] and [N, b], less what chance alone would show: [a, b]."""
    weights = weights / weights.sum().clamp_min(1e-12)
    left, strengths, right = torch.linalg.svd((first * weights[:, None]).T @ second, full_matrices=False)
    chance = (first.shape[1] ** 0.5 + second.shape[1] ** 0.5) * weights.norm()  # a random matrix's largest strength
    return left * (strengths.square() - chance.square()).relu().sqrt() @ right


def clean_covariance(parts: list[Tensor], belief: Tensor) -> Tensor:
    """Return the covariance of the joined parts. A row vouches for two parts if it is clean, or wrong in its third."""
    part_of = _part_of_each_axis(parts)
    covariance = torch.eye(len(part_of))
    for first, second in combinations(range(3), 2):
        block = link(parts[first], parts[second], belief[:, 0] + belief[:, 4 - first - second])
        covariance[(part_of == first)[:, None] & (part_of == second)] = block.flatten()
        covariance[(part_of == second)[:, None] & (part_of == first)] = block.T.flatten()
    variances, directions = torch.linalg.eigh(covariance)
    return directions * variances.clamp_min(LEAST_VARIANCE) @ directions.T


def log_likelihoods(parts: list[Tensor], covariance: Tensor) -> Tensor:
    """Return each row's log likelihood if clean, or wrong in its reference, text or target, plus a constant: [N, 4]."""
    joined = torch.cat(parts, dim=1)
    part_of = _part_of_each_axis(parts)
    columns = []
    for wrong in (part_of == part for part in (-1, 0, 1, 2)):
        root = torch.linalg.cholesky(covariance * (wrong[:, None] == wrong))
        distances = torch.linalg.solve_triangular(root, joined.T, upper=False).square().sum(0)
        columns.append(-distances / 2 - root.diagonal().log().sum())
    return torch.stack(columns, dim=1)


def posterior(log_evidence: Tensor) -> Tensor:
    """Return each row's chance of being each kind, with the four kinds' shares fitted by EM: [N, 4] gives [N, 4]."""
    belief = log_evidence.softmax(1)
    for _ in range(50):
        belief = (log_evidence + (belief.mean(0) + 1e-6).log()).softmax(1)
    return belief


def evidence_by_round(parts: list[Tensor], fold: Tensor, rounds: int = ROUNDS) -> Tensor:
    """Judge each row by the links of the other folds ([N]), weighted by the round before: [rounds, N, 4]."""
    evidence = torch.zeros(rounds + 1, len(fold), 4)
    for done in range(rounds):
        belief = posterior(evidence[done])
        for held in (fold == each for each in fold.unique()):
            covariance = clean_covariance(parts, belief * ~held[:, None])
            evidence[done + 1, held] = log_likelihoods([part[held] for part in parts], covariance)
    return evidence[1:]


def text_fit(parts: list[Tensor], covariance: Tensor, rows: Tensor, donors: Tensor) -> Tensor:
    """Return log p(donor's text | row's images) − log p(donor's text), plus a constant a row: [rows, donors]."""
    is_text = _part_of_each_axis(parts) == 1
    precision = covariance.inverse()
    images = torch.cat([parts[0][rows], parts[2][rows]], dim=1)
    texts = parts[1][donors]
    own = (texts @ precision[is_text][:, is_text] * texts - texts.square()).sum(1)
    return -images @ precision[~is_text][:, is_text] @ texts.T - own / 2


def _part_of_each_axis(parts: list[Tensor]) -> Tensor:
    return torch.arange(3).repeat_interleave(torch.tensor([part.shape[1] for part in parts]))
