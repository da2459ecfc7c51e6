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
# # 02 · Negative Boundary Learning: a robust loss, and an anchor for each query
#
# When a training example may be wrong, what can we still safely teach a model with it?
#
# ConeSep's second module, **Negative Boundary Learning** (NBL), gives two answers. The first is a loss that teaches
# only which images a query does *not* match. The second is an extra vector for each query, called its *anchor*, which
# is meant to stand for the opposite of what the query asks for. In this lesson we derive the loss, train the anchors,
# and test whether an anchor means what the paper says it means.
#
# **You will be able to** explain why NBL's loss resists wrong examples, train an anchor without drowning that loss,
# and test what a learned vector means.
#
# **This lesson assumes** PyTorch, the chain rule, and lessons [00](00_ntc_noise.ipynb) and [01](01_gfq_geometry.ipynb).
# As there, $S_{ij} = s(F_{c,i}, F_{t,j})$ is the cosine of query $i$ with target $j$ in a batch of $B = 128$ triplets,
# and GFQ guesses which triplets are wrong. [The glossary](../docs/glossary.md) lists every symbol. **It takes** about
# 30 minutes to read and under a minute to run.
#
# **To experiment,** change `SIGMA`, and then run all the cells below it. The text describes the default and one seed.

# %% tags=["nbval-ignore-output"]
import ipywidgets
import numpy as np
import torch
from torch.nn.functional import logsigmoid
from torch.testing import assert_close

from conesep_course import UNDER_TEST
from conesep_course.exercises.nbl import check_balanced_inter_loss, check_batch_band, check_robust_gradient
from conesep_course.plots import nbl_plots
from conesep_course.plots.overview import method_figure
from conesep_course.plots.pictures import Ranking, ranking_figure
from conesep_course.plots.style import show
from conesep_course.plots.widgets import explore
from conesep_lib import Config, nbl, prepare
from conesep_lib.datasets import wardrobe

show(method_figure("NBL"), "02_overview")

# %% tags=["nbval-ignore-output"]
SIGMA = 0.2  # the share of the triplets that we corrupt
assert 0.01 <= SIGMA <= 0.99, "The lesson needs both clean and wrong triplets: choose SIGMA from 0.01 to 0.99."
setting = f"wardrobe, small backbone, σ = {SIGMA}"  # for the figures' titles
experiment = prepare(Config(sigma=SIGMA, device="cpu"))  # corrupts the triplets and loads the frozen features
dataset = experiment.dataset
features = experiment.features
tau = experiment.config.tau
B = experiment.config.batch_size

# %% [markdown]
# ## 1. The robust loss: learning from complementary labels
#
# We start from InfoNCE, the usual contrastive loss. A softmax with the temperature $\tau = 0.07$ turns row $i$ of $S$
# into probabilities: $p_{ij}$ is the model's probability that image $j$ is the answer to query $i$. InfoNCE rewards a
# high probability for the labelled target:
#
# $$
# p_{ij} = \frac{\exp(S_{ij}/\tau)}{\sum_k \exp(S_{ik}/\tau)}, \qquad L_{\text{InfoNCE}} = -\frac{1}{B} \sum_i \log p_{ii}
# $$
#
# In each row, InfoNCE relies on a single statement: "image $i$ is the answer to query $i$". In our data, that statement
# is false with probability $\sigma$.
#
# But each row also implies $B - 1$ other statements, one for every other target in the batch: "image $j$ is *not* the
# answer to query $i$". A garment that is drawn at random seldom fits a query, so nearly all of these statements are
# true, even when the triplet is wrong. A label that says what an example is not is called a **complementary label**.
#
# So let us train on the complementary labels alone. The model gives the statement "not image $j$" the probability
# $1 - p_{ij}$. We treat the statements of a row as independent and multiply their probabilities. Then we take the
# negative logarithm, and average over the rows:
#
# $$
# L_{\text{robust}} = -\frac{1}{B} \sum_i \sum_{j \ne i} \log (1 - p_{ij})
# $$
#
# ConeSep takes this **robust loss** from RCL (Hu et al., 2023), a method for partly mismatched image-text pairs. As in
# the other lessons, `assert_close` confirms that our code agrees with the course's library.


