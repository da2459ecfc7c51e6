# ---
# jupyter:
#   jupytext:
#     cell_metadata_filter: tags,jupyter,-all
#     formats: ipynb,py:percent
#     notebook_metadata_filter: kernelspec,jupytext,-jupytext.text_representation.jupytext_version
#     text_representation:
#       extension: .py
#       format_name: percent
#       format_version: '1.3'
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 03 · Optimal transport and Sinkhorn's algorithm
#
# Suppose that a search model has learned some wrong training examples, so that their queries lie close to images that
# do not answer them. To undo the damage, we want to move each such query somewhere else. If every query chooses its
# own destination, many may crowd into the same spot. How can we choose the destinations for a whole batch together,
# fast enough for every training step?
#
# ConeSep's third module, Boundary-based Targeted Unlearning (BTU), treats this as a problem of **optimal transport**,
# and solves it with **Sinkhorn's algorithm**. We derive the algorithm from a tiny example, and then apply it to real
# training batches.
#
# **You will be able to** derive Sinkhorn's updates, write a solver that does not underflow, and interpret a transport
# plan.
#
# **This lesson assumes** PyTorch, the softmax and partial derivatives, and nothing about optimal transport. Sections 6
# and 7 also use lessons [01](01_gfq_geometry.ipynb) and [02](02_nbl_negative_composition.ipynb). [The
# glossary](../docs/glossary.md) lists every symbol. **It takes** about 30 minutes to read, and under a minute to run.

# %%
import ipywidgets
import torch
from torch.testing import assert_close

from conesep_course import UNDER_TEST
from conesep_course.exercises.sinkhorn import check_marginal_error, check_relaxed_plan, check_weighted_plan
from conesep_course.plots import transport_plots as plots
from conesep_course.plots.overview import method_figure
from conesep_course.plots.style import show
from conesep_course.plots.widgets import explore
from conesep_lib import Config, btu, prepare
from conesep_lib.sinkhorn import sinkhorn

show(method_figure("BTU"), "03_overview")

