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
# # 07 · Beyond triplets: noisy image-text pairs
#
# So far the course has been about **triplets** (a reference image, a text that asks for a change, and a target
# image), and about ConeSep, a method for training when some triplets are wrong. The study of wrong training examples
# in retrieval began with a simpler case. Models that match images with texts learn from pairs gathered on the web,
# and many of those captions do not describe their image. When the parts of a training example do not belong together,
# we speak of **noisy correspondence**. In this lesson we see how a wrong pair differs from a wrong class label, build
# the standard remedies, and find out which of them ConeSep inherited.
#
# **You will be able to** say why noisy correspondence is not label noise, write five standard remedies in a few lines
# each, and place ConeSep among them.
#
# **It assumes** PyTorch, Bayes' rule, and the outline of ConeSep from the [tour](tour.ipynb) or from lessons
# [00](00_ntc_noise.ipynb) to [04](04_train.ipynb). The [glossary](../docs/glossary.md) lists the notation. **It
# takes** about 35 minutes to read and a minute to run.
#
# Each constant below is explained where the lesson first needs it. You can change the constants and run the lesson
# again. If a sentence about a result no longer holds, a note beside that sentence will say so. After you change a
# constant, a cell that would use values made with the old one prints an "Out of date" note, which names the cells to
# run again.

# %%
import math

import ipywidgets
import pandas as pd
import torch
from sklearn.mixture import GaussianMixture
from torch import nn
from torch.nn.functional import cross_entropy, normalize
from torch.testing import assert_close

from conesep_course import UNDER_TEST
from conesep_course.exercises.pairs import check_crossing, check_hardest_negative_loss, check_keep_rate
from conesep_course.plots import pair_plots as plots
from conesep_course.plots.style import show
from conesep_course.plots.widgets import explore
from conesep_course.studies.published import published
from conesep_lib import Config, prepare
from conesep_lib.comparing import HIGHER, gap
from conesep_lib.datasets import wardrobe
from conesep_lib.studies.tables import rows, summary

torch.set_num_threads(1)  # models this small gain nothing from more

# %%
SIGMA = 0.5  # the share of pairs that get another pair's caption
PAIRS, BATCH = 2000, 100  # pairs in the training set, and in one step
EPOCHS, WARMUP = 12, 3  # the warm-up is the first epochs, in which every pair is trusted
TAU, MARGIN = 0.07, 0.2  # the softmax's temperature, and the hinge loss's margin
SEEDS = (0, 1, 2)

assert 0 <= SIGMA <= 1, "SIGMA is a share, from 0 to 1."
assert 2 <= BATCH <= PAIRS <= 4200, "BATCH must be from 2 to PAIRS, and PAIRS at most 4200: section 4 needs the rest."
assert 1 <= WARMUP <= EPOCHS, "WARMUP must be from 1 to EPOCHS."

# %% [markdown]
# ## 1. A dataset of images with captions
#
# Our images come from **wardrobe**, the course's built-in dataset of dyed garments. Each garment has a known
# **look**, which consists of three attributes: a category, a colour and a pattern. We write the garment's caption
# from its look.
#
# A frozen ResNet-18 turns each image into a vector of features. MiniLM, a small language model that is also frozen,
# does the same for each caption. (The course calls such pretrained networks a **backbone**, and this one is named
# `small`.) The two networks were trained separately, so nothing yet connects the word "teal" with the colour teal.
# That connection is what we will train.
#
# We train on `PAIRS` pairs. For testing we take other garments, one of each look, so that every test image has
# exactly one right caption and every test caption has exactly one right image.

# %% tags=["nbval-ignore-output"]
experiment = prepare(Config(sigma=0, device="cpu"))
looks = wardrobe.looks()
captions = [f"{look.colour} {look.category}, {look.pattern}" for look in looks]


def standardised(features):  # each feature gets mean 0 and deviation 1
    return (features - features.mean(0)) / (features.std(0) + 1e-3)


everything = torch.arange(len(looks))
images = standardised(experiment.features.images[everything])  # [images, 960]
texts = standardised(experiment.source.cache.texts(captions)[everything])  # [images, 384]; row i describes image i
test = torch.tensor(list({looks[i]: i for i in experiment.dataset.evaluation[0].gallery.tolist()}.values()))

# %% [markdown]
# To make noise, we choose a share $\sigma$ (`SIGMA`) of the pairs and shuffle their captions, so that each of those
# pairs gets another one's caption. Pair $i$ keeps image $i$, but now has the caption that was written for image
# `partner[i]`. We call a pair **clean** if its caption gets all three attributes right, and **wrong** otherwise. We
# know which pairs are which, but we use that knowledge only to measure the methods.


# %%
def shuffled(seed):
    chosen = torch.randperm(PAIRS, generator=torch.Generator().manual_seed(seed))[: int(SIGMA * PAIRS)]
    partner = torch.arange(PAIRS)
    partner[chosen] = chosen.roll(1)
    return partner


def in_common(partner):  # how many of the three attributes each pair's caption gets right: [PAIRS]
    return torch.tensor([sum(a == b for a, b in zip(looks[i], looks[j], strict=True)) for i, j in enumerate(partner)])


