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
# # 07 · Beyond triplets: what can we do about wrong captions?
#
# So far the course has been about triplets. The study of wrong training examples in retrieval began with a simpler
# case. Models that match images with texts learn from **pairs** gathered on the web, and many of those captions do not
# describe their image. When the parts of a training example do not belong together, we speak of **noisy
# correspondence**. In this lesson we build the standard remedies for it, and find out which of them ConeSep inherited.
#
# **You will be able to** say why noisy correspondence is not label noise, write six standard remedies in a few lines
# each, and place ConeSep among them.
#
# **This lesson assumes** PyTorch and lessons [00](00_ntc_noise.ipynb) to [02](02_nbl_negative_composition.ipynb).
# [The glossary](../docs/glossary.md) lists every symbol. **It takes** about 35 minutes to read, and a minute to run.
#
# **To experiment,** change a constant, and then run all the cells below it. The text describes the default constants.

# %%
import math

import ipywidgets
import pandas as pd
import torch
from IPython.display import Markdown, display
from torch import nn
from torch.nn.functional import cross_entropy, normalize

from conesep_course import UNDER_TEST
from conesep_course.exercises.pairs import check_crossing, check_hardest_negative_loss, check_keep_rate
from conesep_course.plots import pair_plots as plots
from conesep_course.plots.style import show
from conesep_course.plots.widgets import explore
from conesep_course.studies.published import markdown
from conesep_course.studies.ucm import ucm_table
from conesep_lib import Config, prepare
from conesep_lib.comparing import HIGHER, gap
from conesep_lib.datasets import wardrobe
from conesep_lib.methods.baselines import low_loss_probability

torch.set_num_threads(1)  # models this small gain nothing from more

# %%
SIGMA = 0.5  # the share of pairs that get another pair's caption
PAIRS, BATCH = 2000, 100  # pairs in the training set, and in one step
EPOCHS, WARMUP = 12, 3  # the warm-up is the first epochs, in which every pair is trusted
TAU, MARGIN = 0.07, 0.2  # the softmax's temperature, and the hinge loss's margin
SEEDS = (0, 1, 2)

assert 0 <= SIGMA <= 1, "SIGMA is a share, from 0 to 1."
assert 2 <= BATCH <= PAIRS <= 4200, "BATCH must be from 2 to PAIRS, and PAIRS at most 4200: remedy 6 needs the rest."
assert 1 <= WARMUP <= EPOCHS, "WARMUP must be from 1 to EPOCHS."

# %% [markdown]
# ## 1. A dataset of images with captions
#
# Our images come from **wardrobe**, the course's built-in dataset of dyed garments. Each garment has a known
# **look**, which consists of three attributes: a category, a colour and a pattern. We write the garment's caption
# from its look.
#
# Our frozen backbone, `small`, turns each image into features with a ResNet-18, and each caption with a language model
# called MiniLM. The two were trained separately, so nothing yet connects the word "teal" with the colour teal. That
# connection is what we will train.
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
#   right caption is.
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
def recall(model, image_ids=test, caption_ids=test):
    similarity, own = model(image_ids, caption_ids), torch.arange(len(image_ids))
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
# The figure shows one seed. The clean pairs all follow one rule, so their loss falls first, and the recall rises. The
# wrong pairs must be learned one by one, and as their loss falls, the recall falls too. This is the **memorisation
# effect**, which lesson 00 showed for triplets. The first three remedies all make use of it.
#
# ## 4. Six remedies
#
# ### Remedy 1: stop early
#
# The figure suggests that we simply stop at the peak. We may not read that epoch off the figure, because it shows the
# test pairs. So we first train without a fifth of the training pairs, and measure the recall on that fifth after each
# epoch. Those pairs are as noisy as the rest, but only their clean ones can be retrieved, so their recall still rises
# and falls with the model's quality. We then train afresh on all the pairs, for the best number of epochs. The
# library's method `infonce_early` does the same.


# %%
def stop_early(partner, seed):
    kept = PAIRS * 4 // 5
    held_out, recalls = (torch.arange(kept, PAIRS), partner[kept:]), []
    fit(partner[:kept], seed, after_epoch=lambda model: recalls.append(sum(recall(model, *held_out).values())))
    return fit(partner, seed, epochs=1 + recalls.index(max(recalls)))


