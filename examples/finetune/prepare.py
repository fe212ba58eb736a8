"""Downloads a model and tokenises text for finetune. Needs transformers and numpy.

Prints the model's folder, to give to --model.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer


def fetch(model):
    """The folder of a model, which may be local already."""
    if Path(model).is_dir():
        return model
    patterns = ["*.json", "model*.safetensors", "merges.txt", "tokenizer.model", "*.jinja"]
    return snapshot_download(model, allow_patterns=patterns, ignore_patterns=["*/*"])


def tokenise(folder, texts):
    """One stream, in which each text is followed by the end-of-sequence token."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    return np.concatenate([np.array(tokenizer.encode(text, verbose=False) + end, np.int32) for text in texts])


def read(path):
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        sys.exit(f"{path}: cannot be read as UTF-8 text: {error}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="+", type=Path, metavar="TEXT", help="UTF-8 files")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the Hub, or a folder")
    parser.add_argument("--tokens", default="tokens.npy", type=Path, help="the file to write")
    args = parser.parse_args()
    if args.tokens.suffix != ".npy":
        parser.error("--tokens must end in .npy")
    texts = [read(path) for path in args.texts]
    folder = fetch(args.model)
    tokens = tokenise(folder, texts)
    np.save(args.tokens, tokens)
    print(f"wrote {len(tokens)} tokens to {args.tokens}", file=sys.stderr)
    print(folder)


if __name__ == "__main__":
    main()
