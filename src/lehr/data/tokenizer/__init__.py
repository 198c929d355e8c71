"""Only forwarders are left here. Delete this package with the last of them."""
