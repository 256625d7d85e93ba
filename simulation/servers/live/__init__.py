"""Simulated GPT-Live."""
