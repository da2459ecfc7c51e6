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
# rival is about one point of recall. Which of its claims survive other seeds, other data and fair baselines?
#
# **You will be able to** put an interval on the difference between two methods, design a **control**, which is a run made
# only to test an explanation, and read an **ablation**, which is a run with one part of a method removed.
#
# **It assumes** lessons 00 to 04. **It takes** about 30 minutes to read, and a few seconds to run, because the figures are
# drawn from stored runs. On a first reading, skip the parameters in the next cell, which section 7 explains. If you change
# a value, run all the cells below it again.

# %% tags=["parameters"]
studies = "none"  # to redo; all, or some of main, choices, ablations, partitions and the rest of section 7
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

# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Imports, and the stored runs
import ipywidgets
from IPython.display import Markdown, display
from scipy import stats

from conesep_course.exercises.studies import check_optimism, check_seeds_needed, check_standard_errors
from conesep_course.links import show_links
from conesep_course.parameters import read_parameters
from conesep_course.plots import study_plots as plots
from conesep_course.plots.style import show
from conesep_course.plots.widgets import explore
from conesep_course.studies import plans
from conesep_course.studies.claims import by_setting, claims, count, side_by_side
from conesep_course.studies.published import by_seed, markdown, published
from conesep_lib import Config
from conesep_lib.comparing import gap
from conesep_lib.studies import results_folder
from conesep_lib.studies.grid import Grid
from conesep_lib.studies.plans import NOISES, SEEDS, Selection
from conesep_lib.studies.tables import noise_name, rows, summary

of_a_run = ["dataset", "data_root", "missing_images", "backbone", "epochs", "batch_size", "device"]
given = read_parameters(globals(), [*of_a_run, "studies", "methods", "sigmas", "seeds", "workers", "results_dir"])
config = Config(**{name: given[name] for name in of_a_run})
redoing = studies != "none"
selection = Selection(studies if redoing else "all", methods, sigmas, seeds)  # bad values stop here
if redoing:
    selection.trials(config)
    grid = Grid(config, results_folder(str(results_dir)), workers)

tables = {study: published(study, None) for study in plans.STUDIES}  # each has one row for each stored run
settings = by_setting(rows(tables["main"], seed=SEEDS))
verdicts = claims(tables)

# %% [markdown]
# ## The answer in short
#
# We turned the paper's claims into measurements, and tested each in up to three settings. This is the count.

# %%
display(Markdown(markdown(count(verdicts))))

# %% [markdown]
# ConeSep does protect against wrong triplets, but simpler methods give most of that protection, and several of its parts make
# no difference that we can measure. Section 6 lists each claim, and the sections before it show the evidence.
#
# The paper trains BLIP-2, a model of about a billion parameters, on other datasets. We train a small network on frozen
# features. So **our results can neither confirm nor refute the paper's figures.** They test whether its ideas carry over.

# %% tags=["nbval-ignore-output"]
show_links("results", "method", "paper", "glossary")

# %% [markdown]
# ## 1. How to compare two methods
#
# A **setting** is a dataset with a frozen backbone, and we use three. **Wardrobe** is the course's dataset of dyed garments,
# with the backbone `small`. **Shoes** has photographs, here at 128 px, with texts written by people. We run it with `small`,
# and also with **SigLIP**, whose image and text encoders were trained together, as the paper's were.
#
# In each setting, every method trains the same network. Its **score** is a mean of recalls after the last epoch, so a
# **point** is one percentage point of recall. A share σ of the training triplets is made wrong by the mixed noise of lesson
# 00, unless we name another kind.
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
# gives another score, so we repeat each run with three seeds, or with ten where we say so.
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
# Every comparison of stored runs in this course ends in one of four conclusions. If the interval includes 0, the gap is
# **within noise**: these seeds cannot tell which side is ahead, which is no proof that the two are equal. If the interval
# excludes 0 but the gap is under half a point, it is **trivial**. Otherwise the first method is **higher** or **lower**.
#
# Let us write the rule, and compare ConeSep with three other methods on wardrobe at σ = 0.8. `by_seed` looks up a method's
# stored scores, one for each seed.


