"""The check of includes that `make lint` runs, on small trees."""

import subprocess
import sys

import pytest

from harness import ROOT


def check(top, tree):
    """`tree` maps each file to those that it includes, which are made too unless they are bare."""
    for name in {*tree, *" ".join(tree.values()).split()}:
        if "/" in name:
            (top / name).parent.mkdir(parents=True, exist_ok=True)
            lines = (f'#include "{target}"\n' for target in tree.get(name, "").split())
            (top / name).write_text("".join(lines))
    command = [sys.executable, ROOT / "scripts/check_includes.py", top]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_includes_that_point_down_pass(tmp_path):
    tree = {
        "server/serve.c": "server/api/routes.h server/loader.h engine/engine.h base/log.h",
        "server/api/routes.c": "server/api/routes.h server/api/tgi/tgi.h",
        "server/api/tgi/tgi.c": "server/api/fields.h server/http/http.h",
        "server/http/http.c": "server/http/http.h server/http/state.h",
        "server/http/state.h": "server/http/http.h",
    }
    done = check(tmp_path, tree)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


@pytest.mark.parametrize(
    ("tree", "words"),
    [
        ({"base/a.c": "engine/b.h"}, "base/a.c:1: includes engine/b.h, against the order"),
        ({"kernels/cuda/a.cu": "kvcache/b.h"}, "against the order"),
        ({"server/observe/a.h": "server/http/b.h"}, "against the order"),
        ({"server/api/a.c": "server/api/tgi/b.h"}, "against the order"),
        ({"server/new/a.c": "server/http/b.h"}, "no place for server/new"),
        ({"base/a.c": "tests/b.h"}, "no place for tests"),
        ({"base/a.c": "b.h"}, "not a path from the top"),
        ({"base/a.c": "base/../engine/b.h"}, "not a path from the top"),
        ({"base/a.c": "base/b.h", "base/b.c": "base/a.h"}, "cycle"),
        ({"base/a.h": "base/b.h", "base/b.h": "base/a.h"}, "cycle"),
        ({"base/a.c": "base/b.h", "base/b.h": "base/c.h", "base/c.c": "base/a.h"}, "cycle"),
        ({"base/a.c": "base/in/b.h", "base/in/c.c": "base/a.h"}, "cycle"),
    ],
)
def test_a_wrong_include_is_named(tmp_path, tree, words):
    done = check(tmp_path, tree)
    assert done.returncode == 1, done.stderr
    assert words in done.stdout
    assert all(f"{name}:1:" in done.stdout for name in tree)
