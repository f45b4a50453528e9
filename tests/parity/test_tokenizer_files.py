"""The files beside tokenizer.json, and those in its place, against transformers' classes."""

import json

import pytest
import transformers

from tokenizer_cases import ask, awkward_texts, drive, train

NEW = ["<new>", "<newer>", "<pad>", "<image>", "<extra>"]
TEXTS = [
    *awkward_texts(200, seed=10),
    *(f"the {a} go{b}  on{a}" for a in [*NEW, "<t>", "<s>", "go"] for b in [*NEW, "<|endoftext|>"]),
]
VOCAB, MERGES = train(byte_level=True)
SIZE = len(VOCAB)
MERGES_TEXT = "#version: 0.2\n" + "".join(f"{left} {right}\n" for left, right in MERGES)


def token(content, **flags):
    plain = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    return {"content": content} | plain | flags


def write(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def write_tokenizer(folder):
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    added = [token("<s>", special=True) | {"id": SIZE}, token("<t>") | {"id": SIZE + 1}]
    description = {
        "model": {"type": "BPE", "vocab": VOCAB, "merges": MERGES},
        "added_tokens": added,
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
    }
    write(folder, tokenizer=description)


def write_vocabulary(folder):
    write(folder, vocab=VOCAB)
    (folder / "merges.txt").write_text(MERGES_TEXT, encoding="utf-8")


def check(folder, reference):
    requests = [{"text": text, "special": i % 3 > 0} for i, text in enumerate(TEXTS)]
    decodings = []
    for request, reply in ask(folder, requests):
        expected = reference.encode(request["text"], add_special_tokens=request["special"])
        assert reply["ids"] == expected, ascii(request["text"])
        decodings += [{"ids": expected, "special": special} for special in (False, True)]
    for request, reply in ask(folder, decodings):
        expected = reference.decode(request["ids"], skip_special_tokens=not request["special"])
        assert reply["text"] == expected, request


def decoder(*tokens, first=SIZE + 2):
    """In reverse, because ids and not places give the order."""
    return {"added_tokens_decoder": dict(reversed([*enumerate(tokens, first)]))}


BESIDE = {
    "decoder": {
        "tokenizer_config": decoder(token("<new>", lstrip=True), token("<newer>", special=True))
    },
    "gap": {"tokenizer_config": decoder(token("<new>"), first=SIZE + 9)},
    "other-flags": {
        "tokenizer_config": decoder(token("<t>", rstrip=True, special=True), first=SIZE + 1)
    },
    "plain-with-a-role": {"tokenizer_config": decoder(token("<new>")) | {"eos_token": "<new>"}},
    "stays-special": {"tokenizer_config": decoder(token("<s>", lstrip=True), first=SIZE)},
    "legacy-role": {"tokenizer_config": {"pad_token": "<t>"}},
    "two-lists-of-extras": {
        "tokenizer_config": {"additional_special_tokens": ["<new>"]},
        "special_tokens_map": {"additional_special_tokens": ["<extra>"]},
    },
    "legacy": {
        "added_tokens": {"<newer>": SIZE + 3, "<new>": SIZE + 2, "<s>": SIZE},
        "special_tokens_map": {"eos_token": "<newer>"},
    },
    "legacy-unread": {
        "tokenizer_config": decoder(token("<new>")),
        "added_tokens": {"<newer>": SIZE + 3},
        "special_tokens_map": {"pad_token": "<pad>"},
    },
    "only-named": {
        "tokenizer_config": {
            "additional_special_tokens": ["<extra>"],
            "image_token": "<image>",
            "pad_token": token("<pad>", lstrip=True) | {"__type": "AddedToken"},
            "eos_token": "go",
            "add_bos_token": True,
        }
    },
}


@pytest.mark.parametrize("case", BESIDE)
def test_tokens_outside_tokenizer_json(case, tmp_path):
    write_tokenizer(tmp_path)
    write(tmp_path, **BESIDE[case])
    check(tmp_path, transformers.TokenizersBackend.from_pretrained(tmp_path))


def test_named_token_without_an_embedding_stays_text(tmp_path):
    write_tokenizer(tmp_path)
    requests = [{"text": "<pad>"}]
    expected = list(ask(tmp_path, requests))
    config = {"vocab_size": len({*VOCAB, "<s>", "<t>"})}
    write(tmp_path, tokenizer_config={"pad_token": "<pad>"}, config=config)
    assert list(ask(tmp_path, requests)) == expected


SETTINGS = {
    "defaults": {},
    "prefix-space": {"add_prefix_space": True},
    "surrounded": {"bos_token": "<s>", "add_bos_token": True, "add_eos_token": True},
    "added": decoder(token("<|endoftext|>", special=True), token("<new>"), first=SIZE),
    "flags-of-a-role": decoder(token("<new>", rstrip=True), first=SIZE) | {"pad_token": "<new>"},
    "other-roles": {"eos_token": "<new>", "unk_token": None, "pad_token": None, "bos_token": None},
}


@pytest.mark.parametrize("case", SETTINGS)
@pytest.mark.parametrize("name", ["GPT2Tokenizer", "Qwen2Tokenizer"])
def test_vocabulary_and_merges(name, case, tmp_path):
    write_vocabulary(tmp_path)
    write(tmp_path, tokenizer_config=SETTINGS[case] | {"tokenizer_class": name})
    check(tmp_path, getattr(transformers, name).from_pretrained(tmp_path))


def test_class_follows_the_model_type(tmp_path):
    write_vocabulary(tmp_path)
    write(tmp_path, config={"model_type": "gpt2"}, added_tokens={"<new>": SIZE})
    check(tmp_path, transformers.GPT2Tokenizer.from_pretrained(tmp_path))


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + MERGES_TEXT.replace("\n", "\r\n"),
        MERGES_TEXT.replace("\n", "\r"),
        MERGES_TEXT.replace("\n", " \n\n"),
        MERGES_TEXT.partition("\n")[2].rstrip("\n"),
    ],
    ids=["windows", "cr", "blanks", "bare"],
)
def test_merges_saved_by_an_editor(text, tmp_path):
    write_vocabulary(tmp_path)
    write(tmp_path, tokenizer_config={"tokenizer_class": "GPT2TokenizerFast"})
    reference = transformers.GPT2Tokenizer.from_pretrained(tmp_path)
    (tmp_path / "merges.txt").write_bytes(text.encode())
    check(tmp_path, reference)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("merges.txt", b"#version: 0.2\r\nt h e\r\n", "merges.txt: line 2"),
        ("merges.txt", "t h".encode("utf-16"), "merges.txt: the file must be UTF-8"),
        ("merges.txt", b"~ `~`", '"`~`" is not in the vocabulary'),
        ("merges.txt", b"", "merges.txt: the file is empty"),
        ("merges.txt", None, "merges.txt: No such file"),
        ("vocab.json", None, "no vocab.json"),
        ("tokenizer_config.json", b'{"tokenizer_class": "CLIPTokenizer"}', "is CLIPTokenizer"),
        ("tokenizer_config.json", b"{}", "is missing"),
        ("tokenizer_config.json", b"{", "tokenizer_config.json: invalid JSON"),
        ("added_tokens.json", b'{"<new>": "x"}', "added_tokens.json"),
    ],
)
def test_refusal_names_the_cause(name, content, cause, tmp_path):
    write_vocabulary(tmp_path)
    write(tmp_path, tokenizer_config={"tokenizer_class": "GPT2Tokenizer"})
    if content is None:
        (tmp_path / name).unlink()
    else:
        (tmp_path / name).write_bytes(content)
    result = drive(tmp_path)
    assert result.returncode == 1 and cause in result.stderr.decode()
