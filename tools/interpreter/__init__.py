"""Executes the machine code of Intel's GPUs in numpy, so that tests can check what the compiler really made.

It is a check, and no backend. Read the files in this order:

    kernel.py       a compiled kernel: its disassembly, and what it expects at its start
    decode.py       a line of disassembly, as an `Instruction`
    threads.py      the registers of many hardware threads, and how an operand is read and written
    numbers.py      the data types, and conversions between them
    arithmetic.py   the instructions that compute, and matrix.py for `dpas`
    control.py      branches, barriers, and which threads run next
    memory.py       tensors and local memory, with the checks on every access
    messages.py     `send`, which is how a thread reaches memory, and blocks.py for its 2D form
    launch.py       the state that a launch starts from
    counts.py       what a launch executed, and an estimate of its cost

It cannot see scoreboard waits, the order in which global writes land, errata, the last bits of `math` and `dpas`, or
time. The meaning of instructions and messages is from intel-graphics-compiler, `documentation/visa/instructions`.
"""
