"""Masks reach the sampler in time, though the forward pass is launched a step ahead of them."""

import json
import re

from target import SMALL_SHAPE, at_once, serve

PATTERN = r"[a-f]{3,9}( [0-9]{2}){4,8}"
SCHEMA = {
    "type": "object",
    "properties": {"word": {"type": "string", "maxLength": 20}, "count": {"enum": [3, 14]}},
    "required": ["word", "count"],
    "additionalProperties": False,
}
OPTIONS = [
    {"grammar": {"type": "regex", "value": PATTERN}},
    {"grammar": {"type": "json", "value": SCHEMA}},
    {"typical_p": 0.5, "top_p": 0.9},
    {},
]


def test_constrained_and_plain_requests_give_their_solo_answers(shape_folder):
    seeds = range(6 * len(OPTIONS))
    with serve(shape_folder(SMALL_SHAPE), "--kv-tokens", 8192) as server:

        def ask(seed):
            options = OPTIONS[seed % len(OPTIONS)]
            return server.generate(
                [1 + seed, 2],
                max_new_tokens=200,
                do_sample=True,
                seed=seed,
                details=True,
                **options,
            )

        alone = [ask(seed) for seed in seeds]
        assert at_once(ask, seeds) == alone

    texts = [answer["generated_text"] for answer in alone]
    assert len(set(texts)) == len(texts)
    assert all(re.fullmatch(PATTERN, text) for text in texts[0 :: len(OPTIONS)])
    for value in map(json.loads, texts[1 :: len(OPTIONS)]):
        assert list(value) == ["word", "count"]
        assert len(value["word"]) <= 20
        assert value["count"] in (3, 14)
