"""Shows that pullback reads what NumPy and safetensors write, and that they read what it writes.

Usage: python tests/reference/files.py    (needs numpy, torch, safetensors and huggingface_hub)

Each file that Python writes goes through copy_file.cpp, and Python compares the copy with what it wrote.
"""

import itertools
import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import save_torch_state_dict
from safetensors import safe_open
from safetensors.torch import load_file, save_file

SHAPES = [(), (0,), (7,), (3, 0, 2), (2, 3, 4), (1,) * 8, (301, 257)]
NATIVE = ["float16", "float32", "float64", "int32", "int64", "bool"]
WIDENED = ["int8", "int16", "uint8", "uint16", "uint32", "uint64"]
random = np.random.default_rng(0)


def build_copier():
    setup = Path(__file__).resolve().parents[2] / "scripts/setup.sh"
    script = 'source "$0" && build copy_file && echo "$build_dir/bin/copy_file"'
    return subprocess.check_output(["bash", "-c", script, setup], text=True).strip()


def values(name, shape):
    """Any bit pattern, NaN included, short of the uint64 values that int64 cannot hold."""
    if name == "bool":
        return np.asarray(random.random(shape) < 0.5)
    array = np.frombuffer(random.bytes(np.dtype(name).itemsize * int(np.prod(shape))), name).reshape(shape)
    return np.array(array >> 1 if name == "uint64" else array)


def check_npy(copy, folder):
    cases = list(itertools.product(NATIVE + WIDENED, SHAPES, "CF", "<>", [(1, 0), (2, 0), (3, 0)]))
    for name, shape, order, byte_order, version in cases:
        array = values(name, shape)
        with open(folder / "in.npy", "wb") as file:
            stored = array.astype(array.dtype.newbyteorder(byte_order), order=order)
            np.lib.format.write_array(file, stored, version)
        copy(folder / "in.npy", folder / "out.npy")
        actual, expected = np.load(folder / "out.npy"), array.astype(name if name in NATIVE else "int64")
        same = (actual.dtype, actual.shape, actual.tobytes()) == (expected.dtype, shape, expected.tobytes())
        assert same and np.isfortran(actual) == np.isfortran(stored), (name, shape, order, byte_order, version)
    print(f"npy: {len(cases)} arrays come back with the same bits")


def assert_same_tensors(actual, written):
    assert actual.keys() == written.keys()
    for key, tensor in written.items():
        expected = tensor.long() if key.split()[0] in WIDENED else tensor
        assert (actual[key].dtype, actual[key].shape) == (expected.dtype, expected.shape), key
        if expected.numel():
            assert torch.equal(actual[key].flatten().view(torch.uint8), expected.flatten().view(torch.uint8)), key


def check_safetensors(copy, folder):
    tensors = {f"{name} {shape}": torch.from_numpy(values(name, shape)) for name in NATIVE + WIDENED for shape in SHAPES}
    tensors |= {f"bfloat16 {shape}": torch.from_numpy(values("int16", shape)).view(torch.bfloat16) for shape in SHAPES}
    metadata = {"format": "pt", 'odd "key"': "line\nbreak, \\ and 名"}
    save_file(tensors, folder / "in.safetensors", metadata)
    copy(folder / "in.safetensors", folder / "out.safetensors")
    assert_same_tensors(load_file(folder / "out.safetensors"), tensors)
    assert safe_open(folder / "out.safetensors", "pt").metadata() == metadata
    print(f"safetensors: {len(tensors)} tensors and the metadata come back with the same bits")

    tensors = {key: tensor for key, tensor in tensors.items() if key.split()[0] in NATIVE and tensor.numel()}
    (folder / "theirs").mkdir()
    save_torch_state_dict(tensors, folder / "theirs", max_shard_size=500_000)
    copy(folder / "theirs", f"{folder}/ours/", "300000")
    theirs, ours = (json.loads((folder / side / "model.safetensors.index.json").read_text()) for side in ["theirs", "ours"])
    assert ours["metadata"]["total_size"] == theirs["metadata"]["total_size"]
    shards = {shard: load_file(folder / "ours" / shard) for shard in ours["weight_map"].values()}
    assert_same_tensors({key: shards[shard][key] for key, shard in ours["weight_map"].items()}, tensors)
    print(f"shards: {len(set(theirs['weight_map'].values()))} read and {len(shards)} written, with the same bits")


def main():
    copier = build_copier()
    with tempfile.TemporaryDirectory() as folder:
        for check in [check_npy, check_safetensors]:
            check(lambda *arguments: subprocess.run([copier, *arguments], check=True), Path(folder))


if __name__ == "__main__":
    main()
