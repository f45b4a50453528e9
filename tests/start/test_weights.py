"""Every stored tensor is accounted for, and a ready server is done with its files."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from harness import Server, run_gannet
from scripted import api_script

WEIGHTS = "model.safetensors"
HEAD = "lm_head.weight"
EMBEDDING = "model.embed_tokens.weight"


def save(folder):
    folder.mkdir()
    api_script().save(folder)
    return folder


@pytest.fixture
def folder(tmp_path):
    return save(tmp_path / "model")


def add_tensors(folder, *names):
    extra = {name: np.ones(4, np.float32) for name in names}
    save_file(load_file(folder / WEIGHTS) | extra, folder / WEIGHTS)


def ask(server):
    return server.generate("L", max_new_tokens=8, details=True, top_n_tokens=3)


def answer(folder):
    with Server(folder, "--device", "cpu") as server:
        return ask(server)


@pytest.mark.parametrize("flags", [(), ("--quantize", "fp8")], ids=["plain", "quantized"])
def test_files_may_be_overwritten_or_truncated_while_serving(folder, tmp_path, flags):
    draft = save(tmp_path / "draft")
    with Server(folder, "--device", "cpu", "--draft-model", draft, *flags) as server:
        expected = ask(server)
        assert str(tmp_path) not in Path(f"/proc/{server.process.pid}/maps").read_text()
        paths = [*folder.iterdir(), *draft.iterdir()]
        for path in paths:
            with path.open("r+b") as file:
                file.write(b"\x3c" * path.stat().st_size)
        assert ask(server) == expected
        for path in paths:
            path.write_bytes(b"")
        assert ask(server) == expected


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.0.self_attn.o_proj.bias",
        "model.layers.0.self_attn.q_norm.weight",
        "model.layers.0.mlp.down_proj.weight_scale",
        "model.layers.0.mlp.down_proj.lora_A.weight",
        "model.layers.9.input_layernorm.weight",
        "model.norm.bias",
        "lm_head.bias",
    ],
)
def test_a_tensor_that_would_be_ignored_is_refused_by_name(folder, name):
    add_tensors(folder, name)
    result = run_gannet("--model", folder, "--port", 0, "--device", "cpu")
    assert result.returncode == 1
    assert name in result.stderr and str(folder / WEIGHTS) in result.stderr


def test_harmless_tensors_are_skipped(folder):
    expected = answer(folder)
    add_tensors(
        folder,
        "model.layers.0.self_attn.rotary_emb.inv_freq",
        "model.rotary_emb.inv_freq",
        "v_head.summary.weight",
        "value_head.weight",
        "score.weight",
    )
    assert answer(folder) == expected


def test_tied_weights_may_be_stored_under_either_name(folder):
    config = json.loads((folder / "config.json").read_text()) | {"tie_word_embeddings": True}
    (folder / "config.json").write_text(json.dumps(config))
    tensors = load_file(folder / WEIGHTS)
    del tensors[HEAD]
    shared = tensors.pop(EMBEDDING)
    shared = np.random.default_rng(0).normal(size=shared.shape).astype(shared.dtype)
    answers = []
    for name in EMBEDDING, HEAD:
        save_file(tensors | {name: shared}, folder / WEIGHTS)
        answers.append(answer(folder))
    assert answers[0] == answers[1]
