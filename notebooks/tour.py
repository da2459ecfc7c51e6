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
# # A tour of ConeSep
#
# You find a shirt that is nearly right, and you ask for "this one, but in yellow". Searching with an image and a text
# is called **composed image retrieval**, and the two together are the **query**. A model learns this task from
# **triplets**: a reference image, a text, and the target image that they describe. Many real triplets are wrong. How
# can a model learn from them without being told which?
#
# **ConeSep** ([Li et al., CVPR 2026](https://arxiv.org/abs/2604.20358)) answers with three ideas. It decides which
# triplets to trust (GFQ), it learns an opposite for each query (NBL), and it moves the distrusted queries towards
# their opposites (BTU). We write all three in under 200 lines of PyTorch, and train a model on data that is half wrong.
#
# **You will be able to** explain these ideas and write ConeSep's loss. **It assumes** PyTorch, and nothing about
# retrieval. **It takes** about 35 minutes to read and a minute or two to run. The first run also downloads two small
# networks and encodes the images, which adds a few minutes.

# %%
import torch
from torch import nn
from torch.nn.functional import cross_entropy, kl_div, layer_norm, logsigmoid, normalize

from conesep_course.plots import overview, pictures, style, tour_plots
from conesep_lib import Config, prepare

# %% [markdown]
# ## 1. GFQ: which triplets can we trust?
#
# A network turns each query and each target into a vector, and their **similarity** is the cosine between the two. The
# network learns the rule that most triplets share before it memorises the exceptions. So early in training, a correct
# triplet tends to have a high similarity, and a wrong triplet a low one. But what counts as low?

# %%
style.show(tour_plots.cone_figure(), "tour_cone")

# %% [markdown]
# A network's vectors tend to crowd into a **cone**, so even unrelated ones can have a high cosine. **Geometric Fidelity
# Quantization (GFQ)** therefore measures the similarity that the model gives to random triplets, which is the
# **boundary** $\mathbb{B}$. It then *separates* the triplets that score well above that boundary from the rest, and so
# we have the name ConeSep. The **fidelity** $\mathcal{F}_i$ of triplet $i$ grows with the height $x_i$ of its
# similarity $S_{ii}$ above the boundary:
#
# $$
# x_i = \mathrm{clamp}\left(S_{ii} - \mathbb{B},\ 0,\ 1/\sqrt{2}\right), \qquad \mathcal{F}_i = x_i^2 \, (1 - x_i^2)
# $$
#
# This curve peaks at $x = 1/\sqrt{2}$. We cap $x$ there, so that a closer match never scores less.
#
# In a batch of $n$ triplets, GFQ calls a triplet **clean** if its fidelity reaches $\omega$ times the batch's mean, and
# otherwise calls it **noisy**. This **partition** is a guess, so a triplet that is called noisy need not be wrong:
#
# $$
# \text{triplet } i \text{ is clean} \iff \mathcal{F}_i \ge \omega \cdot \frac{1}{n} \sum_j \mathcal{F}_j
# $$


# %%
def fidelity(matching, level):  # S_ii [n], and the boundary
    x = (matching - level).clamp(0, 0.5**0.5)
    return x**2 * (1 - x**2)


def partition(fidelities, omega):
    return fidelities >= omega * fidelities.mean()  # [n], true where clean


# %% [markdown]
# Let us try GFQ on a made-up batch of four triplets, with the boundary at 0.1. In the matrix $S$, the entry $S_{ij}$ is
# the similarity of query $i$ to target $j$. So the diagonal holds the pairs that the data says belong together. The
# first two queries match their own targets well, and the last two do not.

# %%
toy_S = torch.tensor(
    [
        [0.7, 0.1, 0.0, 0.1],
        [0.2, 0.6, 0.1, 0.0],
        [0.0, 0.1, 0.2, 0.5],
        [0.1, 0.0, 0.1, 0.0],
    ]
)
toy_fidelity = fidelity(toy_S.diagonal(), level=0.1)
toy_clean = partition(toy_fidelity, omega=0.5)
print("fidelity:", toy_fidelity, " clean:", toy_clean.tolist())

