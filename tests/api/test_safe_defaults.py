"""What a server keeps apart and keeps out without being told to."""

import os
import re
import signal
import socket
import subprocess
from contextlib import closing, suppress
from pathlib import Path

import pytest

from harness import BUILD, TIMEOUT_S, Server, environment, read_events, run_gannet, wait_until
from scripted import api_script

BODY = {"prompt": "A"}
LISTED = "https://app.example"


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def status_with(server, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    statuses = {
        server.request("POST", "/generate", BODY, headers)[0],
        server.request("POST", "/v1/completions", BODY | {"stream": True}, headers)[0],
        server.request("GET", "/v1/models", None, headers)[0],
    }
    (status,) = statuses
    return status


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return api_script().save(tmp_path_factory.mktemp("scripted"), context=16384)


@pytest.fixture(scope="module")
def keyless(model):
    with Server(model, "--threads", 1, "--cors-origins", LISTED) as server:
        yield server


@pytest.fixture(scope="module")
def keyed(model):
    (model / "keys").write_text("one\ntwo\n")
    with Server(model, "--threads", 1, "--api-key-file", model / "keys") as server:
        yield server


# ---- The prefix cache ----


@pytest.mark.parametrize(
    ("path", "options"), [("/v1/completions", {}), ("/generate", {"num_beams": 2})]
)
def test_a_key_hits_only_its_own_pages(keyed, path, options):
    def cached(key, salt=None):
        body = {"prompt": path[1] * 308 + "A", "cache_salt": salt} | options
        status, _, reply = keyed.request("POST", path, body, bearer(key))
        assert status == 200, reply
        return int(reply.split(b'"cached_tokens":')[1].split(b"}")[0].split(b",")[0])

    assert [cached("one"), cached("one"), cached("two"), cached("two")] == [0, 256, 0, 256]
    for salt in ("s", "1", "1:", "1:s", ":", "s" * 256):
        assert [cached("one", salt), cached("two", salt), cached("two", salt)] == [0, 0, 256]


# ---- Other sites ----


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://other.example"},
        {"Origin": "null"},
        {"Origin": "http://localhost.other.example"},
        {"Origin": "http://127.0.0.1.other.example"},
        {"Origin": "http://192.0.2.7"},
        {"Origin": "https://other.example", "Sec_Fetch_Site": "cross-site"},
        {"Host": "other.example"},
        {"Host": "other.example.:8080"},
        {"Host": "notlocal.example", "Origin": "http://localhost"},
        {"Host": "a." * 200 + "example"},
        {"Host": "o.example", "Origin": "http://o.example", "Sec_Fetch_Site": "same-origin"},
    ],
    ids=lambda headers: str(headers)[:70],
)
def test_another_site_needs_a_key(keyless, keyed, headers):
    assert status_with(keyless, **headers) == 403
    assert status_with(keyed, **headers, **bearer("one")) == 200


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "LocalHost:8080", "Origin": "http://localhost:8080"},
        {"Host": "[::1]:8080", "Origin": "http://[::1]:8080"},
        {"Host": "gpu-box:8080", "Origin": "http://gpu-box:8080"},
        {"Host": "192.0.2.7", "Origin": "http://192.0.2.7"},
        {"Host": "host.docker.internal:8080"},
        {"Host": "app.example"},
        {"Origin": LISTED},
        {"Origin": "http://localhost:3000"},
        {"Origin": "https://behind-a-proxy.example", "Sec_Fetch_Site": "same-origin"},
    ],
    ids=str,
)
def test_own_and_listed_sites_need_none(keyless, headers):
    assert status_with(keyless, **headers) == 200


def test_a_refusal_names_the_way_out_and_spares_the_probes(keyless):
    headers = {"Host": "other.example"}
    assert b"--cors-origins" in keyless.request("GET", "/info", None, headers)[2]
    for path in ("/health", "/ready", "/metrics"):
        assert keyless.request("GET", path, None, headers)[0] == 200


def test_in_a_container_programs_use_any_name_and_pages_do_not(model):
    with Server(model, "--threads", 1, "--host", "0.0.0.0") as server:
        assert status_with(server, Host="gannet.default.svc") == 200
        assert status_with(server, Host="localhost:8080", Origin="http://localhost:8080") == 200
        assert status_with(server, Origin="https://other.example") == 403
        assert status_with(server, Host="other.example", Origin="http://other.example") == 403


# ---- Keys ----


def test_a_base_url_without_v1_needs_the_key_too(keyed):
    for path in ("/models", "/chat/completions", "/completions/"):
        status, reply = keyed.get(path)
        assert (status, reply["error"]["code"]) == (401, "invalid_api_key")


