"""GPT-Live, on OpenAI and Azure: a full-duplex voice that delegates to a backend. Only silence ends its speech."""

from turnlog.adapters.live.adapter import LiveAdapter as ADAPTER
from turnlog.adapters.live.config import profile_for

__all__ = ["ADAPTER", "profile_for"]
