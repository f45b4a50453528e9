"""The EOS token that only the tokenizer's files name."""

import json

import pytest

from harness import Server, run_gannet
from scripted import MARK, Script


def save(folder, name, token):
    script = Script(words=["ab", "cd"])
    script.chain("A", "ab", MARK, "cd")
    script.chain("B", "cd")
    script.save(folder)
    (folder / name).write_text(json.dumps({"eos_token": token}))
    return folder


@pytest.mark.parametrize(
    ("name", "token"),
    [("tokenizer_config.json", MARK), ("special_tokens_map.json", {"content": MARK})],
)
def test_it_ends_a_reply_as_the_configs_ids_do(tmp_path, name, token):
    with Server(save(tmp_path, name, token), "--device", "cpu") as server:

        def complete(prompt, **fields):
            body = {"prompt": prompt, "max_tokens": 3, "temperature": 0} | fields
            (choice,) = server.post("/v1/completions", body)[1]["choices"]
            return choice["text"], choice["finish_reason"]

        assert complete("A") == ("ab", "stop")
        assert complete("B") == ("cd", "stop")
        assert complete("A", ignore_eos=True) == ("abcd", "length")
        assert server.generate("A", details=True)["details"]["finish_reason"] == "eos_token"


def test_one_id_too_many(tmp_path):
    save(tmp_path, "tokenizer_config.json", MARK)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [*range(16)]}))
    result = run_gannet("--model", tmp_path, "--port", 0, "--device", "cpu")
    assert result.returncode == 1 and "more than 16 EOS ids" in result.stderr
