# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [raw]
# # ASSIGNMENT CONFIG
# # This is the instructor's source, with solutions and hidden tests. `make assignment` builds the student's copy.
# name: conesep
# files: [own_work.py]
# requirements: [torch]
# export_cell: false
# tests:
#   ok_format: false

# %% [markdown]
# # Assignment: build ConeSep's partition and its unlearning loss
#
# You will implement Geometric Fidelity Quantization (GFQ), Sinkhorn's algorithm and the loss of Boundary-based Targeted
# Unlearning (BTU). You will then use your code in one small experiment. Read the course's tour first. The functions
# here go a step beyond the tour's: your solver must take any masses, and must survive a very small $\varepsilon$.
#
# Replace each `...` with your code, and keep the names and arguments of the functions. Use PyTorch alone: a function
# that calls `conesep_lib` or the transport package POT earns nothing.
#
# After each question, `grader.check` runs a few public tests. We mark with hidden tests too, which check only what the
# question states. Each of questions 1 to 5 earns its points only if all its tests pass. Later questions call your
# earlier functions, so work in order. Keep `own_work.py` beside this notebook. Before you hand in the notebook, restart
# the kernel, run every cell and save.

# %%
import math

import torch
from torch import nn
from torch.nn.functional import cross_entropy, normalize

torch.set_num_threads(1)  # these tensors are too small to gain from more

# %% [raw]
# # BEGIN QUESTION
# name: gfq
# points: 20
# all_or_nothing: true

# %% [markdown]
# ## 1. GFQ (20 points)
#
# `matching` holds the similarity $S_{ii}$ of each of $B$ queries to its given target, and `boundary` is the number
# $\mathbb{B}$. Write `fidelity`, which returns the $B$ fidelities:
#
# $$
# x_i = \mathrm{clamp}\left(S_{ii} - \mathbb{B},\ 0,\ 1/\sqrt{2}\right), \qquad \mathcal{F}_i = x_i^2 \, (1 - x_i^2)
# $$
#
# Then write `partition`, which returns a Boolean tensor that is true for the clean triplets. A triplet is clean if its
# fidelity is at least $\omega$ times the batch's mean fidelity. So if every fidelity is 0, every triplet is clean.

# %% [raw]
# # BEGIN SOLUTION


# %%
def fidelity(matching, boundary):  # [B] and a number give [B]
    # BEGIN SOLUTION
    squared = (matching - boundary).clamp(0, 1 / math.sqrt(2)) ** 2
    return squared * (1 - squared)
    # END SOLUTION


def partition(fidelities, omega):  # [B] and a number give [B], true where clean
    # BEGIN SOLUTION
    return fidelities >= omega * fidelities.mean()
    # END SOLUTION


# %% [raw]
# # END SOLUTION

# %% [raw]
# # BEGIN TESTS


# %%
def test_gfq_example(torch, fidelity, partition):
    torch.testing.assert_close(fidelity(torch.tensor([0.6, 0.1, 0.3]), 0.1), torch.tensor([0.1875, 0.0, 0.0384]))
    clean = partition(torch.tensor([0.2, 0.02, 0.1, 0.0]), 0.5)
    torch.testing.assert_close(clean, torch.tensor([True, False, True, False]))


# %%
def test_gfq_is_own_work(torch, fidelity, partition):
    from own_work import assert_own_work

    assert_own_work(fidelity, torch.tensor([0.6, 0.1]), 0.1)
    assert_own_work(partition, torch.tensor([0.2, 0.1]), 0.5)


# %%
# HIDDEN
def test_fidelity_is_held_at_both_ends(torch, fidelity):
    matching = torch.linspace(-1, 1, 41)
    for boundary in (-0.3, 0.0, 0.4):
        above = [min(max(value - boundary, 0), 0.5**0.5) for value in matching.tolist()]
        torch.testing.assert_close(fidelity(matching.clone(), boundary), torch.tensor([x**2 - x**4 for x in above]))


