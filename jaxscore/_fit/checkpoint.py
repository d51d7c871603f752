"""Save a running fit now and then, and resume it exactly."""

import functools
import os
import time
from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import PyTree

from .._core import archive
from .._core.parameters import Parameters, has_state
from .._core.types import Vector
from .._core.warnings import warn
from .._data.processes import agree, digest
from .._scoring.problem import Problem
from .._solvers.monitor import Identity, Monitor, Snapshot, Stopping
from .fingerprint import Fingerprint

# An interruption loses this much work, or more if saving would take over this share of the time.
_SECONDS_BETWEEN_SAVES, _SHARE_OF_TIME = 2.0, 0.05
_SAVED = ("best_score", "best_step", "has_passed_best", "checks_since_best")


def parameters_for(path: archive.FilePath | None, params: PyTree, frozen: PyTree) -> Parameters:
    """Early versions trained a network's state too, and their checkpoints go on as they began."""
    matters = isinstance(path, str | os.PathLike) and os.path.isfile(path) and has_state(params)
    if not (path and matters and archive.peek(path).get("frees_state", True)):
        return Parameters(params, frozen)
    parameters = Parameters(params, frozen, frees_state=True)
    if len(moving := parameters.free_state()):
        warn(
            f"{path} is from a fit that also trained {parameters.describe(moving)}, which is a "
            "network's state. It goes on that way. Delete the file to train only the parameters."
        )
    return parameters


