"""What the library assumes of JAX, and that it fails safe where it cannot see."""

import gc
import os
import pkgutil
import subprocess
import sys
from importlib import import_module

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn, vmap
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

import jaxscore as js
from jaxscore import _compiler
from jaxscore._compiler import extended_range, primitives
from jaxscore._compiler.analyses.custom_rules import without_normaliser_rule
from jaxscore._compiler.compile_cache import compile_for, identify
from jaxscore._compiler.degree import polynomial_degree
from jaxscore._compiler.laplacian.eqns.base import Opaque
from jaxscore._compiler.laplacian.plan import make_plan
from jaxscore._compiler.program import trace
from jaxscore._core.precision import keep_widths_apart, using_x64
from tests import ROOT
from tests.support.definition import assert_matches_definition
from tests.support.densities import bend

RNG = np.random.default_rng(0)
P, X, DATA = RNG.normal(size=(3, 4)), RNG.normal(size=4), RNG.normal(size=(50, 2))


def test_every_listed_primitive_exists():
    found = pkgutil.walk_packages(_compiler.__path__, "jaxscore._compiler.")
    values = [value for each in found for value in vars(import_module(each.name)).values()]
    listed = {*extended_range._FORMS}.union(*(v for v in values if isinstance(v, frozenset)))
    in_some_versions = {"closed_call", "log2", "one_minus_square", "polynomial"}
    assert listed - primitives.STANDARD <= in_some_versions


def test_the_unexported_primitives_keep_their_names():
    def on_a_mesh(x):
        mesh = jax.make_mesh((1,), ("a",), (jax.sharding.AxisType.Auto,))
        cast = lambda x: lax.pcast(x, "a", to="varying")  # noqa: E731
        return jax.shard_map(cast, mesh=mesh, in_specs=jax.P(), out_specs=jax.P("a"))(x)

    def f(x):
        jax.debug.print("{}", x)
        jax.debug.callback(print, x)
        key = jax.random.wrap_key_data(jax.random.key_data(jax.random.key(0)))
        x = lax.platform_dependent(jax.pure_callback(np.sin, x, x), cpu=jnp.sin, default=jnp.cos)
        return on_a_mesh(x) + jax.random.normal(key)

    assert [eqn.name for eqn in trace(f, X).all_eqns() if eqn.opaque] == []


@pytest.mark.parametrize("inside", ["jit", "scan", "custom_jvp"])
def test_a_fit_keeps_the_digits_of_numpy_arrays_and_the_users_programs(
    inside, float32, compilations
):
    order, scales = np.array([1, 0]), np.array([0.1, 0.3])

    def features(x):
        return x[order] * scales

    def body(total, _):
        return total + features(total) * 0, features(total)

    with_rule = jax.custom_jvp(features)
    with_rule.defjvp(lambda x, t: (with_rule(*x), features(*t)))
    wrapped = {
        "jit": jax.jit(features),
        "scan": lambda x: lax.scan(body, x, length=2)[1][1],
        "custom_jvp": with_rule,
    }[inside]

    def model(mean, x):
        return -jnp.sum((wrapped(x) - mean) ** 2) / 2

    users, expected = jax.jit(jax.grad(model, 1)), DATA.mean(0)[order] * scales
    before = users(expected, DATA[0])
    np.testing.assert_allclose(
        js.fit(js.Hyvarinen(), model, np.zeros(2), DATA).estimate, expected, 1e-12
    )
    compilations.clear()
    np.testing.assert_array_equal(users(expected, DATA[0]), before)
    assert not compilations
    after = jax.jit(vmap(jax.grad(model, 1), (None, 0)))(expected, DATA)
    assert after.dtype == np.float32
    np.testing.assert_allclose(after, (DATA.mean(0) - DATA) * scales[order] ** 2, atol=1e-7)


def test_a_dtype_error_in_a_model_clears_no_cache(float32, compilations):
    users = jax.jit(lambda x: x + 1)
    users(X)
    with pytest.raises(TypeError), using_x64(True):
        trace(lambda x: lax.add(x.astype(np.int32), x.astype(np.int64)), X)
    compilations.clear()
    users(X)
    assert not compilations


