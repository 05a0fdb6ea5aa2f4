"""The adapters where their hosts are missing or too old. `make matrix` tests them in the real ones."""

import sys
from types import ModuleType

import pytest

import xpunorm
from xpunorm._integrations import vllm


@pytest.mark.parametrize("ops", [None, ModuleType("ops")], ids=["no IR", "other ops"])
def test_a_vllm_without_the_ops_gets_one_line(ops, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "vllm.ir.ops", ops)
    vllm.register()
    (line,) = caplog.text.splitlines()
    assert "xpunorm cannot serve this vLLM" in line


def test_registering_without_comfy_kitchen_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "comfy_kitchen", None)
    with pytest.raises(ImportError, match="needs the package comfy-kitchen"):
        xpunorm.comfy.register()