# %%
# HIDDEN
def test_partition_at_any_threshold(torch, partition):
    fidelities = torch.tensor([1, 0, 8, 2, 0, 1, 4, 0]) / 32  # their mean is exactly 2/32
    for omega, kept in ((0, range(8)), (0.5, [0, 2, 3, 5, 6]), (0.75, [2, 3, 6]), (1, [2, 3, 6])):
        assert partition(fidelities.clone(), omega).tolist() == [row in kept for row in range(8)]
    assert partition(torch.zeros(5), 0.5).tolist() == [True] * 5


# %% [raw]
# # END TESTS

# %% [raw]
# # END QUESTION

# %% [raw]
# # BEGIN QUESTION
# name: sinkhorn
# points: 30
# all_or_nothing: true

# %% [markdown]
# ## 2. Sinkhorn's algorithm (30 points)
#
# Return the entropic transport plan $P$ for the cost $C$. Row $i$ must sum to $u_i$, and column $j$ to $v_j$. All these
# masses are positive, and both vectors sum to 1. The plan must be exactly 0 wherever `forbidden` is true. With
# $G = \exp(-C / \varepsilon)$, set to 0 on the forbidden routes, start from $b = 1$ and repeat `iterations` times:
#
# $$
# a \leftarrow \frac{u}{G b}, \qquad b \leftarrow \frac{v}{G^\top a}, \qquad \text{and finally} \quad P_{ij} = a_i \, G_{ij} \, b_j
# $$
#
# Your function must work in `float32` for $\varepsilon$ as small as 0.002, where $G$ underflows to 0. So keep $\log G$,
# $\log a$ and $\log b$ instead, and use `torch.logsumexp`. Do not change the tensors that you are given.

# %% [raw]
# # BEGIN SOLUTION


# %%
def sinkhorn(cost, forbidden, u, v, epsilon, iterations):  # [n, m], [n, m], [n] and [m] give [n, m]
    # BEGIN SOLUTION
    log_G = (-cost / epsilon).masked_fill(forbidden, -math.inf)
    log_b = torch.zeros_like(v)
    for _ in range(iterations):
        log_a = u.log() - (log_G + log_b).logsumexp(dim=1)
        log_b = v.log() - (log_G + log_a[:, None]).logsumexp(dim=0)
    return (log_a[:, None] + log_G + log_b).exp()
    # END SOLUTION


# %% [raw]
# # END SOLUTION

# %% [raw]
# # BEGIN TESTS


# %%
def test_sinkhorn_example(torch, sinkhorn):
    forbidden = torch.tensor([[False, True], [False, False]])  # so only one plan has the right sums
    u, v = torch.tensor([0.25, 0.75]), torch.tensor([0.5, 0.5])
    plan = sinkhorn(torch.tensor([[0.1, 0.2], [0.4, 0.3]]), forbidden, u, v, 0.5, 100)
    torch.testing.assert_close(plan, torch.tensor([[0.25, 0.0], [0.25, 0.5]]))


# %%
def test_sinkhorn_is_own_work(torch, sinkhorn):
    from own_work import assert_own_work

    half = torch.tensor([0.5, 0.5])
    assert_own_work(sinkhorn, torch.eye(2), torch.zeros(2, 2, dtype=torch.bool), half, half, 0.5, 5)


# %%
# HIDDEN
def test_sinkhorn_against_float64(torch, sinkhorn):
    generator = torch.Generator().manual_seed(0)
    cost = 0.4 + 0.6 * torch.rand(5, 8, generator=generator)
    forbidden = torch.eye(5, 8, dtype=torch.bool)
    u, v = (torch.randn(size, generator=generator).softmax(0) for size in (5, 8))
    for epsilon, iterations in ((0.5, 50), (0.05, 3), (0.002, 50)):
        G, b = (-cost.double() / epsilon).exp() * ~forbidden, torch.ones(8).double()
        for _ in range(iterations):
            a = u / (G @ b)
            b = v / (G.T @ a)
        given = [each.clone() for each in (cost, forbidden, u, v)]
        plan = sinkhorn(*given, epsilon, iterations)
        torch.testing.assert_close(plan.double(), a[:, None] * G * b, rtol=0, atol=1e-3)
        assert plan[forbidden].eq(0).all(), "a forbidden route carries mass"
        assert all(map(torch.equal, given, (cost, forbidden, u, v))), "an argument was changed"


