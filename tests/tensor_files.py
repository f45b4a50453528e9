"""safetensors files with the types that NumPy lacks: BF16 and FP8, held in memory as FP32."""

import json
import math

import numpy as np

FP8_MAX = 448
HEADER_NAMES = {
    "bool": "BOOL",
    "uint8": "U8",
    "int32": "I32",
    "int64": "I64",
    "float8_e4m3fn": "F8_E4M3",
    "bfloat16": "BF16",
    "float16": "F16",
    "float32": "F32",
    "float64": "F64",
}
# The magnitudes of E4M3, in the order of their codes: subnormal, normal, and NaN last.
FP8_MAGNITUDES = np.array(
    [m / 512 for m in range(8)]
    + [(8 + m) * 2.0 ** (e - 10) for e in range(1, 16) for m in range(8)][:-1]
    + [np.nan],
    np.float32,
)


def encode(values, dtype):
    """Rounds to nearest even, and returns the bytes. FP8 saturates."""
    if dtype == "bfloat16":
        bits = np.asarray(values, np.float32).ravel().view(np.uint32)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16).tobytes()
    if dtype == "float8_e4m3fn":
        magnitudes = np.minimum(np.abs(values), FP8_MAX)
        step = 2.0 ** (np.frexp(np.maximum(magnitudes, 2**-6))[1] - 4)
        codes = np.searchsorted(FP8_MAGNITUDES, np.round(magnitudes / step) * step)
        return (codes + 128 * np.signbit(values)).astype(np.uint8).tobytes()
    return np.asarray(values, dtype).tobytes()


def decode(data, dtype):
    if dtype == "bfloat16":
        return (np.frombuffer(data, np.uint16).astype(np.uint32) << 16).view(np.float32)
    if dtype == "float8_e4m3fn":
        return np.concatenate([FP8_MAGNITUDES, -FP8_MAGNITUDES])[np.frombuffer(data, np.uint8)]
    return np.frombuffer(data, dtype).astype(np.float32 if dtype == "float16" else dtype)


def rounded(values, dtype):
    return decode(encode(values, dtype), dtype).reshape(values.shape)


def write(path, entries):
    """Each entry has the header's `dtype` and `shape`, and the bytes as `data`."""
    # The widest types go first, which aligns every tensor.
    names = sorted(entries, key=lambda name: -item_size(entries[name]))
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name in names:
        entry = entries[name]
        start, end = end, end + len(entry["data"])
        header[name] = {
            "dtype": entry["dtype"],
            "shape": entry["shape"],
            "data_offsets": [start, end],
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.writelines(entries[name]["data"] for name in names)


def item_size(entry):
    return len(entry["data"]) // max(math.prod(entry["shape"]), 1)


def read(path):
    """Returns the entries that `write` takes. Their data is mapped, not read."""
    content = memoryview(np.memmap(path, mode="r"))
    start = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(bytes(content[8:start]))
    header.pop("__metadata__", None)
    return {
        name: entry | {"data": content[start:][slice(*entry["data_offsets"])]}
        for name, entry in header.items()
    }


def save(path, tensors, types=None):
    """`types` names the type on disk of any tensor that is not to be stored as it is."""
    entries = {}
    for name, tensor in tensors.items():
        dtype = (types or {}).get(name, tensor.dtype.name)
        data = encode(tensor, dtype)
        entries[name] = {"dtype": HEADER_NAMES[dtype], "shape": tensor.shape, "data": data}
    write(path, entries)


def load(path):
    """Returns the two dicts that `save` takes."""
    type_names = {spelling: dtype for dtype, spelling in HEADER_NAMES.items()}
    tensors, types = {}, {}
    for name, entry in read(path).items():
        types[name] = type_names[entry["dtype"]]
        tensors[name] = decode(entry["data"], types[name]).reshape(entry["shape"])
    return tensors, types
