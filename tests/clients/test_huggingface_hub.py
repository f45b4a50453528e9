"""`huggingface_hub.InferenceClient`, given the server's URL."""

import re

import pytest
from dialogue import WEATHER_TOOL, Bird, Weather, user
from huggingface_hub import InferenceClient
from huggingface_hub.errors import BadRequestError, GenerationError, ValidationError

WORDS = ["Gannets", " dive", " for", " fish"]
ANSWER = "".join(WORDS)


@pytest.fixture(scope="module")
def client(scripted):
    return InferenceClient(scripted.url, token="none")


@pytest.fixture(scope="module")
def trained_client(trained):
    return InferenceClient(trained.url, token="none")


def test_text_generation(client):
    assert client.text_generation("?") == ANSWER
    assert client.text_generation("?", stop=["dive"], return_full_text=True) == "?Gannets dive"


def test_details(client):
    reply = client.text_generation("A?", details=True, decoder_input_details=True, top_n_tokens=2)
    details = reply.details
    assert (details.finish_reason, details.generated_tokens) == ("eos_token", 5)
    assert [token.text for token in details.prefill] == ["A", "?"]
    assert [token.text for token in details.tokens if not token.special] == WORDS
    assert [len(top) for top in details.top_tokens] == [2] * 5


def test_stream(client):
    assert list(client.text_generation("?", max_new_tokens=4, stream=True)) == WORDS
    *_, last = client.text_generation("?", stream=True, details=True)
    assert (last.generated_text, last.details.finish_reason) == (ANSWER, "eos_token")


def test_best_of(client):
    reply = client.text_generation("#", best_of=4, do_sample=True, typical_p=0.99, details=True)
    others = reply.details.best_of_sequences
    assert len(others) == 3
    # The lower the digit, the likelier.
    assert reply.generated_text in "0123"
    assert all(reply.generated_text <= other.generated_text for other in others)


def test_errors_have_the_clients_own_types(client):
    with pytest.raises(ValidationError, match="temperature"):
        client.text_generation("?", temperature=-1)
    with pytest.raises(GenerationError):
        list(client.text_generation("~", stream=True))
    with pytest.raises(BadRequestError, match="temperature"):
        client.chat_completion(user("?"), temperature=-1)


def test_chat_completion(client):
    reply = client.chat_completion(user("?"))
    assert (reply.choices[0].message.content, reply.usage.completion_tokens) == (ANSWER, 5)
    deltas = [chunk.choices[0].delta for chunk in client.chat_completion(user("?"), stream=True)]
    assert "".join(delta.content or "" for delta in deltas) == ANSWER


@pytest.mark.parametrize("choice", ["auto", "required", {"function": {"name": "weather"}}], ids=str)
def test_tools(client, choice):
    options = {"messages": user(":"), "tools": [WEATHER_TOOL], "tool_choice": choice}
    [call] = client.chat_completion(**options).choices[0].message.tool_calls
    assert call.function.name == "weather"
    assert Weather.model_validate_json(call.function.arguments)

    chunks = client.chat_completion(**options, stream=True)
    pieces = [piece for chunk in chunks for piece in chunk.choices[0].delta.tool_calls or []]
    assert (pieces[0].index, pieces[0].function.name) == (0, "weather")
    assert Weather.model_validate_json("".join(piece.function.arguments for piece in pieces))


def test_trained_grammars(trained_client):
    year = {"type": "regex", "value": " 19[0-9]{2}"}
    text = trained_client.text_generation("The first moon landing was in", grammar=year)
    assert re.fullmatch(year["value"], text)
    schema = {"type": "json", "value": Weather.model_json_schema()}
    assert Weather.model_validate_json(trained_client.text_generation("Peru:", grammar=schema))


def test_trained_response_format(trained_client):
    schema = {"name": "bird", "schema": Bird.model_json_schema()}
    reply = trained_client.chat_completion(
        user("Describe a gannet."),
        response_format={"type": "json_schema", "json_schema": schema},
        temperature=0,
    )
    assert Bird.model_validate_json(reply.choices[0].message.content)
