"""The network, the clock and the app around a simulated provider, and a call as a script."""
