"""Run nox sessions on a machine that has only Python: `python ci/run.py demo`."""

import os
import subprocess
import sys
import venv
from pathlib import Path

root = Path(__file__).resolve().parents[1]
home = root / ".nox" / "nox"
scripts = home / ("Scripts" if os.name == "nt" else "bin")

if sys.version_info < (3, 11):  # noqa: UP036
    sys.exit(f"anypca needs Python 3.11 or later, not {sys.version.split()[0]}.")
if not any(scripts.glob("nox*")):
    venv.create(home, with_pip=True, symlinks=os.name != "nt")
    install = [scripts / "python", "-m", "pip", "install", "-q", "nox>=2025.2.9"]
    subprocess.run(install, check=True)
arguments = sys.argv[1:]
if arguments and not arguments[0].startswith("-"):
    arguments.insert(0, "-s")
sys.exit(subprocess.call([scripts / "python", "-m", "nox", *arguments], cwd=root))
