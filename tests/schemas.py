"""Judges constrained output with the jsonschema package, format checks included."""

from fractions import Fraction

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
    "uri-reference",
    "idn-email",
    "idn-hostname",
    "regex",
]


def multiple_of(judge, divisor, value, schema):
    """In decimals, as the standard says. The package divides doubles, and finds 0.07 / 0.01 odd."""
    if judge.is_type(value, "number") and Fraction(str(value)) % Fraction(str(divisor)):
        yield jsonschema.ValidationError(f"{value} is not a multiple of {divisor}")


def validator(schema):
    checker = jsonschema.Draft202012Validator.FORMAT_CHECKER
    # A format whose package is missing would pass unchecked.
    assert set(FORMATS) <= set(checker.checkers)
    kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    kind = jsonschema.validators.extend(kind, {"multipleOf": multiple_of})
    return kind(schema, format_checker=checker)


def assert_valid(schema, texts):
    judge = validator(schema)
    for text in texts:
        problems = [problem.message for problem in judge.iter_errors(strict_json(text))]
        assert not problems, (schema, text, problems)


def record(**properties):
    """An object that requires all of its properties."""
    return {"type": "object", "properties": properties, "required": list(properties)}
