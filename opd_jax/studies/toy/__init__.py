"""This toy study measures what future rewards cost ("Revisiting On-Policy Distillation", Fig.

1).
"""
