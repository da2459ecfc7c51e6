# ---
# jupyter:
#   jupytext:
#     cell_metadata_filter: tags,jupyter,slideshow,-all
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

# %% [markdown] slideshow={"slide_type": "slide"}
# # A tour of ConeSep
#
# You find a shirt that is nearly right, and you ask for "this one, but in yellow". Searching with an image and a text
# that says what to change is called **composed image retrieval**, and the image and the text together are the
# **query**. A model learns this task from **triplets**: a reference image, a text, and the target image that the two
# describe. People or other models write these triplets, and many of them are wrong.
#
# **ConeSep** ([Li et al., CVPR 2026](https://arxiv.org/abs/2604.20358)) is a way to train on such data without being
# told which triplets are wrong. In this notebook we write all of it in under 200 lines of PyTorch, with each equation
# directly above its code. We then train it on data that is half wrong, next to the ordinary contrastive loss, and
# search with both models.

# %% [markdown] slideshow={"slide_type": "skip"}
# **You will be able to** explain ConeSep's three ideas, write its loss from the equations, and train a retrieval model
# with it.
#
# **It assumes** PyTorch, and nothing about retrieval. **It takes** about 90 minutes as a class, and under two minutes to
# run on a CPU. It uses a GPU if there is one. The very first run also downloads two small pretrained networks and
# encodes the images, which adds a few minutes.
#
# You can change any constant in capitals, though the text describes the default values. After a change, run all the
# cells below it. The folded cells only check our code and our claims, so you can skip them.
# [The glossary](../docs/glossary.md) lists every symbol.

# %% [markdown] slideshow={"slide_type": "subslide"}
# From the course's library we take only the data, its cached features and the plots. We write everything else here.

# %%
import torch
from torch import nn
from torch.nn.functional import cross_entropy, kl_div, layer_norm, logsigmoid, normalize

from conesep_course.plots import btu_plots, overview, pictures, tour_plots
from conesep_course.plots.style import show
from conesep_lib import Config, prepare

# %% slideshow={"slide_type": "subslide"}
show(overview.method_figure(), "tour_method")

# %% [markdown]
# The figure is the map of this tour, and we will explain its symbols as we reach them. A small network, the
# **composer**, turns each triplet into vectors, and ConeSep adds three ideas to the way that network is trained.
#
# 1. **Geometric Fidelity Quantization (GFQ)** decides which triplets of a batch to trust.
# 2. **Negative Boundary Learning (NBL)** learns an **anchor** for each query: a vector that stands for what the query
#    does *not* ask for.
# 3. **Boundary-based Targeted Unlearning (BTU)** moves each distrusted query away from the target that its triplet
#    names, and towards its anchor. It plans these moves for the whole batch at once, by *optimal transport*, which is
#    the mathematics of moving things at the least total cost.

# %% [markdown] slideshow={"slide_type": "slide"}
# ## 1. The data
#
# We use **wardrobe**, the course's built-in dataset. Its garments come from Fashion-MNIST, and its colours, patterns
# and texts are generated, so we know that every triplet starts out right. A triplet is stored as three row numbers: one
# for the reference, one for the text and one for the target.
#
# We never train on pixels or words. A frozen, pretrained **backbone** has already turned each image and each text into
# a vector of **features**. Ours is ResNet-18 for images and MiniLM for texts; the paper uses the far larger BLIP-2.

# %% tags=["nbval-ignore-output"]
wardrobe = prepare(Config(dataset="wardrobe", sigma=0))  # no noise yet: we add our own
dataset, features = wardrobe.dataset, wardrobe.features
device = features.device  # a GPU if there is one
torch.set_num_threads(1)  # our model is too small to gain much from more
print(f"{len(dataset.train):,} training triplets, such as {dataset.train[0].tolist()}. Device: {device}.")

# %% [markdown] slideshow={"slide_type": "subslide"}
# The features come in very different scales, so we standardise each one by its mean and standard deviation over the
# training set.
#
# An image's features come from four depths of the ResNet, called *stages*, which give 64, 128, 256 and 512 features. To
# give the stages equal weight, we also divide each feature by the square root of its stage's size. (A text's features
# count as one stage.) Finally, LayerNorm brings all the vectors to the same scale:
#
# $$
# x \leftarrow \mathrm{LayerNorm}\left(\frac{x - \text{mean}}{\text{deviation} \cdot \sqrt{\text{stage size}}}\right)
# $$


# %%
def standardise(table, training, stages):
    x = table[torch.arange(len(table))]  # [rows, features], on the device
    variance = training.var(dim=0)
    deviation = (variance + 1e-3 * variance.mean()).sqrt()  # never 0, even for a constant feature
    stage_size = torch.cat([torch.full([size], size, device=device) for size in stages])
    return layer_norm((x - training.mean(dim=0)) / (deviation * stage_size.sqrt()), [sum(stages)])


training_images = features.images[dataset.train[:, [0, 2]].unique()]
training_texts = features.texts[dataset.train[:, 1].unique()]
images = standardise(features.images, training_images, [64, 128, 256, 512])  # [images, 960]
texts = standardise(features.texts, training_texts, [384])  # [texts, 384]

