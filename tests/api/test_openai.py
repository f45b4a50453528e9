"""The OpenAI routes, on scripted checkpoints. Tool calls and grammars have tests of their own."""

import json
import re

import pytest

from harness import Server, strict_json
from scripted import BOS, EOS, Script, api_script

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
CONTEXT = 64
SCRIPT = api_script()
# The prompt is the contents alone, so their last character picks the reply.
TEMPLATE = """\
{%- for message in messages %}
{%- if message.role == 'judge' %}{{ raise_exception('no judges') }}{% endif %}
{{- message.content }}
{%- endfor %}
{{- ending | default('') }}
{%- if reasoning_effort is defined %}{{ 'A' if enable_thinking else 'E' }}{% endif %}"""


def save(script, folder, template):
    script.save(folder, context=CONTEXT)
    (folder / "chat_template.jinja").write_text(template)
    return folder


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    script = api_script()
    script.branch("C", {"c": 22.0, "d": 22.0, EOS: 21.0})
    script.logits[[script.id("c"), script.id("d")]] = script.logits[script.id("C")]
    script.branch("H", {b"\xe2": 23.0, b"\xe3": 22.0, b"\xe4": 21.0})
    with Server(save(script, tmp_path_factory.mktemp("model"), TEMPLATE)) as running:
        yield running


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """Adds BOS and a leading space, may think, and samples greedily by its own defaults."""
    script = Script(words=["▁", "▁on", "<think>", "</think>"], sentencepiece=True)
    script.chain("O", "▁on")
    script.chain("T", "<think>", "h", "m", "</think>", "o", "k")
    for token in "R01":
        script.branch(token, {"0": 22.0, "1": 21.9})
    template = "{# <think></think> #}" + BOS + "{{ messages[-1].content }}"
    folder = save(script, tmp_path_factory.mktemp("llama"), template)
    (folder / "generation_config.json").write_text('{"do_sample": true, "top_k": 1}')
    with Server(folder) as running:
        yield running


def body_for(path, prompt, **options):
    given = {"messages": [{"role": "user", "content": prompt}]} if path == CHAT else {}
    return (given or {"prompt": prompt}) | options


def whole(server, path, prompt, **options):
    status, reply = server.post(path, body_for(path, prompt, **options))
    assert status == 200, reply
    return reply


def stream(server, path, prompt, **options):
    body = body_for(path, prompt, stream=True, **options)
    status, headers, reply = server.request("POST", path, body)
    assert status == 200, reply
    assert headers["Content-Type"].startswith("text/event-stream")
    *events, done, rest = reply.split(b"\n\n")
    assert (done, rest) == (b"data: [DONE]", b"")
    assert all(event.startswith(b"data: {") for event in events)
    return [strict_json(event.removeprefix(b"data: ")) for event in events]


def merge(total, part):
    """Adds a chunk's choice to those before it, as a client does."""
    for key, value in part.items():
        if isinstance(value, dict):
            merge(total.setdefault(key, {}), value)
        elif key != "index" and total.get(key) is not None:
            assert key not in ("finish_reason", "role") or (key, value) == ("role", None)
            total[key] += value or type(total[key])()
        else:
            total[key] = value


def choices(server, path, prompt, **options):
    """The choices of a whole reply, having checked that a stream adds up to the same."""
    reply = whole(server, path, prompt, **options)
    *chunks, last = stream(server, path, prompt, stream_options={"include_usage": True}, **options)
    assert (last["choices"], last["usage"]) == ([], reply["usage"])
    collected = {}
    for chunk in chunks:
        (choice,) = chunk["choices"]
        merge(collected.setdefault(choice["index"], {}), choice)
    if path == CHAT:
        assert list(collected) == sorted(collected)
        for choice in collected.values():
            choice["message"] = choice.pop("delta") | {"refusal": None}
    assert [collected[index] for index in sorted(collected)] == reply["choices"]
    return reply["choices"]


def text_of(choice):
    return choice["message"]["content"] if "message" in choice else choice["text"]


def outcome(server, path, prompt, **options):
    (choice,) = choices(server, path, prompt, **options)
    return text_of(choice), choice["finish_reason"]


