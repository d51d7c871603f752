"""Checks that need four devices. `test_scale.py` runs this file in one process, and in two."""

import os
import re
import sys
import tempfile
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
import pytest
from jax.experimental import multihost_utils
from jax.sharding import AxisType, NamedSharding

import jaxscore as js
from jaxscore._data import arrays, pieces
from jaxscore._data.pieces import Devices
from tests import conftest  # noqa: F401

RULE, RNG = js.Hyvarinen(), np.random.default_rng(0)
DATA, WEIGHTS = RNG.normal(1, 2, (63, 2)), RNG.uniform(size=63) * (np.arange(63) % 5 > 0)
CLUSTERS = np.array(list("abcdefg"))[np.arange(63) % 7]


def location(mean, x):
    return -jnp.sum((x - mean) ** 2) / 2


def mesh_of(kind):
    return jax.make_mesh((2, 2), ("a", "b"), axis_types=(kind, kind))


def sharded_inputs_stay_sharded(kind):
    rows = NamedSharding(mesh_of(kind), jax.P(("a", "b")))
    data, weights = (jax.device_put(array[:60], rows) for array in (DATA, WEIGHTS))
    expected = np.sum((DATA[:60] - 1) ** 2, 1) / 2 - 2

    def both(mean, data, weights):
        def loss(mean):
            return js.loss(RULE, location, mean, data, weights=weights, chunk_size=4)

        return js.score(RULE, location, mean, data, chunk_size=4), jax.value_and_grad(loss)(mean)

    calls = [(jax.jit(both), data, weights), (both, data, weights)]
    if kind == AxisType.Auto and jax.process_count() == 1:
        calls.append((jax.jit(both, in_shardings=(None, rows, rows)), DATA[:60], WEIGHTS[:60]))
    for call, *inputs in calls:
        scores, (loss, grad) = call(np.ones(2), *inputs)
        assert scores.sharding.is_equivalent_to(rows, 1)
        for shard in scores.addressable_shards:
            np.testing.assert_allclose(shard.data, expected[shard.index])
        np.testing.assert_allclose(loss, np.average(expected, weights=WEIGHTS[:60]))
        np.testing.assert_allclose(grad, 1 - np.average(DATA[:60], 0, WEIGHTS[:60]))
        if call is not both:
            program = call.lower(np.ones(2), *inputs).compile().as_text()
            assert not re.findall("all-gather|all-to-all|collective-permute", program)

    with jax.set_mesh(rows.mesh):
        noisy = js.score(js.Denoising(1.0), location, 0.0, data, key=jr.key(1), chunk_size=4)
        with pytest.raises(ValueError, match="Row 41 of `data`"):
            broken = np.where(np.arange(60)[:, None] == 41, np.inf, DATA[:60])
            js.loss(RULE, location, 0.0, jax.device_put(broken, rows))
    noise = jax.vmap(lambda i: jr.normal(jr.fold_in(jr.key(1), i), (2,)))(np.arange(60))
    expected = np.sum(DATA[:60] ** 2 - np.asarray(noise) ** 2, 1) / 2
    for shard in noisy.addressable_shards:
        np.testing.assert_allclose(shard.data, expected[shard.index])


def large_sums_cross_the_devices():
    """Sums of thousands of entries are restated, here over sharded rows and sharded parameters."""
    data, mesh = np.random.default_rng(1).normal(size=(80_000, 2)), mesh_of(AxisType.Auto)
    rows = jax.device_put(data, NamedSharding(mesh, jax.P(("a", "b"))))
    step = jax.jit(jax.grad(lambda mean, rows: js.loss(RULE, location, mean, rows)))
    np.testing.assert_allclose(step(np.zeros(2), rows), -data.mean(0))
    means = jax.device_put(data[:4], NamedSharding(mesh, jax.P("a", "b")))
    np.testing.assert_allclose(step(means, data).sum(0), 16 * (data[:4].mean(0) - data.mean(0)))


def a_loss_inside_shard_map():
    def shuffled(mean, x):
        return location(mean[::-1], np.eye(2) @ x[np.array([1, 0])])

    def local(mean, data):
        return jax.lax.pmean(js.loss(RULE, shuffled, mean, data, chunk_size=4), ("a", "b"))

    specs = {"in_specs": (jax.P(), jax.P(("a", "b"))), "out_specs": jax.P()}
    total = jax.shard_map(local, mesh=mesh_of(AxisType.Auto), **specs)
    np.testing.assert_allclose(jax.jit(jax.grad(total))(np.zeros(2), DATA[:60]), -DATA[:60].mean(0))


def recurrence(p, x):
    return jax.lax.scan(lambda h, entry: (jnp.tanh(p * h + entry),) * 2, 0.0, x)[1].sum()


