"""This package writes reports: a self-contained HTML page, a Markdown file, and the charts as PNG files."""
