"""JSON schemas as grammars: random walks must validate, and valid documents must be accepted."""

import datetime
import ipaddress
import json
import math
import random
import subprocess
import uuid
from decimal import Decimal

import pytest

from harness import BUILD, TIMEOUT_S
from schemas import FORMATS, assert_valid, record, validator
from scripted import Script

INTEGER, STRING, NULL = {"type": "integer"}, {"type": "string"}, {"type": "null"}
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
NO_STRAY_DOTS = r"^(?!\.)(?!.*\.\.)[\w.]*\w@([a-z]+\.)+[a-z]{2,}$"
TAGGED = {
    "oneOf": [{"type": "object", "properties": {"tag": {"const": tag}}} for tag in "ab"],
    "discriminator": {"propertyName": "tag"},
}


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    folder = Script().save(tmp_path_factory.mktemp("bytes"))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8"}
    with subprocess.Popen([BUILD / "tests/tools/walk", folder], **pipes) as tool:

        def ask(schema, walks=0, texts=()):
            request = {"schema": schema, "walks": walks, "texts": list(texts)}
            print(json.dumps(request), file=tool.stdin, flush=True)
            return json.loads(tool.stdout.readline())

        yield ask
        tool.stdin.close()
        assert tool.wait(TIMEOUT_S) == 0


def accepted(ask, schema, texts):
    reply = ask(schema, texts=texts)
    assert "error" not in reply, reply
    return [text for text, verdict in zip(texts, reply["accepted"], strict=True) if verdict]


def finished(reply):
    assert "error" not in reply, reply
    return [text for text in reply["walks"] if text is not None]


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


