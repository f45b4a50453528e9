"""The prefix cache through the real server: what hits, what usage says, and that no bit changes."""

import random
from contextlib import closing

import pytest

from harness import Server, strict_json, wait_until
from scripted import loop_script

PAGE = 64
CONTEXT = 4096
TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
FLAGS = ["--device", "cpu", "--threads", 1, "--max-step-tokens", 48]
SHORT = {"max_tokens": 4, "ignore_eos": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = loop_script().save(tmp_path_factory.mktemp("model"), CONTEXT, attends=True)
    (folder / "chat_template.jinja").write_text("{% for m in messages %}{{m.content}}{% endfor %}")
    return folder


@pytest.fixture(scope="module")
def server(model):
    with Server(model, *FLAGS, "--kv-tokens", 4 * CONTEXT) as server:
        yield server
        server.wait_for_idle()


@pytest.fixture(scope="module")
def uncached(model):
    with Server(model, *FLAGS, "--kv-tokens", CONTEXT, "--no-prefix-cache") as server:
        yield server


def text(seed, length):
    """A token a letter. The tests share a server, and their seeds keep them apart."""
    return "".join(random.Random(seed).choices("abcdefghijklmnop", k=length))


def ask(server, prompt, **options):
    """The reply, with its logprobs, and apart from it the number of hits."""
    reply = server.generate(prompt, details=True, **SHORT | options)
    return reply, reply["usage"].pop("cached_tokens")


def hits(server, prompt, **options):
    return ask(server, prompt, **options)[1]


def complete(server, prompt, **options):
    status, reply = server.post(TEXT, {"prompt": prompt, "logprobs": 2} | SHORT | options)
    assert status == 200, reply
    return reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize(("length", "n_cached"), [(63, 0), (64, 0), (65, 64), (200, 192)])
def test_a_repeated_prompt_hits_its_full_pages(server, uncached, length, n_cached):
    prompt = text(length, length)
    expected, _ = ask(uncached, prompt)
    assert ask(server, prompt) == (expected, 0)
    assert ask(server, prompt) == (expected, n_cached)


def test_a_page_hits_only_after_the_same_pages(server, uncached):
    first, other, second, tail = (text(f"order{i}", PAGE) for i in range(4))
    before, _ = ask(server, first + second + tail)
    for prompt, n_cached in [(other + second + tail, 0), (first + other + tail, PAGE)]:
        expected, _ = ask(uncached, prompt)
        assert ask(server, prompt) == (expected, n_cached)
        assert expected != before


def test_the_flag_turns_it_off(uncached):
    assert [hits(uncached, text("off", 200)) for _ in range(2)] == [0, 0]
    assert uncached.health()["kv_pages_cached"] == 0


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ["/generate", "/generate_stream", "/", TEXT, CHAT])
def test_every_route_reports_hits_and_keeps_salts_apart(server, path, stream):
    prompt = text(f"{path}{stream}", 100)
    body = {"messages": [{"role": "user", "content": prompt}]} if path == CHAT else {}
    body = (body or {"prompt": prompt}) | SHORT
    body |= {"stream": stream, "stream_options": {"include_usage": True}}

    def cached_tokens(salt):
        status, _, raw = server.request("POST", path, body | {"cache_salt": salt})
        assert status == 200, raw
        last = raw.removesuffix(b"data: [DONE]\n\n").strip().split(b"\n\n")[-1]
        reply = strict_json(last.removeprefix(b"data: "))
        usage = (reply[0] if isinstance(reply, list) else reply)["usage"]
        return usage.get("prompt_tokens_details", usage)["cached_tokens"]

    salts = ["é" * 127 + "ab", None, "é" * 127 + "ac"]
    assert [cached_tokens(salt) for salt in salts] == [0, 0, 0]
    assert [cached_tokens(salt) for salt in [*salts, ""]] == [PAGE] * 4


@pytest.mark.parametrize("salt", ["é" * 128 + "a", 7, "a\0b"])
def test_a_bad_salt_is_refused(server, salt):
    body = {"prompt": "a", "cache_salt": salt}
    status, reply = server.post(TEXT, body)
    assert (status, reply["error"]["param"]) == (400, "cache_salt")
    assert server.post("/generate", body)[0] == 422


