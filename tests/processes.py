"""Run a function of a test module where it has the process to itself."""

import os
import subprocess
import sys


def in_a_process(function, *args, check=True, **environment):
    """The arguments arrive as text."""
    path = function.__code__.co_filename
    call = f"runpy.run_path({path!r})[{function.__name__!r}](*sys.argv[1:])"
    command = [sys.executable, "-c", f"import runpy, sys; {call}", *map(str, args)]
    return subprocess.run(
        command, check=check, env=os.environ | environment, timeout=300
    )
