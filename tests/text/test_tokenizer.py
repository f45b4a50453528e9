"""The tokenizer against Hugging Face `tokenizers`: ids, ranges and decoded text.

GPT-2 and SmolLM2 are the published files. For the other families, small vocabularies are trained
here and put in those families' pipelines.
"""

import functools
import itertools
import json
import random
import unicodedata
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre
from tokenizers import processors as post

from tokenizer_cases import ask, awkward_texts, drive, train

SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
LLAMA3_PATTERN = WORDS + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + SPACES
QWEN_PATTERN = WORDS + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + SPACES
TEKKEN_PATTERN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + SPACES
)
SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
O200K_PATTERN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+{SUFFIX}|"
    rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*{SUFFIX}|"
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + SPACES
)
BEHAVIORS = ["isolated", "removed", "merged_with_previous", "merged_with_next", "contiguous"]


def template(tokenizer, single):
    ids = [(name, tokenizer.token_to_id(name)) for name in ("<s>", "</s>")]
    return post.TemplateProcessing(single=single, special_tokens=ids)


def byte_level(steps, normalizer=None, single=None, trim_offsets=False, ignore_merges=False):
    vocab, merges = train(byte_level=True)
    if ignore_merges:
        merges = merges[::2]  # leaves tokens that only a whole word can reach
    tokenizer = Tokenizer(models.BPE(vocab, merges, ignore_merges=ignore_merges))
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", "<|endoftext|>", "<|im_start|>"])
    tokenizer.add_tokens([AddedToken("<t>>", normalized=False), AddedToken("n\u0303 €")])
    trim = post.ByteLevel(trim_offsets=trim_offsets)
    tokenizer.post_processor = (
        post.Sequence([trim, template(tokenizer, single)]) if single else trim
    )
    return tokenizer


def split_by(pattern, behavior="isolated", invert=False):
    return [
        pre.Split(Regex(pattern), behavior, invert),
        pre.ByteLevel(add_prefix_space=False, use_regex=False),
    ]


