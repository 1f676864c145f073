import json

from tests.support.project import REPOSITORY


def test_rows_are_scored_and_a_bad_gold_fails(project):
    shipped = (REPOSITORY / "resources_servers/mcqa/data/example.jsonl").read_text()
    examples = [json.loads(line) for line in shipped.splitlines()]
    right = [row | {"prompt": rf"Answer: \boxed{{{row['expected_answer']}}}"} for row in examples]
    row = {"prompt": r"\boxed{B}", "options": [{"A": "one"}, {"B": "two"}], "expected_answer": " b"}
    changes = [
        {"options": json.dumps(row["options"]), "grading_mode": ""},
        {
            "options": [{"A": 1, "B": None}, {"A": None, "B": 2}],
            "prompt": r"\boxed{2}",
            "grading_mode": "lenient_boxed",
        },
        {"prompt": r"\boxed{A}"},
        {"prompt": r"\boxed{two}"},
        {"expected_answer": "C"},
        {"grading_mode": "loose"},
    ]
    mmlu = {"question": "Which is prime?", "subject": "algebra", "choices": ["21", "29"], "answer": 1}
    project.write("in.jsonl", [*right, *(row | change for change in changes), mmlu])
    configs = ["models_servers/mock_model/configs/mock_model.yaml", "resources_servers/mcqa/configs/mcqa.yaml"]
    project.write("mesh.yaml", {"config_paths": configs})
    script = "+policy_model.scripts=[{when: \"B: 29\", replies: ['\\boxed{B}']}]"
    project.collect(script, status=1)
    found = [(record["reward"], record["extracted_answer"]) for record in project.records()]
    assert found[: len(examples)] == [(1, row["expected_answer"]) for row in examples]
    assert found[len(examples) :] == [(1, "B"), (1, "B"), (0, "A"), (0, None), (1, "B")]
    assert [failure["error"]["type"] for failure in project.failures()] == ["unreadable_gold", "invalid_task"]
