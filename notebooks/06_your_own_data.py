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
# different: nobody tells you which examples are wrong, but you are free to correct them.
#
# **The question.** You have a table in which each row is a **triplet**: a **reference** image, a **text** that asks
# for a change ("is teal instead of orange"), and the **target** image that a search should return. Some of the rows
# are wrong, and you have time to check a few hundred. Which rows should you check, and will correcting them give you a
# better model? The lesson also takes images with captions or class labels, as section 10 explains.
#
# **You will be able to** rank the rows of a table by how likely each is to be wrong (we call this an **audit**),
# explain how that ranking is computed, correct the worst rows, measure fairly what the corrections gained, and search
# with the resulting model. The audit is this course's own method, and is not in the paper.
#
# **It assumes** lesson 00 and Bayes' rule. **It takes** about 40 minutes to read, and a few minutes to run on a CPU,
# because it trains 18 small models.
#
# The lesson is also a tool, and it never changes your table. If you leave `data_root` empty, it works on a practice
# table whose mistakes we know. To use your own table, set `data_root` in the next cell and run every cell, or run this
# command in a terminal:
#
# ```sh
# papermill notebooks/06_your_own_data.ipynb out.ipynb -p data_root my/triplets.csv -p run_dir runs/mine
# ```
#
# The text describes the practice table with the default parameters. After you change anything, run all the cells
# below it.

# %% tags=["parameters"]
data_root = ""  # a table of triplets or pairs, such as a CSV or .xlsx file; empty for the practice table
encoding = "utf-8"  # of the table's text, such as cp1252 or utf-16
columns = ""  # the reference, text and target columns, or the image and text columns, if their names are unusual
image_folder = ""  # where the table's image paths start, as seen from its folder, if they are not found by themselves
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

of_models = ["data_root", "encoding", "columns", "image_folder", "backbone", "run_dir", "missing_images", "folds"]
of_models += ["method", "seed", "epochs", "batch_size", "learning_rate", "device", "retrain"]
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
from conesep_course.plots.style import KIND_LABELS, show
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
show_links("your-own-data", "datasets", "glossary")

# %% [markdown]
# ## 1. Read the table and count its simple faults
#
# A table needs a header and the three columns `reference`, `text` and `target`. The two image columns hold paths,
# which start from the table's folder. Any other column is carried along unchanged. The page `docs/datasets.md` lists
# the file formats.
#
# ```text
# reference,text,target
# images/0012.jpg,"is teal, and has no stripes",images/0015.jpg
# ```
#
# The practice table holds 1,800 triplets from **wardrobe**, the course's dataset of dyed garments, followed by a dozen
# repeated rows. We call a correct row **clean**. We made a fifth of the rows wrong, with equal numbers of four mistakes
# that people and captioning models make:
#
# - The two images are **reversed**, so that the text describes the opposite change.
# - The text **says nothing**. It is an empty phrase, such as "looks nicer".
# - One word of the text is wrong.
# - The target is a near neighbour of the right image, that is, an image that looks like it.
#
# The last two leave a row almost right, so we call them **near misses**. The column `planted` records which mistake we
# put into each row. It is our **answer key**, and no model reads it.
#
# `prepare_table` checks every image. It then passes each image and each text once through a frozen, pretrained
# network, the **backbone**, and caches the resulting vectors, the **features**. Your own table gets SigLIP. The
# practice table gets the much quicker `small`, which is a ResNet-18 for images with a MiniLM for texts. Every model in
# this lesson is a small network on top of the cached features, so we can afford to train many.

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
# cheap to fix. The column `first lines` tells you where in your file to find some examples.
#
# Counting cannot find the fault that this course is about: a row whose three parts are each fine, but whose text does
# not lead from its reference to its target. For that we need a model.
#
# ## 2. Train a first model
#
# The model is a **composer**: a network that combines a reference $r$ and a text $t$ into one unit vector, the
# **query**. It also turns any candidate image $y$ into a unit vector. The cosine between the two vectors is the
# **similarity** $s(r, t, y)$.
#
# A fifth of the rows are **held out**, which means that no model trains on them. (You can choose those rows yourself,
# by marking each row `train` or `val` in a column `split`.) To score the model, we let each held-out query search among
# all the held-out images.

