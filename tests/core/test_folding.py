import re
import subprocess

from hypothesis import given
from hypothesis import strategies as st

from paramtree._core.names.boxes import bare_names
from paramtree._core.names.folding import fold, fold_subtrees
from paramtree._core.names.names import natural_order

names = st.sets(
    st.builds(
        "{}_{}/ln{}/{}".format,
        st.sampled_from("ab"),
        st.integers(0, 12),
        st.integers(1, 2),
        st.sampled_from("wb"),
    ),
    min_size=1,
    max_size=40,
)


@given(names)
def test_a_label_expands_in_a_shell_to_exactly_its_names(names):
    folds = fold(names)
    # A shell needs inner braces around a range within a list.
    labels = [re.sub(r"(?<=[{,])\d+\.\.\d+(?=[,}])", r"{\g<0>}", found.label) for found in folds]
    labels = [re.sub(r"\{(\{[\d.]+\})\}", r"\1", label) for label in labels]
    script = "\n".join(f"echo {label}" for label in labels)
    lines = subprocess.check_output(["bash", "-c", script], text=True).splitlines()
    assert [sorted(line.split()) for line in lines] == [sorted(found.names) for found in folds]
    assert sorted(name for found in folds for name in found.names) == sorted(names)


@given(names, names, st.integers(1, 9))
def test_folding_subtrees_accounts_for_each_name_once(names, others, most):
    folds = fold_subtrees(names, names | others, most)
    assert sorted(name for found in folds for name in found.names) == sorted(names)


def test_numbers_sort_by_value():
    assert natural_order(["b10/w", "b2/w", "b2", "a"]) == ["a", "b2", "b2/w", "b10/w"]


def test_only_a_lone_value_is_a_box():
    names = ["attn/value/kernel/value", "attn/value/bias/value", "head/value", "head/policy/w"]
    assert bare_names(names) == {name: name[:-6] for name in names[:2]}
