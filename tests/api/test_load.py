"""Clients that leave, queues that fill and connections by the hundred."""

import resource
import signal
from contextlib import closing

import pytest

from harness import Server, read_events, strict_json, wait_until
from scripted import api_script

CONTEXT = 1 << 18
ENDLESS = {"inputs": "L", "max_tokens": CONTEXT - 1}  # far more than any test waits for
ON_CPU = ["--device", "cpu", "--threads", 1]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return api_script().save(tmp_path_factory.mktemp("scripted"), context=CONTEXT)


@pytest.fixture(scope="module")
def narrow(model):
    """Runs one request and queues one more."""
    flags = ["--max-batch", 1, "--max-queue", 1, "--kv-tokens", CONTEXT, "--max-step-tokens", 8]
    with Server(model, *ON_CPU, *flags) as server:
        yield server


def wait_for_counts(server, running, waiting):
    def reached():
        health = server.health()
        return (health["running"], health["waiting"]) == (running, waiting)

    wait_until(reached, f"{running} running and {waiting} waiting")


def assert_recovers(server):
    server.wait_for_idle()
    assert server.generate("A")["generated_text"] == "abcdef"
    server.wait_for_idle()


@pytest.mark.parametrize("path", ["/generate", "/generate_stream"])
def test_client_leaves_while_running(narrow, path):
    with closing(narrow.send("POST", path, ENDLESS)):
        wait_until(lambda: narrow.health()["kv_pages_held"] > 1, "a second page")
    assert_recovers(narrow)


@pytest.mark.parametrize("path", ["/generate", "/generate_stream"])
def test_client_leaves_while_queued(narrow, path):
    with closing(narrow.send("POST", "/generate", ENDLESS)):
        wait_for_counts(narrow, running=1, waiting=0)
        with closing(narrow.send("POST", path, ENDLESS)):
            wait_for_counts(narrow, running=1, waiting=1)
        wait_for_counts(narrow, running=1, waiting=0)
    assert_recovers(narrow)


def test_client_leaves_in_mid_prompt(narrow):
    with closing(narrow.send("POST", "/generate", {"inputs": "L" * (CONTEXT - 1)})):
        wait_until(lambda: narrow.health()["kv_pages_held"] > 1, "a second page")
    assert_recovers(narrow)


def test_clients_leave_while_their_bodies_are_read(narrow):
    for _ in range(6):
        narrow.send(
            "POST", "/generate", ENDLESS | {"inputs": "a " * 200_000, "truncate": 1}
        ).close()
    assert narrow.post("/tokenize", {"inputs": "a " * 200_000})[0] == 200
    assert_recovers(narrow)


def test_stop_string_frees_the_engine(narrow):
    assert narrow.post("/generate", ENDLESS | {"stop": "z"})[1]["generated_text"] == "xyz"
    assert_recovers(narrow)


def test_full_queue(narrow):
    running = narrow.send("POST", "/generate", ENDLESS)
    wait_for_counts(narrow, running=1, waiting=0)
    queued = narrow.send("POST", "/generate", {"inputs": "A"})
    wait_for_counts(narrow, running=1, waiting=1)
    for path in ("/generate", "/generate_stream"):
        status, headers, reply = narrow.request("POST", path, {"inputs": "A"})
        assert (status, headers["Retry-After"]) == (429, "1")
        assert strict_json(reply)["error_type"] == "overloaded"
    assert narrow.post("/generate", {"inputs": ""})[0] == 422

    large = narrow.send("POST", "/generate", {"inputs": "a " * 2_000_000})
    assert narrow.get("/health")[0] == 200
    assert large.getresponse().status == 422

    running.close()
    assert strict_json(queued.getresponse().read())["generated_text"] == "abcdef"
    assert_recovers(narrow)


def test_reader_that_starts_late_gets_every_event(narrow):
    """The events are more than the sockets hold, and the engine does not wait for the reader."""
    body = {"inputs": "L", "max_tokens": 3600, "top_n_tokens": 20}
    with closing(narrow.send("POST", "/generate_stream", body)) as connection:
        response = connection.getresponse()
        assert narrow.generate("A")["generated_text"] == "abcdef"
        assert "".join(event["token"]["text"] for event in read_events(response)) == "xyz" * 1200


def test_prompt_that_never_fits_the_pool(model):
    with Server(model, *ON_CPU, "--kv-tokens", 64) as server:
        status, reply = server.post("/generate", {"inputs": "L" * 100})
        assert status == 422
        assert "100 tokens" in reply["error"] and "is 64" in reply["error"]
        assert_recovers(server)


@pytest.fixture(scope="module")
def wide(model):
    launcher = ["prlimit", "--nofile=256:"]  # the soft limit, which the server must raise
    with Server(model, *ON_CPU, "--kv-tokens", 4096, launcher=launcher) as server:
        yield server


@pytest.mark.parametrize("count", [128, 256])
def test_many_sockets_become_ready_together(wide, count):
    connections = [wide.send("GET", "/health") for _ in range(count)]
    for connection in connections:
        connection.getresponse().read()
    wide.process.send_signal(signal.SIGSTOP)
    for connection in connections:
        connection.request("GET", "/health")
    wide.process.send_signal(signal.SIGCONT)
    for connection in connections:
        assert connection.getresponse().status == 200
        connection.close()


def test_default_options_hold_over_a_thousand_streams(wide):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    lengths = [1 + i % 7 for i in range(1100)]
    connections = [
        wide.send("POST", "/generate_stream", {"inputs": "L", "max_tokens": length})
        for length in lengths
    ]
    for connection, length in zip(connections, lengths, strict=True):
        *_, last = read_events(connection.getresponse())
        assert last["generated_text"] == "xyzxyzx"[:length]
    for connection in connections:
        connection.close()
    assert_recovers(wide)
