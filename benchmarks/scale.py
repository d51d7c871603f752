"""Time and memory as the rows, and then the points, grow.

    python benchmarks/scale.py

Prints two Markdown tables. The method is described in docs/scale.md.
"""

import concurrent.futures
import multiprocessing
import tempfile
import time
import tracemalloc
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from workloads import mlp

import jaxscore as js

RULE = js.Hyvarinen()


def lattice(params, x):
    bonds = (jnp.roll(x, 1, 0) - x) ** 2 + (jnp.roll(x, 1, 1) - x) ** 2
    return -jnp.sum(params[0] * bonds + params[1] * x**2 + params[2] * x**4)


def gaussian(params, x):
    return params[0] @ x - params[1] @ x**2 / 2


def measure(function, *arguments) -> tuple[float, float]:
    """The least time of three calls, and XLA's temporary buffers in MB."""
    compiled, times = jax.jit(function).lower(*arguments).compile(), []
    for _ in range(3):
        began = time.perf_counter()
        jax.block_until_ready(compiled(*arguments))
        times.append(time.perf_counter() - began)
    return min(times), compiled.memory_analysis().temp_size_in_bytes / 1e6


def steps() -> None:
    rng = np.random.default_rng(0)
    network = mlp(rng, dim=2, widths=[32] * 2, rows=1)
    cases = [("network", network[:2], (rows, 2)) for rows in (10**5, 10**6, 10**7)]
    cases += [("lattice", (lattice, jnp.ones(3)), (64, side, side)) for side in (32, 256, 1024)]
    print("| model | data | scores | memory | training step | memory | step for each entry |")
    print("| --- " * 7 + "|")
    for name, (logdensity, params), shape in cases:
        data = jnp.asarray(rng.standard_normal(shape, np.float32))
        scores = measure(partial(js.score, RULE, logdensity), params, data)
        step = measure(jax.value_and_grad(partial(js.loss, RULE, logdensity)), params, data)
        cells = [f"{seconds * 1e3:,.1f} ms | {size:.1f} MB" for seconds, size in (scores, step)]
        sizes = " × ".join(f"{size:,}" for size in shape)
        print(f"| {name} | {sizes} | {' | '.join(cells)} | {step[0] / data.size * 1e9:.1f} ns |")


def private_megabytes() -> float:
    """What the process holds apart from mapped files, on Linux; elsewhere, what Python holds."""
    status = Path("/proc/self/status")
    if not status.exists():
        return tracemalloc.get_traced_memory()[0] / 1e6
    return int(status.read_text().split("RssAnon:")[1].split()[0]) / 1e3


def fit_mapped(path: Path) -> None:
    data, start = np.load(path, mmap_mode="r"), (np.zeros(8), np.ones(8))
    js.fit(RULE, gaussian, start, data[:1000])
    if not Path("/proc/self/status").exists():
        tracemalloc.start()
    before = peak = private_megabytes()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        running = pool.submit(js.fit, RULE, gaussian, start, data)
        while not concurrent.futures.wait([running], 0.01).done:
            peak = max(peak, private_megabytes())
    error = np.abs(running.result().estimate[8:] * data.var(0, dtype=float) - 1).max()
    cells = f"{len(data):,}", f"{data.nbytes / 1e6:,.0f} MB"
    print("|", " | ".join(cells), f"| {peak - before:.0f} MB | {error:.0e} |", flush=True)


def fits() -> None:
    print("\n| rows | file | memory of a fit | error |\n" + "| --- " * 4 + "|", flush=True)
    for rows in (10**6, 10**7):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "rows.npy")
            np.save(path, np.random.default_rng(0).standard_normal((rows, 8), np.float32))
            process = multiprocessing.get_context("spawn").Process(target=fit_mapped, args=[path])
            process.start()
            process.join()


if __name__ == "__main__":
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}\n")
    steps()
    fits()
