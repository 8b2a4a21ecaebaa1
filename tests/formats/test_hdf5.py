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


def test_a_missing_compression_is_not_called_damage(tmp_path):
    with h5py.File(tmp_path / "w.h5", "w") as file:
        file.create_dataset("w", (4,), "f4", compression=32001, allow_unknown_filter=True)
    with pytest.raises(pt.FormatError, match=r"filter 32001.*pip install hdf5plugin"):
        pt.open_checkpoint(tmp_path / "w.h5")


@pytest.mark.parametrize(
    ("layer", "stored", "name"),
    [
        ("fc", "fc/kernel:0", "fc/kernel"),
        ("fc", "fc_3/kernel:0", "fc/kernel"),  # The model was built again in one session.
        ("fc", "tf_model/fc/kernel:0", "fc/kernel"),
        ("fc", "fc_W", "fc/W"),  # Keras 1.
        ("base", "fc/kernel:0", "base/fc/kernel"),
        ("optimizer_weights", "training/Adam/m_0:0", "optimizer/training/Adam/m_0"),
    ],
)
def test_keras_2s_scopes_are_left_out_of_names(tmp_path, layer, stored, name):
    with h5py.File(tmp_path / "w.h5", "w") as file:
        file.attrs["layer_names"] = [layer.encode()]
        file[f"{layer}/{stored}"] = W
        file[layer].attrs["weight_names"] = [stored.encode()]
    assert read_bits(tmp_path / "w.h5") == {name: bits(W)}


def test_a_cut_file_is_damaged_and_a_missing_package_is_named(tmp_path, monkeypatch):
    with h5py.File(path := tmp_path / "w.h5", "w") as file:
        file["w"] = W
    os.truncate(path, path.stat().st_size - 9)
    with pytest.raises(pt.FormatError, match="truncated"):
        pt.open_checkpoint(path)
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
    y = layers.Bidirectional(layers.LSTM(2, return_sequences=True, name="lstm"), name="both")(y)
    y = layers.TimeDistributed(layers.Dense(2, name="each"), name="steps")(y)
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


def zip_without_names(folder, path):
    """Packs an unzipped model as the releases did that stored no names among the weights."""
    with h5py.File(folder / "model.weights.h5", "a") as file:
        file.visititems(lambda _, node: node.attrs.clear())
    with zipfile.ZipFile(path, "w") as archive:
        for name in ("metadata.json", "config.json", "model.weights.h5"):
            archive.write(folder / name, name)


def test_an_older_archive_has_its_layers_names_only_in_its_configuration(tmp_path, keras):
    layers = [keras.layers.Dense(2, name="a"), keras.layers.BatchNormalization(scale=False)]
    model = keras.Sequential([keras.Input((3,)), *layers, keras.layers.Dense(1, name="b")])
    model.save(str(tmp_path / "old"), zipped=False)
    zip_without_names(tmp_path / "old", tmp_path / "m.keras")
    expected = {name.partition("/")[2]: x for name, x in weights_of(model).items()}
    assert read_bits(tmp_path / "m.keras") == expected


def test_the_layers_inside_kerass_own_are_named_in_an_older_archive(tmp_path, model):
    model.save(str(tmp_path / "old"), zipped=False)
    zip_without_names(tmp_path / "old", tmp_path / "m.keras")
    assert stored_weights(tmp_path / "m.keras") == weights_of(model)


def test_a_flipped_bit_in_an_archive_fails_a_load(tmp_path, model):
    model.save(tmp_path / "m.keras")
    flip(tmp_path / "m.keras", model.weights[0].numpy().tobytes())
    with pytest.raises(pt.FormatError, match="CRC-32"):
        pt.load(tmp_path / "m.keras")


