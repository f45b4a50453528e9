"""A two-turn tool loop with reasoning, through each agent package at its default settings."""

import asyncio
import re
import subprocess
import sys
from contextlib import closing

import agents
import anthropic
import openai
import pydantic_ai
import pytest

from agent_model import save_agent_model
from harness import ROOT, TIMEOUT_S, Server

QUESTION = "What is the weather?"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
BOTH_WAYS = pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = save_agent_model(tmp_path_factory.mktemp("agent"), has_marker_tokens=False)
    with Server(model, "--device", "cpu", "--threads", 1, "--api-key", "secret") as server:
        yield server


@pytest.fixture(autouse=True)
def point_at_server(server, monkeypatch):
    """The variables of docs/api.md."""
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "secret")


@pytest.fixture(scope="module")
def loop():
    """One for all tests, as the packages keep their connections."""
    with closing(asyncio.new_event_loop()) as loop:
        yield loop


@pytest.fixture
def weather():
    def weather(city: str) -> str:
        """Tells the weather in a city."""
        weather.cities.append(city)
        return "Sunny"

    weather.cities = []
    return weather


def check_second_prompt(first_tokens, second_tokens, call_id):
    """The reasoning, the call and its result all came back. A token is a byte, or EOS."""
    turn = (
        "<think>Look it up.</think>"
        '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n'
        f"</tool_call>$<|tool|>{call_id}:Sunny$<|assistant|>"
    )
    assert second_tokens - first_tokens == len(turn)


@BOTH_WAYS
def test_openai(streams):
    def respond(items):
        request = {"model": "any", "input": items}
        request["tools"] = [{"type": "function", "name": "weather", "parameters": SCHEMA}]
        if not streams:
            reply = client.responses.create(**request)
            return type(reply).model_validate(reply.to_dict())
        with client.responses.stream(**request) as stream:
            return stream.get_final_response()

    with openai.OpenAI() as client:
        items = [{"role": "user", "content": QUESTION}]
        first = respond(items)
        thought, call = first.output
        assert (thought.content[0].text, call.arguments) == ("Look it up.", '{"city":"Oslo"}')
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"}
        second = respond([*items, *first.output, result])
    assert second.output_text == "Clear skies"
    check_second_prompt(first.usage.input_tokens, second.usage.input_tokens, call.call_id)


def test_every_event_fits_the_openai_packages_types():
    tools = [{"type": "function", "name": "weather"}, {"type": "custom", "name": "patch"}]
    with openai.OpenAI(_strict_response_validation=True) as client:
        for cue, limit in [("?", 99), ("P", 99), (".", 2)]:
            events = client.responses.create(
                model="any", input=cue, tools=tools, max_output_tokens=limit, stream=True
            )
            assert list(events)[-1].response.output


@BOTH_WAYS
def test_openai_agents(loop, weather, streams):
    async def run():
        agent = agents.Agent(name="Forecaster", tools=[agents.function_tool(weather)])
        if not streams:
            return await agents.Runner.run(agent, QUESTION)
        result = agents.Runner.run_streamed(agent, QUESTION)
        assert [event async for event in result.stream_events()]
        return result

    result = loop.run_until_complete(run())
    assert (weather.cities, result.final_output) == (["Oslo"], "Clear skies")
    first, second = result.raw_responses
    check_second_prompt(
        first.usage.input_tokens, second.usage.input_tokens, first.output[1].call_id
    )


@BOTH_WAYS
@pytest.mark.parametrize("model", ["openai:any", "anthropic:any"])
def test_pydantic_ai(loop, weather, model, streams):
    async def run():
        agent = pydantic_ai.Agent(model, tools=[weather])
        if not streams:
            result = await agent.run(QUESTION)
            return result.output, result.all_messages()
        async with agent.run_stream(QUESTION) as result:
            return await result.get_output(), result.all_messages()

    output, (_, first, _, second) = loop.run_until_complete(run())
    assert (weather.cities, output) == (["Oslo"], "Clear skies")
    thought, call = first.parts
    assert isinstance(thought, pydantic_ai.ThinkingPart)
    check_second_prompt(first.usage.input_tokens, second.usage.input_tokens, call.tool_call_id)


@BOTH_WAYS
def test_anthropic(weather, streams):
    request = {"model": "claude-any", "messages": [{"role": "user", "content": QUESTION}]}
    tool = anthropic.beta_tool(weather)
    with anthropic.Anthropic() as client:
        runner = client.beta.messages.tool_runner(
            **request, max_tokens=1024, tools=[tool], stream=streams
        )
        first, second = [turn.get_final_message() if streams else turn for turn in runner]
        counted = client.messages.count_tokens(**request, tools=[tool.to_dict()]).input_tokens
    thought, call = first.content
    assert (thought.thinking, first.stop_reason) == ("Look it up.", "tool_use")
    assert (weather.cities, second.content[1].text) == (["Oslo"], "Clear skies")
    totals = [m.usage.input_tokens + m.usage.cache_read_input_tokens for m in (first, second)]
    assert counted == totals[0]
    check_second_prompt(*totals, call.id)


def test_anthropics_errors():
    def ask(client, text):
        messages = [{"role": "user", "content": text}]
        return list(client.messages.create(model="m", max_tokens=9, messages=messages, stream=True))

    with (
        anthropic.Anthropic(api_key="wrong") as client,
        pytest.raises(anthropic.AuthenticationError),
    ):
        ask(client, ".")
    with anthropic.Anthropic() as client:
        with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
            ask(client, "a" * 5000)
        with pytest.raises(anthropic.APIStatusError, match="not finite"):
            ask(client, "N")


def test_the_readmes_agent_runs_on_the_default_model(trained):
    (example,) = re.findall(
        r"```python\n(import agents.*?)```", (ROOT / "README.md").read_text(), re.S
    )
    program = example.replace("http://127.0.0.1:8080", trained.url)
    assert program != example
    printed = subprocess.check_output([sys.executable, "-c", program], text=True, timeout=TIMEOUT_S)
    assert printed == "It is sunny in Oslo.\n"
