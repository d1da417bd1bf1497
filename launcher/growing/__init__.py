"""This package makes a sweep from others: it appends points, merges folders and corrects forecasts."""
