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
# Suppose that a search model has learned some wrong training examples. In each of them, the vector of a query now lies
# close to an image that does not answer the query. To undo the damage, we want to move each such query away from its
# false match and towards some other vector. If every query chooses its own destination,
# many queries may crowd into the same spot. How can we choose the destinations for a whole batch together, and do it
# fast enough for every training step?
#
# ConeSep, the method that this course teaches, treats this as a problem of **optimal transport**, and solves it with
# the **Sinkhorn-Knopp algorithm** (Sinkhorn's algorithm, for short). In sections 1 to 5 we derive the algorithm from a
# tiny example, implement it, and make it numerically safe. In sections 6 to 8 we apply it to a real training batch, and
# test the paper's claim that 10 to 20 iterations are enough.
#
# **You will be able to** derive Sinkhorn's updates, write a solver that does not underflow, and interpret a transport
# plan.
#
# **This lesson assumes** PyTorch, the softmax and partial derivatives. You need to know nothing about optimal
# transport. Section 6 recalls what it needs from lessons [00](00_ntc_noise.ipynb), [01](01_gfq_geometry.ipynb) and
# [02](02_nbl_negative_composition.ipynb). **It takes** about 45 minutes to read, and under a minute to run once the
# image features are cached. [The glossary](../docs/glossary.md) lists every symbol.
#
# **To experiment,** change the constant `SMALL_EPSILON` or `SIGMA`, and run the cells from there on. If a cell would
# use values that were made with the old constant, it prints an "Out of date" note that names the cells to run again.
# The folded cells check the text against your results, and tell you if a sentence no longer holds.
#
# The diagram below shows where optimal transport stands in ConeSep. It is the core of the third module, Boundary-based
# Targeted Unlearning (BTU).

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
# We begin with a problem that is small enough to solve by hand. Two bakeries each bake half of a town's bread, and two
# cafés each need half of the bread. Carrying one unit of bread from bakery $i$ to café $j$ costs $C_{ij}$:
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
# - Row $i$ of the plan must sum to $u_i$, the *supply* that bakery $i$ bakes. Column $j$ must sum to $v_j$, the
#   *demand* of café $j$. These required sums are called the **marginals**, and a plan that has them is *valid*. Our
#   marginals will be *uniform*: if the plan has $N$ rows and $M$ columns, then $u_i = 1/N$ and $v_j = 1/M$.
#
# The **optimal transport problem** is to find the cheapest plan that has the required marginals.
#
# In our example there is only one number to choose. If bakery 1 sends $t$ to café 1, then it must send its remaining
# $1/2 - t$ to café 2, and bakery 2 must supply whatever each café still lacks. So bakery 2 sends $1/2 - t$ to café 1,
# and $t$ to café 2. The **total cost** of the plan, written $\langle P, C \rangle$, is
#
# $$
# \langle P, C \rangle = \sum_{ij} P_{ij} C_{ij} = 1 t + 2 (1/2 - t) + 2 (1/2 - t) + 5 t = 2 + 2t .
# $$

# %%
bakery_cost = torch.tensor([[1.0, 2.0], [2.0, 5.0]])


def bakery_plan(t):
    return torch.tensor([[t, 0.5 - t], [0.5 - t, t]])


def total_cost(plan, cost):
    return (plan * cost).sum()


for t in (0.0, 0.25, 0.5):
    assert total_cost(bakery_plan(t), bakery_cost) == 2 + 2 * t

# %% [markdown]
# The total cost is lowest at $t = 0$. Surprisingly, the best plan does not use the cheapest route at all. Every loaf
# that goes from bakery 1 to café 1, at a cost of 1, forces another loaf to go from bakery 2 to café 2, at a cost of 5.
# This is the point of deciding together: the best destination for one row depends on what the other rows need.
#
# ## 2. Entropy regularisation makes the plan smooth
#
# The exact problem has two drawbacks for use in training.
#
# First, its solution is unstable. The total cost is a linear function of $t$, so its minimum always lies at one end of
# the range, and a tiny change in the costs can make it jump to the other end. To see this, let the largest cost
# $C_{22}$ vary. The total cost is then $2 + (C_{22} - 3) t$. With $C_{22} = 3.01$ the best plan still has $t = 0$. With
# $C_{22} = 2.99$ it has $t = 1/2$, and every loaf changes its route. Our costs will come from a partly trained network,
# so we do not want the plan to depend on their second decimal place.
#
# Second, a large problem of this kind needs a general solver for *linear programs*, which are problems with a linear
# cost and linear constraints. Such solvers run badly on a GPU.
#
# One change removes both drawbacks. The **entropy** $H(P)$ of a plan is large when the mass is spread over many routes.
# We reward a high entropy, with a weight $\varepsilon$ that we are free to choose:
#
# $$
# \text{minimise} \quad \langle P, C \rangle - \varepsilon H(P), \qquad H(P) = -\sum_{ij} P_{ij} \log P_{ij} .
# $$
#
# We call this expression the **objective**. Adding the entropy term is known as *entropy regularisation*.


