"""Use `loss` in a training loop of your own: a neural energy for points around a ring."""

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import optax
from matplotlib.figure import Figure

import jaxscore as js

RADIUS, WIDTH, STEPS = 2.0, 0.3, 1000


def draw(key, count):
    angle_key, radius_key = jr.split(key)
    angles = jr.uniform(angle_key, (count,), maxval=2 * jnp.pi)
    radii = RADIUS + WIDTH * jr.normal(radius_key, (count, 1))
    return radii * jnp.stack([jnp.cos(angles), jnp.sin(angles)], 1)


def true_logdensity(_, x):
    radius = jnp.linalg.norm(x)
    return -(((radius - RADIUS) / WIDTH) ** 2) / 2 - jnp.log(radius)


def logdensity(network, x):
    return network(x) - x @ x / 2


def loss(network, batch):
    return js.loss(js.Hyvarinen(), logdensity, network, batch)


optimizer = optax.adam(optax.cosine_decay_schedule(1e-2, STEPS))


@eqx.filter_jit
def step(network, state, key):
    value, grads = eqx.filter_value_and_grad(loss)(network, draw(key, 256))
    updates, state = optimizer.update(grads, state)
    return eqx.apply_updates(network, updates), state, value


network_key, test_key, *step_keys = jr.split(jr.key(0), STEPS + 2)
network = eqx.nn.MLP(2, "scalar", 32, 2, jax.nn.silu, key=network_key)
state = optimizer.init(eqx.filter(network, eqx.is_array))
for number, key in enumerate(step_keys):
    network, state, value = step(network, state, key)
    if number % 200 == 0:
        print(f"step {number:4}  batch score {value:6.2f}")

test = draw(test_key, 20_000)
learned, best = loss(network, test), js.loss(js.Hyvarinen(), true_logdensity, None, test)
print(f"held-out score {learned:.2f}; the true density scores {best:.2f}")

figure = Figure(figsize=(5.8, 4.8), layout="constrained")
axes = js.plot.density(logdensity, network, test[:500], ax=figure.subplots())
axes.set(title="A neural energy for a ring", aspect="equal")
figure.savefig("ring.png", dpi=130)
