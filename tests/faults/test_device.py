"""The server on a device that fails on demand; device.c lists the faults."""

import itertools
import time
from contextlib import closing

import pytest

from faults import scenes
from harness import BUILD, TIMEOUT_S, Server, wait_until

AS_CPU = {}
AS_GPU = {"FAULT_GPU_BYTES": 80 << 30}
STALL_SECONDS = 3  # which a busy host must not hold the engine's thread up for
on_both_devices = pytest.mark.parametrize("device", [AS_CPU, AS_GPU], ids=["cpu", "gpu"])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return scenes.save_endless_model(tmp_path_factory.mktemp("model"))


def start(model, *flags, env, wait=True):
    server = Server(model, "--device", "cpu", "--threads", 1, *flags, env=env, wait=wait)
    server.command[0] = str(BUILD / "tests/faults/gannet")
    return server


def stall(server, folder):
    """Returns the connection of a request whose first step does not end."""
    (folder / "stall").touch()
    connection = server.send("POST", "/generate", {"inputs": "A"})
    server.wait_for_log("injected: a stall")
    return connection


@on_both_devices
def test_each_allocation_fails_in_turn(model, device):
    flags = ["--draft-model", model, "--kv-tokens", 256, "--max-context", 256]
    lines = []
    for n in itertools.count(1):
        with start(model, *flags, env=device | {"FAULT_ALLOCATION": n}, wait=False) as server:
            if server.wait_for_log("injected| is ready in ")[0] != "injected":
                break
            server.expected_exit = 1
            server.process.wait(TIMEOUT_S)
        (line,) = scenes.errors_in(server.log())
        assert "cannot allocate" in line and server.log().endswith(line + "\n"), server.log()
        lines.append(line)
    print(f"{len(lines)} allocations were failed")
    assert len(lines) == 2 * sum("--draft-model" in line for line in lines) > 0


def test_model_too_large_for_the_gpu(tmp_path):
    size = scenes.save_huge_model(tmp_path)
    with start(tmp_path, "--max-step-tokens", 64, env=AS_GPU, wait=False) as server:
        assert scenes.read_size_refusal(server) == [round(size, 2), 80, 80]


@on_both_devices
def test_fault_ends_every_open_request(model, device, tmp_path):
    (tmp_path / "slow").touch()
    with start(model, *scenes.LOAD_FLAGS, env=device | {"FAULT_FOLDER": tmp_path}) as server:
        scenes.check_fault_under_load(server, (tmp_path / "fail").touch)
    assert "the device has failed: an injected fault" in server.log()


def test_fault_in_the_first_step_stops_the_start(model, tmp_path):
    (tmp_path / "fail").touch()
    with start(model, env={"FAULT_FOLDER": tmp_path}, wait=False) as server:
        server.expected_exit = 1
        server.process.wait(TIMEOUT_S)
    assert "the first step failed: an injected fault" in server.log()


def test_probes_tell_a_stall_from_a_full_server(model, tmp_path):
    def probes():
        return [server.request("GET", route)[0] for route in ("/health", "/ready")]

    flags = ["--stall-seconds", STALL_SECONDS, "--max-batch", 1, "--max-queue", 1]
    with start(model, *flags, env={"FAULT_FOLDER": tmp_path}) as server:
        began = time.monotonic()
        connection = stall(server, tmp_path)
        wait_until(lambda: probes() == [503, 503], "the probes to fail")
        assert time.monotonic() - began >= STALL_SECONDS
        assert "stuck" in server.health()["error"]
        status, reply = server.post("/generate", {"inputs": "A"})
        assert (status, reply["error"]) == (503, "the engine is stuck")
        (tmp_path / "stall").rename(tmp_path / "slow")
        status, reply = scenes.read_outcome(connection)
        assert (status, reply["generated_text"]) == (200, "abcdef")
        assert probes() == [200, 200]

        body = {"inputs": "L"} | scenes.ENDLESS
        with (
            closing(server.send("POST", "/generate", body)),
            closing(server.send("POST", "/generate", body)),
        ):
            wait_until(
                lambda: server.health()["waiting"] == server.health()["running"] == 1, "both"
            )
            assert server.post("/generate", body)[0] == 429
            deadline = time.monotonic() + STALL_SECONDS + 0.3
            while time.monotonic() < deadline:
                assert probes() == [200, 200]
                time.sleep(0.05)


@pytest.mark.parametrize("client_stays", [True, False])
def test_sigterm_ends_a_stalled_server(model, tmp_path, client_stays):
    with start(model, "--drain-seconds", 1, env={"FAULT_FOLDER": tmp_path}) as server:
        connection = stall(server, tmp_path)
        if not client_stays:
            connection.close()
        server.process.terminate()
        server.process.wait(15)
        if client_stays:
            status, reply = scenes.read_outcome(connection)
            assert (status, reply["error_type"]) == (503, "unavailable")