first_partner = shuffled(seed=0)
fitting = in_common(first_partner)
is_clean = fitting == 3
examples = [int((fitting == count).nonzero()[-1]) for count in (3, 2, 1, 0) if (fitting == count).any()]
garments = [experiment.dataset.images.open(i) for i in examples]
show(
    plots.pairs_figure(garments, [captions[first_partner[i]] for i in examples], fitting[examples].tolist()), "07_pairs"
)
print(f"{len(test)} test pairs. Training pairs with 0, 1, 2 and 3 attributes right: {fitting.bincount().tolist()}")

# %% [markdown]
# ## 2. How a wrong pair differs from a wrong label
#
# The older problem is the **noisy label**. To get an example of that problem, keep only the colour word of each
# caption, and use it as the image's label. We now have a classification task in which many labels are wrong. Such a
# task has a helpful structure. There are few classes, and each class has many examples. Take all the red images.
# Their wrong labels are scattered over the other colours, so "red" is still their commonest label, and the right
# labels outvote the wrong ones. A classifier that is too simple to memorise follows that majority, and predicts "red"
# for them all. We can then *correct* each label to the classifier's prediction.
#
# Does the same trick work for pairs? To find out, we treat each different caption as a class of its own. The next two
# cells train a linear classifier for each of the two tasks, and count the wrong labels that it repairs. The
# classifier is fitted to one-hot labels by least squares, with a penalty on large weights.


# %%
def corrected(given):  # the label that a linear classifier, trained on these labels, gives to each image
    names = sorted(set(given))
    one_hot = torch.eye(len(names))[[names.index(label) for label in given]]  # [PAIRS, classes]
    x = images[:PAIRS]
    weights = torch.linalg.solve(x.T @ x + PAIRS * torch.eye(x.shape[1]), x.T @ one_hot)
    return [names[best] for best in (x @ weights).argmax(1)]


def share_repaired(truth):  # of the wrong labels
    given = [truth[j] for j in first_partner]
    outcomes = [new == right for new, old, right in zip(corrected(given), given, truth, strict=False) if old != right]
    return sum(outcomes) / max(len(outcomes), 1)


# %% tags=["nbval-ignore-output"]
labels = {"colour": [look.colour for look in looks], "caption": captions}
repaired = {name: share_repaired(truth) for name, truth in labels.items()}
for name, share in repaired.items():
    print(
        f"{name} as the label: {len(set(labels[name][:PAIRS]))} classes, and {share:.0%} of the wrong labels repaired"
    )

# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Checks on the findings
if UNDER_TEST:  # Correction repairs most wrong colours, but few wrong captions
    assert repaired["colour"] > 0.7 and repaired["caption"] < 0.35

# %% [markdown]
# Correction repairs most wrong colours, but few wrong captions, because each caption has too few examples to outvote
# the noise. And our captions are an easy case, since they repeat. On the web nearly every caption is unique, so each
# "class" has one example, and an image's true caption may be nowhere in the dataset. Three things set noisy
# correspondence apart from noisy labels:
#
# - **There is no list of classes to choose from.** We can ask whether a pair matches, but we can seldom say what the
#   right caption is. Many methods for noisy labels rely on a table of how often each class is mistaken for each other
#   class. Without classes, we cannot build that table.
# - **A caption can be partly wrong,** as the first figure shows. It may have the colour right and the garment wrong.
# - **One error does harm twice.** A matching model is trained to pull each caption towards its own image, and to push
#   it away from the batch's other images. So a wrong caption is pulled towards an image that it does not describe. It
#   is also pushed away from any image in the batch that it does describe.
#
# ## 3. A two-tower model, and how it memorises wrong pairs
#
# Our model consists of two small networks, called **towers**. One maps images to unit vectors, and the other maps
# captions to unit vectors. For a batch of $B$ pairs, $S_{ij}$ is the cosine of image $i$ with caption $j$. The usual
# loss, **InfoNCE**, asks each image to pick its own caption out of the batch, and each caption to pick its own image.
# With a temperature $\tau$, the loss of pair $i$ is
#
# $$\ell_i = -\log \frac{e^{S_{ii}/\tau}}{\sum_j e^{S_{ij}/\tau}} - \log \frac{e^{S_{ii}/\tau}}{\sum_j e^{S_{ji}/\tau}}$$
#
# We test in both directions too, searching the captions with an image and the images with a caption. Our measure is
# the recall **R@1**, the percentage of test searches that put the right answer first.


# %%
class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.image = nn.Sequential(nn.Linear(images.shape[1], 128), nn.ReLU(), nn.Linear(128, 64))
        self.text = nn.Linear(texts.shape[1], 64)

    def forward(self, image_ids, caption_ids):  # gives S: [images, captions]
        return normalize(self.image(images[image_ids])) @ normalize(self.text(texts[caption_ids])).T


def infonce(similarity):  # [B, B] gives [B]
    own = torch.arange(len(similarity))
    return sum(cross_entropy(each / TAU, own, reduction="none") for each in (similarity, similarity.T))


@torch.no_grad()
def recall(model):
    similarity, own = model(test, test), torch.arange(len(test))
    directions = {"image to text": similarity, "text to image": similarity.T}
    return {name: 100 * float((each.argmax(1) == own).float().mean()) for name, each in directions.items()}


