"""What the tests of both clients ask for."""

from typing import Literal

from pydantic import BaseModel, Field


class Weather(BaseModel):
    city: Literal["Oslo", "Lima"]


class Colony(BaseModel):
    country: str = Field(max_length=12)
    pairs: int = Field(ge=1, le=999)


class Bird(BaseModel):
    habitat: Literal["sea", "forest"]
    colony: Colony
    dives: bool | None


WEATHER_TOOL = {
    "type": "function",
    "function": {"name": "weather", "parameters": Weather.model_json_schema()},
}


def user(content):
    return [{"role": "user", "content": content}]
