"""What can be measured about a row without knowing whether it is right, and which text or target would fit better.

Each clue is one number a row. A class label is a text that many images share.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from conesep_lib.audit import doubt
from conesep_lib.composers import Composer, embed_images, embed_queries
from conesep_lib.composers.features import Features, TrainingSet
from conesep_lib.datasets.base import ABSENT
from conesep_lib.methods import links, pair_judge
from conesep_lib.similarity import as_tokens, cosines, paired_cosines

WIDEST_COLUMN = 10  # times the median column's spread
LONGEST_ROW = 3  # times the median row's length
POOL = 20_000  # rows among whose pictures and texts neighbours are sought
NEIGHBOURS = 12
SAME_PICTURE = 0.99  # the cosine above which two images are one picture, saved or encoded twice
CROWD_ROWS = 10  # a placeholder stands in at least so many rows,
CROWD_FACTOR = 5  # and in so many times the usual number,
CROWD_AGREEMENT = 0.1  # whose other parts are correlated less than this
SHORT_LIST = 8  # texts that the linear model picks for the network to choose from
PAIR_RIVALS = 1024  # enough to hold each of a hundred class labels several times
LANDMARKS = 2048
LINEAR_TAU = 0.1


def tamed(vectors: Tensor) -> Tensor:
    """Return a user's vectors [N, D] with no column or row so large that it drowns the rest. Most come back as is."""
    some = vectors[:: 1 + len(vectors) // 1000]
    low, middle, high = some.quantile(torch.tensor([0.1, 0.5, 0.9]), dim=0, interpolation="nearest")
    spreads = high - low  # [D], which a few huge rows cannot move
    limit = WIDEST_COLUMN * spreads[spreads > 0].median()  # NaN if no column varies, and then none exceeds it
    wide = vectors[:, spreads > limit] - middle[spreads > limit]
    ids = (wide == wide.round()).all(0)  # they say where a row stands, and nothing about what it shows
    vectors = vectors.clone()
    vectors[:, spreads > limit] = wide * ~ids * limit / spreads[spreads > limit]
    lengths = vectors.norm(dim=1, keepdim=True)
    longest = LONGEST_ROW * lengths[lengths > 0].median()
    return vectors * (longest / lengths).clamp(max=1)


class Surroundings:
    """Each picture and text among the table's others, by the frozen features alone."""

    def __init__(self, composer: Composer, features: Features, rows: Tensor, copies: Tensor, phrases: Tensor) -> None:
        """`rows` [N, 3] are the table's in random order, and `copies` [I] each image's first copy."""
        self.aligned = composer.knows_alignment
        self.of_pairs = features.of_pairs
        self.rows = rows
        self.phrases = phrases
        self.images = _unit_vectors(composer, features, 0, rows)  # [I, d]
        self.texts = _unit_vectors(composer, features, 1, rows)  # [T, e]
        pool = rows[:POOL, [0, 2]].unique()
        self.look_alikes, likeness = _nearest(self.images, torch.arange(len(copies)), pool, copies)  # [I, k]
        self.oddness = _above_usual(-likeness.mean(1), rows[:, 2])  # [I]
        picture_of = copies.clone()  # [I] one number for an image, its copies and its near copies
        for twins in (likeness[:, 0] > SAME_PICTURE).nonzero()[:, 0].split(1024):
            picture_of[twins] = pool[(self.images[twins] @ self.images[pool].T > SAME_PICTURE).byte().argmax(1)]
        self.placeholders = self._placeholders(picture_of)  # [I]
        self.emptiness = torch.zeros(len(self.texts))  # [T]
        if len(phrases):
            itself = torch.arange(len(self.texts))[:, None] == phrases
            to_phrases = (self.texts @ self.texts[phrases].T).masked_fill_(itself, -1)
            self.emptiness = _above_usual(to_phrases.topk(4).values.mean(1), rows[:, 1])

    def similar_texts(self, texts: Tensor) -> Tensor:
        """Return the table's other texts that are nearest to each of `texts` [n]: [n, k]."""
        return _nearest(self.texts, texts, self.rows[:POOL, 1].unique(), torch.arange(len(self.texts)))[0]

    def clues(self, rows: Tensor) -> dict[str, Tensor]:
        reference = self.images[rows[:, 0]]
        text = self.texts[rows[:, 1]]
        target = self.images[rows[:, 2]]
        found = {
            "pictures alike": (reference * target).sum(1),
            "odd reference": self.oddness[rows[:, 0]].clamp(max=6),
            "odd target": self.oddness[rows[:, 2]].clamp(max=6),
            "emptiness": self.emptiness[rows[:, 1]].clamp(max=4),
        }
        if self.aligned:
            found |= {"text names reference": (text * reference).sum(1), "text names target": (text * target).sum(1)}
        of_references = ("pictures alike", "odd reference", "text names reference") if self.of_pairs else ()
        return {name: values for name, values in found.items() if name not in of_references}

    def _placeholders(self, picture_of: Tensor) -> Tensor:
        """Find the images, such as an "image removed" card, whose many rows have nothing else in common: [I] bool.

        An image's partner is its text in a pair, and the other image in a triplet.
        """
        if self.of_pairs:
            pictures = picture_of[self.rows[:, 2]]
            partners = self.texts[self.rows[:, 1]]
        else:
            pictures = picture_of[self.rows[:, [0, 2]].flatten()]
            partners = self.images[self.rows[:, [2, 0]].flatten()]
        partners = partners - partners.mean(0)
        uses = pictures.bincount(minlength=len(picture_of))
        found = uses >= max(CROWD_ROWS, CROWD_FACTOR * int(uses[uses > 0].median()))
        for picture in found.nonzero()[:, 0]:
            own = partners[pictures == picture]
            agreement = (own.sum(0).square().sum() / own.square().sum() - 1) / (len(own) - 1)  # 1 if all are equal
            found[picture] = agreement < CROWD_AGREEMENT
        return found[picture_of]


class Judge:
    """A network, and the linear model of `links`, that were both fitted without the triplets that they judge."""

    def __init__(self, composer: Composer, covariance: Tensor, features: Features, others: Tensor, tau: float) -> None:
        """`others` are as in `doubt.evidence`."""
        self.composer = composer
        self.covariance = covariance
        self.features = features
        self.others = others
        self.tau = tau
        self.rivals = embed_images(composer, features.images, others[: doubt.RIVALS, 2])

    def clues(self, rows: Tensor, parts: list[Tensor]) -> dict[str, Tensor]:
        """Measure triplets [n, 3] with their whitened `parts`. The first two are log evidence [n, 4], the rest [n]."""
        by_links = links.log_likelihoods(parts, self.covariance)
        backwards = links.log_likelihoods(parts[::-1], self.covariance)[:, 0]
        reference, text, target = torch.arange(len(self.covariance)).split([part.shape[1] for part in parts])
        foretold = parts[1] @ (self.covariance[text][:, target] - self.covariance[text][:, reference])  # [n, axes]
        chunks = [self._both_ways(some) for some in rows.split(self.composer.inference_batch)]
        return {
            "network": doubt.evidence(self.composer, self.features, rows, self.others, self.tau),
            "links": by_links - by_links[:, :1],
            "links backwards": backwards - by_links[:, 0],
            "change foretold": torch.cosine_similarity(foretold, parts[2] - parts[0]),
            **{name: torch.cat([chunk[name] for chunk in chunks]).cpu() for name in chunks[0]},
        }

    def better_texts(self, triplets: Tensor, parts: list[Tensor], rows: Tensor, donors: Tensor) -> Tensor:
        """For `rows` [n] of `triplets` [N, 3], return the text of one of `donors` [m], or ABSENT if none is better."""
        found = []
        for some in rows.split(self.composer.inference_batch):
            picked = links.text_fit(parts, self.covariance, some, donors).topk(min(SHORT_LIST, len(donors))).indices
            texts = torch.cat([triplets[some, 1:2], triplets[donors[picked], 1]], dim=1)  # [n, 1 + SHORT_LIST]
            reference, _, target = triplets[some].T
            targets = self._images(target)
            queries = (self._queries(torch.stack([reference, each, target], dim=1)) for each in texts.T)
            lifts = torch.stack([doubt.log_lift(each, targets, self.rivals, self.tau) for each in queries], dim=1)
            best = texts.gather(1, lifts.argmax(1, keepdim=True).cpu())[:, 0]
            found.append(best.masked_fill(best == texts[:, 0], ABSENT))
        return torch.cat(found)

    def better_targets(self, triplets: Tensor, pool: Tensor, copies: Tensor) -> Tensor:
        """For triplets [n, 3], return the best image of `pool` [m], or ABSENT if that is no better: [n].

        `copies` [images] is each image's first copy. No copy of a row's own two pictures is proposed.
        """
        gallery = self._images(pool)
        found = []
        for some in triplets.split(self.composer.inference_batch):
            queries = self._queries(some)
            own = paired_cosines(queries, self._images(some[:, 2])).cpu()
            taken = (copies[pool] == copies[some[:, :1]]) | (copies[pool] == copies[some[:, 2:]])  # [n, m]
            similarity, best = cosines(queries, gallery).cpu().masked_fill(taken, -torch.inf).max(1)
            found.append(pool[best].masked_fill(similarity <= own, ABSENT))
        return torch.cat(found)

    def _both_ways(self, rows: Tensor) -> dict[str, Tensor]:
        reference = self._images(rows[:, 0])
        target = self._images(rows[:, 2])
        query = self._queries(rows)
        backwards = self._queries(rows.flip(1))
        return {
            "similarity": paired_cosines(query, target),
            "similarity backwards": paired_cosines(backwards, reference),
            "lift backwards": doubt.log_lift(backwards, reference, self.rivals, self.tau),
            "query to reference": paired_cosines(query, reference),
            "backwards to target": paired_cosines(backwards, target),
            "pictures alike to the network": paired_cosines(as_tokens(reference).mean(1), target),
        }

    def _queries(self, rows: Tensor) -> Tensor:
        return embed_queries(self.composer, self.features, rows)

    def _images(self, images: Tensor) -> Tensor:
        return embed_images(self.composer, self.features.images, images)


def kernel_features(images: Tensor) -> Tensor:
    """Map [N, D] to [N, LANDMARKS], whose dot products are about exp(cosine − 1). A linear model of them can bend."""
    unit = normalize(images - images.mean(0))
    landmarks = unit[torch.randperm(len(unit), generator=torch.Generator().manual_seed(0))[:LANDMARKS]]
    # This is Nyström's method. The jitter allows for landmarks that are equal.
    among = (landmarks @ landmarks.T - 1).exp() + 1e-3 * torch.eye(len(landmarks))
    root = torch.linalg.cholesky(among, upper=True)
    return torch.linalg.solve_triangular(root, (unit @ landmarks.T - 1).exp(), upper=True, left=False)


def quickly_whitened(features: Tensor, ridge: float) -> Tensor:
    """Do what `links.whitened` does to [N, D], up to a rotation. A Cholesky factor costs far less than the axes."""
    centred = features - features.mean(0)
    covariance = centred.T @ centred / len(centred)
    covariance.diagonal().add_(ridge * covariance.diagonal().mean() + 1e-12)
    return torch.linalg.solve_triangular(torch.linalg.cholesky(covariance, upper=True), centred, upper=True, left=False)


def linear_vectors(untrained: Composer, data: TrainingSet, fold: Tensor, teaches: Tensor) -> list[Tensor]:
    """Return each pair's text and image [N, k] under a linear judge, fitted to the other folds' `teaches` [N] rows."""
    texts, images = links.pooled(untrained, data)
    texts = links.whitened(texts, ridge=pair_judge.RIDGE)
    images = quickly_whitened(kernel_features(images), pair_judge.RIDGE)
    texts, images = pair_judge.held_out_vectors(texts, images, fold, teaches.float())
    # An image keeps its length, which is great where the judge is sure of it. Their mean square is 1.
    return [normalize(texts), images / images.square().sum(1).mean().sqrt().clamp_min(1e-12)]


def pair_clues(
    composer: Composer, features: Features, rows: Tensor, linear: list[Tensor], rivals: Tensor, tau: float
) -> dict[str, Tensor]:
    """Measure one fold's pairs [n, 3], as `Judge.clues` does. A pair that does not fit counts as a wrong text."""
    network = [embed_queries(composer, features, rows).cpu(), embed_images(composer, features.images, rows[:, 2]).cpu()]
    rivals = rivals[:PAIR_RIVALS]
    clues = {}
    for name, (texts, images), temperature in (("network", network, tau), ("links", linear, LINEAR_TAU)):
        clues[name] = pad(-pair_lift(images, texts, rows[:, 1], rivals, temperature)[:, None], (2, 1))  # [n, 4]
        clues[f"{name} by text"] = pair_lift(texts, images, rows[:, 2], rivals, temperature)
        clues[f"{name} similarity"] = paired_cosines(texts, images)
    return clues


def pair_lift(own: Tensor, partners: Tensor, numbers: Tensor, rivals: Tensor, tau: float) -> Tensor:
    """Return the log of how many times better each of `own` [n, D] fits its partner than the average rival's: [n].

    `rivals` [m] are rows. One whose partner has the same number in `numbers` [n] is no rival.
    """
    usual = []
    for rows in torch.arange(len(own)).split(4096):
        same = numbers[rows, None] == numbers[rivals]  # [rows, m]
        logits = (own[rows] @ partners[rivals].T).masked_fill(same, -1) / tau
        usual.append(logits.logsumexp(1) - (~same).sum(1).clamp_min(1).log())
    return paired_cosines(own, partners) / tau - torch.cat(usual)


def better_captions(composer: Composer, features: Features, pairs: Tensor, pool: Tensor) -> Tensor:
    """For pairs [n, 3], return the text of `pool` [m] that best fits the image, or ABSENT if that is no better: [n]."""
    texts = embed_queries(composer, features, pool[:, None].expand(-1, 3))
    found = []
    for some in pairs.split(composer.inference_batch):
        images = embed_images(composer, features.images, some[:, 2])
        own = paired_cosines(embed_queries(composer, features, some), images).cpu()
        similarity, best = cosines(texts, images).cpu().max(0)
        found.append(pool[best].masked_fill((similarity <= own) | (pool[best] == some[:, 1]), ABSENT))
    return torch.cat(found)


def _unit_vectors(composer: Composer, features: Features, column: int, rows: Tensor) -> Tensor:
    """Return every image (column 0) or text (1), less the mean of those in `rows`, as a unit vector."""
    triplets = torch.zeros(len(features.texts if column else features.images), 3, dtype=torch.long)
    triplets[:, column::2] = torch.arange(len(triplets))[:, None]
    *_, texts, images = links.pooled(composer, TrainingSet(features, triplets))
    vectors = texts if column else images
    return normalize(vectors - vectors[rows[:, column].unique()].mean(0), dim=1)


def _nearest(vectors: Tensor, asked: Tensor, pool: Tensor, same: Tensor) -> tuple[Tensor, Tensor]:
    """For the rows `asked` [n] of unit `vectors`, return the nearest rows of `pool`, and their cosines: [n, k] each.

    Rows with an equal number in `same` are no neighbours.
    """
    candidates = vectors[pool]
    found = []
    for rows in asked.split(1024):
        likeness = (vectors[rows] @ candidates.T).masked_fill_(same[rows, None] == same[pool], -1)
        found.append(likeness.topk(min(NEIGHBOURS, len(pool))))
    return pool[torch.cat([each.indices for each in found])], torch.cat([each.values for each in found])


def _above_usual(values: Tensor, used: Tensor) -> Tensor:
    """Express `values` in robust standard deviations of `values[used]`."""
    usual = values[used].median()
    return (values - usual) / (1.4826 * (values[used] - usual).abs().median()).clamp_min(1e-3)
