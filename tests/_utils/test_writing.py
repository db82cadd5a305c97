"""Writing a file loses no other file, and opens none to other users."""

import errno
import os
import signal
from unittest import mock

import pytest

from widegauss._utils.writing import replacing, write_atomically


def mode(path):
    return path.stat().st_mode & 0o777


@pytest.mark.parametrize("permissions", [0o600, 0o664, 0o400])
def test_a_replaced_file_keeps_its_mode_and_is_private_until_then(permissions, tmp_path):
    (path := tmp_path / "model").write_text("old")
    path.chmod(permissions), os.utime(path, (0, 0))
    with replacing(path) as temporary:
        assert mode(temporary) == 0o600
        temporary.write_text("new")
    assert (mode(path), path.read_text()) == (permissions, "new") and path.stat().st_mtime > 0


def test_a_new_file_has_the_usual_mode_whatever_the_length_of_its_name(tmp_path):
    (tmp_path / "usual").touch()
    write_atomically(path := tmp_path / ("é" * 125), b"")
    assert mode(path) == mode(tmp_path / "usual")


@pytest.mark.parametrize("hard_links", [True, False])
def test_without_overwrite_only_a_free_name_is_taken(hard_links, tmp_path):
    link = os.link if hard_links else mock.Mock(side_effect=OSError(errno.EPERM, "no links"))
    with mock.patch.object(os, "link", link):
        write_atomically(tmp_path / "free", b"ours", overwrite=False)
        with pytest.raises(FileExistsError), replacing(tmp_path / "taken", overwrite=False):
            (tmp_path / "taken").write_bytes(b"theirs")
    found = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    assert found == {"free": b"ours", "taken": b"theirs"}


def test_the_next_write_removes_what_a_killed_one_left_and_nothing_else(tmp_path):
    if (child := os.fork()) == 0:
        try:
            with replacing(tmp_path / "killed"):
                signal.raise_signal(signal.SIGKILL)
        finally:
            os._exit(1)
    os.waitpid(child, 0)
    (left,) = tmp_path.iterdir()
    assert left.name.startswith(".killed")
    (tmp_path / ".next.0123abcd.tmp").touch()  # as release 0.4 named them
    (tmp_path / ".next.mine.tmp").touch()
    with replacing(tmp_path / "live") as live:
        write_atomically(tmp_path / "next", b"")
        assert sorted(os.listdir(tmp_path)) == [live.name, ".next.mine.tmp", "next"]
