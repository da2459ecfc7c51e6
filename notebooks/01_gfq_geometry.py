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
# # 01 · Geometric Fidelity Quantization: which triplets can we trust?
#
# Suppose that a model gives a training example a cosine similarity of 0.2. Is the example a match or a mistake? We
# cannot say until we know what similarity the model gives to inputs that are completely unrelated.
#
# ConeSep, the method that this course teaches, learns image search from data that is partly wrong. Its first module,
# **Geometric Fidelity Quantization** (GFQ), measures the similarity of unrelated inputs, and uses that level to divide
# every batch into clean and noisy examples. (Despite its name, GFQ has nothing to do with storing weights in fewer
# bits.) In this lesson we build GFQ in a dozen lines, measure how well it works, and find out when it fails.
#
# **You will be able to** measure what "unrelated" means in an embedding space, implement GFQ, compare it with selection
# by small loss, and recognise when GFQ is choosing at random.
#
# **This lesson assumes** PyTorch and [lesson 00](00_ntc_noise.ipynb), whose main terms we recall below. **It
# takes** about 45 minutes to read, and about a minute to run once the image features are cached.
# [The glossary](../docs/glossary.md) lists every symbol.
#
# **To experiment,** change the constant `SIGMA` and run the cells from there on. If a cell would use values that were
# made with the old constant, it prints an "Out of date" note that names the cells to run again. The folded cells check
# the text against your results, and tell you if a sentence no longer holds.
#
# ## What you need from lesson 00
#
# - A training example is a **triplet**: a reference image, a text that asks for a change, and the target image that
#   results. An example is a red dress, "is blue instead", and a blue dress.
# - Our dataset is **wardrobe**: 6,000 training triplets of garments, with generated colours, patterns and texts. We
#   corrupt a share $\sigma$ of the triplets, by replacing one of their three parts with a part of another triplet. We
#   call these triplets **wrong**, and the others **clean**.
# - A frozen **backbone** turns images and texts into features. We use the backbone called `small`, which is ResNet-18
#   for images and MiniLM for texts.
# - The **composer** is the small network that we train on those features. It turns the reference and the text into a
#   unit vector $F_c$, the query, and it turns the target into a unit vector $F_t$.
# - The cosine similarity of the two vectors is $s(F_c, F_t)$. In a batch of $B$ triplets, $S_{ij}$ is the similarity of
#   query $i$ with target $j$, so $S_{ii}$ is the similarity of triplet $i$'s query with its own target.
#
# The diagram below shows where GFQ stands in ConeSep. The faded boxes are the subjects of lessons 02 to 04.

# %%
import copy
import math
import textwrap

import ipywidgets
import pandas as pd
import torch
from sklearn.mixture import GaussianMixture
from torch.distributions import Normal
from torch.nn.functional import normalize
from torch.testing import assert_close

from conesep_course import UNDER_TEST
from conesep_course.exercises.gfq import check_best_purity, check_exact_boundary, check_threshold_cut
from conesep_course.plots import gfq_plots as plots
from conesep_course.plots.overview import method_figure
from conesep_course.plots.pictures import triplet_figure
from conesep_course.plots.style import KIND_COLOURS, show
from conesep_course.plots.widgets import explore
from conesep_lib import Config, gfq, prepare
from conesep_lib.composers.inference import embed_images, embed_queries
from conesep_lib.methods.infonce import infonce_by_row
from conesep_lib.methods.small_loss import low_loss_probability
from conesep_lib.noise import KINDS


def seeded(seed=0):  # each use starts afresh, so a cell gives the same result whenever it is run
    return torch.Generator().manual_seed(seed)


show(method_figure("GFQ"), "01_overview")

# %% [markdown]
# ## 1. The similarity of unrelated vectors
#
# ### Random directions are nearly orthogonal
#
# You might expect two unrelated vectors to have a cosine of 0. For directions that are drawn uniformly at random, that
# is right on average, and we can also work out how far from 0 the cosine usually is.
#
# Draw two unit vectors $u$ and $v$ in $D$ dimensions. Rotating both vectors does not change their cosine, so we may
# rotate until $u$ lies along the first axis. The cosine is then simply $v_1$, the first coordinate of $v$. This
# coordinate is as likely to be negative as positive, so its mean is 0. The $D$ squares $v_1^2, \dots, v_D^2$ add up to
# 1, and no coordinate is special, so each square has the mean $1/D$. Writing $\mathbb{E}$ for the mean and
# $\mathrm{Var}$ for the variance, we have
#
# $$
# \mathbb{E}[s(u, v)] = 0, \qquad \mathrm{Var}[s(u, v)] = \frac{1}{D} .
# $$
#
# Let us confirm both formulas by sampling.

# %%
random_cosines = {}
for width in (3, 16, 128):
    u, v = normalize(torch.randn(2, 20_000, width, generator=seeded()), dim=2)
    cosine = random_cosines[f"D = {width}"] = (u * v).sum(1)
    assert abs(cosine.mean()) < 0.02
    assert_close(cosine.var().item(), 1 / width, rtol=0.05, atol=0)

# %% [markdown]
# Our composer's vectors have $D = 128$ dimensions. There, the cosine of two random vectors has a standard deviation of
# $1/\sqrt{128} \approx 0.09$, so the vectors are *nearly orthogonal*.
#
# ### Learned features fill a cone
#
# The features of a neural network are not random directions, however. To see the difference, we load wardrobe with half
# of its triplets corrupted, pair its images at random, and compute the cosines of their backbone features. We do this
# twice: once with the features as they are, and once after subtracting their mean.

# %% tags=["nbval-ignore-output"]
SIGMA = 0.5  # the share of the triplets that we corrupt
assert 0.01 <= SIGMA <= 0.99, "The lesson needs both clean and wrong triplets: choose SIGMA from 0.01 to 0.99."
experiment = prepare(Config(sigma=SIGMA, epochs=10, device="cpu"))
setting = f"wardrobe, small backbone, σ = {SIGMA}"  # for the figures' titles
features, N = experiment.features, len(experiment.data)
everything = experiment.data.batch(torch.arange(N))  # backbone features of all N references, texts and targets


def unrelated_cosines(first, second):
    """Pair the rows of two sets of vectors at random."""
    shuffled = second[torch.randperm(len(second), generator=seeded(1))]
    return (normalize(first, dim=1) * normalize(shuffled, dim=1)).sum(1)


images = everything.target
centred = images - images.mean(0)
image_cosines = {
    "mean subtracted": unrelated_cosines(centred, centred),
    "as they are": unrelated_cosines(images, images),
}

groups = {"Random directions": random_cosines, "Wardrobe's image features, from the small backbone": image_cosines}
show(
    plots.cosine_histograms("Random directions are nearly orthogonal; a network's features are not", groups), "01_cones"
)

# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Checks on the text below
if UNDER_TEST:  # two unrelated garments have a cosine near 0.8
    assert image_cosines["as they are"].mean() > 0.6
if UNDER_TEST:  # none of their coordinates is negative
    assert images.min() >= 0
if UNDER_TEST:  # the cosines average about 0 again
    assert abs(image_cosines["mean subtracted"].mean()) < 0.1