# Each is a schema, and values that it must accept.
CASES = {
    "anything": (True, [None, 1.5, "é\n", [[], {"a": [True]}]]),
    "notes": (
        {"title": "t", "default": {"not": 1}, "x-a": {"$ref": "x"}} | NULL,
        [None],
    ),
    "types": ({"type": ["boolean", "integer"]}, [True, False, 0, -12]),
    "optional": (
        {"type": "object", "properties": dict.fromkeys("zabc", INTEGER), "required": ["b"]},
        [{"b": 1}, {"z": 1, "b": 2, "c": 3}],
    ),
    "keywords as names": (record(type=STRING, format=NULL, **{"not": NULL, "$ref": NULL}), []),
    "odd names": (
        record(**{'"\\': NULL, "": NULL, "\0é😀": NULL}),
        [dict.fromkeys(['"\\', "", "\0é😀"])],
    ),
    "others": (
        {"type": "object", "properties": {"a": NULL, "b": False}, "additionalProperties": INTEGER},
        [{}, {"a": None, "ab": 1, "": 2}],
    ),
    "required only": (
        {"type": "object", "required": ["a"], "additionalProperties": INTEGER},
        [{"a": 1, "b": 2}],
    ),
    "counted members": (
        {"type": "object", "properties": dict.fromkeys("abcd", NULL)}
        | {"minProperties": 2, "maxProperties": 3},
        [dict.fromkeys("ad"), dict.fromkeys("bcd")],
    ),
    "counted others": (
        {"type": "object", "properties": {"a": NULL}, "additionalProperties": NULL}
        | {"minProperties": 2, "maxProperties": 3},
        [dict.fromkeys("ax"), dict.fromkeys("axy")],
    ),
    "names": (
        {"type": "object", "propertyNames": {"enum": ["a", "b"]}, "additionalProperties": NULL},
        [{"b": None}],
    ),
    "counted items": (
        {"type": "array", "items": INTEGER, "minItems": 2, "maxItems": 3},
        [[1, 2], [1, 2, 3]],
    ),
    "prefix": (
        {"type": "array", "prefixItems": [STRING, NULL, INTEGER], "items": False, "minItems": 2},
        [["", None], ["", None, 1]],
    ),
    "draft 4": (
        DRAFT_4
        | {"type": "array", "additionalItems": NULL}
        | {"items": [INTEGER | {"minimum": 1, "exclusiveMinimum": True, "maximum": 3}]},
        [[2, None]],
    ),
    "enum": (
        {"enum": [None, True, 'a"', 1.5, -100, 1e-7, [1, {}], {"a": [None]}, 2**64 + 1]},
        [None, True, 'a"', 1.5, -100, 1e-7, [1, {}], {"a": [None]}, 2**64 + 1],
    ),
    "enum and siblings": (
        {"enum": ["a", "ab", "bb", 1, 7, 7.5, [1], ["x"], {"a": 1}, {"b": 1}, None]}
        | {"type": ["string", "integer", "array", "object"], "minLength": 2, "pattern": "a"}
        | {"minimum": 2, "items": INTEGER, "required": ["b"]},
        ["ab", 7, [1], {"b": 1}],
    ),
    "null constant": ({"const": None}, [None]),
    "anyOf and siblings": (
        {"type": "object", "properties": {"a": INTEGER, "b": NULL}}
        | {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": 1}, {"b": None}],
    ),
    "allOf": (
        {"allOf": [record(a=INTEGER), record(a={"minimum": 5}, b=NULL)]},
        [{"a": 5, "b": None}],
    ),
    "allOf, closed": (
        {"allOf": [record(a=NULL) | {"additionalProperties": False}, {"properties": {"b": NULL}}]},
        [{"a": None}],
    ),
    "oneOf": (
        {"oneOf": [STRING, INTEGER | {"maximum": 0}, {"type": "number", "exclusiveMinimum": 0}]},
        ["", 0, 0.5],
    ),
    "oneOf, tagged": (
        {"oneOf": [record(x=INTEGER, tag={"const": tag}) for tag in "ab"]},
        [{"x": 1, "tag": "b"}],
    ),
    "oneOf, tag not required": (TAGGED, [{"tag": "a"}]),
    "tree": (
        {"type": "object", "properties": {"a": {"$ref": "#"}, "b": INTEGER}},
        [{"a": {"a": {"b": 1}}}],
    ),
    "mutual": (
        ref("a")
        | {"$defs": {"a": record(b=ref("b")), "b": {"anyOf": [NULL, ref("a")]}}}
        | {"properties": {"c": NULL}},
        [{"b": {"b": None}}],
    ),
    "endless branch": ({"anyOf": [NULL, ref("a")], "$defs": {"a": record(a=ref("a"))}}, [None]),
    "pointers": (
        record(a={"$ref": "#/$defs/a~1b%20~0/anyOf/1"}, b={"$ref": "#/properties/a", "minimum": 0})
        | {"$defs": {"a/b ~": {"anyOf": [NULL, INTEGER]}}},
        [{"a": -1, "b": 1}],
    ),
    "length": (STRING | {"minLength": 2, "maxLength": 3}, ["😀😀😀", '\n"']),
    "pattern and length": (
        STRING | {"pattern": "^(ab)+c?$", "minLength": 4, "maxLength": 5},
        ["abab", "ababc"],
    ),
    "search": (STRING | {"pattern": 'a"\\d', "maxLength": 6}, ['xa"1y']),
    "format and pattern": (STRING | {"format": "date", "pattern": "-02-29"}, ["2000-02-29"]),
    "negative look-ahead": (STRING | {"format": "email", "pattern": NO_STRAY_DOTS}, ["a.b@c.de"]),
    "look-ahead": (STRING | {"pattern": r"^(?=.*[A-Z])(?=.*\d).{3,8}$|^-"}, ["a1B", "-a"]),
    "never": ({"anyOf": [{"not": {}}, NULL]}, [None]),
    "int32": (INTEGER | {"format": "int32"}, [-(2**31), 2**31 - 1]),
    "positive": ({"type": "number", "exclusiveMinimum": 0}, [1e-9, 6.02e23, 3]),
    "huge": ({"type": "number", "minimum": 1.7e308}, []),
    "tiny": ({"type": "number", "exclusiveMinimum": 0, "maximum": 1e-320}, []),
    "past doubles": ({"type": "number", "minimum": 2**63 - 5000, "maximum": 2**63 - 1}, []),
}
EXAMPLES = {
    "date": ["2024-12-31"],
    "time": ["23:59:59Z", "00:00:00.125-07:00"],
    "date-time": ["2024-02-29T12:00:00+05:30"],
    "duration": ["P1Y2M3DT4H5M6S", "PT90M", "P2W"],
    "email": ["first.last+tag@mail.example.com"],
    "hostname": ["localhost", "a.b-c.d.example.com"],
    "ipv4": ["192.0.2.255"],
    "ipv6": ["::", "2001:db8::1", "1:2:3:4:5:6:7:8", "::ffff:192.0.2.1"],
    "uuid": ["123e4567-e89b-12d3-a456-426614174000"],
    "uri": ["https://u@example.com:80/a%20b?c=d#e", "urn:isbn:1", "file:///a"],
}
CASES |= {name: (STRING | {"format": name}, EXAMPLES[name]) for name in FORMATS}


@pytest.mark.parametrize("name", CASES)
def test_walks_validate_and_valid_values_are_accepted(ask, name):
    schema, values = CASES[name]
    walks = finished(ask(schema, walks=60))
    assert len(walks) >= 30
    assert_valid(schema, walks)
    styles = [{}, {"separators": (",", ":")}, {"indent": 4}, {"indent": "\t"}]
    texts = [json.dumps(value, ensure_ascii=False, **style) for value in values for style in styles]
    assert accepted(ask, schema, texts) == texts


def random_schema(rng, depth):
    """Few names and small numbers, so that keywords meet and clash."""

    def below():
        return random_schema(rng, depth - 1)

    def inside():
        return {"$ref": "#"} if rng.random() < 0.15 else below()

    def several():
        return [below() for _ in range(rng.randint(1, 3))]

    if rng.random() < 0.08:
        return rng.random() < 0.7
    values = [None, True, 0, 1, 1.5, "", "a", "ab", [], [1], {}, {"a": 1}, {"a": "a", "b": None}]
    types = ["null", "boolean", "integer", "number", "string", "array", "object", "object"]
    counts = [end + unit for end in ("min", "max") for unit in ("Length", "Items", "Properties")]
    bounds = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]
    makers = [
        lambda: {"const": rng.choice(values)},
        lambda: {"enum": rng.sample(values, 6)},
        lambda: {"required": rng.sample("abc", rng.randint(1, 2))},
        lambda: {"pattern": rng.choice(["a", "^b*$", "^.?$"])},
        lambda: {rng.choice(counts): rng.randint(0, 2)},
        lambda: {rng.choice(counts): rng.randint(0, 2)},
        lambda: {rng.choice(bounds): rng.randint(-2, 4) / 2},
    ]
    if depth > 0:
        makers += 2 * [
            lambda: {"properties": {name: inside() for name in rng.sample("abc", 2)}},
            lambda: {rng.choice(["items", "additionalProperties"]): inside()},
            lambda: {rng.choice(["anyOf", "allOf", "oneOf", "prefixItems"]): several()},
            lambda: {rng.choice(["anyOf", "allOf", "oneOf", "prefixItems"]): several()},
        ]
    schema = {"type": sorted(set(rng.sample(types, 2)))} if rng.random() < 0.7 else {}
    for make in rng.sample(makers, rng.randint(1, 3)):
        schema |= make()
    return schema


