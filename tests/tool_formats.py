"""A small chat template for each tool-call format, and the tool that the tests of them call."""

import re

TIDE = {
    "type": "object",
    "properties": {
        "port": {"type": "string"},
        "days": {"type": "integer"},
        "neap": {"type": "boolean"},
        "marks": {"type": "array"},
        "boat": {"type": "object"},
    },
}

FRAME = """
{%- macro gemma(v) %}
    {%- if v is string %}<|"|>{{ v }}<|"|>
    {%- elif v is mapping %}{{ '{' }}
        {%- for k, x in v | items %}{{ k }}:{{ gemma(x) }}{{ ',' if not loop.last }}{% endfor %}}
    {%- elif v is sequence %}[
        {%- for x in v %}{{ gemma(x) }}{{ ',' if not loop.last }}{% endfor %}]
    {%- else %}{{ v | tojson }}{% endif %}
{%- endmacro %}"""
TURNS = """
{{- tools | tojson if tools }}
{%- for m in messages %}{{ '\\n' + m.role }}:{{ m.tool_call_id }}{{ m.content }}
    {%- for c in m.tool_calls %}
        {%- set name, args = c.function.name, c.function.arguments %}
        {%- if loop.first %}OPEN{% else %}BETWEEN{% endif %}CALL{% if loop.last %}CLOSE{% endif %}
    {%- endfor %}
{%- endfor %}"""
RAW = "{{ v if v is string else v | tojson }}"
JSON = '{"name": "{{ name }}", "arguments": {{ args | tojson }}}'
NINE = "{{ raise_exception('an id has nine characters') if c.id | length != 9 }}"
ONE = "{{ raise_exception('one call a turn') }}"
CALLS, CALL, SEP = (f"<\uff5ctool\u2581{word}\uff5c>" for word in ("calls▁%s", "call▁%s", "sep"))


def template(call, opening="", between="", closing=""):
    parts = {"OPEN": opening, "BETWEEN": between, "CALL": call, "CLOSE": closing}
    return re.sub("|".join(parts), lambda found: parts[found[0]], TURNS)


def each(member):
    return "{% for k, v in args | items %}" + member + "{% endfor %}"


TEMPLATES = {
    "Hermes": template(f"<tool_call>\n{JSON}\n</tool_call>"),
    "Llama 3": template(
        '{"name": "{{ name }}", "parameters": {{ args | tojson }}}{# ipython #}', between=ONE
    ),
    "Mistral, a list": template(JSON + NINE, "[TOOL_CALLS][", ", ", "]"),
    "Mistral, by name": template("[TOOL_CALLS]{{ name }}[ARGS]{{ args | tojson }}"),
    "Qwen XML": template(
        "<tool_call>\n<function={{ name }}>\n"
        + each("<parameter={{ k }}>\n" + RAW + "\n</parameter>\n")
        + "</function>\n</tool_call>"
    ),
    "GLM": template(
        "<tool_call>{{ name }}"
        + each("<arg_key>{{ k }}</arg_key><arg_value>" + RAW + "</arg_value>")
        + "</tool_call>"
    ),
    "DeepSeek R1": template(
        f"{CALL % 'begin'}function{SEP}"
        + "{{ name }}\n```json\n{{ args | tojson }}\n```"
        + CALL % "end",
        CALLS % "begin",
        closing=CALLS % "end",
    ),
    "DeepSeek V3.1": template(
        CALL % "begin" + "{{ name + '" + SEP + "' + args }}" + CALL % "end",
        CALLS % "begin",
        closing=CALLS % "end",
    ).replace("tools | tojson if tools", "''"),
    "Gemma 4": FRAME + template("<|tool_call>call:{{ name }}{{ gemma(args) }}<tool_call|>"),
    "Pythonic": template(
        "{{ name }}(" + each("{{ k }}={{ ([v] | string)[1:-1] }}{{ ', ' if not loop.last }}") + ")",
        "<|tool_call_start|>[",
        ", ",
        "]<|tool_call_end|>",
    ),
    "a list in tags": "Never write <tool_call>."
    + template(JSON, "<tool_calls>[", ", ", "]</tool_calls>"),
    "Granite": template(JSON, "<|tool_call|>[", ", ", "]"),
    "Harmony": template(
        "<|start|>assistant<|channel|>commentary to=functions.{{ name }} <|constrain|>json"
        "<|message|>{{ args | tojson }}",
        between=ONE,
    ),
}
# It knows nothing of tools.
PLAIN = "{% for m in messages %}{{ '\\n' + m.role }}:{{ m.content }}{% endfor %}"


def tool(name="tide", parameters=TIDE, **members):
    return {"type": "function", "function": {"name": name, "parameters": parameters} | members}
