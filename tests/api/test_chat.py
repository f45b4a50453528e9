"""`messages` in place of a prompt, and where the template comes from, on a scripted model."""

import json

import pytest

from harness import Server, read_events, run_gannet
from scripted import BOS, EOS, Script

FLAGS = ["--device", "cpu", "--threads", 1, "--kv-tokens", 1024]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'judge' %}{{ raise_exception('no \"judge\" here') }}{% endif %}"
    "[{{ m.role }}{% if 'name' in m %} {{ m.name }}{% endif %}]{{ m.content + eos_token }}"
    "{% for call in m.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %}"
    "{% endfor %}{{ mood }}{% if add_generation_prompt and tools is none %}A{% endif %}"
)
TOKENS = {"bos_token": BOS, "eos_token": {"__type": "AddedToken", "content": EOS}}
TOOLS = [{"type": "function", "function": {"name": "f"}}]
BROKEN = "one\n{% for %}"


def user(content, **others):
    return {"role": "user", "content": content} | others


def calling(arguments):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def part(text):
    return {"type": "text", "text": text}


def save(folder, entry=None, file=None, sentencepiece=False):
    script = Script(words=["ab", "cd", "ef", "▁"], sentencepiece=sentencepiece)
    script.chain("A", "ab", "cd", "ef")
    script.save(folder)
    (folder / "tokenizer_config.json").write_text(json.dumps(TOKENS | {"chat_template": entry}))
    if file is not None:
        (folder / "chat_template.jinja").write_bytes(file.encode())
    return folder


def chat(server, messages, **parameters):
    return server.post("/generate", {"messages": messages, "parameters": parameters})


def prompt_of(server, *messages):
    status, reply = chat(server, messages, return_full_text=True, max_new_tokens=1)
    assert status == 200, reply
    return reply["generated_text"].removesuffix("ab")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(save(tmp_path_factory.mktemp("chat"), TEMPLATE), *FLAGS) as server:
        yield server
        server.wait_for_idle()


@pytest.mark.parametrize("padding", [0, 4096])
def test_every_route_answers_as_it_does_for_the_rendered_prompt(server, padding):
    body = json.dumps({"messages": [user("hi")], "inputs": None}).encode() + b" " * padding
    expected = server.generate("<s>[user]hi</s>A")
    assert expected["generated_text"] == "abcdef"
    assert server.post("/generate", body) == (200, expected)
    assert server.post("/", body) == (200, [expected])
    connection = server.send("POST", "/generate_stream", body)
    events = list(read_events(connection.getresponse()))
    connection.close()
    assert {key: events[-1][key] for key in expected} == expected


@pytest.mark.parametrize(
    ("message", "text"),
    [
        (user('é\0"{{ 1 }}'), '[user]é\0"{{ 1 }}'),
        (user([part("one\0"), part("two")]), "[user]one\0\ntwo"),
        (user([]), "[user]"),
        (user(None), "[user]"),
        ({"role": "assistant", "content": None}, "[assistant]"),
        (user("hi", name="bird"), "[user bird]hi"),
        (user("hi", name=None), "[user]hi"),
        ({"role": "developer", "content": "hi"}, "[system]hi"),
        ({"role": "tool", "content": "hi", "tool_call_id": "1"}, "[tool]hi"),
    ],
)
def test_forms_of_a_message(server, message, text):
    assert prompt_of(server, user("first"), message) == f"<s>[user]first</s>{text}</s>A"


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ('{"z":1,"a":"é"}', '{"z": 1, "a": "é"}'),
        ({"z": 1}, '{"z": 1}'),
        ("", "{}"),
        (None, "{}"),
        ('{"cut', r'"{\"cut"'),
    ],
)
def test_arguments_of_a_past_call(server, arguments, text):
    assert prompt_of(server, calling(arguments)) == f"<s>[assistant]</s>{text}A"


def test_a_template_that_tests_for_null_and_developer_sees_them(tmp_path):
    template = "{% for m in messages %}{{ m.role == 'developer' }} {{ m.content is none }},"
    template += "{{ m.tool_calls[0].function.name if m.tool_calls }}"
    with Server(save(tmp_path, template + "{% endfor %}A"), *FLAGS) as server:
        prompt = prompt_of(server, {"role": "developer", "content": None}, calling("{}"))
    assert prompt == "True False,False True,fA"


@pytest.mark.parametrize(
    ("options", "prompt"),
    [
        ({"chat_template_kwargs": {"mood": "calm"}}, "<s>[user]hi</s>calmA"),
        ({"add_generation_prompt": False}, "<s>[user]hi</s>"),
        ({"continue_final_message": True}, "<s>[user]hi"),
        ({"tools": []}, "<s>[user]hi</s>A"),
    ],
)
def test_options_of_the_template(server, options, prompt):
    reply = chat(server, [user("hi")], return_full_text=True, max_new_tokens=1, **options)[1]
    assert reply["generated_text"].removesuffix("ab") == prompt


