"""The template renderer against the jinja2 environment that transformers builds.

TEST_CHAT_TEMPLATES names a folder of published *.jinja templates to compare as well.
"""

import itertools
import json
import os
import random
import subprocess
from datetime import datetime
from pathlib import Path

import jinja2
import jinja2.ext
import jinja2.sandbox
import pytest
from huggingface_hub import hf_hub_download

from harness import BUILD, TIMEOUT_S

TEXT = " \u2003a'b\"c\\ \xe9\U0001f600\x00\x7f\xa0\b\n"
NUMBERS = [0, -7, 2**62, 0.1, -2.5, 1e-5, 0.0001, 1e22, 123456.789, 1.0, -3.0]
VARIABLES = {
    "s": TEXT,
    "n": NUMBERS,
    "huge": [2**64 - 1, -(2**70), -(2**60) - 1, -0.0],
    "w": "\xc9t\xe9 stra\xdfe-\ufb01n (\u0130 \u039f\u03a3'S \u039f\u03a3. \u03a3 \u01c6a",
    "d": {"b": [], "A": {}, "items": [None, True, "it's", TEXT]},
    "rows": [{"k": "b", "v": {"w": 1}}, {"k": "A", "v": {"w": 2}}, {"k": "c", "v": {}}],
}
EXPRESSIONS = r"""
s, n, d, (1,), (), none, 2.0, 1e15, 1e16, missing
d | tojson, n | tojson(indent=2), d | tojson(indent='\t', sort_keys=true), {1: none} | tojson
d | tojson(ensure_ascii=true, separators=(',', ':')), 'a' "b\x41\u00e9\101\'"
-7 // 2, -7 % 3, 7 % -3, 7 / 2, 2 ** 3 ** 2, 1 + 2 * 3, true + 1, 'ab' * 2, [1] + [2], 1 ~ none
1 < 2 < 2, 1 == 1.0, 'a' <= 'b', [1] == (1,), {'a': 1, 'b': 2} == {'b': 2, 'a': 1}
'' or 0, 1 and 'x', not [], 1 if 0, 1 if 0 else 2 if 0 else 3, 'b' in d, 3 not in n, 1 in missing
s[2], s[-1], s[99], s[2:-2], s[::-2], s[5:2], n[::-1], n[-99:2], n[5:1:-2], n.1, d['items'][0]
s.strip(), s.lstrip(' '), s.rstrip('\n\b'), s | trim, s.split(), s.split(none, 1), s | length
'a,b,,c'.split(',', 2), s.replace('a', 'xx'), s.find('\x7f'), 'aaa'.count('aa'), '-'.join(d)
s.startswith(('x', ' ')), s.endswith('x'), 'aB c'.title(), 'aB' | upper, 'aB' | capitalize
d.items() | list, d.keys() | list, d.values() | length, d.get('z'), d.get('z', 1), d | dictsort
rows | selectattr('v.w', 'equalto', 2) | list, rows | rejectattr('v') | map(attribute='k') | join
rows | map(attribute='v.w', default=0) | list, n | reject('lt', 0) | map('string') | join('/')
rows | sort(attribute='k', reverse=true), n | first, [] | last, n | reverse | list, s | reverse
missing | default(1), '' | d(2, true), none | default(3), 1 if [] | select else 0, missing | length
missing is iterable, none is none, d is mapping, s is sequence, 1 is not string, 0 is false
4 is divisibleby 2, 3 is odd, true is number, true is integer, d.z is defined, 1 is in [1]
range(3) | list, range(5, 0, -2) | list, dict(a=1), strftime_now('%Y'), {'a': {'b': 1}}
huge, huge | tojson, huge[0] is integer, huge[0] == huge[1], n[-2] is float, n[-2] | int
w | lower, w | upper, w | title, w | capitalize, w.title(), {'\xc9': 1, 'z': 2} | dictsort
[' 12 ', '1_0', '-2.9', '1e3', '0x1', '', 'nan', none, 2.9, true, []] | map('int', 7) | list
['1', ' .5', 'inf', 'x', '1_', none, 3] | map('float') | list, n | map('abs') | list
2.5 | round, 2.675 | round(2), 7 | round, n | min, rows | max(attribute='k'), [] | max, [1, 2] | sum
'a\n\nb\r\nc\n' | indent, 'a\n\nb' | indent(2, true, true), 'a\nb' | indent('>')
('<' + '"' | safe + "'&") ~ (('<' | safe | trim) + '>') ~ '<' ~ '>' | safe ~ '<' | e | e
'%s: %03d %.2f%%' | format(d, 5, 0.125), '%s' % [1], '%d %5f' % (1, 2)
'{} {} {{}}'.format(1, none), '{1}{k}{0}'.format('\xe9', 2, k=3), s.splitlines(), 'abab'.rfind('ab')
'a,b,c'.rsplit(',', 1), ' a b '.rsplit(none, 1), 'ab'.removeprefix('a'), 'ab'.removesuffix('a')
['a', 'A', 1, 1.0] | unique | list, {'a': 1, 'b': 2} | dictsort(by='value', reverse=true)
0 is sameas false, false is sameas false, none is sameas none, n | select('>', 1) | list
n.index(-7), (1, 2).index(2)
""".strip().splitlines()
STATEMENTS = [
    "a\r\n  {% if 1 %}\r\n b {# c #}\n\t{#- d -#} \n{%+ endif +%}\n {{- 1 -}} e\n\n",
    "{% for x in n if x > 0 %}{{ loop.revindex0, loop.last, loop.previtem }}{% endfor %}",
    "{% for k, v in d | items %}{{ k }}{% endfor %}{% for x in [] %}{% else %}empty{% endfor %}",
    "{% for x in n %}{% if x<0 %}{% continue %}{% elif x>1 %}{% break %}{% endif %}.{% endfor %}",
    "{% set a = 1 %}{% for x in 'ab' %}{{ a }}{% set a = x %}{{ a }}{% endfor %}{{ a }}",
    "{% set o = namespace(a=0) %}{% for x in 'ab' %}{% set o.a = o.a + 1 %}{% endfor %}{{ o.a }}",
    "{% macro f(a, b=2) %}{{ a }}{{ f(a - 1, b=b * 2) if a else b }}{% endmacro %}{{ f(3) }}",
    "{% macro f(a, b=2) %}{{ b, varargs, kwargs }}{% endmacro %}{{ f(1), f(*n, **rows[0]) }}",
    "{% macro f(a, b) %}{{ a - b }}{% endmacro %}{{ f(**{'b': 1, 'a': 3}), dict(x=1, **d) }}",
    "{{ d | tojson(**{'indent': 1}), '{k}{0}'.format(*[1], **rows[0]) }}",
    "{% set a | trim %} x {% endset %}{% filter upper %}{{ a }}{% endfilter %}",
    "{% generation %}{% set a, b = 1, 2 %}{{ b }}{% endgeneration %}{{ a }}",
    "{% for x in 'abc' %}{{ loop.cycle(1, 2) }}{% endfor %}{% raw %}{{ {% if %}{% endraw %}",
    "{% set g = n | select %}{{ g | first }}{{ g | list }}{{ g | list }}",
]
REFUSALS = [
    ("a\n {% include 'x' %}", "line 2, column 5: the tag 'include'"),
    ("{% if 1 %}", "ends inside a block"),
    ("{% break %}", "'break'"),
    ("{{ 'a }}", "not closed"),
    ("\n{{ 1 | wordwrap }}", "line 2: the filter 'wordwrap'"),
    ("{{ s.zfill(3) }}", "'zfill'"),
    ("{% raw %}{{", "raw block"),
    ("{{ '%x' % 1 }}", "only %s"),
    ("{{ '{:3}'.format(1) }}", "{:3}"),
    ("{{ huge[0] + 1 }}", "more than 64 bits"),
    ("{% set a = s * 39999 %}{% for x in range(9999) %}{{ a[-1] }}{% endfor %}", "takes more"),
    ("{{ missing.a }}", "'missing' is undefined"),
    ("{{ 'a' + none }}", "None"),
    ("{{ 1 // 0 }}", "division by zero"),
    ("{{ 2 ** 63 }}", "64 signed bits"),
    ("{{" + "(" * 9999 + "}}", "levels deep"),
    ("{{ 1" + " + 1" * 9999 + " }}", "levels deep"),
    ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "levels deep"),
    ("{% set r = range(9999) %}{% for a in r %}{{ -1 in r }}{% endfor %}", "steps"),
    ("{% set a = s * 9999 %}{% for x in range(99) %}{{ a }}{% endfor %}", "MiB of text"),
    ("{% set a = s * 19999 %}{% for x in range(999) %}{% set b = a + a %}{% endfor %}", "memory"),
]

