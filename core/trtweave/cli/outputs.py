"""Checking the files that a command will write, before its long work."""

import os
from collections.abc import Iterable
from pathlib import Path

from trtweave.config import named_files, resolve
from trtweave.errors import ModelError, OptionError
from trtweave.files import refuse_replacing
from trtweave.options import Options
from trtweave.source import ModelSource


def check_outputs(
    outputs: Iterable[Path | None],
    options: Options,
    model: Path | None,
    data: Iterable[str | None] = (),
    *,
    makes_folders: bool = False,
) -> None:
    """Refuse a path that cannot be written, is named twice, or is read by the command."""
    paths = [path for path in outputs if path]
    for path in paths:
        _check_writable(path, makes_folders)
    if len(set(map(os.path.realpath, paths))) < len(paths):
        raise OptionError(f"Two outputs would both be written to {str(paths[0])!r}.")
    existing = list(filter(os.path.isfile, paths))
    if not existing:
        return
    inputs = [*named_files(resolve(options)), *filter(None, data), *_model_files(model)]
    for path in existing:
        refuse_replacing(path, inputs)


def _check_writable(path: Path, makes_folders: bool) -> None:
    folder = path.absolute().parent
    if makes_folders:
        folder = next(filter(os.path.exists, path.absolute().parents))
    if path.is_dir():
        raise OptionError(f"{str(path)!r} is a folder. Give the path of a file.")
    if not folder.is_dir():
        raise OptionError(f"Cannot write {str(path)!r}: name a file in a folder that exists.")
    if not os.access(path if path.exists() else folder, os.W_OK):
        raise OptionError(f"Cannot write {str(path)!r}: it, or its folder, is read-only.")


def _model_files(model: Path | None) -> list[str]:
    if model is None or not model.is_file():  # A pipe can be read only once.
        return []
    try:
        return list(map(str, ModelSource(model).paths))
    except ModelError:  # A bundle or an engine.
        return [str(model)]