# %%
def objective(plan, cost, epsilon):
    entropy = -torch.xlogy(plan, plan).sum()  # xlogy takes 0 · log 0 to be 0
    return total_cost(plan, cost) - epsilon * entropy


# %% [markdown]
# For the bakeries, the objective is $2 + 2t + 2 \varepsilon [t \log t + (1/2 - t) \log (1/2 - t)]$. To find its
# minimum, we set the derivative with respect to $t$ to zero, and solve for $t$:
#
# $$
# 2 + 2 \varepsilon \log \frac{t}{1/2 - t} = 0 \quad \Longrightarrow \quad t = \frac{1}{2} \mathrm{sigmoid}(-1 / \varepsilon) .
# $$
#
# We check this formula in two ways: against a search over a grid of values of $t$, and against the solver in the
# course's library, which we are about to rebuild. Then we plot the objective for four values of $\varepsilon$.

# %%
grid = torch.linspace(0, 0.5, 501)
curves = {}
for e in (0.0, 0.5, 1.0, 2.0):
    curves[e] = torch.stack([objective(bakery_plan(t), bakery_cost, e) for t in grid])
    best_t = torch.sigmoid(-1 / torch.tensor(e)) / 2

    assert_close(grid[curves[e].argmin()], best_t, atol=2e-3, rtol=0)
    if e > 0:
        assert_close(sinkhorn(bakery_cost, e).plan, bakery_plan(best_t), atol=1e-4, rtol=0)

show(plots.bakeries(grid, curves, bakery_plan), "03_bakeries")

# %% [markdown]
# The left panel shows the objective, and the two small matrices are the best plans without entropy and with a large
# $\varepsilon$. At $\varepsilon = 0$ the objective is a straight line. For any positive $\varepsilon$ it is a bowl with
# a single lowest point, and that point moves smoothly when the costs change.
#
# You can think of $\varepsilon$ as a temperature. When $\varepsilon$ is near zero, we get the cheapest plan. When
# $\varepsilon$ is large, the costs hardly matter, and every route carries about the same mass.
#
# ## 3. The form of the optimal plan, from Lagrange multipliers
#
# For the bakeries, we could reduce the problem to a single unknown. A training batch will give us a plan with 128 rows
# and 256 columns. That makes 32,768 unknowns, which are all tied together by the marginals, so we need a general
# method.
#
# The method of *Lagrange multipliers* replaces the constraints with prices. Instead of enforcing the marginals, we
# charge a price $\alpha_i$ for each unit of mass that leaves row $i$, and a price $\beta_j$ for each unit that arrives
# in column $j$. These prices are the multipliers, and they may be negative. Adding them to the objective gives the
# **Lagrangian**:
#
# $$
# \mathcal{L} = \langle P, C \rangle - \varepsilon H(P) + \sum_i \alpha_i \Big( \sum_j P_{ij} - u_i \Big) + \sum_j \beta_j \Big( \sum_i P_{ij} - v_j \Big) .
# $$
#
# Why does this help? For any plan that has the required marginals, both brackets are zero, so $\mathcal{L}$ equals the
# objective. Now fix some prices, and find the matrix that minimises $\mathcal{L}$ *without* any constraint. For most
# prices, this matrix has the wrong row and column sums. But suppose that we find prices for which its sums are right.
# The matrix is then a valid plan. It has the lowest $\mathcal{L}$ of all matrices, so it certainly has the lowest
# $\mathcal{L}$ of all valid plans. For valid plans $\mathcal{L}$ is the objective, so we have found the optimal plan.
#
# This leaves us two tasks: to minimise $\mathcal{L}$ for given prices, which we do now, and to find the right prices,
# which we do in section 4.
#
# The first task is easy, because without constraints we can treat each entry of $P$ separately. The derivative of
# $x \log x$ is $\log x + 1$, and $P_{ij}$ appears in exactly one row sum and one column sum, so
#
# $$
# \frac{\partial \mathcal{L}}{\partial P_{ij}} = C_{ij} + \varepsilon (\log P_{ij} + 1) + \alpha_i + \beta_j .
# $$
#
# We let autograd check this derivative. From here on we use a random 6 × 10 cost matrix, because the symmetry of the
# bakeries could hide a mistake.

