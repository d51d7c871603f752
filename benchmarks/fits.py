"""Time whole fits, compiling included, beside programs written for one model.

    python benchmarks/fits.py [JOB ...]

Each job runs in a process of its own. The method is described in docs/speed.md.
"""

import argparse
import concurrent.futures
import multiprocessing
import resource
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from workloads import mlp

import jaxscore as js

RULE = js.Hyvarinen()
# What was timed, its wall and CPU seconds, and a remark.
Lines = Iterator[tuple[str, tuple[float, float], str]]


def timed(function: Callable, *arguments, **keywords):
    wall, cpu = time.perf_counter(), time.process_time()
    result = jax.block_until_ready(function(*arguments, **keywords))
    return result, (time.perf_counter() - wall, time.process_time() - cpu)


def gaussian(params, x):
    return params[0] @ x - params[1] @ x**2 / 2


def fit_gaussian(data, **options):
    start = np.zeros(data.shape[1]), np.ones(data.shape[1])
    result, seconds = timed(js.fit, RULE, gaussian, start, data, **options)
    error = np.abs(result.estimate[data.shape[1] :] * data.var(0, dtype=float) - 1).max()
    return seconds, f"error {error:.0e}"


def diagonal(rng, columns) -> Lines:
    data = rng.normal(rng.normal(size=columns), rng.uniform(0.5, 2, columns), (10_000, columns))
    name = f"diagonal Gaussian, 10,000 rows, {2 * columns} parameters"
    yield name, *fit_gaussian(data, covariance=True)


def regression(rng) -> Lines:
    def by_numpy():
        inverse = np.linalg.inv(design.T @ design)
        slopes = inverse @ (design.T @ response)
        influences = (design * (response - design @ slopes)[:, None]) @ inverse
        return np.sqrt(np.diag(influences.T @ influences) * 20_000 / 19_500)

    def model(slopes, y, row):
        return -((y - row @ slopes) ** 2) / 2

    design = rng.normal(size=(20_000, 500))
    response = design @ rng.normal(size=500) + rng.normal(size=20_000)
    result, seconds = timed(js.fit, RULE, model, np.zeros(500), response, covariates=design)
    errors, peer = timed(by_numpy)
    np.testing.assert_allclose(result.stderr, errors, rtol=1e-5)
    yield "regression, 20,000 × 500", seconds, f"NumPy: {peer[0]:.2f} s ({peer[1]:.2f} CPU)"


def mapped(rng) -> Lines:
    with tempfile.TemporaryDirectory() as folder:
        np.save(path := Path(folder, "rows.npy"), rng.standard_normal((10**7, 8), np.float32))
        yield "Gaussian, 10 million mapped rows", *fit_gaussian(np.load(path, mmap_mode="r"))


