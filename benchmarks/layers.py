"""Times each layer of a running call. cProfile would slow Python code several times over, and the kernel not at all."""

import pkgutil
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

# Each layer's time leaves out that of the layers which it calls.
LAYERS = {
    "socket writes": ["asyncio.selector_events:_SelectorSocketTransport.write"],
    "socket reads": ["asyncio.selector_events:_SelectorSocketTransport._read_ready"],
    "`websockets` framing": [
        "turnlog._transport.websockets:WebSocket.write",
        "turnlog._transport.websockets:WebSocket.receive",
    ],
    "microphone: batching, keeping and base64": ["turnlog.core.engine.engine:Engine.send_audio"],
    "adapter: JSON and base64": ["turnlog.adapters.realtime.adapter:RealtimeAdapter.receive"],
    "log, projections and playback": ["turnlog._runtime.line:Line.on_frames"],
    "outbox, store and streams": ["turnlog._runtime.runtime:Runtime.pump"],
}


def time_layers() -> Counter[str]:
    """From now on, each layer's CPU seconds add up in the counter."""
    seconds: Counter[str] = Counter()
    inner = [0.0]

    def timed(layer: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            inner.append(0)
            began = time.thread_time()
            try:
                return method(*arguments)
            finally:
                spent = time.thread_time() - began
                seconds[layer] += spent - inner.pop()
                inner[-1] += spent

        return call

    for layer, methods in LAYERS.items():
        for path, _, name in (method.rpartition(".") for method in methods):
            owner = pkgutil.resolve_name(path)
            setattr(owner, name, timed(layer, getattr(owner, name)))
    return seconds