# %%
def robust_by_row(S):
    p = (S / tau).softmax(1)  # [B, B]
    others = p.masked_fill(torch.eye(len(S), dtype=torch.bool), 0)  # on the diagonal, log(1 - 0) adds nothing
    return -torch.log(1 - others).sum(1)  # [B]


torch.manual_seed(0)
example = 0.6 * torch.rand(6, 6, dtype=torch.float64) - 0.3  # made-up cosines, of both signs
assert_close(robust_by_row(example).mean(), nbl.robust_loss(example, tau))

# %% [markdown]
# ### Why the robust loss resists wrong triplets
#
# The formula does not mention $p_{ii}$, so how can it teach the model to find its targets? Each row of $p$ sums to 1,
# so when the loss pushes down the other probabilities, $p_{ii}$ has to rise. Both losses are smallest when
# $p_{ii} = 1$. They differ in how strongly they push each triplet towards that goal.
#
# We call $S_{ii}/\tau$ the *logit* of the labelled target. The **pull** on a triplet is minus the derivative of its
# row's loss with respect to that logit. The larger the pull, the harder a gradient step draws the query and its
# labelled target together. The derivative of $p_{ii}$ with respect to the logit is $p_{ii}(1 - p_{ii})$, and that of
# every other $p_{ij}$ is $-p_{ii} p_{ij}$. The chain rule then gives
#
# $$
# \text{pull}_{\text{InfoNCE}} = 1 - p_{ii}, \qquad \text{pull}_{\text{robust}} = p_{ii} \sum_{j \ne i} \frac{p_{ij}}{1 - p_{ij}}
# $$
#
# We check both formulas against autograd.


# %%
def pulls(p):
    others = p.masked_fill(torch.eye(len(p), dtype=torch.bool), 0)
    return {"InfoNCE": 1 - p.diagonal(), "L_robust": p.diagonal() * (others / (1 - others)).sum(1)}


logits = (example / tau).requires_grad_()
summed_losses = {"InfoNCE": -logits.log_softmax(1).trace(), "L_robust": len(logits) * nbl.robust_loss(logits, tau=1)}
for name, pull in pulls(logits.detach().softmax(1)).items():
    (gradient,) = torch.autograd.grad(summed_losses[name], logits)
    assert_close(pull, -gradient.diagonal())

# %% [markdown]
# Now consider a wrong triplet. Once the model has learned something from the clean triplets, it finds the wrong
# triplet's target implausible, so $p_{ii}$ is near 0.
#
# - Under InfoNCE, the pull is then near 1, its largest possible value. The less plausible a label is, the harder
#   InfoNCE teaches it.
# - Under the robust loss, the pull has the factor $p_{ii}$. Suppose that the rest of the probability is spread over
#   many other targets. Then each denominator $1 - p_{ij}$ is near 1, the sum is about $1 - p_{ii}$, and the pull is
#   about $p_{ii}(1 - p_{ii})$. This goes to 0 as $p_{ii}$ goes to 0, so the robust loss almost ignores an implausible
#   label.
#
# Let us see whether this happens on real batches. We train a model for three epochs with $L_{\text{robust}}$ alone,
# and compute the pull that each loss would put on every training triplet. Our record of which triplets are wrong
# serves only to group the results.