# %%
def conclusion(mean, margin):
    if abs(mean) <= margin:
        return "within noise"
    if abs(mean) < 0.5:
        return "trivial"
    return "higher" if mean > 0 else "lower"


heavy = rows(settings["wardrobe"], noise="mixed", sigma=0.8)
for rival in ("infonce", "robust", "conesep_plus"):
    differences = by_seed(heavy, "conesep") - by_seed(heavy, rival)
    mean, margin = interval(differences)
    assert conclusion(mean, margin) == gap(differences).conclusion  # the library's rule
    print(
        f"against {rival}: {differences.round(1).tolist()}, so {mean:+.1f} ± {margin:.1f}, {conclusion(mean, margin)}"
    )

# %% [markdown]
# Look at the second line. ConeSep is ahead under every seed, and yet the margin is about as large as the gap. Three seeds
# can hardly settle a gap of a point or two. From here on, a bracket holds a gap and its margin.
#
# ## 2. Does ConeSep work?
#
# These are the main methods that we compare. `docs/method.md` describes the others.
#
# | name | what it does |
# | --- | --- |
# | `infonce` | It is ordinary contrastive training, which trusts every triplet. |
# | `infonce_early` | It is the same, but stops at the epoch that scores best on held-out training triplets. |
# | `robust` | It trains with $L_{robust}$ alone, the loss of lesson 02 on which ConeSep builds. |
# | `tme` | It is the paper's main rival, adapted to our network. It trains on the triplets whose loss is small, with two extra queries. |
# | `conesep` | It is the method of lessons 01 to 04. |
# | `conesep_plus` | It is **this project's own extension**, which lesson 08 builds. We designed it on these datasets, which gives it an advantage. |

# %%
show(plots.headline_figure(tables["main"]), "05_main")

# %% [markdown]
# **ConeSep helps where wrong triplets do much harm.** At σ = 0.8 it scores higher than InfoNCE on wardrobe (+14.4 ± 1.0<!-- lead("conesep", "infonce", "wardrobe", sigma=0.8) -->) and on Shoes with `small`
# (+1.5 ± 0.5<!-- lead("conesep", "infonce", "shoes", sigma=0.8) -->). With SigLIP, our network learns only small corrections to a query that already works, so wrong triplets do little
# harm. Over ten seeds ConeSep is higher there too, but only slightly (+1.1 ± 0.2<!-- lead("conesep", "infonce", "siglip", sigma=0.8, seeds=10) -->).
#
# **That gain shrinks against a fair baseline.** A network learns the general rule before it memorises the wrong triplets, so
# plain InfoNCE has been trained past its best. Against `infonce_early`, ConeSep is still higher on wardrobe, but by much less
# (+5.5 ± 1.2<!-- lead("conesep", "infonce_early", "wardrobe", sigma=0.8) -->). On Shoes with `small`, ConeSep is even a little lower (−0.6 ± 0.6<!-- lead("conesep", "infonce_early", "shoes", sigma=0.8) -->).
#
# **On wardrobe, one simple loss gives most of the protection.** $L_{robust}$ alone already scores much higher than InfoNCE
# (+12.8 ± 1.3<!-- lead("robust", "infonce", "wardrobe", sigma=0.8) -->). What GFQ, NBL and BTU add to it is small, so we ran ten seeds to see it. ConeSep scores higher than `robust` on wardrobe
# (+1.2 ± 1.0<!-- lead("conesep", "robust", "wardrobe", sigma=0.8, seeds=10) -->). With SigLIP its lead is trivial (+0.4 ± 0.2<!-- lead("conesep", "robust", "siglip", sigma=0.8, seeds=10) -->).
#
# **It can have a price on clean data.** At σ = 0, ConeSep scores lower than InfoNCE on wardrobe (−1.9 ± 0.3<!-- lead("conesep", "infonce", "wardrobe", sigma=0) -->), and the gap is within
# noise on Shoes with `small` (−0.5 ± 1.4<!-- lead("conesep", "infonce", "shoes", sigma=0) -->). With SigLIP it is level with InfoNCE (+0.0 ± 0.8<!-- lead("conesep", "infonce", "siglip", sigma=0) -->), but lower than `infonce_early`
# (−1.0 ± 0.8<!-- lead("conesep", "infonce_early", "siglip", sigma=0) -->). Our small search gave those two baselines different learning rates, and its luck can be worth a point.
#
# **It does not clearly beat TME.** Over ten seeds at σ = 0.8, it scores lower on wardrobe (−5.3 ± 0.8<!-- lead("conesep", "tme", "wardrobe", sigma=0.8, seeds=10) -->), and its lead with SigLIP is trivial
# (+0.4 ± 0.2<!-- lead("conesep", "tme", "siglip", sigma=0.8, seeds=10) -->). Hard noise, which puts wrong texts between images that look alike, is the paper's main concern. Under it ConeSep is lower
# than TME on wardrobe (−7.4 ± 4.0<!-- lead("conesep", "tme", "wardrobe", noise="hard") -->). The two images of such a triplet still match, so its query lands close to its target, and GFQ takes that
# for a sign of a clean triplet.
#
# The explorer shows every method. Besides the score, it can show how well each one found the wrong triplets. The **AUROC**
# is the chance that a method trusts a random clean triplet more than a random wrong one, so guessing gives 0.5. The
# **purity** is the share of truly clean triplets among those that it calls clean.