# %% [markdown]
# The mean fidelity is about 0.11, so the threshold is about 0.05, and GFQ keeps the first two triplets. Had all four
# matched about equally well, it would have kept all four. So GFQ does not need to be told how much of the data is wrong.
#
# To go further, we need real triplets and a network. From here on, you can change any constant in capitals and run the
# cells below it again, though the text describes the default values. The folded cells only check our code and our
# claims, and [the glossary](../docs/glossary.md) lists the symbols.

# %% [markdown]
# ## 2. The data, and how we make it wrong
#
# We use **wardrobe**, the course's built-in dataset. Its garments come from Fashion-MNIST, and its colours, patterns
# and texts are generated, so we know that every triplet starts out right. A triplet is stored as three row numbers: one
# for the reference, one for the text and one for the target.
#
# We never train on pixels or words. A frozen, pretrained **backbone** has already turned each image and each text into
# a vector of **features**. Ours is ResNet-18 for images and MiniLM for texts, and the paper uses the far larger BLIP-2.

# %% tags=["nbval-ignore-output"]
wardrobe = prepare(Config(dataset="wardrobe", sigma=0))  # no noise yet: we add our own
dataset, features = wardrobe.dataset, wardrobe.features
device = features.device  # a GPU if there is one
torch.set_num_threads(1)  # our model is too small to gain much from more
print(f"{len(dataset.train):,} training triplets, such as {dataset.train[0].tolist()}. Device: {device}.")

# %% [markdown]
# The features come in very different scales, so we standardise each one over the training set. An image's features
# come from four depths of the ResNet, called *stages*, and we give each stage the same weight whatever its size.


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

# %% [markdown]
# In a wrong triplet, each image is a good image and the text is a good sentence, but they do not belong together. This
# is called **noisy triplet correspondence**. Nobody knows which triplets of a real dataset are wrong, so researchers
# add noise of their own and keep a record of it.
#
# We choose a share $\sigma$ of the triplets at random, and cut them into three groups. We shuffle the references within
# the first group, the texts within the second and the targets within the third.

# %%
SIGMA, SEED = 0.5, 0


def add_noise(clean, sigma):  # [N, 3]: reference, text, target
    assert 0 <= sigma <= 1, "SIGMA is a share of the triplets: choose a number from 0 to 1."
    chosen = torch.randperm(len(clean))[: round(sigma * len(clean))]
    noisy = clean.clone()
    for column, rows in enumerate(chosen.tensor_split(3)):
        noisy[rows, column] = clean[rows.roll(1), column]
    return noisy


# %%
torch.manual_seed(SEED)
triplets = add_noise(dataset.train, SIGMA)
is_wrong = (triplets != dataset.train).any(dim=1)  # [N], for our plots only: no model sees it
style.show(tour_plots.noise_figure(dataset, triplets), "tour_noise")

# %% [markdown]
# In a correct triplet, the two images look alike, so a wrong image is usually easy to spot. A wrong text is harder. The
# two images still look alike, so a model can get from the reference to the target without reading the text at all. The
# paper calls this **hard noise**.

# %% [markdown]
# ## 3. The composer: the network that we train
#
# The composer gives three vectors of unit length for each triplet, so the similarity $s$ of two is their dot product.
#
# - $F_t$ is the **target**, made from the target image alone.
# - $F_c$ is the **composed query**, made from the reference and the text. Thus $S_{ij} = s(F_{c,i}, F_{t,j})$.
# - $F_{neg}$ is the query's **anchor**, a vector that stands for what the query does *not* ask for. Section 5 trains it.
#
# Both images pass through the same small network. Two more layers read the reference $r$ and the text, and compute a
# **gate**, which chooses what to keep of the reference, and a **shift**, which adds what is new:
#
# $$
# F_c = \mathrm{normalize}(\mathrm{sigmoid}(\text{gate}) \odot r + \text{shift})
# $$
#
# The anchor comes from the same inputs and the same layers. The only difference is a learned vector, called a
# **prompt**, that is added to the hidden layer: there is one prompt for $F_c$, and another for $F_{neg}$.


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
        r = self.embed_image(reference)  # [n, width]
        t = 3 * self.embed_text(text)  # a text that starts quieter than the image is ignored for epochs
        gate, shift = self.second(self.first(torch.cat([r, t], dim=1)) + self.prompts).chunk(2, dim=2)
        return normalize(gate.sigmoid() * r + shift, dim=2)  # [2, n, width]: Fc and Fneg

    def target(self, image):
        return normalize(self.embed_image(image), dim=1)  # [n, width]: Ft


