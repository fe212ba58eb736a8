"""The process that times PyTorch for compare.py. It is given requests, and answers them, as lines of JSON."""
import json
import os
import statistics
import sys
import time
from functools import partial

import torch

import ops
import steps

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}


def general_rows():
    import general

    return general.ROWS


def ways(row, sizes, compiles):
    """By name, a function that makes the inputs for one way of running `row`, and returns the callable to time."""
    if not sizes:
        return {"eager": general_rows()[row]}
    family, case, dtype_name = row.split("/")
    dtype = DTYPES[dtype_name]
    modes = {"eager": lambda f: f} | ({"compiled": partial(torch.compile, dynamic=False)} if compiles else {})
    if family == "step":
        model, loss = steps.MODELS[case](**sizes)
        return {mode: partial(steps.training_step, model, wrap(loss), dtype) for mode, wrap in modes.items()}
    shapes, forms = getattr(ops, family)(**sizes)
    return {
        f"{mode} {name}": partial(ops.forward_and_backward, wrap(form), shapes, dtype)
        for name, form in forms.items()
        for mode, wrap in modes.items()
    }


def typical_seconds(run, duration):
    """The median of at least three calls, after two that warm up and compile."""
    for _ in range(2):
        run()
    stamps = [time.perf_counter()]
    while len(stamps) <= 3 or stamps[-1] < stamps[0] + duration:
        run()
        stamps.append(time.perf_counter())
    return statistics.median(after - before for before, after in zip(stamps, stamps[1:]))


class Session:
    """Each method is a request."""

    def general_rows(self):
        return list(general_rows())

    def choose(self, row, sizes, compiles):
        torch.compiler.reset()
        torch.manual_seed(0)
        self.ways = ways(row, sizes, compiles)

    def round(self, duration):
        """Seconds by way, on new inputs. A way that PyTorch cannot run gives its error, and is not tried again."""
        outcomes = {}
        for name, prepare in list(self.ways.items()):
            try:
                outcomes[name] = typical_seconds(prepare(), duration)
            except RuntimeError as error:
                outcomes[name] = str(error).strip().splitlines()[0]
                del self.ways[name]
        time.sleep(0.3)  # OpenMP's idle threads spin for 0.2 s, on cores that the next side needs
        return outcomes


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints must not pass for an answer
    session = Session()
    for request, *arguments in map(json.loads, sys.stdin):
        print(json.dumps(getattr(session, request)(*arguments)), file=answers, flush=True)
