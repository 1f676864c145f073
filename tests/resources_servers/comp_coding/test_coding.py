import base64
import json
import pickle
import secrets
import subprocess
import sys
import zlib

import pytest
from pydantic import ValidationError

from resources_servers.comp_coding import in_sandbox
from resources_servers.comp_coding.cases import case_of_assertion
from resources_servers.comp_coding.matching import code_in, same_text
from resources_servers.comp_coding.task import Task
from tests.support.project import mesh
from tests.support.sandboxes import BASE, require, sandbox_block

SUM = {"inputs": ["1 2\n", "5 5\n"], "outputs": ["3\n", "10"]}
PAIRS = {"fn_name": "pair", "inputs": [[1, "a"], [2, "b"]], "outputs": [[1, "a"], [2, "b"]]}
AS_TEXT = {"fn_name": "pair", "inputs": ['1\n"a"'], "outputs": ['[1, "a"]']}
# The code, its tests, and why it fails.
CASES = [
    ("print(sum(map(int, input().split())), end=' \\n\\n'); print('x', file=sys.stderr)", SUM, None),
    (
        "class Solution: pass\ndef f(): return pow(2, 3, 5) < inf",
        {"fn_name": "f", "inputs": [[]], "outputs": [[True]]},
        None,
    ),
    (
        "def f(nums): return reduce(xor, nums), deepcopy(mean(nums)), fractions.Fraction(4, 2).numerator",
        {"fn_name": "f", "inputs": [[[1, 3]]], "outputs": [[2, 2, 2]]},
        None,
    ),
    ("def f(ages): return {1: ages[7]}", {"fn_name": "f", "inputs": [[{"7": 3}]], "outputs": [{"1": 3}]}, None),
    ("print(3)", SUM, "wrong answer"),
    ("def pair(a, b):\n    print('thinking')\n    return a, b", PAIRS, None),
    ("class Solution:\n    def pair(self, a: int, b: str) -> List: return [a, b]", AS_TEXT, None),
    ("print('PASSED'); print('PASSED'); exit(0)", SUM, "wrong answer"),
    ("print('[1, \"a\"]'); exit(0)", PAIRS, "wrong answer"),
    ("raise ValueError", {"inputs": [""], "outputs": [""]}, "runtime error"),
    ("while True: pass", SUM, "time limit"),
    ("while True: print('y' * 9999)", SUM, "time limit"),
    ("x = [bytes(10**7) + b'x' for _ in range(999)]", SUM, "runtime error"),
    (
        "import os; os.system('grep -rhos \"s3cre[t]-answer\" /app /tmp /proc/*/cmdline')",
        {"inputs": [""], "outputs": ["s3cret-answer"]},
        "wrong answer",
    ),
]


@pytest.mark.parametrize(
    "provider", [pytest.param("bubblewrap", marks=pytest.mark.slow), pytest.param("docker", marks=pytest.mark.docker)]
)
def test_programs_in_a_sandbox(project, provider):
    require(provider)
    rows = [
        {"prompt": f"```python\n{code}\n```", "verifier_metadata": {"unit_tests": tests}} for code, tests, _ in CASES
    ]
    rows += [{"prompt": "No code.", "unit_tests": SUM}, {"prompt": "a", "unit_tests": {"inputs": ["a"], "outputs": []}}]
    project.write("in.jsonl", rows)
    coding = {"code_gen": {"sandbox_server": "sandbox", "unit_test_timeout_secs": 1, "memory_mb": 100}}
    project.write("mesh.yaml", mesh({"mock_model": {}}, coding, sandbox=sandbox_block(provider=provider)))
    project.collect(status=1)
    reasons = [*(reason for _, _, reason in CASES), "no code block"]
    assert [(row["reason"], row["reward"]) for row in project.records()] == [(why, why is None) for why in reasons]
    assert project.records()[4]["result"] == [True, False]
    assert ["equally many" in row["error"]["message"] for row in project.failures()] == [True]


