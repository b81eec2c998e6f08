"""Every task that CI or a contributor runs. `python ci/run.py -l` lists them."""

import os
import re
import shutil
import sys
import tempfile
from itertools import takewhile
from pathlib import Path

import nox
from nox.command import CommandFailed

nox.options.default_venv_backend = "venv"
nox.options.reuse_venv = "yes"
nox.options.error_on_missing_interpreters = True
nox.options.sessions = ["tests", "lint", "types"]

ROOT = Path(__file__).parent
PROJECT = nox.project.load_toml("pyproject.toml")
CPU_BACKENDS = "numpy,torch-cpu,jax,strict-device,strict-no-float64"
# Each target of ci/emulate.py, with its backend and the cards that it runs on by default.
EMULATED = {
    "cupy": ("cupy", ("h100", "rtx", "t4")),
    "torch": ("torch-cuda", ("h100", "rtx", "t4")),
    "oldest-cupy": ("cupy", ("rtx",)),
}
WORKERS = "-n", "auto", "--dist", "loadgroup"
# pytest's workers already fill the cores.
ONE_THREAD = {"OMP_NUM_THREADS": "1"}


def requirements(*groups: str) -> tuple[str, ...]:
    return nox.project.dependency_groups(PROJECT, *groups)


def prepare(session: nox.Session, *groups: str) -> None:
    session.install("-e", ".", *requirements(*groups))


def pytest(session: nox.Session, *options: str) -> None:
    session.run("pytest", *WORKERS, *options, *session.posargs, env=ONE_THREAD)


@nox.session
def tests(session: nox.Session) -> None:
    """Run the suite on every CPU backend; `-- --cov` also checks branch coverage."""
    prepare(session, "test", "torch", "backends", "ecosystem")
    pytest(session, "--require", CPU_BACKENDS)


@nox.session
def emulated(session: nox.Session) -> None:
    """Run real CuPy and CUDA torch on emulated cards; `-- cupy torch:t4` picks some."""
    prepare(session, "test", "emulated")
    picked = list(takewhile(lambda w: w.partition(":")[0] in EMULATED, session.posargs))
    options, failed = session.posargs[len(picked) :], []
    for target, _, one_card in (word.partition(":") for word in picked or EMULATED):
        backend, cards = EMULATED[target]
        for card in [one_card] if one_card else cards:
            command = "python", "ci/emulate.py", target, card, "-m", "pytest", *WORKERS
            tests = "--backends", backend, "-m", "per_backend"
            try:
                session.run(*command, *tests, *options, env=ONE_THREAD)
            except CommandFailed:  # the other runs show whether the card matters
                failed.append(f"{target}:{card}")
    if failed:
        session.error(f"failed on {', '.join(failed)}")


@nox.session
def dpnp(session: nox.Session) -> None:
    """Run the suite and the embeddings example on dpnp's OpenCL device (Linux, 3 GB)."""
    prepare(session, "test", "dpnp", "models", "torch")
    lib = Path(session.virtualenv.location, "lib")
    session.env.update(
        OCL_ICD_FILENAMES=f"{lib}/libintelocl.so", LD_LIBRARY_PATH=str(lib)
    )
    pytest(session, "--backends", "dpnp", "-k", "dpnp")
    session.run("python", "docs/examples/embeddings.py", "--on", "dpnp")


@nox.session
def patched(session: nox.Session) -> None:
    """Run scanpy, pyod and skl2onnx with and without `anypca.sklearn.patch`."""
    prepare(session, "test", "patched")
    session.run("pytest", "--backends", "numpy", "tests/patched/test_libraries.py")


@nox.session
def numpy_only(session: nox.Session) -> None:
    """Run the suite with nothing but the required dependencies."""
    prepare(session, "test")
    pytest(session)


@nox.session(python=["3.12", "3.13"])
def pythons(session: nox.Session) -> None:
    """Run the suite on other Pythons, with all but torch."""
    prepare(session, "test", "backends", "ecosystem")
    pytest(session)


