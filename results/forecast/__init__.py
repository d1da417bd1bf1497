"""What is read off a forecast's folder. Nothing in one was measured, and every view of it says so."""
