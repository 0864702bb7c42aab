"""The `doctor` command: will this student, teacher and task work together?"""
