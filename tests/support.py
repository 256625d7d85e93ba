import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
RECORDINGS = Path(folder) if (folder := os.environ.get("TURNLOG_RECORDINGS")) else None
PROVIDERS = ["openai", "azure", "xai", "gemini", "gpt-live"]


def needs(program):
    """The program's path. Without it the test is skipped, except where TURNLOG_NO_SKIPS forbids that."""
    if path := shutil.which(program):
        return path
    (pytest.fail if os.environ.get("TURNLOG_NO_SKIPS") else pytest.skip)(f"{program} is not installed")
    return None


def includes(actual, stored):
    """Later releases may add keys."""
    if isinstance(stored, dict):
        return all(key in actual and includes(actual[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(actual) == len(stored) and all(map(includes, actual, stored))
    return actual == stored
