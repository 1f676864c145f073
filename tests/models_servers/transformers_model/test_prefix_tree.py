import itertools

from hypothesis import given
from hypothesis import strategies as st

from models_servers.transformers_model.engine.prefix_tree import PrefixTree

IDS = st.lists(st.integers(0, 2), min_size=1, max_size=7)
ACTIONS = st.lists(st.one_of(IDS, st.tuples(st.sampled_from(["let go", "evict"]), st.integers(0, 9))), max_size=40)


@given(ACTIONS)
def test_it_is_a_table_of_prefixes_that_never_evicts_one_in_use(actions):
    tree, page_of, held, new_pages = PrefixTree(), {}, [], itertools.count()
    for action in actions:
        if isinstance(action, list):
            prefixes = [tuple(action[:length]) for length in range(1, len(action) + 1)]
            node, pages = tree.take(action)
            assert pages == [page_of[prefix] for prefix in prefixes if prefix in page_of]
            if added := dict(zip(prefixes[len(pages) :], new_pages, strict=False)):
                node = tree.extend(node, action[len(pages) :], list(added.values()))
            page_of |= added
            held.append((node, prefixes))
        elif action[0] == "let go" and held:
            tree.let_go(held.pop(action[1] % len(held))[0])
        elif action[0] == "evict":
            freed = tree.evict(count := min(action[1], tree.idle_pages))
            assert len(set(freed) & set(page_of.values())) == count
            page_of = {prefix: page for prefix, page in page_of.items() if page not in freed}
        in_use = {prefix for _, prefixes in held for prefix in prefixes}
        assert in_use <= page_of.keys()
        assert all(len(prefix) == 1 or prefix[:-1] in page_of for prefix in page_of)
        assert tree.idle_pages == len(page_of) - len(in_use)


def test_what_was_used_longest_ago_goes_first_and_from_its_end():
    tree = PrefixTree()
    for ids, pages in (([1, 2, 3], [10, 11, 12]), ([4, 5, 6], [13, 14, 15])):
        tree.let_go(tree.extend(tree.take(ids)[0], ids, pages))
    tree.let_go(tree.take([1, 2, 3])[0])
    assert tree.evict(2) == [14, 15]
    assert tree.evict(2) == [13, 12]