# %% [raw]
# # END TESTS

# %% [raw]
# # END QUESTION

# %% [raw]
# # BEGIN QUESTION
# name: soft_labels
# points: 20
# all_or_nothing: true

# %% [markdown]
# ## 3. BTU's soft labels (20 points)
#
# Row $i$ of `Z` holds query $i$'s similarities to the $B$ targets, and then to the $B$ anchors. Return the soft labels
# $Y$, in these steps.
#
# 1. The hard label $L$ has one 1 in each row: at the query's own target if the triplet is clean, and at its own anchor
#    if the triplet is noisy. The other of those two routes is forbidden.
# 2. Each query holds a mass of $1/B$. The anchors together receive `anchor_share` of all the mass, and the targets
#    receive the rest, in equal parts within each group. The paper's share is 0.5.
# 3. Find the plan $P$ for the cost $1 - Z$, with 20 iterations of your `sinkhorn`.
# 4. Scale each row of $P$ to sum to 1, which gives $\bar P$. Then $Y = \gamma \bar P + (1 - \gamma) L$.

# %% [raw]
# # BEGIN SOLUTION


# %%
def soft_labels(Z, clean, gamma=0.7, epsilon=0.05, anchor_share=0.5):  # [B, 2B] and [B] give [B, 2B]
    # BEGIN SOLUTION
    hard = torch.cat([clean.diag(), (~clean).diag()], dim=1)
    u = Z.new_full([len(Z)], 1 / len(Z))
    v = torch.cat([(1 - anchor_share) * u, anchor_share * u])
    plan = sinkhorn(1 - Z, hard.roll(len(Z), dims=1), u, v, epsilon, 20)
    return gamma * plan / plan.sum(dim=1, keepdim=True) + (1 - gamma) * hard
    # END SOLUTION


# %% [raw]
# # END SOLUTION

# %% [raw]
# # BEGIN TESTS


# %%
def test_soft_labels_example(torch, soft_labels):
    labels = soft_labels(torch.zeros(2, 4), torch.tensor([True, False]), 0.0)  # at gamma = 0, only L is left
    torch.testing.assert_close(labels, torch.tensor([[1.0, 0, 0, 0], [0, 0, 0, 1]]))
    labels = soft_labels(torch.zeros(2, 4), torch.tensor([True, False]))
    torch.testing.assert_close(labels.sum(dim=1), torch.ones(2), msg="Each row must sum to 1.")


# %%
def test_soft_labels_is_own_work(torch, soft_labels):
    from own_work import assert_own_work

    assert_own_work(soft_labels, torch.zeros(2, 4), torch.tensor([True, False]))


# %%
# HIDDEN
def test_soft_labels_against_float64(torch, soft_labels):
    Z = 2 * torch.rand(5, 10, generator=torch.Generator().manual_seed(0)) - 1
    clean = torch.tensor([True, False, False, True, True])
    for gamma, epsilon, share in ((0.7, 0.05, 0.5), (0.4, 0.2, 0.2)):
        G, hard, b = ((Z.double() - 1) / epsilon).exp(), torch.zeros(5, 10), torch.ones(10).double()
        for row in range(5):
            wanted, banned = (row, 5 + row) if clean[row] else (5 + row, row)
            hard[row, wanted], G[row, banned] = 1, 0
        for _ in range(20):
            a = 0.2 / (G @ b)
            b = torch.tensor([(1 - share) / 5] * 5 + [share / 5] * 5) / (G.T @ a)
        expected = gamma * G * b / (G @ b)[:, None] + (1 - gamma) * hard
        labels = soft_labels(Z.clone(), clean.clone(), gamma, epsilon, share)
        torch.testing.assert_close(labels.double(), expected, rtol=0, atol=1e-4)


# %% [raw]
# # END TESTS

# %% [raw]
# # END QUESTION

# %% [raw]
# # BEGIN QUESTION
# name: btu_loss
# points: 10
# all_or_nothing: true

