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
# # 08 · Which part is wrong?
#
# **The question.** A triplet has three **parts**: a reference image, a text and a target image. When one part is wrong,
# the other two still belong together. If the reference is wrong, for example, the text still describes the target. A
# method that only sorts triplets into clean and noisy throws that away. Can we tell *which* part is wrong, and learn
# from the other two?
#
# **You will be able to** fit a Gaussian mixture that names a triplet's wrong part and estimates how much of a dataset is
# wrong, and say where such a model fails. The result is `conesep_plus`, which is **this project's own extension** and no
# part of the paper.
#
# **It assumes** the mixture of lesson [01](01_gfq_geometry.ipynb), the loss $L_{robust}$ of lesson
# [02](02_nbl_negative_composition.ipynb), and the rule for comparing results of lesson [05](05_benchmark.ipynb). You
# should also know covariance matrices and singular values. **It takes** about 30 minutes to read, and under a minute to
# run.
#
# We work on **wardrobe**, the course's built-in dataset of dyed garments, with features from the frozen backbone
# **`small`**. A share σ = 0.8 of the training triplets gets one part from another triplet. The prose describes these
# constants. If you change one, run all the cells below it again.

# %%
import ipywidgets
import torch
from torch.testing import assert_close

from conesep_course import UNDER_TEST
from conesep_course.exercises.studies import check_chance_strength, check_shares_kept, check_without_links
from conesep_course.plots import study_plots as plots
from conesep_course.plots.pictures import triplet_figure
from conesep_course.plots.style import show
from conesep_course.plots.widgets import explore
from conesep_course.studies.plans import PLUS_ABLATIONS
from conesep_course.studies.published import published
from conesep_lib import Config, prepare
from conesep_lib.methods import links
from conesep_lib.studies.plans import SEEDS
from conesep_lib.studies.tables import rows

# %% tags=["nbval-ignore-output"]
SIGMA = 0.8  # a third each of wrong references, wrong texts and wrong targets
experiment = prepare(Config(sigma=SIGMA, device="cpu"))
data = experiment.data
count = len(data)  # N
kind = experiment.record.kind  # [N] 0 if clean, or 1, 2 or 3 for the wrong part; used only to mark our answers

# %% [markdown]
# ## 1. Why we need another judge
#
# ConeSep's main rival, TME (CVPR 2025), already learns from two parts of a triplet. It trains on the triplets whose loss
# is small, and it adds two queries that each leave one part out: one has a learned vector in place of the reference, and
# the other has the difference of the two images in place of the text. On wardrobe at σ = 0.8, that raises the score from
# the 44.6<!-- runs("robust", "wardrobe", sigma=0.8) --> of plain $L_{robust}$ to 50.8<!-- runs("tme", "wardrobe", sigma=0.8) -->. But an oracle, which is told which triplets are clean, scores
# 60.5<!-- runs("oracle", "wardrobe", sigma=0.8) -->.
#
# Two things hold back both TME and ConeSep. First, the network that judges the triplets has also trained on them, so a
# wrong triplet that it has memorised looks clean. Second, neither method learns *which* part is wrong. We will build a
# **judge** that is too simple to memorise much, and that names the wrong part.
#
# ## 2. Measuring how two parts are correlated
#
# ### Whitening and the cross-covariance
#
# A network can memorise because it has many parameters. Our judge will therefore be a linear model of the frozen features.
#
# First we simplify each part. We keep only its main directions of variation, the **principal components**: 64 for an image and 48 for a text. Then
# we scale each component to variance 1. This is called **whitening**. Afterwards, the components *within* one part are uncorrelated.
#
# *Between* two parts, clean data is still correlated. For example, the text "is red" goes with a red target. Let $t_i$
# and $y_i$ be the whitened text and target of triplet $i$, and let $N$ be the number of triplets. The
# **cross-covariance** $C_{ty}$ holds the correlation of every component of the text with every component of the target:
#
# $$C_{ty} = \frac1N \sum_i t_i y_i^\top = U \,\mathrm{diag}(\lambda)\, V^\top$$
#
# The right side is its singular value decomposition. Each column of $U$ is a direction for the text, and the same column
# of $V$ is the matching direction for the target. The singular value $\lambda$ is the correlation along those two
# directions, which we call their **strength**. With $r$ for the reference, $C_{rt}$ and $C_{ry}$ are made in the same way.
#
# What does noise do to this matrix? Call a pair of parts **broken** if one of the two was shuffled. The parts of a broken pair are unrelated, so
# on average they add nothing to the sum, though they still count in $N$. Noise therefore multiplies $C_{ty}$ by a factor under 1 (exercise 1).
# The strengths *shrink*, but the directions $U$ and $V$ stay the same. That is good news: we can learn the structure of
# clean data from the noisy data, without first selecting any triplets.
#
# Let us check this for texts and targets. We compute the strengths on clean data, on our noisy data, and on texts and targets paired at random. The
# figure has a line for each, with the strengths sorted from the largest to the smallest.


