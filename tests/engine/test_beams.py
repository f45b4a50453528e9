"""Beam search through the real binary gives the sequences that transformers gives."""

import itertools
import json
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import torch

import checkpoints
import reference
from harness import Server
from scripted import EOS, Script

STOP_TOKENS = [2, 5, 7]
PAGE_TOKENS = 64


@dataclass(frozen=True)
class Search:
    prompt: list
    num_beams: int
    length_penalty: float
    stop_tokens: list
    max_tokens: int
    min_tokens: int = 0

    def run(self, server, **parameters):
        return server.generate(
            self.prompt,
            num_beams=self.num_beams,
            length_penalty=self.length_penalty,
            stop_token_ids=self.stop_tokens,
            max_new_tokens=self.max_tokens,
            min_tokens=self.min_tokens,
            ignore_eos=True,
            details=True,
            **parameters,
        )["details"]

    def expect(self, model):
        model.generation_config.eos_token_id = self.stop_tokens or None
        prompt = torch.tensor([self.prompt])
        sequences = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            do_sample=False,
            num_beams=self.num_beams,
            length_penalty=self.length_penalty,
            max_new_tokens=self.max_tokens,
            min_new_tokens=self.min_tokens,
            pad_token_id=1,
        )
        return sequences[0, len(self.prompt) :].tolist()


def make_searches(prompt_lengths, widths, penalties, vocabulary):
    choose = random.Random(0).choice
    return [
        Search(
            reference.random_prompt(length, vocabulary, seed),
            choose(widths),
            penalty,
            STOP_TOKENS[: choose([0, 1, 2, 3, 3, 3])],
            max_tokens=choose([1, 6, 14, 14, 20, 20, 20, 20]),
        )
        for seed, (length, penalty) in enumerate(itertools.product(prompt_lengths, penalties))
    ]


SEARCHES = [
    *make_searches(
        [1, 9, 58, 63, 64, 65, 124], [2, 2, 3, 4, 8], [-1.0, 0.0, 0.6, 1.0, 1.3, 2.0], 256
    ),
    *(Search([40 + n], 3, 0.0, STOP_TOKENS, max_tokens=9, min_tokens=n) for n in [1, 2, 5, 9]),
    Search([9] * 60, 16, 1.0, STOP_TOKENS, max_tokens=8),
    Search([8] * 60, 3, 1.0, [], max_tokens=75),
]


def ids(details):
    return [token["id"] for token in details["tokens"]]


def make_stops_likely(tensors):
    tensors["lm_head.weight"][STOP_TOKENS] *= 1.8


def serve(folder, *flags):
    return Server(folder, "--device", "cpu", "--threads", 1, *flags)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    case = checkpoints.Case(checkpoints.decoder("llama"), edit_tensors=make_stops_likely)
    return checkpoints.build(case, tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def server(folder):
    with serve(folder) as running:
        yield running
        running.wait_for_idle()


@pytest.fixture(scope="module")
def solo(server):
    return [search.run(server) for search in SEARCHES]


def test_sequences_are_those_of_transformers(folder, solo):
    model = reference.load(folder)
    assert [ids(details) for details in solo] == [search.expect(model) for search in SEARCHES]


def test_the_finish_says_what_ended_the_sequence(solo):
    stopped = [ids(d)[-1] in search.stop_tokens for d, search in zip(solo, SEARCHES, strict=True)]
    assert [details["finish_reason"] != "length" for details in solo] == stopped
    assert 10 < sum(stopped) < len(solo) - 10


def test_logprobs_are_those_of_scoring_the_sequence(server, solo):
    search = SEARCHES[-1]
    details = search.run(server, decoder_input_details=True)
    assert details["tokens"] == solo[-1]["tokens"]
    scored = reference.trace(server, search.prompt + ids(details), 1)
    reported = details["prefill"][1:] + details["tokens"]
    assert [token["logprob"] for token in reported] == scored.prompt_logprobs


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


def test_more_beams_than_the_vocabulary_has_tokens(tmp_path):
    vocabulary = 8
    config = checkpoints.decoder("llama", vocab_size=vocabulary)
    checkpoints.build(checkpoints.Case(config), tmp_path)
    path = tmp_path / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    tokenizer["model"]["vocab"] = dict(list(tokenizer["model"]["vocab"].items())[:vocabulary])
    path.write_text(json.dumps(tokenizer))
    searches = make_searches([3, 4], [6, 9, 12], [0.0, 1.0, 2.0], vocabulary)
    model = reference.load(tmp_path)
    with serve(tmp_path) as server:
        assert [ids(s.run(server)) for s in searches] == [s.expect(model) for s in searches]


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