def test_walks_of_random_schemas_validate(ask):
    rng = random.Random(1)
    n_walks = 0
    for _ in range(300):
        schema = random_schema(rng, 2)
        reply = ask(schema, walks=12)
        if "error" not in reply:
            assert_valid(schema, finished(reply))
            n_walks += len(finished(reply))
    assert n_walks > 2000


def test_a_range_holds_exactly_the_numbers_in_it(ask):
    rng = random.Random(2)
    ends = [0, 1, 9, 10, 99, 100, 101, 1234, 0.1, 0.05, 0.25, 1.5, 9.99, 10.01, 999.999]
    ends += [-end for end in ends if end]
    steps = map(Decimal, ["0", "1", "-1", "0.001", "-0.001", "0.10", "-90"])
    texts = sorted({f"{Decimal(str(end)) + step:f}" for step in steps for end in ends})
    for _ in range(40):
        low, high = sorted(rng.sample(ends, 2))
        schema = {
            "type": rng.choice(["number", "integer"]) if high - low > 2 else "number",
            rng.choice(["minimum", "exclusiveMinimum"]): low,
            rng.choice(["maximum", "exclusiveMaximum"]): high,
        }
        is_valid = validator(schema).is_valid
        spelled = [text for text in texts if schema["type"] == "number" or "." not in text]
        assert accepted(ask, schema, texts) == [t for t in spelled if is_valid(json.loads(t))]


