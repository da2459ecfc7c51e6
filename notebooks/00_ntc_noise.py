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
# # 00 · Noisy triplets: what wrong training examples do to a model
#
# A search model learns from labelled examples, and in any large dataset some of the labels are wrong. What do the wrong
# examples do to the model? To find out, we damage a clean dataset on purpose, train a model on it, and watch how the
# model treats each example.
#
# **You will be able to** add noise to a dataset, recognise memorisation in a loss curve, measure how good a noise
# detector is, and explain when a small loss is misleading.
#
# **This lesson assumes** PyTorch and the cross-entropy loss. It explains from the start what [the tour](tour.ipynb)
# shows quickly. **It takes** about 35 minutes to read and under a minute to run. The first run also downloads two small
# pretrained networks. "The paper" always means the paper that proposed ConeSep.
#
# **To experiment,** change a constant in capitals, and then run all the cells below it. The text describes the default
# constants and one seed.

# %% tags=["nbval-ignore-output"]
import math

import torch
from torch.testing import assert_close

from conesep_course import UNDER_TEST
from conesep_course.exercises.noise import check_purity, check_recall_at, check_text_gain
from conesep_course.plots import noise_plots, pictures
from conesep_course.plots.style import show
from conesep_lib import Config, evaluation, noise, prepare
from conesep_lib.composers.features import TrainingSet
from conesep_lib.datasets import corruption, wardrobe
from conesep_lib.methods.baselines import infonce_by_row

experiment = prepare(Config(sigma=0, method="infonce", device="cpu"))  # no noise yet: we will add our own
dataset = experiment.dataset  # images and texts
features = experiment.features  # their vectors (section 3)

# %% [markdown]
# ## 1. The task: composed image retrieval
#
# Imagine that you find a shirt that is nearly right, and tell the search engine: "like this one, but in yellow". This
# task is called **composed image retrieval**. A query has two parts: a **reference** image, and a **modification text**
# that says what should change. The system ranks a collection of images, called the **gallery**, and tries to put the
# wanted image, the **target**, at the top.
#
# A training example therefore has three parts, and is called a **triplet**: a reference, a text and a target. Let us
# look at six of our $N$ triplets.

# %%
clean = dataset.train  # [N, 3]: the positions of the reference, the text and the target in their lists
N = len(clean)
print(f"{N} triplets. The first is {clean[0].tolist()}, and its text is {dataset.texts[clean[0, 1]]!r}.")
rows = list(range(0, N, 1001))
show(
    pictures.triplet_figure(
        dataset,
        clean[rows],
        "Six triplets of wardrobe: each text leads from a reference (left) to a target (right)",
        [f"triplet {row}" for row in rows],
    ),
    "00_triplets",
)

# %% [markdown]
# These triplets come from **wardrobe**, the dataset that is built into this course. Its garments are product
# photographs from Fashion-MNIST, and a program generated their colours, their patterns and the texts. The images come
# in sets of six **look-alikes**: garments with a similar outline that differ in category (such as shirt or coat),
# colour or pattern. The reference and the target of a triplet always belong to the same set.
#
# We know the true category, colour and pattern of every image, so we can be sure that every triplet starts out correct.
# We call a correct triplet **clean**.
#
# ## 2. Adding noise to the triplets
#
# Real datasets are less tidy. Typically, a program picks two images that look related, and a person or a model describes
# the difference between them. People hurry, and models mention pockets that are not there. Each image is still a good
# image and each text a good sentence. What is wrong is the claim that they *belong together*. This problem is called
# **noisy correspondence**, and for triplets it is called **noisy triplet correspondence** (NTC).
#
# ### Mixed noise: shuffling references, texts and targets
#
# Nobody knows which triplets of a real dataset are wrong, which makes real noise hard to study. So researchers add
# noise of their own and keep a record of what they changed. The usual recipe, which we call **mixed noise**, has three
# steps:
#
# 1. Choose a **noise ratio** $\sigma$ between 0 and 1. This is the share of the triplets that will be corrupted.
# 2. Draw that share of the triplets at random, and divide them into three equal groups.
# 3. Shuffle the references within the first group, the texts within the second, and the targets within the third.
#
# An ordinary shuffle can leave an item where it was, so we pass every item on to the next triplet of its group. Here
# and throughout the course, `assert_close` confirms that our code gives the same result as the course's library,
# `conesep_lib`. Then we corrupt half of the triplets.


