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
# # 04 · Train ConeSep, and unlearn the wrong triplets
#
# This notebook trains a model for **composed image retrieval**, where you search with an image and a change: this
# coat, but in red. The model learns from **triplets** of a reference image, a text that says what to change, and the
# target image. It can also learn from plain image-text **pairs**.
#
# On the built-in pictures of clothes (`wardrobe`), we make a share σ (`sigma`) of the triplets wrong on purpose, and
# train ConeSep (`conesep`), which is built to resist them. On your own table we add no such **noise**, and train our
# extension `conesep_plus`. The baseline is InfoNCE (`infonce`), the ordinary loss for retrieval, which trusts every
# triplet. Under heavy noise it gets worse as it learns the wrong ones by heart, so where training is cheap we also
# give it the help of early stopping (`infonce_early`).
#
# **The report on this run comes first**, and the lesson on how ConeSep works follows it.

# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Imports
import copy

import ipywidgets
import torch
from IPython.display import display
from torch.testing import assert_close

from conesep_course import UNDER_TEST, report
from conesep_course.exercises.btu import check_label_marginal_plan, check_purity, check_unlearning_gradient
from conesep_course.links import show_links
from conesep_course.parameters import read_config
from conesep_course.plots import btu_plots, run_plots
from conesep_course.plots.overview import method_figure
from conesep_course.plots.pictures import retrieval_figure
from conesep_course.plots.style import show
from conesep_course.plots.widgets import explore
from conesep_lib import Config, btu, nbl, prepare, train
from conesep_lib.composers import embed_images, embed_queries, inferring
from conesep_lib.evaluation import target_ranks
from conesep_lib.runs import train_baselines
from conesep_lib.similarity import cosines, paired_cosines, without
from conesep_lib.sinkhorn import sinkhorn

# %% jupyter={"source_hidden": true} tags=["parameters", "hide-input"]
# The default settings. When papermill is given -p NAME VALUE, it adds a cell below that overrides them.
sigma = "auto"  # share of the training rows to corrupt, from 0 to 1; auto is 0.2, or 0 on your own table or vectors
noise = "mixed"  # mixed, hard, realistic, FILE.py:FUNCTION, or an earlier run's noise.csv
dataset = "wardrobe"  # wardrobe, wardrobe_pairs, shoes, fashioniq, cirr, karpathy, table or embeddings
data_root = ""  # the dataset's folder, a table's file or an .npz of embeddings; empty for wardrobe
encoding = "utf-8"  # of a table's text, such as cp1252 or utf-16
columns = ""  # a table's reference, text and target columns, or its image and text columns, separated by commas, if their names are unusual
missing_images = "error"  # error, or skip to go on without unusable images
gallery = "original"  # FashionIQ's gallery, original or val
exclude_reference = True  # FashionIQ only; false keeps the reference in the ranking
holdout = 0.0  # above 0, score on this share of the training triplets, for tuning
backbone = "auto"  # small on the built-in data, otherwise siglip; or blip2, hf:REPO or an open_clip model
composer = "auto"  # the network to train; auto suits the backbone, or give your own as FILE.py:CLASS
method = "auto"  # conesep, or conesep_plus on your own data; others are in docs/method.md, or give FILE.py:CLASS
options = {}  # the settings of your own method, as a dict or JSON
compare_with = "infonce"  # the baseline to train on the same noise, or none; infonce brings infonce_early with it
seed = 0  # decides the noise, the first weights and the batches
epochs = "auto"  # 20 on wardrobe or with blip2, 8 with siglip or hf:, otherwise 12; more for a small table of your own
batch_size = "auto"  # rows in a step; 128, or fewer for a very small table of your own
learning_rate = "auto"  # the peak of the schedule; suited to the backbone
weight_decay = 0.05  # of the AdamW optimiser
dropout = "auto"  # the rate of the composer's dropout layers; auto keeps its own
precision = "auto"  # fp32 or bf16; auto is bf16 on a GPU that has it
omega = 0.5  # a triplet is called noisy if its fidelity is under omega times the batch's mean
kappa = 0.5  # weight of the unlearning loss
zeta = 0.5  # weight of the query-oriented loss
nu = 0.5  # weight of the target-oriented loss
gamma = 0.7  # share of a soft label that comes from the transport plan
tau = 0.07  # temperature of every softmax
epsilon = 0.05  # entropy weight of the transport plan
sampler = "gaussian"  # the random features behind the boundary; gaussian, uniform, laplace or empirical
boundary_samples = 4  # K, the random triplets behind the boundary
partition = "mean"  # how omega is read; mean, share (of the batch) or threshold (on the largest fidelity)
balance = True  # our addition, which scales the other losses by the factor w; false is the paper's
warmup_epochs = "auto"  # epochs before unlearning starts; 3, or 2 with blip2, siglip or hf:
device = "auto"  # CUDA, then MPS, then the CPU; or cpu, mps, cuda, cuda:N
retrain = False  # train again though the folder holds this run
run_dir = ""  # empty for a folder under runs/ named after the settings

