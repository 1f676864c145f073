import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.project import alive, mesh, request, wait_for
from tests.support.upstream import Upstream, error, responses_reply

pytestmark = pytest.mark.catalogues

CUT = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
TIC_TAC_TOE = "resources_servers/textarena/configs/tic_tac_toe.yaml"


def says(text, **fields):
    reply = responses_reply({"input": ""}) | fields
    reply["output"][0]["content"][0]["text"] = text
    return 200, reply, {}


def plays(*moves):
    """A model's nth turn gets the nth move, and the last one repeats."""

    def behave(seen):
        turn = sum(message.get("role") == "user" for message in seen.body["input"])
        move = moves[min(turn, len(moves)) - 1]
        return says(move) if isinstance(move, str) else move

    return behave


def first_free_cell(seen):
    return says(re.search(r"Available Moves: '(\[\d\])'[^\n]*$", seen.body["input"][-1]["content"].strip())[1])


class Arena:
    def __init__(self, project, policy, opponent):
        self.policy = policy
        self.opponent = opponent
        fields = {"game": "TicTacToe-v0", "opponent_model_server": "rival", "move_timeout": 0.5}
        fields["opponent_responses_create_params"] = {"temperature": 0.5}
        rival = {"responses_api_models": opponent.model(max_retries=0)}
        self.mesh = project.start_mesh(mesh(policy.model(), {"textarena": fields}, {"max_steps": 12}, rival=rival))

    def row(self, game="TicTacToe-v0", seed=1, seat=0):
        return {"responses_create_params": {"input": []}, "game": game, "game_seed": seed, "seat": seat}

    def play(self, policy, opponent=(), **task):
        self.policy.behave = policy if callable(policy) else plays(*policy)
        self.opponent.behave = plays(*opponent)
        self.opponent.seen.clear()
        return request(f"{self.mesh.url('agent')}/run", self.row(**task)).json

    def processes(self):
        """The process that forks, and then those of the games."""
        found = [each for each in alive(self.mesh.descendants()) if "textarena.worker" in command_of(each)]
        return sorted(found, key=lambda process: process.create_time())


def command_of(process):
    try:
        return " ".join(process.cmdline())
    except psutil.NoSuchProcess:
        return ""


def shown(rollout):
    return [item["content"] for item in rollout["response"]["output"] if item["role"] == "user"]


@pytest.fixture(scope="module")
def arena(module_project):
    with Upstream() as policy, Upstream() as opponent:
        opponent.models = ["hosted"]
        yield Arena(module_project, policy, opponent)


def test_the_policy_meets_another_model_and_neither_sees_the_others_thoughts(arena):
    rollout = arena.play(["<think>Not [8].</think>[0]", "[1]", "[2]"], ["<think>Secret.</think>[3]", "[4]"])
    assert (rollout["reward"], rollout["termination"]) == (1, "completed")
    assert rollout["metrics"] == {"unfinished": 0, "forfeited": 0, "opponent_forfeited": 0}
    assert "".join(shown(rollout)).count("You are Player 0") == 1
    assert "Secret" not in json.dumps(rollout["response"]["output"])
    last = arena.opponent.seen[-1].body
    assert [message["role"] for message in last["input"]] == ["user", "assistant", "user"]
    assert last["temperature"] == 0.5 and "Not [8]" not in json.dumps(last)


def test_a_rollouts_usage_counts_only_the_policys_calls(arena):
    rollout = arena.play(["[3]", "[4]"], ["[0]", "[1]", "[2]"], seat=1)
    assert (rollout["reward"], rollout["response"]["usage"]["output_tokens"]) == (-1, 20)


def test_invalid_moves_follow_the_games_rules_on_both_sides(arena):
    won = arena.play(["[0]"], ["No."])
    assert (won["reward"], won["metrics"]["opponent_forfeited"], len(arena.opponent.seen)) == (1, 1, 2)
    lost = arena.play(["[0]"], ["[4]"])
    assert (lost["reward"], lost["metrics"]["forfeited"]) == (-1, 1)


def test_an_empty_reply_is_an_invalid_move_and_not_the_last_one_again(arena):
    rollout = arena.play(["[Stand]", "<think>[Stand]</think>"], game="Blackjack-v0")
    assert (len(shown(rollout)), rollout["metrics"]["forfeited"]) == (3, 1)


@pytest.mark.parametrize(
    ("opponent", "seat", "message"),
    [
        (error(500), 0, "injected fault"),
        (says("[4]", **CUT), 0, "the opponent's reply is incomplete"),
        ("No.", 1, "before the policy's first move"),
    ],
)
def test_trouble_with_the_opponent_gives_no_reward(arena, opponent, seat, message):
    reply = arena.play(["[0]"], [opponent], seat=seat)
    assert "reward" not in reply and message in reply["error"]["message"]


def test_a_game_that_is_stopped_early_is_lost(arena):
    cut = arena.play(["[0]", "[1]", says("[2]", **CUT)], ["[3]", "[4]"])
    stalled = arena.play(["[A C]", "[C A]"] * 6, game="TowerOfHanoi-v0")
    assert [(each["reward"], each["metrics"]["unfinished"]) for each in (cut, stalled)] == [(-1, 1), (-1, 1)]
    assert stalled["termination"] == "max_steps"


