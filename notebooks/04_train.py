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
# coat, but in red. The model learns from **triplets**: a reference image, a text that says what to change, and the
# target image. We make a share σ (`sigma`) of the triplets wrong on purpose, and train a method and a baseline on
# them. By default the method is ConeSep (`conesep`), which is built to resist wrong triplets, and the baseline is
# InfoNCE (`infonce`), the ordinary loss for retrieval, which trusts every triplet. To **unlearn** a triplet is to
# undo what the model has learned from it.
#
# The notebook also trains on plain image-text **pairs**. A pair is a triplet with no reference image: its query is
# made from the text alone.
#
# **The report on this run comes first**, straight after the training. The lesson on how ConeSep works follows it. You
# can read the report without knowing the settings below.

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
from conesep_course.plots.style import show
from conesep_course.plots.widgets import explore
from conesep_lib import Config, btu, nbl, prepare, train
from conesep_lib.composers.inference import embed_images, embed_queries, inferring
from conesep_lib.evaluation.ranking import target_ranks
from conesep_lib.methods.conesep_one_column import OneColumnLoss
from conesep_lib.runs import train_comparison
from conesep_lib.similarity import cosines, paired_cosines, without
from conesep_lib.sinkhorn import sinkhorn

# %% jupyter={"source_hidden": true} tags=["parameters", "hide-input"]
# The default settings. When papermill is given -p NAME VALUE, it adds a cell below that overrides them.
sigma = 0.2  # share of the training triplets to corrupt, from 0 to 1
noise = "mixed"  # mixed, hard, realistic, FILE.py:FUNCTION, or an earlier run's noise.csv
dataset = "wardrobe"  # wardrobe, wardrobe_pairs, shoes, fashioniq, cirr, karpathy, table or embeddings
data_root = ""  # the dataset's folder, a table's file or an .npz of embeddings; empty for wardrobe
encoding = "utf-8"  # of a table's text, such as cp1252 or utf-16
columns = ""  # a table's reference, text and target columns, or its image and text columns, separated by commas, if their names are unusual
missing_images = "error"  # error, or skip to go on without unusable images
gallery = "original"  # FashionIQ's gallery, original or val
exclude_reference = True  # FashionIQ only; false keeps the reference in the ranking
holdout = 0.0  # above 0, score on this share of the training triplets, for tuning
backbone = "auto"  # small, siglip, blip2, hf:REPO, or an open_clip model such as ViT-B-32:laion2b_s34b_b79k
composer = "auto"  # the network to train; auto suits the backbone, or give your own as FILE.py:CLASS
method = "conesep"  # or conesep_plus, infonce, tme, others in docs/method.md, or your own FILE.py:CLASS
options = {}  # the settings of your own method, as a dict or JSON
compare_with = "infonce"  # a second method to train on the same noise, or none
seed = 0  # decides the noise, the first weights and the batches
epochs = "auto"  # 20 on wardrobe or with blip2, 8 with siglip or hf:, otherwise 12
batch_size = 128  # triplets in a step
learning_rate = "auto"  # the peak of the schedule; suited to the backbone
weight_decay = 0.05  # of the AdamW optimiser
dropout = "auto"  # the rate of the composer's dropout layers; auto keeps its own
precision = "auto"  # fp32 or bf16; auto is bf16 on a GPU that has it
omega = 0.5  # share of each batch called noisy, or the threshold
kappa = 0.5  # weight of the unlearning loss
zeta = 0.5  # weight of the query-oriented loss
nu = 0.5  # weight of the target-oriented loss
gamma = 0.7  # share of a soft label that comes from the transport plan
tau = 0.07  # temperature of every softmax
epsilon = 0.05  # entropy weight of the transport plan
sampler = "gaussian"  # noise behind the boundary; gaussian, uniform, laplace or empirical
boundary_samples = 4  # K, the random triplets behind the boundary
partition = "share"  # how omega is read, share or threshold
warmup_epochs = "auto"  # epochs before unlearning starts; 3, or 2 with blip2, siglip or hf:
device = "auto"  # CUDA, then MPS, then the CPU; or cpu, mps, cuda, cuda:N
retrain = False  # train again though the folder holds this run
run_dir = ""  # empty for a folder under runs/ named after the settings

# %% tags=["nbval-ignore-output"]
config = read_config(globals())
experiment = prepare(config)  # read the data, add the noise, and encode the images and texts
run, baseline = train(experiment), train_comparison(experiment)
runs = [run, baseline] if baseline else [run]

# %% [markdown]
# ## The report
#
# The model has two parts. A pretrained **backbone**, which we do not train, turns each image and text into numbers
# called **features**. The **composer**, which we do train, turns the features of a reference and a text into one
# vector, the **query**. The composer also gives each image a vector, and a search ranks the images by how close they
# lie to the query. **Noise** means the wrong triplets. In the default, `mixed` noise, the wrong part may be the
# reference, the text or the target. On the default dataset, the columns named Rsubset score a second search, among
# only a few images that all resemble the reference. Resemblance is then no guide, so the model can find the target
# only by reading the text.

