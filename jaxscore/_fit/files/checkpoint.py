"""Save a running fit now and then, and resume it exactly."""

import contextlib
import functools
import os
import time
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import PyTree

from ..._core import archive
from ..._core.types import Vector
from ..._core.warnings import warn
from ..._data.processes import agree
from ..._solvers.solver import Solver
from ..monitor import Monitor
from .identity import Identity

# An interruption loses this much work, or more if saving would take over this share of the time.
_SECONDS_BETWEEN_SAVES, _SHARE_OF_TIME = 2.0, 0.05
_RECORD = ("best_score", "best_step", "has_passed_best", "checks_since_best")
# Groups of plain vectors, which in an early file may have another length or no use.
_VECTORS = ("at", "best", "pairs", "memory")


class Checkpoint(contextlib.AbstractContextManager["Checkpoint"]):
    """The file of one fit. Leaving its `with` block saves it, even on Ctrl-C or an error."""

    def __init__(self, path: archive.FilePath, identity: Identity):
        self._path, self._identity, self._due = path, identity, 0.0
        self._is_shared = identity.problem.devices.spans_processes
        self._writes = not self._is_shared or jax.process_index() == 0
        self._unsaved: tuple[Solver, PyTree, Monitor, archive.Header, Vector | None] | None = None
        self._steps_found, self.refusal = -1, functools.partial(identity.refusal, path)

    def __exit__(self, error: object, *_: object) -> None:
        self._save()
        if error is None and self._is_shared:
            agree(())  # Wait for the writer, so that every process returns to a whole file.

    def resume(
        self, solvers: Sequence[Solver], start: Vector, monitor: Monitor
    ) -> tuple[Solver, PyTree] | None:
        """The solver that was running and its state, if there is a file. `monitor` is restored."""
        saved = self._read(solvers, start, monitor) if os.path.exists(self._path) else None
        if self._is_shared and not agree(monitor.history):
            raise ValueError(
                f"The processes found different files at {self._path}. Put the checkpoint on "
                "storage that all of them can read."
            )
        if self._writes:
            archive.remove_partial_files(self._path)
        return saved

    def _read(
        self, solvers: Sequence[Solver], start: Vector, monitor: Monitor
    ) -> tuple[Solver, PyTree]:
        identity, parameters = self._identity, self._identity.problem.parameters
        fresh = {solver.name: solver.init(start) for solver in solvers}
        like = {"start": parameters.floats, "best": start}
        for solver in solvers:
            like |= solver.saved(fresh[solver.name])

        def expect(header: archive.Header) -> archive.Shapes:
            identity.check_inputs(header, self._path)
            shapes = {"history": (header["monitor"]["steps"],)}
            for group, entries in header["trees"].items():
                if group in _VECTORS:
                    shapes |= {f"{group}/{n}": tuple(e["shape"]) for n, e in enumerate(entries)}
                else:
                    owner = "another optimiser" if group == "optimizer" else "another model"
                    refusal = functools.partial(self.refusal, owner)
                    shapes |= archive.shapes_like(entries, like[group], group, refusal)
            return shapes

        header, arrays = archive.read(self._path, "checkpoint", expect)
        self._upgrade(header, arrays)
        parts = header["notes"] | {
            group: archive.unpack(entries, arrays, like[group], group)
            for group, entries in header["trees"].items()
        }
        identity.check_objective(header, parts["start"], self._place(parts), self._path)
        solver = next((each for each in solvers if each.name == parts.get("solver")), solvers[-1])
        state, monitor.best = fresh[solver.name], parts.get("best")
        for name in _RECORD:
            setattr(monitor, name, header["monitor"][name])
        monitor.held_out_history = list(map(tuple, header["monitor"].get("held_out_history", ())))
        monitor.record(arrays["history"].tolist())
        self._steps_found = monitor.steps
        own = {name: parts[name] for name in solver.saved(state) if name in parts}
        return solver, solver.restored(state, own, monitor.steps)

    def _place(self, parts: dict[str, PyTree]) -> Vector:
        """Where a default solver or an optimiser has got to."""
        parameters = self._identity.problem.parameters
        return parts["at"] if "at" in parts else parameters.ravel(parts["floats"])

    def _upgrade(self, header: archive.Header, arrays: dict[str, np.ndarray]) -> None:
        """Bring an early checkpoint of format 1 into today's form."""
        trees, parameters = header["trees"], self._identity.problem.parameters
        if trees.pop("memory", None) or "pairs" in trees:
            header["notes"]["solver"] = "L-BFGS"
        fixed = header.get("fixed_state", 0 if header.get("frees_state", True) else 1)
        if not (was_trained := parameters.kinds_of_state > fixed).any():
            return
        # It trained a network's state too, so its vectors are longer and its objective is another.
        was_free = was_trained | ~parameters.is_frozen
        for group in {"at", "best"} & trees.keys():
            if len(vector := arrays[f"{group}/0"]) == was_free.sum():
                arrays[f"{group}/0"] = vector[~was_trained[was_free]]
        trees.pop("pairs", None)
        header["parts"] = {}
        warn(
            f"{self._path} is from a fit that also trained a network's state. It goes on from the "
            "saved parameters, with the state as it was given."
        )

    def offer(self, solver: Solver, state: PyTree, monitor: Monitor) -> None:
        """Note a state from which the fit could go on, and save it if a save is due."""
        if monitor.steps <= self._steps_found:
            return  # There is nothing new, so a finished checkpoint needs no right to write.
        # The monitor may have moved on by the time of the save.
        record = {name: getattr(monitor, name) for name in ("steps", *_RECORD)}
        record["num_checks"] = len(monitor.held_out_history)
        self._unsaved = solver, solver.saved(state), monitor, record, monitor.best
        if time.monotonic() >= self._due:
            self._save()

    def _save(self) -> None:
        if self._unsaved is None or not self._writes:
            return
        (solver, parts, monitor, record, best), began = self._unsaved, time.monotonic()
        parameters = self._identity.problem.parameters
        checks, trees = monitor.held_out_history[: record["num_checks"]], {}
        notes: archive.Header = {"solver": solver.name}
        arrays = {"history": np.array(monitor.history[: record["steps"]])}
        for group, tree in {"start": parameters.floats, "best": best, **parts}.items():
            if isinstance(tree, bool | int | float):
                notes[group] = tree
            elif tree is not None:
                trees[group], packed = archive.pack(tree, group)
                arrays |= packed
        header = self._identity.header(self._place(parts))
        header |= {"trees": trees, "notes": notes, "monitor": record | {"held_out_history": checks}}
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
