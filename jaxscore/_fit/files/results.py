"""What a result's file holds, beside the parts of the format that every kind of file shares."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from ..._core import archive
from ..._core.parameters import Parameters, shared_weights, tied
from ..._inference.sandwich import Sandwich
from ..._solvers.solver import Status

# The fields that a header holds as they are, and their names there.
_PLAIN = {
    "mean_score": "mean_score",
    "converged": "converged",
    "num_steps": "num_steps",
    "_num_rows": "num_rows",
    "_message": "account",
    "_why_no_covariance": "why_no_covariance",
}
# Early files of format 1 lack these. Their tests refer to the normal law and χ².
_OF_SANDWICH = "method", "num_terms", "is_single"


def write_result(path: archive.FilePath, fields: dict[str, Any]) -> None:
    """Save the fields of a `FitResult`."""
    entries, arrays = archive.pack(fields["params"], "params")
    arrays |= {name: fields[name] for name in ("estimate", "history")}
    arrays |= {"frozen": fields["_parameters"].is_frozen}
    header: archive.Header = {saved: fields[name] for name, saved in _PLAIN.items()}
    header |= {"params": entries, "num_free": len(fields["estimate"]), "sandwich": None}
    header |= {"status": fields["status"].value, "best_step": fields["best_step"]}
    header |= {"validation_history": fields["validation_history"].tolist()}
    header |= {"findings": fields["findings"]}
    if (found := fields["_sandwich"]) is not None:
        header["sandwich"] = {"optimism": found.optimism, "num_loose": found.loose.shape[1]}
        header["sandwich"] |= {name: getattr(found, name) for name in _OF_SANDWICH}
        arrays |= {"covariance": found.generalised, "loose": found.loose}
    archive.write(path, "result", header, arrays)


def read_result(path: archive.FilePath, like: PyTree) -> dict[str, Any]:
    """The fields of a `FitResult`, but for those that follow from the others."""

    def refusal(why: str) -> archive.Mismatch:
        return archive.Mismatch(
            f"{path} holds another model than `like`: {why}. Pass parameters with the "
            "structure and shapes of those that were fitted."
        )

    def expect(header: archive.Header) -> archive.Shapes:
        shapes = archive.shapes_like(header["params"], like, "params", refusal)
        floats = (entry for entry in header["params"] if "float" in entry.get("dtype", ""))
        entries = sum(math.prod(entry["shape"]) for entry in floats)
        free = min(header["num_free"], entries)
        shapes |= {"estimate": (free,), "frozen": (entries,), "history": (header["num_steps"],)}
        if header["sandwich"]:
            loose = min(header["sandwich"]["num_loose"], free)
            shapes |= {"covariance": (free, free), "loose": (free, loose)}
        return shapes

    header, arrays = archive.read(path, "result", expect)
    params, saved = archive.unpack(header["params"], arrays, like, "params"), header["sandwich"]
    found = None
    if saved:
        details: dict[str, Any] = {"method": "jackknife"} if saved.get("is_jackknife") else {}
        details |= {name: saved[name] for name in _OF_SANDWICH if name in saved}
        found = Sandwich(arrays["covariance"], saved["optimism"], arrays["loose"], **details)
    params = jax.tree.map(_on_device_if_exact, params)
    # Release 0.1.0 trained shared weights apart, and its results open as they were.
    if (shared := shared_weights(like)) and eqx.tree_equal(tied(params, shared), params):
        params = tied(params, shared)
    return {name: header[saved] for name, saved in _PLAIN.items()} | {
        "params": params,
        "estimate": arrays["estimate"],
        "status": Status(header["status"]) if "status" in header else _implied_status(header),
        "history": arrays["history"],
        "validation_history": header.get("validation_history", []),
        "best_step": header.get("best_step"),
        "findings": tuple(header.get("findings", ())),
        "_parameters": Parameters(params).with_frozen(arrays["frozen"]),
        "_sandwich": found,
    }


def _implied_status(header: archive.Header) -> Status:
    """Early files of format 1 have no status, but their message says how the fit ended."""
    if not header["converged"]:
        return Status.FAILED
    steps, (solver, _, rest) = header["num_steps"], header["account"].partition("; step ")
    best = int(rest.split()[0]) if rest else steps
    if not solver.startswith("trained"):
        return Status.STOPPED if best < steps else Status.CONVERGED
    # Their training stopped ten checks past the best step, once it was a quarter longer.
    was_cut = steps - best >= 10 * np.clip(steps // 100, 1, 50) and steps >= 1.25 * best
    return Status.STOPPED if was_cut else Status.MAX_STEPS


def _on_device_if_exact(leaf: object) -> object:
    """With x64 off, a 64-bit array stays in NumPy rather than lose digits."""
    if not isinstance(leaf, np.ndarray) or leaf.dtype.kind in "SU":
        return leaf
    return jnp.asarray(leaf) if jax.dtypes.canonicalize_dtype(leaf.dtype) == leaf.dtype else leaf
