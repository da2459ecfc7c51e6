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
# # 04 · Train ConeSep, and unlearn the wrong examples
#
# We train a model to search for images. Its result comes first, and a lesson on ConeSep follows.

# %% jupyter={"source_hidden": true} tags=["hide-input", "nbval-ignore-output"]
# The imports, and the result
import copy

import ipywidgets
import torch
from torch.nn.functional import normalize
from torch.testing import assert_close

from conesep_course import UNDER_TEST, report
from conesep_course.exercises.btu import check_label_marginal_plan, check_purity, check_unlearning_gradient
from conesep_course.links import show_links
from conesep_course.parameters import read_config
from conesep_course.plots import btu_plots, run_plots
from conesep_course.plots.overview import method_figure
from conesep_course.plots.style import show
from conesep_course.plots.widgets import explore
from conesep_lib import ConeSepLoss, Config, btu, nbl, prepare, train
from conesep_lib.composers import embed_images, embed_queries
from conesep_lib.evaluation import target_ranks
from conesep_lib.runs import train_baselines

top_of_page = report.place_for_result()

# %% jupyter={"source_hidden": true} tags=["parameters", "hide-input"]
# The default settings. With -p NAME VALUE, papermill adds a cell below that overrides them.
sigma = "auto"  # share of the training rows to corrupt, from 0 to 1; auto is 0.2, or 0 on your own table or vectors
noise = "mixed"  # mixed, hard, realistic, by_image, FILE.py:FUNCTION, the field's .npy, or an earlier run's noise.csv
dataset = "wardrobe"  # wardrobe, wardrobe_pairs, shoes, fashioniq, cirr, karpathy, table or embeddings
data_root = ""  # the dataset's folder, a table's file or an .npz of embeddings; empty for wardrobe
encoding = "utf-8"  # of a table's text, such as cp1252 or utf-16
columns = ""  # a table's reference, text and target columns, or its image and text columns, separated by commas, if their names are unusual
image_folder = ""  # the folder of a table's images, if they are not found beside it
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
experiment = prepare(read_config(globals()))  # read the data, add the noise, and get the features
runs = [train(experiment), *train_baselines(experiment)]
report.show_result(top_of_page, experiment, runs)

# %% [markdown]
# ## The run in detail
#
# The tool `papermill` runs this notebook with any settings that you name, as in
# `papermill notebooks/04_train.ipynb out.ipynb -p sigma 0.8`. In JupyterLab, unfold the cell of default settings above,
# edit it, and choose *Run All Cells*.

# %% jupyter={"source_hidden": true} tags=["hide-input", "nbval-ignore-output"]
# What was run, and how the training went
report.say({"What was run": report.what_was_run(experiment, runs), "Files": report.files(runs)})
show(run_plots.training_figure(experiment, runs), "04_training")
report.say({"Training": report.course_of_training(runs), "Finding the noise": report.noise_found(runs[0])})

# %% jupyter={"source_hidden": true} tags=["hide-input", "nbval-ignore-output"]
# Searches with the method and with the best baseline, if the data has pictures
if experiment.dataset.images.has_pictures:
    compared = [runs[0], *sorted(runs[1:], key=lambda run: run.metrics["score"])[-1:]]
    retrievals = {run.config.method: experiment.retrieval(run.composer) for run in compared}
    show(run_plots.examples_figure(experiment.dataset, retrievals), "04_cases")
    report.say({"The searches": report.examples(experiment, retrievals[runs[0].config.method])})
show_links("parameters", "method", "results", "glossary")

# %% [markdown]
# ## The lesson: what should a model do with an example that looks wrong?
#
# We could drop the example, but what the model has learned from it would stay. We could push its query away from its
# target, but such a push is never finished. ConeSep instead gives the query a destination, its anchor. This is called
# **Boundary-based Targeted Unlearning** (BTU). We build BTU, join it to the rest of ConeSep, and test whether it really
# unlearns. Nothing in the lesson depends on the settings of the run above.
#
# **You will be able to** write ConeSep's whole loss, explain why its labels are soft, and measure what unlearning
# costs.
#
# **It assumes** PyTorch and lessons 00 to 03, whose parts are the faded boxes of the diagram. **It takes** about 20
# minutes to read, and a minute or two to run. **To use the sliders or the exercises, first choose *Run → Run All
# Cells*,** since a notebook that has just been opened holds no variables. A finished run is loaded, and is not trained
# again.

