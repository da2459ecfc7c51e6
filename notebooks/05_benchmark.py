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
# # 05 · The evidence: which of the paper's claims hold?
#
# **The question.** The ConeSep paper reports one training run for each number in its tables, and its lead over the nearest
# rival is about one percentage point of recall. Would that lead survive another random seed, or another pretrained model? Does each part
# of the method do
# what the paper says it does? In this lesson we repeat the paper's experiments with several seeds. We also add **controls**, which are
# runs made only to test an explanation.
#
# **You will be able to** put an interval on the difference between two methods and say what it shows, and design a control. You will
# also be able to read an **ablation**, a run with one part of a method removed, without being misled by it.
#
# **It assumes** lessons 00 to 04, and that you know what a standard deviation is. **It takes** about 50 minutes to read and
# about a minute to run. Most figures are drawn from stored tables of runs, which took hours to compute.
#
# **What these experiments cannot show.** The paper trains BLIP-2, a model of about a billion parameters, on the datasets
# FashionIQ and CIRR. We train a small network on frozen features, with other data. **Our results can neither confirm nor
# refute the paper's figures.** They test whether the paper's ideas carry over. Every number in this lesson is ours unless we
# say otherwise, and the paper's own tables are in `docs/paper.md`.
#
# On a first reading, skip the next cell. It holds the parameters for running the experiments yourself, which section 8
# explains. If you change a value later, some results will still come from the old value. A cell that needs such a result prints an
# "Out of date" note, which names the cells to run again.

# %% tags=["parameters"]
studies = "none"  # to redo; all, or some of main, ablations, sweeps, btu, dropout, plus, aligned and start
methods = "all"  # redo only these, separated by commas
sigmas = "all"  # likewise; any from 0 to 1
seeds = "all"  # likewise; all is 0, 1 and 2
workers = 1  # runs at once
results_dir = ""  # where redone tables go; empty for runs/studies
dataset = "wardrobe"  # for whatever is trained here; wardrobe, shoes, fashioniq, cirr, table or embeddings
data_root = ""  # the dataset's folder, or a table's file
missing_images = "error"  # error, or skip to go on without unusable images
backbone = "auto"  # small, siglip, blip2, hf:REPO, or an open_clip model
epochs = "auto"  # as in 04_train
batch_size = 128  # triplets in a step
device = "auto"  # auto, cpu, mps, cuda or cuda:N

# %%
import ipywidgets
import pandas as pd
from IPython.display import Markdown, display
from scipy import stats
from torch.testing import assert_close

from conesep_course import UNDER_TEST
from conesep_course.exercises.studies import check_optimism, check_seeds_needed, check_standard_errors
from conesep_course.links import show_links
from conesep_course.parameters import read_parameters
from conesep_course.plots import study_plots as plots
from conesep_course.plots.style import show
from conesep_course.plots.widgets import explore
from conesep_course.studies import plans
from conesep_course.studies.claims import by_setting, claims, side_by_side
from conesep_course.studies.costs import costs
from conesep_course.studies.published import by_seed, markdown, published
from conesep_lib import Config, prepare
from conesep_lib.comparing import gap
from conesep_lib.studies import results_folder
from conesep_lib.studies.grid import Grid
from conesep_lib.studies.plans import HALF_BLIND, NOISES, Selection
from conesep_lib.studies.tables import noise_name, rows, summary

of_a_run = ["dataset", "data_root", "missing_images", "backbone", "epochs", "batch_size", "device"]
given = read_parameters(globals(), [*of_a_run, "studies", "methods", "sigmas", "seeds", "workers", "results_dir"])
config = Config(**{name: given[name] for name in of_a_run})
redoing = studies != "none"
at_defaults = config.identity == Config().identity
selection = Selection(studies if redoing else "all", methods, sigmas, seeds)  # bad values stop here
if redoing:
    selection.trials(config)
    grid = Grid(config, results_folder(str(results_dir)), workers)

tables = {study: published(study, None) for study in plans.STUDIES}  # each has one row for each stored run
settings = by_setting(tables["main"])
siglip, shoes, wardrobe = settings.values()

# %% tags=["nbval-ignore-output"]
show_links("results", "method", "paper", "glossary")

# %% [markdown]
# ## 1. How to compare two methods
#
# ### What is trained, and on what
#
# Every method trains the same **composer**: the small network that turns a reference image and a text into a **query**, the vector
# that we search with. The composer reads features from a **backbone**, a pretrained encoder that stays frozen.
#
# A **recall** is the percentage of queries whose target is among the first k results. Each dataset uses a few recalls, and a run's
# **score** is their mean after the last epoch. So a **point** is one percentage point of recall.
#
# We use three **settings**, each a dataset with a backbone.
#
# | setting | dataset | backbone |
# | --- | --- | --- |
# | wardrobe | the course's built-in images of dyed garments, with generated texts | `small`: ResNet-18 for images and MiniLM for texts, two encoders that were trained separately |
# | Shoes with `small` | photographs of shoes, here at 128 px, with texts written by people | `small` again |
# | Shoes with SigLIP | the same photographs | SigLIP, whose image and text encoders were trained together, as the paper's were. We call such a backbone **aligned** |
#
# Before training, we make a share σ of the training triplets wrong, in one of three ways. The noise is mixed unless we say otherwise.
#
# - **Mixed noise** gives a triplet one part from another triplet. That part is the reference in a third of the wrong triplets, the
#   text in another third, and the target in the rest.
# - **Hard noise** picks the triplets whose reference and target look most alike, and shuffles their texts. It is hard to detect
#   because the two images still match.
# - **Realistic noise** imitates the mistakes that people make: one wrong word, the two images exchanged, a look-alike as the
#   target, or a text that says nothing.
#
# ### Equal tuning
#
# A comparison is fair only if both sides were prepared equally well. So each method gets three tries at its learning rate, at
# each of σ = 0.2, 0.5 and 0.8. For these tries we set aside a part of the training set, train on the rest, and score on the part set
# aside. These **held-out** triplets are as noisy as the rest. We never choose a learning rate on the test queries, which give the scores
# that we report. If we did, we would report each method's luckiest try, and its score would be too high. Exercise 2 measures by how
# much.
#
# ### The paired interval
#
# A run's random **seed** decides which triplets are made wrong, the first weights and the order of the batches. Another seed
# gives another score, so we repeat each run with three seeds, or with ten for the comparisons that the README makes.
# `docs/results.md` lists which runs have ten.
#
# Two methods that share a seed also share its luck. We therefore compare them in pairs: for each of the $n$ seeds that both
# have, we subtract one score from the other. Let $\bar d$ be the mean of these differences, and $s_d$ their standard
# deviation. We call $\bar d$ the **gap**. Its 95% confidence interval is
#
# $$\bar d \;\pm\; t_{n-1} \, \frac{s_d}{\sqrt n}$$
#
# The factor $t_{n-1}$ comes from Student's t distribution. It is about 4.3 for three seeds and 2.3 for ten, since a few seeds
# give only a rough idea of $s_d$. We call the part after the ± the **margin**.


# %%
def interval(differences):
    n = len(differences)
    return differences.mean(), stats.t.ppf(0.975, n - 1) * differences.std() / n**0.5


