"""TRL's own VLLMClient. Its package is installed without dependencies, so the modules that only
its NCCL path uses, PyTorch and vLLM among them, are stand-ins."""

import importlib
import importlib.util
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import pytest

import checkpoints
from checkpoints.adapters import write_adapter
from harness import Server

pytestmark = pytest.mark.skipif(sys.version_info < (3, 11), reason="TRL needs Python 3.11")

PROMPTS = [[5, 6, 7], list(range(10, 90))]
TEMPLATE = """{{ tools | tojson if tools }}{% for m in messages %}{{ m.content }}
{%- for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
{%- endfor %}"""
FLAGS = ["--logprobs-mode", "processed_logprobs", "--max-logprobs", 100, "--enable-lora"]
VARIABLES = {"VLLM_SERVER_DEV_MODE": 1, "VLLM_ALLOW_RUNTIME_LORA_UPDATING": 1}


def import_client():
    (root,) = importlib.util.find_spec("trl").submodule_search_locations
    absent = ["torch", "transformers.utils", "vllm.utils.network_utils"]
    absent += [
        f"vllm.distributed.weight_transfer.{name}" for name in ("nccl_common", "packed_tensor")
    ]
    modules = {name: MagicMock() for name in [*absent, "trl.import_utils"]}
    modules["torch"].device = type("device", (), {})
    for package, path in [("trl", root), ("trl.generation", f"{root}/generation")]:
        modules[package] = SimpleNamespace(__path__=[path], __spec__=None)
    importlib.import_module("requests")  # so that it outlasts the stand-ins
    with patch.dict(sys.modules, modules):
        return importlib.import_module("trl.generation.vllm_client").VLLMClient


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    case = checkpoints.Case(checkpoints.decoder("qwen2"))
    folder = checkpoints.build(case, tmp_path_factory.mktemp("model"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    # As Qwen's has. TRL overrides it to generate, but not to score.
    (folder / "generation_config.json").write_text('{"top_k": 20}')
    return folder


@pytest.fixture(scope="module")
def client(folder):
    with Server(folder, "--device", "cpu", *FLAGS, env=VARIABLES) as server:
        client = import_client()(base_url=server.url)
        with client.session:
            yield client


def test_sampled_logprobs_equal_scored_ones(client):
    out = client.generate(PROMPTS, n=2, max_tokens=6)
    assert out["prompt_ids"] == PROMPTS
    assert out["logprob_token_ids"] == [[[id] for id in ids] for ids in out["completion_ids"]]
    prompts = [prompt for prompt in PROMPTS for _ in range(2)]
    sequences = [prompt + ids for prompt, ids in zip(prompts, out["completion_ids"], strict=True)]
    scored = client.get_sequence_logprobs(sequences, list(map(len, prompts)), top_logprobs=100)
    assert scored["actual_logprobs"] == out["logprobs"]
    assert all(len(top) == 100 and top == sorted(top)[::-1] for top in scored["logprobs"][0])


def test_logprobs_are_processed(client):
    out = client.generate(PROMPTS, max_tokens=3, temperature=0.7, top_k=1)
    assert {value for choice in out["logprobs"] for (value,) in choice} == {0}


def test_a_chat_keeps_its_tools_in_the_prompt(client):
    chats = [[{"role": "user", "content": "Hi"}]]
    tools = [{"type": "function", "function": {"name": "dive"}}]
    plain = client.chat(chats, n=2, max_tokens=4)
    assert [len(ids) for ids in plain["completion_ids"]] == [
        len(each) for each in plain["logprobs"]
    ]
    assert len(client.chat(chats, tools=tools)["prompt_ids"][0]) > len(plain["prompt_ids"][0]) == 2


def test_each_policy_is_loaded_as_an_adapter(client, folder, tmp_path, monkeypatch):
    assert client.get_server_info()["lora_config"] == {"max_loras": 8, "max_lora_rank": 16}
    scores = [client.get_sequence_logprobs(PROMPTS, [1, 1], top_logprobs=1)["actual_logprobs"]]
    for version in range(2):
        name = f"trl-policy-v{version}"
        client.unload_lora_adapter(name)
        client.load_lora_adapter(name, str(write_adapter(folder, tmp_path / name, version)))
        monkeypatch.setattr(client, "model", name)
        scored = client.get_sequence_logprobs(PROMPTS, [1, 1], top_logprobs=1)["actual_logprobs"]
        assert scored not in scores
        scores.append(scored)
    client.unload_lora_adapter(name)
    with pytest.raises(Exception, match="404"):
        client.generate(PROMPTS)


def test_server_info_and_resets(client):
    assert client.get_server_info()["model_config"]["logprobs_mode"] == "processed_logprobs"
    client.reset_prefix_cache()
    client.reset_encoder_cache()


def test_what_is_not_built_says_so(client):
    with pytest.raises(RuntimeError, match="no weight-transfer engine"):
        client.init_communicator()
    with pytest.raises(Exception, match="400.*prompt_logprobs.*100"):
        client.get_sequence_logprobs(PROMPTS, [1, 1], top_logprobs=101)
