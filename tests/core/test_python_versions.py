"""What newer Pythons do otherwise."""

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import ClassVar

import pytest

import minigrad as mg


def modes():
    return mg.is_grad_enabled(), (mg.ones((1, 1)) @ mg.ones((1, 1))).dtype


def test_a_worker_does_not_keep_the_modes_that_it_was_started_in():
    (users := ContextVar("users", default=False)).set(True)
    with ThreadPoolExecutor(1) as pool:
        with mg.no_grad(), mg.autocast(mg.float16), mg.profile() as profile:
            assert pool.submit(modes).result() == (True, mg.float32)
        assert pool.submit(modes).result() == (True, mg.float32) and not profile.forward
        assert pool.submit(users.get).result() == getattr(sys.flags, "thread_inherit_context", False)


def test_a_context_that_is_passed_on_keeps_its_modes():
    with mg.no_grad(), mg.autocast(mg.float16):
        assert asyncio.run(asyncio.to_thread(modes)) == (False, mg.float16)


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are not lazy")
def test_an_ops_annotations_may_name_what_is_not_defined():
    class Scale(mg.Op):
        factor: Undefined  # noqa: F821
        cache: ClassVar[Undefined]  # noqa: F821

        def forward(self, x):
            return self.factor * x

    assert repr(Scale(2)) == "Scale(factor=2)" and Scale(2)(mg.ones(())).item() == 2
