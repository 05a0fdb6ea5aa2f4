"""The harness on shapes, strides, offsets and dtypes that Hypothesis draws, from a fixed seed."""

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import xpunorm
from xpunorm import testing

seeded = settings(
    max_examples=25, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
dtypes = st.sampled_from([torch.bfloat16, torch.float16, torch.float32])
widths = st.integers(3, 300) | st.integers(1, 200).map(lambda count: 8 * count)
leading = st.lists(st.integers(1, 5), max_size=3)


@seeded
@given(
    op=st.sampled_from(["rms_norm", "layer_norm", "add_rms_norm"]),
    leading=leading,
    width=widths,
    dtype=dtypes,
    weight=dtypes,
    layout=st.sampled_from(["dense", "padded", "odd_pitch", "offset", "heads", "shuffled", "spaced", "sliced"]),
)
def test_any_shape_meets_the_contract(backend, device, op, leading, width, dtype, weight, layout):
    operands = {"weight": weight} | ({"residual": None} if op.startswith("add") else {})
    testing.check(testing.Case(op, (*leading, width), dtype, operands, layout=layout), backend, device)


@seeded
@given(data=st.data(), leading=leading, width=st.sampled_from([8, 33, 64]), unit=st.sampled_from([1, 8]))
def test_any_strides_read_the_right_elements(kernels, device, data, leading, width, unit):
    steps = st.integers(0, 80).map(lambda count: unit * count)
    strides = [*(data.draw(steps) for _ in leading), data.draw(st.sampled_from([1, 1, 1, 0, 3]))]
    x = torch.randn(10000, device=device).as_strided((*leading, width), strides, data.draw(steps))
    wanted = torch.nn.functional.rms_norm(x.cpu().double(), (width,), eps=1e-6).float()
    torch.testing.assert_close(
        xpunorm.rms_norm(x, (width,), eps=1e-6, backend=kernels).cpu(), wanted, rtol=1e-6, atol=0
    )


@settings(seeded, max_examples=300)
@given(
    shape=st.tuples(st.integers(1, 4), st.integers(1, 6)),
    gap=st.integers(0, 8),
    offsets=st.tuples(st.integers(0, 30), st.integers(0, 30)),
)
def test_in_place_is_refused_exactly_when_the_two_overlap(shape, gap, offsets):
    storage, strides = torch.randn(200), (shape[1] + gap, 1)
    a, b = (set(torch.arange(200).as_strided(shape, strides, at).flatten().tolist()) for at in offsets)
    try:
        xpunorm.add_rms_norm(*(storage.as_strided(shape, strides, at) for at in offsets), inplace=True, backend="torch")
        refused = False
    except RuntimeError:
        refused = True
    assert refused == bool(a & b)
