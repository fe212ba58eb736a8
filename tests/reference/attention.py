import itertools

import torch
import torch.nn.functional as F

import cases


def cut(case, total, count):
    """`count` lengths, some perhaps zero, that add up to `total`."""
    ends = [0, *sorted(case.random.randint(0, total) for _ in range(count - 1)), total]
    return [b - a for a, b in itertools.pairwise(ends)]


def structure(case, batch, queries, keys):
    """How far each query is past each key, and whether they are of one sequence: both [batch, 1, queries, keys]."""
    rows = [[(queries, keys)]] * batch
    if case.random.random() < 0.25:
        rows = []
        for _ in range(batch):
            lengths = cut(case, queries, case.random.randint(1, 4))
            rows.append(list(zip(lengths, lengths if queries == keys else cut(case, keys, len(lengths)))))
        case.option("lengths", [n for row in rows for n, _ in row])
        if queries != keys:
            case.option("key_lengths", [n for row in rows for _, n in row])

    def blocks(make):
        return torch.stack([torch.block_diag(*(make(m, n) for m, n in row)) for row in rows])[:, None]

    return blocks(lambda m, n: torch.arange(n - m, n)[:, None] - torch.arange(n)), blocks(torch.ones).bool()


def run(case):
    pick, sometimes = case.random.choice, lambda share: case.random.random() < share
    batch, kv_heads, group = pick([1, 1, 2, 3]), pick([1, 1, 2]), pick([1, 1, 2, 3, 5])
    queries = pick([1, 2, 7, 16, 33, 65, 97])
    keys = queries if sometimes(0.5) else pick([1, 3, 17, 32, 63, 129, 150])
    width = pick([1, 3, 8, 16, 19, 32, 64, 71])
    value_width = width if sometimes(0.5) else pick([1, 5, 16, 33, 80])
    if case.seed % 10 == 0:  # long enough to be split among tasks
        batch, kv_heads, group, width, value_width = 1, 1, pick([1, 2]), pick([4, 7]), pick([3, 16])
        queries, keys = pick([(1, 2100), (3, 1301), (531, 531), (290, 601), (601, 290)])
    heads = kv_heads * group

    def broadcast_shape():
        shape = [size if sometimes(0.6) else 1 for size in (batch, heads, queries)] + [keys]
        return shape[pick([0, 0, 1, 2, 3]) :]

    q, k = case.leaf("q", batch, heads, queries, width), case.leaf("k", batch, kv_heads, keys, width)
    v = case.leaf("v", batch, kv_heads, keys, value_width)
    bias = case.leaf("bias", *broadcast_shape()) if sometimes(0.35) else torch.zeros((), dtype=torch.float64)
    distance, visible = structure(case, batch, queries, keys)
    if case.option("causal", sometimes(0.5)):
        visible = visible & (distance >= 0)
    if window := case.option("window", pick([2, 5, 32, 47, 130]) if sometimes(0.35) else 0):
        visible = visible & (distance.abs() < window)
    if sometimes(0.3):
        visible = visible & (case.constant("mask", *broadcast_shape()) > -1)
    if sometimes(0.25):
        slopes = case.option("slopes", [case.random.randint(0, 16) / 256 for _ in range(heads)])
        bias = bias - torch.tensor(slopes, dtype=torch.float64)[:, None, None] * distance.abs()
    scale = case.option("scale", pick([0.125, 0.2, -0.15])) if sometimes(0.3) else width**-0.5
    if softcap := case.option("softcap", pick([0.5, 2, 30]) if sometimes(0.25) else 0):
        # PyTorch's function has no cap, so the capped scores enter it as a bias.
        scores = q @ k.repeat_interleave(group, 1).mT * scale
        bias, scale = bias + softcap * torch.tanh(scores / softcap), 0.0
    bias = torch.where(visible, bias, -torch.inf).expand(batch, heads, queries, keys)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return F.scaled_dot_product_attention(q, k, v, bias, scale=scale, enable_gqa=True)


cases.write("attention", 130, run)
