import torch
import torch.nn.functional as F

import cases


def run(case):
    """Dense attention, with -inf wherever there is no edge."""
    pick = case.random.choice
    batch, kv_heads, group = pick([1, 2]), pick([1, 2]), pick([1, 3])
    queries, keys, width = pick([1, 5, 13]), pick([3, 7, 21]), pick([3, 16, 37, 80])
    q = case.leaf("q", batch, kv_heads * group, queries, width)
    k, v = case.leaf("k", batch, kv_heads, keys, width), case.leaf("v", batch, kv_heads, keys, pick([1, 19, 64]))
    cells = case.random.sample(range(queries * keys), min(40, queries * keys * 2 // 3))
    case.option("queries", [cell // keys for cell in cells])
    case.option("keys", [cell % keys for cell in cells])
    shape = pick([None, (), (kv_heads * group,), (batch, 1)])
    bias = torch.zeros(len(cells), dtype=torch.float64) if shape is None else case.leaf("bias", *shape, len(cells))
    mask = torch.full((*bias.shape[:-1], queries * keys), -torch.inf, dtype=torch.float64)
    mask = mask.index_copy(-1, torch.tensor(cells), bias).unflatten(-1, (queries, keys))
    scale = case.option("scale", 0.05) if pick([True, False]) else None
    return F.scaled_dot_product_attention(q, k, v, mask.expand(*q.shape[:3], keys), scale=scale, enable_gqa=True)


cases.write("edge_attention", 24, run)
