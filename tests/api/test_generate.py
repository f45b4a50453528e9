"""What /generate, /generate_stream, POST /, /tokenize and /info answer, on a scripted model."""

import json
from collections import Counter

import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import GenerationError, ValidationError

from harness import Server, read_events, run_gannet, strict_json
from scripted import BOS, EOS, MARK, Script, api_script

SCRIPT = api_script()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return SCRIPT.save(tmp_path_factory.mktemp("scripted"))


@pytest.fixture(scope="module")
def server(model):
    flags = ["--max-new-tokens", 20, "--max-batch", 4, "--max-queue", 6, "--max-step-tokens", 16]
    with Server(model, "--device", "cpu", "--dtype", "float16", "--threads", 1, *flags) as server:
        yield server
        server.wait_for_idle()


def token_texts(events):
    return [event["token"]["text"] for event in events]


def generate_both_ways(server, inputs, **parameters):
    """The whole reply, once the stream has been seen to say the same."""
    whole = server.generate(inputs, details=True, **parameters)
    events = server.stream(inputs, details=True, **parameters)
    assert [event["token"] for event in events] == whole["details"]["tokens"]
    for key in ("generated_text", "finish_reason", "usage"):
        assert events[-1][key] == whole[key]
    return whole


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"stream": True}, "a stream"),
        ({"do_sample": True}, "sampling"),
        ({"top_k": 5}, "top_k"),
        ({"best_of": 2}, "best_of"),
        ({"repetition_penalty": 1.1}, "repetition_penalty"),
        ({"frequency_penalty": 0.1}, "frequency_penalty"),
        ({"presence_penalty": -0.1}, "presence_penalty"),
        ({"logit_bias": {"1": 1}}, "logit_bias"),
        ({"grammar": {"type": "regex", "value": "a"}}, "grammar"),
        ({"stop": "a"}, "stop"),
        ({"top_n_tokens": 1}, "top_n_tokens"),
        ({"num_beams": 17}, "16"),
    ],
)
def test_what_beams_cannot_honour_is_named(server, options, name):
    status, reply = server.post("/generate", {"inputs": "A", "num_beams": 2} | options)
    assert status == 422
    assert "num_beams" in reply["error"]
    assert name in reply["error"]


def test_beams_take_options_that_are_off_and_the_most_stop_tokens(server):
    off = {"do_sample": False, "temperature": 1, "repetition_penalty": 1, "stop": [], "best_of": 1}
    reply = server.generate("A", num_beams=16, stop_token_ids=[*range(1, 49)], max_tokens=4, **off)
    assert (reply["generated_text"], reply["finish_reason"]) == ("abcdef", "eos_token")
    assert server.post("/generate_stream", {"inputs": "A", "num_beams": 2})[0] == 422
    assert server.stream("A", num_beams=1, length_penalty=2)[-1]["generated_text"] == "abcdef"


def test_whole_reply(server):
    assert server.generate("hi A") == {
        "generated_text": "abcdef",
        "finish_reason": "eos_token",
        "usage": {
            "prompt_tokens": 4,
            "completion_tokens": 4,
            "total_tokens": 8,
            "cached_tokens": 0,
        },
    }


def test_details(server):
    def token(name, special=False):
        logprob = pytest.approx(0, abs=1e-5)
        return {"id": SCRIPT.id(name), "text": name, "logprob": logprob, "special": special}

    assert server.generate("A", details=True)["details"] == {
        "finish_reason": "eos_token",
        "generated_tokens": 4,
        "seed": None,
        "prefill": [],
        "tokens": [token("ab"), token("cd"), token("ef"), token(EOS, special=True)],
    }


def test_stream_events_and_headers(server):
    connection = server.send("POST", "/generate", {"inputs": "hA", "stream": True, "details": True})
    response = connection.getresponse()
    assert response.headers["Content-Type"] == "text/event-stream"
    assert response.headers["X-Accel-Buffering"] == "no"
    *earlier, last = events = list(read_events(response))
    assert [event["index"] for event in events] == [1, 2, 3, 4]
    assert token_texts(events) == ["ab", "cd", "ef", EOS]
    assert all(event["generated_text"] is None and event["details"] is None for event in earlier)
    assert last["generated_text"] == "abcdef"
    assert last["details"] == {
        "finish_reason": "eos_token",
        "generated_tokens": 4,
        "seed": None,
        "input_length": 2,
    }
    connection.request("GET", "/health")
    assert connection.getresponse().status == 200
    connection.close()
    assert server.stream("A")[-1]["details"] is None


