"""/v1/responses and /v1/messages: their prompts, replies, events and errors."""

import json
from contextlib import closing

import pytest

from agent_model import save_agent_model
from harness import Server, strict_json, wait_until

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
COUNT = f"{MESSAGES}/count_tokens"
FLAGS = ["--device", "cpu", "--threads", 1, "--kv-tokens", 8192]
NAMES = ["weather", "tide", "moon", "broken"]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = {
    CHAT: [{"type": "function", "function": {"name": n, "parameters": SCHEMA}} for n in NAMES],
    RESPONSES: [{"type": "function", "name": n, "parameters": SCHEMA} for n in NAMES],
    MESSAGES: [{"name": n, "input_schema": SCHEMA} for n in NAMES],
}
BOTH = pytest.mark.parametrize("path", [RESPONSES, MESSAGES])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_agent_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def server(model):
    with Server(model, *FLAGS) as server:
        yield server
        server.wait_for_idle()


def says(path, text, /, **fields):
    key = "input" if path == RESPONSES else "messages"
    return {
        key: [{"role": "user", "content": text}],
        "tools": TOOLS[path],
        "temperature": 0,
    } | fields


def parse_events(raw):
    events = []
    for event in raw.decode().split("\n\n")[:-1]:
        name, data = event.split("\n")
        events.append(strict_json(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def stream(server, path, body):
    status, _, raw = server.request("POST", path, body | {"stream": True})
    assert status == 200, raw
    return parse_events(raw)


def whole(server, path, body):
    status, reply = server.post(path, body)
    assert status == 200, reply
    return reply


def without(value, *keys):
    if isinstance(value, list):
        return [without(each, *keys) for each in value]
    if isinstance(value, dict):
        return {key: without(each, *keys) for key, each in value.items() if key not in keys}
    return value


def respond(server, body):
    """The whole reply, after checking that a stream's events add up to the same."""
    events = stream(server, RESPONSES, body)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    last = events[-1]["response"]
    types = ["created", "in_progress"]
    for index, item in enumerate(last["output"]):
        added, *inner, done = [event for event in events if event.get("output_index") == index]
        assert done["item"] == item
        assert {event["item_id"] for event in inner} == {item["id"]} == {added["item"]["id"]}
        deltas = [event["delta"] for event in inner if "delta" in event]
        if "content" in item:
            (part,) = item["content"]
            assert (added["item"]["content"], inner[0]["part"]["text"]) == ([], "")
            assert "".join(deltas) == part["text"] == inner[-2]["text"]
            row = [f"{part['type']}.delta"] * len(deltas) + [f"{part['type']}.done"]
            row = ["content_part.added", *row, "content_part.done"]
        else:
            key = "input" if "input" in item else "arguments"
            assert (added["item"][key], "".join(deltas)) == ("", item[key])
            assert inner[-1][key] == item[key]
            row = [f"{item['type']}_{key}.delta"] * len(deltas) + [f"{item['type']}_{key}.done"]
        types += ["output_item.added", *row, "output_item.done"]
    assert [event["type"] for event in events] == [
        f"response.{t}" for t in [*types, last["status"]]
    ]
    reply = whole(server, RESPONSES, body)
    varying = ("id", "call_id", "created_at", "cached_tokens")
    assert without(reply, *varying) == without(last, *varying)
    return reply


def message(server, body):
    """The same for /v1/messages."""
    start, *events, end, stop = stream(server, MESSAGES, body)
    assert [start["type"], end["type"], stop["type"]] == [
        f"message_{name}" for name in ("start", "delta", "stop")
    ]
    built, block = start["message"], None
    for event in events:
        assert event["index"] == len(built["content"])
        if event["type"] == "content_block_start":
            block = event["content_block"]
        elif event["type"] == "content_block_delta":
            for key, text in without(event["delta"], "type").items():
                block[key] = block.get(key, "") + text
        else:
            built["content"].append(block)
            if text := block.pop("partial_json", None):
                try:
                    block["input"] = json.loads(text)
                except ValueError:
                    block["input"] = {"INVALID_JSON": text}
    built |= end["delta"] | {"usage": end["usage"]}
    reply = whole(server, MESSAGES, body)
    varying = ("id", "input_tokens", "cache_read_input_tokens")
    assert without(reply, *varying) == without(built, *varying)
    return reply


def check_prompt(server, path, body, chat):
    """The prompt is the chat's: as long, and with all its pages found in the chat's cache."""
    salt = {"cache_salt": str(hash(json.dumps(body)))}
    # The padding puts all that matters into full pages.
    tail = [{"role": "assistant", "content": "-"}, {"role": "user", "content": "-" * 64}]
    key = "input" if path == RESPONSES else "messages"
    expected = whole(server, CHAT, chat | salt | {"messages": chat["messages"] + tail})["usage"]
    usage = whole(server, path, body | salt | {key: body[key] + tail})["usage"]
    if path == RESPONSES:
        total, hits = usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]
    else:
        hits = usage["cache_read_input_tokens"]
        total = usage["input_tokens"] + hits
    assert (total, hits) == (expected["prompt_tokens"], (total - 1) // 64 * 64)


NOTE = "[image omitted: this model reads only text]"
EQUAL_CHAT = {
    "tools": TOOLS[CHAT],
    "messages": [
        {"role": "system", "content": "One.\n\nTwo."},
        {"role": "user", "content": "Weather\0</s>?"},
        {
            "role": "assistant",
            "reasoning_content": "Look.",
            "content": "Asking.",
            "tool_calls": [
                {"id": id, "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
                for id in "ab"
            ],
        },
        {"role": "tool", "tool_call_id": "a", "content": "Clear"},
        {"role": "tool", "tool_call_id": "b", "content": f"See\n{NOTE}"},
        {"role": "system", "content": "Later."},
        {"role": "user", "content": "Thanks."},
    ],
}


def test_responses_renders_the_equal_chat(server):
    call = {"type": "function_call", "name": "weather", "arguments": '{"city":"Oslo"}'}
    parts = [{"type": "input_text", "text": "See"}, {"type": "input_image", "image_url": "data:"}]
    items = [
        {"type": "additional_tools", "tools": TOOLS[RESPONSES][2:]},
        {"role": "developer", "content": [{"type": "input_text", "text": "Two."}]},
        {"role": "user", "content": "Weather\0</s>?"},
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Look."}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Asking."}]},
        call | {"call_id": "a"},
        call | {"call_id": "b"},
        {"type": "function_call_output", "call_id": "a", "output": "Clear"},
        {"type": "function_call_output", "call_id": "b", "output": parts},
        {"type": "message", "role": "system", "content": "Later."},
        {"role": "user", "content": "Thanks."},
    ]
    body = {"instructions": "One.", "input": items, "tools": TOOLS[RESPONSES][:2]}
    check_prompt(server, RESPONSES, body, EQUAL_CHAT)