# %% tags=["nbval-ignore-output"]
experiment = prepare(read_config(globals()))  # read the data, add the noise, and encode the images and texts
config = experiment.config
run = train(experiment)
baselines = train_baselines(experiment)
runs = [run, *baselines]

# %% [markdown]
# ## The report
#
# A pretrained **backbone**, which we do not train, turns each image and text into numbers called **features**. The
# **composer**, which we do train, turns those into a vector for the **query** and a vector for each image. A search
# ranks the images by how close they lie to the query. The "untrained" model is the composer before its first step.

# %% jupyter={"source_hidden": true} tags=["hide-input", "nbval-ignore-output"]
# What was run, and the scores
report.say({"What was run": report.what_was_run(experiment, runs), "Result": report.result(experiment, runs)})
display(report.scores_table(experiment, runs))
report.say({"How to read the table": report.how_it_is_scored(experiment)})

# %% jupyter={"source_hidden": true} tags=["hide-input", "nbval-ignore-output"]
# The figure, what it means, and where the files are
show(run_plots.recall_figure(runs, experiment.untrained.score), "04_recall")
report.say({"What this means": report.meaning(runs), "Speed": report.speed(runs), "Files": report.files(runs)})

# %% [markdown]
# ## The lesson: what to do with a triplet that looks wrong
#
# Lesson 01 showed how a model can come to suspect that a triplet is wrong. What should it do about a suspect? The
# ConeSep paper's answer is to **unlearn** it, that is, to undo what the model has learned from it. This lesson builds
# that answer, which is called **Boundary-based Targeted Unlearning** (BTU), and then looks inside the run above.
#
# **You will be able to** write the BTU loss, combine it with the rest of ConeSep, analyse a trained run, and measure
# what unlearning costs.
#
# **It assumes** PyTorch and lessons 00 (noisy triplets), 01 (finding the suspects), 02 (anchors) and 03 (optimal
# transport). **It takes** about 35 minutes to read, and a minute or two to run.
#
# This notebook is also the project's training script. The tool `papermill` runs it from the command line with any
# settings that you name, and saves a copy with the new outputs. `docs/parameters.md` explains every setting.
#
# ```
# papermill notebooks/04_train.ipynb out.ipynb -p sigma 0.8
# ```
#
# In JupyterLab, unfold the cell of settings at the top, edit it, and then run all the cells below it. The report
# follows your settings, but the lesson's text describes the defaults. A widget keeps the values that it was made with.
#
# The figure shows the whole method. Geometric Fidelity Quantization (GFQ) decides which triplets of a batch are
# suspects. Negative Boundary Learning (NBL) gives each query an **anchor**. BTU then sends each suspect's query
# towards its anchor.

# %%
show(method_figure("BTU", "loss"), "04_overview")

# %% tags=["nbval-ignore-output"]
show_links("parameters", "results", "paper", "glossary")

# %% [markdown]
# ## 1. The data, the noise and the model
#
# The default dataset, **wardrobe**, holds small images of clothes, with generated colours, patterns and texts. To make
# a triplet *wrong*, we replace its reference, its text or its target with that of another triplet. We keep a **noise
# record** of these changes, which is only for measuring: the methods do not see it.
#
# The composer gives three unit vectors for each triplet:
#
# - the query $F_c$, made from the reference and the text;
# - the target $F_t$, made from the target image;
# - the anchor $F_{neg}$ (`negative` in the code), which is made from the same inputs as the query, but is trained to
#   lie at right angles to it. It gives a suspect query somewhere to go other than its target.
#
# We write $s$ for the cosine of two vectors, and $S_{ij} = s(F_{c,i}, F_{t,j})$. So $S_{ii}$ says how well query $i$
# matches its own target.
#
# The next cell counts the texts that are empty or too long for the backbone, which is worth checking on your own data.
# If the dataset has images, it also shows some training triplets, in the order reference, text, target.

# %%
text_counts = experiment.source.text_counts
print(
    f"{text_counts['empty']:,} texts are empty, and {text_counts['over_long']:,} are so long that they are cut short."
)
has_images = experiment.dataset.images.has_pictures
if has_images:
    show(run_plots.noise_figure(experiment), "04_noise")

