"""Requests as real clients send them, on every route that generates, whole and streamed."""

import json

import pytest

from harness import Server, strict_json
from scripted import MARK, api_script

TEXT, CHAT, TGI, TGI_CHAT = "/v1/completions", "/v1/chat/completions", "/generate", "/"
CONTEXT = 64
TEMPLATE = (
    "{% for message in messages %}{{ message.content }}"
    "{% for call in message.tool_calls %}{{ call.function.name }}{% endfor %}{% endfor %}"
)
XYZ = "xyz" * 400

every_route = pytest.mark.parametrize("path", [TEXT, CHAT, TGI, TGI_CHAT])


def save(folder, context=CONTEXT):
    api_script().save(folder, context=context)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(save(tmp_path_factory.mktemp("model")), "--threads", 1) as running:
        yield running


def body_for(path, prompt, **options):
    if path in (CHAT, TGI_CHAT):
        return {"messages": [{"role": "user", "content": prompt}]} | options
    return {"prompt": prompt} | options


def read_choice(reply):
    reply = reply[0] if isinstance(reply, list) else reply
    if "choices" not in reply:
        return reply["generated_text"] or "", reply.get("finish_reason")
    (choice,) = reply["choices"]
    message = choice.get("message") or choice.get("delta")
    return message["content"] if message else choice["text"], choice["finish_reason"]


def answer(server, path, prompt, **options):
    """The text and finish reason, having checked that a stream gives the same."""
    body = body_for(path, prompt, temperature=0, **options)
    status, reply = server.post(path, body)
    assert status == 200, reply
    lines = server.request("POST", path, body | {"stream": True})[2].splitlines()
    events = [strict_json(line[5:]) for line in lines if line.startswith(b"data: {")]
    texts, reasons = zip(*map(read_choice, events), strict=True)
    assert ("".join(texts), reasons[-1]) == read_choice(reply)
    return read_choice(reply)


def refusal(server, path, body, param):
    """The message, which is the same for a stream."""
    status, reply = server.post(path, body)
    assert server.post(path, body | {"stream": True}) == (status, reply)
    if path in (TGI, TGI_CHAT):
        assert status == 422, reply
        return reply["error"]
    assert (status, reply["error"]["param"]) == (400, param), reply
    return reply["error"]["message"]


@every_route
@pytest.mark.parametrize("limit", [CONTEXT, 4096, 2**31 - 1])
def test_a_generous_limit_runs_to_the_end_of_the_context(server, path, limit):
    assert answer(server, path, "..L", max_tokens=limit) == (XYZ[: CONTEXT - 3], "length")


@pytest.mark.parametrize("path", [TEXT, CHAT])
def test_a_generous_limit_does_not_truncate_a_prompt_that_fits(server, path):
    body = body_for(path, "..L", max_tokens=4096, truncate_prompt_tokens=-1)
    assert server.post(path, body)[1]["usage"]["prompt_tokens"] == 3


@every_route
def test_minus_one_is_no_limit(server, path):
    assert answer(server, path, "L", max_tokens=-1) == answer(server, path, "L")
    body = body_for(path, "L", max_tokens=-7)
    assert "max_tokens" in refusal(server, path, body, "max_tokens")


def test_minus_one_leaves_the_other_spelling_in_force(server):
    assert answer(server, CHAT, "L", max_tokens=2, max_completion_tokens=-1)[0] == "xy"


@every_route
def test_an_empty_stop_is_ignored(server, path):
    for stop in ("", [""]):
        assert answer(server, path, "A", stop=stop)[0] == "abcdef"
    assert answer(server, path, "A", stop=["", "d"], include_stop_str_in_output=False)[0] == "abc"


@every_route
def test_special_tokens_are_spelled_on_request(server, path):
    assert answer(server, path, "M")[0] == "m"
    assert answer(server, path, "M", skip_special_tokens=False)[0] == f"{MARK}m"


@pytest.mark.parametrize("half", ["\ud83d", "\ude00"], ids=["high", "low"])
def test_half_an_emoji_is_a_replacement_character(server, half):
    for path in (TEXT, CHAT):
        reply = server.post("/tokenize", body_for(path, f"cut {half}"))[1]
        assert bytes(reply["tokens"]).decode() == "cut \ufffd"
    for path in (TEXT, CHAT, TGI, TGI_CHAT):
        assert answer(server, path, f"{half}A")[0] == "abcdef"
    assert answer(server, TEXT, f"{half}😀", echo=True)[0] == "\ufffd😀"