def started_from_the_point(p, x):
    return jax.lax.scan(lambda h, entry: (jnp.tanh(p * h + entry),) * 2, 0 * x[0], x)[1].sum()


def many_centres(p, x):
    centres = p * np.linspace(-3, 3, 4000).reshape(-1, 2)
    return jnp.mean(jnp.exp(-jnp.sum((x - centres) ** 2, 1)))


def potts(p, x):
    letters = jax.nn.one_hot(x, 3).ravel()
    return letters @ (p * np.sin(np.arange(36).reshape(6, 6))) @ letters


def rules_and_loops_inside_shard_map():
    cases = [
        (RULE, recurrence, DATA),
        (js.Sliced(), location, DATA),
        (js.Contrastive([0.5, 1.0]), recurrence, DATA),
        (js.Denoising(0.5, paired=False), js.from_gradient(lambda p, x: p - x), DATA),
        (js.SecondOrder(lambda x, u: u @ u / 2), location, DATA),
        (RULE, started_from_the_point, DATA),
        (RULE, many_centres, DATA),
        (js.PseudoLikelihood((0, 1)), lambda p, x: jax.nn.softplus(p * x.sum()), 1.0 * (DATA > 0)),
        (js.PseudoLikelihood(range(3)), potts, np.digitize(DATA, [0, 2])),
    ]
    for rule, model, data in cases if os.getenv("EVERY_RULE") else cases[:1]:

        def loss(p, data, rule=rule, model=model):
            return js.loss(rule, model, p, data, key=jr.key(0), chunk_size=4)

        def local(p, data, loss=loss):
            return jax.lax.pmean(loss(p, data), ("a", "b"))

        def by_quarters(p, data, loss=loss):  # Each device numbers its rows' keys from 0.
            return jax.vmap(loss, (None, 0))(p, data.reshape(4, 15, -1)).mean()

        specs = {"in_specs": (jax.P(), jax.P(("a", "b"))), "out_specs": jax.P()}
        split = jax.shard_map(local, mesh=mesh_of(AxisType.Auto), **specs)
        alone = by_quarters if rule.is_stochastic else loss
        found, whole = (jax.jit(jax.value_and_grad(f))(0.3, data[:60]) for f in (split, alone))
        np.testing.assert_allclose(found, whole)


def a_closure_made_under_an_explicit_mesh():
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        scale, rows = jnp.full(2, 2.0), jax.device_put(DATA[:60], jax.P(("a", "b")))

        def model(p, x):
            return location(p * scale, x)

        scores = js.score(RULE, model, jnp.zeros(2), rows)
        np.testing.assert_allclose(scores, np.sum(DATA[:60] ** 2, 1) / 2 - 2)
        estimate = js.fit(RULE, model, jnp.zeros(2), rows).estimate
        np.testing.assert_allclose(estimate, DATA[:60].mean(0) / 2)


def a_fit_stays_on_the_device_of_its_data():
    device = jax.devices()[2]
    assert js.fit(RULE, location, np.zeros(2), jax.device_put(DATA, device)).params.device == device


def fits_equal_those_on_one_device(folder):
    mesh, start = mesh_of(AxisType.Explicit), np.zeros(2)
    mean = np.average(DATA, 0, WEIGHTS)
    terms = WEIGHTS[:, None] * (DATA - mean) / WEIGHTS.sum()
    terms /= (
        1 - (CLUSTERS[:, None] == CLUSTERS) @ WEIGHTS[:, None] / WEIGHTS.sum()
    )  # The jackknife.
    covariance = terms.T @ (CLUSTERS[:, None] == CLUSTERS) @ terms
    own = [slice(None)] if jax.process_count() == 1 else [slice(40), slice(40, None)]
    for rows in (slice(None), own[jax.process_index()]):
        options = {"weights": WEIGHTS[rows], "clusters": CLUSTERS[rows], "mesh": mesh}
        result = js.fit(RULE, location, start, DATA[rows], **options)
        np.testing.assert_allclose(result.estimate, mean)
        np.testing.assert_allclose(result.covariance, covariance)
    spread = jax.device_put(DATA[:60], NamedSharding(mesh, jax.P(("a", "b"))))
    with jax.set_mesh(mesh):
        np.testing.assert_allclose(js.fit(RULE, location, start, spread).params, DATA[:60].mean(0))

    arguments = js.Denoising(0.5), location, start, DATA
    options = {"optimizer": optax.adam(0.1), "batch_size": 10, "key": jr.key(0), "validation": 0.2}
    alone = js.fit(*arguments, **options, max_steps=12)
    for steps in (6, 12):
        split = js.fit(*arguments, **options, max_steps=steps, mesh=mesh, checkpoint=folder / "fit")
    np.testing.assert_allclose(split.history, alone.history)
    np.testing.assert_allclose(split.estimate, alone.estimate)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arrays, "_stays_on_host", lambda array, _: array.ndim == 2)
        patch.setattr(pieces, "piece_bytes", lambda: 100)
        np.testing.assert_allclose(
            js.fit(RULE, location, start, DATA, mesh=mesh).params, DATA.mean(0)
        )
    if jax.process_count() > 1:
        with pytest.raises(ValueError, match="one seed"):
            js.fit(RULE, location, start + jax.process_index(), DATA, mesh=mesh)