# %% [markdown]
# Most of the remedies in this lesson fit into one training loop, `fit`, which takes two functions. Before each epoch,
# `judge` gives every pair a weight $w_i$ from 0 to 1, which says how far the pair is trusted. At each step, `loss`
# decides what to do with those weights. By default, every pair has a weight of 1.
#
# We first train with no remedy at all. After each epoch we record the recall, and the loss of every training pair.


# %%
def weighted_infonce(similarity, weights):
    return (weights * infonce(similarity)).mean()


def fit(partner, seed, loss=weighted_infonce, judge=None, epochs=EPOCHS, after_epoch=lambda model: None):
    torch.manual_seed(seed)
    model = Towers()
    optimizer = torch.optim.Adam(model.parameters(), 2e-3, fused=True)
    for epoch in range(epochs):
        weights = judge(model, partner, epoch) if judge else torch.ones(len(partner))
        for ids in torch.randperm(len(partner)).split(BATCH):
            optimizer.zero_grad()
            loss(model(ids, partner[ids]), weights[ids]).backward()
            optimizer.step()
        after_epoch(model)
    return model


@torch.no_grad()
def pair_losses(model, partner):  # each pair's InfoNCE, in a fixed batch of others: [PAIRS]
    losses, batches = torch.empty(PAIRS), math.ceil(PAIRS / BATCH)
    for first in range(batches):
        ids = torch.arange(first, PAIRS, batches)  # neighbours look alike, so deal them out to different batches
        losses[ids] = infonce(model(ids, partner[ids]))
    return losses


def watched():
    seen = []
    fit(first_partner, 0, after_epoch=lambda model: seen.append((pair_losses(model, first_partner), recall(model))))
    return seen


by_epoch = watched()
history = pd.DataFrame(
    [(float(loss[is_clean].mean()), float(loss[~is_clean].mean()), sum(r.values()) / 2) for loss, r in by_epoch],
    index=range(1, EPOCHS + 1),
    columns=["clean", "wrong", "recall"],
)
show(plots.memorising_figure(history), "07_memorising")

# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Checks on the findings
if UNDER_TEST:  # The loss of the clean pairs falls first
    assert history["clean"][WARMUP] < history["wrong"][WARMUP] - 1
if UNDER_TEST:  # as their loss falls, the recall falls too
    assert history["wrong"].iloc[-1] < history["wrong"].iloc[0] - 2
    assert history["recall"].iloc[-1] < history["recall"].max() - 5

# %% [markdown]
# The figure shows one seed. The loss of the clean pairs falls first, because they all follow one rule, which the
# model can learn. The recall rises during this early stage. The wrong pairs follow no rule and must be learned one by
# one. That takes longer, and as their loss falls, the recall falls too, because fitting the wrong pairs distorts the
# rule. The recall levels off far under its early peak. This is the **memorisation effect**, which lesson 00 showed
# for triplets and which was first seen with noisy labels. It gives us an opportunity. We can train on every pair for
# a few epochs, which are called the **warm-up**. The recall may have passed its peak by then. But most wrong pairs
# are not yet memorised, so a small loss is a sign of a clean pair.
#
# ## 4. Five remedies
#
# ### Remedy 1: select pairs with a mixture of two Gaussians
#
# We would like to train only on the pairs with a small loss, so we must decide where "small" ends. Suppose that the
# losses of the $N$ training pairs come from two Gaussians, a low one for the clean pairs and a high one for the wrong
# pairs. Such a model is called a **mixture**. Gaussian $k$ has a share $\pi_k$ of the pairs, a mean $\mu_k$ and a
# variance $v_k$. We write $\mathcal N$ for a Gaussian's density.
#
# If we knew those numbers, Bayes' rule would give the probability $w_{ik}$ that loss $i$ came from Gaussian $k$. If
# instead we knew the probabilities, we could compute each Gaussian's share, mean and variance, counting loss $i$ with
# the weight $w_{ik}$. **Expectation-maximisation** (EM) alternates between these two calculations, which are called
# the E step (on the left) and the M step (on the right):
#
# $$w_{ik} \propto \pi_k\, \mathcal N(\ell_i;\, \mu_k, v_k) \qquad\qquad
# \pi_k = \frac1N \sum_i w_{ik}, \quad \mu_k = \frac{\sum_i w_{ik} \ell_i}{\sum_i w_{ik}}, \quad
# v_k = \frac{\sum_i w_{ik} (\ell_i - \mu_k)^2}{\sum_i w_{ik}}$$
#
# The sign $\propto$ means that we scale each pair's two probabilities to sum to 1. The probability for the low
# Gaussian is the probability that the pair is clean, and we use it as the pair's weight $w_i$. A weight near 0 all
# but drops the pair, so this is a soft way to select. Our `judge` is `by_own_loss`, which fits the mixture again
# before each epoch once the warm-up is over.


# %%
def log_densities(values, share, mean, variance):  # log π N(value; μ, v): [N] gives [N, 2]
    return share.log() - ((values[:, None] - mean) ** 2 / variance + (2 * torch.pi * variance).log()) / 2


def two_gaussians(losses, steps=50):
    share, mean, variance = torch.full((2,), 0.5), torch.stack([losses.min(), losses.max()]), losses.var().repeat(2)
    for _ in range(steps):
        w = log_densities(losses, share, mean, variance).softmax(1)  # the E step
        share, mean = w.mean(0), losses @ w / w.sum(0)  # the M step
        variance = (w * (losses[:, None] - mean) ** 2).sum(0) / w.sum(0) + 1e-3  # kept above 0
    return share, mean, variance


