"""How a check says that it did not pass."""


class Mismatch(Exception):
    """The library ran, and gave a wrong result."""


class Skip(Exception):
    """The check does not apply here."""
