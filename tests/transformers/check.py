"""Compares the example models with Hugging Face transformers, in float32. tests/transformers/run starts it."""
import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

ROOT = Path(__file__).parents[2]


def judge(what, figure, bound):
    print(f"{what}: {figure:.3g} (at most {bound:g})")
    if not figure <= bound:
        sys.exit(f"FAILED: {what}")


def compare(folder, inputs, expected, bound):
    """`expected` maps "output", "loss" and each parameter's name to what transformers got for them."""
    with tempfile.TemporaryDirectory() as scratch:
        np.save(f"{scratch}/input.npy", inputs.numpy())
        subprocess.run(["model_gradients", folder, f"{scratch}/input.npy", f"{scratch}/results"], check=True)
        ours = load_file(f"{scratch}/results")
    if ours.keys() != expected.keys():
        sys.exit(f"FAILED: only one side has {sorted(ours.keys() ^ expected.keys())}")
    errors = {name: ((ours[name] - x).norm() / x.norm()).nan_to_num(torch.inf).item() for name, x in expected.items()}
    for name in "output", "loss":
        judge(f"relative error of the {name}", errors.pop(name), bound)
    worst = max(errors, key=errors.get)
    judge(f"worst relative error of {len(errors)} gradients, in {worst}", errors[worst], bound)


def compare_language_model(model, folder, tokens, bound):
    result = model(tokens, labels=tokens)
    result.loss.backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    compare(folder, tokens, {"output": result.logits, "loss": result.loss, **gradients}, bound)


def lfm2_moe(_):
    """Random LFM2-MoE checkpoints: the output, the loss and every gradient."""
    for config in "examples/models/hybrid.json", "tests/examples/small_lfm2_moe.json":
        print(config)
        settings = AutoConfig.for_model(**json.loads((ROOT / config).read_text()), use_cache=False)
        model = AutoModelForCausalLM.from_config(settings, experts_implementation="eager")  # which takes any size
        with torch.no_grad():
            for tensor in model.state_dict().values():
                tensor += 0.05 * torch.randn_like(tensor)  # so that no bias is zero, and no norm's weight is one
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            compare_language_model(model, folder, torch.randint(256, (3, 50)), 1e-4)


def trained(args):
    """The --out of train_lm: it loads whole, and has the validation loss that train_lm recorded."""
    model, report = AutoModelForCausalLM.from_pretrained(args.folder, output_loading_info=True)
    judge("missing, unexpected or mis-shaped weights", sum(map(len, report.values())), 0)
    text = args.data.read_bytes()
    tail = torch.tensor(list(text[len(text) * 9 // 10 :]))
    windows = tail[: len(tail) // args.length * args.length].view(-1, args.length)
    with torch.no_grad():
        loss = sum(model(batch, labels=batch).loss.item() * len(batch) for batch in windows.split(32)) / len(windows)
    ours = float((args.folder / "loss.csv").read_text().split(",")[-1])
    judge(f"validation loss {loss:.5f} against our {ours:.5f}", abs(loss - ours), 0.002)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    checks = parser.add_subparsers(required=True)

    def add(check):
        command = checks.add_parser(check.__name__, help=check.__doc__)
        command.set_defaults(check=check)
        return command

    add(lfm2_moe)
    command = add(trained)
    command.add_argument("folder", type=Path)
    command.add_argument("data", type=Path)
    command.add_argument("--length", type=int, default=128)
    args = parser.parse_args()
    torch.manual_seed(0)
    args.check(args)


if __name__ == "__main__":
    main()
