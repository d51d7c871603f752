"""Read a table through a formula such as "y ~ x + log(z) + group", by formulaic."""

import builtins
import math
import re
import warnings
from collections.abc import Collection, Iterator
from typing import Any

import formulaic
import numpy as np
import pandas as pd
from formulaic.errors import DataMismatchWarning, FormulaicError
from formulaic.transforms import TRANSFORMS
from formulaic.utils.variables import get_required_variables
from jaxtyping import Float

from ._columns import Known
from ._tables import Header, as_frame

Matrix = Float[np.ndarray, "rows terms"]
_MOST_TERMS = 500
# R's tolerance: a term that is this close to a sum of the others is one.
_COLLINEAR = 1e-7


class Formula:
    """The columns that a formula names. An array's are called x0, x1 and so on.

    Attributes:
        response: the column before the ~, if there is one.
        columns: those that the `terms` after it read.
    """

    def __init__(self, formula: str, X: Any, model: str = "the model"):
        self.header = Header(X, model)
        self._own = {n if isinstance(n, str) else f"x{n}": n for n in self.header.names}
        self.response, self.columns, self.terms = _parsed(formula, [*self._own])
        if absent := [name for name in self.columns if name not in self._own]:
            raise ValueError(
                f"The formula reads the columns {absent}, but `X` has only {[*self._own]}. Put a "
                "name that holds a space or a sign between backticks."
            )

    def covariates(self, X: Any) -> pd.DataFrame:
        """The `columns` of a table, with their gaps."""
        count, columns = self.header.known(X, [self._own[name] for name in self.columns])
        by_name = dict(zip(self.columns, map(_nullable, columns), strict=True))
        return pd.DataFrame(by_name, range(count))

    def variables(self, X: Any, y: Any) -> pd.DataFrame:
        """The covariates and then the response, which is `y` if that is given."""
        table = self.covariates(X)
        if y is not None:
            y = y if as_frame(y) is not None else np.asarray(y, object).reshape(len(y), -1)
            count, columns = (header := Header(y)).known(y, header.names)
            if (shape := (count, len(columns))) != (len(table), 1):
                raise ValueError(f"`y` must be one column of {len(table):,} rows, got {shape}.")
        elif self.response is not None:
            columns = self.header.known(X, [self._own.get(self.response, self.response)])[1]
        else:
            raise ValueError(
                "The model requires y to be passed, but the target y is None. Pass it, or name its "
                "column before a ~ in the formula."
            )
        return pd.concat([table, _nullable(columns[0]).rename(self.response or "y")], axis=1)


class Design:
    """The terms of a formula, with the labels and the transforms' constants of the rows fitted.

    It takes complete rows of what the formula read. A term that others imply is refused by name.

    Attributes:
        names: the name of each term, such as "Intercept" or "group[T.b]". There are at most 500.
        basis: the matrix B that makes the terms of `matrix(rows) @ B` orthogonal, of mean square 1.
    """

    def __init__(self, formula: Formula, rows: pd.DataFrame):
        self._spec, self._columns, terms = formula.terms, formula.columns, formula.terms
        self._labels: dict[str, list[Any]] = {}
        for name, values in (arrays := self._arrays(rows)).items():
            listed = formula.header.categories.get(name) if values.dtype == object else None
            if values.dtype == object or _is_declared_label(name, terms):
                seen = pd.Categorical(values).categories.tolist()
                self._labels[name] = [each for each in listed or seen if each in set(seen)]
                if not 1 < len(seen) <= _MOST_TERMS:
                    raise ValueError(
                        f"Column {name!r} has {len(seen):,} distinct labels, where a formula needs "
                        f"2 to {_MOST_TERMS}. Leave it out."
                    )
        widths = ([len(self._labels.get(n, ".")) for n in _read_by([t], arrays)] for t in terms)
        _check_width(sum(math.prod(max(each - 1, 1) for each in term) for term in widths))
        matrix, self._spec = self._evaluated(rows)
        self.names: list[str] = list(self._spec.column_names)
        _check_width(len(self.names))
        self.basis = _basis(matrix, self.names)

    def matrix(self, rows: pd.DataFrame) -> Matrix:
        return self._evaluated(rows)[0]

    def _arrays(self, rows: pd.DataFrame) -> dict[str, np.ndarray]:
        """By place, since a `y` may have the name of a covariate."""
        return {name: rows.iloc[:, place].to_numpy() for place, name in enumerate(self._columns)}

    def _evaluated(self, rows: pd.DataFrame) -> tuple[Matrix, Any]:
        data = pd.DataFrame(index=range(len(rows)))
        for name, values in self._arrays(rows).items():
            labels = self._labels.get(name)
            if unseen := labels and [x for x in pd.unique(values).tolist() if x not in labels]:
                raise ValueError(
                    f"Column {name!r} holds the label {unseen[0]!r}, which `fit` did not see. Its "
                    f"labels are {labels}."
                )
            if values.dtype == object and not labels:
                raise ValueError(f"Column {name!r} held numbers in `fit`, but holds {values[0]!r}.")
            # A power of whole numbers would overflow.
            values = values if labels else values.astype(float)
            data[name] = pd.Categorical(values, labels) if values.dtype == object else values
        try:
            with np.errstate(all="ignore"), warnings.catch_warnings():
                warnings.simplefilter("error", DataMismatchWarning)
                found = self._spec.get_model_matrix(data, na_action="ignore", output="numpy")
        except (FormulaicError, DataMismatchWarning) as error:
            raise ValueError(f"The formula cannot be applied to `X`. {error}") from error
        matrix = np.array(found, float)
        for row, term in np.argwhere(~np.isfinite(matrix))[:1]:
            name = found.model_spec.column_names[term]
            raise ValueError(f"The term {name!r} is {matrix[row, term]} in row {rows.index[row]}.")
        return matrix, found.model_spec


