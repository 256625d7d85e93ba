"""Measures the checks against random one-line defects: `make mutants`. docs/simulator.md has the method."""
