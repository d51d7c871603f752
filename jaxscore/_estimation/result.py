"""What `fit` returns, and what it raises."""

import dataclasses

import numpy as np
import scipy.special
from jaxtyping import Float, PyTree

from .parameters import Parameters
from .solvers import FEW_PARAMETERS


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FitResult:
    """The estimate θ̂ that minimises the mean score, and how sure it is. It holds no data.

    Attributes:
        params: the fitted parameters, as a tree like the one given.
        stderr: their standard errors, as the same tree, or None if there is no covariance.
            They are 0 for frozen entries and NaN for those that the data do not determine.
        estimate: the free parameters as a float64 vector, in `ravel_pytree` order.
        covariance: K⁻¹JK⁻¹/n for `estimate`, or None. K is the mean Hessian of the rows' scores
            and J the covariance of their gradients.
        mean_score: the mean score of the training rows at θ̂, without any penalty.
        criterion: `mean_score` + tr(K⁻¹J)/n, an estimate of the score on new data, or None.
        converged: False if the fit failed. Training that uses up its steps has not failed.
        num_steps: the number of steps taken.
        history: the objective at each step.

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
    num_steps: int
    history: Float[np.ndarray, " steps"]
    _parameters: Parameters
    _num_rows: int
    _account: str
    _why_no_covariance: str

    def summary(self) -> str:
        """A table of each parameter's estimate, standard error and 95% interval θ̂ ± 1.96 se.

        A model with over 500 parameters and no standard errors gets one line for each array.

        >>> result = fit(Hyvarinen(), lambda p, x: -((x - p["mean"]) ** 2) / 2, {"mean": 0}, [1, 3])
        >>> print(result.summary())
        2 rows, 1 parameter, 1 step: converged by a linear solve.
        Mean score -0.5, criterion 0.
        <BLANKLINE>
        parameter  estimate  std. error  lower 95%  upper 95%
        mean              2    0.707107   0.614096     3.3859
        """
        counts = (
            (self._num_rows, "row"),
            (len(self.estimate), "parameter"),
            (self.num_steps, "step"),
        )
        sizes = ", ".join(f"{count:,} {noun}{'s' * (count != 1)}" for count, noun in counts)
        status = self._account if self.converged else f"NOT CONVERGED, because {self._account}"
        criterion = "" if self.criterion is None else f", criterion {self.criterion:.6g}"
        lines = [f"{sizes}: {status}.", f"Mean score {self.mean_score:.6g}{criterion}.", ""]
        brief = self.covariance is None and len(self.estimate) > FEW_PARAMETERS
        lines += _aligned(self._array_rows() if brief else self._entry_rows())
        if self.covariance is None:
            lines += ["", f"No standard errors: {self._why_no_covariance}."]
        elif np.isnan(self.covariance).any():
            lines += ["", "The data do not determine the parameters whose standard error is nan."]
        if left := self._parameters.passed_through():
            lines += ["", f"Not estimated, because they are not real floats: {', '.join(left)}."]
        return "\n".join(lines)

    def _entry_rows(self) -> list[list[str]]:
        columns = {"estimate": self.estimate}
        if self.covariance is not None:
            errors = standard_errors(self.covariance)
            margin = scipy.special.ndtri(0.975) * errors
            columns["std. error"] = errors
            columns["lower 95%"], columns["upper 95%"] = self.estimate + [-margin, margin]  # noqa: RUF005
        names = self._parameters.names(range(len(self.estimate)))
        table = zip(names, *columns.values(), strict=True)
        return [["parameter", *columns], *([n, *(f"{v:.6g}" for v in row)] for n, *row in table)]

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


class FitError(RuntimeError):
    """A fit failed. `result` holds its last good parameters, with `converged` False.

    >>> try:  # one repeated value has no finite precision
    ...     fit(Hyvarinen(), lambda k, x: -k * (x - 1) ** 2 / 2, 1.0, [1.0, 1.0])
    ... except FitError as error:
    ...     print(error.result.converged)
    False
    """

    def __init__(self, message: str, result: FitResult):
        super().__init__(message, result)
        self.result = result

    def __str__(self) -> str:
        return self.args[0]


def standard_errors(covariance: Float[np.ndarray, "free free"]) -> Float[np.ndarray, " free"]:
    return np.sqrt(np.maximum(np.diagonal(covariance), 0))


def _aligned(rows: list[list[str]]) -> list[str]:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows]