# %% [markdown]
# ## 4. The BTU loss (10 points)
#
# The queries $F_c$, the targets $F_t$ and the anchors $F_{neg}$ are unit vectors. Build $Z$, get $Y$ from your
# `soft_labels` with its default settings, and return the loss below as a scalar tensor. No gradient may flow through
# $Y$. Some entries of $Y$ are exactly 0, and $0 \log 0$ counts as 0.
#
# $$
# Z = \left[\, F_c F_t^\top \;\middle|\; F_c F_{neg}^\top \,\right], \qquad
# L_{\text{ul}} = \frac{1}{B} \sum_{i, j} Y_{ij} \left( \log Y_{ij} - \log \mathrm{softmax}(Z_i / \tau)_j \right)
# $$

# %% [raw]
# # BEGIN SOLUTION


# %%
def btu_loss(Fc, Ft, Fneg, clean, tau=0.07):  # three of [B, D], and [B]
    # BEGIN SOLUTION
    Z = Fc @ torch.cat([Ft, Fneg]).T
    Y = soft_labels(Z.detach(), clean)
    return (Y.xlogy(Y) - Y * (Z / tau).log_softmax(dim=1)).sum() / len(Z)
    # END SOLUTION


# %% [raw]
# # END SOLUTION

# %% [raw]
# # BEGIN TESTS


# %%
def test_btu_loss_example(torch, btu_loss):
    Fc, Fneg = torch.eye(4).chunk(2)  # each query equals its target, and is at a right angle to the anchors
    trusting, doubting = (btu_loss(Fc, Fc, Fneg, torch.tensor([flag, flag])) for flag in (True, False))
    assert trusting.shape == () and trusting.isfinite(), "Return one finite number, as a tensor."
    assert 0 < trusting < doubting, "A noisy query that lies on its target must cost more than a clean one."


# %%
def test_btu_loss_is_own_work(torch, btu_loss):
    from own_work import assert_own_work

    assert_own_work(btu_loss, *torch.eye(6).chunk(3), torch.tensor([True, False]))


# %%
# HIDDEN
def test_btu_loss_and_its_gradient(torch, btu_loss, soft_labels):
    vectors = torch.randn(3, 6, 8, generator=torch.Generator().manual_seed(0))
    vectors = (vectors / vectors.norm(dim=2, keepdim=True)).requires_grad_()
    (Fc, Ft, Fneg), clean = vectors, torch.tensor([True, False, False, True, True, True])
    for tau in (0.07, 0.5):
        Z = torch.cat([Fc @ Ft.T, Fc @ Fneg.T], dim=1)
        Y = soft_labels(Z.detach(), clean).detach()
        expected = torch.nn.functional.kl_div((Z / tau).log_softmax(1), Y, reduction="batchmean")
        results = [
            (loss, torch.autograd.grad(loss, vectors, retain_graph=True))
            for loss in (btu_loss(Fc, Ft, Fneg, clean, tau), expected)
        ]
        torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


# %% [raw]
# # END TESTS

# %% [raw]
# # END QUESTION

# %% [markdown]
# ## An experiment: how much should GFQ distrust?
#
# The cell below trains a tiny model with your functions, on a made-up task that needs no download. The right target is
# the sum of the reference and the text, but half of the training triplets have been given another triplet's target.
# The model warms up with InfoNCE. After that, your GFQ partitions each batch, and your BTU loss trains the model. To
# keep the code short, we set the boundary to 0 and leave out NBL's three losses. The BTU loss then stands alone, so it
# needs neither the weight $\kappa$ nor the factor $w$ that the course adds to the paper's loss.
#
# `run(omega, seed)` returns R@1: the percentage of 500 new, clean queries whose own target comes first.


# %%
def made_up_triplets(count):
    reference, text = torch.randn(2, count, 16)
    return torch.cat([reference, text], dim=1), normalize(reference + text, dim=1)  # the model's inputs, and Ft


