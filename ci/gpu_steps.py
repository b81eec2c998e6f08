"""Run the steps of `ci/gpu.sh`, and report on them as they end."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# Seconds for an interrupted step to end. With xdist, pytest needs about 15 of them to stop
# its workers and name the tests that have failed.
GRACE = 20
# Characters of a step's output in the report, and of each part of the summary. Together the
# parts stay under 10,000, in case only the end of the output is kept.
_OUTPUT, _MACHINE, _TABLES, _STEPS, _FAILURES = 20_000, 500, 4_800, 1_900, 2_500
_LINE = 160


@dataclass(frozen=True)
class Step:
    title: str
    arguments: list[str]  # for Python
    is_test: bool = False
    is_headline: bool = False  # its tables are repeated in the summary
    may_stop: bool = (
        False  # running out of time is no failure, if some tests have passed
    )


@dataclass(frozen=True)
class Outcome:
    step: Step
    ending: str
    seconds: float
    output: str

    @property
    def failures(self) -> list[str]:
        """The lines that name a failed test or contender."""
        return re.findall(r"^(?:FAILED|ERROR) .*", self.output, re.MULTILINE)

    @property
    def has_failed(self) -> bool:
        if self.step.may_stop and self.ending == "ran out of time":
            return bool(self.failures) or " passed" not in self.output[-_LINE:]
        return self.ending != "passed"

    def __str__(self) -> str:
        return f"{self.step.title}: {self.ending} in {self.seconds:.0f} s"


class Report:
    """`report.md`, which is also printed. Each step is added as soon as it ends."""

    def __init__(self, folder: Path, machine: str) -> None:
        # A shell starts a background job with Ctrl-C ignored. The steps would inherit that,
        # and could not be interrupted.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        folder.mkdir(parents=True, exist_ok=True)
        self.path, self.machine = folder / "report.md", machine
        self.outcomes: list[Outcome] = []
        self.path.write_text("")
        self.write(f"# anypca on a GPU\n\n{machine}")

    @property
    def failed(self) -> list[str]:
        return [each.step.title for each in self.outcomes if each.has_failed]

    def write(self, text: str) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(text + "\n")
        print(text, flush=True)

    def run(self, step: Step, deadline: float) -> None:
        """Run a step until it ends, or until `time.monotonic()` reaches the deadline."""
        outcome = _outcome(step, deadline)
        self.outcomes.append(outcome)
        output = outcome.output[-_OUTPUT:]
        body = f"```\n{output}\n```" if step.is_test else output
        self.write(f"\n## {outcome}\n\n{body}")

    def summary(self) -> str:
        """Return the headline tables, how each step ended, and the failures."""
        tables, steps, failures = [], [], []
        for each in self.outcomes:
            if each.step.is_headline:
                tables += re.findall(r"^(?:###|\|).*", each.output, re.MULTILINE)
            counts = re.findall(
                r"\d+ (?:passed|failed|errors?)\b", each.output[-_LINE:]
            )
            steps.append(f"- {each}" + f" ({', '.join(counts)})" * bool(counts))
            where = "" if each.step.is_test else f"{each.step.title}: "
            failures += (f"- {where}{line}" for line in each.failures)
            if each.has_failed and not each.failures and each.output:  # it crashed
                failures.append(f"- {each.step.title}: {each.output.splitlines()[-1]}")
        parts = [
            "\n## Summary",
            self.machine[:_MACHINE],
            _within(_TABLES, [f"\n{t}\n" if t[0] == "#" else t for t in tables]),
            _within(_STEPS, steps),
            _within(_FAILURES, failures),
            f"{len(self.failed)} of {len(self.outcomes)} steps failed.",
        ]
        return "\n\n".join(filter(None, parts))


def _within(size: int, lines: list[str]) -> str:
    """Join as many lines as fit in about `size` characters, and count the others."""
    kept: list[str] = []
    for line in lines:
        if (size := size - len(line[:_LINE]) - 1) < 0:
            kept.append(
                f"\n{len(lines) - len(kept)} more lines are in the full report."
            )
            break
        kept.append(line[:_LINE])
    return "\n".join(kept).strip()


def _outcome(step: Step, deadline: float) -> Outcome:
    """Run Python in a process of its own, so that no crash reaches another step."""
    if (start := time.monotonic()) >= deadline:
        return Outcome(step, "had no time", 0, "")
    # Tests run side by side, and already fill the cores.
    environment = os.environ | ({"OMP_NUM_THREADS": "1"} if step.is_test else {})
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as log:
        process = subprocess.Popen(
            [sys.executable, "-u", *step.arguments], cwd=ROOT, stdout=log, stderr=log,
            env=environment, start_new_session=True,
        )  # fmt: skip
        try:
            code = process.wait(deadline - start)
            ending = f"failed ({code})" if code else "passed"
        except subprocess.TimeoutExpired:
            ending = "ran out of time"
            _stop(process)
        log.seek(0)
        return Outcome(step, ending, time.monotonic() - start, log.read().strip())


def _stop(process: subprocess.Popen) -> None:
    """Interrupt the whole group, as Ctrl-C would, so that pytest prints what it found."""
    with suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(process.pid, signal.SIGINT)
        process.wait(GRACE)
    with suppress(
        ProcessLookupError
    ):  # a worker that is left would hold on to the card
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
