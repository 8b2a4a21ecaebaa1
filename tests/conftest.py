import os

import pytest
from hypothesis import HealthCheck, settings

# Sharding tests need several devices, and JAX reads this once, when it starts.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def pretrained():
    """Gives the path of a model's safetensors file, downloading it by name."""
    from huggingface_hub import hf_hub_download

    return lambda model: hf_hub_download(model, "model.safetensors")
