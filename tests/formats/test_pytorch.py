import pickle
import zipfile

import numpy as np
import pytest

from paramtree._core.errors import FormatError
from paramtree._formats.open_path import open_path
from tests.formats.support import bits, flip, problems, read_bits

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


def plain_pickle(tree, path):
    path.write_bytes(pickle.dumps(tree))


def legacy(tree, path):
    torch.save(tree, path, _use_new_zipfile_serialization=False)


savers = pytest.mark.parametrize("save", [torch.save, legacy, plain_pickle])


def expected(tensors):
    return {name: bits(tensor.numpy(force=True)) for name, tensor in tensors.items()}


def model():
    torch.manual_seed(0)
    norm = torch.nn.BatchNorm1d(3)
    norm.register_buffer("cache", torch.ones(2), persistent=False)
    return torch.nn.Sequential(torch.nn.Linear(2, 3, bias=False), torch.nn.Sequential(norm))


def rezip(path, edit=lambda name, data: data, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as archive:
        members = {name: edit(name, archive.read(name)) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, data in members.items():
            if data is not None:
                archive.writestr(name, data)


@savers
def test_views_have_the_values_that_torch_gives_them(tmp_path, save):
    base, waves = torch.arange(60.0).reshape(3, 4, 5), torch.tensor([1 + 2j, 3 - 4j])
    views = {
        "permuted": base.permute(2, 0, 1),
        "stepped": base[1:, ::2, 1::3],
        "expanded": base[0, 0].expand(7, 5),
        "windows": base.flatten().unfold(0, 8, 3),
        "element": base[2, 3, 4],
        "empty": base[:0],
        "conjugate": waves.conj(),
        "negated": base._neg_view(),
        "parameter": torch.nn.Parameter(base + 1),
    }
    save(views, tmp_path / "w.pt")
    assert read_bits(tmp_path / "w.pt") == expected(views)


@savers
def test_a_whole_module_has_the_names_of_its_state_dict(tmp_path, save):
    save(model(), tmp_path / "w.pt")
    assert read_bits(tmp_path / "w.pt") == expected(model().state_dict())


def test_a_scripted_module_gives_its_weights_and_nothing_else(tmp_path):
    module = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
    torch.jit.script(module).save(tmp_path / "w.pt")
    state = {name.replace(".", "/"): tensor for name, tensor in module.state_dict().items()}
    assert read_bits(tmp_path / "w.pt") == expected(state)


def test_a_frozen_module_gives_the_constants_that_its_weights_became(tmp_path):
    module = torch.nn.Linear(2, 3).eval()
    torch.jit.freeze(torch.jit.script(module)).save(tmp_path / "w.pt")
    assert {*read_bits(tmp_path / "w.pt").values()} == {*expected(module.state_dict()).values()}


def test_a_traced_module_gives_the_tensors_that_it_closed_over(tmp_path):
    table, module = torch.arange(3.0), torch.nn.Linear(2, 3)
    module.register_forward_hook(lambda _, x, y: y + table)
    torch.jit.trace(module, torch.ones(2)).save(tmp_path / "w.pt")
    assert read_bits(tmp_path / "w.pt") == expected({**module.state_dict(), "constants/0": table})


def test_pairs_of_four_bit_floats_read_as_they_do_from_safetensors(tmp_path):
    from safetensors.torch import save_file

    pairs = torch.tensor([[0x21, 0x43], [0xF7, 0x65]], dtype=torch.uint8)
    pairs = pairs.view(torch.float4_e2m1fn_x2)
    save_file({"w": pairs}, tmp_path / "w.safetensors")
    torch.save({"w": pairs, "column": pairs.T[1]}, tmp_path / "w.pt")
    assert read_bits(tmp_path / "w.pt")["w"] == read_bits(tmp_path / "w.safetensors")["w"]
    checkpoint = open_path(tmp_path / "w.pt")
    assert checkpoint["column"].read().astype(float).tolist() == [1.5, 2, 3, 4]
    assert checkpoint["w"].read((1, slice(1, 3))).astype(float).tolist() == [-6, 3]


def test_only_the_same_view_of_the_same_storage_is_a_tie(tmp_path):
    w = torch.ones(3, 3)
    torch.save({"a": w, "b": w.detach(), "t": w.T, "copy": w.clone()}, tmp_path / "w.pt")
    a, b, t, copy = (leaf.identity for leaf in open_path(tmp_path / "w.pt").values())
    assert a == b and len({a, t, copy, None}) == 4


def test_quantized_tensors_read_as_torch_dequantizes_them(tmp_path):
    w = torch.linspace(-1, 1, 12).reshape(3, 4)
    scales, zeros = torch.tensor([0.1, 0.2, 0.3, 0.05]), torch.tensor([0, 1, -2, 3])
    tensors = {
        "tensor": torch.quantize_per_tensor(w, 0.1, 12, torch.quint8),
        "channel": torch.quantize_per_channel(w, scales, zeros, 1, torch.qint8),
    }
    torch.save(tensors, tmp_path / "w.pt")
    for name, leaf in open_path(tmp_path / "w.pt").items():
        part = (slice(1, 3), slice(1, 4))
        np.testing.assert_allclose(leaf.read(part), tensors[name].dequantize()[part], rtol=1e-6)


def test_a_sparse_tensor_gives_its_parts_and_a_meta_tensor_only_its_shape(tmp_path):
    tree = {"sparse": torch.eye(2).to_sparse(), "meta": torch.empty(2, 5, device="meta")}
    torch.save(tree, tmp_path / "w.pt")
    checkpoint = open_path(tmp_path / "w.pt")
    assert checkpoint["sparse/indices"].read().tolist() == [[0, 1], [0, 1]]
    assert checkpoint["meta"].shape == (2, 5)
    with pytest.raises(FormatError, match="meta device"):
        checkpoint["meta"].read()


def test_a_bare_tensor_and_one_with_attributes_are_read(tmp_path):
    (w := torch.ones(2)).note = "x"
    torch.save(w, tmp_path / "w.pt")
    assert read_bits(tmp_path / "w.pt") == expected({"array": w})


def test_a_deflated_or_big_endian_archive_is_read(tmp_path):
    def swap(name, data):
        if name.endswith("/data/0"):
            return np.frombuffer(data, "<f4").byteswap().tobytes()
        return b"big" if name.endswith("/byteorder") else data

    tree = {"w": torch.arange(12.0).reshape(3, 4).T}
    torch.save(tree, path := tmp_path / "w.pt")
    rezip(path, swap, zipfile.ZIP_DEFLATED)
    assert read_bits(path) == expected(tree) == expected(torch.load(path))


def test_a_flipped_bit_fails_the_checksum_that_torch_ignores(tmp_path):
    torch.save({"w": (w := torch.arange(100.0))}, path := tmp_path / "w.pt")
    flip(path, w.numpy().tobytes())
    with pytest.raises(FormatError, match="CRC-32"):
        read_bits(path)
    assert len(problems(path)[1]) == 1


def test_the_audit_verifies_the_part_of_a_storage_that_no_tensor_covers(tmp_path):
    torch.save({"w": (w := torch.arange(100.0))[:3]}, path := tmp_path / "w.pt")
    flip(path, w.numpy().tobytes())
    read, (finding,) = problems(path)
    assert read == ["w"] and "CRC-32" in finding


def test_a_file_saved_without_checksums_says_so(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"w": torch.ones(50)}, path := tmp_path / "w.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert not open_path(path).origin.checksummed and problems(path) == (["w"], [])


def test_a_lost_storage_costs_only_its_tensor(tmp_path):
    torch.save({"a": torch.ones(2), "b": torch.ones(2)}, path := tmp_path / "w.pt")
    rezip(path, lambda name, data: None if name.endswith("data/0") else data)
    with pytest.raises(FormatError, match="data/0' is missing"):
        open_path(path)
    assert problems(path)[0] == ["b"]
