"""Each limit is passed, on a server that would die if it took much memory or time over that."""

import http.client
import json
import select
import socket
from contextlib import ExitStack, closing

import pytest

from harness import BUILD, TIMEOUT_S, Server, read_events, strict_json, wait_until
from scripted import api_script

MIB = 1 << 20
CONTEXT = 1 << 18
ENDLESS = {"inputs": "L", "max_tokens": CONTEXT - 1}
MAX_CONNECTIONS = 200
MAX_HELD_BYTES = 16 * MIB
MEMORY_CAP_MIB = 400


def capped(model, *flags):
    """AddressSanitizer reserves more than any limit of the kernel's allows, and has its own."""
    is_sanitized = b"__asan_init" in (BUILD / "gannet").read_bytes()
    launcher = ["prlimit", "--cpu=60"] + [f"--data={MEMORY_CAP_MIB * MIB}"] * (not is_sanitized)
    env = {"ASAN_OPTIONS": f"hard_rss_limit_mb={2 * MEMORY_CAP_MIB}:quarantine_size_mb=16"}
    on_cpu = ["--device", "cpu", "--threads", 1, "--kv-tokens", CONTEXT, "--max-batch", 1]
    return Server(model, *on_cpu, *flags, launcher=launcher, env=env)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return api_script().save(tmp_path_factory.mktemp("scripted"), context=CONTEXT)


@pytest.fixture(scope="module")
def shared(model):
    flags = ["--max-connections", MAX_CONNECTIONS, "--max-held-bytes", MAX_HELD_BYTES]
    with capped(model, *flags, "--max-backlog-bytes", 100_000) as server:
        yield server


@pytest.fixture
def server(shared):
    yield shared
    wait_until(lambda: shared.post("/generate", {"inputs": "A"})[0] == 200, "room to come back")
    shared.wait_for_idle()


def begin_post(server, n_bytes, path="/generate", start=b""):
    client = socket.create_connection(("127.0.0.1", server.port), TIMEOUT_S)
    head = f"POST {path} HTTP/1.1\r\nHost: a\r\nContent-Length: {n_bytes}\r\n\r\n"
    client.sendall(head.encode() + start)
    return client


def read_reply(client):
    response = http.client.HTTPResponse(client)
    response.begin()
    return response.status, response.headers, strict_json(response.read())


def assert_overloaded(reply, words):
    status, headers, body = reply
    assert (status, headers["Retry-After"]) == (429, "1")
    assert words in str(body)


def nest(depth):
    return {"type": "array", "items": nest(depth - 1)} if depth else {"type": "null"}


def schema(value):
    return {"grammar": {"type": "json", "value": value}}


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        ({"x": " " * (4 * MIB)}, 413, "4194304 bytes"),
        ({"x": nest(64)}, 400, "64"),
        ({"x": [0] * 500_000}, 400, "500000"),
        ({"stop": ["a"] * 65}, 422, "64"),
        ({"stop": "a" * 1025}, 422, "1024"),
        ({"best_of": 129, "do_sample": True}, 422, "128"),
        (schema({"enum": [f"{i * 7919:x}-{i}" * 8 for i in range(20_000)]}), 422, "too"),
        ({"grammar": {"type": "regex", "value": "a" * 65_537}}, 422, "grammar"),
        ({"inputs": "a" * 40_000, "best_of": 128, "do_sample": True}, 413, f"{MAX_HELD_BYTES}"),
    ],
    ids=["body", "depth", "values", "stops", "stop", "choices", "schema", "regex", "copies"],
)
def test_one_request_past_a_limit(server, options, status, words):
    got, reply = server.post("/generate", {"inputs": "A"} | options)
    assert got == status, reply
    assert words in reply["error"]


def test_connections(server):
    with ExitStack() as stack:
        first = stack.enter_context(closing(server.send("GET", "/health")))
        first.getresponse().read()
        for _ in range(MAX_CONNECTIONS):
            stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
        reply = server.request("POST", "/v1/completions", {"prompt": "A"})
        assert_overloaded(reply, f"{MAX_CONNECTIONS} connections")
        assert reply[1]["Connection"] == "close"
        assert {server.request("GET", path)[0] for path in ("/health", "/ready", "/metrics")} == {
            200
        }
        first.request("POST", "/generate", b'{"inputs": "A"}')
        assert first.getresponse().status == 200


