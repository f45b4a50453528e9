"""Constrained output through the server: what a model with random weights finishes is valid."""

import datetime
import enum
import json
import re
import uuid
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Literal

import numpy as np
import pydantic
import pytest

from harness import Server, strict_json
from schemas import assert_valid, record
from scripted import Script

# Tokens that cross from one part of a text into the next, where a mask is most easily wrong.
WORDS = ['{"', '":', '":"', '","', '"}', '"]', '",', '"},', '"}}', '":[', '":{"', '"],"', '""']
WORDS += ['a"', 'b",', 'c"}', '\\"', "\\n", "\\u", "},", "],", "[]", "{}", "}]", "true", "null"]
WORDS += ["1,", "0}", "2]", "10", "99", ".5", "-0", "e9", "ab", "name", "kind"]
N_SEEDS = 8
MAX_TOKENS = 400
MESSAGES = [{"role": "user", "content": "Go"}]


class RandomWeights(Script):
    def _tensors(self, n_layers):
        rng = np.random.default_rng(0)
        return {
            name: rng.normal(0, 0.03 if "proj" in name else 0.25, tensor.shape).astype(np.float32)
            for name, tensor in super()._tensors(n_layers).items()
        }


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = RandomWeights(WORDS).save(tmp_path_factory.mktemp("random"))
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    with Server(folder) as running:
        yield running


def generate(server, kind, value, seed, **parameters):
    grammar = {"type": kind, "value": value}
    parameters = {"do_sample": True, "max_new_tokens": MAX_TOKENS} | parameters
    return server.generate("Go", grammar=grammar, seed=seed, **parameters)


def finished_texts(server, kind, value):
    with ThreadPoolExecutor(N_SEEDS) as pool:
        replies = list(pool.map(lambda seed: generate(server, kind, value, seed), range(N_SEEDS)))
    texts = [reply["generated_text"] for reply in replies if reply["finish_reason"] == "eos_token"]
    assert len(set(texts)) >= N_SEEDS // 2, replies
    return texts


def finished_chats(server, response_format):
    body = {"messages": MESSAGES, "response_format": response_format}
    body |= {"n": N_SEEDS, "seed": 1, "max_tokens": MAX_TOKENS}
    status, reply = server.post("/v1/chat/completions", body)
    assert status == 200, reply
    choices = [choice for choice in reply["choices"] if choice["finish_reason"] == "stop"]
    assert len(choices) >= N_SEEDS // 2, reply
    return [choice["message"]["content"] for choice in choices]


SCALARS = record(
    name={"type": "string", "minLength": 2, "maxLength": 5},
    code={"type": "string", "pattern": "^[A-Z]{2}-\\d+$", "maxLength": 6},
    day={"type": "string", "format": "date"},
    age={"type": "integer", "minimum": -3, "exclusiveMaximum": 120},
    share={"type": "number", "exclusiveMinimum": 0, "maximum": 1},
    kind={"enum": ["a", "ab", None, 10]},
)
LIST = {
    "type": "array",
    "prefixItems": [{"const": "ab"}],
    "items": {"anyOf": [{"type": "boolean"}, {"type": "string", "format": "ipv4"}]},
    "minItems": 2,
    "maxItems": 4,
}
TREE = record(a={"type": "integer"}, b={"type": "array", "items": {"$ref": "#"}, "maxItems": 1})
OPEN = record(a={"type": "null"}) | {"additionalProperties": {"type": "boolean"}}
SET = {"type": "array", "uniqueItems": True, "minItems": 4}
SET |= {"items": {"enum": ["", "a", "b", "ab", 1, 10]}}
KEYED = {"type": "object", "additionalProperties": False, "minProperties": 3}
KEYED |= {
    "patternProperties": {"^[ab]{0,2}$": {"type": "integer", "multipleOf": 7, "not": {"const": 0}}}
}


@pytest.mark.parametrize("schema", [SCALARS, LIST, TREE, OPEN, SET, KEYED])
def test_what_finishes_validates(server, schema):
    assert_valid(schema, finished_texts(server, "json", schema))


@pytest.mark.parametrize("pattern", [r"(ab|é€😀){2,4}-\d{3}", r'"[^"\s]{1,6}",(true|null)?'])
def test_what_finishes_matches_the_regex(server, pattern):
    for text in finished_texts(server, "regex", pattern):
        assert re.fullmatch(pattern, text), text


def test_json_object_gives_an_object(server):
    assert_valid({"type": "object"}, finished_chats(server, {"type": "json_object"}))


def test_a_schema_may_come_as_hugging_faces_client_sends_it(server):
    assert_valid(LIST, finished_chats(server, {"type": "json_object", "value": LIST}))
    assert_valid(LIST, finished_texts(server, "json", json.dumps(LIST)))