# %%
torch.manual_seed(0)
cost, epsilon = 0.5 + 1.5 * torch.rand(6, 10), 0.2
u, v = torch.full((6,), 1 / 6), torch.full((10,), 1 / 10)
alpha, beta = torch.randn(6), torch.randn(10)  # any prices will do for now


def lagrangian(plan):
    return objective(plan, cost, epsilon) + alpha @ (plan.sum(1) - u) + beta @ (plan.sum(0) - v)


def slope(plan):  # the derivative above, for every entry at once
    return cost + epsilon * (plan.log() + 1) + alpha[:, None] + beta


anywhere = torch.rand(6, 10, requires_grad=True)
assert_close(torch.autograd.grad(lagrangian(anywhere), anywhere)[0], slope(anywhere))

# %% [markdown]
# At the minimum the derivative is zero, which gives $\log P_{ij} = -1 - (\alpha_i + C_{ij} + \beta_j) / \varepsilon$.
# When we take the exponential of both sides, the sum becomes a product of three factors. The first factor depends only
# on the row, the second only on the cost of the route, and the third only on the column:
#
# $$
# P_{ij} = \underbrace{e^{-1 - \alpha_i / \varepsilon}}_{a_i} \cdot \underbrace{e^{-C_{ij} / \varepsilon}}_{G_{ij}} \cdot \underbrace{e^{-\beta_j / \varepsilon}}_{b_j} , \qquad \text{that is,} \qquad P = \mathrm{diag}(a) G \mathrm{diag}(b) .
# $$

# %%
kernel = torch.exp(-cost / epsilon)
a, b = torch.exp(-1 - alpha / epsilon), torch.exp(-beta / epsilon)
assert_close(slope(a.diag() @ kernel @ b.diag()), torch.zeros(6, 10))

# The library's plan has this form too: divided by G it is a_i · b_j, which its first column and first row determine.
ratio = sinkhorn(cost, epsilon).plan / kernel
assert_close(ratio, torch.outer(ratio[:, 0], ratio[0] / ratio[0, 0]), rtol=1e-4, atol=0)

# %% [markdown]
# Here $\mathrm{diag}(a)$ is the matrix with the vector $a$ on its diagonal and zeros elsewhere. The matrix $G$ is
# called the **Gibbs kernel**, or just the kernel, and has nothing to do with the kernel of a convolution. Its entries
# are large for cheap routes and tiny for expensive ones. (The paper's appendix calls this matrix $K$.)
#
# So the optimal plan is simply $G$, with each row $i$ multiplied by a number $a_i$ and each column $j$ multiplied by a
# number $b_j$. We call these numbers the **scales**. All three factors are positive, so the condition $P_{ij} \ge 0$
# holds automatically. And instead of 32,768 unknowns, we now have to find only the 128 + 256 numbers in $a$ and $b$.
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
# The **error** tells us how far we are from a valid plan. Each iteration ends by making the column sums exact, so the
# error needs to look only at the row sums. It is measured in units of mass: an error of 0.01 means that the surpluses
# and shortfalls of all the rows add up to 1% of the total mass.


# %%
def solve_on_kernel(cost, epsilon, iterations):
    rows, columns = cost.shape
    u, v = 1 / rows, 1 / columns
    kernel = torch.exp(-cost / epsilon)  # [N, M]
    b, errors = cost.new_ones(columns), []
    for _ in range(iterations):
        a = u / (kernel @ b)  # [N] now the rows are right
        b = v / (kernel.T @ a)  # [M] now the columns are right
        errors.append((a * (kernel @ b) - u).abs().sum())
    return a[:, None] * kernel * b, torch.stack(errors)


def assert_matches_library(solve, cost, epsilon, forbidden=None):
    """The same plan, and the same error after every iteration. Section 6 explains `forbidden`."""
    for iterations in (2, 30):
        theirs = sinkhorn(cost.float(), epsilon, forbidden, iterations=iterations, stop_early=False)
        masked = cost if forbidden is None else cost.masked_fill(forbidden, torch.inf)
        plan, errors = solve(masked, epsilon, iterations)
        assert_close(plan.float(), theirs.plan, atol=1e-7, rtol=2e-3)
        assert_close(errors.float(), theirs.errors, atol=5e-5, rtol=2e-3)


assert_matches_library(solve_on_kernel, cost, epsilon=0.2)

