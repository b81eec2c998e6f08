"""Test and benchmark on a CUDA machine, with its own packages and no network.

    ci/gpu.sh --prepare    where there is a network: fill wheels/, to be taken along
    ci/gpu.sh FOLDER       on the card: write FOLDER/report.md, a step at a time
    ci/gpu.sh --rehearse   the same steps, small, on the emulator and on stand-ins

The steps that matter most run first, and a summary is printed last. It needs only the
standard library, and exits with 1 if any step failed. A rehearsal also needs g++, and a
network the first time.
"""

import argparse
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

from gpu_steps import GRACE, Report, Step

ROOT = Path(__file__).resolve().parents[1]
WHEELS = ROOT / "wheels"
# With all that they need, but for NumPy, safetensors, PyYAML, torch and Triton, which are
# compiled.
PURE = (
    "array-api-compat", "narwhals", "threadpoolctl", "tqdm",
    "pytest", "iniconfig", "pluggy", "packaging", "pygments", "pytest-xdist", "execnet",
    "dask", "click", "cloudpickle", "fsspec", "locket", "partd", "toolz",
    "importlib-metadata", "zipp", "flashlib",
)  # fmt: skip
SHOWN = (
    "numpy", "torch", "cupy", "jax", "triton", "cuml", "flashlib", "dask",
    "array-api-compat",
)  # fmt: skip
HEADLINE = "tall", "half", "tf32"
BENCHMARKS = (
    "stream", "half_stream", "stack", "svd", "narrow", "spectra", "wide", "square",
    "embeddings", "torch_routes", "cupy_routes", "jax_routes",
)  # fmt: skip
# Each library's backend on a card, and in a rehearsal.
LIBRARIES = {
    "torch": ("torch-cuda", "torch-as-h100"),
    "CuPy": ("cupy", "cupy"),
    "JAX": ("jax-cuda", "jax-portable"),
}
CONSUMERS = {
    "torch": ("torch-cuda-consumer", "torch-as-rtx"),
    "CuPy": ("cupy-consumer", "cupy-consumer"),
}
CONSUMER_TESTS = (
    "tests/test_backends/test_consumer_cards.py",
    "tests/test_solvers/test_estimates.py",
)
# A spread of the tests takes one in this many, on a card and in a rehearsal.
SPREAD = 8, 60
# How the time is shared: a benchmark counts as 1, or as `HEADLINE_SHARE`.
HEADLINE_SHARE, SPREAD_SHARE, OTHERS_SHARE = 2.5, 9, 3


def prepare() -> None:
    shutil.rmtree(WHEELS, ignore_errors=True)
    pure = "--only-binary=:all:", "--platform=any", "--python-version=3.11", "--no-deps"
    download = sys.executable, "-m", "pip", "download", "-q", *pure, "-d", WHEELS, *PURE
    subprocess.run(download, check=True)
    example = [sys.executable, ROOT / "docs/examples/embeddings.py"]
    example += "--save", WHEELS / "embeddings.npy"
    if "transformers" not in _installed():
        print("Without transformers there are no embeddings, so the card skips them.")
    elif subprocess.call(example, env=_with(ROOT / "src")):
        print("No embeddings were made, so the card will skip that step.")