# %% [markdown]
# ### One rule, four conclusions
#
# Every comparison of stored runs in this course ends in one of four conclusions.
#
# | conclusion | when | what it means |
# | --- | --- | --- |
# | **within noise** | the interval includes 0 | these seeds cannot tell which side is ahead. This is no proof that the two are equal |
# | **trivial** | the interval excludes 0, but the gap is under 0.5 points in size | the difference is real, and too small to matter |
# | **higher** | otherwise, if the gap is positive | the first of the two is ahead |
# | **lower** | otherwise, if the gap is negative | the first of the two is behind |
#
# "Noise" in "within noise" is the variation from seed to seed, and has nothing to do with wrong triplets.
#
# A score runs from 0 to 100, but some of our other measures run from 0 to 1. For those, we call a gap trivial if it is under 0.02. One
# such measure is the **AUROC**, which says how
# well a method finds the wrong triplets. After training, each method ranks the training triplets from most to least trusted. A method
# with no ranking of its own uses the cosine between each query and its target. Now pick one clean triplet and one wrong triplet at random.
# The AUROC is the chance that the clean one is the more trusted. Guessing gives 0.5, and a perfect ranking gives 1.
#
# Let us write the rule, and apply it to four comparisons at σ = 0.5. Three of them compare ConeSep's score with that of another method:
# ordinary training (`infonce`), the paper's main rival (`tme`), and ConeSep's main loss used alone (`robust`). The fourth compares ConeSep's
# AUROC with guessing. The second and the fourth use hard noise, and the other two use mixed noise. `by_seed` looks up a method's stored
# results, one for each seed.


# %%
def conclusion(mean, margin, smallest):
    if abs(mean) <= margin:
        return "within noise"
    if abs(mean) < smallest:
        return "trivial"
    return "higher" if mean > 0 else "lower"


def conesep_against(rival, noise):  # on wardrobe: one difference for each seed
    return by_seed(wardrobe, "conesep", noise=noise, sigma=0.5) - by_seed(wardrobe, rival, noise=noise, sigma=0.5)


examples = [
    ("score against infonce", "score", conesep_against("infonce", "mixed")),
    ("score against tme, hard noise", "score", conesep_against("tme", "hard")),
    ("score against robust", "score", conesep_against("robust", "mixed")),
    ("AUROC against guessing, hard noise", "auroc", by_seed(siglip, "conesep", "auroc", noise="hard") - 0.5),
]
for name, measure, differences in examples:
    mean, margin = interval(differences)
    ours, library = conclusion(mean, margin, 0.5 if measure == "score" else 0.02), gap(differences, measure)
    assert_close([float(mean), float(margin)], [library.mean, library.margin])
    assert ours == library.conclusion
    print(f"ConeSep's {name}: by seed {differences.round(3).tolist()}, so {library}, {ours}")

# %% [markdown]
# The first three lines are on wardrobe. In the third, the differences do not even agree in sign, so one seed alone could have
# made either method look like the winner. The last line is on Shoes with SigLIP, and shows why we need the word "trivial". The
# interval excludes 0, but an AUROC of 0.509<!-- runs("conesep", "siglip", measure="auroc", noise="hard") --> is of no use for finding wrong triplets.
#
# From here on, each comparison gives its conclusion in words, and then its gap and margin in brackets. "ConeSep's gap to a method" means
# ConeSep's score minus that method's, so a positive gap favours ConeSep.
#
# ## 2. The main results: ConeSep against its rivals
#
# These are the methods that we compare. The last two are controls, so they are not meant for use.
#
# | name | what it does |
# | --- | --- |
# | `infonce` | ordinary contrastive training with the InfoNCE loss, which trusts every triplet |
# | `sprc` | SPRC: InfoNCE, plus a second query that must find the target without seeing the reference |
# | `robust` | trains only with the loss $L_{robust}$ of lesson 02, which pushes each query away from the other triplets' targets. Every method further down this table builds on this loss |
# | `small_loss` | trains only on the triplets whose loss is small, since those are likely to be clean (lesson 00) |
# | `tme` | TME: `small_loss`, plus two extra queries. One leaves out the text, and the other leaves out the reference |
# | `habit` | HABIT: gives each triplet a weight, which depends on how closely its query's vector and its target's vector are related (their mutual information). It also keeps the model's similarities close to those of the previous epoch |
# | `intent` | INTENT: adds a loss that asks each query to prefer its own target to the closest of the batch's other targets |
# | `conesep` | ConeSep as the paper describes it |
# | `conesep_release` | ConeSep as the authors' code computes it, as far as our composer allows. Their code differs from the paper's description, and `docs/paper.md` says how |
# | `conesep_plus` | **this project's own extension**, which lesson 08 builds. We designed it on these two datasets, which gives it an advantage |
# | `conesep_random` | a control: ConeSep, except that a *random* half of each batch is called noisy |
# | `oracle` | a control: it is told which triplets are clean, and trains on those alone |
#
# SPRC, TME, HABIT and INTENT are the paper's rivals. We adapted them to our composer, so they are not their authors' models.
# We ran SPRC only with SigLIP, so its line in the figure is empty in the other two settings.
#
# The figure has a row for each setting, and a column for each kind and amount of noise. Each tick is one seed, each dot is
# their mean, and each panel has its own scale.
#
# The table under the figure gives the scores of two composers that see only the reference image, or only the text. It shows how far a
# model can get without combining the two. Each of its entries is a mean ± a standard deviation over the seeds.

# %%
show(plots.main_figure(tables["main"], "The score of every method after the last epoch, in three settings"), "05_main")
half_blind = {name: summary(rows(runs, label=tuple(HALF_BLIND))) for name, runs in settings.items()}
print(pd.concat(half_blind).to_string())