@nox.session(reuse_venv=False)
def lowest(session: nox.Session) -> None:
    """Run the suite on the oldest release of each dependency that needs no GPU."""
    project, extras = PROJECT["project"], PROJECT["project"]["optional-dependencies"]
    bounds = list(project["dependencies"])
    for extra in ("torch", "dask", "plot", "sklearn"):
        bounds += extras[extra]
    pins = [bound.replace(">=", "==") for bound in bounds]
    pins += "scipy==1.14.1", "pandas==2.2.3"  # of that scikit-learn's time
    pins += ["pyparsing==3.1.4"]  # a later one warns when that matplotlib is imported
    session.install("-e", ".", *pins, "pyarrow", *requirements("test"))
    # Without this, that scikit-learn's checks cannot be imported.
    session.env["SCIPY_ARRAY_API"] = "1"
    pytest(session, "--require", "torch-cpu")


@nox.session
def stress(session: nox.Session) -> None:
    """Run every test on every backend, the property tests at 100 times their size."""
    prepare(session, "test", "torch", "backends")
    pytest(session, "--scale", "100")


@nox.session
def mutants(session: nox.Session) -> None:
    """Break each promise on purpose, and check that the suite notices."""
    prepare(session, "test", "torch", "backends", "ecosystem")
    session.run("python", "ci/mutants.py", *session.posargs, env=ONE_THREAD)


@nox.session
def lint(session: nox.Session) -> None:
    """Check style, the docstrings and the API page, and that imports point one way."""
    prepare(session, "lint")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("lint-imports", "--no-cache")
    session.run("python", "ci/docstrings.py", *session.posargs)


@nox.session
def types(session: nox.Session) -> None:
    """Check the source and the emulator with strict mypy, and user code with pyright."""
    prepare(session, "types", "torch")
    session.run("mypy")
    session.run("pyright")


@nox.session(reuse_venv=False)
@nox.parametrize("source", ["wheel", "sdist", "git"], ids=["wheel", "sdist", "git"])
def install(session: nox.Session, source: str) -> None:
    """Install into an empty environment elsewhere, and run the README's example."""
    example = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    with tempfile.TemporaryDirectory() as folder:
        target = f"git+{ROOT.as_uri()}"
        if source != "git":
            session.install("build")
            session.run(
                "python", "-m", "build", f"--{source}", "-o", folder, silent=True
            )
            target = str(next(Path(folder).iterdir()))
        with session.chdir(folder):
            session.run("python", "-m", "venv", "empty")
            scripts = "Scripts" if os.name == "nt" else "bin"
            python = str(Path(folder, "empty", scripts, "python"))
            session.run(python, "-m", "pip", "install", "-q", target, external=True)
            session.run(python, "-W", "error", "-c", example[0], external=True)


@nox.session
def docs(session: nox.Session) -> None:
    """Build the manual into build/docs, with warnings as errors."""
    session.install(*requirements("docs"))
    shutil.rmtree("build/docs", ignore_errors=True)
    session.run("sphinx-build", "-q", "-W", "docs", "build/docs")


@nox.session
def pictures(session: nox.Session) -> None:
    """Run the manual's code, and keep the pictures that it saves."""
    prepare(session, "test", "demo", "torch")
    with tempfile.TemporaryDirectory() as folder:
        session.run("pytest", "tests/test_docs.py::test_page", f"--basetemp={folder}")
        for picture in Path(folder).glob("*/*.png"):
            shutil.copy(picture, "docs/pictures")


@nox.session
def demo(session: nox.Session) -> None:
    """Run the examples that need no torch; pictures go to build/demo."""
    prepare(session, "demo")
    scripts = "breast_cancer", "digits", "fertility"
    for script in (*scripts, *["larger_than_memory"] * (sys.platform == "linux")):
        session.run("python", f"docs/examples/{script}.py", *session.posargs)


@nox.session
def models(session: nox.Session) -> None:
    """Run the examples in torch; most download models from Hugging Face."""
    prepare(session, "models", "torch")
    for script in ("embeddings", "patches", "training"):
        session.run("python", f"docs/examples/{script}.py", *session.posargs)
    for recipe in (
        "compress_embeddings",
        "ablate_layers",
        "init_lora",
        "anomaly_scores",
        "zca_images",
        "compress_model",
        "key_value_cache",
        "padim",
        "steering",
    ):
        session.run("python", f"docs/examples/{recipe}.py")


@nox.session
def bench(session: nox.Session) -> None:
    """Time anypca beside its peers; `-- fit stream` picks suites."""
    prepare(session, "bench", "models", "torch")
    session.run("python", "ci/benchmarks", *session.posargs)