def _nullable(values: Known) -> Known:
    """In a type that a gap will not change."""
    return values.convert_dtypes() if values.dtype.kind in "biu" else values


def _parsed(formula: str, columns: list[str]) -> tuple[str | None, list[str], Any]:
    """The response's column, the columns that the right side reads, and its terms."""
    if not isinstance(formula, str):
        raise TypeError(f'`formula` must be text, such as "y ~ x + z", got {formula!r}.')

    def parse(available: list[str]) -> Any:
        try:
            context = {"__formulaic_variables_available__": available}
            return formulaic.Formula(formula, _context=context)  # pyright: ignore[reportAbstractUsage]
        except (FormulaicError, SyntaxError) as error:
            raise ValueError(f"The formula {formula!r} cannot be read. {error}") from error

    left = getattr(parse(columns), "lhs", [])
    sides = parse([name for name in columns if name not in _read_by(left, columns)])
    terms = getattr(sides, "rhs", sides)
    factors = [factor for term in left for factor in getattr(term, "factors", ())]
    is_plain = all(factor.eval_method.value == "lookup" for factor in factors)
    is_sum = isinstance(terms, formulaic.SimpleFormula) and len(terms) > 0
    if len(factors) != len(left) or len(left) > 1 or not is_plain or not is_sum:
        raise ValueError(
            'The formula must be a sum of terms, with at most one column before ~, as "y ~ x + z" '
            f"is. Got {formula!r}."
        )
    response = factors[0].expr if factors else None
    return response, list(dict.fromkeys(_read_by(terms, columns))), terms


def _read_by(terms: Any, columns: Collection[str]) -> Iterator[str]:
    """The columns that these terms name, whether or not the table has them."""
    for factor in (factor for term in terms for factor in getattr(term, "factors", ())):
        if factor.eval_method.value == "lookup":
            yield factor.expr
            continue
        for variable in sorted(get_required_variables(factor.expr)):
            name = str(variable if variable in columns else variable.root)
            is_called = name == variable and "callable" in variable.roles
            if not is_called and (name in columns or name not in {*TRANSFORMS, *vars(builtins)}):
                yield name


def _is_declared_label(name: str, terms: Any) -> bool:
    declared = re.compile(rf"C\(\s*`?{re.escape(name)}`?\s*[,)]")
    return any(declared.match(factor.expr) for term in terms for factor in term.factors)


def _check_width(count: int) -> None:
    if count > _MOST_TERMS:
        raise ValueError(f"The formula has {count:,} terms, but may have {_MOST_TERMS}. Use fewer.")


def _basis(matrix: Matrix, names: list[str]) -> Float[np.ndarray, "terms terms"]:
    if len(matrix) <= len(names):
        raise ValueError(
            f"`X` has {len(matrix)} samples, but needs more rows than the formula's {len(names)} "
            f"terms, which begin {names[:4]}. Leave out any identifier, or use fewer."
        )
    if repeats := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"Two terms are called {repeats[0]!r}. Rename that column.")
    # Moving the origin first keeps the digits of a column such as a time.
    shift = np.eye(len(names))
    if names[0] == "Intercept" and (matrix[:, 0] == 1).all():
        shift[0, 1:] = -matrix[0, 1:]
    sizes = np.abs(matrix := matrix @ shift).max(0)
    factor = np.asarray(np.linalg.qr(matrix / (sizes := np.where(sizes, sizes, 1)), "r"))
    lengths = np.linalg.norm(factor, axis=0)
    for term in np.flatnonzero(np.abs(np.diagonal(factor)) <= _COLLINEAR * lengths)[:1]:
        shares = np.linalg.solve(factor[:term, :term], factor[:term, term]) * lengths[:term]
        others = [names[i] for i in np.flatnonzero(np.abs(shares) > 1e-4 * lengths[term])]
        why = f"is collinear with {others}" if others else "is constant"
        raise ValueError(f"The term {names[term]!r} {why}, so it has no estimate. Leave it out.")
    return shift / sizes @ np.linalg.inv(factor) * math.sqrt(len(matrix))
