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
# # 08 · Which part is wrong? From TME to our extension
#
# **The question.** A triplet has three **parts**: a reference image, a text and a target image. When one part is wrong, the other two
# still belong together, and we call them a **true pair**. If the reference is wrong, for example, the text still describes the target. A method
# that only sorts triplets into clean and noisy throws that true pair away. Can we tell *which* part is wrong, and learn from the other two?
#
# **You will be able to** write the losses of TME, fit a Gaussian mixture that names a triplet's wrong part and estimates how
# much of a dataset is wrong, and say where such a model fails.
#
# Section 1 builds TME (CVPR 2025), the method that ConeSep sets out to beat. The other sections build `conesep_plus`, which is **this
# project's own extension** and no part of either paper.
#
# **It assumes** the loss $L_{robust}$ of lesson [02](02_nbl_negative_composition.ipynb), the rule for comparing results of lesson
# [05](05_benchmark.ipynb), and the Gaussian mixture of lesson [07](07_image_text_pairs.ipynb). You should also know covariance matrices and
# singular values. The [glossary](../docs/glossary.md) lists the notation. **It takes** about 40 minutes to read, and under a minute to run.
#
# We work on **wardrobe**, the course's built-in dataset of dyed garments, with features from **`small`**, a frozen backbone made of
# ResNet-18 and MiniLM. A share σ = 0.8 of the training triplets is made wrong by shuffling: each of them gets one part from another triplet.
#
# If you change a constant such as `SIGMA`, some results will still come from its old value. A cell that needs such a result prints an
# "Out of date" note, which names the cells to run again.

# %%
import ipywidgets
import torch
from torch.testing import assert_close

from conesep_course import UNDER_TEST
from conesep_course.exercises.studies import check_chance_strength, check_shrinkage, check_without_links
from conesep_course.plots import study_plots as plots
from conesep_course.plots.pictures import triplet_figure
from conesep_course.plots.style import show
from conesep_course.plots.widgets import explore
from conesep_course.studies.plans import PLUS_ABLATIONS
from conesep_course.studies.published import published
from conesep_lib import Config, prepare
from conesep_lib.methods import links
from conesep_lib.nbl import robust_loss
from conesep_lib.similarity import cosines
from conesep_lib.studies.tables import rows

# %% tags=["nbval-ignore-output"]
SIGMA = 0.8  # a third each of wrong references, wrong texts and wrong targets
experiment = prepare(Config(sigma=SIGMA, device="cpu"))
data, tau, count = experiment.data, experiment.config.tau, len(experiment.data)  # count is N
kind = experiment.record.kind  # [N] 0 if clean, or 1, 2 or 3 for the wrong part; used only to mark our answers

# %% [markdown]
# ## 1. TME: queries that leave one part out
#
# TME begins with an idea from lesson 07: triplets with a small loss are probably clean. At each epoch it fits a mixture of two Gaussians to
# the triplets' losses, and calls the triplets of the lower Gaussian its **clean set**. It trains on those with $L_{robust}$. That loss pushes each
# query away from the other targets in its batch. It pulls the query towards its own target only indirectly, through the softmax, and that pull is weak
# when the target fits badly.
#
# TME's new idea is to add queries that *leave out* one part, because a wrong part cannot mislead a query that never sees it.
#
# We write $r$, $t$ and $y$ for the vectors of a triplet's reference, text and target. We write $f$ for the **composer**, the network that turns a
# reference and a text into a **query**, the vector that we search with.
#
# **A query without the text.** The text should say whatever turns the reference into the target. So TME learns a linear map $W$ from the
# difference of the two images to a **pseudo-text** $\tilde t$, a vector that takes the text's place in the query. The pseudo-text is computed
# from the triplet's own two images, so it describes their difference even if the triplet is wrong. This query can therefore train on *every*
# triplet. On the clean set, a squared error keeps the pseudo-text close to the real text.
#
# **A query without the reference.** A learned vector $P$, the **prompt**, takes the reference's place. The text must then find the
# target by itself.
#
# The whole loss has four terms. The first three apply $L_{robust}$ to the ordinary query, to the query without the text, and to the query without the
# reference. The fourth is the squared error. The words "clean" and "all" say which triplets each term uses.
#
# $$L = L_{robust}^{clean}\big(f(r, t)\big) + 0.2\, L_{robust}^{all}\big(f(r, \tilde t)\big) + L_{robust}^{clean}\big(f(P, t)\big)
# + \lVert \tilde t - t \rVert^2_{clean}, \qquad \tilde t = W(y - r)$$
#
# The next cell computes the four terms, and checks them against the library's TME. In the code, the map $W$ is called `to_words`. (The letter `W` in
# the comment on shapes is unrelated: it is the length of a text's vector.) The code also divides the squared error by the texts' mean square, so that
# their scale does not matter.


