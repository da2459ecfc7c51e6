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
# # 06 · Your own data: find the wrong rows, correct them, and measure the gain
#
# Lessons 00 to 05 added noise to a dataset on purpose, and trained in spite of it. With your own data the situation is
# different: nobody tells you which examples are wrong, but you are free to correct them. This lesson is about that
# job.
#
# **The question.** You have a table of examples for composed image retrieval. Each row is a **triplet**: a
# **reference** image, a **text** that asks for a change ("is teal instead of orange"), and the **target** image that a
# search should return. Some of the rows are wrong, and you have time to check a few hundred. Which rows should you
# check, and will correcting them give you a better model?
#
# The lesson also takes a table of **pairs**, in which each row is an image with its caption or its class label. The
# text below speaks of triplets, and section 10 says what is different for pairs.
#
# **You will be able to** rank the rows of a table by how likely each is to be wrong (we call this an **audit**),
# explain how that ranking is computed, correct the worst rows, measure fairly what the corrections gained, and search
# with the resulting model. The audit is this course's own method, and is not in the paper.
#
# **It assumes** lesson 00 (triplets, noise and the contrastive loss) and Bayes' rule. **It takes** about 40 minutes
# to read, and a few minutes to run on an idle CPU, because it trains 18 small models. The first run is the slowest,
# because every image must be encoded.
#
# The lesson is also a tool, and it never changes your table. If you leave `data_root` empty, the lesson works on a
# practice table whose mistakes we know. To use your own table, set `data_root` in the next cell and run every cell, or
# run this command in a terminal:
#
# ```sh
# papermill notebooks/06_your_own_data.ipynb out.ipynb -p data_root my/triplets.csv -p run_dir runs/mine
# ```
#
# `data_root` is the only parameter that you must set, and `auto` means the same here as in lesson 04 (`04_train`).
# Your images and texts are turned into vectors by a pretrained network, the **backbone**. By default that is SigLIP,
# which was trained to match images with texts. For a quicker first look on a CPU, set `backbone` to `small`.
#
# Sections 3 and 5 explain the mathematics. If you only want to clean a table, you need not read them, but do run their
# cells. The text describes the practice table with the default parameters. After you change anything, run all the
# cells below it, because a widget keeps the values that it was made with.

# %% tags=["parameters"]
data_root = ""  # a table of triplets or pairs, such as a CSV or .xlsx file; empty for the practice table
encoding = "utf-8"  # of the table's text, such as cp1252 or utf-16
columns = ""  # the reference, text and target columns, or the image and text columns, if their names are unusual
group_by = ""  # a column by which to summarise the audit, such as who wrote the text
backbone = "auto"  # small, siglip, or another of 04_train's; auto is small for the practice table, siglip for yours
run_dir = ""  # where audit.csv, cleaned.csv and the model go; empty for a folder under runs/
decisions = ""  # the file that keeps your review; empty for this table's own, under runs/reviews/
missing_images = "error"  # error, or skip the rows whose images cannot be read
folds = 4  # from 2 to 10; one model is trained for each
method = "auto"  # how every model is trained, as in 04_train; auto is conesep_plus
seed = 0  # of the folds and the training, not of the rows held out for the score
seeds = 3  # how many to train with, before and after cleaning
epochs = "auto"  # for each model; auto gives a small table more
batch_size = "auto"  # auto suits the size of the table
learning_rate = "auto"  # auto suits the backbone
device = "auto"  # auto, cpu, mps, cuda or cuda:N
retrain = False  # train the search model again though run_dir holds it

# %%
from conesep_course.parameters import read_parameters

of_models = ["data_root", "encoding", "columns", "backbone", "run_dir", "missing_images", "folds", "method", "seed"]
of_models += ["epochs", "batch_size", "learning_rate", "device", "retrain"]
given = read_parameters(globals(), [*of_models, "group_by", "decisions", "seeds"])  # stops at a mistyped name
practice = data_root == ""

# %%
import torch
from torch.testing import assert_close

from conesep_course import UNDER_TEST
from conesep_course.exercises.audit import check_assign_folds, check_noise_shares, check_precision_at
from conesep_course.links import show_links
from conesep_course.plots import audit_plots as plots
from conesep_course.plots.pictures import triplet_figure
from conesep_course.plots.review_widgets import ReviewWidget, search_box
from conesep_course.plots.style import show
from conesep_course.practice_table import clean_by_answer_key, marks, write_wardrobe_table
from conesep_course.table_counts import describe_table
from conesep_lib import train
from conesep_lib.audit import (
    Review,
    audit,
    by_column,
    compare,
    doubt,
    prepare_table,
    train_best,
    write_audit,
    write_cleaned,
)
from conesep_lib.composers import embed_images, embed_queries
from conesep_lib.evaluation import auroc
from conesep_lib.similarity import cosines, paired_cosines

# %% tags=["nbval-ignore-output"]
show_links("your-own-data", "tables", "pairs", "search", "glossary")

