"""The one way from a model to an engine and a session."""

from __future__ import annotations

from typing import TYPE_CHECKING

import attrs

from trtweave import policy
from trtweave.assembly import Assembly, open_runner
from trtweave.cache import Obtained, is_bundle, obtain, read_bundle
from trtweave.engine import Engine
from trtweave.errors import CacheError, CipherError, OptionError
from trtweave.job import Job
from trtweave.layers.guard import LayerGuard
from trtweave.manifest import Artifact, Manifest
from trtweave.report import Report
from trtweave.session import Session
from trtweave.tactics.selection import Selection

if TYPE_CHECKING:
    from trtweave.options import Options
    from trtweave.source import Model


def open_session(model: Model, options: Options) -> Session:
    job = Job(model, options, to_run=True)
    obtained = _obtain(job)
    with job.steps.phase("open"):
        runner = open_runner(job, obtained.artifact, obtained.side_cache)
    return Session(job, obtained, runner)


def make_engine(model: Model, options: Options) -> Engine:
    job = Job(model, options, to_run=False)
    obtained = _obtain(job)
    return Engine(job, obtained.artifact, Report.of(job, obtained.artifact.manifest, obtained.status))


def _obtain(job: Job) -> Obtained:
    options, plugins = job.options, job.plugins
    prebuilt = options.raw_engine or is_bundle(job.source.data)
    if not prebuilt:
        job.source.start_hashing()
    backend = None if prebuilt else job.chosen.backend.name
    policy.enforce(plugins, policy.OptionsSubject(options, backend, plugins.loaded))
    layers = LayerGuard(job)
    if not prebuilt:
        with job.chosen.backend.working():
            layers.load_libraries(job.chosen.backend)
            assembly = Assembly(job, layers)
            if options.dump_subgraphs:
                from trtweave.dumping import dump_subgraphs

                dump_subgraphs(job, assembly, options.dump_subgraphs)
            obtained = obtain(job, assembly)
    elif options.raw_engine:
        obtained = _adopt_raw_engine(job, layers)
    else:
        obtained = read_bundle(job)
        _fit_bundle(job, obtained.artifact.manifest, layers)
    manifest = obtained.artifact.manifest
    with job.steps.phase("verify"):
        selection = Selection.of_prebuilt(job, manifest) if prebuilt else assembly.selection
        layers.check_manifest(manifest)
        policy.enforce(
            plugins,
            policy.ModelSubject(options, manifest.model, building=False),
            policy.ManifestSubject(options, manifest, obtained.status, obtained.sealed),
        )
        selection.finish(manifest, obtained.status)
    return obtained


def _fit_bundle(job: Job, manifest: Manifest, layers: LayerGuard) -> None:
    """Name any difference between a bundle and this machine, or the options, before it is deserialized."""
    options = job.options
    for option, built_with in (("backend", manifest.backend), ("precision", manifest.precision)):
        if not options.is_default(option) and getattr(options, option) != built_with:
            raise OptionError(
                f"{option}={getattr(options, option)!r}, but the bundle was built with {built_with!r}."
            )
    for part in manifest.parts:
        chosen = job.probe(part.backend)
        if reason := chosen.backend.mismatch(part, chosen.environment):
            raise CacheError(f"The bundle {job.source.label} cannot run here: {reason}. Build it again.")
    job.chosen = job.probe(manifest.backend)
    job.refuse_unhonoured(job.chosen.backend)
    layers.load_libraries(job.chosen.backend)


def _adopt_raw_engine(job: Job, layers: LayerGuard) -> Obtained:
    """An engine from another tool has no manifest, so it is judged before it is deserialized to describe it."""
    options = job.options
    if options.encrypted:
        raise CipherError("A key is set, so an unsealed engine file is refused.")
    chosen = job.chosen = job.probe("tensorrt" if options.backend == "auto" else options.backend)
    manifest = Manifest.of_raw_engine(job.name, job.source.file_digest, chosen.backend.name)
    layers.check_raw_engine()
    policy.enforce(job.plugins, policy.ManifestSubject(options, manifest, "raw", sealed=False))
    layers.load_libraries(chosen.backend)
    built = chosen.backend.adopt(job.source.data, options, chosen.environment)
    part = built.part
    facts = attrs.evolve(manifest.model, inputs=part.inputs, outputs=part.outputs)
    manifest = attrs.evolve(manifest, model=facts, parts=(part,), profiles=part.profiles)
    return Obtained(Artifact(manifest, (built.blobs,)), "raw")