# %% jupyter={"source_hidden": true} tags=["hide-input"]
# The diagram
show(method_figure("BTU", "loss"), "04_overview")

# %% [markdown]
# ## 1. From the transport plan to a soft label
#
# For each of a batch's $B$ examples, the model gives three unit vectors: the query $F_c$, the target $F_t$, and the
# anchor $F_{neg}$ of lesson 02. GFQ, from lesson 01, calls each example *clean* or *noisy*, and this guess is the
# **partition**.
#
# Lesson 03 turned these into a transport problem. Each query has $2B$ destinations, which are the batch's targets and
# then its anchors. The matrix $Z$ holds each query's cosine with every destination, and the cost of a route is $1 - Z$.
# A noisy query may not go to its own target, nor a clean query to its own anchor. The **plan** $P$ spreads each query's
# mass over the open routes, so that all destinations receive the same amount.
#
# BTU now needs a label that tells each query where to go. The partition alone would give a **hard label** $Y^{\text{hard}}$, a
# row with a single 1: on the query's own target if it is clean, and on its own anchor if it is noisy. The **soft
# label** $Y$ blends this with $\bar P$, which is the plan with each row scaled to sum to 1. The plan's share of the
# blend is $\gamma = 0.7$:
#
# $$Y = \gamma \bar P + (1 - \gamma) Y^{\text{hard}}$$
#
# We try it on a made-up batch of six. The first four queries lie near their targets, and the last two are called noisy.
# Throughout, `assert_close` confirms that our code agrees with the course's library.


# %%
def soft_label(plan, clean, gamma=0.7):
    hard = torch.cat([clean.diag(), (~clean).diag()], dim=1)  # [B, 2B]
    return gamma * plan / plan.sum(1, keepdim=True) + (1 - gamma) * hard


def transport(query, target, anchor, clean, epsilon=0.05):  # lesson 03; the plan has no gradient
    Z = torch.cat([query @ target.T, query @ anchor.T], dim=1)  # [B, 2B]
    return Z, btu.transport(Z, btu.forbidden_routes(clean), epsilon).plan


torch.manual_seed(0)
clean = torch.tensor([True, True, True, True, False, False])
query, target, anchor = normalize(torch.randn(3, 6, 32), dim=2)
target = normalize(target + query * clean[:, None], dim=1)

Z, plan = transport(query, target, anchor, clean)
assert_close(soft_label(plan, clean), btu.soft_labels(plan, clean, 0.7))


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# The figure and its sliders
def draw_labels(gamma, epsilon):
    Z, plan = transport(query, target, anchor, clean, epsilon)
    return btu_plots.labels_figure(Z, btu.forbidden_routes(clean), plan, soft_label(plan, clean, gamma), clean)


explore(
    draw_labels,
    "04_soft_labels",
    gamma=ipywidgets.FloatSlider(0.7, min=0, max=1, step=0.05, description="γ"),
    epsilon=ipywidgets.FloatLogSlider(0.05, min=-2, max=0, description="ε"),
)
if UNDER_TEST:
    assert soft_label(plan, clean).max() < 0.66

# %% [markdown]
# In each matrix, a query's own target lies on the diagonal of the left half, and its own anchor on the diagonal of the
# right half. Move $\gamma$ to 0, and the soft label becomes the hard label. Raise $\varepsilon$, and the plan spreads
# almost evenly over the open routes, which amounts to ordinary *label smoothing*.
#
# Why not use the hard label? The partition makes mistakes, and a hard label would stake everything on it. The soft
# label limits the harm in two ways. First, most of it follows what the model already finds similar, so a right example
# that is called noisy can still move towards targets much like its own. Second, it puts a **cap on confidence**. A
# destination has room for only half of a query's mass, since there are two for each query. So no entry of $Y$ is much above
# $\gamma/2 + (1 - \gamma) = 0.65$. The model is never asked to be certain of an example, right or wrong.
#
# ## 2. The unlearning loss
#
# The soft label says where each query should go. The softmax of its row of $Z$, at the temperature $\tau = 0.07$, says
# where it points now. The **unlearning loss** draws the softmax towards the label, for clean and noisy queries alike:
#
# $$L_{ul} = \frac1B \sum_i \mathrm{KL}\big(Y_i \,\Vert\, \mathrm{softmax}(Z_i / \tau)\big)$$
#
# KL is the Kullback-Leibler divergence, which is the usual cross-entropy minus a constant. It is zero when the softmax
# equals the label, so the pull stops once the query has arrived.