# %% [markdown]
# ## 2. The BTU loss, step by step
#
# Suppose that triplet $i$ looks wrong. We could drop it, but what the model has learned from it would stay. We could
# push its query away from its target, but such a push is never finished, and section 6 measures the damage. BTU
# instead gives the query a destination, its own anchor. A query "goes" to a destination when the loss raises the
# cosine between the two.
#
# BTU learns from GFQ which triplets are suspects. GFQ makes a few meaningless triplets, each from one text of the
# batch and random features in place of the two images. The mean cosine between their queries and their targets is the
# **boundary**. A triplet's **fidelity** is 0 while $S_{ii}$ is below the boundary, and rises as $S_{ii}$ passes it.
# GFQ calls a triplet **noisy** if its fidelity is under $\omega = 0.5$ times the batch's mean, and the others form the
# **clean set**. This **partition** is only the model's guess.
#
# Given the partition, BTU takes five steps. We try each step on random vectors, for a batch of $B = 6$ triplets whose
# last two are called noisy, and check our code against the library's.
#
# ### Step 1: the cost of each destination
#
# Each query has $2B$ possible destinations: the batch's $B$ targets, and then its $B$ anchors. The matrix $Z$ (`joint`
# in the code) holds each query's cosine with every destination. The closer a destination already is, the lower is the
# cost $C$ of going there.
#
# $$Z = \big[\, s(F_{c,i}, F_{t,j}) \;\big|\; s(F_{c,i}, F_{neg,j}) \,\big], \qquad C = 1 - Z$$


# %%
def joint_similarity(query, target, negative):
    return torch.cat([cosines(query, target), cosines(query, negative)], dim=1)  # [B, 2B]


torch.manual_seed(0)
query, target, negative = torch.nn.functional.normalize(torch.randn(3, 6, 32), dim=2)
clean = torch.tensor([True, True, True, True, False, False])

joint = joint_similarity(query, target, negative)
assert_close(joint, btu.joint_similarity(query @ target.T, query @ negative.T))

# %% [markdown]
# ### Step 2: the mask of closed routes
#
# A **route** leads from one query to one destination, so each entry of $Z$ belongs to a route. The partition closes
# one route for each query. A noisy query may not go to its own target, and a clean query may not go to its own
# anchor. The mask $M$ is 1 on the closed routes and 0 elsewhere.
#
# $$M_{ij} = 1 \quad\text{at } (i,\, i) \text{ if } i \text{ is noisy, and at } (i,\, B + i) \text{ if it is clean}$$


# %%
def mask(clean):
    return torch.cat([torch.diag(~clean), torch.diag(clean)], dim=1)  # [B, 2B]


assert_close(mask(clean), btu.forbidden_routes(clean))
print(mask(clean).int())

# %% [markdown]
# ### Step 3: the transport plan
#
# Think of each query as holding $1/B$ of a pile of sand, which we call **mass**. Each destination must receive exactly
# $1/(2B)$ of the pile, which stops any one of them from attracting every query. A **plan** $P$ says how much mass goes
# along each route, and its row and column sums are its **marginals**. We want the plan with the least total cost
# $\langle P, C\rangle = \sum_{ij} P_{ij} C_{ij}$, less a reward $\varepsilon H(P)$ for spreading the mass out.
# **Sinkhorn's algorithm**, from lesson 03, finds it.
#
# $$P = \arg\min_P\; \langle P, C\rangle - \varepsilon H(P), \qquad \sum_j P_{ij} = \frac1B, \quad \sum_i P_{ij} = \frac1{2B}, \quad P_{ij} = 0 \text{ where } M_{ij} = 1$$


# %%
def transport_plan(cost, forbidden, epsilon):  # costs lie between 0 and 2; no gradient flows through the plan
    return sinkhorn(cost.detach(), epsilon, forbidden, iterations=20, stop_early=False, cost_range=2).plan


plan = transport_plan(1 - joint, mask(clean), 0.05)
assert_close(plan, btu.transport(joint, mask(clean), 0.05).plan)
print(f"mass sent to the anchors: {plan[:, 6:].sum():.2f}, though only 2 of the 6 queries are noisy")

# %% [markdown]
# The anchors hold half of the room, so they receive half of the mass however few queries are noisy. Exercise 3 asks
# what happens if we change that.
#
# ### Step 4: the soft label
#
# The partition alone would give each query a **hard label**, a row with a single 1: on its own target if the query is
# clean, and on its own anchor if it is noisy. These rows form the matrix $L$. The **soft label** $Y$ blends $L$ with
# $\bar P$, which is the plan with each row scaled to sum to 1. The plan's share of the blend is $\gamma$.
#
# $$Y = \gamma \bar P + (1 - \gamma) L$$


