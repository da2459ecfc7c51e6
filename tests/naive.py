"""ConeSep written a second time, from the equations of docs/method.md, with lists and plain loops.

It imports neither torch nor the library, so the two can agree only by both being right. Gradients are central
differences. A vector is a list of floats, and a target is a list of tokens, each a vector.
"""

import math
from types import SimpleNamespace

DEFAULTS = {"tau": 0.07, "omega": 0.5, "kappa": 0.5, "zeta": 0.5, "nu": 0.5, "gamma": 0.7, "epsilon": 0.05}
DEFAULTS |= {"partition": "mean", "balance": True}


def mean(values):
    values = list(values)
    return sum(values) / len(values)


def cosine(first, second):
    return sum(a * b for a, b in zip(first, second, strict=True)) / math.hypot(*first) / math.hypot(*second)


def s(vector, target):
    return max(cosine(vector, token) for token in target)


def softmax(row, tau):
    weights = [math.exp(value / tau) for value in row]
    return [weight / sum(weights) for weight in weights]


def random_features(images, draws):
    """For each list of standard `draws`, features with the mean and the deviation that each has over `images`."""
    means = [mean(column) for column in zip(*images, strict=True)]
    deviations = [math.sqrt(mean((image[f] - m) ** 2 for image in images)) for f, m in enumerate(means)]
    return [[m + d * z for m, d, z in zip(means, deviations, draw, strict=True)] for draw in draws]


def match_probability(similarity, tau):
    return mean(softmax(row, tau)[i] for i, row in enumerate(similarity))


def fidelity(similarity, boundary):
    x = min(max(similarity - boundary, 0), 1 / math.sqrt(2))
    return x**2 * (1 - x**2)


def clean_rows(fidelities, omega, rule):
    if rule == "mean":
        return [each >= omega * mean(fidelities) for each in fidelities]
    if rule == "threshold":
        return [each >= omega * max(fidelities) for each in fidelities]
    noisy = int(omega * len(fidelities))
    clean = [sum(other < each for other in fidelities) >= noisy for each in fidelities]
    assert clean.count(False) == noisy, "a tie at the cut would fall at random: choose other vectors"
    return clean


def sinkhorn(cost, epsilon, forbidden, iterations):
    """The plan, and after each iteration Σ_i |row sum − 1/N|. `forbidden` holds pairs (i, j)."""
    rows, columns = range(len(cost)), range(len(cost[0]))
    g = [[0 if (i, j) in forbidden else math.exp(-cost[i][j] / epsilon) for j in columns] for i in rows]
    b, errors = [1 for _ in columns], []
    for _ in range(iterations):
        a = [1 / len(rows) / sum(g[i][j] * b[j] for j in columns) for i in rows]
        b = [1 / len(columns) / sum(g[i][j] * a[i] for i in rows) for j in columns]
        plan = [[a[i] * g[i][j] * b[j] for j in columns] for i in rows]
        errors.append(sum(abs(sum(row) - 1 / len(rows)) for row in plan))
    return plan, errors


def soft_labels(z, clean, gamma, epsilon):
    size = len(z)
    forbidden = [(i, size + i) if clean[i] else (i, i) for i in range(size)]
    plan, _ = sinkhorn([[1 - value for value in row] for row in z], epsilon, forbidden, 20)
    labels = [[gamma * value / sum(row) for value in row] for row in plan]
    for i in range(size):
        labels[i][i if clean[i] else size + i] += 1 - gamma
    return labels


def robust_by_row(similarity, tau):
    rows = [softmax(row, tau) for row in similarity]
    return [-sum(math.log(1 - p) for j, p in enumerate(row) if j != i) for i, row in enumerate(rows)]


def inter(negative_to_target, tau):
    signed = [(-1 if i == j else 1) * c for i, row in enumerate(negative_to_target) for j, c in enumerate(row)]
    return -mean(math.log(1 / (1 + math.exp(-c / tau))) for c in signed)


def intra(query_to_negative):
    return mean(max(c - 0.02, 0) + max(-0.02 - c, 0) for c in query_to_negative)


def unlearning(z, labels, tau):
    return mean(
        sum(y * math.log(y / p) for y, p in zip(wanted, softmax(row, tau), strict=True) if y)
        for wanted, row in zip(labels, z, strict=True)
    )


def conesep(queries, targets, negatives, warming_up, boundary=None, **settings):
    """The weighted terms by name, and the gradient of their sum for each of the first three arguments."""
    given, rows = SimpleNamespace(**DEFAULTS | settings), range(len(queries))

    def joint():
        return [[s(q, target) for target in targets] + [cosine(q, n) for n in negatives] for q in queries]

    # These are constants: no gradient flows through w, the boundary, the partition or the plan.
    z = joint()
    w = match_probability([row[: len(rows)] for row in z], given.tau) if given.balance else 1
    clean = [True for _ in rows]
    if not warming_up:
        if boundary is None:
            boundary = mean(z[i][j] for i in rows for j in rows if i != j)
        clean = clean_rows([fidelity(z[i][i], boundary) for i in rows], given.omega, given.partition)
        assert any(clean) and not all(clean), "both kinds of row must be tested: choose other vectors"
        labels = soft_labels(z, clean, given.gamma, given.epsilon)

    def terms():
        z = joint()
        robust = robust_by_row([row[: len(rows)] for row in z], given.tau)
        found = {
            "robust": mean(robust[i] for i in rows if clean[i]),
            "intra": w * given.zeta * intra([cosine(queries[i], negatives[i]) for i in rows]),
        }
        if warming_up:
            found["inter"] = w * given.nu * inter([[s(n, target) for target in targets] for n in negatives], given.tau)
        else:
            found["unlearning"] = w * given.kappa * unlearning(z, labels, given.tau)
        return found

    return terms(), gradient(lambda: sum(terms().values()), [queries, targets, negatives])


def gradient(function, values, step=1e-5):
    """Of `function()`, which reads the nested list `values`, in the shape of that list."""
    if isinstance(values[0], list):
        return [gradient(function, inner, step) for inner in values]
    slopes = []
    for at, value in enumerate(values):
        values[at] = value + step
        above = function()
        values[at] = value - step
        slopes.append((above - function()) / (2 * step))
        values[at] = value
    return slopes