# %% tags=["nbval-ignore-output"]
short = experiment.replace(epochs=3, warmup_epochs=3)  # the same data; section 3 explains the warm-up
robust_only = short.replace(method="robust").trainer().fit().composer
batches = torch.randperm(len(experiment.data), generator=torch.Generator().manual_seed(0))
batches = batches[: len(batches) // B * B].view(-1, B)  # [batches, B] triplet ids


@torch.no_grad()
def probabilities(composer, ids):
    batch = experiment.data.batch(ids)
    S = composer.query(batch.reference, batch.text) @ composer.target(batch.target).T
    return (S.double() / tau).softmax(1)  # p: [B, B]


by_batch = [pulls(probabilities(robust_only, ids)) for ids in batches]
measured = {name: torch.cat([pull[name] for pull in by_batch]) for name in by_batch[0]}
rows = batches.flatten()
kinds = experiment.record.kind[rows]  # 0 is clean; 1, 2 and 3 have a wrong reference, text and target
wrong = kinds > 0

wasted = {name: float(pull[wrong].sum() / pull.sum()) for name, pull in measured.items()}
for name, share in wasted.items():
    print(f"{name}: {share:.0%} of all pull goes to the {wrong.float().mean():.0%} of triplets that are wrong")

p_ii = torch.linspace(0, 1, 101)
# The two formulas, when the B - 1 other targets share the remaining probability equally.
in_theory = {"InfoNCE": 1 - p_ii, "L_robust": p_ii * (1 - p_ii) / (1 - (1 - p_ii) / (B - 1))}
short_setting = f"{setting}, after epoch {short.config.epochs}"
show(nbl_plots.pull_figure(p_ii, in_theory, measured, kinds, short_setting), "02_pull")

# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Checks on the text below
if UNDER_TEST:
    assert wasted["InfoNCE"] > 1.15 * wrong.float().mean()
    assert wasted["L_robust"] < 0.6 * wrong.float().mean()
    assert all(measured["L_robust"][kinds == k].mean() > 2 * measured["L_robust"][kinds == 3].mean() for k in (1, 2))

# %% [markdown]
# The left panel draws the two formulas, and the right panel shows the mean pull on each kind of real triplet. InfoNCE
# pulls harder on wrong triplets than on clean ones. The robust loss does the reverse, although it makes no attempt to
# find out which triplets are wrong.
#
# The robust loss still teaches a wrong triplet that the model finds plausible. A triplet with a wrong text or a wrong
# reference gets several times the pull of one with a wrong target, because one part of its query still fits. So once
# GFQ has begun to judge the triplets, ConeSep averages $L_{\text{robust}}$ over **the rows that GFQ calls clean**. The
# other rows get no pull from it, but their targets remain as columns, from which the clean queries are pushed away.

# %%
called_clean = torch.tensor([True, False, True, True, False, False])
assert_close(robust_by_row(example)[called_clean].mean(), nbl.robust_loss(example, tau, rows=called_clean))

# %% [markdown]
# ## 2. The anchor and its two losses
#
# Leaving a triplet out does not undo what the model has already learned from it. We would like to *unlearn* the
# triplet, by moving its query away from its target. But in which direction? Almost every direction leads away from the
# target, and many lead to other garments that do not fit either. What we lack is an **anchor**: a known point, one for
# each query, towards which the query can move if its triplet is wrong.
#
# NBL lets the composer produce the anchor itself. Besides the reference and the text, the composer has a third input,
# called a **prompt**: a learned vector that is the same for all queries. NBL adds a second prompt. With the first, the
# composer outputs the query $F_c$. With the second, the same weights and inputs give another unit vector, the anchor
# $F_{neg}$. Two losses are meant to make it the query's opposite.
#
# ### The target-oriented loss, L_inter
#
# The first loss reverses the labels of the batch. An anchor should be *dissimilar* to its own triplet's target, and
# *similar* to all of the other targets. The loss treats each pair of an anchor and a target as a separate binary
# classification. With $A_{ij} = s(F_{neg,i}, F_{t,j})$, it is
#
# $$
# L_{\text{inter}} = -\frac{1}{B^2} \sum_i \Big( \log \operatorname{sigmoid}(-A_{ii} / \tau) + \sum_{j \ne i} \log
# \operatorname{sigmoid}(A_{ij} / \tau) \Big)
# $$


# %%
def inter_by_hand(A):  # [B, B]
    sign = 1 - 2 * torch.eye(len(A))  # −1 on the diagonal, and +1 elsewhere
    return -logsigmoid(sign * A / tau).mean()


assert_close(inter_by_hand(example), nbl.inter_loss(example, tau))

# %% [markdown]
# ### The query-oriented loss, L_intra
#
# The second loss sets the angle between the anchor and its query. You might expect the opposite of $F_c$ to be $-F_c$.
# But $-F_c$ differs from the query in every respect, including the kind of garment, whereas the anchor should oppose
# only the change that the text asks for. So NBL asks for a right angle instead, which is a cosine of 0. A right angle
# lies halfway between a copy of the query and its exact opposite.
#
# Write $c_i = s(F_{c,i}, F_{neg,i})$ for the cosine between a query and its anchor, and $[x]_+ = \max(x, 0)$. The loss
# is zero while $c_i$ stays in a narrow band from $\alpha_1$ to $\alpha_2$, and it grows linearly outside that band. We
# use $\alpha_1 = -0.02$ and $\alpha_2 = 0.02$.
#
# $$
# L_{\text{intra}} = \frac{1}{B} \sum_i \left( [c_i - \alpha_2]_+ + [\alpha_1 - c_i]_+ \right)
# $$


# %%
def intra_by_hand(c, alpha_1=-0.02, alpha_2=0.02):
    return ((c - alpha_2).clamp(min=0) + (alpha_1 - c).clamp(min=0)).mean()


c = torch.tensor([-0.5, -0.03, -0.01, 0.015, 0.1, 0.9])  # below the band, inside it and above it
assert_close(intra_by_hand(c), nbl.intra_loss(c))

# %% [markdown]
# ## 3. The warm-up loss, and our factor w
#
# ConeSep begins with a few epochs of **warm-up**, in which it does not yet look for wrong triplets. It trains on all
# rows, with the three losses that we have now seen and the weights $\zeta = \nu = 0.5$:
#
# $$
# L_{\text{warm-up}} = L_{\text{robust}} + w \, (\zeta L_{\text{intra}} + \nu L_{\text{inter}}), \qquad w = \frac{1}{B} \sum_i p_{ii}
# $$
#
# **The factor $w$ is our addition.** The paper has $w = 1$, which the setting `balance=False` gives.
#
# Section 1 shows why we need it. The pull of $L_{\text{robust}}$ is proportional to $p_{ii}$. A new network finds
# *every* target implausible, with a $p_{ii}$ near $1/B$, so the loss barely pulls on any triplet. The other two losses
# have no such factor. They share the composer's weights with $L_{\text{robust}}$, and so they drown it. The paper
# starts from a pretrained model, BLIP-2, whose $p_{ii}$ should be large from the first step.
#
# Multiplying the other losses by the batch's mean $p_{ii}$ keeps them in proportion, and lets them grow as the model
# learns. No gradient flows through $w$, or the model could lower its loss by retrieving badly. Let us write the loss,
# and compare the sizes of the gradients in a new network.


# %% tags=["nbval-ignore-output"]
def warm_up_terms(composer, batch):
    Fc, Fneg = composer.query_and_negative(batch.reference, batch.text)  # [B, D] each
    Ft = composer.target(batch.target)  # [B, D]
    S = Fc @ Ft.T
    w = (S.detach() / tau).softmax(1).diagonal().mean()
    anchor_losses = 0.5 * intra_by_hand((Fc * Fneg).sum(1)) + 0.5 * inter_by_hand(Fneg @ Ft.T)
    return robust_by_row(S).mean(), w, anchor_losses


def gradient_size(loss, composer):
    gradients = torch.autograd.grad(loss, composer.parameters(), retain_graph=True, materialize_grads=True)
    return torch.nn.utils.get_total_norm(gradients)


fresh = experiment.trainer()
fresh.composer.eval()  # without dropout, two passes agree
first_batch = experiment.data.batch(batches[0])
robust, w, anchor_losses = warm_up_terms(fresh.composer, first_batch)
assert_close(robust + w * anchor_losses, sum(fresh.method(fresh.composer, first_batch).values()))

drowning = gradient_size(anchor_losses, fresh.composer) / gradient_size(robust, fresh.composer)
print(f"w is {w:.3f}. Without it, the anchor's losses have {drowning:.1f} times the gradient of L_robust.")

# %% [markdown]
# The anchor's losses have about eight times the gradient. To see whether that matters, we train the warm-up with our
# $w$ and with the paper's, and compare both with the model of section 1, which learned no anchor.

# %% tags=["nbval-ignore-output"]
composers = {
    "no anchor": robust_only,
    "anchor, with our w": short.trainer().fit().composer,
    "anchor, with w = 1": short.replace(balance=False).trainer().fit().composer,
}
scores = {name: short.evaluate(composer).score for name, composer in composers.items()}
for label, score in scores.items():
    print(f"{label:<18}  score {score:.1f}")

# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Checks on the text below
if UNDER_TEST:
    assert 6 < drowning < 10 and scores["anchor, with w = 1"] < scores["no anchor"] - 15
    assert scores["anchor, with our w"] > scores["no anchor"] - 2

# %% [markdown]
# With $w = 1$, the model ends the warm-up about 20 points below the one that learns no anchor. With our $w$, the anchor
# costs nothing. That matters beyond the score, because GFQ is about to rely on this model to tell clean triplets from
# wrong ones.
#
# ## 4. What does the anchor retrieve?
#
# A great many directions are at right angles to the query. To find out what the anchor *means*, we can search with
# $F_{neg}$ as if it were a query. The paper does this, and shows results that **keep the reference's appearance but go
# against the text**. When the text asks to turn a black dress red, its anchor finds black dresses.
#
# We train the whole of ConeSep for ten epochs, including the unlearning that [lesson 04](04_train.ipynb) explains.
# After each epoch, we search the gallery with both vectors of every evaluation query.

# %% tags=["nbval-ignore-output"]
queries = dataset.evaluation[0]
references, texts, targets = queries.triplets.T


@torch.no_grad()
def embed_queries(composer):
    return composer.query_and_negative(features.images[references], features.texts[texts])  # Fc, Fneg: [Q, D] each


@torch.no_grad()
def retrieve(composer, vectors, references):
    """Return the five images nearest to each vector, leaving out its reference: [Q, 5]."""
    similarity = vectors @ composer.target(features.images[queries.gallery]).T
    similarity[queries.gallery == references[:, None]] = -torch.inf
    return queries.gallery[similarity.topk(5).indices]


trainer = experiment.replace(epochs=10).trainer()
found = {"Fc": [], "Fneg": []}  # the results [Q, 5] after each epoch
while trainer.epoch < trainer.config.epochs:
    trainer.train_epoch()
    for results, vectors in zip(found.values(), embed_queries(trainer.composer), strict=True):
        results.append(retrieve(trainer.composer, vectors, references))

# %% [markdown]
# ### Try it: search with your own text
#
# Choose a garment, type any text, and press Enter. The composer was trained only on texts about category, colour and
# pattern, so see what it makes of "like the sky".

# %% jupyter={"source_hidden": true} tags=["hide-input", "nbval-ignore-output"]
# The search and its controls
encoder = experiment.source.cache.encoder
looks = wardrobe.looks()
one_of_each = {looks[image].category: image for image in queries.gallery.tolist()}
garments = {f"{looks[i].colour} {looks[i].category}, {looks[i].pattern}": i for i in one_of_each.values()}


@torch.no_grad()
def search(garment, text):
    reference = torch.tensor([garment])
    text = text[:1000]  # the encoder reads only the first 77 tokens
    vectors = trainer.composer.query_and_negative(features.images[reference], encoder.encode_texts([text]))
    rankings = [
        Ranking(f"with {label}", garment, text, retrieve(trainer.composer, vector, reference)[0].tolist())
        for label, vector in zip(found, vectors, strict=True)
    ]
    return ranking_figure(dataset, rankings, f"What the query Fc and its anchor Fneg retrieve\n{setting}")


explore(
    search,
    "02_search",
    garment=ipywidgets.Dropdown(options=garments, value=one_of_each["dress"], description="garment"),
    text=ipywidgets.Text("is red", description="text"),
)

# %% [markdown]
# If our anchor behaved like the paper's, it would find dresses that are not red. Instead it finds red things that are
# mostly not dresses.
#
# ### Counting over all the queries
#
# One example can support almost any claim, so let us count. A garment has three known attributes: category, colour and
# pattern. Over the five best results of every query, we measure two shares:
#
# - **keeps**: among the attributes that the text does *not* name, the share that match the reference;
# - **obeys**: among the attributes that the text names, the share that have the requested value.
#
# The paper's anchor would be high on *keeps*, and near zero on *obeys*. We also measure random images, as a control.

# %% tags=["nbval-ignore-output"]
# A number for each image's true category, colour and pattern: [images, 3].
attributes = torch.from_numpy(np.unique(wardrobe.looks(), return_inverse=True)[1]).view(-1, 3)
named = attributes[references] != attributes[targets]  # [Q, 3]


def attribute_shares(images):
    as_target = (attributes[images] == attributes[targets, None]).float().mean(1)  # [Q, 3]
    return {"keeps": float(as_target[~named].mean()), "obeys": float(as_target[named].mean())}


history = {vector: [attribute_shares(images) for images in results] for vector, results in found.items()}
at_random = torch.randint(len(queries.gallery), (len(targets), 5), generator=torch.Generator().manual_seed(0))
chance = attribute_shares(queries.gallery[at_random])
show(nbl_plots.claim_figure(history, chance, trainer.config.warmup_epochs, setting), "02_keeps_and_defies")

# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Checks on the text below
if UNDER_TEST:
    query = history["Fc"][-1]
    anchor = history["Fneg"][-1]
    assert anchor["obeys"] > 0.6 and abs(anchor["obeys"] - query["obeys"]) < 0.15
    assert query["keeps"] > 0.7 and anchor["keeps"] < chance["keeps"] + 0.05
    assert history["Fneg"][0]["keeps"] > 2 * chance["keeps"]

# %% [markdown]
# Neither half of the paper's claim holds for our model. The anchor obeys the text about three times in four, nearly as
# often as the query does (right). It starts out keeping the reference's other attributes, but by the end it keeps them
# no more often than random images do (left). So our anchor does oppose its query, but in the *reference*, where the
# paper's opposes it in the *text*.
#
# Nothing in the losses prevents that. They ask the anchor to differ from its query, and never say in which respect.
# The anchor can still give the query of a wrong triplet somewhere else to go. Nor does our result refute the paper,
# whose composer is a large pretrained transformer. The authors' code also [trains the anchor
# differently](../docs/paper.md), with a negating phrase before the text.
#
# ## Exercises
#
# Run all the cells above first. Then replace each `raise` with your own code and run its cell. The check prints
# "Correct." or gives you a hint.
#
# ### Exercise 1 (easy): take the band from the batch
#
# By one account, the paper takes the band of $L_{\text{intra}}$ from the batch: $\alpha_1$ is the mean similarity of
# the non-matching pairs, and $\alpha_2$ is that of the matching pairs. Given $S$ as `similarity`, of shape `[B, B]`,
# return the tuple $(\alpha_1, \alpha_2)$. Once the model has learned, does this band still force a right angle between
# the query and its anchor?


# %%
def batch_band(similarity):
    raise NotImplementedError


check_batch_band(batch_band)

# %% [markdown]
# <details><summary>Solution</summary>
#
# ```python
# import torch
#
#
# def batch_band(similarity):
#     own = torch.eye(len(similarity), dtype=torch.bool)
#     return similarity[~own].mean(), similarity[own].mean()
# ```
#
# This band does not force a right angle. Training raises the similarity of the matching pairs, and $\alpha_2$ rises
# with it. The anchor may then lie as close to the query as a typical target does, without any penalty.
#
# </details>
#
# ### Exercise 2 (medium): give the own target half of the weight
#
# In each row of $L_{\text{inter}}$, one term pushes the anchor away from a target, and 127 terms pull it towards one.
# Rewrite the loss so that the diagonal terms together have half of the weight, and the other terms have the other half.
# The argument `negative_to_target` is $A$, of shape `[B, B]`. Return one number.
#
# Would this change be enough to make the anchor keep the reference's appearance and go against the text?


# %%
def balanced_inter_loss(negative_to_target, tau):
    raise NotImplementedError


check_balanced_inter_loss(balanced_inter_loss)

# %% [markdown]
# <details><summary>Solution</summary>
#
# ```python
# import torch
# from torch.nn.functional import logsigmoid
#
#
# def balanced_inter_loss(negative_to_target, tau):
#     logits = negative_to_target / tau
#     own = torch.eye(len(logits), dtype=torch.bool)
#     return -(logsigmoid(-logits[own]).mean() + logsigmoid(logits[~own]).mean()) / 2
# ```
#
# This change would not be enough by itself. A target shares most of its attributes with its reference, so an anchor
# that moves away from the target also moves away from the reference. No term of NBL rewards the anchor for staying near
# the reference.
#
# </details>
#
# ### Exercise 3 (hard): the whole gradient of the robust loss
#
# In section 1 we derived the gradient of the robust loss on the diagonal of $S$. Now derive
# $\partial L_{\text{robust}} / \partial S_{ik}$ for every entry, and compute it without autograd. The argument
# `similarity` is $S$, and your result should have the same shape, `[B, B]`.
#
# Then suppose that the model divides all of a row's probability between the labelled target and just one other target.
# Is the loss still robust in that case?


# %%
def robust_gradient(similarity, tau):
    raise NotImplementedError


check_robust_gradient(robust_gradient)

# %% [markdown]
# <details><summary>Solution</summary>
#
# ```python
# def robust_gradient(similarity, tau):
#     p = (similarity / tau).softmax(1)
#     odds = (p / (1 - p)).fill_diagonal_(0)
#     return (odds - p * odds.sum(1, keepdim=True)) / (tau * len(similarity))
# ```
#
# The derivative of $p_{ij}$ with respect to the logit $S_{ik}/\tau$ is $p_{ij}(\delta_{jk} - p_{ik})$, where
# $\delta_{jk}$ is 1 if $j = k$ and 0 otherwise. Divide this by $1 - p_{ij}$, and sum over all $j \ne i$. Finally,
# divide by $\tau$ for the logit and by $B$ for the mean over the rows.
#
# If a single other target $j$ has all the remaining probability, then $p_{ij} = 1 - p_{ii}$, and the pull becomes
# $1 - p_{ii}$. That is exactly the pull of InfoNCE. So the loss is robust only while the probability is spread over
# several other targets. A tiny batch or a very low temperature takes the robustness away.
#
# </details>
#
# ## Summary
#
# - The robust loss teaches only which images a query does not match, and almost ignores a triplet that the model finds
#   implausible. After the warm-up, ConeSep applies it only to the rows that GFQ calls clean.
# - Its pull is proportional to $p_{ii}$, so other losses drown it in a new network. Our factor $w$ prevents that.
# - Our anchor obeys the text and loses the reference's appearance, which is the reverse of what the paper shows.
#
# ## Next lesson and further reading
#
# [Lesson 03](03_sinkhorn.ipynb) derives the optimal transport that decides how strongly each query is drawn towards
# each target and each anchor. The ideas of this lesson come from these papers:
#
# - **Complementary labels.** Ishida, Niu, Hu and Sugiyama, *Learning from Complementary Labels*, NeurIPS 2017.
# - **RCL.** Hu, Huang, Peng, Wang and Peng, *Cross-Modal Retrieval with Partially Mismatched Pairs*, TPAMI 2023.