def test_root_gives_an_array_of_one(server):
    assert server.post("/", {"inputs": "A"}) == (200, [server.generate("A")])


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": "L", "max_tokens": 4},
        {"inputs": "L", "max_new_tokens": 4},
        {"inputs": [76], "parameters": {"max_tokens": 4}},
        {"inputs": "L", "prompt": "L", "max_tokens": 4, "parameters": {"max_new_tokens": 4.0}},
        {"inputs": "L", "prompt": None, "max_tokens": 4, "parameters": None, "other": None},
        b'\xef\xbb\xbf{\r\n "max_tokens": 4,\r\n "inputs": "\\u004c"\r\n}\r\n',
    ],
)
def test_spellings_of_one_request(server, body):
    assert server.post("/generate", body) == (200, server.generate("L", max_new_tokens=4))


def test_content_type_is_ignored(server):
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    status, _, reply = server.request("POST", "/generate?x=1", {"inputs": "a=b&A"}, headers)
    assert (status, strict_json(reply)["generated_text"]) == (200, "abcdef")


def test_unknown_keys_are_named(server):
    body = {"inputs": "A", "colour": 1, "parameters": {'Top_K"\0': 2}}
    warnings = ["unknown key ignored: colour", 'unknown key ignored: Top_K"\0']
    assert server.post("/generate", body) == (200, server.generate("A") | {"warnings": warnings})
    assert server.stream("A", colour=1)[-1]["warnings"] == warnings[:1]


def test_default_length(server):
    reply = server.generate("L")
    assert (reply["finish_reason"], reply["usage"]["completion_tokens"]) == ("length", 20)
    assert server.generate("L" * 509)["generated_text"] == "xyz"
    assert server.generate("L", min_tokens=25)["usage"]["completion_tokens"] == 25


@pytest.mark.parametrize(
    ("inputs", "limit", "texts", "text"),
    [
        ("E", 3, ["", "", "€"], "€"),
        ("E", 2, ["", "\ufffd"], "\ufffd"),
        ("F", 2, ["\ufffd", "!"], "\ufffd!"),
        ("Q", 3, ['"', "\0", "\n"], '"\0\n'),
        ("M", 3, [MARK, "m", EOS], "m"),
        ("?", 3, [EOS], ""),
    ],
    ids=["split", "cut", "broken", "escapes", "special", "eos-first"],
)
def test_characters(server, inputs, limit, texts, text):
    reply = generate_both_ways(server, inputs, max_new_tokens=limit)
    assert [token["text"] for token in reply["details"]["tokens"]] == texts
    assert reply["generated_text"] == text


def test_leading_space_and_bos_of_a_sentencepiece_tokenizer(tmp_path):
    script = Script(words=["▁", "▁on"], sentencepiece=True)
    script.chain("o", "▁on")
    with Server(script.save(tmp_path), "--device", "cpu", "--threads", 1) as server:
        assert generate_both_ways(server, "go")["generated_text"] == " on"
        ids = [token["id"] for token in server.post("/tokenize", {"inputs": "go"})[1]]
        assert ids == [script.id(token) for token in (BOS, "▁", "g", "o")]
        for inputs in ("go", ids):
            reply = server.generate(inputs, return_full_text=True)
            assert (reply["generated_text"], reply["usage"]["prompt_tokens"]) == ("go on", 4)
        assert server.post("/generate", {"inputs": ""})[0] == 422


