"""One self-contained HTML page for exploring a report."""
