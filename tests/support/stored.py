"""Everything that a Redis server holds, for tests that look for what must not be there."""

_READS = {
    "string": ("GET",),
    "hash": ("HGETALL",),
    "set": ("SMEMBERS",),
    "list": ("LRANGE", 0, -1),
    "zset": ("ZRANGE", 0, -1),
    "stream": ("XRANGE", "-", "+"),
    "none": ("GET",),  # It has expired since it was listed.
}


def keys_with(text, redis):
    """The keys that have the text in their name or anywhere in their value."""
    found = []
    for key in redis.keys("*"):
        command, *arguments = _READS[redis.call("TYPE", key)]
        if text in f"{key} {redis.call(command, key, *arguments)}":
            found.append(key)
    return found