# %% jupyter={"source_hidden": true} tags=["hide-input", "nbval-ignore-output"]
# What was run, and the scores
report.say({"What was run": report.what_was_run(experiment, runs), "Result": report.result(experiment, runs)})
display(report.scores_table(experiment, runs))
report.say({"How to read the table": report.how_it_is_scored(experiment)})

# %% jupyter={"source_hidden": true} tags=["hide-input", "nbval-ignore-output"]
# The figure, what it means, and where the files are
show(run_plots.recall_figure(runs, experiment.untrained.score), "04_recall")
report.say({"What this means": report.meaning(experiment, runs)})
report.say({"Speed": report.speed(runs), "Files": report.files(runs)})

# %% [markdown]
# ## The lesson: what to do with a triplet that looks wrong
#
# Lesson 01 showed how a model can come to suspect that a triplet is wrong. What should the model do about a suspect,
# and how can it do that without harming the right triplets? This lesson builds the ConeSep paper's answer, which is
# called **Boundary-based Targeted Unlearning** (BTU). We then look inside the run that was trained above.
#
# **You will be able to** write the BTU loss, put it into a training loop, analyse a trained run, and measure what
# unlearning costs.
#
# **It assumes** PyTorch and lessons 00 (noisy triplets), 01 (finding the suspects), 02 (anchors) and 03 (optimal
# transport), and recalls what it needs from them. **It takes** about 40 minutes to read and, at the default settings,
# a few minutes to run.
#
# This notebook is also the project's training script. The tool `papermill` runs a notebook from the command line, and
# saves a copy with the new outputs. To train with other settings, name them as below, and then open `out.ipynb`.
# `docs/parameters.md` explains every setting.
#
# ```
# papermill notebooks/04_train.ipynb out.ipynb -p sigma 0.8
# ```
#
# In JupyterLab, unfold the cell of default settings at the top and edit it there. After you change a setting, a cell
# that would use values made with the old setting prints an "Out of date" note, which names the cells to run again.
#
# The figure shows the whole method, from left to right. Geometric Fidelity Quantization (GFQ) decides which triplets
# of a batch are suspects. Negative Boundary Learning (NBL, `nbl` in the code) gives each query an **anchor**, a
# vector that stands for what the query does not ask for. BTU then sends each suspect's query towards its anchor. This
# lesson's two parts, BTU and the loss, are outlined in blue. Sections 1 to 3 explain the symbols.

# %%
show(method_figure("BTU", "loss"), "04_overview")

# %% tags=["nbval-ignore-output"]
show_links("parameters", "results", "paper", "glossary")

# %% [markdown]
# ## 1. The data, the noise and the model
#
# The model turns a reference image and a text into a **query**, a vector that should find the target in the
# **gallery**, the collection of images being searched. The default dataset, **wardrobe**, is built in: it holds small
# images of clothes, with generated colours, patterns and texts.
#
# To study wrong triplets, we make our own. With the default noise, we pick a share $\sigma$ of the training triplets.
# In each of them, we replace one part (the reference, the text or the target) with that part of another triplet. Now
# and then the new part equals the old one, so the count of wrong triplets can fall just short of that share. We keep
# a **noise record** of which triplets we changed. We call those triplets *wrong*, and the others *truly clean*. The
# record is only for measuring: the methods do not see it. The one exception is the method `oracle`, which exists only
# to show how well we could do if we knew which triplets were wrong.
#
# A frozen, pretrained **backbone** turns each image and each text into features. That is done once, and the features
# are cached. Wardrobe's default backbone is called `small`, and consists of ResNet-18 for images and MiniLM for
# texts. The only network that we train is the **composer**, which sits on top of the features and gives three unit
# vectors for each triplet:
#
# - the query $F_c$, made from the reference and the text;
# - the target $F_t$, made from the target image;
# - the query's **anchor** $F_{neg}$ (`negative` in the code), which is made from the same reference and text as the
#   query. The anchor stands for what the query does not ask for, so it is trained to lie at right angles to the
#   query. It gives a suspect query somewhere to go other than its target.
#
# We write $s$ for the cosine of two vectors, and $S_{ij} = s(F_{c,i}, F_{t,j})$. So $S_{ii}$ says how well query $i$
# matches its own target.
#
# The next cell first counts the texts that are empty or too long for the backbone, which is worth checking on your
# own data. It then shows some of this run's training triplets, each in the order reference, text, target. (If you
# supply ready-made features with `-p dataset embeddings`, there are no images to show.)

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
# Suppose that triplet $i$ looks wrong. We could drop the triplet, but whatever the model has already learned from it
# would stay. We could push its query away from its target, but such a push has no point at which it is finished, and
# section 7 measures the damage that results. BTU instead gives the suspect query a destination, which is its own
# anchor. We say that a query "goes" to a destination when the loss raises the cosine between the two.
#
# BTU first needs to know which triplets are suspects. That is the job of **Geometric Fidelity Quantization** (GFQ),
# from lesson 01. GFQ makes a few meaningless triplets, each from two images of random pixels and one text of the
# batch. It measures the mean cosine between their queries and their targets. That cosine is the **boundary**: the
# level that a meaningless triplet reaches. A triplet's **fidelity** is 0 while $S_{ii}$ is below the boundary, and
# rises as $S_{ii}$ passes the boundary. By default, GFQ takes the share $\omega$ of the batch with the lowest
# fidelity and calls those triplets **noisy**. The other triplets form the **clean set**. This **clean/noisy
# partition** is only the model's guess, so a triplet that is called noisy may be truly clean.
#
# Given the partition, BTU takes five steps. We try each step on random vectors, for a batch of $B = 6$ triplets whose
# last two are called noisy, and check our code against the library's.
#
# ### Step 1: the cost of each destination
#
# Each query has $2B$ possible destinations: the batch's $B$ targets, and then the batch's $B$ anchors. The matrix $Z$
# (`joint` in the code) has one row for each query, and holds the query's cosine with every destination. The cost $C$
# is 1 minus that cosine. So the closer a destination already is to a query, the cheaper it is for the query to go
# there.
#
# $$Z = \big[\, s(F_{c,i}, F_{t,j}) \;\big|\; s(F_{c,i}, F_{neg,j}) \,\big], \qquad C = 1 - Z$$


