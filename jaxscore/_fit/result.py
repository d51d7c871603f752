"""What `fit` returns, and what it raises."""

import dataclasses
import numbers
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jaxtyping import Array, Float, PyTree
from numpy.typing import ArrayLike

from .._compiler.compile_cache import compile_for
from .._core import archive
from .._core.parameters import Fitted, Parameters
from .._core.precision import full_precision, in_best_precision
from .._core.settings import check_call
from .._core.types import Vector
from .._inference.sandwich import Sandwich
from .._inference.wald import Test, wald_test
from .._solvers.curvature import FEW_PARAMETERS
from .._solvers.outcome import Status
from .tables import aligned, as_html

# The fields that a file's header holds as they are, under these names without the underscore.
_FACTS = ("mean_score", "converged", "num_steps", "_num_rows", "_account", "_why_no_covariance")


class Bounds(NamedTuple):
    lower: PyTree
    upper: PyTree


class Derived(NamedTuple):
    value: PyTree
    stderr: PyTree


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FitResult(Fitted):
    """The estimate θ̂ that minimises the mean score, and how sure it is. It holds no data.

    Attributes:
        params: the fitted parameters, as a tree like the one given.
        stderr: their standard errors, as the same tree, or None if there is no covariance.
            They are 0 for frozen entries and NaN for those that the data do not determine.
        estimate: the free parameters as a float64 vector, in `ravel_pytree` order.
        covariance: K⁻¹JK⁻¹/n for `estimate`, or None. K is the mean Hessian of the rows' scores
            and J the covariance of their gradients. With `covariance="jackknife"` it is Σ δᵢδᵢᵀ,
            where δᵢ is the Newton step from θ̂ once row or cluster i is left out.
        mean_score: the mean score of the training rows at θ̂, without any penalty.
        criterion: `mean_score` + tr(K⁻¹J)/n, an estimate of the score on new data, or None.
        converged: False if the fit failed. Training that uses up its steps has not failed.
        status: how the fit ended, as a `Status`.
        num_steps: the number of steps taken.
        history: the objective at each step.
        validation_history: a row of step and held-out score for each check that `validation` made.
        best_step: the step whose parameters `validation` chose, or None.

    >>> result = fit(Hyvarinen(), lambda m, x: -((x - m) ** 2) / 2, 0.0, [1.0, 3.0, 3.0, 5.0])
    >>> print(f"{result.params:.3f} ± {result.stderr:.3f}")
    3.000 ± 0.707
    """

    params: PyTree
    stderr: PyTree | None
    estimate: Float[np.ndarray, " free"]
    covariance: Float[np.ndarray, "free free"] | None
    mean_score: float
    criterion: float | None
    converged: bool
    status: Status
    num_steps: int
    history: Float[np.ndarray, " steps"]
    validation_history: Float[np.ndarray, "checks 2"]
    best_step: int | None
    _parameters: Parameters
    _num_rows: int
    _account: str
    _why_no_covariance: str
    _sandwich: Sandwich | None

    @property
    def names(self) -> list[str]:
        """The name of each entry of `estimate`, as `summary` prints it.

        >>> normal = lambda p, x: -jnp.sum((x - p["mean"]) ** 2) / 2
        >>> fit(Hyvarinen(), normal, {"mean": np.zeros(2)}, [[1.0, 2.0], [3.0, 0.0]]).names
        ['mean[0]', 'mean[1]']
        """
        return self._parameters.names(range(len(self.estimate)))

    def table(self, level: float = 0.95) -> dict[str, list[str] | Vector]:
        """Columns for a pandas or Polars `DataFrame`, with a row for each entry of `estimate`.

        They are `parameter`, `estimate`, `stderr`, `z` = estimate/stderr, `pvalue` = 2Φ(−|z|),
        and the ends `lower` and `upper` of the confidence interval.

        >>> result = fit(Hyvarinen(), lambda m, x: -((x - m) ** 2) / 2, 0.0, [-1.0, 1.0, 1.0, 3.0])
        >>> print("z = {z[0]:.3f}, p = {pvalue[0]:.3f}".format(**result.table()))
        z = 1.414, p = 0.157
        """
        lower, upper = self._interval(_read_level(level))
        errors = standard_errors(self._required_sandwich().covariance)
        with np.errstate(divide="ignore", invalid="ignore"):
            z = self.estimate / errors
        return {
            "parameter": self.names,
            "estimate": self.estimate.copy(),
            "stderr": errors,
            "z": z,
            "pvalue": 2 * scipy.special.ndtr(-np.abs(z)),
            "lower": lower,
            "upper": upper,
        }

    def test(self, fn: Callable[[PyTree], PyTree]) -> Test:
        """Wald's test of `fn(params) = 0`: W = rᵀ(R Cov Rᵀ)⁺r is χ² if that holds.

        `fn` returns an array or a tree of them, with the value r and the Jacobian R at θ̂. The
        degrees of freedom are the rank of R, so a restriction that others imply adds nothing.

        >>> normal = lambda mean, x: -jnp.sum((x - mean) ** 2) / 2
        >>> result = fit(Hyvarinen(), normal, np.zeros(2), [[1, 0], [3, 0], [1, 2], [3, 2]])
        >>> result.test(lambda mean: mean - 1)
        Test(statistic=4, df=2, pvalue=0.135)
        """
        found = self._required_sandwich()
        gradients, values = map(jax.tree.leaves, self._linearised(fn))
        flat = np.concatenate([np.zeros(0), *map(np.ravel, values)])
        jacobian = np.concatenate([np.zeros(0), *map(np.ravel, gradients)])
        return wald_test(flat, jacobian.reshape(len(flat), len(self.estimate)), found)

    def confidence_interval(self, level: float = 0.95) -> Bounds:
        """The pair `(lower, upper)` of trees like `params`: θ̂ ∓ Φ⁻¹((1 + level)/2) stderr.

        >>> result = fit(Hyvarinen(), lambda m, x: -((x - m) ** 2) / 2, 0.0, [1.0, 3.0, 3.0, 5.0])
        >>> print("{:.3f} to {:.3f}".format(*result.confidence_interval(0.9)))
        1.837 to 4.163
        """
        return Bounds(*map(self._parameters.like_input, self._interval(_read_level(level))))

    def _interval(self, level: float) -> tuple[Vector, Vector]:
        errors = standard_errors(self._required_sandwich().covariance)
        margin = scipy.special.ndtri((1 + level) / 2) * errors
        return self.estimate - margin, self.estimate + margin

    def derived(self, fn: Callable[[PyTree], PyTree]) -> Derived:
        """The pair `(value, stderr)` for `fn(params)`, by the delta method: stderr² = gᵀ Cov g.

        `fn` returns an array or a tree of them, and g is its gradient. The results are NumPy
        float64. A quantity that the data do not determine has a standard error of NaN.

        >>> result = fit(Hyvarinen(), lambda m, x: -((x - m) ** 2) / 2, 0.0, [1.0, 3.0, 3.0, 5.0])
        >>> print("{:.1f} ± {:.3f}".format(*result.derived(lambda mean: mean**2)))
        9.0 ± 4.243
        """
        found = self._required_sandwich()
        gradients, values = self._linearised(fn)

        def stderr(gradient: np.ndarray) -> np.ndarray:
            variances = found.variances(gradient.reshape(-1, len(self.estimate)))
            return np.sqrt(variances).reshape(gradient.shape[:-1])[()]

        return Derived(jax.tree.map(lambda a: a[()], values), jax.tree.map(stderr, gradients))

    def _linearised(self, fn: Callable[[PyTree], PyTree]) -> tuple[PyTree, PyTree]:
        """The gradients of `fn(params)` in `estimate`, and its values."""
        check_call(fn, "fn", "params")
        parameters = self._parameters

        def twice(vector: Array) -> PyTree:
            value = fn(parameters.combine(parameters.unravel(vector)))
            if not jax.tree.leaves(value):
                raise TypeError(f"`fn` must return an array or a tree of them, got {value!r}.")
            return (jax.tree.map(lambda a: jnp.asarray(a) * jnp.ones((), vector.dtype), value),) * 2

        def differentiate(_: type) -> PyTree:
            with full_precision():
                at, both = jnp.asarray(self.estimate), jax.jacrev(twice, has_aux=True)
                try:
                    both = compile_for(both, at)(at)
                except jax.errors.ConcretizationTypeError:
                    both = both(at)  # Python control flow on the parameters needs their values.
                return jax.tree.map(lambda array: np.asarray(array, float), both)

        return in_best_precision(differentiate)

    def _required_sandwich(self) -> Sandwich:
        if self._sandwich is None:
            raise ValueError(f"This fit has no standard errors: {self._why_no_covariance}.")
        return self._sandwich

    def save(self, path: archive.FilePath) -> None:
        """Write the result to exactly `path`. A failed save leaves an earlier file there whole.

        >>> import tempfile
        >>> result = fit(Hyvarinen(), lambda m, x: -((x - m) ** 2) / 2, 0.0, [1.0, 3.0])
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     result.save(f"{folder}/mean.npz")
        ...     print(FitResult.load(f"{folder}/mean.npz", like=0.0).params)
        2.0
        """
        entries, arrays = archive.pack(self.params, "params")
        arrays |= {"estimate": self.estimate, "history": self.history}
        arrays |= {"frozen": self._parameters.is_frozen}
        header: archive.Header = {name.lstrip("_"): getattr(self, name) for name in _FACTS}
        header |= {"params": entries, "num_free": len(self.estimate), "sandwich": None}
        header |= {"status": self.status.value, "best_step": self.best_step}
        header |= {"validation_history": self.validation_history.tolist()}
        if (found := self._sandwich) is not None:
            header["sandwich"] = {"optimism": found.optimism, "num_loose": found.loose.shape[1]}
            header["sandwich"]["is_jackknife"] = found.is_jackknife
            arrays |= {"covariance": found.generalised, "loose": found.loose}
        archive.write(path, "result", header, arrays)

    @classmethod
    def load(cls, path: archive.FilePath, like: PyTree) -> "FitResult":
        """Read what `save` wrote. `like` is parameters of the same model, with any values.

        A file that is damaged, newer than this version or from another model raises `ValueError`.
        """

        def refusal(why: str) -> archive.Mismatch:
            return archive.Mismatch(
                f"{path} holds another model than `like`: {why}. Pass parameters with the "
                "structure and shapes of those that were fitted."
            )

        def expect(header: archive.Header) -> archive.Shapes:
            shapes = archive.shapes_like(header["params"], like, "params", refusal)
            floats = (e for e in header["params"] if "float" in e.get("dtype", ""))
            entries, free = sum(int(np.prod(e["shape"])) for e in floats), header["num_free"]
            free = min(free, entries)
            shapes |= {"estimate": (free,), "frozen": (entries,), "history": (header["num_steps"],)}
            if header["sandwich"]:
                loose = min(header["sandwich"]["num_loose"], free)
                shapes |= {"covariance": (free, free), "loose": (free, loose)}
            return shapes

        header, arrays = archive.read(path, "result", expect)
        saved = archive.unpack(header["params"], arrays, like, "params")
        found = header["sandwich"] and Sandwich(
            arrays["covariance"],
            header["sandwich"]["optimism"],
            arrays["loose"],
            header["sandwich"].get("is_jackknife", False),
        )
        parameters = Parameters(saved, frees_state=True).with_frozen(arrays["frozen"])
        facts = {name: header[name.lstrip("_")] for name in _FACTS}
        facts["status"] = Status(header["status"]) if "status" in header else _old_status(header)
        facts |= {"best_step": header.get("best_step")}
        facts |= {"validation_history": header.get("validation_history", [])}
        result = assemble(parameters, arrays["estimate"], found, arrays["history"], **facts)
        return dataclasses.replace(result, params=jax.tree.map(_on_device_if_exact, saved))

    def summary(self, level: float = 0.95) -> str:
        """A table of each parameter's estimate, standard error and confidence interval.

        A model with over 500 parameters and no standard errors gets one line for each array.

        >>> result = fit(Hyvarinen(), lambda p, x: -((x - p["mean"]) ** 2) / 2, {"mean": 0}, [1, 3])
        >>> print(result.summary())
        2 rows, 1 parameter, 1 step: converged by a linear solve.
        Mean score -0.5, criterion 0.
        <BLANKLINE>
        parameter  estimate  std. error  lower 95%  upper 95%
        mean              2    0.707107   0.614096     3.3859
        """
        lines = [*self._heading(), "", *aligned(self._rows(_read_level(level)))]
        return "\n\n".join(["\n".join(lines), *self._notes()])

    def _repr_html_(self) -> str:
        return as_html(self._heading(), self._rows(0.95, with_tests=True), self._notes())

    def _heading(self) -> list[str]:
        counts = (
            (self._num_rows, "row"),
            (len(self.estimate), "parameter"),
            (self.num_steps, "step"),
        )
        sizes = ", ".join(f"{count:,} {noun}{'s' * (count != 1)}" for count, noun in counts)
        status = self._account if self.converged else f"NOT CONVERGED, because {self._account}"
        criterion = "" if self.criterion is None else f", criterion {self.criterion:.6g}"
        return [f"{sizes}: {status}.", f"Mean score {self.mean_score:.6g}{criterion}."]

    def _notes(self) -> list[str]:
        notes = []
        if self.covariance is None:
            notes.append(f"No standard errors: {self._why_no_covariance}.")
        elif np.isnan(self.covariance).any():
            notes.append("The data do not determine the parameters whose standard error is nan.")
        if self._sandwich and self._sandwich.is_jackknife:
            notes.append("The standard errors are the jackknife's.")
        if left := self._parameters.passed_through():
            notes.append(f"Not estimated, because they are not real floats: {', '.join(left)}.")
        return notes

    def _rows(self, level: float, with_tests: bool = False) -> list[list[str]]:
        if self.covariance is None and len(self.estimate) > FEW_PARAMETERS:
            return self._array_rows()
        columns: dict[str, Vector | list[str]] = {"estimate": self.estimate}
        if self.covariance is not None:
            table = self.table(level)
            columns["std. error"] = table["stderr"]
            if with_tests:
                columns |= {"z": table["z"], "p-value": table["pvalue"]}
            columns |= {f"{end} {100 * level:g}%": table[end] for end in ("lower", "upper")}
        cells = zip(self.names, *columns.values(), strict=True)
        return [["parameter", *columns], *([n, *(f"{v:.6g}" for v in row)] for n, *row in cells)]

    def _array_rows(self) -> list[list[str]]:
        rows = [["parameter", "shape", "least", "median", "greatest"]]
        for name, shape, place in self._parameters.free_arrays():
            spread = np.quantile(self.estimate[place], [0, 0.5, 1])
            rows.append([name, str(shape), *(f"{value:.4g}" for value in spread)])
        return rows

    def __repr__(self) -> str:
        return (
            f"FitResult(converged={self.converged}, mean_score={self.mean_score:.6g}, "
            f"num_steps={self.num_steps}, estimate={np.array2string(self.estimate, threshold=8)})"
        )