# %% [markdown]
# ## 1. Read the table and count its simple faults
#
# A table needs a header and three columns: `reference`, `text` and `target`. The two image columns hold paths, which
# are either absolute or relative to the folder of the table. An optional column, `split`, marks each row as `train`
# (to learn from) or `val` (to score the model on). Any other column is carried along unchanged. The page
# `docs/tables.md` lists the file formats and their limits.
#
# ```text
# reference,text,target
# images/0012.jpg,"is teal, and has no stripes",images/0015.jpg
# ```
#
# The practice table holds 1,800 triplets from **wardrobe**, the course's small dataset of dyed garments, followed by
# a dozen repeated rows. We call a correct row **clean**. Real texts are written by people or by *captioning models*,
# which are networks that describe images, and both make mistakes. We made a fifth of the rows wrong, with equal
# numbers of four such mistakes:
#
# - The two images are **reversed**, so that the text describes the opposite change.
# - One word of the text is wrong.
# - The target is a look-alike of the right image.
# - The text **says nothing**. It is an empty phrase, such as "looks nicer".
#
# The column `planted` records which mistake, if any, we put into each row. That column is our **answer key**, and no
# model reads it. We use it only to simulate a reviewer in section 7, and to measure how good the audit is in section
# 9.
#
# `prepare_table` reads the table and checks every image. It then passes each image and each text once through the
# backbone, whose weights stay frozen, and caches the resulting vectors, the **features**. The practice table uses the
# backbone called `small`, which is a ResNet-18 for images with a MiniLM for texts. Every model in this lesson is a
# small network on top of the cached features, so we can afford to train many models.

# %% tags=["nbval-ignore-output"]
settings = {name: given[name] for name in of_models}
if practice:
    settings["data_root"] = write_wardrobe_table(realistic=True)
    settings["backbone"] = "small" if backbone == "auto" else backbone
experiment = prepare_table(**settings)
review = Review(experiment, decisions)  # whatever you have decided so far; section 6 explains it
table = experiment.dataset
features = experiment.features
tau = experiment.config.tau
triplets = table.rows[table.usable]  # [N, 3] indices of reference, text and target, for each row not skipped

# %%
print(describe_table(experiment).to_string())
show(triplet_figure(table, triplets[:6], "The first rows of the table, which may be right or wrong"), "06_rows")

# %% [markdown]
# Read these counts before you ask any model for its opinion, because the faults that they show are certain and are
# cheap to fix. The column `first lines` tells you where in your file to find some examples of each fault. An image is
# a *copy* if its file has the same bytes as another file. A row that is *repeated* gets twice the weight in training.
#
# Counting cannot find the fault that this course is about: a row whose three parts are each fine, but whose text does
# not lead from its reference to its target. For that we need a model.
#
# ## 2. Train a first model
#
# We first train a model on the table as it is. The model is a **composer**: a network that combines a reference $r$
# and a text $t$ into one unit vector, the **query**. The composer also turns any candidate image $y$ into a unit
# vector. The cosine between the two vectors is the **similarity** $s(r, t, y)$. To search, we sort a **gallery** of
# candidate images by their similarity to the query.
#
# The `val` rows are **held out**, which means that the model does not train on them. We score the model on those rows,
# with their images as the gallery. If the table has no `split` column, a fifth of its rows are held out.

# %% tags=["nbval-ignore-output"]
run = train(experiment)
print(", ".join(f"{name} {value:.1f}%" for name, value in run.metrics["recall"].items()), end=" ")
print(f"for {table.counts['queries']:,} held-out rows, among {table.counts['gallery']:,} images")
print(f"score {run.metrics['score']:.1f}; untrained {experiment.untrained.score:.1f}")
show(plots.search_figure(experiment, run.composer), "06_search")

# %% [markdown]
# R@10, or *recall at 10*, is the percentage of held-out rows whose own target is among the ten images that the model
# ranks first. The **score** is the mean of R@1, R@10 and R@50. The number after `untrained` is the score of the same
# composer before any training.
#
# A score depends on the held-out rows as well as on the model. The held-out rows come from the same table as the
# training rows, so some of them are wrong too. Even a good model tends to miss the target of a wrong row, which
# lowers the score. The number of held-out rows matters as well: fewer rows make a smaller gallery, in which any
# target is easier to find. So two scores can be compared only if they were measured on exactly the same rows.
#
# The figure shows three held-out searches, with the easiest at the top. Each line has the reference and the text on
# the left, and then the five images that the model ranks first. The row's own target stands apart on the far right,
# and a blue frame marks it wherever it appears. A text may make no sense, because nobody has corrected these rows.
#
# The model is now saved in the **run folder**, the folder in which this lesson writes its results.
#
# ## 3. From similarity to evidence that a row is wrong
#
# We want one number for each row that says how suspicious the row is. We will call that number the row's **doubt**.
# This section builds a simple version of it, and sections 4 and 5 extend that version into the one that the audit
# reports.
#
# The obvious idea is to doubt the rows whose similarity is low. That catches a wrong target, which has nothing to do
# with the query. But it can miss a wrong text. The reference and the target often look alike, so the query may land
# near the target whatever the text says. To catch a wrong text we must ask another question: does this row's text lead
# to the target any better than the text of a random row would?
#
# To compare similarities in that way, we first turn them into ratios of probabilities. A model trained with a
# contrastive loss gives each candidate image a probability proportional to $e^{s/\tau}$, where $\tau$ is the
# temperature of its softmax. Take the targets $y_1, \dots, y_M$ of $M$ random rows, and call them the **rivals**. The
# **lift** of a row is the probability that the query gives to the row's own target, divided by the mean probability
# that it gives to a rival:
#
# $$
# L(r, t, y) = \frac{e^{s(r, t, y)/\tau}}{\frac{1}{M} \sum_{m=1}^{M} e^{s(r, t, y_m)/\tau}}
# $$

