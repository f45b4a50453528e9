"""Beam searches of many widths, lengths and penalties, and a model that often ends them early."""

import itertools
import random
from dataclasses import dataclass

import checkpoints

STOP_TOKENS = [2, 5, 7]


@dataclass(frozen=True)
class Search:
    prompt: list
    num_beams: int
    length_penalty: float
    stop_tokens: list
    max_tokens: int
    min_tokens: int = 0

    def run(self, server, **parameters):
        return server.generate(
            self.prompt,
            num_beams=self.num_beams,
            length_penalty=self.length_penalty,
            stop_token_ids=self.stop_tokens,
            max_new_tokens=self.max_tokens,
            min_tokens=self.min_tokens,
            ignore_eos=True,
            details=True,
            **parameters,
        )["details"]


def make_searches(prompt_lengths, widths, penalties, vocabulary):
    choose = random.Random(0).choice
    return [
        Search(
            random.Random(f"{length} {seed}").choices(range(vocabulary), k=length),
            choose(widths),
            penalty,
            STOP_TOKENS[: choose([0, 1, 2, 3, 3, 3])],
            max_tokens=choose([1, 6, 14, 14, 20, 20, 20, 20]),
        )
        for seed, (length, penalty) in enumerate(itertools.product(prompt_lengths, penalties))
    ]


SEARCHES = [
    *make_searches(
        [1, 9, 58, 63, 64, 65, 124], [2, 2, 3, 4, 8], [-1.0, 0.0, 0.6, 1.0, 1.3, 2.0], 256
    ),
    *(Search([40 + n], 3, 0.0, STOP_TOKENS, max_tokens=9, min_tokens=n) for n in [1, 2, 5, 9]),
    Search([9] * 60, 16, 1.0, STOP_TOKENS, max_tokens=8),
    Search([8] * 60, 3, 1.0, [], max_tokens=75),
]


def ids(details):
    return [token["id"] for token in details["tokens"]]


def make_stops_likely(tensors):
    tensors["lm_head.weight"][STOP_TOKENS] *= 1.8


CASE = checkpoints.Case(checkpoints.decoder("llama"), edit_tensors=make_stops_likely)