# %% [markdown]
# ### Remedy 2: select the pairs with a small loss
#
# Stopping early also stops the learning of the clean pairs. We would rather go on with those alone. So we train on
# every pair for a few epochs, which are called the **warm-up**. Most wrong pairs are not yet memorised by then, so a
# small loss is a sign of a clean pair. [Lesson 01](01_gfq_geometry.ipynb) showed how a mixture of two Gaussians turns
# each loss into a probability of being clean. We take that probability as the pair's weight $w_i$, and fit the mixture
# again before each epoch.
#
# The figure below applies the mixture to the losses that we recorded in section 3. The colours show which pairs are
# clean, which the mixture is never told. The slider chooses the epoch.


# %%
def by_own_loss(model, partner, epoch):
    return low_loss_probability(pair_losses(model, partner)) if epoch >= WARMUP else torch.ones(PAIRS)


def draw_mixture(epoch):
    losses = by_epoch[epoch - 1][0]
    return plots.mixture_figure(losses, is_clean, low_loss_probability(losses) > 0.5, epoch)


explore(draw_mixture, "07_mixture", epoch=ipywidgets.IntSlider(WARMUP, 1, EPOCHS, description="losses after epoch"))

# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Checks on the findings
if UNDER_TEST:  # the two humps move towards each other
    apart = history["wrong"] - history["clean"]
    assert apart[EPOCHS] < 0.6 * apart[WARMUP]

# %% [markdown]
# Move the slider to the last epoch, and the two humps move towards each other. By then the model has memorised many
# wrong pairs, and a small loss says much less. That is why selection must start early.
#
# ### Remedy 3: co-teaching, in which two networks select for each other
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
# ### Remedy 4: soften the margin, as NCR does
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
# Here $[x]_+$ means $\max(x, 0)$, and we take the weight $w_i$ from the mixture of remedy 2. A weight of 1 gives the
# whole margin, and a weight of one half gives only about a quarter of the margin.
#
# A margin of 0 does not switch the loss off. The loss still asks an image to be at least as close to its own caption
# as to any other in the batch, even if its own caption is wrong. So NCR also leaves out the pairs that the mixture
# calls wrong, for the first half of its epochs after the warm-up. We try the soft margin both with and without
# selection. The full NCR, which is the library's method `ncr`, also has two networks that select for each other, and
# it refines $w_i$ with their predictions.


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
# ### Remedy 5: use a robust loss
#
# ConeSep's $L_{robust}$, which [lesson 02](02_nbl_negative_composition.ipynb) explains, was first made for pairs. It
# is the **complementary loss** of a method called RCL. It only pushes each image away from the batch's other
# captions, so it hardly pulls on a pair that the model disbelieves. It needs no warm-up and no selection. On pairs we
# add it up over both directions.


# %%
def complementary(similarity, weights):
    others = 1 - torch.eye(len(similarity))
    chances = [(each / TAU).softmax(1).clamp(max=1 - 1e-6) for each in (similarity, similarity.T)]
    return -sum((torch.log1p(-p) * others).sum(1).mean() for p in chances)


# %% [markdown]
# ### Remedy 6: filter the pairs with a fixed model
#
# The remedy that is used most on large datasets is also the plainest. We score every pair once, with a fixed model
# that was trained on other data, and drop the pairs that score below a threshold. For example, the dataset LAION-400M
# was filtered with CLIP, a large pretrained two-tower model. Its makers kept the pairs to which CLIP gave a cosine of
# at least 0.3. A fixed model cannot memorise our wrong pairs, but its own mistakes pass into our training set.
#
# In place of CLIP, we train another two-tower model on 300 clean pairs from outside the training set. In place of a
# threshold chosen by hand, we fit the mixture to that model's cosines, and keep the pairs that the mixture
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
    keep = (low_loss_probability(-score) > 0.5).float()  # a high cosine counts as a low loss
    return lambda model, partner, epoch: keep


# %% [markdown]
# ## 5. Comparing the remedies
#
# We now train every method once for each seed, which decides the noise, the first weights and the batches. All
# methods get the same towers and learning rate, and none is tuned. Four rows are there for reference. Plain InfoNCE
# and the plain hinge loss trust every pair, the fixed model of remedy 6 is scored by itself, and the **oracle** is
# told which pairs are clean and trains on those alone.
#
# The table gives each method's R@1 in both directions, as a mean over the seeds. Its last column is the difference
# from plain InfoNCE, with a 95% confidence interval. A difference is "within noise" when its interval includes zero.