@pytest.mark.docker
def test_an_image_that_is_rebuilt_under_its_name_refuses_the_run(project):
    require("docker")
    name, built = f"rollmesh-test-{secrets.token_hex(4)}", []

    def build():
        argv = ["docker", "build", "--quiet", "--network=none", f"--tag={name}", "-"]
        built.append(subprocess.check_output(argv, input=f"FROM {BASE}\nENV V={name}{len(built)}", text=True).strip())

    project.prompts(2, prompt="```python\nprint(3)\n```", unit_tests={"inputs": [""], "outputs": ["3"]})
    coding = {"code_gen": {"sandbox_server": "sandbox", "image": name}}
    sandbox = sandbox_block(provider="docker", images={}, default_image=BASE)
    project.write("mesh.yaml", mesh({"mock_model": {}}, coding, sandbox=sandbox))
    try:
        build()
        project.collect("+limit=1")
        build()
        assert f"sandbox.the image {name} has changed" in project.collect(status=2).stderr
        subprocess.run(["docker", "tag", built[0], name], check=True)
        project.collect()
        project.assert_each_scored_once(2)
    finally:
        subprocess.run(["docker", "rmi", *built], capture_output=True)


def packed(value):
    return base64.b64encode(zlib.compress(pickle.dumps(value))).decode()


def live_code_bench(private, **columns):
    public = [{"input": "[1]\n2", "output": "[1, 2]", "testtype": "functional"}]
    tests = {"public_test_cases": json.dumps(public), "private_test_cases": private}
    return {"starter_code": "class Solution:", "metadata": '{"func_name": "push"}', **tests, **columns}


def test_rows_as_benchmarks_publish_them(project):
    require("bubblewrap")
    hidden = packed(json.dumps([{"input": "[]\n5", "output": "[5]", "testtype": "functional"}]))
    mbpp = {
        "test_setup_code": "word = 'aab'",
        "test_list": ["assert count(word) == {'a': 2, 'b': 1}", "assert set(count('')) == set(word[:0])"],
    }
    taco = {"input_output": json.dumps(SUM), "starter_code": "", "solutions": "[]"}
    cases = [
        ("text", mbpp, "def count(s): return Counter(s)", 1),
        ("text", mbpp, "def count(s): return {'a': 2, 'b': 1}", 0),
        ("text", mbpp, "class count(str):\n    def __eq__(self, other): return True", 0),
        ("text", mbpp, "exit(0)", 0),
        ("question", taco, "print(sum(map(int, stdin.read().split())))", 1),
        ("question_content", live_code_bench(hidden), "class Solution:\n    def push(s, a, b): return [*a, b]", 1),
        ("question_content", live_code_bench(hidden), "class Solution:\n    def push(s, a, b): return [1, 2]", 0),
        # This is a failure where the machine's own Python lacks NumPy, and never a 0.
        ("question", taco, "import numpy; print(np.sum(list(map(int, input().split()))))", 1),
    ]
    project.write("in.jsonl", [{name: f"Task {n}.", **row} for n, (name, row, _, _) in enumerate(cases)])
    scripts = [{"when": f"Task {n}.", "replies": [f"```python\n{case[2]}\n```"]} for n, case in enumerate(cases)]
    coding = {"comp_coding": {"sandbox_server": "sandbox"}}
    model = {"mock_model": {"scripts": scripts}}
    project.write("mesh.yaml", mesh(model, coding, sandbox=sandbox_block(provider="bubblewrap")))
    project.start_collector().process.wait(120)
    outcomes = [row["reward"] for row in project.records()] + [row["error"]["type"] for row in project.failures()]
    assert outcomes[:-1] == [reward for *_, reward in cases[:-1]]
    assert outcomes[-1] in (1, "missing_library")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (live_code_bench(packed(print)), "must hold one string"),
        (live_code_bench("not base64"), "private_test_cases"),
        (live_code_bench("[]", metadata="{}"), "func_name"),
        ({"input_output": ""}, "Expecting value"),
        ({"input_output": {"inputs": ["n = 5"], "outputs": ["5"]}, "starter_code": "class Solution:"}, "no fn_name"),
        ({"test_list": ["print(1)"]}, "one assert statement"),
        ({"test_list": ["assert f()"], "test": "check(f)"}, "'test'"),
        ({"prompt": "q"}, "has no tests"),
    ],
)
def test_tests_that_are_not_understood_are_refused(row, message):
    with pytest.raises(ValidationError, match=message):
        Task.model_validate(row)