# %% [markdown]
# ## 1. The transport problem: two bakeries and two cafés
#
# Two bakeries each bake half of a town's bread, and two cafés each need half of it. Carrying one unit of bread from
# bakery $i$ to café $j$ costs $C_{ij}$:
#
# | cost $C$ | café 1 | café 2 |
# | --- | --- | --- |
# | **bakery 1** | 1 | 2 |
# | **bakery 2** | 2 | 5 |
#
# If each bakery chose its own cheapest route, both would deliver to café 1, and café 2 would get nothing. The bakeries
# have to decide together. Optimal transport describes such a decision with three terms:
#
# - The thing that is moved, here bread, is called **mass**. There is one unit of mass in total.
# - A **plan** is a matrix $P$ whose entry $P_{ij} \ge 0$ says how much mass travels along the route from $i$ to $j$.
# - Row $i$ of the plan must sum to the supply $u_i$, and column $j$ to the demand $v_j$. These required sums are the
#   **marginals**, and a plan that has them is *valid*. Ours will be *uniform*: with $N$ rows and $M$ columns,
#   $u_i = 1/N$ and $v_j = 1/M$.
#
# The **optimal transport problem** is to find the cheapest valid plan. In our example there is only one number to
# choose. If bakery 1 sends $t$ to café 1, it must send $1/2 - t$ to café 2, and bakery 2 must supply what each café
# still lacks. The **total cost** of the plan, written $\langle P, C \rangle$, is
#
# $$
# \langle P, C \rangle = \sum_{ij} P_{ij} C_{ij} = 1 t + 2 (1/2 - t) + 2 (1/2 - t) + 5 t = 2 + 2t .
# $$
#
# The total cost is lowest at $t = 0$, so the best plan does not use the cheapest route at all. Every loaf that goes
# from bakery 1 to café 1, at a cost of 1, forces another loaf to go from bakery 2 to café 2, at a cost of 5.
#
# ## 2. Entropy regularisation makes the plan smooth
#
# The exact solution is too unstable for use in training. If the largest cost $C_{22}$ were 3.01, the best plan would
# still have $t = 0$. At 2.99 it would have $t = 1/2$, and every loaf would change its route. Our costs will come from a
# partly trained network, so the plan should not depend on their second decimal place.
#
# The **entropy** $H(P)$ of a plan is large when the mass is spread over many routes. We reward it with a weight
# $\varepsilon$, which gives our **objective**:
#
# $$
# \text{minimise} \quad \langle P, C \rangle - \varepsilon H(P), \qquad H(P) = -\sum_{ij} P_{ij} \log P_{ij} .
# $$
#
# The best plan now moves smoothly when the costs change. Think of $\varepsilon$ as a temperature. Near zero, we get the
# cheapest plan. When it is large, the costs hardly matter, and every route carries the same mass. The entropy also
# makes the problem easy to solve, as we will now see.
#
# ## 3. The form of the optimal plan, from Lagrange multipliers
#
# A training batch will give us a plan with 128 rows and 256 columns, so we need a general method. The method of
# *Lagrange multipliers* replaces the constraints with prices. We charge $\alpha_i$ for each unit of mass that leaves
# row $i$, and $\beta_j$ for each unit that arrives in column $j$. Adding these to the objective gives the
# **Lagrangian**:
#
# $$
# \mathcal{L} = \langle P, C \rangle - \varepsilon H(P) + \sum_i \alpha_i \Big( \sum_j P_{ij} - u_i \Big) + \sum_j \beta_j \Big( \sum_i P_{ij} - v_j \Big) .
# $$
#
# Why does this help? For a valid plan both brackets are zero, so $\mathcal{L}$ equals the objective. Now fix some
# prices, and find the matrix that minimises $\mathcal{L}$ *without* any constraint. Suppose that we find prices for
# which this matrix happens to be valid. It has the lowest $\mathcal{L}$ of all matrices, and so the lowest objective
# of all valid plans. It is the optimal plan.
#
# We look for those prices in section 4. Minimising $\mathcal{L}$ for given prices is easy, because each entry of $P$
# can be treated separately. The derivative of $x \log x$ is $\log x + 1$, so
#
# $$
# \frac{\partial \mathcal{L}}{\partial P_{ij}} = C_{ij} + \varepsilon (\log P_{ij} + 1) + \alpha_i + \beta_j .
# $$
#
# At the minimum the derivative is zero, which gives $\log P_{ij} = -1 - (\alpha_i + C_{ij} + \beta_j) / \varepsilon$.
# When we take the exponential of both sides, the sum becomes a product of three factors. The first factor depends only
# on the row, the second only on the cost of the route, and the third only on the column:
#
# $$
# P_{ij} = \underbrace{e^{-1 - \alpha_i / \varepsilon}}_{a_i} \cdot \underbrace{e^{-C_{ij} / \varepsilon}}_{G_{ij}} \cdot \underbrace{e^{-\beta_j / \varepsilon}}_{b_j} , \qquad \text{that is,} \qquad P = \mathrm{diag}(a) G \mathrm{diag}(b) .
# $$
#
# We let autograd confirm that a plan of this form has a derivative of zero, on a random 6 × 10 cost matrix.

# %%
torch.manual_seed(0)
cost = 0.5 + 1.5 * torch.rand(6, 10)
epsilon = 0.2
alpha = 0.1 * torch.randn(6)  # any prices will do for now
beta = 0.1 * torch.randn(10)


def lagrangian(P):
    entropy = -(P * P.log()).sum()
    return (P * cost).sum() - epsilon * entropy + alpha @ (P.sum(1) - 1 / 6) + beta @ (P.sum(0) - 1 / 10)


a = torch.exp(-1 - alpha / epsilon)
b = torch.exp(-beta / epsilon)
assert_close(torch.func.grad(lagrangian)(a.diag() @ torch.exp(-cost / epsilon) @ b.diag()), torch.zeros(6, 10))

