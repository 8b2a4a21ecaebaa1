import logging
import subprocess
import sys

import numpy as np
import pytest

import paramtree as pt

LOG = "pt.log_overview({'w': np.ones(3)}, msg='Hello')"
SET_UPS = {
    "none": LOG,
    "logging": f"logging.basicConfig(level=logging.INFO); {LOG}",
    "logging at its default level": f"logging.basicConfig(); {LOG}",
    "absl imported": f"from absl import logging as _; {LOG}",
    "absl.app": f"from absl import app; app.run(lambda _: {LOG})",
}


def run(code):
    code = f"import logging, numpy as np, paramtree as pt; {code}"
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)


@pytest.mark.parametrize("set_up", SET_UPS)
def test_an_overview_is_seen_once_under_any_set_up(set_up):
    result = run(SET_UPS[set_up])
    assert result.stdout == ""
    assert result.stderr.count("Hello") == result.stderr.count("Total: 3 elements") == 1


def test_logging_leaves_a_later_basic_config_working():
    result = run(f"{LOG}; logging.basicConfig(format='mine %(message)s'); logging.error('x')")
    assert "mine x" in result.stderr


def test_long_tables_come_in_short_ascii_records(caplog):
    with caplog.at_level(logging.INFO):
        pt.log_overview({f"gewicht_\u00e4{i}": np.ones(1) for i in range(300)})
    messages = [record.getMessage() for record in caplog.records]
    assert len(messages) == 4
    assert all(text.isascii() and text.count("\n") <= 80 for text in messages)
    assert "".join(messages).count("gewicht") == 300


def test_only_the_chosen_process_logs(caplog):
    pt.log_overview({"w": np.ones(1)}, process=1)
    assert not caplog.records
