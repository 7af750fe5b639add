"""Whole files on a local disk. tests/privacy/test_ledger_stores.py has the object stores."""

import errno
import os

import pytest

from dppca_spark import files
from dppca_spark.errors import InputError


def failing(number):
    def call(*_):
        raise OSError(number, os.strerror(number))

    return call


@pytest.mark.parametrize("name", ["a.json.gz", "a b%20#?.json", "é=1.json"])
def test_every_spelling_of_a_path_finds_the_bytes_as_they_were_written(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    files.check_writable(name, overwrite=False)
    files.write_whole(name, b"bytes", overwrite=False)
    uri = (tmp_path / name).as_uri()
    for spelling in (
        tmp_path / name,
        f"~/{name}",
        uri,
        uri.replace("///", "/"),
        uri.replace("///", "//localhost/"),
    ):
        assert files.read_bytes(spelling) == b"bytes"
    assert os.listdir() == [name]


@pytest.mark.parametrize(
    "path", ["", "a\0b", 3, "dbfs:/a", "file://host/a", "absent/a", ".", "new/", "pipe", "old"]
)
def test_checking_and_writing_refuse_the_same_paths(tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    os.mkfifo("pipe")
    (tmp_path / "old").write_text("old")
    with pytest.raises(InputError):
        files.check_writable(path, overwrite=False)
    with pytest.raises(InputError):
        files.write_whole(path, b"new", overwrite=False)
    assert sorted(os.listdir()) == ["old", "pipe"] and (tmp_path / "old").read_text() == "old"


@pytest.mark.parametrize("call", ["fsync", "replace"])
def test_a_full_disk_leaves_the_old_file_whole(tmp_path, monkeypatch, call):
    (tmp_path / "old").write_text("old")
    monkeypatch.setattr(os, call, failing(errno.ENOSPC))
    with pytest.raises(InputError, match="No space"):
        files.write_whole(tmp_path / "old", b"new", overwrite=True)
    assert [one.read_text() for one in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("renames", [True, False])
def test_a_file_that_appears_meanwhile_is_not_replaced_even_on_a_mount_without_rename(
    tmp_path, monkeypatch, renames
):
    for call in () if renames else ("link", "replace", "chmod"):
        monkeypatch.setattr(os, call, failing(errno.ENOSYS))
    with pytest.raises(InputError, match="overwrite"), files.draft(tmp_path / "a", overwrite=False) as file:
        file.write(b"ours")
        files.write_whole(tmp_path / "a", b"theirs", overwrite=False)
    assert [one.read_text() for one in tmp_path.iterdir()] == ["theirs"]


def test_a_replaced_file_keeps_its_mode_and_its_links(tmp_path):
    (tmp_path / "old").touch(0o600)
    (tmp_path / "link").symlink_to("old")
    files.write_whole(tmp_path / "link", b"new", overwrite=True)
    assert (tmp_path / "old").read_bytes() == b"new" and (tmp_path / "old").stat().st_mode & 0o777 == 0o600


def test_a_large_file_is_read_only_if_it_may_be_a_release(tmp_path):
    filling = b" " * (17 << 20)
    (tmp_path / "table").write_bytes(filling)
    (tmp_path / "release").write_bytes(b'{"format_version": 4' + filling)
    assert files.read_bytes(tmp_path / "release").endswith(filling)
    for name, most in (("table", None), ("release", 100), ("absent", None), (".", None)):
        with pytest.raises(InputError):
            files.read_bytes(tmp_path / name, most)