# %% [markdown]
# That is the whole algorithm: two matrix-vector products in a loop. To see what the steps do, let us follow them on the
# bakeries, with $\varepsilon = 1$. The figure shows the matrix at four stages, with its row and column sums. A sum is
# printed in bold when it has reached the required 0.5.

# %%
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
if UNDER_TEST:  # Scaling the columns disturbs the row sums
    row_errors = [(stage.sum(1) - 0.5).abs().sum() for stage in stages.values()]
    assert row_errors[1] < 1e-6 and row_errors[2] > 0.1
if UNDER_TEST:  # after ten iterations all four sums are correct
    assert row_errors[3] < 1e-5

# %% [markdown]
# The first panel is the kernel $G = e^{-C / \varepsilon}$. In the second panel we have scaled its rows. Exponentiating
# and then normalising each row is an operation that you already know: a **softmax** with the temperature $\varepsilon$.
# At this stage each bakery has chosen independently, and café 1 receives far too much.
#
# In the third panel we have scaled the columns. The crowded café gets a smaller $b_j$, which corresponds to a higher
# price, and the neglected café gets a larger $b_j$. Scaling the columns disturbs the row sums, but the disturbance
# shrinks with every iteration, and after ten iterations all four sums are correct (the last panel). Sinkhorn and Knopp
# proved that this process converges for any positive matrix, and they gave the conditions under which it still
# converges when some entries are zero.
#
# Here is a good way to remember the result. *A softmax fixes only the sum of each row. A transport plan is like a
# softmax that also fixes the sum of each column.*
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
if UNDER_TEST:  # The whole plan is NaN
    assert zeros.all(0).any() and sharp_plan.isnan().all()

# %% [markdown]
# The whole plan is NaN. Our derivation is correct, but floating-point numbers cannot hold the values that it needs. The
# smallest positive float32 is about $e^{-103}$. A cost of 1 now gives a kernel entry of $e^{-200}$, which is rounded to
# zero. This is called **underflow**. Once a whole row or column of $G$ is zero, the update divides by zero and gets
# infinity. The next step multiplies that infinity by zero and gets NaN, which then spreads to every entry. Using
# float64 only postpones the problem, since float64 underflows at about $e^{-745}$.
#
# The plan itself would fit in float32 without trouble, because its entries lie between 0 and 1. Only its factors are
# extreme: each entry is a tiny $G_{ij}$ multiplied by a huge $a_i b_j$. So the remedy is to never compute those
# factors, and to work with their logarithms instead. This is called working in the **log domain**. Write $f = \log a$
# and $g = \log b$, and take the logarithm of both updates. Each division becomes a subtraction, and each matrix-vector
# product becomes the logarithm of a sum of exponentials:
#
# $$
# f_i \leftarrow \log u_i - \log \sum_j e^{g_j - C_{ij} / \varepsilon} , \qquad g_j \leftarrow \log v_j - \log \sum_i e^{f_i - C_{ij} / \varepsilon} , \qquad P_{ij} = e^{f_i - C_{ij} / \varepsilon + g_j} .
# $$
#
# PyTorch's `logsumexp` computes such sums safely. It first takes out the largest exponent $m$, using
# $\log \sum e^{x} = m + \log \sum e^{x - m}$. One term of the remaining sum is then exactly 1, so the sum cannot
# underflow to zero.


# %%
def solve_in_logs(cost, epsilon, iterations):
    rows, columns = cost.shape
    u, v = torch.tensor(1 / rows), torch.tensor(1 / columns)
    log_kernel = -cost / epsilon  # [N, M]
    g, errors = cost.new_zeros(columns), []
    for _ in range(iterations):
        f = u.log() - (log_kernel + g).logsumexp(1)  # [N]
        g = v.log() - (log_kernel + f[:, None]).logsumexp(0)  # [M]
        plan = (f[:, None] + log_kernel + g).exp()
        errors.append((plan.sum(1) - u).abs().sum())
    return plan, torch.stack(errors)


assert_matches_library(solve_in_logs, cost, epsilon=0.2)
assert_matches_library(solve_in_logs, cost, epsilon=0.005)
assert_matches_library(solve_on_kernel, cost.double(), epsilon=0.005)  # float64 can still cope here

# %% [markdown]
# We now have two solvers: the *kernel solver* of section 4, which works with $G$ itself, and the *log-domain solver*.
# To compare them, we run both for a range of $\varepsilon$, from 1 down to 0.002. For each $\varepsilon$ we
# record how much of the kernel underflows, and the total cost of each solver's plan.