# %% [markdown] slideshow={"slide_type": "slide"}
# ## 2. Noise: making some triplets wrong
#
# In a wrong triplet, each image is a good image and the text is a good sentence, but they do not belong together. This
# is called **noisy triplet correspondence**, and a correct triplet is called **clean**. Nobody knows which triplets of
# a real dataset are wrong, so researchers add noise of their own and keep a record of it.
#
# Choose a share $\sigma$ of the $N$ triplets at random, and cut them into three groups. Shuffle the references within
# the first group, the texts within the second and the targets within the third.
#
# The triplets form a table with three columns. Say that a group has the rows $i_0, \dots, i_{n-1}$, and shuffles column
# $c$. Each row takes its entry from the row before it, and the first row takes its entry from the last. This turns the
# clean table into the noisy one:
#
# $$
# \text{noisy}[i_k, c] = \text{clean}[i_{(k-1) \bmod n}, c]
# $$

# %%
SIGMA, SEED = 0.5, 0


def add_noise(clean, sigma):  # [N, 3]: reference, text, target
    assert 0 <= sigma <= 1, "SIGMA is a share of the triplets: choose a number from 0 to 1."
    chosen = torch.randperm(len(clean))[: round(sigma * len(clean))]
    noisy = clean.clone()
    for column, rows in enumerate(chosen.tensor_split(3)):
        noisy[rows, column] = clean[rows.roll(1), column]
    return noisy


# %% slideshow={"slide_type": "subslide"}
torch.manual_seed(SEED)
triplets = add_noise(dataset.train, SIGMA)
is_wrong = (triplets != dataset.train).any(dim=1)  # [N], for our plots only: no model sees it
show(tour_plots.noise_figure(dataset, triplets), "tour_noise")

# %% [markdown]
# In a clean triplet, the two images look alike, so a wrong image is easy to spot. A wrong text is harder. The two images
# still look alike, so a model can get from the reference to the target without reading the text at all. The paper calls
# a wrong text between two similar images **hard noise**.

# %% [markdown] slideshow={"slide_type": "slide"}
# ## 3. The composer: the network that we train
#
# The composer gives three vectors of unit length for each triplet.
#
# - $F_t$ is the **target**, made from the target image alone.
# - $F_c$ is the **composed query**, made from the reference and the text. To search, we rank images by the cosine
#   $s(F_c, F_t)$, which for unit vectors is the dot product.
# - $F_{neg}$ is the query's **anchor**. It comes from the same inputs and the same layers as $F_c$. The composer adds a
#   learned vector, called a **prompt**, to its hidden layer: one prompt for $F_c$, and another for $F_{neg}$. Section 6
#   says what the anchor is for.

# %% [markdown] slideshow={"slide_type": "subslide"}
# Both images pass through the same small network, which turns the reference into $r$ and the target into $y$. A linear
# layer turns the text into $t$, which we multiply by 3 so that the model does not begin by ignoring the text.
#
# Two linear layers, $W_1$ and $W_2$, then compute a gate and a shift. The **gate** chooses what to keep of the
# reference ($\odot$ multiplies element by element), and the **shift** adds what is new. With the first prompt, the
# output $F$ is $F_c$, and with the second it is $F_{neg}$:
#
# $$
# [\text{gate}, \text{shift}] = W_2 \, \mathrm{GELU}(W_1 [r, t] + \text{prompt}), \qquad
# F = \mathrm{normalize}(\mathrm{sigmoid}(\text{gate}) \odot r + \text{shift}), \qquad
# F_t = \mathrm{normalize}(y)
# $$


# %%
class Composer(nn.Module):
    def __init__(self, width=128, hidden=512, dropout=0.25):
        super().__init__()
        self.embed_image = nn.Sequential(nn.Dropout(dropout), nn.Linear(960, 256), nn.GELU(), nn.Linear(256, width))
        self.embed_text = nn.Sequential(nn.Dropout(dropout), nn.Linear(384, width))
        self.first = nn.Linear(2 * width, hidden)
        self.second = nn.Sequential(nn.GELU(), nn.Dropout(dropout), nn.Linear(hidden, 2 * width))
        self.prompts = nn.Parameter(0.5 * torch.randn(2, 1, hidden))

    def compose(self, reference, text):
        r = self.embed_image(reference)  # [B, width]
        t = 3 * self.embed_text(text)  # a text that starts quieter than the image is ignored for epochs
        gate, shift = self.second(self.first(torch.cat([r, t], dim=1)) + self.prompts).chunk(2, dim=2)
        return normalize(gate.sigmoid() * r + shift, dim=2)  # [2, B, width]: Fc and Fneg

    def target(self, image):
        return normalize(self.embed_image(image), dim=1)  # [B, width]: Ft