PROPERTIES = {
    "city": {"type": "string", "description": " Where, such as Z\xfcrich "},
    "days": {"type": "array", "items": {"type": "integer"}, "description": "When"},
    "margin": {"type": ["number", "string"], "minimum": 1.0, "description": "How far"},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
TOOL = {
    "type": "function",
    "function": {"name": "tide", "description": "The <tide>", "parameters": PARAMETERS},
}
CALL = {
    "id": "abc123xyz",
    "type": "function",
    "function": {"name": "tide", "arguments": {"city": TEXT, "days": [1, 2], "margin": None}},
}
USER = {"role": "user", "content": TEXT}
THOUGHT = {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nYes."}
RESULT = {"role": "tool", "tool_call_id": CALL["id"], "content": '{"metres": 2.5}'}
CONVERSATIONS = [
    [USER],
    [{"role": "system", "content": "Be brief. /no_think "}, USER, THOUGHT, USER],
    [USER, THOUGHT],
    [USER, USER],
    [USER, {"role": "assistant", "content": "", "tool_calls": [CALL]}, RESULT, THOUGHT, USER],
    [USER, {"role": "assistant", "content": None, "tool_calls": [CALL, CALL]}, RESULT, RESULT],
    [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}],
]


class Generation(jinja2.ext.Extension):
    tags = frozenset({"generation"})

    def parse(self, parser):
        next(parser.stream)
        body = parser.parse_statements(["name:endgeneration"], drop_needle=True)
        return jinja2.nodes.Scope(body)


def raise_exception(message):
    raise jinja2.TemplateError(message)


ENVIRONMENT = jinja2.sandbox.ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[Generation, jinja2.ext.loopcontrols]
)
ENVIRONMENT.filters["tojson"] = lambda x, **more: json.dumps(x, **{"ensure_ascii": False} | more)
ENVIRONMENT.globals["raise_exception"] = raise_exception
ENVIRONMENT.globals["strftime_now"] = lambda form: datetime.now().astimezone().strftime(form)


