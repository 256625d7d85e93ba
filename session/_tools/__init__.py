"""Declaring tools, and running their calls."""
