"""The `doctor` command asks whether a student, a teacher and a task will work together."""
