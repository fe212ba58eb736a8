"""Times the rows of bench/cuda.cu in PyTorch, and prints both sides. Usage: cuda_peer.py BENCH_CUDA [--compile]"""
import json
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM

ROOT = Path(__file__).resolve().parent.parent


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


def random(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def op(f, shape, weight_shape):
    def timed(prepare):
        form, inputs = prepare(f), (random(*shape).requires_grad_(), random(*weight_shape).requires_grad_())
        dy = random(*shape)
        return milliseconds(lambda: torch.autograd.grad(form(*inputs), inputs, dy), 20)

    # The least that must move: x and y forward; x, dy and dx backward.
    return timed, 5 * 2 * torch.Size(shape).numel()


def step(config_path, batch, length, iterations):
    def timed(prepare):
        config = AutoConfig.for_model(**json.loads((ROOT / config_path).read_text()), use_cache=False)
        model = AutoModelForCausalLM.from_config(config).cuda()
        form, optimizer = prepare(model), torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
        tokens = torch.randint(config.vocab_size, (batch, length), device="cuda")

        def run():
            with torch.autocast("cuda", torch.bfloat16):
                loss = form(tokens, labels=tokens).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        return milliseconds(run, iterations)

    return timed, None


ROWS = {
    "rms_norm/large": op(lambda x, w: F.rms_norm(x, w.shape, w, 1e-5), (32768, 2048), (2048,)),
    "conv1d/depthwise": op(lambda x, w: F.conv1d(x, w, padding=1, groups=2048), (16, 2048, 2048), (2048, 1, 3)),
    "step/hybrid": step("examples/models/hybrid.json", 8, 128, 20),
    "step/llama": step("bench/llama.json", 16, 1024, 3),
}


def main():
    lines = subprocess.run([sys.argv[1]], check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()
    source, target = random(2**28), random(2**28)
    copy_speed = 2 * source.nbytes / milliseconds(lambda: target.copy_(source), 20)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, copying {copy_speed / 1e6:.0f} GB/s; bfloat16")
    forms = {"eager": lambda f: f}
    if "--compile" in sys.argv:
        forms["compiled"] = lambda f: torch.compile(f, dynamic=False)
    for name, text in map(str.split, lines):
        ours, (timed, least_bytes) = float(text), ROWS[name]
        report = f"{name:18} ours {ours:9.3f} ms"
        for label, prepare in forms.items():
            theirs = timed(prepare)
            report += f"   {label} {theirs:9.3f} ms, {theirs / ours:.2f} times ours"
        if least_bytes:
            report += f"   {least_bytes / ours / copy_speed:.0%} of copy speed"
        print(report, flush=True)


if __name__ == "__main__":
    main()
