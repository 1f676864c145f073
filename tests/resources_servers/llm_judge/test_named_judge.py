"""The judge that was named is the one that answers."""

from tests.support.project import request
from tests.support.upstream import error, responses_reply

EVALUATE = [
    *("ng_collect_rollouts", "+config_paths=[configs/eval_judge.yaml]", "+input_jsonl_fpath=in.jsonl"),
    *("+output_jsonl_fpath=out.jsonl", "+policy_model_name=small", "+judge_model_name=gpt-4o"),
]
ROW = {"expected_answer": "12", "response": {"output": [{"content": "a dozen"}]}}


def verdict_by(model):
    reply = responses_reply({"input": ""}) | {"model": model}
    reply["output"][0]["content"][0]["text"] = "[[A=B]]"
    return 200, reply, {}


def test_the_policy_does_not_judge_itself_on_an_endpoint_of_ours(project):
    model = {"mock_model": {"model_name": "small", "replies": ["[[PASS]]"]}}
    endpoint = project.start_mesh({"model": {"responses_api_models": model}}).url("model")
    project.write("env.yaml", {"policy_base_url": f"{endpoint}/v1"})
    project.prompts(1, answer="Paris")
    refusal = project.run(*EVALUATE, status=1).stderr
    assert "'gpt-4o' was asked for, but the endpoint answers with 'small'" in refusal
    assert project.records() == []

    project.run(*EVALUATE, "+judge_model.answers_as=small")
    project.assert_each_scored_once(1)


def test_what_the_endpoint_says_of_its_models_decides(project, upstream):
    """A judge keeps its endpoint's list, so each list has a judge of its own."""
    lists = {
        "one": (200, {"data": [{"id": "Qwen/Qwen3-4B"}]}, {}),
        "many": (200, {"data": [{"id": "gpt-4o"}, {"id": "gpt-4o-mini"}]}, {}),
        "none": error(404),
        "down": error(503),
    }
    config = {}
    for name in lists:
        model = upstream.model(model_name="gpt-4o", openai_base_url=f"{upstream.origin}/{name}", max_retries=0)
        config[f"{name}_judge"] = {"responses_api_models": model}
        config[name] = {"resources_servers": {"library_judge_math": {"judge_model_server": f"{name}_judge"}}}
    running = project.start_mesh(config)

    def outcome(name, replied):
        upstream.behave = lambda seen: lists[name] if seen.path.endswith("/models") else verdict_by(replied)
        result = request(f"{running.url(name)}/verify", ROW).json
        return result.get("reward") or result["error"]["type"]

    cases = {
        ("one", "gpt-4o"): "bad_config",
        ("one", None): "bad_config",
        ("many", "gpt-4o"): 1,
        ("many", "the-deployment-behind-it"): 1,
        ("many", "gpt-4o-mini"): "bad_config",
        ("none", "gpt-4o"): 1,
        ("none", "gpt-4o-mini-2024-07-18"): "bad_config",
        ("down", "gpt-4o-2024-08-06"): 1,
        ("down", "gpt-4o"): "upstream_unavailable",
    }
    assert {case: outcome(*case) for case in cases} == cases