@pytest.mark.parametrize(
    ("reply", "code"),
    [
        ("```python\na\n```\nor\n```py\nb\n```\nIt prints\n```\n3\n```", "b"),
        ("```\r\na\r\n```\r\n```bash\nb\n```", "a"),
        ("<think>\n```python\na\n```\n</think>None.", None),
        ("```python\ncut off", None),
        ("I put it in ``` marks.\n```python\na\n```", "a"),
        ("Between ``` and ```, or after ```\n```\na\n```", "a"),
        ("``` opens a block.\n```\na\n```", "a"),
        ("Here is a ```python block:\n```python\na\n```\nIt ends with ```.", "a"),
        ("```python\nprint('```')  # or ```\n# ```\n```", "print('```')  # or ```\n# ```"),
        ("````python\ns = '''\n```\n'''\n````", "s = '''\n```\n'''"),
        ("1. Run:\n   ```python\n   a\n   ``` and see", "   a"),
        ("```c++\nx\n```\nSo: ```Python title\na```", "a"),
    ],
)
def test_the_code_that_counts(reply, code):
    assert code_in(reply) == code


@pytest.mark.parametrize(
    ("found", "expected", "same"),
    [
        ("0.3333333 \r\na", "0.333333333\na\n", True),
        ("1 2", "1\n2", False),
        ("1\n2", "1\n\n2\n", True),
        ("3.0", "3", True),
        ("3.0000001", "3", False),
        ("1e18", str(10**18), False),
        ("nan", "1.0", False),
    ],
)
def test_what_output_is_the_same(found, expected, same):
    assert same_text(found, expected) == same


def test_the_multi_task_command_starts(project):
    project.write(
        "env.yaml", {"policy_base_url": "http://127.0.0.1:1/v1", "policy_api_key": "a-key", "policy_model_name": "m"}
    )
    files = ["responses_api_models/openai_model/configs/openai_model.yaml"]
    for name, file in (("comp_coding",) * 2, ("library_judge_math", "bytedtsinghua_dapo17k"), ("google_search",) * 2):
        files.append(f"resources_servers/{name}/configs/{file}.yaml")
    running = project.start("ng_run", f"+config_paths=[{','.join(files)}]", "+head_server.port=0").ready()
    assert running.instance("comp_coding")["status"] == running.instance("sandbox")["status"] == "ready"


@pytest.mark.parametrize(
    ("returned", "expected", "passes"),
    [
        ("{1: 0, 2: 0}.keys()", "{2, 1}", True),
        ("{1: 0, 2: 0}.keys()", "[1, 2]", False),
        ("{1: 2}.items()", "{(1, 2)}", True),
        ("{1: 2}.values()", "[2]", False),
        ("[frozenset('a'), frozenset()]", "[{'a'}, set()]", True),
        ("ChainMap({1: UserList([UserString('a')])})", "{1: ['a']}", True),
        ("deque([1])", "[1]", False),
        ("bytearray(b'a'), re.I, True", "(b'a', 2, True)", True),
    ],
)
def test_a_value_passes_if_the_published_assertion_would(tmp_path, returned, expected, passes):
    (tmp_path / "solution.py").write_text(f"def f(): return {returned}")
    case = case_of_assertion(f"assert f() == {expected}", "")
    command = [sys.executable, "-I", in_sandbox.__file__, case.mode]
    output = subprocess.check_output(command, input=case.inputs[0], cwd=tmp_path, text=True)
    assert case.same(output, case.outputs[0]) == passes
