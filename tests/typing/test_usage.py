import subprocess
import sys
from pathlib import Path

import pytest

USAGE = Path(__file__).with_name("usage.py")


@pytest.mark.timeout(300)  # With no cache, mypy must first read the SDKs.
def test_a_strict_type_checker_accepts_what_is_right_and_reports_what_is_wrong():
    # The project's settings are strict and name no plugin, so they stand for a user's.
    done = subprocess.run(
        [sys.executable, "-m", "mypy", "--follow-imports=silent", USAGE],
        cwd=USAGE.parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
