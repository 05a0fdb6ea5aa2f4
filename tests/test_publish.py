"""A build replaces the last one while other processes load from it."""

import threading

import pytest

from xpunorm._build import driver, paths, toolchain


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Returns a function that runs the whole build, with compilers that write that text to every file."""
    monkeypatch.setattr(paths, "IN_PACKAGE", tmp_path / "built")
    monkeypatch.setenv("XPUNORM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(toolchain, "unsupported_host", lambda: None)
    monkeypatch.setattr(toolchain, "find", lambda: tmp_path)
    monkeypatch.setattr(driver.launchers, "build", lambda out: None)

    def run(text, meanwhile=lambda: None):
        monkeypatch.setattr(driver.images, "build", lambda prefix, out: (out / "image.spv").write_text(text))
        monkeypatch.setattr(driver.executor, "build", lambda out: meanwhile())
        driver.build(paths.IN_PACKAGE, fetch_compiler=False)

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
