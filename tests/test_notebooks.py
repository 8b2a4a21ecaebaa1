import json
from pathlib import Path

import pytest

NOTEBOOKS = sorted((Path(__file__).parents[1] / "colabs").glob("*.ipynb"))


def kinds_of_output(cells):
    """For each cell, whether it prints, has a result, or both."""
    shown = [[x for x in cell.get("outputs", ()) if x.get("name") != "stderr"] for cell in cells]
    return [{x["output_type"] for x in outputs} - {"display_data"} for outputs in shown]


@pytest.mark.notebooks
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_draws_a_report_and_has_its_outputs_stored(path, tmp_path):
    import nbclient
    import nbformat

    notebook = nbformat.read(path, as_version=4)
    nbclient.NotebookClient(notebook, timeout=900).execute(cwd=tmp_path)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("text/html" in output.get("data", {}) for output in outputs)
    stored = json.loads(path.read_text(encoding="utf-8"))["cells"]
    assert kinds_of_output(stored) == kinds_of_output(notebook.cells), "Run colabs/refresh.py"
