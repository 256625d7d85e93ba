"""Searching random calls for broken invariants."""
