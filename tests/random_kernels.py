"""Seeded random OpenCL C kernels, each of which has exactly one right result on every device."""

import random
import re

GROUP_SIZE, GROUPS = 64, 3
INPUT_WORDS, OUTPUT_WORDS = 4, 10  # for each work-item

_HEAD = """
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#pragma OPENCL FP_CONTRACT OFF
typedef struct {{ ulong in, out; }} Addresses;

__attribute__((intel_reqd_sub_group_size({lanes})))
kernel void random(Addresses addresses) {{
  global uint* in = (global uint*)addresses.in;
  global uint* out = (global uint*)addresses.out + get_global_id(0) * {outputs};
  local uint shared[{size}];
  const uint own = get_local_id(0);
  const uint4 given = vload4(get_global_id(0), in);
  uint a = given.x, b = given.y, c = given.z, d = given.w;
  ulong p = upsample(a, c), q = upsample(d, b);
  float f = a & 1023;
  half h = b & 63;
  {wide} w = c & 4095;
"""
_TAIL = """
  vstore4((uint4)(a, b, c, d), 0, out);
  vstore4(as_uint4((ulong2)(p, q)), 1, out);
  out[8] = as_uint(f) ^ as_ushort(h);
  out[9] = {bits};
}}
"""
# x, y and z stand for 32-bit expressions, v for a 32-bit variable, and r and s for 64-bit ones.
_WORDS = (
    *(f"(x {operator} y)" for operator in ("+", "-", "*", "&", "|", "^", "<<", ">>")),
    "(x / (y | 1))",
    "(x % (y >> 20 | 1))",
    "(uint)((int)x >> y)",
    "(uint)((int)x / (int)(y >> 9 | 1))",
    "mul_hi(x, y)",
    "(uint)mul_hi((int)x, (int)y)",
    "min(x, y)",
    "(uint)max((int)x, (int)y)",
    "((int)x < (int)y ? z : ~x)",
    "(r > s ? x : y)",
    "((long)r <= (long)s ? x : y)",
    "bitselect(x, y, z)",
    "rotate(x, y)",
    "(x + popcount(y) + clz(z))",
    "(uint)(short)x",
    "(x ^ (uint)(char)y)",
    "(uint)(r >> x)",
    "(x + as_uint(f) + as_ushort(h))",
    "(x + (uint)(int)f)",
    "(x + in[y % 256])",
    "(x + ((global ushort*)in)[y % 512] + ((global uchar*)in)[z % 1024])",
)
_STATEMENTS = (
    *["v = x;"] * 5,
    "r = r * s + x;",
    "r += upsample(x, y);",
    "r = (r << x) - (s >> y);",
    "r ^= (ulong)((long)s >> x) + (ulong)((long)(int)y * (int)z);",
    "f = f * 0.3f + (float)(x & 0xffff);",
    "f = fma(f, -0.7f, (float)(int)x * 0x1p-20f);",
    "f = fmax(trunc(f) * 0.9f, (float)h - 77.3f);",  # with -(float)h in a branch, the CPU device takes a wrong lane
    "h = h * (half)0.37f + (half)(float)(x & 255);",
    "h = (half)clamp(f, -999.0f, 999.0f);",
)
_WITH_DOUBLES = (
    "w = (w + x) / ((double)y + 1.5) + f * 0x1p-9;",
    "w = sqrt(fabs(w) + x);",
    "w = fma(w, 0.1, (double)x);",
)
# Every work-item of the work-group must reach these.
_UNIFORM = (
    "barrier(CLK_LOCAL_MEM_FENCE); shared[own] = x; barrier(CLK_LOCAL_MEM_FENCE); v += shared[y % {size}];",
    "v += intel_sub_group_shuffle(x, y % {lanes});",
    "v ^= sub_group_reduce_add(x);",
)


def source(seed, lanes, with_doubles):
    choose = random.Random(seed)

    def filled(template, depth):
        """Replaces each placeholder, which is a word of one letter."""
        names = dict(zip("vrs", (choose.choice("abcd"), *choose.sample("pq", 2)), strict=True))
        return re.sub(r"\b[vrsxyz]\b", lambda found: names.get(found[0]) or word(depth), template)

    def word(depth):
        if depth == 0 or choose.random() < 0.3:
            return choose.choice([*"abcd" * 2, f"(a + {choose.getrandbits(choose.choice((4, 16, 32)))}u)"])
        return filled(choose.choice(_WORDS), depth - 1)

    def statements(count, depth, in_loop):
        return "\n".join(statement(depth, in_loop) for _ in range(count))

    def statement(depth, in_loop):
        kind, condition = choose.random(), f"{word(1)} >> 7 & {choose.choice((1, 3))}"
        if depth and kind < 0.2:
            then, otherwise = (statements(2, depth - 1, in_loop) for _ in range(2))
            return f"if ({condition}) {{ {then} }} else {{ {otherwise} }}"
        if depth and kind < 0.35:
            return f"for (uint left = {word(0)} % 6; left; --left) {{ {statements(3, depth - 1, True)} }}"
        if in_loop and kind < 0.5:
            return f"if (!({condition})) {choose.choice(('break', 'continue'))};"
        return filled(choose.choice(_STATEMENTS + _WITH_DOUBLES * with_doubles), 2)

    sizes = {"lanes": lanes, "size": GROUP_SIZE, "outputs": OUTPUT_WORDS}
    body = [f"{statements(4, 2, False)}\n{filled(each.format(**sizes), 1)}" for each in choose.sample(_UNIFORM, 3)]
    bits = "as_uint2(w).x ^ as_uint2(w).y" if with_doubles else "w"
    return _HEAD.format(wide="double" if with_doubles else "uint", **sizes) + "\n".join(body) + _TAIL.format(bits=bits)
