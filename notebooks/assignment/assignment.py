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
# files: [marking.py]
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
# After each question, `grader.check` runs a few public tests, which say what is probably wrong. We mark with hidden
# tests too, which check only what the question states. A question's tests share its points equally, so a nearly right
# answer earns part of them. Later questions call your earlier functions, so work in order. Keep `marking.py` beside
# this notebook. Before you hand in the notebook, restart the kernel, run every cell and save.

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

# %% [markdown]
# ## 1. GFQ (20 points)
#
# `matching` holds the similarity $S_{ii}$ of each of $n$ queries to its given target, and `boundary` is the number
# $\mathbb{B}$. Write `fidelity`, which returns the $n$ fidelities:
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
def fidelity(matching, boundary):  # [n] and a number give [n]
    # BEGIN SOLUTION
    squared = (matching - boundary).clamp(0, 1 / math.sqrt(2)) ** 2
    return squared * (1 - squared)
    # END SOLUTION


def partition(fidelities, omega):  # [n] and a number give [n], true where clean
    # BEGIN SOLUTION
    return fidelities >= omega * fidelities.mean()
    # END SOLUTION


# %% [raw]
# # END SOLUTION

# %% [raw]
# # BEGIN TESTS


# %%
def test_fidelity_example(torch, fidelity):
    from marking import call, compare

    answer = call(fidelity, torch.tensor([0.6, 0.3, -0.2]), 0.1)
    slips = {"Below the boundary the fidelity is 0, so clamp x from below.": [0.1875, 0.0384, 0.0819]}
    hint = "Subtract the boundary, clamp, and then apply the formula."
    compare(answer, [0.1875, 0.0384, 0], hint, slips)


# %%
def test_fidelity_is_held_at_its_peak(torch, fidelity):
    from marking import call, compare

    hint = "A very close match must get the peak fidelity. You probably do not clamp x from above at 1/sqrt(2)."
    compare(call(fidelity, torch.tensor([0.8, 1.0]), 0.0), [0.25, 0.25], hint)


# %%
def test_partition_example(torch, partition):
    from marking import call, compare, require

    answer = call(partition, torch.tensor([11, 2, 0, 3, 4]) / 64, 0.5)
    require(answer.dtype == torch.bool, "Return a Boolean tensor.")
    slips = {"A fidelity that equals the threshold is clean, so compare with >=.": [1, 0, 0, 1, 1]}
    hint = "The threshold is omega times the mean of the fidelities, and true means clean."
    compare(answer, [1, 1, 0, 1, 1], hint, slips)


# %%
# HIDDEN
def test_fidelity_at_any_boundary(torch, fidelity):
    from marking import call, compare

    matching = torch.linspace(-1, 1, 41)
    for boundary in (-0.3, 0.0, 0.4):
        above = [min(max(value - boundary, 0), 0.5**0.5) for value in matching.tolist()]
        hint = (
            f"With the boundary at {boundary}, some fidelities are wrong. Subtract it first, then clamp at both ends."
        )
        compare(call(fidelity, matching.clone(), boundary), [x**2 - x**4 for x in above], hint, tolerance=1e-5)


# %%
# HIDDEN
def test_partition_at_any_threshold(torch, partition):
    from marking import call, compare

    fidelities = torch.tensor([1, 0, 8, 2, 0, 1, 4, 0]) / 32  # their mean is exactly 2/32
    for omega, kept in ((0, range(8)), (0.5, [0, 2, 3, 5, 6]), (0.75, [2, 3, 6]), (1, [2, 3, 6])):
        hint = f"At omega = {omega}, keep exactly the fidelities that are at least omega times their mean."
        compare(call(partition, fidelities.clone(), omega), [row in kept for row in range(8)], hint)
    hint = "If every fidelity is 0, every triplet is clean."
    compare(call(partition, torch.zeros(5), 0.5), [True] * 5, hint)


# %% [raw]
# # END TESTS

# %% [raw]
# # END QUESTION

# %% [raw]
# # BEGIN QUESTION
# name: sinkhorn
# points: 30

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
    from marking import call, compare

    forbidden = torch.tensor([[False, True], [False, False]])  # so only one plan has the right sums
    u, v = torch.tensor([0.25, 0.75]), torch.tensor([0.5, 0.5])
    plan = call(sinkhorn, torch.tensor([[0.1, 0.2], [0.4, 0.3]]), forbidden, u, v, 0.5, 100)
    hint = "The rows must sum to u and the columns to v, with 0 on the forbidden route. Check each sum's dimension."
    compare(plan, [[0.25, 0], [0.25, 0.5]], hint)


