"""Keeping the simulated providers true to the real ones."""
