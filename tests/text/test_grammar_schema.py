"""JSON schemas as grammars: random walks must validate, and valid documents must be accepted."""

import datetime
import ipaddress
import json
import math
import random
import subprocess
import uuid
from decimal import Decimal
from itertools import compress, permutations, product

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

        def ask(schema, walks=0, texts=(), **options):
            request = {"schema": schema, "walks": walks, "texts": list(texts), "open": True}
            request |= options
            print(json.dumps(request), file=tool.stdin, flush=True)
            return json.loads(tool.stdout.readline())

        yield ask
        tool.stdin.close()
        assert tool.wait(TIMEOUT_S) == 0


def accepted(ask, schema, texts, **options):
    reply = ask(schema, texts=texts, **options)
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
    "uri-reference": ["", "/", "../a/b:c?d#e", "//example.com/a", "https://example.com", "#a"],
    "idn-email": ["a@example.com"],
    "idn-hostname": ["example.com"],
    "regex": [r"^[a-zA-Z0-9_-]+\.(png|jpe?g)$", r"\d{4}.*"],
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


ARRAY, OBJECT, BOOLEAN = {"type": "array"}, {"type": "object"}, {"type": "boolean"}
CLOSED = {"additionalProperties": False}
SET = ARRAY | {"uniqueItems": True}
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]
LATITUDE = ['{"lat":1,"lon":2}', '{"lon":2}', "{}"], ['{"lat":1}', '{"lat":1,"x":2}']
# Each is a schema, texts that it must accept, and texts that it must not.
VERDICTS = {
    "uint32": (INTEGER | {"format": "uint32", "minimum": 2}, ["2"], ["1", "4294967296"]),
    "uint": (INTEGER | {"format": "uint", "minimum": 0}, ["7"], ["-1"]),
    "file-path": (STRING | {"format": "file-path", "minLength": 1}, ['"a b"'], ['""']),
    "base64": (STRING | {"format": "base64", "maxLength": 4}, ['"YQ=="'], ['"YWJjZA=="']),
    "iri": ({"format": "iri"}, ['"https://example.com/a"'], ['"a/b"']),
    "iri-reference": ({"format": "iri-reference"}, ['"a/b"'], ['"a b"']),
    "uri-template": ({"format": "uri-template"}, ['"/{user}/a{?q,page}"'], ['"/{user"']),
    "json-pointer": ({"format": "json-pointer"}, ['""', '"/a~1b/0"'], ['"a"', '"/~2"']),
    "relative": ({"format": "relative-json-pointer"}, ['"1/a"', '"2#"'], ['"/a"', '"01"']),
    "set of constants": (
        SET | {"items": {"enum": ["a", "ab", 1]}},
        ['[1, "ab", "a"]', '["a","ab"]', "[]"],
        ['["a","a"]', '[1,"a",1]', '["a","ab",1,'],
    ),
    "set of strings": (
        SET | {"items": STRING, "minItems": 2},
        ['["ebb", "ebbs", "eb", "", "\\"é"]'],
        ['["ebb","x","ebb"]', '["",""]', '["a","\\u0061"]', '["a"]'],
    ),
    "set of numbers": (
        SET | {"items": {"type": "number"}},
        ["[1,10,1.5,-1,0]"],
        ["[1,1]", "[1,1.0]", "[10,1e1]", "[0,-0]", "[0.1,0.10000000000000000001]"],
    ),
    "sets in sets' objects": (
        OBJECT | {"patternProperties": {"": SET | {"items": BOOLEAN}}},
        ['{"a":[true,false],"b":[true]}'],
        ['{"a":[true,true]}', '{"a":[true],"a":[]}'],
    ),
    "multiple of 15": (INTEGER | {"multipleOf": 15}, ["1245", "-30", "0"], ["1250", "1.5"]),
    "multiple of 0.01": (
        {"type": "number", "multipleOf": 0.01},
        ["19.25", "0.07", "3", "1.500"],
        ["19.255", "1e-3"],
    ),
    "patternProperties": (
        OBJECT | {"patternProperties": {"^x_[a-z]+$": BOOLEAN}},
        ['{"x_up": true}', '{"y": 12, "x_a": false}'],
        ['{"x_up": 12}', '{"x_up\\n": 12}'],
    ),
    "patterns that overlap": (
        OBJECT
        | {"patternProperties": {"a": INTEGER, "b": {"minimum": 5}}, "additionalProperties": False}
        | {"properties": {"ab": {"maximum": 6}}},
        ['{"ba":7,"a":1,"b":"","ab":5}'],
        ['{"ab":7}', '{"ab":4}', '{"ba":4}', '{"c":1}'],
    ),
    "not": (STRING | {"not": {"enum": ["", "n/a"]}}, ['"n/a yet"'], ['"n/a"', '""']),
    "not a long enum": (STRING | {"not": {"enum": [*map(str, range(500))]}}, ['"500"'], ['"49"']),
    "not in either dialect": (STRING | {"not": {"pattern": r"^\d$"}}, ['"a"'], ['"٣"', '"1\\n"']),
    "not an integer": (
        {"type": "number", "not": INTEGER},
        ["1.5"],
        ["1", "1.0", "1.5e1", "1.00000000000000000001"],
    ),
    "oneOf of open objects": (
        OBJECT | {"oneOf": [record(Ok=INTEGER), record(Err=STRING)]},
        ['{"Ok":1}', '{"Err":""}', '{"Ok":1,"x":2}'],
        ['{"Ok":1,"Err":""}', '{"Err":"","Ok":1}', "{}"],
    ),
    "oneOf of closed objects": (
        OBJECT
        | {
            "oneOf": [
                {"properties": dict.fromkeys(keys, NULL), "additionalProperties": False}
                for keys in ("ab", "ac")
            ]
        },
        ['{"a":null,"b":null}', '{"c":null}'],
        ['{"a":null}', "{}"],
    ),
    "oneOf of many open objects": (
        {"oneOf": [record(**{f"{key}{i}": NULL for key in "abc"}) for i in range(12)]},
        [json.dumps(dict.fromkeys(["a7", "b7", "c7", "x", "b1"]))],
        [json.dumps(dict.fromkeys(["a7", "b7", "c7", "a1", "b1", "c1"]))],
    ),
    "oneOf of many closed objects": (
        {
            "oneOf": [
                record(**{f"{key}{i}": NULL for key in "abc"}) | CLOSED | {"required": []}
                for i in range(12)
            ]
        },
        ['{"b7":null}'],
        ["{}"],
    ),
    "oneOf of formats": (
        STRING | {"oneOf": [{"format": "date"}, {"format": "date-time"}, {"format": "email"}]},
        ['"2024-01-02"', '"2024-01-02T03:04:05Z"', '"a@b.cd"'],
        ['"a"'],
    ),
    "dependentRequired": (OBJECT | {"dependentRequired": {"lat": ["lon"]}}, *LATITUDE),
    "dependencies": (OBJECT | {"dependencies": {"lat": ["lon"]}}, *LATITUDE),
    "dependentSchemas": (OBJECT | {"dependentSchemas": {"lat": {"required": ["lon"]}}}, *LATITUDE),
    "if": (OBJECT | {"if": {"required": ["lat"]}, "then": {"required": ["lon"]}}, *LATITUDE),
    "contains": (ARRAY | {"contains": NULL, "maxItems": 2}, ["[1,null]"], ["[1]", "[1,2,null]"]),
    "every type listed": ({"type": TYPES, "properties": {"a": NULL}}, ["null", '"ebb"'], []),
    "a named key too late": (
        {"properties": {"note": STRING, "done": BOOLEAN}, "required": ["done"]}
        | {"additionalProperties": True},
        ['{"done": true, "note": "ebb"}'],
        ['{"done":true,"note":1}', '{"note":"","done":true,"note":""}'],
    ),
    "a repeated key": (
        OBJECT | {"propertyNames": {"enum": ["ebb", "flow"]}},
        ['{"flow": 1, "ebb": true}'],
        ['{"ebb": true, "ebb": false}'],
    ),
    "several unnamed keys": (OBJECT | {"minProperties": 2}, ['{"a":1,"b":1}'], ['{"a":1,"a":1}']),
}


