"""The small models of tests/examples/, from transformers: each Llama-family config, and then the Whisper encoder."""
import json
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

import cases

EXAMPLES = Path(__file__).parents[1] / "examples"
LLAMAS = json.loads((EXAMPLES / "small_llamas.json").read_text())


def call(case, model, inputs):
    trained = sorted(item for item in model.double().named_parameters() if item[1].requires_grad)
    return torch.func.functional_call(model, {name: case.leaf(name, *x.shape) / 4 for name, x in trained}, inputs)


def run(case):
    if case.seed == len(LLAMAS):
        config = AutoConfig.for_model(**json.loads((EXAMPLES / "small_whisper.json").read_text()))
        return call(case, AutoModel.from_config(config).encoder, case.constant("mel", 2, 5, 18)).last_hidden_state * 100
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**LLAMAS[case.seed], use_cache=False))
    tokens = torch.tensor(case.option("tokens", [7] + [case.random.randrange(50) for _ in range(39)]))
    return call(case, model, tokens.view(2, 20)).logits * 100


cases.write("transformer_models", len(LLAMAS) + 1, run)