# %%
def cross_covariance(x, y):  # [N, p] and [N, q] give [p, q]
    return x.T @ y / len(x)


untrained = experiment.trainer().composer  # only to standardise the features
parts = links.whitened_parts(untrained, data)  # reference, text and target: [N, 64], [N, 48] and [N, 64]
clean_parts = links.whitened_parts(untrained, experiment.replace(sigma=0).data)
shuffle = torch.randperm(count, generator=torch.Generator().manual_seed(0))
strengths = {
    "clean": torch.linalg.svdvals(cross_covariance(*clean_parts[1:])),
    f"σ = {SIGMA}": torch.linalg.svdvals(cross_covariance(*parts[1:])),
    "paired at random": torch.linalg.svdvals(cross_covariance(parts[1][shuffle], parts[2])),
}
chance = (48**0.5 + 64**0.5) / count**0.5
show(plots.strengths_figure(strengths, chance), "08_correlations")

# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Checks on the findings
if UNDER_TEST:  # Noise has multiplied the strong correlations by about the share of unbroken pairs
    assert abs(strengths[f"σ = {SIGMA}"][:5].sum() / strengths["clean"][:5].sum() - (1 - 2 * SIGMA / 3)) < 0.1
if UNDER_TEST:  # texts and targets that were paired at random show correlations too
    assert 0.8 * chance < strengths["paired at random"][0] < 1.1 * chance

# %% [markdown]
# Noise has multiplied the strong correlations by about the share of unbroken pairs. A wrong text or a wrong target breaks the pair of text and target,
# while a wrong reference does not. So a share of two thirds of σ is broken, which at σ = 0.8 is about half.
#
# Now look at the grey line: texts and targets that were paired at random show correlations too. These arise by chance, because a finite
# sample never averages to exactly 0. For parts with $p$ and $q$ components, the largest is about $c = (\sqrt p + \sqrt q)/\sqrt N$, which is
# the dashed line (exercise 2). These correlations are accidents of our sample. A judge that used them would be memorising, which is what we set out to avoid.
#
# ### Removing the correlations that arise by chance
#
# The usual cure is to reduce every strength on purpose. We subtract $c^2$ from each squared strength, and drop the directions for which nothing is left.
# Writing $[v]_+$ for $\max(v, 0)$, our estimate of the cross-covariance becomes
#
# $$\hat C_{ty} = U \,\mathrm{diag}\Big(\sqrt{[\lambda^2 - c^2]_+}\Big)\, V^\top$$
#
# We call this estimate the **link** between the two parts.


# %%
def link(x, y):
    u, values, vt = torch.linalg.svd(cross_covariance(x, y), full_matrices=False)
    by_chance = (x.shape[1] ** 0.5 + y.shape[1] ** 0.5) / len(x) ** 0.5
    return u @ torch.diag((values**2 - by_chance**2).relu().sqrt()) @ vt


