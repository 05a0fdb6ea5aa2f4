"""What users stored with a release opens whole, and what they wrote against it still runs.

record_release.py made the files of each folder in data/, with that release's own code.
"""

import base64
import copy
import io
import json
import pickle
import pickletools
import re
import zipfile
from pathlib import Path

import pytest
import release_interface
import release_models
import torch

import xpunorm
from xpunorm._bench import results
from xpunorm._build import paths
from xpunorm._cli.main import main
from xpunorm._runtime import observe
from xpunorm._tables import tuning

RELEASES = [path for path in (Path(__file__).parent / "data").iterdir() if path.is_dir()]
TRACED_OPS = {"traced_norm", "traced_norm_into", "traced_norm_backward", "traced_gemm"}
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def stored(name):
    """Each item of that file in each release, with the input that it was run on."""
    for release in RELEASES:
        document = json.loads((release / name).read_text()) if (release / name).exists() else {}
        for key, item in document.items():
            if isinstance(item, dict):
                item |= {"input": document["input"], "torch": document.get("torch")}
                yield pytest.param(key, item, id=f"{release.name}-{key}")


def assert_gives_what_it_gave(module, item):
    x = torch.tensor(item["input"], requires_grad=item["grad"] is not None)
    with observe.recording() as calls:
        out = module(x)
    torch.testing.assert_close(out, torch.tensor(item["out"]), rtol=1e-5, atol=1e-5)
    if x.requires_grad:
        (grad,) = torch.autograd.grad(out.sin().sum(), x)
        torch.testing.assert_close(grad, torch.tensor(item["grad"]), rtol=1e-4, atol=1e-4)
    assert calls
    return calls


@pytest.mark.parametrize(("name", "item"), stored("pickles.json"))
def test_a_pickle_opens_whole(name, item):
    module = pickle.loads(base64.b64decode(item["file"]))
    assert {key: value.tolist() for key, value in module.state_dict().items()} == item["state"]
    for each in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        calls = assert_gives_what_it_gave(each, item)
        if name == "patched":  # with the backend that was named, the fused add and the gate
            assert {call.explanation.backend for call in calls} == {"torch"}
            assert [sorted(call.tensors.keys() - {"input", "weight"}) for call in calls] == [
                [],
                ["bias", "residual"],
                ["gate"],
            ]


@pytest.mark.parametrize(("name", "item"), stored("pickles.json"))
def test_a_state_dict_loads(name, item):
    module = pickle.loads(base64.b64decode(item["file"]))
    for parameter in module.parameters():
        parameter.data.zero_()
    module.load_state_dict({key: torch.tensor(value) for key, value in item["state"].items()})
    assert_gives_what_it_gave(module, item)


@pytest.mark.parametrize(("name", "item"), stored("programs.json"))
def test_an_exported_program_runs(name, item):
    if torch.__version__ < item["torch"].partition("+")[0]:
        pytest.skip("torch does not load what a later torch saved")
    assert_gives_what_it_gave(torch.export.load(io.BytesIO(base64.b64decode(item["file"]))).module(), item)


@pytest.mark.parametrize(("name", "item"), stored("traces.json"))
def test_a_torchscript_trace_runs(name, item):
    assert_gives_what_it_gave(torch.jit.load(io.BytesIO(base64.b64decode(item["file"]))), item)


def test_the_stored_programs_of_0862dbd_hold_each_of_its_ops():
    release, named = Path(__file__).parent / "data" / "0862dbd", set()
    for item in json.loads((release / "programs.json").read_text()).values():
        if isinstance(item, dict):
            archive = zipfile.ZipFile(io.BytesIO(base64.b64decode(item["file"])))
            text = b"".join(map(archive.read, archive.namelist())).decode("latin-1")
            named |= {name.removesuffix(".default") for name in re.findall(r'"torch.ops.xpunorm.([\w.]+)"', text)}
    assert named == set(re.findall(r"^xpunorm::([a-z][\w.]*)", (release / "schemas.txt").read_text(), re.MULTILINE))


@each_release
def test_a_tuning_file_opens_whole(release):
    raw, entries = json.loads((release / "tuning.json").read_text())["entries"], tuning.read(release / "tuning.json")
    assert [(e.key.device, e.key.op, e.key.width, e.config, e.fuse) for e in entries] == [
        (e["device"], e["op"], e.get("width") or e["in_features"], e["config"], e.get("fuse")) for e in raw
    ]