@pytest.mark.parametrize("name", VERDICTS)
def test_valid_texts_pass_and_invalid_ones_do_not(ask, name):
    schema, valid, invalid = VERDICTS[name]
    assert accepted(ask, schema, valid + invalid) == valid
    assert_valid(schema, valid + finished(ask(schema, walks=30)))


@pytest.mark.parametrize("divisor", ["7", "15", "300", "1024", "86400", "0.25", "0.03", "2.5"])
def test_multiples_are_exact_and_so_are_the_others(ask, divisor):
    rng = random.Random(3)
    step = Decimal(divisor)
    numbers = [step * rng.randint(-999, 999) / rng.choice([1, 1, 2, 10]) for _ in range(200)]
    texts = {f"{number.normalize():f}": number % step == 0 for number in numbers if number}
    keyword = {"multipleOf": json.loads(divisor)}
    for schema, wanted in ((keyword, True), ({"not": keyword}, False)):
        schema = schema | {"type": "number"}
        assert accepted(ask, schema, list(texts)) == [t for t in texts if texts[t] == wanted]
        assert_valid(schema, finished(ask(schema, walks=6)))


SCALARS = [None, True, False, 0, 1, 2, -3, 6, 1.5, -0.25, "", "a", "b", "ab", "bb", "abc"]


