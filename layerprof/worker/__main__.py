import sys
from multiprocessing.connection import Connection

from layerprof.worker.serving import Server

Server(Connection(int(sys.argv[1]))).serve()
