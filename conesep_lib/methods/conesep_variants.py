"""Variants of ConeSep: with a random partition, with one column of anchors, and as the authors' release has it."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import kl_div, pad

from conesep_lib import btu, gfq, nbl
from conesep_lib._support.devices import to_device
from conesep_lib.composers import Batch, Composer, inferring
from conesep_lib.loss import ConeSepLoss
from conesep_lib.methods.base import Method, Verdict
from conesep_lib.methods.conesep import ConeSep
from conesep_lib.similarity import cosines, paired_cosines
from conesep_lib.sinkhorn import sinkhorn

RELEASE_ZETA = 0.8
RELEASE_BAND = (-0.007, -0.002)
RELEASE_EPSILON = 0.03
RELEASE_ITERATIONS = 100


class ConeSepRandom(ConeSep):
    """A control, in which GFQ says how many rows of a batch are noisy, and chance says which."""

    why_not_clean = "this control puts rows here at random"

    def split(self, fidelity: Tensor) -> Tensor:
        shuffled = torch.randperm(len(fidelity), generator=self.generator)
        return super().split(fidelity)[to_device(shuffled, fidelity.device)]


class OneColumnLoss(ConeSepLoss):
    """BTU as NCU (ICCV 2025) has it: each query can go to its own anchor, and to no other's.

    Z = [ S | c ] is B × (B + 1), with c_i = s(Fc_i, Fneg_i). The last column has room for one query's mass in all,
    where ConeSep's B anchors take half of the batch's.
    """

    def joint(self, similarity: Tensor, query: Tensor, negative: Tensor) -> Tensor:
        return torch.cat([similarity, paired_cosines(query, negative)[:, None]], dim=1)  # [B, B + 1]

    def plan(self, joint: Tensor, clean: Tensor) -> Tensor:
        # If every row is clean the last column stays open, or no plan would exist.
        forbidden = torch.cat([(~clean).diag(), (clean & ~clean.all())[:, None]], dim=1)
        return btu.transport(joint, forbidden, self.epsilon, with_errors=False).plan

    def labels(self, plan: Tensor, clean: Tensor) -> Tensor:
        hard = torch.cat([clean.diag(), ~clean[:, None]], dim=1)
        return self.gamma * plan / plan.sum(1, keepdim=True) + (1 - self.gamma) * hard


class ConeSepOneColumn(ConeSep):
    loss_class = OneColumnLoss


class ConeSepOneColumnRandom(ConeSepRandom):
    loss_class = OneColumnLoss


def release_fidelity(similarity: Tensor, boundary: Tensor) -> Tensor:
    """Return x²(1 − x²), with x over the batch's largest, so the best match gets 0: [B] gives [B]."""
    excess = (similarity - boundary).relu()
    squared = (excess / excess.max().clamp_min(1e-12)).square()
    return squared * (1 - squared)


def release_intra_loss(query: Tensor, negative: Tensor, tau: float) -> Tensor:
    """Return the mean distance from the band of Fc_i[d] · Fneg_j[d], over all i, j and d, divided by τ.

    The B × B products of a coordinate are never formed. With Fneg[d] sorted, those beyond an edge are a run of it.
    """
    factors = query.T.contiguous()  # [D, B]
    ordered = negative.T.sort(dim=1).values.contiguous()  # [D, B]
    sums = pad(ordered.cumsum(1), (1, 0))  # [D, B + 1] of the smallest 0, 1, … B

    def excess(factors: Tensor, edge: float) -> Tensor:
        """Return Σ [factor · value − edge]₊ over all pairs."""
        below = torch.searchsorted(ordered.detach(), edge / factors.detach())  # [D, B] values under the crossing
        lower = factors * sums.gather(1, below) - edge * below
        return torch.where(factors.signbit(), lower, factors * sums[:, -1:] - edge * len(negative) - lower).sum()

    low, high = RELEASE_BAND
    return (excess(factors, high) + excess(-factors, -low)) / (query.numel() * len(negative) * tau)