# %% [markdown] slideshow={"slide_type": "slide"}
# ## 4. The baseline: InfoNCE
#
# The usual way to train such a model is the contrastive loss **InfoNCE**. In a batch of $B$ triplets, each query must
# pick its own target out of all $B$ targets. The similarities form a $B \times B$ matrix $S$, whose diagonal holds the
# pairs that the data says belong together. A temperature $\tau$ sharpens the softmax over each row:
#
# $$
# S_{ij} = s(F_{c,i}, F_{t,j}), \qquad
# p_{ij} = \frac{\exp(S_{ij} / \tau)}{\sum_k \exp(S_{ik} / \tau)}, \qquad
# L_{\text{InfoNCE}} = -\frac{1}{B} \sum_i \log p_{ii}
# $$

# %%
TAU = 0.07


def infonce_loss(model, reference, text, target, warming_up):  # InfoNCE makes no use of a warm-up
    Fc, _ = model.compose(reference, text)
    S = Fc @ model.target(target).T  # [B, B]
    return cross_entropy(S / TAU, torch.arange(len(S), device=device))


# %% [markdown]
# (Ignore the argument `warming_up` for now. Only ConeSep's loss uses it, in section 9.)
#
# InfoNCE believes every triplet, and pulls every query towards its own target. The model gives that target the
# probability $p_{ii}$, and the smaller $p_{ii}$ is, the harder the pull. Once the model has learned the task, the
# triplets with the smallest $p_{ii}$ are the wrong ones. So the model goes on to **memorise** them, one by one.

# %% [markdown] slideshow={"slide_type": "slide"}
# ## 5. GFQ: which triplets can we trust?
#
# A network learns the rule that most examples share before it memorises the exceptions. So early in training, a clean
# triplet tends to have a high similarity $S_{ii}$, and a wrong triplet a low one. But what counts as low? GFQ measures
# the similarity that the model gives to nonsense.
#
# It makes $K$ random triplets, each from one text of the batch and two images that do not exist. We draw such an
# image's features from a Gaussian, giving each feature the mean and the standard deviation that it has over the batch's
# targets. The mean similarity of the random triplets is the **boundary** $\mathbb{B}$ (not the batch size $B$):
#
# $$
# \mathbb{B} = \frac{1}{K} \sum_{k=1}^{K} s(F_{c,k}^{\text{random}}, F_{t,k}^{\text{random}})
# $$

# %%
K = 4


@torch.no_grad()
def boundary(model, text, target):
    noise = torch.randn(2, K, target.shape[1]).to(device)
    random_reference, random_target = target.mean(dim=0) + target.std(dim=0, correction=0) * noise  # [K, 960] each
    Fc, _ = model.compose(random_reference, text[torch.randint(len(text), [K])])
    return (Fc * model.target(random_target)).sum(dim=1).mean()


# %% [markdown] slideshow={"slide_type": "subslide"}
# Let $x_i$ be the height of a triplet's similarity above the boundary. The triplet's **fidelity** $\mathcal{F}_i$ is a
# score that grows with this height, and is 0 at the boundary and below. The formula for $\mathcal{F}_i$, given below,
# peaks at $x = 1/\sqrt{2}$ and then falls. We therefore cap $x$ at that value, so that a closer match never scores
# less:
#
# $$
# x_i = \mathrm{clamp}\left(S_{ii} - \mathbb{B},\ 0,\ 1/\sqrt{2}\right), \qquad \mathcal{F}_i = x_i^2 \, (1 - x_i^2)
# $$


# %%
def fidelity(matching, level):  # S_ii [B], and the boundary
    x = (matching - level).clamp(0, 0.5**0.5)
    return x**2 * (1 - x**2)


# %% [markdown] slideshow={"slide_type": "subslide"}
# GFQ then makes the **clean/noisy partition**. The partition is a guess: a triplet that GFQ calls *noisy* need not be
# wrong, and one that it calls *clean* may be wrong. A triplet is called clean if its fidelity reaches a threshold,
# which is $\omega$ times the batch's mean fidelity:
#
# $$
# \text{triplet } i \text{ is clean} \iff \mathcal{F}_i \ge \omega \cdot \frac{1}{B} \sum_j \mathcal{F}_j
# $$

# %%
OMEGA = 0.5


def partition(fidelities):
    return fidelities >= OMEGA * fidelities.mean()  # [B], true where clean


# %% [markdown] slideshow={"slide_type": "subslide"}
# Let us try GFQ on a made-up batch of four triplets, with the boundary at 0.1. Row $i$ of the matrix holds query $i$'s
# similarity to each of the four targets. The first two queries match their own targets well, and the last two do not.

# %%
toy_S = torch.tensor(
    [
        [0.7, 0.1, 0.0, 0.1],
        [0.2, 0.6, 0.1, 0.0],
        [0.0, 0.1, 0.2, 0.5],
        [0.1, 0.0, 0.1, 0.0],
    ]
).to(device)
toy_fidelity = fidelity(toy_S.diagonal(), 0.1)
toy_clean = partition(toy_fidelity)
print("fidelity:", toy_fidelity.cpu(), " clean:", toy_clean.tolist())

