"""Models sample responses: a pool of slots on the device, and one generator on the host."""
