"""Lists the registered kernels. When run as a program, prints docs/native-ops.md:

python tests/native_kernels/native_ops.py build/dev/bin/run_kernels > docs/native-ops.md
"""

import itertools
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

FLOATS = {"float16", "bfloat16", "float32", "float64"}
SIGNED = {"int8", "int16", "int32", "int64"}
INTEGERS = SIGNED | {"uint8", "uint16", "uint32", "uint64"}
COMPLEX = {"complex64", "complex128"}
NUMBERS = FLOATS | INTEGERS | COMPLEX
TYPE_GROUPS = {
    "any": NUMBERS | {"bool", "string"},
    "numbers": NUMBERS,
    "floats": FLOATS,
    "integers": INTEGERS,
    "signed integers": SIGNED,
    "complex": COMPLEX,
}

INTRODUCTION = """\
# Native ops

The native engine runs these TensorFlow ops itself, with no TensorFlow on the machine. Any other op
or type runs in libtensorflow if the server finds it, and otherwise fails with the op's name.
Sends, receives, control flow and function calls belong to the executor, and are always native. In a
function, a tree of float32 or float64 arithmetic runs in one pass over memory, including a final
variable update, and the result is bit-identical to that of the separate ops.

*Floats* are float16, bfloat16, float32 and float64. *Integers* are signed and unsigned, of 8 to 64
bits. *Numbers* are those and the complex types. *Any* adds bool and string. Indices, axes and
shapes may be int32 or int64.

Results and error classes are TensorFlow's, with these differences:

- A scatter or an optimizer step with an invalid index has no effect. TensorFlow stops partway.
- Every update locks its variables, regardless of `use_locking`.
- The ops named `Shoal...` are not TensorFlow's. They serve the [client](client.md#optimizers).
- Optimizer steps and sums on 16-bit floats compute in float32 and round once.
- Every shape is checked. TensorFlow accepts some invalid ones in scatters and optimizer steps.
- Some ops accept an empty tensor that TensorFlow rejects.
- Exp, Log, Tanh and Sigmoid may differ in the last few bits.
- Invalid input never fails with INTERNAL.
- RngReadAndSkip ignores state elements after the third. In TensorFlow 2.22 they overflow a buffer.
- A tensor has at most 16 dimensions.

`tests/native_kernels/native_ops.py` generates this page from the kernel registry.
"""


@dataclass(frozen=True)
class Kernel:
    family: str
    op: str
    outputs: tuple[str, ...]
    types: tuple[str, ...]  # Empty if the op accepts any type.


def list_kernels(program: str | Path) -> list[Kernel]:
    listing = subprocess.run([program, "--list"], check=True, capture_output=True, text=True)
    rows = [line.split("\t") for line in listing.stdout.splitlines()]
    return [
        Kernel(family, op, tuple(outputs.split()), tuple(types.split()))
        for family, op, outputs, types in rows
    ]


def describe_types(types: tuple[str, ...]) -> str:
    remaining = set(types or TYPE_GROUPS["any"]) - {"resource"}
    names = []
    for name, group in TYPE_GROUPS.items():
        if group <= remaining:
            names.append(name)
            remaining -= group
    return ", ".join(names + sorted(remaining))


def format_page(registry: list[Kernel]) -> str:
    parts = [INTRODUCTION]
    for family, kernels in itertools.groupby(registry, lambda kernel: kernel.family):
        rows = {}
        for kernel in kernels:
            rows.setdefault(describe_types(kernel.types), []).append(kernel.op)
        parts.append(f"\n## {family}\n\n| Types | Ops |\n|---|---|\n")
        parts.extend(f"| {types} | {', '.join(sorted(ops))} |\n" for types, ops in rows.items())
    return "".join(parts)


if __name__ == "__main__":
    print(format_page(list_kernels(sys.argv[1])), end="")
