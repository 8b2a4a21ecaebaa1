import sys

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import paramtree as pt
from tests.formats.support import bits, read_bits
from tests.storage import servers
from tests.support import normal

W = normal(64, 48)


def write(path, initializers, nodes=(), **options):
    graph = helper.make_graph(list(nodes), "net", [], [], list(initializers))
    onnx.save(helper.make_model(graph), str(path), **options)
    return path


@pytest.mark.parametrize("size", [3, 9001])
@pytest.mark.parametrize("raw", [True, False])
@pytest.mark.parametrize("dtype", ["f4", "f8", "f2", "i1", "i8", "u8", "bool", "c8"])
def test_each_way_to_store_values_reads_as_what_was_saved(tmp_path, dtype, raw, size):
    values = np.abs(9 * normal(size)).astype(dtype)
    kind = helper.np_dtype_to_tensor_dtype(values.dtype)
    tensor = helper.make_tensor("w", kind, [size], values.tobytes() if raw else values, raw)
    path = write(tmp_path / "m.onnx", [tensor, numpy_helper.from_array(W, "after")])
    assert read_bits(path) == {"w": bits(values), "after": bits(W)}
    assert bits(pt.open_checkpoint(path)["w"].read(slice(1, 3))) == bits(values[1:3])


@pytest.mark.parametrize("size", [3, 9001])
@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "int4", "uint4", "int2"])
def test_narrow_types_are_unpacked(tmp_path, dtype, size):
    values = np.clip(2 * normal(size), -2 * (dtype != "uint4"), 1).astype(getattr(ml_dtypes, dtype))
    try:
        tensor = numpy_helper.from_array(values, "w")
    except (RuntimeError, ValueError, KeyError, TypeError):
        pytest.skip(f"This release of onnx does not write {dtype}.")
    assert read_bits(write(tmp_path / "m.onnx", [tensor])) == {"w": bits(values)}


def test_constants_and_the_tensors_of_branches_are_read(tmp_path):
    def branch(values):
        return helper.make_graph([], "branch", [], [], [numpy_helper.from_array(values, "k")])

    nodes = [
        helper.make_node("Constant", [], ["/fc/table"], value=numpy_helper.from_array(W)),
        helper.make_node("Constant", [], ["axes"], value_ints=[0, 2]),
        helper.make_node("Constant", [], ["axes/eps"], value_float=0.5),
        helper.make_node("If", ["c"], [], "if", else_branch=branch(W + 1), then_branch=branch(-W)),
    ]
    expected = {"/fc/table": W, "axes": np.int64([0, 2]), "axes/eps": np.float32(0.5)}
    expected |= {"k": W + 1, "if/then_branch/k": -W}
    loaded = pt.load(write(tmp_path / "m.onnx", [], nodes))
    assert {name: bits(x) for name, x in loaded.items()} == {
        k: bits(x) for k, x in expected.items()
    }


def test_a_constant_keeps_its_name_although_an_earlier_branch_has_it(tmp_path):
    body = helper.make_graph([], "body", [], [], [numpy_helper.from_array(-W, "k")])
    nodes = [
        helper.make_node("Loop", [], ["y"], "loop", body=body),
        helper.make_node("Constant", [], ["k"], value=numpy_helper.from_array(W)),
    ]
    path = write(tmp_path / "m.onnx", [], nodes)
    assert read_bits(path) == {"k": bits(W), "loop/body/k": bits(-W)}


def test_scikit_learns_weights_are_attributes_and_are_compared(tmp_path):
    for name, slope in (("a", 1.0), ("b", 2.0)):
        weights = {"coefficients": [slope, 3.0], "intercepts": [0.5]}
        node = helper.make_node("LinearRegressor", ["x"], ["y"], domain="ai.onnx.ml", **weights)
        write(tmp_path / f"{name}.onnx", [], [node])
    assert pt.load(tmp_path / "b.onnx")["y/coefficients"].tolist() == [2, 3]
    assert not pt.diff(tmp_path / "a.onnx", tmp_path / "b.onnx").equal


def test_a_folder_may_have_data_of_any_name_and_other_precisions_but_no_second_model(tmp_path):
    tensors = [numpy_helper.from_array(W, "w")]
    write(tmp_path / "model.onnx", tensors, save_as_external_data=True, location="weights.bin")
    for name in ("model_fp16.onnx", "model_quantized.onnx"):
        write(tmp_path / name, tensors)
    assert read_bits(tmp_path) == {"w": bits(W)}
    write(tmp_path / "vocoder.onnx", tensors)
    with pytest.raises(pt.FormatError, match=r"weights in 'vocoder\.onnx'"):
        pt.load(tmp_path)


