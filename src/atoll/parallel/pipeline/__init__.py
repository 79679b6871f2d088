"""Pipelines. A schedule is data, checked by one validator and run by one executor."""
