"""Whole models on the CPU against transformers. Both back ends share the loader and the forward
pass, so only an outside reference shows their mistakes."""

from dataclasses import replace

import pytest
import torch
import transformers

import checkpoints
import reference
from harness import Server

N_TOKENS = 12


def ask(case, folder, *flags):
    prompts = [reference.random_prompt(n, checkpoints.VOCABULARY) for n in case.prompt_lengths]
    with Server(folder, "--device", "cpu", *flags) as server:
        answers = [
            reference.trace(server, prompt, N_TOKENS, do_sample=True, seed=1) for prompt in prompts
        ]
        return answers, server.get("/info")[1]


def assert_close_to_transformers(case, answers, folder):
    model = reference.load(folder)
    close = {"atol": case.cpu_tolerance, "rtol": 0}
    for answer in answers:
        logprobs = reference.all_logprobs(model, answer)
        scored, decoded = reference.pick(logprobs, answer)
        torch.testing.assert_close(torch.tensor(answer.prompt_logprobs), scored, **close)
        torch.testing.assert_close(answer.decoded(), decoded, **close)
        best = logprobs[-N_TOKENS:].topk(reference.N_TOP).values
        torch.testing.assert_close(torch.tensor(answer.top_logprobs), best, **close)


@pytest.mark.parametrize("name", checkpoints.CASES)
def test_logprobs_match_transformers(name, tmp_path):
    case = checkpoints.CASES[name]
    folder = checkpoints.build(case, tmp_path)
    answers, _ = ask(case, folder, *(case.cpu_flags or ("--dtype", "float32")))
    assert_close_to_transformers(case, answers, folder)


@pytest.mark.parametrize("rope_type", ["longrope", "yarn"])
def test_a_short_context_takes_the_short_factors_of_longrope(rope_type, tmp_path):
    config = checkpoints.phi3(2, 1, 64, rope_type)
    case = checkpoints.Case(config, prompt_lengths=(1, 50))
    folder = checkpoints.build(case, tmp_path)
    answers, _ = ask(case, folder, "--max-context", checkpoints.LONGROPE_SHORT_CONTEXT)
    assert_close_to_transformers(case, answers, folder)


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("mistral3-ministral3", "fp8-mistral"),
        ("phi3-window", "fp8-block"),
        ("olmo3-windows-and-yarn", "as-quantize"),
        ("granite-biases", "compressed-tensor"),
        ("qwen3-moe-dense-layers", "fp8-block"),
        ("qwen3-moe-v5-stacked-renormalised-window", "fp8-block"),
        ("mixtral", "fp8-tensor"),
        ("mixtral-stacked-window", "as-quantize"),
    ],
)
def test_families_in_fp8(name, form, tmp_path):
    case = replace(checkpoints.CASES[name], prompt_lengths=(1, 130), sharded=False)
    source = checkpoints.build(case, tmp_path / "source")
    folder, twin = checkpoints.write_fp8(source, tmp_path, form)
    answers, info = ask(case, folder)
    assert info["quantization"] == "fp8"
    assert_close_to_transformers(case, answers, twin)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return checkpoints.build(checkpoints.FP8_CASE, tmp_path_factory.mktemp("source"))


@pytest.mark.parametrize("name", checkpoints.FP8_FORMATS)
def test_fp8_checkpoints_match_transformers_on_their_widened_weights(name, source, tmp_path):
    folder, twin = checkpoints.write_fp8(source, tmp_path, name)
    answers, info = ask(checkpoints.FP8_CASE, folder)
    assert (info["quantization"], info["kv_dtype"]) == ("fp8", "float32")
    assert_close_to_transformers(checkpoints.FP8_CASE, answers, twin)


def test_quantizing_gives_the_bits_of_a_checkpoint_with_scales_by_channel(source, tmp_path):
    folder, _ = checkpoints.write_fp8(source, tmp_path, "as-quantize")
    case = checkpoints.FP8_CASE
    assert ask(case, source, "--quantize", "fp8")[0] == ask(case, folder)[0]


def test_quantizing_converts_experts_and_spares_the_router(tmp_path):
    case = checkpoints.CASES["mixtral"]
    source = checkpoints.build(case, tmp_path / "source")
    folder, _ = checkpoints.write_fp8(source, tmp_path, "as-quantize")
    assert ask(case, source, "--quantize", "fp8")[0] == ask(case, folder)[0]


def test_quantizing_leaves_an_fp8_checkpoint_and_its_spared_matrices_alone(source, tmp_path):
    folder, _ = checkpoints.write_fp8(source, tmp_path, "fp8-tensor")
    case = checkpoints.FP8_CASE
    assert ask(case, folder, "--quantize", "fp8") == ask(case, folder)


@pytest.mark.parametrize(
    ("repository", "prompts"),
    [
        (
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            [
                "def fibonacci(n):\n",
                "<|im_start|>user\nWhat is a gannet?<|im_end|>\n<|im_start|>assistant\n",
            ],
        ),
        ("openai-community/gpt2", ["The gannet is a seabird that", "In 1969, a naïve café owner"]),
    ],
    ids=["smollm2", "gpt2"],
)
def test_greedy_text_matches_transformers(repository, prompts):
    with Server(repository, "--device", "cpu") as server:
        texts = [server.generate(prompt, max_new_tokens=24)["generated_text"] for prompt in prompts]

    model = reference.load(repository)
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    for prompt, text in zip(prompts, texts, strict=True):
        inputs = tokenizer(prompt, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=24, do_sample=False)[0]
        assert text == tokenizer.decode(ids[inputs.input_ids.shape[1] :], skip_special_tokens=True)