def random_value(rng, depth):
    kind = rng.randrange(4) if depth > 0 else 0
    parts = [random_value(rng, depth - 1) for _ in range(rng.randint(0, 3) if kind else 0)]
    if kind > 1:
        return dict(zip(rng.sample(["a", "b", "c", "ab"], len(parts)), parts, strict=True))
    return parts if kind else rng.choice(SCALARS)


def random_schema(rng, depth, is_typed):
    """Few names and small numbers, so that keywords meet and clash."""

    def below():
        return random_schema(rng, depth - 1, is_typed)

    def inside():
        return {"$ref": "#"} if rng.random() < 0.1 else below()

    def several():
        return [below() for _ in range(rng.randint(1, 3))]

    if rng.random() < 0.08:
        return rng.random() < 0.7
    values = [None, True, 0, 1, 1.5, "", "a", "ab", [], [1], {}, {"a": 1}, {"a": "a", "b": None}]
    counts = [end + unit for end in ("min", "max") for unit in ("Length", "Items", "Properties")]
    bounds = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]
    patterns = ["a", "^b*$", "^.?$"]
    makers = [
        lambda: {"const": rng.choice(values)},
        lambda: {"enum": rng.sample(values, 6)},
        lambda: {"required": rng.sample("abc", rng.randint(1, 2))},
        lambda: {"pattern": rng.choice(patterns)},
        lambda: {rng.choice(counts): rng.randint(0, 2)},
        lambda: {rng.choice(counts): rng.randint(0, 2)},
        lambda: {rng.choice(bounds): rng.randint(-2, 4) / 2},
        lambda: {"multipleOf": rng.choice([1, 2, 3, 0.5, 0.75, 20])},
        lambda: {"dependentRequired": {rng.choice("abc"): rng.sample("abc", 1)}},
        lambda: {"uniqueItems": True, "items": {"type": rng.sample(TYPES[:5], 2)}},
    ]
    if depth > 0:
        makers += 2 * [
            lambda: {"properties": {name: inside() for name in rng.sample("abc", 2)}},
            lambda: {rng.choice(["items", "additionalProperties"]): inside()},
            lambda: {rng.choice(["anyOf", "allOf", "oneOf", "prefixItems"]): several()},
            lambda: {"not": below()},
        ] + [
            lambda: {"oneOf": several()},
            lambda: {"patternProperties": {key: inside() for key in rng.sample(patterns, 2)}},
            lambda: {rng.choice(["contains", "propertyNames"]): below()},
            lambda: {"dependentSchemas": {rng.choice("abc"): below()}},
            lambda: {"if": below(), "then": below(), "else": below()},
        ]
    schema = {"type": sorted({*rng.sample(TYPES, 2), "object"} if rng.random() < 0.4 else TYPES)}
    schema = rng.choice(
        [schema, schema, {"type": rng.sample(TYPES, 2)}, schema if is_typed else {}]
    )
    for make in rng.sample(makers, rng.randint(1, 3)):
        schema |= make()
    return schema


def spellings(value):
    """With its keys in every order."""
    if isinstance(value, list):
        return [f"[{','.join(parts)}]" for parts in product(*map(spellings, value))]
    if not isinstance(value, dict):
        return [json.dumps(value)]
    members = [[f'"{key}":{text}' for text in spellings(item)] for key, item in value.items()]
    return [
        f"{{{','.join(parts)}}}" for order in permutations(members) for parts in product(*order)
    ]


