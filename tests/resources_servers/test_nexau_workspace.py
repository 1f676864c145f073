from concurrent.futures import ThreadPoolExecutor

from tests.support.project import REPOSITORY, request

EVALUATOR = """
    import threading
    from ng_core import EvaluationRunResult, Evaluator

    class Remembers(Evaluator):
        def __init__(self):
            self.all_have_begun = threading.Barrier(3, timeout=60)

        def evaluate(self, data, evaluation_target):
            self.gold = data["answer"]
            self.all_have_begun.wait()
            return EvaluationRunResult(reward=float(evaluation_target.final_answer == self.gold))
"""


def test_what_an_evaluator_stores_for_one_rollout_reaches_no_other(project):
    project.write("mine.py", EVALUATOR)
    agent_file = REPOSITORY / "agent_servers/rollout_worker/configs/agent_workspace/agent_config.yaml"
    fields = {"nexau_agent_config_path": str(agent_file), "evaluator_module_path": "mine.py:Remembers"}
    url = project.start_mesh({"env": {"resources_servers": {"nexau_workspace": fields}}}).url("env")

    def reward(answer):
        row = {"responses_create_params": {"input": ""}, "answer": answer}
        return request(f"{url}/verify", row | {"response": {"output": [{"content": answer}]}}).json["reward"]

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(reward, "abc")) == [1, 1, 1]