# %%
def tme_terms(composer, batch, clean, to_words, prompt):
    target, words = composer.target(batch.target), composer.embed_text(batch.text)  # [B, D] and [B, 1, W]
    pseudo_words = to_words(target - composer.target(batch.reference))[:, None]

    def aligned(reference, words, rows):
        return robust_loss(cosines(composer.compose(reference, words)[:, 0], target), tau, rows)

    error = (pseudo_words - words.detach()).square().mean((1, 2)) / words.detach().square().mean()  # relative
    return {
        "robust": aligned(batch.reference, words, clean),
        "pseudo_text": 0.2 * aligned(batch.reference, pseudo_words, None),
        "text_error": error[clean].mean(),
        "prompted": aligned(prompt.expand_as(batch.reference), words, clean),
    }


tme = experiment.replace(method="tme", warmup_epochs=0).trainer()
tme.model.eval()  # no dropout, so that both sides see the same numbers
tme.method.clean[::2] = False  # any clean set will do for a check
some = data.batch(torch.arange(128))
ours = tme_terms(tme.composer, some, tme.method.clean[:128], tme.method.to_words, tme.method.reference_prompt)
assert_close(ours, tme.method(tme.composer, some), atol=1e-4, rtol=1e-3)

# %% [markdown]
# TME thus has two ideas: the clean set, and the extra queries. How much does each contribute? We look up the stored runs of lesson 05, on
# wardrobe at σ = 0.8. As in that lesson, brackets hold the gap between two scores with its 95% interval.
#
# - $L_{robust}$ on all the triplets (`robust`) scores 44.3<!-- runs("robust", "wardrobe", sigma=0.8) -->.
# - Training on the clean set alone (`small_loss`) raises that to 47.5<!-- runs("small_loss", "wardrobe", sigma=0.8) --> (+3.2 ± 3.0<!-- lead("small_loss", "robust", "wardrobe", sigma=0.8) -->).
# - Adding the two extra queries (`tme`) raises it again, to 50.4<!-- runs("tme", "wardrobe", sigma=0.8) --> (+3.4 ± 1.9<!-- lead("tme", "small_loss", "wardrobe", sigma=0.8) -->).
# - The `oracle`, which is told which triplets are clean, scores 60.5<!-- runs("oracle", "wardrobe", sigma=0.8) -->, far higher still (+9.7 ± 2.1<!-- lead("oracle", "tme", "wardrobe", sigma=0.8) -->).
#
# So both ideas work, and there is room to improve. Two things hold TME back. First, the network that judges the triplets has also
# trained on them, so a wrong triplet that it has memorised looks clean. Second, TME never learns *which* part is wrong. Take a triplet whose reference
# is wrong. The query without the reference could still learn from that triplet's text and target. But TME cannot pick out such triplets, so it uses
# that query only on its clean set.
#
# In sections 2 to 4 we build a **judge** of triplets that addresses both problems. It is too simple to memorise much, and it names the wrong part.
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
# *Between* two parts, clean data is still correlated. For example, the text "is red" goes with a red target. Let $x_i$ and $y_i$ be any two
# whitened parts of triplet $i$, such as its text and its target. (So in this section $y$ need not be the target.) Let $N$ be the number of triplets.
# The **cross-covariance** matrix $C_{xy}$
# holds the correlation of every component of $x$ with every component of $y$.
#
# The singular value decomposition finds the directions in which the two parts are correlated. Each column of $U$ is a direction for $x$, and the same
# column of $V$ is the matching direction for $y$. Project each part onto its direction, and you get two numbers for each triplet. The singular value
# $\lambda$ is the correlation between those two numbers, which we call the direction's **strength**. These strengths are known as **canonical
# correlations**.
#
# $$C_{xy} = \frac1N \sum_i x_i y_i^\top = U \,\mathrm{diag}(\lambda)\, V^\top$$
#
# What does noise do to this matrix? Call a pair of parts **broken** if one of the two was shuffled. The parts of a broken pair are unrelated, so
# on average they add nothing to the sum, though they still count in $N$. Noise therefore multiplies $C_{xy}$ by a factor under 1 (exercise 1).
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
# while a wrong reference does not. So a share of two thirds of σ is broken, and at σ = 0.8 about half of the pairs are left unbroken. That is why the
# orange line starts at about
# half the height of the blue one.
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
# $$\hat C_{xy} = U \,\mathrm{diag}\Big(\sqrt{[\lambda^2 - c^2]_+}\Big)\, V^\top$$
#
# Statisticians call such a cure **shrinkage**, hence the name `shrunk` below. So the strengths shrink twice, for different reasons: noise weakens the
# real correlations, and we then cut the strengths further to remove the accidental ones.
# The library calls the estimate $\hat C_{xy}$ a **link** between two parts.