# %% tags=["nbval-ignore-output"]
run = train(experiment)
print(", ".join(f"{name} {value:.1f}%" for name, value in run.metrics["recall"].items()), end=" ")
print(f"for {table.counts['queries']:,} held-out rows, among {table.counts['gallery']:,} images")
print(f"score {run.metrics['score']:.1f}; untrained {experiment.untrained.score:.1f}")
show(plots.search_figure(experiment, run.composer), "06_search")

# %% [markdown]
# R@10, or *recall at 10*, is the percentage of held-out rows whose own target is among the ten images that the model
# ranks first. The **score** is the mean of R@1, R@10 and R@50. Some held-out rows are wrong too, and even a good model
# misses their targets. So two scores can be compared only if they were measured on exactly the same rows.
#
# Each line of the figure has a reference and a text on the left, and then the five images that the model ranks first.
# A blue frame marks the row's own target. A text may make no sense, because nobody has corrected these rows.
#
# ## 3. From similarity to evidence that a row is wrong
#
# We want one number for each row that says how suspicious it is, which we will call the row's **doubt**. This section
# builds a simple version of it, and sections 4 and 5 extend that into the one that the audit reports.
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
# A lift of 50 means that the query singles out its target. A lift of 1 means that the target is no more probable than
# an image picked at random.
#
# Now we can weigh four **hypotheses** about a row: that it is clean, or that one of its three parts is wrong. For each
# hypothesis we ask how probable the row's target would be if that hypothesis were true. We divide by the probability
# of picking that target at random, and call the result the **evidence** $E$ for the hypothesis. Dividing does not
# change which hypothesis wins, but it lets us write each evidence in terms of lifts.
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
# **The first weakness is memorisation.** In section 3 the model judged rows that it had trained on, and a wrong row
# that has been memorised looks clean. The remedy is cross-validation. The audit deals the rows into groups called
# **folds**. For each fold it trains a fresh composer on the other folds' training rows, and lets it judge only the fold
# that it never saw. Rows about the same two images go into the same fold. Otherwise the network could memorise a row,
# and then find a repeat of that row clean.
#
# **The second weakness is that real mistakes are not random swaps.** Our hypotheses suppose that one part of the row
# was replaced by the same part of a random row. A reversed row is not like that, because it still has its own two
# images and its own text. To catch it, we have to run the row backwards, and compare $L(r, t, y)$ with $L(y, t, r)$.
# Other mistakes call for other measurements. So the audit takes about twenty measurements of each row, which we call
# **clues**:
#
# - The evidences of section 3, from the fold's network.
# - The same evidences from a linear model, which has little room to memorise. Lesson 08 derives it.
# - How well the row fits when it is run backwards.
# - How closely the text resembles a list of empty phrases.
# - How unlike the table's other images each image is. An odd image lowers every similarity, without making its row
#   wrong.
#
# How should the clues be weighed against each other? We have no labels to learn from, but we can make some. The audit
# copies rows of the table, and **spoils** each copy with one known mistake. It uses seven kinds: a reversed row, an
# empty phrase, a random reference, a random text, a random target, a similar text and a similar target. It then fits a
# linear classifier that uses the clues to tell each kind of spoiled copy from the table's own rows, which are mostly
# clean. Section 5 shows how the classifier's output becomes the doubt. First, let us see what the audit finds.

# %% tags=["nbval-ignore-output"]
result = audit(experiment, folds)
ranked = write_audit(experiment, result, review)  # the rows of audit.csv, as a DataFrame
print(f"Wrote {run.path / 'audit.csv'}.\n{result.advice}")
show(plots.doubt_figure(result), "06_doubt")
show(plots.worst_rows_figure(result), "06_worst")