def refusal(server, path, body):
    status, reply = server.post(path, body)
    assert status == 400, reply
    assert reply["error"].keys() == {"message", "type", "param", "code"}
    assert reply["error"]["type"] == "invalid_request_error"
    return reply["error"]


both_routes = pytest.mark.parametrize("path", [TEXT, CHAT])


def test_models(server):
    status, reply = server.get("/v1/models")
    (model,) = reply["data"]
    assert (status, reply["object"], model["object"]) == (200, "list", "model")
    assert (model["id"], model["max_model_len"]) == (server.get("/info")[1]["model_id"], CONTEXT)


@pytest.mark.parametrize(
    ("path", "prefix", "kind", "chunk_kind"),
    [
        (TEXT, "cmpl", "text_completion", "text_completion"),
        (CHAT, "chatcmpl", "chat.completion", "chat.completion.chunk"),
    ],
)
def test_envelope(server, path, prefix, kind, chunk_kind):
    reply = whole(server, path, "xA", model="dummy")
    assert reply.keys() == {"id", "object", "created", "model", "choices", "usage"}
    assert re.fullmatch(prefix + r"-\w{24}", reply["id"])
    assert (reply["object"], reply["model"]) == (kind, server.get("/info")[1]["model_id"])
    assert reply["usage"] == {
        "prompt_tokens": 2,
        "completion_tokens": 4,
        "total_tokens": 6,
        "prompt_tokens_details": {"cached_tokens": 0},
    }
    chunks = stream(server, path, "xA")
    ((chunk_id, _, found_kind),) = {(c["id"], c["created"], c["object"]) for c in chunks}
    assert chunk_id != reply["id"]
    assert found_kind == chunk_kind
    assert all(len(chunk["choices"]) == 1 and "usage" not in chunk for chunk in chunks)


@both_routes
@pytest.mark.parametrize(
    ("prompt", "options", "text", "reason"),
    [
        ("A", {}, "abcdef", "stop"),
        ("A", {"max_tokens": 2}, "abcd", "length"),
        ("A", {"max_tokens": 2, "max_completion_tokens": 1}, "ab", "length"),
        ("A", {"stop": "bcde"}, "a", "stop"),
        ("A", {"stop": [*"12345", "bcde"], "include_stop_str_in_output": True}, "abcde", "stop"),
        ("A", {"stop": "efg"}, "abcdef", "stop"),
        ("A", {"stop_token_ids": [SCRIPT.id("cd")]}, "ab", "stop"),
        ("A", {"ignore_eos": True, "max_tokens": 6}, "abcdef", "length"),
        ("A", {"logit_bias": {str(SCRIPT.id("cd")): 100}, "max_tokens": 2}, "cdcd", "length"),
        ("L", {"stop": "y", "min_tokens": 3}, "xyzx", "stop"),
        ("E", {}, "€", "stop"),
        ("E", {"max_tokens": 2}, "\ufffd", "length"),
        ("F", {}, "\ufffd!", "stop"),
        ("M", {}, "m", "stop"),
        ("Q", {}, '"\0\n', "stop"),
        ("?", {}, "", "stop"),
        ("R", {"temperature": 0, "max_tokens": 9}, "0" * 9, "length"),
        ("R", {"top_k": 1, "max_tokens": 9}, "0" * 9, "length"),
        ("R", {"min_p": 0.9, "top_k": -1, "max_tokens": 9}, "0" * 9, "length"),
        ("R", {"temperature": 0, "repetition_penalty": 2, "max_tokens": 4}, "0123", "length"),
    ],
)
def test_text_and_ending(server, path, prompt, options, text, reason):
    assert outcome(server, path, prompt, **options) == (text, reason)


def test_default_lengths(server):
    assert len(outcome(server, TEXT, "L")[0]) == 16
    assert len(outcome(server, CHAT, "L")[0]) == CONTEXT - 1


