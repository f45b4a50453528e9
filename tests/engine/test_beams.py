"""Beam search through the real binary. tests/parity compares its sequences with transformers'."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import checkpoints
from beam_searches import CASE, SEARCHES, ids
from harness import Server
from scripted import EOS, Script

PAGE_TOKENS = 64


def serve(folder, *flags):
    return Server(folder, "--device", "cpu", "--threads", 1, *flags)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return checkpoints.build(CASE, tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def server(folder):
    with serve(folder) as running:
        yield running
        running.wait_for_idle()


@pytest.fixture(scope="module")
def solo(server):
    return [search.run(server) for search in SEARCHES]


def test_the_finish_says_what_ended_the_sequence(solo):
    stopped = [ids(d)[-1] in search.stop_tokens for d, search in zip(solo, SEARCHES, strict=True)]
    assert [details["finish_reason"] != "length" for details in solo] == stopped
    assert 10 < sum(stopped) < len(solo) - 10


def test_logprobs_are_those_of_scoring_the_sequence(server, solo):
    search = SEARCHES[-1]
    details = search.run(server, decoder_input_details=True)
    assert details["tokens"] == solo[-1]["tokens"]
    reply = server.generate(
        search.prompt + ids(details), max_new_tokens=1, decoder_input_details=True
    )
    scored = [token["logprob"] for token in reply["details"]["prefill"][1:]]
    reported = details["prefill"][1:] + details["tokens"]
    assert [token["logprob"] for token in reported] == scored


@pytest.mark.parametrize(
    "flags",
    [
        ["--kv-tokens", 3 * PAGE_TOKENS],
        ["--max-batch", 2],
        ["--no-prefix-cache", "--max-step-tokens", 50],
    ],
    ids=["starved pool", "batch narrower than the beams", "no prefix cache"],
)
def test_same_bits_among_other_searches(folder, solo, flags):
    with serve(folder, *flags) as server, ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda search: search.run(server)["tokens"], SEARCHES))
        server.wait_for_idle()
    assert answers == [details["tokens"] for details in solo]


@pytest.fixture(scope="module")
def script():
    script = Script()
    script.branch("G", {"a": 20.2, "b": 20.0})
    script.branch("a", dict.fromkeys("cde", 20.0))
    script.branch("T", {"y": 20.0, "x": 20.0})
    script.branch("N", {"b": 20.2, "n": 20.0})
    script.poison("n")
    script.branch("K", {"h": 20.0, EOS: 19.7, "!": 19.3, "i": 18.6})
    for token in "hi":
        script.branch(token, dict.fromkeys(range(ord("0"), ord("0") + 20), 20.0))
    script.chain("0", "z", "z")
    script.chain("1", "z")
    return script


@pytest.fixture(scope="module")
def scripted(script, tmp_path_factory):
    with serve(script.save(tmp_path_factory.mktemp("scripted"))) as running:
        yield running


def test_beams_find_what_greedy_decoding_misses(scripted):
    assert scripted.generate("G")["generated_text"] == "ac"
    assert scripted.generate("G", num_beams=2, length_penalty=0)["generated_text"] == "b"


def test_a_tie_goes_to_the_lower_token(script, scripted):
    details = scripted.generate("T", num_beams=2, details=True)["details"]
    assert ids(details) == [script.id("x"), script.id(EOS)]


def test_an_ending_ranked_below_the_beams_does_not_count_toward_stopping(scripted):
    """With "!" as a second hypothesis, the search would give up on the costly "h0"."""
    reply = scripted.generate("K", num_beams=2, stop_token_ids=[ord("!")], max_new_tokens=8)
    assert reply["generated_text"] == "h0zzzzzz"


def test_one_beams_bad_logits_fail_the_search(scripted):
    assert scripted.generate("N")["generated_text"] == "b"
    status, reply = scripted.post("/generate", {"inputs": "N", "parameters": {"num_beams": 2}})
    assert (status, reply) == scripted.post("/generate", {"inputs": "n"})
    assert status >= 400
    scripted.wait_for_idle()