# %%
def shrunk(x, y):
    u, values, vt = torch.linalg.svd(cross_covariance(x, y), full_matrices=False)
    by_chance = (x.shape[1] ** 0.5 + y.shape[1] ** 0.5) / len(x) ** 0.5
    return u @ torch.diag((values**2 - by_chance**2).relu().sqrt()) @ vt


assert_close(shrunk(*parts[1:]), links.link(*parts[1:], torch.ones(count)), atol=2e-3, rtol=0)

# %% [markdown]
# ## 3. A Gaussian for each kind of triplet
#
# There are four **kinds** of triplet: it is clean, or its reference, its text or its target is wrong. Each kind is a hypothesis about a given
# triplet. We now describe each hypothesis by a Gaussian distribution, so that we can ask which one explains the triplet best.
#
# Join a triplet's three whitened parts into one vector $z$. We model clean triplets as a Gaussian with mean 0 and covariance matrix
# $\Sigma_{clean}$. (This capital Σ has nothing to do with the share σ.) The matrix is a 3 × 3 grid of blocks, one for each pair of parts. Thanks to
# whitening, the blocks on its diagonal are identity matrices. The other blocks are the links of section 2, which we now write without their hats.
#
# A triplet with a wrong reference follows the same distribution, except that its reference is independent of its other two parts. In a
# Gaussian, independent means uncorrelated. So we get its covariance by setting the reference's cross-covariances to zero:
#
# $$\Sigma_{clean} = \begin{pmatrix} I & C_{rt} & C_{ry} \\ C_{tr} & I & C_{ty} \\ C_{yr} & C_{yt} & I \end{pmatrix}
# \qquad \Sigma_{reference} = \begin{pmatrix} I & 0 & 0 \\ 0 & I & C_{ty} \\ 0 & C_{yt} & I \end{pmatrix}$$
#
# The covariances for a wrong text and a wrong target are made in the same way, so the three kinds of noise need no parameters of their own.
# The links are estimated separately, so the matrix that they form might have a negative eigenvalue. A Gaussian's covariance must have only positive
# eigenvalues. The code therefore replaces every eigenvalue that is under 0.1 with 0.1.
#
# The **evidence** $E_k$ for hypothesis $k$ is the likelihood of $z$ under that hypothesis's Gaussian. Up to a constant, its logarithm is
#
# $$\log E_k = -\tfrac12 z^\top \Sigma_k^{-1} z - \tfrac12 \log\det \Sigma_k$$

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
# So we start with equal shares, and apply the two equations in turn. This is the expectation-maximisation (EM) of lesson 07, with only the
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
# In the first figure, which comes from one seed, each correction moves the estimate towards the true σ. The top bar has neither correction. Its
# estimate is far too small, which means that the judge takes most triplets for clean.
#
# In the second figure, each panel holds the triplets of one true kind. Its four bars are the mean posteriors that the judge gives those triplets, and
# the right answer has the tallest bar in every panel. The judge names the right kind for most triplets, whereas
# guessing would be right one time in four. We have not trained any network to get here.
#
# ## 5. Repairing a wrong text by borrowing another
#
# When the text is wrong, the two images are still a true pair, and only need a text that describes their difference. TME makes up a
# pseudo-text for them. Our Gaussian allows something more direct: we can ask which *real* text in the training set would fit, and borrow it.
#
# To try the text $t_j$ of triplet $j$ on triplet $i$, we put it between triplet $i$'s two images, and call the joined vector $z_{ij}$. We
# could measure the fit by the text's likelihood given the images, but a very ordinary text has a high likelihood whatever the images are, and would be
# chosen too often. So we ask how much *likelier*
# the text becomes once we have seen the images: $\log p(t_j \mid \text{images}) - \log p(t_j)$.
#
# Our clean Gaussian gives the first term. A whitened text is modelled as a standard Gaussian, so subtracting $\log p(t_j)$ adds
# $\tfrac12 t_j^\top t_j$. Leaving out the terms that are the same for every $j$, the fit is
#
# $$\text{fit}_{ij} = -\tfrac12 z_{ij}^\top \Sigma_{clean}^{-1} z_{ij} + \tfrac12 t_j^\top t_j$$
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
# After shuffling, a triplet's original text is still in the training set, attached to another triplet. We make no attempt to find it. That trick would
# fail on real data, where nobody ever wrote the correct text for a wrong triplet.
#
# ## 6. The whole method: conesep_plus
#
# We can now assemble the method. `conesep_plus` applies $L_{robust}$ to three versions of each triplet, and gives each version a weight. The
# weights use three quantities:
#
# - $b_{clean}$, $b_{reference}$ and $b_{text}$ are the judge's posteriors for this triplet, written without the index $i$.
# - $\pi_{clean}$ is the judge's estimate of the share of clean triplets in the whole dataset.
# - $m$ is 1 if the network's loss on this triplet is small, as in TME's clean set, and 0 otherwise. (It is not the margin $m$ of lesson 07.)
#
# | version of the triplet | its weight |
# | --- | --- |
# | as it is given | $b_{clean} + \min(1,\, 2\pi_{clean}^2)\; m \,(1 - b_{clean})$ |
# | **the text alone**, with an average image's features in place of the reference | $b_{reference}$ |
# | with **the borrowed text** | $(1 - \pi_{clean})^2 \; b_{text}$ |
#
# The first version's weight starts at $b_{clean}$, the probability that the triplet is clean. But a linear judge can mistake a difficult triplet for a
# wrong one, so we use $m$ as the network's **second opinion**. A triplet with a small loss gets back some of the weight $1 - b_{clean}$
# that the judge took away. The factor $\min(1,\, 2\pi_{clean}^2)$ says how much. It is near 0 when the dataset looks mostly wrong, and reaches 1 when
# about 70% of the dataset looks clean.
#
# We call the second version "the text alone". It is like TME's query without the reference, but it counts only for the triplets whose reference seems
# wrong.
#
# The third version counts for the triplets whose text seems wrong. A guessed text is worth the risk only when clean triplets are scarce, so its weight
# falls to 0 as the dataset looks cleaner.
#
# There is no version for a wrong target, because that triplet leaves its query with no image to find. The exact forms of the weights, such as the
# squares and the factor 2, were chosen by experiment, and do not follow from the Gaussians.

