"""The release and the tasks of reasoning-gym whose scorers have been read. Nothing else is run.

Some scorers pass the answer to `eval`, and `mended.py` replaces those. Before adding a release here, read every scorer
that it adds or changes, and run the slow tests.
"""

import difflib

VERSION = "0.1.25"

_NAMES = """
    ab acre advanced_geometry aiw arc_1d arc_agi base_conversion basic_arithmetic bf binary_alternation binary_matrix
    bitwise_arithmetic boxnet caesar_cipher calendar_arithmetic chain_sum circuit_logic codeio coin_flip
    color_cube_rotation complex_arithmetic count_bits count_primes countdown course_schedule cryptarithm
    decimal_arithmetic decimal_chain_sum dice emoji_mystery family_relationships figlet_font fraction_simplification
    futoshiki game_of_life game_of_life_halting gcd graph_color group_anagrams gsm_symbolic intermediate_integration
    isomorphic_strings jugs kakurasu knight_swap knights_knaves largest_island lcm leg_counting letter_counting
    letter_jumble list_functions mahjong_puzzle manipulate_matrix maze mini_sudoku modulo_grid n_queens
    needle_haystack number_filtering number_format number_sequence number_sorting palindrome_generation
    palindrome_partitioning path_star polynomial_equations polynomial_multiplication pool_matrix power_function
    prime_factorization products puzzle24 quantum_lock ransom_note rearc rectangle_count rotate_matrix rotten_oranges
    rubiks_cube rush_hour self_reference sentence_reordering shortest_path simple_equations simple_geometry
    simple_integration sokoban spell_backward spiral_matrix string_insertion string_manipulation string_splitting
    string_synthesis sudoku survo syllogism time_intervals tower_of_hanoi tsumego word_ladder word_sequence_reversal
    word_sorting zebra_puzzles
"""
TASKS = tuple(_NAMES.split())

_REFUSED = {
    "composite": "use the field `mix` instead",
    "propositional_logic": "it has no reference answer, and its scorer gives full marks for copying a premise",
}


def checked_task(name: str) -> str:
    """Return the name, or raise a ValueError that says why that task is not run."""
    if name in _REFUSED:
        raise ValueError(f"the task {name} is refused: {_REFUSED[name]}")
    if name not in TASKS:
        similar = difflib.get_close_matches(name, TASKS, n=1)
        hint = f"did you mean {similar[0]}?" if similar else "ng_list shows the names"
        raise ValueError(f"{name!r} is not an audited task of reasoning-gym {VERSION}; {hint}")
    return name
