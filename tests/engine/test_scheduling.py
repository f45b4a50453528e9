"""Fairness and sliding windows through the real binary, by the counts that /health gives."""

import checkpoints
from harness import Server, wait_until

PAGE_TOKENS = 64
GREEDY = {"temperature": 0, "ignore_eos": True}


def serve(case, folder, *flags):
    model = checkpoints.build(checkpoints.CASES[case], folder)
    return Server(model, "--device", "cpu", "--threads", 1, "--no-speculation", *flags)


def complete(server, prompt, **fields):
    status, reply = server.post("/v1/completions", {"prompt": prompt, **GREEDY, **fields})
    assert status == 200, reply
    return reply


def test_the_choices_of_a_request_that_has_begun_do_not_expire(tmp_path):
    flags = ["--max-batch", 2, "--max-queue-seconds", 0.001]
    with serve("phi3-window", tmp_path, *flags) as server:
        reply = complete(server, [1, 2, 3], n=64, max_tokens=10)
    assert reply["usage"]["completion_tokens"] == 64 * 10


def test_a_small_request_takes_a_slot_from_one_with_many_choices(tmp_path):
    with serve("phi3-window", tmp_path, "--max-batch", 4) as server:
        body = {"prompt": [[1, 2, 3]] * 8, "n": 128, "max_tokens": 300, **GREEDY}
        large = server.send("POST", "/v1/completions", body)
        wait_until(lambda: server.health()["running"] == 4, "the batch to fill")
        complete(server, [4], max_tokens=1)
        assert server.health()["waiting"] > 512
        large.close()
        server.wait_for_idle()


def test_a_window_runs_a_context_beyond_its_pool_and_hits_its_end(tmp_path):
    prompt = [3 + i % 97 for i in range(6 * PAGE_TOKENS + 9)]
    asked = {"max_tokens": 8, "logprobs": 1}
    with serve("mistral-window-8", tmp_path / "roomy", "--no-prefix-cache") as server:
        expected = complete(server, prompt, **asked)["choices"]
    flags = ["--kv-tokens", 3 * PAGE_TOKENS, "--max-step-tokens", PAGE_TOKENS]
    with serve("mistral-window-8", tmp_path / "tight", *flags) as server:
        for n_cached in (0, 6 * PAGE_TOKENS):
            reply = complete(server, prompt, **asked)
            assert reply["choices"] == expected
            assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == n_cached
        assert server.health()["kv_pages"] == 3