def test_role_comes_with_the_first_token(server):
    deltas = [chunk["choices"][0]["delta"] for chunk in stream(server, CHAT, "E")]
    assert deltas[0] == {"role": "assistant", "content": ""}
    assert deltas[1:] == [{"content": ""}, {"content": "€"}, {"content": ""}]
    (only,) = stream(server, CHAT, "?")
    assert only["choices"][0]["delta"] == deltas[0]
    assert only["choices"][0]["finish_reason"] == "stop"


@both_routes
def test_usage_in_every_chunk(server, path):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = stream(server, path, "A", stream_options=options)
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [1, 2, 3, 4, 4]
    chunks = stream(server, path, "A", stream_options={"include_usage": True})
    assert [chunk["usage"] for chunk in chunks[:-1]] == [None] * 4


@both_routes
@pytest.mark.parametrize("seed", [7, -7])
def test_several_choices(server, path, seed):
    found = choices(server, path, "C", n=12, seed=seed, max_tokens=4)
    assert len({text_of(choice) for choice in found}) > 3
    assert {choice["finish_reason"] for choice in found} == {"stop", "length"}


@pytest.mark.parametrize("options", [{}, {"seed": -1}])
def test_sampling_is_random_by_default(server, options):
    first, second = (whole(server, TEXT, "R", max_tokens=60, **options) for _ in range(2))
    assert first["choices"] != second["choices"]


def test_sampling_defaults_come_from_the_model(llama):
    assert outcome(llama, TEXT, "R", max_tokens=40)[0] == "0" * 40
    assert "1" in outcome(llama, CHAT, "R", max_tokens=40, top_k=-1, seed=1)[0]