# %%
# Shuffle the rows. The targets of the first M = doubt.RIVALS rows are the rivals. Each vector has D entries.
others = triplets[torch.randperm(len(triplets), generator=torch.Generator().manual_seed(0))]
rivals = embed_images(run.composer, features.images, others[: doubt.RIVALS, 2])  # [M, D]


def lift(rows):  # [n, 3] gives [n]; columns 0, 1 and 2 are reference, text and target
    query = embed_queries(run.composer, features, rows)
    target = embed_images(run.composer, features.images, rows[:, 2])
    return (paired_cosines(query, target) / tau).exp() / (cosines(query, rivals) / tau).exp().mean(1)


# %% [markdown]
# A lift of 50 means that the query singles out its target. A lift of 1 means that the query tells us nothing: the
# target is no more probable than an image picked at random from the table.
#
# Now we can weigh four **hypotheses** about a row: that the row is clean, or that one of its three parts is wrong.
# For each hypothesis we ask how probable the row's target would be if that hypothesis were true. The more probable
# the target, the better the hypothesis explains the row.
#
# We divide all four probabilities by the same number, the probability of picking that target at random, and call each
# result the **evidence** $E$ for its hypothesis. Dividing does not change which hypothesis wins. But it makes each
# evidence a ratio of the same kind as the lift, whose rivals were picked at random. So we can write each evidence in
# terms of lifts.
#
# - **The row is clean.** The target follows from this reference and this text, so the evidence is the row's own lift.
# - **The reference is wrong.** The target follows from this text and from some other reference. We do not know which
#   reference, so we average the lift over $K$ **stand-ins** $r_1, \dots, r_K$, which are the references of $K$ random
#   rows.
# - **The text is wrong.** In the same way, we average the lift over $K$ stand-in texts $t_1, \dots, t_K$.
# - **The target is wrong.** The target really was picked at random, so the evidence is 1.
#
# $$
# E_{\text{clean}} = L(r, t, y), \qquad
# E_{\text{reference}} = \frac{1}{K} \sum_{k=1}^{K} L(r_k, t, y), \qquad
# E_{\text{text}} = \frac{1}{K} \sum_{k=1}^{K} L(r, t_k, y), \qquad
# E_{\text{target}} = 1
# $$


# %%
def lift_with_stand_ins(rows, column):  # the mean lift over K = doubt.STAND_INS replacements for that column
    lifts = []
    for stand_in in others[: doubt.STAND_INS, column]:
        swapped = rows.clone()
        swapped[:, column] = stand_in
        lifts.append(lift(swapped))
    return torch.stack(lifts).mean(0)


some = triplets[:16]  # a few rows, to check our formulae against the library
# evidence is [n, 4], with a column for each hypothesis: clean, reference, text, target
evidence = torch.stack(
    [lift(some), lift_with_stand_ins(some, 0), lift_with_stand_ins(some, 1), torch.ones_like(lift(some))], 1
)

log_evidence = doubt.evidence(run.composer, features, some, others, tau)  # the library works in logs
assert_close(evidence.log().cpu(), log_evidence, atol=1e-3, rtol=1e-3)

# %% [markdown]
# Suppose for now that the three ways of being wrong are equally common. The evidence for "the row is wrong" is then
# the mean of their three evidences. We divide that mean by the evidence for "the row is clean". The **simple doubt**
# is the logarithm of this ratio:
#
# $$
# d_{\text{simple}} = \log \frac{(E_{\text{reference}} + E_{\text{text}} + E_{\text{target}}) / 3}{E_{\text{clean}}}
# $$

# %%
simple_doubt = (evidence[:, 1:].mean(1) / evidence[:, 0]).log()  # [n]

assert_close(simple_doubt.cpu(), doubt.doubt(log_evidence), atol=2e-3, rtol=2e-3)

