"""The error for a file or a setting that the user must mend."""


class InputError(Exception):
    """Printed as one message, with no traceback."""
