"""Gemini Live, on the Gemini API and on Vertex AI. Its wire has no ids, starts or acknowledgements."""

from turnlog.adapters.gemini.adapter import GeminiAdapter as ADAPTER
from turnlog.adapters.gemini.models import profile_for

__all__ = ["ADAPTER", "profile_for"]
