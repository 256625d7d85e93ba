"""Simulated OpenAI Realtime, and its dialects."""
