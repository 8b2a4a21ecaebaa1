import pytest
from safetensors import safe_open

from paramtree._formats.open_path import open_path
from tests.formats.support import bits

pytestmark = pytest.mark.models
MODEL = "openai-community/gpt2"


def test_listing_a_model_on_the_hub_fetches_under_one_percent_of_it(monkeypatch):
    from huggingface_hub import get_session

    responses = []
    monkeypatch.setitem(get_session().event_hooks, "response", [responses.append])
    checkpoint = open_path(f"hf://{MODEL}")
    fetched = sum(response.num_bytes_downloaded for response in responses)
    assert checkpoint["wte.weight"].shape == (50257, 768)
    assert 14_000 < fetched < sum(leaf.nbytes for leaf in checkpoint.values()) / 100


@pytest.mark.parametrize(
    "url", [f"hf://{MODEL}@main", f"https://huggingface.co/{MODEL}/resolve/main/model.safetensors"]
)
def test_a_part_of_a_remote_leaf_is_what_a_download_has(pretrained, url):
    with safe_open(pretrained(MODEL), "numpy") as file:
        expected = file.get_slice("wte.weight")[40_000:40_100]
    assert bits(open_path(url)["wte.weight"].read(slice(40_000, 40_100))) == bits(expected)
