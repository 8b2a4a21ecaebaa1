"""Runs notebooks and stores their outputs: `python colabs/refresh.py [tour ...]`.

Reports are stored as text. Sites that show notebooks remove the scripts and styles of their HTML.
"""

import sys
import tempfile
from pathlib import Path

import nbclient
import nbformat


def refresh(path: Path) -> None:
    """Runs a notebook in an empty folder, and stores its outputs without logs or progress bars."""
    notebook = nbformat.read(path, as_version=4)
    metadata = notebook.metadata.copy()
    with tempfile.TemporaryDirectory() as folder:
        client = nbclient.NotebookClient(
            notebook, timeout=900, record_timing=False, coalesce_streams=True
        )
        client.execute(cwd=folder)
    notebook.metadata = metadata
    for cell in notebook.cells:
        if cell.cell_type != "code":
            continue
        cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
        for output in cell.outputs:
            output.get("data", {}).pop("text/html", None)
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for notebook_path in sorted(Path(__file__).parent.glob("*.ipynb")):
        if not sys.argv[1:] or notebook_path.stem in sys.argv[1:]:
            refresh(notebook_path)