# %% [markdown]
# The table gives us a yardstick. On wardrobe at σ = 0.8, for example, the text alone scores 30.1<!-- runs("text_only", "wardrobe", sigma=0.8) -->. A method that scores about the same has
# gained little from seeing the reference too.
#
# ### Does ConeSep protect against noise?
#
# We first compare ConeSep with ordinary training, at σ = 0.8. The answer depends on the setting.
#
# - **On wardrobe**, noise takes InfoNCE from 78.5<!-- runs("infonce", "wardrobe", sigma=0) --> on clean data down to 31.6<!-- runs("infonce", "wardrobe", sigma=0.8) -->.
#   ConeSep scores 42.1<!-- runs("conesep", "wardrobe", sigma=0.8) -->, which is much higher (+10.5 ± 0.5<!-- lead("conesep", "infonce", "wardrobe", sigma=0.8) -->).
# - **On Shoes with `small`**, InfoNCE falls from 44.3<!-- runs("infonce", "shoes", sigma=0) --> to 30.4<!-- runs("infonce", "shoes", sigma=0.8) -->.
#   ConeSep scores 32.8<!-- runs("conesep", "shoes", sigma=0.8) -->, which is higher again (+2.4 ± 1.7<!-- lead("conesep", "infonce", "shoes", sigma=0.8) -->).
# - **On Shoes with SigLIP**, InfoNCE falls only from 55.1<!-- runs("infonce", "siglip", sigma=0) --> to 48.0<!-- runs("infonce", "siglip", sigma=0.8) -->.
#   ConeSep scores 47.2<!-- runs("conesep", "siglip", sigma=0.8) -->, which is lower (−0.7 ± 0.3<!-- lead("conesep", "infonce", "siglip", sigma=0.8) -->).
#   Averaged over all four values of σ, ConeSep scores lower than InfoNCE in this setting too (−1.3 ± 0.8<!-- lead("conesep", "infonce", "siglip", sigma=(0, 0.2, 0.5, 0.8)) -->).
#
# So ConeSep's benefit is largest where wrong triplets do the most damage. Section 3 looks into the case of SigLIP.
#
# ### Is all of ConeSep needed for that?
#
# ConeSep adds three ideas to $L_{robust}$.
#
# 1. Geometric Fidelity Quantization (GFQ) splits each batch into a clean half and a noisy half. This split is the **partition**.
# 2. Negative Boundary Learning (NBL) gives each query an **anchor**, a second vector that stands for what the query does not want.
# 3. Boundary-based Targeted Unlearning (BTU) moves the queries of the noisy half towards their anchors.
#
# To see what the three add, we compare ConeSep with `robust`, which has none of them. We stay at σ = 0.8.
#
# - **On wardrobe**, `robust` scores 44.3<!-- runs("robust", "wardrobe", sigma=0.8) -->, and ConeSep's gap to it is within noise (−1.6 ± 3.1<!-- lead("conesep", "robust", "wardrobe", sigma=0.8) -->).
# - **On Shoes with `small`**, `robust` scores 30.3<!-- runs("robust", "shoes", sigma=0.8) -->, and ConeSep is higher (+2.5 ± 1.5<!-- lead("conesep", "robust", "shoes", sigma=0.8) -->).
# - **On Shoes with SigLIP**, `robust` scores 48.6<!-- runs("robust", "siglip", sigma=0.8) -->, and ConeSep is lower (−1.5 ± 1.2<!-- lead("conesep", "robust", "siglip", sigma=0.8) -->).
#
# So at σ = 0.8, the three ideas pay off only on Shoes with `small`. Even there, the benefit needs heavy noise.
# At σ = 0.2, ConeSep scores lower than `robust` in that setting (−2.2 ± 1.0<!-- lead("conesep", "robust", "shoes", sigma=0.2) -->).
#
# On wardrobe, ConeSep's large gain over InfoNCE needs only $L_{robust}$.
# That loss alone already scores much higher than InfoNCE (+12.5 ± 1.8<!-- lead("robust", "infonce", "wardrobe", sigma=0.8) -->).
#
# ### Does it matter which half GFQ calls noisy?
#
# The control `conesep_random` answers this question, because it replaces GFQ's choice with a coin toss. We compare ConeSep with this
# control, and average the gap over σ = 0.2, 0.5 and 0.8.
#
# - **On wardrobe**, the average gap is within noise (+0.5 ± 1.8<!-- lead("conesep", "conesep_random", "wardrobe", sigma=(0.2, 0.5, 0.8)) -->).
#   At σ = 0.2 alone, it is also within noise (+3.0 ± 4.2<!-- lead("conesep", "conesep_random", "wardrobe", sigma=0.2) -->).
#   At σ = 0.8 the control scores 44.0<!-- runs("conesep_random", "wardrobe", sigma=0.8) -->, and ConeSep is lower (−1.9 ± 0.8<!-- lead("conesep", "conesep_random", "wardrobe", sigma=0.8) -->).
# - **On Shoes with `small`**, ConeSep is lower than the control on average (−0.8 ± 0.1<!-- lead("conesep", "conesep_random", "shoes", sigma=(0.2, 0.5, 0.8)) -->).
# - **On Shoes with SigLIP**, the average gap is within noise (−0.2 ± 0.9<!-- lead("conesep", "conesep_random", "siglip", sigma=(0.2, 0.5, 0.8)) -->).
#
# Under mixed noise, then, we find no evidence that GFQ's choice adds to the score. That is a surprise, because the control unlearns
# clean and wrong triplets alike, and we would expect it to suffer for that. Section 6 asks why it still works.
#
# ### What happens on clean data?
#
# ConeSep calls half of every batch noisy, even when no triplet is wrong. At σ = 0 it scores lower than InfoNCE on wardrobe (−2.1 ± 0.4<!-- lead("conesep", "infonce", "wardrobe", sigma=0) -->),
# lower on Shoes with `small` (−2.9 ± 0.2<!-- lead("conesep", "infonce", "shoes", sigma=0) -->),
# and lower with SigLIP (−2.4 ± 0.2<!-- lead("conesep", "infonce", "siglip", sigma=0) -->).
#
# `conesep_release`, which follows the authors' code, shows no such drop on clean data.
# Its gap to InfoNCE is within noise on wardrobe (−0.2 ± 0.7<!-- lead("conesep_release", "infonce", "wardrobe", sigma=0) -->),
# within noise on Shoes with `small` (+0.1 ± 1.5<!-- lead("conesep_release", "infonce", "shoes", sigma=0) -->),
# and within noise with SigLIP (−0.3 ± 0.5<!-- lead("conesep_release", "infonce", "siglip", sigma=0) -->).
#
# ### What happens under hard noise?
#
# Hard noise is the paper's main concern, and TME is the method that the paper sets out to beat.
# Under hard noise, ConeSep scores lower than TME on wardrobe (−9.9 ± 4.7<!-- lead("conesep", "tme", "wardrobe", noise="hard") -->),
# lower on Shoes with `small` (−2.4 ± 1.1<!-- lead("conesep", "tme", "shoes", noise="hard") -->),
# and lower with SigLIP (−3.1 ± 1.4<!-- lead("conesep", "tme", "siglip", noise="hard") -->).
#
# Shoes with `small` shows why this noise is hard. When only the text is wrong, the reference and the target still belong together, and
# they look very alike. So the query lands close to its target. GFQ takes that closeness for a sign of a clean triplet. Its AUROC is only
# 0.26<!-- runs("conesep", "shoes", measure="auroc", noise="hard") -->, which is under the 0.5 of guessing: GFQ tends to trust the wrong triplets more than the clean ones.
#
# In this setting, even finding every wrong triplet would not solve the problem. The two images of such a triplet still teach the model
# which shoes resemble each other, and dropping the triplet throws that away.
# InfoNCE, which keeps the wrong triplets, scores higher than the oracle, which drops them (+4.1 ± 0.6<!-- lead("infonce", "oracle", "shoes", noise="hard") -->).
#
# ### Explore the results
#
# Choose a setting, a noise and a measure. Besides the score, you can see how well each method found the wrong triplets. For
# `conesep_random` the AUROC is that of GFQ's ranking, which the control computes and then ignores.

# %%
explore(
    lambda setting, noise, measure: plots.ranking_figure(
        settings[setting], settings[setting]["dataset"].iloc[0], noise, measure
    ),
    "05_explore",
    setting=ipywidgets.Dropdown(options=list(settings), description="setting"),
    noise=ipywidgets.Dropdown(
        options=[(noise_name(*each), each) for each in NOISES], index=2, description="noise"
    ),
    measure=ipywidgets.Dropdown(
        options=[(name, key) for key, name in plots.MEASURES.items()], index=1, description="measure"
    ),
)

# %% [markdown]
# ## 3. Why the results differ with SigLIP
#
# ### Is it the features, or the composer's starting point?
#
# Moving from `small` to SigLIP changes two things at once. First, the features are different. Second, the composer has a good starting
# point. SigLIP puts images and texts in one space, so adding the reference's vector to the text's gives a query that works before any training.
#
# To separate the two effects, we keep SigLIP's features and σ = 0.8, and change only the composer. We try three composers, and tune the
# learning rates again for each.
#
# | composer | its query before training | its score before training |
# | --- | --- | --- |
# | **our usual one** for SigLIP, which learns only small corrections to its starting query | reference + 3 × text, after subtracting the mean image vector from the reference and the mean text vector from the text | 45.2<!-- runs("infonce", "siglip", study="start", measure="untrained") --> |
# | **from the plain sum**: a larger network, free to move far from its start | reference + text | 32.4<!-- runs("infonce, from the plain sum", "siglip", study="start", measure="untrained") --> |
# | **from scratch**: the network that we use with `small` | random | 5.3<!-- runs("infonce, from scratch", "siglip", study="start", measure="untrained") --> |
#
# We also measure memorisation. A wrong triplet counts as **memorised** if, after training, its query ranks its given target first
# among the targets of a batch. This count is somewhat too high. If only the reference is wrong, the text still describes the target. The
# model may then find the target from the text alone, and we count the triplet although nothing was memorised.
#
# In the figure, the four rows that give only a method's name use our usual composer.

# %%
show(
    plots.measures_figure(
        tables["start"],
        list(plans.WHY_BACKBONE),
        ["score", "memorised"],
        "Four methods with three composers, on Shoes with SigLIP at σ = 0.8",
    ),
    "05_start",
)