# %%
epsilons = torch.logspace(0, -2.7, 14)
underflowed = torch.stack([(torch.exp(-cost / e) == 0).float().mean() for e in epsilons])
on_kernel = torch.stack([total_cost(solve_on_kernel(cost, e, 600)[0], cost) for e in epsilons])
in_logs = torch.stack([total_cost(solve_in_logs(cost, e, 600)[0], cost) for e in epsilons])

survived = on_kernel.isfinite()
assert_close(on_kernel[survived], in_logs[survived], atol=1e-3, rtol=0)
show(plots.underflow(epsilons, underflowed, on_kernel, in_logs), "03_underflow")

# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Checks on the text below
if UNDER_TEST:  # The kernel solver tolerates some zeros, and then fails
    assert survived[:7].all() and not survived[-3:].any()
if UNDER_TEST:  # The log-domain solver works for every
    assert in_logs.isfinite().all()

# %% [markdown]
# Read both panels from right to left, in the direction in which $\varepsilon$ shrinks. The left panel shows more and
# more of the kernel underflowing to zero. The kernel solver tolerates some zeros, and then fails. In the right panel, a
# cross marks each $\varepsilon$ at which it returned NaN. (A NaN has no height, so we draw the crosses on the other
# solver's line.) The log-domain solver works for every $\varepsilon$. Wherever both solvers work, they agree, because
# they are the same algorithm.
#
# The log domain is slower, however. It takes the exponential of every entry in every iteration, whereas the kernel
# solver takes those exponentials only once. The library's `sinkhorn` therefore first compares $\varepsilon$ with the
# range of the costs, to see whether the kernel could underflow. If it could, the library works in the log domain, and
# otherwise it uses the kernel. Our comparisons with the library, at $\varepsilon = 0.2$ and at $\varepsilon = 0.005$,
# have tested both cases.
#
# ## 6. ConeSep's transport problem: targets, anchors and a mask
#
# We are ready to apply the algorithm to ConeSep. Here is what we need from the earlier lessons:
#
# - In composed image retrieval, a query is a reference image and a text such as "make it red", and the answer is a
#   target image. We train on batches of $B$ such **triplets**, some of which are wrong
#   ([lesson 00](00_ntc_noise.ipynb)).
# - The network that we train is called the **composer**. For each triplet, it produces three unit vectors: the query
#   $F_c$, the target $F_t$, and an **anchor** $F_{neg}$. The anchor is meant to stand for what the query does *not* ask
#   for, and it gives the query of a wrong triplet somewhere else to move to
#   ([lesson 02](02_nbl_negative_composition.ipynb)).
# - ConeSep guesses which triplets are wrong. It calls the half of the batch that the model fits worst *noisy*, and the
#   other half *clean* ([lesson 01](01_gfq_geometry.ipynb)). In the rest of this lesson, "clean" and "noisy" refer to
#   this **clean/noisy partition**, which can be mistaken.
#
# To get realistic vectors, we train ConeSep for eight epochs on **wardrobe**, the course's built-in dataset of
# garments, with half of the triplets corrupted. The composer's inputs are features from the frozen backbone called
# `small`, which is ResNet-18 and MiniLM. Then we compute the vectors and the partition for eight training batches, with
# dropout switched off.

# %% tags=["nbval-ignore-output"]
SIGMA = 0.5  # the share of corrupted triplets
experiment = prepare(Config(sigma=SIGMA, epochs=8, warmup_epochs=3, batch_size=128, device="cpu"))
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


batches = [embed(ids) for ids in torch.randperm(len(experiment.data))[: 8 * B].view(8, B)]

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

for mask in (None, forbidden):
    assert_matches_library(solve_on_kernel, real_cost, 0.2, mask)
    assert_matches_library(solve_on_kernel, real_cost.double(), 0.005, mask)
    assert_matches_library(solve_in_logs, real_cost, 0.2, mask)
    assert_matches_library(solve_in_logs, real_cost, 0.005, mask)

# %% [markdown]
# A 128 × 256 matrix is too large to read, so we draw the cost matrix for just twelve triplets of this batch, six clean
# and six noisy.

# %%
few = torch.cat([clean.nonzero()[:6, 0], (~clean).nonzero()[:6, 0]])
small_cost, small_forbidden = problem(query[few], target[few], anchor[few], clean[few])
show(plots.masked_cost(small_cost, small_forbidden, clean[few], setting), "03_mask")

# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Checks on the text below
if UNDER_TEST:  # a query's own anchor tends to be cheaper than the other anchors
    assert real_cost[:, B:].diagonal().mean() < real_cost[:, B:].mean() - 0.1

