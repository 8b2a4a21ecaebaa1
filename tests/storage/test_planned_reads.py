"""Operations on a server make few requests, many at once, for little more than they need."""

import gc
import threading

import flax.serialization
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import tensorstore as ts
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

import paramtree as pt
from paramtree._formats.zarr import served
from paramtree._storage import downloads, read_ahead
from paramtree._storage.paths import locator
from paramtree._storage.remote.file import SHORTEST_REQUEST, RemoteFile
from tests.storage import servers

MB = 1 << 20
rng = np.random.default_rng(0)
SMALL = {f"w{i}": rng.random((32, 32), "f4") for i in range(200)}


@pytest.fixture
def site(tmp_path):
    with servers.web_server(site := servers.Site(tmp_path)) as site.url:
        yield site


def assert_equal(got, expected):
    assert got.keys() == expected.keys()
    assert all(np.array_equal(got[name], expected[name]) for name in expected)


def write_small(root, kind):
    if kind == "orbax":
        ocp.PyTreeCheckpointer().save(root / "small.orbax", SMALL)
    elif kind == "pt":
        torch = pytest.importorskip("torch")
        torch.save({name: torch.tensor(x) for name, x in SMALL.items()}, root / "small.pt")
    elif kind == "distcp":
        torch = pytest.importorskip("torch")
        from torch.distributed import checkpoint

        tensors = {name: torch.tensor(x) for name, x in SMALL.items()}
        checkpoint.save(tensors, checkpoint_id=root / "small.distcp", no_dist=True)
    elif kind == "npz":
        np.savez(root / "small.npz", **SMALL)
    else:
        save_file(SMALL, root / "small.safetensors")


@pytest.mark.parametrize(
    ("kind", "most"), [("safetensors", 1), ("npz", 1), ("pt", 2), ("distcp", 2), ("orbax", 10)]
)
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_many_small_leaves_take_a_few_requests(site, kind, most):
    write_small(site.root, kind)
    checkpoint = pt.open_checkpoint(f"{site.url}/small.{kind}")
    assert site.requests < len(SMALL) / 6  # It varies with the order in which threads read.
    site.log = []
    assert_equal(pt.merge_params(checkpoint, SMALL), SMALL)
    assert site.requests <= most


@pytest.mark.parametrize(
    "operation",
    [
        pt.load,
        pt.check,
        lambda url: pt.convert(url, "copy.safetensors"),
        lambda url: pt.convert(url, "copy.npz", dtype="float16"),
        lambda url: pt.convert(url, "copy.msgpack"),
        lambda url: pt.convert(url, "copy"),
        lambda url: pt.overview(url, stats=True),
        lambda url: pt.diff(url, SMALL),
        lambda url: pt.merge_params(
            url,
            {"all": np.zeros((200, 32, 32), "f4")},
            rules=[pt.Map("w{i}", "all", "a b -> i b a")],
        ),
    ],
    ids=["load", "check", "safetensors", "npz", "msgpack", "orbax", "statistics", "diff", "rules"],
)
def test_each_operation_plans_its_reads(site, operation, monkeypatch):
    monkeypatch.chdir(site.root)
    write_small(site.root, "safetensors")
    operation(f"{site.url}/small.safetensors")
    assert sum("small" in request.path for request in site.log) == 2


def test_the_headers_between_repeated_layers_are_fetched_together(site, monkeypatch):
    sizes = {"q": 40_000, "k": 40_000, "bias": 10, "up": 70_000, "down": 50_000}
    tree = {f"{i:02}{name}": np.zeros(n, "f4") for i in range(20) for name, n in sizes.items()}
    (site.root / "w.msgpack").write_bytes(flax.serialization.msgpack_serialize(tree))
    waits, download = [], RemoteFile._download

    def counted(*args):
        waits.append(threading.current_thread() is threading.main_thread())
        download(*args)

    monkeypatch.setattr(RemoteFile, "_download", counted)
    assert list(pt.open_checkpoint(f"{site.url}/w.msgpack")) == sorted(tree)
    assert sum(waits) < 15 and len(waits) < 100  # There are 80 large arrays.