# %% [markdown]
# The left panel shows random directions: the more dimensions, the closer the cosines are to 0. The right panel shows
# the backbone's features, where two unrelated garments have a cosine near 0.8. There are two reasons. The features come
# out of a ReLU, so none of their coordinates is negative. And all of our images have a white background and much else
# in common.
#
# Each feature vector is therefore the sum of a large part that all images share and a smaller part of its own. Vectors
# like these fill a narrow **cone** around their mean vector, which we call the cone's *axis*. When we subtract the mean
# (the grey histogram), the cosines average about 0 again.
#
# The queries can fill one cone and the targets another. What similarity should we then expect between a query and a
# target that have nothing to do with each other? We call this similarity the **chance level**. An unrelated query and
# target are independent random vectors. For independent numbers, the mean of a product is the product of the means, and
# the same holds for dot products. So the chance level is the dot product of the mean query and the mean target, which
# are the axes of the two cones:
#
# $$
# \mathbb{E}[s(F_c, F_t)] = \mathbb{E}[F_c] \cdot \mathbb{E}[F_t] .
# $$
#
# We check this formula on two made-up cones.

# %%
# Adding 0.8 to every coordinate gives the vectors a shared part.
toy_queries, toy_targets = normalize(0.8 + torch.randn(2, 500, 128, generator=seeded()), dim=2)
chance = toy_queries.mean(0) @ toy_targets.mean(0)
assert_close(chance, (toy_queries @ toy_targets.T).mean())
print(f"The chance level in the made-up cones is {chance:.1f}")

# %% [markdown]
# In these cones, the similarity of 0.2 from our opening question would be *below* the chance level. So a similarity
# means nothing until we compare it with the chance level. And we cannot measure that level just once, because training
# moves the cones. GFQ therefore takes a new measurement at every training step.
#
# ## 2. GFQ, step by step
#
# GFQ has three steps. It estimates the similarity of meaningless inputs, scores each triplet against that estimate, and
# divides the batch according to the scores.
#
# ### Step 1: estimate a boundary from random triplets
#
# GFQ builds **random triplets**, which cannot mean anything. The reference is an image of random pixels, the target is
# another such image, and the text is any text from the batch. These **noise images** look like television static.
# Despite the name, they have nothing to do with the noise in our training triplets.
#
# To make a noise image, we draw each pixel value $z$ from some distribution. We call this choice of distribution the
# **sampler**. The paper uses a Gaussian sampler, and also tries a uniform and a Laplace sampler. (The Laplace
# distribution has a sharper peak and longer tails than the Gaussian.) We give all three a mean of 0 and a variance of
# 1, like the normalised pixels of real images. Let $U$ be uniform on $[0, 1]$, and let $E_1$ and $E_2$ be exponential
# with mean 1. Then
#
# $$
# z_{\text{gaussian}} \sim \mathcal{N}(0, 1), \qquad z_{\text{uniform}} = \sqrt{3} (2U - 1), \qquad
# z_{\text{laplace}} = \frac{E_1 - E_2}{\sqrt{2}} .
# $$

# %%
shape = (4, 3, 64, 64)
E1, E2 = torch.empty(2, *shape).exponential_(generator=seeded())
noise = {
    "gaussian": torch.randn(shape, generator=seeded()),
    "uniform": math.sqrt(3) * (2 * torch.rand(shape, generator=seeded()) - 1),
    "laplace": (E1 - E2) / math.sqrt(2),
}

# Throughout, assert_close confirms that our code agrees with the course's library or with a formula.
for sampler in gfq.NOISE_SAMPLERS:
    assert_close(noise[sampler], gfq.noise_images(sampler, shape, seeded()))
    assert abs(noise[sampler].mean()) < 0.02 and abs(noise[sampler].var() - 1) < 0.05

# %% [markdown]
# A fourth sampler, called *empirical*, uses no noise images. It takes real images from the batch and pairs them at
# random.
#
# Whichever sampler we use, we pass $K$ random triplets through the model and average their similarities. The paper uses
# $K = 4$. This average is the **boundary** $\mathbb{B}$. (Take care not to confuse $\mathbb{B}$ with the batch size
# $B$.)
#
# $$
# \mathbb{B} = \frac{1}{K} \sum_{k=1}^{K} s(F_c^{(k)}, F_t^{(k)})
# $$
#
# We detach the boundary from the computation graph. The boundary is the standard by which triplets are judged, so the
# model should not be able to lower its loss by moving the boundary.


# %%
def boundary(queries, targets):  # [K, D] each
    return (queries * targets).sum(1).mean().detach()


four = toy_queries[:4].clone().requires_grad_(), toy_targets[:4]
assert_close(boundary(*four), gfq.boundary(*four))
assert not gfq.boundary(*four).requires_grad

# %% [markdown]
# ### Step 2: score each triplet by its fidelity
#
# Next we measure how far each triplet's similarity $S_{ii}$ lies above the boundary, and call this height $x_i$. The
# triplet's **fidelity** $\mathcal{F}_i$ is a polynomial of the height:
#
# $$
# x_i = \mathrm{clamp}\left(S_{ii} - \mathbb{B}, 0, \frac{1}{\sqrt{2}}\right), \qquad \mathcal{F}_i = x_i^2 (1 - x_i^2)
# $$
#
# The clamp has two effects. At the lower end, every triplet at or below the boundary gets a fidelity of exactly 0. From
# there, fidelity rises along an S-shaped curve to its peak of 0.25, at $x = 1/\sqrt{2}$. Beyond the peak the polynomial
# would fall again, which would punish the best triplets, so the upper end of the clamp holds fidelity at 0.25.


# %%
def fidelity(similarity, level):  # S_ii [B], and the boundary, which the code calls level
    x = (similarity - level).clamp(0, 1 / math.sqrt(2))
    return x**2 * (1 - x**2)


every_cosine = torch.linspace(-1, 1, 201)
for made_up in (-0.3, 0.1):
    assert_close(fidelity(every_cosine, made_up), gfq.fidelity(every_cosine, made_up))

# %% [markdown]
# ### Step 3: partition the batch into clean and noisy
#
# Finally, GFQ uses the fidelities to make the **clean/noisy partition** of the batch. We say that GFQ *keeps* the
# triplets that it calls clean. Remember that the partition is only a guess: GFQ can keep a wrong triplet, and it can
# call a clean triplet noisy.
#
# The partition has one setting, $\omega$, which controls how strict GFQ is. The paper seems to keep a triplet when
# $\mathcal{F}_i \ge \omega$, with $\omega = 0.5$. (We say "seems" because we know the paper only from the sources that
# we list below.) But our fidelity never exceeds 0.25, so this rule, read literally, would keep nothing. There are two
# sensible ways to read it:
#
# - The **share rule** treats $\omega$ as a share of the batch. It calls the $\lfloor \omega B \rfloor$ triplets with
#   the lowest fidelity noisy, and keeps the rest. The authors' code does this, and it is our default.
# - The **threshold rule** stays closer to the paper's words. It divides each fidelity by the highest fidelity in the
#   batch, and keeps the triplets for which this ratio is at least $\omega$.
#
# To write the rules as formulas, we sort the batch by fidelity, breaking ties at random. A triplet's *rank* is its
# position in this order, starting from 0 for the lowest fidelity. Then triplet $i$ is kept when
#
# $$
# \text{share: } \mathrm{rank}(\mathcal{F}_i) \ge \lfloor \omega B \rfloor, \qquad
# \text{threshold: } \frac{\mathcal{F}_i}{\max_j \mathcal{F}_j} \ge \omega .
# $$


