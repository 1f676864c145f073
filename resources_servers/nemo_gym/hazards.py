"""What NeMo Gym's servers do besides scoring, as read in the source of one release. No I/O."""

REVIEWED_VERSION = "0.7.0"

# These run what the model has written, in their own process or in a child. We start them in a sandbox.
RUN_THE_MODELS_CODE = frozenset({"code_gen", "math_with_code", "nvarc", "reasoning_gym", "scicode", "scicodepile"})

_REACH_OUT = {
    "clones a repository and runs its code": "ether0 ifbench newton_bench vlm_eval_kit",
    "downloads data": "arena aviary iheval instruction_following legal_agent_bench rolemrc",
    "downloads a model": "longmt_eval wmt_translation",
    "downloads data, and runs the model's code without a sandbox": (
        "bigcodebench bird_sql code_fim evalplus spider2_lite swerl_gen"
    ),
    "runs the code in its rows without a sandbox": "agentif",
    "runs what the model writes without a sandbox": "cvdp ns_tools openenv vibench",
    "calls a service outside the mesh": (
        "browsecomp_advanced_harness competitive_coding_challenges critpt finance_agent_v2 finance_sec_search gdpval "
        "google_search interactive_browser math_formal_lean osworld sec_local_index tavily_search toolsandbox verifif"
    ),
    "downloads games and runs them": "tales",
    "starts containers through NeMo Gym's sandbox providers": (
        "deepswe denovo_swe job_bench litmus_agent scale_swe swe_next swe_rebench swebench swebench_pro swemer_oml "
        "swemer_v1 swemer_v2 terminal_bench_2_1 terminal_bench_4 workspace_bench"
    ),
}
_HAZARDS = {name: hazard for hazard, names in _REACH_OUT.items() for name in names.split()}

# No setting makes these work.
UNPLAYABLE = {"genrm_compare": "scores a group of rollouts together, and Rollmesh scores each alone"}
# These start without a file that the package does not ship, and then fail every rollout.
NEEDED_FILES = {"indian_banking": "data/db.json", "wordle": "data/guesses.txt"}


def hazard_of(server: str, version: str) -> str | None:
    """Why the server starts only if the user trusts it, in words that follow its name."""
    if version != REVIEWED_VERSION:
        return f"is of version {version}, and only in {REVIEWED_VERSION} is it known what downloads or runs code"
    return _HAZARDS.get(server)