def ask(requests, *arguments):
    lines = "".join(json.dumps(request) + "\n" for request in requests)
    done = subprocess.run(
        [BUILD / "tests/tools/render", *arguments],
        input=lines.encode(),
        stdout=subprocess.PIPE,
        timeout=TIMEOUT_S,
        check=True,
    )
    return [json.loads(line) for line in done.stdout.splitlines()]


def render(cases):
    return ask({"template": t, "variables": v} for t, v in cases)


def chat(folder, files, *requests):
    """Each request's text or error, from a model folder that holds these files."""
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    replies = ask(({"messages": [USER]} | request for request in requests), folder)
    return [reply.get("text", reply) for reply in replies]


def check_conversations(source):
    template = ENVIRONMENT.from_string(source)
    fixed = {"bos_token": "<s>", "eos_token": "</s>", "date_string": "1 May 2030"}
    extras = [{}, {"add_generation_prompt": True}]
    extras.append({"add_generation_prompt": True, "enable_thinking": False})
    cases = [
        {"messages": messages, "tools": tools, **fixed, **extra}
        for messages, tools, extra in itertools.product(CONVERSATIONS, [None, [TOOL] * 2], extras)
    ]
    replies = render((source, case) for case in cases)
    assert any("text" in reply for reply in replies)
    for case, reply in zip(cases, replies, strict=True):
        try:
            assert reply == {"text": template.render(case)}
        except (TypeError, jinja2.UndefinedError):
            assert "error" in reply
        except jinja2.TemplateError as error:
            assert reply == {"error": str(error)}


@pytest.mark.parametrize("source", [f"{{{{ {e} }}}}" for e in EXPRESSIONS] + STATEMENTS)
def test_language(source):
    expected = ENVIRONMENT.from_string(source).render(VARIABLES)
    assert render([(source, VARIABLES)]) == [{"text": expected}]


