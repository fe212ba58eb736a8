"""PyTorch's side of the tensor, derivatives, norm, optimizer and files benchmarks.

ROWS maps a benchmark's name to a function that makes the inputs and returns the callable to time.
"""

import os
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

TYPES = {"f32": torch.float32, "bf16": torch.bfloat16}
SIZES = {"small": (16, 64), "medium": (256, 500), "large": (4000, 1024)}

TENSOR_OPS = {
    "add": lambda d: d.x + d.y,
    "add_row": lambda d: d.x + d.row,
    "divide_column": lambda d: d.x / d.column,
    "add_transposed": lambda d: d.x + d.across,
    "add_stepped": lambda d: d.x[:, 0::2] + d.y[:, 1::2],
    "where": lambda d: torch.where(d.x > 0, d.x, d.y),
    "clamp": lambda d: d.x.clamp(-1, 1),
    "exp": lambda d: d.x.exp(),
    "log": lambda d: d.x.log(),
    "sin": lambda d: d.x.sin(),
    "tanh": lambda d: d.x.tanh(),
    "pow": lambda d: d.x.pow(d.y),
    "gelu": lambda d: F.gelu(d.x),
    "sum": lambda d: d.x.sum(),
    "sum_rows": lambda d: d.x.sum(1),
    "sum_columns": lambda d: d.x.sum(0),
    "sum_fours": lambda d: d.x.view(-1, 4).sum(1),
    "sum_four_columns": lambda d: d.x.view(-1, 4).sum(0),
    "max_rows": lambda d: d.x.amax(1),
    "max_columns": lambda d: d.x.amax(0),
    "argmax_rows": lambda d: d.x.argmax(1),
    "argmax_columns": lambda d: d.x.argmax(0),
    "variance_rows": lambda d: d.x.var(1),
    "any": lambda d: (d.x > 9).any(),
    "count": lambda d: (d.x > 0).sum(),
    "cumsum": lambda d: d.x.flatten().cumsum(0),
    "cumsum_rows": lambda d: d.x.cumsum(1),
    "cumsum_columns": lambda d: d.x.cumsum(0),
    "transpose": lambda d: d.across.contiguous(),
    "flip": lambda d: d.x.flip(1),
    "concat": lambda d: torch.cat((d.x, d.y), 1),
    "index_select": lambda d: d.x.index_select(0, d.ids),
    "index_add": lambda d: d.x.index_add(0, d.ids, d.y),
    "gather": lambda d: d.x.gather(1, d.places),
    "scatter_add": lambda d: d.x.scatter_add(1, d.places, d.y),
    "sort_rows": lambda d: d.x.sort(),
    "top_8": lambda d: d.x.topk(8),
    "top_50": lambda d: d.x.flatten().topk(50),
    "uniform": lambda d: torch.rand_like(d.x),
    "normal": lambda d: torch.randn_like(d.x),
    "bernoulli": lambda d: torch.empty(d.x.shape, dtype=torch.bool).bernoulli_(0.1),
    "categorical": lambda d: d.x.softmax(1).multinomial(1),
}

IN_ALL_MODES = {
    "multiply_row": lambda x, d: x * d.row,
    "tanh": lambda x, d: x.tanh(),
    "gelu": lambda x, d: F.gelu(x),
    "silu": lambda x, d: F.silu(x),
    "sum_rows": lambda x, d: x.sum(1),
    "max_rows": lambda x, d: x.amax(1),
    "softmax_rows": lambda x, d: x.softmax(1),
    "layer_norm": lambda x, d: F.layer_norm(x, d.row.shape, d.row),
    "cross_entropy": lambda x, d: F.cross_entropy(x, d.places[:, 0]),
}

IN_REVERSE_MODE = IN_ALL_MODES | {
    "relu": lambda x, d: x.relu(),
    "exp": lambda x, d: x.exp(),
    "clamp": lambda x, d: x.clamp(-1, 1),
    "where": lambda x, d: torch.where(x > 0, x, d.y),
    "mean_columns": lambda x, d: x.mean(0),
    "variance_rows": lambda x, d: x.var(1),
    "cumsum_rows": lambda x, d: x.cumsum(1),
    "slice": lambda x, d: x[:, ::2],
    "gather": lambda x, d: x.gather(1, d.places),
    "embedding": lambda x, d: F.embedding(d.ids, x),
    "dropout": lambda x, d: F.dropout(x, 0.1),
    "softmax_columns": lambda x, d: x.softmax(0),
    "softmax_fours": lambda x, d: x.view(-1, 4).softmax(1),
    "log_softmax_rows": lambda x, d: x.log_softmax(1),
    "log_softmax_columns": lambda x, d: x.log_softmax(0),
    "logsumexp_rows": lambda x, d: x.logsumexp(1),
    "mse_loss": lambda x, d: F.mse_loss(x, d.y),
    "l1_loss": lambda x, d: F.l1_loss(x, d.y),
    "huber_loss": lambda x, d: F.huber_loss(x, d.y),
    "binary_cross_entropy": lambda x, d: F.binary_cross_entropy_with_logits(x, d.y),
    "kl_divergence": lambda x, d: F.kl_div(x, d.y, reduction="batchmean", log_target=True),
    "triplet_loss": lambda x, d: F.triplet_margin_loss(x, d.y, d.row + d.y),
}

NORM_SHAPES = {
    "small": (64, 256),
    "medium": (1024, 576),
    "large": (8192, 2048),
    "narrow": (8, 128, 128),
    "heads": (8, 128, 4, 32),
    "prime": (1021, 509),
    "one_row": (1, 4096),
}
CHANNEL_SHAPES = {"small": (8, 16, 50), "medium": (16, 64, 500), "large": (16, 256, 2000), "features": (1024, 512)}

