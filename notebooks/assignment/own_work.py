"""The assignment's check that an answer is not borrowed. It is handed out with the student's notebook."""

import sys

NOT_ALLOWED = {"conesep_lib", "ot"}  # the course's library, and POT


def assert_own_work(function, *arguments):
    """Call the function, and fail if that runs any code from a package that already holds the answer."""
    packages, earlier = set(), sys.getprofile()
    sys.setprofile(lambda frame, event, argument: packages.add(frame.f_globals.get("__name__", "").partition(".")[0]))
    try:
        function(*arguments)
    finally:
        sys.setprofile(earlier)
    borrowed = ", ".join(sorted(packages & NOT_ALLOWED))
    assert not borrowed, f"Your answer calls {borrowed}. Write it yourself, with PyTorch alone."
