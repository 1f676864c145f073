import pytest

from ng_core.datasets.options import DatasetOptions
from ng_core.datasets.reader import read_rows


@pytest.fixture(scope="session")
def read(tmp_path_factory):
    """Saves a file and reads its rows. Keywords are limits or dataset options."""
    folder = tmp_path_factory.mktemp("datasets")

    def read(name, content, **settings):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        limits = {key: settings.pop(key) for key in ("max_row_bytes", "max_nesting") if key in settings}
        return list(read_rows(str(folder / name), DatasetOptions(**settings), **limits))

    return read