# %% [markdown]
# The mean fidelity is about 0.11, so the threshold is about 0.05, and GFQ keeps the first two triplets. Had all four
# matched about equally well, it would have kept all four. So GFQ does not need to be told how much of the data is wrong.
# We will come back to this batch in section 8.

# %% [markdown] slideshow={"slide_type": "slide"}
# ## 6. NBL: a robust loss, and an anchor for each query
#
# NBL has three losses. The first takes the place of InfoNCE. "This query matches its target" is often false in our
# data, but "this query does not match the *other* targets" is nearly always true. So the **robust loss** only pushes
# the other pairs apart. It is a mean over a set $R$ of the rows, which will be those that we trust:
#
# $$
# L_{\text{robust}}(R) = -\frac{1}{|R|} \sum_{i \in R} \sum_{j \ne i} \log(1 - p_{ij})
# $$


# %%
def robust_loss(S, rows):  # [B, B], and [B] that is true for the rows of R
    p = (S / TAU).softmax(dim=1).clamp(max=1 - 1e-6)  # keeps the logarithm finite
    others = 1 - torch.eye(len(S), device=device)
    return -(others * torch.log(1 - p)).sum(dim=1)[rows].mean()


# %% [markdown]
# Each row of $p$ sums to 1, so pushing the others down still raises $p_{ii}$. But the pull towards the given target now
# fades as $p_{ii}$ nears 0. If a triplet contradicts what the model has learned, the model is free to ignore it.

# %% [markdown] slideshow={"slide_type": "subslide"}
# The other two losses shape the anchors. Later we will want to move a distrusted query away from its given target.
# "Away" could be any direction, so NBL learns a definite place for the query to go: its anchor.
#
# The **inter loss** is meant to make the anchor retrieve the opposite of what the query retrieves. (Lesson 02 finds
# that our small model falls well short of this aim.) The loss pushes each anchor away from its own triplet's target,
# and pulls it towards all the other targets. The sign $t_{ij}$, which has nothing to do with the text $t$, is −1 for a
# push and +1 for a pull:
#
# $$
# L_{\text{inter}} = -\frac{1}{B^2} \sum_{i, j} \log \mathrm{sigmoid}\left(\frac{t_{ij} \, s(F_{neg,i}, F_{t,j})}{\tau}\right),
# \qquad t_{ii} = -1, \quad t_{ij} = +1 \text{ for } j \ne i
# $$


# %%
def inter_loss(Fneg, Ft):
    signs = 1 - 2 * torch.eye(len(Ft), device=device)
    return -logsigmoid(signs * (Fneg @ Ft.T) / TAU).mean()


# %% [markdown] slideshow={"slide_type": "subslide"}
# The **intra loss** keeps each anchor at about a right angle to its own query, so that the anchor cannot become a copy
# of the query. The loss is zero while their cosine $c_i = s(F_{c,i}, F_{neg,i})$ stays in a narrow band from $\alpha_1$
# to $\alpha_2$. We chose the band's width ourselves. In the formula, $[z]_+$ means $\max(z, 0)$:
#
# $$
# L_{\text{intra}} = \frac{1}{B} \sum_i \left( [c_i - \alpha_2]_+ + [\alpha_1 - c_i]_+ \right),
# \qquad \alpha_1 = -0.02, \quad \alpha_2 = 0.02
# $$


# %%
def intra_loss(Fc, Fneg):
    c = (Fc * Fneg).sum(dim=1)  # [B]
    return ((c - 0.02).relu() + (-0.02 - c).relu()).mean()


# %% [markdown] slideshow={"slide_type": "slide"}
# ## 7. Sinkhorn's algorithm: optimal transport in a few lines
#
# BTU needs one tool. Think of a heap of sand, which we call the *mass*. Suppose that $n$ sources each hold $1/n$ of the
# mass, and $m$ destinations must each receive $1/m$ of it. Moving mass from source $i$ to destination $j$ costs
# $C_{ij}$, and some routes are forbidden. A **plan** $P$ says how much mass takes each route, and **optimal transport**
# looks for the cheapest plan.
#
# We also reward the plan's entropy, $H(P) = -\sum_{i, j} P_{ij} \log P_{ij}$, with a small weight $\varepsilon$. That
# spreads the mass over routes of similar cost, and it makes the problem quick to solve:
#
# $$
# P = \arg\min_P \sum_{i, j} P_{ij} C_{ij} - \varepsilon H(P),
# \qquad \text{where each row sums to } \tfrac{1}{n} \text{ and each column to } \tfrac{1}{m}
# $$

# %% [markdown] slideshow={"slide_type": "subslide"}
# The best plan always has a simple form. Start from the matrix $G = \exp(-C / \varepsilon)$, with zeros on the
# forbidden routes. Then multiply each row $i$ by some number $a_i$, and each column $j$ by some number $b_j$.
# **Sinkhorn's algorithm** finds the vectors $a$ and $b$ by taking turns. It scales the rows so that their sums are
# right, then the columns, and repeats. The divisions are element by element:
#
# $$
# a \leftarrow \frac{1/n}{G b}, \qquad b \leftarrow \frac{1/m}{G^\top a}, \qquad P_{ij} = a_i \, G_{ij} \, b_j
# $$

