"""Judges constrained output with the jsonschema package, format checks included."""

import jsonschema

from harness import strict_json

FORMATS = [
    "date",
    "time",
    "date-time",
    "duration",
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "uuid",
    "uri",
]


def validator(schema):
    checker = jsonschema.Draft202012Validator.FORMAT_CHECKER
    # A format whose package is missing would pass unchecked.
    assert set(FORMATS) <= set(checker.checkers)
    kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    return kind(schema, format_checker=checker)


def assert_valid(schema, texts):
    judge = validator(schema)
    for text in texts:
        problems = [problem.message for problem in judge.iter_errors(strict_json(text))]
        assert not problems, (schema, text, problems)


def record(**properties):
    """An object that requires all of its properties."""
    return {"type": "object", "properties": properties, "required": list(properties)}
