import json
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import cases


def run(case):
    """The loss of a small model, scaled so that every gradient has a norm above 1."""
    settings = json.loads((Path(__file__).parents[1] / "examples/small_lfm2_moe.json").read_text())
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings, use_cache=False), experts_implementation="eager").double()
    tensors = {name: case.leaf(name, *x.shape) / 4 for name, x in sorted(model.named_parameters())}
    tensors |= {name: case.constant(name, *x.shape) / 4 for name, x in model.named_buffers() if "expert_bias" in name}
    tokens = torch.tensor(case.option("tokens", [7] + [case.random.randrange(256) for _ in range(41)])).view(2, 21)
    logits = torch.func.functional_call(model, tensors, tokens[:, :-1]).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), reduction="sum") * 100


cases.write("lfm2_moe", 1, run)