def test_stalling_is_no_better_than_a_forfeit_that_costs_more_than_a_loss(arena):
    moves = ["[0 1]", "[1 4]", "[2 2]", "[3 0]", "[4 3]"]
    forfeit = arena.play([*moves, "No."], game="LightsOut-v0", seed=11)
    stalled = arena.play([*moves, says("Hm", **CUT)], game="LightsOut-v0", seed=11)
    assert stalled["reward"] == forfeit["reward"] < -1


def test_a_move_that_is_too_slow_to_read_loses_and_no_process_stays(arena):
    slow = "[" + " " * 200_000 + "x"
    rollout = arena.play([slow], game="LinesOfAction-v0")
    assert (rollout["reward"], rollout["metrics"]["forfeited"]) == (-1, 1)
    assert arena.play(["[b1b3]"], [slow], game="LinesOfAction-v0")["error"]["type"] == "no_score"
    assert arena.play([f"[{'9' * 5000}]"], game="GuessTheNumber-v0")["metrics"]["forfeited"] == 1
    wait_for(lambda: len(arena.processes()) == 1)


def test_concurrent_games_of_chance_go_as_they_do_one_by_one(arena):
    def board(seed):
        return shown(request(f"{arena.mesh.url('agent')}/run", arena.row("2048-v0", seed)).json)

    arena.policy.behave = plays(*["[Up]", "[Left]", "[Down]", "[Right]"] * 3)
    one_by_one = [board(seed) for seed in range(3)]
    with ThreadPoolExecutor(9) as pool:
        assert list(pool.map(board, [0, 1, 2] * 3)) == one_by_one * 3
    assert one_by_one[0] != one_by_one[1] and len(one_by_one[0]) > 5


def test_a_killed_game_starts_over(arena):
    def kill_all(seen):
        killed = arena.processes()
        for process in killed:
            process.kill()
        # A dying process loses its command line well before its sockets close.
        wait_for(lambda: not alive(killed))
        return says("[0]")

    lost = arena.play(kill_all)["error"]
    assert (lost["type"], lost["retryable"]) == ("state_lost", True)
    assert arena.play(["[0]", "[1]", "[2]"], ["[3]", "[4]"])["reward"] == 1


def test_scoring_again_uses_the_opponents_saved_moves(arena):
    saved = arena.play(["[0]", "[1]", "[8]"], ["[3]", "[4]", "[5]"])
    assert saved["reward"] == -1
    arena.opponent.seen.clear()
    url = f"{arena.mesh.url('agent')}/run?verify_only=true"
    assert request(url, arena.row() | {"response": saved["response"]}).json["reward"] == -1
    del saved["response"]["environment_consultations"]
    assert request(url, arena.row() | {"response": saved["response"]}).json["error"]["type"] == "not_replayable"
    assert arena.opponent.seen == []


def test_a_row_of_a_refused_game_fails(arena):
    assert "calls a hosted model" in arena.play(["Yes"], game="Debate-v0")["error"]["message"]


def test_the_shipped_config_has_the_policy_meet_itself_on_generated_tasks(project):
    with Upstream() as upstream:
        upstream.models = ["hosted"]
        upstream.behave = first_free_cell
        project.write("model.yaml", {"policy_model": {"responses_api_models": upstream.model()}})
        config = f"+config_paths=[model.yaml,{TIC_TAC_TOE}]"
        project.run("ng_collect_rollouts", config, "+output_jsonl_fpath=out.jsonl", "+limit=4")
    assert [(row["seat"], row["reward"]) for row in project.records()] == [(0, 1), (1, -1), (0, 1), (1, -1)]


def test_a_word_game_runs_on_the_data_that_is_there(project):
    for name in ("en", "en-basic"):
        project.write(f"nltk_data/corpora/words/{name}", "planet\n")
    project.env["NLTK_DATA"] = str(project.folder / "nltk_data")
    model = {"mock_model": {"replies": ["[P]", "[PLANET]"]}}
    project.write("mesh.yaml", mesh(model, {"textarena": {"game": "Hangman-v0"}}))
    command = project.run(
        "ng_collect_rollouts", "+config_paths=[mesh.yaml]", "+output_jsonl_fpath=out.jsonl", "+limit=1"
    )
    project.assert_each_scored_once(1)
    assert "[nltk_data]" not in command.output


def test_when_the_policy_meets_itself_only_its_own_seat_carries_loss(project, guesser):
    folder = shutil.copytree(guesser, project.folder / "model")
    settings = json.loads((folder / "config.json").read_text())
    project.write("model/config.json", json.dumps(settings | {"max_position_embeddings": 4096}))
    model = {"transformers_model": {"model_name": str(folder), "max_new_tokens": 200}}
    # In this game any text is a move, and each seat speaks at least three times.
    server = {"textarena": {"game": "TruthAndDeception-v0", "opponent_model_server": "model"}}
    running = project.start_mesh(mesh(model, server))
    row = {"responses_create_params": {"input": []}, "game": "TruthAndDeception-v0", "game_seed": 0, "seat": 1}
    rollout = request(f"{running.url('agent')}/run?episode=true", row, timeout=200).json
    [trajectory] = rollout["episode"]["trajectories"]
    sequences = trajectory["payload"]["sequences"]
    assert len(rollout["response"]["environment_consultations"]) >= 3
    assert sum(sum(sequence["loss_mask"]) for sequence in sequences) == rollout["response"]["usage"]["output_tokens"]
