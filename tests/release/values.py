"""The values in the stored checkpoints, in plain NumPy."""

import ml_dtypes
import numpy as np

FILES = ["orbax", "model.safetensors", "model.npz", "model.msgpack"]
KEY_DATA = np.array([0, 42], np.uint32)  # Of jax.random.key(42).
NOTE = "naïve run"
ARRAYS = {
    "dense/kernel": np.arange(12, dtype=np.float32).reshape(3, 4) / 7,
    "dense/bias": np.array([-1.5, 0.0, 3e38, 2**-100], ml_dtypes.bfloat16),
    "layers/0/half": np.array([[0.1], [65504]], np.float16),
    "layers/1/double": np.array([np.pi, -1e300]),
    "layers/1/complex": np.array([1 + 2j], np.complex64),
    "codes": np.array([-128, 127], np.int8),
    "ids": np.array([-(2**62), 2**53 + 1], np.int64),
    "mask": np.array([True, False]),
    "count": np.array(3, np.int32),
}
SCALARS = {"step": 7, "rate": 0.1}
