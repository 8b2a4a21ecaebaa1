"""HDF5 files as h5py writes them, Keras's as Keras does, and the errors for TensorFlow's."""

import os
import sys
import zipfile

import h5py
import numpy as np
import pytest

import paramtree as pt
from tests.formats.support import bits, flip, read_bits
from tests.storage import servers
from tests.support import normal

W = normal(64, 48)


@pytest.mark.parametrize("options", [{}, {"libver": "latest"}, {"userblock_size": 512}])
def test_any_layout_of_an_array_is_read(tmp_path, options):
    with h5py.File(tmp_path / "w.h5", "w", **options) as file:
        file["a/plain"], file["big"], file["flags"] = W, W.astype(">f4"), W > 0
        file["step"], file["none"], file["note"] = 3, W[:0], "text"
        file.create_dataset("zipped", data=W.astype(">f4"), chunks=(16, 16), compression="gzip")
        file.create_dataset("unwritten", (2,), "f4", fillvalue=7)
        file["alias"] = h5py.SoftLink("/a")
    expected = {"a/plain": W, "big": W, "flags": W > 0, "step": 3, "none": W[:0], "zipped": W}
    expected["unwritten"] = np.float32([7, 7])
    assert read_bits(tmp_path / "w.h5") == {name: bits(x) for name, x in expected.items()}
    with pt.open_checkpoint(tmp_path / "w.h5") as checkpoint:
        assert (checkpoint.origin.format, checkpoint.strings) == ("hdf5", {"note": "text"})
        assert bits(checkpoint["zipped"].read((slice(10, 40), 3))) == bits(W[10:40, 3])


@pytest.mark.parametrize("way", ["link", "storage", "virtual"])
def test_another_file_is_never_followed(tmp_path, way):
    with h5py.File(private := str(tmp_path / "private.h5"), "w") as file:
        file["w"] = W
    with h5py.File(tmp_path / "w.h5", "w") as file:
        if way == "link":
            file["w"] = h5py.ExternalLink(private, "w")
        elif way == "storage":
            file.create_dataset("w", (8,), "u1", external=[(private, 0, 8)])
        else:
            layout = h5py.VirtualLayout(W.shape, W.dtype)
            layout[:] = h5py.VirtualSource(private, "w", W.shape)
            file.create_virtual_dataset("w", layout)
    with pytest.raises(pt.FormatError, match="'w' points to another file"):
        pt.open_checkpoint(tmp_path / "w.h5")


def test_listing_a_remote_file_fetches_no_weights(tmp_path):
    large = normal(1024, 1024)
    with h5py.File(tmp_path / "w.h5", "w") as file:
        file.update({f"{n}/w": large + n for n in range(3)})
    with servers.web_server(site := servers.Site(tmp_path)) as url:
        assert bits(pt.open_checkpoint(f"{url}/w.h5")["2/w"].read(5)) == bits(large[5] + 2)
    assert site.sent < large.nbytes / 10


def test_a_cut_file_is_damaged_and_a_missing_package_is_named(tmp_path, monkeypatch):
    with h5py.File(path := tmp_path / "w.h5", "w") as file:
        file["w"] = W
    os.truncate(path, path.stat().st_size - 9)
    with pytest.raises(pt.FormatError, match="truncated"):
        pt.open_checkpoint(path)
    for module in ("keras", "hdf5"):
        monkeypatch.delitem(sys.modules, f"paramtree._formats.files.{module}")
        monkeypatch.delattr(f"paramtree._formats.files.{module}")
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(pt.MissingPackageError, match="pip install h5py"):
        pt.open_checkpoint(path)


@pytest.fixture(scope="module")
def keras():
    os.environ.setdefault("KERAS_BACKEND", "jax")
    return pytest.importorskip("keras")


@pytest.fixture(scope="module")
def model(keras):
    layers, x = keras.layers, keras.Input((4,), dtype="int32")
    block = [layers.Conv1D(6, 1, name="conv"), layers.BatchNormalization(name="norm")]
    y = keras.Sequential(block, name="block")(layers.Embedding(9, 6, name="tokens")(x))
    y = layers.MultiHeadAttention(2, 3, name="attention")(y, y)
    y = layers.Dropout(0.1)(layers.LayerNormalization(name="scale")(y))
    y = layers.Dense(3, use_bias=False, name="head")(layers.GRU(5, name="memory")(y))
    model = keras.Model(x, y)
    model.set_weights([normal(*w.shape, seed=n) for n, w in enumerate(model.weights)])
    model.compile("adam", "mse")
    model.optimizer.build(model.trainable_variables)
    return model