assert_close(link(*parts[1:]), links.link(*parts[1:], torch.ones(count)), atol=2e-3, rtol=0)

# %% [markdown]
# ## 3. A Gaussian for each kind of triplet
#
# There are four **kinds** of triplet: it is clean, or its reference, its text or its target is wrong. Each kind is a hypothesis about a given
# triplet. We now describe each hypothesis by a Gaussian distribution, so that we can ask which one explains the triplet best.
#
# Join a triplet's three whitened parts into one vector $z$. We model clean triplets as a Gaussian with mean 0 and covariance matrix
# $A_{clean}$. The matrix is a 3 × 3 grid of blocks, one for each pair of parts. Thanks to
# whitening, the blocks on its diagonal are identity matrices. The other blocks are the links of section 2, which we now write without their hats.
#
# A triplet with a wrong reference follows the same distribution, except that its reference is independent of its other two parts. In a
# Gaussian, independent means uncorrelated. So we get its covariance by setting the reference's cross-covariances to zero:
#
# $$A_{clean} = \begin{pmatrix} I & C_{rt} & C_{ry} \\ C_{tr} & I & C_{ty} \\ C_{yr} & C_{yt} & I \end{pmatrix}
# \qquad A_{reference} = \begin{pmatrix} I & 0 & 0 \\ 0 & I & C_{ty} \\ 0 & C_{yt} & I \end{pmatrix}$$
#
# The covariances for a wrong text and a wrong target are made in the same way, so the three kinds of noise need no parameters of their own.
# The links are estimated separately, so the matrix that they form might have a negative eigenvalue. A Gaussian's covariance must have only positive
# eigenvalues. The code therefore replaces every eigenvalue that is under 0.1 with 0.1.
#
# The **evidence** $E_k$ for hypothesis $k$ is the likelihood of $z$ under that hypothesis's Gaussian. Up to a constant, its logarithm is
#
# $$\log E_k = -\tfrac12 z^\top A_k^{-1} z - \tfrac12 \log\det A_k$$

# %%
z = torch.cat(parts, dim=1)  # [N, 176]
part_of = torch.cat([torch.full((part.shape[1],), index) for index, part in enumerate(parts)])  # of each component
covariance = links.clean_covariance(parts, torch.ones(count, 4))  # the blocks above, with no eigenvalue under 0.1


def log_evidence(wrong):  # `wrong` marks the wrong part's components, and none for a clean triplet
    cut = covariance * (wrong[:, None] == wrong)
    return -(z @ cut.inverse() * z).sum(1) / 2 - cut.logdet() / 2


evidence = torch.stack([log_evidence(part_of == index) for index in (-1, 0, 1, 2)], dim=1)  # [N, 4]
assert_close(evidence, links.log_likelihoods(parts, covariance), atol=1e-2, rtol=1e-3)

# %% [markdown]
# ## 4. Naming the wrong part, and estimating σ
#
# ### From evidence to probabilities
#
# We want the probability $b_{ik}$ that triplet $i$ follows hypothesis $k$, which is called the **posterior**. Bayes' rule gives it from the evidence,
# provided that we know the share $\pi_k$ of all triplets that follow each hypothesis. Nobody tells us these shares. But if we had the
# posteriors, we could estimate $\pi_k$ by averaging $b_{ik}$ over the triplets. So each of the two can be computed from the other:
#
# $$b_{ik} \propto \pi_k E_{ik}, \qquad \pi_k = \frac1N \sum_i b_{ik}$$
#
# So we start with equal shares, and apply the two equations in turn. This is the expectation-maximisation (EM) of lesson 01, with only the
# shares left to fit. It also gives us an estimate of σ, namely $1 - \pi_{clean}$.