def compare_with_validator(ask, seed):
    """Fails if an invalid text passes. Counts the valid values that pass."""
    rng = random.Random(seed)
    # A schema with no type gets only the type that it describes, so valid values may fail it.
    is_typed = seed % 4 > 0
    schema = random_schema(rng, 2, is_typed)
    values = SCALARS + [random_value(rng, 1) for _ in range(30)]
    values += [[random_value(rng, 1)] for _ in range(4)]
    values += [{rng.choice("abc"): random_value(rng, 1)} for _ in range(8)]
    texts = [text for value in values for text in spellings(value)]
    reply = ask(schema, walks=6, texts=texts)
    if any(words in reply.get("error", "") for words in ("cannot be enforced", "complex", "deep")):
        return 0
    passed = set() if "error" in reply else set(compress(texts, reply["accepted"]))
    if "error" not in reply:
        assert_valid(schema, finished(reply))
    closed = ask(schema, walks=3, texts=texts, open=False)
    if "error" not in closed:
        assert_valid(schema, [*finished(closed), *compress(texts, closed["accepted"])])
    is_valid = validator(schema).is_valid
    passing = [value for value in values if not passed.isdisjoint(spellings(value))]
    wanted = filter(is_valid, values if is_typed else passing)
    assert json.dumps(passing) == json.dumps(list(wanted)), schema
    return len(passing)


def test_random_schemas_agree_with_the_validator_in_both_directions(ask):
    assert sum(compare_with_validator(ask, seed) for seed in range(150)) > 2500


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


def test_a_repeated_pattern_or_dependency_counts_once(ask):
    class Twice(dict):
        def items(self):
            return [("a", False), ("a", True)]

    for keyword in ("patternProperties", "dependentSchemas"):
        assert accepted(ask, {keyword: Twice(a=True)}, ['{"a":1}'])
        assert "error" in ask({"not": {keyword: Twice(a=True)}})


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


def test_unlisted_properties_need_the_option_or_the_keyword(ask):
    texts = ['{"a":null,"b":1}']
    assert accepted(ask, record(a=NULL), texts) == texts
    assert accepted(ask, record(a=NULL), texts, open=False) == []
    assert accepted(ask, record(), texts, open=False) == []
    stated = record(a=NULL) | {"additionalProperties": True}
    assert accepted(ask, stated, texts, open=False) == texts


def test_required_properties_keep_their_order_and_come_before_unlisted_ones(ask):
    schema = {"properties": dict.fromkeys("abc", NULL), "required": ["a", "c"]}
    texts = [json.dumps(dict.fromkeys(keys)) for keys in ("abc", "acxb", "ca", "xac", "axc")]
    assert accepted(ask, schema, texts) == texts[:2]


def test_a_part_is_read_whole_or_split_into_raw_strings_and_the_rest(ask):
    either = {"type": ["string", "null"], "pattern": '^a"\n?$', "not": {"const": 'a"'}}
    schema = {"items": ref("a"), "$defs": {"a": either}}
    texts = [json.dumps('a"\n'), "null", 'a"\n', 'a"']
    found = [accepted(ask, schema, texts, form=form) for form in range(3)]
    assert found == [texts[:2], texts[1:2], texts[2:3]]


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
        ({"maxContains": 1}, '"maxContains" cannot be enforced'),
        ({"unevaluatedProperties": False}, '"unevaluatedProperties" cannot be enforced'),
        ({"uniqueItems": True}, '"uniqueItems" cannot be enforced'),
        ({"uniqueItems": True, "items": record()}, '"uniqueItems" cannot be enforced'),
        ({"not": {"uniqueItems": True}}, '"uniqueItems" cannot be enforced'),
        ({"multipleOf": 12347}, "multipleOf cannot be enforced"),
        ({"multipleOf": 0}, "above 0"),
        ({"contains": NULL, "maxItems": 999}, "contains"),
        ({"properties": {"é": {}}, "patternProperties": {r"^\w$": NULL}}, "patternProperties can"),
        ({"not": {"$ref": "#/properties/a~1b"}}, "leads back"),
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
    "many negations": (
        {
            "allOf": [
                {"not": {"properties": {f"{i}{key}": NULL for key in "abc"}}} for i in range(20)
            ]
        },
        "complex",
    ),
    "overlapping key patterns": (
        {"patternProperties": dict.fromkeys("abcdefghijklmnopqrstuvwxyz", NULL)},
        "complex",
    ),
    "dependencies": ({"dependencies": {f"a{i}": [f"b{i}"] for i in range(25)}}, "complex"),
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
