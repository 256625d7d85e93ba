"""Simulated providers on virtual time: `ScriptedCall` and `explore_app` test an app, `Call` tests turnlog itself."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from turnlog.simulation.explore.apps import explore_app
    from turnlog.simulation.invariants import Violation
    from turnlog.simulation.scripted.call import ScriptedCall
    from turnlog.simulation.scripted.stage import ScriptError
    from turnlog.simulation.world.call import Call

__all__ = ["Call", "ScriptError", "ScriptedCall", "Violation", "explore_app"]

# Loaded on first use, because every pytest run imports this package on its way to the plugin.
_HOMES = {
    "Call": "world.call",
    "ScriptError": "scripted.stage",
    "ScriptedCall": "scripted.call",
    "Violation": "invariants",
    "explore_app": "explore.apps",
}

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
