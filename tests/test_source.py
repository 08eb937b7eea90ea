"""Models from paths, bytes and protos, and the limits of external data."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import trtweave as tw
from support import models
from trtweave.errors import ModelError
from trtweave.source import ModelSource

FEEDS = {"x": np.ones(4, np.float32)}


def with_external(folder, location, **fields):
    model = models.scale()
    weight = model.graph.initializer[0]
    weight.ClearField("raw_data")
    weight.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, **fields}.items():
        weight.external_data.add(key=key, value=value)
    folder.mkdir(exist_ok=True)
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    return folder / "m.onnx"


def test_every_form_runs_and_has_one_digest(tmp_path):
    model = models.scale()
    path = models.save(model, tmp_path / "mod\N{LATIN SMALL LETTER E WITH GRAVE}le 1.onnx")
    forms = [model, path, str(path), path.read_bytes(), bytearray(path.read_bytes())]
    assert len({ModelSource(form).digest for form in forms}) == 1
    assert all(tw.load(form, backend="cpu").run(FEEDS)["y"].sum() == 8 for form in forms)
    assert tw.load(path, backend="cpu").report.name == path.stem
    assert tw.load(model, backend="cpu", name="mine").report.name == "mine"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"ftrt\0\0\0", "raw_engine=True"),
        (b"PK\3\4", "PyTorch checkpoint"),
        (b"\n<!DOCTYPE html>", "web page"),
        (onnx.ModelProto(), "no outputs"),
        (models.conv().SerializeToString()[:-99], "damaged"),
    ],
    ids=["empty", "pointer", "engine", "checkpoint", "page", "blank", "cut"],
)
def test_what_is_no_model_is_named(content, message):
    with pytest.raises(ModelError, match=message):
        tw.load(content, backend="cpu")


def test_an_output_added_by_name_alone_gets_its_type():
    model = models.conv()
    model.graph.output.add(name="b")
    for form in (model, model.SerializeToString()):
        assert str(tw.load(form, backend="cpu").outputs[1]) == "b: float32[1, 8, 16, 16]"


def test_missing_paths_are_named(tmp_path):
    for path in (tmp_path / "absent.onnx", tmp_path, Path("~nobody-here/m.onnx"), Path("/dev/zero")):
        with pytest.raises(ModelError, match=path.name):
            tw.load(path)


def test_external_data_is_part_of_the_digest(tmp_path):
    path, digests = with_external(tmp_path, "w.bin"), set()
    for factor in (2, 3):
        np.float32([factor]).tofile(tmp_path / "w.bin")
        digests.add(ModelSource(path).digest)
        assert tw.load(path, backend="cpu").run(FEEDS)["y"][0] == factor
    assert len(digests) == 2
    with pytest.raises(ModelError, match="pass its path"):
        tw.load(path.read_bytes(), backend="cpu")


@pytest.mark.parametrize("location", ["../secret", "sub/../../secret", "{folder}/secret", "link", "a\0b"])
def test_external_data_cannot_leave_the_folder(tmp_path, location):
    np.float32([5]).tofile(tmp_path / "secret")
    path = with_external(tmp_path / "model", location.format(folder=tmp_path))
    (path.parent / "link").symlink_to(tmp_path / "secret")
    with pytest.raises(ModelError, match="leaves the folder"):
        tw.load(path, backend="cpu")


def test_a_hub_cache_of_links_loads(tmp_path):
    blob = with_external(tmp_path / "blobs", "m.data")
    np.float32([5]).tofile(tmp_path / "blobs" / "1234")
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot" / "m.onnx").symlink_to(blob)
    (tmp_path / "snapshot" / "m.data").symlink_to(tmp_path / "blobs" / "1234")
    assert tw.load(tmp_path / "snapshot" / "m.onnx", backend="cpu").run(FEEDS)["y"][0] == 5


@pytest.mark.parametrize("fields", [{"offset": "2"}, {"length": "8"}, {"offset": "-4"}])
def test_a_short_data_file_is_named(tmp_path, fields):
    np.float32([5]).tofile(tmp_path / "w.bin")
    with pytest.raises(ModelError, match=r"'w\.bin' .* does not hold the weight 'w'"):
        tw.load(with_external(tmp_path, "w.bin", **fields), backend="cpu")


@given(st.data())
def test_a_damaged_model_loads_or_raises_our_error(data):
    content = bytearray(models.scale().SerializeToString())
    content[data.draw(st.integers(0, len(content) - 1))] = data.draw(st.integers(0, 255))
    try:
        outcome = tw.load(content, backend="cpu").report.backend
    except tw.Error as error:
        outcome = str(error)
    assert outcome


@pytest.mark.parametrize("backend", ["cpu", pytest.param("tensorrt", marks=pytest.mark.rtx)])
def test_a_recursive_function_never_reaches_a_backend(backend):
    function = '<domain: "d", opset_import: ["d": 1]> F (a) => (b) { b = d.F(a) }'
    model = models.parse(f"g (float[4] x) => (float[4] y) {{ y = d.F(x) }} {function}", domains=["d"])
    for form in (model, model.SerializeToString()):
        with pytest.raises(ModelError, match="call themselves"):
            tw.build(form, backend=backend)


@pytest.mark.parametrize("size", [100, 2**21])
def test_hashing_ahead_gives_the_same_digest(size):
    content = np.random.default_rng(0).bytes(size)
    early = ModelSource(content)
    early.start_hashing()
    assert early.file_digest == ModelSource(content).file_digest != ModelSource(content[1:]).file_digest