# %% [markdown]
# With a composer, we can measure GFQ's boundary. We make $K$ random triplets, each from one text of the batch and two
# images that do not exist. We draw such an image's features from a Gaussian, giving each feature the mean and the
# standard deviation that it has over the batch's targets. Training moves the cone, so we measure anew at every step:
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


# %% [markdown]
# ## 4. The baseline: InfoNCE
#
# The usual way to train such a model is the contrastive loss **InfoNCE**. Each query must pick its own target out of
# the batch's $n$ targets. A softmax turns each row of $S$ into probabilities, and a temperature $\tau$ sharpens it:
#
# $$
# p_{ij} = \frac{\exp(S_{ij} / \tau)}{\sum_k \exp(S_{ik} / \tau)}, \qquad
# L_{\text{InfoNCE}} = -\frac{1}{n} \sum_i \log p_{ii}
# $$

# %%
TAU = 0.07


def infonce_loss(model, reference, text, target, epoch):  # the same loss in every epoch
    Fc, _ = model.compose(reference, text)
    S = Fc @ model.target(target).T  # [n, n]
    return cross_entropy(S / TAU, torch.arange(len(S), device=device))


# %% [markdown]
# InfoNCE believes every triplet, and pulls every query towards its own target. The model gives that target the
# probability $p_{ii}$, and the smaller $p_{ii}$ is, the harder the pull. Once the model has learned the task, the
# triplets with the smallest $p_{ii}$ are the wrong ones. So the model goes on to **memorise** them, one by one.

# %% [markdown]
# ## 5. NBL: a robust loss, and an anchor for each query
#
# **Negative Boundary Learning (NBL)** has three losses. The first takes the place of InfoNCE. "This query matches its
# target" is often false in our data, but "this query does not match the *other* targets" is nearly always true. So the
# **robust loss** only pushes the other pairs apart. It is a mean over a set $R$ of rows, which will be those we trust:
#
# $$
# L_{\text{robust}}(R) = -\frac{1}{|R|} \sum_{i \in R} \sum_{j \ne i} \log(1 - p_{ij})
# $$


# %%
def robust_loss(S, rows):  # [n, n], and [n] that is true for the rows of R
    p = (S / TAU).softmax(dim=1).clamp(max=1 - 1e-6)  # keeps the logarithm finite
    others = 1 - torch.eye(len(S), device=device)
    return -(others * torch.log(1 - p)).sum(dim=1)[rows].mean()


# %% [markdown]
# Each row of $p$ sums to 1, so pushing the others down still raises $p_{ii}$. But the pull towards the given target now
# fades as $p_{ii}$ nears 0. If a triplet contradicts what the model has learned, the model is free to ignore it.
#
# The other two losses shape the anchors. Later we will want to move a distrusted query away from its given target.
# "Away" could be any direction, so NBL learns a definite place for the query to go: its anchor.
#
# The **inter loss** is meant to make the anchor retrieve the opposite of what the query retrieves, though lesson 02
# finds that our small model falls well short of this aim. The loss pushes each anchor away from its own triplet's
# target, and pulls it towards all the other targets. With $A_{ij} = s(F_{neg,i}, F_{t,j}) / \tau$, it is:
#
# $$
# L_{\text{inter}} = -\frac{1}{n^2} \sum_i \Big( \log \mathrm{sigmoid}(-A_{ii}) + \sum_{j \ne i} \log \mathrm{sigmoid}(A_{ij}) \Big)
# $$


