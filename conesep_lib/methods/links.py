"""Which parts of a triplet belong together? A Gaussian model of the frozen features answers, with no training.

This is the project's extension, and no part of the paper. A wrong part is independent of the other two, so each
kind of noise is the clean covariance with one part's links cut. Noise weakens a link but does not turn it, and a
linear model has little room to memorise. Everything here runs on the CPU.
"""

from itertools import combinations

import torch
from torch import Tensor

from conesep_lib.composers import Composer
from conesep_lib.composers.features import TrainingSet
from conesep_lib.composers.inference import inferring

IMAGE_AXES, TEXT_AXES = 64, 48  # principal axes kept
ROWS_PER_AXIS = 10  # a small set gets fewer
FOLDS, ROUNDS = 5, 5
LEAST_VARIANCE = 0.1  # links estimated pair by pair need not form a covariance


def pooled(composer: Composer, data: TrainingSet) -> list[Tensor]:
    """`Composer.pooled` of every row: [N, features] for each part."""
    chunks = []
    with inferring(composer):
        for ids in torch.arange(len(data)).split(composer.inference_batch):
            chunks.append([part.cpu() for part in composer.pooled(data.batch(ids))])
    return [torch.cat(part) for part in zip(*chunks, strict=True)]


def whitened_parts(composer: Composer, data: TrainingSet) -> list[Tensor]:
    """Reference, text and target, each [N, axes] with mean 0 and covariance near I."""
    reference, text, target = pooled(composer, data)
    most = max(1, len(data) // ROWS_PER_AXIS)
    reference, target = _whiten(torch.cat([reference, target]), min(IMAGE_AXES, most)).chunk(2)
    return [reference, _whiten(text, min(TEXT_AXES, most)), target]


def _whiten(features: Tensor, axes: int) -> Tensor:
    centred = features - features.mean(0)
    covariance = (centred.T @ centred / len(centred)).double()  # in float32, eigh can fail on one of low rank
    variances, directions = (each.float() for each in torch.linalg.eigh(covariance))
    floor = 1e-5 * variances[-1] + 1e-12  # an axis along which nothing varies stays at 0
    return centred @ (directions[:, -axes:] * variances[-axes:].maximum(floor).rsqrt())


def link(first: Tensor, second: Tensor, weights: Tensor) -> Tensor:
    """The weighted cross-covariance of [N, a] and [N, b], less what chance alone would show: [a, b]."""
    weights = weights / weights.sum().clamp_min(1e-12)
    left, strengths, right = torch.linalg.svd((first * weights[:, None]).T @ second, full_matrices=False)
    chance = (first.shape[1] ** 0.5 + second.shape[1] ** 0.5) * weights.norm()  # a random matrix's largest strength
    return left * (strengths.square() - chance.square()).relu().sqrt() @ right


def clean_covariance(parts: list[Tensor], belief: Tensor) -> Tensor:
    """Of the joined parts. A row vouches for a pair of parts if it is clean, or wrong in its third part."""
    part_of = _part_of_each_axis(parts)
    covariance = torch.eye(len(part_of))
    for first, second in combinations(range(3), 2):
        block = link(parts[first], parts[second], belief[:, 0] + belief[:, 4 - first - second])
        covariance[(part_of == first)[:, None] & (part_of == second)] = block.flatten()
        covariance[(part_of == second)[:, None] & (part_of == first)] = block.T.flatten()
    variances, directions = torch.linalg.eigh(covariance)
    return directions * variances.clamp_min(LEAST_VARIANCE) @ directions.T


def log_likelihoods(parts: list[Tensor], covariance: Tensor) -> Tensor:
    """Of each row if clean, or wrong in its reference, text or target, up to a constant: [N, 4]."""
    joined, part_of = torch.cat(parts, dim=1), _part_of_each_axis(parts)
    columns = []
    for wrong in (part_of == part for part in (-1, 0, 1, 2)):
        root = torch.linalg.cholesky(covariance * (wrong[:, None] == wrong))
        distances = torch.linalg.solve_triangular(root, joined.T, upper=False).square().sum(0)
        columns.append(-distances / 2 - root.diagonal().log().sum())
    return torch.stack(columns, dim=1)


def posterior(log_evidence: Tensor) -> Tensor:
    """Each row's chance of being each kind, with the four kinds' shares fitted by EM: [N, 4] gives [N, 4]."""
    belief = log_evidence.softmax(1)
    for _ in range(50):
        belief = (log_evidence + (belief.mean(0) + 1e-6).log()).softmax(1)
    return belief


def evidence_by_round(parts: list[Tensor], fold: Tensor, rounds: int = ROUNDS) -> Tensor:
    """[rounds, N, 4]. A row is judged by the links of the other folds ([N]), weighted by the round before."""
    evidence = torch.zeros(rounds + 1, len(fold), 4)
    for done in range(rounds):
        belief = posterior(evidence[done])
        for held in (fold == each for each in fold.unique()):
            covariance = clean_covariance(parts, belief * ~held[:, None])
            evidence[done + 1, held] = log_likelihoods([part[held] for part in parts], covariance)
    return evidence[1:]


def text_fit(parts: list[Tensor], covariance: Tensor, rows: Tensor, donors: Tensor) -> Tensor:
    """log p(donor's text | row's images) − log p(donor's text), up to a constant for each row: [rows, donors]."""
    is_text, precision = _part_of_each_axis(parts) == 1, covariance.inverse()
    images, texts = torch.cat([parts[0][rows], parts[2][rows]], dim=1), parts[1][donors]
    own = (texts @ precision[is_text][:, is_text] * texts - texts.square()).sum(1)
    return -images @ precision[~is_text][:, is_text] @ texts.T - own / 2


def _part_of_each_axis(parts: list[Tensor]) -> Tensor:
    return torch.arange(3).repeat_interleave(torch.tensor([part.shape[1] for part in parts]))
