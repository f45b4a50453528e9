"""What the tests of both clients ask for."""

from typing import Literal

from pydantic import BaseModel, Field


class Closed(BaseModel, extra="forbid"):
    """Where a schema allows unlisted keys, the default model goes on inventing them."""


class Weather(Closed):
    city: Literal["Oslo", "Lima"]


class Colony(Closed):
    country: str = Field(max_length=12)
    pairs: int = Field(ge=1, le=999)


class Bird(Closed):
    habitat: Literal["sea", "forest"]
    colony: Colony
    dives: bool | None


WEATHER_TOOL = {
    "type": "function",
    "function": {"name": "weather", "parameters": Weather.model_json_schema()},
}


def user(content):
    return [{"role": "user", "content": content}]
