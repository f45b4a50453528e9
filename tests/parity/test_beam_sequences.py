"""Beam search through the real binary gives the sequences that transformers gives."""

import json

import torch

import checkpoints
import reference
from beam_searches import CASE, SEARCHES, ids, make_searches
from harness import Server


def expect(search, model):
    model.generation_config.eos_token_id = search.stop_tokens or None
    prompt = torch.tensor([search.prompt])
    sequences = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        do_sample=False,
        num_beams=search.num_beams,
        length_penalty=search.length_penalty,
        max_new_tokens=search.max_tokens,
        min_new_tokens=search.min_tokens,
        pad_token_id=1,
    )
    return sequences[0, len(search.prompt) :].tolist()


def check(folder, searches):
    with Server(folder, "--device", "cpu", "--threads", 1) as server:
        found = [ids(search.run(server)) for search in searches]
    model = reference.load(folder)
    assert found == [expect(search, model) for search in searches]


def test_sequences_are_those_of_transformers(tmp_path):
    check(checkpoints.build(CASE, tmp_path), SEARCHES)


def test_more_beams_than_the_vocabulary_has_tokens(tmp_path):
    vocabulary = 8
    config = checkpoints.decoder("llama", vocab_size=vocabulary)
    checkpoints.build(checkpoints.Case(config), tmp_path)
    path = tmp_path / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    tokenizer["model"]["vocab"] = dict(list(tokenizer["model"]["vocab"].items())[:vocabulary])
    path.write_text(json.dumps(tokenizer))
    searches = make_searches([3, 4], [6, 9, 12], [0.0, 1.0, 2.0], vocabulary)
    check(tmp_path, searches)
