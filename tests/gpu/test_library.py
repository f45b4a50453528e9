"""libgannet_kernels.so against PyTorch in FP64. The op suites test the kernels that the server
runs in depth; here they are only called once each through the public header."""

import itertools

import pytest
import torch
from target import DEVICE

from bench.kernels import attention, fp8_cache, library, sampling
from bench.kernels.timing import check_rows

pytestmark = pytest.mark.skipif(DEVICE != "cuda", reason="the library has only CUDA kernels")

TYPES = [torch.float16, torch.bfloat16, torch.float32]
GUARD = 16
# Round the sizes where the layout changes, up to one that no GPU holds on chip.
LENGTHS = [1, 3, 7, 8, 9, 31, 128, 132, 137, 257, 519, 1001, 1024, 1033, 2040, 4096, 8200, 32768]
LENGTHS += [50257, 151936, 262144, 300001, 700001, 1100003]
MASKS = ["", "additive", "lengths", "causal", "bits", "additive lengths causal bits"]


def placed(values, skip):
    """A copy that starts `skip` elements off alignment, between guards of NaN."""
    memory = torch.full((values.numel() + 2 * GUARD + skip,), torch.nan, device="cuda")
    memory = memory.to(values.dtype)
    view = memory[GUARD + skip : -GUARD].view(values.shape)
    return memory, view.copy_(values)


def check_softmax(out, memory, scores, axis, is_log, case):
    wanted = scores.log_softmax(axis).nan_to_num(-torch.inf, neginf=-torch.inf)
    limits = torch.finfo(out.dtype)
    torch.testing.assert_close(
        out.double(),
        wanted if is_log else wanted.exp(),
        rtol=limits.eps * 0.51 + 1e-5,
        atol=1e-5 if is_log else limits.smallest_normal * limits.eps,
        msg=lambda text: f"{case}: {text}",
    )
    assert memory.isnan().sum() == memory.numel() - out.numel(), f"{case}: a guard was written"


