"""A checkpoint that cannot be served stops the start with one line that names file and cause."""

import json

import pytest
from safetensors.numpy import load_file, save_file

from harness import Server, run_gannet
from scripted import api_script

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
NORM = "model.norm.weight"


@pytest.fixture
def folder(tmp_path):
    path = tmp_path / "model"
    path.mkdir()
    api_script().save(path)
    return path


def assert_refused(folder, *words):
    result = run_gannet("--model", folder, "--port", 0, "--device", "cpu")
    assert result.returncode == 1, result.stderr
    (line,) = [line for line in result.stderr.splitlines() if " info: " not in line]
    for word in words:
        assert str(word) in line


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_header(path, name, **changes):
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    header[name] |= changes
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data[end:])


def write_index(folder, *shards):
    (folder / INDEX).write_text(json.dumps({"weight_map": dict(enumerate(shards))}))


def answer(folder):
    with Server(folder, "--device", "cpu") as server:
        return server.generate("a", max_new_tokens=4, details=True)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "qwen3_moe"}, "qwen3_moe"),
        ({"model_type": None}, "model_type is missing"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "ForSequenceClassification"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config (awq)"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_parameters": {"full_attention": {}}}, "layer type"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor"),
        ({"rope_scaling": "yarn"}, "rope_scaling"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "relu"}, "relu"),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"num_attention_heads": 4, "num_key_value_heads": 3}, "num_key_value_heads (3)"),
        ({"head_dim": 7}, "head size is 7"),
        ({"eos_token_id": ["</s>"]}, "eos_token_id"),
        ({"model_type": "qwen2", "num_hidden_layers": 1, "layer_types": ["chunked"]}, "chunked"),
        ({"model_type": "gpt2", "scale_attn_by_inverse_layer_idx": True}, "inverse_layer_idx"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unsupported_config(folder, changes, cause):
    edit_json(folder / "config.json", **changes)
    assert_refused(folder, folder / "config.json", cause)


@pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
def test_broken_json(folder, name):
    (folder / name).write_text('{\n"eos_token_id": 2,')
    assert_refused(folder, folder / name, "line 2")


@pytest.mark.parametrize("name", ["config.json", WEIGHTS, "tokenizer.json"])
def test_missing_file(folder, name):
    (folder / name).unlink()
    assert_refused(folder, folder, name)


def test_model_that_is_no_folder(folder):
    assert_refused(folder / "nowhere", folder / "nowhere", "no such folder")
    assert_refused(folder / WEIGHTS, folder / WEIGHTS, "name the folder")


@pytest.mark.parametrize("n_bytes", [0, 5, 100, -1])
def test_cut_weights(folder, n_bytes):
    path = folder / WEIGHTS
    path.write_bytes(path.read_bytes()[:n_bytes])
    assert_refused(folder, path, "cut short")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        (b"<!doctype html><title>Sign in</title>", "not a safetensors file"),
        (b"\2\0\0\0\0\0\0\0{]", "header is broken"),
        (b"\2\0\0\0\0\0\0\0{}", "no tensors"),
        (b"\2\0\0\0\0\0\0\0{}tail", "stray bytes"),
    ],
    ids=["lfs", "html", "header", "empty", "tail"],
)
def test_other_file_in_place_of_weights(folder, content, cause):
    (folder / WEIGHTS).write_bytes(content)
    assert_refused(folder, folder / WEIGHTS, cause)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"dtype": "F8_E4M3"}, "F8_E4M3"),
        ({"shape": [3]}, "do not match its shape"),
        ({"shape": [2**62, 2**62]}, "do not match its shape"),
        ({"shape": [-1]}, "shape"),
        ({"data_offsets": [8, 0]}, "data_offsets"),
        ({"dtype": "F32", "shape": [1], "data_offsets": [2, 6]}, "overlap"),
    ],
    ids=["type", "size", "overflow", "negative", "backwards", "overlap"],
)
def test_bad_tensor(folder, changes, cause):
    edit_header(folder / WEIGHTS, NORM, **changes)
    assert_refused(folder, folder / WEIGHTS, NORM, cause)


def test_shape_that_disagrees_with_config(folder):
    edit_json(folder / "config.json", intermediate_size=123)
    assert_refused(folder, folder / WEIGHTS, "gate_proj.weight", "config.json implies [123, ")


def test_untied_model_without_a_head(folder):
    tensors = load_file(folder / WEIGHTS)
    del tensors["lm_head.weight"]
    save_file(tensors, folder / WEIGHTS)
    assert_refused(folder, folder / WEIGHTS, "lm_head.weight is missing")


def test_index_cannot_leave_its_folder(folder):
    outside = (folder / WEIGHTS).rename(folder.parent / WEIGHTS)
    for name in f"../{WEIGHTS}", str(outside):
        write_index(folder, name)
        assert_refused(folder, folder / INDEX, name, "within the folder")


def test_missing_or_repeated_shard(folder):
    first = (folder / WEIGHTS).rename(folder / "1.safetensors")
    write_index(folder, "1.safetensors", "2.safetensors")
    assert_refused(folder, folder / "2.safetensors", "No such file")
    (folder / "2.safetensors").write_bytes(first.read_bytes())
    assert_refused(folder, "1.safetensors", "2.safetensors", "stored twice")


def test_files_as_editors_and_other_writers_save_them(folder):
    expected = answer(folder)
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": None}
    text = json.dumps(dict(reversed(config.items())), indent="\t")
    (folder / "config.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    # Early writers did not pad the header, which leaves the data at an odd address.
    data = (folder / WEIGHTS).read_bytes()
    length = int.from_bytes(data[:8], "little")
    padded = data[8 : 8 + length] + b" "
    (folder / WEIGHTS).write_bytes(len(padded).to_bytes(8, "little") + padded + data[8 + length :])
    assert answer(folder) == expected
