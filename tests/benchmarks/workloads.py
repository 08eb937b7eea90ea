"""Time per call on a GPU for awkward workloads, beside the fastest peer: Polygraphy or ONNX Runtime."""

import itertools
from contextlib import ExitStack

import numpy as np

import trtweave as tw
from benchmarks import engines
from benchmarks.calls import open_peers
from benchmarks.harness import arguments, side_by_side, take_turns, verdict
from support import architectures, models
from trtweave.cuda.driver import get_device

GROUP = 32


def floats(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def changing_shapes():
    """MiniLM, with a batch size and a length that change on every call: 256 shapes in all."""
    sizes = np.random.default_rng(0).permutation([*itertools.product(range(1, 9), range(66, 129, 2))])
    batches = [dict.fromkeys(["input_ids", "attention_mask"], np.ones(size, np.int32)) for size in sizes]
    return architectures.minilm("batch", "length"), {"batch": "1..8", "length": "1..128"}, batches


def many_inputs():
    model = models.total(64, "32, 16")
    return model, None, [{each.name: floats(32, 16) for each in model.graph.input}]


def large_output():
    """1 MB in and 67 MB out."""
    text = "g (float[1, 16, 128, 128] x) => (float[1, 16, 1024, 1024] y) { y = Resize(x, , scales) }"
    return models.parse(text, scales=np.float32([1, 1, 8, 8])), None, [{"x": floats(1, 16, 128, 128)}]


def strided_input():
    """Images that lie in memory as NHWC."""
    text = "g (float[8, 3, 224, 224] x) => (float[8, 3, 1, 1] y) { y = GlobalAveragePool(x) }"
    return models.parse(text), None, [{"x": floats(8, 224, 224, 3).transpose(0, 3, 1, 2)}]


def small_model():
    return models.conv(), None, [{"x": floats(1, 3, 16, 16)}]


CASES = [changing_shapes, many_inputs, large_output, strided_input, small_model]


def prepare(case, stem):
    model, shapes, _ = case()
    precision = "fp16" if case is changing_shapes else "tf32"
    models.save(
        tw.convert(model, precision) if precision == "fp16" else model, stem.with_suffix(".peer.onnx")
    )
    engine = tw.build(model, backend="tensorrt", precision=precision, shapes=shapes, key=engines.KEY)
    engine.save(stem.with_suffix(".bundle"))


def measure(case, stem, stack):
    batches = case()[2]
    session, _, polygraphy, runtime = open_peers(stem, stack)
    on_cuda = stack.enter_context(tw.load(stem.with_suffix(".peer.onnx"), backend="cuda"))
    (expected,) = runtime.run(None, batches[0])
    for each in (session, on_cuda):
        (result,) = each.run(batches[0]).values()
        assert np.linalg.norm(result - expected) < 0.02 * np.linalg.norm(expected)

    def over_batches(call):
        rotating = itertools.cycle(batches)
        return lambda: call(next(rotating))

    def run_map(rotating=itertools.cycle(batches)):  # noqa: B008
        for _ in session.map(itertools.islice(rotating, GROUP)):
            pass

    # Polygraphy's result is its own buffer, which the next call overwrites. Ours is the caller's.
    peers = {
        "Polygraphy": polygraphy.infer,
        "Polygraphy, no input checks": lambda feeds: polygraphy.infer(feeds, check_inputs=False),
        "ONNX Runtime CUDA": lambda feeds: runtime.run(None, feeds),
    }
    calls = peers | {"run": session.run, "run, cuda backend": on_cuda.run}
    warm_up = 2 * len(batches) + 3  # Everyone has met each shape twice.
    times = take_turns({label: over_batches(call) for label, call in calls.items()}, warm_up=warm_up)
    grouped = take_turns({"map": run_map}, warm_up=8 * warm_up // GROUP + 1)  # So has each lane, mostly.
    times["map"] = tuple(time / GROUP for time in grouped["map"])
    print(f"{case.__name__}: milliseconds per call (median, p99)")
    for label, (median, worst) in times.items():
        print(f"  {label:<46}{median:8.3f} {worst:8.3f}")
    verdict("run against the fastest peer", min(times[peer][0] for peer in peers) / times["run"][0], 1)
    verdict(
        "cuda backend against ONNX Runtime", times["ONNX Runtime CUDA"][0] / times["run, cuda backend"][0], 1
    )


def main():
    given = arguments(__doc__)
    stems = {case: given.folder / case.__name__ for case in CASES}
    side_by_side(prepare, [each for each in stems.items() if not each[1].with_suffix(".bundle").exists()])
    for case, stem in () if given.prepare else stems.items():
        with get_device(0), ExitStack() as stack:
            measure(case, stem, stack)


if __name__ == "__main__":
    main()
