"""The one exception that users are meant to see."""


class UserError(Exception):
    """A mistake in the user's data or settings.

    The command line prints its message with no traceback. The message names the cause and the remedy, never a patient.
    """


class MissingTable(UserError):
    """The CDM lacks a table that a plugin asked for."""


class UnknownName(UserError):
    """A study names a concept set or lab that nothing defines. It is the study's mistake, and not the data's."""
