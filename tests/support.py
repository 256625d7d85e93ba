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
