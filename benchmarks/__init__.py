"""Measurements that take too long for the test suite; docs/performance.md has their results."""