def _with(*folders: Path) -> dict[str, str]:
    paths = [*map(str, folders), os.environ.get("PYTHONPATH")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def _installed() -> dict[str, str]:
    return {
        d.name.lower().replace("_", "-"): d.version for d in metadata.distributions()
    }


def unpack_missing(site: Path) -> None:
    """Put the source, and the wheels that this machine lacks, on every step's path."""
    have = _installed()
    for wheel in WHEELS.glob("*.whl"):
        if wheel.name.split("-")[0].lower().replace("_", "-") not in have:
            zipfile.ZipFile(wheel).extractall(site)
    sys.path.append(str(site))
    os.environ.update(_with(ROOT / "src", site))


def emulate_cupy() -> None:
    """Make `import cupy` give every step the real CuPy, on an emulated H100."""
    from emulator import build, settings

    folder = build.build("cupy")
    os.environ.update(settings.environment(folder, "cupy", "h100"))
    sys.path.append(str(folder / "site"))  # so that the report gives its version


def describe(rehearse: bool) -> str:
    card = "none: a rehearsal on the CPU, whose times mean nothing"
    if not rehearse:
        fields = "name,memory.total,driver_version"
        card = subprocess.getoutput(
            f"nvidia-smi --query-gpu={fields} --format=csv,noheader"
        )
    found = sorted(f"{n} {v}" for n, v in _installed().items() if n.startswith(SHOWN))
    return f"Card: {card}\n\nPython {platform.python_version()}; {', '.join(found)}"


def benchmark(case: str, rehearse: bool) -> Step:
    arguments = ["ci/benchmarks/gpu.py", case, *["--rehearse"] * rehearse]
    return Step(f"Benchmark {case}", arguments, is_headline=case in HEADLINE)


def pytest_step(
    title: str, backend: str, *options: str, may_stop: bool = False
) -> Step:
    arguments = ["-m", "pytest", "-q", "-rfE", "--tb=short", "-p", "no:cacheprovider"]
    arguments += ["--backends", backend, "-m", "per_backend", *options]
    return Step(title, arguments, is_test=True, may_stop=may_stop)


def stages(rehearse: bool) -> list[tuple[float, list[Step]]]:
    """Return groups of steps that run at the same time, each with its share of the time."""
    installed, cores = _installed(), os.cpu_count() or 1
    can_share = cores > 7 and "pytest-xdist" in installed
    workers = ["-n", str(min(4, cores // 5))] * can_share
    one_in = ["--one-in", str(SPREAD[rehearse])]
    usual = ["tests", "-k", "not test_one_rank and not test_dask", *workers, *one_in]

    spread = [
        pytest_step(
            f"Consumer methods in {name}",
            backends[rehearse],
            *CONSUMER_TESTS,
            *workers,
            *(["--one-in", "20"] if rehearse else []),
        )
        for name, backends in CONSUMERS.items()
    ]
    others = []
    for name, backends in LIBRARIES.items():
        backend = backends[rehearse]
        title = f"A spread of the tests of {name}"
        spread.append(pytest_step(title, backend, *usual, may_stop=not rehearse))
        title = f"The other tests of {name}"
        others.append(pytest_step(title, backend, *usual, "--others", may_stop=True))
    backend = "torch-cpu" if rehearse else "torch-cuda"
    spread.append(
        pytest_step("NCCL, a group of one", backend, "tests", "-k", "test_one_rank")
    )
    if "dask" in installed:
        spread.append(
            pytest_step("Dask over CuPy chunks", "cupy", "tests", "-k", "test_dask")
        )
    return [
        *((HEADLINE_SHARE, [benchmark(case, rehearse)]) for case in HEADLINE),
        (SPREAD_SHARE, spread),
        *((1, [benchmark(case, rehearse)]) for case in BENCHMARKS),
        # They would take the emulator many minutes.
        *([] if rehearse else [(OTHERS_SHARE, others)]),
    ]


def run(
    report: Report, planned: list[tuple[float, list[Step]]], seconds: float
) -> None:
    deadline = time.monotonic() + seconds - GRACE
    for done, (share, steps) in enumerate(planned):
        # A benchmark may take twice its share of what is left. Tests could take any time.
        most = share if steps[0].is_test else 2 * share
        fraction = min(1, most / sum(each for each, _ in planned[done:]))
        end = time.monotonic() + (deadline - time.monotonic()) * fraction
        with ThreadPoolExecutor(min(len(steps), os.cpu_count() or 1)) as pool:
            list(pool.map(report.run, steps, [end] * len(steps)))


def chosen(
    planned: list[tuple[float, list[Step]]], words: list[str]
) -> list[tuple[float, list[Step]]]:
    def is_wanted(step: Step) -> bool:
        return not words or any(word.lower() in step.title.lower() for word in words)

    kept = ((share, list(filter(is_wanted, steps))) for share, steps in planned)
    return [(share, steps) for share, steps in kept if steps]


def main() -> int:
    raw = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        "ci/gpu.sh", description=__doc__, formatter_class=raw
    )
    parser.add_argument("folder", nargs="?", type=Path, default=ROOT / "build/gpu")
    parser.add_argument("--prepare", action="store_true")
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument(
        "--only", nargs="+", default=[], help="words of the steps' titles"
    )
    parser.add_argument("--seconds", type=float, default=560, help="for all the steps")
    options = parser.parse_args()
    if options.prepare:
        prepare()
        return 0
    # One library must not take the card's memory from the others.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    with tempfile.TemporaryDirectory() as site:
        unpack_missing(Path(site))
        if options.rehearse:
            emulate_cupy()
        if not (planned := chosen(stages(options.rehearse), options.only)):
            parser.error(f"no step's title has any of {options.only}")
        report = Report(options.folder, describe(options.rehearse))
        # The emulator's speed says nothing of a card's, so a rehearsal is given longer.
        run(report, planned, options.seconds * (4 if options.rehearse else 1))
    report.write(report.summary())
    return int(bool(report.failed))


if __name__ == "__main__":
    sys.exit(main())
