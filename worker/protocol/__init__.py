"""Requests and reply events, which are the stored format.

Values equal to their default are not stored, so a default never changes, and a new field needs one.
"""

from worker.protocol.codec import *
from worker.protocol.events import *
from worker.protocol.messages import *
from worker.protocol.options import *
from worker.protocol.requests import *
from worker.protocol.values import *