# %%
def inter_loss(Fneg, Ft):
    signs = 1 - 2 * torch.eye(len(Ft), device=device)  # -1 on the diagonal, and +1 elsewhere
    return -logsigmoid(signs * (Fneg @ Ft.T) / TAU).mean()


# %% [markdown]
# The **intra loss** keeps each anchor at about a right angle to its own query, so that the anchor cannot become a copy
# of the query. The loss is zero while their cosine $c_i$ stays in a narrow band around 0, whose width is our choice:
#
# $$
# L_{\text{intra}} = \frac{1}{n} \sum_i \max(|c_i| - 0.02,\ 0)
# $$


# %%
def intra_loss(Fc, Fneg):
    c = (Fc * Fneg).sum(dim=1)  # [n]
    return (c.abs() - 0.02).relu().mean()


# %% [markdown]
# ## 6. Sinkhorn's algorithm: optimal transport in a few lines
#
# The third idea needs one tool. Think of a heap of sand, which we call the *mass*. Suppose that $n$ sources each hold
# $1/n$ of the mass, and $m$ destinations must each receive $1/m$ of it. Moving mass from source $i$ to destination $j$
# costs $C_{ij}$, and some routes are forbidden. A **plan** $P$ says how much mass takes each route, and **optimal
# transport** looks for the cheapest plan that gives every row and every column its right sum.
#
# We also reward the plan's entropy, with a small weight $\varepsilon$. That spreads the mass over routes of similar
# cost, and it makes the problem quick to solve:
#
# $$
# P = \arg\min_P \sum_{i, j} P_{ij} C_{ij} + \varepsilon \sum_{i, j} P_{ij} \log P_{ij}
# $$
#
# The best plan always has a simple form. Start from the matrix $G = \exp(-C / \varepsilon)$, with zeros on the
# forbidden routes. Then multiply each row $i$ by some number $a_i$, and each column $j$ by some number $b_j$.
# **Sinkhorn's algorithm** finds the vectors $a$ and $b$ by taking turns. It scales the rows so that their sums are
# right, then the columns, and repeats. The divisions are element by element:
#
# $$
# a \leftarrow \frac{1/n}{G b}, \qquad b \leftarrow \frac{1/m}{G^\top a}, \qquad P_{ij} = a_i \, G_{ij} \, b_j
# $$


# %%
def sinkhorn(cost, forbidden, epsilon, iterations=20):  # both [n, m]
    n, m = cost.shape
    G = torch.exp(-cost / epsilon).masked_fill(forbidden, 0)
    b = cost.new_ones(m)
    for _ in range(iterations):
        a = (1 / n) / (G @ b)
        b = (1 / m) / (G.T @ a)
    return a[:, None] * G * b


# %% [markdown]
# ## 7. BTU: unlearning the distrusted triplets
#
# By the time GFQ distrusts a triplet, the model may have partly learned it. We could simply push that query and its
# target apart. But all triplets share the same weights, so the push would also disturb the correct triplets nearby. The
# paper calls this harm **unlearning backlash**. **Boundary-based Targeted Unlearning (BTU)** tries to avoid it by giving
# every query somewhere to go.
#
# Each of the $n$ queries has $2n$ possible destinations: the $n$ targets, and then the $n$ anchors. A query's **hard
# label** puts all of its weight on one of them. That is its own target if GFQ calls it clean, and its own anchor if GFQ
# calls it noisy.


# %%
def hard_labels(clean):
    return torch.cat([clean.diag(), (~clean).diag()], dim=1)  # [n, 2n]


