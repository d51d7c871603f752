"""Compare `change_points` with the exact penalised least-squares segmentation of ruptures.

ruptures is told the noise's variance, which `change_points` must learn in each segment, and has
Schwarz's penalty. The hazard is 1 over the stream's length. A stream counts as right if it gets its
one change, or none where it has none. Changes that only cut out the outlier are not counted.
"""

import numpy as np
import ruptures

import jaxscore.sequential as seq

TIME = np.arange(192)
SEASONAL = np.c_[np.ones(192), TIME / 120, np.eye(12)[TIME % 12][:, 1:]]
LINE = np.c_[np.ones(200), np.random.default_rng(0).normal(size=200)]
OUTLIER = 50


def step(size, length=200):
    return size * (np.arange(length) >= length // 2)


def spike(size):
    return size * (np.arange(200) == OUTLIER)


# The mean, the covariates and the number of streams.
CASES = {
    "no change": (step(0), None, 200),
    "step of 1": (step(1), None, 200),
    "step of 2": (step(2), None, 200),
    "step of 10": (step(10), None, 200),
    "step of 10⁶": (step(1e6), None, 200),
    "outlier of 20, then a step of 2": (spike(20) + step(2), None, 200),
    "outlier of 10⁶, then a step of 2": (spike(1e6) + step(2), None, 200),
    "8,000 points, no change": (step(0, 8000), None, 40),
    "8,000 points, step of 0.15": (step(0.15, 8000), None, 40),
    "a slope that rises by 2": (step(2) * LINE[:, 1], LINE, 20),
    "trend and months, no change": (step(0, 192), SEASONAL, 20),
    "trend and months, step of 3": (step(3, 192), SEASONAL, 20),
    "trend and months, step of 10": (step(10, 192), SEASONAL, 20),
}


def ours(y, design):
    family = seq.Normal() if design is None else seq.LinearRegression(design.shape[1])
    predictor = seq.Switching(seq.Bayes(family), hazard=1 / len(y))
    return seq.change_points(predictor, y, covariates=design).tolist()


def theirs(y, design):
    if design is None:
        return ruptures.KernelCPD("linear").fit(y).predict(pen=2 * np.log(len(y)))[:-1]
    k = design.shape[1]
    search = ruptures.Pelt("linear", min_size=k + 2, jump=1).fit(np.c_[y, design])
    return search.predict(pen=(k + 1) * np.log(len(y)))[:-1]


def summary(method, label, mean, design, streams):
    """The share of streams that are right, and the mean distance of their change from the truth."""
    errors = []
    for seed in range(1, streams + 1):
        found = method(mean + np.random.default_rng(seed).normal(size=len(mean)), design)
        found = [at for at in found if "outlier" not in label or abs(at - OUTLIER) > 5]
        if len(found) == mean.any():
            errors.append(abs(found[0] - len(mean) // 2) if found else 0)
    return f"{len(errors) / streams:.0%} | {f'{np.mean(errors):.1f}' if mean.any() else ''}"


if __name__ == "__main__":
    print("| Stream | Streams | Right | Error | ruptures: right | Error |")
    for label, case in CASES.items():
        columns = (summary(method, label, *case) for method in (ours, theirs))
        print(f"| {label} | {case[2]} | {' | '.join(columns)} |", flush=True)