# %% [markdown]
# The matrix $G$ is called the **Gibbs kernel**, or just the kernel. Its entries are large for cheap routes and tiny for
# expensive ones. So the optimal plan is simply $G$, with each row $i$ multiplied by a **scale** $a_i$ and each column
# $j$ by a scale $b_j$.
#
# ## 4. Sinkhorn's algorithm: scale the rows and the columns in turn
#
# Finding the right prices now means choosing $a$ and $b$ so that the plan has the required marginals.
#
# - Row $i$ of the plan sums to $\sum_j a_i G_{ij} b_j = a_i (G b)_i$, and this must equal $u_i$.
# - Column $j$ of the plan sums to $b_j (G^\top a)_j$, and this must equal $v_j$.
#
# If we knew $b$, the first condition would give us $a$ by a division. If we knew $a$, the second condition would give
# us $b$. We know neither, so we start from $b = 1$ and apply the two conditions in turn. Writing $\oslash$ for
# element-wise division, one **iteration** of Sinkhorn's algorithm is
#
# $$
# a \leftarrow u \oslash G b , \qquad b \leftarrow v \oslash G^\top a , \qquad \text{error} = \sum_i \big| a_i (G b)_i - u_i \big| .
# $$
#
# The **error** says how far we are from a valid plan. Each iteration ends by making the column sums exact, so it looks
# only at the rows. An error of 0.01 means that their surpluses and shortfalls add up to 1% of the mass.


# %%
def solve_on_kernel(cost, epsilon, iterations):
    rows, columns = cost.shape
    u = 1 / rows
    v = 1 / columns
    kernel = torch.exp(-cost / epsilon)  # [N, M]
    b = cost.new_ones(columns)
    errors = []
    for _ in range(iterations):
        a = u / (kernel @ b)  # [N] now the rows are right
        b = v / (kernel.T @ a)  # [M] now the columns are right
        errors.append((a * (kernel @ b) - u).abs().sum())
    return a[:, None] * kernel * b, torch.stack(errors)


def assert_matches_library(solve, cost, epsilon):
    plan, errors = solve(cost, epsilon, iterations=30)
    theirs = sinkhorn(cost, epsilon, iterations=30, stop_early=False)
    assert_close(plan, theirs.plan, atol=1e-7, rtol=2e-3)
    assert_close(errors, theirs.errors, atol=5e-5, rtol=2e-3)


assert_matches_library(solve_on_kernel, cost, epsilon=0.2)

# %% [markdown]
# That is the whole algorithm: two matrix-vector products in a loop. Let us follow it on the bakeries, with
# $\varepsilon = 1$. In the figure, a sum is printed in bold when it has reached the required 0.5.

# %%
bakery_cost = torch.tensor([[1.0, 2.0], [2.0, 5.0]])
bakery_kernel = torch.exp(-bakery_cost)
stages = {
    "the kernel G": bakery_kernel,
    "rows scaled": bakery_kernel / bakery_kernel.sum(1, keepdim=True) / 2,
    "then columns scaled": solve_on_kernel(bakery_cost, 1.0, iterations=1)[0],
    "after 10 iterations": solve_on_kernel(bakery_cost, 1.0, iterations=10)[0],
}
assert_close(stages["rows scaled"], (-bakery_cost).softmax(1) / 2)
show(plots.scaling_steps(stages), "03_scaling")

# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Checks on the text below
if UNDER_TEST:
    row_errors = [(stage.sum(1) - 0.5).abs().sum() for stage in stages.values()]
    assert row_errors[1] < 1e-6 and row_errors[2] > 0.1
    assert row_errors[3] < 1e-5

