"""Every refusal: its status and message, and that it disturbs no other request."""

import socket
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from harness import TIMEOUT_S, Server, strict_json
from scripted import api_script

MAX_BODY_BYTES = 1_100_000


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = api_script().save(tmp_path_factory.mktemp("scripted"))
    flags = ["--max-context", 64, "--kv-tokens", 1024, "--max-body-bytes", MAX_BODY_BYTES]
    with Server(model, "--device", "cpu", "--threads", 1, *flags) as server:
        yield server
        server.wait_for_idle()


@pytest.fixture(autouse=True)
def neighbour(server):
    """Streams beside each test, and must get the answer of its solo run every time."""

    def stream():
        return server.stream("R", do_sample=True, seed=3, max_new_tokens=60)

    def repeat():
        while True:
            assert stream() == solo
            if done.is_set():
                return

    solo, done = stream(), Event()
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(repeat)
        yield
        done.set()
        result.result()


def assert_refused(server, body, status, *words):
    for path in ("/generate", "/generate_stream", "/"):
        got, reply = server.post(path, body)
        assert (got, reply["error_type"]) == (status, "validation"), reply
        assert all(word in reply["error"] for word in words), reply


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b'{"inputs": "A"',
        b"{'inputs': 'A'}",
        b'{"inputs": "A"} trailing',
        b'{"inputs": "\xff"}',
        b'{"inputs": "\\uZZZZ"}',
        b'{"inputs": "A", "temperature": NaN}',
        b"[" * 100_000,
        b'{"inputs": [' + b"1," * 500_001 + b"1]}",
    ],
    ids=lambda body: repr(body[:24]),
)
def test_broken_json(server, body):
    assert_refused(server, body, 400, "JSON")
    assert server.post("/tokenize", body)[0] == 400


@pytest.mark.parametrize(
    ("body", "word"),
    [
        (["A"], "object"),
        ({}, "inputs is missing"),
        ({"Inputs": "A"}, "inputs is missing"),
        ({"inputs": ""}, "empty"),
        ({"inputs": []}, "empty"),
        ({"inputs": 5}, "inputs"),
        ({"inputs": ["A", "B"]}, "one string"),
        ({"inputs": [1, -1]}, "inputs[1]"),
        ({"inputs": [1, None]}, "inputs[1]"),
        ({"inputs": [320]}, "vocabulary of 320"),
        ({"inputs": "A", "parameters": []}, "parameters"),
        ({"inputs": "A", "prompt": "B"}, "twice"),
        ({"inputs": "A", "max_tokens": 1, "parameters": {"max_new_tokens": 2}}, "twice"),
        (b'{"inputs": "A", "temperature": 1e999}', "temperature"),
    ],
)
def test_bad_body(server, body, word):
    assert_refused(server, body, 422, word)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_new_tokens", 0),
        ("max_new_tokens", "8"),
        ("temperature", -1),
        ("top_p", 1.5),
        ("seed", 2**64),
        ("stop", ["x" * 1025]),
        ("logit_bias", {"320": 1}),
        ("stop_token_ids", [320]),
        ("top_n_tokens", 101),
        ("details", "yes"),
        ("best_of", 2),
        ("typical_p", 1.1),
        ("grammar", {"type": "regex"}),
        ("watermark", True),
        ("adapter_id", "other"),
    ],
)
def test_bad_parameter_is_named(server, name, value):
    assert_refused(server, {"inputs": "A", "parameters": {name: value}}, 422, name)


@pytest.mark.parametrize("body", [{}, {"inputs": [1]}])
def test_tokenize_needs_text(server, body):
    status, reply = server.post("/tokenize", body)
    assert status == 422
    assert "inputs" in reply["error"]


def test_edge_of_the_context(server):
    reply = server.generate("L" * 63)
    assert (reply["generated_text"], reply["finish_reason"]) == ("x", "length")
    for length in (64, 65, 100_000):
        assert_refused(server, {"inputs": "L" * length}, 422, f"has {length} tokens", "is 64")
    assert_refused(server, {"inputs": "L" * 60, "min_tokens": 5}, 422, "60", "is 64")


def test_a_neighbours_penalty_is_its_own(server):
    for _ in range(10):
        assert "3" in server.generate("R", frequency_penalty=1.5)["generated_text"]


def test_nan_logits_fail_only_their_own_request(server):
    for _ in range(10):
        assert server.post("/generate", {"inputs": "N"})[0] == 424


def test_unknown_route_and_wrong_method(server):
    assert server.post("/no%22where", {"inputs": "A"}) == (
        404,
        {"error": 'there is no route /no"where', "error_type": "not_found"},
    )
    assert server.get("/%FF%0A")[0] == 404
    for method, path, allowed in [("GET", "/generate", "POST"), ("PUT", "/health", "GET, HEAD")]:
        status, headers, reply = server.request(method, path)
        assert (status, headers["Allow"]) == (405, allowed)
        assert strict_json(reply)["error_type"] == "method_not_allowed"
    status, _, reply = server.request("HEAD", "/health")
    assert (status, reply) == (200, b"")


def test_body_limit(server):
    body = b'{"inputs": "A"}'
    assert server.post("/generate", body.ljust(MAX_BODY_BYTES))[0] == 200
    for length in (MAX_BODY_BYTES + 1, 8 * MAX_BODY_BYTES):
        assert_refused(server, body.ljust(length), 413, str(MAX_BODY_BYTES))


@pytest.mark.parametrize(("n_pieces", "status"), [(2, 200), (12, 413)])
def test_chunked_body(server, n_pieces, status):
    connection = server.connect()
    connection.request("POST", "/generate", [b'{"inputs": "A"}'] + [b" " * 100_000] * n_pieces)
    assert connection.getresponse().status == status
    connection.close()


@pytest.mark.parametrize(
    "headers",
    [f"Content-Length: {MAX_BODY_BYTES + 1}\r\nExpect: 100-continue", f"Content-Length: {10**12}"],
)
def test_oversized_body_is_refused_before_it_is_sent(server, headers):
    with socket.create_connection(("127.0.0.1", server.port), TIMEOUT_S) as client:
        client.sendall(f"POST /generate HTTP/1.1\r\nHost: localhost\r\n{headers}\r\n\r\n".encode())
        assert client.makefile("rb").readline().startswith(b"HTTP/1.1 413")


def test_client_leaves_in_mid_upload(server):
    with socket.create_connection(("127.0.0.1", server.port), TIMEOUT_S) as client:
        client.sendall(b"POST /generate HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{")
        assert server.get("/health")[0] == 200
    assert server.generate("A")["generated_text"] == "abcdef"