# %%
def mixed_noise(triplets, sigma, generator):
    chosen = torch.randperm(len(triplets), generator=generator)[: int(sigma * len(triplets))]
    noisy = triplets.clone()
    for column, group in enumerate(chosen.tensor_split(3)):
        noisy[group, column] = triplets[group.roll(1), column]
    return noisy


def seeded():
    return torch.Generator().manual_seed(0)


assert_close(mixed_noise(clean, 0.25, seeded()), noise.mixed_noise(clean, 0.25, seeded())[0])

SIGMA = 0.5  # the noise ratio
assert 0.01 <= SIGMA <= 0.99, "The lesson needs both clean and wrong triplets: choose SIGMA from 0.01 to 0.99."
mixed, mixed_record = noise.mixed_noise(clean, SIGMA, seeded())

# %% [markdown]
# The library also returns a **noise record**, which stores whether each triplet is clean, and if not, which part is
# wrong. We use the record to colour our plots and to evaluate our noise detectors. No model ever sees it during
# training. Here is one triplet of each kind.

# %%
rows_by_kind = [mixed_record.of_kind(kind).nonzero()[:, 0] for kind in noise.KINDS]
one_of_each = torch.stack([of_kind[200 % len(of_kind)] for of_kind in rows_by_kind])  # any row of each kind will do
show(
    noise_plots.kinds_figure(
        dataset,
        mixed,
        mixed_record,
        one_of_each,
        "A clean triplet of wardrobe, and the three kinds of wrong triplet",
    ),
    "00_kinds",
)

# %% [markdown]
# Only one part of a wrong triplet has been replaced, so the other two parts still belong together. With a **wrong
# reference**, the text still describes the target. With a **wrong target**, the text is still a sensible request about
# the reference. With a **wrong text**, the two images are still look-alikes.
#
# ### Hard noise: a wrong text between two similar images
#
# A wrong text is the most dangerous kind of noise. If the reference and the target are nearly the same image, a model
# can find the target without reading the text, and so the model may never notice that the text is false. The paper
# calls a wrong text between two very similar images **hard noise**.
#
# To study hard noise by itself, we make a second noisy training set. This time we shuffle only texts, and we choose the
# triplets whose two images look most alike as small thumbnails.

# %%
likeness = corruption.likeness(dataset.images, clean)  # [N]
hard, hard_record = noise.hard_noise(clean, SIGMA, likeness, seeded())

# %% [markdown]
# ### Try it: spot the wrong triplet
#
# Before we ask a model to find the noise, try to find it yourself. Each puzzle shows three clean triplets and one wrong
# triplet. The controls appear when you run the notebook.

# %% jupyter={"source_hidden": true} tags=["hide-input"]
# The puzzles. They leave out shuffled triplets that are right by luck, as when "comes in blue" replaces "is blue".
looks = wardrobe.looks()  # each image's true category, colour and pattern
asks_for = {  # each text's change, such as {"colour": "blue"}, read off a clean triplet that uses it
    text: {name: new for name, new in looks[target]._asdict().items() if new != getattr(looks[reference], name)}
    for reference, text, target in clean.tolist()
}
works = torch.tensor([looks[r]._replace(**asks_for[text]) == looks[t] for r, text, t in mixed.tolist()])
assert works[mixed_record.is_clean].all()  # every clean triplet must pass this test

game = noise_plots.SpotTheWrongTriplet(dataset, mixed, mixed_record, visibly_wrong=~works)
game.show("00_spot_the_wrong_triplet")
if UNDER_TEST:  # the answer to puzzle 1
    assert game.answer(puzzle=1) == ("D", "text")

