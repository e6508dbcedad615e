"""What PyTorch's tensors have and ours lack raises an error that names something of ours."""

import operator
import re

import pytest

import minigrad as mg
from minigrad.nn import functional as F
from minigrad.tensors.spellings import INSTEAD


def test_each_spelling_raises_and_names_what_exists():
    x = mg.ones(2)
    for name, advice in INSTEAD.items():
        with pytest.raises(AttributeError, match=re.escape(f"no .{name}; use {advice}")):
            getattr(x, name)
        for owner, path in re.findall(r"(mg|F|x|)\.([a-zA-Z_][\w.]*)", advice):
            operator.attrgetter(path)({"mg": mg, "F": F}.get(owner, x))


def test_each_spelling_is_pytorchs():
    torch = pytest.importorskip("torch")
    assert [name for name in INSTEAD if not hasattr(torch.Tensor, name)] == []


def test_completion_offers_only_what_works():
    offered = set(dir(mg.ones(2)))
    assert "reshape" in offered and offered.isdisjoint(INSTEAD)


def test_assigning_data_cannot_pass_for_a_write():
    with pytest.raises(AttributeError, match="no_grad"):
        mg.nn.Parameter(mg.ones(2)).data = mg.zeros(2)


def test_a_parameter_takes_any_other_attribute():
    weight = mg.nn.Parameter(mg.ones(2))
    weight.norm = 3
    assert weight.norm == 3
