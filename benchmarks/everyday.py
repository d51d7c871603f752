"""Workloads as people write them: solves, transforms, loops, flows and deep networks."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_solve, solve_triangular
from workloads import Workload, mlp, normal


def student(rng, dim=128):
    """A multivariate Student law through a triangular solve, as NumPyro writes it."""

    def factor(params):
        return jnp.tril(params[1], -1) + jnp.diag(jnp.exp(jnp.diag(params[1])))

    def logdensity(params, x):
        z = solve_triangular(factor(params), x - params[0], lower=True)
        return -(5 + dim) / 2 * jnp.log1p(z @ z / 5)

    def laplacian(params, x):
        inverse = solve_triangular(factor(params), jnp.eye(dim), lower=True)
        z = inverse @ (x - params[0])
        u, size = inverse.T @ z, 5 + z @ z
        return -(5 + dim) * (jnp.sum(inverse**2) / size - 2 * u @ u / size**2)

    params = normal(rng, dim), normal(rng, dim, dim, scale=0.05)
    return Workload(logdensity, params, normal(rng, 256, dim), laplacian)


def process(rng, dim=200):
    """A log-Gaussian Cox field: a kernel matrix that is factorised inside the density."""
    gaps = np.subtract.outer(*[np.linspace(0, 20, dim, dtype=np.float32)] * 2)

    def factor(params):
        kernel = jnp.exp(params[0] - jnp.abs(gaps) * jnp.exp(params[1])) + 0.3 * jnp.eye(dim)
        return jnp.linalg.cholesky(kernel), True

    def logdensity(params, x):
        return -x @ cho_solve(factor(params), x) / 2 - jnp.sum(jnp.exp(params[2] * x))

    def laplacian(params, x):
        trace = jnp.trace(cho_solve(factor(params), jnp.eye(dim)))
        return -trace - params[2] ** 2 * jnp.sum(jnp.exp(params[2] * x))

    return Workload(logdensity, jnp.array([0.1, -0.2, 0.4]), normal(rng, 128, dim), laplacian)


def kernel(rng, dim=32, centres=512):
    """A kernel exponential family: radial functions of the distance to each centre."""

    def bumps(params, x):
        square = jnp.sum((x - params[0]) ** 2, 1)
        return square, params[1] * jnp.exp(-square / (2 * dim))

    def logdensity(params, x):
        return jnp.sum(bumps(params, x)[1]) - x @ x / 2

    def laplacian(params, x):
        square, heights = bumps(params, x)
        return heights @ (square / dim**2 - 1) - dim

    params = normal(rng, centres, dim), normal(rng, centres)
    return Workload(logdensity, params, normal(rng, 256, dim), laplacian)


def spectral(rng, side=32):
    """A field whose prior is diagonal in Fourier space."""

    def logdensity(params, x):
        modes = jnp.fft.fft2(x, norm="ortho")
        power = modes.real**2 + modes.imag**2
        return -jnp.sum(jnp.exp(params[0]) * power) / 2 - params[1] * jnp.sum(x**4)

    def laplacian(params, x):
        return -jnp.sum(jnp.exp(params[0])) - 12 * params[1] * jnp.sum(x**2)

    params = normal(rng, side, side, scale=0.3), jnp.float32(0.1)
    return Workload(logdensity, params, normal(rng, 16, side, side), laplacian)


def chain(rng, dim=800):
    """Coupled angles along a line."""

    def logdensity(params, x):
        return params[0] @ jnp.cos(jnp.diff(x)) + params[1] @ jnp.sin(x)

    def laplacian(params, x):
        return -2 * params[0] @ jnp.cos(jnp.diff(x)) - params[1] @ jnp.sin(x)

    params = normal(rng, dim - 1), normal(rng, dim)
    return Workload(logdensity, params, normal(rng, 128, dim), laplacian)


def flow(rng, dim=32, width=64):
    """Four affine coupling layers."""

    def logdensity(params, x):
        kept, moved = jnp.split(x, 2)
        total = 0.0
        for first, second in params:
            shift, scale = jnp.split(second @ jax.nn.silu(first @ kept), 2)
            kept, moved = moved * jnp.exp(jnp.tanh(scale)) + shift, kept
            total += jnp.sum(jnp.tanh(scale))
        return total - (kept @ kept + moved @ moved) / 2

    half = dim // 2
    params = [
        (normal(rng, width, half, scale=half**-0.5), normal(rng, dim, width, scale=0.05))
        for _ in range(4)
    ]
    return Workload(logdensity, params, normal(rng, 256, dim))


def stacked(rng, dim=64, width=128):
    """Residual layers whose weights are stacked and applied by `lax.scan`."""

    def logdensity(params, x):
        layer = lambda h, weight: (h + jax.nn.silu(weight @ h), None)  # noqa: E731
        return params[2] @ jax.lax.scan(layer, params[0] @ x, params[1])[0] - x @ x / 2

    first, last = normal(rng, width, dim, scale=dim**-0.5), normal(rng, width, scale=0.05)
    params = first, normal(rng, 3, width, width, scale=width**-0.5), last
    return Workload(logdensity, params, normal(rng, 128, dim))


def transformer(rng, tokens=16, features=4, width=32, heads=4):
    """Two blocks, with layer norm and JAX's own attention."""

    def logdensity(params, x):
        h = x @ params[0]
        for mixing, out, up, down in params[1]:
            q, k, v = (
                (jax.nn.standardize(h, epsilon=1e-5) @ mixing)
                .reshape(tokens, 3, heads, -1)
                .swapaxes(0, 1)
            )
            h = h + jax.nn.dot_product_attention(q, k, v).reshape(tokens, width) @ out
            h = h + jax.nn.gelu(jax.nn.standardize(h, epsilon=1e-5) @ up) @ down
        return jnp.sum(jnp.tanh(h) @ params[2]) - jnp.sum(x * x) / 2

    shapes = (width, 3 * width), (width, width), (width, 2 * width), (2 * width, width)
    blocks = [tuple(normal(rng, *s, scale=s[0] ** -0.5) for s in shapes) for _ in range(2)]
    params = normal(rng, features, width, scale=0.5), blocks, normal(rng, width, scale=0.2)
    return Workload(logdensity, params, normal(rng, 16, tokens, features))