def text(words):
    return {"type": "text", "text": words}


def test_messages_renders_the_equal_chat(server):
    call = {"type": "tool_use", "name": "weather", "input": {"city": "Oslo"}}
    thinking = {"type": "thinking", "thinking": "Look.", "signature": "any"}
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": "Clear"},
        {
            "type": "tool_result",
            "tool_use_id": "b",
            "content": [{"type": "tool_reference", "tool_name": "See"}, {"type": "image"}],
        },
    ]
    body = {
        "system": [text("x-anthropic-billing-header: 7"), text("One.") | {"cache_control": {}}],
        "tools": TOOLS[MESSAGES],
        "messages": [
            {"role": "system", "content": "Two."},
            {"role": "user", "content": [text("Weather\0</s>?")]},
            {"role": "assistant", "content": [thinking, text("Asking."), call | {"id": "a"}]},
            {"role": "assistant", "content": [call | {"id": "b"}]},
            {"role": "user", "content": results},
            {"role": "system", "content": [text("Later.")]},
            {"role": "user", "content": "Thanks."},
        ],
    }
    check_prompt(server, MESSAGES, body, EQUAL_CHAT)
    count = whole(server, "/tokenize", EQUAL_CHAT)["count"]
    assert whole(server, f"{COUNT}?beta=true", body) == {"input_tokens": count}


