"""A model as the user gave it: a path, bytes or a proto."""

from __future__ import annotations

import errno
import mmap
import os
import re
import stat
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from blake3 import blake3

from trtweave.errors import ModelError

if TYPE_CHECKING:
    from collections.abc import Sequence
    from concurrent.futures import Future

    import onnx

    from trtweave.graph import Graph

Model: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto"

MAX_MODEL_SIZE = 2**31 - 1
_PARALLEL_HASH = 2**20


def digest(data: bytes | memoryview) -> str:
    """The BLAKE3 digest that names content everywhere in trtweave."""
    return blake3(data, max_threads=blake3.AUTO if len(data) > _PARALLEL_HASH else 1).hexdigest()


def map_file(path: Path) -> memoryview:
    """A file's content, read-only and without a copy."""
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        if stat.S_ISCHR(status.st_mode):
            raise OSError(errno.EINVAL, "Is a device")
        empty = status.st_size == 0
        return memoryview(file.read() if empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def _infer_output_types(model: onnx.ModelProto) -> bool:
    """Graph editors often add an output by name alone. Returns whether any got a type."""
    import onnx

    untyped = [value for value in model.graph.output if not value.type.WhichOneof("value")]
    if not untyped:
        return False
    with suppress(ValueError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        inferred = onnx.shape_inference.infer_shapes(model).graph
        types = {
            value.name: value.type
            for value in (*inferred.output, *inferred.value_info)
            if value.type.ByteSize()
        }
        for value in untyped:
            value.type.CopyFrom(types.get(value.name, value.type))
    return True


class ModelSource:
    """Gives a model's digest without importing `onnx`, and its graph on demand.

    `data` is the file's content: an ONNX model, a bundle or a raw engine. `path` is None for bytes and protos.
    """

    def __init__(self, model: Model) -> None:
        self.path: Path | None = None
        self._proto: onnx.ModelProto | None = None
        self._serialized: bytes | None = None
        self._hashing: Future[str] | None = None
        if isinstance(model, str | os.PathLike):
            self.path = Path(os.path.expanduser(model)).absolute()
            self.data = self._map(self.path, "the model")
        elif isinstance(model, bytes | bytearray | memoryview):
            self.data = memoryview(bytes(model))
        elif type(model).__name__ == "ModelProto":
            self.data = memoryview(b"")
            self._adopt(model)
        else:
            raise ModelError(f"A model is a path, bytes or an onnx.ModelProto, not {type(model).__name__}.")

    def _adopt(self, model: onnx.ModelProto) -> None:
        from trtweave.graph import Graph
        from trtweave.graph.inlining import refuse_runaway_functions

        if not model.graph.output:
            raise ModelError("The model has no outputs.")
        refuse_runaway_functions(model)
        self._refuse_external(model)
        model = Graph(model).whole()
        _infer_output_types(model)
        self.graph = Graph.of(model)
        self.data = memoryview(self.graph.serialize())
        self.external_files = tuple(self.graph.files)

    @staticmethod
    def _map(path: Path, what: str) -> memoryview:
        try:
            return map_file(path)
        except (OSError, ValueError) as error:
            raise ModelError(
                f"Cannot read {what} {str(path)!r}: {getattr(error, 'strerror', error)}."
            ) from None

    @property
    def label(self) -> str:
        return repr(str(self.path)) if self.path else "the model"

    def start_hashing(self) -> None:
        """Work out a large file's `file_digest` on another thread, while the caller imports a backend."""
        if len(self.data) > _PARALLEL_HASH:
            from concurrent.futures import ThreadPoolExecutor

            pool = ThreadPoolExecutor(1, "trtweave-hash")
            self._hashing = pool.submit(digest, self.data)
            pool.shutdown(wait=False)

    @cached_property
    def file_digest(self) -> str:
        """Of the main file alone."""
        return self._hashing.result() if self._hashing else digest(self.data)

    @cached_property
    def external_files(self) -> tuple[str, ...]:
        """The locations of the model's external data. Assign it from an index to avoid importing `onnx`."""
        from trtweave.graph.container import external_location, external_tensors

        return tuple(sorted({external_location(tensor) for tensor in external_tensors(self._parse())}))

    @property
    def paths(self) -> list[Path]:
        """The model's file and those of its external data."""
        if self.path is None:
            return []
        # Every reference to external data holds this word, and a search is far quicker than a parse.
        may_refer = "external_files" in vars(self) or re.search(b"location", self.data)
        return [self.path, *(self.path.parent / each for each in (self.external_files if may_refer else ()))]

    @cached_property
    def digest(self) -> str:
        """Of the main file and all its external data."""
        return self._combine(self.file_digest, self.external_files)

    def _combine(self, main: str, locations: Sequence[str]) -> str:
        if not locations:
            return main
        return digest(" ".join([main, *(digest(self._external(each)) for each in locations)]).encode())

    def has_changed(self) -> bool:
        """Whether the files were rewritten since `digest` was taken, so a build may not match it."""
        if self.path is None:
            return False
        try:
            return self._combine(digest(map_file(self.path)), self.external_files) != self.digest
        except (OSError, ModelError):
            return True

    @cached_property
    def graph(self) -> Graph:
        from trtweave.graph import Graph
        from trtweave.graph.inlining import refuse_runaway_functions

        model = self._parse()
        refuse_runaway_functions(model)
        if self.path is None:
            self._refuse_external(model)
        if _infer_output_types(model):
            self._serialized = None
        if self.path is None or not self.external_files:
            return Graph(model, serialized=self._serialized)
        return Graph.with_files(
            model, {at: self._external(at) for at in self.external_files}, self.path.parent
        )

    def _parse(self) -> onnx.ModelProto:
        import onnx
        from google.protobuf.message import DecodeError

        if self._proto is None:
            if len(self.data) > MAX_MODEL_SIZE:
                raise ModelError(
                    f"Cannot read {self.label}: an ONNX file holds at most 2 GiB. Use external data."
                )
            self._serialized = self.data.obj if isinstance(self.data.obj, bytes) else bytes(self.data)
            try:
                model = onnx.ModelProto.FromString(self._serialized)
            except DecodeError:
                model = None
            if model is None or not model.graph.output:
                raise ModelError(f"Cannot read {self.label}: {self._diagnose()}")
            self._proto = model
        return self._proto

    def _diagnose(self) -> str:
        if not self.data:
            return "it is empty."
        start = bytes(self.data[:32])
        if start.startswith(b"version https://git-lfs."):
            return "it is a Git LFS pointer. Run `git lfs pull`."
        if start.startswith((b"ptrt", b"ftrt")) or (
            self.path and self.path.suffix in (".engine", ".plan", ".trt")
        ):
            return "it looks like a TensorRT engine, which is executable code. If you trust it, pass raw_engine=True."
        if start.startswith((b"PK\3\4", b"\x80\2")):
            return "it is an archive or a PyTorch checkpoint. Export the model to ONNX first."
        if start.lstrip().lower().startswith((b"<!doctype", b"<html")):
            return "it is a web page. Download the raw file."
        return "it is not an ONNX model or a trtweave bundle, or it is damaged."

    @staticmethod
    def _refuse_external(model: onnx.ModelProto) -> None:
        from trtweave.graph.container import external_location, external_tensors

        for tensor in external_tensors(model):
            raise ModelError(
                f"The model keeps weights in {external_location(tensor)!r}, so pass its path instead of its content."
            )

    def _external(self, location: str) -> memoryview:
        if self.path is None:
            return self.graph.files[location]
        file = self.path.parent / location
        # Hub caches link the model and its data into one folder of blobs, so that folder counts too.
        folders = self.path.parent.resolve(), self.path.resolve().parent
        if (
            "\0" in location
            or ".." in Path(location).parts
            or not any(map(file.resolve().is_relative_to, folders))
        ):
            raise ModelError(f"The external data path {location!r} leaves the folder of {self.label}.")
        if file.exists() and not file.is_file():
            raise ModelError(f"The external data path {location!r} of {self.label} is not a file.")
        return self._map(file, "the model's data file")
