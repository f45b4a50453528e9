"""Speculation through the real server: drafts are accepted, and no reply changes by a bit."""

import json

import pytest
from safetensors.numpy import load_file, save_file

from harness import Server, strict_json
from scripted import EOS, loop_script

FLAGS = ["--device", "cpu", "--threads", 1, "--kv-tokens", 2048, "--no-prefix-cache"]
# Replies to it cross the end of a page. Lookup first drafts a wrong "-" after "h".
PROMPT = "abcdefgh-" * 6 + "a"
SAMPLED = {"temperature": 1.1, "seed": 3}
LETTERS = {"type": "regex", "value": "(bcdefgha){3}bcdx(abcdefgh){2}!"}
CASES = {
    "greedy": {},
    "top logprobs": {"top_n_tokens": 3, "return_full_text": True},
    "sampled": SAMPLED | {"top_p": 0.97, "top_n_tokens": 2, "ignore_eos": True},
    "typical": SAMPLED | {"typical_p": 0.95, "min_p": 0.01, "top_k": 3},
    "stop string": {"stop": ["efg", "fgha"], "min_tokens": 20},
    "stop string left out": {"stop": "habcdefghabcd", "include_stop_str_in_output": False},
    "stop token": {"stop_token_ids": [ord("f")]},
    "stop token after min_tokens": {"stop_token_ids": [ord("d")], "min_tokens": 2},
    "stop token banned for long": {"stop_token_ids": [ord("e")], "min_tokens": 33},
    "EOS after min_tokens": {"logit_bias": {loop_script().id(EOS): 8}, "min_tokens": 21},
    "frequency penalty": {"frequency_penalty": 0.9},
    "other penalties": SAMPLED | {"repetition_penalty": 1.2, "presence_penalty": 0.8},
    "grammar": {"grammar": LETTERS, "top_n_tokens": 1},
    "sampled grammar": SAMPLED | {"grammar": {"type": "regex", "value": "[a-h]{37}\\."}},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return loop_script().save(tmp_path_factory.mktemp("model"), attends=True)


@pytest.fixture(scope="module")
def plain(model):
    with Server(model, *FLAGS, "--no-speculation") as server:
        yield server
        assert server.health()["guesses"] == 0


@pytest.fixture(scope="module", params=["lookup", "draft"])
def speculating(request, model, tmp_path_factory):
    flags = []
    if request.param == "draft":
        script = loop_script("abcdefg")  # wrong once a round
        script.logits[:, script.id(EOS)] = 0
        flags = ["--draft-model", script.save(tmp_path_factory.mktemp("draft"))]
    with Server(model, *FLAGS, *flags) as server:
        yield server
        server.wait_for_idle()


def counted(server, action):
    """What `action` returns, and how much each count of /health grows meanwhile."""
    server.wait_for_idle()
    before = server.health()
    result = action()
    server.wait_for_idle()
    return result, {name: count - before[name] for name, count in server.health().items()}


@pytest.mark.parametrize("name", CASES)
def test_no_reply_changes(plain, speculating, name):
    options = {"max_tokens": 44, "details": True} | CASES[name]
    whole, growth = counted(speculating, lambda: speculating.generate(PROMPT, **options))
    assert whole == plain.generate(PROMPT, **options)
    assert speculating.stream(PROMPT, **options) == plain.stream(PROMPT, **options)
    assert 0 < growth["guesses_kept"] <= growth["guesses"]


def test_max_tokens_may_fall_anywhere_among_the_draft_tokens(plain, speculating):
    for n_tokens in range(2, 12):
        options = {"max_tokens": n_tokens, "details": True}
        assert speculating.generate(PROMPT, **options) == plain.generate(PROMPT, **options)


def test_a_reply_may_fill_the_context(plain, speculating):
    prompt = "abcdefgh" * 61
    reply = speculating.generate(prompt, details=True)
    assert reply["usage"]["total_tokens"] == 512
    assert reply == plain.generate(prompt, details=True)


def test_choices_in_an_openai_stream(plain, speculating):
    body = SAMPLED | {"prompt": PROMPT, "n": 3, "max_tokens": 40, "logprobs": 2, "stop": "fab"}

    def chunks_by_choice(server):
        raw = server.request("POST", "/v1/completions", body | {"stream": True})[2]
        chunks = [strict_json(each.removeprefix(b"data: ")) for each in raw.split(b"\n\n")[:-2]]
        return sorted((chunk["choices"][0] for chunk in chunks), key=lambda each: each["index"])

    chunks, growth = counted(speculating, lambda: chunks_by_choice(speculating))
    assert chunks == chunks_by_choice(plain)
    assert growth["guesses_kept"] > 0


def test_only_a_draft_model_proposes_text_that_is_new(speculating):
    _, growth = counted(speculating, lambda: speculating.generate("a", max_tokens=7))
    assert (growth["guesses_kept"] > 0) == ("--draft-model" in speculating.command)


@pytest.mark.parametrize("smaller", ["model", "draft"])
def test_a_draft_may_differ_in_padding_and_context(model, tmp_path, smaller):
    n_ids = 264
    small = loop_script().save(tmp_path, context=80)
    config = json.loads((small / "config.json").read_text())
    (small / "config.json").write_text(json.dumps(config | {"vocab_size": n_ids}))
    tensors = load_file(small / "model.safetensors")
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        tensors[name] = tensors[name][:n_ids].copy()
    save_file(tensors, small / "model.safetensors")
    served, draft = (small, model) if smaller == "model" else (model, small)

    def replies(server):
        options = {
            "details": True,
            "ignore_eos": True,
            "max_tokens": 70 if served == small else 120,
        }
        return [server.generate("a", temperature=t, seed=1, **options) for t in (0, 1.5, 3, 9)]

    with Server(served, *FLAGS, "--no-speculation") as server:
        expected = replies(server)
    with Server(served, *FLAGS, "--draft-model", draft) as server:
        assert replies(server) == expected
        assert server.health()["guesses_kept"] > 0


def test_max_guesses_bounds_the_tokens_of_a_step(model):
    steps = {}
    for n_draft_tokens in (1, 7):
        with Server(model, *FLAGS, "--max-guesses", n_draft_tokens) as server:
            server.generate(PROMPT, max_tokens=200)
            server.wait_for_idle()
            steps[n_draft_tokens] = server.health()["steps"]
    assert 200 / 8 <= steps[7] < 200 / 2 <= steps[1] < 150