@pytest.mark.parametrize("copy", ["m.safetensors", "m.npz", "m.msgpack", "orbax"])
def test_names_with_slashes_survive_a_conversion(tmp_path, copy):
    names = ["/fc/Constant_output_0", "onnx::MatMul_7", "dense/kernel:0"]
    path = write(tmp_path / "m.onnx", [numpy_helper.from_array(W, name) for name in names])
    pt.convert(path, tmp_path / copy)
    assert read_bits(tmp_path / copy) == dict.fromkeys(names, bits(W))


@pytest.mark.parametrize("one_file", [True, False])
def test_external_data_is_read_and_missed(tmp_path, one_file):
    tensors = [numpy_helper.from_array(W, "a"), numpy_helper.from_array(-W, "b")]
    options = {"save_as_external_data": True, "all_tensors_to_one_file": one_file, "location": "b"}
    write(tmp_path / "model.onnx", tensors, **options)
    assert read_bits(tmp_path) == {"a": bits(W), "b": bits(-W)}
    (tmp_path / "b").write_bytes(b"cut")
    with pytest.raises(pt.FormatError, match="b: the file is truncated"):
        pt.open_checkpoint(tmp_path)
    (tmp_path / "b").unlink()
    with pytest.raises(pt.FormatError, match="b: this file of external data is missing"):
        pt.open_checkpoint(tmp_path)


def external(location):
    tensor = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=W.shape)
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=location)
    return helper.make_model(helper.make_graph([], "net", [], [], [tensor])).SerializeToString()


@pytest.mark.parametrize("location", ["../private", "{}/private", "link", "up/private"])
def test_external_data_must_be_in_the_models_folder(tmp_path, location):
    W.tofile(tmp_path / "private")
    (folder := tmp_path / "model").mkdir()
    (folder / "link").symlink_to(tmp_path / "private")
    (folder / "up").symlink_to(tmp_path)
    (folder / "m.onnx").write_bytes(external(location.format(tmp_path)))
    with pytest.raises(pt.FormatError, match="outside"):
        pt.open_checkpoint(folder / "m.onnx")


def test_a_model_and_its_data_may_both_be_links_into_a_cache(tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    (blobs / "1").write_bytes(external("m.onnx_data"))
    W.tofile(blobs / "2")
    (snapshot := tmp_path / "snapshot").mkdir()
    (snapshot / "m.onnx").symlink_to(blobs / "1")
    (snapshot / "m.onnx_data").symlink_to(blobs / "2")
    assert read_bits(snapshot / "m.onnx") == {"w": bits(W)}


def test_listing_a_remote_model_fetches_no_weights(tmp_path):
    large = normal(1024, 1024)
    write(tmp_path / "m.onnx", [numpy_helper.from_array(large + n, f"w{n}") for n in range(3)])
    with servers.web_server(site := servers.Site(tmp_path)) as url:
        checkpoint = pt.open_checkpoint(f"{url}/m.onnx")
        assert bits(checkpoint["w2"].read(5)) == bits(large[5] + 2)
    assert site.sent < large.nbytes / 10


def test_a_cut_model_is_damaged_and_a_missing_package_is_named(tmp_path, monkeypatch):
    data = write(tmp_path / "m.onnx", [numpy_helper.from_array(W, "w")]).read_bytes()
    for size in (10, 100, len(data) - 50):
        (tmp_path / "cut.onnx").write_bytes(data[:size])
        with pytest.raises(pt.FormatError, match=r"truncated|damaged"):
            pt.open_checkpoint(tmp_path / "cut.onnx")
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(pt.MissingPackageError, match="pip install onnx"):
        pt.open_checkpoint(tmp_path / "m.onnx")


@pytest.mark.models
def test_a_published_model_reads_as_onnx_loads_it():
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    graph = onnx.load(path).graph
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    tensors |= {x.output[0]: x.attribute[0].t for x in graph.node if x.op_type == "Constant"}
    assert read_bits(path) == {name: bits(numpy_helper.to_array(x)) for name, x in tensors.items()}


def test_shapes_and_literals_are_no_parameters_and_codes_count_as_their_weights(tmp_path):
    arrays = {
        "/Constant_output_0": np.array(0.5, "f4"),
        "onnx::Reshape_3": np.array([-1, 4, 12]),
        "a_quantized": np.ones((8, 4), "u1"),
        "a_scale": np.array(0.1, "f4"),
        "a_zero_point": np.array(3, "u1"),
        "b_Q4": np.ones((4, 2, 16), "u1"),
        "b_scales": np.ones(8, "f4"),
    }
    path = write(tmp_path / "m.onnx", map(numpy_helper.from_array, arrays.values(), arrays))
    collections = {row.name: row.collection for row in pt.overview(path).leaves}
    assert [collections[name] for name in list(arrays)[:3]] == ["other", "other", "params"]
    assert pt.overview(path, only="[ab]_.*").unpacked_size == 8 * 4 + 4 * 64
