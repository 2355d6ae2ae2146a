import errno

import pytest

from lowtide._native import C


@pytest.mark.parametrize("exists", [False, True])
def test_a_write_goes_through_links(tmp_path, exists):
    (tmp_path / "folder").mkdir()
    target, inner, outer = tmp_path / "folder/plan", tmp_path / "folder/inner", tmp_path / "outer"
    if exists:
        target.write_text("old")
    inner.symlink_to("plan")
    outer.symlink_to("folder/inner")
    C.write_atomically(outer, "né")
    assert outer.is_symlink() and inner.is_symlink()
    assert target.read_bytes() == "né".encode()
    assert len(list(tmp_path.rglob("*"))) == 4


def test_a_write_keeps_the_permissions(tmp_path):
    path = tmp_path / "plan"
    path.write_text("old")
    path.chmod(0o640)
    C.write_atomically(str(path), "new")
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("new", 0o640)


def test_a_failed_write_names_the_given_path_and_leaves_nothing(tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    for name, code in (("loop", errno.ELOOP), ("absent/plan", errno.ENOENT), ("", errno.EISDIR)):
        with pytest.raises(OSError) as raised:
            C.write_atomically(tmp_path / name, "text")
        assert (raised.value.errno, raised.value.filename) == (code, str(tmp_path / name))
    assert [path.name for path in tmp_path.iterdir()] == ["loop"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_text_is_read_in_any_unicode_encoding(encoding, mark):
    for text in ("", "7", '["é", "日本", "\U0001f30a"]'):
        assert C.decode_text((mark + text).encode(encoding)) == text


def test_other_bytes_are_refused():
    with pytest.raises(ValueError, match="not UTF-8 text"):
        C.decode_text("café".encode("latin-1"))