# %%
def joint_similarity(query, target, negative):
    return torch.cat([cosines(query, target), cosines(query, negative)], dim=1)  # [B, 2B]


torch.manual_seed(0)
query, target, negative = torch.nn.functional.normalize(torch.randn(3, 6, 32), dim=2)
clean = torch.tensor([True, True, True, True, False, False])

joint = joint_similarity(query, target, negative)
cost = 1 - joint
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
# In the first four rows, the clean ones, the 1 lies in the right half, among the anchors. In the two noisy rows, the
# 1 lies among the targets.
#
# ### Step 3: the transport plan
#
# Think of each query as holding $1/B$ of a pile of sand, which we call **mass**. Each destination has room for
# $1/(2B)$ of the pile, and must be filled exactly. A **plan** $P$ says how much mass goes along each route. The
# plan's row sums and column sums are its **marginals**, and finding the cheapest plan with given marginals is the
# problem of **optimal transport**. The limit on room matters, because it stops any one target or anchor from
# attracting every query.
#
# The total cost of a plan is $\langle P, C\rangle = \sum_{ij} P_{ij} C_{ij}$. We also reward the plan's entropy
# $H(P)$, which is high when the mass is spread out. The weight of that reward is $\varepsilon$, so a larger
# $\varepsilon$ gives a more blurred plan.
#
# **Sinkhorn's algorithm**, from lesson 03, finds the best plan. It starts from $\exp(-C/\varepsilon)$, with 0 on the
# closed routes, and then rescales the rows and the columns in turn until they have the right sums.
#
# $$P = \arg\min_P\; \langle P, C\rangle - \varepsilon H(P), \qquad \sum_j P_{ij} = \frac1B, \quad \sum_i P_{ij} = \frac1{2B}, \quad P_{ij} = 0 \text{ where } M_{ij} = 1$$


# %%
def transport_plan(cost, forbidden, epsilon):  # costs lie between 0 and 2; no gradient flows through the plan
    return sinkhorn(cost.detach(), epsilon, forbidden, iterations=20, stop_early=False, cost_range=2).plan


plan = transport_plan(cost, mask(clean), 0.05)
assert_close(plan, btu.transport(joint, mask(clean), 0.05).plan)
print(f"mass sent to the anchors: {plan[:, 6:].sum():.2f}, though only 2 of the 6 queries are noisy")

# %% [markdown]
# The anchors hold half of the room, so they receive half of the mass however few queries are noisy. Exercise 3 asks
# what happens if we change that.
#
# ### Step 4: the soft label
#
# The partition alone would give each query a **hard label**, a row with a single 1. The 1 lies on the query's own
# target if the query is clean, and on its own anchor if the query is noisy. These rows form the matrix $L$ (which is
# not a loss, despite its letter). The **soft label** $Y$ blends $L$ with $\bar P$, which is the plan with each row
# scaled to sum to 1. The plan's share of the blend is $\gamma$.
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
# The soft label says where each query should go. We also need to know where the query points now. For that, we divide
# its row of $Z$ by a temperature $\tau$ and take the softmax. We call the result the query's **preference**. The
# unlearning loss $L_{ul}$ draws the preference towards the soft label, for clean and noisy queries alike. It uses the
# Kullback-Leibler (KL) divergence. This is the usual cross-entropy between a label and a prediction, minus a constant
# that depends only on the label. The divergence is zero when the preference equals the label, so the pull stops once
# the query has arrived.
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
# The paper and its authors' code differ on these steps. We did not have the paper's full text, so we took its
# equations from notes that a reader of the paper has published. `docs/paper.md` lists each difference.
#
# ### Another reading of BTU: one column for the anchors
#
# BTU descends from NCU (Han et al., ICCV 2025), which unlearns wrong image-text pairs from CLIP. NCU also learns a
# negative for each query, finds a masked transport plan, and trains towards that plan as a soft label. But NCU's matrix
# has only $B + 1$ columns. Its last column holds each query's cosine with its *own* anchor:
#
# $$Z = \big[\, S \;\big|\; c \,\big], \qquad c_i = s(F_{c,i}, F_{neg,i})$$
#
# A noisy query is barred from its own target, as before, and a clean query is barred from the last column. (If every
# query of a batch is clean, the library leaves that column open, because it must still be filled.) ConeSep's
# own figure shows labels with a single bright last column, so this reading may be closer to what its authors meant. The
# next cell solves that problem for our six queries.