# The request's `a` is "xY <", and a # stands for each byte that must count as the request's.
ORIGINS = [
    ("'[' + a + ']' ~ a[1:3] ~ '|' ~ a[0] ~ ('-' ~ a)[::-1]", "[####]##|#####-"),
    ("('ab' ~ a ~ 'cd')[1:-1] * 2", "b####cb####c"),
    ("('a' ~ a) | upper ~ ('ß' ~ a) | title ~ sharp | upper", "A####SS######"),
    ("(' ' ~ a ~ 'b ') | trim ~ a.replace('Y', '--') ~ 'a-b'.replace('-', a)", "####b#--##a####b"),
    ("('a' ~ a).split() | join(',') ~ a.join('ab') ~ a.rsplit('Y')[0]", "a##,#a####b#"),
    ("{'k': a, a: 1} | tojson", '{"k": ######, ######: 1}'),
    ("d | tojson ~ '|' ~ d", "####: #####, #####|####: #####, #####"),
    ("d | first ~ '|' ~ d | dictsort | first | first", "#|#"),
    ("(line ~ '\\n') | tojson", '"####\\n"'),
    ("'<%s|%d>' % (a, n) ~ '<{}>'.format(a) ~ '%d' % 7", "<####|##><####>7"),
    ("percent % 'a' ~ braces.format('b')", "#a#b"),
    ("n ~ '|' ~ (n + 1) ~ '|' ~ n | string | int ~ '|' ~ (1 + 1)", "##|##|##|2"),
    ("a | e ~ '<' | e", "#######&lt;"),
    ("('a\\n' ~ a) | indent(1) ~ strftime_now(a)", "a\n ########"),
]


@pytest.mark.parametrize(("expression", "expected"), ORIGINS)
def test_origins_follow_the_bytes(expression, expected):
    variables = {"a": "xY <", "n": 12, "d": {"k": [None, 1.5]}, "sharp": "ß", "line": '"\n'}
    variables |= {"percent": "%%%s", "braces": "{{{}"}
    shown = f"{{{{ {expression} }}}}"
    through = "{% macro f() %}{% set t %}" + shown + "{% endset %}{{ t }}{% endmacro %}{{ f() }}"
    requests = [{"template": t, "variables": variables, "masked": True} for t in (shown, through)]
    assert ask(requests) == [{"text": expected}] * 2


def test_white_space_around_tags():
    rng = random.Random(1)
    pieces = [" ", "\t", "\n", "\r\n", "\xa0", "x", "{{ 1 }}", "{{- 1 -}}", "{# c #}", "{#-c-#}"]
    signs = itertools.product(["", "-", "+"], repeat=2)
    pieces += [f"{{%{left} set a = 1 {right}%}}" for left, right in signs]
    raw = ["{% raw %}\n a\n {% endraw %}", "{%- raw -%} a {%- endraw -%}"]
    pieces += [*raw, "{%+ raw %} {%+ endraw +%}"]
    sources = ["".join(rng.choices(pieces, k=8)) for _ in range(500)]
    expected = [{"text": ENVIRONMENT.from_string(source).render()} for source in sources]
    assert render((source, {}) for source in sources) == expected


def test_byte_order_mark_is_dropped():
    assert render([("\ufeff{{ 1 }}", {})]) == [{"text": "1"}]


@pytest.mark.parametrize(("source", "cause"), REFUSALS, ids=[cause for _, cause in REFUSALS])
def test_refusal_names_its_cause(source, cause):
    assert cause in render([(source, VARIABLES)])[0]["error"]


def test_damaged_templates_get_an_answer():
    rng = random.Random(2)
    sources = []
    for source in ([f"{{{{ {e} }}}}" for e in EXPRESSIONS] + STATEMENTS) * 100:
        cut = rng.randrange(len(source))
        sources += [source[:cut], source[:cut] + source[cut + rng.randint(1, 6) :]]
    assert len(render((source, VARIABLES) for source in sources)) == len(sources)


