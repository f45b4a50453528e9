"""Each family's own arithmetic gives the same bits under load as alone."""

import pytest

import checkpoints
import promise
from harness import Server


def serve(model, *flags):
    return Server(model, "--device", "cpu", "--threads", 1, *flags)


@pytest.mark.parametrize("name", checkpoints.SAME_BITS_CASES)
def test_same_bits_under_load(name, tmp_path):
    folder = checkpoints.build(checkpoints.CASES[name], tmp_path)
    promise.run_briefly(serve, folder, checkpoints.VOCABULARY)
