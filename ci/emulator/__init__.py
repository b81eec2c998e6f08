"""An emulated CUDA runtime, on which the real CuPy and CUDA torch run without a card.

This is test equipment, and is not in the wheel. docs/contributing/emulator.md describes it.
"""