def run(omega, seed):
    torch.manual_seed(seed)
    inputs, Ft = made_up_triplets(384)
    test_inputs, test_Ft = made_up_triplets(500)
    Ft[:192] = Ft[:192].roll(1, dims=0)  # half of the targets are now wrong
    model = nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 2 * 16))  # gives Fc and Fneg
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for epoch in range(12):
        for rows in torch.randperm(len(inputs)).split(64):
            Fc, Fneg = normalize(model(inputs[rows]).view(-1, 2, 16), dim=2).unbind(dim=1)
            S = Fc @ Ft[rows].T
            if epoch < 2:
                loss = cross_entropy(S / 0.07, torch.arange(len(S)))
            else:
                loss = btu_loss(Fc, Ft[rows], Fneg, partition(fidelity(S.diagonal().detach(), 0.0), omega))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    best = (model(test_inputs)[:, :16] @ test_Ft.T).argmax(dim=1)
    return 100 * (best == torch.arange(len(best))).float().mean().item()


# %% [raw]
# # BEGIN QUESTION
# name: experiment
# points: 10
# all_or_nothing: true

# %% [markdown]
# ## 5. Run the experiment (10 points)
#
# Fill `recalls`, so that `recalls[omega]` lists R@1 for the seeds 0, 1 and 2, for each $\omega$ of 0, 0.5 and 1.
#
# Then compare $\omega = 0.5$ with $\omega = 0$. Two runs with the same seed share their data and their starting weights,
# so take the difference seed by seed: R@1 at 0.5 minus R@1 at 0. Set `gap` to the mean of the three differences. Set
# `margin` to the half-width of their 95% interval, $4.303 \, s / \sqrt{3}$, where $s$ is the sample standard deviation
# of the differences (with $n - 1$ in its denominator).

# %% [raw]
# # BEGIN SOLUTION

# %%
recalls = {omega: [run(omega, seed) for seed in range(3)] for omega in (0, 0.5, 1)}  # SOLUTION
differences = torch.tensor(recalls[0.5]) - torch.tensor(recalls[0])  # SOLUTION NO PROMPT
gap = differences.mean().item()  # SOLUTION
margin = 4.303 * differences.std().item() / math.sqrt(3)  # SOLUTION
print(recalls, gap, margin, sep="\n")

# %% [raw]
# # END SOLUTION

# %% [raw]
# # BEGIN TESTS


# %%
def test_experiment_has_every_run(recalls):
    assert isinstance(recalls, dict) and sorted(recalls) == [0, 0.5, 1], "Give recalls one entry for each omega."
    assert all(len(values) == 3 for values in recalls.values()), "Each entry needs three seeds."


# %%
# HIDDEN
def test_experiment_reports_real_runs(run, recalls, gap, margin):
    from statistics import mean, stdev

    for omega, seed in ((0, 2), (0.5, 0), (1, 1)):
        assert abs(recalls[omega][seed] - run(omega, seed)) < 0.01, "these are not the numbers that run gives"
    paired = [float(first - second) for first, second in zip(recalls[0.5], recalls[0], strict=True)]
    assert abs(gap - mean(paired)) < 0.05 and abs(margin - 4.303 * stdev(paired) / 3**0.5) < 0.05


# %% [raw]
# # END TESTS

# %% [raw]
# # END QUESTION

# %% [raw]
# # BEGIN QUESTION
# name: conclusion
# points: 10
# manual: true

# %% [markdown]
# ## 6. Your conclusion (10 points, marked by your instructor)
#
# Answer in at most 150 words. Does your interval show that $\omega = 0.5$ and $\omega = 0$ differ? Explain what happens
# to the wrong triplets at $\omega = 0$, and what $\omega = 1$ would do to a training set with no wrong triplets. Name one
# reason why the best $\omega$ here might not be the best on a real dataset.

# %% [raw]
# # BEGIN SOLUTION

# %% [markdown]
# **Marking guide.**
#
# - 4 points: the answer quotes the gap with its margin, and claims a difference only if the interval excludes 0.
# - 2 points: at $\omega = 0$ every triplet is trusted, so the hard labels pull the model towards the wrong targets.
# - 2 points: at $\omega = 1$ every triplet below the batch's mean fidelity is called noisy, even if all are clean, and
#   its right target is forbidden.
# - 2 points: any sound limit. For example, the share of wrong triplets differs between datasets, the anchors here are
#   not shaped by NBL, or this task has no hard noise.

# %% [raw]
# # END SOLUTION

# %% [raw]
# # END QUESTION
