"""Geometric Fidelity Quantization (GFQ): which triplets of a batch can be trusted?

Random numbers are drawn on the CPU, so that a seed makes the same choices on every device.
"""

import math

import torch
from torch import Generator, Tensor

from conesep_lib.similarity import paired_cosines, widened

SAMPLERS = ("gaussian", "uniform", "laplace")  # the fourth, "empirical", takes real images
RULES = ("mean", "share", "threshold")
PEAK = 1 / math.sqrt(2)  # where x²(1 − x²) stops rising


def standard_noise(sampler: str, shape: tuple[int, ...], generator: Generator) -> Tensor:
    """Draw independent numbers with mean 0 and variance 1."""
    if sampler == "gaussian":
        return torch.randn(shape, generator=generator)
    if sampler == "uniform":
        return (2 * torch.rand(shape, generator=generator) - 1) * math.sqrt(3)
    if sampler == "laplace":
        first, second = torch.empty(2, *shape).exponential_(generator=generator)
        return (first - second) / math.sqrt(2)
    raise ValueError(f"sampler must be one of {SAMPLERS}, not {sampler!r}")


def random_features(images: Tensor, count: int, sampler: str, generator: Generator) -> Tensor:
    """Draw the features of images that do not exist: [B, (T,) F] gives [count, (T,) F].

    Each feature has the mean and the standard deviation that it has over `images`. Images of pixel noise would not
    do, because a frozen backbone maps them all to one place, and 𝔹 then lies above most real triplets.
    """
    features = widened(images.detach())
    mean = features.mean(0)
    deviation = (features - mean).square_().mean(0).sqrt_()  # on a CPU, several times as fast as `std`
    noise = standard_noise(sampler, (count, *mean.shape), generator).to(mean.device, non_blocking=mean.is_cuda)
    return mean.addcmul(deviation, noise).to(images.dtype)


def boundary(queries: Tensor, targets: Tensor) -> Tensor:
    """𝔹, the mean of s(Fc, Ft) over K random triplets: [K, D] and [K, (T,) D] give a scalar."""
    return paired_cosines(queries.detach(), targets.detach()).mean()


def mismatched_boundary(similarity: Tensor, also_right: Tensor | None = None) -> Tensor:
    """𝔹 where no random triplet can be composed: the mean of S_ij over i ≠ j. [B, B] gives a scalar.

    The pairs in `also_right` [B, B] are no mismatches, and are left out.
    """
    mismatched = ~torch.eye(len(similarity), dtype=torch.bool, device=similarity.device)
    mismatched = mismatched if also_right is None else mismatched & ~also_right
    return (similarity * mismatched).sum() / mismatched.sum().clamp_min(1)


def fidelity(similarity: Tensor, boundary: Tensor | float) -> Tensor:
    """𝓕 = x²(1 − x²), where x = S_ii − 𝔹 is clamped to [0, 1/√2]: [B] gives [B] in [0, 0.25]."""
    similarity = widened(similarity)
    squared = (similarity - boundary).clamp(0, PEAK).square()
    return squared * (1 - squared)


def partition(fidelity: Tensor, omega: float, rule: str = "mean", generator: Generator | None = None) -> Tensor:
    """Which triplets are clean: [B] gives [B] bool.

    "mean" keeps those whose fidelity is at least ω times the batch's mean. If every fidelity is 0, all are kept.
    "share" calls the ⌊ωB⌋ of lowest fidelity noisy, with ties at random.
    "threshold" keeps those whose fidelity is at least ω times the batch's largest.
    """
    if rule == "mean":
        return fidelity >= omega * fidelity.mean()
    if rule == "threshold":
        return fidelity / fidelity.max().clamp_min(torch.finfo(fidelity.dtype).tiny) >= omega
    if rule != "share":
        raise ValueError(f"rule must be one of {RULES}, not {rule!r}")
    shuffled = torch.randperm(len(fidelity), generator=generator).to(fidelity.device, non_blocking=fidelity.is_cuda)
    lowest_first = shuffled[fidelity[shuffled].argsort(stable=True)]
    noisy = lowest_first[: math.floor(round(omega * len(fidelity), 6))]
    return torch.ones_like(fidelity, dtype=torch.bool).index_fill_(0, noisy, False)