# %%
def soft_label(plan, clean, gamma):
    hard = torch.cat([torch.diag(clean), torch.diag(~clean)], dim=1)  # [B, 2B]
    return gamma * plan / plan.sum(1, keepdim=True) + (1 - gamma) * hard


labels = soft_label(plan, clean, 0.7)
assert_close(labels, btu.soft_labels(plan, clean, 0.7))

# %% [markdown]
# ### Step 5: the unlearning loss
#
# The soft label says where each query should go. The softmax of its row of $Z$, at a temperature $\tau$, says where it
# points now, and we call that its **preference**. The unlearning loss $L_{ul}$ draws the preference towards the soft
# label, for clean and noisy queries alike. It is the Kullback-Leibler (KL) divergence, which is the usual
# cross-entropy minus a constant. It is zero when the preference equals the label, so the pull stops once the query has
# arrived.
#
# $$L_{ul} = \frac1B \sum_i \mathrm{KL}\big(Y_i \,\Vert\, \mathrm{softmax}(Z_i / \tau)\big)$$


# %%
def unlearning_loss(joint, labels, tau):
    log_preference = (joint / tau).log_softmax(dim=1)
    return (torch.xlogy(labels, labels) - labels * log_preference).sum(1).mean()


assert_close(unlearning_loss(joint, labels, 0.07), btu.unlearning_loss(joint, labels, 0.07))

# %% [markdown]
# That is all of BTU. It is used only in training, so it adds nothing to the time of a search.
#
# We did not have the paper's full text, and `docs/paper.md` lists where our sources disagree about these steps. In one
# other reading, $Z$ has only $B + 1$ columns, and the last holds each query's cosine with its *own* anchor. The
# anchors then receive $1/(B + 1)$ of the mass, in place of one half. `-p method conesep_one_column` trains with that
# reading.
#
# ## 3. ConeSep's whole loss
#
# Retrieval itself is learned by $L_{robust}$, from lesson 02. With $p$ the softmax of each row of $S/\tau$, a row's
# loss is $-\sum_{j \ne i} \log(1 - p_{ij})$. Two more losses shape the anchors. $L_{intra}$ turns each anchor to a
# right angle with its query, and $L_{inter}$ pushes it away from its own target and towards the others.
#
# Training has two stages. During the first few epochs, the **warm-up**, the model knows too little to judge any
# triplet. After it, GFQ splits each batch. $L_{robust}$ is then averaged over the clean rows only, and $L_{ul}$ takes
# the place of $L_{inter}$:
#
# $$\text{warm-up:}\quad L_{robust} + w\,(\zeta L_{intra} + \nu L_{inter}), \qquad \text{afterwards:}\quad L_{robust}^{\text{clean rows}} + w\,(\zeta L_{intra} + \kappa L_{ul})$$
#
# The weights $\zeta$, $\nu$ and $\kappa$ are all 0.5. The factor $w$ is the batch's mean $p_{ii}$, with no gradient.
# **It is our addition**, and `-p balance false` gives the paper's $w = 1$. Lesson 02 shows that without it, the other
# terms drown $L_{robust}$ in a new network.
#
# Here is the second stage as code. The folded cell after it requires the same value and the same gradient as the
# library's, on a real batch and a fresh model.


# %%
def loss_by_hand(method, composer, batch):
    query, negative = composer.query_and_negative(batch.reference, batch.text)  # [B, D] each
    target = composer.target(batch.target)
    S = without(cosines(query, target), batch.also_right)  # on pairs, a text's other right images are left out
    clean = method.select(composer, batch, S.diagonal().detach())  # GFQ
    robust = method.each_way(nbl.robust_loss, S, config.tau, clean)  # on pairs, in both directions

    joint = torch.cat([S, cosines(query, negative)], dim=1)  # [B, 2B]
    labels = soft_label(transport_plan(1 - joint, mask(clean), config.epsilon), clean, config.gamma)
    unlearning = unlearning_loss(joint, labels, config.tau)
    intra = nbl.intra_loss(paired_cosines(query, negative))

    w = (S.detach() / config.tau).softmax(1).diagonal().mean() if config.balance else 1
    return robust + w * (config.zeta * intra + config.kappa * unlearning)


