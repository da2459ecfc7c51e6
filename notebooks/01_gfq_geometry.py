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
# ConeSep's first module, **Geometric Fidelity Quantization** (GFQ), measures the similarity of unrelated inputs, and
# uses that level to divide every batch into clean and noisy examples. In this lesson we build GFQ in a dozen lines,
# measure how well it works, and find out where it fails.
#
# **You will be able to** explain the cone in ConeSep's name, implement GFQ, fit a mixture of two Gaussians, and compare
# two ways to select clean examples.
#
# **This lesson assumes** PyTorch and [lesson 00](00_ntc_noise.ipynb). As there, the *composer* turns a triplet's
# reference and text into a unit vector $F_c$, the query, and its target into a unit vector $F_t$. In a batch,
# $S_{ij} = s(F_{c,i}, F_{t,j})$ is the cosine of query $i$ with target $j$. [The glossary](../docs/glossary.md) lists
# every symbol. **It takes** about 35 minutes to read, and under a minute to run.
#
# **To experiment,** change `SIGMA` or `EPOCHS`, and then run all the cells below. The text describes the default
# constants and one seed.
#
# The diagram shows where GFQ stands in ConeSep. The faded boxes are the subjects of lessons 02 to 04.

# %%
import math

import ipywidgets
import pandas as pd
import torch
from torch.nn.functional import normalize
from torch.testing import assert_close

from conesep_course import UNDER_TEST
from conesep_course.exercises.gfq import check_best_purity, check_exact_boundary, check_threshold_cut
from conesep_course.plots import gfq_plots as plots
from conesep_course.plots.overview import method_figure
from conesep_course.plots.style import show
from conesep_course.plots.widgets import explore
from conesep_lib import Config, gfq, prepare
from conesep_lib.methods.baselines import infonce_by_row, low_loss_probability


def seeded(seed=0):  # each use starts afresh, so a cell gives the same result whenever it is run
    return torch.Generator().manual_seed(seed)


show(method_figure("GFQ"), "01_overview")

# %% [markdown]
# ## 1. The cone: unrelated vectors are not at right angles
#
# You might expect two unrelated vectors to have a cosine of 0. For directions that are drawn uniformly at random, that
# is nearly right. In $D$ dimensions their cosine has a mean of 0 and a standard deviation of $1/\sqrt{D}$, which is
# only 0.03 for the 960 numbers of our image features.
#
# The features of a neural network are not random directions, however. To see the difference, we load wardrobe with half
# of its triplets corrupted, pair its images at random, and compute the cosines of their backbone features. We also
# measure the angle between each image's features and the mean of them all.

# %% tags=["nbval-ignore-output"]
SIGMA = 0.5  # the share of the triplets that we corrupt
EPOCHS = 6  # fewer than the usual 20, to keep the lesson quick
assert 0.01 <= SIGMA <= 0.99, "The lesson needs both clean and wrong triplets: choose SIGMA from 0.01 to 0.99."
experiment = prepare(Config(sigma=SIGMA, epochs=EPOCHS, device="cpu"))
setting = f"wardrobe, small backbone, σ = {SIGMA}, one seed"  # for the figures' titles
N = len(experiment.data)
everything = experiment.data.batch(torch.arange(N))  # backbone features of all N references, texts and targets


def unrelated_cosines(first, second):
    """Pair the rows of two sets of vectors at random."""
    shuffled = second[torch.randperm(len(second), generator=seeded(1))]
    return (normalize(first, dim=1) * normalize(shuffled, dim=1)).sum(1)


images = everything.target  # [N, 960]
vectors = {"random directions": torch.randn(images.shape, generator=seeded()), "image features": images}
unrelated = {name: unrelated_cosines(each, each) for name, each in vectors.items()}
axis = normalize(images.mean(0), dim=0)
angles = {name: (normalize(each, dim=1) @ axis).acos() for name, each in vectors.items()}
show(plots.cone_figure(angles, unrelated), "01_cones")

# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Checks on the text below
if UNDER_TEST:
    assert 0.72 < unrelated["image features"].mean() < 0.84 and images.min() >= 0
    assert 25 < angles["image features"].mean().rad2deg() < 33
    assert abs(unrelated["random directions"].mean()) < 0.005
    assert_close(unrelated["random directions"].std().item(), 960**-0.5, rtol=0.05, atol=0)

# %% [markdown]
# On the left, each line is one vector, drawn at its true angle from the mean of the features. Random directions lie at
# right angles to that mean. The features all lie about 30° from it, so they fill a narrow **cone**, whose *axis* is the
# mean. They have so much in common because they come out of a ReLU, which leaves no coordinate negative, and because
# all our images show one garment on a white background. The right panel shows the consequence: two unrelated garments
# have a cosine near 0.8.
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
# That is how we read the name ConeSep: it *separates* clean triplets from wrong ones by measuring against the *cone* in
# which unrelated inputs lie.
#
# ## 2. GFQ, step by step
#
# ### Step 1: estimate a boundary from random triplets
#
# GFQ builds **random triplets**, which cannot mean anything. The text is any text from the batch, and the reference and
# the target are images that do not exist. We never draw their pixels. The composer sees only features, so we draw the
# features directly, and we place them in the same cone as those of real images.
#
# Let $\mu$ and $d$ hold the mean and the standard deviation of each feature over the batch's targets. A random image's
# features are then
#
# $$
# f = \mu + d \odot z, \qquad z \sim \mathcal{N}(0, I),
# $$
#
# where $\odot$ multiplies element by element, and each entry of $z$ is drawn from a standard Gaussian.


# %%
def random_features(real, count, generator):  # [n, features] gives [count, features]
    z = torch.randn(count, real.shape[1], generator=generator)
    return real.mean(0) + real.std(0, correction=0) * z


# Throughout, assert_close confirms that our code agrees with the course's library or with a formula.
assert_close(random_features(images[:128], 8, seeded()), gfq.random_features(images[:128], 8, "gaussian", seeded()))

# %% [markdown]
# We pass $K$ random triplets through the model and average their similarities. The paper uses $K = 4$. This average is
# the **boundary** $\mathbb{B}$, which is GFQ's estimate of the chance level:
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
def fidelity(similarity, level):  # S_ii [n], and the boundary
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
# The partition has one setting, $\omega = 0.5$, which controls how strict GFQ is. The paper keeps a triplet when
# $\mathcal{F}_i \ge \omega$. But fidelity never exceeds 0.25, so this rule, read literally, would keep nothing. The
# threshold needs a scale, and we take the mean fidelity of the batch's $n$ triplets. Triplet $i$ is kept when
#
# $$
# \mathcal{F}_i \ge \omega \cdot \frac{1}{n} \sum_j \mathcal{F}_j .
# $$
#
# We call this **the threshold**, and the library calls it `partition="mean"`. If every fidelity is 0, GFQ has no reason
# to prefer any triplet, and the threshold keeps them all.
#
# The authors' code reads $\omega$ in another way, as a **fixed share** of the batch (`partition="share"`). It calls the
# $\lfloor \omega n \rfloor$ triplets of lowest fidelity noisy, and keeps the rest. We write both rules, and try them on
# a made-up batch of ten triplets, most of which lie well above the boundary.


# %%
def threshold(scores, omega):
    return scores >= omega * scores.mean()


def fixed_share(scores, omega):
    shuffled = torch.randperm(len(scores), generator=seeded())  # so that ties fall at random
    # One argsort lists the triplets from lowest to highest; a second turns that list into ranks.
    rank = shuffled[scores[shuffled].argsort(stable=True)].argsort()
    return rank >= math.floor(omega * len(scores))


