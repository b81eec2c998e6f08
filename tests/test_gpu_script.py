"""ci/gpu.sh reports a step that fails or hangs, and a peer that does, and goes on."""

import runpy
from pathlib import Path

CI = Path(__file__).parents[1] / "ci"


def test_a_bad_step_stops_no_other(tmp_path):
    report = runpy.run_path(str(CI / "gpu.py"))["Report"](tmp_path / "new")
    report.step(
        "Crash", ["-c", "import os; print('so far'); os._exit(3)"], 60, table=False
    )
    assert "Crash: failed (3)" in report.path.read_text()  # before the run has ended
    report.step("Hang", ["-c", "import time; time.sleep(60)"], 0.5, table=False)
    report.step("Fine", ["-c", "print('| 1 |')"], 60, table=True)
    text = report.path.read_text()
    assert all(
        part in text for part in ("so far", "Hang: ran out", "Fine: passed", "| 1 |")
    )
    assert report.failed == ["Crash", "Hang"]


def test_a_failing_peer_hides_no_other(capsys):
    harness = runpy.run_path(str(CI / "benchmarks/harness.py"))
    harness["race"].__globals__.update(PAUSE=0, SAMPLE_SECONDS=0)
    contenders = {"peer": lambda: 1 / 0, "anypca": lambda: 0.25}
    assert list(harness["race"]("Title", contenders, float, memory=lambda _: 0)) == [
        "anypca"
    ]
    assert "peer failed. ZeroDivisionError" in capsys.readouterr().out
    assert harness["failures"]() is None
    assert harness["failures"](everyone=True) == "Failed: peer"
