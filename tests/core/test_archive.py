"""A file is replaced in one step, and keeps its mode."""

import errno
import os
import shutil

import numpy as np
import pytest

from jaxscore._core import archive

has_modes = pytest.mark.skipif(os.name != "posix", reason="Only POSIX files have modes.")


def save(path, value=1.0):
    archive.write(path, "result", {"note": "kept"}, {"values": np.full(3, value)})


def load(path):
    header, arrays = archive.read(path, "result", lambda _: {"values": (3,)})
    assert header["note"] == "kept"
    return arrays["values"].tolist()


def refuse(*_, **__):
    raise OSError(errno.EIO, "The disk refuses")


@pytest.mark.parametrize(
    "name", ["fit", "a" * 255, "语" * 85, "[*]"], ids=["short", "long", "long in bytes", "pattern"]
)
def test_a_file_is_replaced_and_nothing_else_is_left(tmp_path, name):
    save(tmp_path / name)
    save(tmp_path / name, 2.0)
    assert load(tmp_path / name) == [2, 2, 2]
    assert os.listdir(tmp_path) == [name]


@pytest.mark.parametrize("call", ["fsync", "replace"])
def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch, call):
    save(path := tmp_path / "fit")
    monkeypatch.setattr(os, call, refuse)
    with pytest.raises(OSError, match="The disk refuses"):
        save(path, 2.0)
    assert load(path) == [1, 1, 1]
    assert os.listdir(tmp_path) == ["fit"]


@has_modes
@pytest.mark.parametrize("mode", [0o600, 0o666, 0o444], ids=oct)
def test_a_file_keeps_its_mode(tmp_path, mode):
    save(path := tmp_path / "fit")
    (tmp_path / "plain").touch()
    assert path.stat().st_mode == (tmp_path / "plain").stat().st_mode
    path.chmod(mode)
    save(path)
    assert path.stat().st_mode & 0o777 == mode


@has_modes
def test_a_private_file_stays_private_where_chmod_is_refused(tmp_path, monkeypatch):
    (path := tmp_path / "fit").touch(0o600)
    monkeypatch.setattr(os, "chmod", refuse)
    save(path)
    assert path.stat().st_mode & 0o777 == 0o600


@has_modes
def test_a_link_still_leads_to_the_file(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "fit")
    save(tmp_path / "link")
    assert (tmp_path / "link").is_symlink() and load(tmp_path / "fit") == [1, 1, 1]


def test_only_a_file_s_own_interrupted_writes_are_cleared_up(tmp_path, monkeypatch):
    (left := tmp_path / "left").mkdir()
    names = ["a" * 200 + end for end in "12"]
    monkeypatch.setattr(os, "replace", lambda partial, _: shutil.copy(partial, left))
    for name in names:
        save(tmp_path / name)
    for name, remaining in zip(names, (1, 0), strict=True):
        archive.remove_partial_files(left / name)
        assert len(os.listdir(left)) == remaining


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="make the folder"):
        save(tmp_path / "missing" / "fit")


def test_an_altered_file_is_refused(tmp_path):
    save(path := tmp_path / "fit")
    path.write_bytes(path.read_bytes()[:-1] + b"x")
    with pytest.raises(ValueError, match="checksum is wrong"):
        load(path)
