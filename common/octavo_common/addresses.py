"""Host names and IP addresses."""

import ipaddress
import socket


def is_loopback(host: str) -> bool:
    """Whether a name or an address, with or without brackets, can only mean this host."""
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def host_of(address: str) -> str:
    """The host of HOST:PORT, after any scheme."""
    return address.rpartition("/")[2].rpartition(":")[0].strip("[]")


def family_of(host: str) -> socket.AddressFamily:
    """IPv4, unless the host has only IPv6 addresses. Raises OSError if it has none."""
    try:
        families = {each[0] for each in socket.getaddrinfo(host or "0.0.0.0", None)}
    except UnicodeError as error:  # such as a name with an empty part
        raise socket.gaierror(socket.EAI_NONAME, "Not a valid host name") from error
    return socket.AF_INET if socket.AF_INET in families else socket.AF_INET6
