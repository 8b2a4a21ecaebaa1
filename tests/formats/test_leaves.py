import os
import tracemalloc
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file

from paramtree._core.errors import FormatError
from paramtree._core.leaves import regions
from paramtree._formats.leaves import StoredLeaf
from paramtree._formats.open_path import open_path
from paramtree._storage.blobs import Memory
from paramtree._storage.zips import RunningCrc
from tests.formats.support import flip


class Counted(Memory):
    count = 0

    def fill(self, offset, buffer):
        self.count += len(buffer)
        super().fill(offset, buffer)


@given(
    st.lists(st.tuples(st.integers(1, 6), st.sampled_from([0, 1, 2, 7, 50, 3000])), max_size=4),
    st.sampled_from([0, 64, 1 << 23]),
    st.data(),
)
def test_any_strides_give_what_numpy_gives(axes, request_bytes, data):
    base = np.arange(70_000, dtype=np.int32)
    shape, strides = tuple(n for n, _ in axes), [s for _, s in axes]
    blob = Memory("m", b"x" + base.tobytes())
    blob.request_bytes = request_bytes
    index = tuple(data.draw(st.slices(length)) for length in shape)
    expected = np.lib.stride_tricks.as_strided(base, shape, [4 * s for s in strides])
    assert np.array_equal(StoredLeaf(blob, 1, shape, "int32", strides).read(index), expected[index])


def test_a_column_shard_reads_only_its_own_bytes():
    matrix = np.arange(64 * 8192, dtype=np.float32).reshape(64, 8192)
    blob = Counted("m", matrix.tobytes())
    shard = StoredLeaf(blob, 0, matrix.shape, "float32").read((slice(None), slice(1024, 2048)))
    assert np.array_equal(shard, matrix[:, 1024:2048])
    assert blob.count == shard.nbytes


def test_narrow_columns_are_read_in_bounded_memory():
    leaf = StoredLeaf(Memory("m", bytes(64 << 20)), 0, (1 << 18, 64), "float32")
    tracemalloc.start()
    column = leaf.read((slice(None), 3))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < column.nbytes + (10 << 20)


def test_unaligned_data_arrives_aligned_in_scratch_or_in_memory_of_its_own():
    values = np.arange(5000, dtype=np.float32)
    leaf = StoredLeaf(Memory("m", b"xyz" + values.tobytes()), 3, values.shape, "float32")
    scratch, region = np.empty(values.nbytes, np.uint8), regions.whole(values.shape)
    borrowed, own = leaf.fetch(region, scratch), leaf.fetch(region)
    assert np.array_equal(borrowed, values) and np.shares_memory(borrowed, scratch)
    assert np.array_equal(own, values) and own.flags.writeable and own.ctypes.data % 64 == 0


@given(st.lists(st.tuples(st.integers(0, 99), st.integers(1, 40)), max_size=30))
def test_a_crc_is_known_exactly_when_reads_in_any_order_have_covered_everything(reads):
    data, crc, seen = bytes(range(100)), RunningCrc(100), set()
    for start, count in [*reads, (50, 50), (0, 50)]:
        crc.add(start, memoryview(data)[start : start + count])
        seen.update(data[start : start + count])
        assert crc.value == (zlib.crc32(data) if len(seen) == 100 else None)


@pytest.mark.parametrize("damaged", [False, True])
def test_threads_reading_tiles_verify_a_zip_member_together(tmp_path, damaged):
    values = np.arange(1 << 18, dtype=np.int32)
    np.savez(path := tmp_path / "w.npz", w=values)
    if damaged:
        flip(path, values[5000:5004].tobytes())
    with open_path(path) as checkpoint, ThreadPoolExecutor(4) as pool:
        leaf = checkpoint["w"]
        assert not leaf.sequential and leaf.grain is None and checkpoint.origin.checksummed
        tiles = pool.map(leaf.fetch, list(regions.tiles(regions.whole(leaf.shape), 9000))[::-1])
        if damaged:
            with pytest.raises(FormatError, match=r"'w\.npy' fails its CRC-32"):
                list(tiles)
        else:
            assert np.array_equal(np.concatenate(list(tiles)[::-1]), values)


def test_a_compressed_member_is_sequential_and_still_reads_backwards(tmp_path):
    values = np.random.default_rng(0).integers(0, 9, 1 << 20)
    np.savez_compressed(tmp_path / "w.npz", w=values, zeros=np.zeros(1 << 20))
    checkpoint = open_path(tmp_path / "w.npz")
    assert checkpoint["w"].sequential and not checkpoint["zeros"].read().any()
    for part in (slice(900_000, None), slice(5, 9), slice(500_000, 700_000)):
        assert np.array_equal(checkpoint["w"].read(part), values[part])


def test_a_leaf_outlives_its_checkpoint_but_not_a_change_of_its_file(tmp_path):
    save_file({"w": np.ones(3)}, path := tmp_path / "w.safetensors")
    with open_path(path) as checkpoint:
        leaf = checkpoint["w"]
    assert leaf.read().tolist() == [1, 1, 1]
    save_file({"w": np.ones(4)}, path)
    with pytest.raises(FormatError, match="changed after it was opened"):
        leaf.read()


def test_a_file_cut_after_opening_is_an_error(tmp_path):
    save_file({"w": np.ones(3000)}, path := tmp_path / "w.safetensors")
    with open_path(path) as checkpoint, pytest.raises(FormatError, match=r"truncated|changed"):
        os.truncate(path, 1000)
        checkpoint["w"].read()