def clean_chance(losses):
    return log_densities(losses, *two_gaussians(losses)).softmax(1)[:, 0]


def by_own_loss(model, partner, epoch):
    return clean_chance(pair_losses(model, partner)) if epoch >= WARMUP else torch.ones(PAIRS)


# On made-up losses, our EM must find the means that scikit-learn finds.
made_up = torch.randn(600, generator=torch.Generator().manual_seed(0)) + 4 * (torch.arange(600) < 200)
theirs = GaussianMixture(2, tol=1e-9, max_iter=2000, reg_covar=1e-3, random_state=0).fit(made_up.double()[:, None])
assert_close(two_gaussians(made_up)[1].tolist(), sorted(theirs.means_[:, 0].tolist()), atol=0.01, rtol=0)

# %% [markdown]
# The next figure fits the mixture to the losses that we recorded in section 3. The bars are a histogram of the
# losses. Their colours show which pairs are clean and which are wrong, which EM is never told. The curves are the two
# Gaussians. The title compares EM's estimate of the share of clean pairs with the true share, both out of all the
# training pairs. One slider chooses the epoch, and the other chooses the number of steps of EM.


# %%
def draw_mixture(epoch, steps):
    losses = by_epoch[epoch - 1][0]
    grid = torch.linspace(-3, float(losses.max()) + 2, 300)
    densities = log_densities(grid, *two_gaussians(losses, steps)).exp()
    return plots.mixture_figure(losses, is_clean, grid, densities, steps, epoch)


explore(
    draw_mixture,
    "07_mixture",
    epoch=ipywidgets.IntSlider(WARMUP, 1, EPOCHS, description="losses after epoch"),
    steps=ipywidgets.IntSlider(50, 0, 50, description="steps of EM"),
)

# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Checks on the findings
if UNDER_TEST:  # the two humps move towards each other
    apart = history["wrong"] - history["clean"]
    assert apart[EPOCHS] < 0.6 * apart[WARMUP]

# %% [markdown]
# Move the first slider to the last epoch, and the two humps move towards each other. By then the model has memorised
# many wrong pairs, and a small loss says much less. Note that EM is never told $\sigma$: it estimates the share of
# clean pairs by itself.
#
# ### Remedy 2: co-teaching, in which two networks select for each other
#
# A network that selects its own pairs confirms its own mistakes. A wrong pair that slips in is trained on, gets a
# smaller loss, and is selected again. **Co-teaching** breaks that circle by training two networks from different
# first weights. In each batch, each network picks the pairs to which it gives the smallest loss, and *the other
# network* learns from those pairs. The share of the batch that is kept falls from 1 to $1 - \sigma$ during the
# warm-up, so this method must be told $\sigma$.


# %%
def co_teach(partner, seed):
    torch.manual_seed(seed)
    models = nn.ModuleList([Towers(), Towers()])
    optimizer = torch.optim.Adam(models.parameters(), 2e-3, fused=True)
    for epoch in range(EPOCHS):
        for ids in torch.randperm(PAIRS).split(BATCH):
            kept = max(1, round(len(ids) * (1 - SIGMA * min(epoch / WARMUP, 1))))
            first, second = (infonce(model(ids, partner[ids])) for model in models)
            optimizer.zero_grad()
            (first[second.argsort()[:kept]].mean() + second[first.argsort()[:kept]].mean()).backward()
            optimizer.step()
    return models[0]


# %% [markdown]
# ### Remedy 3: soften the margin, as NCR does
#
# For a long time, matching models were trained with a **hinge** loss. The other captions and images in a pair's batch
# are called its **negatives**. The hinge loss asks an image to be closer to its own caption than to any negative
# caption, by at least a **margin** $m$ in cosine. It asks the same of a caption and the negative images.
#
# The paper that named noisy correspondence proposed the Noisy Correspondence Rectifier (NCR), which gives each pair
# its own margin $m_i$. This is the **soft margin**. The less a pair is trusted, the smaller its margin is, so a
# partly wrong pair faces a milder demand:
#
# $$m_i = m\, \frac{10^{w_i} - 1}{9}, \qquad \ell_i = \sum_{j \ne i} [m_i - S_{ii} + S_{ij}]_+ + [m_i - S_{ii} + S_{ji}]_+$$
#
# Here $[x]_+$ means $\max(x, 0)$, and we take the weight $w_i$ from the mixture of remedy 1. A weight of 1 gives the
# whole margin, and a weight of one half gives only about a quarter of the margin.
#
# A margin of 0 does not switch the loss off. The loss still asks an image to be at least as close to its own caption
# as to any other in the batch, even if its own caption is wrong. So NCR, early in its training, also leaves out the
# pairs that the mixture calls wrong. We try the soft margin both with and without that selection. The full NCR also
# uses two networks, and refines $w_i$ with their predictions, which we leave out.


# %%
def hinges(similarity, weights):  # [B, B] and [B] give [B]
    demand = (MARGIN * (10**weights - 1) / 9 - similarity.diagonal())[:, None]  # [B, 1]
    both_ways = (demand + similarity).relu() + (demand + similarity.T).relu()
    return (both_ways * (1 - torch.eye(len(similarity)))).sum(1)


