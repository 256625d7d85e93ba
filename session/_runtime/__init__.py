"""Drives the engine: the clock, the connection, the store and the app's streams."""