@pytest.mark.parametrize("prompts", [["A", "xE"], [[ord("A")], [ord("x"), ord("E")]]])
def test_batches(server, prompts):
    found = choices(server, TEXT, prompts, n=2, echo=True)
    assert [choice["text"] for choice in found] == ["Aabcdef", "Aabcdef", "xE€", "xE€"]
    usage = whole(server, TEXT, prompts, n=2)["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (3, 16)


@pytest.mark.parametrize(("kept", "expected"), [(3, 3), (-1, CONTEXT - 10)])
@both_routes
def test_truncation(server, path, kept, expected):
    reply = whole(server, path, "x" * 99 + "A", truncate_prompt_tokens=kept, max_tokens=10)
    assert (text_of(reply["choices"][0]), reply["usage"]["prompt_tokens"]) == ("abcdef", expected)


@both_routes
def test_edge_of_the_context(server, path):
    assert outcome(server, path, "L" * (CONTEXT - 1)) == ("x", "length")
    for length, options in [(CONTEXT, {}), (CONTEXT + 1, {}), (60, {"min_tokens": 5})]:
        error = refusal(server, path, body_for(path, "L" * length, stream=True, **options))
        assert error["code"] == "context_length_exceeded"
        assert error["param"] == ("prompt" if path == TEXT else "messages")
        assert str(length) in error["message"]
        assert str(CONTEXT) in error["message"]


def test_a_clients_words_do_not_choose_the_code(server):
    body = body_for(CHAT, "A", tool_choice={"function": {"name": "a context of 3"}})
    error = refusal(server, CHAT, body)
    assert (error["param"], error["code"]) == ("tool_choice", "invalid_value")


def test_tokenize_renders_messages_as_a_chat_does(server, llama):
    body = body_for(CHAT, "a", chat_template_kwargs={"ending": "M"}, model="any")
    reply = {"tokens": list(b"aM"), "count": 2, "max_model_len": CONTEXT}
    assert server.post("/tokenize", body) == (200, reply)
    count = llama.post("/tokenize", body_for(CHAT, "O"))[1]["count"]
    assert count == whole(llama, CHAT, "O")["usage"]["prompt_tokens"]
    assert server.post("/tokenize", {"messages": [{"role": "judge", "content": ""}]})[0] == 400
    assert server.post("/tokenize", {"messages": []})[0] == 422
    assert server.post("/tokenize", body | {"prompt": "a"})[0] == 422


@both_routes
def test_leading_space_and_one_bos(llama, path):
    assert outcome(llama, path, "O") == (" on", "stop")
    assert whole(llama, path, "O")["usage"]["prompt_tokens"] == 3
    flipped = whole(llama, path, "O", add_special_tokens=path == CHAT)
    assert flipped["usage"]["prompt_tokens"] == (4 if path == CHAT else 2)


def test_reasoning(llama):
    (choice,) = choices(llama, CHAT, "T")
    message = choice["message"]
    assert (message["reasoning"], message["reasoning_content"]) == ("hm", "hm")
    assert message["content"] == "ok"
    (choice,) = choices(llama, CHAT, "T", include_reasoning=False)
    assert choice["message"] == {"role": "assistant", "content": "ok", "refusal": None}
    assert outcome(llama, TEXT, "T")[0] == "<think>hm</think>ok"


def test_what_reaches_the_template(server):
    messages = [
        {"role": "developer", "content": "a"},
        {"role": "assistant", "content": None},
        {"role": "tool", "content": "b", "tool_call_id": "abcdefghi"},
        {"role": "user", "content": [{"type": "text", "text": "A"}]},
    ]
    reply = whole(server, CHAT, "", messages=messages)
    assert (text_of(reply["choices"][0]), reply["usage"]["prompt_tokens"]) == ("abcdef", 3)
    assert outcome(server, CHAT, "?", chat_template_kwargs={"ending": "M"})[0] == "m"
    assert outcome(server, CHAT, "?", reasoning_effort="low")[0] == "abcdef"
    assert outcome(server, CHAT, "?", reasoning_effort="none")[0] == "€"
    options = {"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}}
    assert outcome(server, CHAT, "?", **options)[0] == "€"


def test_scoring_as_lm_evaluation_harness_does(llama):
    prompts = [list(b"R01"), list(b"R0")]
    options = {"echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0, "seed": 1234}
    for prompt, choice in zip(prompts, choices(llama, TEXT, prompts, **options), strict=True):
        logprobs = choice["logprobs"]
        assert logprobs["tokens"] == [*map(chr, prompt), "0"]
        assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
        columns = (logprobs[key][1:] for key in ("tokens", "token_logprobs", "top_logprobs"))
        for token, logprob, top in zip(*columns, strict=True):
            assert logprob == top[token]
            assert logprob == pytest.approx(-0.644397 if token == "0" else -0.744397, abs=1e-4)
            assert top.keys() == {"0", token}


def test_scoring_without_generating(server):
    (choice,) = choices(server, TEXT, "R1", echo=True, logprobs=0, max_tokens=0)
    assert (choice["text"], choice["finish_reason"]) == ("R1", "length")
    expected = pytest.approx(SCRIPT.logprob("R", "1"), abs=1e-4)
    assert choice["logprobs"]["top_logprobs"] == [None, {"1": expected}]
    assert outcome(server, TEXT, "R", echo=True, max_tokens=0) == ("R", "length")
    assert whole(server, TEXT, "R1", echo=True, max_tokens=0)["usage"]["completion_tokens"] == 0


def test_text_offsets_count_characters(server, llama):
    (choice,) = choices(server, TEXT, "é<mark>E", echo=True, logprobs=0)
    assert choice["text"] == "é<mark>E€"
    assert choice["logprobs"]["tokens"] == ["", "é", "<mark>", "E", "", "", "€", EOS]
    assert choice["logprobs"]["text_offset"] == [0, 0, 1, 7, 8, 8, 8, 9]
    (choice,) = choices(server, TEXT, "xA", logprobs=0)
    assert choice["logprobs"]["text_offset"] == [0, 2, 4, 6]
    (choice,) = choices(server, TEXT, "éxy?", echo=True, logprobs=0, truncate_prompt_tokens=2)
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("éxy?", [2, 3, 4])
    (choice,) = choices(llama, TEXT, "a O", echo=True, logprobs=0)
    assert choice["text"] == "a O on"
    assert choice["logprobs"]["tokens"] == [BOS, " ", "a", " ", "O", " on", EOS]
    assert choice["logprobs"]["text_offset"] == [0, 0, 0, 1, 2, 3, 6]


def test_tokens_that_read_alike_are_all_listed(server):
    options = {"logprobs": 3, "max_tokens": 1, "logit_bias": {str(0xE3): 50}}
    (choice,) = choices(server, TEXT, "H", **options)
    (top,) = choice["logprobs"]["top_logprobs"]
    assert list(top) == ["token_id:226", "\ufffd", "token_id:228"]
    assert choice["logprobs"]["token_logprobs"] == [top["\ufffd"]]
    (choice,) = choices(server, TEXT, "H", return_tokens_as_token_ids=True, **options)
    assert choice["logprobs"]["tokens"] == ["token_id:227"]
    assert list(choice["logprobs"]["top_logprobs"][0]) == [f"token_id:{i}" for i in (226, 227, 228)]


def test_chat_logprobs(server):
    (choice,) = choices(server, CHAT, "E", logprobs=True)
    content = choice["logprobs"]["content"]
    assert [entry["token"] for entry in content] == ["", "", "€", EOS]
    assert [entry["bytes"] for entry in content[:3]] == [[0xE2], [0x82], [0xAC]]
    assert all(entry["top_logprobs"] == [] for entry in content)
    (choice,) = choices(server, CHAT, "R", logprobs=True, top_logprobs=2, max_tokens=1, top_k=1)
    (entry,) = choice["logprobs"]["content"]
    first, second = entry.pop("top_logprobs")
    assert first == entry
    expected = pytest.approx(SCRIPT.logprob("R", "1"), abs=1e-4)
    assert second == {"token": "1", "logprob": expected, "bytes": [ord("1")]}


def test_later_choices_begin_without_logprobs(server):
    """The openai package would count them twice."""
    assert len(choices(server, CHAT, "A", n=3, logprobs=True)) == 3
    firsts = {}
    for chunk in stream(server, CHAT, "A", n=3, logprobs=True):
        (choice,) = chunk["choices"]
        firsts.setdefault(choice["index"], len(choice["logprobs"]["content"]))
    assert firsts == {0: 1, 1: 0, 2: 0}


def test_logprobs_are_finite(server):
    options = {"temperature": 0.001, "top_p": 0.1, "max_tokens": 1}
    (choice,) = choices(server, CHAT, "W", logprobs=True, top_logprobs=3, **options)
    top = choice["logprobs"]["content"][0]["top_logprobs"]
    assert [entry["logprob"] for entry in top] == [0, -9999, -9999]


@both_routes
def test_prompt_logprobs(server, path):
    reply = whole(server, path, "R03", prompt_logprobs=1, max_tokens=1)
    (choice,) = reply["choices"]
    assert choice["logprobs"] is None

    def entry(token, rank):
        logprob = pytest.approx(SCRIPT.logprob("R", token), abs=1e-4)
        return {str(ord(token)): {"logprob": logprob, "rank": rank, "decoded_token": token}}

    found = (reply if path == CHAT else choice)["prompt_logprobs"]
    assert found == [None, entry("0", 1), entry("0", 1) | entry("3", None)]


SCHEMA = {"const": 12}


@both_routes
@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"response_format": {"type": "text"}}, "abcdef"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}, "12"),
        ({"response_format": {"type": "json_schema", "value": {"schema": SCHEMA}}}, "12"),
        ({"response_format": {"type": "json_object", "value": SCHEMA}}, "12"),
        ({"response_format": {"type": "json", "value": json.dumps(SCHEMA)}}, "12"),
        ({"response_format": {"type": "regex", "value": "q{3}"}}, "qqq"),
        ({"guided_json": SCHEMA}, "12"),
        ({"guided_regex": "q{3}"}, "qqq"),
        ({"guided_choice": ["^(a|b)*.[+]{2}?\\$"]}, "^(a|b)*.[+]{2}?\\$"),
        ({"structured_outputs": {"json": SCHEMA, "regex": None}}, "12"),
        ({"structured_outputs": {"regex": "q{3}", "disable_any_whitespace": False}}, "qqq"),
        ({"structured_outputs": {"choice": ["no", "ab é\0", "maybe"]}}, "ab é\0"),
    ],
)
def test_spellings_of_a_constraint(server, path, options, text):
    assert outcome(server, path, "A", temperature=0, max_tokens=30, **options) == (text, "stop")


