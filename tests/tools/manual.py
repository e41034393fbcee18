"""The examples in a page of the manual."""

import re
import shlex

from support import ROOT


def blocks_in(page):
    """Each block of code, as its language and its text."""
    return re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)


def lines_in(block):
    """A shell block's commands. A line that is indented goes on from the one before."""
    lines = re.sub(r"\\?\n +", " ", block).splitlines()
    return [line for line in lines if line and not line.startswith("#")]


def commands_in(page):
    blocks = [text for language, text in blocks_in(page) if language == "sh"]
    return [shlex.split(line) for block in blocks for line in lines_in(block)]