# %%
EPSILON = 0.05


def sinkhorn(cost, forbidden, iterations=20):  # both [n, m]
    n, m = cost.shape
    G = torch.exp(-cost / EPSILON).masked_fill(forbidden, 0)
    b = torch.ones(m, device=device)
    for _ in range(iterations):
        a = (1 / n) / (G @ b)
        b = (1 / m) / (G.T @ a)
    return a[:, None] * G * b


# %% [markdown] slideshow={"slide_type": "slide"}
# ## 8. BTU: unlearning the distrusted triplets
#
# By the time GFQ distrusts a triplet, the model may have partly learned it. We could simply push that query and its
# target apart. But all triplets share the same weights, so the push would also disturb the clean triplets nearby. The
# paper calls this harm **unlearning backlash**. BTU tries to avoid it by giving every query somewhere to go.
#
# Each of the $B$ queries has $2B$ possible destinations: the $B$ targets, and then the $B$ anchors. A query's **hard
# label** puts all of its weight on one destination. If GFQ calls query $i$ clean, it belongs at its own target, in
# column $i$. If GFQ calls it noisy, it belongs at its own anchor, in column $B + i$. The hard labels form a matrix $L$,
# which is not a loss, despite its letter:
#
# $$
# L_{i,\,i} = 1 \text{ if triplet } i \text{ is clean}, \qquad L_{i,\,B+i} = 1 \text{ if it is noisy}, \qquad L_{ij} = 0 \text{ elsewhere}
# $$


# %%
def hard_labels(clean):
    return torch.cat([clean.diag(), (~clean).diag()], dim=1)  # [B, 2B]


# %% [markdown] slideshow={"slide_type": "subslide"}
# Hard labels ignore where the queries are now, so BTU softens them with a transport plan from the queries to the
# destinations. The matrix $Z$ holds each query's similarity to each destination, and the cost is $1 - Z$, so a route is
# cheap where the similarity is high. Each query has one forbidden route: a noisy query may not go to its own target,
# and a clean query may not go to its own anchor.
#
# We scale each row of the plan to sum to 1, which gives $\bar P$. The **soft label** $Y$ takes a share $\gamma$ from
# $\bar P$, and the rest from the hard label:
#
# $$
# Z = \left[\, s(F_{c,i}, F_{t,j}) \;\middle|\; s(F_{c,i}, F_{neg,j}) \,\right], \qquad
# P = \mathrm{Sinkhorn}(1 - Z), \qquad
# Y = \gamma \bar P + (1 - \gamma) L
# $$

# %%
GAMMA = 0.7


@torch.no_grad()  # labels are what we aim at, so no gradient flows into them
def soft_labels(Z, clean):
    plan = sinkhorn(1 - Z, forbidden=hard_labels(~clean))  # [B, 2B]
    return GAMMA * plan / plan.sum(dim=1, keepdim=True) + (1 - GAMMA) * hard_labels(clean)


# %% [markdown] slideshow={"slide_type": "subslide"}
# Here are those steps for our made-up batch, with every anchor at a right angle to every query. The four panels show
# the cost, the scaled plan $\bar P$, the hard labels and the soft labels. Each row is a query, and each column is a
# destination. Dark means a small value: a cheap route in the first panel, and little weight in the others. A cross
# marks a forbidden ("closed") route.

# %%
toy_Z = torch.cat([toy_S, torch.zeros_like(toy_S)], dim=1)  # [4, 8]
toy_forbidden = hard_labels(~toy_clean)
toy_plan, toy_Y = sinkhorn(1 - toy_Z, toy_forbidden), soft_labels(toy_Z, toy_clean)
show(btu_plots.labels_figure(toy_Z, toy_forbidden, toy_plan, toy_Y, toy_clean), "tour_labels")

# %% [markdown]
# Read the soft labels, at the bottom right, row by row. The two clean queries put most of their weight on their own
# targets. The two noisy queries put none there, and give a large share to their own anchors instead. The third query
# resembles the fourth target, and the plan sends part of its weight to that target. A hard label could not do this,
# because it knows only the query's own target and own anchor.
#
# Every destination must receive the same mass, and half of the destinations are anchors. So half of the whole plan goes
# to the anchors, and even the clean queries send some weight there.

# %% jupyter={"source_hidden": true} slideshow={"slide_type": "skip"} tags=["hide-input"]
# Checks on the findings
from conesep_course import UNDER_TEST

if UNDER_TEST:  # The two clean queries put most of their weight on their own targets
    assert toy_clean.tolist() == [True, True, False, False] and toy_Y.diagonal()[:2].min() > 0.5
if UNDER_TEST:  # the plan sends part of its weight to that target
    assert toy_Y.diagonal()[2:].max() == 0 and toy_Y[2, 3] > 0.2
if UNDER_TEST:  # even the clean queries send some weight there
    assert toy_Y[:2, 4:].sum(dim=1).min() > 0.1

