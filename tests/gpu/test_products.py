"""Where cuBLASLt fails the check at start, our own kernel takes over and the answers stay."""

import os
import re
import subprocess

import pytest
from target import DEVICE, SMALL_SHAPE, vocabulary_of

import reference
from harness import BUILD, TIMEOUT_S, Server

pytestmark = pytest.mark.skipif(DEVICE != "cuda", reason="only the GPU uses cuBLASLt")

# Less than a 16-bit rounding, which the few outputs of a tiny product may all hide.
SKEWED = {"LD_PRELOAD": str(BUILD / "tests/gpu/skewed_products.so"), "SKEW": str(2**-12)}
SMALL_POOL = ["--kv-tokens", 8192]
SUMMARY = r"checked \d+ cuBLASLt algorithms for (\d+) products.*"
TAKEN_OVER = r"cuBLASLt .*kernel takes all its row counts"
# Between them they take every size of our kernel's tiles, and buckets that are not full.
PROMPT_LENGTHS = [20, 100, 270, 1100, 3000]


def run_server(folder, dtype, env=None):
    prompts = [reference.random_prompt(n, vocabulary_of(folder)) for n in PROMPT_LENGTHS]
    with Server(folder, "--device", DEVICE, "--dtype", dtype, *SMALL_POOL, env=env) as server:
        return [reference.trace(server, prompt, 2) for prompt in prompts], server.log()


def count_products(log):
    return sum(map(int, re.findall(SUMMARY, log)))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_take_over_changes_no_bit(shape_folder, dtype, report):
    folder = shape_folder(SMALL_SHAPE)
    expected, plain_log = run_server(folder, dtype)
    report(re.search(SUMMARY, plain_log)[0])

    answers, log = run_server(folder, dtype, SKEWED)
    assert len(re.findall(TAKEN_OVER, log)) == count_products(log) > 0
    assert answers == expected
    assert re.findall(TAKEN_OVER, plain_log) == [], "cuBLASLt itself fails on this card"


def test_one_wrong_algorithm_is_found(shape_folder):
    flags = ["--device", DEVICE, *SMALL_POOL]
    with Server(shape_folder(SMALL_SHAPE), *flags, env=SKEWED | {"SKEWED_CALL": 3}) as server:
        assert re.search(r"gives other bits for the QKV product", server.log())


def test_the_ops_are_right_through_our_kernel_alone():
    result = subprocess.run(
        [BUILD / "tests/ops/test_layers"],
        env=os.environ | SKEWED | {"TEST_DEVICE": DEVICE, "TEST_QUICK": "1", "SKEW": "0.01"},
        capture_output=True,
        text=True,
        timeout=TIMEOUT_S,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert len(re.findall(TAKEN_OVER, result.stderr)) == count_products(result.stderr) > 0, (
        result.stderr
    )
