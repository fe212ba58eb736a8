"""Times the rows of bench/cuda.cu in PyTorch, and prints both sides. Usage: cuda_peer.py BENCH_CUDA [--compile]"""
import functools
import math
import subprocess
import sys
import time
import traceback
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent / "peers"))
import ops
import steps
from compare import sizes_in

MEMORY_BOUND = {"rms_norm/large", "conv1d/depthwise"}


def milliseconds(run, iterations):
    """The best of three rounds, each of which ends in a wait."""
    rounds = []
    for _ in range(3):
        run()
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(iterations):
            run()
        torch.cuda.synchronize()
        rounds.append(time.perf_counter() - start)
    return 1000 * min(rounds) / iterations


@functools.cache  # a step and its graph have the same peer
def peer_milliseconds(family, label, is_compiled):
    prepare = functools.partial(torch.compile, dynamic=False) if is_compiled else lambda f: f
    if family == "step":
        model, loss = steps.language_model(**sizes_in(label), device="cuda")
        return milliseconds(steps.training_step(model, prepare(loss), torch.bfloat16), 5)
    shapes, forms = getattr(ops, family)(**sizes_in(label))
    runs = (ops.forward_and_backward(prepare(form), shapes, torch.bfloat16, "cuda") for form in forms.values())
    return min(milliseconds(run, 20) for run in runs)


def least_bytes(family, label):
    """What must move: x and y forward; x, dy and dx backward."""
    shapes, _ = getattr(ops, family)(**sizes_in(label))
    return 5 * torch.bfloat16.itemsize * torch.Size(shapes[0]).numel()


def main():
    # The rows that were timed before a failure are still reported.
    ours = subprocess.run(["timeout", "120", sys.argv[1]], check=False, stdout=subprocess.PIPE, text=True)
    source, target = torch.randn(2, 2**28, device="cuda", dtype=torch.bfloat16)
    copy_speed = 2 * source.nbytes / milliseconds(lambda: target.copy_(source), 20)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, copying {copy_speed / 1e6:.0f} GB/s; bfloat16")
    status = ours.returncode
    for line in ours.stdout.splitlines():
        name, text, label = line.split(maxsplit=2)
        family, taken = name.split("/")[0], float(text)
        report = f"{name:18} ours {taken:9.3f} ms"
        for mode in ["eager", "compiled"] if "--compile" in sys.argv else ["eager"]:
            try:
                theirs = peer_milliseconds(family, label, mode == "compiled")
            except Exception:  # the later rows are still worth having
                traceback.print_exc()
                theirs, status = math.nan, 1
            report += f"   {mode} {theirs:9.3f} ms, {theirs / taken:.2f} times ours"
        if name in MEMORY_BOUND:
            report += f"   {least_bytes(family, label) / taken / copy_speed:.0%} of copy speed"
        print(report, flush=True)
    sys.exit(status)


if __name__ == "__main__":
    main()