ADAMW = partial(torch.optim.AdamW, fused=True)
SGD = partial(torch.optim.SGD, momentum=0.9, fused=True)
OPTIMIZERS = {  # the optimizer, and the count and side of its square matrices
    "adamw_tiny": (ADAMW, 6, 32),
    "adamw_many": (ADAMW, 1000, 16),
    "adamw_medium": (ADAMW, 40, 256),
    "adamw_large": (ADAMW, 32, 1024),
    "sgd_medium": (SGD, 40, 256),
    "sgd_large": (SGD, 32, 1024),
    "adagrad_medium": (partial(torch.optim.Adagrad, fused=True), 40, 256),
    "rms_prop_medium": (torch.optim.RMSprop, 40, 256),
    "muon_medium": (torch.optim.Muon, 40, 256),
}


def matrices(size, dtype):
    rows, cols = size
    normal = partial(torch.randn, dtype=dtype)
    return SimpleNamespace(
        x=normal(rows, cols),
        y=normal(rows, cols),
        across=normal(cols, rows).T,
        row=normal(cols),
        column=normal(rows, 1),
        ids=torch.randint(rows, (rows,)),
        places=torch.randint(cols, (rows, cols)),
    )


def forward_and_backward(f, inputs):
    for x in inputs:
        x.requires_grad_()
    dy = torch.randn(f().shape, dtype=f().dtype)
    return lambda: torch.autograd.grad(f(), inputs, dy)


def tensor(op, size, dtype):
    return partial(op, matrices(size, dtype))


def gradient(op, size, dtype):
    d = matrices(size, dtype)
    return forward_and_backward(partial(op, d.x, d), [d.x])


def jvp(op, size):
    d = matrices(size, torch.float32)
    return lambda: torch.func.jvp(lambda x: op(x, d), (d.x,), (d.y,))


def hvp(op, size):
    """Reverse over reverse, which costs PyTorch less than forward over reverse."""
    d = matrices(size, torch.float32)
    x = d.x.requires_grad_()
    return lambda: torch.autograd.grad(torch.autograd.grad(op(x, d).square().sum(), x, create_graph=True), x, d.y)


def norm(make_layer, shape, dtype):
    layer, x = make_layer(), torch.randn(shape, dtype=dtype)
    return forward_and_backward(partial(layer, x), [x, *layer.parameters()])


def optimizer(make, count, side):
    model = [torch.randn(side, side, requires_grad=True) for _ in range(count)]
    for parameter in model:
        parameter.grad = torch.randn(side, side)
    return make(model).step


def on_file(name, save, use):
    folder = tempfile.TemporaryDirectory()
    save(Path(folder.name, name))
    return lambda: use(Path(folder.name, name))


def weights():
    return {str(i): torch.ones(1024, 1024) for i in range(64)}


def save_safetensors():
    """Waits for the disk, as ours does."""
    model = weights()

    def save(path):
        save_file(model, path)
        with path.open("rb") as file:
            os.fsync(file.fileno())

    return on_file("x", save, save)


def load_safetensors(dtype):
    model = weights()

    def load(path):
        for name, stored in load_file(path).items():
            model[name].copy_(stored)

    return on_file("x", partial(save_file, {name: x.to(dtype) for name, x in model.items()}), load)


def load_npy(count, stored, wanted):
    return on_file(
        "x.npy", lambda path: np.save(path, np.ones(count, stored)), lambda path: np.load(path).astype(wanted, copy=False)
    )


def all_rows():
    for suffix, dtype in TYPES.items():
        for label, size in SIZES.items():
            for name, op in TENSOR_OPS.items():
                yield f"tensor/{name}/{label}/{suffix}", partial(tensor, op, size, dtype)
            for name, op in IN_REVERSE_MODE.items():
                yield f"gradient/{name}/{label}/{suffix}", partial(gradient, op, size, dtype)
        for label, shape in NORM_SHAPES.items():
            layer = partial(torch.nn.LayerNorm, shape[-1], dtype=dtype)
            yield f"layer_norm/{label}/{suffix}", partial(norm, layer, shape, dtype)
        for label, shape in CHANNEL_SHAPES.items():
            yield f"group_norm/{label}/{suffix}", partial(norm, partial(torch.nn.GroupNorm, 8, shape[1]), shape, dtype)
            yield f"batch_norm/{label}/{suffix}", partial(norm, partial(torch.nn.BatchNorm1d, shape[1]), shape, dtype)
            frozen = partial(lambda channels: torch.nn.BatchNorm1d(channels).eval(), shape[1])
            yield f"frozen_batch_norm/{label}/{suffix}", partial(norm, frozen, shape, dtype)
        yield f"load_safetensors/weights/{suffix}", partial(load_safetensors, dtype)
    for label, size in SIZES.items():
        for name, op in IN_ALL_MODES.items():
            yield f"jvp/{name}/{label}/f32", partial(jvp, op, size)
            yield f"hvp/{name}/{label}/f32", partial(hvp, op, size)
    for name, case in OPTIMIZERS.items():
        yield f"optimizer/{name}/f32", partial(optimizer, *case)
    yield "save_safetensors/weights/f32", save_safetensors
    yield "load_npy/array/f32", partial(load_npy, 64 << 20, np.float32, np.float32)
    yield "load_npy/int64_as_int32", partial(load_npy, 32 << 20, np.int64, np.int32)


ROWS = dict(all_rows())