# %%
def posterior(log_evidence):  # [N, 4] gives [N, 4]
    b = log_evidence.softmax(1)
    for _ in range(50):
        b = (log_evidence + (b.mean(0) + 1e-6).log()).softmax(1)
    return b


assert_close(posterior(evidence), links.posterior(evidence))

# %% [markdown]
# ### Two corrections: folds and rounds
#
# Our judge still has two flaws, and both make the data look cleaner than it is.
#
# The first flaw is that each triplet helped to compute the correlations by which it is judged. A wrong triplet pulls each entry of the
# cross-covariances a little towards its own values. There are thousands of entries, and together these small pulls make the triplet seem to fit. We
# correct this by **cross-validation**. We split the triplets
# into five groups, called **folds**, and judge each fold with correlations computed from the other four.
#
# The second flaw is that noise has shrunk the correlations. Our "clean" Gaussian was fitted to all the triplets, wrong ones included. It therefore
# expects only weak agreement between the parts, and a triplet whose parts do not agree can pass as clean. We can correct this now that we have
# posteriors. We compute the cross-covariance of each pair of parts
# again, and weight each triplet by the probability that this pair is unbroken. For example, the text and the target belong together if the triplet
# is clean or has a wrong reference, so their weight is $b_{clean} + b_{reference}$. Better correlations give better posteriors, so we
# repeat the process for five **rounds**.
#
# The library's `evidence_by_round` does both. The first figure shows what each correction does to the estimate of σ. The second shows
# the posteriors, and its slider sets the number of rounds.

# %% tags=["nbval-ignore-output"]
by_round = links.evidence_by_round(parts, fold=torch.arange(count) % 5)  # [rounds, N, 4]
judges = {"no folds, one round": evidence, "folds, one round": by_round[0], "folds, five rounds": by_round[-1]}
estimates = {name: 1 - float(posterior(each)[:, 0].mean()) for name, each in judges.items()}
show(plots.estimates_figure(estimates, SIGMA), "08_estimates")


def draw_posteriors(rounds):
    b = posterior(by_round[rounds - 1])
    right = (b.argmax(1) == kind).float().mean()
    title = f"On wardrobe with small, after round {rounds}, {right:.0%} of the triplets are judged correctly"
    return plots.belief_figure(b, kind, title)


explore(draw_posteriors, "08_posteriors", rounds=ipywidgets.IntSlider(5, 1, 5, description="rounds"))
belief = posterior(by_round[-1])  # [N, 4] the finished judge's posteriors

# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Checks on the findings
if UNDER_TEST:  # each correction moves the estimate towards the true σ
    errors = [abs(each - SIGMA) for each in estimates.values()]
    assert errors[0] > errors[1] > errors[2] and errors[2] < 0.1
if UNDER_TEST:  # the right answer has the tallest bar in every panel
    assert [int(belief[kind == each].mean(0).argmax()) for each in range(4)] == [0, 1, 2, 3]
if UNDER_TEST:  # The judge names the right kind for most triplets
    assert (belief.argmax(1) == kind).float().mean() > 0.5

# %% [markdown]
# In the first figure, which comes from one seed, each correction moves the estimate towards the true σ. In the second,
# each panel holds the triplets of one true kind, and the right answer has the tallest bar in every panel. We have not
# trained any network to get here.
#
# ## 5. Repairing a wrong text by borrowing another
#
# When the text is wrong, the two images still belong together, and only need a text that describes their difference.
# With our Gaussian we can ask which *real* text in the training set would fit, and borrow it.
#
# To try the text $t_j$ of triplet $j$ on triplet $i$, we put it between triplet $i$'s two images, and call the joined vector $z_{ij}$. We
# could measure the fit by the text's likelihood given the images, but a very ordinary text has a high likelihood whatever the images are, and would be
# chosen too often. So we ask how much *likelier*
# the text becomes once we have seen the images: $\log p(t_j \mid \text{images}) - \log p(t_j)$.
#
# Our clean Gaussian gives the first term. A whitened text is modelled as a standard Gaussian, so subtracting $\log p(t_j)$ adds
# $\tfrac12 t_j^\top t_j$. Leaving out the terms that are the same for every $j$, the fit is
#
# $$\text{fit}_{ij} = -\tfrac12 z_{ij}^\top A_{clean}^{-1} z_{ij} + \tfrac12 t_j^\top t_j$$
#
# We take the three triplets whose texts are most surely wrong. For each, we borrow the best text among the 1,000 triplets that look cleanest.

