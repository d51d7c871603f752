"""The file format of results and checkpoints: a checksummed `.npz`, written atomically."""

import contextlib
import hashlib
import json
import math
import os
import secrets
import shutil
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from .parameters import leaf_name

VERSION = 1
_HEADER, _DIGEST_LENGTH = "header.json", 64

Header = dict[str, Any]
Arrays = dict[str, np.ndarray]
Shapes = dict[str, tuple[int, ...]]
FilePath = str | os.PathLike[str]


class Mismatch(ValueError):
    """The file is undamaged, but of another kind, version or model than was asked for."""


def write(path: FilePath, kind: str, header: Header, arrays: Mapping[str, np.ndarray]) -> None:
    """Write a temporary file and rename it to `path`, so that a failure leaves the old file."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save {path}: make the folder {target.parent} first.")
    partial = target.with_name(_partial_name(target, secrets.token_hex(4)))
    # A private file is private from its first byte, even where `chmod` is refused.
    mode = target.stat().st_mode & 0o666 | 0o600 if target.exists() else 0o666
    partial.touch(mode, exist_ok=False)
    try:
        with open(partial, "r+b") as file:
            with zipfile.ZipFile(file, "w") as archive:
                identity = {"format": "jaxscore", "version": VERSION, "kind": kind}
                archive.writestr(zipfile.ZipInfo(_HEADER), json.dumps(identity | header))
                for name, array in arrays.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.lib.format.write_array(member, np.asarray(array), allow_pickle=False)
                archive.comment = bytes(_DIGEST_LENGTH)
            file.write(_digest(file))
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(OSError):  # There is no earlier file, or the mount has no modes.
            shutil.copymode(target, partial)
        os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)


def _partial_name(target: Path, token: str) -> str:
    # The target's own name may already be as long as a name can be.
    return f".{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]}.{token}.partial"


def remove_partial_files(path: FilePath) -> None:
    """Clear up after a process that was killed while it wrote `path`, if the folder allows."""
    target = Path(path).resolve()
    for partial in target.parent.glob(_partial_name(target, "*")):
        with contextlib.suppress(OSError):
            partial.unlink()


def read(path: FilePath, kind: str, expect: Callable[[Header], Shapes]) -> tuple[Header, Arrays]:
    """The header and arrays of a file, if its arrays have the shapes that `expect` gives."""
    with open(path, "rb") as file, _damage_reported(path), zipfile.ZipFile(file) as archive:
        members, length = archive.infolist(), os.fstat(file.fileno()).st_size
        if sum(member.file_size for member in members) > length:
            raise ValueError("it declares arrays larger than itself")
        header = json.loads(archive.read(_HEADER))
        _check_identity(header, path, kind)
        declared = {m.filename[:-4]: _shape(archive, m) for m in members if m.filename != _HEADER}
        expected = expect(header)
        for name in sorted({*declared, *expected}):
            if declared.get(name) != expected.get(name):
                raise ValueError(
                    f"it declares shape {declared.get(name)} for `{name}`, where the model has "
                    f"{expected.get(name)}"
                )
        if _digest(file) != file.read():
            raise ValueError("its checksum is wrong")
        arrays = {}
        for name in declared:
            with archive.open(f"{name}.npy") as member:
                arrays[name] = np.lib.format.read_array(member, allow_pickle=False)
    return header, arrays


@contextlib.contextmanager
def _damage_reported(path: FilePath) -> Iterator[None]:
    try:
        yield
    except (Mismatch, MemoryError):
        raise
    except Exception as error:  # zipfile, json and NumPy each fail in many ways on bad bytes.
        raise ValueError(
            f"{path} is damaged (truncated or altered), or is not a jaxscore file: {error}. "
            "Restore it from a copy, or fit again with another path."
        ) from error


def _check_identity(header: Header, path: FilePath, kind: str) -> None:
    if header["format"] != "jaxscore" or header["version"] < 1:
        raise ValueError("its header names another format")
    if header["version"] > VERSION:
        raise Mismatch(
            f"{path} has format version {header['version']}, from a newer jaxscore. This one "
            f"reads up to version {VERSION}: upgrade it."
        )
    if header["kind"] != kind:
        raise Mismatch(
            f"{path} is a {header['kind']}, not a {kind}. Open a result with `FitResult.load`, "
            "and resume a checkpoint by calling `fit` again with `checkpoint=`. A predictor's "
            "state opens with `sequential.load`."
        )


def _shape(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> tuple[int, ...]:
    with archive.open(member) as file:
        np.lib.format.read_magic(file)
        shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        if math.prod(shape) * dtype.itemsize != member.file_size - file.tell():
            raise ValueError(f"`{member.filename}` declares shape {shape}, which is not its size")
    return shape


def _digest(file: IO[bytes]) -> bytes:
    """The hash of all but the file's last bytes, which hold it. The position is left there."""
    remaining, state = file.seek(0, os.SEEK_END) - _DIGEST_LENGTH, hashlib.sha256()
    file.seek(0)
    while remaining > 0 and (block := file.read(min(remaining, 2**20))):
        state.update(block)
        remaining -= len(block)
    file.seek(file.tell())
    return state.hexdigest().encode()


