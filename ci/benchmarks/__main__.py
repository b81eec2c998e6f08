"""Run benchmark suites and print Markdown tables: `python ci/benchmarks fit stream`."""

import argparse
import importlib
import os
import platform
import sys
from importlib import metadata

import harness

SUITES = (
    "routes",
    "real",
    "fit",
    "transform",
    "scaling",
    "stream",
    "large",
    "tables",
    "containers",
    "cluster",
    "deep",
    "models",
    "whole_model",
    "counts",
)
PACKAGES = (
    "numpy",
    "scipy",
    "scikit-learn",
    "scikit-learn-intelex",
    "torch",
    "faiss-cpu",
    "dask-ml",
)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}")
    parser.add_argument("--rounds", type=int, default=harness.ROUNDS)
    parser.add_argument("--only", nargs="+", default=[], help="words of some routes")
    arguments = parser.parse_args()
    harness.ROUNDS, harness.ONLY = arguments.rounds, arguments.only

    installed = {d.name: d.version for d in metadata.distributions()}
    versions = (f"{name} {installed[name]}" for name in PACKAGES if name in installed)
    print(f"{os.cpu_count()} cores, {platform.machine()}; {', '.join(versions)}")
    for suite in arguments.suites or SUITES:
        importlib.import_module(suite).main()
    sys.exit(harness.failures())
