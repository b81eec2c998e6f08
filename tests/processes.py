"""Run a function of a test module where it has the process to itself."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial


def in_a_process(function, *args, check=True, **environment):
    """The arguments arrive as text."""
    path = function.__code__.co_filename
    call = f"runpy.run_path({path!r})[{function.__name__!r}](*sys.argv[1:])"
    # Collect before the exit, as gloo's threads abort if they outlive the interpreter.
    program = f"import gc, runpy, sys; {call}; gc.collect()"
    command = [sys.executable, "-c", program, *map(str, args)]
    return subprocess.run(
        command, check=check, env=os.environ | environment, timeout=300
    )


def on_two_ranks(function, folder):
    """Call `function(rank, store)` in two processes that talk over loopback."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    run = partial(in_a_process, function, GLOO_SOCKET_IFNAME=loopback)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run, "01", [folder / "store"] * 2))
