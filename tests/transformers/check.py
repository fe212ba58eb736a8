"""Compares the example models with Hugging Face transformers, in float32. tests/transformers/run starts it."""
import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, WhisperFeatureExtractor, WhisperModel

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


def random_model(settings, folder):
    config = AutoConfig.for_model(**settings, use_cache=False)
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager")  # which takes any size
    with torch.no_grad():
        for tensor in model.state_dict().values():
            tensor += 0.05 * torch.randn_like(tensor)  # so that no bias is zero, and no norm's weight is one
    model.save_pretrained(folder)
    return model


def load_whole(folder):
    options = {"dtype": torch.float32, "experts_implementation": "eager", "output_loading_info": True}
    model, report = AutoModelForCausalLM.from_pretrained(folder, **options)
    judge("missing, unexpected or mis-shaped weights", sum(map(len, report.values())), 0)
    return model


def lfm2_moe(_):
    """Random LFM2-MoE checkpoints: the output, the loss and every gradient."""
    for config in "examples/models/hybrid.json", "tests/examples/small_lfm2_moe.json":
        print(config)
        with tempfile.TemporaryDirectory() as folder:
            model = random_model(json.loads((ROOT / config).read_text()), folder)
            compare_language_model(model, folder, torch.randint(256, (3, 50)), 1e-4)


def finetune(folder, rows, out, *flags):
    """Runs finetune over `rows` in order, two at a time, and returns its losses."""
    np.save(f"{out}.npy", rows.numpy())
    command = ["finetune", "--model", folder, "--tokens", f"{out}.npy", "--out", out, "--in-order", "--batch", "2"]
    subprocess.run([*command, "--steps", str(len(rows) // 2), *flags], check=True, stdout=subprocess.DEVNULL)
    return np.loadtxt(f"{out}/loss.csv", delimiter=",", skiprows=1, ndmin=2)[:, 1]


def finetune_in_torch(model, rows, lr):
    """The same recipe."""
    groups = [[p for p in model.parameters() if (p.dim() > 1) == is_matrix] for is_matrix in (True, False)]
    optimizer = torch.optim.AdamW([{"params": groups[0]}, {"params": groups[1], "weight_decay": 0}], fused=True)
    steps, warmup, losses = len(rows) // 2, len(rows) // 20, []
    for step, batch in enumerate(rows.split(2)):
        cosine = 0.55 + 0.45 * np.cos(np.pi * (step - warmup) / (steps - warmup))
        for group in optimizer.param_groups:
            group["lr"] = lr * ((step + 1) / warmup if step < warmup else float(cosine))
        optimizer.zero_grad()
        loss = model(batch, labels=batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        losses.append(loss.item())
    return np.array(losses)


def compare_finetuning(folder, rows, lr):
    """Twenty steps against PyTorch's, and what transformers makes of the result, with and without adapters."""

    @torch.no_grad()
    def loss_of(model):
        return model(rows[:2], labels=rows[:2]).loss.item()

    with tempfile.TemporaryDirectory() as scratch:
        model = load_whole(folder)
        ours = finetune(folder, rows[:40], f"{scratch}/full", "--lr", str(lr))
        theirs = finetune_in_torch(model, rows[:40], lr)
        judge(f"greatest difference in {len(ours)} steps' losses", abs(ours - theirs).max(), 0.01)
        tuned = loss_of(load_whole(f"{scratch}/full"))
        judge(f"tuned loss {tuned:.4f}, from {ours[0]:.4f}, against PyTorch's", abs(tuned - loss_of(model)), 0.01)

        print("with --lora")
        finetune(folder, rows[:2].repeat(20, 1), f"{scratch}/lora", "--lora", "4", "--lr", str(10 * lr))
        merged, expected = load_whole(f"{scratch}/lora"), load_whole(folder).state_dict()
        adapters = load_file(f"{scratch}/lora/lora/adapters.safetensors")
        for name in [name.removesuffix(".lora_A.weight") for name in adapters if "lora_A" in name]:
            weight = expected[name if name in expected else f"{name}.weight"]
            weight += adapters[f"{name}.lora_B.weight"] @ adapters[f"{name}.lora_A.weight"]
        worst = max((x - expected[name]).abs().max().item() for name, x in merged.state_dict().items())
        judge("greatest difference between the saved weights and the base plus the adapters", worst, 1e-5)
        judge("loss on the batch that was learnt, as a share of the first", loss_of(merged) / ours[0], 0.99)


def small(_):
    """Small random models of every type that finetune takes, as transformers saves them. Downloads nothing."""
    configs = [json.loads((ROOT / f"tests/examples/small_{name}.json").read_text()) for name in ("llamas", "lfm2_moe")]
    for settings in [*configs[0], configs[1]]:
        print(settings["model_type"])
        with tempfile.TemporaryDirectory() as folder:
            model, rows = random_model(settings, folder), torch.randint(50, (40, 30))
            compare_language_model(model, folder, rows[:3], 1e-4)
            compare_finetuning(folder, rows, 1e-3)


def pretrained(args):
    """Downloads SmolLM2-135M and whisper-tiny: outputs, every gradient, and twenty steps of finetune."""
    print(args.llama)
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, ROOT / "examples/finetune/prepare.py", "--model", args.llama]
        texts = sorted((ROOT / "docs").glob("*.md"))
        folder = subprocess.check_output([*command, "--tokens", f"{scratch}/t.npy", *texts], text=True).strip()
        rows = torch.from_numpy(np.load(f"{scratch}/t.npy"))[: 40 * args.length].long().view(40, args.length)
    compare_language_model(load_whole(folder), folder, rows[:2], 1e-3)
    compare_finetuning(folder, rows, 1e-4)

    print(args.whisper)
    folder = snapshot_download(args.whisper, allow_patterns=["*config.json", "model*.safetensors*"])
    encoder = WhisperModel.from_pretrained(folder, dtype=torch.float32).encoder
    seconds = torch.arange(30 * 16000) / 16000
    sound = torch.sin(400 * seconds**2) * torch.sin(5 * seconds) + 0.05 * torch.randn_like(seconds)  # a pulsing chirp
    extract = WhisperFeatureExtractor.from_pretrained(folder)
    mel = extract(sound.numpy(), sampling_rate=16000, return_tensors="pt").input_features
    features = encoder(mel).last_hidden_state
    loss = torch.nn.functional.softplus(features).mean()
    loss.backward()
    gradients = {name: x.grad for name, x in encoder.named_parameters() if "embed_positions" not in name}
    compare(folder, mel, {"output": features, "loss": loss, **gradients}, 1e-3)


def trained(args):
    """The --out of train_lm: it loads whole, and has the validation loss that train_lm recorded."""
    model = load_whole(args.folder)
    text = args.data.read_bytes()
    if b"\0" not in text:  # as train_lm reads it
        text = text.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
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
    add(small)
    command = add(pretrained)
    command.add_argument("--llama", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    command.add_argument("--whisper", default="openai/whisper-tiny")
    command.add_argument("--length", type=int, default=32, help="tokens in a sequence")
    command = add(trained)
    command.add_argument("folder", type=Path)
    command.add_argument("data", type=Path)
    command.add_argument("--length", type=int, default=128)
    args = parser.parse_args()
    torch.manual_seed(0)
    args.check(args)


if __name__ == "__main__":
    main()