# %% [markdown]
# **From the plain sum** is the case most like the paper's: a pretrained start, and a network that can fit anything.
# InfoNCE memorises a share of 0.79<!-- runs("infonce, from the plain sum", "siglip", study="start", measure="memorised") --> of the wrong triplets.
# ConeSep memorises a share of only 0.22<!-- runs("conesep, from the plain sum", "siglip", study="start", measure="memorised") -->, which is far lower (−0.570 ± 0.009<!-- lead("conesep, from the plain sum", "infonce, from the plain sum", "siglip", study="start", measure="memorised") -->).
# So ConeSep limits memorisation, as it is meant to. It scores 42.7<!-- runs("conesep, from the plain sum", "siglip", study="start") -->, and we compare that with the other three methods on this composer.
#
# - InfoNCE scores 40.4<!-- runs("infonce, from the plain sum", "siglip", study="start") -->, and ConeSep's score is higher (+2.3 ± 0.8<!-- lead("conesep, from the plain sum", "infonce, from the plain sum", "siglip", study="start") -->).
# - TME scores 41.8<!-- runs("tme, from the plain sum", "siglip", study="start") -->, and ConeSep's score is higher, though the interval only just excludes 0 (+0.9 ± 0.9<!-- lead("conesep, from the plain sum", "tme, from the plain sum", "siglip", study="start") -->).
# - `robust` scores 43.4<!-- runs("robust, from the plain sum", "siglip", study="start") -->, and ConeSep's gap to it is within noise (−0.5 ± 3.4<!-- lead("conesep, from the plain sum", "robust, from the plain sum", "siglip", study="start") -->).
#
# **From scratch**, on the very same features, InfoNCE scores 33.4<!-- runs("infonce, from scratch", "siglip", study="start") --> and ConeSep
# 28.6<!-- runs("conesep, from scratch", "siglip", study="start") -->, which is lower (−4.8 ± 0.5<!-- lead("conesep, from scratch", "infonce, from scratch", "siglip", study="start") -->).
# A likely reason is that ConeSep judges triplets by the model's own similarities, which are worth little in a short run from random weights.
#
# **With our usual composer**, even InfoNCE memorises a share of only 0.26<!-- runs("infonce", "siglip", study="start", measure="memorised") -->, so ConeSep has little to prevent.
# The usual composer also starts very well. Its score *before* training is higher than the plain-sum composer's score *after* training
# with InfoNCE (+4.8 ± 0.3<!-- runs("infonce", "siglip", study="start", measure="untrained") - runs("infonce, from the plain sum", "siglip", study="start") -->).
# The two composers differ in several ways, and this experiment does not say which difference matters.
#
# To answer our question: the features alone do not decide how ConeSep fares. On the same features, its gap to InfoNCE changes with the composer.
#
# ### Does GFQ's boundary work with SigLIP?
#
# A triplet's **similarity** is the cosine between its query and its target. GFQ compares it with a boundary $\mathbb B$, the mean
# similarity of triplets made from images of random pixels (lesson 01). For this to work, the boundary should lie between the similarities
# of the wrong triplets and those of the clean ones. The table shows where it lies after training ConeSep with SigLIP.

# %%
places = {"boundary": "boundary", "clean_similarity": "mean of clean", "wrong_similarity": "mean of wrong"}
places |= {"below_boundary": "share below boundary", "auroc": "AUROC"}
noisy_runs = rows(siglip, label="conesep", noise="mixed", sigma=(0.2, 0.5, 0.8))
print(noisy_runs.groupby("sigma")[list(places)].mean().rename(columns=places).round(2).to_string())

# %% [markdown]
# At σ = 0.5 the wrong triplets have a mean similarity of 0.03<!-- runs("conesep", "siglip", measure="wrong_similarity", sigma=0.5) -->, and the clean ones
# 0.32<!-- runs("conesep", "siglip", measure="clean_similarity", sigma=0.5) -->. The boundary is at 0.36<!-- runs("conesep", "siglip", measure="boundary", sigma=0.5) -->, above both means.
# The boundary is so high because all images of random pixels look alike to the backbone. The reference and the target of a
# random triplet therefore match, although they mean nothing.
#
# This matters because GFQ ranks triplets by their **fidelity**, which measures how far their similarity exceeds the boundary.
# Every triplet under the boundary has the same fidelity, 0, so GFQ cannot rank those triplets. Here they
# are a share of 0.75<!-- runs("conesep", "siglip", measure="below_boundary", sigma=0.5) --> of the training set. GFQ's AUROC is 0.71<!-- runs("conesep", "siglip", measure="auroc", sigma=0.5) -->.
# For comparison, take the model trained with InfoNCE, and rank the triplets by their similarity, with no boundary. That ranking has an
# AUROC of 0.89<!-- runs("infonce", "siglip", measure="auroc", sigma=0.5) -->, which is higher (+0.185 ± 0.085<!-- lead("infonce", "conesep", "siglip", measure="auroc", sigma=0.5) -->).
# Section 4 tries a repair.
#
# ### How much depends on the baseline's dropout?
#
# So far, ConeSep has had little to offer when the composer memorises little. If memorisation is what matters, ConeSep's advantage should
# grow when the composer memorises freely. We test that with the backbone `small`. All our methods train with dropout, which makes
# memorising harder. So let us turn dropout off for both InfoNCE and ConeSep, at σ = 0.5. We do not tune the learning rates again.

# %%
title = "InfoNCE and ConeSep with and without dropout, at σ = 0.5"
show(plots.datasets_figure(tables["dropout"], list(plans.DROPOUT), title), "05_dropout")

# %% [markdown]
# On Shoes without dropout, InfoNCE scores 28.6<!-- runs("infonce, no dropout", "shoes", study="dropout") --> and ConeSep 37.2<!-- runs("conesep, no dropout", "shoes", study="dropout") -->,
# which is much higher (+8.7 ± 1.2<!-- lead("conesep, no dropout", "infonce, no dropout", "shoes", study="dropout") -->).
# With dropout, InfoNCE scores 36.4<!-- runs("infonce", "shoes", study="dropout") --> and ConeSep 37.0<!-- runs("conesep", "shoes", study="dropout") -->, and the gap is within noise (+0.6 ± 0.7<!-- lead("conesep", "infonce", "shoes", study="dropout") -->).
# So dropout gives InfoNCE nearly the protection that ConeSep has. Had we left dropout out of the baseline, we would have reported a
# large win for ConeSep.
#
# On wardrobe without dropout, ConeSep is higher than InfoNCE (+34.2 ± 0.8<!-- lead("conesep, no dropout", "infonce, no dropout", "wardrobe", study="dropout") -->).
# With dropout the gap narrows, but ConeSep remains higher (+21.4 ± 1.4<!-- lead("conesep", "infonce", "wardrobe", study="dropout") -->). There, dropout alone is not enough.
#
# ## 4. Ablations and sweeps: which parts and hyperparameters matter?
#
# ### Removing one part at a time
#
# An ablation removes one part of a method and trains again. The paper finds that every removal hurts, at σ = 0.2. We met the
# boundary and the fidelity in section 3. Here is a reminder of three other parts, from lessons 02 to 04.
#
# - The **negative prompt** is a learned vector that tells the composer to make an anchor in place of a query.
# - The **transport plan** spreads each query's label over the batch's targets and anchors, which makes a **soft label**. A **hard label**
#   names just one target or anchor.
# - The **mask** forbids the plan to send a noisy query to its own target, or a clean query to its own anchor.
#
# ConeSep also has three losses besides $L_{robust}$. The losses $L_{inter}$ and $L_{intra}$ shape the anchors, and $L_{ul}$ is BTU's
# unlearning loss. We do not have the paper's exact variants, so the table defines ours.
#
# | without | what we do instead |
# | --- | --- |
# | Gaussian sampling | compute the boundary $\mathbb B$ from real images paired at random, in place of images of random (Gaussian) pixels |
# | the boundary | set $\mathbb B = 0$ |
# | the fidelity | call a triplet clean whenever its similarity exceeds $\mathbb B$ |
# | the negative prompt | make the anchor with a fixed vector of zeros, in place of the learned one |
# | the transport plan | use hard labels only |
# | the mask | let the transport plan send any query anywhere |
# | $L_{inter}$ or $L_{intra}$ | drop that one of the two losses that shape the anchors |
# | $L_{ul}$ | drop BTU's unlearning loss |
# | $L_{robust}$ | drop the main loss |
#
# The figure shows how each removal changes the score. A dot to the left of the vertical line means that the score fell, and so
# that the part was useful.