def family(rng, sites, states, rows):
    """Sequences from a tree of mutations, with conserved sites and some pairs that covary."""
    profiles = rng.dirichlet(np.full(states, 0.2), sites).cumsum(1)
    fresh = (rng.uniform(size=(rows, sites, 1)) > profiles[:, :-1]).sum(2)
    for row in range(1, rows):
        fresh[row] = np.where(rng.uniform(size=sites) < 0.2, fresh[row], fresh[rng.integers(row)])
    first, second = rng.permutation(sites)[: sites // 4 * 2].reshape(2, -1)
    follows = rng.uniform(size=(rows, len(first))) < 0.5
    fresh[:, second] = np.where(follows, (fresh[:, first] + second) % states, fresh[:, second])
    return fresh.astype(np.int8), {*map(frozenset, zip(first, second, strict=True))}


def protein(rng, sites=159, states=21, rows=3616) -> Lines:
    def potts(params, x):
        letters = jax.nn.one_hot(x, states)
        couplings = jnp.zeros((sites, sites, states, states)).at[pairs].set(params["pairs"])
        coupled = jnp.einsum("ia,ijab,jb->", letters, couplings, letters)
        return jnp.sum(params["fields"] * letters) + coupled

    def penalty(params):
        return (0.01 * jnp.sum(params["fields"] ** 2) + 16 * jnp.sum(params["pairs"] ** 2)) / rows

    (data, planted), pairs = family(rng, sites, states, rows), np.triu_indices(sites, 1)
    start = {
        "fields": jnp.zeros((sites, states)),
        "pairs": jnp.zeros((len(pairs[0]), states, states)),
    }
    with warnings.catch_warnings(action="ignore", category=js.FitWarning):  # It stops when near.
        rule = js.PseudoLikelihood(range(states))
        result, seconds = timed(js.fit, rule, potts, start, data, penalty=penalty)
    top = np.argsort(-np.linalg.norm(result.params["pairs"], axis=(1, 2)))[: len(planted)]
    found = len(planted & {*map(frozenset, np.transpose(pairs)[top])})
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    remark = f"{gigabytes:.1f} GB; {found} of the {len(planted)} planted pairs rank first"
    yield f"Potts model, 5.5 million parameters, {result.num_steps} steps", seconds, remark


def eager(rng) -> Lines:
    logdensity, params, data = mlp(rng, dim=2, widths=[64] * 2, rows=256)[:3]
    loss = partial(js.loss, RULE, logdensity)
    ours, peer = (
        min(timed(function, params, data)[1] for _ in range(20))
        for function in (loss, jax.jit(loss))
    )
    yield "`loss` of a small network, outside `jit`", ours, f"under `jit`: {peer[0]:.4f} s"


def again(rng) -> Lines:
    logdensity, params, data = mlp(rng, dim=2, widths=[64] * 2, rows=1000)[:3]
    fit = partial(js.fit, RULE, logdensity, params, data, batch_size=128)
    yield "10 steps of training", timed(fit, optimizer=optax.adam(1e-3), max_steps=10)[1], ""
    yield "again, with a new rate", timed(fit, optimizer=optax.adam(2e-3), max_steps=10)[1], ""
    fit(max_steps=10)
    yield "again, with a new `max_steps`", timed(fit, max_steps=12)[1], ""


def mesh(rng) -> Lines:
    """The difference of two fits leaves out what each spends before and after its steps."""
    jax.config.update("jax_num_cpu_devices", 2)
    data = rng.standard_normal((50_000, 500), np.float32)
    options = {"optimizer": optax.adam(1e-3), "batch_size": 1024, "check": False}
    fit = partial(js.fit, RULE, gaussian, np.ones((2, 500)), data, **options)
    for name, devices in ("one device", None), ("a mesh of two", jax.make_mesh((2,), ("rows",))):
        _, short, long = (timed(fit, max_steps=n, mesh=devices)[1] for n in (200, 200, 1200))
        yield f"1,000 steps on 1,024 × 500, {name}", tuple(np.subtract(long, short)), ""


JOBS = {
    "diagonal-500": partial(diagonal, columns=250),
    "diagonal-502": partial(diagonal, columns=251),
    "regression": regression,
    "mapped": mapped,
    "eager": eager,
    "again": again,
    "mesh": mesh,
    "protein": protein,
}


def run(job: str) -> None:
    for name, (wall, cpu), remark in JOBS[job](np.random.default_rng(0)):
        print(f"| {name} | {wall:.3g} | {cpu:.3g} | {remark} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("jobs", nargs="*", help=", ".join(JOBS))
    jobs = parser.parse_args().jobs or JOBS
    if unknown := set(jobs) - set(JOBS):
        parser.error(f"unknown jobs {sorted(unknown)}; choose from {', '.join(JOBS)}")
    print("| job | seconds | CPU seconds | |\n" + "| --- " * 4 + "|", flush=True)
    for job in jobs:
        context = multiprocessing.get_context("spawn")
        with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
            pool.submit(run, job).result()


if __name__ == "__main__":
    main()
