"""Run with `nox -s bench`. docs/performance.md gives the method and the figures."""
