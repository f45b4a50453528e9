"""What the tokenizer's tests share: awkward texts, small vocabularies, and the driver program."""

import functools
import json
import random
import subprocess

from tokenizers import Tokenizer, models, trainers
from tokenizers import pre_tokenizers as pre

from harness import BUILD, TIMEOUT_S

FRAGMENTS = [
    *["the", " the", "go", " go", " on", "Hello", " world", "HTTPServer", "camelCase", "aaaaaaa"],
    *["'s", "'S", "'ll", "'LL", "'Re", "'\u017f", "\u2019s", "don't", "...", "?!", "/", "_", "\\"],
    *[" ", " ", "  ", "     ", "\t", "\n", "\n\n", "\r\n", " \n ", "\x0b", "\x0c", "\x1c", "\x85"],
    *["\xa0", "\xad", "\u180e", "\u2003", "\u200b", "\u200d", "\u2028", "\u3000", "\ufeff"],
    *["0", "12", "12345", "3.14", "\xb2", "\xbd", "\u0663\u0664", "\u2167", "\u24b6", "\x00"],
    *["\xf1", "n\u0303", "\u0301", "a\u0323\u0307", "q\u0307\u0323", "\u1e0b\u0323", "\u212b"],
    *["\u0344", "\u0958", "\u0f73", "\u09c7\u09be", "\ufb01", "\u01c5", "\u1f82", "\U0001d160"],
    *["\u1100", "\u1161", "\u11a8", "\u11a7", "\uac00", "한국어", "日本語", "привет", "مرحبا"],
    *["हिन्दी", "ไทย", "€", "😀", "👩\u200d👩\u200d👧", "\ufffd", "\U0010ffff", "▁", "▁▁", "Ġ"],
    *["<s>", "</s>", "<unk>", "<0x41>", "<t>", "<t", "<t>>", "<|endoftext|>", "<|im_start|>", "<|"],
]
# Blocks whose properties are the same in every Unicode version that the libraries may have.
BLOCKS = [(0x20, 0x7F), (0, 0x250), (0x300, 0x370), (0x1E00, 0x2070), (0x3041, 0x3100)]


def awkward_texts(count, seed):
    rng = random.Random(seed)

    def fragment():
        if rng.random() < 0.15:
            return chr(rng.randrange(*rng.choice(BLOCKS)))
        return rng.choice(FRAGMENTS) * rng.choice([1, 1, 1, 1, 2, 9])

    return ["".join(fragment() for _ in range(rng.randrange(14))) for _ in range(count)]


@functools.cache
def train(byte_level):
    """A vocabulary and its merges. Words are not split, so that a wrong split changes the ids."""
    tokenizer = Tokenizer(models.BPE())
    if byte_level:
        tokenizer.pre_tokenizer = pre.ByteLevel(add_prefix_space=False, use_regex=False)
        alphabet = {"initial_alphabet": pre.ByteLevel.alphabet()}
    else:
        tokenizer.pre_tokenizer = pre.Metaspace(split=False)
        reserved = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
        alphabet = {"special_tokens": reserved, "limit_alphabet": 150}
    trainer = trainers.BpeTrainer(vocab_size=3000, show_progress=False, **alphabet)
    corpus = [text.replace("<0x", "") for text in awkward_texts(3000, seed=0)]
    tokenizer.train_from_iterator(corpus, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return model["vocab"], [tuple(merge) for merge in model["merges"]]


def drive(folder, requests=()):
    return subprocess.run(
        [BUILD / "tests/tools/tokenize", folder],
        input="".join(json.dumps(request) + "\n" for request in requests).encode(),
        capture_output=True,
        timeout=TIMEOUT_S,
    )


def ask(folder, requests):
    result = drive(folder, requests)
    assert result.returncode == 0, result.stderr.decode()
    return zip(requests, map(json.loads, result.stdout.splitlines()), strict=True)
