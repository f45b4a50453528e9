"""What is measured: a shape at one batch and context, or one prompt of a given length."""

import re
from dataclasses import dataclass

from bench.shapes import ALL_SHAPES, Shape

# The standard rows, with the tokens a second that the baseline reaches on an H100 80GB HBM3.
H100_BASELINES = {
    "qwen2.5-7b:1x512": 176,
    "qwen2.5-7b:8x1024": 1336,
    "qwen2.5-7b:32x1024": 4994,
    "qwen2.5-7b:128x1024": 14573,
    "qwen2.5-7b:256x1024": 21014,
    "qwen2.5-7b:prompt4096": 43166,
    "llama-3.1-8b:1x512": 156,
    "llama-3.1-8b:128x1024": 10125,
    "llama-3.2-1b:1x512": 712,
    "qwen2.5-0.5b:1x512": 868,
}


@dataclass(frozen=True)
class Row:
    name: str
    shape: Shape
    batch: int
    context: int
    is_prompt: bool

    @property
    def shape_name(self) -> str:
        return self.name.rpartition(":")[0]

    @property
    def step_bytes(self) -> int:
        return self.shape.step_bytes(self.batch, self.context)

    def limit(self, read_bytes_per_s: float, **formats: bool) -> float | None:
        """The most tokens a second that the memory allows; it is not what limits a prompt."""
        n_bytes = self.shape.step_bytes(self.batch, self.context, **formats)
        return None if self.is_prompt else self.batch * read_bytes_per_s / n_bytes


def parse_row(name: str) -> Row:
    match = re.fullmatch(r"(.+):(?:([1-9]\d*)x|prompt)([1-9]\d*)", name)
    if not match or match[1] not in ALL_SHAPES:
        raise ValueError(
            f"{name!r} is not a row: write SHAPE:BATCHxCONTEXT or SHAPE:promptLENGTH, "
            f"with a shape among {', '.join(ALL_SHAPES)}"
        )
    return Row(
        name, ALL_SHAPES[match[1]], int(match[2] or 1), int(match[3]), is_prompt=match[2] is None
    )


def select_rows(words: list[str]) -> list[Row]:
    """Each word is a row or a shape, which stands for its standard rows. Groups them by shape."""
    names = []
    for word in words:
        names += [name for name in H100_BASELINES if name.startswith(f"{word}:")] or [word]
    rows = [parse_row(name) for name in dict.fromkeys(names)]
    order = [row.shape_name for row in rows]
    return sorted(rows, key=lambda row: order.index(row.shape_name))