# %% [markdown]
# Here is an example. A row has two similar images and a wrong text, and its lift is 10, which looks good. But with
# stand-in texts the mean lift is 40, so the row's own text leads *away* from the target. Suppose that stand-in
# references give a mean lift of 1, and recall that $E_{\text{target}}$ is always 1. Then
# $d_{\text{simple}} = \log \frac{(1 + 40 + 1)/3}{10} \approx 0.3$. A doubt above 0 means that the evidence favours
# "wrong". The largest evidence is $E_{\text{text}}$, so the text is the part to suspect.
#
# ## 4. Run the audit
#
# The simple doubt has two weaknesses, and the audit has a remedy for each.
#
# **The first weakness is memorisation.** In section 3 the model judged rows that it had trained on. A network
# memorises its training rows, and a wrong row that has been memorised looks clean. The remedy is cross-validation.
# The audit deals the rows into groups called **folds**. For each fold it trains a fresh composer on the other folds.
# We call that composer the **fold's network**, and it judges only the fold that it never saw. Rows about the same two
# images go into the same fold. Otherwise the network could memorise a row, and then find a repeat of that row clean.
# The held-out rows of section 2 are judged too, but no fold's network trains on them.
#
# **The second weakness is that real mistakes are not random swaps.** Our hypotheses suppose that one part of the row
# was replaced by the same part of a random row, which we call a **random swap**. A reversed row is not like that. It
# still has its own two images and its own text, and only the order of the images is wrong. To catch a reversed row,
# we have to run the row **backwards**, with its reference and its target exchanged, and compare $L(r, t, y)$ with
# $L(y, t, r)$. Other mistakes call for other measurements. So the audit takes about twenty measurements of each row,
# which we call **clues**:
#
# - The evidences of section 3, from the fold's network.
# - The same evidences from a second, linear model, which is described below.
# - How well the row fits when it is run backwards.
# - How closely the text resembles a list of empty phrases.
# - How **odd** each image is, that is, how unlike the table's other images. An odd image lowers every similarity,
#   without making its row wrong.
#
# The **linear model** is fitted on the same rows as the fold's network. It has little room to memorise, so it makes a
# useful second opinion. It fits a Gaussian distribution to the features of the rows, and asks whether a row's three
# parts vary together as they do in the other rows. Lesson 08 derives it.
#
# How should the clues be weighed against each other? We have no labels to learn from, but we can make some. The audit
# takes rows of the table, and makes a **spoiled version** of each by giving it one known mistake. The original rows
# stay as they are. The audit does this for any table, and never looks at our answer key, the column `planted`.
#
# The spoiled versions have seven kinds of mistake: a reversed row, an empty phrase, a random text, a similar text, a
# random reference, a random target and a similar target. A *similar* text is another text of the table whose features
# are close to those of the row's own text, and a similar target is chosen in the same way. Mistakes like these two,
# which leave a row almost right, are called **near misses**. The practice table has two kinds of near miss of its
# own: the wrong word and the look-alike target.
#
# The audit then fits a linear classifier that uses the clues to tell each kind of spoiled version from the table's
# own rows, which are mostly clean. Section 5 shows how the classifier's output becomes the doubt. First, let us run
# the audit and look at what it finds.

# %% tags=["nbval-ignore-output"]
result = audit(experiment, folds)
ranked = write_audit(experiment, result, review)  # the rows of audit.csv, as a DataFrame
print(f"Wrote {run.path / 'audit.csv'}.\n{result.advice}")
show(plots.doubt_figure(result), "06_doubt")
show(plots.worst_rows_figure(result), "06_worst")

# %% [markdown]
# The audit **flags** the rows that are doubtful enough to be worth reading, and its printed **advice** says how many
# there are. That number is not an estimate of how many rows are wrong. The flags miss mistakes that look right, and
# they include correct rows that the models cannot understand.
#
# The file `audit.csv` holds your rows, with the most doubtful row first. Beside each row it gives the row's `line` in
# your file and its `doubt`. A flagged row also gets its most likely `problem`, and sometimes a `proposal`. A proposal
# is a suggested repair. It may be to exchange the two images. It may also be another text or another target, which
# the fold's models find to fit the row better.
#
# In the histogram, the hump below 0 holds the rows that look clean, and the tail on the right holds the flagged rows.
# A narrow spike in the tail usually comes from the empty phrases, which all get nearly the same doubt.
#
# The second figure shows the six most doubtful rows. The heading above each row names its problem, so check whether
# you agree. In a reversed row, the text describes the image on the left. The audit can be right that a row is wrong,
# and still name the wrong problem.
#
# Before you read single rows, look for patterns. The next cell groups the rows by a column of your choice (`group_by`)
# and by image. `doubted` counts a group's flagged rows, and `share` is their fraction of the group. If many flagged
# rows share an author or an image, you may have found a fault in the way that the table was made, and can then fix
# many rows at once. An image that is used in only a few rows can have all of them flagged by chance, so open the image
# before you blame it.

# %% tags=["nbval-ignore-output"]
grouping = group_by or ("captioner" if practice else "")
if grouping:
    print(by_column(result, grouping).head(10).to_string(), end="\n\n")
if practice and UNDER_TEST:  # the summary puts captioner C first
    assert by_column(result, "captioner").index[0] == "C"

