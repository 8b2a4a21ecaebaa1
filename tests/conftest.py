import gc
import os
from importlib import metadata

import pytest
from hypothesis import HealthCheck, settings
from packaging.version import Version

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


def pytest_configure():
    """Gives older JAX and Flax the few new names that tests and the manual use."""
    if Version(metadata.version("flax")) < Version("0.12"):
        import jax
        from flax import nnx

        jax.P, nnx.List, nnx.Dict = jax.sharding.PartitionSpec, list, dict


def pytest_runtest_logfinish():
    """Sets aside what outlives a test. Each search for cycles would otherwise take seconds."""
    gc.collect()
    gc.freeze()


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes():
    """Gives each worker one thread for its products. More would spin against the other workers."""
    os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers(config):
    """Runs the whole suite on several cores, and tests that are named in this process."""
    return 0 if config.args_source == pytest.Config.ArgsSource.ARGS else None