# %% tags=["nbval-ignore-output"]
methods = {
    "InfoNCE": fit,
    "InfoNCE, stopped early": stop_early,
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
if UNDER_TEST:  # Stopping early scores higher than InfoNCE, and selection scores higher still
    assert above("InfoNCE, stopped early", by_seed["InfoNCE"])
    assert above("InfoNCE, weighted by the mixture", by_seed["InfoNCE, stopped early"])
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
# pairs, and grey marks the oracle.
#
# - **Trusting every pair is ruinous.** InfoNCE and the plain hinge loss both reach under half of the oracle's recall.
# - **Stopping early helps.** It scores higher than InfoNCE, so a new method should be compared with this baseline too.
# - **Selection helps more.** The mixture and co-teaching each recover most of the distance from InfoNCE to the
#   oracle.
# - **Softening is not enough.** By itself, the soft margin also stays under half of the oracle's recall. The soft
#   margin raises the recall once the suspect pairs are left out. We did not try selection with a fixed margin, so the
#   gain may come from the selection alone.
# - **A robust loss works alone.** The complementary loss raises the recall with no selection at all.
# - **A modest model can be a good filter.** The model trained on the filtered pairs reaches a higher recall than the
#   fixed model that chose those pairs. The likely reason is that a filter only has to judge whether one pair matches,
#   which is easier than finding the right caption among hundreds.
#
# This is one small problem at one level of noise, so trust only the large differences.
# Set `SIGMA` to 0.2 or 0.8, and see which of the findings still hold.
#
# ## 6. Where ConeSep stands in the field
#
# Apart from stopping early, our remedies use four strategies: selecting, softening, using a robust loss, and
# filtering. Nearly every published method is a mix of these four. The table sorts some well-known methods by their
# strategy and by the kind of data that they were made for. The end of the lesson links to them.
#
# | strategy | with noisy labels | with image-text pairs | with triplets |
# | --- | --- | --- | --- |
# | **select** by the model's own opinion | Co-teaching; DivideMix, with a mixture | NCR; DECL, by the model's uncertainty | TME, by small loss; ConeSep's GFQ, by similarity |
# | **soften** or **repair** the supervision | DivideMix guesses new labels | NCR's soft margin; L2RM and NCU, by optimal transport | ConeSep's BTU, by optimal transport |
# | use a **robust loss** | generalised cross-entropy | RCL | RCL's loss, in both TME and ConeSep |
# | **filter** with a fixed model | | LAION-400M | the audit of lesson [06](06_your_own_data.ipynb) |
#
# ConeSep combines the first three. After its warm-up, GFQ keeps the rows whose fidelity reaches a threshold, which is
# the job of remedy 2. The robust loss of remedy 5 then runs on those rows alone. BTU gives every row a soft label,
# which is the job of remedy 4. BTU's closest ancestor is NCU, which already had a learned negative for each query, a
# masked transport plan and a soft label.
#
# ## 7. Real pairs, beside published scores
#
# Our toy had generated captions. The library runs the same ideas on real ones, where a pair is simply a triplet with
# no reference image. **UCM-Captions** (Qu et al., 2016) is a public benchmark of 2,100 aerial photographs (Yang and
# Newsam, 2010), each with five captions. Its score is the **mean recall**, which is the mean of R@1, R@5 and R@10 in
# both directions. The field also quotes their sum, which it calls **rSum**.
#
# A score can stand beside a published one only if both follow the same rules, and two rules matter here.
#
# - **Only a caption's own image is right.** UCM's captions repeat a great deal, so many images fit a caption equally
#   well. If we counted all of them as right, we would get a much higher score, and might claim a record that is not one.
# - **There are two kinds of noise.** NCR shuffles single captions, as we did above, so an image often keeps a right
#   caption or two. RCL exchanges images, so that all five captions go wrong together. We call that kind `by_image`.
#
# We trained over `small` and over **SigLIP**, a backbone whose image and text encoders were trained together. The next
# cell reads the stored runs, and gives the mean and the standard deviation over three seeds. `robust` is remedy 5.
# `conesep_plus` is this project's own method, which weights each pair by a score that a linear model gives it before
# training. NCR and ConeSep run here on other networks than in their papers. The last four rows are other people's
# figures, from table 2 of the RemoteCLIP paper.

# %%
display(Markdown(markdown(ucm_table())))

# %% [markdown]
# Each bracket below holds a difference in mean recall, with its 95% interval.
#
# - **The toy's lessons hold.** Over `small` at $\sigma = 0.8$, the robust loss scores higher than InfoNCE
#   (+10.4 ± 4.3<!-- lead("robust", "infonce", "ucm small", sigma=0.8) -->), and so does our NCR
#   (+13.7 ± 4.8<!-- lead("ncr", "infonce", "ucm small", sigma=0.8) -->).
# - **A good backbone is a remedy too.** SigLIP matches images with captions before any training, and InfoNCE loses
#   far less over it. ConeSep still scores higher than InfoNCE there at $\sigma = 0.8$
#   (+3.0 ± 0.9<!-- lead("conesep", "infonce", "ucm", sigma=0.8) -->), and a little lower on clean data
#   (−0.9 ± 0.7<!-- lead("conesep", "infonce", "ucm", sigma=0) -->).
# - **The same $\sigma$ can mean a much harder problem.** Over SigLIP, InfoNCE scores lower under `by_image` than under
#   NCR's noise (−8.7 ± 1.4<!-- runs("infonce", "ucm", noise="by_image") - runs("infonce", "ucm", sigma=0.8) -->).
#   The likely reason is that an image's five wrong captions agree with each other, and no right one outvotes them.
#   Under that noise `conesep_plus` scores higher than ConeSep
#   (+3.1 ± 1.2<!-- lead("conesep_plus", "conesep", "ucm", noise="by_image") -->). It judges each pair with a model that
#   was fitted to other images.
#
# On clean data, our runs over SigLIP lie between AMFMN and RemoteCLIP, which had more training data. Read that
# comparison with care. AMFMN's authors warn that scores on this set depend heavily on how it is split, and we could not
# confirm that our split is theirs. [Image-text pairs](../docs/pairs.md) has a second real dataset, and shows how to
# train on pairs of your own.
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
# A mixture's two Gaussians have the means `low` and `high`, and the same standard `deviation`. The low Gaussian holds
# the given `share` of the pairs. Return the loss at which a pair is equally likely to have come from either Gaussian.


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
# yet, so for every wrong pair the loss would spend all its effort on pushing the best caption away. Even after the
# warm-up this loss trains our small networks badly, so the library's `ncr` takes the most similar negative that the
# pair still beats, which is called **semi-hard**.
#
# </details>
#
# ## Summary
#
# - A wrong class label can be corrected, because its class has many other examples. With a wrong pair, we can usually
#   only tell that it is suspect.
# - Networks fit the clean pairs first. So stopping early helps, and for some epochs a small loss is a sign of a clean
#   pair.
# - The field has four further strategies: selecting, softening, using a robust loss, and filtering. ConeSep combines
#   the first three.
# - The remedies also work on a real benchmark. Its scores can be compared only under the same rules and the same kind
#   of noise.
#
# ## Next lesson and further reading
#
# Lesson [08](08_which_part_is_wrong.ipynb) returns to triplets, and asks which part of a wrong triplet is the wrong
# one.
#
# We took this lesson's methods from the linked pages, and not from the papers' full texts.
#
# - Han et al., *Co-teaching*, NeurIPS 2018: [code](https://github.com/bhanML/Co-teaching).
# - Li, Socher and Hoi, *DivideMix*, ICLR 2020: [code](https://github.com/LiJunnan1992/DivideMix).
# - Zhang and Sabuncu, on generalised cross-entropy, NeurIPS 2018: [abstract](https://arxiv.org/abs/1805.07836).
# - Huang et al., NCR, NeurIPS 2021: [code](https://github.com/XLearning-SCU/2021-NeurIPS-NCR).
# - Qin et al., DECL, ACM Multimedia 2022: [code](https://github.com/QinYang79/DECL).
# - Hu et al., RCL, TPAMI 2023: [code](https://github.com/penghu-cs/RCL).
# - Han et al., L2RM, CVPR 2024: [code](https://github.com/hhc1997/L2RM).
# - Han et al., NCU, ICCV 2025: [code](https://github.com/hhc1997/NCU).
# - Liu et al., *RemoteCLIP*: [abstract](https://arxiv.org/abs/2306.11029).
# - Schuhmann et al., *LAION-400M*, 2021: [catalogue entry](https://www.tensorflow.org/datasets/catalog/laion400m).