# %% [markdown]
# You can usually see a wrong image before you have read a word. To find a wrong text, you have to check all four texts
# against their images. We will see that a model has the same difficulty.
#
# <details><summary>Without the buttons: the answer to puzzle 1</summary>
#
# At $\sigma = 0.5$, D has a wrong text.
#
# </details>
#
# ## 3. The model and its contrastive loss, InfoNCE
#
# Our model has two parts.
#
# - The **backbone** is pretrained and frozen. It turns each image and each text into a vector of *features*. We use the
#   backbone that the course calls `small`: ResNet-18 for images and MiniLM for texts. The paper uses BLIP-2, which is
#   far larger.
# - The **composer** is a small network on top of those features, and it is the only part that we train. For each
#   triplet it produces two vectors of unit length. The **composed query** $F_c$ is made from the reference and the
#   text, and the target vector $F_t$ is made from the target image.
#
# To search, we rank the gallery's images by the cosine similarity $s$ of their $F_t$ with the query's $F_c$.
#
# We train the composer with a *contrastive loss*, which turns retrieval into classification. In a batch of $B$
# triplets, each query has to pick its own target from among the $B$ targets of the batch. We compute the similarity
# $S_{ij}$ of every query $i$ with every target $j$, divide by a *temperature* $\tau = 0.07$ to magnify the differences,
# and take a softmax over each row. The loss of triplet $i$ is the cross-entropy for its own target. This loss is called
# **InfoNCE**:
#
# $$
# S_{ij} = s(F_{c,i}, F_{t,j}), \qquad p_{ij} = \frac{\exp(S_{ij} / \tau)}{\sum_k \exp(S_{ik} / \tau)}, \qquad \ell_i = -\log p_{ii}
# $$

# %%
tau = experiment.config.tau


def infonce(Fc, Ft):
    S = Fc @ Ft.T  # [B, B]: cosines, since the vectors have unit length
    p = (S / tau).softmax(dim=1)
    return -p.diagonal().log()  # [B]


untrained = experiment.trainer().composer
batch = experiment.data.batch(torch.arange(128))
Fc = untrained.query(batch.reference, batch.text)
Ft = untrained.target(batch.target)
assert_close(infonce(Fc, Ft), infonce_by_row(Fc @ Ft.T, tau))

# %% [markdown]
# Two values of this loss are worth remembering. A model that guesses blindly has $p_{ii} = 1/B$, so its loss is
# $\log B$, which is a little under 5 for our batches of 128. A loss near 0 means that the model is sure of the
# *labelled target*, the image that the triplet names as its answer, whether or not that label is right.
#
# ### Training on clean data, and how we score a model
#
# To know what noise costs, we first need to see how well the model does without noise. We train it for a few epochs on the
# clean triplets, and evaluate it on queries about garments that it has never seen. The evaluation data is always clean,
# whatever we do to the training set.
#
# The standard measure in retrieval is **recall at k**, written R@k: the percentage of queries whose target is among the
# first k results. The query's own reference is left out of the ranking. On wardrobe, a model's **score** is the mean of
# two recalls: R@5 in the whole gallery of 1,980 images, and R@1 among the reference's five look-alikes.

# %% tags=["nbval-ignore-output"]
SHORT = 5  # the epochs of a short run
short = experiment.replace(epochs=SHORT)
clean_score = experiment.evaluate(short.trainer().fit().composer).score
print(f"Score after {SHORT} epochs on clean triplets: {clean_score:.1f}")

# %% [markdown]
# ## 4. Memorisation: training on noisy triplets
#
# Now we train the same model, from the same starting weights, on the training set with mixed noise. This time we train
# for the usual 20 epochs. We want to see how the model treats clean and wrong triplets as training goes on, so after
# every epoch we measure the loss $\ell_i$ of each training triplet, and also the score.
#
# A triplet's loss depends on which other targets are in its batch. To make the epochs comparable, we always measure in
# the same fixed batches, with dropout switched off.

