"""The outcomes of all servers as a page of the manual. No I/O."""

import re
from pathlib import Path

from benchmarks.nemo_gym.trial import Outcome
from ng_core.config.nemo_gym.package import Package

_REASON_LENGTH = 200
_WHY_REWARDS_DIFFER = {
    "blackjack": "The cards are dealt at random.",
    "grl_tetris": "Only the first piece follows from the seed.",
    "lc_niah": "The recorded rewards are outdated.",
    "math_with_judge": "One comparison needs more than math-verify's 5 s on a slow machine, and then scores 0.",
    "mcqa": "The recorded rewards are outdated.",
    "openair_congestion": "The recordings hold only the last turn of shorter episodes.",
}
_HEAD = """\
# NeMo Gym's servers

Of the {total} resources servers in NeMo Gym {version}, {running} [run here](nemo-gym.md) from their own config files.
For {replaying} of them, every rollout that NeMo Gym has recorded gets its recorded reward again.

This page is written by `python -m benchmarks.nemo_gym PYTHON`, where `PYTHON` has the packages in
`tests/support/catalogues/nemo_gym_all.txt`. It runs `ng_collect_rollouts` on each server's config, in a network that
has only loopback. The model repeats the replies in the server's `data/example_rollouts.jsonl`, and a stand-in answers
for every other model. The recordings lack the judges' replies, so rewards that depend on a judge are not compared.

## Servers that run

The config is `resources_servers/SERVER/configs/SERVER.yaml`, unless the notes name another file. Each needs a
`policy_model`, and the further models that are listed.

| Server | Example rows scored | Recorded rewards | Further models | Notes |
|---|---|---|---|---|
"""
_MIDDLE = """
## Servers that do not

A server that "needs trust" starts only with [`trusted: true`](nemo-gym.md#servers-that-run-code-or-download), and
has not been tried. A server may have further obstacles than the one that is shown.

| Server | Why not |
|---|---|
"""


def page(package: Package, outcomes: list[Outcome]) -> str:
    running = [outcome for outcome in outcomes if outcome.runs]
    replaying = sum(outcome.replays for outcome in outcomes)
    head = _HEAD.format(total=len(outcomes), version=package.version, running=len(running), replaying=replaying)
    others = (f"| `{each.server}` | {_reason(each, package)} |\n" for each in outcomes if not each.runs)
    return head + "".join(_line(outcome, package) for outcome in running) + _MIDDLE + "".join(others)


def _line(outcome: Outcome, package: Package) -> str:
    notes = []
    if Path(outcome.config).stem != outcome.server:
        notes.append(f"Config `{Path(outcome.config).name}`.")
    if outcome.is_sandboxed:
        notes.append("Runs in a sandbox.")
    if not outcome.replays and outcome.server in _WHY_REWARDS_DIFFER:
        notes.append(_WHY_REWARDS_DIFFER[outcome.server])
    if outcome.problem and outcome.asked_judge:
        notes.append("It refuses what the stand-in for its judge says.")
    elif outcome.problem:
        notes.append(f"A rollout fails: {_quoted(outcome.problem, package)}")
    models = ", ".join(f"`{key}`" for key in outcome.models if key != "policy_model")
    cells = (
        f"`{outcome.server}`",
        f"{outcome.scored} of {outcome.rollouts}",
        _rewards(outcome),
        models,
        " ".join(notes),
    )
    return f"| {' | '.join(cells)} |\n"


def _rewards(outcome: Outcome) -> str:
    if not outcome.recorded:
        return "No replies are recorded"
    if outcome.asked_judge:
        return "Depend on a judge"
    if outcome.have_no_task and not outcome.replays:
        return f"Not comparable: {outcome.have_no_task} of {outcome.recorded} match no example row"
    return f"{outcome.same} of {outcome.recorded} the same"


def _reason(outcome: Outcome, package: Package) -> str:
    if outcome.started:
        return f"It starts, but its rollouts fail: {_quoted(outcome.problem, package)}"
    if hazard := re.fullmatch(r"NeMo Gym's \w+ (.*); to allow that, .*", outcome.problem):
        return f"Needs trust: it {hazard[1]}"
    if agent := re.match(r"Rollmesh does not play NeMo Gym's agent '(.+?)'", outcome.problem):
        return f"Rollmesh does not play its agent, `{agent[1]}`"
    if failure := re.search(r"did not start: (.*?)(\. It (lists|was started) .*)?$", outcome.problem):
        return f"It does not start: {_quoted(failure[1], package)}"
    reason = outcome.problem.replace(f"NeMo Gym's {outcome.server} ", "it ")
    return reason[0].upper() + reason[1:]


def _quoted(text: str, package: Package) -> str:
    plain = " ".join(re.sub(r"[`|]", " ", text.replace(f"{package.root}/", "")).split())
    return f"`{plain[:_REASON_LENGTH]}…`" if len(plain) > _REASON_LENGTH else f"`{plain}`"
