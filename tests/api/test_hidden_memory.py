"""A small body cannot make the server hold much memory by way of a template or a constraint."""

import json

import pytest

from harness import Server
from scripted import loop_script

MIB = 1 << 20
TEMPLATE = "{{ data | tojson(indent=4) }}{{ messages[0].content }}"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = loop_script().save(tmp_path_factory.mktemp("scripted"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    with Server(folder, "--device", "cpu", "--max-held-bytes", 16 * MIB) as server:
        yield server


def tokenize(server, content, data):
    messages = [{"role": "user", "content": content}]
    return server.post("/tokenize", {"messages": messages, "chat_template_kwargs": {"data": data}})


def test_a_template_may_not_inflate_a_chat(server):
    nested = [0] * 10_000
    for _ in range(50):
        nested = [nested]
    status, reply = tokenize(server, "", nested)
    assert status == 400 and "adds more than 1 MiB of text" in reply["error"]


def test_a_chat_may_be_longer_than_what_a_template_may_add(server):
    content = "abc " * (MIB // 3)
    status, reply = tokenize(server, content, 0)
    assert (status, reply["count"]) == (200, len(content) + 1)


def test_the_caches_of_constrained_choices_count_against_the_bound(server):
    body = {"prompt": "a", "max_tokens": 300, "min_tokens": 300, "seed": 1}
    body["guided_regex"] = r"(.{1,100}\.){1,10}"
    status, reply = server.post("/v1/completions", body | {"n": 32})
    assert (status, reply["error"]["code"]) == (413, "request_too_large")
    server.wait_for_idle()
    assert server.post("/v1/completions", body | {"n": 2})[0] == 200