def assemble(
    parameters: Parameters,
    at: Vector,
    found: Sandwich | None,
    history: ArrayLike,
    validation_history: ArrayLike,
    **facts: Any,
) -> FitResult:
    """A result, given its `status`, `best_step` and `_FACTS`."""
    errors = found and parameters.like_input(standard_errors(found.covariance), 0)
    return FitResult(
        params=parameters.like_input(at),
        stderr=errors,
        estimate=at,
        covariance=found and found.covariance,
        criterion=found and facts["mean_score"] + found.optimism,
        history=np.array(history, float),
        validation_history=np.array(validation_history, float).reshape(-1, 2),
        _parameters=parameters,
        _sandwich=found,
        **facts,
    )


def _old_status(header: archive.Header) -> Status:
    """Early files of format 1 have no status. Their accounts, whose wording is fixed, imply it."""
    if not header["converged"]:
        return Status.FAILED
    steps, trained = header["num_steps"], header["account"].startswith("trained")
    found = re.search(r"; step (\d+) had the best", header["account"])
    best = int(found[1]) if found else steps
    # The rule by which their training stopped: ten checks past the best, and a quarter longer.
    was_cut = steps - best >= 10 * np.clip(steps // 100, 1, 50) and steps >= 1.25 * best
    if was_cut or (best < steps and not trained):
        return Status.STOPPED
    return Status.MAX_STEPS if trained else Status.CONVERGED


def _on_device_if_exact(leaf: object) -> object:
    """With x64 off, a 64-bit array stays in NumPy rather than lose digits."""
    if not isinstance(leaf, np.ndarray) or leaf.dtype.kind in "SU":
        return leaf
    return jnp.asarray(leaf) if jax.dtypes.canonicalize_dtype(leaf.dtype) == leaf.dtype else leaf


class FitError(RuntimeError):
    """A fit failed. `result` holds its last good parameters, with `converged` False.

    >>> try:  # one repeated value has no finite precision
    ...     fit(Hyvarinen(), lambda k, x: -k * (x - 1) ** 2 / 2, 1.0, [1.0, 1.0])
    ... except FitError as error:
    ...     print(error.result.converged)
    False
    """

    def __init__(self, message: str, result: Any):
        super().__init__(message, result)
        self.result = result

    def __str__(self) -> str:
        return self.args[0]


def standard_errors(covariance: Float[np.ndarray, "free free"]) -> Float[np.ndarray, " free"]:
    return np.sqrt(np.maximum(np.diagonal(covariance), 0))


def _read_level(level: float) -> float:
    if not isinstance(level, numbers.Real) or not 0 < float(level) < 1:
        raise ValueError(f"`level` must lie between 0 and 1, as 0.95 does, got {level!r}.")
    return float(level)
