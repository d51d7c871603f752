"""One training step of a model written with `symmetric`, against the same with a full matrix.

python benchmarks/symmetric.py
"""

import timeit

import jax
import numpy as np

import jaxscore as js


def step(rule, matrix_of, params, data):
    def loss(params, data):
        return js.loss(rule, lambda p, x: -x @ matrix_of(p) @ x / 2, params, data)

    compiled, arguments = jax.jit(jax.value_and_grad(loss)), jax.device_put((params, data))
    return lambda: jax.block_until_ready(compiled(*arguments))


def main() -> None:
    rng = np.random.default_rng(0)
    for size in 20, 100, 400:
        points = rng.normal(size=(1000, size)).astype(np.float32)
        cases = {
            "Gaussian": (js.Hyvarinen(), points),
            "Ising": (js.PseudoLikelihood((-1, 1)), np.sign(points)),
        }
        for name, (rule, data) in cases.items():
            full = np.eye(size, dtype=np.float32)
            steps = [
                step(rule, js.symmetric, full[np.triu_indices(size)], data),
                step(rule, lambda matrix: matrix, full, data),
            ]
            rounds = [[timeit.timeit(each, number=1) for each in steps] for _ in range(100)]
            ours, theirs = 1e3 * np.min(rounds, 0)
            print(f"{name}, {size} variables: {ours:.3f} ms, full matrix {theirs:.3f} ms")


if __name__ == "__main__":
    main()
