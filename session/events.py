"""A class for each event of the log."""

from turnlog.core.log.events import *  # noqa: F403