# %%
one_column = torch.cat([cosines(query, target), paired_cosines(query, negative)[:, None]], dim=1)  # [B, B + 1]
one_column_plan = transport_plan(1 - one_column, torch.cat([torch.diag(~clean), clean[:, None]], dim=1), 0.05)
assert_close(one_column_plan, OneColumnLoss().plan(one_column, clean))
print(f"mass sent to the anchors: {one_column_plan[:, -1].sum():.2f}")

# %% [markdown]
# The anchors now receive $1/(B + 1)$ of the mass, in place of one half. No query is ever drawn to another query's
# anchor, and a clean query is drawn to no anchor at all. Each target also has room for nearly a whole query's mass, so
# a clean triplet can be fitted much more closely. `-p method conesep_one_column` trains with this reading.
#
# We trained both readings on wardrobe, and compare them on the three seeds that both have. Each bracket below holds a
# difference in points, with its 95% interval.
# At $\sigma = 0.8$, one column scores higher than our default
# (+3.7 ± 1.0<!-- lead("conesep_one_column", "conesep", "wardrobe", sigma=0.8) -->). At $\sigma = 0.5$ the difference is
# within noise (−0.1 ± 2.0<!-- lead("conesep_one_column", "conesep", "wardrobe", sigma=0.5) -->). We also gave one column
# a random partition in place of GFQ's, and at $\sigma = 0.8$ the difference that GFQ makes is within noise
# (−0.7 ± 3.8<!-- lead("conesep_one_column", "conesep_one_column_random", "wardrobe", sigma=0.8) -->). On the photographs
# of Shoes, at $\sigma = 0.8$, the difference between the two readings is within noise with the backbone `small`
# (+0.3 ± 0.9<!-- lead("conesep_one_column", "conesep", "shoes", sigma=0.8) -->). With SigLIP the difference is trivial, which means under half a point
# (+0.4 ± 0.3<!-- lead("conesep_one_column", "conesep", "siglip", sigma=0.8) -->). The rest of the course
# keeps the $2B$ columns, which follow the paper's equations as we have them.
#
# ## 3. ConeSep's whole loss in a training loop
#
# Retrieval itself is learned by $L_{robust}$, from lesson 02. It is a **contrastive** loss, which means that it
# compares each query's own target with the other targets in the batch. Let $p$ be the softmax of each row of
# $S/\tau$. For query $i$, the ordinary loss, InfoNCE, is $-\log p_{ii}$, which is huge when the target is wrong.
# $L_{robust}$ is $-\sum_{j \ne i} \log(1 - p_{ij})$. It lowers the probabilities of the other targets. Since a row of
# $p$ sums to 1, that also raises $p_{ii}$, and so pulls the query towards its own target. But when $p_{ii}$ is tiny,
# as it often is for a wrong triplet, this pull is weak.
#
# ConeSep adds further terms to $L_{robust}$, in two stages. The first few epochs are the **warm-up**, in which two
# losses shape the anchors. The intra loss $L_{intra}$, with weight $\zeta$, holds each anchor at right angles to its
# query. The inter loss $L_{inter}$, with weight $\nu$, pushes each anchor away from its own triplet's target, and
# towards the batch's other targets. That is the reverse of what we ask of a query. (The settings at the top call
# these two the *query-oriented* and the *target-oriented* loss.)
#
# After the warm-up, the unlearning loss takes the place of $L_{inter}$, with weight $\kappa$:
#
# $$\text{loss} = L_{robust} + \zeta L_{intra} + \kappa L_{ul}$$
#
# We now run that second stage for three steps on real batches, with a fresh model that we then throw away. The
# function to read is `loss_by_hand`. The rest of the cell checks it: at each step we also ask the library for its
# loss, with the same dropout and the same random draws, and require the same value and the same gradient.

# %% tags=["nbval-ignore-output"]
small_batch = min(config.batch_size, 32)
trial = experiment.replace(method="conesep", warmup_epochs=0, batch_size=small_batch, precision="fp32").trainer()


def loss_by_hand(composer, batch):
    query, negative = composer.query_and_negative(batch.reference, batch.text)  # [B, D] each
    target = composer.target(batch.target)
    joint = joint_similarity(query, target, negative)  # [B, 2B]; its left half is S
    if batch.reference is None:  # on image-text pairs, another right image of a text is not pushed away
        joint = torch.cat([without(joint[:, : len(batch)], batch.also_right), joint[:, len(batch) :]], dim=1)
    clean = trial.method.select(composer, batch, joint.diagonal().detach())  # GFQ
    plan = transport_plan(1 - joint, mask(clean), config.epsilon)
    labels = soft_label(plan, clean, config.gamma)
    return (
        trial.method.each_way(nbl.robust_loss, joint[:, : len(batch)], config.tau)  # on pairs, in both directions
        + config.zeta * nbl.intra_loss(paired_cosines(query, negative))
        + config.kappa * unlearning_loss(joint, labels, config.tau)
    )


