"""A position's logprobs depend on the tokens before it and on nothing else.

The server prints digits that read back as the same float, so equal numbers are equal bits.
"""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import pytest
import torch
from target import DEVICE, SHAPES, SMALL_SHAPE, at_once, serve, vocabulary_of

import promise
import reference
from harness import wait_until

LARGE_SHAPES = ["qwen2.5-7b", "llama-3.1-8b"]
LARGE_SHAPE_BYTES = 44e9
N_TOKENS = 16
# Decoding takes each of these across a boundary at which attention may cut its keys.
PROMPT_LENGTHS = [250, 1018, 4090]
BATCH_SIZES = [4, 9, 32, 100, 256]
STEP_TOKENS = [61, 8192]


def skip_if_too_large(shape):
    if (
        shape in LARGE_SHAPES
        and torch.cuda.get_device_properties().total_memory < LARGE_SHAPE_BYTES
    ):
        pytest.skip("this shape needs a GPU of 48 GB")


def decode(server, prompt):
    return reference.trace(server, prompt, N_TOKENS, score_prompt=False, do_sample=True, seed=7)


def first_difference(expected, found):
    for i, (left, right) in enumerate(zip(expected, found, strict=True)):
        if left != right:
            return f"entry {i}: {str(left)[:70]} became {str(right)[:70]}"
    return None


def rows(answer):
    return list(
        zip(answer.tokens, answer.logprobs, answer.top_logprobs, answer.top_tokens, strict=True)
    )


@contextmanager
def decoding(server, count, vocabulary, prefix=()):
    """Keeps `count` more sequences running, of ragged lengths."""
    n_running = server.health()["running"] + count
    parameters = {
        "max_new_tokens": server.get("/info")[1]["max_total_tokens"] - 64 - len(prefix),
        "ignore_eos": True,
    }
    with ExitStack() as connections:
        for i in range(count):
            body = {
                "inputs": [*prefix, *reference.random_prompt(1 + i % 23, vocabulary, i)],
                "parameters": parameters,
            }
            connections.enter_context(closing(server.send("POST", "/generate", body)))
        wait_until(lambda: server.health()["running"] >= n_running, "the batch to fill")
        yield
        assert server.health()["running"] >= n_running, "the batch did not stay full"
    wait_until(lambda: server.health()["running"] <= n_running - count, "the batch to empty")


@contextmanager
def prompting(server, vocabulary):
    """Sends one prompt after another, so that steps mix prompts with decoding."""
    done = threading.Event()

    def send():
        length = 0
        while not done.is_set():
            length = (length + 37) % 300
            server.generate(reference.random_prompt(2 + length, vocabulary), max_new_tokens=1)

    with ThreadPoolExecutor(1) as pool:
        sender = pool.submit(send)
        try:
            yield
        finally:
            done.set()
        sender.result()


def decode_in_batches(server, prompts, vocabulary):
    """Yields a label and the prompts' answers."""
    for size in BATCH_SIZES:
        server.wait_for_idle()
        with decoding(server, size - len(prompts) - 1, vocabulary):
            with decoding(server, 1, vocabulary):
                yield f"batch {size}", at_once(lambda prompt: decode(server, prompt), prompts)
            with prompting(server, vocabulary):
                yield (
                    f"batch {size} with prompts",
                    at_once(lambda prompt: decode(server, prompt), prompts),
                )


def score(server, answers):
    return at_once(
        lambda each: reference.trace(server, each.prompt + each.tokens, 1).prompt_logprobs, answers
    )


def check_alone_in_batches_and_as_a_prompt(serve, folder, report):
    vocabulary = vocabulary_of(folder)
    prompts = [reference.random_prompt(length, vocabulary) for length in PROMPT_LENGTHS]
    flags = ["--kv-tokens", 196608, "--max-batch", max(BATCH_SIZES), "--max-step-tokens", 2048]
    # With the cache on, only the first run would compute the prompts.
    with serve(folder, *flags, "--no-prefix-cache") as server:
        alone = [decode(server, prompt) for prompt in prompts]
        scores = {"steps of 2048": score(server, alone)}
        batched = dict(decode_in_batches(server, prompts, vocabulary))

    def score_in_steps(n_tokens):
        with serve(
            folder, "--kv-tokens", 8192, "--max-batch", 4, "--max-step-tokens", n_tokens
        ) as server:
            return f"steps of {n_tokens}", score(server, alone)

    scores.update(at_once(score_in_steps, STEP_TOKENS))

    differences = {}
    for i, solo in enumerate(alone):
        assert len(set(solo.logprobs)) > N_TOKENS // 2, (
            "the logprobs are too alike to show anything"
        )
        length = len(solo.prompt)
        for label, answers in batched.items():
            differences[f"{length}, {label}"] = first_difference(rows(solo), rows(answers[i]))
        expected = scores["steps of 2048"][i][:-N_TOKENS] + solo.logprobs
        for label, logprobs in scores.items():
            differences[f"{length}, scored in {label}"] = first_difference(expected, logprobs[i])
    failures = [f"prompt of {label}: {where}" for label, where in differences.items() if where]
    report(f"{len(differences) - len(failures)} of {len(differences)} runs have the same bits")
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)


@pytest.mark.parametrize("shape", SHAPES)
def test_alone_in_batches_and_as_a_prompt(shape, shape_folder, report):
    skip_if_too_large(shape)
    check_alone_in_batches_and_as_a_prompt(serve, shape_folder(shape), report)


@pytest.mark.parametrize("kv_type", ["auto", "fp8"])
def test_beside_others_with_the_same_prefix(kv_type, shape_folder):
    """Enough of them hold it for attention to read it once, and some a longer one."""
    folder = shape_folder(SMALL_SHAPE)
    vocabulary = vocabulary_of(folder)
    prefix = reference.random_prompt(6200, vocabulary)
    prompts = [prefix[:700], prefix[:4090], prefix]
    with serve(folder, "--kv-tokens", 786432, "--max-batch", 96, "--kv-dtype", kv_type) as server:
        alone = [rows(decode(server, prompt)) for prompt in prompts]
        with (
            decoding(server, 60, vocabulary, prefix[:4200]),
            decoding(server, 20, vocabulary, prefix),
        ):
            assert [rows(decode(server, prompt)) for prompt in prompts] == alone
            with prompting(server, vocabulary):
                assert [rows(decode(server, prompt)) for prompt in prompts] == alone


@pytest.mark.parametrize("shape", [SMALL_SHAPE] + ["qwen2.5-7b"] * (DEVICE == "cuda"))
def test_a_thousand_copies_give_one_answer(shape, shape_folder, tmp_path, report):
    skip_if_too_large(shape)
    report(promise.run(serve, shape_folder(shape), tmp_path))
