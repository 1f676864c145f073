"""Write a working environment into a new folder."""

import os
import re
from pathlib import Path

import yaml

from ng_cli.console import Terminal
from ng_core.config.kinds import KIND_NAMES
from ng_core.config.secrets import is_secret_name
from ng_core.config.settings import POLICY_VARIABLES, Settings
from ng_core.protocol.errors import UsageError

_TAKEN = {"policy_model", "judge_model", "trainer", "configs", "results"}
_NEXT = """\
Wrote {files}.

Next, score its example rows with a scripted model:

  ng_collect_rollouts "+config_paths=[{name}/config.yaml,{name}/scripted_model.yaml]" \
+output_jsonl_fpath=results/{name}.jsonl

For a real model, choose another output file and put one of these in the place of {name}/scripted_model.yaml:

  configs/base/models/policy.yaml          a small model on this machine; needs pip install 'rollmesh[local]'
  configs/base/models/hosted_policy.yaml   a hosted one; set OPENAI_API_KEY and add +policy_model_name=MODEL

Its test runs under pytest, or as: python {name}/test_{module}.py"""


async def init(name: str, terminal: Terminal) -> int:
    if not re.fullmatch(r"[A-Za-z][\w-]{0,63}", name, re.ASCII):
        raise UsageError(f"'{name[:100]}' can't be a name: use a letter, then up to 63 letters, digits, '_' or '-'")
    reserved = {*_TAKEN, *KIND_NAMES, *POLICY_VARIABLES, *Settings.model_fields}
    if is_secret_name(name):
        raise UsageError(f"a config would take '{name}' for a secret and hide it; choose another name, such as my_env")
    if name in reserved or yaml.safe_load(name) != name:
        raise UsageError(f"'{name}' means something else in a config; choose another name, such as {name}_env")
    module = name.replace("-", "_")
    files = {
        Path(name, template.stem.replace("NAME", module)): template.read_text(encoding="utf-8").replace("$NAME", name)
        for template in sorted(Path(__file__).with_name("files").glob("*.in"))
    }
    if existing := [str(path) for path in files if os.path.lexists(path)]:
        raise UsageError(f"there is already {', '.join(existing)}; nothing was written. Choose another name")
    try:
        Path(name).mkdir(exist_ok=True)
        for path, text in files.items():
            with path.open("x", encoding="utf-8") as file:
                file.write(text)
    except OSError as error:
        raise UsageError(f"can't write {error.filename or name}: {error.strerror}") from None
    terminal.say(_NEXT.format(files=", ".join(map(str, files)), name=name, module=module))
    return 0
