"""The entries of a conversation's history, and their parts."""

from turnlog.projections.entries import *  # noqa: F403