def loss_by_library(composer, batch):
    terms = trial.method(composer, batch)
    for name, term in terms.items():
        assert term.isfinite(), f"The loss term {name!r} is not finite. Raise tau or epsilon, or lower its weight."
    return sum(terms.values())


def backward(loss_function, batch, step):
    torch.manual_seed(step)  # the same dropout for both losses
    trial.method.generator.manual_seed(step)  # and the same random draws in GFQ
    trial.optimizer.zero_grad()
    loss = loss_function(trial.composer.train(), batch)
    loss.backward()
    return loss.item(), torch.cat([p.grad.flatten() for p in trial.composer.parameters() if p.grad is not None])


trial.optimizer.param_groups[0]["lr"] = 1e-4
for step in range(3):
    batch = experiment.data.batch(torch.randperm(len(experiment.data))[:small_batch])
    expected_loss, expected_gradient = backward(loss_by_library, batch, step)
    loss, gradient = backward(loss_by_hand, batch, step)
    trial.optimizer.step()

    assert_close(loss, expected_loss, rtol=1e-4, atol=1e-5)
    assert (gradient - expected_gradient).norm() <= 1e-3 * expected_gradient.norm() + 1e-6
    print(f"step {step}: loss {loss:.4f} by hand, {expected_loss:.4f} by the library")

trial = gradient = expected_gradient = None  # with BLIP-2, these take gigabytes

# %% [markdown]
# The two losses agree at every step, so `loss_by_hand` is what the library's ConeSep minimises after its warm-up. To
# use both stages with a model and a loop of your own, take the module `conesep_lib.ConeSepLoss`.
#
# ## 4. The training losses of this run
#
# The call to `train` at the top of this notebook runs a loop like ours. It adds a learning-rate schedule, and after
# each epoch it evaluates the model and saves a checkpoint. If training is stopped, running it again resumes from the
# checkpoint. If the run is already finished, it is loaded. A baseline gets the same noise, composer, first weights,
# dropout and batches as the method, so that the comparison is fair. The "untrained" model in the report is that same
# composer before its first step. With the `small` backbone, an untrained composer can only guess. Some other
# backbones, such as `siglip`, were pretrained to match texts to images. With those, even an untrained composer
# retrieves well, so check that training has improved on it.
#
# The next figure has a panel of training losses for each method that was trained. In a panel for ConeSep, the term
# `inter` gives way to `unlearning` when the warm-up ends. From then on two terms compete: $L_{ul}$ draws suspect
# queries towards their anchors, while $L_{intra}$ holds queries and anchors apart. So `intra` can jump at that point.
#
# Do not compare the heights of curves between methods. The losses are different functions, and on noisy data a lower
# loss can simply mean that more wrong triplets have been **memorised**, that is, learned by heart.

# %%
show(run_plots.loss_figure(runs), "04_losses")

# %% [markdown]
# ## 5. Did the model find the wrong triplets?
#
# We now open the noise record, and compare it with the trained model's opinion of its training triplets. The figure
# shows the fidelity of each kind of triplet. All triplets at or below the boundary pile up at 0.
#
# Under the figure are the measures of how well the noise was found. Every method gives each triplet a **trust**, a
# number that is higher when the triplet seems clean. ConeSep's trust is the fidelity. For a method with no such
# measure of its own, such as InfoNCE, we use $S_{ii}$. **AUROC** is the chance that a random truly clean triplet is
# trusted more than a random wrong triplet, so 0.5 is guessing and 1 is perfect. A second AUROC compares the truly
# clean triplets with only those whose text is wrong. In such a triplet the reference and the target still look alike,
# so the model must read the text to catch the error. **Purity** is the share of the clean set that is truly clean.

# %% tags=["nbval-ignore-output"]
show(run_plots.fidelity_figure(run), "04_fidelity")
report.say({"In this run": report.noise_found(run)})

