"""The number formats, by their names in torch."""

FLOATS = ("float16", "bfloat16", "float32", "float64")
QUANTISED_MAX = {"float8_e4m3fn": 448.0, "float8_e5m2": 57344.0, "int8": 127.0}
POWER_OF_TWO = "float8_e8m0fnu"  # a scale that is only a float32's exponent
INDICES = ("int32", "int64")
PACKED = "uint8"  # a weight of two unsigned 4-bit values to a byte
WORDS = "int32"  # a weight of four unsigned 8-bit values to a word, as compressed-tensors stores them
VALUES_PER_ELEMENT = {"int8": 1, "float8_e4m3fn": 1, PACKED: 2, WORDS: 4}  # for each dtype of a quantised weight
# The kinds of quantised weight, as tuning files and `--weights` name them, with the usual dtype of each.
NF4 = "nf4"  # it stands for any codebook
QUANTISED_WEIGHTS = {"int8": "int8", "fp8": "float8_e4m3fn", "int4": PACKED, NF4: PACKED}
CODEBOOK_SIZE = 16
WHOLE_ZERO_POINTS = ("int8", "uint8", "int32")
