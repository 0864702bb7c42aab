"""`opd selfcheck` tests and times the devices at hand. It imports only JAX, Flax, Optax and NumPy."""