# %% [markdown]
# Each row is a query, each column is a destination, and a dark cell is a cheap route. The crosses mark the forbidden
# routes: the own anchor for the six clean queries, and the own target for the six noisy queries.
#
# In the right half, a query's own anchor tends to be cheaper than the other anchors, for clean and noisy queries alike.
# This may seem odd for a vector that should be the query's opposite, but the query and its anchor are made from the
# same reference and the same text.
#
# The route to the own anchor in fact costs somewhat less than 1. That means a small positive cosine, not far from a
# right angle. The route is cheap only by comparison, because most other routes cost more than 1. But mass goes to the
# routes that are cheap by comparison, so we need the mask to keep the clean queries away from their own anchors.
#
# We have not seen the paper's full text, and [our sources](../docs/paper.md) disagree about $Z$ and the mask. We follow
# a public note, in which another reader restates the paper's equations. The paper's figure and the authors' code fill
# the right half of $Z$ with the cosines between anchors and *targets*. The authors' code also has a different mask. It
# forbids the same column, the last one, for all the clean queries, whereas we forbid each clean query's own anchor. The
# solver is the same in every case.
#
# ## 7. How many iterations does Sinkhorn's algorithm need?
#
# The paper's appendix says that the algorithm typically converges in 10 to 20 iterations. To test this claim, we have
# to settle two details.
#
# First, we have to say what "converges" means. We try two definitions: an error below 1%, and an error below 0.1%.
#
# Second, we need a value of $\varepsilon$, which our sources for the paper do not give. This course trains with
# $\varepsilon = 0.05$ and exactly 20 iterations. The authors' code first divides all the costs by the largest one. It
# then uses $\varepsilon = 0.03$, and allows up to 100 iterations. So we try six values of $\varepsilon$ on each of our
# eight batches, and count the iterations that they need.

# %% tags=["nbval-ignore-output"]
problems = [problem(*batch) for batch in batches]
histories = {e: [] for e in (0.2, 0.1, 0.05, 0.03, 0.01, 0.005)}
for e, runs in histories.items():
    for batch_cost, batch_mask in problems:
        result = sinkhorn(batch_cost, e, batch_mask, iterations=3000, tolerance=1e-3)
        runs.append(result.errors)

needed = {  # for each error limit, the iterations taken to get below it: [ε, batch]
    limit: torch.tensor([[int((errors > limit).sum()) + 1 for errors in runs] for runs in histories.values()])
    for limit in (0.01, 0.001)
}
for e, loose, tight in zip(histories, needed[0.01], needed[0.001], strict=True):
    print(f"ε = {e:<5}  median iterations to 1%: {loose.median():3}   to 0.1%: {tight.median():3}")


first_batch = {
    e: sinkhorn(real_cost, e, forbidden, iterations=100, stop_early=False).errors for e in (0.1, 0.05, 0.03, 0.01)
}
show(plots.convergence(first_batch, list(histories), needed, setting), "03_iterations")

# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Checks on the text below
if UNDER_TEST:  # every batch reaches an error below 1% within 20 iterations
    assert all(errors[-1] < 1e-3 for runs in histories.values() for errors in runs)  # all converged
    assert needed[0.01][:3].max() <= 20  # ε of 0.05 or more
if UNDER_TEST:  # is within 1% of the fully converged plan
    assert (plan - sinkhorn(real_cost, 0.05, forbidden).plan).abs().sum() < 0.01
if UNDER_TEST:  # no batch reaches an error of 1% in 20 iterations
    assert needed[0.01][-2:].min() > 20  # ε of 0.01 or less

# %% [markdown]
# The left panel shows how the error falls on one batch. The right panel shows how many iterations each $\varepsilon$
# needs. In both panels, the grey band marks the paper's 10 to 20 iterations.
#
# At our $\varepsilon$ of 0.05, the claim holds: every batch reaches an error below 1% within 20 iterations. The
# stricter limit of 0.1% takes about twice as many iterations, as the printed medians show. On the first batch we also
# compare the plans themselves. The plan after 20 iterations is within 1% of the fully converged plan: the absolute
# differences between their entries add up to less than 0.01.
#
# But the number of iterations depends on $\varepsilon$ and on the costs. At $\varepsilon = 0.01$, no batch reaches an
# error of 1% in 20 iterations, and reaching 0.1% takes longer still.
#
# The prices from section 3 explain why a small $\varepsilon$ is slow. To balance the plan, the prices have to grow
# until they are about as large as the differences between the costs. But the algorithm updates the scales $a$ and $b$,
# and a large change in a scale is only a small change in its price. We defined $b_j = e^{-\beta_j / \varepsilon}$, so
# $\beta_j = -\varepsilon \log b_j$. Even an iteration that doubles $b_j$ changes the price by only
# $\varepsilon \log 2$. The smaller $\varepsilon$ is, the smaller these steps are, and the more of them we need. Working
# in the log domain prevents NaNs, but it does not reduce the number of iterations.
#
# ### Try it: change ε and the number of iterations
#
# The figure below shows the plan for our twelve triplets, so here $B = 12$. A dark cell now means a large mass. We
# multiply the plan by $B$, so that each row should sum to 1, and the bars on the right show the actual row sums. (The
# sliders appear when you run the notebook.)
#
# 1. Lower $\varepsilon$ until the plan is sharp, and watch the row sums move away from 1.
# 2. Raise the number of iterations until the row sums return to 1.
# 3. Set $\varepsilon$ to its largest value. How few iterations are enough now?


