"""Densities `f(p, x)` of a 6 x 6 parameter and a 9 x 8 point, whose Jacobians are mostly zeros."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.support.densities import half_honoured_rule
from tests.support.optional import load

linen = load("flax.linen")
SHAPE = 9, 8
_RNG = np.random.default_rng(1)
# Every kind of edge: repeated ones, loops, both directions, and ends that are out of range.
SENDERS = np.concatenate([_RNG.integers(72, size=80), [3, 3, 5, 7, 9, 11]])
RECEIVERS = np.concatenate([_RNG.integers(72, size=80), [4, 4, 5, 9, 7, 99]])


def take(p, *shape):
    return jnp.resize(p, shape)


def local(a):
    """A scalar with its own curvature in every entry, and none across entries."""
    return jnp.sum(jnp.sin(a * (1 + np.arange(a.size) / a.size).reshape(a.shape)))


def conv(kernel, h, strides=(1, 1), padding="SAME", **options):
    """`h` is an image, or channels of images."""
    h = h.reshape(1, -1, *h.shape[-2:])
    return lax.conv_general_dilated(h, kernel, strides, padding, **options)[0]


def features(p, x):
    return jnp.tanh(conv(take(p, 2, 1, 2, 3), x))


def pool(h, start, operation):
    return lax.reduce_window(h, start, operation, (1, 2, 2), (1, 2, 2), "SAME")


def standardised(h, axis=None):
    return (h - h.mean(axis, keepdims=True)) * lax.rsqrt(h.var(axis, keepdims=True) + 0.1)


def random_layer(rng, p, h):
    """A convolution or a pool with random settings, in a random layout."""
    sides = tuple(rng.integers(1, 4, 2).tolist())
    strides, dilation, spacing = (tuple(rng.choice([1, 1, 2], 2).tolist()) for _ in range(3))
    reach = (np.array(sides) - 1) * dilation
    padding = [(int(rng.integers(-1, 3)), int(r) + 1) for r in reach]
    if rng.random() < 0.25:
        window = (1, *sides), (1, *strides), [(0, 0), *padding], (1, *spacing), (1, *dilation)
        return lax.reduce_window(h, 0.0, lax.add, *window)
    groups = len(h) if rng.random() < 0.4 else 1
    orders = [rng.permutation(4) for _ in range(3)]
    kernel = take(p, groups * int(rng.integers(1, 3)), len(h) // groups, *sides)
    layouts = lax.ConvDimensionNumbers(*(tuple(np.argsort(order).tolist()) for order in orders))
    operands = h[None].transpose(orders[0]), kernel.transpose(orders[1])
    result = lax.conv_general_dilated(
        *operands, strides, padding, spacing, dilation, layouts, groups
    )
    return result.transpose(layouts.out_spec)[0]


def flax_network(p, x):
    def layer(h, kernel, **options):
        module = linen.Conv(kernel.shape[-1], kernel.shape[:2], use_bias=False, **options)
        return module.apply({"params": {"kernel": kernel}}, h)

    h = linen.silu(layer(x[..., None], take(p, 3, 3, 1, 2), padding="CIRCULAR"))
    return local(layer(h, take(p.T, 2, 2, 2, 3), strides=2))


def equinox_network(p, x):
    def with_weight(layer):
        return eqx.tree_at(lambda layer: layer.weight, layer, take(p, *layer.weight.shape))

    key = jax.random.key(0)
    first = with_weight(eqx.nn.Conv2d(1, 2, 3, padding=1, padding_mode="REFLECT", key=key))
    second = with_weight(eqx.nn.ConvTranspose2d(2, 1, 2, stride=2, key=key))
    return local(second(eqx.nn.AvgPool2d(2, 2)(jax.nn.softplus(first(x[None])))))


def gather_messages(p, h, senders=SENDERS, receivers=RECEIVERS):
    messages = jnp.tanh(p[0, 0] * h[senders] - h.at[receivers].get(mode="clip") ** 2)
    return jax.ops.segment_sum(messages, receivers, len(h))


def traced_graph(p, x):
    shift = jnp.argmax(p[0])
    return local(
        x.ravel() * gather_messages(p, x.ravel(), (SENDERS + shift) % 72, RECEIVERS + shift)
    )


def graph_with_features(p, x):
    h = jnp.sin(x.reshape(36, 2) @ p[:2, :3])
    return local(gather_messages(p, h, SENDERS[:30] % 36, RECEIVERS[:30] % 36) @ p[:3, :2])


def pair_network(p, x):
    at = x.reshape(24, 3)
    squares = jnp.sum((at[:, None] - at) ** 2, -1)
    return local(jnp.tanh(jnp.exp(-squares)[..., None] * p[0, :3]) @ p[:3, :2])


def attention(p, x, heads=1):
    h = jnp.sin(x) @ take(p, 8, 4)
    h = standardised(h, 1) if heads > 1 else h
    query, key, value = (
        a.reshape(9, heads, 2) for a in jnp.split(h @ take(p.T, 4, 6 * heads), 3, 1)
    )
    shares = jax.nn.softmax(jnp.einsum("thc,shc->hts", query, key))
    return local(h[:, :2] + jnp.einsum("hts,shc->thc", shares, value).sum(1))


def second_order_chain(p, x):
    def step(carry, row):
        total, older, old = carry
        term = jax.nn.softplus(row - p[0, 0] * old * older)
        return (term[1] + total - term[0], old, jnp.sin(row)), term

    (total, older, _), terms = lax.scan(step, (p[1, 1], x[0], x[1]), x[2:], reverse=True)
    return total + local(terms) + local(older)


def counted_loop(p, x):
    def add_row(i, total):
        return (
            total
            + lax.map(lambda pair: jnp.cos(pair @ p[0, :2]), x[i].reshape(4, 2) * x[i - 1, 0]).sum()
        )

    return lax.fori_loop(1, 9, add_row, 0.0)


def volatility(p, x):
    x = x.ravel()
    level = x[0] + jnp.cumsum(p[0, 0] * x[1:])
    return local(level * x[1:]) + local(level[1:] * level[:-1])


# Those that need no colours.
DIRECT = {
    "filters": lambda p, x: local(conv(take(p, 3, 1, 3, 3), jnp.sin(x), padding="VALID")),
    "strided, dilated filters": lambda p, x: local(
        conv(take(p, 2, 1, 2, 3), x[1:], (2, 1), [(2, -1), (0, 3)], rhs_dilation=(2, 2))[::-1]
    ),
    "grouped filters of a padded image": lambda p, x: local(
        conv(take(p, 6, 1, 2, 2), jnp.pad(x**2, (1, 2)).reshape(2, 6, 11), feature_group_count=2)
    ),
    "the point as a kernel": lambda p, x: local(conv(x.reshape(2, 4, 3, 3), take(p, 4, 5, 5))),
    "window sums": lambda p, x: local(pool(p[0, 0] * x[None] ** 2, 0.0, lax.add)),
    "row sums": lambda p, x: local(jnp.sin(x * take(p, 8)).reshape(4, 18).sum(1)),
    "one layer on each row": lambda p, x: local(jnp.sin(x) @ take(p, 8, 3)),
    "two layers on each row": lambda p, x: local(x * (jnp.sin(x @ take(p, 8, 3)) @ take(p, 3, 8))),
    "rows mixed after a layer": lambda p, x: local(
        (h := jnp.sin(x @ take(p, 8, 3))) * (take(p, 9, 9) @ h) * h.sum(0)
    ),
    "products within rows": lambda p, x: local(
        jnp.einsum("nij,nkj->nik", *2 * [jnp.sin(x @ take(p, 8, 4)).reshape(9, 2, 2)])
    ),
    "a network on each entry": lambda p, x: local(jnp.tanh(x[..., None] * p[0, :3]) @ p[:3, :2]),
    "a network on each pair": pair_network,
    "cumulative sum": volatility,
    "cumulative sums by column": lambda p, x: local(
        (c := lax.cumsum(jnp.sin(p[0, 0] * x), 0, reverse=True)) * jnp.roll(c + x, 3)
    ),
    "cumulative sum of pairs": lambda p, x: local(
        jnp.cumsum(jnp.sin(p[0, 0] * x[1:, 1:] * x[:-1, 1:]) + x[1:, :-1], 1)
    ),
    "a chain in a scan": second_order_chain,
    "a running total in a scan": lambda p, x: local(
        lax.scan(lambda c, a: (c + p[0, 0] * a**2, c), p[0, 1], x.ravel())[1]
    ),
    "an integer matrix": lambda p, x: local(p[0, 0] / 50 * (x @ np.full((8, 2), 50, np.int8))),
    "messages on a graph": lambda p, x: local(x.ravel() + gather_messages(p, x.ravel())),
    "messages on a traced graph": traced_graph,
    "added in place": lambda p, x: local(
        x.at[SENDERS[:5] % 11, 2:5].add(p[:5, :3] * x[:5, :3] ** 2, mode="clip")
    ),
}


# Those that are sparse only until their rows are mixed.
def pooled_determinants(p, x):
    """Each row sees its point, and two means that are joined to it."""
    means = jnp.concatenate([jnp.sin(x @ take(p, 8, 2)).mean(0), x.mean(0)[:2]])
    h = jnp.concatenate([x, jnp.broadcast_to(means, (9, 4))], 1) @ take(p.T, 12, 5)
    return local(jnp.linalg.slogdet(jnp.tanh(h) @ take(p, 2, 5, 9) / 4 + 3 * jnp.eye(9))[1])


def orbitals(arrange):
    """Determinants of 4 × 9 features of each point, which also sees the mean of all the points'."""

    def model(p, x):
        h = jnp.tanh(x @ take(p, 8, 5))
        h = jnp.tanh(h @ take(p.T, 5, 7) + h.mean(0) @ take(p, 5, 7))
        return local(jnp.linalg.slogdet(arrange(h, take(p.T / 4, 7, 36)) + 3 * jnp.eye(9))[1])

    return model