# %%
def test_sinkhorn_at_a_tiny_epsilon(torch, sinkhorn):
    from marking import call, compare, require

    cost, half = torch.tensor([[0.5, 0.9], [0.9, 0.5]]), torch.tensor([0.5, 0.5])
    plan = call(sinkhorn, cost, torch.zeros(2, 2, dtype=torch.bool), half, half, 0.002, 10)
    hint = "At epsilon = 0.002 your plan is empty or not finite. G probably underflows, so work with logarithms throughout."
    require(plan.isfinite().all() and plan.any(), hint)
    hint = "At a tiny epsilon, the mass must take the cheapest routes. Check the sign of the cost."
    compare(plan, [[0.5, 0], [0, 0.5]], hint)


# %%
# HIDDEN
def test_sinkhorn_leaves_its_arguments_and_the_forbidden_routes_alone(torch, sinkhorn):
    from marking import call, compare, require

    arguments = [torch.ones(3, 4), torch.eye(3, 4, dtype=torch.bool), torch.ones(3) / 3, torch.ones(4) / 4]
    given = [each.clone() for each in arguments]
    plan = call(sinkhorn, *given, 0.5, 20)
    hint = "Your function changes a tensor that it is given. Look for an operation that works in place."
    require(all(map(torch.equal, given, arguments)), hint)
    hint = "The plan must be above 0 on every allowed route, and exactly 0 on the forbidden ones, where log G is -inf."
    compare(plan == 0, arguments[1], hint)


# %%
# HIDDEN
def test_sinkhorn_against_float64_at_three_iterations(torch, sinkhorn):
    from marking import call, compare

    generator = torch.Generator().manual_seed(0)
    cost, forbidden = 0.4 + 0.6 * torch.rand(5, 8, generator=generator), torch.eye(5, 8, dtype=torch.bool)
    u, v = (torch.randn(size, generator=generator).softmax(0) for size in (5, 8))
    G, b = (-cost.double() / 0.05).exp() * ~forbidden, torch.ones(8).double()
    for _ in range(3):
        a = u / (G @ b)
        b = v / (G.T @ a)
    hint = "After 3 iterations your plan differs from ours. Start from b = 1, and update a first and then b."
    compare(call(sinkhorn, cost, forbidden, u, v, 0.05, 3), a[:, None] * G * b, hint)


# %%
# HIDDEN
def test_sinkhorn_against_float64_at_a_tiny_epsilon(torch, sinkhorn):
    from marking import call, compare

    generator = torch.Generator().manual_seed(0)
    cost, forbidden = 0.4 + 0.6 * torch.rand(5, 8, generator=generator), torch.eye(5, 8, dtype=torch.bool)
    u, v = (torch.randn(size, generator=generator).softmax(0) for size in (5, 8))
    G, b = (-cost.double() / 0.002).exp() * ~forbidden, torch.ones(8).double()
    for _ in range(50):
        a = u / (G @ b)
        b = v / (G.T @ a)
    hint = "At epsilon = 0.002 your plan differs from ours. Stay with logarithms until the very last step."
    compare(call(sinkhorn, cost, forbidden, u, v, 0.002, 50), a[:, None] * G * b, hint)


# %% [raw]
# # END TESTS

# %% [raw]
# # END QUESTION

# %% [raw]
# # BEGIN QUESTION
# name: soft_labels
# points: 20

# %% [markdown]
# ## 3. BTU's soft labels (20 points)
#
# Row $i$ of `Z` holds query $i$'s similarities to the $n$ targets, and then to the $n$ anchors. Return the soft labels
# $Y$, in these steps.
#
# 1. The hard label $Y_{\text{hard}}$ has one 1 in each row: at the query's own target if the triplet is clean, and
#    at its own anchor if the triplet is noisy. The other of those two routes is forbidden.
# 2. Each query holds a mass of $1/n$. The anchors together receive `anchor_share` of all the mass, and the targets
#    receive the rest, in equal parts within each group. The paper's share is 0.5.
# 3. Find the plan $P$ for the cost $1 - Z$, with 20 iterations of your `sinkhorn`.
# 4. Scale each row of $P$ to sum to 1, which gives $\bar P$. Then $Y = \gamma \bar P + (1 - \gamma) \, Y_{\text{hard}}$.