@pytest.mark.parametrize(
    ("inputs", "parameters", "text", "reason", "n_tokens"),
    [
        ("A", {"stop": "bcde"}, "abcde", "stop_sequence", 3),
        (
            "A",
            {"stop": ["?", "bcde"], "include_stop_str_in_output": False},
            "a",
            "stop_sequence",
            3,
        ),
        ("A", {"stop": ["efg"], "include_stop_str_in_output": False}, "abcdef", "eos_token", 4),
        ("A", {"stop": "cd", "max_new_tokens": 2}, "abcd", "stop_sequence", 2),
        ("A", {"stop": ["A", EOS]}, "abcdef", "eos_token", 4),
        ("L", {"stop": "z", "max_new_tokens": 500}, "xyz", "stop_sequence", 3),
        ("L", {"stop": "z", "min_tokens": 3}, "xyz", "stop_sequence", 3),
        ("L", {"stop": "z", "min_tokens": 4}, "xyzxyz", "stop_sequence", 6),
        ("L", {"stop": "yzx", "min_tokens": 4}, "xyzx", "stop_sequence", 4),
        ("E", {"stop": "€", "min_tokens": 2}, "€", "stop_sequence", 3),
        ("M", {"stop": MARK}, "", "stop_sequence", 1),
        ("M", {"stop": MARK, "min_tokens": 2}, "m", "eos_token", 3),
        ("M", {"stop": MARK[:-1]}, "m", "eos_token", 3),
        ("A", {"stop": EOS}, "abcdef", "eos_token", 4),
        (
            "A",
            {"stop": ["efg", EOS], "ignore_eos": True, "include_stop_str_in_output": False},
            "abcdef",
            "stop_sequence",
            4,
        ),
        ("L", {"stop_token_ids": [122, 122]}, "xyz", "stop_sequence", 3),
        (
            "L",
            {"stop_token_ids": [122], "include_stop_str_in_output": False},
            "xy",
            "stop_sequence",
            3,
        ),
        ("A", {"ignore_eos": True, "max_new_tokens": 6}, "abcdef", "length", 6),
        ("?", {"min_tokens": 1, "logit_bias": {"65": 1}}, "Aabcdef", "eos_token", 5),
    ],
)
def test_endings(server, inputs, parameters, text, reason, n_tokens):
    reply = generate_both_ways(server, inputs, **parameters)
    assert (reply["generated_text"], reply["finish_reason"]) == (text, reason)
    assert reply["usage"]["completion_tokens"] == reply["details"]["generated_tokens"] == n_tokens


def test_truncate_keeps_the_end_and_full_text_keeps_all(server):
    prompt = "é" * 3000 + "A"
    reply = generate_both_ways(server, prompt, truncate=5, return_full_text=True)
    assert (reply["generated_text"], reply["usage"]["prompt_tokens"]) == (prompt + "abcdef", 5)


def test_prefill_across_chunks(server):
    prompt = "R0312Lx" * 6
    details = server.generate(prompt, decoder_input_details=True, max_new_tokens=1)["details"]
    logprobs = [None, *map(SCRIPT.logprob, prompt, prompt[1:])]
    assert details["prefill"] == [
        {"id": ord(text), "text": text, "logprob": pytest.approx(logprob, abs=1e-4)}
        for text, logprob in zip(prompt, logprobs, strict=True)
    ]


def test_top_tokens_have_raw_logprobs(server):
    parameters = {"temperature": 0.001, "top_p": 0.1, "top_n_tokens": 3, "max_new_tokens": 2}
    details = server.generate("R", details=True, **parameters)["details"]
    logprobs = [pytest.approx(SCRIPT.logprob("R", text), abs=1e-4) for text in "012"]
    assert len(details["top_tokens"]) == 2
    for token, top in zip(details["tokens"], details["top_tokens"], strict=True):
        assert [other["text"] for other in top] == list("012")
        assert [other["logprob"] for other in top] == logprobs
        assert top[0] == token
    events = server.stream("R", **parameters)
    assert [event["top_tokens"] for event in events] == details["top_tokens"]


def test_logprobs_have_a_floor(server):
    top = server.generate("W", details=True, top_n_tokens=2)["details"]["top_tokens"][0]
    assert [(token["text"], token["logprob"]) for token in top] == [("w", 0), ("v", -9999)]


@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"seed": 5, "temperature": 1, "top_p": 1, "top_k": 0},
        {"do_sample": True, "temperature": 0},
        *({"temperature": tiny} for tiny in (1e-5, 1e-40, 1e-300)),
        *({"top_p": tiny} for tiny in (0, 1e-9)),
        {"top_k": 1},
        {"do_sample": True, "min_p": 0.9},
        {"best_of": 1, "typical_p": 1.0, "watermark": False, "grammar": None, "stop": []},
    ],
    ids=json.dumps,
)
def test_these_pick_the_best_token(server, parameters):
    assert server.generate("R", **parameters)["generated_text"] == "0" * 20


