"""Which rows win: one ranker and one list of warnings, under the verdict, `pick`, `compare` and `best=`."""