def release_unlearning_loss(similarity: Tensor, to_negative: Tensor, clean: Tensor, tau: float, gamma: float) -> Tensor:
    """From two [B, B], average L_ul over one joint problem and its transpose. Noisy rows go to the last column."""
    joint = btu.joint_similarity((similarity / tau).softmax(1), to_negative)  # [B, 2B]
    between = clean.new_zeros(len(clean), len(clean) - 1)
    hard = torch.cat([clean.diag(), between, ~clean[:, None]], dim=1)
    # If every row is clean the last column stays open, or no plan would exist.
    forbidden = torch.cat([(~clean).diag(), between, (clean & ~clean.all())[:, None]], dim=1)
    return (_divergence(joint, forbidden, hard, gamma) + _divergence(joint.T, forbidden.T, hard.T, gamma)) / 2


def _divergence(joint: Tensor, forbidden: Tensor, hard: Tensor, gamma: float) -> Tensor:
    cost = (1 - joint.detach()).contiguous()
    solve = partial(sinkhorn, iterations=RELEASE_ITERATIONS, stop_early=False, cost_range=1, with_errors=False)
    plan = solve(cost / cost.max(), RELEASE_EPSILON, forbidden).plan
    labels = gamma * plan / plan.sum(1, keepdim=True) + (1 - gamma) * hard
    return kl_div(joint.log_softmax(1), labels.softmax(1), reduction="batchmean")


class PixelNoiseBoundary(ConeSep):
    """ConeSep with its boundary taken from images of pixel noise, or from real ones where the data has no such."""

    def random_images(self, batch: Batch, references: Tensor, targets: Tensor) -> tuple[Any, Tensor]:
        pool = self.data.features.noise
        if pool is None:
            return batch.images(references, targets)
        reference, target = pool[torch.randint(len(pool), (2 * len(targets),), generator=self.generator)].chunk(2)
        return None if batch.reference is None else reference, target


class ConeSepRelease(PixelNoiseBoundary):
    """ConeSep with the choices of the authors' release, where docs/paper.md shows it to differ from the paper.

    Our features are cached, so two choices are out of reach: no negating phrase precedes Fneg's text, and the
    noise images come from a pool. The settings zeta, epsilon, sampler, boundary_samples, partition and balance do not
    affect it.
    """

    tasks = ("triplets",)

    @property
    def why_not_clean(self) -> str:
        return f"omega puts {self.config.omega:.0%} of every batch here, even if no row is wrong"

    def split(self, fidelity: Tensor) -> Tensor:
        return gfq.partition(fidelity, self.config.omega, "share", self.generator)

    def forward(self, composer: Composer, batch: Batch) -> dict[str, Tensor]:
        config = self.config
        tau = config.tau
        query, negative = composer.query_and_negative(batch.reference, batch.text)
        target = composer.target(batch.target)
        similarity = cosines(query, target)  # [B, B]
        negative_to_target = cosines(negative, target)  # [B, B]
        terms = {
            "robust": nbl.robust_loss(similarity, tau),
            "intra": RELEASE_ZETA * release_intra_loss(query, negative, tau),
        }
        if self.warming_up:
            summed = len(batch) * nbl.inter_loss((negative_to_target / tau).softmax(1), tau=1)
            return terms | {"inter": config.nu * summed}

        clean = self.split(self.batch_fidelity(composer, batch, similarity.detach().diagonal()))
        unlearning = release_unlearning_loss(similarity, negative_to_target.T, clean, tau, config.gamma)
        return terms | {"unlearning": config.kappa * unlearning}

    @torch.no_grad()
    def batch_fidelity(self, composer: Composer, batch: Batch, matching: Tensor) -> Tensor:
        """Judge S_ii [B] against the mean similarity of B random references with B random targets."""
        reference, target = self.random_images(batch, *self.draw(batch, len(batch))[1:])
        boundary = cosines(composer.query(reference, batch.text), composer.target(target)).mean()
        return release_fidelity(matching, boundary)

    def judge(self, composer: Composer) -> Verdict:
        verdict = Method.judge(self, composer)
        trust = torch.empty_like(verdict.similarity)
        clean = torch.empty_like(trust, dtype=torch.bool)
        for ids in self.random_batches():
            with inferring(composer):
                trust[ids] = self.batch_fidelity(composer, self.data.batch(ids.cpu()), verdict.similarity[ids])
            clean[ids] = self.split(trust[ids])
        return replace(verdict, trust=trust, clean=clean)