# %% [markdown]
# The first panel is the kernel, and in the second we have scaled its rows. Exponentiating and then normalising each
# row is a **softmax** with the temperature $\varepsilon$. Each bakery has chosen independently, and café 1 receives
# far too much.
#
# In the third panel we have scaled the columns. The crowded café gets a smaller $b_j$, which is a higher price. That
# disturbs the row sums, but the disturbance shrinks with every iteration. Sinkhorn and Knopp proved that the process
# converges for any positive matrix. *A softmax fixes only the sum of each row. A transport plan is like a softmax that
# also fixes the sum of each column.*
#
# ## 5. Numerical underflow, and Sinkhorn's algorithm in the log domain
#
# If we want a sharper plan, with its mass on fewer routes, we need a smaller $\varepsilon$. Let us try
# $\varepsilon = 0.005$ on our random 6 × 10 cost matrix, whose entries lie between 0.5 and 2.

# %%
SMALL_EPSILON = 0.005
sharp_plan = solve_on_kernel(cost, SMALL_EPSILON, iterations=30)[0]
zeros = torch.exp(-cost / SMALL_EPSILON) == 0
print(
    f"{zeros.sum()} of {zeros.numel()} kernel entries are zero; {sharp_plan.isnan().sum()} entries of the plan are NaN"
)

# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Checks on the text below
if UNDER_TEST:
    assert zeros.all(0).any() and sharp_plan.isnan().all()

# %% [markdown]
# The whole plan is NaN. The smallest positive float32 is about $e^{-103}$, and a cost of 1 now gives a kernel entry of
# $e^{-200}$, which is rounded to zero. This is called **underflow**. Once a whole row or column of $G$ is zero, the
# update divides by zero, and NaN spreads to every entry.
#
# The plan itself would fit in float32. Only its factors are extreme: a tiny $G_{ij}$ times a huge $a_i b_j$. The
# remedy is to work with their logarithms, in the **log domain**. Write $f = \log a$ and $g = \log b$, and take the
# logarithm of both updates:
#
# $$
# f_i \leftarrow \log u_i - \log \sum_j e^{g_j - C_{ij} / \varepsilon} , \qquad g_j \leftarrow \log v_j - \log \sum_i e^{f_i - C_{ij} / \varepsilon} , \qquad P_{ij} = e^{f_i - C_{ij} / \varepsilon + g_j} .
# $$
#
# PyTorch's `logsumexp` computes such sums safely, by first taking out the largest exponent.


# %%
def solve_in_logs(cost, epsilon, iterations):
    rows, columns = cost.shape
    u = torch.tensor(1 / rows)
    v = torch.tensor(1 / columns)
    log_kernel = -cost / epsilon  # [N, M]
    g = cost.new_zeros(columns)
    errors = []
    for _ in range(iterations):
        f = u.log() - (log_kernel + g).logsumexp(1)  # [N]
        g = v.log() - (log_kernel + f[:, None]).logsumexp(0)  # [M]
        plan = (f[:, None] + log_kernel + g).exp()
        errors.append((plan.sum(1) - u).abs().sum())
    return plan, torch.stack(errors)


assert_matches_library(solve_in_logs, cost, epsilon=0.2)
assert_matches_library(solve_in_logs, cost, epsilon=0.005)

# %% [markdown]
# This solver still works at 0.005. It is slower, so the library uses it only when the kernel could underflow.
#
# ## 6. ConeSep's transport problem: targets, anchors and a mask
#
# We are ready to apply the algorithm to ConeSep. For each triplet of a batch, the composer produces three unit vectors:
# the query $F_c$, the target $F_t$, and the anchor $F_{neg}$. GFQ's partition calls each triplet *clean* or *noisy*. To
# get realistic vectors, we train ConeSep for five epochs with half of the triplets corrupted, and take eight training
# batches.

# %% tags=["nbval-ignore-output"]
SIGMA = 0.5  # the share of corrupted triplets
experiment = prepare(Config(sigma=SIGMA, epochs=5, warmup_epochs=3, device="cpu"))
trainer = experiment.trainer().fit()
B = experiment.config.batch_size
setting = f"wardrobe, small backbone, σ = {SIGMA}, after epoch {trainer.epoch}"  # for the figures' titles


