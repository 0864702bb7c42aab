"""The teacher answers a data set, and its good responses become one."""