# %%
explore(
    lambda setting, noise, measure: plots.column_figure(settings[setting], noise, measure),
    "05_explore",
    setting=ipywidgets.Dropdown(options=list(settings), value="wardrobe", description="setting"),
    noise=ipywidgets.Dropdown(options=[(noise_name(*each), each) for each in NOISES], index=3, description="noise"),
    measure=ipywidgets.Dropdown(options=[(name, key) for key, name in plots.MEASURES.items()], description="measure"),
)

# %% [markdown]
# ## 3. Does it matter which triplets GFQ picks?
#
# ConeSep might work because GFQ finds the wrong triplets. Or it might work because setting *any* triplets aside makes
# memorising harder. The control `conesep_random` tells these apart. It calls as many triplets noisy as GFQ does, but it
# picks them at random.
#
# The answer depends on the noise. At σ = 0.2, GFQ's choice makes no difference that matters, but at σ = 0.5 it helps in all
# three settings. There ConeSep scores higher than this control on wardrobe (+2.5 ± 2.2<!-- lead("conesep", "conesep_random", "wardrobe", sigma=0.5) -->), on Shoes
# with `small` (+1.1 ± 1.1<!-- lead("conesep", "conesep_random", "shoes", sigma=0.5) -->) and with SigLIP (+1.0 ± 0.5<!-- lead("conesep", "conesep_random", "siglip", sigma=0.5) -->). At σ = 0.8 it is higher only on Shoes with `small` (+1.7 ± 0.7<!-- lead("conesep", "conesep_random", "shoes", sigma=0.8) -->).
# The gap is then within noise with SigLIP (+0.9 ± 1.1<!-- lead("conesep", "conesep_random", "siglip", sigma=0.8) -->) and on wardrobe (−1.8 ± 2.3<!-- lead("conesep", "conesep_random", "wardrobe", sigma=0.8) -->), where the control even has the higher mean.
# Under hard noise on Shoes with `small`, GFQ's choice is worse than a random one (−1.9 ± 0.4<!-- lead("conesep", "conesep_random", "shoes", noise="hard") -->).
#
# At σ = 0.8, a good partition would be worth a lot on wardrobe. The `oracle`, which is told which triplets are clean, scores far
# higher than ConeSep (+14.3 ± 5.5<!-- lead("oracle", "conesep", "wardrobe", sigma=0.8) -->). So we tried two steadier judges. One takes the fidelity with dropout turned off, and the other
# averages each triplet's fidelity over all the epochs so far. These are new designs, so we score them on held-out training
# triplets, most of which are wrong. That is why the scores are low.

