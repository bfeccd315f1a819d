import gc
import sys
from multiprocessing.connection import Connection

gc.disable()  # until the imports are done: they make no garbage, and collecting slows them

from layerprof.worker.serving import Server  # noqa: E402

Server(Connection(int(sys.argv[1]))).serve()