@each_release
def test_benchmark_results_open_whole(release, tmp_path):
    path, again = release / "results.json", tmp_path / "again.json"
    assert results.read(path) == json.loads(path.read_text())
    assert main(["bench", "--read", str(path), "--output", str(again), "--plot", str(tmp_path / "plot.png")]) == 0
    assert json.loads(again.read_text()) == json.loads(path.read_text())


def test_a_new_pickle_names_nothing_private():
    model = torch.nn.Sequential(release_models.Model(), xpunorm.nn.RMSNorm(8))
    saved = pickle.dumps((model, xpunorm.patch(model), xpunorm.explain(model, torch.ones(8))))
    words = {word for _, word, _ in pickletools.genops(saved) if isinstance(word, str)}
    assert {word for word in words if word.startswith("xpunorm")} == {"xpunorm", "xpunorm.nn", "xpunorm.saved"}


@pytest.mark.parametrize("decomposed", [False, True])
def test_a_new_exported_program_names_nothing_private(decomposed):
    model, x = torch.nn.Sequential(xpunorm.nn.LayerNorm(8), xpunorm.nn.RMSNormLinear(8, 4)), torch.randn(3, 8)
    program, file = torch.export.export(model, (x,)), io.BytesIO()
    torch.export.save(program.run_decompositions() if decomposed else program, file)
    loaded = torch.export.load(io.BytesIO(file.getvalue()))
    ours = {str(node.target).split(".")[1] for node in loaded.graph.nodes if str(node.target).startswith("xpunorm")}
    assert ours and ours <= TRACED_OPS and torch.equal(loaded.module()(x), model(x))


@each_release
def test_each_signature_takes_what_it_did(release):
    now = release_interface.signatures()
    for name, then in json.loads((release / "signatures.json").read_text()).items():
        positional = [each for each in then if each[1] != "KEYWORD_ONLY"]
        assert now[name][: len(positional)] == positional, name
        assert all(each in now[name] for each in then), name
        assert all(each in then or each[2] is not None for each in now[name]), f"{name} requires a new argument"


@each_release
def test_each_op_takes_what_it_did(release):
    """A schema gains only arguments with defaults, at its end."""
    for text in (release / "schemas.txt").read_text().splitlines():
        then = torch._C.parse_schema(text)
        if then.name == "xpunorm::_norm_backward":  # private, and no file that a user could save names it
            continue
        now = getattr(getattr(torch.ops.xpunorm, then.name.partition("::")[2]), then.overload_name or "default")._schema
        assert str(now).startswith(text.partition(") ->")[0]) and str(now).endswith(text.partition(") ->")[2])
        assert all(each.has_default_value() for each in now.arguments[len(then.arguments) :])


@each_release
def test_each_flag_takes_what_it_did(release):
    now = release_interface.flags()
    for flag, (count, choices, default) in json.loads((release / "flags.json").read_text()).items():
        assert (now[flag][0], now[flag][2]) == (count, default), flag
        assert now[flag][1] is None or set(choices) <= set(now[flag][1]), flag


def test_each_environment_variable_of_6525e32_does_what_it_did(monkeypatch, tmp_path, fresh_plans):
    for variable, value in {
        "XDG_CONFIG_HOME": tmp_path,
        "XDG_CACHE_HOME": tmp_path,
        "XPUNORM_BACKEND": "torch",
    }.items():
        monkeypatch.setenv(variable, str(value))
    monkeypatch.delenv("XPUNORM_CACHE", raising=False)
    assert xpunorm.explain(xpunorm.rms_norm, torch.ones(2, 8), (8,)) == ("torch", "torch_forward", "asked for by name")
    assert (tuning.user_path(), paths.user_cache()) == (tmp_path / "xpunorm" / "tuning.json", tmp_path / "xpunorm")
    monkeypatch.setenv("XPUNORM_TUNING", str(tmp_path / "mine.json"))
    monkeypatch.setenv("XPUNORM_CACHE", str(tmp_path / "builds"))
    assert (tuning.user_path(), paths.user_cache()) == (tmp_path / "mine.json", tmp_path.resolve() / "builds")
