"""Starting, failing to start, and stopping."""

import os
import shlex
import signal
import socket
import subprocess
import time
from contextlib import closing
from pathlib import Path

import pytest

from harness import TIMEOUT_S, Server, read_events, run_gannet, strict_json, wait_until
from scripted import api_script

CONTEXT = 1 << 18
ON_CPU = ["--device", "cpu", "--threads", 1, "--kv-tokens", CONTEXT]
ENDLESS = {"inputs": "L", "max_tokens": CONTEXT - 1}
PROBES = ["/health", "/ready", "/metrics"]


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


def probe(port, *flags):
    """A proxy that the environment names must not be asked."""
    env = {"GANNET_PORT": port, "http_proxy": "http://127.0.0.1:0", "no_proxy": "", "NO_PROXY": ""}
    return run_gannet("--probe", *flags, env=env)


def test_the_printed_example_works(model):
    with Server(model, *ON_CPU) as server:
        _, _, url, _, body = shlex.split(server.wait_for_log(r"curl .*'\n")[0])
        assert url == f"{server.url}/generate_stream"
        status, _, events = server.request("POST", "/generate_stream", body.encode())
        assert (status, events[:6]) == (200, b"data: ")


@pytest.mark.parametrize(
    ("flags", "warns"),
    [([], False), (["--host", "0.0.0.0"], True), (["--host", "0.0.0.0", "--api-key", "k"], False)],
)
def test_an_open_port_without_a_key_gets_a_warning(model, flags, warns):
    with Server(model, *ON_CPU, *flags) as server:
        assert ("warning: there is no API key" in server.log()) == warns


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
        assert [server.request("GET", path)[0] for path in PROBES] == [503, 503, 200]
        assert "still loading" in probe(server.port).stderr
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
        assert [server.request("GET", path)[0] for path in PROBES] == [200, 503, 200]
        status, headers, _ = server.request("POST", "/v1/completions", {"prompt": "A"})
        assert (status, headers["Retry-After"]) == (503, "1")
        kept_alive.request("POST", "/generate", b'{"inputs": "A"}')
        refusal = kept_alive.getresponse()
        assert (refusal.status, refusal.headers["Connection"]) == (503, "close")

        blocker.close()
        assert strict_json(whole.getresponse().read())["generated_text"] == "abcdef"
        assert list(read_events(stream.getresponse()))[-1]["generated_text"] == "xyz" * 100
        assert server.process.wait(TIMEOUT_S) == 0


def test_probe_and_the_delay_before_the_drain(model):
    with Server(model, *ON_CPU, "--drain-delay-seconds", 100) as server:
        assert probe(server.port).returncode == 0
        assert probe(server.port, "--host", "0.0.0.0").returncode == 0
        server.process.terminate()
        server.wait_for_log("no longer ready")
        assert server.get("/ready")[0] == 503
        assert server.generate("A")["generated_text"] == "abcdef"
        assert probe(server.port).returncode == 1
        assert server.process.poll() is None
        server.expected_exit = 128 + signal.SIGTERM
    with Server(model, *ON_CPU, "--drain-delay-seconds", 0.5) as server:
        signalled = time.monotonic()
        server.process.terminate()
        assert server.process.wait(TIMEOUT_S) == 0
        assert time.monotonic() - signalled >= 0.5
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert probe(deaf.getsockname()[1]).returncode == 1


def test_the_end_of_the_drain_gives_what_is_left_an_error(model):
    with Server(model, *ON_CPU, "--max-batch", 2, "--drain-seconds", 0.3) as server:
        uploading = server.send("POST", "/generate", b"{", {"Content-Length": "9"})
        unread = server.send("POST", "/tokenize", {"inputs": "a" * 300_000}).getresponse()
        assert unread.status == 200
        stream = server.send("POST", "/generate_stream", ENDLESS).getresponse()
        running = server.send("POST", "/generate", ENDLESS)
        wait_until(lambda: server.health()["running"] == 2, "both to run")
        queued = server.send("POST", "/generate_stream", ENDLESS)
        wait_until(lambda: server.health()["waiting"] == 1, "the third to queue")

        server.process.terminate()
        last = stream.read().splitlines()[-2].removeprefix(b"data:")
        assert strict_json(last)["error_type"] == "unavailable"
        for connection in (uploading, running, queued):
            response = connection.getresponse()
            assert (response.status, response.headers["Retry-After"]) == (503, "1")
            assert "shut down before" in strict_json(response.read())["error"]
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
