"""Starting, failing to start, and stopping."""

import os
import shlex
import signal
import socket
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from harness import TIMEOUT_S, Server, read_events, run_gannet, strict_json, wait_until
from scripted import api_script

CONTEXT = 1 << 18
ON_CPU = ["--device", "cpu", "--threads", 1, "--kv-tokens", CONTEXT]


@pytest.fixture
def model(tmp_path):
    return api_script().save(tmp_path / "scripted", context=CONTEXT)


@pytest.fixture
def silent_hub(tmp_path):
    """The variables for a Hub that accepts connections and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield {
            "HF_ENDPOINT": f"http://127.0.0.1:{listener.getsockname()[1]}",
            "HF_HUB_CACHE": tmp_path,
            "HF_HOME": tmp_path,
            "HF_HUB_OFFLINE": "0",
            "HF_TOKEN": "",
            "no_proxy": "127.0.0.1",
        }


def errors_in(log):
    return [line for line in log.splitlines() if " error: " in line]


def test_the_printed_example_works(model):
    with Server(model, *ON_CPU) as server:
        _, _, url, _, body = shlex.split(server.wait_for_log(r"curl .*'\n")[0])
        assert url == f"{server.url}/generate_stream"
        status, _, events = server.request("POST", "/generate_stream", body.encode())
        assert (status, events[:6]) == (200, b"data: ")


def test_taken_port(model):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        result = run_gannet("--model", model, "--port", port)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert f"port {port}: Address already in use" in line


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
@pytest.mark.parametrize(
    "harm", [Path.unlink, lambda path: os.truncate(path, 100)], ids=["gone", "cut"]
)
def test_bad_checkpoint_stops_the_start(model, name, harm):
    harm(model / name)
    result = run_gannet("--model", model, "--port", 0, *ON_CPU)
    (line,) = errors_in(result.stderr)
    assert result.returncode == 1
    assert name in line
    assert result.stderr.endswith(line + "\n")


def test_answers_and_stops_while_loading(silent_hub):
    with Server("some/model", env=silent_hub, wait=False) as server:
        for status, reply in (server.get("/health"), server.post("/generate", {"inputs": "A"})):
            assert (status, reply["error"]) == (503, "the model is still loading")
        status, reply = server.get("/v1/models")
        assert (status, reply["error"]["message"]) == (503, "the model is still loading")
        assert all(server.request("GET", path)[0] == 200 for path in ("/ui", "/openapi.json"))
    assert errors_in(server.log()) == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signal_when_idle(model, number):
    with Server(model, *ON_CPU) as server, closing(server.send("GET", "/health")) as kept_alive:
        kept_alive.getresponse().read()
        server.process.send_signal(number)
        assert server.process.wait(TIMEOUT_S) == 0


def test_signal_lets_open_requests_finish_and_refuses_new_ones(model):
    with Server(model, *ON_CPU, "--max-batch", 1) as server:
        kept_alive = server.send("GET", "/health")
        kept_alive.getresponse().read()
        blocker = server.send("POST", "/generate", {"inputs": "L", "max_tokens": CONTEXT - 1})
        wait_until(lambda: server.health()["running"] == 1, "the first request to run")
        whole = server.send("POST", "/generate", {"inputs": "A"})
        stream = server.send("POST", "/generate_stream", {"inputs": "L", "max_tokens": 300})
        wait_until(lambda: server.health()["waiting"] == 2, "the others to queue")

        server.process.terminate()
        server.wait_for_log("shutting down")
        with pytest.raises(ConnectionRefusedError):
            server.get("/health")
        kept_alive.request("POST", "/generate", b'{"inputs": "A"}')
        refusal = kept_alive.getresponse()
        assert (refusal.status, refusal.headers["Connection"]) == (503, "close")

        blocker.close()
        assert strict_json(whole.getresponse().read())["generated_text"] == "abcdef"
        assert list(read_events(stream.getresponse()))[-1]["generated_text"] == "xyz" * 100
        assert server.process.wait(TIMEOUT_S) == 0


def test_stream_goes_on_after_one_signal_and_ends_at_a_second(model):
    with Server(model, *ON_CPU) as server:
        body = {"inputs": "L", "max_tokens": CONTEXT - 1}
        with closing(server.send("POST", "/generate_stream", body)) as connection:
            events = read_events(connection.getresponse())
            next(events)
            server.process.terminate()
            server.wait_for_log("shutting down")
            assert any(event["index"] > 2000 for event in events)
            server.expected_exit = 128 + signal.SIGINT
            server.process.send_signal(signal.SIGINT)
            server.process.wait(TIMEOUT_S)


def test_signal_as_process_one(model):
    launcher = ["unshare", "--map-root-user", "--pid", "--mount-proc", "--kill-child"]
    if subprocess.run([*launcher, "true"], capture_output=True, check=False).returncode != 0:
        pytest.skip("this machine allows no new PID namespace")
    with Server(model, *ON_CPU, launcher=launcher) as server:
        parent = server.process.pid
        child = int(Path(f"/proc/{parent}/task/{parent}/children").read_text())
        assert f"NSpid:\t{child}\t1\n" in Path(f"/proc/{child}/status").read_text()
        os.kill(child, signal.SIGTERM)
        assert server.process.wait(TIMEOUT_S) == 0
