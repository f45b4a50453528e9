"""/v1/embeddings against sentence-transformers, on checkpoints that it has saved itself."""

import json

import numpy as np
import pytest
import tokenizers
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer

import checkpoints
from embedders import embed
from harness import Server

MAX_TOKENS = 150
TEXTS = ["a", "Gannets dive for fish.", "  spaces, and ünïcödé \n", "a\0b"]
TEXTS += ["long " * 28, "cut here. " * 30 + "Done.", "too long " * 40]
PROMPTS = {"query": "Instruct: find a bird\nQuery:", "document": "<s>Text: "}


# Each content is followed by a line break, which the tokenizer joins to a "." before it.
FLAT = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}\n<|endoftext|>{% endfor %}"
STRUCTURED = (
    "{% for m in messages %}<s>{{ m.role }}{% for part in m.content %} {{ part.type }}:"
    "{{ part.text }}{% endfor %}\n{% endfor %}{{ '?' if add_generation_prompt else pad_token }}"
)


def save(folder, family, pooling, normalizes, side, template):
    base = checkpoints.build(
        checkpoints.Case(checkpoints.decoder(family, head_dim=16)), folder / "base"
    )
    tokenizer = tokenizers.Tokenizer.from_file(str(base / "tokenizer.json"))
    tokenizer.add_special_tokens(["<s>", "<|endoftext|>"])
    tokenizer.add_tokens([".\n"])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A <|endoftext|>", special_tokens=[("<s>", 256), ("<|endoftext|>", 257)]
    )
    tokenizer.save(str(base / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "<|endoftext|>"}
    (base / "tokenizer_config.json").write_text(json.dumps(settings | {"truncation_side": side}))
    if template:
        (base / "chat_template.jinja").write_text(template)
    transformer = Transformer(
        str(base), max_seq_length=MAX_TOKENS, model_kwargs={"dtype": torch.float32}
    )
    modules = [transformer, Pooling(64, **pooling), *[Normalize()] * normalizes]
    default = None if normalizes else "document"
    model = SentenceTransformer(
        modules=modules, prompts=PROMPTS, default_prompt_name=default, device="cpu"
    )
    model.save(str(folder / "saved"), create_model_card=False)
    return folder / "saved"


@pytest.mark.parametrize(
    ("family", "pooling", "normalizes", "side", "template"),
    [
        ("qwen3", {"pooling_mode": "lasttoken"}, True, "right", None),
        ("llama", {"pooling_mode": "mean"}, True, "left", None),
        ("qwen3", {"pooling_mode": "mean", "include_prompt": False}, False, "right", None),
        ("qwen3", {"pooling_mode": "lasttoken"}, True, "right", FLAT),
        ("llama", {"pooling_mode": "mean"}, True, "left", FLAT),
        ("qwen3", {"pooling_mode": "mean", "include_prompt": False}, False, "right", STRUCTURED),
    ],
    ids=["last", "mean", "no prompt", "last, flat", "mean, flat", "no prompt, structured"],
)
def test_vectors_equal_sentence_transformers(family, pooling, normalizes, side, template, tmp_path):
    folder = save(tmp_path, family, pooling, normalizes, side, template)
    modalities = json.loads((folder / "sentence_bert_config.json").read_text())["modality_config"]
    wanted_format = {FLAT: "flat", STRUCTURED: "structured"}.get(template)
    assert modalities.get("message", {}).get("format") == wanted_format
    model = SentenceTransformer(str(folder), device="cpu")
    with Server(folder, "--device", "cpu", "--dtype", "float32") as server:
        for options in [{}, {"prompt_name": "query"}]:
            got = embed(server, TEXTS, truncate_prompt_tokens=-1, **options)
            np.testing.assert_allclose(got, model.encode(TEXTS, **options), atol=2e-5)
        wanted = model.encode(TEXTS[:2], truncate_dim=20, normalize_embeddings=normalizes)
        np.testing.assert_allclose(embed(server, TEXTS[:2], dimensions=20), wanted, atol=2e-5)
        status, reply = server.post("/v1/embeddings", {"input": TEXTS[-1]})
        assert (status, f"is {MAX_TOKENS} tokens" in reply["error"]["message"]) == (400, True)