def test_properties_come_in_the_schemas_order(server):
    schema = record(z={"type": "boolean"}, a={"type": "null"}, m={"type": "integer"})
    for text in finished_texts(server, "json", schema | {"required": ["a", "m", "z"]}):
        assert list(strict_json(text)) == ["z", "a", "m"]


@pytest.mark.parametrize(
    ("keywords", "option", "is_open"),
    [
        ({}, None, False),
        ({}, True, True),
        ({"additionalProperties": True}, None, True),
        ({"additionalProperties": False}, True, False),
    ],
)
def test_unlisted_properties_come_only_where_asked_for(server, keywords, option, is_open):
    schema = record(a={"type": "null"}) | keywords
    options = {"unlisted_properties": option, "logit_bias": {ord(","): 100}, "max_new_tokens": 90}
    assert ("," in generate(server, "json", schema, 0, **options)["generated_text"]) == is_open


def test_a_keyword_that_cannot_be_enforced_is_named(server):
    schema = record(tags={"type": "array", "uniqueItems": True})
    words = 'at #/properties/tags: the keyword "uniqueItems" cannot be enforced'
    body = {"inputs": "Go", "parameters": {"grammar": {"type": "json", "value": schema}}}
    status, reply = server.post("/generate", body)
    assert (status, reply["error_type"]) == (422, "validation")
    assert words in reply["error"]
    response_format = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    body = {"messages": MESSAGES, "response_format": response_format}
    status, reply = server.post("/v1/chat/completions", body)
    assert status == 400
    assert words in reply["error"]["message"]


def test_generation_ends_where_nothing_can_follow(server):
    reply = generate(server, "regex", "[xy]{3}", 0, ignore_eos=True)
    assert (reply["finish_reason"], reply["usage"]["completion_tokens"]) == ("eos_token", 3)


def test_a_stop_token_waits_until_the_text_may_end(server):
    eos = Script(WORDS).id("</s>")
    reply = generate(server, "regex", "x{3,}", 0, logit_bias={eos: 100})
    assert (reply["finish_reason"], reply["generated_text"]) == ("eos_token", "xxx")


def test_a_limit_cuts_the_text_short_and_a_stop_string_does_not(server):
    reply = generate(server, "regex", "xyz!", 0, max_new_tokens=2)
    assert (reply["finish_reason"], reply["generated_text"]) == ("length", "xy")
    reply = generate(server, "regex", "xyz!", 0, stop=["y"])
    assert (reply["finish_reason"], reply["generated_text"]) == ("eos_token", "xyz!")


def test_constrained_and_plain_requests_do_not_change_each_other(server):
    def text(seed):
        if seed % 2:
            return generate(server, "json", SCALARS, seed)["generated_text"]
        plain = {"do_sample": True, "max_new_tokens": 100, "ignore_eos": True}
        return server.generate("Go", seed=seed, **plain)["generated_text"]

    alone = [text(seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(text, range(4))) == alone


@pytest.mark.parametrize("flags", [[], ["--no-speculation"]])
def test_choices_do_not_share_their_limits(tmp_path, flags):
    folder = RandomWeights(WORDS).save(tmp_path)
    body = {"guided_regex": r"(.{1,100}\.){1,10}", "seed": 1, "max_tokens": 60}
    prompts = [f"Prompt {i}" for i in range(12)]

    def texts(server, **fields):
        status, reply = server.post("/v1/completions", body | fields)
        assert status == 200, reply
        return [choice["text"] for choice in reply["choices"]]

    with Server(folder, *flags) as server:
        alone = [text for prompt in prompts for text in texts(server, prompt=prompt)]
        assert texts(server, prompt=prompts) == alone
        assert texts(server, prompt=prompts[0], n=32)[0] == alone[0]


class Size(enum.Enum):
    SMALL = "s"
    LARGE = "l"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = pydantic.Field(ge=1, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    size: Size = pydantic.Field(Size.SMALL, description="How big")


class Owner(pydantic.BaseModel):
    id: uuid.UUID
    since: datetime.datetime
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    place: tuple[bool, Annotated[float, pydantic.Field(gt=-1, lt=1)]]
    flags: dict[Size, bool] = pydantic.Field(max_length=1)
    friends: list["Owner"] | None = pydantic.Field(None, max_length=0)


def test_pydantic_reads_what_its_schema_gives(server):
    schema = Owner.model_json_schema()
    texts = finished_texts(server, "json", schema)
    assert_valid(schema, texts)
    kinds = {type(Owner.model_validate_json(text).pet) for text in texts}
    assert kinds == {Cat, Dog}
