"""Does a text belong with its image? A linear model of the frozen features answers, with no training.

This is the project's extension, and no part of the paper. It is `links.py` for pairs, which can afford more axes.
A wrong pair weakens the correlations between texts and images but does not turn them, so they survive heavy noise.
Everything here runs on the CPU.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from conesep_lib.methods.links import whitened

RIDGE = 1.0  # added to each axis's variance, as a share of the mean variance
CORRELATIONS = 32  # the strongest are kept
ROUNDS = 4
MISMATCHES = 8  # made from each pair
LEAST_SHARE = 0.01  # of clean pairs, and of wrong ones


def held_out_vectors(texts: Tensor, images: Tensor, fold: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's text and image as vectors [N, k], on the axes that correlate best in the other folds (CCA)."""
    folds = [fold == each for each in fold.unique()]
    shares = [(texts[held] * weights[held, None]).T @ images[held] for held in folds]
    total = torch.stack(shares).sum(0)
    count = min(CORRELATIONS, texts.shape[1], images.shape[1])
    found = texts.new_empty(2, len(fold), count)
    for held, own in zip(folds, shares, strict=True):
        others = total - own  # [text axes, image axes]
        strengths, left = (each[..., -count:].float() for each in torch.linalg.eigh((others @ others.T).double()))
        found[0, held] = texts[held] @ (left * strengths.relu().sqrt())
        found[1, held] = images[held] @ (others.T @ left)
    return found[0], found[1]


def chance_of_being_clean(similarity: Tensor, mismatched: Tensor) -> Tensor:
    """Return each pair's chance [N], if `similarity` [N] mixes two Gaussians with the variance of `mismatched` [M]."""
    # Half of the wrong pairs lie below the median mismatch, and hardly any clean ones do.
    clean_share = (1 - 2 * (similarity < mismatched.median()).float().mean()).clamp(LEAST_SHARE, 1 - LEAST_SHARE)
    distance = (similarity.mean() - mismatched.mean()).relu() / clean_share  # between the two Gaussians' means
    log_ratio = distance * (similarity - mismatched.mean() - distance / 2) / mismatched.var().clamp_min(1e-6)
    return (log_ratio + clean_share.logit()).sigmoid()


def judge_pairs(texts: Tensor, images: Tensor, fold: Tensor) -> tuple[Tensor, Tensor]:
    """From [N, D] and [N, E], return each pair's similarity and its chance of being clean: [N] each.

    Each round measures the correlations again, with the pairs weighted by the round before.
    """
    texts = whitened(texts, ridge=RIDGE)
    images = whitened(images, ridge=RIDGE)
    chance = torch.ones(len(fold))
    for _ in range(ROUNDS):
        text, image = map(normalize, held_out_vectors(texts, images, fold, chance))
        mismatched = [
            (text[rows] * image[rows.roll(len(rows) * shift // (MISMATCHES + 1))]).sum(1)
            for rows in ((fold == each).nonzero()[:, 0] for each in fold.unique())
            for shift in range(1, MISMATCHES + 1)
        ]
        similarity = (text * image).sum(1)
        chance = chance_of_being_clean(similarity, torch.cat(mismatched))
    return similarity, chance
