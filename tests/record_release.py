"""Writes what a release stores for its users into a folder of data/, for test_releases.py to open.

PYTHONPATH=<a built checkout of the release> python tests/record_release.py tests/data/<its commit>
"""

import base64
import io
import json
import pickle
import sys
import zipfile
from pathlib import Path

import release_interface
import release_models
import release_programs
import torch

import xpunorm
from xpunorm import ipex, nn
from xpunorm._cli.main import main
from xpunorm._tables import tuning


class EveryOp(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.first, self.last = nn.LayerNorm(8), nn.RMSNormLinear(8, 8, True), nn.LinearRMSNorm(8, 8)

    def forward(self, x):
        out, total = self.last(self.first(self.norm(x)), x)
        out, total = xpunorm.add_rms_norm(out, total, self.norm.weight, input_bias=self.norm.bias, rounding="llama")
        return xpunorm.gated_rms_norm(out, total, group_size=4)


class Inference(torch.nn.Module):
    def forward(self, x):
        out, total = xpunorm.add_layer_norm(x * 2, x.flip(0), inplace=True)
        data, scale, amax, _ = xpunorm.rms_norm_quant(out, dtype=torch.int8)
        return data * scale + amax + total


def randomised(module):
    for parameter in module.parameters():
        parameter.data += torch.randn_like(parameter) / 4
    return module


def as_text(saved):
    return base64.b64encode(saved).decode()


def outcome(module, x):
    """The result, and the input's gradient if there is one."""
    x = x.clone().requires_grad_(any(True for _ in module.parameters()))
    out = module(x)
    return {
        "out": out.tolist(),
        "grad": torch.autograd.grad(out.sin().sum(), x)[0].tolist() if x.requires_grad else None,
    }


def pickles(x):
    xpunorm.patch(patched := release_models.Model(), backend="torch")
    modules = {
        "patched": patched,
        "nn.RMSNorm": nn.RMSNorm(8, bias=True, weight_offset=1.0, rounding="llama", group_size=4),
        "nn.LayerNorm": nn.LayerNorm((3, 8), memory_efficient=True),
        "nn.RMSNormLinear": nn.RMSNormLinear(8, 4, True, 1e-3, fuse=False),
        "nn.LinearRMSNorm": nn.LinearRMSNorm(8, 4, weight_offset=1.0),
        "modulated": nn.RMSNorm(8, modulation_offset=0.5),
        "ipex.RMSNorm": ipex.RMSNorm(8),
        "ipex.FastLayerNorm": ipex.FastLayerNorm(8, 1e-3, torch.nn.Parameter(torch.ones(8))),
    }
    for name, module in modules.items():
        state = {key: value.tolist() for key, value in randomised(module).state_dict().items()}
        yield name, {"file": as_text(pickle.dumps(module)), "state": state, **outcome(module, x)}


def compressed(archive):
    """The same zip archive, deflated, and without TorchScript's source maps, which hold this machine's paths."""
    with zipfile.ZipFile(archive) as source, zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as copy:
        for name in source.namelist():
            if not name.endswith(".debug_pkl"):
                copy.writestr(name, source.read(name))
    return file.getvalue()


def modules_to_trace():
    return {
        "EveryOp": randomised(EveryOp()),
        "Inference": Inference(),
        "steps": release_programs.Joined(release_programs.steps, trains=True),
        "inference steps": release_programs.Joined(release_programs.inference_steps),
    }


def programs(x):
    more = {
        "public ops": release_programs.Joined(release_programs.public_ops),
        "backward": release_programs.with_its_backward(x),
    }
    for name, module in (modules_to_trace() | more).items():
        program = torch.export.export(module, (x,))
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # which holds this machine's paths
        torch.export.save(program, file := io.BytesIO())
        yield name, {"file": as_text(compressed(file)), **outcome(module, x)}


def traces(x):
    for name, module in modules_to_trace().items():
        if "inference" not in name.lower():  # TorchScript cannot trace an op that returns nothing
            torch.jit.save(torch.jit.trace(module, (x,)), file := io.BytesIO())
            yield name, {"file": as_text(compressed(file)), **outcome(module, x)}


def write(path, document):
    lines = ",\n".join(f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in document.items())
    path.write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir(parents=True)
    torch.manual_seed(0)
    x = torch.randn(3, 8)
    write(folder / "pickles.json", {"input": x.tolist(), **dict(pickles(x))})
    write(folder / "programs.json", {"input": x.tolist(), "torch": torch.__version__, **dict(programs(x))})
    write(folder / "traces.json", {"input": x.tolist(), "torch": torch.__version__, **dict(traces(x))})
    write(folder / "signatures.json", release_interface.signatures())
    write(folder / "flags.json", release_interface.flags())
    (folder / "schemas.txt").write_text("".join(f"{schema}\n" for schema in release_interface.schemas()))
    shapes = ["--device", "cpu", "--shape", "8x64", "3x128x32", "--weights", "plain", "int4", "--glu", "--op"]
    shapes += ["rms_norm", "qk_norm_rope", "glu", "rms_norm_linear", "add_rms_norm_linear", "linear_rms_norm"]
    assert main(["tune", *shapes, "--output", str(folder / "tuning.json")]) == 0
    for table in Path(tuning.__file__).with_name("shipped").glob("*.json"):  # what its tuner wrote on GPUs
        tuning.merge(folder / "tuning.json", json.loads(table.read_text())["entries"][::7])
    (folder / ".tuning.json.lock").unlink(missing_ok=True)
    bench = ["bench", *shapes, "--no-compile", "--suite", "memory", "--commit", folder.name]
    assert main([*bench, "--output", str(folder / "results.json")]) == 0