# %%
small_loss = torch.arange(count) % 2 == 0  # m; in training, the network's losses decide it each epoch
share = belief[:, 0].mean()
weights = [
    belief[:, 0] + min(1, 2 * share**2) * small_loss * (1 - belief[:, 0]),
    belief[:, 1],
    (1 - share) ** 2 * belief[:, 2],
]

plus = experiment.replace(method="conesep_plus").trainer().method
plus.belief.copy_(belief), plus.clean.copy_(small_loss)
assert_close(weights, list(plus.weights(torch.arange(count))))

# %% [markdown]
# ## 7. Does conesep_plus work?
#
# ### Which of its ingredients matter?
#
# An **ablation** removes one ingredient of a method and trains again. (These ingredients are the "parts" in the figure's title.) The figure shows
# stored ablations on wardrobe, and on Shoes, a dataset of
# photographs with texts written by people. Each dataset has a panel with no added noise (σ = 0), and a panel at σ = 0.8. Each tick is one seed, and
# each dot is a mean. Each panel has its own scale. A dot to the left of the vertical line means that the score fell, and so that the ingredient was
# useful.

# %%
show(
    plots.ablation_figure(
        published("plus"), list(PLUS_ABLATIONS), "How removing each part changes the score of conesep_plus"
    ),
    "08_ablations",
)