# %% [markdown]
# In the practice table, the column `captioner` names three imaginary captioning models, and we gave all the texts that
# say nothing to the one called C. The audit was not told this, and the summary puts captioner C first.
#
# ## 5. How the audit computes the doubt, step by step
#
# We now rebuild the audit's doubt from its ingredients, and check each step against the library. The doubt blends two
# opinions about each row. The first opinion is the classifier's. The second combines the evidences of the fold's
# network with those of the linear model. We call the second opinion *direct*, because it takes those evidences as
# they are, without passing them through the classifier.
#
# **Step 1: the classifier's opinion.** For each row and each of the seven kinds of mistake $k$, the classifier gives a
# ratio $\rho_k$. It says how many times more probable the row's clues are if the row has mistake $k$ than if the row
# is clean.
#
# The classifier learns by comparing the spoiled versions with the table's own rows. But it cannot assume that all of
# the table's rows are clean, because some of them are wrong. So it treats the table as a *mixture*, in which an
# unknown share $\pi_k$ of the rows has mistake $k$ and the rest are clean, and it fits those shares too.
# (Exercise 3 shows how that can be done without labels.) Near misses look so much like clean rows that any share of
# them would fit, so the audit assumes one similar text and one similar target for every 50 clean rows. The shares are
# therefore good enough to weigh the mistakes against each other, but not to count the wrong rows.
#
# We assign each mistake to the one part of the row that it spoils. A reversed row spoils both images, and by
# convention we assign it to the reference. For each part $p$, we add up the ratios of its mistakes. Each ratio is
# weighted by its mistake's share among the wrong rows, which is $\pi_k / \sum_k \pi_k$.
#
# The three parts' totals add up to the classifier's evidence that the row is wrong, relative to the evidence that it
# is clean. But step 4 will take the mean of the three parts, as section 3 did, and a mean is only a third of a sum.
# So we multiply by 3 now. The result $C_p$ is the classifier's evidence that part $p$ is wrong:
#
# $$
# C_p = 3 \, \frac{\sum_{k \text{ spoils } p} \pi_k \, \rho_k}{\sum_k \pi_k}
# $$

# %% tags=["nbval-ignore-output"]
mistakes = result.mistakes  # the names of the seven kinds; pairs have fewer
rho = result.log_ratio.double().exp()  # [N, 7]
pi = result.shares[1:].double()  # [7]; shares[0] is the share of clean rows
spoils = torch.tensor([[doubt.MISTAKES[name][1] == part for part in doubt.PARTS] for name in mistakes])  # [7, 3]

by_classifier = 3 * (pi * rho) @ spoils.double() / pi.sum()  # [N, 3] for the reference, the text and the target

# %% [markdown]
# **Step 2: the direct opinion.** The fold's network and its linear model each give the four evidences of section 3.
# We treat the two models as independent, and so multiply their evidences. The library keeps the logarithm of that
# product in `result.of_swaps`. We divide the product for part $p$ by the product for a clean row. The result $D_p$ is
# then relative to a clean row, as $C_p$ is:
#
# $$
# D_p = \frac{E_p^{\text{network}} \; E_p^{\text{linear}}}{E_{\text{clean}}^{\text{network}} \; E_{\text{clean}}^{\text{linear}}}
# $$
#
# **Step 3: the blend.** The direct opinion was derived for parts that are swapped at random, so it deserves more
# weight in a table where such swaps are common. Let $f$ be the fraction of the fitted mistakes that are random
# references or random targets. The direct opinion gets a weight $w$, which is near 0 when $f$ is small. The weight
# rises with $f$ until both reach one half, and stays at one half from then on. The shape of $w$ is a design choice,
# and does not follow from any theory. The two opinions are then blended as a weighted geometric mean, $B_p$:
#
# $$
# w = \tfrac{1}{2} \min(1, 2f)^2, \qquad B_p = C_p^{\,1 - w} \; D_p^{\,w}
# $$
#
# **Step 4: the doubt.** As in section 3, the doubt is the logarithm of the mean over the three parts. There is nothing
# to divide by, because each $B_p$ is already relative to a clean row.
#
# $$
# d = \log \frac{B_{\text{reference}} + B_{\text{text}} + B_{\text{target}}}{3}
# $$

# %% tags=["nbval-ignore-output"]
direct = (result.of_swaps[:, 1:] - result.of_swaps[:, :1]).double().exp()  # [N, 3]

is_swap = torch.tensor([name in result.swaps for name in mistakes])  # random references and targets
f = float(pi[is_swap].sum() / pi.sum())
w = min(1, 2 * f) ** 2 / 2
blended = by_classifier ** (1 - w) * direct**w  # [N, 3]
d = blended.mean(1).log()  # [N]

assert_close(blended.log().float(), result.evidence[:, 1:], atol=1e-3, rtol=1e-3)
assert_close(d.float(), doubt.doubt(result.evidence), atol=1e-3, rtol=1e-3)
print(f"Random swaps are f = {f:.0%} of the mistakes, so the direct opinion has weight w = {w:.3f}.")
if practice and UNDER_TEST:  # the direct opinion gets almost no weight
    assert w < 0.1

# %% [markdown]
# Our `d` is the column `doubt` of `audit.csv`, with one exception. If a picture such as an "image removed" card stands
# in for many missing images, the audit calls it a *placeholder*, and puts its rows first by rule. We put no random
# swaps into the practice table, so there the direct opinion gets almost no weight.
#
# **Step 5: from doubt to flags.** The doubt does not take into account how rare wrong rows are. Let $\pi_0$ be the
# share of clean rows. Before we look at a row, the odds that it is wrong are $(1 - \pi_0) / \pi_0$, which are called
# the *prior odds*. Bayes' rule multiplies these odds by the ratio of the evidences, $e^d$:
#
# $$
# \frac{P(\text{wrong})}{P(\text{clean})} = e^{d} \; \frac{1 - \pi_0}{\pi_0}
# $$

