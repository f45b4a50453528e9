"""Where stop strings apply, and where the reply to a continued message starts."""

import json

import pytest
from test_tools import HERMES, PICK_WEATHER, TOOLS, TURNS, chat, refusal

from harness import Server
from scripted import MARK, Script, byte_level_alphabet

CITY = '{"city": "New York"}'
CALL = ["<tool_call>\n", '{"name": "weather", "arguments": {"city": "New Y', 'ork"}}\n</tool_call>']
REPLIES = {
    "C": ["In New", *CALL, "See York now"],
    "J": ['{"city": "New ', 'York"}'],
    "T": ["<think>Q: when?", "</think>\n\nAt six. Q", ": more"],
    "Z": ["hmm", "</think>", "yes"],
    "S": ["ab", MARK, "cd"],
}
# As Qwen3's does, `closed` puts an empty reasoning block before the last assistant's text.
TEMPLATE = TURNS.replace("SPELLING", HERMES).replace(
    "{{ message.content or '' }}",
    "{{ {'open': '<think>', 'closed': '<think></think>'}[block] if block and loop.last }}"
    "{{ message.content }}",
)
SCHEMA = {"const": json.loads(CITY)}
FORMAT = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    def spell(word):
        return "".join(byte_level_alphabet()[byte] for byte in word.encode())

    script = Script(words=[spell(w) for words in REPLIES.values() for w in words if w != MARK])
    for key, words in REPLIES.items():
        script.chain(key, *map(spell, words))
    script.chain("Y", spell(CALL[2]))
    folder = script.save(tmp_path_factory.mktemp("parsing"), context=1024)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    with Server(folder) as server:
        yield server


def test_a_stop_string_passes_over_a_call(server):
    called = {"calls": [("weather", CITY)], "finish": "tool_calls"}
    assert chat(server, "C", tools=TOOLS, stop="York") == called | {"content": "In New\nSee "}
    for stop in ["tool", "}\n", "New\nSee"]:
        reply = chat(server, "C", tools=TOOLS, stop=stop)
        assert reply == called | {"content": "In New\nSee York now"}
    assert chat(server, "C", tools=TOOLS, stop="New") == {"content": "In ", "finish": "stop"}


def test_it_does_so_where_the_reply_is_not_split(server):
    body = {"messages": [{"role": "user", "content": "C"}], "tools": TOOLS}
    _, reply = server.post("/generate", body | {"parameters": {"stop": ["York"]}})
    assert reply["generated_text"] == "".join(REPLIES["C"]).removesuffix(" now")


def test_a_stop_string_passes_over_reasoning(server):
    reply = chat(server, "T", stop="Q:")
    assert reply == {"reasoning": "Q: when?", "content": "At six. ", "finish": "stop"}


def test_a_stop_string_that_is_a_marker_ends_the_reply_there(server):
    assert chat(server, "T", stop="</think>") == {"reasoning": "Q: when?", "finish": "stop"}
    reply = chat(server, "C", tools=TOOLS, stop="</tool_call>")
    assert reply == {"content": "In New", "calls": [("weather", CITY)], "finish": "tool_calls"}


def test_a_stop_string_cuts_nothing_that_a_grammar_holds(server):
    reply = chat(server, "J", response_format=FORMAT, stop="York")
    assert json.loads(reply["content"]) == json.loads(CITY)
    tools = [{"function": {"name": "weather", "parameters": SCHEMA}}]
    fields = {"tool_choice": PICK_WEATHER, "chat_template_kwargs": {"block": "closed"}}
    reply = chat(server, "", tools=tools, stop="York", **fields)
    assert json.loads(reply["calls"][0][1]) == json.loads(CITY)
    for held in [{"guided_regex": "New York"}, {"guided_choice": ["New York"]}]:
        _, reply = server.post("/v1/completions", {"prompt": "J", "stop": "Y"} | held)
        assert reply["choices"][0]["text"] == "New York"


def continued(text, block=None, role="assistant"):
    return {
        "messages": [{"role": "user", "content": "<think>"}, {"role": role, "content": text}],
        "continue_final_message": True,
        "chat_template_kwargs": {"block": block},
    }


@pytest.mark.parametrize(
    ("fields", "is_open"),
    [
        (continued("<think>\nZ"), True),
        (continued("<think>\nZ", "closed"), True),
        (continued("Z", "open"), True),
        (continued("<think>a</think>Z"), False),
        (continued("a</think>Z", "open"), False),
        (continued("Z"), False),
        (continued("Say <think>Z"), False),
        (continued("<think>Z", role="user"), False),
    ],
)
def test_a_continued_message_leaves_reasoning_open_or_closed(server, fields, is_open):
    parts = {"reasoning": "hmm", "content": "yes"} if is_open else {"content": "hmm</think>yes"}
    assert chat(server, None, **fields) == parts | {"finish": "stop"}


def test_a_grammar_waits_for_continued_reasoning(server):
    reply = chat(server, None, guided_choice=["yes"], **continued("<think>Z"))
    assert reply == {"reasoning": "hmm", "content": "yes", "finish": "stop"}


def test_a_continued_call_comes_whole(server):
    fields = continued("So " + CALL[0] + CALL[1]) | {"tools": TOOLS}
    reply = chat(server, None, **fields)
    assert reply == {
        "calls": [("weather", CITY)],
        "content": "\nSee York now",
        "finish": "tool_calls",
    }
    assert "inside a tool call" in refusal(server, tool_choice="required", **fields)


def test_special_tokens_are_spelled_on_request(server):
    assert chat(server, "S")["content"] == "abcd"
    assert chat(server, "S", skip_special_tokens=False)["content"] == f"ab{MARK}cd"