@pytest.mark.parametrize(
    ("parameters", "drawn"),
    [
        ({"do_sample": True}, "0123"),
        ({"do_sample": True, "top_p": 1}, "0123"),
        ({"temperature": 0.9}, "0123"),
        ({"top_k": 3}, "012"),
        ({"top_k": 10**6}, "0123"),
        ({"top_p": 0.6}, "01"),
        ({"do_sample": True, "logit_bias": {"49": -100}}, "023"),
    ],
)
def test_these_sample(server, parameters, drawn):
    text = server.generate("R", seed=1, max_new_tokens=400, **parameters)["generated_text"]
    assert "".join(token for token, _ in Counter(text).most_common()) == drawn


def test_seeds(server):
    def sample(**parameters):
        reply = server.generate("R", do_sample=True, details=True, max_new_tokens=60, **parameters)
        return reply["details"]["seed"], reply["generated_text"]

    seed, text = sample()
    assert sample(seed=seed) == (seed, text)
    assert sample()[1] != text
    highest, next_highest = sample(seed=2**64 - 1), sample(seed=2**64 - 2)
    assert (highest[0], next_highest[0]) == (2**64 - 1, 2**64 - 2)
    assert highest[1] != next_highest[1]


@pytest.mark.parametrize(
    ("parameters", "text"),
    [
        ({"frequency_penalty": 0.7}, "010210"),
        ({"presence_penalty": 1.2}, "012000"),
        ({"repetition_penalty": 2}, "123000"),
    ],
)
def test_penalties(server, parameters, text):
    assert server.generate("0", max_new_tokens=6, **parameters)["generated_text"] == text


def test_logits_that_are_not_finite(server):
    status, reply = server.post("/generate", {"inputs": "N"})
    assert (status, reply["error_type"]) == (424, "generation")
    first, last = server.stream("N")
    assert (first["token"]["text"], last) == ("n", reply)
    assert server.generate("A")["generated_text"] == "abcdef"


def test_tokenize(server):
    assert server.post("/tokenize", {"inputs": f"a\0é{EOS}"})[1] == [
        {"id": 97, "text": "a", "start": 0, "stop": 1},
        {"id": 0, "text": "\0", "start": 1, "stop": 2},
        {"id": 0xC3, "text": "é", "start": 2, "stop": 4},
        {"id": 0xA9, "text": "é", "start": 2, "stop": 4},
        {"id": SCRIPT.id(EOS), "text": EOS, "start": 4, "stop": 8},
    ]
    assert server.post("/tokenize", {"inputs": ""}) == (200, [])
    assert len(server.post("/tokenize", {"inputs": "a " * 5000})[1]) == 10000


def test_info(server, model):
    assert server.get("/info")[1] == {
        "model_id": str(model),
        "max_input_tokens": 511,
        "max_total_tokens": 512,
        "max_concurrent_requests": 10,
        "version": run_gannet("--version").stdout.split()[1],
        "device": "cpu",
        "dtype": "float16",
        "quantization": None,
        "kv_dtype": "float16",
        "recurrent_states": 0,
        "recurrent_state_bytes": 0,
    }


def test_hugging_face_client(server):
    generate = InferenceClient(server.url, token="unused").text_generation
    assert generate("A") == "abcdef"
    assert generate("L", stop=["z"], return_full_text=True, best_of=1, watermark=False) == "Lxyz"
    details = generate("hA", details=True, decoder_input_details=True, top_n_tokens=2).details
    assert (details.finish_reason, details.generated_tokens) == ("eos_token", 4)
    assert [token.text for token in details.prefill + details.tokens[:1]] == ["h", "A", "ab"]
    assert list(generate("E", stream=True, max_new_tokens=3)) == ["", "", "€"]
    *_, last = generate("A", stream=True, details=True, do_sample=True, seed=7)
    assert (last.generated_text, last.details.seed, last.token.special) == ("abcdef", 7, True)
    with pytest.raises(ValidationError, match="top_p"):
        generate("A", top_p=1.5)
    with pytest.raises(GenerationError):
        list(generate("N", stream=True))
