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
# ConeSep, the method that this course teaches, learns image search from data that is partly wrong. Its second module,
# **Negative Boundary Learning** (NBL), gives two answers to our question. The first is a loss that teaches only which
# images a query does *not* match. The second is an extra vector for each query, called its *anchor*, which is meant to
# stand for the opposite of what the query asks for. In this lesson we derive the loss and train the anchors. Then we
# test whether an anchor really means what the paper says it means.
#
# **You will be able to** explain why NBL's loss resists wrong examples, train an anchor, and design a control
# experiment that tests what a learned vector means.
#
# **This lesson assumes** PyTorch, the chain rule, and lessons [00](00_ntc_noise.ipynb) and [01](01_gfq_geometry.ipynb),
# whose main terms we recall below. **It takes** about 45 minutes to read and a minute to run.
# [The glossary](../docs/glossary.md) lists every symbol.
#
# **To experiment,** change the constant `SIGMA` and run the cells from there on. If a cell would use values that were
# made with the old constant, it prints an "Out of date" note that names the cells to run again. The folded cells check
# the text against your results, and tell you if a sentence no longer holds.
#
# ## What you need from lessons 00 and 01
#
# - In composed image retrieval, a query is a **reference** image and a **text** that asks for a change, such as a red
#   dress and "is blue instead". The answer is a **target** image. A training example is a **triplet** of these three
#   parts.
# - Our dataset is **wardrobe**: garments from Fashion-MNIST, with generated colours, patterns and texts. We know the
#   three **attributes** of every image: its category, its colour and its pattern.
# - We corrupt a share $\sigma$ of the triplets, here 0.2, by replacing one of their parts with a part of another
#   triplet. We call these triplets **wrong**, and the others **clean**.
# - A frozen backbone turns images and texts into features. We use the backbone called `small`, which is ResNet-18 and
#   MiniLM. The **composer** is the small network that we train on those features. It turns the reference and the text
#   into a unit vector $F_c$, the query, and it turns the target into a unit vector $F_t$.
# - We write $s$ for the cosine similarity. In a batch of $B = 128$ triplets, $S_{ij} = s(F_{c,i}, F_{t,j})$, so the
#   diagonal of $S$ compares each query with its **labelled target**: the image that its triplet names as the answer,
#   rightly or wrongly.
# - ConeSep's first module, Geometric Fidelity Quantization (GFQ), guesses which triplets of each batch are wrong.
#
# The diagram below shows where NBL stands in ConeSep.

# %% tags=["nbval-ignore-output"]
import ipywidgets
import numpy as np
import torch
from torch.nn.functional import cosine_similarity, logsigmoid
from torch.testing import assert_close

from conesep_course import UNDER_TEST
from conesep_course.exercises.nbl import check_balanced_inter_loss, check_batch_band, check_robust_gradient
from conesep_course.plots import nbl_plots
from conesep_course.plots.overview import method_figure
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
dataset, features = experiment.dataset, experiment.features
tau, B = experiment.config.tau, experiment.config.batch_size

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
# ConeSep takes this **robust loss** from RCL (Hu et al., 2023), an earlier method for image-text pairs that are partly
# mismatched. It is also known as the *complementary contrastive loss*. As in the other lessons, `assert_close` confirms
# that our code agrees with the course's library.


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
# The probability $p_{ii}$ of the labelled target does not appear in the formula, so how can this loss teach the model
# to find its targets? The answer is that each row of $p$ sums to 1. When the loss pushes down the probabilities of the
# other targets, $p_{ii}$ has to rise. Both losses are therefore smallest when $p_{ii} = 1$. They differ in how strongly
# they push each triplet towards that goal, and to see the difference we need their gradients.
#
# The inputs of a softmax are called *logits*, and the logit of triplet $i$'s labelled target is $S_{ii}/\tau$. We ask
# how fast the loss of row $i$ falls when this logit rises, and call the answer the **pull** on the triplet. In other
# words, the pull is minus the derivative of the row's loss with respect to that logit. The larger the pull, the harder
# a gradient step draws the query and its labelled target together.
#
# To compute the pull, we need two facts about the softmax. The derivative of $p_{ii}$ with respect to that logit is
# $p_{ii}(1 - p_{ii})$, and the derivative of every other $p_{ij}$ is $-p_{ii} p_{ij}$. The chain rule then gives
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
# Let us see whether this happens on real batches. We train a model for three epochs with $L_{\text{robust}}$ alone.
# Then we compute the pull that each of the two losses would put on every training triplet. We use our record of which
# triplets are wrong only to group the results.