# %% tags=["nbval-ignore-output"]
odds = d.exp() * pi.sum() / result.shares[0]  # [N] of being wrong
print(f"{(odds >= 1 / 3).sum():,} rows have odds of 1 to 3 or more, and the audit flagged {result.flagged.sum():,}.")
if practice and UNDER_TEST:
    assert (odds >= 1 / 3).ne(result.flagged).sum() <= 1  # rounding may move a row across the threshold

# %% [markdown]
# A row is flagged if its odds are at least 1 to 3. That threshold is our choice: below it, you would expect to read
# more than four rows for each mistake that you find. If the classifier can hardly tell the spoiled versions from the
# table's own rows, the odds mean little, so they flag no row and the advice says why.
#
# ## 6. Review the most doubtful rows
#
# A high doubt means that the rest of the table does not explain this row. The row may be wrong. It may also be correct
# but rare, such as the only row that mentions buckles. So a person has to look. Prefer correcting a row to dropping
# it, because the model can still learn from a corrected row. A proposal is only a model's guess, so check it before
# you take it.
#
# For each row below you can **Keep** it, **Drop** it, **Exchange** its two images or **Take** the proposal. You can
# also type a new text, a new target or both, and press Enter. **Clear** makes the row undecided again, and **Undo**
# takes back your last click.

# %%
ReviewWidget(result, review).show()

# %% [markdown]
# Every decision is saved at once, in the file `review.path`. A decision recognises its row by the content of the two
# images and the text. So it survives a restart, a new audit, renamed images and edits to other rows.
#
# You can also review in a spreadsheet. Open `audit.csv`, and type `keep`, `drop`, `exchange`, `proposal`,
# `text: NEW TEXT` or `target: PATH` into the column `decision`. Save the file as "CSV UTF-8", and run the next cell.
# Only the spreadsheet cells that you edited are read, so you can go on using the buttons above while the spreadsheet
# is open.
#
# A row may be decided in two ways, once with a button and once in a spreadsheet, perhaps by a colleague. That is a
# **conflict**, and neither decision is lost. The first one stands until you press **Show conflicts** and choose.
#
# ## 7. Clean the table, and measure the gain
#
# `write_cleaned` writes a new table in which your decisions are carried out. It is tempting to train on the cleaned
# table and compare its score with the score in section 2. That comparison would be unfair. You have just dropped or
# rewritten the hardest held-out rows, so the score would rise even if the model were no better.
#
# `compare` therefore trains on each of the two tables, but scores every model on the *original* held-out rows. The
# cleaned table contains those held-out rows too, some of them corrected. Training on them would give away the
# answers, so `compare` leaves them out.
#
# `compare` repeats the training with several seeds, so that we can tell a gain from luck. Beside your `method` it
# always scores two baselines: `infonce`, which is ordinary contrastive training, and the untrained model.
#
# If you are on the practice table and have decided nothing, we simulate a reviewer with the answer key, the column
# `planted`. This reviewer reads the flagged rows, keeps the clean ones and corrects the wrong ones. Its cleaned table
# goes into a folder of its own, `answer-key`. As soon as you decide a row yourself, the cell uses your table instead.

# %% tags=["nbval-ignore-output"]
cleaned = write_cleaned(review, run.path / "cleaned.csv")  # this also reads what you have typed into audit.csv
decided = any(review.decisions)
if practice and not decided:
    cleaned = clean_by_answer_key(experiment, result, run.path / "answer-key" / "cleaned.csv")
comparison = compare(experiment, cleaned, seeds) if decided or practice else None
print(comparison or "Nothing is decided yet. Review some rows above, and run this cell again.")
if practice and not decided and UNDER_TEST:  # the mean score is a little higher after cleaning
    means = comparison.runs.query("model != 'untrained'").groupby("table")["score"].mean()
    assert 0 < means["after"] - means["before"] < 5

# %% [markdown]
# The columns `before` and `after` give the mean score over the seeds, with its standard deviation. The column `gain`
# gives the mean difference, with a 95% confidence interval. If that interval includes 0, the gain is *within noise*:
# these seeds cannot tell it from no gain at all. ("Noise" here means the variation from seed to seed, and not wrong
# rows.)
#
# The sentences under the scores recommend the model with the highest mean score. They recommend the cleaned table
# unless cleaning clearly hurt, because that table is free of the mistakes that you found.
#
# On the practice table, the mean score is a little higher after cleaning. Three seeds are often too few to establish a
# small gain. If a gain is within noise, raise `seeds` to narrow its interval.
#
# ## 8. Save the recommended model, and search with it
#
# `compare` keeps none of its models. So `train_best` now trains the model that the comparison recommended, and saves
# it in a folder inside the run folder. If no trained model has been recommended, we go on with the model of section 2.
#
# The progress bar below may show a much higher score than those of section 7. Do not compare them. A model trained on
# the cleaned table is scored here on that table's own held-out rows, which have been corrected and so are easier.
#
# To search quickly we build an **index**, which stores the vector of every gallery image. Each search then has only
# its own query to encode. The search box opens on the held-out row with the lowest doubt. Try your own text, and any
# image of the table or the path of any other image. With triplets, the image and the text form one query. With pairs
# there are two boxes: a text finds images, and an image finds the table's texts.

