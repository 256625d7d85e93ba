"""Turning captures of wire frames into logs."""