# %% [raw]
# # BEGIN SOLUTION


# %%
def soft_labels(Z, clean, gamma=0.7, epsilon=0.05, anchor_share=0.5):  # [n, 2n] and [n] give [n, 2n]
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
def test_hard_labels_example(torch, soft_labels):
    from marking import call, compare

    labels = call(soft_labels, torch.zeros(2, 4), torch.tensor([True, False]), 0.0)
    slips = {"A clean query belongs at its target, and a noisy one at its anchor.": [[0, 0, 1, 0], [0, 1, 0, 0]]}
    hint = "At gamma = 0 only the hard label is left. Gamma is the share of the plan, not of the hard label."
    compare(labels, [[1, 0, 0, 0], [0, 0, 0, 1]], hint, slips)


# %%
def test_soft_labels_example(torch, soft_labels):
    from marking import call, compare

    Z = torch.tensor([[0.8, 0.3, 0.0, 0.1], [0.5, 0.2, 0.1, 0.0]])
    labels = call(soft_labels, Z, torch.tensor([True, False]), 0.7, 0.5)
    hint = "Each row must sum to 1, so scale the rows of the plan before you mix it with the hard labels."
    compare(labels.sum(dim=-1), [1, 1], hint)
    hint = "A clean query's own anchor is forbidden, and so is a noisy query's own target."
    compare(labels[[0, 1], [2, 1]], [0, 0], hint)
    hint = "Check that the cost is 1 - Z, and that you use the given gamma and epsilon."
    compare(labels, [[0.4924, 0.35, 0.0, 0.1576], [0.1576, 0.0, 0.35, 0.4924]], hint)


# %%
def test_the_anchors_get_their_share(torch, soft_labels):
    from marking import call, compare

    labels = call(soft_labels, torch.zeros(4, 8), torch.tensor([True, True, False, False]), 1.0, 0.5, 0.2)
    slips = {
        "You have probably swapped the two shares: the targets' columns come first, and get 1 - anchor_share.": 0.8,
        "You probably give every column the same mass, and ignore anchor_share.": 0.5,
    }
    hint = "At gamma = 1, the anchors together must get anchor_share of all the weight."
    compare(labels[..., 4:].sum() / 4, 0.2, hint, slips)


# %%
# HIDDEN
def test_soft_labels_against_float64_at_the_defaults(torch, soft_labels):
    from marking import call, compare

    Z = 2 * torch.rand(5, 10, generator=torch.Generator().manual_seed(0)) - 1
    clean = torch.tensor([True, False, False, True, True])
    gamma, epsilon, share = 0.7, 0.05, 0.5
    G, hard, b = ((Z.double() - 1) / epsilon).exp(), torch.zeros(5, 10), torch.ones(10).double()
    for row in range(5):
        wanted, banned = (row, 5 + row) if clean[row] else (5 + row, row)
        hard[row, wanted], G[row, banned] = 1, 0
    for _ in range(20):
        a = 0.2 / (G @ b)
        b = torch.tensor([(1 - share) / 5] * 5 + [share / 5] * 5) / (G.T @ a)
    expected = gamma * G * b / (G @ b)[:, None] + (1 - gamma) * hard
    hint = "At the default settings your labels differ from ours. Check the cost, the routes and the 20 iterations."
    compare(call(soft_labels, Z, clean), expected, hint, tolerance=1e-4)


# %%
# HIDDEN
def test_soft_labels_against_float64_at_other_settings(torch, soft_labels):
    from marking import call, compare

    Z = 2 * torch.rand(5, 10, generator=torch.Generator().manual_seed(0)) - 1
    clean = torch.tensor([True, False, False, True, True])
    gamma, epsilon, share = 0.4, 0.2, 0.2
    G, hard, b = ((Z.double() - 1) / epsilon).exp(), torch.zeros(5, 10), torch.ones(10).double()
    for row in range(5):
        wanted, banned = (row, 5 + row) if clean[row] else (5 + row, row)
        hard[row, wanted], G[row, banned] = 1, 0
    for _ in range(20):
        a = 0.2 / (G @ b)
        b = torch.tensor([(1 - share) / 5] * 5 + [share / 5] * 5) / (G.T @ a)
    expected = gamma * G * b / (G @ b)[:, None] + (1 - gamma) * hard
    hint = "At other settings your labels differ from ours. Check how you use gamma, epsilon and anchor_share."
    compare(call(soft_labels, Z, clean, gamma, epsilon, share), expected, hint, tolerance=1e-4)