# %%
def share_rule(scores, omega, generator):
    shuffled = torch.randperm(len(scores), generator=generator)  # decides the ties
    # One argsort lists the triplets from lowest to highest; a second turns that list into ranks.
    rank = shuffled[scores[shuffled].argsort(stable=True)].argsort()
    return rank >= math.floor(omega * len(scores))


def threshold_rule(scores, omega):
    return scores / scores.max() >= omega


# A made-up batch of ten, most of them well above a boundary of 0.1.
strong = fidelity(torch.tensor([-0.1, 0.25, 0.4, 0.55, 0.6, 0.65, 0.7, 0.75, 0.85, 0.95]), 0.1)
with_ties = fidelity(every_cosine, 0.1)
for scores in (strong, with_ties, torch.zeros(8)):
    for omega in (0.25, 0.5, 1.0):
        assert_close(share_rule(scores, omega, seeded()), gfq.partition(scores, omega, "share", seeded()))
        assert_close(threshold_rule(scores, omega), gfq.partition(scores, omega, "threshold"))

# %% [markdown]
# Let us draw the fidelity curve, and see what each rule keeps from the made-up batch of ten triplets.

# %%
x = torch.linspace(0, 1, 201)
curves = {"ours, held at its peak": fidelity(x, 0), "x²(1 − x²)": x**2 * (1 - x**2), "x²(x − 1)": x**2 * (x - 1)}
partitions = {"share": share_rule(strong, 0.5, seeded()), "threshold": threshold_rule(strong, 0.5)}
assert all(curve.max() < 0.2501 for curve in curves.values()) and curves["x²(x − 1)"].max() <= 0
assert partitions["share"].sum() == 5 and partitions["threshold"].sum() == 7

show(
    plots.fidelity_and_rules(
        "Fidelity never reaches 0.5, so ω must be a share or a relative threshold", x, curves, strong, partitions
    ),
    "01_fidelity",
)

# %% [markdown]
# The left panel shows our fidelity in blue. (The dashed and dotted curves are two other versions, which we discuss in a
# moment.) The right panel compares the two rules at $\omega = 0.5$. The share rule keeps half of any batch, however
# good the batch is. The threshold rule adapts to the batch, and here it keeps seven of the ten triplets.
#
# One property of fidelity will matter throughout this lesson: a higher similarity never gets a lower fidelity. So,
# **apart from ties, the share rule simply keeps the half of the batch with the highest** $S_{ii}$, wherever the
# boundary lies. The boundary affects the share rule only through the clamp, which makes some triplets tie.
#
# ### Where our sources disagree about GFQ
#
# We have not seen the paper's full text. We worked from a *summary* of the paper, from the paper's tables and its
# *figure* of the whole method, and from the authors' code. We also used a public *note*, in which another reader
# restates the paper's equations. These sources describe GFQ differently in three places.
#
# | | the figure, the summary and the note | the authors' code | this course |
# | --- | --- | --- | --- |
# | boundary | the mean over $K = 4$ random triplets | $B$ new pairs of noise images at each step, and the mean over all $B \times B$ combinations | $K = 4$ |
# | fidelity | $x^2(1 - x^2)$ in the figure, $x^2(x - 1)$ in the note | $x^2(1 - x^2)$, where $x$ is first divided by the largest $x$ in the batch | the figure's formula, held at its peak |
# | $\omega$ | a threshold of 0.5 on $\mathcal{F}$ | a share of the batch | the share rule; `partition="threshold"` selects the threshold rule |
#
# The paper's boundary and the boundary in the authors' code estimate the same quantity. The code just uses more
# samples.
#
# For fidelity we follow the paper's figure. The summary gives a fidelity of 0.249 for a clean example, which is just
# under the peak of $x^2(1 - x^2)$, the dashed curve in our plot above. The note's formula, the dotted curve, is never
# positive, so it could not give that value.
#
# The authors' code first divides every height $x$ by the largest height in the batch. This has a side effect: the best
# triplet of each batch lands at $x = 1$, where fidelity is 0. We measure the cost of this in section 5.
#
# The paper's full text may well settle these points. In particular, we may have misunderstood how the paper uses
# $\omega$.
#
# ## 3. The boundary of a trained model
#
# Now we apply GFQ to a real model. We train ConeSep for 10 epochs, instead of the usual 20, to keep the lesson quick.
# The first three epochs are a **warm-up**, in which the model trains on all triplets without GFQ, because an untrained
# model cannot judge them yet. After the warm-up, the model *unlearns* the triplets that GFQ calls noisy, which means
# that it pushes their queries away from their targets. Lessons 02 to 04 explain how; here we only need the trained
# model.
#
# We save a copy of the composer after every epoch, for section 6, and we take all measurements with dropout switched
# off. Our first question is whether the trained queries and targets form cones, as the backbone's features did.

# %% tags=["nbval-ignore-output"]
trainer = experiment.trainer()
snapshots = [copy.deepcopy(trainer.composer).eval()]
while trainer.epoch < experiment.config.epochs:
    trainer.train_epoch()
    snapshots.append(copy.deepcopy(trainer.composer))
model = snapshots[-1]


def embed(composer, triplets):
    """Fc and Ft, each [N, D]."""
    return embed_queries(composer, features, triplets), embed_images(composer, features.images, triplets[:, 2])


Fc, Ft = embed(model, experiment.data.triplets)
similarity = (Fc * Ft).sum(1)  # S_ii of every training triplet
learned = {
    "two queries": unrelated_cosines(Fc, Fc),
    "two targets": unrelated_cosines(Ft, Ft),
    "a query and a target": unrelated_cosines(Fc, Ft),
}

show(
    plots.cosine_histograms(
        "Queries and targets fill two cones that point away from each other",
        {f"{setting}, after epoch {trainer.epoch}": learned},
    ),
    "01_learned_cones",
)

# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Checks on the text below
if UNDER_TEST:  # unrelated queries resemble each other, and so do unrelated targets
    assert learned["two queries"].mean() > 0.15 and learned["two targets"].mean() > 0.15
if UNDER_TEST:  # the chance level lies well below zero
    assert learned["a query and a target"].mean() < -0.15

# %% [markdown]
# The queries and the targets do form cones. These are not the backbone's cones, because our composer begins by
# subtracting the mean from its input features. Training has produced new cones: unrelated queries resemble each other,
# and so do unrelated targets. (Their histograms, grey and amber, lie to the right of 0.) The blue histogram shows the
# similarity between a query and an unrelated target. The two cones point away from each other, so the chance level lies
# well *below* zero. For this model, the similarity of 0.2 from our opening question is far above chance.
#
# A contrastive loss does nothing to keep the chance level at zero. The loss applies a softmax to each row of $S$, and a
# softmax does not change when we add a constant to the whole row. So all the similarities can drift up or down together
# without changing the loss.
#
# ### Do the sampler and the number of samples matter?
#
# GFQ leaves us two choices: the sampler, and the number $K$ of random triplets. To compare the options, we keep the
# trained model fixed, and partition the training set batch by batch, with a fresh boundary for each batch, just as
# training does. Because we added the noise ourselves, we know which triplets are clean, and we can evaluate a partition
# with two numbers:
#
# - **Purity** is the share of the kept triplets that are truly clean. Keeping triplets at random gives a purity of
#   $1 - \sigma$, which is 0.5 here.
# - **Retention** is the share of the truly clean triplets that are kept.
#
# If you know precision and recall from classification, these are the precision and the recall of the class "clean".