def test_tools_pick_the_template_named_for_them(tmp_path):
    named = [{"name": name, "template": name} for name in ["tool_use", "rag", "default"]]
    requests = [{}, {"tools": [TOOL]}]
    config = {"tokenizer_config.json": {"chat_template": named}}
    assert chat(tmp_path, config, *requests) == ["default", "tool_use"]
    assert chat(tmp_path, {"chat_template.jinja": "file"}, *requests) == ["file", "file"]
    files = {"additional_chat_templates/tool_use.jinja": "{{ tools[0].function.name }}"}
    assert chat(tmp_path, files, *requests) == ["file", "tide"]
    plain, broken = chat(tmp_path, dict.fromkeys(files, "{% if"), *requests)
    assert plain == "file"
    assert "tool_use.jinja: line 1" in broken["error"]


def test_special_tokens_map_counts_only_beside_an_old_config(tmp_path):
    config = {"bos_token": "a", "eos_token": "b", "pad_token": "c"}
    files = {
        "chat_template.jinja": "{{ bos_token }}{{ eos_token }}{{ pad_token }}",
        "special_tokens_map.json": {"eos_token": {"content": "B"}, "pad_token": None},
    }
    assert chat(tmp_path, files | {"tokenizer_config.json": config}, {}) == ["aB"]
    config["added_tokens_decoder"] = {}
    assert chat(tmp_path, {"tokenizer_config.json": config}, {}) == ["abc"]


def test_the_tokenizer_class_supplies_tokens_that_no_file_mentions(tmp_path):
    config = {"chat_template": "{{ bos_token }}|{{ eos_token }}|{{ unk_token }}"}
    config |= {"tokenizer_class": "LlamaTokenizerFast", "eos_token": "b", "unk_token": None}
    assert chat(tmp_path, {"tokenizer_config.json": config}, {}) == ["<s>|b|"]


@pytest.mark.parametrize("name", ["tokenizer_config.json", "special_tokens_map.json"])
def test_malformed_file_is_named_without_its_folder(tmp_path, name):
    [reply] = chat(tmp_path, {name: "{"}, {})
    assert f"replaces it: {name}: invalid JSON" in reply["error"]


def test_arguments_add_variables_but_replace_no_part_of_the_request(tmp_path):
    config = {"chat_template": "{{ bos_token }}{{ documents }}{{ a }}", "bos_token": "<s>"}
    arguments = [{}, {"bos_token": "", "documents": [], "a": 2.0}, {"messages": []}]
    requests = ({"chat_template_kwargs": each} for each in arguments)
    plain, changed, refused = chat(tmp_path, {"tokenizer_config.json": config}, *requests)
    assert (plain, changed) == ("<s>None", "[]2.0")
    assert "`messages` belongs in the request" in refused["error"]


@pytest.mark.parametrize(
    ("shown", "content", "expected"),
    [
        ("content", " a\0 \n", "< a\0 \n"),
        ("content | trim", " a\u2003\n", "<a"),
        ("content", "", "<"),
        ("content | join(attribute='text')", [{"text": "a"}, {"text": "b"}, {}], "<ab"),
        ("content | replace('a', '')", "ab", "leaves out"),
        ("role", "", "leaves out"),
        ("content", None, "needs text"),
    ],
)
def test_last_message_is_continued(tmp_path, shown, content, expected):
    last = {"role": "assistant", "content": content}
    files = {"chat_template.jinja": f"<{{{{ messages[-1].{shown} }}}}>"}
    request = {"messages": [USER, last], "continue_final_message": True}
    reply, both = chat(tmp_path, files, request, request | {"add_generation_prompt": True})
    assert reply == expected if expected.startswith("<") else expected in reply["error"]
    assert "add_generation_prompt" in both["error"]


def test_default_model_template():
    path = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer_config.json")
    check_conversations(json.loads(Path(path).read_bytes())["chat_template"])


def test_published_templates():
    folder = os.environ.get("TEST_CHAT_TEMPLATES")
    if not folder:
        pytest.skip("TEST_CHAT_TEMPLATES names no folder of published templates")
    paths = sorted(Path(folder).glob("*.jinja"))
    assert paths
    for path in paths:
        print(path.name)
        check_conversations(path.read_text(encoding="utf-8"))
