"""A sweep as one page that needs no other file, with its charts as PNG and its table as Markdown."""

from results.report.page import write_report

__all__ = ["write_report"]
