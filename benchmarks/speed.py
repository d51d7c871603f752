"""Time one training step on the exact Hyvärinen score: its mean and the parameter gradient.

    python benchmarks/speed.py [WORKLOAD ...] [--skip hessian]

Prints a Markdown table. The method is described in docs/speed.md.
"""

import argparse
import logging
import time
from functools import partial
from typing import NamedTuple

import folx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from workloads import UNSTRUCTURED, WORKLOADS, Workload

import jaxscore as js

PEERS = ("hessian", "folx", "by hand")


class Measurement(NamedTuple):
    seconds: float
    compile_seconds: float
    megabytes: float


def training_step(score, chunk_size=None):
    step = jax.value_and_grad(lambda params, data: jax.vmap(score, (None, 0))(params, data).mean())

    def in_chunks(params, data):
        chunks = data.reshape(-1, chunk_size, *data.shape[1:])

        def add(total, rows):
            return jax.tree.map(lambda a, b: a + b / len(chunks), total, step(params, rows)), None

        return jax.lax.scan(add, jax.tree.map(jnp.zeros_like, (0.0, params)), chunks)[0]

    return in_chunks if chunk_size else step


def variants(work: Workload):
    """Pairs of a method's name and one way to run it. Each method counts at its fastest."""

    def from_laplacian(laplacian, params, x):
        return laplacian(params, x) + jnp.sum(jax.grad(work.logdensity, 1)(params, x) ** 2) / 2

    def hessian_trace(params, x):
        return jnp.trace(jax.hessian(work.logdensity, 1)(params, x))

    def from_folx(sparsity, params, x):
        result = folx.forward_laplacian(partial(work.logdensity, params), sparsity)(x)
        return result.laplacian + jnp.sum(result.jacobian.dense_array**2) / 2

    yield "jaxscore", jax.value_and_grad(partial(js.loss, js.Hyvarinen(), work.logdensity))
    yield "hessian", training_step(partial(from_laplacian, hessian_trace))
    for sparsity in (0, 6):
        yield "folx", training_step(partial(from_folx, sparsity))
    for chunk_size in (None, 32, 128) if work.laplacian else ():
        if (chunk_size or 0) < len(work.data):
            yield "by hand", training_step(partial(from_laplacian, work.laplacian), chunk_size)


def measure(work: Workload, skip, rounds: int) -> dict[str, Measurement]:
    arguments, runs = (work.params, work.data), []
    for name, step in variants(work):
        if name not in skip:
            jax.clear_caches()  # Or the first method would trace the model for the others.
            began = time.perf_counter()
            runs.append(
                (name, jax.jit(step).lower(*arguments).compile(), time.perf_counter() - began)
            )

    ours = runs[0][1](*arguments)
    for name, compiled, _ in runs[1:]:
        for mine, theirs in zip(ours, compiled(*arguments), strict=True):
            mine, theirs = ravel_pytree(mine)[0], ravel_pytree(theirs)[0]
            if not jnp.linalg.norm(mine - theirs) < 1e-3 * jnp.linalg.norm(theirs):
                raise AssertionError(f"jaxscore disagrees with {name}")

    # Interleaved, so that a slow spell of the machine falls on every method alike.
    best: dict[str, Measurement] = {}
    for _ in range(rounds):
        for name, compiled, _ in runs:
            # A method's compile time is the least of its variants', to be fair to the peers.
            compile_seconds = min(seconds for other, _, seconds in runs if other == name)
            megabytes = compiled.memory_analysis().temp_size_in_bytes / 1e6
            deadline = time.perf_counter() + 0.1
            while (began := time.perf_counter()) < deadline:
                jax.block_until_ready(compiled(*arguments))
                found = Measurement(time.perf_counter() - began, compile_seconds, megabytes)
                best[name] = min(best.get(name, found), found)
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", help=", ".join(WORKLOADS))
    parser.add_argument("--skip", nargs="+", default=[], choices=PEERS)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"unknown workloads {sorted(unknown)}; choose from {', '.join(WORKLOADS)}")
    logging.disable(logging.WARNING)  # folx reports each time that it goes dense.
    warm_up = WORKLOADS["mlp-2"](np.random.default_rng(0))
    measure(warm_up._replace(data=warm_up.data[:2]), {"hessian", "by hand"}, rounds=0)

    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}\n")
    columns = ["workload", "step (ms)", *(f"vs {peer}" for peer in PEERS), "compile", "memory"]
    print("|", " | ".join(columns), "|\n" + "| --- " * len(columns) + "|")
    for name in options.workloads or WORKLOADS:
        skip = {*options.skip, *(["folx"] if name in UNSTRUCTURED else [])}
        found = measure(WORKLOADS[name](np.random.default_rng(0)), skip, options.rounds)
        ours = found["jaxscore"]
        peer = found.get("folx", found.get("hessian", ours))
        cells = [name, f"{ours.seconds * 1e3:.1f}"]
        cells += [f"{found[p].seconds / ours.seconds:.2f}x" if p in found else "" for p in PEERS]
        cells.append(f"{ours.compile_seconds:.1f} s / {peer.compile_seconds:.1f} s")
        cells.append(f"{ours.megabytes:.0f} MB / {peer.megabytes:.0f} MB")
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
