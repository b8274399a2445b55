"""Errors meant for users: each says what was given, what is allowed and what to do next."""


class TunerError(Exception):
    """A failure that the command line reports in one message, with no traceback."""


class InputError(TunerError, ValueError):
    """A malformed shape, config, file or set of tensors."""


class UnsupportedError(InputError, NotImplementedError):
    """An option that is well formed, but that no implementation serves."""


class SetupError(InputError):
    """A process that is not set up to run any of an operator's configs."""


class UnknownOperatorError(InputError):
    """A name that no operator has."""


class UnknownRevisionError(InputError):
    """A revision that the database does not have."""


class AllConfigsWrongError(InputError):
    """A problem for which every config is known to give a wrong result."""


class StorageError(TunerError):
    """A database, service or file that cannot be read or written."""


class ReadOnlyError(StorageError):
    """A database that could be read, but not written."""


class RefusalError(StorageError):
    """A service's answer that is an HTTP error."""

    def __init__(self, message: str, status: int = 500) -> None:
        super().__init__(message)
        self.status = status
