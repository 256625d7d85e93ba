"""Checks that run beside a call."""