# %% [markdown]
# Hard labels ignore where the queries are now, so BTU softens them with a transport plan from the queries to the
# destinations. The matrix $Z$ holds each query's similarity to each destination, and the cost is $1 - Z$, so a route is
# cheap where the similarity is high. Each query has one forbidden route: a noisy query may not go to its own target,
# and a clean query may not go to its own anchor.
#
# We scale each row of the plan to sum to 1, which gives $\bar P$. The **soft label** $Y$ takes a share $\gamma$ from
# $\bar P$, and the rest from the hard label:
#
# $$
# P = \mathrm{Sinkhorn}(1 - Z), \qquad Y = \gamma \bar P + (1 - \gamma) \, Y_{\text{hard}}
# $$


# %%
@torch.no_grad()  # labels are what we aim at, so no gradient flows into them
def soft_labels(Z, clean, gamma, epsilon):
    plan = sinkhorn(1 - Z, hard_labels(~clean), epsilon)  # [n, 2n]
    return gamma * plan / plan.sum(dim=1, keepdim=True) + (1 - gamma) * hard_labels(clean)


# %% [markdown]
# Here are the soft labels of our made-up batch from section 1, with every anchor at a right angle to every query.

# %%
toy_Z = torch.cat([toy_S, torch.zeros_like(toy_S)], dim=1)  # [4, 8]
toy_Y = soft_labels(toy_Z, toy_clean, gamma=0.7, epsilon=0.05)
style.show(tour_plots.labels_figure(toy_Z, hard_labels(~toy_clean), toy_Y, toy_clean), "tour_labels")

# %% [markdown]
# Read the soft labels, on the right, row by row. The two clean queries put most of their weight on their own
# targets. The two noisy queries put none there, and give a large share to their own anchors instead. The third query
# resembles the fourth target, and the plan sends part of its weight to that target. A hard label could not do this,
# because it knows only the query's own target and own anchor.
#
# Every destination must receive the same mass, and half of the destinations are anchors. So half of the whole plan goes
# to the anchors, and even the clean queries send some weight there.

# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Checks on the findings
from conesep_course import UNDER_TEST

if UNDER_TEST:  # The two clean queries put most of their weight on their own targets
    assert toy_clean.tolist() == [True, True, False, False] and toy_Y.diagonal()[:2].min() > 0.5
if UNDER_TEST:  # the plan sends part of its weight to that target
    assert toy_Y.diagonal()[2:].max() == 0 and toy_Y[2, 3] > 0.2
if UNDER_TEST:  # even the clean queries send some weight there
    assert toy_Y[:2, 4:].sum(dim=1).min() > 0.1

# %% [markdown]
# The **unlearning loss** trains the model's own softmax over the $2n$ destinations to match the soft label. It is the
# Kullback-Leibler divergence between the two, averaged over the queries:
#
# $$
# L_{\text{ul}} = \frac{1}{n} \sum_i \mathrm{KL}\left(Y_i \,\middle\|\, \mathrm{softmax}(Z_i / \tau)\right)
# $$


# %%
def unlearning_loss(Z, Y):
    return kl_div((Z / TAU).log_softmax(dim=1), Y, reduction="batchmean")


# %% [markdown]
# ## 8. ConeSep's whole loss
#
# An untrained model cannot tell which triplets to trust, and its anchors mean nothing. So in the first few epochs, the
# **warm-up**, only NBL runs, on every row. After the warm-up, GFQ partitions every batch. The robust loss then learns
# from the clean rows alone, and the unlearning loss replaces the inter loss. The numbers $\zeta$, $\nu$ and $\kappa$
# are the weights of the losses:
#
# $$
# \begin{aligned}
# \text{during the warm-up:} \quad & L_{\text{robust}}(\text{all rows}) + w \, (\zeta L_{\text{intra}} + \nu L_{\text{inter}}) \\
# \text{after it:} \quad & L_{\text{robust}}(\text{clean rows}) + w \, (\zeta L_{\text{intra}} + \kappa L_{\text{ul}})
# \end{aligned}
# $$
#
# The factor $w$ is **our addition**, and the paper has $w = 1$. The robust loss pulls in proportion to $p_{ii}$, which
# is only about $1/n$ in a new network such as ours, so the other losses would drown it. (The paper starts from a
# pretrained model.) We therefore scale them by $w$, the batch's mean $p_{ii}$, with no gradient through it.