def masks_for(names, x, skip):
    """The library's options for these masks, and the same as one addend. Row 0 is wholly masked."""
    batches, _, queries, length = x.shape
    keys = torch.arange(length, device="cuda")
    options = {}
    addend = torch.zeros_like(x, dtype=torch.float64)
    if "lengths" in names:
        valid = torch.randint(length + 2, x.shape[:3], dtype=torch.int32, device="cuda")
        valid[0, 0, 0] = 0
        valid[-1, -1, -1] = torch.iinfo(torch.int32).min
        options["valid_lengths"] = valid
        addend[keys >= valid[..., None]] = -torch.inf
    if "causal" in names:
        options["is_causal"] = True
        addend[:, :, keys > torch.arange(length - queries, length).cuda()[:, None]] = -torch.inf
    unread = addend.isinf()
    if "additive" in names:
        mask = torch.randn_like(x[:, :1])
        mask[mask < -1] = mask[0, 0, 0] = -torch.inf
        options["additive_mask"] = placed(mask, skip)[1]
        addend += mask
    if "bits" in names:
        bits = torch.randint(2, (batches, 1, queries, -(-length // 32), 32), device="cuda")
        bits[0, 0, 0] = 0
        options["bit_mask"] = (bits << torch.arange(32, device="cuda")).sum(-1).int()
        addend.masked_fill_(bits.flatten(3)[..., :length] == 0, -torch.inf)
    return options, addend, unread


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("names", MASKS)
def test_softmax(dtype, names):
    torch.manual_seed(1)
    # x, out and the mask start this far off alignment; then the scale and is_log.
    forms = [(0, 0, 0, 1.0, False), (3, 3, 3, -0.7, True), (1, 6, 4, 0.5, False)]
    for length, (x_skip, out_skip, mask_skip, scale, is_log) in itertools.product(LENGTHS, forms):
        shape = (2, 3, 25 if length <= 32768 else 2, length)
        x = torch.randn(shape, dtype=dtype, device="cuda") * 4
        options, addend, unread = masks_for(names, x, mask_skip)
        memory, out = placed(torch.full_like(x, torch.nan), out_skip)
        poisoned = placed(x.masked_fill(unread, torch.nan), x_skip)[1]
        library.softmax(poisoned, out, scale, is_log=is_log, **options)
        case = f"length {length}, scale {scale}"
        check_softmax(out, memory, x.double() * scale + addend, -1, is_log, case)


@pytest.mark.parametrize("length", [132, 151936, 1100003])
def test_softmax_in_place_on_large_values(length):
    torch.manual_seed(1)
    x = torch.randn(1, 1, 3, length, device="cuda") + 50000
    memory, out = placed(x, 1)
    library.softmax(out, out)
    check_softmax(out, memory, x.double(), -1, False, "in place")


@pytest.mark.parametrize("dtype", TYPES)
def test_softmax_middle(dtype):
    torch.manual_seed(1)
    shapes = [(1, 1, 1), (3, 21, 4104), (2, 129, 72), (2, 1000, 1), (3, 77, 1001), (1, 20001, 64)]
    for shape, skip, is_log in itertools.product(shapes, [0, 1], [False, True]):
        x = torch.randn(shape, dtype=dtype, device="cuda") * 4
        x[x < -6] = x[0, :, -1] = -torch.inf
        memory, out = placed(torch.full_like(x, torch.nan), skip)
        library.softmax_middle(x, out, 0.8, is_log)
        check_softmax(out, memory, x.double() * 0.8, 1, is_log, f"{shape}, skip {skip}")


@pytest.mark.parametrize("n_rows", [1, 70])
def test_qkv_bias_then_attention(n_rows):
    torch.manual_seed(1)
    batch = library.PagedBatch((14, 2, 64), [70, 300, 1500], n_rows)
    cache = batch.random_cache(torch.bfloat16)
    packed = torch.randn(3 * n_rows, 18, 64, dtype=torch.bfloat16, device="cuda")
    bias = torch.randn_like(packed[0])
    frequencies = 1e4 ** -torch.linspace(0, 1, 32, device="cuda")
    query = torch.empty_like(packed[:, :14]).view(3, n_rows, 14, 64)
    batch.qkv_bias(packed, query, cache, bias=bias, rotations=batch.rotations(frequencies))

    wanted = packed.double() + bias
    angles = (batch.rows[:, 2, None, None] * frequencies).double()
    turned = torch.complex(*wanted[:, :16].chunk(2, -1)) * torch.exp(1j * angles)
    wanted[:, :16] = torch.cat([turned.real, turned.imag], -1)
    stored = [batch.gather(cache, i)[:, :, -n_rows:].flatten(0, 1) for i in range(3)]
    check_rows(
        torch.cat([query.flatten(0, 1), torch.cat(stored, 1).transpose(0, 1)], 1), wanted, 4e-3
    )

    out = torch.empty_like(query)
    batch.attention(query, cache, out)
    attention.check(batch, query, cache, out)


@pytest.mark.parametrize("dtype", TYPES[:2])
@pytest.mark.parametrize("size", [48, 64, 80, 128, 256, 512])
def test_qkv_bias_into_an_fp8_cache(dtype, size):
    torch.manual_seed(1)
    batch = library.PagedBatch((3, 3, size), [70], 70)
    cache = fp8_cache.narrow(batch.random_cache(dtype))
    packed = torch.randn(70, 9, size, dtype=dtype, device="cuda")
    packed *= 2.0 ** torch.randint(-4, 5, (70, 9, 1), device="cuda")
    bias = torch.randn_like(packed[0])
    bias[3:6, -1] = 400
    frequencies = 1e6 ** -torch.linspace(0, 1, size // 2, device="cuda")
    query = torch.empty_like(packed[:, :3])
    batch.qkv_bias(
        packed, query, cache, frequencies, bias=bias, rotations=batch.rotations(frequencies)
    )

    wanted = packed.double() + bias
    angles = (batch.rows[:, 2, None, None] * frequencies).double()
    turned = torch.complex(*wanted[:, :6].chunk(2, -1)) * torch.exp(1j * angles)
    wanted[:, :6] = torch.cat([turned.real, turned.imag], -1)
    wanted[:, 3:6] -= bias[3:6] * (frequencies * 4096 < 1).repeat(2)
    check_rows(query, wanted[:, :3], 4e-3)
    stored = batch.gather(fp8_cache.widen(cache, torch.float64), 0).flatten(0, 1).transpose(0, 1)
    torch.testing.assert_close(stored, wanted[:, 3:], rtol=2**-4, atol=1e-3)


@pytest.mark.parametrize("dtype", TYPES[:2])
@pytest.mark.parametrize("heads", [(14, 2, 64), (8, 2, 128), (12, 1, 80), (2, 2, 48), (4, 1, 256)])
@pytest.mark.parametrize("n_rows", [1, 70])
def test_an_fp8_cache_gives_the_bits_of_its_widened_copy(dtype, heads, n_rows):
    torch.manual_seed(1)
    batch = library.PagedBatch(heads, [70, 301, 1536, 4500], n_rows)
    plain = batch.random_cache(dtype)
    plain *= 2.0 ** torch.randint(-4, 2, (*plain.shape[:4], 1), device="cuda")
    for length, end in zip(batch.lengths, batch.starts[1:], strict=True):
        plain[int(batch.pages[end - 1]), :, :, (length - 1) % library.PAGE_TOKENS + 1 :] = torch.nan
    cache = fp8_cache.narrow(plain)
    widened = fp8_cache.widen(cache, dtype)
    query = torch.randn(4, n_rows, heads[0], heads[2], dtype=dtype, device="cuda")
    out, wanted = torch.empty_like(query), torch.empty_like(query)
    batch.attention(query, cache, out)
    attention.check(batch, query, widened, out)
    batch.attention(query, widened, wanted)
    assert torch.equal(out, wanted)


def test_qk_norm():
    torch.manual_seed(1)
    batch = library.PagedBatch((4, 2, 128), [9], 9)
    cache = batch.random_cache(torch.float16)
    packed = torch.randn(9, 8, 128, dtype=torch.float16, device="cuda")
    scales = torch.randn_like(packed[0, :2])
    query = torch.empty_like(packed[:, :4])
    batch.qkv_bias(packed, query, cache, query_scale=scales[0], key_scale=scales[1], epsilon=0.5)
    normed = torch.nn.functional.rms_norm(packed.double(), [128], eps=0.5)
    check_rows(query, normed[:, :4] * scales[0], 1e-3)
    check_rows(batch.gather(cache, 0)[0].transpose(0, 1), normed[:, 4:6] * scales[1], 1e-3)


def test_window_and_additive_mask():
    torch.manual_seed(1)
    batch = library.PagedBatch((2, 1, 64), [700], 1)
    cache = batch.random_cache(torch.float16)
    query = torch.randn(2, 64, dtype=torch.float16, device="cuda")
    mask = torch.randn(2, 704, device="cuda")
    out = torch.empty_like(query)
    batch.attention(
        query, cache, out, window=300, additive_mask=mask, n_mask_heads=2, mask_stride=704
    )
    keys, values = batch.gather(cache, 0)[:, 0, 400:].double()
    check_rows(out, (query.double() @ keys.T / 8 + mask[:, 400:700]).softmax(-1) @ values, 2e-3)


def test_sample():
    torch.manual_seed(1)
    logits = torch.randn(64, sampling.VOCABULARY, device="cuda")
    logits[:, 5] = 100
    options = {"top_k": 40, "top_p": 0.5}
    sampler = library.Sampler(64, sampling.VOCABULARY, [5], **options)
    tokens = sampler.sample(logits)
    logits[:, 5] = -torch.inf
    sampling.check_kept(logits, tokens, options)
    assert torch.equal(sampler.history[:, 1], tokens)