def own_part(array, cut=40):
    return np.split(array, [cut])[jax.process_index()]


def rows_stay_in_their_process():
    """Far less than the rows may pass between the hosts, whether or not they fit the devices."""

    def model(mean, x):
        return location(mean, x[:2])

    data, mesh = np.random.default_rng(1).normal(size=(200_000, 25)), mesh_of(AxisType.Auto)
    spread = jax.make_array_from_callback(
        data.shape, NamedSharding(mesh, jax.P("a")), lambda index: data[index]
    )
    sent, gather = [], multihost_utils.process_allgather

    def counted(array, **options):
        sent.append(array.nbytes)
        return gather(array, **options)

    for rows, is_large in (own_part(data, 150_000), True), (spread, False):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(multihost_utils, "process_allgather", counted)
            patch.setattr(arrays, "_stays_on_host", lambda *_, flag=is_large: flag)
            patch.setattr(pieces, "piece_bytes", lambda: 2**21)
            result = js.fit(RULE, model, np.zeros(2), rows, mesh=mesh)
        np.testing.assert_allclose(result.estimate, data[:, :2].mean(0))
        np.testing.assert_allclose(
            result.stderr, data[:, :2].std(0) * len(data) ** 0.5 / (len(data) - 1)
        )
        assert sum(sent) < data.nbytes / 5, sent
        sent.clear()


def distributed_rows_fit_as_joined_ones_do(folder):
    def model(mean, x, shift):
        return location(mean + shift, x)

    mesh, shifts = mesh_of(AxisType.Auto), np.arange(63) % 3
    training = {"optimizer": optax.adam(0.1), "max_steps": 6, "check": False}
    cases = [
        (js.Denoising(0.5), {"weights": WEIGHTS}, 0),
        (RULE, {"lags": 3}, 5),
        (RULE, {"counts": np.arange(63) % 4}, 63),
        (js.Denoising(0.5), {**training, "validation": 0.2}, 40),
        (js.Denoising(0.5), {**training, "weights": WEIGHTS, "batch_size": 10}, 40),
    ]
    for number, (rule, options, cut) in enumerate(cases):
        options = {**options, "covariates": shifts, "key": jr.key(0)}
        alone = js.fit(rule, model, np.zeros(2), DATA, **options)
        own = {k: own_part(v, cut) if isinstance(v, np.ndarray) else v for k, v in options.items()}
        for is_large in False, True:
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(arrays, "_stays_on_host", lambda a, _, f=is_large: f and a.ndim == 2)
                patch.setattr(pieces, "piece_bytes", lambda: 150)
                own |= {"mesh": mesh, "checkpoint": folder / f"{number}-{is_large}"}
                split = js.fit(rule, model, np.zeros(2), own_part(DATA, cut), **own)
            np.testing.assert_allclose(split.estimate, alone.estimate)
            np.testing.assert_allclose(split.mean_score, alone.mean_score)
            if "optimizer" not in options:
                np.testing.assert_allclose(split.covariance, alone.covariance)

    held_out = {"data": own_part(DATA + 1, 9), "weights": own_part(WEIGHTS, 9)}
    split = js.fit(RULE, location, np.zeros(2), DATA, mesh=mesh, validation=held_out, **training)
    scores = np.sum((DATA + 1 - split.estimate) ** 2, 1) / 2 - 2
    np.testing.assert_allclose(split.validation_history[-1, 1], np.average(scores, 0, WEIGHTS))
    for spec in jax.P("b", "a"), jax.P("b"), jax.P(("b", "a")):  # Split, copied, interleaved.
        spread = jax.device_put(DATA[:60], NamedSharding(mesh, spec))
        result = js.fit(RULE, location, DATA[0], spread, weights=WEIGHTS[:60], check=False)
        np.testing.assert_allclose(result.params, np.average(DATA[:60], 0, WEIGHTS[:60]))


