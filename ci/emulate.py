"""Run Python with CuPy, or the CUDA build of torch, on an emulated card.

    python ci/emulate.py cupy t4 script.py
    python ci/emulate.py torch h100 -m pytest tests --backends torch-cuda -k torch-cuda

The first run builds what it needs in build/emulator. See docs/contributing/emulator.md.
"""

import argparse
import os
import sys

from emulator import settings
from emulator.build import TARGETS, build
from emulator.cards import CARDS

if __name__ == "__main__":
    raw = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=raw)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("card", choices=CARDS)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="for Python")
    options = parser.parse_args()
    library = TARGETS[options.target].library
    os.environ.update(
        settings.environment(build(options.target), library, options.card)
    )
    os.execv(sys.executable, [sys.executable, *options.arguments])