# %% [markdown]
# Each ingredient is useful in at least one case.
#
# - **The Gaussian judge.** Without the judge of sections 2 to 4, the method is just `small_loss`.
#   At σ = 0.8, removing the judge lowers the score on wardrobe (−10.6 ± 3.1<!-- lead("the links", "conesep_plus", "wardrobe", study="plus", sigma=0.8) -->)
#   and lowers it on Shoes (−5.3 ± 2.0<!-- lead("the links", "conesep_plus", "shoes", study="plus", sigma=0.8) -->).
# - **The text alone.** At σ = 0.8, removing this version of the triplets lowers the score on wardrobe (−2.7 ± 2.3<!-- lead("the text alone", "conesep_plus", "wardrobe", study="plus", sigma=0.8) -->).
#   On Shoes the change is within noise (−0.3 ± 0.9<!-- lead("the text alone", "conesep_plus", "shoes", study="plus", sigma=0.8) -->).
# - **The borrowed text.** At σ = 0.8, training without borrowed texts lowers the score on wardrobe (−3.7 ± 2.5<!-- lead("the borrowed text", "conesep_plus", "wardrobe", study="plus", sigma=0.8) -->)
#   and lowers it on Shoes (−2.5 ± 0.3<!-- lead("the borrowed text", "conesep_plus", "shoes", study="plus", sigma=0.8) -->).
#   Does borrowing work only because it happens to find each triplet's original text elsewhere in the training set? To check, we
#   [deleted those original texts and trained again](../docs/results.md#when-the-true-text-is-absent). The gain remained.
# - **The second opinion.** On Shoes at σ = 0, removing the second opinion lowers the score (−1.2 ± 0.2<!-- lead("the pardon", "conesep_plus", "shoes", study="plus", sigma=0) -->).
#   On Shoes, the judge calls many triplets wrong even when we have added no noise, as we will see under "Where does it fail?". The second opinion was
#   designed to give such triplets their weight back.
#
# ### How does it compare with the other methods?
#
# The next figure shows the stored scores at σ = 0.8 in the three settings of lesson 05. The left panel uses SigLIP, a stronger backbone whose image
# and text encoders were trained together. Keep in mind that our method has an advantage: we designed it on these two datasets, while the other
# methods were designed on other data.

# %%
heavy = rows(published("main", None), noise="mixed", sigma=0.8)
compared = ["infonce", "robust", "tme", "conesep", "conesep_plus", "oracle"]
show(plots.datasets_figure(heavy, compared, "Our extension and five other methods, at σ = 0.8"), "08_comparison")