# %% [raw]
# # END TESTS

# %% [raw]
# # END QUESTION

# %% [raw]
# # BEGIN QUESTION
# name: btu_loss
# points: 10

# %% [markdown]
# ## 4. The BTU loss (10 points)
#
# The queries $F_c$, the targets $F_t$ and the anchors $F_{neg}$ are unit vectors. Build $Z$, get $Y$ from your
# `soft_labels` with its default settings, and return the loss below as a scalar tensor. No gradient may flow through
# $Y$. Some entries of $Y$ are exactly 0, and $0 \log 0$ counts as 0.
#
# $$
# Z = \left[\, F_c F_t^\top \;\middle|\; F_c F_{neg}^\top \,\right], \qquad
# L_{\text{ul}} = \frac{1}{n} \sum_{i, j} Y_{ij} \left( \log Y_{ij} - \log \mathrm{softmax}(Z_i / \tau)_j \right)
# $$

# %% [raw]
# # BEGIN SOLUTION


# %%
def btu_loss(Fc, Ft, Fneg, clean, tau=0.07):  # three of [n, D], and [n]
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
def test_a_noisy_query_on_its_target_costs_more(torch, btu_loss):
    from marking import call, require

    Fc, Fneg = torch.eye(4).chunk(2)  # each query equals its target, and is at a right angle to the anchors
    trusting, doubting = (call(btu_loss, Fc, Fc, Fneg, torch.tensor([flag, flag])) for flag in (True, False))
    hint = "Return one finite number. A NaN probably comes from 0 log 0, which torch.xlogy counts as 0."
    require(trusting.shape == () and trusting.isfinite(), hint)
    hint = "The loss must be positive, and larger for a noisy query that lies on its target than for a clean one."
    require(0 < trusting < doubting, hint)


# %%
def test_btu_loss_example(torch, btu_loss):
    from marking import call, compare

    Ft, Fneg = torch.tensor([[[0.8, 0.6], [0.6, 0.8]], [[0.0, 1.0], [0.6, -0.8]]])
    loss, expected = call(btu_loss, torch.eye(2), Ft, Fneg, torch.tensor([True, False]), 0.5), 0.5596
    slips = {
        'You probably average over all entries, as reduction="mean" does. Divide the sum by n alone.': expected / 4,
        "You probably do not divide the sum by the number of queries.": expected * 2,
        "This is the cross-entropy. Add the term Y log Y.": 1.6566,
    }
    hint = "Check that Z has the targets first, and that you divide it by the given tau before the softmax."
    compare(loss, expected, hint, slips)


# %%
def test_no_gradient_flows_through_the_labels(torch, btu_loss):
    from marking import call, compare, require

    Fc = torch.eye(2, requires_grad=True)
    Ft, Fneg = torch.tensor([[[0.8, 0.6], [0.6, 0.8]], [[0.0, 1.0], [0.6, -0.8]]])
    loss = call(btu_loss, Fc, Ft, Fneg, torch.tensor([True, False]), 0.5)
    require(loss.requires_grad, "Your loss has no gradient. Detach Z for the labels only.")
    (gradient,) = torch.autograd.grad(loss.sum(), Fc)
    hint = "The gradient points the wrong way. If your loss is right, a gradient probably flows through Y."
    compare(gradient / gradient.norm(), [[-0.066, 0.2244], [-0.1616, 0.9587]], hint)


# %%
# HIDDEN
def test_btu_loss_at_any_temperature(torch, btu_loss, soft_labels):
    from marking import call, compare

    vectors = torch.randn(3, 6, 8, generator=torch.Generator().manual_seed(0))
    (Fc, Ft, Fneg), clean = vectors / vectors.norm(dim=2, keepdim=True), torch.arange(6) % 3 > 0
    Z = torch.cat([Fc @ Ft.T, Fc @ Fneg.T], dim=1)
    for tau in (0.07, 0.5):
        loss = call(btu_loss, Fc, Ft, Fneg, clean, tau)
        expected = torch.nn.functional.kl_div((Z / tau).log_softmax(1), soft_labels(Z, clean), reduction="batchmean")
        hint = f"At tau = {tau} your loss differs from ours. Sum over all the entries, and divide by n alone."
        compare(loss, expected, hint)