POOLED = {
    "pooled rows": orbitals(lambda h, w: h @ w[:, :9]),
    "pooled columns": orbitals(
        lambda h, w: jax.lax.dot_general(w[:, :9], h, (([0], [1]), ([], [])))
    ),
    "pooled rows, split": orbitals(lambda h, w: (h @ w).reshape(9, 2, 2, 9).transpose(1, 2, 0, 3)),
    "pooled rows, padded": orbitals(lambda h, w: jnp.hstack([jnp.eye(9, 2), (h @ w)[:, 3:10]])),
}


def centred_determinant(p, x):
    rows = jax.vmap(lambda y: take(p, 9, 4) @ jnp.tanh(take(p.T, 4, 8) @ y))(x - x.mean(0))
    return jnp.log(jnp.linalg.det(rows / 4 + 3 * jnp.eye(9)) ** 2)


def pair_stream(p, x):
    """A network on each pair's difference and distance, which is pooled beside tiled means."""
    apart = x[:, None] - x
    pairs = jnp.concatenate([apart, jnp.sqrt(1 + jnp.sum(apart**2, -1, keepdims=True))], -1)
    pairs = jnp.tanh(pairs @ take(p, 9, 2)) + jnp.sin(apart @ take(p.T, 8, 2))
    h = jnp.concatenate([jnp.tile(x.mean(0, keepdims=True), (9, 1)), pairs.mean(0)], 1)
    return local(jnp.sum(pairs * jnp.tanh(h @ take(p, 10, 2)), 1))