# %% [markdown]
# The audit **flags** the rows that are doubtful enough to be worth reading. In the histogram, the hump on the left
# holds the rows that look clean, and the tail on the right holds the flagged rows. The spike in the tail comes
# from the empty phrases, which all get nearly the same doubt.
#
# The second figure shows the six most doubtful rows, each under the name of its likeliest problem. Check whether you
# agree. In a reversed row, the text describes the image on the left. The audit can be right that a row is wrong, and
# still name the wrong problem.
#
# The file `audit.csv` holds all your rows, with the most doubtful first. Beside each it gives the row's `line` in your
# file and its `doubt`. A flagged row also gets its `problem`, and sometimes a `proposal`, which is a suggested repair:
# to exchange the two images, or to take another text or target that fits better.
#
# Before you read single rows, look for patterns. The next cell groups the rows by a column of your choice, `group_by`,
# and counts how many rows of each group are doubted. If many flagged rows share an author or a source, you may be able
# to fix them all at once.

# %% tags=["nbval-ignore-output"]
grouping = group_by or ("captioner" if practice else "")
if grouping:
    print(by_column(result, grouping).head(10).to_string())
if practice and UNDER_TEST:  # the summary puts captioner C first
    assert by_column(result, "captioner").index[0] == "C"

# %% [markdown]
# In the practice table, the column `captioner` names three imaginary captioning models, and we gave all the texts that
# say nothing to the one called C. The audit was not told this, and the summary puts captioner C first.
#
# ## 5. From the classifier to the doubt and the flags
#
# For each row and each kind of mistake $k$, the classifier gives a ratio $\rho_k$. It says how many times more probable
# the row's clues are if the row has mistake $k$ than if the row is clean.
#
# The classifier cannot assume that all of the table's own rows are clean. So it treats the table as a mixture, in
# which a share $\pi_k$ of the rows has mistake $k$ and a share $\pi_0$ is clean, and it fits those shares too.
# Exercise 3 shows how that can be done without labels. Near misses look so much like clean rows that any share of them
# would fit, so the audit fixes theirs in advance. The shares are therefore good enough to weigh the mistakes against
# each other, but not to count the wrong rows.
#
# Section 3 took a plain mean over the ways of being wrong. We can now weight each way by its share, with both sums
# running over the seven mistakes:
#
# $$
# d_{\text{classifier}} = \log \frac{\sum_k \pi_k \, \rho_k}{\sum_k \pi_k}
# $$

# %% tags=["nbval-ignore-output"]
rho = result.log_ratio.double().exp()  # [N, 7]; pairs have fewer kinds of mistake
pi = result.shares[1:].double()  # [7]; shares[0] is the share of clean rows

by_classifier = (rho @ pi / pi.sum()).log()  # [N]

agreement = torch.corrcoef(torch.stack([by_classifier, result.doubt]))[0, 1]
print(f"The correlation between this doubt and the audit's is {agreement:.3f}.")
if practice and UNDER_TEST:
    assert agreement > 0.98

# %% [markdown]
# On the practice table, this is very nearly the doubt in `audit.csv`. The audit adds two things. The evidences of
# section 3 were derived for random swaps, so in a table where such swaps are common, it blends them in directly. And if
# a picture such as an "image removed" card stands in for many missing images, it puts that picture's rows first.
#
# A doubt $d$ does not take into account how rare wrong rows are. Before we look at a row, the odds that it is wrong are
# $(1 - \pi_0) / \pi_0$. Bayes' rule multiplies these odds by the ratio of the evidences, $e^d$:
#
# $$
# \frac{P(\text{wrong})}{P(\text{clean})} = e^{d} \; \frac{1 - \pi_0}{\pi_0}
# $$

# %% tags=["nbval-ignore-output"]
odds = result.doubt.exp() * (1 - result.shares[0]) / result.shares[0]  # [N] of being wrong

print(f"{(odds >= 1 / 3).sum():,} rows have odds of 1 to 3 or more, and the audit flagged {result.flagged.sum():,}.")
if practice and UNDER_TEST:
    assert (odds >= 1 / 3).equal(result.flagged)

