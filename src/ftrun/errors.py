"""The failures that ftrun explains. Each says what, where and what to do, and carries an exit code."""


class FtrunError(Exception):
    """The run failed, for a reason that a traceback would not make clearer."""

    exit_code = 1


class UserError(FtrunError, ValueError):
    """A bad setting or bad input."""

    exit_code = 2


class Stopped(FtrunError):
    """The run stopped on request and lost nothing: the same command goes on."""

    exit_code = 75