# %% [markdown] slideshow={"slide_type": "subslide"}
# The **unlearning loss** trains the model's own softmax over the $2B$ destinations to match the soft label. It is the
# Kullback-Leibler divergence between the two, averaged over the queries:
#
# $$
# L_{\text{ul}} = \frac{1}{B} \sum_i \mathrm{KL}\left(Y_i \,\middle\|\, \mathrm{softmax}(Z_i / \tau)\right)
# $$


# %%
def unlearning_loss(Z, clean):
    return kl_div((Z / TAU).log_softmax(dim=1), soft_labels(Z, clean), reduction="batchmean")


# %% [markdown] slideshow={"slide_type": "slide"}
# ## 9. ConeSep's whole loss
#
# An untrained model cannot tell which triplets to trust, and its anchors mean nothing. So training has two stages. In
# the first few epochs, the **warm-up**, only NBL runs, on every row. After the warm-up, GFQ partitions every batch. The
# robust loss then learns from the clean rows alone, and the unlearning loss replaces the inter loss. The numbers
# $\zeta$, $\nu$ and $\kappa$ are the weights of the losses:
#
# $$
# L_{\text{ConeSep}} = \begin{cases}
# L_{\text{robust}}(\text{all rows}) + w \, (\zeta L_{\text{intra}} + \nu L_{\text{inter}}) & \text{during the warm-up} \\
# L_{\text{robust}}(\text{clean rows}) + w \, (\zeta L_{\text{intra}} + \kappa L_{\text{ul}}) & \text{after it}
# \end{cases}
# $$

# %% [markdown] slideshow={"slide_type": "subslide"}
# The factor $w$ is **our addition**, and the paper has $w = 1$. The robust loss pulls in proportion to $p_{ii}$, which
# is only about $1/B$ in a new network such as ours, so the other losses would drown it. (The paper starts from a
# pretrained model.) We therefore scale them down by the same amount, with no gradient through the factor:
#
# $$
# w = \frac{1}{B} \sum_i p_{ii}
# $$

# %%
ZETA, NU, KAPPA = 0.5, 0.5, 0.5


def conesep_loss(model, reference, text, target, warming_up):
    Fc, Fneg = model.compose(reference, text)
    Ft = model.target(target)
    S = Fc @ Ft.T  # [B, B]
    w = (S.detach() / TAU).softmax(dim=1).diagonal().mean()  # our addition
    if warming_up:
        every_row = torch.ones(len(S), dtype=torch.bool, device=device)
        return robust_loss(S, every_row) + w * (ZETA * intra_loss(Fc, Fneg) + NU * inter_loss(Fneg, Ft))
    clean = partition(fidelity(S.diagonal().detach(), boundary(model, text, target)))
    Z = torch.cat([S, Fc @ Fneg.T], dim=1)  # [B, 2B]
    return robust_loss(S, clean) + w * (ZETA * intra_loss(Fc, Fneg) + KAPPA * unlearning_loss(Z, clean))


# %% [markdown] slideshow={"slide_type": "skip"}
# That is all of ConeSep. The folded cell below proves that it is the same method as the one in the course's library,
# which the other lessons use. It gives both the same batch, and compares the losses and the gradients in both stages.
# If you change the maths in one of the functions above, that cell fails, and you can carry on from the cell after it.

# %% jupyter={"source_hidden": true} slideshow={"slide_type": "skip"} tags=["hide-input"]
# Proof that our loss and its gradients equal the library's
from torch.testing import assert_close

from conesep_lib import ConeSepLoss, gfq, nbl


def library_loss(model, reference, text, target, warming_up):
    """It draws its random numbers in the same order as ours, so one seed gives both the same dropout and boundary."""
    Fc, Fneg = model.compose(reference, text)
    Ft = model.target(target)
    random_reference, random_target = gfq.random_features(target, 2 * K, "gaussian", torch.default_generator).chunk(2)
    random_Fc, _ = model.compose(random_reference, text[torch.randint(len(text), [K])])
    level = gfq.boundary(random_Fc, model.target(random_target))
    criterion = ConeSepLoss(tau=TAU, omega=OMEGA, kappa=KAPPA, zeta=ZETA, nu=NU, gamma=GAMMA, epsilon=EPSILON)
    return criterion(Fc, Ft, Fneg, warming_up, level)


def loss_and_gradients(loss_function, model, batch, warming_up):
    torch.manual_seed(0)
    loss = loss_function(model, *batch, warming_up)
    return loss.detach(), torch.autograd.grad(loss, list(model.parameters()))