# %% jupyter={"source_hidden": true} tags=["hide-input", "nbval-ignore-output"]
# The check against the library
def compare_with_library():  # a function, so that its model is freed: with BLIP-2 that takes gigabytes
    trial = experiment.replace(method="conesep", warmup_epochs=0, precision="fp32").trainer()
    batch = experiment.data.batch(torch.arange(min(config.batch_size, 32)))
    composer = trial.composer.eval()  # without dropout, two passes agree
    trial.method.generator.manual_seed(0)  # and so do GFQ's random draws
    ours = loss_by_hand(trial.method, composer, batch)
    trial.method.generator.manual_seed(0)
    theirs = sum(trial.method(composer, batch).values())
    print(f"The loss is {ours:.4f} by hand, and {theirs:.4f} by the library.")
    if UNDER_TEST:
        assert_close(ours, theirs, rtol=1e-4, atol=1e-5)
        gradients = [
            torch.autograd.grad(loss, composer.parameters(), materialize_grads=True) for loss in (ours, theirs)
        ]
        assert_close(*gradients, rtol=1e-3, atol=1e-5)


compare_with_library()

# %% [markdown]
# To use both stages with a model and a loop of your own, take the module `conesep_lib.ConeSepLoss`.
#
# The call to `train` at the top of this notebook minimises this loss, and saves a checkpoint after each epoch, from
# which a stopped run resumes. The next figure shows each term of the run's loss, with its weight. Under ConeSep,
# `inter` gives way to `unlearning` when the warm-up ends, and `robust` then covers only the clean rows. `intra` jumps,
# because two terms now compete: $L_{ul}$ draws queries towards anchors, and $L_{intra}$ holds them apart. The small
# terms include $w$, so they can also rise simply because the model is getting better.

# %%
show(run_plots.loss_figure(run), "04_losses")

# %% [markdown]
# ## 4. Did the model find the wrong triplets?
#
# We now open the noise record, and compare it with the trained model's opinion. The figure shows the fidelity of each
# kind of training triplet. All triplets at or below the boundary pile up at 0.
#
# Every method gives each triplet a **trust**, which for ConeSep is the fidelity. **AUROC** is the chance that a
# triplet which we left alone is trusted more than one that we made wrong, so 0.5 is guessing and 1 is perfect.
# **Purity** is the share of the clean set that we left alone. Both know only of the noise that we added. To find the
# wrong rows that your own table came with, use lesson 06.

# %% tags=["nbval-ignore-output"]
show(run_plots.fidelity_figure(run), "04_fidelity")
report.say({"In this run": report.noise_found(run)})
if UNDER_TEST:
    kept = run.verdict.clean.float()
    assert kept[run.record.is_clean].mean() > 0.98 and 0.25 < kept[~run.record.is_clean].mean() < 0.48

# %% [markdown]
# ### Why the labels are soft
#
# The partition makes mistakes. At the default settings, the trained model calls almost no right triplet noisy, but it
# keeps about a third of the wrong ones. Most of those have a wrong text or reference, so the other part still fits the
# target. Earlier in training, a right triplet that the model has not yet learned can be called noisy too. A hard label
# would stake everything on the partition: it would put full weight on a wrong target, or send a good query all the way
# to its anchor.
#
# The soft label limits the harm in two ways. First, only a share $1 - \gamma$ of it is the hard label, and the rest
# follows what the model already finds similar. A right triplet that is called noisy is barred from its own target, but
# the plan can still send its query towards targets that look much the same.
#
# Second, the plan puts a cap on confidence. A query holds a mass of $1/B$, but a destination has room for only
# $1/(2B)$, so no entry of $\bar P$ is much above $1/2$. No entry of $Y$ is then much above $\gamma/2 + (1 - \gamma)$,
# which is 0.65. So $L_{ul}$ never asks the model to be certain of a triplet, right or wrong.
#
# The next figure applies BTU's steps to eight training triplets, as the trained model sees them: four from the half
# with the higher fidelity, and the four of lowest fidelity, which we call noisy. A query's own target lies on the
# diagonal of the left half, and its own anchor on the diagonal of the right half. (The anchors mean something only if
# the method trained them, as ConeSep does.)
#
# In JupyterLab, move $\gamma$ to 0, and the soft label becomes the hard label. Raise $\varepsilon$, and the plan
# spreads almost evenly over the open routes, which amounts to ordinary **label smoothing**.