@torch.no_grad()
def embed(ids):
    batch = experiment.data.batch(ids)
    query, anchor = trainer.composer.query_and_negative(batch.reference, batch.text)  # [B, D] each
    target = trainer.composer.target(batch.target)  # [B, D]
    clean = trainer.method.select(trainer.composer, batch, (query * target).sum(1))  # [B] bool: the partition
    return query, target, anchor, clean


order = torch.randperm(len(experiment.data), generator=torch.Generator().manual_seed(0))
batches = [embed(ids) for ids in order[: 8 * B].view(8, B)]

# %% [markdown]
# In ConeSep's transport problem, the $B$ queries play the part of the bakeries. The cafés are the $B$ targets, followed
# by the $B$ anchors. So the plan has $N = B$ rows and $M = 2B$ columns. Solving the problem does not move any vector. A
# query's row of the plan only says how strongly a loss should later pull that query towards each destination.
#
# A route should be cheap when its two ends are already similar. We compute the cosine similarity $s$ of every query
# with every target and with every anchor, and put these two $B \times B$ blocks side by side in a matrix $Z$. The cost
# is one minus the similarity.
#
# The clean/noisy partition enters as a **mask** that forbids one route for each query. A noisy query may not go to its
# own target, because we believe that this target is wrong. A clean query may not go to its own anchor, because there is
# nothing to unlearn.
#
# $$
# Z = \big[ s(F_{c,i}, F_{t,j}) \mid s(F_{c,i}, F_{neg,j}) \big] , \qquad C = 1 - Z , \qquad \text{forbid } (i, i) \text{ if } i \text{ is noisy, and } (i, B + i) \text{ if it is clean.}
# $$
#
# To forbid a route, we make its cost infinite. Its kernel entry is then $G_{ij} = e^{-\infty} = 0$, and it stays zero
# however we scale the rows and columns. So both of our solvers handle the mask without any change.


# %%
def problem(query, target, anchor, clean):
    joint = torch.cat([query @ target.T, query @ anchor.T], dim=1)  # Z: [B, 2B]
    forbidden = torch.cat([(~clean).diag(), clean.diag()], dim=1)  # [B, 2B]
    return 1 - joint, forbidden


query, target, anchor, clean = batches[0]
real_cost, forbidden = problem(query, target, anchor, clean)
plan = solve_on_kernel(real_cost.masked_fill(forbidden, torch.inf), epsilon=0.05, iterations=20)[0]

# btu is the library's Boundary-based Targeted Unlearning, the part of ConeSep that uses the plan.
joint = btu.joint_similarity(query @ target.T, query @ anchor.T)
assert_close(plan, btu.transport(joint, btu.forbidden_routes(clean), epsilon=0.05).plan, atol=1e-7, rtol=1e-3)
assert forbidden.sum(1).eq(1).all() and (plan[forbidden] == 0).all()  # one closed route a query, and it carries nothing

# %% [markdown]
# ### Try it: change ε and the number of iterations
#
# A 128 × 256 matrix is too large to read, so we draw the plan for six clean and six noisy triplets. A dark cell is a
# large mass, and a cross is a forbidden route. We multiply the plan by $B$, so that each row should sum to 1, and the
# bars on the right show the actual sums.
#
# Lower $\varepsilon$ until the plan is sharp, and watch the row sums move away from 1. Then raise the number of
# iterations until they return.


# %%
few = torch.cat([clean.nonzero()[:6, 0], (~clean).nonzero()[:6, 0]])
small_cost, small_forbidden = problem(query[few], target[few], anchor[few], clean[few])


def draw(epsilon, iterations):
    result = sinkhorn(small_cost, epsilon, small_forbidden, iterations=iterations, stop_early=False)
    return plots.plan_and_rows(result, small_forbidden, clean[few], epsilon, setting)


