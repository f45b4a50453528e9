"""Faults on a real GPU. They stay within the server's own process, so the GPU may be shared."""

import pytest
from target import DEVICE

from faults import scenes
from harness import BUILD, Server

pytestmark = pytest.mark.skipif(DEVICE != "cuda", reason="tests/faults has these for the CPU")


def test_model_too_large_for_the_gpu(tmp_path, report):
    size = scenes.save_huge_model(tmp_path)
    with Server(tmp_path, "--device", DEVICE, "--max-step-tokens", 64, wait=False) as server:
        weights, free, total = scenes.read_size_refusal(server)
    (tmp_path / "model.safetensors").unlink()
    report(scenes.errors_in(server.log())[0])
    assert weights == round(size, 2)
    assert 0 < free < total < weights


def test_cuda_error_ends_every_open_request(tmp_path, report):
    model = scenes.save_endless_model(tmp_path / "model")
    server = Server(model, "--device", DEVICE, *scenes.LOAD_FLAGS, env={"FAULT_FOLDER": tmp_path})
    server.command[0] = str(BUILD / "tests/faults/gannet")
    with server:
        scenes.check_fault_under_load(server, (tmp_path / "stray").touch)
    assert "injected: a bad pointer" in server.log()
    line = scenes.errors_in(server.log())[0]
    report(line)
    assert "the GPU has failed" in line