def test_no_number_rounds_onto_an_exclusive_bound_or_overflows(ask):
    schema = {"type": "number", "exclusiveMinimum": 0.1, "exclusiveMaximum": 1}
    inside = [repr(math.nextafter(0.1, 1)), repr(math.nextafter(1, 0))]
    assert accepted(ask, schema, ["0.10000000000000000001", "0." + "9" * 20, *inside]) == inside
    texts = ["1e999", "9" * 400, "01", "1.", ".5", "+1", "-", "1e99"]
    assert accepted(ask, {"type": "number"}, texts) == ["1e99"]


def test_dates_follow_the_calendar(ask):
    def exists(year, month, day):
        try:
            return bool(datetime.date(year, month, day))
        except ValueError:
            return False

    days = [(year, 2, 29) for year in range(0, 2500, 2)]
    days += [(year, month, day) for year in (0, 2023) for month in range(14) for day in range(33)]
    texts = {'"{:04}-{:02}-{:02}"'.format(*day): exists(*day) for day in days}
    real = [text for text, is_real in texts.items() if is_real]
    assert accepted(ask, STRING | {"format": "date"}, list(texts)) == real


def test_no_other_key_replaces_a_named_one(ask):
    schema = record(**{"a/\n": NULL}) | {"additionalProperties": INTEGER}
    keys = ["a/\\n", "\\u0061/\\n", "a\\/\\n", "a/\\u000a", "a/\\u000A", "a/"]
    texts = [f'{{"a/\\n":null,"{key}":1}}' for key in keys]
    assert accepted(ask, schema, texts) == texts[-1:]


def test_unlisted_properties_come_only_when_asked_for(ask):
    texts = ['{"a":null,"b":1}']
    assert accepted(ask, record(a=NULL), texts) == []
    assert accepted(ask, record(), texts) == []
    assert accepted(ask, record(a=NULL) | {"additionalProperties": True}, texts) == texts


def test_a_schema_without_a_type_gets_the_one_that_it_describes(ask):
    texts = ['{"a":null}', "[null]", '"a"', "1"]
    schemas = [{"properties": {"a": NULL}}, {"items": NULL}, {"pattern": "a"}]
    assert [accepted(ask, schema, texts) for schema in schemas] == [[text] for text in texts[:3]]
    assert accepted(ask, {"type": ["object", "integer"]} | schemas[0], texts) == texts[::3]


@pytest.mark.parametrize(
    ("name", "parse"),
    [
        *((f"uuid{n}", lambda text, n=n: uuid.UUID(text).version == n) for n in (1, 3, 4, 5)),
        ("ipvanyaddress", ipaddress.ip_address),
        ("path", lambda text: "\0" not in text),
        *((name, lambda text: isinstance(text, str)) for name in ("password", "binary")),
    ],
)
def test_formats_of_pydantic_parse(ask, name, parse):
    walks = finished(ask(STRING | {"format": name}, walks=20))
    assert walks
    assert all(parse(json.loads(text)) for text in walks)


def test_white_space_is_bounded(ask):
    texts = ["[  1]", "[\n\n1]", "[\n" + " " * 65 + "1]", " [1]", "[1] ", "[\n" + " " * 64 + "1 ]"]
    assert accepted(ask, {"type": "array"}, texts) == texts[-1:]


