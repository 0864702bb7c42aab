"""Reads rows from files and data set libraries, and problems from rows."""
