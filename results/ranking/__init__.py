"""This package decides which rows win. One ranker serves the verdict, `pick`, `compare` and `best=`."""