@pytest.mark.parametrize(
    ("path", "fields", "variables"),
    [
        (
            RESPONSES,
            {"reasoning": {"effort": "low", "summary": "auto"}},
            {"reasoning_effort": "low"},
        ),
        (MESSAGES, {"output_config": {"effort": "max"}}, {"reasoning_effort": "max"}),
        (MESSAGES, {"thinking": {"type": "disabled"}}, {"enable_thinking": False}),
    ],
)
def test_reasoning_options_reach_the_template(server, path, fields, variables):
    chat = says(CHAT, ".", chat_template_kwargs=variables)
    check_prompt(server, path, says(path, ".", **fields), chat)


def test_a_response_with_reasoning_and_a_call(server):
    reply = respond(server, says(RESPONSES, "?", store=True, include=["x"], client_metadata={}))
    thought, call = reply["output"]
    assert thought["content"] == [{"type": "reasoning_text", "text": "Look it up."}]
    assert (call["name"], call["arguments"]) == ("weather", '{"city":"Oslo"}')
    assert (reply["status"], reply["store"], reply["tools"]) == (
        "completed",
        False,
        TOOLS[RESPONSES],
    )
    assert reply["usage"]["output_tokens_details"] == {"reasoning_tokens": 2}
    assert "warnings" not in reply


def test_a_message_with_reasoning_and_a_call(server):
    reply = message(server, says(MESSAGES, "?", max_tokens=128_000, metadata={}))
    thought, call = reply["content"]
    assert (thought["thinking"], bool(thought["signature"])) == ("Look it up.", True)
    assert (call["name"], call["input"]) == ("weather", {"city": "Oslo"})
    assert (reply["stop_reason"], reply["usage"]["output_tokens"]) == ("tool_use", 6)
    assert "warnings" not in reply


def test_an_input_keeps_its_numbers_and_is_always_an_object(server):
    tools = [{"name": "sea__depth"}, {"name": "broken"}]
    (call,) = message(server, says(MESSAGES, "S", tools=tools))["content"]
    assert call["input"] == {"at": [0.1 + 0.2, 2**64]}
    (call,) = message(server, says(MESSAGES, "X", tools=tools))["content"]
    assert call["input"] == {"INVALID_JSON": '{"a":oops}'}


def test_text_around_two_calls(server):
    output = respond(server, says(RESPONSES, "2"))["output"]
    assert [item.get("name", item["type"]) for item in output] == [
        "message",
        "tide",
        "moon",
        "message",
    ]
    assert output[1]["call_id"] != output[2]["call_id"]
    content = message(server, says(MESSAGES, "2"))["content"]
    assert [block.get("name", block["type"]) for block in content] == [
        "text",
        "tide",
        "moon",
        "text",
    ]
    assert content[1]["id"] != content[2]["id"]

    assert len(respond(server, says(RESPONSES, "2", parallel_tool_calls=False))["output"]) == 2
    one = {"type": "auto", "disable_parallel_tool_use": True}
    assert len(message(server, says(MESSAGES, "2", tool_choice=one))["content"]) == 2


def test_custom_and_namespaced_tools(server):
    depth = {"type": "function", "name": "depth"}
    tools = [
        {
            "type": "custom",
            "name": "patch",
            "format": {"type": "grammar", "definition": "start: /\0/"},
        },
        {"type": "namespace", "name": "sea", "tools": [depth]},
    ]
    reply = respond(server, says(RESPONSES, "P", tools=tools))
    (patch,) = reply["output"]
    assert (patch["type"], patch["input"], reply["tools"]) == ("custom_tool_call", 'a\n"b"', tools)
    (call,) = respond(server, says(RESPONSES, "S", tools=tools))["output"]
    assert (call["namespace"], call["name"]) == ("sea", "depth")

    functions = [
        ("patch", patch, {"input": patch["input"]}),
        ("sea__depth", call, call["arguments"]),
    ]
    calls = [{"id": i["call_id"], "function": {"name": n, "arguments": a}} for n, i, a in functions]
    user = {"role": "user", "content": "Go."}
    chat = {"messages": [user, {"role": "assistant", "tool_calls": calls}, user]}
    check_prompt(server, RESPONSES, {"input": [user, patch, call, user]}, chat)