toy_fidelity = fidelity(torch.tensor([-0.1, 0.2, 0.3, 0.55, 0.6, 0.65, 0.7, 0.75, 0.85, 0.95]), 0.1)
for scores in (toy_fidelity, fidelity(every_cosine, 0.1), torch.zeros(8)):
    for omega in (0.25, 0.5, 1.0):
        assert_close(threshold(scores, omega), gfq.partition(scores, omega, "mean"))
        assert_close(fixed_share(scores, omega), gfq.partition(scores, omega, "share", seeded()))

rules = {"threshold": threshold, "fixed share": fixed_share}
toy_kept = {name: rule(toy_fidelity, 0.5) for name, rule in rules.items()}
heights = torch.linspace(0, 1, 201)
show(
    plots.fidelity_and_rules(
        "A threshold adapts to the batch; a fixed share does not", heights, fidelity(heights, 0), toy_fidelity, toy_kept
    ),
    "01_fidelity",
)

# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Checks on the text below
if UNDER_TEST:
    assert toy_kept["threshold"].sum() == 7 and toy_kept["fixed share"].sum() == 5

# %% [markdown]
# The left panel shows the fidelity curve. The right panel shows the ten fidelities, with a dashed line at half of their
# mean. The threshold keeps the seven triplets that reach this line. The fixed share keeps five, as it would however
# good the batch was.
#
# ## 3. GFQ on a trained model
#
# Now we apply GFQ to a real model, which we train with ConeSep. The first three epochs are a **warm-up**, in which the
# model trains on all triplets, because an untrained model cannot judge them yet. After the warm-up, GFQ partitions
# every batch. The model learns to retrieve from the triplets that GFQ keeps, and it *unlearns* the others, which means
# that it moves their queries away from their targets. Lessons 02 to 04 explain how; here we only need the trained
# model. We take all measurements with dropout switched off.
#
# We also need a way to run GFQ over the whole training set. The function `select` does so batch by batch, with a fresh
# boundary from four random triplets for each batch, just as training does.