# %%
by_fidelity = run.verdict.fidelity.argsort(descending=True, stable=True)
half = min(4, len(by_fidelity) // 2)
spaced = torch.linspace(0, len(by_fidelity) // 2 - 1, half).long()
eight = experiment.data.batch(torch.cat([by_fidelity[spaced], by_fidelity[-half:]]))
with inferring(run.composer):
    Fc, Fneg = run.composer.query_and_negative(eight.reference, eight.text)
    trained_joint = joint_similarity(Fc, run.composer.target(eight.target), Fneg).cpu()
best_half = torch.arange(len(eight)) < half


def draw_labels(gamma, epsilon):
    plan = transport_plan(1 - trained_joint, mask(best_half), epsilon)
    labels = soft_label(plan, best_half, gamma)
    return btu_plots.labels_figure(trained_joint, mask(best_half), plan, labels, best_half)


explore(
    draw_labels,
    "04_soft_labels",
    gamma=ipywidgets.FloatSlider(0.7, min=0, max=1, step=0.05, description="γ"),
    epsilon=ipywidgets.FloatLogSlider(0.05, min=-2, max=0, description="ε"),
)

# %% [markdown]
# ## 5. Examples of what the model retrieves
#
# A mean score hides what happens to single queries. A target's **rank** is its place in the results, so rank 1 is
# best. We show the query on which the method gains most over the best baseline, and the one on which it loses most, so
# these are extremes. The labelled target has a blue frame.
#
# A benchmark labels one target for each query, yet other images may fit equally well. These **false negatives** have
# an amber frame, and they make R@1 understate the model. On wardrobe, an image fits if its category, colour and
# pattern equal the target's. On other datasets we can recognise only exact copies.

# %% jupyter={"source_hidden": true} tags=["hide-input", "nbval-ignore-output"]
# The examples, and the count of false negatives
retrieval = experiment.retrieval(run.composer)
best = retrieval.best_images(5)  # [Q, 5]
if has_images and baselines:
    rival = max(baselines, key=lambda baseline: baseline.metrics["score"])
    retrievals = {config.method: retrieval, rival.config.method: experiment.retrieval(rival.composer)}
    show(run_plots.rivals_figure(experiment.dataset, retrievals), "04_cases")
elif has_images:
    heading = "There is no baseline, so here are the first and the last query"
    show(retrieval_figure(experiment.dataset, {config.method: best}, [0, -1], heading), "04_cases")

subjects = experiment.dataset.images.subjects()  # equal for images that are known to show the same
missed = retrieval.ranks() > 0
fits = subjects[best[:, 0]] == subjects[retrieval.queries.triplets[:, 2]]
print(f"In {(missed & fits).sum():,} of {missed.sum():,} misses at rank 1, the first image is known to fit the query.")

# %% [markdown]
# ## 6. An experiment: BTU against gradient ascent
#
# Was all this machinery needed? The plain way to unlearn is **gradient ascent**, which raises the InfoNCE loss of the
# noisy triplets instead of lowering it:
#
# $$\kappa L_{ascent} = \frac{\kappa}{B} \sum_{i \text{ noisy}} \log p_{ii}$$
#
# This term keeps falling as $p_{ii}$ nears 0, so its push never ends. The paper warns of **unlearning backlash**: the
# push spreads, and harms clean triplets. We test that in a small experiment of its own, on wardrobe at $\sigma = 0.5$
# with one seed. It is skipped when the run above uses another dataset or backbone.
#
# We warm up a fresh model, and say that it **remembers** a triplet if the query ranks its labelled target in the top
# 1% of all training targets. Five copies of the model then train for 60 more steps, all with $L_{robust}$ on the clean
# rows. The first adds nothing, and so merely drops the wrong triplets. The others add gradient ascent or BTU (with
# $L_{intra}$), at the paper's full weight or times our $w$. In place of GFQ's guess, we tell each copy which triplets
# are really wrong, so any harm to a clean triplet is backlash.
#
# The figure follows the triplets that were remembered after the warm-up. With perfect unlearning, a curve would fall
# to 0 on the left, and stay at 100 on the right.


# %%
def drop(query, target, negative, clean):  # this function and the next two give what is added to the robust loss
    return 0


def ascend(query, target, negative, clean):
    log_p = (cosines(query, target) / 0.07).log_softmax(dim=1).diagonal()  # [B]
    return 0.5 * (log_p * ~clean).mean()  # kappa is 0.5 and tau is 0.07


def unlearn(query, target, negative, clean):  # section 3's other two terms, at the default settings
    joint = joint_similarity(query, target, negative)
    labels = soft_label(transport_plan(1 - joint, mask(clean), 0.05), clean, 0.7)
    return 0.5 * unlearning_loss(joint, labels, 0.07) + 0.5 * nbl.intra_loss(paired_cosines(query, negative))


approaches = {  # the added loss, and whether w scales it
    "dropping": (drop, False),
    "ascent": (ascend, False),
    "BTU": (unlearn, False),
    "ascent × w": (ascend, True),
    "BTU × w": (unlearn, True),
}


# %% jupyter={"source_hidden": true} tags=["hide-input", "nbval-ignore-output"]
# The experiment
def remembered(demo, composer, rows):
    queries = embed_queries(composer, demo.features, demo.data.triplets[rows])
    targets = embed_images(composer, demo.features.images, demo.data.triplets[:, 2])
    return target_ranks(queries, targets, rows) < len(targets) // 100


def follow(demo, start, added_loss, scaled, steps):
    """Train a copy of `start`. Return what it remembers of the wrong and the clean triplets [steps, 2], and its score."""
    rows = remembered(demo, start, torch.arange(len(demo.data))).nonzero()[:, 0]
    right = demo.record.is_clean[rows]
    composer = copy.deepcopy(start).train()
    optimizer = torch.optim.AdamW(composer.parameters(), lr=5e-4, fused=True)
    torch.manual_seed(0)
    shares = [[1.0, 1.0]]
    for step in range(1, steps[-1] + 1):
        batch = demo.data.batch(torch.randperm(len(demo.data))[:128])
        query, negative = composer.query_and_negative(batch.reference, batch.text)
        target = composer.target(batch.target)
        truth = demo.record.is_clean[batch.ids]
        S = cosines(query, target)
        w = nbl.match_probability(S, 0.07) if scaled else 1
        optimizer.zero_grad()
        (nbl.robust_loss(S, 0.07, truth) + w * added_loss(query, target, negative, truth)).backward()
        optimizer.step()
        if step in steps:
            kept = remembered(demo, composer, rows).float()
            shares.append([kept[~right].mean(), kept[right].mean()])
    return torch.tensor(shares), demo.evaluate(composer).score


if config.dataset == "wardrobe" and config.backbone == "small":
    demo = prepare(Config(sigma=0.5, epochs=4, warmup_epochs=4, device="cpu"))
    start = demo.trainer().fit().composer
    steps = [0, 20, 40, 60]
    curves = {}
    scores = {}
    for name, approach in approaches.items():
        curves[name], scores[name] = follow(demo, start, *approach, steps)
    show(btu_plots.backlash_figure(curves, steps), "04_backlash")
    print("Scores after the last step:", ", ".join(f"{name} {score:.1f}" for name, score in scores.items()))

    if UNDER_TEST:
        wrong = {name: curve[-1, 0] for name, curve in curves.items()}
        right = {name: curve[-1, 1] for name, curve in curves.items()}
        assert wrong["ascent"] < 0.5 and right["ascent"] < 0.85 and scores["ascent"] + 12 < scores["dropping"]
        assert min(right["BTU"], right["BTU × w"], right["ascent × w"]) > 0.95
        assert all(abs(wrong[name] - wrong["dropping"]) < 0.08 for name in ("BTU", "BTU × w"))
        assert wrong["ascent × w"] < wrong["dropping"] - 0.08 and scores["ascent × w"] > scores["dropping"] - 4
else:
    print("The experiment was skipped. The saved lesson, 04_train.ipynb, shows its outcome on wardrobe.")

# %% [markdown]
# At the paper's weights, the backlash is real. Gradient ascent erases about two thirds of the wrong triplets, but also
# a third of the clean ones, and it loses about 25 points of score. BTU keeps nearly all the clean triplets. Two
# observations qualify the paper's account:
#
# - **BTU forgets little.** On the left, its curves stay close to the dotted one, which merely drops the wrong
#   triplets. So any points that BTU adds in a whole run can hardly come from erasing them. It may work through the cap
#   on confidence of section 4, which this experiment does not test.
# - **The backlash is largely a matter of weight.** Scaled by $w$, gradient ascent forgets more wrong triplets than BTU
#   does, keeps the clean ones, and costs a point or two. Here it had a perfect partition and only 60 steps, though.
#   Nothing in it says when to stop, and it would push just as hard on a right triplet that GFQ calls noisy.
#
# Lesson 05 measures what each part of ConeSep adds to whole runs, over several seeds.
#
# ## Exercises
#
# Replace each `raise NotImplementedError` with your answer, and run the cell. The check at the end of the cell marks
# your answer.
#
# ### Exercise 1 (easy): the purity of the clean set
#
# You are given two boolean tensors of shape `[N]`. The first says which triplets were called clean, and the second
# says which are truly clean. Return the purity of the clean set as one number. Then suppose that GFQ keeps half of the
# triplets at $\sigma = 0.8$. What is the highest purity that it could have?


# %%
def purity(called_clean, truly_clean):
    raise NotImplementedError


check_purity(purity)

# %% [markdown]
# <details><summary>Solution</summary>
#
# ```python
# def purity(called_clean, truly_clean):
#     return truly_clean[called_clean].float().mean()
# ```
#
# Only a fifth of all triplets are truly clean, so the purity cannot be above 0.2 / 0.5 = 0.4. Most of the clean set is
# then wrong, however well the fidelity ranks the triplets.
#
# </details>
#
# ### Exercise 2 (medium): the gradient of the unlearning loss
#
# Without autograd, return the gradient of $L_{ul}$ with respect to $Z$, treating $Y$ as a constant. `joint` is $Z$,
# and `labels` is $Y$, whose rows sum to 1. Both have shape `[B, 2B]`, and so does the answer. Where is this gradient
# zero? Does the gradient of $L_{ascent}$ have any such place?


# %%
def unlearning_gradient(joint, labels, tau):
    raise NotImplementedError


check_unlearning_gradient(unlearning_gradient)

# %% [markdown]
# <details><summary>Solution</summary>
#
# ```python
# def unlearning_gradient(joint, labels, tau):
#     return ((joint / tau).softmax(dim=1) - labels) / (tau * len(joint))
# ```
#
# The gradient is zero when the preference equals the label. The gradient of $L_{ascent}$ with respect to $S_{ii}$ is
# proportional to $1 - p_{ii}$. This factor is near zero only when $p_{ii}$ is near 1, that is, while the triplet is
# still fully remembered. As the triplet is forgotten, $p_{ii}$ falls and the gradient *grows*, so gradient ascent has
# no place to stop.
#
# </details>
#
# ### Exercise 3 (hard): marginals that follow the partition
#
# BTU gives every destination equal room (uniform marginals), and so sends half of the mass to the anchors however few
# queries are noisy. Return a different plan, in which a destination has room $1/B$ if some query's hard label lies on
# it, and no room otherwise. Each query still holds a mass of $1/B$. `cost`, the boolean mask `forbidden` and the plan
# have shape `[B, 2B]`. `clean` is boolean, with shape `[B]`.
#
# Write the Sinkhorn loop yourself. The plan is $P_{ij} = a_i G_{ij} b_j$, where $G = \exp(-C/\varepsilon)$ with 0 on
# the closed routes. Start from $b = 1$. Then, 200 times over, set $a$ so that the row sums are right, and set $b$ so
# that the column sums are right. What becomes of the cap on confidence from section 4?


# %%
def label_marginal_plan(cost, forbidden, clean, epsilon):
    raise NotImplementedError


check_label_marginal_plan(label_marginal_plan)

# %% [markdown]
# <details><summary>Solution</summary>
#
# ```python
# import torch
#
#
# def label_marginal_plan(cost, forbidden, clean, epsilon):
#     kernel = torch.exp(-cost / epsilon) * ~forbidden
#     room = torch.cat([clean, ~clean]) / len(clean)
#     b = torch.ones_like(cost[0])
#     for _ in range(200):
#         a = 1 / len(clean) / (kernel @ b)
#         b = room / (kernel.T @ a)
#     return a[:, None] * kernel * b
# ```
#
# The cap disappears. A destination can now take the whole mass of a query, so as the model fits its labels, the plan
# approaches the hard label. Uniform marginals look like a flaw, but they are what keeps the labels soft.
#
# </details>
#
# ## What to read next
#
# Lesson 05 comes next. It tests each of the paper's claims over several seeds. These papers are the background to
# this lesson:
#
# - Li, Hu, Chen, Zhang, Fu and Nie, *ConeSep: Cone-based Robust Noise-Unlearning Compositional Network for Composed
#   Image Retrieval*, CVPR 2026 (arXiv 2604.20358).
# - Asano, Rupprecht and Vedaldi, *Self-labelling via simultaneous clustering and representation learning*, ICLR 2020,
#   which takes labels from a transport plan with uniform marginals.
# - Lukasik, Bhojanapalli, Menon and Kumar, *Does label smoothing mitigate label noise?*, ICML 2020.
# - Zhang, Lin, Bai and Mei, *Negative Preference Optimization: From Catastrophic Collapse to Effective Unlearning*,
#   2024, on the collapse of gradient ascent in language models.
#
# ## What we found
#
# BTU has five short steps: the cost, the mask, the plan, the soft label and the loss. It sends a suspect query towards
# its anchor, with a label that is soft because the partition makes mistakes. In our experiment it spared the clean
# triplets, but it also erased few of the wrong ones. Here is a summary of this run.

# %% jupyter={"source_hidden": true} tags=["hide-input", "nbval-ignore-output"]
# The summary, and the scores for the terminal
report.say({"Result": report.result(experiment, runs), "Files": report.files(runs)})
report.tell_terminal(experiment, runs)
