"""Findings of turnlog's own exploration. `registry.py` shows how to add one."""

from turnlog.simulation.findings.finding import Finding

FINDINGS: tuple[Finding, ...] = ()
