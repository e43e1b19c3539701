"""The tests and benchmarks import from these scripts.

Opacus installs a package named `examples` too, which would hide this folder but for this file.
"""
