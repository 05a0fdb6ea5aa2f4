"""The two ways in which an execution stops."""


class Fault(Exception):
    """The code did something that is wrong on a GPU."""


class Unknown(Exception):
    """The code holds something that the interpreter does not know. It never guesses."""