def soft_margin(similarity, weights):
    return hinges(similarity, weights).mean()


def soft_margin_selected(similarity, weights):
    return (hinges(similarity, weights) * (weights > 0.5)).mean()


# %% [markdown]
# ### Remedy 4: a robust loss that learns from the negatives
#
# A loss is called **robust** if wrong pairs do it little harm even when they stay in the training set. The statement
# "this image matches this caption" is false for a share $\sigma$ of the pairs. The statement "this image does *not*
# match that other caption" is nearly always true, however noisy the data are. The **complementary loss**, from a
# method called RCL (Robust Cross-modal Learning), trains on the second kind of statement alone. Let $p_{ij}$ be the
# softmax of row $i$ of $S/\tau$. The loss for that row is below, and we add the same loss for the columns.
#
# $$\ell_i = -\sum_{j \ne i} \log(1 - p_{ij})$$
#
# You have met this loss before: it is ConeSep's $L_{robust}$, from lesson 02. Consider a pair that the model
# disbelieves, so that $p_{ii}$ is tiny. InfoNCE pulls hardest on just such a pair. In the complementary loss,
# $S_{ii}$ appears only in the softmax's denominator, as the term $e^{S_{ii}/\tau}$. A tiny $p_{ii}$ means that this
# term is a tiny part of the denominator, so raising $S_{ii}$ barely changes the loss. The complementary loss
# therefore hardly pulls on the pair at all. The loss needs no warm-up and no selection.


# %%
def complementary(similarity, weights):
    others = 1 - torch.eye(len(similarity))
    chances = [(each / TAU).softmax(1).clamp(max=1 - 1e-6) for each in (similarity, similarity.T)]
    return -sum((torch.log1p(-p) * others).sum(1).mean() for p in chances)


# %% [markdown]
# ### Remedy 5: filter the pairs with a fixed model
#
# The remedy that is used most on large datasets is also the plainest. We score every pair once, with a fixed model
# that was trained on other data, and drop the pairs that score below a threshold. For example, the dataset LAION-400M
# was filtered with CLIP, a large pretrained two-tower model. Its makers kept the pairs to which CLIP gave a cosine of
# at least 0.3. A fixed model cannot memorise our wrong pairs, but its own mistakes pass into our training set.
#
# In place of CLIP, we train another two-tower model on 300 clean pairs from outside the training set. In place of a
# threshold chosen by hand, we fit remedy 1's mixture to that model's cosines, and keep the pairs that the mixture
# calls clean. Keep in mind that the 300 extra pairs are knowledge that the other remedies lack.


# %%
def train_outsider():
    torch.manual_seed(0)
    model, known = Towers(), 5999 - 6 * torch.arange(300)  # one image from each of the last sets of look-alikes
    optimizer = torch.optim.Adam(model.parameters(), 2e-3, fused=True)
    for _ in range(40):
        optimizer.zero_grad()
        infonce(model(known, known)).mean().backward()
        optimizer.step()
    return model


outsider = train_outsider()


def filtered(partner):
    with torch.no_grad():
        score = outsider(torch.arange(PAIRS), partner).diagonal()
    keep = (clean_chance(-10 * score) > 0.5).float()  # negated and scaled to look like a loss
    return lambda model, partner, epoch: keep


# %% [markdown]
# ## 5. Comparing the remedies
#
# We now train every method once for each seed. All methods get the same towers, learning rate and number of epochs,
# and none is tuned. A seed decides the noise, the first weights and the batches. Six rows of the table are remedies:
# weighting by the mixture (remedy 1), co-teaching (2), the soft margin without and with selection (3), the
# complementary loss (4), and filtering (5). The other four rows, which stand among them, are for reference. Plain
# InfoNCE and the plain hinge loss trust every pair. The fixed model of remedy 5 is also scored by itself. Last comes
# an **oracle**, which is told which pairs are clean and trains on those alone.
#
# The table gives each method's R@1 in both directions, as a mean over the seeds. Its last column is the method's
# difference from plain InfoNCE, averaged over the two directions, with a 95% confidence interval. As in lesson 05, we
# call a difference "within noise" when its interval includes zero.

# %% tags=["nbval-ignore-output"]
methods = {
    "InfoNCE": fit,
    "InfoNCE, weighted by the mixture": lambda partner, seed: fit(partner, seed, judge=by_own_loss),
    "co-teaching": co_teach,
    "hinge": lambda partner, seed: fit(partner, seed, soft_margin),
    "hinge with a soft margin": lambda partner, seed: fit(partner, seed, soft_margin, by_own_loss),
    "soft margin, on selected pairs": lambda partner, seed: fit(partner, seed, soft_margin_selected, by_own_loss),
    "complementary loss": lambda partner, seed: fit(partner, seed, complementary),
    "filtered by a fixed model": lambda partner, seed: fit(partner, seed, judge=filtered(partner)),
    "the fixed model itself": lambda partner, seed: outsider,
    "oracle": lambda partner, seed: fit(partner, seed, judge=lambda *_: (in_common(partner) == 3).float()),
}
runs = pd.DataFrame(
    {(name, seed): recall(train(shuffled(seed), seed)) for name, train in methods.items() for seed in SEEDS}
).T
by_seed = runs.mean(axis=1).unstack(0)  # a row for each seed, and a column for each method
gains = {name: gap(by_seed[name] - by_seed["InfoNCE"]) for name in methods if name != "InfoNCE"}
table = runs.groupby(level=0, sort=False).mean().round(1)
table["difference from InfoNCE"] = ["", *(f"{gain} ({gain.conclusion})" for gain in gains.values())]
print(table.to_string())
title = f"With {SIGMA:.0%} of the pairs wrong, InfoNCE reaches {by_seed['InfoNCE'].mean():.0f}% and the oracle {by_seed['oracle'].mean():.0f}%"
show(plots.race_figure(runs, title), "07_race")


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Checks on the findings
def above(name, other):  # by more than the 95% interval, paired by seed
    return gap(by_seed[name] - other).conclusion == HIGHER


