"""Faults on a real card. They stay within the server's own process, so the card may be shared."""

import pytest
from target import DEVICE

from faults import scenes
from harness import BUILD, Server

pytestmark = pytest.mark.skipif(DEVICE != "cuda", reason="tests/faults has these for the CPU")


def test_model_too_large_for_the_card(tmp_path, report):
    size = scenes.save_huge_model(tmp_path)
    with Server(tmp_path, "--device", DEVICE, "--max-step-tokens", 64, wait=False) as server:
        weights, free, total = scenes.read_size_refusal(server)
    (tmp_path / "model.safetensors").unlink()
    report(scenes.errors_in(server.log())[0])
    assert weights == round(size, 2)
    assert 0 < free < total < weights


def test_cuda_error_ends_every_open_request(tmp_path, report):
    trigger = tmp_path / "trigger"
    env = {"LD_PRELOAD": BUILD / "tests/gpu/skewed_products.so", "STRAY_FILE": trigger}
    model = scenes.save_endless_model(tmp_path / "model")
    with Server(model, "--device", DEVICE, *scenes.LOAD_FLAGS, env=env) as server:
        assert "the QKV product" not in server.log(), "the long prompt must reach cuBLASLt"
        scenes.check_fault_under_load(server, trigger.touch)
    assert not trigger.exists()
    line = scenes.errors_in(server.log())[0]
    report(line)
    assert "the GPU has failed" in line