# %%
show(
    plots.ablation_figure(tables["ablations"], list(plans.ABLATIONS), "How removing each part changes ConeSep's score"),
    "05_ablations",
)

# %% [markdown]
# **At the paper's σ = 0.2**, removing $L_{robust}$ lowers the score on wardrobe (−25.1 ± 3.9<!-- lead("L_robust", "conesep", "wardrobe", study="ablations", sigma=0.2) -->)
# and lowers it with SigLIP (−8.3 ± 1.6<!-- lead("L_robust", "conesep", "siglip", study="ablations", sigma=0.2) -->).
# No other removal clearly lowers the score in either setting. So the one part that is clearly needed is the part that
# ConeSep shares with its rivals.
# Removing the mask even raises the score on wardrobe (+1.4 ± 0.4<!-- lead("the mask", "conesep", "wardrobe", study="ablations", sigma=0.2) -->)
# and raises it with SigLIP (+1.3 ± 1.1<!-- lead("the mask", "conesep", "siglip", study="ablations", sigma=0.2) -->).
#
# **At σ = 0.8 on wardrobe**, we pick out the figure's three largest changes. Removing $L_{robust}$ again lowers the score most
# (−14.2 ± 1.1<!-- lead("L_robust", "conesep", "wardrobe", study="ablations", sigma=0.8) -->). Removing $L_{ul}$ lowers the score too (−5.7 ± 3.9<!-- lead("L_ul", "conesep", "wardrobe", study="ablations", sigma=0.8) -->).
# Section 6 will show that $L_{ul}$ may only be making up for harm that ConeSep's other parts do.
# Removing the boundary *raises* the score (+3.6 ± 1.3<!-- lead("the boundary", "conesep", "wardrobe", study="ablations", sigma=0.8) -->).
# The reason may be the one that we met in section 3: GFQ cannot rank the triplets that lie under the boundary.
#
# **With SigLIP**, removing $L_{ul}$ raises the score at σ = 0.2 (+1.9 ± 0.4<!-- lead("L_ul", "conesep", "siglip", study="ablations", sigma=0.2) -->)
# and raises it at σ = 0.8 (+1.2 ± 1.1<!-- lead("L_ul", "conesep", "siglip", study="ablations", sigma=0.8) -->).
# That also fits section 3, since a composer that memorises little has little to unlearn.
# The fidelity is useful at σ = 0.8, where removing it lowers the score (−1.7 ± 0.2<!-- lead("the fidelity", "conesep", "siglip", study="ablations", sigma=0.8) -->).
#
# ### Varying one hyperparameter at a time
#
# A **sweep** trains with several values of one hyperparameter, and keeps the others at their defaults. Our sweeps are at σ = 0.2.
# The table lists the hyperparameters that we sweep.
#
# | symbol | what it sets | the paper's best value |
# | --- | --- | --- |
# | ω | the share of each batch that is called noisy | 0.5 |
# | κ, ζ and ν | the weights of $L_{ul}$, $L_{intra}$ and $L_{inter}$ | 0.5 each |
# | γ | the transport plan's share of a soft label | 0.7 |
# | K | how many random triplets the boundary is computed from | 4 |
# | sampler | how the images of those random triplets are drawn: Gaussian, uniform or Laplace noise, or real images from the batch (*empirical*) | Gaussian |
#
# K and the sampler affect only the boundary, and the boundary's effect depends on how GFQ turns fidelities into a partition. We try two rules.
#
# - The **share rule** is our default. GFQ sorts a batch by fidelity, and calls a fixed share ω at the bottom noisy. The boundary cannot
#   change how many triplets are called noisy. It only decides which triplets tie at a fidelity of 0.
# - Under the **threshold rule**, ω is a threshold. A triplet is called clean if its fidelity is at least ω times the largest in the batch.
#   Now the boundary also changes how many triplets are called noisy.
#
# We sweep K and the sampler under both rules. In the figures, whose titles call the hyperparameters "ConeSep's settings", each line is a
# mean over the seeds. The band around the line runs from the worst seed to the best.

# %%
sweeps = by_setting(tables["sweeps"])
show(
    plots.sweep_figure(sweeps["wardrobe, small"], "ConeSep's settings, on wardrobe with small at σ = 0.2"), "05_sweeps"
)

# %% [markdown]
# On wardrobe, the curve for ω peaks at 0.2, the true share of wrong triplets, and the curves for κ and ζ peak at 0. It is tempting
# to conclude that the paper's values are wrong here, but three seeds do not support that.
# Against the paper's 0.5, the gap is within noise for ω = 0.2 (+1.2 ± 2.3<!-- lead("omega 0.2 share", "omega 0.5 share", "wardrobe", study="sweeps") -->),
# within noise for κ = 0 (+1.1 ± 1.9<!-- lead("kappa 0 share", "kappa 0.5 share", "wardrobe", study="sweeps") -->),
# and within noise for ζ = 0 (+0.8 ± 1.9<!-- lead("zeta 0 share", "zeta 0.5 share", "wardrobe", study="sweeps") -->).
# Every other sampler and value of K is also within noise of the default, under either rule.
#
# Next come the same sweeps with SigLIP. They let us test the diagnosis of section 3: if images of random pixels put the boundary too
# high, then the empirical sampler, which uses real images, should repair GFQ.

# %%
siglip_sweeps = sweeps["Shoes, SigLIP"]
show(plots.sweep_figure(siglip_sweeps, "ConeSep's settings, on Shoes with SigLIP at σ = 0.2"), "05_sweeps_siglip")
by_sampler = siglip_sweeps[siglip_sweeps["label"].str.startswith("sampler")].groupby(["partition", "sampler"])
samplers = by_sampler[["boundary", "below_boundary", "called_noisy", "auroc", "score"]].mean()
print(samplers.rename(columns=plots.MEASURES | places).rename_axis(["rule", "sampler"]).round(2).to_string())