halfway = (by_seed["InfoNCE"] + by_seed["oracle"]) / 2
if UNDER_TEST:  # InfoNCE and the plain hinge loss both reach under half of the oracle's recall
    assert above("oracle", 2 * by_seed["InfoNCE"]) and above("oracle", 2 * by_seed["hinge"])
if UNDER_TEST:  # The mixture and co-teaching each recover most of the distance from InfoNCE to the oracle
    assert above("InfoNCE, weighted by the mixture", halfway) and above("co-teaching", halfway)
if UNDER_TEST:  # By itself, the soft margin also stays under half of the oracle's recall
    assert above("oracle", 2 * by_seed["hinge with a soft margin"])
if UNDER_TEST:  # The soft margin raises the recall once the suspect pairs are left out
    assert above("soft margin, on selected pairs", by_seed["hinge"])
if UNDER_TEST:  # The complementary loss raises the recall with no selection at all
    assert above("complementary loss", by_seed["InfoNCE"])
if UNDER_TEST:  # The model trained on the filtered pairs reaches a higher recall than the fixed model
    assert above("filtered by a fixed model", by_seed["the fixed model itself"])

# %% [markdown]
# In the figure, each tick is a seed and each dot is the mean. Amber marks the two rows that use the 300 extra clean
# pairs, and grey marks the oracle. The code above checks each comparison in this list against its 95% interval:
#
# - **Trusting every pair is ruinous.** InfoNCE and the plain hinge loss both reach under half of the oracle's recall.
# - **Selection works.** The mixture and co-teaching each recover most of the distance from InfoNCE to the oracle.
# - **Softening is not enough.** By itself, the soft margin also stays under half of the oracle's recall. The soft
#   margin raises the recall once the suspect pairs are left out. We did not try selection with a fixed margin, so the
#   gain may come from the selection alone.
# - **A robust loss works alone.** The complementary loss raises the recall with no selection at all.
# - **A modest model can be a good filter.** The model trained on the filtered pairs reaches a higher recall than the
#   fixed model that chose those pairs. The likely reason is that a filter only has to judge whether one pair matches,
#   which is easier than finding the right caption among hundreds.
#
# This is one small problem at one level of noise, so trust the large differences, and not the order of methods that
# lie close together. Set `SIGMA` to 0.2 or 0.8, and see which of the findings still hold.
#
# ## 6. Where ConeSep stands in the field
#
# Remedies 1 and 2 both select pairs, so our five remedies use four strategies: selecting, softening, using a robust
# loss, and filtering. Nearly every published method is a mix of these four. The table sorts some well-known methods
# by their strategy and by the kind of data that they were made for. Those that we have not met are there for further
# reading, and the end of the lesson links to them.
#
# Here is a reminder of the table's other names. TME is an earlier method for wrong triplets. Geometric Fidelity
# Quantization (GFQ) is the part of ConeSep that picks the suspect triplets, and Boundary-based Targeted Unlearning
# (BTU) is the part that gives them soft labels. Optimal transport, from lesson [03](03_sinkhorn.ipynb), finds the
# cheapest way to match the items of one set with those of another.
#
# | strategy | with noisy labels | with image-text pairs | with triplets |
# | --- | --- | --- | --- |
# | **select** by the model's own opinion | Co-teaching (2018); DivideMix (2020), with a mixture | NCR (2021); DECL (2022), by the model's uncertainty; RDE (2024), where two views must agree | TME (2025), ConeSep's forerunner, which selects by small loss; ConeSep's GFQ (2026), which selects by similarity |
# | **soften** or **repair** the supervision | DivideMix guesses new labels | NCR's soft margin; BiCro (2023) and CRCL (2023) estimate soft labels; L2RM (2024) finds new captions for suspect images by optimal transport; NCU (2025) unlearns wrong pairs by optimal transport | TME learns substitutes for a wrong text or reference; ConeSep's BTU, by optimal transport |
# | use a **robust loss** | the mean absolute error (2017); generalised cross-entropy (2018) | RCL (2023); the losses of DECL, CRCL and RDE | RCL's loss, in both TME and ConeSep |
# | **filter** with a fixed model | | LAION-400M (2021) | the search for wrong triplets in lesson [06](06_your_own_data.ipynb), which judges each triplet with models that never trained on it; Air-Know (2026), whose judge learns from a large multimodal language model |
#
# The table shows what ConeSep inherited. Its selection, GFQ (lesson [01](01_gfq_geometry.ipynb)), does the job of
# remedy 1. Its soft labels, from BTU (lesson [04](04_train.ipynb)), do the job of remedy 3. Its retrieval loss is
# remedy 4. BTU's closest ancestor is NCU, which already had a learned negative for each query, a masked transport plan
# and a soft label. Lesson 04 compares the two.
#
# Triplets differ from pairs in two ways. First, the text asks for only a small change, so the target image usually
# resembles the reference image. A model can match the two images without reading the text, so a triplet with a wrong
# text can still have a small loss. That weakens selection by small loss, and is the problem from which ConeSep
# starts. Second, any of a triplet's three parts can be the wrong one, and the other two parts then still belong
# together. If the reference is wrong, for example, the text "is red" still describes the target. TME tries to learn
# from the two right parts, and so does the next lesson. The benchmarks of composed retrieval have faults of their own:
# the audit CIRCUS (2026) found that many of their queries can be answered from the image or the text alone.
#
# ## 7. Real pairs, and your own
#
# Our toy had generated captions. The library runs the same ideas on real ones, where a pair is simply a triplet with
# no reference image. We trained on a quarter of Param Aggarwal's Fashion Product Images: about 10,000 shop
# photographs, each with the title that the shop wrote. We shuffled a share $\sigma$ of the titles. The field's usual
# score is **rSum**, the sum of R@1, R@5 and R@10 in both directions, so it is at most 600. The next cell reads the
# stored runs, and gives the mean and the standard deviation over three seeds.

