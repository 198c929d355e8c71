"""The DAG: what to build, and where finished work is kept."""
