"""Distillation: training a student on a teacher's predictions over unlabelled text."""
