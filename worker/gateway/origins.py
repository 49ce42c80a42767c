"""Which sites and host names may reach a gateway. No I/O."""

from ipaddress import IPv4Address, IPv6Address, ip_address
from urllib.parse import urlsplit

from worker.errors import ConfigError
from worker.gateway.errors import Forbidden
from worker.gateway.options import GatewayOptions

_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


class Origins:
    """The sites and host names that a gateway accepts.

    Raises `ConfigError` for a set-up that would let strangers in unasked.
    """

    def __init__(self, options: GatewayOptions) -> None:
        if not (options.keys or options.allow_anonymous or is_loopback(options.host)):
            raise ConfigError(
                f"Anyone who reaches {options.host} could use the fleet. "
                "Give --keys-file, or pass --allow-anonymous."
            )
        self._has_keys = bool(options.keys)
        self._origins = {_as_browsers_send(origin) for origin in options.cors_origin}
        self._hosts = {"localhost", *map(host_name, (options.host, *options.allowed_host))}

    def may_read(self, origin: str) -> bool:
        return "*" in self._origins or origin in self._origins

    def check(self, host: str, origin: str | None) -> None:
        """Check a request's `Host` and `Origin`, and raise `Forbidden` for a stranger's.

        Without keys, only this keeps web pages off a visitor's gateway.
        """
        if self._has_keys:
            return
        name = host_name(host)
        # A stranger's page can make its own name resolve to us, but cannot have our address as its name.
        if not (name in self._hosts or "*" in self._hosts or _address(name)):
            raise Forbidden("this gateway does not go by that name. See --allowed-host.", field="Host")
        if origin is not None and origin.partition("://")[2] != host.lower() and not self.may_read(origin):
            raise Forbidden("that site may not use this gateway. See --cors-origin.", field="Origin")


def _as_browsers_send(origin: str) -> str:
    if origin == "*":
        return origin
    scheme, _, host = origin.lower().rstrip("/").partition("://")
    if not host or "/" in host or "*" in host:
        raise ConfigError("--cors-origin: write an origin such as https://chat.example.com, or *.")
    return f"{scheme}://{host.removesuffix(_DEFAULT_PORTS.get(scheme, ''))}"


def host_name(host: str) -> str:
    try:
        return (urlsplit(f"//{host}").hostname or "").removesuffix(".")
    except ValueError:
        return ""


def is_loopback(host: str) -> bool:
    address = _address(host)
    return host.lower() == "localhost" if address is None else address.is_loopback


def _address(name: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(name)
    except ValueError:
        return None