def test_all_bodies_together(server):
    """Kept, the unfinished bodies would be more than the server's memory."""
    body = json.dumps({"inputs": "A"}).encode().ljust(4 * MIB)
    with ExitStack() as stack:
        clients = []
        for _ in range(MEMORY_CAP_MIB // 4 + 10):
            clients.append(stack.enter_context(begin_post(server, len(body))))
            clients[-1].sendall(body[:-1])
        assert server.get("/health")[0] == 200
        statuses = []
        for client in reversed(clients):
            client.sendall(body[-1:])
            reply = read_reply(client)
            statuses.append(reply[0])
            if reply[0] != 200:
                assert_overloaded(reply, f"{MAX_HELD_BYTES} bytes")
    assert 1 <= statuses.count(200) <= 8


def test_all_queued_prompts_together(server):
    """A short body, of which the engine holds a copy for each choice."""
    body = {"prompt": "a" * 20_000, "n": 128, "max_tokens": 1}
    with closing(server.send("POST", "/generate", ENDLESS)):
        wait_until(lambda: server.health()["running"] == 1, "the request to run")
        with closing(server.send("POST", "/v1/completions", body)):
            wait_until(lambda: server.health()["waiting"] == 128, "the choices to queue")
            reply = server.request("POST", "/v1/completions", body)
            assert_overloaded(reply, f"{MAX_HELD_BYTES} bytes")


def test_all_queued_constraints_together(server):
    """A body of 40 KB, whose compiled form takes about a megabyte."""
    names = [f"{i * 7919:x}-{i}" * 4 for i in range(900)]
    body = {"inputs": "A"} | schema({"enum": names})
    with ExitStack() as stack:
        stack.enter_context(closing(server.send("POST", "/generate", ENDLESS)))
        wait_until(lambda: server.health()["running"] == 1, "the request to run")
        connections = [
            stack.enter_context(closing(server.send("POST", "/generate", body))) for _ in range(40)
        ]
        answered = select.select([each.sock for each in connections], [], [], TIMEOUT_S)[0]
        assert_overloaded(read_reply(answered[0]), f"{MAX_HELD_BYTES} bytes")


def test_line_for_the_workers(server):
    """Bodies that are slow to tokenize keep every worker busy while more arrive."""
    long = "/generate", json.dumps({"inputs": "a " * 200_000}).encode()
    posts = [long] * 8 + [("/generate", b'{"inputs": "A"}'.ljust(17_000))] * 142

    def find_refusal():
        for connection, post in zip(connections, posts, strict=True):
            connection.request("POST", *post)
        responses = [connection.getresponse() for connection in connections]
        replies = [(each.status, each.headers, each.read()) for each in responses]
        return next((reply for reply in replies if reply[0] == 429), None)

    with ExitStack() as stack:
        connections = [stack.enter_context(closing(server.connect())) for _ in posts]
        for connection in connections:
            connection.request("GET", "/health")
            connection.getresponse().read()
        assert_overloaded(wait_until(find_refusal, "a full line"), "wait to be read")


def post_narrowly(server, path, body):
    """Linux sizes the sender's buffer by the segment, so with small ones a short reply fills it."""
    connection = server.connect()
    connection.sock = socket.socket()
    connection.sock.settimeout(TIMEOUT_S)
    connection.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 536)
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.sock.connect(("127.0.0.1", server.port))
    connection.request("POST", path, json.dumps(body))
    return closing(connection)


def test_slow_readers(server):
    """Both replies are more than the sockets hold."""
    body = {"inputs": "L", "max_tokens": 1500, "top_n_tokens": 20, "details": True}
    with (
        post_narrowly(server, "/generate_stream", body) as stream,
        post_narrowly(server, "/generate", body) as whole,
    ):
        server.wait_for_log(r"route=/generate .*outcome=too_slow")
        *tokens, last = read_events(stream.getresponse())
        assert [event["index"] for event in tokens] == list(range(1, len(tokens) + 1))
        assert last["error_type"] == "too_slow" and "100000 bytes" in last["error"]
        with pytest.raises(http.client.IncompleteRead):
            whole.getresponse().read()


def test_upload_time(model):
    with capped(model, "--max-upload-seconds", 0.3) as server:
        with begin_post(server, 100, "/v1/completions", b"{") as client:
            status, headers, reply = read_reply(client)
            assert (status, reply["error"]["code"]) == (408, "too_slow")
            assert "0.3 seconds" in reply["error"]["message"]
            assert client.recv(1) == b""
        server.wait_for_log(f"id={headers['X-Request-Id']} .*outcome=too_slow")


def test_queue_time(model):
    with capped(model, "--max-queue-seconds", 1e-9) as server:
        assert server.post("/generate", {"inputs": "A"})[0] == 200, "there was room for it"
        assert server.post("/tokenize", {"inputs": "a" * 256})[0] == 200, "it needs no worker"
        assert_overloaded(server.request("POST", "/tokenize", {"inputs": "a" * 257}), "to be read")
        with closing(server.send("POST", "/generate", ENDLESS)):
            wait_until(lambda: server.health()["running"] == 1, "the request to run")
            for path in ("/generate", "/generate_stream"):
                assert_overloaded(server.request("POST", path, {"inputs": "A"}), "queue")
        server.wait_for_idle()