# %% tags=["nbval-ignore-output"]
EARLY = 3  # the epoch after which we will use the losses to find the clean triplets
B = 125  # the size of the batches in which we measure, close to the training batch of 128
assert EARLY in range(1, 21), "We train for 20 epochs: choose EARLY from 1 to 20."
assert B in range(2, N + 1), f"A batch needs at least two triplets: choose B from 2 to {N}."
fixed_batches = torch.randperm(N, generator=seeded()).tensor_split(N // B)  # a little over B, if B does not divide N


@torch.no_grad()
def every_loss(data, query, target):
    """The loss of each triplet [N], given functions that compute Fc and Ft."""
    losses = torch.empty(N)
    for ids in fixed_batches:
        batch = data.batch(ids)
        losses[ids] = infonce(query(batch.reference, batch.text), target(batch.target))
    return losses


def train_and_measure(trainer):
    """Train one more epoch, and return every triplet's loss."""
    trainer.train_epoch()
    return every_loss(trainer.data, trainer.composer.query, trainer.composer.target)


mixed_trainer = experiment.trainer(TrainingSet(features, mixed))
mixed_losses = torch.empty(20, N)
scores = []
for epoch in range(20):
    mixed_losses[epoch] = train_and_measure(mixed_trainer)
    scores.append(experiment.evaluate(mixed_trainer.composer).score)
print(f"Score after 20 epochs on mixed noise: {scores[-1]:.1f}")

show(
    noise_plots.memorisation_figure(
        mixed_losses,
        mixed_record,
        scores,
        clean_score,
        B,
        f"The model learns the clean triplets first, and then memorises the wrong ones\n"
        f"wardrobe, small backbone, mixed noise at σ = {SIGMA}",
    ),
    "00_memorisation",
)

# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Checks on the text below
if UNDER_TEST:  # In the first few epochs, the loss of the clean triplets drops quickly
    mean_loss = {kind: mixed_losses[:, mixed_record.of_kind(kind)].mean(1) for kind in noise.KINDS}
    assert all(mean_loss[kind][EARLY - 1] > mean_loss["clean"][EARLY - 1] + 0.7 for kind in noise.KINDS[1:])
if UNDER_TEST:  # the triplets with a wrong target even have a higher loss than a blind guess
    assert mean_loss["target"][EARLY - 1] > math.log(B)
if UNDER_TEST:  # the losses of all three kinds of wrong triplet come down too
    assert all(mean_loss[kind][-1] < mean_loss[kind][EARLY - 1] / 2 for kind in noise.KINDS[1:])
if UNDER_TEST:  # the score on unseen queries slips a little
    assert scores[-1] < max(scores[:10])
if UNDER_TEST:  # far below the model that was trained on clean triplets
    assert scores[-1] < clean_score - 15

# %% [markdown]
# The left panel shows the mean loss of each kind of training triplet. We can think of training as two phases, which
# overlap.
#
# **First the model learns.** In the first few epochs, the loss of the clean triplets drops quickly, while the loss of
# the wrong triplets stays well above it. The reason is that clean triplets agree with one another. Every true "is red"
# pushes the weights in the same direction, so their gradients add up. Each wrong triplet pushes in a direction of its
# own, so those gradients mostly cancel. For a while, the triplets with a wrong target even have a higher loss than a
# blind guess would give. The model has learned enough to disagree with its labels.
#
# **Then the model memorises.** Once the clean triplets have little loss left, most of the gradient comes from the wrong
# triplets, and the losses of all three kinds of wrong triplet come down too. No rule leads from a reference and a text
# to a target that was drawn at random, so the model can only be storing these triplets one by one. This is called
# **memorisation**.
#
# The right panel shows that memorising is of no use. In the second half of training the loss keeps falling, but the
# score on unseen queries slips a little. It ends far below the score of the model that was trained on clean triplets.
#
# ### The simplest remedy: stop early
#
# If the model learns first and memorises afterwards, we can simply stop before it memorises. Let us train a short run on
# the same noisy triplets. Its learning rate rises and falls within those few epochs, so it is not the same as the start
# of the long run.

# %% tags=["nbval-ignore-output"]
short_score = experiment.evaluate(short.trainer(TrainingSet(features, mixed)).fit().composer).score
print(
    f"Score after {SHORT} epochs on mixed noise: {short_score:.1f} ({short_score - scores[-1]:+.1f} against 20 epochs)"
)

# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Checks on the text below
if UNDER_TEST:  # The short run scores about 7 points more, and far less than the run on clean triplets
    assert scores[-1] + 3 < short_score < clean_score - 12

# %% [markdown]
# The short run scores about 7 points more for a quarter of the work. **Any cleverer method should therefore be compared
# with a baseline that stops early**, and not with one that has trained for too long. The library's method
# `infonce_early` is that baseline. It chooses its number of epochs on held-out training triplets, which are as noisy as
# the rest.
#
# The short run is still far below the run on clean triplets, though. It has only half as many good examples, and it
# learns from the bad ones from its first step. To do better, we must find out which examples are bad.
#
# ## 5. Finding wrong triplets by their loss: the small-loss hypothesis
#
# The order in which the model learns suggests a way to do that. We could train for a few epochs, look at the loss of each
# example, and from then on trust only the examples whose loss is small. The assumption behind this remedy is called the
# **small-loss hypothesis**: *early in training, an example with a small loss is probably clean*.
#
# We can test the hypothesis without choosing a threshold. Pick one clean triplet and one wrong triplet at random, and
# ask how often the clean triplet has the smaller loss, counting a tie as one half. This probability is called the
# **AUROC** (the area under the receiver operating characteristic curve). A perfect detector has an AUROC of 1, and a
# coin toss has 0.5. We compute it after every epoch, separately for each kind of noise.


# %% tags=["nbval-ignore-output"]
def auroc(losses, record, kind):
    of_clean = losses[record.is_clean, None]  # a column
    of_wrong = losses[None, record.of_kind(kind)]  # a row
    smaller = (of_clean < of_wrong).count_nonzero()
    equal = (of_clean == of_wrong).count_nonzero()
    return float(smaller + equal / 2) / (of_clean.numel() * of_wrong.numel())


# Check against the library, whose auroc expects clean triplets to score higher: hence the minus sign.
rounded = mixed_losses[0].round()  # so that there are ties
expected = evaluation.auroc(-rounded, mixed_record.is_clean, mixed_record.of_kind("text"))
assert_close(auroc(rounded, mixed_record, "text"), expected, atol=1e-6, rtol=0)

aurocs = {kind: [auroc(losses, mixed_record, kind) for losses in mixed_losses] for kind in noise.KINDS[1:]}
show(
    noise_plots.small_loss_figure(
        mixed_losses,
        mixed_record,
        aurocs,
        [EARLY, 20],
        f"A small loss identifies clean triplets well early in training, and less well later\n"
        f"wardrobe, small backbone, mixed noise at σ = {SIGMA}",
    ),
    "00_small_loss",
)

early = {kind: curve[EARLY - 1] for kind, curve in aurocs.items()}

# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Checks on the text below
if UNDER_TEST:  # the loss finds the wrong targets almost perfectly
    assert early["target"] > 0.93
if UNDER_TEST:  # every AUROC has fallen from its peak
    assert all(curve[-1] < max(curve) - 0.02 for curve in aurocs.values())
if UNDER_TEST:  # these two kinds have smaller losses and are harder to find
    assert all(0.75 < early[kind] < early["target"] - 0.06 for kind in ("reference", "text"))

# %% [markdown]
# The hypothesis is largely right: early in training, the loss finds the wrong targets almost perfectly. But the figure
# also shows two weaknesses.
#
# **The timing matters.** By the last epoch the model has memorised the wrong triplets, so every kind of triplet has a
# small loss, and every AUROC has fallen from its peak. The loss is a good detector only for a while.
#
# **The kind of noise matters.** A wrong target has nothing to do with either part of its query, so its loss is large.
# When the reference or the text is wrong, the other part of the query still points towards the target. So these two
# kinds have smaller losses and are harder to find.
#
# ### The small-loss hypothesis under hard noise
#
# Under hard noise, the triplets with a wrong text are those with the most similar images, so we expect the loss to do
# worse. To find out, we train a fresh model on the hard noise for five epochs.

# %% tags=["nbval-ignore-output"]
hard_trainer = experiment.trainer(TrainingSet(features, hard))
hard_losses = torch.stack([train_and_measure(hard_trainer) for _ in range(max(5, EARLY))])
hard_aurocs = [auroc(losses, hard_record, "text") for losses in hard_losses]
print(f"AUROC for wrong texts after epoch {EARLY}")
print(f"  under mixed noise: {early['text']:.3f}")
print(f"  under hard noise:  {hard_aurocs[EARLY - 1]:.3f} ({hard_aurocs[EARLY - 1] - early['text']:+.3f})")

# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Checks on the text below
if UNDER_TEST:  # it is well below the AUROC for the wrong texts of mixed noise
    assert hard_aurocs[EARLY - 1] < 0.72 and early["text"] > 0.82

# %% [markdown]
# The AUROC falls from about 0.86 to 0.67. Wherever we put a threshold on these losses, we would either keep many wrong
# triplets or throw away many clean ones.
#
# ## 6. Why hard noise has a small loss: modality suppression
#
# How can a triplet with a false text have a small loss so early in training? We suspect that the model does not need
# the text to find these targets. We can test this suspicion by taking the text away from the model that we have just
# trained on hard noise.
#
# To take the text away, we **blank** it: every query gets the same text features, the mean over all the training texts.
# If the model relies on a triplet's text, its loss will rise. If it finds the target from the reference image alone,
# nothing will change.


# %% tags=["nbval-ignore-output"]
@torch.no_grad()
def blanked_losses(trainer):
    composer = trainer.composer
    texts = features.texts[trainer.data.triplets[:, 1]]
    blank = composer.embed_text(texts).mean(0)  # [1, width]: the mean text

    def query_without_text(reference, _):
        # composer.query is embed_text followed by compose, whose [:, 0] is Fc. We swap in the blank between the two.
        return composer.compose(reference, blank.expand(len(reference), -1, -1))[:, 0]

    return every_loss(trainer.data, query_without_text, composer.target)


with_text = hard_losses[-1]
blanked = blanked_losses(hard_trainer)
gain = blanked - with_text

show(
    noise_plots.suppression_figure(
        with_text,
        blanked,
        hard_record,
        B,
        f"Blanking the text raises the loss of clean triplets, but not of hard noise\n"
        f"wardrobe, small backbone, hard noise at σ = {SIGMA}, after epoch {len(hard_losses)}",
    ),
    "00_modality_suppression",
)

# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Checks on the text below
if UNDER_TEST:  # Without its text, a clean triplet has a much higher loss
    assert gain[hard_record.is_clean].mean() > 1.5
if UNDER_TEST:  # The loss of a hard-noise triplet hardly changes
    assert abs(gain[~hard_record.is_clean].mean()) < 0.6
if UNDER_TEST:  # stays far below the loss of a blind guess
    assert blanked[~hard_record.is_clean].mean() < math.log(B) / 2

# %% [markdown]
# Without its text, a clean triplet has a much higher loss than before. The loss of a hard-noise triplet hardly changes,
# and stays far below the loss of a blind guess. The model gets this small loss from the images alone. In a batch of
# unrelated garments, the target is simply the one garment that looks like the reference.
#
# The paper calls this effect **modality suppression**. A *modality* is a kind of input, here images or text. Two
# look-alike images agree in a thousand details, while the false text contradicts the target in only one or two. The
# similarity sums all of this evidence into a single number, so the images outweigh the text. A small loss therefore
# tells us that the target was easy to find. It does not tell us that the text was true.
#
# We built hard noise to be hard, so our experiment shows *why* a small loss can mislead, and not how often that happens
# in a real dataset.
#
# ## Exercises
#
# Run all the cells above first. Then replace each `raise` with your own code and run its cell. The check prints
# "Correct." or gives you a hint.
#
# ### Exercise 1 (easy): the purity of the small-loss set
#
# The **purity** of a selection of triplets is the share of the selection that is truly clean. Write a function that
# selects the `keep` triplets with the smallest losses and returns their purity, as a number between 0 and 1. The
# argument `keep` is a count.
#
# Then try your function on the losses after epoch 3, with `purity(mixed_losses[2], mixed_record.is_clean, N // 2)`, and
# do the same with `hard_losses` and `hard_record`. For comparison, a random selection would have a purity of about 0.5.


# %%
def purity(losses, is_clean, keep):
    """losses [N] and is_clean [N] (bool) give one number."""
    raise NotImplementedError


check_purity(purity)

# %% [markdown]
# <details><summary>Solution</summary>
#
# ```python
# def purity(losses, is_clean, keep):
#     return is_clean[losses.argsort()[:keep]].float().mean()
# ```
#
# A very small selection is usually pure, but it leaves little data to train on.
#
# </details>
#
# ### Exercise 2 (medium): recall at k
#
# Write a function that computes R@k, in percent, for $Q$ queries and a gallery of $G$ images. Each query's own
# reference is in the gallery, and you must leave it out of that query's ranking. The similarities are cosines, so they
# can be negative. You may assume that there are no ties.


# %%
def recall_at(similarity, references, targets, k):
    """similarity is [Q, G]. references [Q] and targets [Q] are positions in the gallery."""
    raise NotImplementedError


check_recall_at(recall_at)

# %% [markdown]
# <details><summary>Solution</summary>
#
# ```python
# import torch
#
#
# def recall_at(similarity, references, targets, k):
#     rows = torch.arange(len(similarity))
#     ahead = similarity > similarity[rows, targets][:, None]  # [Q, G]: which images rank above the target
#     ahead[rows, references] = False
#     return 100 * (ahead.sum(1) < k).float().mean()
# ```
#
# We do not need to sort, because the target is among the first k results exactly when fewer than k images rank above it.
#
# </details>
#
# ### Exercise 3 (hard): a noise detector that tests the text
#
# The blank text of section 6 was an average, which is unlike any text that the model has seen in training. A fairer
# test asks whether a triplet's own text finds the target better than *other real texts* would. In a batch of $B$
# triplets, write $F_c(i, j)$ for the query that is made from reference $i$ and text $j$. Compute, for every $i$, the
# similarity with the triplet's own text minus the mean similarity with the other texts:
#
# $$
# d_i = s(F_c(i, i), F_{t,i}) - \frac{1}{B - 1} \sum_{j \ne i} s(F_c(i, j), F_{t,i})
# $$
#
# The arguments `references` and `texts` are feature matrices of different widths, each with $B$ rows. The function
# `query` pairs its two arguments row by row. Its results are unit vectors, and so are the rows of `Ft`. Take $B$ from
# the arguments, and try to use one call of `query` and no loop.
#
# Before you start, predict which of the three kinds of noise this detector will find least well.


# %%
def text_gain(query, references, texts, Ft):
    """query(references [n, ·], texts [n, ·]) gives Fc [n, D] for any n. Ft is [B, D]. Returns d: [B]."""
    raise NotImplementedError


check_text_gain(text_gain)

# %% [markdown]
# <details><summary>Solution</summary>
#
# ```python
# def text_gain(query, references, texts, Ft):
#     B = len(Ft)
#     Fc = query(references.repeat_interleave(B, dim=0), texts.repeat(B, 1)).view(B, B, -1)  # [reference, text, D]
#     s = (Fc * Ft[:, None]).sum(2)  # [B, B]: row i holds target i against reference i under every text
#     own = s.diagonal()
#     return own - (s.sum(1) - own) / (B - 1)
# ```
#
# Both terms of $d_i$ use the same two images, so the likeness of the images largely cancels, and only the contribution
# of the text is left. But a detector that tests only the text misses wrong *references*. When the reference is wrong,
# the text still describes the target and still helps to find it, so the triplet looks clean.
#
# </details>
#
# ## Summary
#
# - A model that is trained with InfoNCE learns the clean triplets first, and then memorises the wrong ones. Stopping
#   early is the simplest remedy, and the baseline to beat.
# - Early in training, a small loss is good evidence that a triplet is clean. The evidence weakens as the model
#   memorises.
# - Under hard noise, a small loss is weak evidence from the start, because the model finds the target from the
#   reference image alone. This effect is called modality suppression.
#
# ## Next lesson and further reading
#
# [Lesson 01](01_gfq_geometry.ipynb) builds the first module of ConeSep, which decides which triplets to trust. The
# ideas of this lesson come from these papers:
#
# - **The task.** Vo et al., *Composing Text and Image for Image Retrieval: An Empirical Odyssey*, CVPR 2019.
# - **Memorisation.** Arpit et al., *A Closer Look at Memorization in Deep Networks*, ICML 2017.
# - **Noisy triplets.** Shuxian Li et al., *Learning with Noisy Triplet Correspondence for Composed Image Retrieval*,
#   CVPR 2025.
# - **Hard noise.** Zixu Li et al., *ConeSep: Cone-based Robust Noise-Unlearning Compositional Network for Composed
#   Image Retrieval*, CVPR 2026, arXiv 2604.20358.