# %% tags=["nbval-ignore-output"]
advised = comparison is not None and comparison.best[0] != "untrained"
final = train_best(experiment, cleaned, comparison) if advised else run
print(f"Searching with the {final.config.method} model, which load_run({final.path.as_posix()!r}) opens.")

held_out = table.held_out[table.usable]
search_box(final, experiment, triplets[held_out][result.doubt[held_out].argmin()].tolist())

# %% [markdown]
# The page `docs/search.md` shows how to build an index and search it in your own program.
#
# ## 9. How good is the audit?
#
# For the practice table we know which rows are wrong, so we can check the audit against the answer key. With your own
# table, the next cell prints nothing.
#
# We measure a ranking by its **AUROC**: the probability that a wrong row, picked at random, has a higher doubt than a
# clean row, picked at random. A random ranking scores 0.5 and a perfect one scores 1. The printed table has a line
# for each kind of mistake, and the line `any` takes all four kinds together. The table calls a text that says nothing
# `vague_text`, one wrong word `wrong_word`, and a look-alike target `near_target`. The column `rows` counts the rows
# with that mistake. The column `problem right` is the share of the wrong rows that the audit flagged under the
# right problem. The last column is the AUROC of section 3's simple doubt, computed with the same folds.

# %% tags=["nbval-ignore-output"]
if practice:
    marked = marks(ranked).drop(columns="suspect right")
    planted = ranked.sort_values("line")["planted"].to_numpy()
    is_clean = torch.tensor(planted == "clean")
    simple = doubt.doubt(result.by_network)
    marked["simple doubt"] = [
        auroc(-simple, is_clean, ~is_clean if kind == "any" else torch.tensor(planted == kind)) for kind in marked.index
    ]
    print(marked.round(2).to_string())
    show(plots.kinds_figure(ranked, result.stop_after), "06_marks")

# %% jupyter={"source_hidden": true} tags=["hide-input"]
if practice and UNDER_TEST:  # checks of the sentences below
    assert (ranked["planted"].head(100) != "clean").sum() >= 85
    blatant = marked.loc[["reversed", "vague_text"]]
    subtle = marked.loc[["wrong_word", "near_target"]]
    assert (blatant["AUROC"] > 0.87).all() and (blatant["AUROC"] > blatant["simple doubt"]).all()
    assert subtle["AUROC"].between(0.55, blatant["AUROC"].min() - 0.05).all()
    assert (subtle["AUROC"] < subtle["simple doubt"] + 0.02).all()

# %% [markdown]
# Both panels follow a reader who goes down the ranking. The left panel shows what share of each kind of mistake the
# reader has met so far ("a near neighbour" is a look-alike target). The right panel shows what share of the last 50
# rows read were wrong. Its vertical line marks the last flagged row.
#
# Nearly all of the hundred most doubtful rows are wrong. Reversed rows and texts that say nothing (`vague_text`) are
# found early, and with a higher AUROC than the simple doubt gives. One wrong word (`wrong_word`) and a look-alike
# target (`near_target`) are much harder to find, because most of such a row is still right. For those two kinds the
# extra clues add nothing, as you can see by comparing the columns `AUROC` and `simple doubt` on their two lines.
# These numbers come from one seed, so do not read much into a difference of a few hundredths.
#
# In the right panel, wrong rows keep coming after the last flagged row, because near misses look almost clean. That is
# why the advice tells you to read on for as long as you keep finding mistakes.
#
# **Expect less on real data.** If a table makes a mistake consistently, such as calling every teal garment green, the
# models simply learn that mistake as the rule. With fewer than a few hundred rows the models have little to learn
# from, and the ranking is only a hint. The page `docs/your-own-data.md` has measurements on photographs.
#
# ## 10. Captions and class labels
#
# A table of pairs has an image column and a text column, and no reference. The text may be a caption, or a class label
# such as `dog`. Pass such a table as `data_root`, and every cell above works on it.
#
# ```text
# image,label
# images/0012.jpg,dog
# ```
#
# A pair has only one link that can fail, the one between its image and its text. Nothing tells a wrong image from a
# wrong text, so the audit counts every mismatch as a wrong text. That changes the earlier sections in these ways:
#
# - **Section 2.** The model is scored in both directions: `i2t` ranks the texts for each image, and `t2i` ranks the
#   images for each text. The score is the mean of the six recalls. With class labels, `i2t R@1` is the accuracy.
# - **Section 3.** The hypothesis of a wrong reference falls away. The audit measures the lift of the image among rival
#   images, and also the lift of the text among rival texts. A rival that has the row's own text is not counted against
#   that text, so a thousand images may share one label.
# - **Sections 4 and 5.** The spoiled versions get a random text, a similar text or an empty phrase. A table of class
#   labels gets no empty phrases. The linear model is another one, which finds the directions in which the images and
#   the texts vary together. In step 3, $f$ is the fraction of the mistakes that are random texts.
# - **Section 6.** There is nothing to exchange. A proposal is the text of the table that best fits the image, which for
#   class labels is the predicted class. You choose a new label from the table's own. In a spreadsheet, `text: cat`
#   corrects a label, and `target: PATH` replaces the image.
#
# Pairs also let us test the audit on mistakes that we did not plant. In the public dataset CIFAR-10N, crowd workers
# labelled small photographs whose true classes are known. The page `docs/pairs.md` reports how many of their wrong
# labels the audit finds, beside the library cleanlab.
#
# If you already have a vector for each image and each text, you need no table at all.
# `conesep_lib.audit.find_wrong(images, texts)` takes two arrays, and returns the doubt of each row.
#
# ## Exercises
#
# Replace each `raise NotImplementedError` with your answer. Until then, its check prints "Not attempted yet."
#
# ### Exercise 1 (easy): is it worth reading on?
#
# Suppose that you read the `count` rows with the highest doubt. `doubts` is a float tensor of shape `[N]`, and `wrong`
# is a Boolean tensor of the same shape that says which rows are truly wrong. Return the share of the rows read that are
# wrong, as a number from 0 to 1. This measure is called *precision at k*, where k is `count`.


