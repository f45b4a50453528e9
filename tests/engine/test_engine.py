"""Through the real binary: neither load nor scheduling changes a bit of any answer."""

import os
import random
import re
from contextlib import closing

import pytest

import checkpoints
import promise
from harness import Server, run_gannet, strict_json, wait_until

CONTEXT = 4096
VARIANTS = [
    {},
    {"frequency_penalty": 1.5},
    {"temperature": 0.9, "seed": 7, "top_n_tokens": 3},
    {"decoder_input_details": True},
    {"repetition_penalty": 1.3, "presence_penalty": 0.5},
    {"temperature": 1.2, "top_p": 0.8, "top_k": 40, "seed": 8, "decoder_input_details": True},
    {"logit_bias": {"5": 100}, "stop_token_ids": [5], "min_tokens": 90},
    {},
]


def make_prompt(length):
    return random.Random(length).choices(range(3, 256), k=length)


def make_request(length, **options):
    parameters = {"max_new_tokens": 150, "ignore_eos": True, "details": True} | options
    return {"inputs": make_prompt(length), "parameters": parameters}


REQUESTS = [
    make_request(length, **variant)
    for length, variant in zip([20, 20, 1, 150, 63, 64, 65, 200], VARIANTS, strict=True)
]


def answer(server, request):
    return server.generate(request["inputs"], **request["parameters"])["details"]


def answer_together(server, requests):
    with promise.paused(server):
        connections = [server.send("POST", "/generate", request) for request in requests]
    replies = []
    for connection in connections:
        with closing(connection):
            replies.append(strict_json(connection.getresponse().read())["details"])
    return replies


def serve(model, *flags, **options):
    return Server(model, "--device", "cpu", *flags, **options)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    case = checkpoints.Case(checkpoints.decoder("qwen2", 2, 1, max_position_embeddings=CONTEXT))
    return checkpoints.build(case, tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def solo(model):
    with serve(model, "--threads", 1, *promise.PLAIN) as server:
        return [answer(server, request) for request in REQUESTS]


def test_a_thousand_copies_give_one_answer(model, tmp_path):
    promise.run(lambda *words: serve(*words, "--threads", 1), model, tmp_path)


def test_one_answer_with_fp8_weights_and_cache(model, tmp_path):
    flags = ["--quantize", "fp8", "--kv-dtype", "fp8"]
    with serve(model, *flags, "--threads", 1, *promise.SMALL, *promise.PLAIN) as server:
        info = server.get("/info")[1]
        assert (info["quantization"], info["kv_dtype"]) == ("fp8", "float8_e4m3fn")
        trial = promise.Trial(server, checkpoints.VOCABULARY)
        trial.check_scores(server)
    with serve(model, *flags, *promise.SMALL) as server:
        trial.run_speculation(server, "lookup")
        trial.check_next_turn(server)
        trial.run_wave(server, 32, 16, 8)
    flags += ["--draft-model", promise.write_draft(model, tmp_path)]
    with serve(model, *flags, "--kv-tokens", 1024, "--max-step-tokens", 61) as server:
        assert re.findall(r"(draft )?model: .* MiB of (.*) weights", server.log()) == [
            ("draft ", "bfloat16"),
            ("", "FP8 and bfloat16"),
        ]
        trial.run_speculation(server, "draft")
        trial.run_starved(server)


def test_a_neighbours_penalty_stays_its_own(model, solo):
    assert solo[0]["tokens"] != solo[1]["tokens"]
    with serve(model) as server:
        assert answer_together(server, REQUESTS[:2]) == solo[:2]


def test_min_tokens_outweighs_a_bias_toward_the_stop_token(solo):
    ids = [token["id"] for token in solo[6]["tokens"]]
    assert ids.index(5) == len(ids) - 1 == 90


@pytest.mark.parametrize("step_tokens", [1, 7, 64, 1000])
def test_same_bits_in_a_batch_with_any_chunk_size(model, solo, step_tokens):
    with serve(model, "--max-step-tokens", step_tokens, "--no-prefix-cache") as server:
        assert answer_together(server, REQUESTS) == solo


@pytest.mark.parametrize("flags", [[], promise.PLAIN], ids=["default", "plain"])
def test_same_bits_after_preemption(model, solo, flags):
    with serve(model, "--kv-tokens", 512, "--max-step-tokens", 16, *flags) as server:
        assert answer_together(server, REQUESTS * 2) == solo * 2
        assert server.health()["preemptions"] > 0
        server.wait_for_idle()


def test_cancel_in_prefill_leaves_no_trace(model, solo):
    long_request = make_request(CONTEXT - 4, max_new_tokens=4)
    with serve(model) as server:
        fresh = answer(server, long_request)

    def cancel_in_prefill():
        """The request, unless its prompt was through before the server saw the client leave."""
        before = server.health()["steps"]
        request = make_request(CONTEXT - 4, max_new_tokens=4, cache_salt=str(before))
        with closing(server.send("POST", "/generate_stream", request)):
            wait_until(lambda: server.health()["steps"] > before, "the prompt to start")
        server.wait_for_idle()
        return server.health()["steps"] - before < CONTEXT - 4 and request

    with serve(model, "--max-step-tokens", 1) as server:
        request = wait_until(cancel_in_prefill, "a cut in the prompt")
        assert answer(server, REQUESTS[0]) == solo[0]
        assert answer(server, request) == fresh


def test_a_pool_of_one_page_refuses_what_never_fits_and_serves_the_rest(model, solo):
    with serve(model, "--kv-tokens", 64) as server:
        assert server.post("/generate", make_request(100, max_new_tokens=1))[0] == 422
        for reply in answer_together(server, [make_request(20, max_new_tokens=44)] * 3):
            # The last token's text also holds any unfinished character.
            assert reply["tokens"][:43] == solo[0]["tokens"][:43]
            assert reply["tokens"][43]["logprob"] == solo[0]["tokens"][43]["logprob"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--max-context", CONTEXT + 1], f"beyond the model's context of {CONTEXT}"),
        (["--max-context", 200, "--kv-tokens", 128], "200 is beyond the KV cache's 128"),
    ],
)
def test_a_context_that_cannot_be_had_stops_the_start(model, flags, words):
    done = run_gannet("--model", model, "--port", 0, "--device", "cpu", *flags)
    assert done.returncode != 0
    assert words in done.stderr


@pytest.mark.parametrize("count", [1, 2])
def test_threads_follow_the_cpus_granted(model, count):
    cpus = sorted(os.sched_getaffinity(0))[:count]
    if len(cpus) < count:
        pytest.skip(f"this machine grants fewer than {count} CPUs")
    with serve(model, launcher=["taskset", "-c", ",".join(map(str, cpus))]) as server:
        assert f", {count} thread" in server.log()
