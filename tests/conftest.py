import os

from hypothesis import settings

os.environ["GLOO_SOCKET_IFNAME"] = "lo"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")