# %% tags=["nbval-ignore-output"]
batches = torch.randperm(N, generator=seeded()).tensor_split(N // 128)  # a little over 128 in each


@torch.no_grad()
def embed(composer, reference, text, target):
    """Return Fc and Ft, each [count, D]."""
    return composer.query(reference, text), composer.target(target)


def select(composer, data, similarity, rule):
    """Say which triplets GFQ keeps, given their S_ii: [N] gives [N]."""
    kept = torch.empty(N, dtype=torch.bool)
    generator = seeded()
    for ids in batches:
        batch = data.batch(ids)
        reference, target = random_features(batch.target, 2 * 4, generator).chunk(2)
        level = boundary(*embed(composer, reference, batch.text[:4], target))
        kept[ids] = rule(fidelity(similarity[ids], level), 0.5)
    return kept


model = experiment.trainer().fit().composer
Fc, Ft = embed(model, everything.reference, everything.text, everything.target)
similarity = (Fc * Ft).sum(1)  # S_ii of every training triplet

random_pairs = random_features(images, 2 * 1024, seeded()).chunk(2)  # 1,024 references and as many targets
random_texts = everything.text[torch.randperm(N, generator=seeded())[:1024]]
level = boundary(*embed(model, random_pairs[0], random_texts, random_pairs[1])).item()
print(f"The chance level is {Fc.mean(0) @ Ft.mean(0):.2f}, and the boundary from 1,024 random triplets is {level:.2f}.")

# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Checks on the text below
if UNDER_TEST:
    assert abs(level - experiment.trainer().method.boundary(model, everything, 1024)) < 0.04  # as in training
    assert abs(level - Fc.mean(0) @ Ft.mean(0)) < 0.12 and abs(level) < 0.2
    means = {name: similarity[experiment.record.of_kind(name)].mean() for name in ("reference", "text", "target")}
    assert abs(means["target"] - level) < 0.15 and min(means["reference"], means["text"]) > level + 0.2
    assert similarity[experiment.record.is_clean].mean() > max(means.values()) + 0.2

# %% [markdown]
# The boundary lies close to the chance level, as we hoped. For this model both are near 0, so the similarity of 0.2 from
# our opening question is a little above chance.
#
# ### Try it: move the boundary and ω
#
# The figure below shows one batch. Each dot is a triplet, placed by its similarity and its true kind, and a filled dot
# is a triplet that GFQ keeps.

# %%
ids = batches[0]


def draw(level, omega, rule):
    kept = rules[rule](fidelity(similarity[ids], level), omega)
    return plots.batch_figure(experiment.record.kind[ids], similarity[ids], level, kept, f"one batch of {setting}")


explore(
    draw,
    "01_explore",
    level=ipywidgets.FloatSlider(level, min=-0.9, max=0.9, step=0.02, description="boundary 𝔹"),
    omega=ipywidgets.FloatSlider(0.5, min=0, max=1, step=0.05, description="ω"),
    rule=ipywidgets.Dropdown(options=list(rules), description="rule"),
)

# %% [markdown]
# The clean triplets lie far above the boundary. Those with a wrong target lie around it, since neither the reference
# nor the text has anything to do with the new target. A wrong reference or a wrong text does less damage, because the
# other part of the query still fits the target. These triplets lie in between, and GFQ keeps many of them.
#
# Try these two experiments:
#
# 1. Raise the boundary step by step. The threshold grows stricter, and drops first the wrong triplets and then the
#    clean ones. What happens once the boundary lies above every triplet?
# 2. Switch to the fixed share, and raise the boundary again. Nothing changes until the boundary passes the batch's
#    median, because this rule uses only the order of the triplets. After that, more than half of them tie at a fidelity
#    of 0, and the rule has to choose among those at random.
#
# ## 4. The usual alternative: a mixture of two Gaussians
#
# Before we judge GFQ, we need something to compare it with. The usual way to find wrong examples is **small-loss
# selection**. As lesson 00 showed, clean triplets tend to have the smaller InfoNCE losses, but we must still decide
# where "small" ends.
#
# Suppose that the $N$ losses $\ell_i$ come from two Gaussians, a low one for the clean triplets and a high one for the
# wrong ones. Such a model is called a **mixture**. Gaussian $k$ has a share $\pi_k$ of the triplets, a mean $m_k$ and a
# variance $v_k$. If we knew those numbers, Bayes' rule would give the probability $q_{ik}$ that loss $i$ came from
# Gaussian $k$: it is proportional to $\pi_k$ times that Gaussian's density at $\ell_i$. If we knew the probabilities
# instead, we could compute the numbers as weighted averages:
#
# $$
# \pi_k = \frac{1}{N} \sum_i q_{ik}, \qquad m_k = \frac{\sum_i q_{ik} \ell_i}{\sum_i q_{ik}}, \qquad v_k = \frac{\sum_i
# q_{ik} (\ell_i - m_k)^2}{\sum_i q_{ik}}
# $$
#
# We know neither, so we start from a guess and do the two calculations in turn. This is called
# **expectation-maximisation** (EM). The first calculation is its E step, and the second its M step.


# %% tags=["nbval-ignore-output"]
def log_densities(values, share, mean, variance):  # of each Gaussian, times its share: [N] gives [N, 2]
    return share.log() + torch.distributions.Normal(mean, variance.sqrt()).log_prob(values[:, None])


def fit_mixture(values):
    share, mean, variance = torch.full((2,), 0.5), torch.stack([values.min(), values.max()]), values.var().repeat(2)
    for _ in range(30):
        q = log_densities(values, share, mean, variance).softmax(1)  # the E step
        share = q.mean(0)  # the M step
        mean = values @ q / q.sum(0)
        variance = (q * (values[:, None] - mean) ** 2).sum(0) / q.sum(0)
    return share, mean, variance


def losses_of(queries, targets):  # each triplet's InfoNCE loss within its batch: [N]
    losses = torch.empty(N)
    for rows in batches:
        losses[rows] = infonce_by_row(queries[rows] @ targets[rows].T, experiment.config.tau)
    return losses


losses = losses_of(Fc, Ft)
mixture = fit_mixture(losses)
grid = torch.linspace(0, losses.max(), 400)
densities = log_densities(grid, *mixture).exp()
show(plots.mixture_figure(losses, experiment.record.is_clean, grid, densities, setting), "01_mixture")


# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Checks on the text below
if UNDER_TEST:
    from sklearn.mixture import GaussianMixture

    converged = GaussianMixture(2, tol=1e-8, max_iter=500, random_state=0).fit(losses.double()[:, None])
    assert_close(mixture[1].tolist(), sorted(converged.means_[:, 0].tolist()), atol=0.02, rtol=0)
    assert abs(mixture[0][0] - (1 - SIGMA)) < 0.08

# %% [markdown]
# EM is never told the colours of the bars, nor $\sigma$. Yet the low Gaussian settles on the clean triplets, and takes
# about half of the data. Small-loss selection keeps the triplets that more probably belong to this Gaussian. From here
# on we use the library's version, `low_loss_probability`, which also keeps the Gaussians from becoming very narrow.
#
# ## 5. How good is the partition?
#
# Because we added the noise ourselves, we know which triplets are clean, and we can evaluate a partition with two
# numbers.
#
# - **Purity** is the share of the kept triplets that are truly clean. Keeping triplets at random gives a purity of
#   $1 - \sigma$.
# - **Retention** is the share of the truly clean triplets that are kept.
#
# In practice nobody tells us how much of the data is wrong, or in what way. So we train on three training sets: one
# with no noise, one with the mixed noise that we have used so far, and one with the hard noise of lesson 00. GFQ's two
# rules and small-loss selection then judge each trained model.


# %% tags=["nbval-ignore-output"]
def partitions(composer, data):
    """Say which triplets [N] each of the three rules keeps."""
    whole = data.batch(torch.arange(N))
    queries, targets = embed(composer, whole.reference, whole.text, whole.target)
    kept = {f"GFQ, {name}": select(composer, data, (queries * targets).sum(1), rule) for name, rule in rules.items()}
    return kept | {"small loss": low_loss_probability(losses_of(queries, targets)) > 0.5}


runs = {
    "no noise": experiment.replace(sigma=0),
    "mixed noise": experiment,
    "hard noise": experiment.replace(noise="hard"),
}
kept = {}
quality = {}
for name, run in runs.items():
    kept[name] = partitions(model if run is experiment else run.trainer().fit().composer, run.data)
    for by, mask in kept[name].items():
        truth = run.record.is_clean
        quality[name, by] = {
            "purity": truth[mask].float().mean().item(),
            "retention": mask[truth].float().mean().item(),
        }
table = pd.DataFrame(quality).T
print(table.round(2))

kinds = {name: run.record.kind for name, run in runs.items()}
show(
    plots.kept_sets(f"The threshold keeps nearly every clean triplet, and many wrong ones\n{setting}", kinds, kept),
    "01_purity",
)

# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Checks on the text below
if UNDER_TEST:
    purity, retention = table["purity"].unstack(), table["retention"].unstack()
    assert (retention["GFQ, threshold"] > 0.95).all() and abs(retention["GFQ, fixed share"]["no noise"] - 0.5) < 0.01
    assert 0.8 < retention["small loss"]["no noise"] < retention["GFQ, threshold"]["no noise"]
    assert 0.62 < purity["GFQ, threshold"]["mixed noise"] < 0.77 < purity["small loss"]["mixed noise"]
    assert purity["GFQ, fixed share"]["mixed noise"] > 0.82
    assert (purity.loc["hard noise"] < purity.loc["mixed noise"] - 0.05).all()
    assert purity.loc["hard noise"].idxmax() == "GFQ, fixed share"
    assert purity["GFQ, threshold"]["hard noise"] < min(0.6, purity["small loss"]["hard noise"])

# %% [markdown]
# Each bar is the set of triplets that one rule keeps, coloured by what those triplets really are. The dotted line marks
# how many clean triplets there are in all.
#
# **With no noise,** the threshold keeps almost everything, because the fidelities are all close to their mean. The
# fixed share calls half of the triplets noisy although none is wrong, and ConeSep would go on to unlearn them. That is
# why the threshold is our default. Small-loss selection gives up a few triplets, since it always fits two groups.
#
# **Under mixed noise,** the threshold again keeps nearly every clean triplet, but only about 70% of what it keeps is
# clean. It removes most of the wrong targets, and lets through many wrong references and wrong texts. The other two
# rules keep purer sets. The fixed share has an unfair advantage here, however: it is told to drop half of the triplets,
# and half happen to be wrong. Exercise 1 asks what it can do when its guess is wrong.
#
# **Under hard noise,** every rule does worse, and the threshold keeps most of the wrong triplets. Two similar images
# make $S_{ii}$ large whatever the text says, so these triplets lie far above the boundary.
#
# The paper reports that GFQ keeps a purer set than a method built on small-loss selection, above all under hard noise.
# We find that only for the fixed share, which keeps a smaller set, and not for the threshold. Our test is much narrower
# than the paper's: the model is small, it has trained for a few epochs, and it was trained with the threshold whichever
# rule then judges it. Still, we should not expect a great advantage, because GFQ and the loss rank triplets by nearly
# the same quantity. GFQ ranks by $S_{ii}$, and the loss ranks by how $S_{ii}$ compares with the rest of its row.
#
# So **the set that GFQ calls clean is far from pure**. ConeSep copes with this in two ways. Its retrieval loss tolerates
# wrong triplets ([lesson 02](02_nbl_negative_composition.ipynb)), and it softens the partition before it unlearns
# anything ([lesson 04](04_train.ipynb)).
#
# ## 6. Why not images of random pixels?
#
# There is a more obvious way to make a meaningless image: draw every pixel at random, which looks like television
# static, and pass the result through the backbone. The authors' code does this. The library keeps the features of a
# pool of such images, so we can try them.
#
# We measure both boundaries for two models. The first is our trained composer. The second goes by **likeness alone**:
# it ignores the text, and uses the reference's centred features as the query. This is a rough stand-in for a pretrained
# model at the start of training, which already knows what looks alike, but has not yet learned to follow the text.

# %% tags=["nbval-ignore-output"]
static = experiment.features.noise[torch.arange(len(experiment.features.noise))]  # [128, 960]
static_pairs = static[torch.randint(len(static), (2, 1024), generator=seeded())]
sources = {"random features": random_pairs, "random pixels": static_pairs}


def by_likeness(reference, text, target):
    return normalize(reference - images.mean(0), dim=1), normalize(target - images.mean(0), dim=1)


def by_composer(reference, text, target):
    return embed(model, reference, text, target)


matching = {}
levels = {}
for heading, embedding in (("The trained composer", by_composer), ("Likeness alone", by_likeness)):
    matching[heading] = torch.mul(*embedding(everything.reference, everything.text, everything.target)).sum(1)
    levels[heading] = {
        source: boundary(*embedding(references, random_texts, targets)).item()
        for source, (references, targets) in sources.items()
    }
    print(heading)
    for source, height in levels[heading].items():
        chosen = threshold(fidelity(matching[heading], height), 0.5)
        purity_here = experiment.record.is_clean[chosen].float().mean()
        print(f"  {source:15}  boundary {height:5.2f}, keeps {chosen.sum():4} triplets, purity {purity_here:.2f}")

# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Checks on the text below
if UNDER_TEST:
    trained_levels, likeness_levels = levels.values()
    assert abs(likeness_levels["random features"]) < 0.05 and likeness_levels["random pixels"] > 0.9
    assert (matching["Likeness alone"] < likeness_levels["random pixels"]).float().mean() > 0.99
    assert trained_levels["random features"] + 0.08 < trained_levels["random pixels"] < 0.5
    loose, strict = (threshold(fidelity(similarity, height), 0.5) for height in trained_levels.values())
    assert experiment.record.is_clean[strict].float().mean() > experiment.record.is_clean[loose].float().mean()

# %% [markdown]
# Two images of static have nothing in common pixel by pixel. But the backbone describes *what an image looks like*, and
# all static looks the same. A model that goes by likeness therefore takes a random triplet for a nearly perfect match.
# Its boundary of 0.96 lies above nearly all the real triplets, which then have a fidelity of 0. Random features differ
# from one another as much as real images do, so their boundary stays near 0 for both models.
#
# Static fools the trained composer far less. Its boundary is still too high, which even gives a purer set here, because
# a higher boundary makes the threshold stricter. We cannot rely on that luck. **A boundary should measure unrelated
# inputs, whereas two images of static are look-alikes.** [Lesson 05](05_benchmark.ipynb) trains with each kind of
# boundary, and compares the scores.
#
# ## Exercises
#
# Run all the cells above first. Then replace each `raise` with your own code and run its cell. The check prints
# "Correct." or gives you a hint.
#
# ### Exercise 1 (easy): the highest purity that a fixed share can reach
#
# Under mixed noise, $\sigma$ and $\omega$ were both 0.5, which is the best case for a fixed share. Suppose that fidelity
# were perfect, so that it ranked every clean triplet above every wrong one. What purity would the fixed share reach?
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
# Random triplets are one way to estimate the chance level. Another is to use the batch's own mismatched pairs. Given
# `queries` and `targets`, each of shape `[N, D]`, return the mean of $S_{ij}$ over all pairs with $i \ne j$. Do this
# without building the $N \times N$ matrix.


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
# from a training batch, and it varies far less than a mean of four samples. The library's `ConeSepLoss` uses it
# when you give it no boundary.
#
# </details>
#
# ### Exercise 3 (hard): the similarity at which the threshold cuts
#
# Fidelity rises with similarity, so the threshold keeps exactly those triplets whose similarity reaches some value,
# which we call the *cut*. Find the cut in closed form. You are given a batch's `similarity` as a tensor of shape `[n]`,
# the boundary `level`, and $0 \lt \omega \le 1$. At least one triplet lies above the boundary.


# %%
def threshold_cut(similarity, level, omega):
    raise NotImplementedError


check_threshold_cut(threshold_cut)

# %% [markdown]
# <details><summary>Solution</summary>
#
# ```python
# def threshold_cut(similarity, level, omega):
#     y = (similarity - level).clamp(0, 0.5**0.5) ** 2
#     needed = omega * (y * (1 - y)).mean()
#     return level + ((1 - (1 - 4 * needed).sqrt()) / 2).sqrt()
# ```
#
# Write $y = x^2$, and let $\bar{\mathcal{F}}$ be the mean fidelity. The cut lies where
# $y(1 - y) = \omega \bar{\mathcal{F}}$. This is a quadratic equation in $y$, and we want the smaller root, which is on
# the rising side of the curve.
#
# The mean fidelity is at most 0.25. So with $\omega = 0.5$, the cut is never more than 0.38 above the boundary, however
# well the clean triplets match. That is why the threshold lets so many wrong triplets through.
#
# </details>
#
# ## Summary
#
# - Random directions are nearly orthogonal, but learned features fill cones. The chance level of the similarity is the
#   dot product of the cones' axes, and it moves as the model trains.
# - GFQ estimates a boundary from $K$ random triplets, gives each triplet a fidelity according to its height above the
#   boundary, and keeps the triplets whose fidelity is at least $\omega$ times the batch's mean.
# - This threshold keeps nearly all clean triplets, where a fixed share throws half of a clean dataset away. In return
#   it keeps more wrong triplets than a mixture fitted to the losses does, and most hard noise.
# - To the backbone, all images of random pixels look alike. So we draw the random images as features.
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
# - **The mixture over the losses.** Li, Socher and Hoi, *DivideMix: Learning with Noisy Labels as Semi-supervised
#   Learning*, ICLR 2020.
