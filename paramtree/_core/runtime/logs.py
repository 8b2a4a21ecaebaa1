"""Messages that the user should see, under absl, under `logging`, or with no set-up at all."""

import functools
import logging
import sys
import warnings
from pathlib import Path

from paramtree._core.errors import ParamtreeWarning

_LINES_A_RECORD = 80
_CHARACTERS_A_RECORD = 14_000  # glog cuts a record at 15,000.


@functools.cache
def _logger() -> logging.Logger:
    from absl import logging as absl_logging

    # absl.logging.info would be silent outside absl.app, and would spoil a later basicConfig.
    logger: logging.Logger = absl_logging.get_absl_logger().getChild("paramtree")
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    return logger


def process_index() -> int:
    """Returns this process's index in a JAX job, without starting JAX's backend."""
    jax = sys.modules.get("jax")
    return jax.process_index() if jax and jax.distributed.is_initialized() else 0


def log(text: str, process: int | None = 0) -> None:
    """Logs ASCII in records that collectors do not cut, from one process or (None) from all."""
    logger = _logger()
    if process not in (None, process_index()) or not logger.isEnabledFor(logging.INFO):
        return
    records: list[list[str]] = [[]]
    for line in text.encode("ascii", "backslashreplace").decode().split("\n"):
        length = sum(map(len, records[-1])) + len(line)
        if len(records[-1]) == _LINES_A_RECORD or (records[-1] and length > _CHARACTERS_A_RECORD):
            records.append([])
        records[-1].append(line)
    for lines in records:
        if logger.hasHandlers():
            logger.info("\n%s" if len(lines) > 1 else "%s", "\n".join(lines))
        else:
            print(*lines, sep="\n", file=sys.stderr)


def warn(message: str) -> None:
    """Warns at the caller's own line, and also in the log if there is one."""
    package, frame, level = str(Path(__file__).parents[2] / "_"), sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    if _logger().hasHandlers():
        _logger().warning("%s", message)
    warnings.warn(message, ParamtreeWarning, stacklevel=level)