def sentencepiece(scheme=None, split=False, byte_fallback=True, fuse_unk=True):
    """With no scheme, the older form that has normalizers in the place of Metaspace."""
    vocab, merges = train(byte_level=False)
    tokenizer = Tokenizer(
        models.BPE(vocab, merges, unk_token="<unk>", fuse_unk=fuse_unk, byte_fallback=byte_fallback)
    )
    if scheme:
        tokenizer.pre_tokenizer = pre.Metaspace(prepend_scheme=scheme, split=split)
    else:
        tokenizer.normalizer = norm.Sequence([norm.Prepend("▁"), norm.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    strip = [] if scheme == "never" else [decoders.Strip(" ", left=1)]
    tokenizer.decoder = (
        decoders.Metaspace(prepend_scheme=scheme) if split else decoders.Sequence(steps + strip)
    )
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    tokenizer.post_processor = template(tokenizer, "<s> $A")
    return tokenizer


FAMILIES = {
    "llama3": lambda: byte_level(split_by(LLAMA3_PATTERN), single="<s> $A", ignore_merges=True),
    "qwen": lambda: byte_level(split_by(QWEN_PATTERN), norm.NFC()),
    "tekken": lambda: byte_level(split_by(TEKKEN_PATTERN), single="<s> $A", ignore_merges=True),
    "digit-runs": lambda: byte_level([pre.Digits(), pre.ByteLevel()], single="<s> $A </s>"),
    "trimmed": lambda: byte_level([pre.ByteLevel(add_prefix_space=False)], trim_offsets=True),
    "keep-matches": lambda: byte_level(split_by(r"\p{L}+|\d", "removed", invert=True)),
    "drop-matches": lambda: byte_level([pre.Split("...", "removed"), pre.ByteLevel()]),
    "olmo": lambda: byte_level(split_by(LLAMA3_PATTERN, "removed", invert=True)),
    "granite": lambda: byte_level([pre.Digits(True), pre.ByteLevel(add_prefix_space=False)]),
    "phi4-mini": lambda: byte_level(split_by(O200K_PATTERN, "removed", invert=True)),
    "falcon": lambda: byte_level(
        [
            pre.Punctuation("contiguous"),
            pre.ByteLevel(add_prefix_space=False),
            pre.Digits(),
            pre.Split(Regex("[0-9][0-9][0-9]"), "isolated"),
        ]
    ),
    "llama2": sentencepiece,
    "fused-unknown": lambda: sentencepiece(byte_fallback=False),
    "unfused-unknown": lambda: sentencepiece(byte_fallback=False, fuse_unk=False),
    **{
        f"metaspace-{scheme}-split-{split}": functools.partial(sentencepiece, scheme, split)
        for scheme in ("first", "always", "never")
        for split in (False, True)
    },
}


def save(folder, description):
    (folder / "tokenizer.json").write_text(json.dumps(description), encoding="utf-8")
    return folder


def describe(tokenizer):
    return json.loads(tokenizer.to_str())


def check_encoding(folder, texts, has_true_offsets=lambda text: True):
    reference = Tokenizer.from_file(str(folder / "tokenizer.json"))
    requests = [{"text": text, "special": i % 4 > 0} for i, text in enumerate(texts)]
    for request, reply in ask(folder, requests):
        text = request["text"]
        expected = reference.encode(text, add_special_tokens=request["special"])
        assert reply["ids"] == expected.ids, ascii(text)
        if has_true_offsets(text):
            byte_at = [0, *itertools.accumulate(len(c.encode()) for c in text)]
            ranges = [[byte_at[start], byte_at[stop]] for start, stop in expected.offsets]
            assert reply["ranges"] == ranges, ascii(text)


def check_decoding(folder):
    reference = Tokenizer.from_file(str(folder / "tokenizer.json"))
    is_byte_level = isinstance(reference.decoder, decoders.ByteLevel)
    rng = random.Random(2)
    limits = [300, reference.get_vocab_size() + 5]  # the low ids are single bytes
    lists = [reference.encode(text).ids for text in awkward_texts(200, seed=3)]
    lists += [[rng.randrange(rng.choice(limits)) for _ in range(i % 9)] for i in range(600)]
    requests = [{"ids": ids, "special": i % 2 == 0} for i, ids in enumerate(lists)]
    for request, reply in ask(folder, requests):
        ids = request["ids"]
        assert reply["text"] == reference.decode(ids, not request["special"]), ids
        if is_byte_level:
            assert reply["streamed"] == reference.decode(ids), ids


@pytest.mark.parametrize("model", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_published(model):
    folder = Path(hf_hub_download(model, "tokenizer.json")).parent
    reference = Tokenizer.from_file(str(folder / "tokenizer.json"))

    # SmolLM2 lacks some bytes, and the reference's offsets slip after one that it drops.
    def is_lossless(text):
        return reference.decode(reference.encode(text).ids, False) == text

    check_encoding(folder, awkward_texts(4000, seed=1), is_lossless)
    check_decoding(folder)


@pytest.mark.parametrize("family", FAMILIES)
def test_family(family, tmp_path):
    save(tmp_path, describe(FAMILIES[family]()))
    check_encoding(tmp_path, awkward_texts(2000, seed=4))
    check_decoding(tmp_path)


@pytest.mark.parametrize("family", ["llama3", "qwen", "tekken", "llama2"])
def test_long_runs(family, tmp_path):
    save(tmp_path, describe(FAMILIES[family]()))
    runs = ["a", "A", " ", " \n", "7", "\u0307\u0323", "<|im_star", "😀"]
    check_encoding(tmp_path, [f"x{run * 3000}y" for run in runs])


def check_steps(folder, *steps):
    steps = [*steps, pre.ByteLevel(add_prefix_space=False, use_regex=False)]
    check_encoding(save(folder, describe(byte_level(steps))), awkward_texts(200, seed=9))


@pytest.mark.parametrize("invert", [False, True])
@pytest.mark.parametrize("behavior", BEHAVIORS)
def test_split(behavior, invert, tmp_path):
    matches_empty = [r"\b", "a*", r"(?=(\d{3})+(?!\d))", r"\B|e", "^| $"]
    for pattern in [r"\s", r"\d{1,3}(?=(?:\d{3})*\b)", r"\A.|.\z", *matches_empty]:
        check_steps(tmp_path, pre.Split(Regex(pattern), behavior, invert))
    check_steps(tmp_path, pre.Split(".", behavior, invert))


SIMPLE_STEPS = {
    "bert": pre.BertPreTokenizer(),
    "delimiter": pre.CharDelimiterSplit("."),
    "fixed-length": pre.FixedLength(3),
    "whitespace": pre.Whitespace(),
    "whitespace-split": pre.WhitespaceSplit(),
    **{f"punctuation-{behavior}": pre.Punctuation(behavior) for behavior in BEHAVIORS},
}


@pytest.mark.parametrize("name", SIMPLE_STEPS)
def test_simple_pre_tokenizer(name, tmp_path):
    check_steps(tmp_path, SIMPLE_STEPS[name])


@pytest.mark.parametrize(
    "pattern", [r"\s", r"\S", r"[x\s]", r"[^\s]", r"[\S]", r"[^\S\n]", r"\w", r"\W", r"[^\w]"]
)
def test_character_classes(pattern, tmp_path):
    codes = [*range(0x3100), 0xE000, 0xFEFF, 0xFFFF, 0x1F130, 0x1F600, 0xE0020, 0x10FFFF]
    if "w" in pattern.lower():
        codes = [code for code in codes if unicodedata.ucd_3_2_0.category(chr(code)) != "Cn"]
    save(tmp_path, describe(byte_level(split_by(pattern, "removed"))))
    check_encoding(tmp_path, ["".join(map(chr, codes))])


@pytest.mark.parametrize("ignore_merges", [False, True])
@pytest.mark.parametrize("merges", [["b c", "a b"], [["b", "c"], ["a", "b"]]])
def test_merges(merges, ignore_merges, tmp_path):
    vocab = {"a": 0, "b": 1, "c": 2, "ab": 3, "bc": 4, "abc": 5}
    model = {"type": "BPE", "vocab": vocab, "merges": merges, "ignore_merges": ignore_merges}
    save(tmp_path, {"model": model, "decoder": {"type": "Fuse"}})
    [(_, reply)] = ask(tmp_path, [{"text": "abc"}])
    assert reply["ids"] == ([5] if ignore_merges else [0, 4])
    check_encoding(tmp_path, ["abc", "abab", "abcabc", "cba"])


@pytest.mark.parametrize(
    "family", ["llama2", "metaspace-first-split-False", "metaspace-always-split-True", "qwen"]
)
def test_added_token_flags(family, tmp_path):
    parts = ["<t>", "<t>", "go", " ", "  ", "\n", "\u3000", "_", "\u0301", "\u24b6", "\xb2", "<s>"]
    rng = random.Random(5)
    texts = ["<t>go", "<t> go", "go<t>"]
    texts += ["".join(rng.choices(parts, k=rng.randrange(8))) for _ in range(200)]
    names = ["normalized", "lstrip", "rstrip", "single_word", "special"]
    for flags in itertools.product([False, True], repeat=len(names)):
        tokenizer = FAMILIES[family]()
        tokenizer.add_tokens([AddedToken("<t>", **dict(zip(names, flags, strict=True)))])
        check_encoding(save(tmp_path, describe(tokenizer)), texts)


def test_added_tokens_made_of_spaces(tmp_path):
    tokenizer = FAMILIES["qwen"]()
    tokenizer.add_tokens(
        [AddedToken("<t>", rstrip=True), "  ", "    ", AddedToken("\n", rstrip=True)]
    )
    check_encoding(save(tmp_path, describe(tokenizer)), awkward_texts(1000, seed=6))


def test_nfc_composes(tmp_path):
    save(tmp_path, describe(FAMILIES["qwen"]()))
    (_, apart), (_, composed) = ask(tmp_path, [{"text": "n\u0303"}, {"text": "\xf1"}])
    assert apart["ids"] == composed["ids"] != []


def test_metaspace_without_a_scheme(tmp_path):
    description = describe(sentencepiece("always"))
    description["pre_tokenizer"] = {
        "type": "Metaspace",
        "replacement": "▁",
        "add_prefix_space": True,
    }
    check_encoding(save(tmp_path, description), awkward_texts(300, seed=7))


def test_saved_by_an_editor(tmp_path):
    description = describe(FAMILIES["llama3"]())
    requests = [{"text": text} for text in awkward_texts(100, seed=8)]
    expected = list(ask(save(tmp_path, description), requests))
    text = json.dumps(description, indent=1, sort_keys=True, ensure_ascii=False)
    (tmp_path / "tokenizer.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert list(ask(tmp_path, requests)) == expected


def split_step(pattern, behavior="Isolated"):
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior}


def replace_step(content, **pattern):
    return {"type": "Replace", "pattern": pattern, "content": content}


def tiny():
    """A file with a little of everything."""
    return {
        "added_tokens": [{"id": 4, "content": "<s>", "special": True, "lstrip": True}],
        "normalizer": {
            "type": "Sequence",
            "normalizers": [{"type": "Prepend", "prepend": "▁"}, replace_step("▁", String=" ")],
        },
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [split_step("a+"), {"type": "Metaspace", "replacement": "▁"}],
        },
        "model": {
            "vocab": {"▁": 0, "a": 1, "▁a": 2, "?": 3},
            "merges": [["▁", "a"]],
            "unk_token": "?",
        },
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}],
            "special_tokens": {"<s>": {"ids": [4]}},
        },
        "decoder": {
            "type": "Sequence",
            "decoders": [
                replace_step(" ", String="▁"),
                {"type": "Fuse"},
                {"type": "Strip", "content": " ", "start": 1, "stop": 0},
            ],
        },
    }