# %% [markdown]
# With SigLIP, calling no triplet noisy (ω = 0) scores higher than the paper's value (+1.6 ± 0.8<!-- lead("omega 0 share", "omega 0.5 share", "siglip", study="sweeps") -->).
# Turning unlearning off (κ = 0) also scores higher (+1.9 ± 0.4<!-- lead("kappa 0 share", "kappa 0.5 share", "siglip", study="sweeps") -->).
#
# Now look at the table, which compares the samplers. It confirms that random pixels put the boundary too high.
# Under the share rule, the empirical sampler moves the boundary from
# 0.39<!-- runs("sampler gaussian share", "siglip", study="sweeps", measure="boundary") --> to −0.10<!-- runs("sampler empirical share", "siglip", study="sweeps", measure="boundary") -->.
# It raises GFQ's AUROC from 0.74<!-- runs("sampler gaussian share", "siglip", study="sweeps", measure="auroc") --> to
# 0.90<!-- runs("sampler empirical share", "siglip", study="sweeps", measure="auroc") --> (+0.157 ± 0.115<!-- lead("sampler empirical share", "sampler gaussian share", "siglip", study="sweeps", measure="auroc") -->).
# Yet the change in the score is within noise (−0.2 ± 1.2<!-- lead("sampler empirical share", "sampler gaussian share", "siglip", study="sweeps") -->), perhaps because half of each batch is still called noisy.
# A method can get better at finding the wrong triplets without getting better at retrieval, so each needs its own test.
#
# The table's last four rows show what a misplaced boundary does to the threshold rule. With Gaussian pixels, so many fidelities are at
# or near 0 that GFQ calls a share of 0.95<!-- runs("sampler gaussian threshold", "siglip", study="sweeps", measure="called_noisy") --> of the triplets noisy. With the empirical sampler that share is 0.34<!-- runs("sampler empirical threshold", "siglip", study="sweeps", measure="called_noisy") -->, much nearer to the true
# 0.2.
#
# ## 5. The paper's other analyses: purity, examples and cost
#
# ### How pure is the clean set?
#
# A method's **clean set** holds the triplets that it believes to be clean, and its **purity** is the share of them that truly are.
# The paper reports a purer clean set than TME's, especially at σ = 0.8. A method can raise its purity in two ways: by ranking the
# triplets better, or simply by keeping fewer of them. To tell these apart, we also draw the share that each method calls noisy, and the
# AUROC, which measures the ranking alone.

# %%
compared, heavy = ["conesep", "tme"], rows(wardrobe, noise="mixed", sigma=0.8)
show(
    plots.measures_figure(
        heavy,
        [*compared, "conesep_plus"],
        ["purity", "called_noisy", "auroc"],
        "How well three methods find the wrong triplets, on wardrobe with small at σ = 0.8",
    ),
    "05_purity",
)

# %% [markdown]
# TME's clean set has a purity of 0.52<!-- runs("tme", "wardrobe", measure="purity", sigma=0.8) --> and ConeSep's 0.39<!-- runs("conesep", "wardrobe", measure="purity", sigma=0.8) -->, which is lower (−0.133 ± 0.008<!-- lead("conesep", "tme", "wardrobe", measure="purity", sigma=0.8) -->).
# The two methods rank the triplets almost equally well: the gap in AUROC is trivial (−0.014 ± 0.005<!-- lead("conesep", "tme", "wardrobe", measure="auroc", sigma=0.8) -->). So GFQ's ranking is not the cause.
# The cause is the fixed ω. ConeSep keeps half of the triplets when only a fifth are clean, so even a perfect ranking would give
# a purity of 0.2 / 0.5 = 0.4.
#
# ### Is the anchor at a right angle to the query?
#
# The paper says that the cosine between a query and its anchor is concentrated around 0. To test this claim we need a limit, so we ask
# that the cosine's absolute value be under 0.1 on average. On wardrobe that average is 0.07<!-- runs("conesep", "wardrobe", measure="anchor_cosine", sigma=0.8) --> at σ = 0.8, but
# 0.15<!-- runs("conesep", "wardrobe", measure="anchor_cosine", sigma=0.2) --> at σ = 0.2 and 0.27<!-- runs("conesep", "wardrobe", measure="anchor_cosine", sigma=0) --> on clean data.
# So on wardrobe the claim holds under heavy noise, but not under light noise or none. Section 7 adds the other two settings, at σ = 0.2.
# Lesson 02
# explains why this angle says little about what the anchor means.
#
# ### What do chosen examples prove?
#
# Papers often show a few queries on which their method wins. To make such a figure, we now train ConeSep and TME at σ = 0.8 with
# seed 0. This also checks two rows of the stored table. Training magnifies rounding errors, so on another processor your scores
# may differ from the stored ones. The difference can be as large as that from changing the seed.

# %% tags=["nbval-ignore-output"]
experiment = prepare(config.replace(sigma=0.8))
stored = rows(heavy, seed=0).set_index("label")


def retrained(method):
    learning_rate = stored["learning_rate"][method] if at_defaults else config.learning_rate
    composer = experiment.replace(method=method, learning_rate=learning_rate).trainer().fit().composer
    score = experiment.evaluate(composer).score
    print(f"{method} scores {score:.1f}." + at_defaults * f" The stored table has {stored['score'][method]:.1f}.")
    assert not at_defaults or abs(score - stored["score"][method]) < 5
    return experiment.retrieval(composer)


if not redoing:
    show(plots.rivals_figure(experiment.dataset, {method: retrained(method) for method in compared}), "05_retrieved")

# %% [markdown]
# The figure shows two queries, and each has one row of results from ConeSep and one from TME. The upper query is the one that most
# favours ConeSep, and the lower query is the one that most favours TME. The target is
# framed in blue. By choosing the examples we could make either method look like the winner, so examples illustrate a result and
# never prove it. The two counts in the figure's title are fairer, because they are taken over all the queries. They too come from one seed.
#
# ### What does each method cost?
#
# The paper reports that its queries are 13.6 times as fast as TME's. We count each method's trained parameters and the arithmetic of
# its matrix products, in millions of floating-point operations (MFLOPs). We leave out the backbone, which all methods share.

# %% tags=["nbval-ignore-output"]
cost = pd.DataFrame({name: costs(experiment.replace(method=name)) for name in ["infonce", *compared]}).T
print(cost.round(2).astype({"parameters trained": int}).to_string())
if UNDER_TEST:  # a query takes the same arithmetic under all three methods
    assert cost["MFLOPs a query"].nunique() == 1

# %% [markdown]
# The methods differ only in training, so a query takes the same arithmetic under all three methods. The last column is the measured time
# of a query, in microseconds. Since the arithmetic is the same, any difference there is random variation in the timing. The equal
# arithmetic confirms the paper's claim that ConeSep adds nothing to the cost of a query.
#
# We cannot test the paper's speed-up over TME. It must come from differences between the two papers' networks, or in how they
# search. Here, all methods share one network and one way of searching.
#
# ## 6. Why does BTU work when the clean/noisy partition is random?
#
# Section 2 left a puzzle: ConeSep still works when a coin decides which triplets are noisy. To solve it, recall what BTU does
# (lesson 04). It trains each query towards a soft label $Y$, a distribution over the batch's targets and anchors:
#
# $$Y = \gamma \bar P + (1 - \gamma) L$$
#
# The label has two ingredients, and γ = 0.7 sets their proportions. The hard label $L$ (not a loss, despite its letter) sends a query
# that was called clean to its target, and one that was called noisy to its anchor. The transport plan $\bar P$ is made from the model's own
# similarities. It is **balanced**: over the batch, every target and anchor receives the same total weight. BTU's loss $L_{ul}$ pulls the
# model's predictions towards $Y$.
#
# We can think of four explanations. For each, we build a simpler variant of BTU that keeps only what the explanation needs. If the
# explanation is right, its variant should keep BTU's gain. All variants use the random partition, on wardrobe at σ = 0.8.
#
# | explanation | its variant |
# | --- | --- |
# | pulling random queries off their targets disturbs memorising, as dropout does | **hard labels**: $Y = L$, with no plan |
# | any softening of the labels will do | **flat plan**: the plan spreads evenly over all the targets and anchors that the mask allows |
# | the model teaches itself which other targets fit | **unbalanced plan**: the plan is a softmax of the model's own similarities, with no balancing |
# | balancing is enough | **no anchors**: a balanced plan over the targets alone, with no anchors and no hard label |

# %%
btu = rows(tables["btu"], dataset="wardrobe")
show(
    plots.measures_figure(
        pd.concat([btu, rows(heavy, label="robust", seed=tuple(btu["seed"]))]),
        [*plans.WHY_BTU, "robust"],
        ["score", "memorised"],
        "Variants of BTU with a random partition, on wardrobe with small at σ = 0.8",
    ),
    "05_btu",
)

