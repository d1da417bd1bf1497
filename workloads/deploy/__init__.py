"""`shardsweep.parallelize`: a user's own diffusers pipeline, on the runtime that a sweep times."""