# %%
kind, clean = experiment.record.kind, experiment.record.is_clean
batches = torch.randperm(N, generator=seeded()).tensor_split(N // 128)  # a little over 128 in each


def pick(rows, count, seed=0):
    return rows[torch.randint(len(rows), (count,), generator=seeded(seed))]


@torch.no_grad()
def embed_random_triplets(composer, sampler, count=1024):
    """Fc and Ft of random triplets. The backbone is frozen, so a pool of noise images was encoded in advance."""
    pool = everything.target if sampler == "empirical" else features.noise[sampler]
    return composer.query(pick(pool, count, 1), pick(everything.text, count, 2)), composer.target(pick(pool, count, 3))


def select(similarity, random_triplets, rule="share", K=4, score=fidelity):
    """GFQ over the whole training set: which triplets are kept, [N]."""
    queries, targets = random_triplets
    kept, generator = torch.empty(N, dtype=torch.bool), seeded()
    for ids in batches:
        drawn = torch.randint(len(queries), (K,), generator=generator)
        scores = score(similarity[ids], boundary(queries[drawn], targets[drawn]))
        kept[ids] = share_rule(scores, 0.5, generator) if rule == "share" else threshold_rule(scores, 0.5)
    return kept


def purity(kept, clean=clean):
    return clean[kept].float().mean().item()


def retention(kept, clean=clean):
    return kept[clean].float().mean().item()


# %% [markdown]
# We now try each of the four samplers with five values of $K$, under both rules. We name each boundary after its
# sampler: the *Gaussian boundary* comes from Gaussian noise images, and the *empirical boundary* from real images that
# are paired at random.

# %% tags=["nbval-ignore-output"]
random_triplets = {sampler: embed_random_triplets(model, sampler) for sampler in (*gfq.NOISE_SAMPLERS, "empirical")}
by_setting = {}
for sampler, pair in random_triplets.items():
    for K in (1, 2, 4, 16, 64):
        estimates = pick(torch.mul(*pair).sum(1), 500 * K).view(500, K).mean(1)  # 500 boundaries
        by_share, by_threshold = (select(similarity, pair, rule, K) for rule in ("share", "threshold"))
        by_setting[sampler, K] = {
            "boundary": estimates.mean().item(),
            "spread": estimates.std().item(),
            "share purity": purity(by_share),
            "threshold purity": purity(by_threshold),
            "threshold retention": retention(by_threshold),
        }
study = pd.DataFrame(by_setting).T

level = boundary(*random_triplets["gaussian"]).item()  # the Gaussian boundary, from many samples
assert abs(level - trainer.method.boundary(model, everything, 1024)) < 0.03  # the training loop finds the same

gaussian_gap = 100 * (study.loc["gaussian", 4] - study.loc["empirical", 4])
print("The Gaussian sampler minus the empirical sampler at K = 4, in percentage points:")
for measure in ("share purity", "threshold purity", "threshold retention"):
    print(f"  {measure}: {gaussian_gap[measure]:+.1f}")

show(
    plots.sampler_study(
        f"The sampler matters only under the threshold rule\n{setting}, after epoch {trainer.epoch}", study
    ),
    "01_samplers",
)

# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Checks on the text below
if UNDER_TEST:  # four samples have half the standard deviation of one
    assert 1.6 < study["spread"]["gaussian", 1] / study["spread"]["gaussian", 4] < 2.5
if UNDER_TEST:  # The three kinds of noise image give nearly the same boundary
    assert all(abs(study["boundary"][sampler, 4] - level) < 0.05 for sampler in gfq.NOISE_SAMPLERS)
if UNDER_TEST:  # The empirical boundary varies somewhat more
    assert study["spread"]["empirical"].mean() > study["spread"]["gaussian"].mean()
if UNDER_TEST:  # only the empirical boundary measures the chance level
    assert abs(study["boundary"]["empirical", 4] - Fc.mean(0) @ Ft.mean(0)) < 0.04
if UNDER_TEST:  # Noise images give a higher boundary
    assert level > study["boundary"]["empirical", 4] + 0.05
if UNDER_TEST:  # Under the share rule, neither the sampler nor the number of samples makes a difference
    assert study["share purity"].max() - study["share purity"].min() < 0.03
if UNDER_TEST:  # the higher boundary of the noise images gives more purity and less retention
    gaussian, empirical = study.loc["gaussian", 4], study.loc["empirical", 4]
    assert gaussian["threshold purity"] > empirical["threshold purity"] + 0.015
    assert gaussian["threshold retention"] < empirical["threshold retention"] - 0.03
if UNDER_TEST:  # also raises the purity a little
    assert study["threshold purity"][:, 64].mean() > study["threshold purity"][:, 1].mean()

# %% [markdown]
# **The boundary itself (top left).** The boundary is a mean of $K$ samples, so its standard deviation shrinks as
# $1/\sqrt{K}$: four samples have half the standard deviation of one. The three kinds of noise image give nearly the
# same boundary. The empirical boundary varies somewhat more from draw to draw, and the paper objects to the empirical
# sampler for that reason. However, only the empirical boundary measures the chance level, the centre of the blue
# histogram in the previous figure. Noise images give a *higher* boundary, and section 6 finds out why.
#
# **The share rule (top right).** Under the share rule, neither the sampler nor the number of samples makes a
# difference: the purity is about the same in every case. We predicted this in section 2: the share rule keeps the half
# with the highest similarities, wherever the boundary lies.
#
# **The threshold rule (bottom row).** Here the sampler does matter: the higher boundary of the noise images gives more
# purity and less retention. A larger $K$ also raises the purity a little. All of these results are from one seed.
#
# The paper ranks the Gaussian sampler first, then Laplace, then uniform, and finds that $K = 4$ is best. We see no
# clear order among those three samplers, but our test is narrower. The paper retrains a far larger model with each
# setting and compares retrieval scores, while we compare the partitions of one small model.
#
# ## 4. How corruption changes a triplet's similarity
#
# GFQ can only work if corrupting a triplet lowers its similarity. We can check this directly, because we still have the
# original version of every wrong triplet. We compute two similarities for each wrong triplet: one for the original
# version, which the model never saw, and one for the corrupted version, on which it trained. Like the paper, we show
# the pairs of values in a two-dimensional histogram, with one panel for each kind of noise.

# %%
original = torch.mul(*embed(model, experiment.dataset.train)).sum(1)  # S_ii before corruption

show(
    plots.clean_against_noisy(
        f"Corruption lowers similarity, but often not as far as the boundary\n{setting}, after epoch {trainer.epoch}",
        original,
        similarity,
        kind,
        level,
    ),
    "01_clean_against_noisy",
)

# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Checks on the text below
if UNDER_TEST:  # Most triplets lie below this diagonal
    masks = {name: experiment.record.of_kind(name) for name in KINDS[1:]}
    assert all((similarity < original)[mask].float().mean() > 0.75 for mask in masks.values())
if UNDER_TEST:  # Most triplets with a wrong target do land there
    assert (similarity[masks["target"]] > level).float().mean() < 0.35
if UNDER_TEST:  # most of these triplets stay above the boundary
    assert all((similarity[masks[name]] > level).float().mean() > 0.5 for name in ("reference", "text"))

# %% [markdown]
# The horizontal axis shows a triplet's similarity before corruption, and the vertical axis shows it afterwards. On the
# grey diagonal, corruption makes no difference to the similarity. Most triplets lie below this diagonal, so
# corruption does lower similarity, as we hoped.
#
# The dashed lines mark the boundary. Ideally, every triplet would lie to the right of the vertical dashed line and
# beneath the horizontal one. Its similarity would then be above the boundary when it is clean, and below the boundary
# once it is corrupted. Most triplets with a wrong target do land there, since neither the reference nor the text has
# anything to do with the new target. A wrong reference or a wrong text does less damage, because the other part of the
# query still fits the target, and most of these triplets stay above the boundary. So GFQ cannot simply keep everything
# above $\mathbb{B}$. That is why it needs step 3 and the parameter $\omega$.
#
# ### Try it: move the boundary and ω
#
# The figure below shows one batch. Each dot is a triplet, placed by its similarity and its true kind, and a filled dot
# is a triplet that GFQ keeps. A black ring marks a triplet that has changed sides, compared with the default settings
# (the share rule, $\omega = 0.5$ and the Gaussian boundary). The slider starts at $\omega = 0.35$, so some triplets
# have a ring already, and a few of them are shown beneath the plot. Try these two experiments:
#
# 1. Set $\omega$ to 0.5, so that the rings disappear. Then raise the boundary step by step. No triplet changes sides
#    until the boundary passes the batch's median similarity. After that, more than half of the triplets tie at a
#    fidelity of 0, and the share rule has to choose among them at random.
# 2. Switch to the threshold rule, and move the boundary again. Now even a small move changes the partition.

# %%
ids = batches[0]
by_default = gfq.partition(fidelity(similarity[ids], level), 0.5, "share", seeded())


def draw(level, omega, rule):
    kept = gfq.partition(fidelity(similarity[ids], level), omega, rule, seeded())
    triplets = experiment.data.triplets[ids]
    about = f"one batch of {setting}, after epoch {trainer.epoch}"
    return plots.crossings(experiment.dataset, triplets, kind[ids], similarity[ids], level, kept, by_default, about)


explore(
    draw,
    "01_explore",
    level=ipywidgets.FloatSlider(level, min=-0.8, max=0.8, step=0.02, description="boundary 𝔹"),
    omega=ipywidgets.FloatSlider(0.35, min=0, max=1, step=0.05, description="ω"),
    rule=ipywidgets.Dropdown(options=["share", "threshold"], description="rule"),
)

# %% [markdown]
# ## 5. GFQ compared with selection by small loss
#
# ### The usual method: a mixture of two Gaussians over the losses
#
# Before GFQ, the usual way to find wrong examples was **small-loss selection**. As lesson 00 showed, a model learns the
# clean triplets before it memorises the wrong ones, so after a short warm-up the clean triplets tend to have the
# smaller losses. Small-loss selection computes the InfoNCE loss $\ell_i$ of every training triplet, and trains only on
# the triplets whose loss is small.
#
# But how small is small? The standard answer lets the data decide. We assume that the losses come from a **mixture of
# two Gaussians**: a Gaussian with a low mean for the clean triplets, and a Gaussian with a high mean for the wrong
# ones. (These have nothing to do with GFQ's Gaussian sampler.)
#
# Gaussian $k$ has a mean $\mu_k$, a variance $v_k$, and a weight $\pi_k$, which is the share of the triplets that
# belong to it. Write $\mathcal{N}(\ell; \mu, v)$ for a Gaussian's density at the loss $\ell$. Bayes' rule then gives
# the probability $w_i$ that triplet $i$ belongs to the low Gaussian:
#
# $$
# w_i = \frac{\pi_{\text{low}} \, \mathcal{N}(\ell_i; \mu_{\text{low}}, v_{\text{low}})}{\pi_{\text{low}} \, \mathcal{N}(\ell_i; \mu_{\text{low}}, v_{\text{low}}) + \pi_{\text{high}} \, \mathcal{N}(\ell_i; \mu_{\text{high}}, v_{\text{high}})}
# $$
#
# We keep the triplets with $w_i \gt 0.5$, and we call this method the **small-loss mixture**. It needs no $\omega$,
# because the fit decides how many triplets to keep.
#
# The two means, two variances and two weights are fitted by *expectation-maximisation*, which repeats two steps. It
# computes every $w_i$ from the current Gaussians, and then it re-estimates each Gaussian from the losses, weighted by
# those probabilities. We let scikit-learn do the fitting, and try the method on made-up losses.


# %%
def clean_probability(losses):
    """w: [N] losses give [N] probabilities."""
    scaled = ((losses - losses.min()) / (losses.max() - losses.min())).double()[:, None]  # [N, 1], from 0 to 1
    fit = GaussianMixture(2, reg_covar=5e-4, random_state=0).fit(scaled.numpy())  # reg_covar keeps variances above 0
    weight, mean, variance = (torch.tensor(each).flatten() for each in (fit.weights_, fit.means_, fit.covariances_))
    weighted_density = weight * Normal(mean, variance.sqrt()).log_prob(scaled).exp()  # [N, 2]
    return (weighted_density[:, mean.argmin()] / weighted_density.sum(1)).float()


toy_losses = torch.cat([torch.linspace(0, 2, 70), torch.linspace(4, 8, 30)])  # 70 small losses and 30 large ones
assert_close(clean_probability(toy_losses), low_loss_probability(toy_losses))
print(f"The mixture keeps {(clean_probability(toy_losses) > 0.5).sum()} of the {len(toy_losses)} made-up triplets")

# %% [markdown]
# ### Which method keeps the purer set?
#
# The paper reports that GFQ keeps a purer set than an earlier method for noisy triplets, called TME, which is built on
# the small-loss mixture. (TME is cited at the end of this lesson.) The paper reports the largest advantage under **hard
# noise**, which is a wrong text between two images that look alike. We test this claim with two kinds of noise:
#
# - *Mixed noise*, which we have used so far, has wrong references, wrong texts and wrong targets in equal parts.
# - *Hard noise* (`noise="hard"`) corrupts only texts, in the triplets whose images are most alike.
#
# Take care not to confuse mixed noise with "the mixture", which always means the two Gaussians.
#
# For each kind of noise we train two models: a ConeSep model and a *small-loss model*. The small-loss model also starts
# with a warm-up. After that, we fit the mixture to its losses at the start of every epoch, and train it only on the
# triplets that the mixture keeps.
#
# Both models have the same main loss, the *robust loss* that you met in the tour. It comes from an earlier method
# called RCL, and it pushes a query away from the *other* targets of the batch, instead of pulling it towards its
# labelled target. Lesson 02 derives it; the details do not matter here.
#
# A smaller set is easier to keep pure, so a fair comparison must also look at how many triplets each method keeps. We
# therefore add a control, the *lowest-loss half*: the half of each batch that has the lowest losses under the
# small-loss model. This control keeps exactly as many triplets as GFQ's share rule.

# %% tags=["nbval-ignore-output"]
hard, small_loss = experiment.replace(noise="hard"), experiment.replace(method="small_loss")
hard_model = hard.trainer().fit().composer
kept, hard_similarity = {}, torch.mul(*embed(hard_model, hard.data.triplets)).sum(1)

for name, run, composer, own in (
    ("mixed", experiment, model, similarity),
    ("hard", hard, hard_model, hard_similarity),
):
    queries, targets = embed(small_loss.trainer(run.data).fit().composer, run.data.triplets)
    losses, lowest_half = torch.empty(N), torch.empty(N, dtype=torch.bool)
    for batch in batches:
        losses[batch] = infonce_by_row(queries[batch] @ targets[batch].T, run.config.tau)
        lowest_half[batch] = share_rule(-losses[batch], 0.5, seeded())
    gaussian_triplets = embed_random_triplets(composer, "gaussian")
    kept[name] = {
        "GFQ, share": select(own, gaussian_triplets),
        "GFQ, threshold": select(own, gaussian_triplets, "threshold"),
        "small-loss mixture": clean_probability(losses) > 0.5,
        "lowest-loss half": lowest_half,
    }

# %% tags=["nbval-ignore-output"]
truth = {"mixed": clean, "hard": hard.record.is_clean}
pure = pd.DataFrame({name: {by: purity(mask, truth[name]) for by, mask in kept[name].items()} for name in kept})
retained = pd.DataFrame({name: {by: retention(mask, truth[name]) for by, mask in kept[name].items()} for name in kept})

for rival in ("small-loss mixture", "lowest-loss half"):
    gaps = 100 * (pure.loc["GFQ, share"] - pure.loc[rival])  # in percentage points
    print(
        f"Purity of GFQ's share rule minus the {rival}: mixed noise {gaps['mixed']:+.1f}, hard noise {gaps['hard']:+.1f}"
    )

show(
    plots.kept_sets(
        f"Under hard noise, GFQ's set is purer than the mixture's, largely because it is smaller\n"
        f"{setting}, after epoch {trainer.epoch}, one seed",
        {"mixed": kind, "hard": hard.record.kind},
        kept,
    ),
    "01_purity",
)

# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Checks on the text below
if UNDER_TEST:  # GFQ's share rule and the small-loss mixture are within a few points of each other
    lead = pure.loc["GFQ, share"] - pure.loc["small-loss mixture"]
    assert abs(lead["mixed"]) < 0.06 and (pure > 0.6).all(axis=None)
if UNDER_TEST:  # Hard noise lowers the purity of both methods
    assert (pure["hard"] < pure["mixed"] - 0.04)[["GFQ, share", "small-loss mixture"]].all()
if UNDER_TEST:  # GFQ's set is now the purer one
    assert lead["hard"] > 0.04
if UNDER_TEST:  # The threshold rule is purer still
    assert pure["hard"].idxmax() == "GFQ, threshold" and retained["hard"]["GFQ, threshold"] < 0.7
if UNDER_TEST:  # The mixture keeps nearly every clean triplet
    assert (retained.loc["small-loss mixture"] > 0.9).all()
if UNDER_TEST:  # its purity comes close to GFQ's
    lead_at_equal_size = pure.loc["GFQ, share"] - pure.loc["lowest-loss half"]
    assert (lead_at_equal_size.abs() < 0.06).all() and lead_at_equal_size["hard"] < lead["hard"] - 0.03

# %% [markdown]
# Each bar is the set of triplets that one method keeps, coloured by what those triplets really are. The dotted line
# marks how many clean triplets there are in all. The differences in purity are printed above the figure, in percentage
# points.
#
# Under mixed noise, GFQ's share rule and the small-loss mixture are within a few points of each other. Hard noise
# lowers the purity of both methods, but the mixture suffers more, so GFQ's set is now the purer one. This result is
# from one seed, and it agrees with the paper. The threshold rule is purer still, but it throws away a large part of the
# clean data.
#
# The control shows where GFQ's advantage comes from. The mixture keeps nearly every clean triplet, and lets many wrong
# triplets in with them. When we make small-loss selection keep only half of each batch, its purity comes close to
# GFQ's. This should not surprise us, because the two methods rank triplets by nearly the same quantity. The share rule
# ranks by $S_{ii}$, and the loss ranks by how $S_{ii}$ compares with the rest of its row.
#
# This experiment has three limits. It is one seed of a small model. The small-loss mixture is only the core of TME, and
# not the whole method. And our $\sigma$ happens to equal $\omega$, which suits a rule that keeps half of the batch.
#
# ### The wrong triplets that GFQ keeps
#
# Neither method is safe from hard noise, because two similar images can make $S_{ii}$ large whatever the text says. Let
# us look at the six wrong triplets with the highest similarity under hard noise. The line above each triplet gives its
# original, correct text.

# %%
survivors = kept["hard"]["GFQ, share"] & ~truth["hard"]
worst = hard_similarity.masked_fill(truth["hard"], -1).topk(6).indices  # the wrong triplets of highest similarity

true_texts = [experiment.dataset.texts[text] for text in experiment.dataset.train[worst, 1]]
labels = [textwrap.shorten(f"original: {text}", 58, placeholder=" …") for text in true_texts]
show(
    triplet_figure(
        hard.dataset,
        hard.data.triplets[worst],
        f"Triplets with a wrong text that GFQ trusts more than most clean triplets\n"
        f"{setting}, hard noise, after epoch {trainer.epoch}",
        labels,
        [KIND_COLOURS["text"]] * 6,
    ),
    "01_survivors",
)

# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Checks on the text below
if UNDER_TEST:  # GFQ keeps more than a tenth of the wrong triplets
    assert survivors.sum() > 0.1 * (~truth["hard"]).sum()
if UNDER_TEST:  # these six have a higher similarity than most clean triplets
    assert hard_similarity[worst].min() > hard_similarity[truth["hard"]].median()

# %% [markdown]
# Under hard noise, GFQ keeps more than a tenth of the wrong triplets, and these six have a higher similarity than most
# clean triplets. Compare each wrong text, printed above its arrow, with the two images. Some of these texts are plainly
# false. Others happen to be true of the target, but miss the real change. A shuffled text can even be a paraphrase of
# the original, in which case GFQ is right to keep the triplet. The paper also reports that some hard noise gets
# through.
#
# So **the set that GFQ calls clean is never pure**. For that reason, ConeSep does not trust the clean/noisy partition
# completely. [Lesson 04](04_train.ipynb) shows how it softens the partition before training on it.
#
# ### The rescaled fidelity of the authors' code
#
# In section 2 we saw that the authors' code divides each height by the largest height in the batch before it computes
# fidelity:
#
# $$
# \tilde{x}_i = \frac{\max(S_{ii} - \mathbb{B}, 0)}{\max_j (S_{jj} - \mathbb{B})}, \qquad
# \mathcal{F}_i = \tilde{x}_i^2 (1 - \tilde{x}_i^2) .
# $$
#
# The best triplet of each batch then has $\tilde{x} = 1$ and a fidelity of 0, so it is called noisy. To see how much
# this costs, we try the rescaled fidelity on our first model, with mixed noise and the share rule.


# %% tags=["nbval-ignore-output"]
def rescaled_fidelity(similarity, level):
    x = (similarity - level).clamp(min=0) / (similarity - level).max()
    return x**2 * (1 - x**2)


assert rescaled_fidelity(torch.tensor([0.2, 0.4, 0.7]), 0.1)[-1] == 0  # the best triplet gets the worst fidelity

rescaled = select(similarity, random_triplets["gaussian"], score=rescaled_fidelity)
print(f"Purity with our fidelity:      {pure['mixed']['GFQ, share']:.3f}")
print(f"Purity with rescaled fidelity: {purity(rescaled):.3f} ({purity(rescaled) - pure['mixed']['GFQ, share']:+.3f})")

# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Checks on the text below
if UNDER_TEST:  # loses some purity
    assert 0.65 < purity(rescaled) < pure["mixed"]["GFQ, share"]

# %% [markdown]
# On this one seed, the rescaled fidelity loses some purity, because it gives up the very best triplets of each batch.
# Its purity is still far above the 0.5 of a random choice. With the authors' own model and losses, the cost may be
# different.
#
# ## 6. When the Gaussian boundary fails
#
# So far we have applied GFQ to a model that has finished training. But GFQ has to work *during* training, when the
# model is still weak. So we go back to the copies of the composer that we saved after each epoch of the first run. For
# each copy, and for both the Gaussian and the empirical sampler, we measure three things: where the boundary lies, what
# share of the clean triplets get a fidelity of 0, and the purity under the share rule.

# %% tags=["nbval-ignore-output"]
by_epoch = []
for snapshot in snapshots:
    matching = torch.mul(*embed(snapshot, experiment.data.triplets)).sum(1)
    row = {
        "clean lower quartile": matching[clean].quantile(0.25),
        "clean upper quartile": matching[clean].quantile(0.75),
    }
    for source in ("gaussian", "empirical"):
        drawn = embed_random_triplets(snapshot, source, 512)
        row[f"{source} boundary"] = boundary(*drawn)
        # Silenced: the share of the clean triplets whose fidelity is 0.
        row[f"{source} silenced"] = (fidelity(matching[clean], boundary(*drawn)) == 0).float().mean()
        row[f"{source} purity"] = purity(select(matching, drawn))
    by_epoch.append({name: float(value) for name, value in row.items()})
history = pd.DataFrame(by_epoch)

warmup = experiment.config.warmup_epochs
early, warmed_up = history.iloc[1], history.iloc[warmup:]
early_gap = 100 * (early["empirical purity"] - early["gaussian purity"])
print(f"Purity after one epoch, empirical boundary minus Gaussian boundary: {early_gap:+.1f} points")

show(
    plots.boundary_by_epoch(
        f"Early in training, the Gaussian boundary lies above most clean triplets\n{setting}", history, warmup
    ),
    "01_failure",
)

# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Checks on the text below
if UNDER_TEST:  # After one epoch, the Gaussian boundary lies above most of the clean triplets
    assert early["gaussian silenced"] > 0.6 and early["empirical silenced"] < 0.35
if UNDER_TEST:  # the purity is little above the 0.5 of a random choice
    assert early["gaussian purity"] < 0.58
if UNDER_TEST:  # With the empirical boundary, the very same similarities give a purer set
    assert early["empirical purity"] > early["gaussian purity"] + 0.03
if UNDER_TEST:  # both boundaries lie below nearly all of the clean triplets
    assert (warmed_up["gaussian silenced"] < 0.15).all()
    assert (history["gaussian boundary"] > history["empirical boundary"]).all()
if UNDER_TEST:  # the two samplers give the same purity
    assert ((warmed_up["gaussian purity"] - warmed_up["empirical purity"]).abs() < 0.02).all()

# %% [markdown]
# After one epoch, the Gaussian boundary lies *above* most of the clean triplets (left panel). The clamp gives all of
# those triplets a fidelity of 0, the same as the worst noise (middle panel). The share rule must still keep half of the
# batch, so it chooses among the tied triplets at random, and the purity is little above the 0.5 of a random choice
# (right panel).
#
# The weak model is only part of the problem. With the empirical boundary, the very same similarities give a purer set
# (on this one seed). So the similarities did hold useful information, and the Gaussian boundary erased it.
#
# The failure is temporary. In the rest of the warm-up, the similarities of the clean triplets (the green band) rise
# faster than the boundaries do. By the end of the warm-up, both boundaries lie below nearly all of the clean triplets.
# Once unlearning starts, the band and the boundaries all fall, but the band stays on top. From the end of the warm-up
# onwards, the two samplers give the same purity.
#
# ### Why noise images score so high
#
# How can random triplets score higher than real matches? To find out, we give the model five different kinds of image
# pair as the reference and the target, always with random texts, and print the mean similarity for each kind. We also
# print how similar two noise images are according to the backbone alone.

# %% tags=["nbval-ignore-output"]
static, real, texts = pick(features.noise["gaussian"], 1024), pick(images, 1024, 1), pick(everything.text, 1024, 2)
pairs = {
    "noise, other noise": (static, static.roll(1, 0)),
    "noise, the same noise": (static, static),
    "garment, the same garment": (real, real),
    "noise, garment": (static, real),
    "garment, other garment": (real, real.roll(1, 0)),
}


@torch.no_grad()
def under_random_texts(composer):
    return {name: boundary(composer.query(a, texts), composer.target(b)).item() for name, (a, b) in pairs.items()}


levels = pd.DataFrame({"after one epoch": under_random_texts(snapshots[1]), "at the end": under_random_texts(model)})
alike = unrelated_cosines(static, static).mean()

print(f"The backbone's cosine between two noise images: {alike:.2f}\n")
print(levels.rename_axis(columns="reference, target").round(2) + 0.0)

# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Checks on the text below
if UNDER_TEST:  # the features of any two noise images are almost identical
    assert alike > 0.95
if UNDER_TEST:  # Two different noise images score about the same as one noise image used twice
    assert ((levels.loc["noise, other noise"] - levels.loc["noise, the same noise"]).abs() < 0.06).all()
if UNDER_TEST:  # which is more than most clean triplets score
    assert levels["after one epoch"]["garment, the same garment"] > early["clean upper quartile"] - 0.02
if UNDER_TEST:  # When the two images really look different, the similarity drops
    different = levels.loc[["noise, garment", "garment, other garment"]].max()
    assert (levels.loc["noise, other noise"] > different + 0.03).all()

# %% [markdown]
# Two noise images have nothing in common pixel by pixel. But the backbone describes *what an image looks like*, and all
# static looks the same, so the features of any two noise images are almost identical.
#
# The table shows the consequence. Two different noise images score about the same as one noise image used twice. After
# one epoch they also score about the same as one garment used twice. In other words, they get the similarity of two
# identical images, which is more than most clean triplets score at that stage. (The number looks small, but so are all
# the similarities after one epoch.)
#
# When the two images really look different, the similarity drops, as the last two rows show. The second column is for
# the end of training. Two noise images then no longer score like one garment used twice, but they still score above
# both of the last two rows.
#
# So **a Gaussian random triplet is a pair of look-alike images with an irrelevant text, just like hard noise**. This
# explains why the boundary in section 3 lay above the chance level. The same holds for uniform and Laplace noise
# images.
#
# A high boundary can be useful under the threshold rule, where it raised the purity in section 3. A triplet earns some
# similarity just because its two images look alike, and subtracting a high boundary takes part of that away. But the
# boundary fails while the model still relies more on likeness than on the text. The two images of a clean triplet
# *differ*, whereas two noise images look the same. So such a model gives the random triplet a higher similarity than
# the clean triplet.
#
# ### What to do when GFQ chooses at random
#
# In our run, the three epochs of warm-up outlast this early stage. With `warmup_epochs=1`, GFQ would start while the
# boundary is still too high. With another dataset or backbone, the early stage may last longer.
#
# The symptom is easy to check. If more than a share $\omega$ of the fidelities are 0, then the partition is partly
# random. In that case, lengthen the warm-up, or try `sampler="empirical"`. When a training run ends with nearly all
# fidelities at 0, the library warns you that "GFQ is blind". Later in the course, [lesson 05](05_benchmark.ipynb) shows
# where the boundary lies with a larger pretrained backbone.
#
# ## Exercises
#
# In each exercise, replace the `raise` with your own code and run the cell. The check prints "Correct." or gives you a
# hint.
#
# ### Exercise 1 (easy): the highest purity that the share rule can reach
#
# In this lesson $\sigma$ and $\omega$ were both 0.5, which is the best case for the share rule. Suppose that fidelity
# were perfect, so that it ranked every clean triplet above every wrong one. What purity would the share rule reach?
# Write a function that gives the answer for any $\sigma$, and for any $\omega$ below 1.


# %%
def best_purity(sigma, omega):
    raise NotImplementedError


check_best_purity(best_purity)

# %% [markdown]
# <details><summary>Solution</summary>
#
# ```python
# def best_purity(sigma, omega):
#     return min(1, (1 - sigma) / (1 - omega))
# ```
#
# The rule keeps a share $1 - \omega$ of the batch, but only a share $1 - \sigma$ of the batch is clean. With
# $\omega = 0.5$ and $\sigma = 0.8$, at most 40% of the kept triplets can be clean. With $\sigma = 0.2$ the kept half
# can be pure, but then three in every eight clean triplets are called noisy.
#
# </details>
#
# ### Exercise 2 (medium): a boundary without sampling
#
# The empirical sampler estimates the chance level from $K$ random pairs. We can instead use *all* of the mismatched
# pairs. Given `queries` and `targets`, each of shape `[N, D]`, return the mean of $S_{ij}$ over all pairs with
# $i \ne j$. Do this without building the $N \times N$ matrix.


# %%
def exact_boundary(queries, targets):
    raise NotImplementedError


check_exact_boundary(exact_boundary)

# %% [markdown]
# <details><summary>Solution</summary>
#
# ```python
# def exact_boundary(queries, targets):
#     count = len(queries)
#     all_pairs = queries.sum(0) @ targets.sum(0)
#     return (all_pairs - (queries * targets).sum()) / (count * (count - 1))
# ```
#
# As in section 1, the sum of the dot products over all pairs equals the dot product of the two sums. We then subtract
# the $N$ matching pairs, and divide by the number of pairs that are left. This boundary costs almost nothing to compute
# from a training batch, and it varies far less than a mean of four samples.
#
# </details>
#
# ### Exercise 3 (hard): the similarity at which the threshold rule cuts
#
# Fidelity rises with similarity, so the threshold rule keeps exactly those triplets whose similarity is above some
# value. Find that value in closed form. You are given the boundary `level`, the batch's highest similarity `best`,
# which is above the boundary, and $0 \lt \omega \le 1$. All three are plain floats. Return the lowest similarity that
# the rule keeps.


# %%
def threshold_cut(level, best, omega):
    raise NotImplementedError


check_threshold_cut(threshold_cut)

# %% [markdown]
# <details><summary>Solution</summary>
#
# ```python
# import math
#
#
# def threshold_cut(level, best, omega):
#     top = min((best - level) ** 2, 0.5)
#     needed = omega * top * (1 - top)
#     return level + math.sqrt((1 - math.sqrt(1 - 4 * needed)) / 2)
# ```
#
# Write $y = x^2$, and let $\mathcal{F}_{\max}$ be the fidelity of the best triplet. We call the lowest similarity that
# the rule keeps the *cut*. The cut lies where $y(1 - y) = \omega \mathcal{F}_{\max}$. This is a quadratic equation in
# $y$, and we want the smaller root, which is on the rising side of the curve.
#
# For small $x$, fidelity is about $x^2$. The cut's height above the boundary is then $\sqrt{\omega}$ times the best
# triplet's height. So a single triplet with an unusually high similarity raises the cut for its whole batch.
#
# </details>
#
# ## Summary
#
# - Random directions are nearly orthogonal, but learned features fill cones. The chance level of the similarity is the
#   dot product of the cones' axes, and it moves as the model trains.
# - GFQ estimates a boundary from $K$ random triplets, gives each triplet a fidelity according to its height above the
#   boundary, and uses $\omega$ to partition the batch into clean and noisy.
# - Under the share rule, the boundary matters only when it makes triplets tie. Under the threshold rule, the sampler
#   and $K$ matter too.
# - Under hard noise, GFQ kept a purer set than the small-loss mixture, as the paper reports. In our experiment, which
#   is one seed, the main reason was that GFQ keeps fewer triplets. Some hard noise gets past both methods.
# - To the backbone, all noise images look alike. So the Gaussian boundary lies above the chance level, and early in
#   training it lies above most clean triplets.
#
# ## Next lesson and further reading
#
# GFQ tells us which triplets are probably wrong. [Lesson 02](02_nbl_negative_composition.ipynb) asks what we should do
# with them. The ideas of this lesson come from these sources:
#
# - **GFQ.** Li, Hu, Chen, Zhang, Fu and Nie, *ConeSep: Cone-based Robust Noise-Unlearning Compositional Network for
#   Composed Image Retrieval*, CVPR 2026.
# - **Why networks make cones.** Liang, Zhang, Kwon, Yeung and Zou, *Mind the Gap: Understanding the Modality Gap in
#   Multi-modal Contrastive Representation Learning*, NeurIPS 2022.
# - **Random directions.** Vershynin, *High-Dimensional Probability*, 2018, chapter 3.
# - **The mixture over the losses.** Li, Socher and Hoi, *DivideMix: Learning with Noisy Labels as Semi-supervised
#   Learning*, ICLR 2020.
# - **TME.** Li, He, Liu, Zhou, Peng and Hu, *Learning with Noisy Triplet Correspondence for Composed Image Retrieval*,
#   CVPR 2025.