# %%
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
# ## 8. Where the plan sends each query's mass
#
# You might expect the plan to send each clean query entirely to its own target, and each noisy query entirely to its
# own anchor. The marginals make this impossible. Each row has a mass of $1/B$ to send, but each column accepts only
# $1/(2B)$. This has two consequences, whatever the model has learned:
#
# 1. No query can send more than half of its mass to any one destination.
# 2. The $B$ anchors together receive exactly half of all the mass, no matter how many triplets are noisy.
#
# $$
# \frac{P_{ij}}{u_i} \le \frac{v_j}{u_i} = \frac{1}{2} , \qquad \sum_i \sum_{j \gt B} P_{ij} = B \cdot \frac{1}{2B} = \frac{1}{2} .
# $$
#
# The formula on the left states the first consequence: $P_{ij} / u_i$ is the share of query $i$'s mass that goes to
# destination $j$. The formula on the right states the second, by adding up the anchors' columns, $j \gt B$.
#
# Let us confirm both. We replace the model's partition with partitions of our own, which call between 0% and 100% of
# the batch noisy. For each partition, we add up the mass that the anchors receive.
#
# For comparison, we do the same with a softmax over each query's allowed routes. Under this softmax, each query chooses
# independently of the other queries. The next cell only computes these numbers. We plot them afterwards, in the right
# panel of the next figure.


# %%
def alone_and_together(clean):
    cost, forbidden = problem(query, target, anchor, clean)
    alone = (-cost / 0.05).masked_fill(forbidden, -torch.inf).softmax(1) / B
    return {"softmax": alone, "transport": sinkhorn(cost, 0.05, forbidden).plan}


noisy_shares = torch.linspace(0, 1, 5)
on_anchors = {"softmax": [], "transport": []}
for share in noisy_shares:
    overridden = alone_and_together(torch.arange(B) >= share * B)
    assert (overridden["transport"] * B).max() <= 0.5 + 1e-4
    assert_close(overridden["transport"][:, B:].sum(), torch.tensor(0.5))
    for name, candidate in overridden.items():
        on_anchors[name].append(float(candidate[:, B:].sum()))

# %% [markdown]
# For the left panel we go back to the model's own partition. We divide each query's mass among four kinds of
# destination: its own target, the other targets, its own anchor, and the other anchors. To measure crowding, we also
# compare the mass of the busiest column with an even share, $1/(2B)$.


# %% tags=["nbval-ignore-output"]
def destinations(plan):
    targets, anchors = (plan * B).chunk(2, dim=1)  # [B, B] each
    own_target, own_anchor = targets.diagonal(), anchors.diagonal()
    return torch.stack([own_target, targets.sum(1) - own_target, own_anchor, anchors.sum(1) - own_anchor], dim=1)


plans = alone_and_together(clean)
shares = {
    f"{kind}, {name}": destinations(candidate)[rows].mean(0)
    for kind, rows in (("clean", clean), ("noisy", ~clean))
    for name, candidate in plans.items()
}
busiest = {name: float(candidate.sum(0).max() * 2 * B) for name, candidate in plans.items()}
for name, load in busiest.items():
    print(f"{name}: the busiest column takes {load:.1f} times an even share")

show(plots.mass(shares, noisy_shares, on_anchors, setting), "03_mass")

# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Checks on the text below
if UNDER_TEST:  # the busiest destination receives more than twice an even share
    assert busiest["softmax"] > 2 and abs(busiest["transport"] - 1) < 1e-3
if UNDER_TEST:  # a clean query still favours its own target, and a noisy query still favours its own anchor
    assert shares["clean, transport"][0] > 0.1 and shares["noisy, transport"][2] > 0.1  # an even spread gives 1/256
