"""Writing a file so that it is either whole or unchanged, and replaces no input."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from trtweave.errors import OptionError

PARTIAL_SUFFIX = ".partial"
_MAX_STEM_BYTES = 100


def refuse_replacing(target: Path, inputs: Iterable[str]) -> None:
    """Raise if `target` is one of the `inputs`, under any name. Those that do not exist are skipped."""
    if os.path.isfile(target) and any(map(target.samefile, filter(os.path.exists, inputs))):
        raise OptionError(f"Writing {str(target)!r} would replace an input. Choose another path.")


@contextmanager
def write_atomically(path: str | os.PathLike[str], mode: int | None = None) -> Iterator[BinaryIO]:
    """Yields a file that replaces `path` once the block ends without an error.

    Without a `mode`, it is open to no one who could not open the file that it replaces.
    """
    target = Path(path).resolve()
    if target.exists() and not target.is_file():  # A device or a pipe is written to, never replaced.
        with target.open("wb") as file:
            yield file
        return
    if mode is None:
        mode = target.stat().st_mode & 0o666 if target.exists() else 0o666
    stem = os.fsencode(target.name)[:_MAX_STEM_BYTES].decode(errors="ignore")
    partial = target.with_name(f".{stem}.{os.urandom(6).hex()}{PARTIAL_SUFFIX}")
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        if error.errno and error.filename in (None, str(partial)):
            error.filename = os.fspath(path)
        raise
    finally:
        partial.unlink(missing_ok=True)
