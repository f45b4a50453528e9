"""vLLM's and OpenAI's less common fields of a chat."""

from contextlib import closing

import pytest

from agent_model import save_agent_model
from harness import Server, strict_json, wait_until

CHAT = "/v1/chat/completions"
FLAGS = ["--device", "cpu", "--threads", 1]
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("weather", "tide")]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_agent_model(tmp_path_factory.mktemp("model"), context=100_000)


@pytest.fixture(
    scope="module",
    params=["--no-speculation", "--no-speculation=false"],
    ids=["plain", "speculating"],
)
def server(model, request):
    with Server(model, *FLAGS, "--kv-tokens", 4096, request.param) as server:
        yield server
        server.wait_for_idle()


def says(text, **fields):
    return {"messages": [{"role": "user", "content": text}], "temperature": 0} | fields


def choice(server, body):
    status, reply = server.post(CHAT, body)
    assert status == 200, reply
    assert "warnings" not in reply
    return reply["choices"][0]


def prompt_of(server, body):
    return server.post("/detokenize", server.post("/tokenize", body)[1])[1]["prompt"]


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"verbosity": "low", "bad_words": []}, "xyz" * 8),
        ({"bad_words": ["z"]}, "xyw" * 8),
        ({"bad_words": ["zxyz", "q"]}, "xyzxyw" * 4),
        ({"bad_words": ["Lxyz"]}, "xyz" * 8),
        ({"allowed_token_ids": list(b"xyw")}, "xyw" * 8),
        ({"bad_words": ["z"], "guided_regex": "[w-z]+"}, "xyw" * 8),
    ],
)
def test_banned_tokens(server, fields, text):
    body = says("xyzxyzxyzxyzL", max_tokens=24, **fields)
    assert choice(server, body)["message"]["content"] == text


@pytest.mark.parametrize("budget", [0, 1, 13])
@pytest.mark.parametrize("fields", [{}, {"guided_regex": "!"}])
def test_reasoning_ends_at_its_budget(server, budget, fields):
    reply = choice(server, says("T", thinking_token_budget=budget, max_tokens=40, **fields))
    assert reply["message"].get("reasoning", "") == "m" * budget
    assert (reply["message"]["content"], reply["finish_reason"]) == ("!", "stop")


def test_a_budget_leaves_other_replies_alone(server):
    reply = choice(server, says("L", thinking_token_budget=1, max_tokens=6))
    assert reply["message"]["content"] == "xyzxyz"
    reply = choice(server, says("T", thinking_token_budget=-1, max_tokens=6))
    assert reply["message"]["reasoning"] == "m" * 5


@pytest.mark.parametrize(
    "fields",
    [
        {"allowed_token_ids": []},
        {"allowed_token_ids": [320]},
        {"allowed_token_ids": [ord("x")], "bad_words": ["x"]},
        {"bad_words": [""]},
        {"bad_words": "x"},
        {"bad_words": ["x"] * 1025},
        {"thinking_token_budget": -2},
        {"priority": 0.5},
    ],
)
def test_refusals_name_the_field(server, fields):
    status, reply = server.post(CHAT, says("L", **fields))
    assert status == 400
    assert next(iter(fields)) in reply["error"]["message"]


def test_token_ids(server):
    body = says("L", max_tokens=3, return_token_ids=True)
    prompt = server.post("/tokenize", body)[1]["tokens"]
    reply = server.post(CHAT, body)[1]
    assert (reply["prompt_token_ids"], reply["choices"][0]["token_ids"]) == (prompt, list(b"xyz"))

    events = server.request("POST", CHAT, body | {"stream": True})[2].split(b"\n\n")[:-2]
    chunks = [strict_json(event.removeprefix(b"data: ")) for event in events]
    assert [chunk.get("prompt_token_ids") for chunk in chunks] == [prompt, None, None]
    assert [chunk["choices"][0]["token_ids"] for chunk in chunks] == [[id] for id in b"xyz"]

    body = {"prompt": ["aL", "y"], "max_tokens": 1, "return_token_ids": True, "temperature": 0}
    choices = server.post("/v1/completions", body)[1]["choices"]
    ids = [(bytes(each["prompt_token_ids"]), bytes(each["token_ids"])) for each in choices]
    assert ids == [(b"aL", b"x"), (b"y", b"z")]


def allowing(mode, *tools):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(tools)}}


@pytest.mark.parametrize("tool_choice", ["none", allowing("required", TOOLS[1])])
def test_all_tools_stay_in_the_prompt(server, tool_choice):
    prompt = prompt_of(server, says("?", tools=TOOLS, tool_choice=tool_choice))
    assert prompt == prompt_of(server, says("?", tools=TOOLS))
    assert '"name": "weather"' in prompt


@pytest.mark.parametrize("tool_choice", ["none", allowing("auto", TOOLS[1])])
def test_a_call_that_is_not_allowed_is_not_written(server, tool_choice):
    body = says("?", tools=TOOLS, max_tokens=40)
    assert choice(server, body)["message"]["tool_calls"][0]["function"]["name"] == "weather"
    assert "weather" not in str(choice(server, body | {"tool_choice": tool_choice})["message"])


def test_only_allowed_tools_are_called(server):
    body = says("?", tools=TOOLS, max_tokens=200, tool_choice=allowing("required", TOOLS[1]))
    calls = choice(server, body | {"thinking_token_budget": 0})["message"]["tool_calls"]
    assert {call["function"]["name"] for call in calls} == {"tide"}
    status, reply = server.post(CHAT, body | {"tools": TOOLS[:1]})
    assert (status, reply["error"]["param"]) == (400, "tool_choice")


@pytest.mark.parametrize("thinking", ["Hmm.", [{"type": "text", "text": "Hmm."}]])
def test_a_thinking_part_is_reasoning(server, thinking):
    parts = [{"type": "thinking", "thinking": thinking}, {"type": "text", "text": "Six."}]
    prompt = prompt_of(server, {"messages": [{"role": "assistant", "content": parts}]})
    assert "<think>Hmm.</think>Six." in prompt


def test_a_lower_priority_leaves_the_queue_sooner(model):
    with Server(model, *FLAGS, "--kv-tokens", 100_000, "--max-batch", 1) as server:
        with closing(server.send("POST", CHAT, says("L"))):
            wait_until(lambda: server.health()["running"] == 1, "the first request to run")
            waiting = {}
            for priority in (1, 0, -1):
                waiting[priority] = server.send(
                    "POST", CHAT, says("L", priority=priority, stream=True)
                )
                wait_until(lambda: server.health()["waiting"] == len(waiting), "it to queue")
        # Each is endless, so its stream can begin only once those before it have left.
        for n_behind, priority in [(2, -1), (1, 0), (0, 1)]:
            with closing(waiting[priority]) as connection, connection.getresponse():
                assert server.health()["waiting"] == n_behind