def molecule(rng, atoms=16, width=32):
    """Two rounds of messages, filtered by a network on each pair's distance."""
    grid, others = np.linspace(0, 4, 16, dtype=np.float32), 1 - np.eye(atoms, dtype=np.float32)

    def logdensity(params, x):
        distances = jnp.sqrt(jnp.sum((x[:, None] - x) ** 2, -1) + 1 - others)
        basis = jnp.exp(-4 * (distances[..., None] - grid) ** 2) * others[..., None]
        h = params[0]
        for filtering, mixing in params[1]:
            h = h + jax.nn.silu(jnp.mean(jnp.tanh(basis @ filtering) * h, 1) @ mixing)
        return jnp.sum(h @ params[2]) - jnp.sum(x * x) / 2

    rounds = [
        (normal(rng, 16, width, scale=0.5), normal(rng, width, width, scale=0.3)) for _ in "ab"
    ]
    params = normal(rng, atoms, width), rounds, normal(rng, width, scale=0.2)
    return Workload(logdensity, params, normal(rng, 16, atoms, 3))


def determinant(rng, points=16, width=64):
    """Repelling points: the log-determinant of features that each depend on one point."""

    def row(params, point):
        return params[1] @ jnp.tanh(params[0] @ point)

    def matrix(params, x):
        return jax.vmap(row, (None, 0))(params, x) + 3 * jnp.eye(points)

    def logdensity(params, x):
        return 2 * jnp.linalg.slogdet(matrix(params, x))[1] - jnp.sum(x * x) / 2

    def laplacian(params, x):
        columns = jnp.linalg.inv(matrix(params, x)).T
        hidden = jnp.tanh(x @ params[0].T)
        back = (columns @ params[1]) * (1 - hidden**2)
        within = jnp.sum(-2 * hidden * back * jnp.sum(params[0] ** 2, 1))
        return 2 * (within - jnp.sum((back @ params[0]) ** 2)) - x.size

    params = normal(rng, width, 3), normal(rng, points, width, scale=0.04)
    return Workload(logdensity, params, normal(rng, 64, points, 3), laplacian)