# %%
products = rows(published("pairs/main"), dataset="table")
shown = ["infonce", "ncr", "robust", "small_loss", "conesep", "conesep_plus", "oracle"]
print(summary(products, "rsum").loc[shown].to_string())

# %% [markdown]
# `robust` is remedy 4, and `small_loss` adds the selection of remedy 1 to it. `ncr` is our adaptation of NCR.
# `conesep_plus` is this project's own method, which scores each pair before training, as remedy 5 does. It then
# weights the pairs by those scores, and drops none. The scores come from a linear model that is fitted to the training
# pairs themselves, so it needs no extra clean pairs. Each bracket below holds a difference in rSum, with its 95%
# interval, at $\sigma = 0.8$.
#
# - **The toy's lessons hold.** The robust loss scores higher than InfoNCE
#   (+48.1 ± 11.9<!-- lead("robust", "infonce", "products", measure="rsum", sigma=0.8) -->). With selection the score is
#   higher again (+31.8 ± 14.9<!-- lead("small_loss", "robust", "products", measure="rsum", sigma=0.8) -->), and with
#   `conesep_plus` higher still (+27.2 ± 12.1<!-- lead("conesep_plus", "small_loss", "products", measure="rsum", sigma=0.8) -->).
#   We designed that method on this dataset's training rows, so expect a smaller margin elsewhere.
# - **More machinery is no guarantee.** ConeSep scores lower than the robust loss alone
#   (−39.4 ± 23.8<!-- lead("conesep", "robust", "products", measure="rsum", sigma=0.8) -->), and our NCR scores lower than
#   InfoNCE (−45.5 ± 14.9<!-- lead("ncr", "infonce", "products", measure="rsum", sigma=0.8) -->). Both run here on other networks
#   than in their papers, so these figures do not refute those papers.
#
# So far we have planted every mistake ourselves. CIFAR-10N (Wei et al., 2022) has mistakes that people really made: it
# gives the images of CIFAR-10 (Krizhevsky, 2009) the labels that crowd workers chose. A labelled image is a pair whose
# text is one word, so the audit of lesson [06](06_your_own_data.ipynb) can look for the wrong labels. On a quarter of
# that dataset, with 9% of the labels wrong, 96 of its 100 most doubtful labels were wrong indeed, with one seed.
# [Image-text pairs](../docs/pairs.md#results) has the full tables, and the commands that made them.
#
# To try your own pairs, write a CSV file with the columns `image`, which holds a path, and `text`. The first command
# below trains on it, with half of the texts shuffled, and `-p sigma 0` would shuffle none. The second looks for the
# pairs that are already wrong.
#
# ```sh
# papermill notebooks/04_train.ipynb out.ipynb -p dataset table -p data_root pairs.csv -p backbone siglip -p method conesep_plus -p sigma 0.5
# papermill notebooks/06_your_own_data.ipynb out.ipynb -p data_root pairs.csv -p backbone siglip
# ```
#
# ## Exercises
#
# Replace each `raise NotImplementedError` with your answer, and run the cell. The check at the end of the cell marks
# your answer.
#
# ### Exercise 1 (easy): co-teaching's schedule
#
# Return the share of a batch that co-teaching keeps at `epoch`, which is counted from 0. The share starts at 1 and
# falls in a straight line. It reaches $1 - \sigma$ at epoch `ramp`, and stays there. Why does co-teaching not drop
# the full share $\sigma$ from the start?


# %%
def keep_rate(epoch, sigma, ramp):
    raise NotImplementedError


check_keep_rate(keep_rate)

