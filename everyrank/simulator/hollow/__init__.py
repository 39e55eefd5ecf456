"""Hollow mode: GPUs that allocate and never compute, so one process can be any rank of any job.

A rank writes down what it would have done, as a ``recording.Recording``. See ../README.md.
"""
