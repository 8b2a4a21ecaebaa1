"""Writers need no more of a destination than its interface promises."""

import contextlib
import io
import tempfile

import pytest

from paramtree._core.errors import FormatError
from paramtree._formats import write
from paramtree._storage.destination import Destination
from tests.formats.support import bits, read_bits
from tests.formats.test_writers import FORMATS, ONES, checkpoint, restore

TREE = {"a": {"b": ONES}, "c": 2 * ONES, "note": "text"}
EXPECTED = {"a/b": bits(ONES), "c": bits(2 * ONES)}


class Upload(io.RawIOBase):
    """A stream that can neither seek nor tell."""

    def __init__(self):
        self.data = bytearray()

    def writable(self):
        return True

    def write(self, data):
        self.data += data
        return len(data)


class Bucket(Destination):
    """Like an object store: nothing is renamed, and each file appears whole when it is closed."""

    def __init__(self, path, uploaded=lambda: None):
        self.path, self.uploaded = path, uploaded

    @property
    def name(self):
        return self.path.name

    def staged(self, folder_format, *, folder, overwrite):
        return contextlib.nullcontext(self)

    def __truediv__(self, name):
        return Bucket(self.path / name, self.uploaded)

    @contextlib.contextmanager
    def create(self):
        yield (upload := Upload())
        self.path.write_bytes(upload.data)
        self.uploaded()

    def kvstore(self):
        return {"driver": "file", "path": f"{self.path}/"}

    def temporary_file(self):
        return tempfile.TemporaryFile()


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_is_written_without_seeking_or_renaming(format, monkeypatch, tmp_path):
    monkeypatch.setattr(write, "destination_for", lambda _: Bucket(tmp_path / "out"))
    write.write("bucket", checkpoint(TREE), format=format)
    assert bits(restore(tmp_path / "out", format)["c"]) == EXPECTED["c"]
    assert read_bits(tmp_path / "out") == EXPECTED


def test_a_folder_written_in_place_opens_only_once_it_is_whole(monkeypatch, tmp_path):
    seen = []

    def look():
        try:
            seen.append(read_bits(tmp_path / "out"))
        except FormatError:
            seen.append(None)

    monkeypatch.setattr(write, "destination_for", lambda _: Bucket(tmp_path / "out", look))
    write.write("bucket", checkpoint(TREE))
    assert seen == [None, None, EXPECTED, EXPECTED]