# %% [markdown]
# - **On wardrobe**, the strongest rival is TME, at 50.4<!-- runs("tme", "wardrobe", sigma=0.8) -->. Our method scores 56.9<!-- runs("conesep_plus", "wardrobe", sigma=0.8) -->, which is higher (+6.5 ± 0.7<!-- lead("conesep_plus", "tme", "wardrobe", sigma=0.8) -->).
# - **On Shoes with `small`**, TME scores 33.1<!-- runs("tme", "shoes", sigma=0.8) --> and our method 37.9<!-- runs("conesep_plus", "shoes", sigma=0.8) -->, which is higher (+4.7 ± 1.6<!-- lead("conesep_plus", "tme", "shoes", sigma=0.8) -->).
#   It even scores higher than the oracle (+5.5 ± 2.1<!-- lead("conesep_plus", "oracle", "shoes", sigma=0.8) -->).
#   This is possible because the oracle can only drop the wrong triplets, while our method learns from their true pairs.
# - **On Shoes with SigLIP**, plain `robust` scores 48.6<!-- runs("robust", "siglip", sigma=0.8) --> and our method 49.0<!-- runs("conesep_plus", "siglip", sigma=0.8) -->, a gap that is within noise (+0.4 ± 1.2<!-- lead("conesep_plus", "robust", "siglip", sigma=0.8) -->).
#   Noise does much less damage in this setting than on wardrobe, so there is less to repair.
#
# ### Where does it fail?
#
# The method's failures follow from its two assumptions.
#
# **It assumes that a clean triplet's parts are linearly related.** If a correct text relates to its images in some other way, the judge sees no
# correlation, and takes the text for a wrong one. This shows in the judge's estimate of σ. With
# no added noise, it estimates σ at 0.03<!-- runs("conesep_plus", "wardrobe", measure="called_noisy", sigma=0) --> on wardrobe, which is nearly right. On Shoes with `small` it estimates
# 0.46<!-- runs("conesep_plus", "shoes", measure="called_noisy", sigma=0) -->, so on real data you should not read its estimate as the share of errors.
#
# **It assumes that a wrong part is independent of the other two.** That is true of a random shuffle, but most other mistakes stay close to the truth.
# Lesson 05 has two other kinds of noise. Hard noise picks the triplets whose two images look most alike, and shuffles their texts. Realistic noise
# imitates people's mistakes, such as one wrong word. For each, we compare our method with its best rival, using the backbone `small`. One of these
# rivals is HABIT, a method from lesson 05 that
# gives each triplet a weight.
#
# - Under hard noise on wardrobe, our method's gap to TME is within noise (−0.6 ± 1.9<!-- lead("conesep_plus", "tme", "wardrobe", noise="hard") -->).
# - Under hard noise on Shoes, our method is higher than InfoNCE, but by a small amount (+1.0 ± 0.1<!-- lead("conesep_plus", "infonce", "shoes", noise="hard") -->).
# - Under realistic noise, our method's gap to HABIT is within noise on wardrobe (+0.3 ± 1.6<!-- lead("conesep_plus", "habit", "wardrobe", noise="realistic") -->)
#   and within noise on Shoes (+0.5 ± 0.6<!-- lead("conesep_plus", "habit", "shoes", noise="realistic") -->).
#
# So we see large gains only under heavy noise that was made by shuffling.
#
# ## Exercises
#
# Replace each `raise NotImplementedError` with your answer, and run the cell to have it checked.
#
# ### Exercise 1 (easy): how much does noise shrink each cross-covariance?
#
# The tensor `shares`, of shape `[4]`, holds the shares of triplets that are clean, that have a wrong reference, a wrong text and a wrong
# target. Return the three factors by which noise multiplies $C_{rt}$, $C_{ry}$ and $C_{ty}$, in that order. (Despite its name, this function is about
# the effect of noise, and not about the cure of section 2.)


# %%
def shrinkage(shares):
    raise NotImplementedError


check_shrinkage(shrinkage)

# %% [markdown]
# <details><summary>Solution</summary>
#
# ```python
# def shrinkage(shares):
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
# The tensor `joined`, of shape `[N, d]`, holds one vector $z$ for each triplet, and `covariance`, of shape `[d, d]`, is $\Sigma_{clean}$. The boolean
# tensor `wrong`, of shape `[d]`, marks the components of one part. For each triplet, return $\log E$ for the hypothesis that this part is wrong,
# minus $\log E$ for the hypothesis that the triplet is clean. The result has shape `[N]`. What is the mean of your answer over clean triplets?
#
# Do not invert a matrix. Use `torch.linalg.cholesky`, which gives the **Cholesky factor**: the lower triangular matrix $R$ with $R R^\top = \Sigma$. Both terms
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
# - A triplet with one wrong part still holds a true pair. A query that leaves out or replaces the wrong part can learn from that pair.
# - Shuffling shrinks the correlations between parts but keeps their directions, so a linear model can learn them from the noisy data.
# - Four Gaussians built from these correlations can name the wrong part and estimate σ, with no network.
# - This works when the wrong part is independent of the others, and when the true parts are linearly related. Real mistakes often break both assumptions.
#
# ## What to read next
#
# - Li et al., *Learning with Noisy Triplet Correspondence for Composed Image Retrieval*, CVPR 2025, for TME.
# - Hotelling, *Relations Between Two Sets of Variates*, 1936, for canonical correlations.
# - Dempster, Laird and Rubin, *Maximum Likelihood from Incomplete Data via the EM Algorithm*, 1977, for EM.
#
# This is the last lesson. To go further, [write a method of your own](../docs/own-code.md#your-own-method), and compare it with the others by the
# rule of lesson [05](05_benchmark.ipynb).