# %% [markdown]
# ### Why the labels are soft
#
# A partition can err in two ways, even when the AUROC is high. GFQ calls a fixed share $\omega$ of each batch noisy,
# whatever the true amount of noise. If fewer triplets than that are wrong, some truly clean triplets must be called
# noisy. That happens at the default settings, where half of the triplets are called noisy and only a fifth are wrong.
# If more than the share $\omega$ are wrong, some wrong triplets must stay in the clean set, as exercise 1 works out.
# A hard label would stake everything on the partition: it would put full weight on a wrong target, or send a good
# triplet's query all the way to its anchor.
#
# The soft label limits the harm in two ways. First, only a share $1 - \gamma$ of the soft label is the hard label.
# The rest follows what the model already finds similar. Suppose that a truly clean triplet is called noisy. Its query
# is barred from its own target, but the plan can still send the query towards other targets that look much the same.
#
# Second, the plan puts a cap on confidence. A query holds a mass of $1/B$, but a destination has room for only
# $1/(2B)$. So a query can send at most half of its mass to any one destination, and no entry of $\bar P$ is above
# $1/2$. No entry of $Y$ is then above $\gamma/2 + (1 - \gamma)$, which is 0.65 at $\gamma = 0.7$. (Both limits are
# approximate, because we stop Sinkhorn's algorithm after 20 iterations.) So unless $\gamma$ is 0, $L_{ul}$ never asks
# the model to be certain of a triplet, whether the triplet is right or wrong.
#
# The next figure applies BTU's steps to eight training triplets, as the trained model sees them. Its panels show the
# cost, the scaled plan, the hard label and the soft label. Each row is one query, and the four with the lowest
# fidelity are called noisy. A query's own target lies on the diagonal of the left half, and its own anchor on the
# diagonal of the right half. (The anchors mean something only if the method trained them, as ConeSep does.) In the
# plan, look at how much of each row's mass has to go to other triplets' columns. The title says how much weight the
# soft label leaves on the hard label's destination. Compare that number with the cap of 0.65.
#
# In JupyterLab, move $\gamma$ to 0, and the soft label becomes the hard label. Raise $\varepsilon$, and the plan
# spreads almost evenly over the open routes, which amounts to ordinary **label smoothing**: taking some weight off
# the labelled answer and sharing it equally among all the possible answers.

# %%
some = torch.randperm(len(experiment.data), generator=torch.Generator().manual_seed(0))[:8]
eight = experiment.data.batch(some[run.verdict.fidelity[some].argsort(descending=True, stable=True)])
with inferring(run.composer):
    Fc, Fneg = run.composer.query_and_negative(eight.reference, eight.text)
    trained_joint = joint_similarity(Fc, run.composer.target(eight.target), Fneg).cpu()
best_half = torch.arange(len(eight)) < len(eight) // 2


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
# ## 6. Examples of what the model retrieves
#
# A mean score hides what happened to single queries, so we now look at four of them. A target's **rank** is its place
# in the search results, so rank 1 is best. If a baseline was trained, each target has two ranks, one from each model.
# We show the two queries on which our method gains most and the two on which it loses most, judged by the ratio of
# the two ranks. Without a baseline, we take our method's two best and two worst queries. Either way these are
# extremes, and not typical cases.
#
# Each row shows a query, and then the first five images that our method retrieved. The labelled target stands apart
# on the far right, in a blue frame. If it is among the five, it is framed there too. Some datasets are scored one
# category at a time, and this section then uses the first category. On the fashion benchmark FashionIQ, that category
# is the dresses.

# %% tags=["nbval-ignore-output"]
ours, retrieval = run.config.method, experiment.retrieval(run.composer)
best, ranks = retrieval.best_images(5), retrieval.ranks() + 1  # [Q, 5] and [Q]
of_queries = f"Of {len(ranks):,} {retrieval.queries.name}".strip() + " queries"


def place(rank):
    return f"rank {rank}" if rank <= len(retrieval.queries.gallery) else "not ranked"


if baseline:
    baseline_ranks = experiment.retrieval(baseline.composer).ranks() + 1
    order = (ranks / baseline_ranks).argsort(stable=True).tolist()
    won, lost = int((ranks < baseline_ranks).sum()), int((ranks > baseline_ranks).sum())
    cases = (
        f"{of_queries}, {ours} ranks the target higher than {baseline.config.method} on {won:,} and lower on {lost:,}"
    )
else:
    order = ranks.argsort(stable=True).tolist()
    cases = f"{of_queries}, {ours} puts the target first on {int((ranks == 1).sum()):,}"

captions = {q: f"{ours}: {place(ranks[q])}" for q in order[:2] + order[-2:]}
if baseline:
    captions = {q: f"{text}; {baseline.config.method}: {place(baseline_ranks[q])}" for q, text in captions.items()}
if has_images:
    show(run_plots.cases_figure(experiment, best, captions, cases), "04_cases")
else:
    print(cases)

# %% [markdown]
# ### Misses that are really right answers
#
# A benchmark labels one target for each query, yet other images may fit the query equally well. Such an image is
# called a **false negative**, because the labels treat it as a wrong answer though it is a right one. A query whose
# first result is not the labelled target counts as a **miss at rank 1**, even if that result is a false negative. The
# more false negatives there are, the more R@1 understates the model.
#
# The next cell counts the misses whose first result is a false negative. On wardrobe we know every image's category,
# colour and pattern, so we say that an image fits the query if all three equal the target's. On other datasets we can
# only recognise exact copies of the target, so the count is a lower bound. If the cell finds any such misses, it
# shows some, with the images that fit framed in amber.

# %% tags=["nbval-ignore-output"]
identity = experiment.dataset.images.subjects().tolist()  # equal for images that are known to show the same
wanted = retrieval.queries.triplets[:, 2].tolist()
fits = torch.tensor(
    [[i >= 0 and identity[i] == identity[t] for i in row] for row, t in zip(best.tolist(), wanted, strict=True)]
)
missed = ranks > 1
false_negatives = (missed & fits[:, 0]).nonzero()[:, 0].tolist()