@pytest.mark.parametrize("name", ["API_KEY", "VLLM_API_KEY"])
def test_another_servers_key_variable_is_honoured(model, name):
    with Server(model, "--threads", 1, env={name: "Zq81"}) as server:
        assert [status_with(server), status_with(server, **bearer("Zq81"))] == [401, 200]
    assert f"variable {name}" in server.log()
    assert "Zq8" not in server.log()


@pytest.mark.parametrize("env", [{"API_KEY": ""}, {"GANNET_APIKEY": "Zq8"}], ids=str)
def test_a_key_that_did_not_arrive_stops_the_start(model, env):
    result = run_gannet("--model", model, "--port", 0, env=env)
    assert result.returncode == 2
    assert f"variable {next(iter(env))}" in result.stderr
    assert "Zq8" not in result.stderr


@pytest.mark.parametrize("flags", [["--api-key", "Zq81"], ["--api_key=Zq81"]], ids=str)
def test_a_key_given_as_a_flag_leaves_the_process_list(model, flags):
    with Server(model, "--threads", 1, *flags) as server:
        assert b"Zq8" not in Path(f"/proc/{server.process.pid}/cmdline").read_bytes()
        assert status_with(server, **bearer("Zq81")) == 200


# ---- The process ----


def full_pipe():
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    with suppress(BlockingIOError):
        while True:
            os.write(writing, b"x" * 4096)
    os.set_blocking(writing, True)
    return reading, writing


@pytest.mark.parametrize("redirection", ["2>/dev/null", "2>&1", "<&- >&- 2>&-"])
def test_it_serves_whatever_its_streams_take(model, redirection):
    server = Server(model)
    with socket.create_server(("127.0.0.1", 0)) as free:
        server.port = free.getsockname()[1]
    flags = ["--model", model, "--port", str(server.port), "--threads", "1"]
    reading, writing = full_pipe()
    process = subprocess.Popen(
        ["sh", "-c", f'exec "$@" {redirection}', "sh", BUILD / "gannet", *flags],
        env=environment({"GANNET_WARNED_OF": 1}),
        stdout=writing,
    )

    def is_ready():
        assert process.poll() is None
        with suppress(ConnectionRefusedError):
            return server.get("/ready")[0] == 200
        return False

    try:
        wait_until(is_ready, "the server to be ready")
        assert server.generate("A")["generated_text"] == "abcdef"
        if "&-" in redirection:
            assert Path(f"/proc/{process.pid}/fd/2").resolve() == Path(os.devnull)
        process.terminate()
        assert process.wait(TIMEOUT_S) == 0
    finally:
        process.kill()
        process.wait()
        os.close(reading)
        os.close(writing)


def test_the_hint_is_printed(keyless):
    keyless.wait_for_log(r"Try:\n  curl -N http://127\.0\.0\.1:\d+/generate_stream")


@pytest.mark.parametrize("name", ["GANNET_API_KEY", "API_KEY"])
def test_the_hint_works_in_the_shell_that_set_the_key(model, name):
    with Server(model, "--threads", 1, env={name: "Zq81"}) as server:
        server.wait_for_log(r"Try:\n.*\n")
        line = re.search(r"Try:\n(.*)", server.log())[1]
        env = environment({"no_proxy": "*", name: "Zq81"})
        reply = subprocess.check_output(["sh", "-c", line], env=env, text=True, timeout=TIMEOUT_S)
    assert "Zq8" not in line
    assert reply.startswith("data:")


def test_hang_ups_let_an_open_request_finish(model):
    body = b'{"inputs": "L", "max_tokens": 300}'
    with (
        Server(model, "--threads", 1, launcher=["env", "--default-signal=HUP"]) as server,
        closing(server.connect()) as connection,
    ):
        connection.putrequest("POST", "/generate_stream")
        connection.putheader("Content-Length", len(body))
        connection.putheader("Expect", "100-continue")
        connection.endheaders()
        assert connection.sock.recv(1, socket.MSG_PEEK)  # the request is open
        for _ in range(2):
            server.process.send_signal(signal.SIGHUP)
            server.wait_for_log("shutting down")
            assert server.get("/ready")[0] == 503
        connection.send(body)
        assert list(read_events(connection.getresponse()))[-1]["generated_text"] == "xyz" * 100
        assert server.process.wait(TIMEOUT_S) == 0


def test_under_nohup_a_hang_up_changes_nothing(model):
    with Server(model, "--threads", 1, launcher=["nohup"]) as server:
        server.process.send_signal(signal.SIGHUP)
        assert server.generate("A")["generated_text"] == "abcdef"
        assert server.get("/ready")[0] == 200