def pack(tree: PyTree, group: str) -> tuple[list[Header], Arrays]:
    """A description of each leaf for the header, and the arrays among them."""
    entries, arrays = [], {}
    for number, (path, leaf) in enumerate(jax.tree.leaves_with_path(tree)):
        entry: Header = {"path": leaf_name(path)}
        if not hasattr(leaf, "dtype") or isinstance(leaf, type):
            entries.append(entry | {"setting": _setting(leaf)})
            continue
        entry["shape"] = list(leaf.shape)
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            entry["key"], leaf = str(jax.random.key_impl(leaf)), jax.random.key_data(leaf)
        array = np.asarray(leaf)
        entries.append(entry | {"dtype": array.dtype.name})
        # `.npy` has no bfloat16 or other such types, so their bits are kept as integers.
        is_plain = array.dtype.isbuiltin != 2
        arrays[f"{group}/{number}"] = array if is_plain else array.view(f"u{array.itemsize}")
    return entries, arrays


def shapes_like(
    entries: list[Header], like: PyTree, group: str, refusal: Callable[[str], Mismatch]
) -> Shapes:
    """The shapes of the saved arrays if they fit `like`, and otherwise `refusal(why not)`."""
    leaves, shapes = jax.tree.leaves_with_path(like), {}
    saved, given = [entry["path"] for entry in entries], [leaf_name(path) for path, _ in leaves]
    if saved != given:
        names = (
            [name for name in a if name not in b][:6] or a[:6]
            for a, b in ((saved, given), (given, saved))
        )
        raise refusal("it has the leaves {} where this has {}".format(*names))
    for number, (entry, (_, leaf)) in enumerate(zip(entries, leaves, strict=True)):
        if "setting" in entry:
            ours, theirs = _setting(leaf), entry["setting"]
        else:
            shape = tuple(getattr(leaf, "shape", ()))
            ours, theirs = f"shape {shape}", f"shape {tuple(entry['shape'])}"
            if "key" in entry:
                shape += jax.eval_shape(jax.random.key_data, leaf).shape[len(shape) :]
            shapes[f"{group}/{number}"] = shape
        if ours != theirs:
            raise refusal(f"`{entry['path']}` has {theirs} there and {ours} here")
    return shapes


def unpack(entries: list[Header], arrays: Arrays, like: PyTree, group: str) -> PyTree:
    """The saved tree, as NumPy arrays and keys, with the settings of `like`."""
    leaves, tree = jax.tree.flatten(like)
    for number, entry in enumerate(entries):
        if "setting" not in entry:
            array = arrays[f"{group}/{number}"]
            array = array.astype(array.dtype.newbyteorder("=")).view(jnp.dtype(entry["dtype"]))
            if "key" in entry:
                array = jax.random.wrap_key_data(jnp.asarray(array), impl=entry["key"])
            leaves[number] = array
    return jax.tree.unflatten(tree, leaves)


def _setting(leaf: object) -> str:
    """A name for a leaf that cannot be saved, which is the same in every process."""
    if isinstance(leaf, bool | int | float | complex | str):
        return repr(leaf)
    return getattr(leaf, "__name__", type(leaf).__name__)
