"""Finding the op behind a wrong gradient, by checking each at the inputs that it really had."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ...autograd.custom_rules import OpaqueBackward
from ...core.op import Primitive
from ...tensors.tensor import Tensor
from .calls import Call, argument_names
from .op_log import OpLog, Use, logged_ops
from .report import Report
from .subject import Subject

_USES_PER_LINE = 4  # a loop repeats the same ops


def blame(subject: Subject, report: Report, check: Callable[[Subject], Report]) -> Report:
    """The report of a failure, with the faulty op added. The user's own ops are the first suspects."""
    log = _op_log(subject)
    seen: Counter[object] = Counter()
    for use in sorted(log.uses, key=lambda use: isinstance(use.op, Primitive)):
        seen[kind := (type(use.op), use.line)] += 1
        if isinstance(use.op, Primitive) and seen[kind] > _USES_PER_LINE:
            continue
        if (own := check(_alone(use))).verdict == "fail":
            if isinstance(use.op, OpaqueBackward):  # it wraps the rule of an op that ran earlier
                return _naming(report, next((each for each in log.uses if each.op is use.op.op), use))
            alone = ". Checked alone, at the inputs that it had:\n  " + own.message.replace("\n", "\n  ")
            return _naming(report, use, alone if len(log.uses) > 1 else "")
    if log.cuts:
        cuts = ", ".join(list(dict.fromkeys(log.cuts))[:3])
        return replace(report, message=f"{report.message}\nEach op is right by itself, but no gradient passes {cuts}.")
    return report


def blame_sole_op(subject: Subject, report: Report) -> Report:
    """Against a surrogate, an op that fails alone may be meant to; so only a function of one op has a faulty one."""
    uses = _op_log(subject).uses
    return _naming(report, uses[0]) if len(uses) == 1 and not isinstance(uses[0].op, Primitive) else report


def _op_log(subject: Subject) -> OpLog:
    inputs = subject.native(subject.inputs, subject.x)
    return logged_ops(lambda: subject.differentiated(inputs))


def _naming(report: Report, use: Use, evidence: str = "") -> Report:
    name = (use.op.op if isinstance(use.op, OpaqueBackward) else use.op)._name
    finding = f"The fault is in {name}.backward, called at {use.line}{evidence}"
    return replace(report, message=f"{report.message}\n{finding}", op=name)


def _alone(use: Use) -> Subject:
    places = [at for at, x in enumerate(use.inputs) if isinstance(x, Tensor) and x.requires_grad]

    def apply(*variables: Tensor) -> Any:
        given = dict(zip(places, variables))
        return use.op(*[given.get(at, x) for at, x in enumerate(use.inputs)])

    names = argument_names(use.op, len(use.inputs))
    return Call(apply, [use.inputs[at] for at in places], names=[names[at] for at in places]).subject()
