"""Saving engines, and loading them without the model."""

import shutil
from pathlib import Path

import attrs
import numpy as np
import onnx
import pytest

import trtweave as tw
from support import caching, models
from support.caching import factor
from trtweave.cache import admin
from trtweave.errors import CacheError, CipherError, InputError, ModelError, OptionError
from trtweave.source import digest

STORED = Path(__file__).parent / "stored"


@pytest.mark.parametrize("key", [None, "env:KEY"])
def test_a_bundle_runs_without_the_model(model, key):
    engine = tw.build(model, backend="cpu", key=key)
    path = engine.save("new/folder/bundle")
    model.unlink()
    assert engine.sealed == bool(key)
    for source in (path, path.read_bytes()):
        session = tw.load(source, key=key, build="never")
        assert (factor(session), session.report.name, session.manifest) == (2, "model", engine.manifest)


def test_a_session_does_not_depend_on_its_bundle_file(model):
    path = tw.build(model, backend="cpu").save("model.twb")
    engine = tw.build(path)
    path.write_bytes(b"")
    assert factor(tw.load(engine.save("copy.twb"))) == 2


def test_the_manifest_records_what_shaped_the_engine(tmp_path, options):
    model = models.save(models.conv(batch="n"), tmp_path / "conv.onnx")
    built = tw.build(model, **options, shapes={"x": "1..4x3x16x16"}, precision="fp32")
    manifest = tw.build(built.save("conv.twb")).manifest
    assert manifest == built.manifest
    assert (manifest.model.digest, manifest.trtweave) == (digest(model.read_bytes()), tw.__version__)
    assert (manifest.fields["precision"], manifest.profiles[0]["x"].max[0]) == ("fp32", 4)
    assert manifest.parts[0].environment == built.report.environment


def test_a_bundle_keeps_its_shape_ranges():
    path = tw.build(models.scale(2, "n"), backend="cpu", shapes={"x": "1..4"}).save("model.twb")
    with pytest.raises(InputError, match=r"1\.\.4"):
        tw.load(path).run({"x": np.ones(5, np.float32)})


def test_weights_kept_apart_from_the_graph_are_bundled(monkeypatch):
    monkeypatch.setattr("trtweave.graph.container.INLINE_LIMIT", 100)
    model, feeds = models.conv(channels=16), {"x": np.ones((1, 3, 16, 16), np.float32)}
    engine = tw.build(model, backend="cpu", key="env:KEY")
    assert len(engine.artifact.blobs[0]) > 1
    result = tw.load(engine.save("model.twb"), key="env:KEY").run(feeds)["y"]
    np.testing.assert_allclose(result, models.reference(model, feeds)["y"], atol=1e-5)


@pytest.mark.parametrize(
    ("sealing", "opening", "message"),
    [
        (None, "env:KEY", "not sealed"),
        ("env:KEY", None, "Set the option key"),
        ("env:KEY", "env:OTHER", "Wrong key"),
    ],
)
def test_a_bundle_and_the_key_must_agree(model, options, sealing, opening, message):
    path = tw.build(model, **options, key=sealing).save("model.twb")
    with pytest.raises(CipherError, match=message):
        tw.load(path, key=opening)


def test_a_bundle_changes_its_key_in_place(model):
    path = tw.build(model, backend="cpu", key="env:KEY").save("model.twb")
    tw.build(path, key=["env:OTHER", "env:KEY"]).save(path)
    assert factor(tw.load(path, key="env:OTHER")) == 2


@pytest.mark.rtx
@pytest.mark.parametrize("field", ["version", "gpu", "platform"])
def test_a_mismatch_with_this_machine_is_named(model, field):
    engine = tw.build(model, backend="tensorrt")
    (part,) = engine.manifest.parts
    part = attrs.evolve(part, environment=attrs.evolve(part.environment, **{field: "another"}))
    engine.artifact = attrs.evolve(engine.artifact, manifest=attrs.evolve(engine.manifest, parts=(part,)))
    with pytest.raises(CacheError, match=f"its {field} is 'another'"):
        tw.build(engine.save("model.twb"))


@pytest.mark.rtx
def test_a_plain_engine_is_exported_but_not_loaded_unasked(model):
    engine = tw.build(model, backend="tensorrt")
    path = engine.save_plan("model.engine")
    assert path.read_bytes() == bytes(engine.artifact.blobs[0]["plan"])
    with pytest.raises(ModelError, match="raw_engine=True"):
        tw.build(path, backend="tensorrt")
    with pytest.raises(CipherError, match="no plain engine"):
        tw.build(model, backend="tensorrt", key="env:KEY").save_plan("sealed.engine")
    assert not Path("sealed.engine").exists()


def test_only_tensorrt_has_a_plain_engine(model):
    with pytest.raises(OptionError, match="not on cpu"):
        tw.build(model, backend="cpu").save_plan("model.engine")


def test_saving_never_replaces_the_model(model):
    onnx.save(models.scale(2), model, save_as_external_data=True, location="weights", size_threshold=0)
    engine, before = tw.build(model, backend="cpu"), caching.snapshot(model.parent)
    for path in before:
        with pytest.raises(OptionError, match="replace an input"):
            engine.save(path)
    with pytest.raises(CacheError, match="Cannot write"):
        engine.save(model.parent)
    assert caching.snapshot(model.parent) == before


def test_saving_never_replaces_the_key(model):
    Path("engine.key").write_text("ab" * 32)
    with pytest.raises(OptionError, match="replace an input"):
        tw.build(model, backend="cpu", key="file:engine.key").save("engine.key")
    assert Path("engine.key").read_text() == "ab" * 32


def test_a_cache_file_is_not_a_bundle(model, cache):
    tw.build(model, backend="cpu", cache=cache)
    for file in cache.iterdir():
        with pytest.raises(CacheError, match="it is a cache file"):
            tw.load(file)


@pytest.mark.parametrize(("name", "key"), [("plain.twb", None), ("sealed.twb", "env:KEY")])
def test_bundles_of_format_1_still_open(name, key):
    assert factor(tw.load(STORED / "1" / name, key=key)) == 2


def test_caches_of_format_1_still_open(cache):
    shutil.copytree(STORED / "1" / "cache", cache)
    assert [outcome.state for outcome in admin.verify(cache=cache, key="env:KEY")] == ["ok", "ok"]
