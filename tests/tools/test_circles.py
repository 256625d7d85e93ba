import subprocess
import sys

import pytest
from support import ROOT


@pytest.mark.parametrize(
    ("source", "status"),
    [
        ("", 0),
        ("import made_up.first", 1),
        ("from made_up import NAME", 1),
        ("def later():\n    from . import first", 1),
        ("from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    from made_up import first", 1),
    ],
)
def test_any_import_that_closes_a_circle_is_refused(tmp_path, source, status):
    (package := tmp_path / "made_up").mkdir()
    (package / "__init__.py").write_text("import made_up.first\nNAME = 1")
    (package / "first.py").write_text("import made_up.second")
    (package / "second.py").write_text(source)

    command = [sys.executable, ROOT / "tools" / "circles.py", "made_up"]
    ran = subprocess.run(command, env={"PYTHONPATH": tmp_path}, capture_output=True, text=True)

    assert (ran.returncode, "made_up.first imports made_up.second" in ran.stdout) == (status, bool(status))
