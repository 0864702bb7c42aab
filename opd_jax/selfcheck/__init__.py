"""`opd selfcheck` tests and times the devices at hand. It needs only JAX, Flax and Optax."""
