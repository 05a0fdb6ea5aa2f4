"""Runs the quantised layers of other packages on `linear`, reading their codes where they lie."""
