"""The parts of an optimised model that are traced: its decoding step, and its repeated blocks."""