def test_an_archive_that_was_zipped_again_is_named(tmp_path):
    with zipfile.ZipFile(tmp_path / "m.keras", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("model.weights.h5", b"")
    with pytest.raises(pt.FormatError, match=r"Keras model was zipped again.*Unpack"):
        pt.load(tmp_path / "m.keras")


def test_the_optimizer_of_an_inner_model_does_not_pass_for_weights(tmp_path, keras):
    critic = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, name="fc")], name="critic")
    critic.compile("sgd", "mse")
    critic.optimizer.build(critic.trainable_variables)
    head = keras.layers.Dense(2, name="optimizer_input")
    keras.Sequential([keras.Input((3,)), head, critic]).save_weights(tmp_path / "m.weights.h5")
    layers = {name.rpartition("/")[0] for name in stored_weights(tmp_path / "m.weights.h5")}
    assert layers == {"optimizer_input", "critic/fc"}


def test_the_scale_of_a_quantized_kernel_is_not_called_its_bias(tmp_path, keras):
    layers = [keras.layers.Dense(4, use_bias=bias, name=f"fc{bias:d}") for bias in (False, True)]
    model = keras.Sequential([keras.Input((3,)), *layers])
    model.quantize("int8")
    model.save_weights(tmp_path / "m.weights.h5")
    expected = {name.partition("/")[2]: x for name, x in weights_of(model).items()}
    assert read_bits(tmp_path / "m.weights.h5") == expected
    for source in (model, tmp_path / "m.weights.h5"):  # Keras divides by its scales.
        with pytest.raises(pt.MismatchError, match="scales that divide"):
            pt.merge_params(source, None, rules=[pt.Dequantize()])


def test_a_layer_of_the_users_own_fills_its_model_whatever_its_variables_are_called(
    tmp_path, keras
):
    class Affine(keras.Layer):
        def build(self, shape):
            self.w = self.add_weight((2, 3), "random_normal", name="W")
            self.b = self.add_weight((3,), "random_normal", name="b")

        def call(self, x):
            return x @ self.w + self.b

    class Net(keras.Model):
        def __init__(self, **options):
            super().__init__(**options)
            self.fc = Affine(name="fc")

        def build(self, shape):
            self.fc.build(shape)

        def call(self, x):
            return self.fc(x)

    trained, fresh = Net(), Net()
    expected, _ = trained(W[:1, :2]), fresh(W[:1, :2])
    trained.save_weights(tmp_path / "m.weights.h5")
    assert bits(pt.merge_params(tmp_path / "m.weights.h5", fresh)(W[:1, :2])) == bits(expected)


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
        ("m.lite", "m.lite", "TFLite", "m.lite')"),
        ("frozen.pb", "", "graph", "frozen.pb')"),
    ],
)
def test_tensorflows_files_are_named_with_code_that_converts_them(
    tmp_path, files, path, what, call
):
    for name in files.split():
        (tmp_path / name).write_bytes(b"\x1c\0\0\0TFL3" if "lite" in name else b"\x08\x01\x12data")
    with pytest.raises(pt.FormatError, match=f"it is .*{what}") as raised:
        pt.open_checkpoint(tmp_path / path)
    code = str(raised.value).partition("\n\n")[2]
    assert call in code
    compile(code, "pasted", "exec")


def test_a_name_like_tensorflows_does_not_hide_a_format_that_we_read(tmp_path):
    pt.save(tmp_path / "w.npz", {"w": W})
    assert read_bits((tmp_path / "w.npz").rename(tmp_path / "w.pb")) == {"w": bits(W)}
    assert read_bits(tmp_path) == {"w": bits(W)}


@pytest.mark.parametrize(
    ("name", "what"),
    [("m.mlmodel", "Core ML"), ("m.onnx.data", "external data"), ("vgg.t7", "Torch7")],
)
def test_other_formats_are_named(tmp_path, name, what):
    (tmp_path / name).write_bytes(b"\x08\x04\x12\x02\x0a\x00")
    with pytest.raises(pt.FormatError, match=f"named as an? .*{what}"):
        pt.open_checkpoint(tmp_path / name)