# %% [markdown]
# With no unlearning loss at all, the score is 37.9<!-- runs("no L_ul", "wardrobe", study="btu") -->.
# The full BTU, which with a random partition is section 2's `conesep_random`, raises it to 44.8<!-- runs("BTU", "wardrobe", study="btu") --> (+6.8 ± 2.7<!-- lead("BTU", "no L_ul", "wardrobe", study="btu") -->).
# That is the gain to explain. In the list below, we compare each variant with the run that has no unlearning loss, "no L_ul" in the figure.
#
# - **Hard labels** score lower (−2.1 ± 1.4<!-- lead("hard labels", "no L_ul", "wardrobe", study="btu") -->), so the first explanation fails.
# - **The flat plan** scores much lower (−12.5 ± 2.1<!-- lead("flat plan", "no L_ul", "wardrobe", study="btu") -->), so the second fails too.
# - **The unbalanced plan** scores higher (+2.6 ± 1.0<!-- lead("unbalanced plan", "no L_ul", "wardrobe", study="btu") -->), so the model's own opinion explains a part of the gain.
#   Balancing that opinion, as the full BTU does, raises the score again (+4.2 ± 2.5<!-- lead("BTU", "unbalanced plan", "wardrobe", study="btu") -->).
# - **With no anchors**, the gap is within noise (+1.7 ± 3.0<!-- lead("no anchors", "no L_ul", "wardrobe", study="btu") -->), so we cannot say that balancing is enough.
#   This variant drops both the anchors and the hard label. The full gain seems to need at least one of them, and this experiment does not say which.
#
# The explanation that fits is **self-labelling**, in which a model trains on its own predictions. A network learns the general rule
# before it memorises the wrong triplets, so its early similarities are mostly sensible. The plan turns those similarities into labels,
# and training on the labels reinforces the general rule. Balancing stops any one target or anchor from attracting all the queries.
# None of this needs to know *which* triplets are wrong.
#
# Despite its name, BTU unlearns little. The share of wrong triplets memorised is 0.266<!-- runs("no L_ul", "wardrobe", study="btu", measure="memorised") --> without $L_{ul}$.
# With it the share is 0.243<!-- runs("BTU", "wardrobe", study="btu", measure="memorised") -->, only slightly lower (−0.023 ± 0.017<!-- lead("BTU", "no L_ul", "wardrobe", study="btu", measure="memorised") -->).
#
# The variant with no anchors has the figure's smallest share, 0.13<!-- runs("no anchors", "wardrobe", study="btu", measure="memorised") -->, and yet it does not have the best score. So memorising little is not
# enough for a good score.
#
# Finally, look at the figure's last line, which is plain `robust` at its own tuned learning rate.
# The run without $L_{ul}$ is not the same as `robust`, because it keeps the two losses that shape the anchors. That run scores lower
# than `robust` (−6.3 ± 0.5<!-- runs("no L_ul", "wardrobe", study="btu") - runs("robust", "wardrobe", sigma=0.8) -->).
# The gap between the full BTU and `robust` is within noise (+0.5 ± 2.4<!-- runs("BTU", "wardrobe", study="btu") - runs("robust", "wardrobe", sigma=0.8) -->).
# So on wardrobe, adding ConeSep's other parts to `robust` loses points, and BTU only wins those points back.
#
# Remember this when you read any ablation. It can show that a method needs one of its parts. It cannot show that the method is better
# than a simpler one, which never needed that part.
#
# ## 7. The paper's claims, one by one
#
# We can now put the paper's claims through the rule of section 1. Each row of the table turns a claim into a gap that should be
# positive if the claim is true. The claim **holds** if the conclusion is "higher", and **fails** if it is "lower". Otherwise the table
# says "within noise" or "trivial", as before.
#
# - "Lead" is the table's word for a gap. Gaps in score are in points, and gaps in AUROC, purity and cosine
#   are on their own scale of 0 to 1.
# - Ablations and sweeps are judged at σ = 0.2.
# - "A small loss misses hard noise" is the claim that picking triplets by their loss, as `small_loss` does, finds hard noise less well
#   than mixed noise.
# - "The images hide a wrong text" is the claim that a wrong text is harder to detect than other noise, because its two images still
#   match.
# - For the anchor's right angle, we subtract the mean absolute cosine from section 5's limit of 0.1. The result is positive if the cosine is under the limit.
# - The last row uses Rsubset@1, the recall when the search covers only a few look-alike images. Of our datasets, only wardrobe has it.

# %%
display(Markdown(markdown(side_by_side(claims(tables)))))

# %% [markdown]
# Read the table with three cautions.
#
# - A 95% interval misses the truth one time in twenty, so among this many rows a few will mislead by chance.
# - Some rows compare the paper's choice with the best of several others, such as the best of four rivals. We picked that best one from
#   these same runs, so it may just have been lucky. Those rows are a little unfair to the paper's claim.
# - The row on HABIT can say "holds" even if ConeSep is behind, because it only asks whether the gap moves in ConeSep's favour as σ grows.
#   At σ = 0.2 ConeSep is lower than HABIT with SigLIP (−2.3 ± 0.8<!-- lead("conesep", "habit", "siglip", sigma=0.2) -->)
#   and lower on Shoes with `small` (−2.4 ± 1.1<!-- lead("conesep", "habit", "shoes", sigma=0.2) -->).
#
# The paper's remaining claims are examined elsewhere in the course. Where our test of such a claim needs training, we ran one seed, so
# the result has no interval.
#
# | the paper's claim | what we measure | what we saw |
# | --- | --- | --- |
# | ConeSep adds nothing to the cost of a query | the arithmetic of a query (section 5) | it is equal for every method |
# | Its queries are faster than TME's | nothing, since our methods share one composer (section 5) | cannot be tested here |
# | Under hard noise, replacing a triplet's target with the model's own guess fails | whether the guessed image fits the query (lesson 02) | it seldom does, as claimed |
# | The anchor keeps the reference's attributes that the text does not mention | the images that the anchor retrieves (lesson 02) | it keeps them, as claimed |
# | The anchor does the opposite of the text | the same images (lesson 02) | it mostly obeys the text, against the claim |
# | Sinkhorn's algorithm, which computes the transport plan, needs 10 to 20 iterations | its error, at our default smoothing ε (lesson 03) | within 1% after 20, as claimed |
# | Pushing wrong triplets apart damages clean ones, and BTU does not | BTU beside gradient ascent, which raises the wrong triplets' loss (lesson 04) | as claimed, but BTU also erases little |
# | Some apparent misses are correct answers | top-ranked images that fit the query (lesson 04) | there are some, as claimed |
# | Some hard noise stays in the clean set | the wrong texts that GFQ keeps (lesson 01) | there are some, as claimed |
#
# ## 8. Run the experiments yourself
#
# Each group of runs in this lesson is a **study**: `main` (section 2), `start` and `dropout` (section 3), `ablations` and `sweeps`
# (section 4), and `btu` (section 6). Two further studies, `plus` and `aligned`, are ablations of our extension in lesson 08.
#
# Set the parameter `studies`, and the next cell trains those studies afresh, tuning included, and shows their results. Your results appear
# only in that cell: the rest of the lesson still uses our stored tables. Section 5 then skips its two training runs.
#
# ```sh
# papermill notebooks/05_benchmark.ipynb out.ipynb -p studies ablations -p workers 4
# papermill notebooks/05_benchmark.ipynb out.ipynb -p studies main -p methods conesep,tme -p dataset cirr -p data_root data/cirr -p backbone blip2
# ```
#
# The second command uses the paper's backbone and one of its datasets. If you stop a command and start it again, it keeps the
# runs that had finished. It loses the runs that were in progress, which can be hours of work with BLIP-2.

