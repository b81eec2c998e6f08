"""The tests that the emulator cannot serve. This is a pytest plugin.

A fault in anypca never belongs here.
"""

import pytest

from . import settings

# For each library: a test's name, with or without its parameters, and the reason.
SKIPS: dict[str, dict[str, str]] = {
    "cupy": {},
    "torch": {
        "tests/test_torch/test_ranks.py::test_one_rank": "NCCL is not emulated",
        "tests/test_api/test_tracing.py::test_compile_breaks_its_graph_to_fit": (
            "between graphs, the compiler traces the emulator's own Python kernels"
        ),
    },
}


@pytest.hookimpl(tryfirst=True)  # before -k, -m and --one-in leave tests out
def pytest_collection_modifyitems(
    config: pytest.Config, items: list[pytest.Item]
) -> None:
    skips = SKIPS[settings.library()]
    unused = set(skips)
    for item in items:
        for name in skips.keys() & {item.nodeid, item.nodeid.partition("[")[0]}:
            item.add_marker(pytest.mark.skip(reason=f"emulator: {skips[name]}"))
            unused.discard(name)
    whole_suite = config.args in (config.getini("testpaths"), ["tests"])
    if unused and whole_suite and not config.getoption("lf", default=False):
        names = ", ".join(sorted(unused))
        raise pytest.UsageError(f"{__file__} names tests that do not exist: {names}")