# %% tags=["nbval-ignore-output"]
short = experiment.replace(epochs=3, warmup_epochs=3)  # the same data; section 3 explains the warm-up
robust_only = short.replace(method="robust").trainer().fit().composer
batches = torch.randperm(len(experiment.data), generator=torch.Generator().manual_seed(0))
batches = batches[: len(batches) // B * B].view(-1, B)  # [batches, B] triplet ids


@torch.no_grad()
def probabilities(composer, data, ids):
    batch = data.batch(ids)
    S = composer.query(batch.reference, batch.text) @ composer.target(batch.target).T
    return (S.double() / tau).softmax(1)  # p: [B, B]


by_batch = [pulls(probabilities(robust_only, experiment.data, ids)) for ids in batches]
measured = {name: torch.cat([pull[name] for pull in by_batch]) for name in by_batch[0]}
# kind: 0 is clean; 1, 2 and 3 have a wrong reference, text and target.
kind, wrong = experiment.record.kind[batches.flatten()], ~experiment.record.is_clean[batches.flatten()]

wasted = {name: float(pull[wrong].sum() / pull.sum()) for name, pull in measured.items()}
for name, share in wasted.items():
    print(f"{name}: {share:.0%} of all pull goes to the {wrong.float().mean():.0%} of triplets that are wrong")

p_ii = torch.linspace(0, 1, 101)
# The two formulas, when the B - 1 other targets share the remaining probability equally.
in_theory = {"InfoNCE": 1 - p_ii, "L_robust": p_ii * (1 - p_ii) / (1 - (1 - p_ii) / (B - 1))}
short_setting = f"{setting}, after epoch {short.config.epochs}"
show(nbl_plots.pull_figure(p_ii, in_theory, measured, kind, short_setting), "02_pull")

# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Checks on the text below
if UNDER_TEST:  # InfoNCE pulls harder on wrong triplets than on clean ones
    assert wasted["InfoNCE"] > 1.15 * wrong.float().mean()
if UNDER_TEST:  # The robust loss does the reverse
    assert wasted["L_robust"] < 0.6 * wrong.float().mean()
if UNDER_TEST:  # gets several times the pull of a triplet with a wrong target
    assert all(measured["L_robust"][kind == k].mean() > 2 * measured["L_robust"][kind == 3].mean() for k in (1, 2))

# %% [markdown]
# The left panel draws the two formulas, and the right panel shows the mean pull on each kind of real triplet, from
# one seed. InfoNCE pulls harder on wrong triplets than on clean ones. The robust loss does the reverse, although it
# makes no attempt to find out which triplets are wrong. The two lines above the figure give the totals: the share of
# each loss's pull that is wasted on wrong triplets.
#
# The robust loss has two weaknesses. First, it also ignores a clean triplet that the model finds difficult, because
# that triplet has a small $p_{ii}$ too. Second, it still teaches a wrong triplet that the model finds plausible. Under
# the robust loss, a triplet with a wrong text or a wrong reference gets several times the pull of a triplet with a
# wrong target, because one part of its query still fits the target. So the robust loss alone is not enough.
#
# ## 2. Why we do not simply correct the wrong triplets
#
# The wrong triplets that a model finds most plausible are **hard noise**: a wrong text between a reference and a target
# that look very alike. Suppose that a detector, such as GFQ from [lesson 01](01_gfq_geometry.ipynb), has flagged such a
# triplet. What should we do with it?
#
# In classification, the classic remedy is to replace a wrong label with the model's own prediction, which is called a
# *pseudo-label*. For us, the pseudo-label of query $i$ would be the image in the batch that has the largest $p_{ij}$.
#
# Let us test this remedy under ideal conditions, by giving it a perfect detector. For every wrong triplet, we check
# whether the model's guess *fits* the query. A guess fits if it shows the change that the text asks for, and matches
# the reference in the other attributes.
#
# We test two cases. First we take the model from section 1, and look at its triplets with a wrong target. Then we train
# a second model on data whose only noise is hard noise, and look at its triplets with a wrong text.

# %% tags=["nbval-ignore-output"]
# A number for each image's true category, colour and pattern: [images, 3].
attributes = torch.from_numpy(np.unique(wardrobe.looks(), return_inverse=True)[1]).view(-1, 3)


def guess_outcomes(run, composer, kind):
    references, _, targets = run.data.triplets.T
    # A text names what differs between the two images that it was first written for.
    # dataset.train holds the uncorrupted triplets, and donor is the triplet that a wrong text came from.
    written_for = dataset.train[run.record.donor] if kind == "text" else dataset.train
    old, new = attributes[written_for[:, 0]], attributes[written_for[:, 2]]
    wanted = torch.where(old != new, new, attributes[references])  # [N, 3]

    guesses = torch.cat([ids[probabilities(composer, run.data, ids).argmax(1)] for ids in batches])
    rows = batches.flatten()
    fits, same = (attributes[targets[guesses]] == wanted[rows]).all(1), guesses == rows
    outcomes = {"fits the query": fits, "the same wrong target": same & ~fits, "another wrong image": ~same & ~fits}
    flagged = run.record.of_kind(kind)[rows]
    return {name: float(outcome[flagged].float().mean()) for name, outcome in outcomes.items()}


hard = short.replace(method="robust", noise="hard")
outcomes = {
    "wrong target": guess_outcomes(experiment, robust_only, "target"),
    "hard noise (wrong text)": guess_outcomes(hard, hard.trainer().fit().composer, "text"),
}
show(nbl_plots.guess_figure(outcomes, short_setting), "02_guessed_labels")

# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Checks on the text below
if UNDER_TEST:  # In both cases, only a minority of the guesses fit the query
    assert all(outcome["fits the query"] < 0.3 for outcome in outcomes.values())
if UNDER_TEST:  # a sizeable minority of the guesses pick the same wrong target again
    easy_repeats, hard_repeats = (outcome["the same wrong target"] for outcome in outcomes.values())
    assert easy_repeats < 0.04 and hard_repeats > 0.1

# %% [markdown]
# In both cases, only a minority of the guesses fit the query. Pseudo-labels work in classification because the right
# class is always among the classifier's outputs. In retrieval, a batch of 128 images may not contain any answer to the
# query.
#
# Hard noise adds a second problem. The labelled target looks so much like the reference that a sizeable minority of the
# guesses pick the same wrong target again. (We call that target wrong because it does not fit the corrupted text.) The
# middle pair of bars, from one seed, shows that such repeats are far more common under hard noise than in the first
# case. The "correction" then teaches the same mistake with more confidence.
#
# Even a guess that fits would not bring back the original triplet. Under hard noise the wrong part is the text, and a
# pseudo-label replaces only the target.
#
# So instead of correcting a wrong triplet, we would like to *unlearn* it, by moving its query away from its target. But
# in which direction should the query move? Our vectors have $D = 128$ dimensions, so almost every direction leads away
# from the target, and many of those directions lead towards other garments, which do not fit the query either. The
# paper calls this problem **negative anchor deficiency**. What we lack is an **anchor**: a known point, one for each
# query, towards which we can move the query if its triplet is wrong.
#
# ## 3. The anchor and its two losses
#
# NBL lets the composer produce the anchor itself. Besides the reference and the text, the composer has a third input,
# called a **prompt**. The prompt is a learned vector that is the same for all queries, and our composer adds it to one
# of its hidden layers. NBL gives the composer a second prompt. With the first prompt, the composer outputs the query
# $F_c$. With the second prompt, the same weights and the same inputs give a second unit vector, $F_{neg}$. This vector
# is the anchor. The paper calls it the *diagonal negative composition*, but we will not need that name.
#
# So far, nothing makes $F_{neg}$ the opposite of anything. NBL trains it with two losses. The *inter* loss compares the
# anchor with the batch's targets, and the *intra* loss compares the anchor with its own query. They are therefore also
# called the *target-oriented* and the *query-oriented* loss.
#
# ### The target-oriented loss, L_inter
#
# The first loss reverses the labels of the batch. An anchor should be *dissimilar* to its own triplet's target, and
# *similar* to all of the other targets. The loss treats each pair of an anchor and a target as a separate binary
# classification. The sign $t_{ij}$ is the label: $t_{ii} = -1$ for the own target, and $t_{ij} = +1$ for the others.
#
# $$
# L_{\text{inter}} = -\frac{1}{B^2} \sum_{i,j} \log \operatorname{sigmoid}\left( t_{ij} \cdot s(F_{neg,i}, F_{t,j}) / \tau \right)
# $$


# %%
def inter_by_hand(negative_to_target):
    t = 1 - 2 * torch.eye(len(negative_to_target))  # [B, B]
    return -logsigmoid(t * negative_to_target / tau).mean()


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
# ### The warm-up loss
#
# ConeSep begins with a few epochs of **warm-up**, in which it does not yet try to find the wrong triplets. During the
# warm-up it trains on the sum of the three losses that we have now seen, with the weights $\zeta = \nu = 0.5$:
#
# $$
# L_{\text{warm-up}} = L_{\text{robust}} + \zeta L_{\text{intra}} + \nu L_{\text{inter}}
# $$


# %%
def warm_up_loss(composer, batch):
    Fc, Fneg = composer.query_and_negative(batch.reference, batch.text)  # [B, D] each
    Ft = composer.target(batch.target)  # [B, D]
    return robust_by_row(Fc @ Ft.T).mean() + 0.5 * intra_by_hand((Fc * Fneg).sum(1)) + 0.5 * inter_by_hand(Fneg @ Ft.T)


fresh, first_batch = experiment.trainer(), experiment.data.batch(batches[0])
fresh.composer.eval()  # without dropout, two passes agree
assert_close(warm_up_loss(fresh.composer, first_batch), sum(fresh.method(fresh.composer, first_batch).values()))

# %% [markdown]
# ## 4. What each anchor loss does: an ablation
#
# To see what each of the two anchor losses does, we switch them off one at a time. Such an experiment is called an
# *ablation*. We compare four models, each trained for three epochs from the same starting weights. All four use
# $L_{\text{robust}}$. The first model uses nothing else, the second adds $L_{\text{intra}}$, the third adds
# $L_{\text{inter}}$, and the fourth adds both.
#
# We examine the models on the evaluation queries, which are clean and show garments that were not in the training set.
# For each query, we compute the cosine of its anchor with three vectors: the query itself, its own target, and the
# target of an unrelated query. We also print each model's *score*, a number out of 100 that says how often a search
# with $F_c$ puts the target among the first few results.

# %% tags=["nbval-ignore-output"]
queries = dataset.evaluation[0]
references, texts, targets = queries.triplets.T


@torch.no_grad()
def embed_queries(composer):
    return composer.query_and_negative(features.images[references], features.texts[texts])  # Fc, Fneg: [queries Q, D]


@torch.no_grad()
def cosines_of_anchor(composer):
    (Fc, Fneg), Ft = embed_queries(composer), composer.target(features.images[targets])
    unrelated = Ft.roll(len(Ft) // 2, dims=0)  # some other query's target
    return {"query": (Fc * Fneg).sum(1), "own": (Fneg * Ft).sum(1), "other": (Fneg * unrelated).sum(1)}


composers = {
    "neither": robust_only,
    "L_intra alone": short.replace(nu=0).trainer().fit().composer,
    "L_inter alone": short.replace(zeta=0).trainer().fit().composer,
    "both": short.trainer().fit().composer,
}
runs = {name: cosines_of_anchor(composer) for name, composer in composers.items()}
scores = {name: short.evaluate(composer).score for name, composer in composers.items()}
for label, score in scores.items():
    print(f"{label:<13}  score {score:.1f} ({score - scores['neither']:+.1f} against neither)")

show(nbl_plots.ablation_figure(runs, short_setting), "02_alone_and_together")

# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Checks on the text below
if UNDER_TEST:  # the anchor is nearly a copy of the query
    neither, intra, inter, both = ({name: values.mean() for name, values in run.items()} for run in runs.values())
    assert neither["query"] > 0.6
if UNDER_TEST:  # the anchor is at a right angle to the query, but it is far from most targets
    assert abs(intra["query"]) < 0.15 and max(neither["other"], intra["other"]) < 0.2
if UNDER_TEST:  # the anchor moves close to all the targets, but it is not at a right angle to the query
    assert inter["other"] > 0.2 and inter["query"] > 0.2
if UNDER_TEST:  # the anchor is at a right angle to the query and also close to the targets
    assert abs(both["query"]) < 0.15 and both["other"] > 0.2
if UNDER_TEST:  # the blue histogram is still on the right
    assert inter["own"] > inter["other"] and both["own"] > both["other"]
if UNDER_TEST:  # scores more than 5 points below the model with neither
    assert scores["both"] < scores["neither"] - 5

# %% [markdown]
# Each column of the figure is one model. The top row shows the cosine between the anchor and its query. The bottom row
# shows the cosine between the anchor and its own target (blue) or an unrelated target (grey). When we say that the
# anchor is "close to" the targets, we mean only that both of these histograms lie clearly above 0. When the grey
# histogram lies around 0, we say that the anchor is "far from" most targets.
#
# - With **neither** loss, the anchor is nearly a copy of the query, because the two share everything except the prompt.
# - With $L_{\text{intra}}$ **alone**, the anchor is at a right angle to the query, but it is far from most targets.
# - With $L_{\text{inter}}$ **alone**, the anchor moves close to all the targets, but it is not at a right angle to the
#   query.
# - With **both** losses, the anchor is at a right angle to the query and also close to the targets.
#
# One goal has not been reached. $L_{\text{inter}}$ asks the anchor to be *dissimilar* to its own target, so the blue
# histogram should lie to the left of the grey one. With both losses the two histograms are close together, but the blue
# histogram is still on the right. We can see why by counting the terms of $L_{\text{inter}}$. In each row, one term
# pushes the anchor away from a target, 127 terms pull it towards a target, and all have the same weight. The easiest
# way to a low loss is to put the anchor in the middle of all the targets, and to accept the penalty from that one term.
#
# Training the anchor also has a cost. On this one seed, the model with both losses scores more than 5 points below the
# model with neither. Five points is only a lower bound: the exact differences are printed above the figure.
#
# We should not judge the method by these scores, because all four models stopped at the end of the warm-up. They have
# paid the cost of learning the anchors, but ConeSep puts the anchors to use only after the warm-up. In complete
# training runs of a far larger model, the paper finds that removing either loss lowers the score.
#
# ## 5. Is the anchor orthogonal to the query?
#
# Now we train ConeSep in full, for 20 epochs. After three epochs of warm-up, ConeSep drops $L_{\text{inter}}$ and adds
# an *unlearning loss* in its place. The unlearning loss draws a query towards its anchor if GFQ calls the triplet
# noisy, and keeps the query away from its anchor if GFQ calls the triplet clean. That is all we need to know about it
# here; lessons [03](03_sinkhorn.ipynb) and [04](04_train.ipynb) derive it.
#
# As evidence that NBL works, the paper shows a histogram of the cosine $s(F_c, F_{neg})$, which is concentrated at 0.
# We will draw the same histogram. But a cosine of 0 can have a trivial cause.
#
# Suppose that a small vector $z$ holds everything that the composer knows about a query. Suppose also that the composer
# outputs $z + a$ as the query and $z + b$ as the anchor. Here $a$ and $b$ are large offsets, which are the same for all
# queries. Every query would then point roughly along $a$, and every anchor roughly along $b$. If $a$ and $b$ were
# orthogonal, the query and its anchor would be nearly orthogonal as well, although both carry exactly the same
# information, $z$.
#
# So we add a control that removes any constant offsets. We subtract the mean of all queries from every $F_c$, subtract
# the mean of all anchors from every $F_{neg}$, and compute the cosine again.

# %% tags=["nbval-ignore-output"]
warmup, last = experiment.config.warmup_epochs, experiment.config.epochs
trainer = experiment.trainer()
snapshots = {}  # by epoch: Fc [Q, D], Fneg [Q, D] and the Ft of every image that can be retrieved [G, D]
for epoch in range(1, last + 1):
    trainer.train_epoch()
    if epoch in (1, warmup, last) or epoch % 5 == 0:
        images = trainer.composer.target(features.images[queries.gallery]).detach()
        snapshots[epoch] = (*embed_queries(trainer.composer), images)

stages = {}
for stage, at in {f"After epoch {warmup}, the end of warm-up": warmup, f"After epoch {last}": last}.items():
    Fc, Fneg, _ = snapshots[at]
    stages[stage] = plain, centred = (Fc * Fneg).sum(1), cosine_similarity(Fc - Fc.mean(0), Fneg - Fneg.mean(0))
    print(f"{stage}: mean cosine {plain.mean():.2f}, and {centred.mean():.2f} with the means subtracted")

show(nbl_plots.cosine_figure(stages, setting), "02_orthogonality")

# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Checks on the text below
if UNDER_TEST:  # the cosines form a single peak near 0
    early, late = (plain.mean() for plain, _ in stages.values())
    assert abs(early) < 0.2
if UNDER_TEST:  # the peak has moved a little to the right
    assert early + 0.08 < late < 0.3
if UNDER_TEST:  # the query and its anchor point in much the same direction
    assert all(centred.mean() > 0.6 for _, centred in stages.values())

# %% [markdown]
# Look first at the black histograms. At the end of the warm-up (left), the cosines form a single peak near 0, as in the
# paper, although most of them lie outside our narrow band, the grey strip. By the last epoch (right), the peak has
# moved a little to the right, because the unlearning loss draws some queries and anchors together. The peak now lies to
# the right of the band, but the two vectors are still not far from a right angle.
#
# The control, in amber, changes how we should read this result. Once we subtract the means, the query and its anchor
# point in much the same direction. To a first approximation, our $F_{neg}$ is just $F_c$, rescaled and shifted by a
# constant vector. Such a shift is the easiest thing for a prompt to learn, since the prompt is itself a constant.
#
# So a right angle shows only that $L_{\text{intra}}$ is small. It cannot tell us what the anchor means.
#
# ## 6. What does the anchor retrieve?
#
# To find out what the anchor means, we can search with $F_{neg}$ as if it were a query, and look at the images that
# come back. The paper does this, and shows examples in which the results **keep the reference's appearance but go
# against the text**. For example, when the text asks to turn a black dress red, the anchor finds black dresses.
#
# Let us try three of our evaluation queries. They are evenly spaced through the evaluation set, and we did not choose
# them for their results. For each query, we search the *gallery*, the collection of evaluation images, once with $F_c$
# and once with $F_{neg}$.


# %%
def retrieve(vectors, gallery, references, count=5):
    """The nearest images to each vector, leaving out its reference: [Q, count]."""
    similarity = (vectors @ gallery.T).masked_fill(queries.gallery == references[:, None], -torch.inf)
    return queries.gallery[similarity.topk(count).indices]


gallery = snapshots[last][2]
by_query, by_negative = (retrieve(vectors, gallery, references) for vectors in snapshots[last][:2])
searches = [(int(references[i]), dataset.texts[texts[i]], by_query[i], by_negative[i]) for i in (0, 600, 1200)]
final_setting = f"{setting}, after epoch {last}"
show(
    nbl_plots.side_by_side(
        dataset, searches, f"The anchor Fneg mostly follows the text, as the query Fc does\n{final_setting}"
    ),
    "02_side_by_side",
)

# %% [markdown]
# If our anchor behaved like the paper's, its rows would show garments that look like the reference and lack the
# requested change. Instead, the anchor's results mostly have the requested change, just like the query's results.
#
# ### Counting over all the queries
#
# A few examples can support almost any claim, so let us count. Each text names some of the three attributes and says
# nothing about the others. We take the five best results of every evaluation query, and measure three shares:
#
# - **keeps**: among the attributes that the text does *not* name, the share that match the reference;
# - **obeys**: among the attributes that the text names, the share that have the new, requested value;
# - **stays**: among the attributes that the text names, the share that still have the reference's old value.
#
# For example, take a black dress and the text "is red". A result counts towards *keeps* if it is a dress, and again if
# it has the reference's pattern. It counts towards *obeys* if it is red, and towards *stays* if it is still black.
#
# An anchor that behaved as the paper describes would be high on *keeps* and *stays*, and near zero on *obeys*. A low
# value of *obeys* would prove little by itself, because random images also disobey most texts. So we measure random
# images too, as a baseline.

# %% tags=["nbval-ignore-output"]
named = attributes[references] != attributes[targets]  # [Q, 3]


def attribute_shares(found):
    as_reference = (attributes[found] == attributes[references, None]).float().mean(1)  # [Q, 3]
    as_target = (attributes[found] == attributes[targets, None]).float().mean(1)
    shares = {"keeps": as_reference[~named], "obeys": as_target[named], "stays": as_reference[named]}
    return {name: float(share.mean()) for name, share in shares.items()}


history = {
    epoch: {
        "Fc": attribute_shares(retrieve(Fc, Ft, references)),
        "Fneg": attribute_shares(retrieve(Fneg, Ft, references)),
    }
    for epoch, (Fc, Fneg, Ft) in snapshots.items()
}
at_random = torch.randint(len(queries.gallery), by_query.shape, generator=torch.Generator().manual_seed(0))
chance = attribute_shares(queries.gallery[at_random])

query, anchor = history[last]["Fc"], history[last]["Fneg"]
print("Anchor minus query, in points:", ", ".join(f"{key} {100 * (anchor[key] - query[key]):+.1f}" for key in query))
show(nbl_plots.claim_figure(history, chance, warmup, setting), "02_keeps_and_defies")

# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Checks on the text below
if UNDER_TEST:  # the anchor keeps the attributes that the text does not name, far more often than random images do
    assert anchor["keeps"] > 0.65 > 3 * chance["keeps"]
if UNDER_TEST:  # it obeys the text a little less often than the query does
    assert anchor["obeys"] < query["obeys"] and anchor["stays"] > query["stays"]
if UNDER_TEST:  # most of the time the anchor obeys the text
    assert anchor["obeys"] > 0.5 > anchor["stays"]
if UNDER_TEST:  # the anchor learns to obey the text at the same time as the query does
    assert all(history[epoch]["Fneg"]["obeys"] > chance["obeys"] + 0.1 for epoch in history if epoch >= warmup)

# %% [markdown]
# The left panel shows the three shares after training. The paper's claim has two halves: the anchor should keep the
# reference's appearance, and it should go against the text. The first half holds for our model: the anchor keeps the
# attributes that the text does not name, far more often than random images do. The query keeps them about as often,
# though, so this is nothing special to the anchor.
#
# The second half does not hold. On this one seed, the anchor does lean in the direction that the paper describes: it
# obeys the text a little less often than the query does, and it stays with the old value a little more often. But most
# of the time the anchor obeys the text. Could the anchor have been better earlier in training, and been spoiled later?
# The right panel says no: the anchor learns to obey the text at the same time as the query does.
#
# Section 5 explains this result. If $F_{neg}$ is roughly $F_c$ plus a constant, then the part that varies from query to
# query is the same in both vectors, and so they retrieve mostly the same images. The anchor can still be useful for
# unlearning, because it gives the query of a wrong triplet a destination that is far from the query's present position.
# [Lesson 04](04_train.ipynb) measures what unlearning achieves.
#
# Our result does not refute the paper, because our experiment differs from the paper's in several ways:
#
# - The paper's composer is BLIP-2, a large pretrained transformer for images and text. Its prompt is a sequence of
#   tokens that attend to the words of the text, whereas our prompt is one vector that is added to one layer.
# - The paper's data is photographs, with texts that people wrote.
# - The authors' code trains the anchor differently, as section 7 shows.
# - We ran one seed at one value of $\sigma$. How far the anchor differs from the query depends on the composer and on
#   how it is trained.
#
# ### Try it: search with your own text
#
# Choose a garment, type any text, and press Enter. The composer was trained only on texts about category, colour and
# pattern, so it is interesting to see what it makes of "like the sky", or of an empty text. The cell takes a few
# seconds to load the text encoder.

# %% tags=["nbval-ignore-output"]
encoder = experiment.source.cache.encoder
looks = wardrobe.looks()
one_of_each = {looks[image].category: image for image in queries.gallery.tolist()}
garments = {f"{looks[i].colour} {looks[i].category}, {looks[i].pattern}": i for i in one_of_each.values()}


@torch.no_grad()
def search(garment, text):
    reference, text = torch.tensor([garment]), text[:1000]  # the encoder reads only the first 77 tokens
    vectors = trainer.composer.query_and_negative(features.images[reference], encoder.encode_texts([text]))
    found = [retrieve(vector, gallery, reference)[0] for vector in vectors]
    title = f"What the query Fc and its anchor Fneg retrieve for your text\n{final_setting}"
    return nbl_plots.side_by_side(dataset, [(garment, text, *found)], title)


explore(
    search,
    "02_search",
    garment=ipywidgets.Dropdown(options=garments, value=one_of_each["dress"], description="garment"),
    text=ipywidgets.Text("is red", description="text"),
)

# %% [markdown]
# ## 7. Where our sources disagree about NBL
#
# We have not seen the paper's full text. We worked from a summary of the paper, its tables, its figure of the whole
# method (the *framework figure*), and the authors' code. We also used a public note, in which another reader restates
# the paper's equations. These sources describe NBL differently in four places.
#
# | | the paper, as far as we can tell | the authors' code | this course |
# | --- | --- | --- | --- |
# | rows of $S$ that are trained on | in the framework figure, only the triplets that are called clean | all rows | all rows |
# | text for $F_{neg}$ | the modification text | one of 25 negating phrases, followed by the text | as in the paper |
# | $L_{\text{intra}}$ | $\zeta = 0.5$; the band runs from the mean of $S$ off the diagonal to its mean on the diagonal | $\zeta = 0.8$; the band is $[-0.007, -0.002]$, and applies to each product of coordinates, for all pairs; the penalty is divided by $\tau$ | $\zeta = 0.5$; our own band, $\pm 0.02$ |
# | $L_{\text{inter}}$ | a sigmoid of the similarity | a sigmoid of the row softmax of the similarities, summed and divided by $B$ | as in the paper |
#
# **The rows.** Section 1 suggests why training on all rows can work: $L_{\text{robust}}$ already ignores the rows that
# the model finds implausible. To train on the clean rows only, as the paper's figure does, pass the argument `rows` to
# the library's `robust_loss`.
#
# **The text.** A negating phrase tells a pretrained language model directly that the opposite is wanted, whereas our
# anchor has to learn this from the losses. Such a phrase may well make the anchor go against the text more firmly. We
# have not measured this.
#
# **The band.** Our sources give two accounts of the paper's band. In the account shown in the table, each batch sets
# the band: $\alpha_1$ is the mean similarity of its non-matching pairs, and $\alpha_2$ is that of its matching pairs.
# Such a band becomes wider as the model learns (see exercise 1). But the summary describes an interval around zero, and
# the paper's histogram peaks at zero, so we chose a fixed band there.
#
# The authors' code does something else again. To compute the cosine of two unit vectors, we multiply them coordinate by
# coordinate and add up the $D$ products. Their code applies its band to each product before the sum, and that band lies
# just below zero. If all $D$ products lie in that band, they add up to a cosine well below zero. So their code aims at
# an angle of more than 90°.
#
# **The softmax in** $L_{\text{inter}}$. In section 4, the 127 terms for the other targets outweighed the single term
# for the anchor's own target. The softmax in the authors' code changes this balance. A softmax does not change when its
# whole row is shifted, so the anchor gains nothing by moving closer to *all* of the targets. To see the effect, we
# compute the gradient of both versions at a point where all similarities are equal, and ask what share of the gradient
# falls on the own target.


# %%
def inter_in_authors_code(negative_to_target):
    t = 1 - 2 * torch.eye(len(negative_to_target))
    return -logsigmoid(t * (negative_to_target / tau).softmax(1)).sum() / len(negative_to_target)


for whose, loss, expected in [("the paper", inter_by_hand, 1 / B), ("the authors' code", inter_in_authors_code, 1 / 2)]:
    slopes = torch.func.grad(loss)(torch.zeros(B, B, dtype=torch.float64)).abs()
    on_own = float(slopes.trace() / slopes.sum())
    print(f"L_inter as in {whose}: {on_own:.1%} of the gradient is on the own target")
    assert_close(on_own, expected)

kept = torch.tensor([True, False, True, True, False, False])  # as in the paper's figure: clean rows only
assert_close(robust_by_row(example)[kept].mean(), nbl.robust_loss(example, tau, rows=kept))

# %% [markdown]
# When all similarities are equal, the version in the authors' code spends half of its gradient on moving the anchor
# away from its own target. In our version that push is one term in 128, and section 4 showed that the other 127 terms
# outweigh it. The authors' anchor may therefore behave differently from ours. The results of section 6 describe only
# our reading of the paper, on our small model.
#
# ## Exercises
#
# In each exercise, replace the `raise` with your own code and run the cell. The check prints "Correct." or gives you a
# hint.
#
# ### Exercise 1 (easy): take the band from the batch
#
# In one of the two accounts of section 7, the paper takes the band of $L_{\text{intra}}$ from the batch: $\alpha_1$ is
# the mean similarity of the non-matching pairs, and $\alpha_2$ is the mean similarity of the matching pairs. Given the
# matrix $S$ as `similarity`, of shape `[B, B]`, return the tuple $(\alpha_1, \alpha_2)$. Once the model has learned,
# does this band still force a right angle between the query and its anchor?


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
# In section 4, the term for the anchor's own target was outweighed by all the others. Rewrite $L_{\text{inter}}$ so
# that the diagonal terms together have half of the weight, and all the other terms together have the other half. The
# argument `negative_to_target`, of shape `[B, B]`, holds $s(F_{neg,i}, F_{t,j})$. Return one number.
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
# - The robust loss teaches only which images a query does not match. It almost ignores a triplet that the model finds
#   implausible, and those are the triplets on which InfoNCE pulls hardest.
# - Replacing a wrong target with the model's own guess seldom gives an image that fits, and under hard noise the guess
#   can repeat the mistake. ConeSep unlearns wrong triplets instead, and for that it needs an anchor.
# - $L_{\text{intra}}$ puts the anchor $F_{neg}$ at a right angle to the query $F_c$, in our model largely by adding a
#   constant offset. $L_{\text{inter}}$ moves the anchor close to the targets, but does not separate it from its own
#   target.
# - After full training, the anchor keeps the reference's appearance, as the paper says. Unlike the paper's anchor, ours
#   mostly obeys the text.
#
# ## Next lesson and further reading
#
# We now have a guess at which triplets are wrong, and an anchor for each query. [Lesson 03](03_sinkhorn.ipynb) derives
# the optimal transport that decides how strongly each query is drawn towards each target and each anchor. The ideas of
# this lesson come from these papers:
#
# - **Complementary labels.** Ishida, Niu, Hu and Sugiyama, *Learning from Complementary Labels*, NeurIPS 2017. Kim,
#   Yim, Yun and Kim, *NLNL: Negative Learning for Noisy Labels*, ICCV 2019, uses them against wrong class labels.
# - **RCL and the complementary contrastive loss.** Hu, Huang, Peng, Wang and Peng, *Cross-Modal Retrieval with
#   Partially Mismatched Pairs*, TPAMI 2023.
# - **How a model's guesses confirm its mistakes.** Arazo, Ortego, Albert, O'Connor and McGuinness, *Pseudo-Labeling and
#   Confirmation Bias in Deep Semi-Supervised Learning*, IJCNN 2020.
# - **NBL.** Li, Hu, Chen, Zhang, Fu and Nie, *ConeSep: Cone-based Robust Noise-Unlearning Compositional Network for
#   Composed Image Retrieval*, CVPR 2026.