def test_the_next_turn_hits_what_was_generated(server, uncached):
    prompt = list(text("turn", 30).encode())
    reply, _ = ask(server, prompt, max_tokens=170, temperature=1.1, seed=1)
    prompt += [token["id"] for token in reply["details"]["tokens"]] + list(b"more")
    assert ask(server, prompt) == (ask(uncached, prompt)[0], 3 * PAGE)


def test_penalties_count_the_tokens_that_were_hits(server, uncached):
    prompt = "b" * PAGE + "a"
    expected, _ = ask(uncached, prompt, repetition_penalty=50)
    assert (expected["generated_text"][0], ask(server, prompt)[0]["generated_text"][0]) == (
        "d",
        "b",
    )
    assert ask(server, prompt, repetition_penalty=50) == (expected, PAGE)


def test_usage_counts_a_prompt_once_for_all_its_choices(server, uncached):
    prompts = [text("once", 140), text("twice", 70)]
    expected, _ = complete(uncached, prompts, n=3, seed=1)
    assert complete(server, prompts, n=3, seed=1) == (expected, 0)
    assert complete(server, prompts, n=3, seed=1) == (expected, 3 * PAGE)


def test_choices_hold_their_prompt_once(server):
    n_shared, n_own, n = 10, 4, 4
    body = {"n": n, "max_tokens": n_own * PAGE - 1, "ignore_eos": True}

    def pages_held_while_all_run():
        """None if the request has ended between two looks."""
        server.wait_for_idle()
        before = server.health()["steps"]
        prompt = text(f"held{before}", n_shared * PAGE + 1)

        def look():
            health = server.health()
            return health if health["steps"] > before + 20 else None

        with closing(server.send("POST", TEXT, body | {"prompt": prompt})):
            health = wait_until(look, "the prompt to be read")
        return health["kv_pages_held"] if health["running"] == n else None

    n_held = wait_until(pages_held_while_all_run, "all choices to be seen running")
    assert n_shared + n <= n_held <= n_shared + n * n_own


def test_the_least_recently_used_pages_go_first(model):
    old, middle, recent, new = (text(f"age{i}", 2 * PAGE + 1) for i in range(4))
    with Server(model, *FLAGS, "--kv-tokens", 7 * PAGE) as server:
        assert [hits(server, prompt) for prompt in (old, middle, recent)] == [0, 0, 0]
        server.wait_for_idle()
        assert server.health()["kv_pages_cached"] == 6
        assert [hits(server, prompt) for prompt in (old, new)] == [2 * PAGE, 0]
        assert [hits(server, prompt) for prompt in (old, recent, middle)] == [2 * PAGE, 2 * PAGE, 0]


def test_a_prompt_that_was_cut_in_prefill_is_answered_as_by_a_fresh_server(server, uncached):
    prompt = text("cut", 12 * PAGE + 1)
    expected, _ = ask(uncached, prompt)

    def cut_half_way():
        """False if the prompt was through before the server saw the client leave."""
        server.wait_for_idle()
        before = server.health()["steps"]
        salt = str(before)
        body = {"inputs": prompt, "cache_salt": salt} | SHORT
        with closing(server.send("POST", "/generate", body)):
            wait_until(lambda: server.health()["steps"] > before + 3, "some chunks")
        server.wait_for_idle()
        ask(server, text("between", 100), cache_salt=salt)
        reply, n_cached = ask(server, prompt, cache_salt=salt)
        assert reply == expected
        return 0 < n_cached < 12 * PAGE

    wait_until(cut_half_way, "a cut in the middle of the prompt")


def test_prompt_logprobs_are_whole_when_the_prompt_is_cached(server, uncached):
    prompt = text("scored", 150)
    expected, _ = complete(uncached, prompt, echo=True, temperature=0)
    assert len(expected[0]["logprobs"]["token_logprobs"]) == 150 + SHORT["max_tokens"]
    for _ in range(2):
        assert complete(server, prompt, echo=True, temperature=0) == (expected, 0)
        assert hits(server, prompt) == 2 * PAGE