@pytest.mark.parametrize("path", [CHAT, TGI_CHAT])
def test_a_message_needs_content(server, path):
    user = {"role": "user", "content": "A"}
    for message in ({"role": "user", "text": "go"}, {"role": "assistant", "tool_calls": []}):
        words = refusal(server, path, {"messages": [user, message]}, "messages")
        assert "messages[1]: content is missing" in words
    calls = [{"type": "function", "function": {"name": "f", "arguments": "{}"}}]
    for rest in ({"tool_calls": calls}, {"reasoning": "Hm."}, {"content": None}):
        assert server.post(path, {"messages": [{"role": "assistant"} | rest, user]})[0] == 200


@every_route
@pytest.mark.parametrize(("n_prompt", "min_tokens"), [(100, 0), (CONTEXT, 0), (60, 5)])
def test_an_overflow_has_the_words_that_clients_match(server, path, n_prompt, min_tokens):
    body = body_for(path, "L" * n_prompt, min_tokens=min_tokens)
    words = refusal(server, path, body, "messages" if path == CHAT else "prompt")
    assert words.startswith("This model's maximum context length is 64 tokens")
    assert f"has {n_prompt} tokens" in words


@pytest.mark.parametrize("base", ["", "/", "/v1/", "/v1/v1", "//v1"])
def test_a_base_url_slightly_off(server, base):
    for path in (TEXT, CHAT):
        off = base + path.removeprefix("/v1")
        for body in (body_for(path, "A"), body_for(path, "A", stream=True)):
            assert server.request("POST", off + "/", body)[0] == 200
        assert read_choice(server.post(off, body_for(path, "A"))[1]) == ("abcdef", "stop")
        assert server.post(off, {"n": 0}) == server.post(path, {"n": 0})
        assert server.get(off) == server.get(path)
    assert server.get(f"{base}/models") == server.get("/v1/models")
    assert server.get(f"{base}/models/org/name") == server.get("/v1/models/org/name")


def test_a_public_route_has_one_spelling(server):
    assert server.request("POST", "//generate", {"inputs": "A"})[0] == 200
    for path in ("/metrics/", "//metrics", "/v1/metrics"):
        assert server.get(path)[0] == 404


@pytest.mark.parametrize(
    ("flag", "expected"),
    [(None, [16, 1099, 1024, 1024]), (5, [5, 5, 5, 5]), (1050, [16, 1050, 1050, 1050])],
)
def test_max_new_tokens_holds_on_every_route(tmp_path, flag, expected):
    flags = ["--max-new-tokens", flag] if flag else []
    with Server(save(tmp_path, 1100), "--threads", 1, *flags) as server:
        for path, n_tokens in zip([TEXT, CHAT, TGI, TGI_CHAT], expected, strict=True):
            assert read_choice(server.post(path, body_for(path, "L"))[1])[0] == XYZ[:n_tokens]
            assert answer(server, path, "L", max_tokens=20)[0] == XYZ[:20]


def test_logprobs_are_not_refused_for_what_a_long_context_could_hold(tmp_path):
    with Server(save(tmp_path, 32768), "--threads", 1, "--kv-tokens", 32768) as server:
        for limit in ({}, {"max_tokens": 32000}):
            options = {"n": 5, "logprobs": True, "top_logprobs": 20} | limit
            status, reply = server.post(CHAT, body_for(CHAT, "A", **options))
            assert status == 200, reply
            assert [choice["message"]["content"] for choice in reply["choices"]] == ["abcdef"] * 5


def test_a_checkpoint_may_hold_pythons_json_and_a_request_may_not(tmp_path):
    save(tmp_path)
    unused = {"time_step_limit": [0.0, float("inf")], "others": [float("-inf"), float("nan")]}
    (tmp_path / "generation_config.json").write_text("{}")
    (tmp_path / "tokenizer_config.json").write_text("{}")
    (tmp_path / "special_tokens_map.json").write_text("{}")
    for path in tmp_path.glob("*.json"):
        path.write_text(json.dumps(unused | json.loads(path.read_text())))
    with Server(tmp_path, "--threads", 1) as server:
        assert answer(server, CHAT, "A")[0] == "abcdef"
        status, reply = server.post(TEXT, body_for(TEXT, "A") | unused)
        assert (status, reply["error"]["code"]) == (400, "invalid_json")
        assert "JSON" not in server.log()


def test_a_prompt_is_scored_once_for_all_its_choices(tmp_path):
    with Server(save(tmp_path, 1024), "--threads", 1, "--max-step-tokens", 64) as server:

        def score(letter, n):
            before = server.health()["steps"]
            body = {"prompt": letter * 618, "prompt_logprobs": 1, "max_tokens": 1, "n": n}
            choices = server.post(TEXT, body)[1]["choices"]
            return [choice["prompt_logprobs"] for choice in choices], server.health()[
                "steps"
            ] - before

        scores, n_steps = score("a", 8)
        assert n_steps < 2 * score("b", 1)[1]
        (alone,), _ = score("a", 1)
        assert len(alone) == 618
        assert scores == score("a", 8)[0] == [alone] * 8  # the second time, its pages are cached
