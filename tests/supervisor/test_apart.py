"""The first config is read in a short-lived fork."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("work", "output", "complaint"),
    [
        ("[os.getppid() == me, kept.append(1)]", "[True, None] []", ""),
        ("refuse()", "line 3 is wrong", ""),
        ("open('missing.yaml')", "[Errno 2] No such file or directory: 'missing.yaml'", ""),
        ("os.kill(os.getpid(), 9)", "reading was ended by a signal (Killed)", ""),
        ("1 / 0", "reading failed", "ZeroDivisionError"),
    ],
)
def test_only_the_outcome_comes_back(tmp_path, work, output, complaint):
    script = f"""
import os
from pipeline.model.errors import UserError
from pipeline.supervisor.apart import run_apart
me, kept = os.getpid(), []
def refuse():
    raise UserError("line 3 is wrong")
try:
    print(run_apart("reading", lambda: {work}), kept)
except UserError as error:
    print(error)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True, cwd=tmp_path)
    assert done.stdout.strip() == output
    assert complaint in done.stderr if complaint else not done.stderr
