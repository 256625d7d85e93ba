"""Simulated Gemini Live."""