def test_a_small_msgpack_file_is_converted_without_hopping_from_header_to_header(site):
    tree = {f"w{i}": rng.random(40_000 + 9_000 * i, "f4") for i in range(12)}
    (site.root / "w.msgpack").write_bytes(flax.serialization.msgpack_serialize(tree))
    pt.convert(f"{site.url}/w.msgpack", site.root / "w.safetensors")
    assert_equal(load_file(site.root / "w.safetensors"), tree)
    assert sum("w.msgpack" in request.path for request in site.log) == 3
    site.log = []
    pt.convert(f"{site.url}/w.msgpack", site.root / "w0.safetensors", only="w0")
    assert site.sent < MB


def test_long_metadata_takes_one_request(site):
    pt.save(site.root / "small.orbax", {"params": SMALL}, format="orbax")
    assert (site.root / "small.orbax/_METADATA").stat().st_size > SHORTEST_REQUEST
    pt.open_checkpoint(f"{site.url}/small.orbax")
    assert sum(request.path.endswith("/_METADATA") for request in site.log) == 1


@pytest.mark.parametrize("layout", ["a b -> a b", "a b -> b a"])
@pytest.mark.parametrize("spec", [("d",), (None, "d")])
def test_devices_that_share_rows_download_them_once(site, layout, spec, monkeypatch):
    monkeypatch.setattr(downloads, "_KEPT_BYTES", 4 * MB)
    save_file({"w": (w := rng.random((2048, 2048), "f4"))}, site.root / "w.safetensors")
    mesh = jax.sharding.Mesh(jax.devices()[:4], ("d",))
    like = jax.ShapeDtypeStruct(w.shape, w.dtype, sharding=jax.NamedSharding(mesh, jax.P(*spec)))
    got = pt.merge_params(
        f"{site.url}/w.safetensors", {"w": like}, rules=[pt.Map("w", "w", layout)]
    )
    assert np.array_equal(got["w"], w if layout.endswith("b") else w.T)
    assert site.sent < 1.1 * w.nbytes


def test_a_process_fetches_little_more_than_its_own_rows(site):
    save_file(
        {f"w{i}": rng.random((256, 256), "f4") for i in range(20)}, site.root / "w.safetensors"
    )
    checkpoint, mine = (
        pt.open_checkpoint(f"{site.url}/w.safetensors"),
        (slice(64, 128), slice(0, 256)),
    )
    site.log = []
    with read_ahead.plan([(leaf, mine)] for leaf in checkpoint.values()):
        got = {name: leaf.read(mine) for name, leaf in checkpoint.items()}
    assert_equal(got, {name: x[mine] for name, x in load_file(site.root / "w.safetensors").items()})
    assert site.sent == 20 * 64 * 256 * 4


@pytest.mark.parametrize("ocdbt", [True, False])
@pytest.mark.parametrize("zarr3", [True, False])
def test_a_region_of_a_chunked_array_fetches_only_its_chunks(site, ocdbt, zarr3):
    w = rng.random((600, 400), "f4")
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=ocdbt, use_zarr3=zarr3)
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("x", "y"))
    tree = {"w": jax.device_put(w, jax.NamedSharding(mesh, jax.P("x", "y"))), "step": 7}
    ocp.Checkpointer(handler).save(site.root / "ckpt", tree)
    checkpoint = pt.open_checkpoint(f"{site.url}/ckpt")
    site.log = []
    assert np.array_equal(checkpoint["w"].read(np.s_[310:320, 150:250]), w[310:320, 150:250])
    assert site.sent < 0.65 * w.nbytes
    assert_equal(pt.load(f"{site.url}/ckpt"), {"w": w, "step": 7})


@pytest.mark.parametrize("manifest", ["single", "numbered"])
def test_a_database_with_many_levels_gives_what_tensorstore_wrote(site, manifest):
    config = {"max_decoded_node_bytes": 300, "max_inline_value_bytes": 4, "manifest_kind": manifest}
    spec = {"driver": "ocdbt", "base": f"file://{site.root}/", "config": config}
    values = {f"é/{i}:{i % 3}": rng.bytes(i % 9) for i in range(40)}
    store = ts.KvStore.open(spec).result()
    with ts.Transaction(atomic=True) as transaction:
        for key, value in values.items():
            store.with_transaction(transaction)[key] = value
    folder = locator(site.url, [])[0](site.url)
    database = served.Database(folder, (site.root / "manifest.ocdbt").read_bytes())
    assert {key: database.read(key) for key in values} == values


