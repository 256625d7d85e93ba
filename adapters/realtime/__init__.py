"""OpenAI Realtime, and its dialects: Azure OpenAI, Azure Voice Live and xAI."""

from turnlog.adapters.realtime.adapter import RealtimeAdapter as ADAPTER
from turnlog.adapters.realtime.dialects import profile_for

__all__ = ["ADAPTER", "profile_for"]