def test_each_numpy_array_is_one_constant_of_each_width():
    keep_widths_apart()
    held = []
    for number in range(20):
        # Each array dies at once, so that the next may take its id.
        array = np.full(3, number + 0.1)
        for dtype in (np.float32, np.float64)[: 1 + number % 2]:
            with jax.enable_x64(dtype == np.float64):
                held.append(jax.make_jaxpr(lambda x, a=array: x * a + a)(1.0))
            (constant,) = held[-1].consts
            assert constant.dtype == dtype
            assert constant[0] == dtype(number + 0.1)
        del array
        gc.collect(0)


NORMALISERS = {
    "all axes": lambda a: nn.logsumexp(a) + nn.softmax(a, None),
    "one axis": lambda a: nn.logsumexp(a, 1, keepdims=True) + nn.log_softmax(a, 0),
    "weights": lambda a: nn.logsumexp(a, 0, b=P, return_sign=True)[0],
    "mask": lambda a: nn.softmax(a, where=P > -1) + nn.logsumexp(a, where=P > 0),
    "vmap": lambda a: vmap(nn.softmax, 1)(a) + vmap(lambda r: nn.logsumexp(r, b=P[0] ** 2))(a),
}


@pytest.mark.parametrize("name", NORMALISERS)
def test_the_rules_of_softmax_and_logsumexp_are_recognised(name):
    opened = trace(NORMALISERS[name], P).rewritten(without_normaliser_rule).retraced()
    assert not any(eqn.has_custom_derivative for eqn in opened.all_eqns())


def test_a_copy_of_softmax_keeps_its_own_rule():
    @jax.custom_jvp
    def softmax(a):
        weights = jnp.exp(a - jnp.max(a, -1, initial=-np.inf, keepdims=True))
        return weights / jnp.sum(weights, -1, keepdims=True)

    softmax.defjvp(lambda a, t: (softmax(*a), softmax(*a) * t[0]))
    assert_matches_definition(lambda p, x: bend(softmax(p @ x)), jnp.array(P), X, order=1)


def test_a_rule_that_calls_a_twin_with_another_rule():
    twin, outer = jax.custom_jvp(jnp.sin), jax.custom_jvp(jnp.sin)
    twin.defjvp(lambda a, t: (twin(*a), 3 * t[0]))
    outer.defjvp(lambda a, t: (twin(*a), jnp.cos(*a) * t[0]))
    assert_matches_definition(lambda p, x: bend(outer(p @ x)), jnp.array(P), X, order=1)


@pytest.mark.parametrize("f", [nn.softplus, nn.relu, vmap(nn.log_sigmoid)])
def test_jaxs_own_rules_are_seen_to_call_themselves(f):
    nodes = make_plan(trace(lambda x: f(x).sum(), X)).nodes
    assert not any(node.two_sided or node.kind is Opaque for node in nodes)


def foreign(value, slope):
    """An elementwise primitive such as another library might define."""
    primitive = Primitive("foreign")
    primitive.def_impl(value)
    primitive.def_abstract_eval(lambda a: a)
    mlir.register_lowering(primitive, mlir.lower_fun(value, multiple_results=False))
    ad.primitive_jvps[primitive] = lambda a, t: (value(*a), slope(*a) * t[0])
    batching.defvectorized(primitive)
    return primitive.bind


def test_a_foreign_primitive_may_have_a_kink_a_curve_and_any_derivative():
    relu = foreign(lambda a: jnp.maximum(a, 0), lambda a: 1.0 * (a > 0))
    with pytest.raises((ValueError, js.FitError), match=r"not smooth.*foreign"):
        js.fit(js.Hyvarinen(), lambda t, x: -relu(x - t) - x**2, 0.1, DATA[:, 0])
    program = trace(relu, X)
    assert polynomial_degree(program, [1]) == [np.inf]
    assert identify(program, program.inputs) is None
    doubled = foreign(jnp.sin, lambda a: 2 * jnp.cos(a))
    assert_matches_definition(lambda p, x: bend(doubled(p @ x)), jnp.array(P), X, order=1)
    for bind, value in [(relu, np.maximum(X, 0)), (doubled, np.sin(X))]:
        np.testing.assert_allclose(compile_for(bind, X)(X), value)


def test_the_next_forms_of_custom_rules_and_checkpoints():
    # `jax.nn.relu` takes its form on import, so the flags need a process of their own.
    flags = {f"JAX_{name}3": "1" for name in ("CUSTOM_JVP", "CUSTOM_VJP", "REMAT")}
    command = [sys.executable, "-m", "tests.compiler.under_flags"]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | flags, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-3000:]
