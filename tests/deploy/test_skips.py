"""The rule of tests/conftest.py, on a suite of its own."""

import shutil
import subprocess
import sys

import pytest

from harness import ROOT

SUITE = """
import pytest

def test_listed(): pytest.skip("no moon")

def test_listed_with_another_reason(): pytest.skip("no sun")

@pytest.mark.skip(reason="no moon")
def test_other(): pass
"""


@pytest.mark.parametrize(
    ("setting", "status", "summary"),
    [("", 0, "4 skipped"), ("1", 1, "1 failed, 1 skipped, 2 errors")],
)
def test_only_listed_skips_pass_in_ci(tmp_path, setting, status, summary):
    shutil.copy(ROOT / "tests/conftest.py", tmp_path)
    (tmp_path / "expected_skips.txt").write_text("# Why.\n\ntest_a.py::test_listed*  no moon\n")
    (tmp_path / "test_a.py").write_text(SUITE)
    (tmp_path / "test_b.py").write_text("import pytest\npytest.importorskip('absent')\n")
    command = [sys.executable, "-m", "pytest", "-q", "--continue-on-collection-errors"]
    env = {"FAIL_SKIPS": setting, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == status, done.stdout
    assert done.stdout.splitlines()[-1].startswith(f"{summary} in ")
