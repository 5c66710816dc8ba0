"""Lets a test watch the library at work. As a user's, its code would be given whole values and no fast path."""


def count_as_known(module_name):
    """For the rest of this process."""
    from strategies.modules import known_code

    known_code._LIBRARIES.add(module_name.partition(".")[0])