def prove():
    torch.manual_seed(0)
    model = Composer().to(device)
    reference, text, target = triplets[:: len(triplets) // 32].T
    batch = images[reference], texts[text], images[target]
    for warming_up in (True, False):
        ours = loss_and_gradients(conesep_loss, model, batch, warming_up)
        assert_close(ours, loss_and_gradients(library_loss, model, batch, warming_up), rtol=1e-4, atol=1e-5)

    # An untrained model reaches only some cosines, so compare the two piecewise functions over all of them.
    cosines = torch.linspace(-1, 1, 201)
    assert_close(fidelity(cosines, 0.1), gfq.fidelity(cosines, 0.1))
    assert_close(intra_loss(torch.ones(201, 1), cosines[:, None]), nbl.intra_loss(cosines))


prove()
print("Our loss and its gradients equal the library's, during the warm-up and after it.")

# %% [markdown] slideshow={"slide_type": "slide"}
# ## 10. Searching, and measuring the search
#
# We test on queries about garments that the model has never seen. These queries are always clean. For each query we
# rank the **gallery**, the collection of images being searched, and leave out the query's own reference. The anchors
# play no part, so ConeSep adds nothing to the cost of a search. Our measure is **recall at 5**:
#
# $$
# \text{R@5} = 100 \cdot \frac{\text{queries whose target is among the 5 images of highest } s(F_c, F_t)}{\text{all queries}}
# $$

# %%
queries = dataset.evaluation[0].triplets  # [Q, 3]
gallery = dataset.evaluation[0].gallery  # [G]


@torch.no_grad()
def search(model):
    model.eval()  # no dropout
    Fc, _ = model.compose(images[queries[:, 0]], texts[queries[:, 1]])
    S = (Fc @ model.target(images[gallery]).T).cpu()  # [Q, G]
    S[queries[:, [0]] == gallery] = -torch.inf
    return gallery[S.topk(5).indices]  # [Q, 5], best first


def recall(found):
    return 100 * (found == queries[:, [2]]).any(dim=1).float().mean().item()


# %% [markdown] slideshow={"slide_type": "slide"}
# ## 11. The training loop
#
# The loop is an ordinary one: AdamW, with a learning rate that rises and then falls. Both losses get the same starting
# weights and the same settings, which are the library's defaults. We record R@5 after each epoch in order to plot it,
# but we always keep the last epoch's model. Picking the best epoch would let the test queries shape the model.

# %%
EPOCHS, WARMUP_EPOCHS, BATCH_SIZE, LEARNING_RATE = 20, 3, 128, 2e-3


def train(loss_function):
    torch.manual_seed(SEED)
    model, recalls = Composer().to(device), []
    batches = torch.utils.data.DataLoader(triplets, BATCH_SIZE, shuffle=True, drop_last=True)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98), weight_decay=0.05, fused=True)
    steps = EPOCHS * len(batches)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, steps, cycle_momentum=False)
    for epoch in range(EPOCHS):
        model.train()
        for batch in batches:
            reference, text, target = images[batch[:, 0]], texts[batch[:, 1]], images[batch[:, 2]]
            optimizer.zero_grad()
            loss_function(model, reference, text, target, warming_up=epoch < WARMUP_EPOCHS).backward()
            optimizer.step()
            schedule.step()
        recalls.append(recall(search(model)))
    return model, recalls


# %% [markdown] slideshow={"slide_type": "subslide"}
# Now we train one model with each loss. This is the only cell that makes you wait.

# %% tags=["nbval-ignore-output"]
conesep, conesep_recalls = train(conesep_loss)
infonce, infonce_recalls = train(infonce_loss)
print(f"Last epoch: ConeSep {conesep_recalls[-1]:.1f}, InfoNCE {infonce_recalls[-1]:.1f}")
print(f"InfoNCE at its best epoch: {max(infonce_recalls):.1f}")
show(tour_plots.recall_figure({"ConeSep": conesep_recalls, "InfoNCE": infonce_recalls}, SIGMA), "tour_recall")

# %% [markdown]
# InfoNCE starts faster, but its recall stops rising before training is half done. ConeSep keeps improving, and ends
# about 25 points higher. That is one seed, and it overstates the gain, because InfoNCE does better in a shorter run.
# Section 13 comes back to this.

# %% jupyter={"source_hidden": true} slideshow={"slide_type": "skip"} tags=["hide-input"]
# Checks on the findings
if UNDER_TEST:  # InfoNCE starts faster
    assert infonce_recalls[0] > conesep_recalls[0]