# %%
# HIDDEN
def test_the_gradient_reaches_all_three_vectors(torch, btu_loss, soft_labels):
    from marking import call, compare, require

    vectors = torch.randn(3, 6, 8, generator=torch.Generator().manual_seed(0))
    vectors = (vectors / vectors.norm(dim=2, keepdim=True)).requires_grad_()
    (Fc, Ft, Fneg), clean = vectors, torch.arange(6) % 3 > 0
    loss = call(btu_loss, Fc, Ft, Fneg, clean)
    hint = "The gradient must reach the queries, the targets and the anchors through the softmax, and not through Y."
    require(loss.requires_grad, hint)
    Z = torch.cat([Fc @ Ft.T, Fc @ Fneg.T], dim=1)
    ours = -(soft_labels(Z.detach(), clean) * (Z / 0.07).log_softmax(1)).sum()
    gradient, expected = (torch.autograd.grad(each.sum(), vectors, retain_graph=True)[0] for each in (loss, ours))
    compare(gradient / gradient.norm(), expected / expected.norm(), hint, tolerance=1e-4)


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

# %% [markdown]
# ## 5. Run the experiment (10 points)
#
# Fill `recalls`, so that `recalls[omega]` lists R@1 for the seeds 0, 1 and 2, for each $\omega$ of 0, 0.5 and 1.
#
# Then compare $\omega = 0.5$ with $\omega = 0$. Two runs with the same seed share their data and their starting weights,
# so take the difference seed by seed: R@1 at 0.5 minus R@1 at 0. Set `gap` to the mean of the three differences. Set
# `margin` to the half-width of their 95% interval, $4.303 \, s / \sqrt{3}$, where $s$ is the sample standard deviation
# of the differences (its sum of squares is divided by 2, not by 3).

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
def test_experiment_has_every_run(run, recalls):
    from marking import compare, require

    hint = "Give recalls one entry for each omega, with one number for each of the three seeds."
    require(isinstance(recalls, dict) and set(recalls) == {0, 0.5, 1}, hint)
    require(all(len(values) == 3 for values in recalls.values()), hint)
    hint = "recalls[0][0] must be run(0, 0). If you have changed a function since, run the experiment again."
    compare(recalls[0][0], run(0, 0), hint, tolerance=0.01)


# %%
def test_gap(recalls, gap):
    from statistics import mean

    from marking import compare, require

    require(... not in (recalls, gap), "Fill in recalls and gap.")
    expected = mean(map(float, recalls[0.5])) - mean(map(float, recalls[0]))
    slips = {"Your gap has the wrong sign. Take R@1 at 0.5 minus R@1 at 0.": -expected}
    hint = "The gap is the mean of the three differences between omega = 0.5 and omega = 0."
    compare(gap, expected, hint, slips, tolerance=0.05)


# %%
def test_margin(recalls, margin):
    from statistics import stdev

    from marking import compare, require

    require(... not in (recalls, margin), "Fill in recalls and margin.")
    expected = 2.4843 * stdev(float(first - second) for first, second in zip(recalls[0.5], recalls[0], strict=True))
    slips = {
        "You probably use the population's deviation, as NumPy does unless ddof=1.": expected * (2 / 3) ** 0.5,
        "You probably do not divide by the square root of 3.": expected * 3**0.5,
    }
    hint = "Take the differences seed by seed, and then their sample standard deviation."
    compare(margin, expected, hint, slips, tolerance=0.05)


# %%
# HIDDEN
def test_experiment_reports_real_runs(run, recalls):
    from marking import compare, require

    require(isinstance(recalls, dict) and set(recalls) == {0, 0.5, 1}, "Give recalls one entry for each omega.")
    for omega, seed in ((0.5, 2), (1, 1)):
        hint = f"recalls[{omega}][{seed}] is not the number that run({omega}, {seed}) gives."
        compare(recalls[omega][seed], run(omega, seed), hint, tolerance=0.01)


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