ATTENTION = {"attention": attention, "attention with a norm and heads": partial(attention, heads=2)}
ATTENTION |= {"pooled determinants": pooled_determinants, "centred rows": centred_determinant}
ATTENTION |= POOLED | {"a stream of pairs": pair_stream}
ATTENTION["pooled rows, reversed"] = orbitals(lambda h, w: (h @ w[:, :9])[::-1])
ATTENTION["pooled rows in an envelope"] = orbitals(lambda h, w: h @ w[:, :9] * jnp.cos(h[:, :1]))

# Those that need colours, and perhaps hubs.
COLOURED = {
    "two convolutions": lambda p, x: local(conv(take(p.T, 3, 2, 3, 2), features(p, x))),
    "residual convolution": lambda p, x: local(x * conv(take(p.T, 1, 2, 2, 2), features(p, x))),
    "strided, grouped and transposed": lambda p, x: local(
        conv(
            take(p, 4, 1, 2, 2),
            jnp.sin(conv(take(p.T, 2, 1, 2, 2), x.reshape(2, 6, 6), (2, 1), feature_group_count=2)),
            padding=[(1, 2), (-1, 1)],
            lhs_dilation=(2, 1),
            rhs_dilation=(1, 2),
            feature_group_count=2,
        )
    ),
    "flax": flax_network,
    "equinox": equinox_network,
    "max pool": lambda p, x: local(pool(features(p, x), -jnp.inf, lax.max)),
    "mixture at each pixel": lambda p, x: jax.nn.logsumexp(features(p, x), 0).sum(),
    "norm at each pixel": lambda p, x: local(standardised(features(p, x), 0)),
    "global pool and a head": lambda p, x: local(
        p[:, :3] @ jnp.tanh(p[:3, :2] @ features(p, x).mean((1, 2)))
    ),
    "norm over the image": lambda p, x: local(
        conv(take(p, 1, 2, 2, 1), standardised(features(p, x)))
    ),
    "mean field": lambda p, x: local(x * jnp.roll(x - jnp.tanh(p[0, 0] * x.mean()), 1)),
    "beside a dense layer": lambda p, x: (
        local(conv(take(p, 1, 2, 2, 2), features(p, x)))
        + local(take(p, 3, 40) @ jnp.sin(take(p / 4, 40, 72) @ x.ravel()))
    ),
    "a rule that differs once": lambda p, x: local(
        conv(take(p, 1, 2, 2, 2), half_honoured_rule(features(p, x)))
    ),
    "wide stencil": lambda p, x: local(sum(p.ravel()[k] * jnp.roll(x, k) for k in range(10))),
    "loops within a loop": counted_loop,
    "rows set in place": lambda p, x: local(x.at[np.array([1, 4])].set(p[0, 0] * x[2:4] * x[5:7])),
    "graph with features": graph_with_features,
    "products within columns": lambda p, x: local(
        jnp.einsum("nij,nkj->nik", *2 * [jnp.sin(x.T @ take(p, 9, 4)).reshape(8, 2, 2)])
    ),
    "spectra and products of rows": lambda p, x: local(
        jnp.abs(jnp.fft.fft(jnp.cumprod(x * take(p, 8), 1)) + 3)
    ),
}