# %%
sharpened = links.clean_covariance(parts, belief)
donors = belief[:, 0].topk(1000).indices  # the triplets that look cleanest


def fit(i):  # of each donor's text, for triplet i: [donors]
    swapped = torch.where(part_of == 1, z[donors], z[i])
    return -(swapped @ sharpened.inverse() * swapped).sum(1) / 2 + parts[1][donors].square().sum(1) / 2


doubted = belief[:, 2].topk(3).indices  # the three surest to have a wrong text
assert_close(
    fit(doubted[0]).softmax(0), links.text_fit(parts, sharpened, doubted, donors)[0].softmax(0), atol=1e-2, rtol=0
)

repaired = data.triplets[doubted]
repaired[:, 1] = data.triplets[donors[torch.stack([fit(i).argmax() for i in doubted])], 1]
before_and_after = torch.stack([data.triplets[doubted], repaired], dim=1).flatten(0, 1)
labels = ["as given", "with the borrowed text"] * len(doubted)
show(
    triplet_figure(experiment.dataset, before_and_after, "Three wrong texts on wardrobe, and those borrowed", labels),
    "08_borrowed",
)

# %% [markdown]
# Each row shows one triplet twice, first with its given text and then with the borrowed text. Read each borrowed text against its two images. In our
# saved run, each one names the target's colour correctly, which the given
# texts do not. But none describes the change exactly, and the one in the second row has the change backwards. A borrowed text is only a guess, so
# training does not commit to one. At each epoch it draws one of the triplet's 32 best texts at random.
#
# ## 6. The whole method: conesep_plus
#
# `conesep_plus` applies $L_{robust}$ to three versions of each triplet. Their weights come from the triplet's posteriors
# $b$, and from the estimated share of clean triplets, $\pi_{clean}$.
#
# | version of the triplet | its weight |
# | --- | --- |
# | as it is given | $b_{clean} + \min(1,\, 2\pi_{clean}^2)\; o \,(1 - b_{clean})$ |
# | **the text alone**, with an average image in place of the reference | $b_{reference}$ |
# | with **the borrowed text** | $(1 - \pi_{clean})^2 \; b_{text}$ |
#
# A linear judge can mistake a difficult triplet for a wrong one, so the network gives a **second opinion** $o$, which is
# 1 if the triplet's loss is small, and 0 otherwise. Such a triplet gets back some of the weight that the judge took away,
# and it gets back more when the dataset looks mostly clean. A guessed text is worth the risk only when clean triplets are
# scarce, so its weight falls as the dataset looks cleaner.
#
# There is no version for a wrong target, because that leaves the query with no image to find. The squares and the factor
# of 2 were chosen by experiment, and do not follow from the Gaussians.

# %%
small_loss = torch.arange(count) % 2 == 0  # o; in training, the network's losses decide it each epoch
share = belief[:, 0].mean()
weights = [
    belief[:, 0] + min(1, 2 * share**2) * small_loss * (1 - belief[:, 0]),
    belief[:, 1],
    (1 - share) ** 2 * belief[:, 2],
]

plus = experiment.replace(method="conesep_plus").trainer().method
plus.belief.copy_(belief)
plus.clean.copy_(small_loss)
assert_close(weights, list(plus.weights(torch.arange(count))))

