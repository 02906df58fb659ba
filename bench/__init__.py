"""Benchmarks. `nox -s bench` runs them, and `docs/speed.md` gives the method and the figures."""