# %%
show(
    plots.measures_figure(
        tables["partitions"],
        list(plans.PARTITIONS),
        ["score", "purity"],
        "Four ways to partition, on held-out triplets of wardrobe at σ = 0.8",
    ),
    "05_partitions",
)

# %% [markdown]
# Neither judge helps. Their gaps to the usual one are within noise, both without dropout (+0.3 ± 1.6<!-- lead("without dropout", "conesep", "wardrobe", study="partitions") -->) and over all epochs
# (+0.2 ± 1.5<!-- lead("over all epochs so far", "conesep", "wardrobe", study="partitions") -->). A likely reason is that each of them asks the network about triplets on which it has trained. Lesson 08 builds a
# judge that is free of this flaw.
#
# ## 4. How much does the reading of a paper matter?
#
# A paper leaves many details open, and its code may settle them differently from its text. Our ConeSep rests on four
# choices. In this experiment we undo each in turn, and keep the other three.
#
# | our choice | the other reading |
# | --- | --- |
# | A triplet is clean if its fidelity passes a threshold, as in the paper. | Half of each batch is called noisy, as in the authors' code. |
# | $L_{robust}$ runs on the clean triplets, as in the paper's figure. | It runs on all of them, as in the authors' code. |
# | The boundary's random images are drawn as features. | They are images of pixel noise, as in the authors' code. |
# | The other losses are multiplied by $w$, which is **our addition**. | They have their full weight, as in the paper. |

# %%
show(
    plots.ablation_figure(
        tables["choices"], list(plans.CHOICES), "How undoing each choice changes ConeSep's score", prefix=""
    ),
    "05_choices",
)

# %% [markdown]
# With SigLIP, two of the readings cost more than ConeSep ever gains there. A boundary from pixel noise lowers the score
# most, even on clean data (−10.4 ± 0.1<!-- lead("a boundary from pixel noise", "conesep", "siglip", study="choices", sigma=0) -->). The backbone maps all such images to one place, so the boundary lies above most
# real triplets. Calling half of each batch noisy also lowers the score on clean data (−3.9 ± 0.4<!-- lead("half of each batch is noisy", "conesep", "siglip", study="choices", sigma=0) -->), because half of the right
# triplets are then unlearned. Leaving out $w$ costs a little there (−1.1 ± 1.0<!-- lead("no factor w", "conesep", "siglip", study="choices", sigma=0) -->). On wardrobe at σ = 0.8, all four changes are
# within noise. Running $L_{robust}$ on all the rows makes no difference that matters in any panel, though it does
# on pairs, as `docs/pairs.md` shows.
#
# Evaluation scores on wardrobe and on products, a dataset of image-text pairs, were in view when we made these four choices. So
# those two datasets flatter them, and Shoes is the fairer test. The lesson is general: when a published method scores badly
# in your hands, first suspect your reading of it.
#
# ## 5. Which of ConeSep's parts are needed?
#
# The paper finds that removing any part hurts, and we test that in two settings. We do not have its exact variants, so the table defines ours. A loss is
# removed by giving it a weight of 0.
#
# | without | what we do instead |
# | --- | --- |
# | Gaussian sampling | We compute the boundary $\mathbb B$ from real images, paired at random. |
# | the boundary | We set $\mathbb B = 0$. |
# | the fidelity | We call a triplet clean whenever its similarity exceeds $\mathbb B$. |
# | the negative prompt | We make the anchor with a fixed vector of zeros, in place of the learned one. |
# | the transport plan | We use hard labels only. |
# | the mask | We let the transport plan send any query anywhere. |
#
# Each tick in the figure is one seed, and each dot is their mean. A dot to the left of the line means that the score fell,
# and so that the part was useful.