# %% [markdown]
# <details><summary>Solution</summary>
#
# ```python
# def keep_rate(epoch, sigma, ramp):
#     return 1 - sigma * min(epoch / ramp, 1)
# ```
#
# The losses of an untrained network say nothing about which pairs are wrong, so selecting early would only throw
# clean pairs away.
#
# </details>
#
# ### Exercise 2 (medium): the threshold that a mixture implies
#
# Two Gaussians have the means `low` and `high`, and the same standard `deviation`. The low Gaussian holds the given
# `share` of the pairs. Return the loss at which a pair is equally likely to have come from either Gaussian.


# %%
def crossing(low, high, deviation, share):
    raise NotImplementedError


check_crossing(crossing)

# %% [markdown]
# <details><summary>Solution</summary>
#
# ```python
# import math
#
#
# def crossing(low, high, deviation, share):
#     return (low + high) / 2 + deviation**2 * math.log(share / (1 - share)) / (high - low)
# ```
#
# The threshold lies midway between the means only when half of the pairs are clean. The cleaner the data are, the
# higher the loss that a pair may have and still be called clean.
#
# </details>
#
# ### Exercise 3 (hard): the hardest negative
#
# Recall that a pair's negatives are the other captions and images in its batch. After its warm-up, NCR no longer sums
# the hinges over all negatives. In each direction it keeps only the largest hinge, which belongs to the **hardest
# negative**. You are given `similarity`, of shape `[B, B]`, and each pair's own margin in `margins`, of shape `[B]`.
# For each pair, add its largest hinge in one direction to its largest hinge in the other, and return the mean over
# the pairs. Why would this loss be a poor choice for the warm-up?


# %%
def hardest_negative_loss(similarity, margins):
    raise NotImplementedError


check_hardest_negative_loss(hardest_negative_loss)

# %% [markdown]
# <details><summary>Solution</summary>
#
# ```python
# import torch
#
#
# def hardest_negative_loss(similarity, margins):
#     rivals = similarity.masked_fill(torch.eye(len(similarity), dtype=torch.bool), -torch.inf)
#     demand = margins - similarity.diagonal()
#     return ((demand + rivals.amax(1)).relu() + (demand + rivals.amax(0)).relu()).mean()
# ```
#
# The hardest negative is the other caption that the model thinks fits the image best. For a wrong pair, that caption
# may well describe the image better than the pair's own caption does. During the warm-up no pair has been set aside
# yet, so for every wrong pair the loss would spend all its effort on pushing the best caption away.
#
# </details>
#
# ## What we found
#
# - A wrong class label can be corrected, because its class has many other examples. With a wrong pair, we can usually
#   only tell that it is suspect.
# - Networks fit the clean pairs first, so for some epochs a small loss is a sign of a clean pair.
# - The field has four strategies: selecting, softening, using a robust loss, and filtering. ConeSep combines the
#   first three.
# - The simple remedies also work on real photographs with their titles.
#
# ## What to read next
#
# Lesson [08](08_which_part_is_wrong.ipynb) comes next. It returns to triplets, and asks which part of a wrong triplet
# is the wrong one.
#
# These are the sources of this lesson's methods. We worked from the linked pages, and not from the papers' full
# texts.
#
# - Han et al., *Co-teaching*, NeurIPS 2018: [code](https://github.com/bhanML/Co-teaching).
# - Li, Socher and Hoi, *DivideMix*, ICLR 2020: [code](https://github.com/LiJunnan1992/DivideMix).
# - Huang et al., *Learning with Noisy Correspondence for Cross-modal Matching* (NCR), NeurIPS 2021:
#   [code](https://github.com/XLearning-SCU/2021-NeurIPS-NCR).
# - Hu et al., *Cross-Modal Retrieval with Partially Mismatched Pairs* (RCL), TPAMI 2023: [code](https://github.com/penghu-cs/RCL).
# - Han et al., *Learning to Rematch Mismatched Pairs for Robust Cross-Modal Retrieval* (L2RM), CVPR 2024:
#   [code](https://github.com/hhc1997/L2RM).
# - Qin et al., DECL, ACM Multimedia 2022: [code](https://github.com/QinYang79/DECL).
# - Yang et al., BiCro, CVPR 2023: [code](https://github.com/xu5zhao/BiCro).
# - Qin et al., CRCL, NeurIPS 2023: [code](https://github.com/QinYang79/CRCL).
# - Qin et al., RDE, CVPR 2024: [code](https://github.com/QinYang79/RDE).
# - Han et al., *Unlearning the Noisy Correspondence Makes CLIP More Robust* (NCU), ICCV 2025:
#   [code](https://github.com/hhc1997/NCU).
# - Ghosh et al., on the mean absolute error, AAAI 2017: [abstract](https://arxiv.org/abs/1712.09482).
# - Zhang and Sabuncu, on generalised cross-entropy, NeurIPS 2018: [abstract](https://arxiv.org/abs/1805.07836).
# - Fu et al., Air-Know, CVPR 2026: [code](https://github.com/ZhihFu/Air-Know).
# - Attimonelli et al., *Do Composed Image Retrieval Benchmarks Require Multimodal Composition?* (CIRCUS), 2026:
#   [abstract](https://arxiv.org/abs/2605.14787).
# - Schuhmann et al., *LAION-400M*, 2021: [catalogue entry](https://www.tensorflow.org/datasets/catalog/laion400m).