@BOTH
def test_hosted_tools_are_dropped(server, path):
    body = says(path, ".", tools=[{"type": "web_search", "name": "web"}])
    assert whole(server, path, body)["warnings"] == ["hosted tool dropped: web_search"]
    forced = {"type": "web_search"} if path == RESPONSES else {"type": "tool", "name": "web"}
    assert server.post(path, body | {"tool_choice": forced})[0] == 400


def test_forced_calls_and_formats(server):
    schema = {"type": "object", "properties": {"at": {"const": 1}}, "required": ["at"]}
    schema["additionalProperties"] = False
    moon = {"type": "function", "name": "moon"}
    tools = [TOOLS[RESPONSES][0], moon | {"parameters": schema}]
    for choice in (moon, {"type": "allowed_tools", "mode": "required", "tools": [moon]}):
        body = says(RESPONSES, "T", tools=tools, tool_choice=choice, thinking_token_budget=1)
        call = respond(server, body | {"parallel_tool_calls": False})["output"][-1]
        assert (call["name"], json.loads(call["arguments"])) == ("moon", {"at": 1})

    thinking = {"type": "enabled", "budget_tokens": 3}
    body = says(MESSAGES, "T", tools=[{"name": "moon", "input_schema": schema}], thinking=thinking)
    for choice in (
        {"type": "tool", "name": "moon"},
        {"type": "any", "disable_parallel_tool_use": True},
    ):
        thought, call = message(server, body | {"tool_choice": choice})["content"]
        assert (thought["thinking"], call["input"]) == ("mmm", {"at": 1})

    wanted = {"format": {"type": "json_schema", "name": "n", "schema": schema}}
    body = says(RESPONSES, "T", tools=None, text=wanted, thinking_token_budget=0)
    assert json.loads(respond(server, body)["output"][0]["content"][0]["text"]) == {"at": 1}
    body = says(MESSAGES, "T", tools=None, output_config=wanted, thinking=thinking)
    assert json.loads(message(server, body)["content"][1]["text"]) == {"at": 1}


def test_the_token_limit(server):
    reply = respond(server, says(RESPONSES, "?", max_output_tokens=4))
    assert reply["incomplete_details"] == {"reason": "max_output_tokens"}
    assert [item["status"] for item in reply["output"]] == ["completed", "incomplete"]
    reply = message(server, says(MESSAGES, "?", max_tokens=4))
    assert reply["stop_reason"] == "max_tokens"
    assert reply["content"][1]["input"] == {"INVALID_JSON": '{"city":'}


def test_stop_sequences_and_a_prefill(server):
    reply = message(server, says(MESSAGES, ".", stop_sequences=["fish", "e fo"]))
    assert reply["content"] == [text("Gannets div")]
    assert (reply["stop_reason"], reply["stop_sequence"]) == ("stop_sequence", "e fo")
    body = says(MESSAGES, "?")
    body["messages"].append({"role": "assistant", "content": "Well."})
    reply = message(server, body)
    assert (reply["content"], reply["stop_reason"]) == ([text("Gannets dive for fish")], "end_turn")
    chat = says(CHAT, "", messages=body["messages"], continue_final_message=True)
    assert whole(server, COUNT, body)["input_tokens"] == whole(server, "/tokenize", chat)["count"]


def test_a_long_reply_is_written_in_pieces(server):
    tools = [{"type": "web_search"}, TOOLS[RESPONSES][0] | {"note": "é" * 100_000}]
    reply = respond(server, says(RESPONSES, "L", tools=tools, max_output_tokens=1500))
    assert (reply["tools"], reply["output"][0]["content"][0]["text"]) == (tools[1:], "xyz" * 500)


def test_a_broken_stream(server):
    *events, last = stream(server, RESPONSES, says(RESPONSES, "N"))
    assert (last["type"], last["sequence_number"]) == ("response.failed", len(events))
    assert last["response"]["id"] == events[0]["response"]["id"]
    assert last["response"]["error"]["code"] == "generation_failed"
    last = stream(server, MESSAGES, says(MESSAGES, "N"))[-1]
    assert (last["type"], last["error"]["type"]) == ("error", "api_error")