# %%
show(
    plots.ablation_figure(tables["ablations"], list(plans.ABLATIONS), "How removing each part changes ConeSep's score"),
    "05_ablations",
)

# %% [markdown]
# Only one removal clearly matters. Without $L_{robust}$, the score is much lower on wardrobe (−12.7 ± 2.6<!-- lead("L_robust", "conesep", "wardrobe", study="ablations") -->) and with SigLIP
# (−6.3 ± 0.8<!-- lead("L_robust", "conesep", "siglip", study="ablations") -->). Every other change is within noise, including the removal of BTU's loss $L_{ul}$ (−1.2 ± 2.0<!-- lead("L_ul", "conesep", "wardrobe", study="ablations") --> on wardrobe).
# This does not prove those parts useless. All of them together add at most a point or two to $L_{robust}$, which is less than
# three seeds can share out among them.
#
# Remember what an ablation can show. It can show that a method needs one of its parts. It cannot show that the method is
# better than a simpler one, which never needed that part. That is why section 2 compares ConeSep with `robust`.
#
# ## 6. The paper's claims, one by one
#
# Each row turns a claim into a gap that should be positive if the claim is true. The claim **holds** if the conclusion is
# "higher", and **fails** if it is "lower". An AUROC, a purity or a cosine runs from 0 to 1, and there we call a gap trivial
# if it is under 0.02. Rsubset@1 is the recall among a few look-alike images, which only wardrobe has. Each gap uses all the
# seeds that both of its sides have.

# %%
display(Markdown(markdown(side_by_side(verdicts))))

# %% [markdown]
# Read the table with care. A 95% interval misses the truth one time in twenty, so among this many cells a few will mislead.
# The best of the rivals was picked from these same runs, which is a little unfair to ConeSep. And a gap that "widens" may
# only have gone from behind to level. The runs with SigLIP come from several encodings, which can move a score by a few tenths.
#
# The earlier lessons tested some further claims, with one seed each.
#
# | the paper's claim | what we saw |
# | --- | --- |
# | The anchor keeps the attributes that the text does not name, and opposes the text. | It does neither, and opposes the reference (lesson 02). |
# | Sinkhorn's algorithm needs 10 to 20 iterations. | It does, at our default ε (lesson 03). |
# | Pushing wrong triplets apart damages clean ones, and BTU does not. | That is so, but BTU forgets no more than dropping the triplets does (lesson 04). |
# | ConeSep adds nothing to the cost of a query. | That is so, since only training uses the anchor. |
#
# ## 7. Run the experiments yourself
#
# Each group of runs is a **study**: `main` for section 2, `partitions` for section 3, `choices` for section 4, and `ablations`
# for section 5. `docs/results.md` lists five more. Set the parameter `studies`, and the next cell trains them afresh, tuning
# included. The rest of the lesson still uses our stored tables. If you stop a command and start it again, it keeps the runs
# that had finished.
#
# ```sh
# papermill notebooks/05_benchmark.ipynb out.ipynb -p studies ablations -p workers 4
# papermill notebooks/05_benchmark.ipynb out.ipynb -p studies main -p methods conesep,tme -p dataset cirr -p data_root data/cirr -p backbone blip2
# ```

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
# - ConeSep works: where wrong triplets do much harm, it beats ordinary training, at a small price on clean data.
# - A fair baseline changes the story. Stopping early, or $L_{robust}$ alone, gives most of the gain.
# - A control tests an explanation. GFQ's partition beats a random one at σ = 0.5, but not under every noise.
# - The details that a paper leaves open can matter more than the parts that it names.
#
# ## What to read next
#
# - Bouthillier et al., *Accounting for Variance in Machine Learning Benchmarks*, MLSys 2021, on how much results vary between runs.
# - Musgrave, Belongie and Lim, *A Metric Learning Reality Check*, ECCV 2020, on what equal tuning does to a field's reported gains.
#
# This lesson ends our study of the paper. Lesson 06 turns to practice: it finds and fixes the wrong rows in a table of your own.