@pytest.mark.parametrize(
    "options",
    [{"response_format": {"type": "json_object"}}, {"structured_outputs": {"json_object": True}}],
)
def test_any_object(server, options):
    text, _ = outcome(server, CHAT, "A", temperature=0, logit_bias={str(ord("}")): 100}, **options)
    assert text == "{}"


@both_routes
def test_harmless_and_unknown_keys(server, path):
    quiet = {"user": "u", "metadata": {"a": "b"}, "store": True, "functions": [], "suffix": None}
    quiet |= {"best_of": 1, "skip_special_tokens": True, "priority": 0, "logprobs": False}
    assert "warnings" not in whole(server, path, "A", **quiet)
    options = {"colour": 1, "stream_options": {"stream": True, "include_obfuscation": False}}
    expected = ["unknown key ignored: colour", "unknown key ignored: stream"]
    assert whole(server, path, "A", **options)["warnings"] == expected
    first, *rest = stream(server, path, "A", **options)
    assert first["warnings"] == expected
    assert not any("warnings" in chunk for chunk in rest)


@both_routes
@pytest.mark.parametrize(
    "options",
    [
        {"model": 3},
        {"n": 0},
        {"n": 129},
        {"best_of": 2},
        {"max_tokens": 0},
        {"max_completion_tokens": -7},
        {"min_tokens": 5, "max_tokens": 4},
        {"temperature": -1},
        {"top_p": 1.5},
        {"seed": -0.5},
        {"stop": [1]},
        {"stop_token_ids": [9999]},
        {"logit_bias": {"9999": 1}},
        {"logprobs": 101},
        {"top_logprobs": 2},
        {"prompt_logprobs": 1, "stream": True},
        {"truncate_prompt_tokens": 0},
        {"stream_options": True},
        {"functions": [{"name": "f"}]},
        {"function_call": "auto"},
        {"suffix": "x"},
        {"use_beam_search": True},
        {"skip_special_tokens": "no"},
        {"guided_grammar": "root ::= x"},
        {"guided_choice": []},
        {"guided_choice": [1]},
        {"structured_outputs": {"grammar": "root ::= x"}},
        {"guided_regex": "(a"},
        {"guided_json": {"uniqueItems": True}},
        {"structured_outputs": {"regex": "(a"}},
        {"response_format": {"type": "json_object", "value": False}},
        {"response_format": "json"},
        {"response_format": {"type": "structural_tag"}},
        {"response_format": {"type": "regex"}},
        {"response_format": {"type": "json_schema", "json_schema": {"type": "object"}}},
    ],
    ids=json.dumps,
)
def test_a_bad_option_is_named(server, path, options):
    error = refusal(server, path, body_for(path, "A", **options))
    assert error["param"] == next(iter(options)), error