def weights_of(model):
    return {weight.path: bits(weight.numpy()) for weight in model.weights}


def stored_weights(path):
    return {name: x for name, x in read_bits(path).items() if not name.startswith("optimizer/")}


@pytest.mark.parametrize("name", ["m.keras", "m.weights.h5", "m.h5", "unpacked"])
def test_weights_have_the_names_that_keras_gives_them(tmp_path, model, name):
    if name.endswith(".weights.h5"):
        model.save_weights(tmp_path / name)
    else:
        model.save(str(tmp_path / name), **({"zipped": False} if name == "unpacked" else {}))
    assert stored_weights(tmp_path / name) == weights_of(model)
    assert any(name.startswith("optimizer/") for name in read_bits(tmp_path / name))


def test_shards_open_whole_and_not_alone(tmp_path, model):
    model.save_weights(tmp_path / "net.weights.json", max_shard_size=1e-6)
    assert stored_weights(tmp_path) == weights_of(model)
    with pytest.raises(pt.FormatError, match="only part of a checkpoint"):
        pt.open_checkpoint(tmp_path / "net_00001.weights.h5")


def test_an_older_archive_has_its_layers_names_only_in_its_configuration(tmp_path, keras):
    layers = [keras.layers.Dense(2, name="a"), keras.layers.BatchNormalization(scale=False)]
    model = keras.Sequential([keras.Input((3,)), *layers, keras.layers.Dense(1, name="b")])
    model.save(str(tmp_path / "old"), zipped=False)
    with h5py.File(tmp_path / "old/model.weights.h5", "a") as file:
        file.visititems(lambda _, node: node.attrs.clear())
    with zipfile.ZipFile(tmp_path / "m.keras", "w") as archive:
        for file in ("metadata.json", "config.json", "model.weights.h5"):
            archive.write(tmp_path / "old" / file, file)
    expected = {name.partition("/")[2]: x for name, x in weights_of(model).items()}
    assert read_bits(tmp_path / "m.keras") == expected
    flip(tmp_path / "m.keras", model.weights[0].numpy().tobytes())
    assert "CRC-32" in str(pt.check(tmp_path / "m.keras"))


def test_a_custom_layer_keeps_its_positions_and_bfloat16_its_type(tmp_path, keras):
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.shift, self.gain = (self.add_weight((2,), "random_normal") for _ in range(2))
            self.blocks = [keras.layers.Dense(2, name=name, dtype="bfloat16") for name in "ab"]

        def call(self, x):
            return self.blocks[1](self.blocks[0](x * self.gain + self.shift))

    (net := Net())(np.ones((1, 2), "f"))
    net.save_weights(tmp_path / "m.weights.h5")
    names = ["0", "1", "a/kernel", "a/bias", "b/kernel", "b/bias"]
    values = [bits(np.asarray(weight.value)) for weight in net.weights]
    assert read_bits(tmp_path / "m.weights.h5") == dict(zip(names, values, strict=True))


@pytest.mark.parametrize(
    ("files", "path", "what", "call"),
    [
        ("w.ckpt.index w.ckpt.data-00000-of-00001", "w.ckpt", "checkpoint", "w.ckpt')"),
        ("w.data-00000-of-00001", "w.data-00000-of-00001", "checkpoint", "/w')"),
        ("checkpoint ckpt-9.index ckpt-10.index", "", "checkpoint", "ckpt-10')"),
        ("saved_model.pb fingerprint.pb", "", "SavedModel", "variables/variables')"),
        ("m.tflite", "m.tflite", "TFLite", "m.tflite')"),
    ],
)
def test_tensorflows_files_are_named_with_code_that_converts_them(
    tmp_path, files, path, what, call
):
    for name in files.split():
        (tmp_path / name).write_bytes(b"data")
    with pytest.raises(pt.FormatError, match=f"it is a .*{what}") as raised:
        pt.open_checkpoint(tmp_path / path)
    code = str(raised.value).partition("\n\n")[2]
    assert call in code
    compile(code, "pasted", "exec")