# %%
WARMUP_EPOCHS, OMEGA, GAMMA, EPSILON = 3, 0.5, 0.7, 0.05
ZETA, NU, KAPPA = 0.5, 0.5, 0.5


def conesep_loss(model, reference, text, target, epoch):
    Fc, Fneg = model.compose(reference, text)
    Ft = model.target(target)
    S = Fc @ Ft.T  # [n, n]
    w = (S.detach() / TAU).softmax(dim=1).diagonal().mean()  # our addition
    if epoch < WARMUP_EPOCHS:
        every_row = torch.ones(len(S), dtype=torch.bool, device=device)
        return robust_loss(S, every_row) + w * (ZETA * intra_loss(Fc, Fneg) + NU * inter_loss(Fneg, Ft))
    clean = partition(fidelity(S.diagonal().detach(), boundary(model, text, target)), OMEGA)
    Z = torch.cat([S, Fc @ Fneg.T], dim=1)  # [n, 2n]
    Y = soft_labels(Z, clean, GAMMA, EPSILON)
    return robust_loss(S, clean) + w * (ZETA * intra_loss(Fc, Fneg) + KAPPA * unlearning_loss(Z, Y))


style.show(overview.method_figure(), "tour_method")

# %% [markdown]
# That is all of ConeSep, and the figure shows how its parts meet. The folded cell below checks that our losses and
# gradients equal those of the course's library, which the other lessons use.
# If you change the maths in one of the functions above, that cell fails, and you can carry on from the cell after it.

# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Proof that our loss and its gradients equal the library's
from torch.testing import assert_close

from conesep_lib import ConeSepLoss, gfq, nbl


def library_loss(model, reference, text, target, epoch):
    """It draws its random numbers in the same order as ours, so one seed gives both the same dropout and boundary."""
    Fc, Fneg = model.compose(reference, text)
    Ft = model.target(target)
    random_reference, random_target = gfq.random_features(target, 2 * K, "gaussian", torch.default_generator).chunk(2)
    random_Fc, _ = model.compose(random_reference, text[torch.randint(len(text), [K])])
    level = gfq.boundary(random_Fc, model.target(random_target))
    criterion = ConeSepLoss(tau=TAU, omega=OMEGA, kappa=KAPPA, zeta=ZETA, nu=NU, gamma=GAMMA, epsilon=EPSILON)
    return criterion(Fc, Ft, Fneg, epoch < WARMUP_EPOCHS, level)


def loss_and_gradients(loss_function, model, batch, epoch):
    torch.manual_seed(0)
    loss = loss_function(model, *batch, epoch)
    return loss.detach(), torch.autograd.grad(loss, list(model.parameters()))


def prove():
    torch.manual_seed(0)
    model = Composer().to(device)
    reference, text, target = triplets[:: len(triplets) // 32].T
    batch = images[reference], texts[text], images[target]
    for epoch in (0, WARMUP_EPOCHS):
        ours = loss_and_gradients(conesep_loss, model, batch, epoch)
        assert_close(ours, loss_and_gradients(library_loss, model, batch, epoch), rtol=1e-4, atol=1e-5)

    # An untrained model reaches only some cosines, so compare the two piecewise functions over all of them.
    cosines = torch.linspace(-1, 1, 201)
    assert_close(fidelity(cosines, 0.1), gfq.fidelity(cosines, 0.1))
    assert_close(intra_loss(torch.ones(201, 1), cosines[:, None]), nbl.intra_loss(cosines))


prove()
print("Our loss and its gradients equal the library's, during the warm-up and after it.")

# %% [markdown]
# ## 9. Training and searching
#
# We test on queries about garments that the model has never seen, and these queries are all correct. For each query we
# rank the **gallery**, the collection of images being searched, and leave out the query's own reference. The anchors
# play no part, so ConeSep adds nothing to the cost of a search. Our measure is **recall at 5**, or R@5: the percentage
# of queries whose target is among the first five images.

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


# %% [markdown]
# The training loop is an ordinary one: AdamW, with a learning rate that rises and then falls. Every run gets the same
# starting weights and the library's default settings. We record R@5 after each epoch in order to plot it, but we always
# keep the last epoch's model. Picking the best epoch would let the test queries shape the model.

# %%
EPOCHS, BATCH_SIZE, LEARNING_RATE = 20, 128, 2e-3


def train(loss_function, epochs):
    torch.manual_seed(SEED)
    model, recalls = Composer().to(device), []
    batches = torch.utils.data.DataLoader(triplets, BATCH_SIZE, shuffle=True, drop_last=True)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98), weight_decay=0.05, fused=True)
    steps = epochs * len(batches)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, steps, cycle_momentum=False)
    for epoch in range(epochs):
        model.train()
        for batch in batches:
            reference, text, target = images[batch[:, 0]], texts[batch[:, 1]], images[batch[:, 2]]
            optimizer.zero_grad()
            loss_function(model, reference, text, target, epoch).backward()
            optimizer.step()
            schedule.step()
        recalls.append(recall(search(model)))
    return model, recalls