@pytest.mark.parametrize("harm", ["unlink", "touch"])
def test_a_lost_or_emptied_data_file_is_damage(site, harm):
    ocp.PyTreeCheckpointer().save(site.root / "ckpt", {"w": rng.random(50_000)})
    largest = max((site.root / "ckpt").rglob("d/*"), key=lambda file: file.stat().st_size)
    largest.unlink()
    if harm == "touch":
        largest.touch()
    (finding,) = pt.check(f"{site.url}/ckpt").findings
    assert (finding.name, finding.severity) == ("w", "error")


def test_requests_run_together_whatever_the_cores():
    together = threading.Barrier(downloads.CONNECTIONS, timeout=60)
    source = downloads.PlannedFile(lambda offset, buffer: together.wait())
    ranges = [downloads.Range(source, at * MB, at * MB + 8) for at in range(together.parties)]
    with downloads.Plan([ranges]):
        for wanted in ranges:
            source.fill(wanted.start, memoryview(bytearray(8)))
    assert not together.broken


def test_no_more_than_the_budget_is_fetched_ahead_and_unread_steps_give_way():
    asked = []
    source = downloads.PlannedFile(lambda offset, buffer: asked.append(offset))
    steps = [[downloads.Range(source, at * 400 * MB, (at + 1) * 400 * MB)] for at in range(3)]
    with downloads.Plan(steps) as plan:

        def started():
            return [x.start // MB for cell in source.requests.values() for x in cell if x.result]

        assert started() == list(range(0, 160, 4))
        plan.finish(0)
        assert started() == list(range(400, 560, 4))
    assert started() == []


def test_the_collector_can_end_an_abandoned_plan_in_the_middle_of_a_read(monkeypatch):
    def download(offset, buffer):
        buffer[:] = bytes([offset // MB]) * len(buffer)

    def planned():
        with downloads.Plan([[downloads.Range(source, at * MB, at * MB + 2) for at in range(200)]]):
            yield

    source = downloads.PlannedFile(download)
    monkeypatch.setattr(downloads, "_AHEAD_BYTES", 0)
    cycle = [planned()]
    next(cycle[0])
    cycle.append(cycle)
    held, submit = [cycle], downloads.Threads.submit
    del cycle

    def collect_and_submit(*args):
        held.clear()
        gc.collect()
        return submit(*args)

    monkeypatch.setattr(downloads.Threads, "submit", collect_and_submit)
    got = bytearray(2)
    reader = threading.Thread(target=source.fill, args=(7 * MB, memoryview(got)), daemon=True)
    reader.start()
    reader.join(30)
    assert got == bytes([7, 7]) and not held and not any(source.requests.values())


@pytest.mark.parametrize("format", ["safetensors", "npz", "msgpack", "orbax"])
def test_a_write_ends_its_plan_without_the_collector(format, tmp_path, monkeypatch):
    ended = []
    monkeypatch.setattr(downloads.Plan, "__exit__", lambda plan, *_: ended.append(plan))
    gc.disable()
    try:
        pt.save(tmp_path / "out", {"a": np.ones(2), "b": np.ones(3)}, format=format)
    finally:
        gc.enable()
    assert len(ended) == 1


spans = st.tuples(st.integers(0, 300), st.integers(0, 100))


@given(st.lists(st.lists(spans, max_size=4), max_size=6), st.lists(spans, max_size=12))
def test_any_reads_give_the_right_bytes_whatever_was_planned(steps, reads):
    data = np.random.default_rng(1).bytes(400)

    def download(offset, buffer):
        buffer[:] = data[offset : offset + len(buffer)]

    limits = {"REQUEST": 32, "_AHEAD": 96, "_KEPT": 64, "_WINDOW": 64, "_GAP": 4, "_SMALL": 8}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in limits.items():
            patch.setattr(downloads, f"{name}_BYTES", value)
        source = downloads.PlannedFile(download)
        planned = [[downloads.Range(source, at, at + n) for at, n in step] for step in steps]
        with downloads.Plan(planned) as plan:
            for step, (at, n) in enumerate([*reads, *(x for own in steps for x in own)]):
                source.fill(at, memoryview(got := bytearray(n)))
                assert got == data[at : at + n]
                plan.finish(step - len(reads))
