"""A reply that a limit has cut earns nothing by accident, whichever grader reads it."""

import pytest

from tests.support.project import request

AGENT = """
    import json, urllib.error, urllib.request

    def chat(base_url, text, limit=None):
        body = json.dumps({"messages": [{"role": "user", "content": text}], "max_tokens": limit}).encode()
        with urllib.request.urlopen(f"{base_url}/chat/completions", body) as reply:
            return json.load(reply)["choices"][0]["message"]["content"]

    def solve(task, base_url):
        reply = chat(base_url, "She has 18 apples, and then she gives some away", task.get("limit"))
        return chat(base_url, "overflow") if task.get("overflows") else reply.upper()
"""
COUNTS_FIRST = {"text": "She starts with 18.", "tool_calls": [{"name": "count"}]}
OPTIONS = {"options": [{"A": "one"}, {"B": "two"}], "grading_mode": "lenient_answer_colon"}
TASKS = {
    "math": {"expected_answer": "18"},
    "judged_math": {"expected_answer": "18"},
    "open": {"expected_answer": "18"},
    "mcqa": {"expected_answer": "A", **OPTIONS},
    "exact": {"expected_answer": "18"},
    "countdown": {"numbers": [3, 6], "target": 18},
    "starter": {"answer": 18},
}


@pytest.fixture(scope="module")
def running(module_project):
    module_project.write("mine.py", AGENT)
    module_project.run("ng_init", "calculator")
    scripts = [
        {"when": "overflow", "replies": [{"error": "context_length_exceeded"}]},
        {"when": "count first", "replies": [COUNTS_FIRST]},
    ]
    graders = {
        "math": {"library_judge_math": {}},
        "judged_math": {"library_judge_math": {"judge_model_server": "judge"}},
        "open": {"llm_judge": {"judge_model_server": "judge"}},
        "mcqa": {"mcqa": {}},
        "exact": {"exact_answer": {}},
        "countdown": {"countdown": {}},
        "starter": {"calculator": {"entrypoint": "calculator/environment.py"}},
    }
    references = {"model_server": "model", "resources_server": "math"}
    config = {
        "model": {"responses_api_models": {"mock_model": {"scripts": scripts}}},
        "judge": {"responses_api_models": {"mock_model": {"replies": ["[[A=B]] [[PASS]]"]}}},
        "loop": {"responses_api_agents": {"simple_agent": {"max_steps": 1, **references}}},
        "own": {"responses_api_agents": {"python_agent": {"function": "mine.py:solve", **references}}},
    }
    return module_project.start_mesh(config | {key: {"resources_servers": block} for key, block in graders.items()})


@pytest.mark.parametrize(
    ("grader", "text", "if_whole", "if_cut"),
    [
        ("math", "First she has 18 apples, and then she gives", 1, 0),
        ("math", "18", 1, 0),
        ("math", "So the answer is 18", 1, 0),
        ("math", "So the answer is 18.", 1, 0),
        ("math", "The answer is 18. No, the answer is 2", 0, 0),
        ("math", "So the answer is 18. To check this, take 3", 1, 1),
        ("math", "#### 18\nQuestion: Tom has 4", 1, 1),
        ("math", r"So it is \boxed{18}", 1, 1),
        ("math", r"So the answer is \boxed{18}", 1, 1),
        ("math", r"\boxed{18} is wrong, so really \boxed{7", 1, 0),
        ("math", r"\boxed{18} is wrong, so really \fbox{\frac{1}{2}", 1, 0),
        ("math", r"\boxed{18} is wrong, so really \boxed", 1, 0),
        ("math", r"\boxed{18} is wrong. The final answer is", 1, 0),
        ("math", "<answer>18</answer> is wrong. <ANSWER>7", 1, 0),
        ("math", "The answer is 18. No, the answer is", 1, 0),
        ("math", r"So it is \boxed{18}. To check, take \frac{36", 1, 1),
        ("judged_math", r"\boxed{18} is wrong, so really \boxed{7", 1, 0),
        ("judged_math", "First she has eighteen apples, and then", 1, 0),
        ("judged_math", r"\boxed{\text{a dozen and a half}} is what", 1, 1),
        ("open", "It may be 18, or", 1, 0),
        ("open", "<answer>18</answer> That is because", 1, 1),
        ("open", r"<answer>18</answer> no: \boxed{7", 1, 0),
        ("mcqa", "Answer: A\nNo: \\boxed{B", 1, 0),
        ("mcqa", "Answer: A", 1, 0),
        ("mcqa", "Answer: A\nThat is because", 1, 1),
        ("mcqa", r"Answer: \boxed{A}", 1, 1),
        ("exact", "<answer>18", 0, 0),
        ("exact", "<answer>18</answer> That is because", 1, 1),
        ("exact", "<answer>18</answer> no: <answer>7", 1, 0),
        ("exact", "<answer>18</answer> no: <answer", 1, 0),
        ("exact", "<think>in <answer> tags, or a \\boxed{</think><answer>18</answer> That is", 1, 1),
        ("countdown", "<answer>3 * 6</answer> no: <answer>3 +", 1, 0),
        ("countdown", "<answer>3 * 6", 0, 0),
        ("countdown", "<answer>3 * 6</answer> That is because", 1, 1),
        ("starter", "First she has 18 apples, and then she gives", 1, 0),
    ],
)
def test_a_cut_reply_needs_a_marked_answer(running, grader, text, if_whole, if_cut):
    def reward(status):
        row = TASKS[grader] | {"response": {"output": [{"content": text}], "status": status}}
        return request(f"{running.url(grader)}/verify", row).json["reward"]

    assert (reward("completed"), reward("incomplete")) == (if_whole, if_cut)


@pytest.mark.parametrize(
    ("agent", "params", "columns", "expected"),
    [
        (
            "loop",
            {"input": "She has 18 apples, and gives 2 away", "max_output_tokens": 5},
            {},
            (0, "max_output_tokens"),
        ),
        ("loop", {"input": "count first"}, {}, (0, "max_steps")),
        ("own", {"input": ""}, {}, (1, "completed")),
        ("own", {"input": ""}, {"limit": 5}, (0, "max_output_tokens")),
        ("own", {"input": ""}, {"overflows": True}, (0, "context_length")),
    ],
)
def test_every_limit_reaches_the_grader(running, agent, params, columns, expected):
    row = {"responses_create_params": params, "expected_answer": "18", **columns}
    scored = request(f"{running.url(agent)}/run", row).json
    assert (scored["reward"], scored["termination"]) == expected
