"""ci/gpu.sh makes the most of a short time on a card, whatever fails or hangs."""

import importlib
import math
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

CI = Path(__file__).parents[1] / "ci"


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.syspath_prepend(CI)
    return importlib.import_module("gpu")


@pytest.fixture
def report(gpu, tmp_path):
    return gpu.Report(tmp_path / "new", "Card: none")


@pytest.fixture
def harness(monkeypatch):
    monkeypatch.syspath_prepend(CI / "benchmarks")
    harness = importlib.import_module("harness")
    for name, value in {"PAUSE": 0, "SAMPLE_SECONDS": 0, "_failed": []}.items():
        monkeypatch.setattr(harness, name, value)
    return harness


def after(seconds):
    return time.monotonic() + seconds


def test_a_bad_step_stops_no_other(gpu, report):
    crash = "import os; print('so far'); os._exit(3)"
    report.run(gpu.Step("Crash", ["-c", crash]), after(60))
    assert "Crash: failed (3)" in report.path.read_text()  # before the run has ended
    hang = ["-c", "import time; time.sleep(60)"]
    report.run(gpu.Step("Hang", hang), after(0.5))
    report.run(gpu.Step("Silent", hang, may_stop=True), after(0.5))
    report.run(gpu.Step("Late", hang), after(-1))
    report.run(gpu.Step("Fine", ["-c", "print('| 1 |')"]), after(60))
    text = report.path.read_text()
    assert all(
        part in text for part in ("so far", "Hang: ran out", "Fine: passed", "| 1 |")
    )
    assert report.failed == ["Crash", "Hang", "Silent", "Late"]
    assert "- Crash: so far" in report.summary()


@pytest.mark.parametrize("passes", [False, True])
def test_tests_that_run_out_of_time_still_name_their_failures(
    gpu, report, tmp_path, monkeypatch, passes
):
    started = tmp_path / "started"
    (tmp_path / "test_slow.py").write_text(
        "import pathlib, time\n"
        "def test_fine(): pass\n"
        f"def test_other(): assert {passes}\n"
        f"def test_hang(): time.sleep(1); pathlib.Path({str(started)!r}).touch()"
        "; time.sleep(600)\n"
    )

    class Impatient(gpu.subprocess.Popen):
        """Runs out of time once the last test has started, however slow the machine."""

        def wait(self, timeout=None):
            if timeout == math.inf:
                while not started.exists() and self.poll() is None:
                    time.sleep(0.1)
                timeout = 0
            return super().wait(timeout)

    monkeypatch.setattr(gpu.subprocess, "Popen", Impatient)
    monkeypatch.delenv("PYTEST_PLUGINS", raising=False)
    arguments = [
        "-m",
        "pytest",
        "-q",
        "-rfE",
        "-n",
        "1",
        str(tmp_path / "test_slow.py"),
    ]
    report.run(gpu.Step("Tests", arguments, is_test=True, may_stop=True), math.inf)
    assert report.failed == ([] if passes else ["Tests"])
    assert "ran out of time" in report.summary()
    assert ("test_slow.py::test_other" in report.summary()) != passes


def test_the_summary_is_short_and_has_the_headline(gpu, report):
    table = "print('### Tall'); print('| anypca | 12 |\\n' * 5000)"
    failures = "for i in range(5000): print(f'FAILED test_{i} - ' + 'x' * 300)"
    report.run(gpu.Step("First", ["-c", table], is_headline=True), after(60))
    report.run(gpu.Step("Minor", ["-c", "print('| other | 3 |')"]), after(60))
    report.run(gpu.Step("Tests", ["-c", f"{failures}\nexit(1)"]), after(60))
    for number in range(100):
        report.run(gpu.Step(f"Step {number} " * 9, []), after(-1))
    report.machine *= 1000
    summary = report.summary()
    assert len(summary) < 10_000
    assert all(part in summary for part in ("### Tall", "| anypca | 12 |", "test_0 "))
    assert "| other" not in summary


def test_the_steps_that_matter_most_come_first(gpu):
    stages = [[step.title for step in steps] for _, steps in gpu.stages(rehearse=False)]
    assert stages[:3] == [[f"Benchmark {case}"] for case in ("tall", "half", "tf32")]
    assert {"Consumer methods in torch", "A spread of the tests of JAX"} <= {*stages[3]}
    assert "The other tests of torch" in stages[-1]


def test_steps_that_all_hang_end_within_the_limit(gpu, monkeypatch):
    now, limits = [0.0], []

    def hang(step, deadline):
        limits.append(deadline - now[0])
        now[0] = max(now[0], deadline + gpu.GRACE * (deadline > now[0]))

    monkeypatch.setattr(gpu, "time", SimpleNamespace(monotonic=lambda: now[0]))
    planned = [(share, steps[:1]) for share, steps in gpu.stages(rehearse=False)]
    gpu.run(SimpleNamespace(run=hang), planned, 560)
    assert now[0] <= 560
    assert min(limits[:4]) > 45


def test_a_failing_peer_hides_no_other(harness, capsys):
    contenders = {"peer": lambda: 1 / 0, "anypca": lambda: 0.25}
    results = harness.race("Title", contenders, float, memory=lambda _: 0)
    assert list(results) == ["anypca"]
    assert "FAILED peer: ZeroDivisionError" in capsys.readouterr().out
    assert harness.failures() is None
    assert harness.failures(everyone=True) == "Failed: peer"


def test_an_error_beyond_the_promise_fails_a_benchmark(harness):
    errors = {"peer": 0.1, "anypca": 1e-5, "anypca, off": 2e-4, "anypca, NaN": math.nan}
    contenders = {name: error.__float__ for name, error in errors.items()}
    results = harness.race("Title", contenders, float, memory=lambda _: 0, promise=1e-4)
    assert list(results) == list(errors)  # their figures are still shown
    assert harness.failures(everyone=True) == "Failed: anypca, off; anypca, NaN"


@pytest.mark.parametrize(("starts_cold", "seconds"), [(False, 9), (True, 2)])
def test_a_cold_first_call_is_not_the_time(harness, monkeypatch, starts_cold, seconds):
    now = [0.0]

    def call():
        now[0] += 2 if now[0] else 9

    clock = SimpleNamespace(perf_counter=lambda: now[0], sleep=lambda _: None)
    monkeypatch.setattr(harness, "time", clock)
    results = harness.measure(
        {"anypca": call}, float, memory=lambda _: 0, starts_cold=starts_cold
    )
    assert results["anypca"].seconds == seconds
