"""Chooses the HTTP proxy for a server from HTTP_PROXY, HTTPS_PROXY and NO_PROXY."""

from contextlib import suppress
from ipaddress import ip_address, ip_network
from urllib.request import getproxies, proxy_bypass

from yarl import URL

from worker.net.endpoint import parse_url


def proxy_for(url: URL) -> URL | None:
    """The proxy, or `None` to connect directly. Raises `ConfigError`.

    aiohttp's `trust_env` would look this up in a thread for every request, and add logins from ~/.netrc.
    """
    proxies, host = getproxies(), url.host or ""
    proxy = proxies.get(url.scheme)
    if not proxy or proxy_bypass(f"{host}:{url.port}") or _is_in_networks(host, proxies.get("no", "")):
        return None
    name = f"proxy in {url.scheme.upper()}_PROXY"
    return parse_url(proxy if "://" in proxy else f"http://{proxy}", name=name, schemes=("http", "https"))


def _is_in_networks(host: str, no_proxy: str) -> bool:
    """Clusters list ranges such as 10.0.0.0/8 in NO_PROXY, which the standard library does not read."""
    for entry in no_proxy.split(","):
        with suppress(ValueError):
            if ip_address(host) in ip_network(entry.strip(), strict=False):
                return True
    return False
