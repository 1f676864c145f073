from pathlib import Path

import pytest

from ng_core.config.paths import find_path
from ng_core.config.tree import Origin


@pytest.mark.parametrize("name", [".", "./", Path(".")])
def test_a_dot_is_the_folder_of_the_file_that_names_it(tmp_path, name):
    assert find_path(name, Origin(file=tmp_path / "mesh.yaml")) == tmp_path
    assert find_path(name, Origin()) == Path.cwd()