# %% [markdown]
# Now we train one model with each loss. The simplest defence against memorising is to stop early, so a fair comparison
# needs a third run, in which InfoNCE gets only five epochs. This is the only cell that makes you wait.

# %% tags=["nbval-ignore-output"]
conesep, conesep_recalls = train(conesep_loss, EPOCHS)
infonce, infonce_recalls = train(infonce_loss, EPOCHS)
early_recalls = train(infonce_loss, epochs=5)[1]
curves = {"ConeSep": conesep_recalls, "InfoNCE": infonce_recalls, "InfoNCE, stopped early": early_recalls}
style.show(tour_plots.recall_figure(curves, SIGMA), "tour_recall")

# %% [markdown]
# InfoNCE starts faster, but its recall stops rising before training is half done. ConeSep keeps improving, and ends
# about 25 points higher. That gap overstates the gain, because merely stopping InfoNCE early wins back about 7 of
# those points. With more noise, stopping early wins back a larger share.

# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Checks on the findings
if UNDER_TEST:  # InfoNCE starts faster
    assert infonce_recalls[0] > conesep_recalls[0]
if UNDER_TEST:  # its recall stops rising before training is half done
    assert infonce_recalls[-1] < max(infonce_recalls[: EPOCHS // 2]) + 2
if UNDER_TEST:  # ConeSep keeps improving, and ends about 25 points higher
    assert conesep_recalls[-1] > max(conesep_recalls[EPOCHS // 3], infonce_recalls[-1] + 20)
if UNDER_TEST:  # merely stopping InfoNCE early wins back about 7 of those points
    assert 3 < early_recalls[-1] - infonce_recalls[-1] < 11

# %% [markdown]
# ## 10. What the two models learned
#
# To see where the gap comes from, we ask the two fully trained models how well every *training* triplet fits. We
# compute $S_{ii}$ for each triplet, and use our record of the noise to plot the clean and the wrong ones separately.


# %%
@torch.no_grad()
def matching_similarity(model):
    Fc, _ = model.compose(images[triplets[:, 0]], texts[triplets[:, 1]])
    return (Fc * model.target(images[triplets[:, 2]])).sum(dim=1).cpu()  # [N]


similarities = {"ConeSep": matching_similarity(conesep), "InfoNCE": matching_similarity(infonce)}
style.show(tour_plots.similarity_figure(similarities, is_wrong), "tour_similarity")

# %% [markdown]
# InfoNCE fits the wrong triplets almost as closely as the clean ones: it has memorised them. ConeSep leaves most of the
# wrong triplets far behind, although nobody told it which they were. It does not catch them all: the orange bump on the
# right is wrong triplets that it has learned like clean ones.

# %% jupyter={"source_hidden": true} tags=["hide-input"]
# Checks on the findings
separation = {name: values[~is_wrong].mean() - values[is_wrong].mean() for name, values in similarities.items()}
if UNDER_TEST:  # InfoNCE fits the wrong triplets almost as closely as the clean ones
    assert separation["InfoNCE"] < 0.15
if UNDER_TEST:  # ConeSep leaves most of the wrong triplets far behind, but does not catch them all
    assert separation["ConeSep"] > 0.4 and (similarities["ConeSep"][is_wrong] > 0.5).float().mean() > 0.1

# %% [markdown]
# Here is what each model finds for the first test query. The right answer stands on the far right, and has a blue frame
# wherever it appears. An amber frame marks an image that would please the shopper just as much, but counts as a miss.
# One query proves nothing, so try some others.

# %%
EXAMPLES = [0]  # any numbers from 0 to 1649
retrieved = {"ConeSep": search(conesep), "InfoNCE": search(infonce)}
style.show(pictures.retrieval_figure(dataset, retrieved, EXAMPLES, "What each model finds"), "tour_retrieval")

# %% [markdown]
# ## 11. How far does this result carry?
#
# One run on one dataset proves little, and ours flatters ConeSep in three ways.
#
# - **Stopping early can give much of the gain.** We chose $\sigma = 0.5$, where ConeSep stays well ahead of a short run
#   of InfoNCE. At $\sigma = 0.8$, that short run closes over half of the gap, with no new loss at all. So judge ConeSep
#   against the library's baseline `infonce_early`, which chooses its own number of epochs.
# - **The robust loss does most of the work.** Most of the gap remains without GFQ and BTU.
# - **Wardrobe is easy to memorise.** Our composer starts from nothing. Over a backbone that already matches images with
#   texts, wrong triplets do less harm, and there is less to gain.
#
# [Lesson 05](05_benchmark.ipynb) measures all three over several seeds, with error bars, and on real photographs too.
# Our models are far smaller than the paper's, so our runs can neither confirm nor refute the paper's own results.

# %% [markdown]
# ## Things to try
#
# Write down your prediction first. Then make the change, and run the notebook again from the top.
#
# 1. Set `SIGMA` to 0.8. How much of ConeSep's gain does InfoNCE get just by stopping early?
# 2. Set both `OMEGA` and `KAPPA` to 0, which switches off GFQ and BTU. How much of the gap is left?
# 3. Set `SIGMA` to 0. What does GFQ's threshold do when nothing is wrong, and what happens to the gap?
#
# <details><summary>Solution: what to expect</summary>
#
# These figures are from one seed.
#
# 1. InfoNCE ends at an R@5 of about 18, and ConeSep at about 33. Stopping early reaches about 26, which is over half of the gain.
# 2. Most of the gap remains, with an R@5 of about 60. The robust loss is still there, and it already ignores the
#    triplets that contradict what the model has learned.
# 3. The fidelities are all close to their mean, so the threshold keeps nearly every triplet. There is nothing to gain,
#    and the two losses end close together.
#
# </details>

# %% [markdown]
# ## Where to go next
#
# The lessons take each step slowly, with exercises, and test what this tour has only stated. Read them by number.
# Lessons 00 to 05 cover the paper, and lessons 06 to 08 cover practice and ideas beyond the paper.
#
# | topic | lesson |
# | --- | --- |
# | noise and memorisation | [00](00_ntc_noise.ipynb) |
# | the cone, and GFQ | [01](01_gfq_geometry.ipynb) |
# | the robust loss and the anchors | [02](02_nbl_negative_composition.ipynb) |
# | Sinkhorn's algorithm | [03](03_sinkhorn.ipynb) |
# | BTU and training | [04](04_train.ipynb) |
# | error bars, controls and other methods | [05](05_benchmark.ipynb) |
#
# We did not have the paper's full text. We built the method from a summary of the paper, its diagram of the method, and
# another reader's public notes, which restate its equations. The sketch of the cone is our own reading of them. The
# authors' code differs from those sources in several places. [The page on the paper](../docs/paper.md) lists each
# difference, and the choice that we made.
