"""Writing a file whole or not at all, with the permissions of the one that it replaces."""

import errno
import os
import re
import secrets
import shutil
import stat
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

if sys.platform != "win32":
    import fcntl

StrPath = str | os.PathLike[str]
_SUFFIX = ".widegauss.tmp"
_LONGEST_STEM = 50  # characters, so that a temporary name stays within 255 bytes


def keep_permissions(old: Path, new: Path) -> None:
    """Gives `new` the owner, group, mode and access lists of `old`, if that exists."""
    try:
        was = old.stat()
    except FileNotFoundError:
        return
    if sys.platform != "win32":
        for owner, group in ((was.st_uid, -1), (-1, was.st_gid)):
            with suppress(OSError):  # only root gives a file away, and only a member to a group
                os.chown(new, owner, group)
    with suppress(PermissionError):  # from a file system that has no modes
        shutil.copystat(old, new)
        if new.stat().st_gid != was.st_gid:  # another group must not get the rights of that one
            new.chmod(stat.S_IMODE(was.st_mode) & ~stat.S_IRWXG)
    os.utime(new)


def _lock(descriptor: int, *, wait: bool) -> bool:
    """Whether it got the lock, which ends with the process. Some file systems have none."""
    if sys.platform != "win32":
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            return True
    return False


def remove_abandoned(path: Path) -> None:
    """The temporary files in the folder of `path` that no live process has locked."""
    earlier_form = re.compile(rf"\.{re.escape(path.name)}\.[0-9a-f]{{8}}\.tmp")  # up to 0.4
    for left in path.parent.glob(".*.tmp"):
        if left.name.endswith(_SUFFIX) or earlier_form.fullmatch(left.name):
            with suppress(OSError), left.open("r+b") as file:
                if _lock(file.fileno(), wait=False):
                    left.unlink()


@contextmanager
def _temporary_beside(path: Path) -> Iterator[Path]:
    """A new hidden file, which is locked until it is removed."""
    mode = 0o600 if path.exists() else 0o666
    with ExitStack() as cleanup:
        while True:
            name = f".{path.name[:_LONGEST_STEM]}.{secrets.token_hex(8)}{_SUFFIX}"
            temporary = path.with_name(name)
            cleanup.callback(temporary.unlink, missing_ok=True)
            descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
            if _lock(descriptor, wait=True):
                cleanup.callback(os.close, descriptor)
            else:  # Windows cannot rename an open file
                os.close(descriptor)
            if temporary.exists():  # or another writer took it for abandoned before it was locked
                break
        yield temporary


def _rename_if_free(source: Path, path: Path) -> None:
    """Checks and renames in one step."""
    try:
        try:
            os.link(source, path)
        except OSError as error:
            if error.errno == errno.EEXIST:
                raise
            path.touch(exist_ok=False)  # with no hard links, the name is claimed first
            source.replace(path)
    except FileExistsError:
        raise FileExistsError(
            f"{path} was made by something else meanwhile, and has been left as it is: choose "
            "another --out, or pass --overwrite"
        ) from None


@contextmanager
def replacing(path: StrPath, *, overwrite: bool = True) -> Iterator[Path]:
    """Yields a file to write, which becomes `path` on success.

    After a crash or a full disk, `path` holds either all of it or what it held before. Without
    `overwrite`, it raises if `path` exists by then.
    """
    path = Path(path)
    if not path.parent.is_dir():
        raise FileNotFoundError(f"{path} cannot be written: there is no folder {path.parent}")
    remove_abandoned(path)
    with _temporary_beside(path) as temporary:
        yield temporary
        with temporary.open("ab") as file:
            os.fsync(file.fileno())
        if not overwrite:
            _rename_if_free(temporary, path)
            return
        if path.is_file():
            keep_permissions(path, temporary)
        temporary.replace(path)


def write_atomically(path: StrPath, content: bytes, *, overwrite: bool = True) -> None:
    with replacing(path, overwrite=overwrite) as temporary:
        temporary.write_bytes(content)
