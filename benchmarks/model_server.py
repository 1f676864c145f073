"""Start the embedded model's server, from this tree or from another copy of the source."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def model_server(name: str, source: Path | None = None) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        server = f"+model.responses_api_models.transformers_model.model_name={name}"
        ng_run = str(Path(sys.executable).with_name("ng_run"))
        command = [ng_run, server, "+head_server.port=0", f"+output_dir={folder}"]
        env = os.environ | ({"PYTHONPATH": str(source.resolve())} if source else {})
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as process:
            try:
                urls = (match[0] for line in process.stdout or () if (match := re.search(r"http://\S+", line)))
                yield next(urls, None) or sys.exit("The model server did not start.")
            finally:
                process.terminate()