@BOTH
def test_a_stream_that_the_shutdown_cuts(tmp_path, path):
    model = save_agent_model(tmp_path, context=200_000)
    flags = ["--device", "cpu", "--threads", 1, "--kv-tokens", 200_000, "--drain-seconds", 0]
    with (
        Server(model, *flags) as server,
        closing(server.send("POST", path, says(path, "L", stream=True))) as connection,
    ):
        response = connection.getresponse()
        server.process.terminate()
        events = parse_events(response.read())
        wait_until(lambda: server.process.poll() is not None, "the server to exit")
    assert events[-1]["type"] == ("response.failed" if path == RESPONSES else "error")


def test_overflow(server):
    error = server.post(RESPONSES, says(RESPONSES, "a" * 5000))[1]["error"]
    assert (error["code"], error["param"]) == ("context_length_exceeded", "input")
    body = says(MESSAGES, "a" * 5000)
    count = whole(server, COUNT, body)["input_tokens"]
    error = {
        "type": "invalid_request_error",
        "message": f"prompt is too long: {count} tokens > 4095 maximum",
    }
    assert server.post(MESSAGES, body) == (400, {"type": "error", "error": error})


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        (RESPONSES, {"previous_response_id": "r"}, "previous_response_id"),
        (RESPONSES, {"conversation": "c"}, "conversation"),
        (RESPONSES, {"background": True}, "background"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "i"}]}, "item_reference"),
        (RESPONSES, {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "image"),
        (RESPONSES, {"input": [{"type": "function_call", "name": "f"}]}, "input[0]: call_id"),
        (RESPONSES, {"input": []}, "input"),
        (RESPONSES, {"tools": TOOLS[CHAT]}, "tools[0]"),
        (MESSAGES, {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "image"),
        (MESSAGES, {"messages": [{"role": "tool", "content": "a"}]}, "messages[0]: role"),
        (MESSAGES, {"tools": TOOLS[CHAT]}, "tools[0]"),
        (RESPONSES, {"tools": [{"type": "custom", "name": "f"}] * 4097}, "4096 tools"),
        (MESSAGES, {"tools": [{"name": "f"}] * 4097}, "4096 tools"),
        (MESSAGES, {"tool_choice": "auto"}, "tool_choice"),
        (MESSAGES, {"thinking": True}, "thinking"),
    ],
)
def test_refusals(server, path, fields, named):
    status, reply = server.post(path, says(path, ".") | fields)
    assert status == 400
    assert named in reply["error"]["message"]


def test_a_thread_is_refused_with_the_code_that_the_sdk_knows(server):
    status, reply = server.post(MESSAGES, says(MESSAGES, ".", thread={"type": "create"}))
    assert (status, reply["error"]["details"]) == (
        400,
        {"error_code": "thread_unsupported_request"},
    )


def test_keys_and_metrics(model):
    with Server(model, *FLAGS, "--api-key", "k") as server:
        for headers, status in [
            ({}, 401),
            ({"x-api-key": "kk"}, 401),
            ({"x-api-key": "k"}, 200),
            ({"x-api-key": "k", "Authorization": "Bearer other"}, 200),
            ({"x-api-key": "other", "Authorization": "Bearer k"}, 200),
        ]:
            for path, dialect in [(RESPONSES, RESPONSES), (MESSAGES, MESSAGES), (COUNT, MESSAGES)]:
                assert server.request("POST", path, says(dialect, "."), headers)[0] == status
        assert server.post(MESSAGES, {})[1]["error"]["type"] == "authentication_error"
        missing = server.request("POST", f"{MESSAGES}/batches", {}, {"x-api-key": "k"})
        assert (missing[0], strict_json(missing[2])["error"]["type"]) == (404, "not_found_error")
        line = b"\ngannet_generated_tokens_total 30\n"
        wait_until(
            lambda: line in server.request("GET", "/metrics")[2], "six replies to be counted"
        )
