"""safetensors files with the types that NumPy lacks: BF16 and FP8, held in memory as FP32."""

import json

import numpy as np
import safetensors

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


def save(path, tensors, types=None):
    """`types` names the type on disk of any tensor that is not to be stored as it is."""
    types = {name: tensor.dtype.name for name, tensor in tensors.items()} | (types or {})
    parts = {name: encode(tensor, types[name]) for name, tensor in tensors.items()}
    header, data = {"__metadata__": {"format": "pt"}}, bytearray()
    # The widest types go first, which aligns every tensor.
    for name in sorted(parts, key=lambda name: -len(parts[name]) // max(tensors[name].size, 1)):
        header[name] = {
            "dtype": HEADER_NAMES[types[name]],
            "shape": tensors[name].shape,
            "data_offsets": [len(data), len(data) + len(parts[name])],
        }
        data += parts[name]
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def load(path):
    """Returns the two dicts that `save` takes."""
    type_names = {spelling: dtype for dtype, spelling in HEADER_NAMES.items()}
    tensors, types = {}, {}
    for name, entry in sorted(safetensors.deserialize(path.read_bytes())):
        types[name] = type_names[entry["dtype"]]
        tensors[name] = decode(entry["data"], types[name]).reshape(entry["shape"])
    return tensors, types