# %% tags=["nbval-ignore-output"]
if redoing:
    for study, table in grid.run(selection).items():
        print(f"{study}, on {config.dataset}\n{summary(table).to_string()}")
        for (noise, sigma), redone in table.groupby(["noise", "sigma"]):
            heading = f"The study {study}, on {config.dataset} with {config.backbone}, {noise_name(noise, sigma)}"
            show(plots.measures_figure(redone, list(redone["label"].unique()), ["score"], heading), "05_redone")
    print(f"The tables are in {grid.folder}.")

# %% [markdown]
# ## Exercises
#
# Replace each `raise NotImplementedError` with your answer, and run the cell to have it checked.
#
# ### Exercise 1 (easy): why compare in pairs?
#
# `ours` and `theirs` are tensors of shape `[n]`, with one score for each seed. The **standard error** of a mean is the standard
# deviation divided by $\sqrt n$. Return two standard errors for the difference between the two means. Compute the first from the paired
# differences, as in section 1. Compute the second as if the two methods had used unrelated seeds. When is the first one smaller?


# %%
def standard_errors(ours, theirs):
    raise NotImplementedError


check_standard_errors(standard_errors)

# %% [markdown]
# <details><summary>Solution</summary>
#
# ```python
# def standard_errors(ours, theirs):
#     root = len(ours) ** 0.5
#     return (ours - theirs).std() / root, (ours.var() + theirs.var()).sqrt() / root
# ```
#
# The first is smaller when a seed that is lucky for one method is also lucky for the other, because the shared luck cancels in the difference.
#
# </details>
#
# ### Exercise 2 (medium): the winner's curse
#
# The best of several noisy results usually owes something to luck, so it overstates the truth. This is called the **winner's curse**.
#
# Suppose that you try `count` learning rates that are all equally good, and report the best score. Each score varies by Gaussian noise with
# standard deviation `deviation`. By simulation, return how far the reported score exceeds the true one on average, to within 1% of
# `deviation`. If runs vary by half a point, how much do you appear to gain by picking the best of 20?


# %%
def optimism(count, deviation):
    raise NotImplementedError


check_optimism(optimism)

# %% [markdown]
# <details><summary>Solution</summary>
#
# ```python
# import torch
#
#
# def optimism(count, deviation):
#     return deviation * torch.randn(200_000, count).amax(1).mean()
# ```
#
# The best of 20 lies about 1.87 standard deviations above the truth. So you appear to gain nearly a point, although no choice was really
# better than another. This is why section 1 chooses learning rates on held-out training triplets, and then measures with fresh seeds.
#
# </details>
#
# ### Exercise 3 (hard): how many seeds do you need?
#
# The paired differences have a standard deviation of `deviation`. Return the smallest number of seeds, at least 2, for which the margin
# of section 1 is at most `margin`. How many seeds would you need to detect a gap of half a point, if the differences have a standard
# deviation of one point?


# %%
def seeds_needed(deviation, margin):
    raise NotImplementedError


check_seeds_needed(seeds_needed)

# %% [markdown]
# <details><summary>Solution</summary>
#
# ```python
# from scipy import stats
#
#
# def seeds_needed(deviation, margin):
#     n = 2
#     while stats.t.ppf(0.975, n - 1) * deviation / n**0.5 > margin:
#         n += 1
#     return n
# ```
#
# You need 18 seeds. Even then, you would detect a true gap of half a point only about half of the time. The measured gap scatters around
# the true one, so it falls under the margin about as often as over it.
#
# </details>
#
# ## What we found
#
# Each gap in this summary is averaged over σ = 0.2, 0.5 and 0.8.
#
# - **ConeSep works where wrong triplets do much damage.** It scores higher than InfoNCE on wardrobe (+12.9 ± 1.4<!-- lead("conesep", "infonce", "wardrobe", sigma=(0.2, 0.5, 0.8)) -->),
#   and slightly higher on Shoes with `small` (+0.8 ± 0.6<!-- lead("conesep", "infonce", "shoes", sigma=(0.2, 0.5, 0.8)) -->).
#   With SigLIP, whose composer memorises little, the gap is within noise (−1.0 ± 1.0<!-- lead("conesep", "infonce", "siglip", sigma=(0.2, 0.5, 0.8)) -->).
# - **One simple loss gives that protection.** $L_{robust}$ alone scores higher than InfoNCE on wardrobe (+14.0 ± 0.7<!-- lead("robust", "infonce", "wardrobe", sigma=(0.2, 0.5, 0.8)) -->)
#   and higher on Shoes with `small` (+1.0 ± 0.3<!-- lead("robust", "infonce", "shoes", sigma=(0.2, 0.5, 0.8)) -->).
#   The gap between ConeSep and $L_{robust}$ alone is within noise on wardrobe (−1.1 ± 1.3<!-- lead("conesep", "robust", "wardrobe", sigma=(0.2, 0.5, 0.8)) -->)
#   and within noise on Shoes with `small` (−0.2 ± 0.3<!-- lead("conesep", "robust", "shoes", sigma=(0.2, 0.5, 0.8)) -->).
#   With SigLIP, ConeSep is lower (−2.0 ± 1.3<!-- lead("conesep", "robust", "siglip", sigma=(0.2, 0.5, 0.8)) -->).
# - **The paper's lead over its main rival does not appear here.** ConeSep scores lower than TME on wardrobe (−2.8 ± 0.8<!-- lead("conesep", "tme", "wardrobe", sigma=(0.2, 0.5, 0.8)) -->), lower on Shoes
#   with `small` (−1.5 ± 0.9<!-- lead("conesep", "tme", "shoes", sigma=(0.2, 0.5, 0.8)) -->), and lower with SigLIP (−0.7 ± 0.6<!-- lead("conesep", "tme", "siglip", sigma=(0.2, 0.5, 0.8)) -->).
# - **Wrong texts are especially hard to find, as the paper says.** This is the row "The images hide a wrong text" in section 7.
#   The AUROC of `robust` is lower on wrong texts than on all wrong triplets, on wardrobe (−0.034 ± 0.004<!-- runs("robust", "wardrobe", measure="hard_auroc", sigma=(0.2, 0.5, 0.8)) - runs("robust", "wardrobe", measure="auroc", sigma=(0.2, 0.5, 0.8)) -->).
#   It is also lower on Shoes with `small` (−0.220 ± 0.006<!-- runs("robust", "shoes", measure="hard_auroc", sigma=(0.2, 0.5, 0.8)) - runs("robust", "shoes", measure="auroc", sigma=(0.2, 0.5, 0.8)) -->),
#   and lower with SigLIP (−0.078 ± 0.012<!-- runs("robust", "siglip", measure="hard_auroc", sigma=(0.2, 0.5, 0.8)) - runs("robust", "siglip", measure="auroc", sigma=(0.2, 0.5, 0.8)) -->).
# - **Controls change the story.** Under mixed noise, we found no benefit from GFQ's partition over a random one. On Shoes with `small`, dropout
#   alone gave InfoNCE most of ConeSep's protection. With SigLIP, the result depended on the composer. Had we compared ConeSep only with
#   its rivals, we would have missed these three findings.
#
# All of this is about small composers on frozen backbones. It does not say what happens with BLIP-2, which section 8 lets you test.
#
# ## What to read next
#
# - Bouthillier et al., *Accounting for Variance in Machine Learning Benchmarks*, MLSys 2021, on how much results vary between runs.
# - Musgrave, Belongie and Lim, *A Metric Learning Reality Check*, ECCV 2020, on what equal tuning does to a field's reported gains.
# - Asano, Rupprecht and Vedaldi, *Self-labelling via simultaneous clustering and representation learning*, ICLR 2020, on balanced self-labelling.
#
# This lesson ends our study of the paper. Lesson 06 turns to practice: it finds and fixes the wrong rows in a table of your own.