def changed(path, value):
    description = node = tiny()
    for key in path[:-1]:
        node = node[key]
    node[path[-1]] = value
    return description


@pytest.mark.parametrize(
    ("path", "value", "named"),
    [
        (["normalizer"], {"type": "Precompiled"}, "Precompiled"),
        (["normalizer"], replace_step("", Regex=" +"), "Regex"),
        (["normalizer"], replace_step("12345", String="a"), "times as long"),
        (["normalizer", "normalizers"], [{"type": "NFC"}] * 9, "more than 8 steps"),
        (["pre_tokenizer"], {"type": "UnicodeScripts"}, "UnicodeScripts"),
        (["pre_tokenizer"], split_step("a", "Doubled"), "Doubled"),
        (["pre_tokenizer"], split_step(r"[\Wa]"), r"\W"),
        (["pre_tokenizer"], split_step(r"a\h"), r"\h"),
        (["pre_tokenizer"], split_step(r"\p{Han}"), "Han"),
        (["pre_tokenizer"], split_step("[a-z&&[^b]]"), "&&"),
        (["pre_tokenizer"], split_step("a{1,3}+"), "{1,3}+"),
        (["pre_tokenizer"], split_step("(a"), "parenthesis"),
        (["pre_tokenizer", "pretokenizers", 0], {"type": "ByteLevel"}, "after ByteLevel"),
        (["pre_tokenizer", "pretokenizers", 1, "prepend_scheme"], "twice", "twice"),
        (["model", "type"], "Unigram", "Unigram"),
        (["model", "dropout"], 0.1, "dropout"),
        (["model", "end_of_word_suffix"], "</w>", "end_of_word_suffix"),
        (["model", "merges"], ["a a"], '"aa" is not in the vocabulary'),
        (["model", "unk_token"], "<unk>", "unk_token"),
        (["added_tokens", 0, "content"], "x" * 257, "added_tokens[0]"),
        (["post_processor"], {"type": "RobertaProcessing"}, "RobertaProcessing"),
        (["post_processor", "special_tokens", "<s>", "ids"], [5], "<s>"),
        (["decoder"], {"type": "WordPiece"}, "WordPiece"),
        (["decoder"], None, "decoder"),
        (["decoder", "decoders", 1], {"type": "ByteFallback"}, "after Fuse"),
    ],
)
def test_refusal_names_the_cause(path, value, named, tmp_path):
    result = drive(save(tmp_path, changed(path, value)))
    assert result.returncode == 1
    [line] = result.stderr.decode().splitlines()
    folder, _, cause = line.partition("/tokenizer.json: ")
    assert folder == str(tmp_path)
    assert named in cause


def paths_in(node, path=()):
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield (*path, key)
            yield from paths_in(node[key], (*path, key))


def test_any_wrong_value_is_served_or_refused(tmp_path):
    requests = [{"text": "a <s>€ aa"}, {"ids": [0, 1, 2, 3, 4, 5]}]
    assert drive(save(tmp_path, tiny()), requests).returncode == 0
    values = [None, -1, 2**31, "", "\0", [], [None, None], {}]
    for path, value in itertools.product(paths_in(tiny()), values):
        result = drive(save(tmp_path, changed(path, value)), requests)
        outcome = (result.returncode, len(result.stderr.splitlines()))
        assert outcome in [(0, 0), (1, 1)], (path, value, result.stderr)