if UNDER_TEST:  # clean queries have to send a good part of their mass to the anchors of other triplets
    assert shares["clean, transport"][3] > max(0.15, shares["clean, softmax"][3])
    assert shares["noisy, transport"][3] > shares["noisy, softmax"][3]
if UNDER_TEST:  # the softmax sends more mass to the anchors when more of the batch is called noisy
    assert on_anchors["softmax"][-1] > on_anchors["softmax"][0] + 0.1

# %% [markdown]
# **Optimal transport prevents crowding**, which is what we wanted it for. Under the softmax, the busiest destination
# receives more than twice an even share of the mass (in this batch, from one seed). Under the transport plan, every
# destination receives exactly an even share.
#
# Each bar of the left panel shows where the average clean or noisy query sends its mass. Under the transport plan, a
# clean query still favours its own target, and a noisy query still favours its own anchor. The grey segments may look
# just as large as the coloured ones. But a coloured segment is the mass of one destination, whereas a grey segment is
# the total of $B - 1$ destinations.
#
# **The fixed column sums also have a drawback.** Every column must be filled, so clean queries have to send a good part
# of their mass to the anchors of other triplets. Noisy queries do the same, and have less mass left for their own
# anchor. The right panel shows that the softmax sends more mass to the anchors when more of the batch is called noisy.
# The transport plan cannot adapt in this way: it would send half of the mass to the anchors even if the whole batch
# were clean.
#
# So the plan is a smooth and balanced suggestion of where each query could go, but the total mass on the anchors tells
# us nothing about how much noise there is. ConeSep therefore does not use the plan by itself.
# [Lesson 04](04_train.ipynb) blends the plan with the clean/noisy partition, turns the blend into a loss, and measures
# what that loss achieves.
#
# ## Exercises
#
# In each exercise, replace the `raise` with your own code and run the cell. The check prints "Correct." or gives you a
# hint.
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
# Take the absolute values before you add. Otherwise a surplus in one row would cancel a shortfall in another.
#
# </details>
#
# ### Exercise 2 (medium): marginals that are not uniform
#
# If you knew that only a fifth of the batch was noisy, you might want to give the anchors only a fifth of the mass. For
# that you need a solver that accepts any marginals.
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
# This is the log-domain solver of section 5, because nothing in our derivation needed uniform marginals. The two
# marginals only need to have the same total, and it must be possible to meet them with the routes that are allowed.
#
# </details>
#
# ### Exercise 3 (hard): unbalanced transport, with flexible column sums
#
# In section 8, the fixed column sums forced half of the mass onto the anchors. Let us relax them. Keep each row sum at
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
# the plan of Sinkhorn's algorithm. Transport with such penalties is called *unbalanced* optimal transport.
#
# </details>
#
# ## Summary
#
# - With entropy regularisation, the optimal plan is the Gibbs kernel with its rows and columns rescaled. Sinkhorn's
#   algorithm finds the plan by scaling the rows and the columns in turn.
# - A small $\varepsilon$ makes the kernel underflow. The same iterations run safely in the log domain.
# - At $\varepsilon = 0.05$, twenty iterations bring the error on a real batch below 1%, which agrees with the paper's
#   claim. At $\varepsilon = 0.01$ they do not. We measured a small model on wardrobe. The paper's model, BLIP-2, gives
#   different costs, and may need a different number of iterations.
# - Uniform marginals prevent crowding. They also limit every route to half of a query's mass, and they give the anchors
#   half of the total mass, however much noise there is.
#
# ## Next lesson and further reading
#
# We now have all the parts of ConeSep. [Lesson 04](04_train.ipynb) turns the transport plan into a loss, and trains the
# complete method. To learn more about the ideas of this lesson, see:
#
# - **Why the scaling converges.** Sinkhorn and Knopp, *Concerning nonnegative matrices and doubly stochastic matrices*,
#   1967.
# - **The algorithm in machine learning.** Cuturi, *Sinkhorn Distances: Lightspeed Computation of Optimal Transport*,
#   2013.
# - **The proofs, and the log domain.** Peyré and Cuturi, *Computational Optimal Transport*, 2019, chapter 4.
# - **Unbalanced transport (exercise 3).** Chizat, Peyré, Schmitzer and Vialard, *Scaling algorithms for unbalanced
#   optimal transport problems*, 2018.
# - **Optimal transport in ConeSep.** Li, Hu, Chen, Zhang, Fu and Nie, *ConeSep: Cone-based Robust Noise-Unlearning
#   Compositional Network for Composed Image Retrieval*, CVPR 2026, appendix A.
