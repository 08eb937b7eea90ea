"""A built model that is not running."""

from __future__ import annotations

import os
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from trtweave.cache.bundle import is_bundle, write_bundle
from trtweave.config import named_files
from trtweave.errors import CacheError, CipherError, OptionError
from trtweave.files import refuse_replacing, write_atomically

if TYPE_CHECKING:
    from collections.abc import Iterator

    from trtweave.job import Job
    from trtweave.manifest import Artifact
    from trtweave.report import Report


class Engine:
    """Made by `trtweave.build`. `sealed` says that `save` encrypts, and that no plain plan is given out."""

    def __init__(self, job: Job, artifact: Artifact, report: Report) -> None:
        self.artifact = artifact
        self.manifest = artifact.manifest
        self.report = report
        self.options = job.options
        self._keyring = job.keyring
        self.sealed = self._keyring.cipher is not None
        self._inputs = set(map(os.path.realpath, _model_files(job) + named_files(job.options)))

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write a bundle, which `trtweave.load` opens without the ONNX model. A key seals it."""
        with self._writing(path) as target:
            write_bundle(target, self.artifact, self._keyring)
        return target

    @property
    def plan(self) -> memoryview:
        """The plain TensorRT plan, for other tools."""
        if self.sealed:
            raise CipherError(
                "Encryption is on, so no plain engine is exported. Build without a key for that."
            )
        backends = [part.backend for part in self.manifest.parts]
        if len(backends) != 1 or "plan" not in self.artifact.blobs[0]:
            raise OptionError(
                f"A plain engine needs the whole model on TensorRT, not on {', '.join(backends)}. "
                "Pass backend='tensorrt' without fallback, or save a bundle."
            )
        return memoryview(self.artifact.blobs[0]["plan"]).toreadonly()

    def save_plan(self, path: str | os.PathLike[str]) -> Path:
        """Write the plain `.engine` file that trtexec and Triton load. It has no manifest and no checksum."""
        plan = self.plan
        with self._writing(path) as target, write_atomically(target) as file:
            file.write(plan)
        return target

    @contextmanager
    def _writing(self, path: str | os.PathLike[str]) -> Iterator[Path]:
        target = Path(path).expanduser()
        refuse_replacing(target, self._inputs)
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            yield target
        except OSError as error:
            raise CacheError(f"Cannot write {str(target)!r}: {error.strerror or error}.") from None

    def __repr__(self) -> str:
        report = self.report
        return f"<Engine {report.name!r}: {report.backend}, {report.precision}{', sealed' * self.sealed}>"


def _model_files(job: Job) -> list[str]:
    """The ONNX file and its external data. A bundle may replace itself, to change its key."""
    is_built = job.options.raw_engine or is_bundle(job.source.data)
    return [] if is_built else list(map(str, job.source.paths))