if UNDER_TEST:  # its recall stops rising before training is half done
    assert infonce_recalls[-1] < max(infonce_recalls[: EPOCHS // 2]) + 2
if UNDER_TEST:  # ConeSep keeps improving, and ends about 25 points higher
    assert conesep_recalls[-1] > max(conesep_recalls[EPOCHS // 3], infonce_recalls[-1] + 20)

# %% [markdown] slideshow={"slide_type": "slide"}
# ## 12. What the two models learned
#
# To see where the gap comes from, we ask each model how well every *training* triplet fits. We compute $S_{ii}$ for
# each triplet, and use our record of the noise to plot the clean and the wrong triplets separately.


# %%
@torch.no_grad()
def matching_similarity(model):
    Fc, _ = model.compose(images[triplets[:, 0]], texts[triplets[:, 1]])
    return (Fc * model.target(images[triplets[:, 2]])).sum(dim=1).cpu()  # [N]


similarities = {"ConeSep": matching_similarity(conesep), "InfoNCE": matching_similarity(infonce)}

# %% slideshow={"slide_type": "subslide"}
show(tour_plots.similarity_figure(similarities, is_wrong), "tour_similarity")

# %% [markdown]
# InfoNCE fits the wrong triplets almost as closely as the clean ones: it has memorised them. ConeSep leaves most of the
# wrong triplets far behind, although nobody told it which they were. It does not catch them all: the orange bump on the
# right is wrong triplets that it has learned like clean ones.

# %% jupyter={"source_hidden": true} slideshow={"slide_type": "skip"} tags=["hide-input"]
# Checks on the findings
separation = {name: values[~is_wrong].mean() - values[is_wrong].mean() for name, values in similarities.items()}
if UNDER_TEST:  # InfoNCE fits the wrong triplets almost as closely as the clean ones
    assert separation["InfoNCE"] < 0.15
if UNDER_TEST:  # ConeSep leaves most of the wrong triplets far behind, but does not catch them all
    assert separation["ConeSep"] > 0.4 and (similarities["ConeSep"][is_wrong] > 0.5).float().mean() > 0.1

# %% [markdown] slideshow={"slide_type": "slide"}
# ## 13. How far does this result carry?
#
# One run on one dataset proves little, and ours flatters ConeSep in three ways.
#
# - **The baseline trained for too long.** The simplest remedy for memorising is to stop early. With a short schedule,
#   InfoNCE recovers part of the gap at $\sigma = 0.5$, and most of it at $\sigma = 0.8$. So a lead over InfoNCE's last
#   epoch overstates the gain. The library's baseline `infonce_early` chooses its own number of epochs.
# - **The robust loss does most of the work.** Much of the gap remains without GFQ and BTU, as you can find out under
#   "Things to try".
# - **Wardrobe is easy to memorise.** Our composer starts from nothing. Over a backbone that already matches images with
#   texts, wrong triplets do less harm, and there is less to gain.
#
# Lesson 05 measures all three over several seeds, with error bars, and on real photographs too.
# Our models are far smaller than the paper's, so our runs can neither confirm nor refute the paper's own results.

# %% [markdown] slideshow={"slide_type": "slide"}
# ## 14. Retrieval examples
#
# Finally we search with both models. Each pair of rows below is one test query, with the five images that each model
# ranks highest. We chose the queries for their variety of garments, not for their results. The reference is on the
# left, and the right answer is shown apart on the far right. A blue frame marks that target wherever it appears. An
# amber frame marks another image that would please the shopper just as much, but that counts as a miss.

# %% slideshow={"slide_type": "subslide"}
EXAMPLES = [0, 100, 800]  # try any numbers from 0 to 1649
retrieved = {"ConeSep": search(conesep), "InfoNCE": search(infonce)}
show(pictures.retrieval_figure(dataset, retrieved, EXAMPLES, "What each model finds in wardrobe"), "tour_retrieval")

# %% [markdown] slideshow={"slide_type": "slide"}
# ## Things to try
#
# Write down your prediction first. Then make the change, and run the notebook again from the top.
#
# 1. Set `EPOCHS` to 5, so that InfoNCE stops before it has memorised much. How does it compare with its long run, and
#    with ConeSep's long run?
# 2. Set both `OMEGA` and `KAPPA` to 0, which switches off GFQ and BTU. How much of the gap is left?
# 3. Set `SIGMA` to 0. What does GFQ's threshold do when nothing is wrong, and what happens to the gap?

# %% [markdown] slideshow={"slide_type": "skip"}
# <details><summary>Solution: what to expect</summary>
#
# These figures are from one seed.
#
# 1. InfoNCE's R@5 is about 44 after the short run, which is above its long run, but still well below ConeSep's.
# 2. Most of the gap remains, with an R@5 of about 59. The robust loss is still there, and it already ignores the
#    triplets that contradict what the model has learned.
# 3. The fidelities are all close to their mean, so the threshold keeps nearly every triplet. There is nothing to gain,
#    and the two losses end close together.
#
# </details>

# %% [markdown] slideshow={"slide_type": "skip"}
# ## Where to go next
#
# The lessons take each step slowly, with exercises, and test what this tour has only stated. Read them by number,
# starting with [lesson 00](00_ntc_noise.ipynb). Lessons 00 to 05 cover the paper, and lessons 06 to 08 cover practice
# and ideas beyond the paper.
#
# | sections of the tour | lesson |
# | --- | --- |
# | 1 to 4: noise and memorisation | [00](00_ntc_noise.ipynb) |
# | 5: GFQ | [01](01_gfq_geometry.ipynb) |
# | 6: NBL | [02](02_nbl_negative_composition.ipynb) |
# | 7: Sinkhorn's algorithm | [03](03_sinkhorn.ipynb) |
# | 8 to 12: BTU and training | [04](04_train.ipynb) |
# | 13: error bars, controls and other methods | [05](05_benchmark.ipynb) |
#
# We did not have the paper's full text. We built the method from a summary of the paper, its diagram of the method, and
# another reader's public notes, which restate its equations. The authors' code differs from those sources in several
# places. [The page on the paper](../docs/paper.md) lists each difference, and the choice that we made.
