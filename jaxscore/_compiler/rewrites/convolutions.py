"""Rewrite convolutions as matrix products on a CPU.

XLA's CPU backend has a fast convolution only for one layout, and converts to it only outside
loops. The derivatives of a convolution are in other layouts, so inside a loop over chunks they
would run an order of magnitude slower.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..footprint import accelerator_memory
from ..program import Equation, Program

# Each tap along an axis is a slice to compile, so a wider window stays a convolution.
_MOST_TAPS = 32


def convolution_as_product(program: Program, eqn: Equation) -> Equation:
    """Rewrite a convolution to run as a product. It keeps its name and its settings."""
    if eqn.name != "conv_general_dilated" or accelerator_memory() is not None:
        return eqn
    shape = program.shape(eqn.inputs[1])
    taps = sum(shape[axis] for axis in eqn.params["dimension_numbers"].rhs_spec[2:])
    filled = all(map(program.size, (*eqn.inputs, *eqn.outputs)))
    is_plain = eqn.params["batch_group_count"] == 1 and eqn.params.get("out_sharding") is None
    suits = filled and is_plain and taps <= _MOST_TAPS
    return eqn.replace(run=functools.partial(_convolve, eqn)) if suits else eqn


def _convolve(eqn: Equation, image: Array, kernel: Array) -> list[Array]:
    """A convolution as the product of the image's patches with the kernel (im2col)."""
    params = eqn.params
    layouts, groups = params["dimension_numbers"], params["feature_group_count"]
    (batch, channel, *space), (produced, consumed, *window) = layouts[:2]
    kernel = jnp.transpose(kernel, (*window[::-1], consumed, produced))
    patches = jnp.transpose(image, (batch, *space, channel))
    padding = [
        (low, high, spacing - 1)
        for (low, high), spacing in zip(params["padding"], params["lhs_dilation"], strict=True)
    ]
    patches = jax.lax.pad(patches, jnp.zeros((), patches.dtype), [(0, 0, 0), *padding, (0, 0, 0)])
    if groups > 1:
        patches = patches.reshape(*patches.shape[:-1], groups, -1)

    def shifts(array: Array, axis: int) -> list[Array]:
        taps, dilation = kernel.shape[-2 - axis], params["rhs_dilation"][axis - 1]
        reach = array.shape[axis] - dilation * (taps - 1)
        return [
            jax.lax.slice_in_dim(array, start, start + reach, strides[axis - 1], axis)
            for start in range(0, dilation * taps, dilation)
        ]

    # One axis at a time takes as many slices as the window's sides add up to, not multiply to.
    # The first axis can wait until after the product, if the values are narrower there.
    strides, produced = params["window_strides"], kernel.shape[-1]
    deferred = groups == 1 and strides[:1] == (1,) and produced**2 * kernel.shape[-3] < kernel.size
    for axis in range(1 + deferred, 1 + len(strides)):
        patches = jnp.concatenate(shifts(patches, axis), -1)

    options = {key: params[key] for key in ("precision", "preferred_element_type")}
    if groups > 1:
        matrix = kernel.reshape(-1, groups, produced // groups)
        result = jnp.einsum("...gi,igo->...go", patches, matrix, **options)
        result = result.reshape(*result.shape[:-2], -1)
    else:
        matrix = (jnp.swapaxes(kernel, -3, -2) if deferred else kernel).reshape(
            patches.shape[-1], -1
        )
        result = jax.lax.dot_general(
            patches, matrix, (((patches.ndim - 1,), (0,)), ((), ())), **options
        )
    if deferred:
        parts = (a[..., i * produced : (i + 1) * produced] for i, a in enumerate(shifts(result, 1)))
        result = functools.reduce(jax.lax.add, parts)
    batch, channel, *space = layouts[2]
    return [jnp.transpose(result, np.argsort([batch, *space, channel]).tolist())]