# %%
def unlearning_loss(Z, Y, tau=0.07):
    return (torch.xlogy(Y, Y) - Y * (Z / tau).log_softmax(dim=1)).sum(1).mean()


# %% [markdown]
# ## 3. ConeSep's whole loss
#
# Lesson 02 gave the loss of the first few epochs, the *warm-up*. Once those are over, GFQ splits every batch. The
# retrieval loss $L_{robust}$ is then averaged over the clean rows only, $L_{intra}$ still holds each anchor at a right
# angle to its query, and $L_{ul}$ takes the place of $L_{inter}$:
#
# $$L_{ConeSep} = L_{robust}^{\text{clean rows}} + w\,(\zeta L_{intra} + \kappa L_{ul}), \qquad \zeta = \kappa = 0.5$$
#
# The factor $w$ is the mean probability that a query gives to its own target. **It is our addition**, which keeps the
# other terms from drowning $L_{robust}$, and `-p balance false` gives the paper's $w = 1$.


# %%
def btu_terms(query, target, anchor, clean):
    Z, plan = transport(query, target, anchor, clean)
    intra = nbl.intra_loss((query * anchor).sum(1))
    return 0.5 * intra + 0.5 * unlearning_loss(Z, soft_label(plan, clean))


def conesep_loss(query, target, anchor, clean):
    S = query @ target.T
    w = (S.detach() / 0.07).softmax(1).diagonal().mean()
    return nbl.robust_loss(S, 0.07, clean) + w * btu_terms(query, target, anchor, clean)


library = ConeSepLoss()  # for any model and training loop; it makes the partition itself
its_choice = library.verdict(query, target).clean
assert_close(conesep_loss(query, target, anchor, its_choice), library(query, target, anchor))

# %% [markdown]
# That is all of ConeSep. The anchors and the plan are used only in training, so they add nothing to the time of a
# search.
#
# ## 4. Does BTU unlearn? An experiment against gradient ascent
#
# Was all this machinery needed? The plain way to unlearn is **gradient ascent**, which raises the InfoNCE loss
# $-\log p_{ii}$ of the noisy examples instead of lowering it. Its push never ends, and the paper warns of **unlearning
# backlash**: all examples share the same weights, so the push harms clean examples too.


# %%
def ascent_term(query, target, anchor, clean):
    log_p = (query @ target.T / 0.07).log_softmax(dim=1).diagonal()  # [B]
    return 0.5 * (log_p * ~clean).mean()  # with the weight of the unlearning loss


# %% [markdown]
# We test that warning on the built-in dataset, wardrobe, with half of its examples wrong and with one seed. We warm up
# a fresh model, and say that it **remembers** an example if the query ranks its labelled target in the top 1% of all
# training targets.
#
# Five copies of the model then train for 60 more steps, all with $L_{robust}$ on the clean rows. The first adds
# nothing, and so merely drops the wrong examples. The others add gradient ascent or BTU, at the paper's full weight or
# times our $w$. In place of GFQ's guess, we tell each copy which examples are really wrong, so any harm to a clean
# example is backlash. Perfect unlearning would erase every wrong example that was remembered, and keep every clean one.


# %% jupyter={"source_hidden": true} tags=["hide-input", "nbval-ignore-output"]
# The experiment
def remembered(demo, composer, rows):
    queries = embed_queries(composer, demo.features, demo.data.triplets[rows])
    targets = embed_images(composer, demo.features.images, demo.data.triplets[:, 2])
    return target_ranks(queries, targets, rows) < len(targets) // 100


