"""/v1/embeddings. tests/parity compares its vectors with sentence-transformers'."""

import base64
import json
import re
import subprocess

import numpy as np
import pytest
import tokenizers

import checkpoints
from checkpoints import CASES, Case, decoder
from embedders import add_pooling, embed, embed_under_load
from harness import TIMEOUT_S, Server, environment, run_gannet
from updates import build_trained, update

CASE = Case(decoder("qwen3", head_dim=16))
FLAGS = ["--device", "cpu", "--threads", 1]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = add_pooling(checkpoints.build(CASE, tmp_path_factory.mktemp("model")))
    with Server(folder, *FLAGS) as server:
        yield server


def refusal(server, path, body):
    status, reply = server.post(path, body)
    assert status in (400, 422), reply
    return json.dumps(reply)


@pytest.mark.parametrize(
    ("case", "mode"),
    [(CASE, "lasttoken"), (CASE, "mean_tokens"), (CASES["qwen3.5-moe-mtp"], "mean_tokens")],
    ids=["last", "mean", "hybrid"],
)
def test_the_same_bits_under_any_load(case, mode, tmp_path):
    folder = add_pooling(checkpoints.build(case, tmp_path), mode)
    with Server(folder, *FLAGS) as server:
        wanted = embed_under_load(server)
    assert len({tuple(vector) for vector in wanted}) == len(wanted)
    with Server(folder, *FLAGS, "--max-step-tokens", 37, "--max-batch", 3) as server:
        assert embed_under_load(server) == wanted


def test_inputs_formats_and_usage(server):
    ids = server.post("/tokenize", {"prompt": "Gannet"})[1]["tokens"]
    status, reply = server.post("/v1/embeddings", {"input": ["Gannet", ids]})
    assert (status, reply["usage"]) == (200, {"prompt_tokens": 12, "total_tokens": 12})
    (vector,) = embed(server, "Gannet")
    assert [item["embedding"] for item in reply["data"]] == [vector, vector]
    assert np.linalg.norm(vector) == pytest.approx(1)
    (packed,) = embed(server, ids, encoding_format="base64")
    assert base64.b64decode(packed) == np.array(vector, "<f4").tobytes()
    cut = np.array(vector[:5])
    assert embed(server, ids, dimensions=5)[0] == pytest.approx(cut / np.linalg.norm(cut))
    assert embed(server, "x", prompt_name="query") == embed(server, "Q: x") != embed(server, "x")


def test_normalising_can_be_turned_off(server):
    (raw,) = embed(server, "Gannet", normalize=False)
    assert embed(server, "Gannet", use_activation=False) == [raw]
    assert np.linalg.norm(raw) > 2
    assert embed(server, "Gannet")[0] == pytest.approx(np.array(raw) / np.linalg.norm(raw))


def test_limits(server):
    long = "ab" * 300
    assert "context_length_exceeded" in refusal(server, "/v1/embeddings", {"input": long})
    assert embed(server, long, truncate_prompt_tokens=-1) == embed(server, long[:512])
    assert embed(server, long, truncate_prompt_tokens=3) == embed(server, "aba")
    assert embed(server, long, truncate_prompt_tokens=3, truncation_side="left") == embed(
        server, "bab"
    )
    assert len(embed(server, ["a"] * 1024)) == 1024


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({}, "input is missing"),
        ({"input": []}, "empty"),
        ({"input": ["a", ""]}, "input[1]: the input is empty"),
        ({"input": [301]}, "vocabulary"),
        ({"input": ["a"] * 1025}, "limit is 1024"),
        ({"input": "a", "dimensions": 65}, "dimensions"),
        ({"input": "a", "encoding_format": "bytes"}, "float or base64"),
        ({"input": "a", "embed_dtype": "float16"}, "embed_dtype must be float32"),
        ({"input": "a", "endianness": "big"}, "endianness must be native or little"),
        ({"input": "a", "prompt_name": "passage"}, "no prompt called passage"),
        ({"input": [1], "prompt_name": "query"}, "needs texts"),
    ],
)
def test_bad_requests(server, body, cause):
    assert cause in refusal(server, "/v1/embeddings", body)


def test_each_kind_of_model_refuses_the_others_requests(server, tmp_path):
    chat = {"messages": [{"role": "user", "content": "a"}]}
    for path, body in [("/v1/chat/completions", chat), ("/generate", {"inputs": "a"})]:
        assert "this is an embedding model" in refusal(server, path, body)
    with Server(checkpoints.build(CASE, tmp_path), *FLAGS) as chatting:
        assert "generates text" in refusal(chatting, "/v1/embeddings", {"input": "a"})


def test_states_that_are_not_finite_are_an_error(tmp_path):
    case = Case(CASE.config, edit_tensors=lambda all: all["model.norm.weight"].fill(np.inf))
    with Server(add_pooling(checkpoints.build(case, tmp_path)), *FLAGS) as server:
        status, reply = server.post("/v1/embeddings", {"input": ["a", "b"]})
    assert (status, "not finite" in reply["error"]["message"]) == (500, True)


def test_new_weights(server, tmp_path):
    old = add_pooling(checkpoints.build(CASE, tmp_path / "old"))
    new = build_trained(CASE, tmp_path / "new")
    with Server(old, *FLAGS, "--trainer-routes") as updated:
        assert "pooling mode" in update(updated, new)[1]["error"]["message"]
        chatty = build_with_messages(tmp_path / "chatty", "{{ messages }}")
        assert "modality_config" in update(updated, chatty)[1]["error"]["message"]
        assert update(updated, add_pooling(new))[0] == 200
        assert embed(updated, "a") != embed(server, "a")