# %% [markdown]
# ## 7. Does conesep_plus work?
#
# ### Which of its ingredients matter?
#
# The figure shows stored ablations on wardrobe, and on Shoes, a dataset of photographs with texts written by people. Each
# tick is one seed, and each dot is a mean. A dot to the left of the vertical line means that the ingredient was useful.

# %%
title = "How removing each ingredient changes the score of conesep_plus"
show(plots.ablation_figure(published("plus"), list(PLUS_ABLATIONS), title), "08_ablations")

# %% [markdown]
# The judge matters most. Without it, the score on wardrobe at σ = 0.8 is much lower (−10.6 ± 3.1<!-- lead("the links", "conesep_plus", "wardrobe", study="plus", sigma=0.8) -->). The text alone and the
# borrowed text each add a few points there. The second opinion helps on Shoes with no added noise, for a reason that we
# will meet below.
#
# After shuffling, a triplet's true text is still in the training set, so borrowing might work only by finding it again.
# That trick would fail on real data. We therefore [deleted the true texts and trained again](../docs/results.md#conesep_plus),
# and the gain remained.
#
# ### How does it compare with the other methods?
#
# The next figure shows the stored scores at σ = 0.8 in the three settings of lesson 05. Keep in mind that we designed our
# method on these two datasets, while the other methods were designed on other data.

# %%
heavy = rows(published("main", None), noise="mixed", sigma=0.8, seed=SEEDS)
compared = ["infonce", "robust", "tme", "conesep", "conesep_plus", "oracle"]
show(plots.datasets_figure(heavy, compared, "Our extension and five other methods, at σ = 0.8"), "08_comparison")

# %% [markdown]
# Our method scores higher than TME on wardrobe (+7.3 ± 2.7<!-- lead("conesep_plus", "tme", "wardrobe", sigma=0.8) -->). On Shoes with `small` it even scores higher than the oracle
# (+5.5 ± 2.1<!-- lead("conesep_plus", "oracle", "shoes", sigma=0.8) -->). This is possible because the oracle can only drop the wrong triplets, while our method learns from them.
# With SigLIP, noise does much less damage, and our method's lead over ConeSep is small (+0.6 ± 0.5<!-- lead("conesep_plus", "conesep", "siglip", sigma=0.8) -->).
#
# ### Where does it fail?
#
# **It assumes that a clean triplet's parts are linearly related.** If a correct text relates to its images in some other
# way, the judge takes it for a wrong one. With no added noise, the judge estimates σ at 0.03<!-- runs("conesep_plus", "wardrobe", measure="called_noisy", sigma=0) --> on wardrobe, but at
# 0.46<!-- runs("conesep_plus", "shoes", measure="called_noisy", sigma=0) --> on Shoes with `small`. This is why the second opinion helps there, and why you should not read the estimate as
# the share of errors in real data.
#
# **It assumes that a wrong part is independent of the other two.** That is true of a random shuffle, but most real
# mistakes stay close to the truth. On wardrobe, our method's gap to TME under hard noise is within noise
# (−0.6 ± 1.9<!-- lead("conesep_plus", "tme", "wardrobe", noise="hard") -->), and so is its gap to plain $L_{robust}$ under realistic noise (+0.5 ± 1.2<!-- lead("conesep_plus", "robust", "wardrobe", noise="realistic") -->). We see large gains only under heavy noise
# that was made by shuffling.
#
# ## Exercises
#
# Replace each `raise NotImplementedError` with your answer, and run the cell to have it checked.
#
# ### Exercise 1 (easy): how much does noise shrink each cross-covariance?
#
# The tensor `shares`, of shape `[4]`, holds the shares of triplets that are clean, that have a wrong reference, a wrong text and a wrong
# target. Return the three factors by which noise multiplies $C_{rt}$, $C_{ry}$ and $C_{ty}$, in that order.


# %%
def shares_kept(shares):
    raise NotImplementedError


check_shares_kept(shares_kept)

