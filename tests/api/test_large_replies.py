"""Replies far larger than the server's memory arrive whole, and leave room for other requests."""

import gzip
import json
import socket
from contextlib import ExitStack, closing

import pytest

from harness import TIMEOUT_S, Server, read_events, strict_json
from scripted import api_script

MIB = 1 << 20
MAX_HELD_BYTES = 4 * MIB
GROWING = {"prompt": "L", "n": 128, "max_tokens": 500, "logprobs": 20}
BEST_OF = {"best_of": 32, "do_sample": True, "details": True}
GROWING_BEST_OF = {"inputs": "L", "min_tokens": 2000, "top_n_tokens": 20} | BEST_OF


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = api_script().save(tmp_path_factory.mktemp("scripted"), context=4096)
    with Server(model, "--device", "cpu", "--max-held-bytes", MAX_HELD_BYTES) as server:
        yield server


def echo(prompt, **options):
    return {
        "prompt": prompt,
        "echo": True,
        "n": 128,
        "max_tokens": 1,
        "truncate_prompt_tokens": 1,
    } | options


def read_chunks(server, body):
    status, _, reply = server.request("POST", "/v1/completions", body | {"stream": True})
    *events, done, rest = reply.split(b"\n\n")
    assert (status, done, rest) == (200, b"data: [DONE]", b"")
    return [strict_json(event.removeprefix(b"data:"))["choices"][0] for event in events]


def test_echo_larger_than_the_bound(server):
    prompt = '\x01é"€😀' * 4000
    status, _, reply = server.request("POST", "/v1/completions", echo(prompt))
    assert status == 200 and len(reply) > 2 * MAX_HELD_BYTES
    choices = strict_json(reply)["choices"]
    assert [(each["index"], each["text"]) for each in choices] == [(i, prompt) for i in range(128)]
    assert sorted(read_chunks(server, echo(prompt)), key=lambda each: each["index"]) == choices


def test_full_text_larger_than_the_bound(server):
    prompt = "a" * 300_000
    reply = server.generate(prompt, truncate=1, max_tokens=1, return_full_text=True, **BEST_OF)
    sequences = [reply, *reply["details"]["best_of_sequences"]]
    assert [each["generated_text"].startswith(prompt) for each in sequences] == [True] * 32


def test_scores_are_shared_by_a_prompts_choices(server):
    body = {"prompt": ["aé" * 100 + "A", "b" * 200], "echo": True, "logprobs": 20, "max_tokens": 1}
    body |= {"temperature": 0}
    alone = server.post("/v1/completions", body)[1]["choices"]
    assert [len(each["logprobs"]["top_logprobs"]) for each in alone] == [302, 201]
    expected = [alone[i // 8] | {"index": i} for i in range(16)]
    assert server.post("/v1/completions", body | {"n": 8})[1]["choices"] == expected
    assert sorted(read_chunks(server, body | {"n": 8}), key=lambda each: each["index"]) == expected


def test_long_tokenization(server):
    text = "a\n" * 50_000
    status, tokens = server.post("/tokenize", {"inputs": text})
    assert status == 200 and "".join(token["text"] for token in tokens) == text
    ids = [token["id"] for token in tokens]
    assert server.post("/tokenize", {"prompt": text})[1]["tokens"] == ids
    assert server.post("/detokenize", {"tokens": ids}) == (200, {"prompt": text})


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/tokenize", {"inputs": "a" * 400_000}),
        ("/v1/completions", {"prompt": ["a" * 1000] * 30, "prompt_logprobs": 20}),
        ("/v1/completions", json.dumps(GROWING).encode().ljust(MAX_HELD_BYTES - 100_000)),
        ("/generate", json.dumps(GROWING_BEST_OF).encode().ljust(MAX_HELD_BYTES - 100_000)),
    ],
    ids=["tokens", "prompt scores", "growing logprobs", "growing best_of"],
)
def test_data_larger_than_the_bound_is_refused(server, path, body):
    status, reply = server.post(path, body)
    assert status == 413 and f"at most {MAX_HELD_BYTES}" in str(reply)
    server.wait_for_idle()


def test_unread_replies_leave_room_for_small_requests(server):
    """Each holds a little under a quarter of the bound, and stands for 128 MB of JSON."""
    large = echo("a" * 900_000)
    with ExitStack() as stack:
        statuses = []
        while 429 not in statuses:
            connection = stack.enter_context(closing(server.send("POST", "/v1/completions", large)))
            statuses.append(connection.getresponse().status)
        assert statuses[:2] == [200, 200]
        assert server.generate("A")["generated_text"] == "abcdef"
        with closing(server.send("POST", "/generate_stream", {"inputs": "A"})) as stream:
            assert list(read_events(stream.getresponse()))[-1]["generated_text"] == "abcdef"


def test_prompt_copied_for_many_choices(server):
    """The engine's copies are large enough to be made off the event loop."""
    body = {"prompt": "a" * 4090 + "A", "n": 128, "max_tokens": 2, "temperature": 0}
    status, reply = server.post("/v1/completions", body)
    assert status == 200 and [each["text"] for each in reply["choices"]] == ["abcd"] * 128
    for _ in range(10):
        server.send("POST", "/v1/completions", body).close()
    server.wait_for_idle()


@pytest.mark.parametrize("path", ["/generate", "/v1/completions"])
def test_compressed_body(server, path):
    body = json.dumps({"prompt": "A"}).encode()
    status, headers, reply = server.request(
        "POST", path, gzip.compress(body), {"Content-Encoding": "gzip"}
    )
    assert (status, headers["Accept-Encoding"]) == (415, "identity")
    assert b"Content-Encoding: gzip is not supported" in reply
    assert server.request("POST", path, body, {"Content-Encoding": "identity"})[0] == 200


CHUNKED = b'f\r\n{"inputs": "A"}\r\n0\r\n\r\n'


@pytest.mark.parametrize(
    ("headers", "body", "statuses"),
    [
        ("Transfer-Encoding: chunked", CHUNKED, [200, 200]),
        ("Content-Length: 4\r\nTransfer-Encoding: chunked", CHUNKED, [200]),
        ("Content-Length: 15\r\nContent-Length: 99", b'{"inputs": "A"}', [200]),
        ("Transfer-Encoding: gzip, chunked", CHUNKED, [415]),
    ],
    ids=["chunked", "both", "two lengths", "compressed"],
)
def test_no_request_follows_a_body_whose_end_is_in_doubt(server, headers, body, statuses):
    first = f"POST /generate HTTP/1.1\r\nHost: localhost\r\n{headers}\r\n\r\n".encode() + body
    second = b"GET /ready HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n"
    with socket.create_connection(("127.0.0.1", server.port), TIMEOUT_S) as client:
        client.sendall(first + second)
        received = b"".join(iter(lambda: client.recv(65536), b""))
    assert [int(reply[:3]) for reply in received.split(b"HTTP/1.1 ")[1:]] == statuses
