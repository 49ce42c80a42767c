"""What all of a gateway's requests share."""

import asyncio
from collections.abc import Sequence

from worker.client import Client
from worker.gateway.accounts import Accounts
from worker.gateway.auth import ApiKey, Keyring
from worker.gateway.body_room import BodyRoom
from worker.gateway.catalog import Catalog
from worker.gateway.images import MediaLoader
from worker.gateway.options import GatewayOptions
from worker.gateway.origins import Origins
from worker.gateway.own_workers import Supervisor
from worker.gateway.service import ReplyService
from worker.gateway.sse import EventStream, Outbox


class Gateway:
    """The parts of one gateway. Raises `ConfigError`."""

    def __init__(self, client: Client, options: GatewayOptions, supervisor: Supervisor | None = None) -> None:
        self.options = options
        self.supervisor = supervisor
        self.origins = Origins(options)
        self.keyring = Keyring(options.keys)
        self.accounts = Accounts(client, outage_timeout=options.outage_timeout)
        self.service = ReplyService(client, outage_timeout=options.outage_timeout)
        self.catalog = Catalog(self.service, options)
        self.body_room = BodyRoom(options.max_text_bytes)
        self.media = MediaLoader(options)
        self.parsing = asyncio.Lock()
        """Held while a thread parses a large body. More such threads would only starve the event loop."""
        self.outbox = Outbox()
        self.stopping = asyncio.Event()
        self.resumable: set[EventStream] = set()
        """The streams whose readers can go on at another gateway."""

    def use_keys(self, keys: Sequence[ApiKey]) -> None:
        """Put these keys in force, in place of all others."""
        self.keyring = Keyring(keys)
        self.accounts.watch(key.key_id for key in keys)
