"""The comparison with peers behind docs/performance.md."""