explore(
    draw,
    "03_explore",
    epsilon=ipywidgets.FloatLogSlider(0.05, min=-2.5, max=0, step=0.1, description="ε", readout_format=".3f"),
    iterations=ipywidgets.IntSlider(20, min=1, max=300, description="iterations"),
)

# %% [markdown]
# ## 7. Is the plan what we wanted?
#
# The paper says that the algorithm typically converges in 10 to 20 iterations. We take "converges" to mean an error
# below 1%, and try four values of $\varepsilon$ on each of our eight batches. This course trains with 0.05 and exactly
# 20 iterations.

# %% tags=["nbval-ignore-output"]
problems = [problem(*batch) for batch in batches]
errors = {  # for each ε: [batches, iterations]
    e: torch.stack([sinkhorn(C, e, mask, iterations=100, stop_early=False).errors for C, mask in problems])
    for e in (0.1, 0.05, 0.03, 0.01)
}
show(plots.convergence(errors, setting), "03_iterations")

# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Checks on the text below
if UNDER_TEST:
    assert errors[0.05][:, 19].max() < 0.01 < errors[0.01][:, 19].min()

# %% [markdown]
# Each line is the median batch, and its band covers all eight. At our $\varepsilon$ of 0.05 the claim holds: every
# batch is below the dotted line of 1% within 20 iterations. At $\varepsilon = 0.01$, none is.
#
# We turned to transport so that the queries would not crowd together. So let us compare the plan with a softmax over
# each query's allowed routes, under which every query chooses by itself.

# %% tags=["nbval-ignore-output"]
plans = {"softmax": (-real_cost / 0.05).masked_fill(forbidden, -torch.inf).softmax(1) / B, "transport": plan}
print(f"{(~clean).float().mean():.0%} of this batch is called noisy.")
for name, each in plans.items():
    print(
        f"{name}: the anchors get {each[:, B:].sum():.0%} of the mass, "
        f"and the busiest column {each.sum(0).max() * 2 * B:.1f} times an even share"
    )

# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Checks on the text below
if UNDER_TEST:
    assert (plan * B).max() <= 0.5 + 1e-4 and abs(plan[:, B:].sum() - 0.5) < 1e-4
    assert 4 < plans["softmax"].sum(0).max() * 2 * B < 6

# %% [markdown]
# **Optimal transport prevents crowding.** Under the softmax, the busiest destination receives about five times an even
# share. Under the transport plan, every destination receives exactly one share.
#
# **The fixed column sums also have a price.** Each row has a mass of $1/B$ to send, but each column accepts only
# $1/(2B)$, so no query can send more than half of its mass to one destination. And the anchors would get half of the
# mass even if the whole batch were clean. ConeSep therefore does not use the plan by itself, but blends it with the
# partition.
#
# ## Exercises
#
# Run all the cells above first. Then replace each `raise` with your own code and run its cell. The check prints
# "Correct." or gives you a hint.
#
# ### Exercise 1 (easy): the error in both marginals
#
# The error in section 4 looked only at the rows, because the columns had just been scaled. Write an error that works
# for any $N \times M$ matrix. Add up the absolute differences between each row sum and $1/N$, and the absolute
# differences between each column sum and $1/M$.


# %%
def marginal_error(plan):
    raise NotImplementedError


check_marginal_error(marginal_error)

# %% [markdown]
# <details><summary>Solution</summary>
#
# ```python
# def marginal_error(plan):
#     rows, columns = plan.shape
#     return (plan.sum(1) - 1 / rows).abs().sum() + (plan.sum(0) - 1 / columns).abs().sum()
# ```
#
# </details>
#
# ### Exercise 2 (medium): marginals that are not uniform
#
# You are given `cost`, of shape `[N, M]`, and positive marginals `u`, of shape `[N]`, and `v`, of shape `[M]`, which
# each sum to 1. Run 500 iterations and return only the plan, of shape `[N, M]`. Your solver must handle forbidden
# routes, which are given as infinite costs, and it must work when the kernel would underflow.