tally = (
    f"In {len(false_negatives):,} of {int(missed.sum()):,} misses at rank 1, the first image is known to fit the query"
)
if false_negatives and has_images:
    shown = false_negatives[:: max(1, len(false_negatives) // 3)][:3]
    places = {q: f"the labelled target: {place(ranks[q])}" for q in shown}
    show(run_plots.cases_figure(experiment, best, places, tally, fits), "04_false_negatives")
else:
    print(tally)

# %% [markdown]
# ## 7. An experiment: BTU against gradient ascent
#
# Was all this machinery needed? The plain way to unlearn is **gradient ascent**, which raises the InfoNCE loss of the
# noisy triplets instead of lowering it. With $p$ as in section 3, gradient ascent adds this term to $L_{robust}$:
#
# $$\kappa L_{ascent} = \frac{\kappa}{B} \sum_{i \text{ noisy}} \log p_{ii}$$
#
# This is InfoNCE with its sign reversed, so minimising the term drives $p_{ii}$ down. The term keeps falling as
# $p_{ii}$ nears 0, so its push never ends. The paper warns of **unlearning backlash**: the push spreads outwards, and
# harms clean triplets nearby.
#
# We test that warning in a small experiment, which is separate from the run above. It always uses wardrobe, the
# `small` backbone, $\sigma = 0.5$ and one seed, and it is skipped when the run above uses another dataset or
# backbone.
#
# We first warm up a fresh model. We say that the model **remembers** a triplet if the triplet's query ranks its own
# target in the top 1% of all training targets. We want the model to remember the clean triplets, whereas a wrong
# triplet that it remembers has been memorised. We take the triplets that are remembered after the warm-up, and follow
# three groups of them:
#
# - the wrong triplets;
# - their clean neighbours, the 400 truly clean triplets whose queries lie closest to a wrong triplet's query;
# - the 400 truly clean triplets whose queries lie farthest from any wrong triplet's query.
#
# Three copies of the model then train for 60 more steps. The first uses $L_{robust}$ alone, the second adds gradient
# ascent, and the third adds BTU and $L_{intra}$. In place of GFQ's guess, we tell each copy which triplets are really
# wrong. Gradient ascent therefore pushes only on wrong triplets. If a clean triplet is harmed all the same, that harm
# is backlash.
#
# The figure has a panel for each group, which shows the percentage of the group that is still remembered. With
# perfect unlearning, the curve would fall to 0 in the first panel, and stay at 100 in the other two.


# %% tags=["nbval-ignore-output"]
def carry_on(query, target, negative, clean):  # this function and the next two give what is added to the robust loss
    return 0


def ascend(query, target, negative, clean):
    log_p = (cosines(query, target) / 0.07).log_softmax(dim=1).diagonal()  # [B]
    return 0.5 * (log_p * ~clean).mean()  # kappa is 0.5 and tau is 0.07


def unlearn(query, target, negative, clean):  # section 3's other two terms, at the default settings
    joint = joint_similarity(query, target, negative)
    labels = soft_label(transport_plan(1 - joint, mask(clean), 0.05), clean, 0.7)
    return 0.5 * unlearning_loss(joint, labels, 0.07) + 0.5 * nbl.intra_loss(paired_cosines(query, negative))


def remembered(composer, rows):
    queries = embed_queries(composer, demo.features, demo.data.triplets[rows])
    targets = embed_images(composer, demo.features.images, demo.data.triplets[:, 2])
    return target_ranks(queries, targets, rows) < len(targets) // 100


def follow(extra_loss, groups, steps):  # `start`, the warmed-up composer, and `demo` are made below
    composer = copy.deepcopy(start).train()
    optimizer = torch.optim.AdamW(composer.parameters(), lr=5e-4, fused=True)
    torch.manual_seed(0)
    shares = [[1.0] * len(groups)]
    for step in range(1, steps[-1] + 1):
        batch = demo.data.batch(torch.randperm(len(demo.data))[:128])
        query, negative = composer.query_and_negative(batch.reference, batch.text)
        target = composer.target(batch.target)
        truth = demo.record.is_clean[batch.ids]
        optimizer.zero_grad()
        (nbl.robust_loss(cosines(query, target), 0.07) + extra_loss(query, target, negative, truth)).backward()
        optimizer.step()
        if step in steps:
            kept = remembered(composer, torch.cat(groups)).float().split([len(group) for group in groups])
            shares.append([group.mean() for group in kept])
    return torch.tensor(shares), demo.evaluate(composer).score


if demonstrated := config.dataset == "wardrobe" and config.backbone == "small":
    demo = prepare(Config(sigma=0.5, epochs=7, warmup_epochs=7, device="cpu"))
    start = demo.trainer().fit().composer
    rows = torch.arange(len(demo.data))
    rows = rows[remembered(start, rows)]
    wrong, right = rows[~demo.record.is_clean[rows]], rows[demo.record.is_clean[rows]]
    queries = embed_queries(start, demo.features, demo.data.triplets)
    nearest_first = right[cosines(queries[right], queries[wrong]).amax(1).argsort(descending=True)]
    groups = {
        "wrong triplets": wrong,
        "their clean neighbours": nearest_first[:400],
        "clean, far away": nearest_first[-400:],
    }

    steps, curves, scores = [0, 10, 20, 40, 60], {}, {}
    for approach, extra_loss in {"no unlearning": carry_on, "gradient ascent": ascend, "BTU": unlearn}.items():
        curves[approach], scores[approach] = follow(extra_loss, list(groups.values()), steps)
    show(btu_plots.backlash_figure(curves, steps, list(groups)), "04_backlash")
    backlash = "This is one seed, on wardrobe at σ = 0.5. " + ". ".join(
        f"With {approach}, the model still remembers {curve[-1, 0]:.0%} of the wrong triplets and "
        f"{curve[-1, 1:].mean():.0%} of the clean ones, and scores {scores[approach]:.1f}"
        for approach, curve in curves.items()
    )
else:
    backlash = "It was skipped in this run. The saved lesson, 04_train.ipynb, shows its outcome on wardrobe"
report.say({"The experiment on unlearning": f"{backlash}."})

# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Checks on the findings
if demonstrated:
    ascent, btu_end = curves["gradient ascent"], curves["BTU"][-1]  # the last axis holds wrong, near and far
    if UNDER_TEST:  # Gradient ascent does erase the wrong triplets, but it erases the clean triplets too
        assert ascent[-1].max() < 0.6 and scores["gradient ascent"] + 15 < scores["no unlearning"]
    if UNDER_TEST:  # BTU keeps nearly all the clean triplets
        assert btu_end[1:].min() > 0.95
    if UNDER_TEST:  # The clean triplets far from any wrong triplet are forgotten too
        assert ascent[-1, 2] < 0.6
    if UNDER_TEST:  # the first ten steps of gradient ascent forget some wrong triplets at little cost
        assert ascent[1, 0] < 0.9 and ascent[1, 1] > 0.9
    if UNDER_TEST:  # the model still remembers most of the wrong triplets
        assert btu_end[0] > 0.6

# %% [markdown]
# In this experiment, which has one seed, the backlash is real. Gradient ascent does erase the wrong triplets, but it
# erases the clean triplets too, and retrieval collapses. BTU keeps nearly all the clean triplets. (The experiment's
# scores come from a short run with its own noise, so do not compare them with the report's.)
#
# Three observations qualify the paper's account:
#
# - **The harm is not local.** The clean triplets far from any wrong triplet are forgotten too. Our composer is small,
#   and every triplet shares all of its weights, so a push on some triplets may move all the others. A large model may
#   behave differently.
# - **Gradient ascent starts well.** In the figure, the first ten steps of gradient ascent forget some wrong triplets
#   at little cost. Its flaw is that nothing tells it when to stop.
# - **BTU forgets little.** After BTU, the model still remembers most of the wrong triplets. In the first panel, BTU's
#   curve stays close to the dotted curve, which has no unlearning at all. So any points that BTU adds to the score
#   can hardly come from erasing the wrong triplets.
#
# BTU may instead work through the cap on confidence from section 5, which does not need a good partition. This
# experiment does not test that idea. Lesson 05 tests it with a control, a version of ConeSep that ignores the
# fidelity and calls a *random* half of each batch noisy. You can train that control with `-p method conesep_random`.
#
# ## Exercises
#
# Replace each `raise NotImplementedError` with your answer, and run the cell. The check at the end of the cell marks
# your answer.
#
# ### Exercise 1 (easy): the purity of the clean set
#
# You are given two boolean tensors of shape `[N]`. The first says which triplets were called clean, and the second
# says which are truly clean. Return the purity of the clean set as one number. Then work out the highest purity that
# $\omega = 0.5$ allows at $\sigma = 0.8$.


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
# Half of the triplets are kept, and only a fifth of all triplets are truly clean, so the purity cannot be above 0.2 /
# 0.5 = 0.4. Most of the clean set is then wrong, however good the fidelity is.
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
# that the column sums are right. What becomes of the cap on confidence from section 5?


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
# BTU has five short steps: the cost, the mask, the plan, the soft label and the loss. It sends a suspect query
# towards its anchor, with a label that is soft because the clean/noisy partition makes mistakes. In section 7's
# experiment on wardrobe, BTU spared the clean triplets, which gradient ascent did not, but it also erased few of the
# wrong ones. Here is a summary of this run.

# %% jupyter={"source_hidden": true} tags=["hide-input", "nbval-ignore-output"]
# The summary, and the scores for the terminal
report.say(
    {
        "What was run": report.what_was_run(experiment, runs),
        "Result": report.result(experiment, runs),
        "Finding the noise": report.noise_found(run),
        "Single queries": f"{cases}. {tally}.",
        "The experiment on unlearning": f"{backlash}.",
        "Files": report.files(runs),
    }
)
report.tell_terminal(experiment, runs)