def wave(rng, points=16, width=32, layers=1, determinants=1):
    """A neural wave function: each row of a determinant also sees the mean of all the points'."""

    def logdensity(params, x):
        h = jnp.tanh(x @ params[0])
        for own, pooled in params[1]:
            h = jnp.tanh(h @ own + h.mean(0) @ pooled)
        signs, logs = jnp.linalg.slogdet(h @ params[2] + 3 * jnp.eye(points))
        return 2 * jax.nn.logsumexp(logs, b=signs, return_sign=True)[0] - jnp.sum(x * x) / 2

    square = partial(normal, rng, width, width, scale=width**-0.5)
    orbitals = normal(rng, determinants, width, points, scale=0.04)
    params = normal(rng, 3, width), [(square(), square()) for _ in range(layers)], orbitals
    return Workload(logdensity, params, normal(rng, 64, points, 3))


def unet(rng, side=12, channels=8):
    """Down, up and a skip connection."""

    def convolve(h, kernels, stride=1):
        return jax.nn.silu(jax.lax.conv(h, kernels, (stride, stride), "SAME"))

    def logdensity(params, x):
        fine = convolve(x[None, None], params[0])
        coarse = convolve(convolve(fine, params[1], 2), params[2])
        joined = jnp.concatenate([fine, jax.image.resize(coarse, fine.shape, "nearest")], 1)
        return jnp.sum(convolve(joined, params[3])) / channels - jnp.sum(x * x) / 2

    inputs = 1, channels, channels, 2 * channels
    params = [normal(rng, channels, n, 3, 3, scale=n**-0.5 / 3) for n in inputs]
    return Workload(logdensity, params, normal(rng, 8, side, side))


def recurrent(rng):
    """Four steps towards a fixed point, inside a `scan`."""

    def logdensity(weight, x):
        step = lambda h, _: (jnp.tanh(weight @ h + x), None)  # noqa: E731
        return jnp.sum(jax.lax.scan(step, x, length=4)[0]) - jnp.sum(x * x) / 2

    return Workload(logdensity, normal(rng, 32, 32, scale=0.15), normal(rng, 256, 32))


def gated(rng, length=16, features=2, width=32):
    """A gated recurrent network that reads a series, and scores each of its states."""

    def logdensity(params, x):
        def advance(h, entry):
            reset, keep = jnp.split(jax.nn.sigmoid(params[0] @ h + params[1] @ entry), 2)
            h = keep * h + (1 - keep) * jnp.tanh(params[2] @ (reset * h) + params[3] @ entry)
            return h, params[4] @ h

        return jnp.sum(jax.lax.scan(advance, jnp.zeros(width), x)[1]) - jnp.sum(x * x) / 2

    shapes = (2 * width, width), (2 * width, features), (width, width), (width, features), (width,)
    params = [normal(rng, *shape, scale=shape[-1] ** -0.5) for shape in shapes]
    return Workload(logdensity, params, normal(rng, 64, length, features))


def reverse_rule(rng):
    """A network whose activation is a `custom_vjp`."""
    activation = jax.custom_vjp(jnp.tanh)
    activation.defvjp(lambda z: (jnp.tanh(z),) * 2, lambda y, g: (g * (1 - y * y),))
    return mlp(rng, 32, [64] * 2, 256, activation)._replace(laplacian=None, flops=None)


_NAMED = student, process, kernel, spectral, chain, determinant, flow, stacked, transformer
EVERYDAY = {build.__name__: build for build in (*_NAMED, molecule, unet, gated)}
EVERYDAY |= {"wave": wave, "wave-12": partial(wave, points=12)}
EVERYDAY |= {"wave-deep": partial(wave, points=10, layers=2, determinants=4)}
EVERYDAY |= {"scan": recurrent, "custom-vjp": reverse_rule}