class Checkpoint(Monitor):
    """A monitor that saves. Leaving its `with` block does so too, even on Ctrl-C or an error."""

    def __init__(
        self,
        path: archive.FilePath,
        problem: Problem,
        progress: bool | None,
        total: int | None,
        stopping: Stopping,
    ):
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"`checkpoint` must be the path of a file, got {path!r}.")
        if os.path.isdir(path):
            raise ValueError(f"`checkpoint` is the folder {path}. Give the path of a file in it.")
        super().__init__(progress, total, stopping)
        self._path, self._problem, self._due = path, problem, 0.0
        self._writes = not problem.devices.spans_processes or jax.process_index() == 0
        self._unsaved: tuple[Snapshot, archive.Header, Vector | None] | None = None
        self._steps_found = -1

    def __exit__(self, error: object, *_: object) -> None:
        super().__exit__(error)
        self._save()
        if error is None and self._problem.devices.spans_processes:
            agree(())  # Wait for the writer, so that every process returns to a whole file.

    def resume(self, like: dict[str, PyTree], identify: Callable[[], Identity]) -> Snapshot | None:
        """The saved state and notes, if there is a file. The record is restored too."""
        settings, objective, first_moves, dtype = identify()
        problem, parameters = self._problem, self._problem.parameters
        self._fingerprint = Fingerprint(problem, dtype)
        self._identity: archive.Header = {
            "data": digest([problem.rows, problem.held_out]),
            "key": digest(problem.key),
            "settings": settings,
            "model": [objective(parameters.start), objective(parameters.nudged())],
            "optimizer": first_moves,
            "frees_state": parameters.frees_state,
        }
        saved = self._read(like) if os.path.exists(self._path) else None
        if problem.devices.spans_processes and not agree(self.history):
            raise ValueError(
                f"The processes found different files at {self._path}. Put the checkpoint on "
                "storage that all of them can read."
            )
        if self._writes:
            archive.remove_partial_files(self._path)
        return saved

    def _read(self, like: dict[str, PyTree]) -> Snapshot:
        parameters = self._problem.parameters
        like = {**like, "start": parameters.floats, "best": parameters.start}

        def expect(header: archive.Header) -> archive.Shapes:
            shapes = {"history": (header["monitor"]["steps"],)}
            if header["settings"] != self._identity["settings"]:
                raise self._foreign(f"other settings: {header['settings']}")
            for group, entries in header["trees"].items():
                owner = "another optimiser" if group == "optimizer" else "another model"
                refusal = functools.partial(self._foreign, owner)
                shapes |= archive.shapes_like(entries, like[group], group, refusal)
            return shapes

        header, arrays = archive.read(self._path, "checkpoint", expect)
        state = {g: archive.unpack(e, arrays, like[g], g) for g, e in header["trees"].items()}
        self._check_identity(header, parameters.ravel(state.pop("start")), self._place(state))
        for name in _SAVED:
            setattr(self, name, header["monitor"][name])
        self.held_out_history = list(map(tuple, header["monitor"].get("held_out_history", ())))
        self.best = state.pop("best", None)
        self.record(arrays["history"].tolist())
        self._steps_found = self.steps
        return state, header["notes"]

    def _place(self, state: dict[str, PyTree]) -> Vector:
        """Where a default solver or an optimiser has got to."""
        return state["at"] if "at" in state else self._problem.parameters.ravel(state["floats"])

    def _check_identity(self, header: archive.Header, start: Vector, at: Vector) -> None:
        ours = self._identity
        if header["key"] != ours["key"]:
            raise self._foreign("another `key`")
        if header["data"] != ours["data"]:
            raise self._foreign("another data set, or other weights, covariates or validation rows")
        # The tolerances allow for another device's rounding.
        if not np.allclose(start, self._problem.parameters.start, 1e-5, 0):
            raise self._foreign("other starting parameters")
        if changed := self._fingerprint.differences(header.get("parts", {}), at):
            raise self._foreign(" and ".join(f"another {part}" for part in changed))
        # This total covers every row, and is all that early files of format 1 hold.
        scale = np.nanmax([0, *np.abs(ours["model"])])
        if not np.allclose(header["model"], ours["model"], 0, 1e-5 * scale, equal_nan=True):
            raise self._foreign("another model, rule or penalty")
        if not np.isclose(header["optimizer"], ours["optimizer"], 1e-2, 0, equal_nan=True):
            warn(
                f"{self._path} was saved with another optimiser or learning rate. The fit goes on "
                "from the saved step with this one. Delete the file to start afresh."
            )

    def _foreign(self, *what: str) -> archive.Mismatch:
        return archive.Mismatch(
            f"The checkpoint {self._path} was saved by a fit with {': '.join(what)}. To resume, "
            "repeat that call. To start afresh, delete the file or choose another path."
        )

    def offer(self, snapshot: Snapshot) -> None:
        """Note a state from which the fit could go on, and save it if a save is due."""
        if self.steps <= self._steps_found:
            return  # There is nothing new, so a finished checkpoint needs no right to write.
        record = {name: getattr(self, name) for name in ("steps", *_SAVED)}
        record["num_checks"] = len(self.held_out_history)
        self._unsaved = snapshot, record, self.best
        if time.monotonic() >= self._due:
            self._save()

    def _save(self) -> None:
        if self._unsaved is None or not self._writes:
            return
        began, ((state, notes), monitor, best) = time.monotonic(), self._unsaved
        trees = {"start": self._problem.parameters.floats, **state}
        trees |= {} if best is None else {"best": best}
        entries, arrays = {}, {"history": np.array(self.history[: monitor["steps"]])}
        for group, tree in trees.items():
            entries[group], packed = archive.pack(tree, group)
            arrays |= packed
        monitor = monitor | {"held_out_history": self.held_out_history[: monitor["num_checks"]]}
        header = self._identity | {"trees": entries, "notes": notes, "monitor": monitor}
        header["parts"] = self._fingerprint.of(self._place(state))
        try:
            archive.write(self._path, "checkpoint", header, arrays)
        except OSError as error:
            if not self._due:
                self._unsaved = None
                raise
            # Stopping would lose more than the save did.
            warn(f"The checkpoint was not saved ({error}). The last one is whole.")
        self._unsaved, ended = None, time.monotonic()
        self._due = ended + max(_SECONDS_BETWEEN_SAVES, (ended - began) / _SHARE_OF_TIME)