def test_a_template_without_tools_gets_the_generic_format(tmp_path):
    with Server(save(tmp_path, "{{ messages[0].content }}A"), *FLAGS) as server:
        text = chat(server, [user("hi")], tools=TOOLS, tool_choice=TOOLS[0])[1]["generated_text"]
        status, reply = chat(server, [user("hi")], tools=TOOLS, tool_choice="none", num_beams=2)
    assert (status, "num_beams" in reply["error"]) == (422, True)
    assert json.loads(text.removeprefix("<tool_call>").removesuffix("</tool_call>"))["name"] == "f"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tools": {}}, "tools must be an array"),
        ({"tools": [*TOOLS, {"type": "web_search"}]}, "tools[1] must be"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice must be"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "g"}}}, 'names "g"'),
        ({"chat_template_kwargs": []}, "chat_template_kwargs must be"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "both"),
    ],
)
def test_invalid_option(server, options, words):
    status, reply = chat(server, [user("hi")], **options)
    assert status == 422
    assert words in reply["error"]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"messages": [user("hi")], "inputs": "A"}, "either inputs or messages"),
        ({"messages": [user("hi")], "prompt": [1]}, "either prompt or messages"),
        ({"messages": []}, "at least one"),
        ({"messages": user("hi")}, "must be an array"),
        ({"messages": ["hi"]}, "messages[0]: a message must be an object"),
        ({"messages": [user("hi"), {"content": "hi"}]}, "messages[1]: a message must be"),
        ({"messages": [user("hi", tool_calls=[1])]}, "a function with a name"),
        ({"messages": [calling(" " * 600_000)] * 2}, "messages[1]: the arguments of all"),
        ({"messages": [user(1)]}, "content must be a string"),
        ({"messages": [user([part(1)])]}, "a part of content must be"),
        ({"messages": [user([{"type": "image_url"}])]}, '"image_url" is not supported'),
        ({"messages": [user("hi")], "top_p": 2}, "top_p"),
        ({"messages": [user("x" * 600)]}, "the prompt has 609 tokens"),
    ],
)
def test_invalid_request(server, body, words):
    status, reply = server.post("/generate", body)
    assert status == 422
    assert words in reply["error"]


@pytest.mark.parametrize("path", ["/generate", "/generate_stream"])
def test_raise_exception_is_a_400(server, path):
    status, reply = server.post(path, {"messages": [{"role": "judge", "content": ""}]})
    assert (status, reply["error"]) == (400, 'chat template: no "judge" here')


def test_one_bos_where_the_tokenizer_would_add_another(tmp_path):
    with Server(save(tmp_path, TEMPLATE, sentencepiece=True), *FLAGS) as server:
        reply = chat(server, [user("hi")], decoder_input_details=True)[1]
    texts = [token["text"] for token in reply["details"]["prefill"]]
    assert (texts[0], texts.count(BOS)) == (BOS, 1)


def named(*names):
    return [{"name": name, "template": f"{name} A"} for name in names]


@pytest.mark.parametrize(
    ("entry", "file", "override", "prompt"),
    [
        (named("tool_use", "default", "rag"), None, None, "default A"),
        ("entry A", "file A", None, "file A"),
        (BROKEN, BROKEN, "{{ bos_token }}flag A", "<s>flag A"),
        (None, "\ufeff{% if true %}\r\na\r\n{% endif %}\r\nA\r\n", None, "a\nA"),
        (None, None, "\ufeff{% if true %}\r\na\r\n{% endif %}\r\nA\r\n", "a\nA"),
    ],
)
def test_where_the_template_comes_from(tmp_path, entry, file, override, prompt):
    flags = []
    if override is not None:
        (tmp_path / "mine.jinja").write_bytes(override.encode())
        flags = ["--chat-template", tmp_path / "mine.jinja"]
    with Server(save(tmp_path, entry, file), *FLAGS, *flags) as server:
        assert prompt_of(server, user("hi")) == prompt


@pytest.mark.parametrize(
    ("entry", "file", "words", "warns"),
    [
        (None, None, ["has no chat template", "--chat-template"], False),
        (BROKEN, None, ["tokenizer_config.json", "line 2"], True),
        (TEMPLATE, BROKEN, ["chat_template.jinja", "line 2"], True),
        (named("rag"), None, ["no template is named"], True),
        (7, None, ["must be a string"], True),
    ],
)
def test_model_without_a_usable_template_serves_prompts(tmp_path, entry, file, words, warns):
    with Server(save(tmp_path, entry, file), *FLAGS) as server:
        status, reply = chat(server, [user("hi")])
        assert status == 400
        assert all(word in reply["error"] for word in words), reply
        assert all(word in server.log() for word in words) == warns
        assert server.generate("A")["generated_text"] == "abcdef"


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (BROKEN.encode(), "line 2"),
        ("A".encode("utf-16"), "not UTF-8"),
        pytest.param(b"A" * (2**20 + 1), "larger than", id="large"),
    ],
)
def test_bad_override_stops_the_start(tmp_path, source, words):
    path = tmp_path / "mine.jinja"
    if source is not None:
        path.write_bytes(source)
    result = run_gannet("--model", save(tmp_path, TEMPLATE), "--port", 0, "--chat-template", path)
    assert result.returncode == 1
    assert f"chat template {path}: " in result.stderr
    assert words in result.stderr


def test_endless_template_is_cut_off_while_prompts_are_served(tmp_path):
    endless = "{% for m in range(1000) %}" * 5 + "{% endfor %}" * 5
    with Server(save(tmp_path, endless), *FLAGS) as server:
        body = {"messages": [user("hi")]}
        waiting = server.send("POST", "/generate", body)
        server.send("POST", "/generate", body).close()
        assert server.generate("A")["generated_text"] == "abcdef"
        assert waiting.getresponse().status == 400
        waiting.close()
