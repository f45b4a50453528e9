"""Whole models on the CPU against transformers. Both back ends share the loader and the forward
pass, so only an outside reference shows their mistakes."""

import pytest
import torch
import transformers

import checkpoints
import reference
from harness import Server

N_TOKENS = 12


@pytest.mark.parametrize("name", checkpoints.CASES)
def test_logprobs_match_transformers(name, tmp_path):
    case = checkpoints.CASES[name]
    folder = checkpoints.build(case, tmp_path)
    prompts = [reference.random_prompt(n, checkpoints.VOCABULARY) for n in case.prompt_lengths]
    with Server(folder, "--device", "cpu", *(case.cpu_flags or ("--dtype", "float32"))) as server:
        answers = [
            reference.trace(server, prompt, N_TOKENS, do_sample=True, seed=1) for prompt in prompts
        ]

    model = reference.load(folder)
    close = {"atol": case.cpu_tolerance, "rtol": 0}
    for answer in answers:
        logprobs = reference.all_logprobs(model, answer)
        scored, decoded = reference.pick(logprobs, answer)
        torch.testing.assert_close(torch.tensor(answer.prompt_logprobs), scored, **close)
        torch.testing.assert_close(answer.decoded(), decoded, **close)
        best = logprobs[-N_TOKENS:].topk(reference.N_TOP).values
        torch.testing.assert_close(torch.tensor(answer.top_logprobs), best, **close)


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
