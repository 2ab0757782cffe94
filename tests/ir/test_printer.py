import itertools
import re
import textwrap

import numpy as np
import pytest

from meshipu.ir import ops
from meshipu.ir.elementwise import Fn
from meshipu.ir.instruction import Instruction, Origin
from meshipu.ir.printer import render
from meshipu.ir.program import Program
from meshipu.ir.types import Dim, DType, Symbol, Value
from tests.ir.sample import floats, sample

EXPECTED = r"""
    local[mesh=(stage:2 x:2)](a:i32[]):
      b:f32[rows=7/x,'two words'=3] = input[tensor=@x needs=(a:0 b:0)]  # x
      c:f32['two words'=3] = read[variables=(@w)]
      e = fused b on lane=1
        d:f32[rows=7/x,'two words'=3] = maximum b -inf  # clip
        e:f32['two words'=3]{partial=x} = reduce[how=sum] d on lane=2
      f:f32['two words'=3] = all_reduce[axes=(x) how=sum joins_bucket=False] e
      g:i32[] = loop 1 a  # count
        condition(h:i32[]):
          i:bool[] = less h a
          return i
        body(j:i32[]):
          k:i32[] = add j 1
          return k
      l:f32['two words'=3] = pipeline[schedule=grouped places=(0 1)] g c f
        F0[sends=(F1)](m:i32[]):
          n:f32['two words'=3] = leaky_relu[parameters=(0.2)] f
          return n
        F1[delay=1 carries=(0)](m:i32[] o:f32['two words'=3]):
          p:f32['two words'=3] = add o n on place=1 turn=1
          return p
      q:token = write[assignment=@w'1 targets=((@w sub))] l  # assign (update)
      r:f32[?] s:token = native[op=None keep=True] b'\xff' f32[n=8](0,0.25,0.5,0.75,1,1.25,...) q
      return s r
"""


def test_every_part_has_its_notation():
    assert render(sample()) == textwrap.dedent(EXPECTED).strip()


def test_names_are_distinct_and_none_reads_as_a_number():
    values = [floats() for _ in range(10_000)]
    chain = (Instruction(ops.Map(Fn.NEG), (x,), (y,)) for x, y in itertools.pairwise(values))
    text = render(Program(tuple(chain), (values[-1],), (values[0],)))
    names = re.findall(r"(\w+):f32", text)
    assert len(set(names)) == len(values) and {"inf", "nan"}.isdisjoint(names)
    assert re.findall(r"neg (\w+)", text) == names[:-1]


def test_a_long_instruction_is_wrapped_and_loses_nothing():
    variables = tuple(Symbol(f"layer-{i}/kernel", i) for i in range(40))
    outputs = tuple(floats(Dim("width", 5)) for _ in variables)
    read = Instruction(ops.Read(variables), (), outputs, Origin("two\nlines"))
    _, *lines, _ = render(Program((read,), ())).splitlines()
    assert max(len(line.partition("  #")[0]) for line in lines) <= 100
    assert lines[-1].endswith("# two lines")
    assert re.findall(r"@([\w/-]+)", "\n".join(lines)) == [x.name for x in variables]


@pytest.mark.parametrize(
    ("dtype", "literal", "text"),
    [
        (DType.FLOAT32, np.array(0.1, np.float32), "0.1"),
        (DType.UINT64, 2**64 - 1, "18446744073709551615"),
        (DType.BOOL, np.True_, "True"),
        (DType.COMPLEX64, 1 - 2j, "1-2j"),
        (DType.STRING, b"a\0", r"b'a\x00'"),
        (DType.BFLOAT16, np.zeros(0), "bf16[]()"),
    ],
)
def test_literals_are_shown_in_place(dtype, literal, text):
    assert render(Program((), (Value((), dtype, literal=literal),))) == f"whole:\n  return {text}"
