"""A plugin that stops a reply between two tokens of one step, so that a test can kill the worker just there.

A step's tokens reach Redis moments apart, so a kill at a random time would almost never part them.
"""

import sys

from worker import hook
from worker.engine.thread import EngineThread

TENANT = "cut-draft"
"""The tenant whose one reply is stopped. Importing this module changes the engine, so tests spell it out."""
_EARLIEST = 4


@hook
def before_prompt():
    """A plugin has to have a hook or a tool."""


def install():
    deliver, delivered, is_cut = EngineThread._deliver, 0, False

    def deliver_until_cut(thread, outcomes):
        nonlocal delivered, is_cut
        deliver(thread, [each for each in outcomes if each[0].cache_scope != TENANT])
        step = [each for each in outcomes if each[0].cache_scope == TENANT and not is_cut]
        if delivered >= _EARLIEST and len(step) > 2:
            is_cut = True
            print(f"Cut after {delivered + 2} tokens, 2 into a step of {len(step)}.", file=sys.stderr)
            step = step[:2]
        delivered += len(step)
        deliver(thread, step)

    EngineThread._deliver = deliver_until_cut


install()
