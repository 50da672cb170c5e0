"""Chooses gloo's network interface. By itself it takes the host name's address, which on Debian is loopback."""

import ipaddress
import os
import socket
import sys

import torch.distributed as dist

from pl_train.runtime.layout import Layout


def choose_interface(layout: Layout, store: dist.Store) -> None:
    """Take the interface by which this node and the first one reach each other, unless the user has chosen."""
    if layout.nodes == 1:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        return
    import psutil

    if layout.node_rank == 0:  # which may know itself only as loopback
        own = store.get("first node").decode()
    else:
        with socket.create_connection((layout.address, layout.port), layout.timeout.total_seconds()) as connection:
            own, first = connection.getsockname()[0], connection.getpeername()[0]
        if layout.rank == layout.size - 1:
            store.set("first node", first)
    names = [name for name, addresses in psutil.net_if_addrs().items() if own in (each.address for each in addresses)]
    if names or ipaddress.ip_address(own).is_loopback:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", names[0] if names else "lo")