# %%
def precision_at(doubts, wrong, count):
    raise NotImplementedError


check_precision_at(precision_at)

# %% [markdown]
# <details><summary>Solution</summary>
#
# ```python
# def precision_at(doubts, wrong, count):
#     return wrong[doubts.topk(count).indices].float().mean()
# ```
#
# Unlike the AUROC, precision needs the truth only for the rows that you read, so you can measure it on your own table.
#
# </details>
#
# ### Exercise 2 (medium): folds that do not leak
#
# `pairs`, an integer tensor of shape `[N, 2]`, holds the indices of each row's reference and target. Return an integer
# tensor of shape `[N]` with each row's fold, from 0 to `folds - 1`. Rows about the same two images, in either order,
# count as one pair, and must share a fold. Every fold must get the same number of pairs, give or take one.


# %%
def assign_folds(pairs, folds):
    raise NotImplementedError


check_assign_folds(assign_folds)

# %% [markdown]
# <details><summary>Solution</summary>
#
# ```python
# import torch
#
#
# def assign_folds(pairs, folds):
#     different, which = pairs.sort(dim=1).values.unique(dim=0, return_inverse=True)
#     return (torch.randperm(len(different)) % folds)[which]
# ```
#
# Sorting makes (a, b) and (b, a) the same pair. We deal the pairs into folds, and each row gets the fold of its pair.
#
# </details>
#
# ### Exercise 3 (hard): how noisy is the table?
#
# Section 3 supposed that the three ways of being wrong are equally common. We can instead estimate their shares from
# the evidence, with no labels. In this exercise $k$ runs over the four hypotheses of section 3, and not over the seven
# mistakes of section 5. Let $\pi_k$ be the share of rows for which hypothesis $k$ is true, and let $E_{ik}$ be the
# evidence for hypothesis $k$ in row $i$. Two facts tie these together. First, by Bayes' rule, the probability that
# hypothesis $k$ is true of row $i$ is proportional to $\pi_k E_{ik}$. Second, the mean of that probability over all
# the rows should be $\pi_k$ again.
#
# `log_evidence`, of shape `[N, 4]`, holds $\log E_{ik}$ in the order clean, reference, text, target. Return the shares
# that satisfy both facts, as a tensor of shape `[4]` that sums to 1. Hint: start from equal shares, and apply the two
# facts in turn until the shares stop changing.


# %%
def noise_shares(log_evidence):
    raise NotImplementedError


check_noise_shares(noise_shares)

# %% [markdown]
# <details><summary>Solution</summary>
#
# ```python
# import torch
#
#
# def noise_shares(log_evidence):
#     shares = torch.full((4,), 0.25)
#     for _ in range(200):
#         shares = torch.softmax(log_evidence + shares.log(), dim=1).mean(0)
#     return shares
# ```
#
# This is the expectation-maximisation (EM) algorithm for the weights of a mixture. The check gives your function
# exact evidence. The evidence from a real model is only approximate, and so are the shares that follow from it.
#
# </details>
#
# ## What we found
#
# - Count first. Finding missing images, repeated rows and blank texts takes no model.
# - Judge each row with a model that did not train on it. With no labels, you can still learn what mistakes look like,
#   by spoiling some rows on purpose.
# - The audit's doubt blends a classifier's evidence with the direct evidence of two models. It tells you where to
#   look, but only you can say whether a row is wrong or merely rare.
# - To measure what cleaning gained, score the models on the same untouched rows, over several seeds, beside a plain
#   baseline.
#
# ## What to read next
#
# - The next lesson, 07, turns from triplets to image-text pairs, where the study of wrongly matched data (*noisy
#   correspondence*) began. Lesson 08 then derives the linear model that this audit used, and trains with it.
# - To compare training methods on your table, run lesson 04 with
#   `-p dataset table -p data_root my/triplets.csv`.
# - Northcutt, Jiang and Chuang, *Confident Learning: Estimating Uncertainty in Dataset Labels* (JAIR, 2021), finds
#   wrong class labels from cross-validated predictions.
# - Brodley and Friedl, *Identifying Mislabeled Training Data* (JAIR, 1999), is an early use of folds to filter a
#   dataset.
# - van den Oord, Li and Vinyals, *Representation Learning with Contrastive Predictive Coding* (2018), shows why a
#   contrastive score estimates a ratio of probabilities, as our lift assumes.
