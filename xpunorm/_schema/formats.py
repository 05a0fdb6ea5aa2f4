"""The number formats, by their names in torch."""

FLOATS = ("float16", "bfloat16", "float32", "float64")
QUANTISED_MAX = {"float8_e4m3fn": 448.0, "float8_e5m2": 57344.0, "int8": 127.0}
POWER_OF_TWO = "float8_e8m0fnu"  # a scale that is only a float32's exponent
INDICES = ("int32", "int64")
PACKED = "uint8"  # a weight of two unsigned 4-bit values to a byte
QUANTISED_WEIGHTS = {"int8": "int8", "float8_e4m3fn": "fp8", PACKED: "int4"}  # with each one's name in tuning files
WHOLE_ZERO_POINTS = ("int8", "uint8", "int32")
