"""What the scripts beside this one share. Each writes FAMILY.jsonl from PyTorch in float64: `python FAMILY.py`.

A line is one case. It stores no tensors: inputs come from a formula that tests/support/reference.cpp repeats, and each
result is stored as its dot products with a few random directions, which any error in it would change.
"""
import json
import random
from pathlib import Path

import numpy as np
import torch

PROJECTIONS = 3


def values(seed, name, shape):
    """Odd multiples of 1/128 between -2 and 2, which bfloat16 and half hold exactly."""
    state = seed
    for letter in name:
        state = (state * 1000003 + ord(letter)) % 2**64
    counts = np.arange(1, int(np.prod(shape)) + 1, dtype=np.uint64) + np.uint64((state << 24) % 2**64)
    bits = counts * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return torch.from_numpy(((bits >> np.uint64(56)).astype(np.float64) - 127.5) / 64).reshape(shape)


class Case:
    def __init__(self, seed):
        self.seed, self.random = seed, random.Random(seed)
        self.options, self.shapes, self.leaves = {}, {}, []

    def option(self, name, value):
        """Records a number, a flag or a list of numbers, and returns it."""
        self.options[name] = int(value) if isinstance(value, bool) else value
        return value

    def constant(self, name, *shape):
        self.shapes[name] = shape
        return values(self.seed, name, shape)

    def leaf(self, name, *shape):
        """A tensor whose gradient is checked. Make them in the order in which the C++ test passes them."""
        self.leaves.append(self.constant(name, *shape).requires_grad_())
        return self.leaves[-1]

    def line(self, output):
        results = [output, *torch.autograd.grad(output, self.leaves, self.constant("dy", *output.shape))]
        projections = [
            [float(f"{(result * values(self.seed, f'p{p}', result.shape)).sum().item():.15g}") for p in range(PROJECTIONS)]
            for result in results
        ]
        return json.dumps({"options": self.options, "shapes": self.shapes, "projections": projections}, separators=(",", ":"))


def write(family, count, run):
    """`run(case)` chooses options and shapes with `case.random`, and returns PyTorch's output."""
    cases = [Case(seed) for seed in range(count)]
    Path(__file__).with_name(f"{family}.jsonl").write_text("".join(case.line(run(case)) + "\n" for case in cases))