# %% [markdown]
# A row is flagged if its odds are at least 1 to 3. That threshold is our choice: below it, you would expect to read
# more than four rows for each mistake that you find.
#
# ## 6. Review the most doubtful rows
#
# A high doubt means that the rest of the table does not explain this row. The row may be wrong. It may also be correct
# but rare, such as the only row that mentions buckles. So a person has to look. Prefer correcting a row to dropping
# it, because the model can still learn from a corrected row.
#
# For each row below you can **Keep** it, **Drop** it, **Exchange** its two images or **Take** the proposal. You can
# also type a new text or a new target, and press Enter. **Clear** makes the row undecided again, and **Undo** takes
# back your last click.

# %%
ReviewWidget(result, review).show()

# %% [markdown]
# Every decision is saved at once. It recognises its row by the content of the two images and the text, so it survives
# a restart, a new audit and edits to other rows.
#
# You can also review in a spreadsheet. Open `audit.csv`, and type `keep`, `drop`, `exchange`, `proposal`,
# `text: NEW TEXT` or `target: PATH` into the column `decision`. Save the file as "CSV UTF-8", and run the next cell.
# If a colleague and you decide the same row differently, both decisions are kept. The first one stands until you press
# **Show conflicts** and choose.
#
# ## 7. Clean the table, and measure the gain
#
# `write_cleaned` writes a new table in which your decisions are carried out. It is tempting to train on the cleaned
# table and compare its score with the score in section 2. That comparison would be unfair. You have just dropped or
# rewritten the hardest held-out rows, so the score would rise even if the model were no better.
#
# `compare` therefore trains on each of the two tables, but scores every model on the *original* held-out rows, and
# trains on no corrected version of them. It repeats the training with several seeds, so that we can tell a gain from
# luck. Beside your `method` it scores two baselines: `infonce`, which is ordinary contrastive training, and the
# untrained model.
#
# If you are on the practice table and have decided nothing, we simulate a reviewer with the answer key. This reviewer
# reads the flagged rows, keeps the clean ones and corrects the wrong ones. As soon as you decide a row yourself, the
# cell uses your decisions instead.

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
# these seeds cannot tell it from no gain at all, and you can raise `seeds` to narrow the interval. On the practice
# table, cleaning gains about 2 points.
#
# The sentences under the scores recommend the model with the highest mean score. They recommend the cleaned table
# unless cleaning clearly hurt, because that table is free of the mistakes that you found.
#
# ## 8. Save the recommended model, and search with it
#
# `train_best` trains the recommended model and saves it. This is an ordinary run on its table, so its score is measured
# on that table's own held-out rows. If nothing has been compared, we go on with the model of section 2.
#
# The search box opens on the held-out row with the lowest doubt. Try your own text, with any image of the table or the
# path of any other image. The page `docs/your-own-data.md` shows how to search from your own program.

# %% tags=["nbval-ignore-output"]
advised = comparison is not None and comparison.best[0] != "untrained"
final = train_best(experiment, cleaned, comparison) if advised else run
print(f"Searching with the {final.config.method} model, which load_run({final.path.as_posix()!r}) opens.")

held_out = table.held_out[table.usable]
search_box(final, experiment, triplets[held_out][result.doubt[held_out].argmin()].tolist())

# %% [markdown]
# ## 9. How good is the audit?
#
# For the practice table we can check the audit against the answer key. With your own table, the next cell prints
# nothing.
#
# We measure a ranking by its **AUROC**: the probability that a wrong row, picked at random, has a higher doubt than a
# clean row, picked at random. A random ranking scores 0.5 and a perfect one scores 1. The column `problem right` is
# the share of the wrong rows that the audit flagged under the right problem. The last column is the AUROC of section
# 3's simple doubt, computed with the same folds.

