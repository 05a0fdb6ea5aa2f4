"""A build replaces the last one while other processes load from it."""

import shutil
import threading
from types import SimpleNamespace

import pytest
import torch

from xpunorm._build import driver, paths, toolchain
from xpunorm._cli.main import main


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Returns a function that runs the whole build, with compilers that write that text to every file."""
    monkeypatch.setattr(paths, "IN_PACKAGE", tmp_path / "built")
    monkeypatch.setenv("XPUNORM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(toolchain, "cannot_build", lambda: None)
    monkeypatch.setattr(toolchain, "find", lambda: tmp_path)
    monkeypatch.setattr(driver.launchers, "build", lambda out, host: None)

    def run(text, meanwhile=lambda: None, out=tmp_path / "built"):
        monkeypatch.setattr(driver.images, "build", lambda prefix, out, targets: (out / "image.spv").write_text(text))
        monkeypatch.setattr(driver.executor, "build", lambda out, host: meanwhile())
        driver.build(out, fetch_compiler=False)

    return run


def loaded():
    return (path := paths.find_built("image.spv")) and path.read_text()


def files():
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in paths.IN_PACKAGE.iterdir()}


def test_a_current_build_is_left_alone_and_a_damaged_one_is_mended(build):
    build("first")
    before = files()
    build("first")
    assert files() == before
    paths.find_built("image.spv").write_text("fir")
    assert loaded() is None
    build("first")
    assert loaded() == "first"


def test_the_last_build_serves_until_the_next_is_whole(build):
    seen = []
    build("first")
    build("second", meanwhile=lambda: seen.append(loaded()))
    with pytest.raises(ZeroDivisionError):
        build("third", meanwhile=lambda: 1 / 0)
    assert [*seen, loaded()] == ["first", "second"]


def test_a_reader_never_finds_a_file_missing(build):
    build("even")
    builder = threading.Thread(target=lambda: [build(text) for text in ("odd", "even") * 100])
    builder.start()
    seen = set()
    while builder.is_alive():
        seen.add(loaded())
    assert seen == {"even", "odd"}


def test_a_process_with_the_earlier_sources_keeps_its_build_and_older_ones_go(build, monkeypatch):
    for sources in ("a", "b", "c"):
        monkeypatch.setattr(paths, "fingerprint", lambda sources=sources: sources)
        build(f"from {sources}")
    assert loaded() == "from c" and len(files()) == 3
    monkeypatch.setattr(paths, "fingerprint", lambda: "b")
    assert loaded() == "from b"


def test_what_was_built_on_this_machine_wins_over_the_wheels(build):
    build("from the wheel")
    build("from here", out=paths.in_user_cache())
    assert loaded() == "from here"


def test_line_endings_do_not_change_the_fingerprint(tmp_path, monkeypatch):
    wanted = paths.fingerprint()
    for file in shutil.copytree(paths.sources(), tmp_path / "sources").rglob("*.?pp"):
        file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    monkeypatch.setattr(paths, "sources", lambda: tmp_path / "sources")
    assert paths.fingerprint.__wrapped__() == wanted


@pytest.mark.parametrize(
    ("sub_groups", "has_cuda", "options", "wanted"),
    [
        ([], False, [], {"spv16"}),
        ([(16, 32), (8, 16, 32)], False, [], {"spv8", "spv16"}),
        ([], True, [], {"spv16", "ptx32"}),
        ([], False, ["--all"], {"spv8", "spv16", "ptx32"}),
    ],
)
def test_a_first_build_is_for_this_machines_devices(build, monkeypatch, sub_groups, has_cuda, options, wanted):
    asked = []
    monkeypatch.setattr(driver, "build", lambda out, fetch_compiler, targets: asked.extend(targets))
    monkeypatch.setattr(torch.xpu, "device_count", lambda: len(sub_groups))
    monkeypatch.setattr(torch.xpu, "get_device_properties", lambda at: SimpleNamespace(sub_group_sizes=sub_groups[at]))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_cuda)
    monkeypatch.setattr(torch.version, "hip", None)
    assert main(["build", *options]) == 0 and {target.name for target in asked} == wanted