@pytest.mark.parametrize(
    ("config", "pooling", "cause"),
    [
        ({"model_type": "xlm-roberta"}, {}, '"xlm-roberta" is an encoder'),
        ({"is_causal": False}, {}, "encoder models are not supported"),
        ({"auto_map": {"AutoModel": "own.Model"}}, {}, "auto_map"),
        ({"architectures": ["Qwen3ForSequenceClassification"]}, {}, "reranker"),
        ({}, {"model_type": "CrossEncoder"}, "reranker"),
        ({}, {"modules": ["Pooling", "Dense"]}, "models.Dense is not supported"),
        ({}, {"mode": "max_tokens"}, "the pooling mode max_tokens"),
        ({}, {"default_prompt_name": "other"}, "not among the prompts"),
    ],
)
def test_other_models_are_refused_by_name(config, pooling, cause, tmp_path):
    add_pooling(checkpoints.build(CASE, tmp_path), **pooling)
    (tmp_path / "config.json").write_text(json.dumps(CASE.config | config))
    result = run_gannet("--model", tmp_path, "--port", 0)
    assert result.returncode == 1
    assert cause in result.stderr


@pytest.mark.parametrize("key", ["tokenizer_args", "processor_kwargs", "config_kwargs"])
def test_overrides_of_the_models_files_are_refused(key, tmp_path):
    add_pooling(checkpoints.build(CASE, tmp_path))
    settings = {key: {"padding_side": "left", "add_eos_token": True}}
    (tmp_path / "sentence_bert_config.json").write_text(json.dumps(settings))
    result = run_gannet("--model", tmp_path, "--port", 0)
    assert result.returncode == 1 and f"add_eos_token in {key} is not" in result.stderr


def build_with_messages(folder, template, message_format="flat"):
    add_pooling(checkpoints.build(CASE, folder))
    settings = {"modality_config": {"message": {"format": message_format}}}
    (folder / "sentence_bert_config.json").write_text(json.dumps(settings))
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<|end|>"])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<|end|> $A", special_tokens=[("<|end|>", tokenizer.token_to_id("<|end|>"))]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    if template:
        (folder / "chat_template.jinja").write_text(template)
    return folder


def test_inputs_go_through_a_chat_template_and_stay_text(server, tmp_path):
    template = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<|end|>{% endfor %}"

    def spell(text):
        return server.post("/tokenize", {"prompt": text})[1]["tokens"]

    with Server(build_with_messages(tmp_path, template), *FLAGS) as chatty:
        end, _ = chatty.post("/tokenize", {"prompt": "a"})[1]["tokens"]
        for text, options, ids in [
            ("a<|end|>\0", {}, [*spell("u:a<|end|>\0"), end]),
            ("a", {"prompt_name": "query"}, [*spell("s:Q: "), end, *spell("u:a"), end]),
            ("a", {"add_special_tokens": True}, [end, *spell("u:a"), end]),
            ("abcdef", {"truncate_prompt_tokens": 5}, [*spell("u:ab"), end]),
        ]:
            assert embed(chatty, text, **options) == embed(chatty, ids) == embed(server, ids)


def test_a_template_gets_the_servers_variables_and_one_date(server, tmp_path):
    template = (
        "{{ task }} {{ strftime_now('%a %d %b %Y, day %j, %H:%M') }} {{ messages[0].content }}"
    )
    flags = ["--default-chat-template-kwargs", '{"task": "query"}']
    with Server(build_with_messages(tmp_path, template), *FLAGS, *flags) as chatty:
        assert embed(chatty, "a") == embed(server, "query Fri 26 Jul 2024, day 208, 00:00 a")


def test_a_template_that_cannot_take_the_input_is_named(tmp_path):
    template = "{{ raise_exception('no system') if messages | length > 1 else 'constant' }}"
    with Server(build_with_messages(tmp_path, template), *FLAGS) as server:
        assert "leaves the input out" in refusal(server, "/v1/embeddings", {"input": "a"})
        assert len(embed(server, [1, 2])) == 1
        body = {"input": "a", "prompt_name": "query"}
        assert "no system" in refusal(server, "/v1/embeddings", body)


@pytest.mark.parametrize(
    ("template", "message_format", "cause"),
    [
        (None, "flat", "name one with --chat-template"),
        ("{% if %}", "flat", "name one with --chat-template"),
        ("{{ raise_exception('no users') }}", "flat", "no users"),
        ("a", "auto", 'format "auto" is not supported'),
    ],
)
@pytest.mark.parametrize("flags", [[], ["--check"]])
def test_messages_need_a_template_and_a_format(template, message_format, cause, flags, tmp_path):
    build_with_messages(tmp_path, template, message_format)
    result = run_gannet("--model", tmp_path, "--port", 0, *flags)
    assert result.returncode == 1 and cause in result.stderr


def test_the_hint_asks_for_a_vector(server):
    server.wait_for_log(r"Try:\n.*\n")
    line = re.search(r"Try:\n(.*)", server.log())[1]
    env = environment({"no_proxy": "*"})
    reply = subprocess.check_output(["sh", "-c", line], env=env, timeout=TIMEOUT_S)
    assert len(json.loads(reply)["data"][0]["embedding"]) == 4


def test_inputs_fill_the_steps_as_prompts_do(server):
    inputs = [[i] * 32 for i in range(64)]
    steps = server.health()["steps"]
    embed(server, inputs)
    budget = int(server.wait_for_log(r"(\d+) tokens a step")[1])
    assert server.health()["steps"] - steps == 64 * 32 // budget