@pytest.mark.parametrize(
    ("path", "body", "param", "words"),
    [
        (TEXT, b"{", None, "JSON"),
        (TEXT, {}, "prompt", "missing"),
        (TEXT, {"prompt": []}, "prompt", "empty"),
        (TEXT, {"prompt": [[9999]]}, "prompt", "vocabulary"),
        (TEXT, body_for(CHAT, "A"), "messages", CHAT),
        (TEXT, {"prompt": "A", "guided_choice": [""]}, "guided_choice", "empty"),
        (CHAT, {}, "messages", "missing"),
        (CHAT, {"prompt": "A"}, "prompt", TEXT),
        (CHAT, body_for(CHAT, "A", echo=True), "echo", "not supported"),
        (CHAT, {"messages": [{"role": "judge", "content": "A"}]}, "messages", "no judges"),
    ],
)
def test_a_bad_input_is_explained(server, path, body, param, words):
    error = refusal(server, path, body)
    assert error["param"] == param
    assert words in error["message"]


@both_routes
def test_a_failure_while_generating(server, path):
    status, reply = server.post(path, body_for(path, "N", n=2))
    assert (status, reply["error"]["type"]) == (500, "server_error")
    _, _, events = server.request("POST", path, body_for(path, "N", stream=True))
    assert strict_json(events.split(b"data: ")[2]) == reply
    server.wait_for_idle()