def follow(demo, start, added_loss, scaled, steps):
    """Train a copy of `start`. Return what it remembers of the wrong and the clean rows [steps, 2], and its score."""
    rows = remembered(demo, start, torch.arange(len(demo.data))).nonzero()[:, 0]
    right = demo.record.is_clean[rows]
    composer = copy.deepcopy(start).train()
    optimizer = torch.optim.AdamW(composer.parameters(), lr=5e-4, fused=True)
    torch.manual_seed(0)
    shares = [[1.0, 1.0]]
    for step in range(1, steps[-1] + 1):
        batch = demo.data.batch(torch.randperm(len(demo.data))[:128])
        query, anchor = composer.query_and_negative(batch.reference, batch.text)
        target = composer.target(batch.target)
        truth = demo.record.is_clean[batch.ids]
        S = query @ target.T
        w = nbl.match_probability(S, 0.07) if scaled else 1
        optimizer.zero_grad()
        (nbl.robust_loss(S, 0.07, truth) + w * added_loss(query, target, anchor, truth)).backward()
        optimizer.step()
        if step in steps:
            kept = remembered(demo, composer, rows).float()
            shares.append([kept[~right].mean(), kept[right].mean()])
    return torch.tensor(shares), demo.evaluate(composer).score


approaches = {  # the added loss, and whether w scales it
    "dropping": (lambda *_: 0, False),
    "ascent": (ascent_term, False),
    "BTU": (btu_terms, False),
    "ascent × w": (ascent_term, True),
    "BTU × w": (btu_terms, True),
}
if experiment.config.dataset == "wardrobe" and experiment.config.backbone == "small":  # so its features are at hand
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
    print("The experiment is repeated only in a run on wardrobe with the small backbone. Here is what it finds.")

# %% [markdown]
# **At the paper's weights, the backlash is real.** Gradient ascent erases about two thirds of the wrong examples, but
# also a third of the clean ones, and it loses about 25 points of score. BTU keeps nearly all the clean examples.
#
# **But BTU forgets no more than dropping does.** Both still remember nearly 80% of the wrong examples that they knew. So any points
# that BTU adds in a whole run can hardly come from erasing them. It may work through the cap on confidence, which this
# experiment does not test.
#
# **And the backlash is largely a matter of weight.** Scaled by $w$, gradient ascent forgets more wrong examples than
# BTU does, keeps the clean ones, and costs a point or two. Here it had a perfect partition and only 60 steps, though.
# Nothing in it says when to stop, and it would push just as hard on a right example that GFQ calls noisy.
#
# ## Exercises
#
# Choose *Run → Run All Cells* first. Then replace each `raise` with your own code and run its cell. The check prints
# "Correct." or gives you a hint.
#
# ### Exercise 1 (easy): the purity of the clean set
#
# You are given two boolean tensors of shape `[N]`. The first says which examples were called clean, and the second says
# which are truly clean. Return the *purity*, which is the share of those called clean that truly are. Then suppose that
# GFQ keeps half of the examples when 80% are wrong. What is the highest purity that it could have?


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
# Only a fifth of all examples are truly clean, so the purity cannot be above 0.2 / 0.5 = 0.4. Most of the clean set is
# then wrong, however well the fidelity ranks the examples.
#
# </details>
#
# ### Exercise 2 (medium): the gradient of the unlearning loss
#
# Without autograd, return the gradient of $L_{ul}$ with respect to $Z$, treating $Y$ as a constant. `joint` is $Z$,
# and `labels` is $Y$, whose rows sum to 1. Both have shape `[B, 2B]`, and so does the answer. Where is this gradient
# zero? Does gradient ascent have any such place?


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
# The gradient is zero when the softmax equals the label. The gradient of $\log p_{ii}$ with respect to the query's
# cosine with its target is proportional to $1 - p_{ii}$. As the example is forgotten, $p_{ii}$ falls and this gradient
# *grows*, so gradient ascent has no place to stop.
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
# that the column sums are right. What becomes of the cap on confidence from section 1?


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
# ## Summary and further reading
#
# BTU sends a suspect query towards its anchor, with a label that is soft because the partition makes mistakes. In our
# experiment it spared the clean examples, but it also erased few of the wrong ones. Lesson 05 measures what each part
# of ConeSep adds to whole runs, over several seeds. These papers are the background to this lesson:
#
# - **Labels from a transport plan.** Asano, Rupprecht and Vedaldi, *Self-labelling via simultaneous clustering and
#   representation learning*, ICLR 2020.
# - **Soft labels under noise.** Lukasik, Bhojanapalli, Menon and Kumar, *Does label smoothing mitigate label noise?*,
#   ICML 2020.

# %% jupyter={"source_hidden": true} tags=["hide-input", "nbval-ignore-output"]
# The scores, for the terminal that runs papermill
report.tell_terminal(experiment, runs)