# %% [markdown]
# <details><summary>Solution</summary>
#
# ```python
# def shares_kept(shares):
#     return shares[0] + shares[[3, 2, 1]]
# ```
#
# Two parts belong together if the triplet is clean, or if its wrong part is neither of those two. For example, a wrong target leaves $C_{rt}$ intact.
# So even at σ = 1, each pair of parts is intact in a third of the
# triplets. That is why the judge works under such heavy noise.
#
# </details>
#
# ### Exercise 2 (medium): how strong are the correlations that arise by chance?
#
# Simulate two unrelated parts of `n` triplets, one with `p` and one with `q` standard normal components. Return the largest singular value
# of their cross-covariance, averaged over about ten trials. How close is it to the formula for $c$ in section 2?


# %%
def chance_strength(n, p, q):
    raise NotImplementedError


check_chance_strength(chance_strength)

# %% [markdown]
# <details><summary>Solution</summary>
#
# ```python
# import torch
#
#
# def chance_strength(n, p, q):
#     x, y = torch.randn(10, p, n), torch.randn(10, n, q)
#     return torch.linalg.svdvals(x @ y / n)[:, 0].mean()
# ```
#
# The result is a little under $c$. To halve $c$ you need four times as many triplets. Chance correlations are strongest when triplets are few, so for
# a very small dataset the library keeps fewer components. That makes $p$ and $q$ smaller, and $c$ with them.
#
# </details>
#
# ### Exercise 3 (hard): the evidence that one part is wrong
#
# The tensor `joined`, of shape `[N, d]`, holds one vector $z$ for each triplet, and `covariance`, of shape `[d, d]`, is $A_{clean}$. The boolean
# tensor `wrong`, of shape `[d]`, marks the components of one part. For each triplet, return $\log E$ for the hypothesis that this part is wrong,
# minus $\log E$ for the hypothesis that the triplet is clean. The result has shape `[N]`. What is the mean of your answer over clean triplets?
#
# Do not invert a matrix. Use `torch.linalg.cholesky`, which gives the **Cholesky factor**: the lower triangular matrix $R$ with $R R^\top = A$. Both terms
# of $\log E$ can be computed from $R$.


# %%
def without_links(joined, covariance, wrong):
    raise NotImplementedError


check_without_links(without_links)

# %% [markdown]
# <details><summary>Solution</summary>
#
# ```python
# import torch
#
#
# def without_links(joined, covariance, wrong):
#     def evidence(matrix):
#         root = torch.linalg.cholesky(matrix)
#         whitened = torch.linalg.solve_triangular(root, joined.T, upper=False)
#         return -whitened.square().sum(0) / 2 - root.diagonal().log().sum()
#
#     return evidence(covariance * (wrong[:, None] == wrong)) - evidence(covariance)
# ```
#
# The mean is the negative of the **mutual information** between that part and the other two, which measures how much the part tells us about them.
# If a part tells us little about the others, the two hypotheses have nearly the same evidence. Such a part is hard to catch when it is wrong.
#
# </details>
#
# ## What we found
#
# - A triplet with one wrong part still has two that belong together. A query that leaves out or replaces the wrong part can learn from them.
# - Shuffling shrinks the correlations between parts but keeps their directions, so a linear model can learn them from the noisy data.
# - Four Gaussians built from these correlations can name the wrong part and estimate σ, with no network.
# - This works when the wrong part is independent of the others, and when the true parts are linearly related. Real mistakes often break both assumptions.
#
# ## What to read next
#
# - Li et al., *Learning with Noisy Triplet Correspondence for Composed Image Retrieval*, CVPR 2025, for TME.
# - Hotelling, *Relations Between Two Sets of Variates*, 1936, for canonical correlations.
#
# This is the last lesson. To go further, [write a method of your own](../docs/own-code.md#your-own-method), and compare it with the others by the
# rule of lesson [05](05_benchmark.ipynb).