@pytest.mark.parametrize(
    ("inner", "words"),
    [
        *(
            ({keyword: NULL}, f'"{keyword}" cannot be enforced')
            for keyword in ["not", "if", "contains", "patternProperties", "dependentRequired"]
        ),
        ({"unevaluatedProperties": False}, '"unevaluatedProperties" cannot be enforced'),
        ({"uniqueItems": True}, '"uniqueItems" cannot be enforced'),
        ({"multipleOf": 3}, '"multipleOf" cannot be enforced'),
        ({"format": "iri"}, 'format "iri" cannot be enforced'),
        ({"minProperties": 2}, "minProperties cannot be enforced"),
        ({"oneOf": [INTEGER, {"type": "number"}]}, "oneOf cannot be enforced"),
        ({"oneOf": [{"properties": {"t": {"const": t}}} for t in "ab"]}, "oneOf cannot be"),
        ({"oneOf": [{"const": {}}, TAGGED]}, "oneOf cannot be enforced"),
        ({"pattern": "(?=a)"}, "look-ahead, other than right after a leading ^"),
        ({"pattern": "(a"}, "/pattern: "),
        ({"type": "str"}, '"str" is not a type'),
        ({"minLength": -1}, "/minLength: it must be an integer"),
        ({"maximum": "1"}, "/maximum: it must be a finite number"),
        ({"required": True}, "/required: it must be a list"),
        ({"items": 1}, "/items: it must be a schema"),
        ({"$ref": "other.json"}, "must be a JSON pointer"),
        ({"$ref": "#/$defs/none"}, "points to nothing"),
        ({"$id": "inner", "items": {"$ref": "#"}}, "inner $id"),
        ({"anyOf": [NULL, {"$ref": "#/properties/a~1b"}]}, "leads back"),
    ],
)
def test_a_refusal_names_its_cause_and_place(ask, inner, words):
    message = ask(record(**{"a/b": inner}))["error"]
    assert words in message
    assert message.startswith("at #/properties/a~1b")


@pytest.mark.parametrize(
    "schema",
    [
        False,
        {"enum": []},
        INTEGER | {"minimum": 0.2, "maximum": 0.8},
        STRING | {"pattern": "^aaa$", "maxLength": 2},
        record(a={"$ref": "#"}),
        {"allOf": [{"const": 2**64}, {"const": 2**64 + 1}]},
    ],
)
def test_a_schema_that_nothing_meets_is_refused(ask, schema):
    assert "error" in ask(schema)


def chain(length, link):
    return ref(0) | {"$defs": {str(i): link(ref(i + 1)) for i in range(length)} | {length: {}}}


def notes(count):
    return {f"x-{i}": 0 for i in range(count)}


LONG = "a" * 100000
HOSTILE = {
    "long chain": (chain(300, lambda rest: record(a=rest)), "deep"),
    "long alias": (chain(300, lambda rest: rest), "deep"),
    "doubling": (chain(15, lambda rest: {"allOf": [rest] * 8}), "complex"),
    "product": ({"allOf": [{"anyOf": [{}, {}, {}]}] * 30}, "complex"),
    "wide": (record(**{f"p{i}": NULL for i in range(20000)}), "complex"),
    "wide oneOf": ({"oneOf": [{"const": i} for i in range(5000)]}, "complex"),
    # Each of these costs the product of two sizes, though it makes few terms.
    "references through a wide object": (
        {"$defs": {"a": notes(20000) | {"b": NULL}}, "prefixItems": [ref("a/b")] * 1000},
        "complex",
    ),
    "long constants in many branches": (
        {
            "allOf": [
                {"anyOf": [{}] * 5000},
                {"const": LONG + "b"},
                {"anyOf": [{"const": LONG + "c"}]},
            ]
        }
        | {"anyOf": [{}]},
        "complex",
    ),
    "patterns that ignore case": ({"anyOf": [{"pattern": "(?i)^" + "a" * 100}] * 100}, "complex"),
    "patterns with categories": ({"anyOf": [{"pattern": r"^\p{Zl}" * 100}] * 100}, "complex"),
}


@pytest.mark.parametrize("name", HOSTILE)
def test_a_schema_past_the_limits_is_refused(ask, name):
    schema, words = HOSTILE[name]
    assert words in ask(schema)["error"]


def test_a_wide_definition_is_read_once_for_all_its_references(ask):
    schema = {"$defs": {"a": notes(100000) | NULL}, "prefixItems": [ref("a")] * 8000}
    assert accepted(ask, schema, ["[null,null]", "[1]"]) == ["[null,null]"]


def test_large_but_plain_schemas_fit(ask):
    assert accepted(ask, {"enum": [f"name {i}" for i in range(5000)]}, ['"name 4999"'])
    optional = {"type": "object", "properties": {f"p{i}": STRING for i in range(500)}}
    assert accepted(ask, optional, ['{"p7":"","p499":""}'])
    dates = record(**{f"p{i}": {"pattern": r"^\d{4}-\d\d-\w+$"} for i in range(300)})
    assert "error" not in ask(dates)
    counted = {"type": "array", "maxItems": 10**12, "items": STRING | {"maxLength": 10**9}}
    assert accepted(ask, counted, ['["a"]'])
