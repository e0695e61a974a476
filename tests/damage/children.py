"""Child processes that start at once, since they are forked from a server that has imported Lockstep."""

import multiprocessing

CHILDREN = multiprocessing.get_context("forkserver")
CHILDREN.set_forkserver_preload(["lockstep", "lockstep.apps.cli", "gguf", "jinja2"])