def a_fault_in_one_process_is_raised_in_all():
    mesh, broken = mesh_of(AxisType.Auto), np.where(np.arange(63)[:, None] > 49, np.nan, DATA)
    with pytest.raises(ValueError, match=r"Row 50 of `data`.*13 rows"):
        js.fit(RULE, location, np.zeros(2), own_part(broken), mesh=mesh)
    with pytest.raises(ValueError, match=r"In process 0, the arrays have \[40, 30\] rows"):
        js.fit(RULE, location, 0.0, own_part(DATA), weights=own_part(WEIGHTS, 30), mesh=mesh)


def a_loader_feeds_the_mesh(folder):
    """Each process gives its own rows of each batch, and only one of them asks to stop."""
    batches = np.split(DATA, [10, 20, 30, 37])[:4]
    own = [np.array_split(b, jax.process_count())[jax.process_index()] for b in batches]
    mean, path = np.zeros(2), []
    for batch in batches * 2:
        path.append(mean := mean + (batch - mean).sum(0) / 20)
    options = {"optimizer": optax.sgd(0.5), "average": 0.5, "max_steps": 8, "check": False}
    options |= {"mesh": mesh_of(AxisType.Explicit), "checkpoint": folder / "stream"}
    stop = lambda now: now.step == 4 and jax.process_index() == 0  # noqa: E731
    assert js.fit(RULE, location, np.zeros(2), iter(own), callback=stop, **options).num_steps == 4
    with pytest.warns(js.FitWarning, match="skip 4 batches"):
        result = js.fit(RULE, location, np.zeros(2), iter(own), **options)
    np.testing.assert_allclose(result.estimate, np.average(path, 0, 2.0 ** np.arange(8)))


def a_loader_keeps_its_devices_and_the_caller_s_mesh():
    def fit(place):
        def put(self, read):
            found.append(jax.tree.leaves(result := original(self, read))[0].devices())
            return result

        batches, found, original = (place(DATA[:40]) for _ in range(200)), [], Devices.put
        options = {"optimizer": optax.sgd(0.5), "max_steps": 200, "check": False}
        with mock.patch.object(Devices, "put", put):
            result = js.fit(RULE, location, np.zeros(2), batches, callback=place_too, **options)
        np.testing.assert_allclose(result.estimate, DATA[:40].mean(0))
        return set().union(*found)

    last = jax.devices()[-1]
    place_too = None
    assert fit(lambda batch: jax.device_put(batch, last)) == {last}
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        place_too = lambda _: jax.device_put(DATA[:40], jax.P("a"))  # noqa: E731
        assert fit(lambda batch: jax.device_put(batch, jax.P("a"))) == set(jax.devices())


def a_product_spans_the_mesh():
    def model(p, x):
        return location(p[0], x["value"]) + p[1] * x["label"]

    rule = js.Product({"value": RULE, "label": js.PseudoLikelihood((0, 1))})
    data, mesh = {"value": DATA[:60, 0], "label": DATA[:60, 1] > 0}, mesh_of(AxisType.Explicit)
    own = np.array_split(np.arange(60), jax.process_count())[jax.process_index()]
    mean, share = data["value"].mean(), data["label"].mean()
    spread = jax.device_put(data, NamedSharding(mesh, jax.P(("a", "b"))))
    for rows, options in (spread, {}), (jax.tree.map(lambda a: a[own], data), {"mesh": mesh}):
        result = js.fit(rule, model, np.zeros(2), rows, **options)
        np.testing.assert_allclose(result.estimate, [mean, np.log(share / (1 - share))])
    scores = js.score(rule, model, np.zeros(2), spread)
    assert scores.sharding.is_equivalent_to(spread["value"].sharding, 1)


if __name__ == "__main__":
    folder, *cluster = sys.argv[1:] or [tempfile.mkdtemp()]
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2 if cluster else 4)
    if cluster:
        address, number = cluster
        jax.distributed.initialize(
            address,
            num_processes=2,
            process_id=int(number),
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
            initialization_timeout=120,
        )
    sharded_inputs_stay_sharded(AxisType.Auto)
    if not cluster:
        sharded_inputs_stay_sharded(AxisType.Explicit)
        large_sums_cross_the_devices()
        a_loss_inside_shard_map()
        rules_and_loops_inside_shard_map()
        a_closure_made_under_an_explicit_mesh()
        a_fit_stays_on_the_device_of_its_data()
    else:
        rows_stay_in_their_process()
        distributed_rows_fit_as_joined_ones_do(Path(folder))
        a_fault_in_one_process_is_raised_in_all()
    fits_equal_those_on_one_device(Path(folder))
    a_loader_feeds_the_mesh(Path(folder))
    if not cluster:
        a_loader_keeps_its_devices_and_the_caller_s_mesh()
    a_product_spans_the_mesh()
    print("all equal")