# %%
def weighted_plan(cost, u, v, epsilon):
    raise NotImplementedError


check_weighted_plan(weighted_plan)

# %% [markdown]
# <details><summary>Solution</summary>
#
# ```python
# import torch
#
#
# def weighted_plan(cost, u, v, epsilon):
#     log_kernel, g = -cost / epsilon, torch.zeros_like(v)
#     for _ in range(500):
#         f = u.log() - (log_kernel + g).logsumexp(1)
#         g = v.log() - (log_kernel + f[:, None]).logsumexp(0)
#     return (f[:, None] + log_kernel + g).exp()
# ```
#
# This is the solver of section 5, because nothing in our derivation needed uniform marginals.
#
# </details>
#
# ### Exercise 3 (hard): unbalanced transport, with flexible column sums
#
# In section 7, the fixed column sums forced half of the mass onto the anchors. Let us relax them. Keep each row sum at
# $1/N$, but replace the constraint on the columns with a penalty, which has the weight $\rho \ge 0$ and is zero when
# every column meets its demand. With the column sums $c_j = \sum_i P_{ij}$ and the demands $v_j = 1/M$, minimise
#
# $$
# \langle P, C \rangle - \varepsilon H(P) + \rho \sum_j c_j \log \frac{c_j}{v_j} .
# $$
#
# Repeat the steps of sections 3 and 4 to find the new update for $b$. Only the rows need Lagrange multipliers now. Run
# 500 iterations, and return the plan, of shape `[N, M]`. Scale the rows last, so that their sums are exact. You may
# assume that the kernel does not underflow.
#
# What plan do you expect at $\rho = 0$? And what do you expect as $\rho$ grows?


# %%
def relaxed_plan(cost, epsilon, rho):
    raise NotImplementedError


check_relaxed_plan(relaxed_plan)

# %% [markdown]
# <details><summary>Solution</summary>
#
# ```python
# import torch
#
#
# def relaxed_plan(cost, epsilon, rho):
#     rows, columns = cost.shape
#     kernel, a = torch.exp(-cost / epsilon), cost.new_ones(rows)
#     for _ in range(500):
#         b = (1 / columns / (kernel.T @ a)) ** (rho / (rho + epsilon))
#         a = 1 / rows / (kernel @ b)
#     return a[:, None] * kernel * b
# ```
#
# In the derivative of the Lagrangian, the term $\rho \log (c_j / v_j)$ takes the place of the price $\beta_j$. The
# derivative also gains the constant $\rho$. This multiplies every entry of the plan by the same factor, which we can
# count as part of $a$. Hence $b_j = (v_j / c_j)^{\rho / \varepsilon}$. Now substitute $c_j = b_j (G^\top a)_j$ and
# solve for $b_j$. The result is the old update, raised to the power $\rho / (\rho + \varepsilon)$.
#
# At $\rho = 0$ every $b_j$ is 1, and the plan is the softmax. As $\rho$ grows, the power approaches 1, and we get back
# the plan of Sinkhorn's algorithm.
#
# </details>
#
# ## Summary
#
# - With entropy regularisation, the optimal plan is the Gibbs kernel with its rows and columns rescaled. Sinkhorn's
#   algorithm scales them in turn, in the log domain if $\varepsilon$ is small.
# - Twenty iterations are enough at our $\varepsilon$, as the paper claims.
# - Uniform marginals prevent crowding, but they give the anchors half of the mass, however much noise there is.
#
# ## Next lesson and further reading
#
# We now have all the parts of ConeSep. [Lesson 04](04_train.ipynb) turns the transport plan into a loss, and trains the
# complete method. To learn more about the ideas of this lesson, see:
#
# - **The algorithm in machine learning.** Cuturi, *Sinkhorn Distances: Lightspeed Computation of Optimal Transport*,
#   2013.
# - **The proofs, and the log domain.** Peyré and Cuturi, *Computational Optimal Transport*, 2019, chapter 4.