# %% tags=["nbval-ignore-output"]
if practice:
    marked = marks(ranked).drop(columns="suspect right")
    planted = ranked.sort_values("line")["planted"].to_numpy()
    is_clean = torch.tensor(planted == "clean")
    simple = doubt.doubt(result.by_network)
    marked["simple doubt"] = [
        auroc(-simple, is_clean, ~is_clean if kind == "any" else torch.tensor(planted == kind)) for kind in marked.index
    ]
    print(marked.round(2).rename(index=KIND_LABELS).to_string())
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
# reader has met so far. The right panel shows what share of the last 50 rows read were wrong.
#
# Nearly all of the hundred most doubtful rows are wrong. Reversed rows and texts that say nothing are found early, and
# with a higher AUROC than the simple doubt gives. The two near misses are much harder to find, because most of such a
# row is still right, and for them the extra clues add nothing. These numbers come from one seed, so do not read much
# into a difference of a few hundredths.
#
# In the right panel, wrong rows keep coming after the last flagged row. That is why the number of flags is no estimate
# of how many rows are wrong, and why the audit advises you to read on for as long as you keep finding mistakes.
#
# One kind of mistake is beyond any audit of this sort. If a table makes a mistake consistently, such as calling every
# teal garment green, the models simply learn that mistake as the rule.
#
# ## 10. Captions and class labels
#
# A table of **pairs** has an image column and a text column, and no reference. The text may be a caption, or a class
# label such as `dog`. Pass such a table as `data_root`, and every cell above works on it. A file of captions in
# Karpathy's or COCO's format works too.
#
# ```text
# image,label
# images/0012.jpg,dog
# ```
#
# A pair has only one link that can fail, the one between its image and its text. Nothing tells a wrong image from a
# wrong text, so the audit counts every mismatch as a wrong text. It measures the lift of the image among rival images,
# and also the lift of the text among rival texts. Its proposal is the text of the table that best fits the image, which
# for class labels is the predicted class. The model is scored in both directions, as lesson 07 explains, and section 8
# shows two search boxes: a text finds images, and an image finds texts.
#
# If you already have a vector for each image, and a vector or a class label for each text, you need no table at all.
# `conesep_lib.audit.find_wrong(images, texts)` returns the doubt of each row. The page `docs/your-own-data.md` reports
# how well it finds the wrong labels that crowd workers really gave, beside the library cleanlab.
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
# ### Exercise 3 (hard): fit the shares
#
# Section 3 supposed that the three ways of being wrong are equally common. We can instead fit their shares to the
# evidence, with no labels. Let $\pi_h$ be the share of rows for which hypothesis $h$ of section 3 is true, and let
# $E_{ih}$ be the evidence for that hypothesis in row $i$. Two facts tie these together. First, by Bayes' rule, the
# probability that $h$ is true of row $i$ is proportional to $\pi_h E_{ih}$. Second, the mean of that probability over
# all the rows should be $\pi_h$ again.
#
# `log_evidence`, of shape `[N, 4]`, holds $\log E_{ih}$. Return the shares that satisfy both facts, as a tensor of
# shape `[4]` that sums to 1. Hint: start from equal shares, and apply the two facts in turn until the shares stop
# changing.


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
# This is lesson 01's EM algorithm, with only the mixture's weights left to fit.
#
# </details>
#
# ## What we found
#
# - Count first. Finding missing images, repeated rows and blank texts takes no model.
# - Judge each row with a model that did not train on it. With no labels, you can still learn what mistakes look like,
#   by spoiling some rows on purpose.
# - The doubt tells you where to look, but only you can say whether a row is wrong or merely rare.
# - To measure what cleaning gained, score the models on the same untouched rows, over several seeds, beside a plain
#   baseline.
#
# ## What to read next
#
# - Lesson 07 turns from triplets to image-text pairs, where the study of wrongly matched data began.
# - Northcutt, Jiang and Chuang, *Confident Learning: Estimating Uncertainty in Dataset Labels* (JAIR, 2021), finds
#   wrong class labels from cross-validated predictions.
# - van den Oord, Li and Vinyals, *Representation Learning with Contrastive Predictive Coding* (2018), shows why a
#   contrastive score estimates a ratio of probabilities, as our lift assumes.
