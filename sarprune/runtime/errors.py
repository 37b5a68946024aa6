"""The one exception for faults that the user can mend."""


class SarpruneError(Exception):
    """Its message names the file, the cause and the remedy. Commands print it and exit with code 2."""
